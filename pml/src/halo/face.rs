//! The exchange with one neighbour.
//!
//! ```text
//! direct   <- ready(stamp)      puts into the halo, then done(stamp) ->
//! packed   a slot of a lane: the stamp, then each field's edge ->
//! in place <- ready(stamp)      a gather into the ghosts, then a slot with the stamp alone ->
//! sum      a slot of a lane: the stamp and the type of number, then each field's halo ->
//! ```
//!
//! A mesh's face goes in place if it can when it starts, and is packed otherwise.
//!
//! A stamp names an exchange and its fields, so ranks that disagree on those get an error and
//! nothing lands. Each word is written only after its last value was seen, so none is overtaken.
#![allow(unsafe_code)]

use std::ops::Range;
use std::rc::Rc;

use taglane_request::{Gauge, Id, Stores};
use taglane_transports::Rail;

use super::field::Cells;
use super::selection::{Selection, Strip};
use super::sum::Sum;
use crate::direction::Direction;
use crate::engine::Engine;
use crate::engine::peers::channel::word::Word;
use crate::engine::rma::{Access, Rows, Signal, WIDEST_LINE};
use crate::remote::{Block, End};
use crate::{Error, Lane, Result};

const READY_AT: usize = 0;
const DONE_AT: usize = WIDEST_LINE;
pub(super) const WORDS_BYTES: usize = 2 * WIDEST_LINE;

/// A packed face starts with its stamp, in a line of its own so that the rows stay aligned.
pub(super) const HEADER_BYTES: usize = 64;

/// The bits of a stamp for the first field, and for their number.
pub(super) const FIELD_BITS: u32 = 20;

/// A face that could go in place looks for its neighbour's signal once for each so many bytes,
/// which takes a fraction of the copy that it would save. Looking longer would catch a later
/// neighbour, and keep a rank that has work to do waiting.
const BYTES_PER_LOOK: usize = 256;

const OTHER_FIELDS: &str = "it is exchanging another range of fields";

/// One exchange, as all its faces see it.
#[derive(Clone, Copy)]
pub(super) struct Round<'a> {
    stamp: u64,
    first: usize,
    pub fields: &'a [Rc<Cells>],
    /// With a sum it runs in reverse, from halos to edges.
    pub sum: Option<Sum>,
}

impl<'a> Round<'a> {
    pub fn new(
        fields: &'a [Rc<Cells>],
        serial: u64,
        range: Range<usize>,
        sum: Option<Sum>,
    ) -> Self {
        // The top bit sets every stamp apart from fresh memory, also when the serial wraps.
        let (first, count) = (range.start, range.len() as u64);
        Self {
            stamp: 1 << 63 | (serial << FIELD_BITS | first as u64) << FIELD_BITS | count,
            first,
            fields: &fields[range],
            sum,
        }
    }

    /// What a packed face starts with.
    fn header(&self) -> [u8; 16] {
        bytemuck::cast([self.stamp, self.sum.map_or(0, |sum| sum.code)])
    }

    /// Whether a stamp is of this exchange, but names other fields.
    fn clashes_with(&self, stamp: u64) -> bool {
        (1..1 << (2 * FIELD_BITS)).contains(&(stamp ^ self.stamp))
    }
}

/// One direction of the traffic with a neighbour.
pub(super) struct Way {
    pub direct: bool,
    /// Building tries both methods on it, if the plan's method is to measure.
    pub is_timed: bool,
    /// The exchange that is under way is not done with it.
    pub pending: bool,
    /// Dropped once the way is known to be direct.
    pub lane: Option<Lane<u8>>,
}

impl Way {
    pub fn lane(&mut self) -> Result<&mut Lane<u8>> {
        self.lane.as_mut().ok_or(Error::Stale)
    }
}

pub(super) struct Face {
    pub direction: Direction,
    pub control: End,
    /// The neighbour's slots are in this process.
    pub is_mapped: bool,
    pub words: Block<u64>,
    /// The cells that the neighbour needs, and those that it fills.
    pub edge: Selection,
    pub halo: Selection,
    /// From `edge` to the neighbour's halo. A mesh has none, and is never direct.
    pub puts: Vec<Strip>,
    /// Where the neighbour's ghosts of `edge` start, if they are one run and its fields are mapped.
    pub their_ghosts: Option<usize>,
    /// The same may hold of `halo` for the neighbour, so it is told when it may write.
    pub invites_gather: bool,
    /// By field. The plan keeps them open for longer than `control`.
    pub channels: Vec<Id>,
    /// The NIC of the puts, at both ends.
    pub rail: Option<u8>,
    pub out: Way,
    pub into: Way,
    /// For packing.
    pub gauge: Gauge,
}

/// Copies some cells of each field to the start of `to`, end to end. If another core reads that,
/// `shared` chooses how to store to it.
///
/// # Safety
/// The cells must be of the fields' shape, and nothing may be writing them.
pub(super) unsafe fn pack(
    fields: &[Rc<Cells>],
    cells: &Selection,
    to: &mut [u8],
    mut shared: Option<&mut Gauge>,
) {
    fields.iter().fold(0, |at, field| {
        let to = &mut to[at..at + cells.len() * field.size];
        // SAFETY: by the caller's contract, and `to` holds the cells.
        unsafe {
            let (base, to) = (field.region.base, to.as_mut_ptr());
            match &mut shared {
                Some(gauge) => cells.pack_shared(base, field.size, to, gauge),
                None => cells.pack(base, field.size, to, Stores::Cached),
            }
        }
        at + to.len()
    });
}

/// The reverse of [`pack`]. With a sum it adds to the cells.
///
/// # Safety
/// The cells must be of the fields' shape, and nothing else may be using them.
pub(super) unsafe fn unpack(
    from: &[u8],
    fields: &[Rc<Cells>],
    cells: &Selection,
    sum: Option<Sum>,
) {
    fields.iter().fold(0, |at, field| {
        // SAFETY: by the caller's contract.
        unsafe {
            match sum {
                None => cells.unpack(&from[at..], field.region.base, field.size),
                Some(sum) => (sum.add_packed)(&from[at..], cells, field),
            }
        }
        at + cells.len() * field.size
    });
}

/// The bytes that [`pack`] makes of so many cells.
pub(super) fn packed_len(fields: &[Rc<Cells>], cells: usize) -> usize {
    fields.iter().map(|field| cells * field.size).sum()
}

/// Where the neighbour's field is in this process, if it is mapped.
pub(super) fn mapped_data(engine: &mut Engine, channel: Id) -> Option<*mut u8> {
    let remote = engine.rma().remote_end(channel)?.ok()?;
    remote.data.mapped().filter(|_| !remote.foreign)
}

impl Face {
    fn word(&self, offset: usize) -> u64 {
        // SAFETY: both words are in the region, and only the neighbour's signals write them.
        unsafe { Word::at(self.words.region.base, offset) }.read()
    }

    /// Lets the neighbour fill this side's halo.
    pub fn invite(&mut self, round: Round<'_>) -> Result<()> {
        self.into.pending = true;
        if self.into.direct || self.invites_gather {
            // A sum clears the word, so that an old stamp is never taken for a new one.
            let stamp = round.sum.map_or(round.stamp, |_| 0);
            let ready = Access::signal(Signal::new(READY_AT, stamp));
            self.control.access(&ready)?;
        }
        Ok(())
    }

    /// Gathers the edge, of `len` bytes, straight into the neighbour's ghosts, if they are mapped
    /// and it is ready. Says whether it did.
    fn gather_in_place(&mut self, round: Round<'_>, len: usize) -> Result<bool> {
        let Some(start) = self.their_ghosts.filter(|_| round.sum.is_none()) else {
            return Ok(false);
        };
        // Reading the stamp orders the neighbour's last use of its ghosts before the stores below.
        let is_ready = || (self.word(READY_AT) == round.stamp).then_some(());
        let looks = u32::try_from(len / BYTES_PER_LOOK + 1).unwrap_or(u32::MAX);
        if taglane_sys::cache::spin(looks, is_ready).is_none() {
            return Ok(false);
        }
        let mut engine = self.control.local.engine();
        for (field, &channel) in round.fields.iter().zip(&self.channels[round.first..]) {
            let (at, len) = (
                start.saturating_mul(field.size),
                self.edge.len() * field.size,
            );
            engine.rma().check_access(channel, at, len)?;
            let ghosts = mapped_data(&mut engine, channel).ok_or(Error::Stale)?;
            // SAFETY: nobody writes the edge of a field that is being exchanged. The range was
            // just checked against the mapping, which lasts as long as the channel.
            unsafe {
                let (base, to) = (field.region.base, ghosts.add(at));
                (self.edge).pack_shared(base, field.size, to, &mut self.gauge);
            }
        }
        Ok(true)
    }

    /// Sends this side's edge, or has the engine do so when the neighbour is ready.
    pub fn send(&mut self, round: Round<'_>) -> Result<()> {
        self.out.pending = true;
        let count = round.sum.map_or(self.edge.len(), |_| self.halo.len());
        let len = packed_len(round.fields, count);
        (self.control.local.engine().traffic(self.control.peer)).count_face(len);
        if !self.out.direct {
            let is_in_place = self.gather_in_place(round, len)?;
            let cells = round.sum.map_or(&self.edge, |_| &self.halo);
            let lane = self.out.lane()?;
            let (header, body) = lane.acquire()?.split_at_mut(HEADER_BYTES);
            header[..16].copy_from_slice(&round.header());
            if is_in_place {
                // The slot's watchdog publishes the ghosts too.
                return lane.publish(HEADER_BYTES);
            }
            let shared = self.is_mapped.then_some(&mut self.gauge);
            // SAFETY: the fields are being exchanged, so nobody writes the cells that are sent.
            unsafe { pack(round.fields, cells, body, shared) };
            return lane.publish(HEADER_BYTES + len);
        }
        let fields = round.fields.iter().zip(&self.channels[round.first..]);
        let rail = self.rail.map(|local| Rail {
            local,
            remote: local,
        });
        let puts = fields.flat_map(|(field, &channel)| {
            let strips = self.puts.iter().map(|strip| strip.scaled(field.size));
            strips.map(move |strip| Rows {
                channel,
                region: field.region,
                count: strip.count,
                len: strip.len,
                from: strip.from,
                to: strip.to,
                rail,
            })
        });
        let signals = [READY_AT, DONE_AT].map(|offset| Signal::new(offset, round.stamp));
        let mut engine = self.control.local.engine();
        // SAFETY: the fields cannot be written until the trigger's outcome is in, or else until the
        // engine has let go of them. Their channels outlive `control`.
        unsafe {
            engine.with_rma(|rma| rma.set_trigger(self.control.channel, signals.into(), puts))
        }
    }

    /// Notes what has ended. Says whether a packed face waits for [`unpack`](Self::unpack).
    pub fn poll(&mut self, engine: &mut Engine, round: Round<'_>) -> Result<bool> {
        if self.out.pending {
            if round.clashes_with(self.word(READY_AT)) {
                return Err(self.disagreement(OTHER_FIELDS));
            }
            let sent = match self.out.direct {
                true => engine
                    .rma()
                    .trigger_outcome(self.control.channel)
                    .transpose()?
                    .is_some(),
                false => self.out.lane()?.is_drained(engine),
            };
            self.out.pending = !sent;
        }
        if self.into.pending && self.into.direct {
            self.into.pending = self.word(DONE_AT) != round.stamp;
            if self.into.pending {
                engine.rma().check_channel(self.control.channel)?;
            }
            return Ok(false);
        }
        Ok(self.into.pending && self.into.lane()?.has_news(engine))
    }

    pub fn unpack(&mut self, round: Round<'_>) -> Result<()> {
        let cells = round.sum.map_or(&self.halo, |_| &self.edge);
        let (len, lane) = (packed_len(round.fields, cells.len()), self.into.lane()?);
        let (message, header) = (lane.receive()?, round.header());
        if message.get(8..16).is_some_and(|sum| *sum != header[8..]) {
            return Err(
                self.disagreement("it is summing other numbers, or only one rank is summing")
            );
        }
        let is_in_place =
            message.len() == HEADER_BYTES && self.invites_gather && round.sum.is_none();
        if !is_in_place && message.len() != HEADER_BYTES + len || message[..8] != header[..8] {
            return Err(self.disagreement(OTHER_FIELDS));
        }
        if !is_in_place {
            // SAFETY: the fields' state keeps these cells from being lent, and no neighbour is
            // writing them.
            unsafe { unpack(&message[HEADER_BYTES..], round.fields, cells, round.sum) };
        }
        self.into.pending = false;
        self.into.lane()?.release()
    }

    #[cold]
    fn disagreement(&self, what: &str) -> Error {
        Error::Mismatch {
            rank: self.control.peer,
            what: what.into(),
        }
    }
}
