//! Taking packets from a ring, and returning their room as credits.
#![allow(unsafe_code)]

use taglane_request::Bytes;

use super::ring::{
    ABORT_AT, CREDIT_WORDS, CREDITS_AT, Geometry, INLINE_BYTES, LINE, Position, REVOKED_AT,
    THROTTLE_BIT,
};
use super::wire::{HEADER_BYTES, Header, Kind, Raw, Violation, WholeMessages, round_up};
use super::word::{Polling, Word};

/// The receiving end of a ring.
#[derive(Debug)]
pub struct Reader {
    geometry: Geometry,
    inbox: *mut u8,
    next: Position,
    credited: Position,
    credits_sent: u32,
}

// SAFETY: the pointer names transport memory, which is tied to no thread.
unsafe impl Send for Reader {}

impl Reader {
    /// # Safety
    /// `inbox` must be this rank's whole inbox, and stay valid while the reader or any packet
    /// from it is used.
    pub unsafe fn new(geometry: Geometry, inbox: *mut u8) -> Self {
        Self {
            geometry,
            inbox,
            next: geometry.origin(),
            credited: geometry.origin(),
            credits_sent: 0,
        }
    }

    #[inline]
    pub fn polling(&self) -> Polling<'_> {
        // SAFETY: the flag is the first word of the inbox.
        Polling(unsafe { Word::at(self.inbox, 0) })
    }

    /// Whether the peer has given up on this link.
    pub fn is_aborted(&self) -> bool {
        // SAFETY: the abort word is inside the inbox.
        unsafe { Word::at(self.inbox, ABORT_AT) }.read() != 0
    }

    /// Whether the peer has said that its buffers may no longer hold the messages that it offered.
    pub fn keys_are_revoked(&self) -> bool {
        // SAFETY: the revocation word is inside the inbox.
        unsafe { Word::at(self.inbox, REVOKED_AT) }.read() != 0
    }

    /// The header of the next packet, if it has arrived.
    #[inline(always)]
    pub fn peek(&self) -> Option<Header> {
        // SAFETY: a slot lies inside the inbox. The acquire pairs with the release in
        // `Writer::write`, or with the device's signal.
        let word = unsafe { Word::at(self.inbox, self.geometry.slot_at(self.next.slot)) };
        let header = Header(word.read());
        (header.sequence() == self.next.slot.wrapping_add(1) as u16).then_some(header)
    }

    /// The packet that `peek` found, and where the data ring goes on after it.
    #[inline(always)]
    fn locate(&self, header: Header) -> Result<(Raw<'static>, u32), Violation> {
        let (len, slot) = (header.len(), self.geometry.slot_at(self.next.slot));
        let (mut at, mut end) = (slot + HEADER_BYTES, self.next.data);
        if len > INLINE_BYTES || header.is(Kind::Batch) {
            if header.wraps() {
                end = end.wrapping_add(self.geometry.left_in_lap(end));
            }
            if len > self.geometry.left_in_lap(end) as usize {
                return Err(Violation("a packet runs past the end of its ring"));
            }
            at = self.geometry.data_at() + self.geometry.data_offset(end);
            end = end.wrapping_add(round_up(len, LINE) as u32);
        }
        // SAFETY: a slot lies inside the inbox, and the payload was just checked to lie in its
        // slot or in the data ring.
        let (argument, payload) = unsafe {
            (
                self.inbox.add(slot + 8).cast::<u64>().read(),
                Bytes::new(self.inbox.add(at), len),
            )
        };
        Ok((
            Raw {
                header,
                argument,
                payload,
            },
            end,
        ))
    }

    /// Moves past the packet that `peek` found. Its bytes stay as they are until the next credit.
    #[inline(always)]
    pub fn take(&mut self, header: Header) -> Result<Raw<'static>, Violation> {
        let (raw, data) = self.locate(header)?;
        let slot = self.next.slot.wrapping_add(1);
        self.next = Position { slot, data };
        Ok(raw)
    }

    /// Looks up to `polls` times for the next packet, and takes it if it is well formed and
    /// `wanted` accepts its header and argument.
    #[inline(always)]
    pub fn await_and_take(
        &mut self,
        polls: u32,
        wanted: impl FnOnce(Header, u64) -> bool,
    ) -> Option<Raw<'static>> {
        let slot = self.next.slot.wrapping_add(1);
        let header = (0..polls).find_map(|_| self.peek())?;
        let (raw, data) = self.locate(header).ok()?;
        wanted(header, raw.argument).then(|| {
            self.next = Position { slot, data };
            raw
        })
    }

    /// The slots from here to the next credit. They are consumed by [`pass`](Self::pass).
    #[inline(always)]
    pub fn slots(&self) -> Slots {
        let left = (self.geometry.slots / 4)
            .saturating_sub(self.next.slot.wrapping_sub(self.credited.slot));
        Slots {
            geometry: self.geometry,
            inbox: self.inbox,
            next: self.next.slot,
            end: self.next.slot.wrapping_add(left),
        }
    }

    #[inline(always)]
    pub fn pass(&mut self, slots: Slots) {
        self.next.slot = slots.next;
    }

    /// Whether enough has been consumed to be worth a credit.
    #[inline(always)]
    pub fn owes_credit(&self) -> bool {
        self.next.slot.wrapping_sub(self.credited.slot) >= self.geometry.slots / 4
            || self.next.data.wrapping_sub(self.credited.data) >= self.geometry.data / 4
    }

    /// Releases all that was taken. Gives the word to write and its offset in the peer's inbox.
    pub fn credit(&mut self, throttled: bool) -> (usize, u64) {
        self.credited = self.next;
        self.credits_sent = self.credits_sent.wrapping_add(1);
        let word = u64::from(self.credits_sent as u8) << 56
            | if throttled { THROTTLE_BIT } else { 0 }
            | u64::from(self.next.slot as u16) << 32
            | u64::from(self.next.data);
        let offset = CREDITS_AT + 8 * (self.credits_sent % CREDIT_WORDS) as usize;
        (offset, word)
    }

    /// A number that changes with every packet or batch.
    pub fn position(&self) -> u32 {
        self.next.slot
    }
}

/// A reader's place among messages that lie in their slots, small enough to stay in registers.
#[derive(Clone, Copy, Debug)]
pub struct Slots {
    geometry: Geometry,
    inbox: *mut u8,
    next: u32,
    end: u32,
}

impl WholeMessages<'static> for Slots {
    #[inline(always)]
    fn front(&self) -> Option<Raw<'static>> {
        // SAFETY: a slot lies inside the reader's inbox and holds `INLINE_BYTES` of payload. The
        // acquire is that of `Reader::peek`.
        unsafe {
            let slot = self.inbox.add(self.geometry.slot_at(self.next));
            let header = Header(Word::at(slot, 0).read());
            if self.next == self.end || header.sequence() != self.next.wrapping_add(1) as u16 {
                return None;
            }
            let payload = Bytes::new(slot.add(HEADER_BYTES), header.whole_within(INLINE_BYTES)?);
            let argument = slot.add(8).cast::<u64>().read();
            Some(Raw {
                header,
                argument,
                payload,
            })
        }
    }

    #[inline(always)]
    fn skip(&mut self, _len: usize) {
        self.next = self.next.wrapping_add(1);
    }
}
