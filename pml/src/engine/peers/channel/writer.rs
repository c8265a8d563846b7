//! Putting packets in a ring, as far as its reader's credits allow.
#![allow(unsafe_code)]

use std::ptr;
use std::sync::atomic::{Ordering, fence};

use taglane_request::{Bytes, Space};
use taglane_sys::Stores;

use super::lookahead::{STREAMED_FROM, StoreTrials, claim_slots, prefetch_data};
use super::ring::{
    CREDIT_WORDS, CREDITS_AT, Geometry, INLINE_BYTES, LINE, Position, REVOKED_AT, THROTTLE_BIT,
};
use super::wire::{HEADER_BYTES, Header, Kind, round_up};
use super::word::{Polling, Word};

/// A batch that is ready to be put.
#[derive(Clone, Copy, Debug)]
pub struct Frame {
    pub staging_offset: usize,
    pub inbox_offset: usize,
    pub len: usize,
    pub signal_offset: usize,
    pub signal: u64,
}

/// The sending end of a ring.
#[derive(Debug)]
pub struct Writer {
    geometry: Geometry,
    /// The peer's inbox if it is mapped, or null.
    inbox: *mut u8,
    /// The peer's data ring if it is mapped, or the staging ring.
    data: *mut u8,
    /// This rank's inbox, where the credits arrive.
    own: *mut u8,
    next: Position,
    limit: Position,
    credits_read: u32,
    /// The length of the open batch, which starts at `next.data`.
    batch: u32,
    /// How long it may grow with no further claim. It is zero while none is open.
    batch_room: u32,
    /// The next payload was moved to the start of the data ring.
    wrapped: bool,
    state: State,
    /// The receiver is over its budget, so messages must wait here.
    throttled: bool,
    trials: StoreTrials,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum State {
    Open,
    /// It has not been opened yet, or takes nothing more.
    Shut,
    /// It was shut because a credit claimed more than was sent.
    Cheated,
}

// SAFETY: the pointers name transport memory, which is tied to no thread.
unsafe impl Send for Writer {}

impl Writer {
    /// A writer with no room until it is opened.
    ///
    /// # Safety
    /// `own` must be this rank's inbox, and stay valid for as long as the writer is used.
    pub unsafe fn new(geometry: Geometry, own: *mut u8) -> Self {
        Self {
            geometry,
            inbox: ptr::null_mut(),
            data: ptr::null_mut(),
            own,
            next: geometry.origin(),
            limit: geometry.origin(),
            credits_read: 0,
            batch: 0,
            batch_room: 0,
            wrapped: false,
            state: State::Shut,
            throttled: false,
            trials: StoreTrials::default(),
        }
    }

    /// # Safety
    /// `inbox` must be the peer's whole inbox, and stay valid for as long as the writer is used.
    pub unsafe fn open_mapped(&mut self, inbox: *mut u8) {
        self.inbox = inbox;
        // SAFETY: the data ring is the tail of the inbox.
        unsafe { self.open_staged(inbox.add(self.geometry.data_at())) };
    }

    /// # Safety
    /// `staging` must be as long as the data ring, and stay valid while the writer is used.
    pub unsafe fn open_staged(&mut self, staging: *mut u8) {
        self.data = staging;
        self.state = State::Open;
        self.grant(self.next);
    }

    /// Refuses everything from now on.
    pub fn shut(&mut self) {
        self.state = State::Shut;
        (self.batch, self.batch_room) = (0, 0);
        self.limit = self.next;
    }

    #[inline]
    pub fn is_mapped(&self) -> bool {
        !self.inbox.is_null()
    }

    pub fn is_cheated(&self) -> bool {
        self.state == State::Cheated
    }

    #[inline(always)]
    pub fn is_throttled(&self) -> bool {
        self.throttled
    }

    pub fn set_throttled(&mut self, throttled: bool) {
        self.throttled = throttled;
    }

    /// Whether packets can be written in place now.
    #[inline]
    pub fn is_direct(&self) -> bool {
        self.is_mapped() && self.batch == 0
    }

    /// Stores a word in the peer's mapped inbox, as a signal-only put would.
    pub fn store(&self, offset: usize, value: u64) {
        assert!(self.is_mapped() && (CREDITS_AT..=REVOKED_AT).contains(&offset));
        // SAFETY: the offset is that of a credit or abort word, inside the inbox.
        unsafe { Word::at(self.inbox, offset & !7) }.publish(value);
    }

    /// Tells the owner of a mapped inbox to trust nothing more that it reads from this rank's
    /// buffers. It asks for those messages by CTS instead.
    pub fn revoke_keys(&self) {
        self.store(REVOKED_AT, 1);
        // Orders that store before any that reuses a buffer. The peer reads, fences, then checks.
        fence(Ordering::SeqCst);
    }

    /// Whether the owner of a mapped inbox needs a doorbell to see what was just stored.
    #[inline]
    pub fn needs_doorbell(&self) -> bool {
        // SAFETY: the flag is the first word of the inbox.
        self.is_mapped() && Polling(unsafe { Word::at(self.inbox, 0) }).needs_doorbell()
    }

    fn grant(&mut self, consumed: Position) {
        self.limit = Position {
            slot: consumed.slot.wrapping_add(self.geometry.slots),
            data: consumed.data.wrapping_add(self.geometry.data),
        };
    }

    /// Takes in the credits that have arrived.
    #[inline(never)]
    pub fn read_credits(&mut self) {
        while self.state == State::Open {
            let number = self.credits_read.wrapping_add(1);
            let at = CREDITS_AT + 8 * (number % CREDIT_WORDS) as usize;
            // SAFETY: that is one of the credit words of the inbox. The acquire pairs with the
            // release of the credit, and orders the peer's reads before our next writes.
            let credit = unsafe { Word::at(self.own, at) }.read();
            if (credit >> 56) as u8 != number as u8 {
                return;
            }
            let unread_slots = (self.next.slot as u16).wrapping_sub((credit >> 32) as u16);
            let consumed = Position {
                slot: self.next.slot.wrapping_sub(unread_slots.into()),
                data: credit as u32,
            };
            let unread_data = self.next.data.wrapping_sub(consumed.data);
            if u32::from(unread_slots) > self.geometry.slots || unread_data > self.geometry.data {
                self.shut();
                self.state = State::Cheated;
                return;
            }
            self.credits_read = number;
            self.throttled = credit & THROTTLE_BIT != 0;
            self.grant(consumed);
        }
    }

    /// Finds a slot and `span` contiguous bytes of the data ring, skipping its end if need be.
    #[inline(always)]
    fn claim(&mut self, span: u32) -> bool {
        let left = self.geometry.left_in_lap(self.next.data);
        let skip = if span > left { left } else { 0 };
        let fits = |writer: &Self| {
            writer.next.slot != writer.limit.slot
                && writer.limit.data.wrapping_sub(writer.next.data) >= skip + span
        };
        if !fits(self) {
            self.read_credits();
            if !fits(self) {
                return false;
            }
        }
        if skip != 0 {
            self.next.data = self.next.data.wrapping_add(skip);
            self.wrapped = true;
        }
        true
    }

    /// Takes the next slot and `span` data bytes, and gives the header that publishes them.
    #[inline(always)]
    fn advance(&mut self, header: Header, span: u32) -> Header {
        self.next.slot = self.next.slot.wrapping_add(1);
        self.next.data = self.next.data.wrapping_add(span);
        let wraps = span != 0 && std::mem::take(&mut self.wrapped);
        header.placed(self.next.slot as u16, wraps)
    }

    /// Writes and publishes a packet in a mapped inbox. False if there is no room.
    #[inline(always)]
    pub fn write(&mut self, header: Header, argument: u64, fill: impl FnOnce(Space<'_>)) -> bool {
        debug_assert!(self.batch == 0, "an open batch lies where this would go");
        let len = header.len();
        let span = match len {
            ..=INLINE_BYTES => 0,
            _ => round_up(len, LINE) as u32,
        };
        if !self.is_mapped() || !self.claim(span) {
            return false;
        }
        let stores = match span {
            STREAMED_FROM.. => self.trials.stores(),
            _ => Stores::Cached,
        };
        // SAFETY: the inbox is mapped, and `claim` has found the room.
        unsafe { self.publish((header, len), argument, span, |to| fill(to.with(stores))) };
        if span >= STREAMED_FROM {
            let free = self.limit.data.wrapping_sub(self.next.data);
            let free = free.min(self.geometry.left_in_lap(self.next.data));
            // SAFETY: the reader has released those bytes, and they lie before the ring's end.
            unsafe { self.trials.count(span, self.next_data(), free as usize) };
        }
        if stores == Stores::Cached {
            prefetch_data(self.next_data(), span as usize);
        }
        true
    }

    /// As [`write`](Self::write) for a payload that fits its slot. It makes no call, so it also
    /// does nothing when it would have to read credits. Says whether the reader needs a doorbell.
    #[inline(always)]
    pub fn write_inline(
        &mut self,
        header: Header,
        argument: u64,
        payload: Bytes<'_>,
    ) -> Option<bool> {
        let inbox = self.inbox;
        if payload.len() > INLINE_BYTES || inbox.is_null() || self.next.slot == self.limit.slot {
            return None;
        }
        // SAFETY: the inbox is mapped, and a slot is free that holds the payload. The polling flag
        // is the first word of the inbox.
        unsafe {
            self.publish(
                (header, payload.len()),
                argument,
                0,
                #[inline(always)]
                |mut to| to.put(payload),
            );
            Some(Polling(Word::at(inbox, 0)).needs_doorbell())
        }
    }

    /// # Safety
    /// The inbox must be mapped. The reader must have released the next slot, and `span` bytes
    /// before the end of the data ring. `len` must fit those, or the slot if `span` is zero.
    #[inline(always)]
    unsafe fn publish(
        &mut self,
        (header, len): (Header, usize),
        argument: u64,
        span: u32,
        fill: impl FnOnce(Space<'_>),
    ) {
        let inbox = self.inbox;
        // SAFETY: by the caller's contract.
        unsafe {
            let slot = inbox.add(self.geometry.slot_at(self.next.slot));
            let payload = if span == 0 {
                slot.add(HEADER_BYTES)
            } else {
                self.next_data()
            };
            let header = self.advance(header, span);
            fill(Space::new(payload, len));
            slot.add(8).cast::<u64>().write(argument);
            // Pairs with the acquire in `Reader::peek`, and publishes the argument and payload.
            Word::at(slot, 0).publish(header.0);
            claim_slots(self.geometry, self.inbox, self.next.slot, self.limit.slot);
        }
    }

    #[inline(always)]
    fn next_data(&self) -> *mut u8 {
        self.data
            .wrapping_add(self.geometry.data_offset(self.next.data))
    }

    /// Publishes the open batch, if there is one, in a mapped inbox.
    #[inline]
    pub fn publish_batch(&mut self) {
        if self.is_mapped()
            && let Some(frame) = self.seal()
        {
            // SAFETY: the inbox is mapped, and `limit` ends the slots that are released. The store
            // pairs with the acquire in `Reader::peek`.
            unsafe {
                Word::at(self.inbox, frame.signal_offset).publish(frame.signal);
                claim_slots(self.geometry, self.inbox, self.next.slot, self.limit.slot);
            }
            prefetch_data(self.next_data(), round_up(frame.len, LINE));
        }
    }

    /// Whether a packet with `len` bytes of payload can be written or staged now. If a batch is
    /// open, sealing it may make room.
    pub fn has_room(&mut self, len: usize) -> bool {
        let span = round_up(self.batch as usize + HEADER_BYTES + len, LINE) as u32;
        if self.batch != 0 {
            return span <= self.batch_limit() && self.claim(span);
        }
        // This only looks. The end of the ring is skipped when a payload is placed.
        let before = (self.next, self.wrapped);
        let found = self.claim(span);
        (self.next, self.wrapped) = before;
        found
    }

    /// How long the open batch may grow.
    #[inline(always)]
    fn batch_limit(&self) -> u32 {
        self.geometry
            .left_in_lap(self.next.data)
            .min(self.geometry.data / 4)
    }

    /// Adds a packet to the open batch. False if there is no room.
    #[inline(always)]
    pub fn stage(&mut self, header: Header, argument: u64, fill: impl FnOnce(Space<'_>)) -> bool {
        let size = HEADER_BYTES + round_up(header.len(), 8);
        let end = self.batch + size as u32;
        if end > self.batch_room && !self.extend_batch(round_up(end as usize, LINE) as u32) {
            return false;
        }
        let offset = self.geometry.data_offset(self.next.data) + self.batch as usize;
        // SAFETY: `claim` found the whole batch before the end of the ring. The peer has consumed
        // what was there, so the device has read it.
        unsafe {
            let packet = self.data.add(offset);
            packet.cast::<[u64; 2]>().write([header.0, argument]);
            fill(Space::new(packet.add(HEADER_BYTES), header.len()));
        }
        self.batch = end;
        true
    }

    #[inline(always)]
    fn extend_batch(&mut self, span: u32) -> bool {
        if self.batch != 0 && span > self.batch_limit() || !self.claim(span) {
            return false;
        }
        let credited = self.limit.data.wrapping_sub(self.next.data);
        self.batch_room = self.batch_limit().min(credited);
        true
    }

    /// Closes the open batch, if there is one.
    #[inline]
    pub fn seal(&mut self) -> Option<Frame> {
        let len = std::mem::take(&mut self.batch) as usize;
        self.batch_room = 0;
        let staging_offset = self.geometry.data_offset(self.next.data);
        let signal_offset = self.geometry.slot_at(self.next.slot);
        let span = round_up(len, LINE) as u32;
        (len != 0).then(|| Frame {
            staging_offset,
            inbox_offset: self.geometry.data_at() + staging_offset,
            len,
            signal_offset,
            signal: self.advance(Header::new(Kind::Batch, 0, len), span).0,
        })
    }

    /// A number that changes with every packet or batch.
    pub fn position(&self) -> u32 {
        self.next.slot
    }
}
