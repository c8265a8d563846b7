//! Taking packets from a ring, and returning their room as credits.
#![allow(unsafe_code)]

use taglane_request::Bytes;
use taglane_sys::cache::prefetch;

use super::credits;
use super::ring::{
    ABORT_AT, COUNT_AT, CREDIT_AT, Geometry, INLINE_BYTES, LINE, Position, REVOKED_AT, Ring,
    WAITING_AT,
};
use super::wire::{HEADER_BYTES, Header, Kind, Raw, Violation, WholeMessages, round_up};
use super::word::{Polling, Word};

/// The most bytes of the data ring that are watched with a slot. Watching more takes the lines from a writer
/// that is still filling them, which costs it more than the reader gains.
const WATCHED: u32 = 512;

/// The receiving end of a ring.
#[derive(Debug)]
pub struct Reader {
    ring: Ring,
    /// A credit is owed once either count reaches this.
    due: Position,
    credits_sent: u64,
    /// The last credit told the writer to hold its messages back.
    throttles: bool,
    /// How many bytes of the data ring are [watched](Self::watch).
    watched: u32,
    /// The link's inbox, and where it was left.
    home: Ring,
}

/// The header in a slot, if it is that of the packet that has `number` before it.
///
/// # Safety
/// The slot must be one of a live inbox.
#[inline(always)]
unsafe fn header_in(slot: *mut u8, number: u32) -> Option<Header> {
    // SAFETY: by the caller's contract. The acquire pairs with the release in `Writer::publish`,
    // or with the device's signal.
    let header = Header(unsafe { Word::at(slot, 0) }.read());
    (header.sequence() == number.wrapping_add(1) as u16).then_some(header)
}

impl Reader {
    /// # Safety
    /// `inbox` must be this rank's whole inbox, and stay valid while the reader or any packet
    /// from it is used.
    pub unsafe fn new(geometry: Geometry, inbox: *mut u8) -> Self {
        let ring = Ring::new(geometry, inbox);
        Self {
            ring,
            due: ring.next.plus(geometry.credit_step()),
            credits_sent: 0,
            throttles: false,
            watched: 0,
            home: ring,
        }
    }

    /// Goes on in a new mapped ring, or with `None` at home. A credit is owed at once, which tells
    /// the writer that the old ring has been left.
    ///
    /// # Safety
    /// The ring must stay valid until the next switch, and while any packet from it is used.
    pub unsafe fn switch(&mut self, to: Option<Ring>) {
        if self.ring.base == self.home.base {
            self.polling().set(false);
            self.credit_in_place(false);
            self.home = self.ring;
        }
        self.ring = to.unwrap_or(self.home).after(&self.ring);
        self.due = self.ring.next;
    }

    #[inline]
    pub fn polling(&self) -> Polling<'_> {
        // SAFETY: the flag is the first word of the inbox.
        Polling(unsafe { Word::at(self.ring.base, 0) })
    }

    /// Whether the peer has given up on this link.
    pub fn is_aborted(&self) -> bool {
        // SAFETY: the abort word is inside the inbox.
        unsafe { Word::at(self.home.base, ABORT_AT) }.read() != 0
    }

    /// Whether the peer has said that its buffers may no longer hold the messages that it offered.
    pub fn keys_are_revoked(&self) -> bool {
        // SAFETY: the revocation word is inside the inbox.
        unsafe { Word::at(self.home.base, REVOKED_AT) }.read() != 0
    }

    /// The header of the next packet, if it has arrived.
    #[inline(always)]
    pub fn peek(&self) -> Option<Header> {
        // SAFETY: a slot lies inside the inbox.
        unsafe { header_in(self.ring.next_slot(), self.ring.next.slot) }
    }

    /// As [`peek`](Self::peek), for a caller that looks again and again. A payload outside its slot
    /// would cost a second cache miss after the first, so the lines that it will take are watched too,
    /// if it is as short as the last.
    #[inline(always)]
    pub fn watch(&self) -> Option<Header> {
        let mut line = 0;
        while line < self.watched as usize {
            let Ring { geometry, next, .. } = self.ring;
            let at = geometry.data_at() + geometry.data_offset(next.data) + line;
            prefetch(self.ring.base.wrapping_add(at));
            line += LINE;
        }
        self.peek()
    }

    /// Moves past the next packet, after which the data ring goes on at `data`.
    #[inline(always)]
    fn pass_packet(&mut self, data: u32) {
        let span = data.wrapping_sub(self.ring.next.data);
        self.watched = if span <= WATCHED { span } else { 0 };
        self.ring.next = Position::new(self.ring.next.slot.wrapping_add(1), data);
    }

    /// The packet that has arrived in the next slot, and where the data ring goes on after it.
    #[inline(always)]
    fn locate(&self, slot: *mut u8, header: Header) -> Result<(Raw<'static>, u32), Violation> {
        let (len, mut end) = (header.len(), self.ring.next.data);
        let mut start = slot.wrapping_add(HEADER_BYTES);
        if len > INLINE_BYTES || header.is(Kind::Batch) {
            if header.wraps() {
                end = end.wrapping_add(self.ring.geometry.left_in_lap(end));
            }
            if len > self.ring.geometry.left_in_lap(end) as usize {
                return Err(Violation("a packet runs past the end of its ring"));
            }
            let at = self.ring.geometry.data_at() + self.ring.geometry.data_offset(end);
            start = self.ring.base.wrapping_add(at);
            end = end.wrapping_add(round_up(len, LINE) as u32);
        }
        // SAFETY: a slot lies inside the inbox, and the payload was just checked to lie in its
        // slot or in the data ring.
        let (argument, payload) =
            unsafe { (slot.add(8).cast::<u64>().read(), Bytes::new(start, len)) };
        Ok((Raw::new(header, argument, payload), end))
    }

    /// Moves past the packet that `peek` found. Its bytes stay as they are until the next credit.
    #[inline(always)]
    pub fn take(&mut self, header: Header) -> Result<Raw<'static>, Violation> {
        let (raw, data) = self.locate(self.ring.next_slot(), header)?;
        self.pass_packet(data);
        Ok(raw)
    }

    /// As [`take`](Self::take), but only if `accept` makes something of the packet.
    #[inline(always)]
    pub fn take_if<T>(
        &mut self,
        header: Header,
        accept: impl FnOnce(Raw<'static>) -> Option<T>,
    ) -> Option<T> {
        let (raw, data) = self.locate(self.ring.next_slot(), header).ok()?;
        let taken = accept(raw)?;
        self.pass_packet(data);
        Some(taken)
    }

    /// Whether the next packet is the FIN of this handshake.
    pub fn has_fin(&self, send_handshake: u64) -> bool {
        let header = self.peek().filter(|header| header.is(Kind::Fin));
        let fin = header.and_then(|header| self.locate(self.ring.next_slot(), header).ok());
        fin.is_some_and(|(raw, _)| raw.argument == send_handshake)
    }

    /// The slots from here to the next credit. They are consumed by [`pass`](Self::pass).
    #[inline(always)]
    pub fn slots(&self) -> Slots {
        let left = (self.due.slot.wrapping_sub(self.ring.next.slot) as i32).max(0) as u32;
        Slots {
            geometry: self.ring.geometry,
            inbox: self.ring.base,
            next: self.ring.next.slot,
            end: self.ring.next.slot.wrapping_add(left),
        }
    }

    #[inline(always)]
    pub fn pass(&mut self, slots: Slots) {
        self.ring.next.slot = slots.next;
    }

    /// Whether enough has been consumed to be worth a credit.
    #[inline(always)]
    pub fn owes_credit(&self) -> bool {
        let (next, due) = (self.ring.next, self.due);
        (next.slot.wrapping_sub(due.slot) & next.data.wrapping_sub(due.data)) as i32 >= 0
    }

    fn note_credit(&mut self, throttles: bool) {
        self.due = self.ring.next.plus(self.ring.geometry.credit_step());
        self.throttles = throttles;
    }

    pub fn has_throttled(&self) -> bool {
        self.throttles
    }

    /// Releases all that was taken. Gives the word to put and its offset in the peer's inbox.
    pub fn credit(&mut self, throttles: bool) -> (usize, u64) {
        self.note_credit(throttles);
        self.credits_sent += 1;
        let word = credits::encode(self.credits_sent as u8, self.ring.next, throttles);
        (credits::offset_of(self.credits_sent), word)
    }

    /// Releases all that was taken from a mapped ring. Says whether its writer waits for that.
    pub fn credit_in_place(&mut self, throttles: bool) -> bool {
        self.note_credit(throttles);
        let (ring, home) = (self.ring.base, self.home.base);
        let words = [(ring, CREDIT_AT), (home, COUNT_AT), (home, WAITING_AT)];
        // SAFETY: each word lies inside its ring.
        let [credit, count, waiting] = words.map(|(base, at)| unsafe { Word::at(base, at) });
        count.publish(1 << 32 | u64::from(self.ring.count()));
        credit.publish(credits::encode(1, self.ring.next, throttles));
        // This is the handshake of `Polling`, with the credit as its message.
        crate::atomic::compiler_fence(crate::atomic::Ordering::SeqCst);
        waiting.read() != 0
    }

    /// A number that changes with every packet or batch.
    pub fn position(&self) -> u32 {
        self.ring.count()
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
        // SAFETY: a slot lies inside the reader's inbox and holds `INLINE_BYTES` of payload.
        unsafe {
            let slot = self.inbox.add(self.geometry.slot_at(self.next));
            let header = header_in(slot, self.next).filter(|_| self.next != self.end)?;
            let payload = Bytes::new(slot.add(HEADER_BYTES), header.whole_within(INLINE_BYTES)?);
            Some(Raw::new(header, slot.add(8).cast::<u64>().read(), payload))
        }
    }

    #[inline(always)]
    fn skip(&mut self, _len: usize) {
        self.next = self.next.wrapping_add(1);
    }
}
