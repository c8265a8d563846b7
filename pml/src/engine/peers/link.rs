//! The state of one connected pair.

use taglane_request::{Buffer, Id};
use taglane_tag::Envelope;

use super::backlog::Backlog;
use super::channel::wire::{Header, Kind, MessageHead, Violation};
use super::channel::{Geometry, Reach, Reader, Writer};
use super::rings::Rings;
use super::staging::Staging;
use super::stillness::Stillness;
use crate::engine::diag::counters::Traffic;
use crate::engine::diag::trace::Serial;
use crate::engine::matching::Payload;

/// The length of a piece in mapped memory. Each piece costs its reader a cache miss that it cannot
/// overlap with a copy, so shorter ones lose more than their pipelining gains.
const PIECE: usize = 16 << 10;

/// A message that would still have this many pieces takes longer ones, up to that length. They save
/// a tenth of its time. Fewer or longer ones would leave the reader waiting for the first.
const LEAST_PIECES: usize = 8;
const LONGEST_PIECE: usize = 2 * PIECE;

/// Up to this length, pieces gain less than the packet that opens them costs.
const WHOLE: usize = 3 * PIECE;

/// Past this length a message gains nothing by sharing its signal with others.
const GROUP_LIMIT: usize = 512;

/// An eager message that is arriving in pieces. It joins the unexpected queue only when whole.
#[derive(Debug)]
pub struct Partial {
    pub head: MessageHead,
    pub received: usize,
    pub serial: Serial,
    pub sink: Sink,
}

/// Where the pieces of a message go.
#[derive(Debug)]
pub enum Sink {
    Receive(Id),
    Copy(Payload),
    /// A counted receive has counted it, and wants none of its bytes.
    Nowhere,
}

/// Which paths a link's messages may take.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Paths {
    Any,
    /// Only the general ones, because the rank is closing or every message must be traced.
    General,
    /// None: its peer is gone.
    Closed,
}

/// How far a rank that is closing has come with a peer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Goodbye {
    Unsaid,
    /// The flush that follows it has not ended.
    Flushing,
    Said,
}

/// The lengths at which a link's messages change protocol.
#[derive(Debug, Default)]
struct Limits {
    eager: usize,
    whole: usize,
    grouped: usize,
    /// One more than the longest message that may now go straight into the peer's ring. It is zero
    /// when none may, so that the fast path of a send has a single test.
    direct_below: usize,
}

/// A link's place in the lists of its table.
#[derive(Debug, Default)]
pub(super) struct Listing {
    pub polled: bool,
    pub backlogged: bool,
    /// Of the reader, in sweeps.
    pub idle: Stillness,
    /// The writer's position when the peer's hint word was last told of new messages.
    pub hinted_at: u32,
}

/// How a link's packets reach the peer.
pub(super) enum Carrier {
    /// They are written in place, in a ring of one size.
    Fixed,
    /// They are written in place, in a ring that follows the traffic.
    Adaptive(Rings),
    /// They are put by a device.
    Staged(Staging),
}

pub struct Link {
    reader: Reader,
    writer: Writer,
    carrier: Carrier,
    backlog: Backlog,
    partial: Option<Partial>,
    limits: Limits,
    paths: Paths,
    listing: Listing,
    traffic: Traffic,
    device: usize,
    /// How many rendezvous handshakes and device operations are under way with the peer.
    in_flight: (u32, u32),
    goodbye: Goodbye,
}

impl Link {
    pub(super) fn new(
        (reader, writer, carrier): (Reader, Writer, Carrier),
        device: usize,
        eager: usize,
    ) -> Self {
        let listing = Listing {
            hinted_at: writer.position(),
            ..Listing::default()
        };
        let mut link = Self {
            reader,
            writer,
            carrier,
            backlog: Backlog::default(),
            partial: None,
            limits: Limits::default(),
            paths: Paths::General,
            listing,
            traffic: Traffic::default(),
            device,
            in_flight: (0, 0),
            goodbye: Goodbye::Unsaid,
        };
        link.limits.eager = eager;
        link.update_limits();
        link
    }

    /// Works out the lengths that follow from the size of the writer's ring.
    pub(super) fn update_limits(&mut self) {
        // In mapped memory a long message goes in pieces, so that the receiver copies out while
        // the sender copies in.
        let whole = self.staging().map_or(WHOLE, |_| usize::MAX);
        let (most, limits) = (self.writer.geometry().max_payload(), &mut self.limits);
        limits.whole = most.min(whole).min(limits.eager);
        limits.grouped = GROUP_LIMIT.min(limits.eager).min(most / 4);
        self.update_direct();
    }

    #[inline(always)]
    pub fn reader(&mut self) -> &mut Reader {
        &mut self.reader
    }

    #[inline(always)]
    pub fn writer(&mut self) -> &mut Writer {
        &mut self.writer
    }

    /// It is there unless the peer's inbox is mapped.
    #[inline]
    pub fn staging(&mut self) -> Option<&mut Staging> {
        match &mut self.carrier {
            Carrier::Staged(staging) => Some(staging),
            _ => None,
        }
    }

    /// They are there if it may leave its home ring.
    #[inline]
    pub fn rings(&mut self) -> Option<&mut Rings> {
        match &mut self.carrier {
            Carrier::Adaptive(rings) => Some(rings),
            _ => None,
        }
    }

    /// Says whether a send whose last byte was just written must wait: for the put of its batch, or
    /// for the window to reach it. If so, it is kept until then.
    pub fn complete_later(&mut self, id: Id) -> bool {
        let end = self.writer.next();
        match &mut self.carrier {
            Carrier::Staged(staging) => staging.add_send(id),
            Carrier::Adaptive(rings) if !self.writer.is_in_window(end) => {
                rings.defer(id, &self.writer)
            }
            _ => return false,
        }
        true
    }

    /// Takes in the credits that have arrived, and notes which deferred sends they cover.
    pub(super) fn read_credits(&mut self) -> Result<(), Violation> {
        self.writer.read_credits()?;
        self.update_direct();
        if let (Carrier::Adaptive(rings), true) = (&mut self.carrier, self.writer.is_open()) {
            rings.note_credits(&self.writer);
        }
        Ok(())
    }

    #[inline]
    pub fn backlog(&mut self) -> &mut Backlog {
        &mut self.backlog
    }

    /// Whether a message has begun to arrive in pieces, and is not whole yet.
    #[inline(always)]
    pub fn has_partial(&self) -> bool {
        self.partial.is_some()
    }

    /// Takes that message out, unless it lacks fewer than `len` bytes.
    pub fn take_partial(&mut self, len: usize) -> Option<Partial> {
        (self.partial).take_if(|partial| len <= partial.head.len - partial.received)
    }

    pub fn keep_partial(&mut self, partial: Partial) {
        self.partial = Some(partial);
    }

    #[inline(always)]
    pub fn traffic(&mut self) -> &mut Traffic {
        &mut self.traffic
    }

    pub(super) fn counted(&self) -> (usize, Traffic) {
        (self.device, self.traffic)
    }

    pub(super) fn listing(&mut self) -> &mut Listing {
        &mut self.listing
    }

    /// Which of the rank's devices it uses.
    #[inline]
    pub fn device(&self) -> usize {
        self.device
    }

    #[inline(always)]
    pub fn is_mapped(&self) -> bool {
        self.writer.is_mapped()
    }

    /// Whether packets can be written: at once in mapped memory, and else after the greeting.
    pub fn is_open(&self) -> bool {
        !self.is_closed()
            && !matches!(&self.carrier, Carrier::Staged(staging) if !staging.is_greeted())
    }

    /// Whether its first put has yet to complete.
    pub fn is_connecting(&self) -> bool {
        !self.is_closed()
            && matches!(&self.carrier, Carrier::Staged(staging) if staging.is_connecting())
    }

    /// Keeps its ring in the poll set for a while longer, although nothing may arrive in it.
    #[inline(always)]
    pub fn note_use(&mut self) {
        self.listing().idle.limit(0);
    }

    /// Whether it was closed because its peer is gone.
    #[inline(always)]
    pub fn is_closed(&self) -> bool {
        self.paths == Paths::Closed
    }

    #[inline(always)]
    pub fn allows_fast_paths(&self) -> bool {
        self.paths == Paths::Any
    }

    /// Whether its ring holds a packet that will be read.
    #[inline(always)]
    pub fn has_arrival(&self) -> bool {
        self.reader.peek().is_some() && !self.is_closed()
    }

    /// The header of that packet, for a caller that looks again and again.
    #[inline(always)]
    pub(super) fn watch(&self) -> Option<Header> {
        self.reader.watch().filter(|_| !self.is_closed())
    }

    /// Whether a whole message may be taken straight from its ring, if one is next.
    #[inline(always)]
    pub fn allows_fast_reads(&self) -> bool {
        self.allows_fast_paths() && !self.has_partial()
    }

    /// Whether a packet with `len` bytes of one message can be written now, and would overtake nothing.
    #[inline(always)]
    pub fn has_way_for(&self, len: usize) -> bool {
        len <= self.limits.whole
            && self.allows_fast_paths()
            && self.backlog.is_empty()
            && !(self.writer.is_throttled() || self.is_connecting())
            && self.writer.has_room(len, Reach::Window)
    }

    /// Numbers that change whenever a packet is written or a deferred send completes.
    pub fn output_mark(&mut self) -> (u32, usize) {
        (
            self.writer.position(),
            self.rings().map_or(0, |rings| rings.deferred()),
        )
    }

    /// Whether anything waits for a credit, or for room in the device.
    pub fn has_backlog(&self) -> bool {
        !self.backlog.is_empty()
            || matches!(&self.carrier, Carrier::Adaptive(rings) if rings.deferred() != 0)
    }

    /// The longest message that is sent eagerly.
    pub fn eager_limit(&self) -> usize {
        self.limits.eager
    }

    /// The longest message that goes in one packet.
    pub fn whole_limit(&self) -> usize {
        self.limits.whole
    }

    /// The length of each piece of a message of `len` bytes.
    pub fn piece_size(&self, len: usize) -> usize {
        let most = self.writer.geometry().max_payload() & !63;
        match self.is_mapped() {
            true => ((len / LEAST_PIECES) & !63)
                .clamp(PIECE, LONGEST_PIECE)
                .min(most),
            false => most,
        }
    }

    /// Whether a rendezvous handshake is open with the peer.
    pub fn has_handshakes(&self) -> bool {
        self.in_flight.0 != 0
    }

    /// Counts a handshake that has opened, or with -1 one that has ended.
    pub fn count_handshake(&mut self, change: i32) {
        self.in_flight.0 = self.in_flight.0.wrapping_add_signed(change);
    }

    pub(super) fn operations(&mut self) -> &mut u32 {
        &mut self.in_flight.1
    }

    /// Whether a put, get or flush to the peer has yet to be reported to its owner.
    pub fn has_operations(&self) -> bool {
        self.in_flight.1 != 0
    }

    pub fn has_said_goodbye(&self) -> bool {
        self.goodbye != Goodbye::Unsaid
    }

    pub fn goodbye(&self) -> Goodbye {
        self.goodbye
    }

    pub fn set_goodbye(&mut self, goodbye: Goodbye) {
        self.goodbye = goodbye;
    }

    /// Sets the paths of a link that is not closed.
    pub(super) fn set_paths(&mut self, paths: Paths) {
        if !self.is_closed() {
            self.paths = paths;
            self.update_direct();
        }
    }

    /// Works out whether sends may bypass the backlog. They may not overtake a send that waits
    /// there, nor be written behind an open batch, nor go to a peer that throttles this rank.
    #[inline]
    pub fn update_direct(&mut self) {
        let direct = self.allows_fast_paths()
            && self.writer.is_direct()
            && !self.writer.is_throttled()
            && self.backlog.sends() == 0;
        self.limits.direct_below = if direct { self.limits.whole + 1 } else { 0 };
    }

    /// Writes a whole message straight into the peer's mapped ring, and says whether the peer needs
    /// a doorbell. `None` means that nothing was done.
    #[inline(always)]
    pub fn write_direct(&mut self, envelope: Envelope, buffer: &Buffer) -> Option<bool> {
        let len = buffer.len();
        if len >= self.limits.direct_below {
            return None;
        }
        let header = Header::new(Kind::Eager, envelope.epoch, len);
        let tag = envelope.tag.bits();
        if let Some(bytes) = buffer.as_bytes()
            && let Some(needs_doorbell) = self.writer.write_inline(header, tag, bytes)
        {
            self.traffic.count_eager(len);
            return Some(needs_doorbell);
        }
        self.write_outside_slot(header, tag, *buffer)
    }

    #[inline(never)]
    fn write_outside_slot(&mut self, header: Header, tag: u64, buffer: Buffer) -> Option<bool> {
        // The general path reads credits too, but here it would find no better ring to move to.
        if self.writer.room(Reach::Window).0 == 0
            && self.writer.geometry().slots() >= Geometry::USUAL_SLOTS
        {
            self.read_credits()
                .ok()
                .filter(|()| !self.writer.is_throttled())?;
        }
        (self
            .writer
            .write(Reach::Window, header, tag, |to| buffer.read(0, to)))
        .then(|| {
            self.traffic.count_eager(buffer.len());
            self.writer.needs_doorbell()
        })
    }

    /// Adds a short message to a batch in the peer's mapped ring, which is open if `continues`.
    #[inline(always)]
    pub(super) fn add_to_group(
        &mut self,
        continues: bool,
        envelope: Envelope,
        buffer: &Buffer,
    ) -> bool {
        let len = buffer.len();
        let header = Header::new(Kind::Eager, envelope.epoch, len);
        let tag = envelope.tag.bits();
        let Some(bytes) = buffer.as_bytes() else {
            return false;
        };
        let added = (continues || len < self.limits.direct_below)
            && len <= self.limits.grouped
            && (self.writer).stage(
                Reach::Window,
                (header, len),
                tag,
                #[inline(always)]
                |mut to| to.put(bytes),
            );
        if added {
            self.traffic.count_eager(len);
            self.limits.direct_below = 0;
        }
        added
    }
}
