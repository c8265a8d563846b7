//! Credits: how a reader gives room back, and what a writer knows of its room.
//!
//! ```text
//! 63    56 55    49    48    47     32 31      0
//! | number |  zero  |throttle|  slots  |  bytes  |    how far the reader has come
//! ```
//!
//! A mapped ring has one word, which its reader overwrites. Puts may land in any order, so on a
//! network each credit has a word of its own, and they are read by number.
#![allow(unsafe_code)]

use super::ring::{CREDIT_AT, CREDIT_WORDS, CREDITS_AT, Position, Reach, Ring, THROTTLE_BIT};
use super::wire::Violation;
use super::word::Word;

/// Where credit `number` goes in the writer's own inbox, on a network.
pub(super) fn offset_of(number: u64) -> usize {
    CREDITS_AT + 8 * (number % CREDIT_WORDS) as usize
}

pub(super) fn encode(number: u8, consumed: Position, throttles: bool) -> u64 {
    u64::from(number) << 56
        | if throttles { THROTTLE_BIT } else { 0 }
        | u64::from(consumed.slot as u16) << 32
        | u64::from(consumed.data)
}

/// What the credits that were read so far allow.
#[derive(Debug)]
pub(super) struct Credits {
    /// The end of the window, and of the reserve.
    window: Position,
    reserve: Position,
    /// The reader holds too many of this writer's messages, so more must wait here.
    throttled: bool,
    /// How many have been read. In a mapped ring, the first says that the reader has come to it.
    read: u64,
}

impl Credits {
    /// No room, at the ring's position.
    pub fn none(ring: &Ring) -> Self {
        Self {
            window: ring.next,
            reserve: ring.next,
            throttled: false,
            read: 0,
        }
    }

    #[inline(always)]
    pub fn limit(&self, reach: Reach) -> Position {
        match reach {
            Reach::Window => self.window,
            Reach::Reserve => self.reserve,
        }
    }

    #[inline(always)]
    pub fn is_throttled(&self) -> bool {
        self.throttled
    }

    pub fn any_was_read(&self) -> bool {
        self.read != 0
    }

    /// Begins an empty ring. Unless `opens`, all of it is reserve until its first credit.
    pub fn begin(&mut self, ring: &Ring, opens: bool) {
        self.grant(ring, ring.next);
        self.read = 0;
        if !opens {
            self.window = ring.next.plus(Position::new(u32::MAX, 0));
        }
    }

    /// Allows nothing more.
    pub fn end(&mut self, ring: &Ring) {
        (self.window, self.reserve) = (ring.next, ring.next);
    }

    fn grant(&mut self, ring: &Ring, consumed: Position) {
        self.window = consumed.plus(ring.geometry.window());
        self.reserve = consumed.plus(ring.geometry.capacity());
    }

    /// Takes in the credits that have arrived: in the ring itself if it is mapped, and else in `own`.
    ///
    /// # Safety
    /// `own` must be this rank's inbox, and the ring must be live unless its base is null.
    pub unsafe fn refresh(&mut self, ring: &Ring, own: *mut u8) -> Result<(), Violation> {
        // The acquires pair with the release of a credit, and order the peer's reads before our
        // next writes.
        if !ring.base.is_null() {
            // SAFETY: the word lies inside the ring.
            let credit = unsafe { Word::at(ring.base, CREDIT_AT) }.read();
            return if credit == 0 {
                Ok(())
            } else {
                self.accept(ring, credit)
            };
        }
        loop {
            // SAFETY: that is one of the credit words of the inbox.
            let credit = unsafe { Word::at(own, offset_of(self.read + 1)) }.read();
            if (credit >> 56) as u8 != (self.read + 1) as u8 {
                return Ok(());
            }
            self.accept(ring, credit)?;
        }
    }

    fn accept(&mut self, ring: &Ring, credit: u64) -> Result<(), Violation> {
        let unread_slots = u32::from((ring.next.slot as u16).wrapping_sub((credit >> 32) as u16));
        let consumed = Position::new(ring.next.slot.wrapping_sub(unread_slots), credit as u32);
        let unread_data = ring.next.data.wrapping_sub(consumed.data);
        if unread_slots >= ring.geometry.slots || unread_data > ring.geometry.data {
            return Err(Violation("it gave credit for more than was sent"));
        }
        (self.read, self.throttled) = (self.read + 1, credit & THROTTLE_BIT != 0);
        self.grant(ring, consumed);
        Ok(())
    }
}
