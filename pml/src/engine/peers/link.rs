//! The state of one connected pair.

use taglane_request::{Buffer, Id};
use taglane_tag::Envelope;

use super::backlog::Backlog;
use super::channel::wire::{Header, Kind, Opening};
use super::channel::{Geometry, Reader, Writer};
use super::staging::Staging;
use crate::engine::diag::counters::Traffic;
use crate::engine::diag::trace::Serial;
use crate::engine::matching::Payload;

/// The length of a piece in mapped memory. Each piece costs its reader a cache miss that it cannot
/// overlap with a copy, so shorter ones lose more than their pipelining gains.
const PIECE: usize = 16 << 10;

/// Up to this length, pieces gain less than the packet that opens them costs.
const WHOLE: usize = 3 * PIECE;

/// Past this length a message gains nothing by sharing its signal with others.
const GROUP_LIMIT: usize = 512;

/// An eager message that is arriving in pieces. It joins the unexpected queue only when whole.
#[derive(Debug)]
pub struct Partial {
    pub opening: Opening,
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

/// The lengths at which a link's messages change protocol.
#[derive(Debug)]
struct Limits {
    eager: usize,
    whole: usize,
    piece: usize,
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
    /// The reader's position at the last sweep, and for how many sweeps it has stood there.
    pub idle: (u32, u8),
    /// The writer's position when the peer's hint word was last told of new messages.
    pub hinted_at: u32,
}

pub struct Link {
    reader: Reader,
    writer: Writer,
    staging: Option<Staging>,
    backlog: Backlog,
    partial: Option<Partial>,
    limits: Limits,
    paths: Paths,
    listing: Listing,
    traffic: Traffic,
    device: usize,
    /// How many rendezvous handshakes and device operations are under way with the peer.
    in_flight: (u32, u32),
    said_goodbye: bool,
}

impl Link {
    pub(super) fn new(
        (reader, writer, staging): (Reader, Writer, Option<Staging>),
        (device, geometry, eager): (usize, Geometry, usize),
    ) -> Self {
        // In mapped memory a long message goes in pieces, so that the receiver copies out while
        // the sender copies in.
        let [whole, piece] = staging.as_ref().map_or([WHOLE, PIECE], |_| [usize::MAX; 2]);
        let limits = Limits {
            eager,
            whole: geometry.max_payload().min(whole).min(eager),
            piece: (geometry.max_payload() & !63).min(piece),
            grouped: GROUP_LIMIT.min(eager),
            direct_below: 0,
        };
        let listing = Listing {
            hinted_at: writer.position(),
            ..Listing::default()
        };
        Self {
            reader,
            writer,
            staging,
            backlog: Backlog::default(),
            partial: None,
            limits,
            paths: Paths::General,
            listing,
            traffic: Traffic::default(),
            device,
            in_flight: (0, 0),
            said_goodbye: false,
        }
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
        self.staging.as_mut()
    }

    #[inline]
    pub fn backlog(&mut self) -> &mut Backlog {
        &mut self.backlog
    }

    #[inline(always)]
    pub fn partial(&mut self) -> &mut Option<Partial> {
        &mut self.partial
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
        !self.is_closed() && self.staging.as_ref().is_none_or(Staging::is_greeted)
    }

    /// Whether its first put has yet to complete.
    pub fn is_connecting(&self) -> bool {
        !self.is_closed() && self.staging.as_ref().is_some_and(Staging::is_connecting)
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

    pub fn has_backlog(&self) -> bool {
        !self.backlog.is_empty()
    }

    /// The longest message that is sent eagerly.
    pub fn eager_limit(&self) -> usize {
        self.limits.eager
    }

    /// The longest message that goes in one packet.
    pub fn whole_limit(&self) -> usize {
        self.limits.whole
    }

    /// The length of each piece of a longer one.
    pub fn piece_size(&self) -> usize {
        self.limits.piece
    }

    /// How many rendezvous handshakes are open with the peer.
    pub fn handshakes(&mut self) -> &mut u32 {
        &mut self.in_flight.0
    }

    pub(super) fn operations(&mut self) -> &mut u32 {
        &mut self.in_flight.1
    }

    /// Whether a put, get or flush to the peer has yet to be reported to its owner.
    pub fn has_operations(&self) -> bool {
        self.in_flight.1 != 0
    }

    pub fn has_said_goodbye(&self) -> bool {
        self.said_goodbye
    }

    pub(super) fn note_goodbye(&mut self) {
        self.said_goodbye = true;
    }

    /// Sets the paths of a link that is not closed.
    pub(super) fn set_paths(&mut self, paths: Paths) {
        if !self.is_closed() {
            self.paths = paths;
            self.update_direct();
        }
    }

    /// Works out whether sends may bypass the backlog. They may not overtake a send that waits
    /// there, nor be written behind an open batch.
    #[inline]
    pub fn update_direct(&mut self) {
        let direct =
            self.allows_fast_paths() && self.writer.is_direct() && self.backlog.sends() == 0;
        self.limits.direct_below = if direct { self.limits.whole + 1 } else { 0 };
    }

    /// Writes a whole message straight into the peer's mapped ring, and says whether the peer needs
    /// a doorbell. `None` means that nothing was done.
    #[inline(always)]
    pub fn write_direct(&mut self, envelope: Envelope, buffer: &Buffer) -> Option<bool> {
        let len = buffer.len();
        if len >= self.limits.direct_below || self.writer.is_throttled() {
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
        (self.writer.write(header, tag, |to| buffer.read(0, to))).then(|| {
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
            && !self.writer.is_throttled()
            && (self.writer).stage(
                header,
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
