//! The eager ring: one direction of a link, in memory of the receiver's.
//!
//! ```text
//! 0     polling flag     written by the reader; see `word::Polling`
//! 256   credit           written by the reader, where the ring is mapped; then its count of packets
//! 512   credit words     written by the peer, where it is not: 24 for the opposite ring
//! 704   flags            written by the peer: it has aborted, revoked its keys, or awaits a credit
//! 768   slots            64 bytes each: header, argument, up to 48 bytes of payload
//! ...   data ring        longer payloads, each starting on a line
//! ```
//!
//! The first three parts are 256 bytes apart on every processor, since the two ends may have
//! different ones. So no credit disturbs the line of the polling flag, which every send reads.
//!
//! A slot's header is its signal. No payload is ever stored over a header, so old bytes cannot
//! be taken for one, and the owner never writes a line that the peer or a device writes.
//!
//! Where the ring is mapped, packets are written in place. Elsewhere they gather in a staging
//! ring at the sender and travel as one batch, with a slot's header as the put's signal. The batch
//! ends in a stamp, by which its reader knows that it is whole.
//!
//! A link begins on its home ring, the inbox that the transport gave it. A mapped link may move to
//! another ring by a `Switch` packet. That is the last packet that the old ring carries, so the two
//! ends always have one stream and nothing can overtake.

use super::wire::{HEADER_BYTES, STAMP_BYTES};

pub(super) const LINE: usize = 64;
/// The widest line of any processor or device.
const PART: usize = 256;
pub(super) const CREDIT_AT: usize = PART;
/// Where in its home the reader of a mapped link says how many packets it has read, in all rings.
pub(super) const COUNT_AT: usize = CREDIT_AT + 8;
pub(super) const CREDITS_AT: usize = 2 * PART;
const SLOTS_AT: usize = 3 * PART;
pub(super) const INLINE_BYTES: usize = LINE - HEADER_BYTES;

/// Each credit returns a quarter of the slots or of the data ring, so at most eight are unread, and
/// one that lifts a throttle may follow each. With more words than that, read in turn, a late put
/// never lands on a newer credit.
pub(super) const CREDIT_WORDS: u64 = 24;

/// In a credit: the receiver holds too many of this sender's messages.
pub(super) const THROTTLE_BIT: u64 = 1 << 48;

/// Where in its home ring a peer says that it has given up on this link.
pub const ABORT_AT: usize = CREDITS_AT + 8 * CREDIT_WORDS as usize;

/// Where it says that the buffers whose keys it has sent may no longer hold their messages.
pub(super) const REVOKED_AT: usize = ABORT_AT + 8;

/// Where in its home the writer of a mapped link says that a credit must wake it.
pub(super) const WAITING_AT: usize = REVOKED_AT + 8;

const _: () = assert!(PART >= taglane_sys::cache::PADDING && WAITING_AT + 8 <= SLOTS_AT);
const _: () = assert!(Geometry::QUIET.inbox_bytes() <= 4096);

/// The sizes of a ring. Both are powers of two.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Geometry {
    pub(super) slots: u32,
    pub(super) data: u32,
}

impl Geometry {
    /// The home of a quiet pair, which fits one page.
    pub const QUIET: Self = Self {
        slots: 16,
        data: 2 << 10,
    };

    /// The least data of any other ring, and the most that a header's length can span.
    pub const LEAST_DATA: usize = 16 << 10;
    pub const MOST_DATA: usize = 4 << 20;

    /// The most slots that a header's sequence number tells apart from the lap before, with room.
    pub const MOST_SLOTS: usize = 16 << 10;

    /// More slots than this would only spread a stream of short messages over more of the cache.
    pub const USUAL_SLOTS: usize = 512;

    /// The usual ring for so many bytes of data.
    pub fn new(data: usize) -> Self {
        Self::exact((data / 256).min(Self::USUAL_SLOTS), data).expect("a ring can have that size")
    }

    /// A ring of these sizes, if there can be one.
    pub fn exact(slots: usize, data: usize) -> Option<Self> {
        let allowed = (64..=Self::MOST_SLOTS).contains(&slots)
            && (Self::LEAST_DATA..=Self::MOST_DATA).contains(&data);
        (allowed && slots.is_power_of_two() && data.is_power_of_two()).then_some(Self {
            slots: slots as u32,
            data: data as u32,
        })
    }

    pub fn slots(self) -> usize {
        self.slots as usize
    }

    pub const fn data_bytes(self) -> usize {
        self.data as usize
    }

    pub const fn inbox_bytes(self) -> usize {
        self.data_at() + self.data_bytes()
    }

    /// The longest payload that always fits the window once the reader has caught up.
    pub fn max_payload(self) -> usize {
        match self {
            Self::QUIET => self.data_bytes() / 2,
            _ => self.data_bytes() / 4 - HEADER_BYTES - STAMP_BYTES,
        }
    }

    pub(super) const fn data_at(self) -> usize {
        SLOTS_AT + self.slots as usize * LINE
    }

    #[inline]
    pub(super) fn slot_at(self, position: u32) -> usize {
        SLOTS_AT + (position & (self.slots - 1)) as usize * LINE
    }

    #[inline]
    pub(super) fn data_offset(self, position: u32) -> usize {
        (position & (self.data - 1)) as usize
    }

    /// The bytes from `position` to the end of the data ring.
    #[inline]
    pub(super) fn left_in_lap(self, position: u32) -> u32 {
        self.data - (position & (self.data - 1))
    }

    /// How far any packet may run ahead of the reader. The rest is the [reserve](Reach::Reserve).
    pub(super) fn window(self) -> Position {
        let reserved = if self == Self::QUIET {
            0
        } else {
            self.data / 4
        };
        Position::new(self.slots - self.slots / 4, self.data - reserved)
    }

    /// How far the reserve reaches. The last slot is kept for a `Switch`.
    pub(super) fn capacity(self) -> Position {
        Position::new(self.slots - 1, self.data)
    }

    /// How much is read before a credit is owed. A quiet ring has no room to leave any unreturned.
    pub(super) fn credit_step(self) -> Position {
        match self {
            Self::QUIET => Position::new(1, self.data),
            _ => Position::new(self.slots / 4, self.data / 4),
        }
    }

    /// Both counters start four laps before they wrap, so that every long run tests the wrap.
    /// No sequence number of the first lap is then zero, which is what a new inbox holds.
    pub(super) fn origin(self) -> Position {
        Position::new(
            (4 * self.slots).wrapping_neg(),
            (4 * self.data).wrapping_neg(),
        )
    }
}

/// How much of a ring a packet may use.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Reach {
    /// Three quarters. This is for a packet whose sender waits until it is written.
    Window,
    /// All of it. This is for a short packet that must leave before the present call returns.
    Reserve,
}

/// How many slots and data bytes have gone by.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Position {
    pub(super) slot: u32,
    pub(super) data: u32,
}

impl Position {
    pub(super) fn new(slot: u32, data: u32) -> Self {
        Self { slot, data }
    }

    #[inline(always)]
    pub(super) fn plus(self, more: Self) -> Self {
        Self::new(
            self.slot.wrapping_add(more.slot),
            self.data.wrapping_add(more.data),
        )
    }

    /// The slots and bytes from here to `limit`. They are negative past it.
    #[inline(always)]
    pub(super) fn left_until(self, limit: Self) -> (i32, i32) {
        let slots = limit.slot.wrapping_sub(self.slot);
        (slots as i32, limit.data.wrapping_sub(self.data) as i32)
    }
}

/// The memory of a ring, and where one of its ends stands.
#[derive(Clone, Copy, Debug)]
pub struct Ring {
    pub(super) geometry: Geometry,
    pub(super) base: *mut u8,
    pub(super) next: Position,
    /// What makes `next.slot` the link's count of packets, in this ring and all before it.
    offset: u32,
}

// SAFETY: the pointer names transport memory, which is tied to no thread.
#[allow(unsafe_code)]
unsafe impl Send for Ring {}

impl Ring {
    /// A ring that has not been used, in zeroed memory.
    pub fn new(geometry: Geometry, base: *mut u8) -> Self {
        let next = geometry.origin();
        Self {
            geometry,
            base,
            next,
            offset: 0,
        }
    }

    /// How many packets or batches the link has carried, from any start.
    #[inline]
    pub(super) fn count(&self) -> u32 {
        self.next.slot.wrapping_add(self.offset)
    }

    /// This ring, as the one that follows `last`.
    pub(super) fn after(self, last: &Self) -> Self {
        let offset = last.count().wrapping_sub(self.next.slot);
        Self { offset, ..self }
    }

    #[inline(always)]
    pub(super) fn next_slot(&self) -> *mut u8 {
        (self.base).wrapping_add(self.geometry.slot_at(self.next.slot))
    }
}
