//! The eager ring: one direction of a link, in the receiver's inbox.
//!
//! ```text
//! 0     polling flag     written by the owner; see `word::Polling`
//! 256   credit words     written by the peer: 16 for the opposite ring, then its abort word and its
//!                        revocation word
//! 512   slots            64 bytes each: header, argument, up to 48 bytes of payload
//! ...   data ring        longer payloads, each starting on a line
//! ```
//!
//! A slot's header is its signal. No payload is ever stored over a header, so old bytes cannot
//! be taken for one, and the owner never writes a line that the peer or a device writes.
//!
//! Where the inbox is mapped, packets are written in place. Elsewhere they gather in a staging
//! ring at the sender and travel as one batch, with a slot's header as the put's signal.

use super::wire::HEADER_BYTES;

pub(super) const LINE: usize = 64;
pub(super) const CREDITS_AT: usize = 256;
const SLOTS_AT: usize = 512;
pub(super) const INLINE_BYTES: usize = LINE - HEADER_BYTES;

/// Each credit returns a quarter of the slots or of the data ring, so at most eight are unread.
/// With twice as many words, read in turn, a late put never lands on a newer credit.
pub(super) const CREDIT_WORDS: u32 = 16;

/// In a credit: the receiver is over its budget for unexpected messages.
pub(super) const THROTTLE_BIT: u64 = 1 << 48;

/// Where a peer says that it has given up on this link.
pub const ABORT_AT: usize = CREDITS_AT + 8 * CREDIT_WORDS as usize;

/// Where a peer says that the buffers whose keys it has sent may no longer hold their messages.
pub(super) const REVOKED_AT: usize = ABORT_AT + 8;

/// The sizes of a ring, which all ranks of a job share.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Geometry {
    pub(super) slots: u32,
    pub(super) data: u32,
}

impl Geometry {
    /// `data` is a power of two, of at least 16 KiB.
    pub fn new(data: usize) -> Self {
        assert!(data.is_power_of_two() && (16 << 10..=4 << 20).contains(&data));
        Self {
            slots: (data / 256).min(512) as u32,
            data: data as u32,
        }
    }

    pub fn data_bytes(self) -> usize {
        self.data as usize
    }

    pub fn inbox_bytes(self) -> usize {
        self.data_at() + self.data_bytes()
    }

    /// A quarter of the ring, which always fits once the receiver has caught up.
    pub fn max_payload(self) -> usize {
        self.data_bytes() / 4 - HEADER_BYTES
    }

    pub(super) fn data_at(self) -> usize {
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

    /// Where a reader owes a credit, after one at `position`.
    pub(super) fn next_credit(self, position: Position) -> Position {
        Position {
            slot: position.slot.wrapping_add(self.slots / 4),
            data: position.data.wrapping_add(self.data / 4),
        }
    }

    /// Both counters start four laps before they wrap, so that every long run tests the wrap.
    /// No sequence number of the first lap is then zero, which is what a new inbox holds.
    pub(super) fn origin(self) -> Position {
        Position {
            slot: (4 * self.slots).wrapping_neg(),
            data: (4 * self.data).wrapping_neg(),
        }
    }
}

/// How many slots and data bytes have gone by.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Position {
    pub slot: u32,
    pub data: u32,
}
