//! The exchange with one neighbour.
//!
//! ```text
//! direct   <- ready(stamp)      puts into the halo, then done(stamp) ->
//! packed   a slot of a lane: the stamp, then each field's edge ->
//! ```
//!
//! A stamp names an exchange and its fields, so ranks that disagree on those get an error and
//! nothing lands. Each word is written only after its last value was seen, so none is overtaken.
#![allow(unsafe_code)]

use std::ops::Range;
use std::rc::Rc;

use taglane_request::{Gauge, Id, Stores};

use super::field::Cells;
use super::grid::Patch;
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

/// One exchange, as all its faces see it.
#[derive(Clone, Copy)]
pub(super) struct Round<'a> {
    stamp: u64,
    first: usize,
    pub fields: &'a [Rc<Cells>],
}

impl<'a> Round<'a> {
    pub fn new(fields: &'a [Rc<Cells>], serial: u64, range: Range<usize>) -> Self {
        // The top bit sets every stamp apart from fresh memory, also when the serial wraps.
        let (first, count) = (range.start, range.len() as u64);
        Self {
            stamp: 1 << 63 | (serial << FIELD_BITS | first as u64) << FIELD_BITS | count,
            first,
            fields: &fields[range],
        }
    }

    /// Whether a stamp is of this exchange, but names other fields.
    fn clashes_with(&self, stamp: u64) -> bool {
        (1..1 << (2 * FIELD_BITS)).contains(&(stamp ^ self.stamp))
    }
}

/// One direction of the traffic with a neighbour.
pub(super) struct Way {
    pub direct: bool,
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
    pub direction: usize,
    pub control: End,
    pub words: Block<u64>,
    pub edge: Patch,
    pub halo: Patch,
    /// Where `edge` goes in the neighbour's fields.
    pub their_halo: Patch,
    /// By field. The plan keeps them open for longer than `control`.
    pub channels: Vec<Id>,
    pub out: Way,
    pub into: Way,
    /// For packing.
    pub gauge: Gauge,
}

/// Copies a patch of each field to the start of `to`, end to end.
///
/// # Safety
/// The patch must be one of the fields' grid, and nothing may be writing it.
pub(super) unsafe fn pack(fields: &[Rc<Cells>], patch: Patch, to: &mut [u8], stores: Stores) {
    fields.iter().fold(0, |at, field| {
        let patch = patch.scaled(field.size);
        let to = &mut to[at..at + patch.size()];
        // SAFETY: by the caller's contract, and `to` holds the rows.
        unsafe { patch.copy(field.region.base, (to.as_mut_ptr(), patch.dense()), stores) };
        at + patch.size()
    });
}

/// The reverse of [`pack`].
///
/// # Safety
/// The patch must be one of the fields' grid, and nothing else may be using it.
pub(super) unsafe fn unpack(from: &[u8], fields: &[Rc<Cells>], patch: Patch) {
    fields.iter().fold(0, |at, field| {
        let patch = patch.scaled(field.size);
        let from = &from[at..at + patch.size()];
        // SAFETY: by the caller's contract, and `from` holds the rows.
        unsafe {
            patch
                .dense()
                .copy(from.as_ptr(), (field.region.base, patch), Stores::Cached)
        };
        at + patch.size()
    });
}

/// The bytes that [`pack`] makes.
pub(super) fn packed_len(fields: &[Rc<Cells>], patch: Patch) -> usize {
    fields.iter().map(|field| patch.size() * field.size).sum()
}

impl Face {
    fn word(&self, offset: usize) -> u64 {
        // SAFETY: both words are in the region, and only the neighbour's signals write them.
        unsafe { Word::at(self.words.region.base, offset) }.read()
    }

    /// Lets the neighbour fill this side's halo.
    pub fn invite(&mut self, round: Round<'_>) -> Result<()> {
        self.into.pending = true;
        if self.into.direct {
            let ready = Access::signal(Signal::new(READY_AT, round.stamp));
            self.control.access(&ready)?;
        }
        Ok(())
    }

    /// Sends this side's edge, or has the engine do so when the neighbour is ready.
    pub fn send(&mut self, round: Round<'_>) -> Result<()> {
        self.out.pending = true;
        let len = packed_len(round.fields, self.edge);
        (self.control.local.engine().traffic(self.control.peer)).count_face(len);
        if !self.out.direct {
            let lane = self.out.lane()?;
            let (header, body) = lane.acquire()?.split_at_mut(HEADER_BYTES);
            header[..8].copy_from_slice(&round.stamp.to_ne_bytes());
            // SAFETY: the fields are being exchanged, so nobody writes their interior.
            let pack = |stores| unsafe { pack(round.fields, self.edge, body, stores) };
            self.gauge.copy(len, pack);
            return lane.publish(HEADER_BYTES + len);
        }
        let fields = round.fields.iter().zip(&self.channels[round.first..]);
        let puts = fields.map(|(field, &channel)| {
            let [from, to] = [self.edge, self.their_halo].map(|patch| patch.scaled(field.size));
            Rows {
                channel,
                region: field.region,
                count: from.rows,
                len: from.len,
                from: (from.start, from.pitch),
                to: (to.start, to.pitch),
            }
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
                return Err(self.other_fields());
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
        let (len, lane) = (packed_len(round.fields, self.halo), self.into.lane()?);
        let message = lane.receive()?;
        if message.len() != HEADER_BYTES + len || message[..8] != round.stamp.to_ne_bytes() {
            return Err(self.other_fields());
        }
        // SAFETY: the fields are being exchanged, so their halos are not lent, and this side's is
        // not written by the neighbour.
        unsafe { unpack(&message[HEADER_BYTES..], round.fields, self.halo) };
        self.into.pending = false;
        self.into.lane()?.release()
    }

    #[cold]
    fn other_fields(&self) -> Error {
        Error::Mismatch {
            rank: self.control.peer,
            what: "it is exchanging another range of fields".into(),
        }
    }
}
