//! Putting packets in a ring, as far as its reader's credits allow.
#![allow(unsafe_code)]

use std::ptr;

use taglane_request::{Bytes, Space};
use taglane_sys::Stores;

use super::credits::Credits;
use super::lookahead::{STREAMED_FROM, StoreTrials, claim_slots};
use super::ring::{
    COUNT_AT, Geometry, INLINE_BYTES, LINE, Position, REVOKED_AT, Reach, Ring, WAITING_AT,
};
use super::wire::{HEADER_BYTES, Header, Kind, STAMP_BYTES, STAMPED, Violation, round_up, stamp};
use super::word::{Polling, Word};
use crate::atomic::{Ordering, fence};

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
    /// Its base is null unless it is mapped.
    ring: Ring,
    /// The peer's data ring if it is mapped, or the staging ring.
    data: *mut u8,
    credits: Credits,
    /// The length of the open batch, which starts at the ring's position.
    batch: u32,
    /// How long it may grow with no further claim. It is zero while none is open.
    batch_room: u32,
    /// The next payload was moved to the start of the data ring.
    wrapped: bool,
    /// It has been opened, and not shut.
    open: bool,
    /// The reader has been asked to wake this rank with each credit.
    waiting: bool,
    trials: StoreTrials,
    /// The peer's inbox, and where it was left.
    home: Ring,
    /// This rank's inbox, where a network's credits arrive.
    own: *mut u8,
}

// SAFETY: the pointers name transport memory, which is tied to no thread.
unsafe impl Send for Writer {}

// Opening, switching and credits.
impl Writer {
    /// A writer with no room until it is opened.
    ///
    /// # Safety
    /// `own` must be this rank's inbox, and stay valid for as long as the writer is used.
    pub unsafe fn new(geometry: Geometry, own: *mut u8) -> Self {
        let ring = Ring::new(geometry, ptr::null_mut());
        Self {
            ring,
            data: ptr::null_mut(),
            credits: Credits::none(&ring),
            batch: 0,
            batch_room: 0,
            wrapped: false,
            open: false,
            waiting: false,
            trials: StoreTrials::default(),
            home: ring,
            own,
        }
    }

    /// # Safety
    /// `inbox` must be the peer's whole inbox, and stay valid for as long as the writer is used.
    pub unsafe fn open_mapped(&mut self, inbox: *mut u8) {
        (self.home.base, self.open) = (inbox, true);
        self.enter(self.home, true);
    }

    /// Opens it to a ring of the geometry that the reader has chosen.
    ///
    /// # Safety
    /// `staging` must be as long as that data ring, and stay valid while the writer is used.
    pub unsafe fn open_staged(&mut self, geometry: Geometry, staging: *mut u8) {
        self.ring = Ring::new(geometry, ptr::null_mut());
        self.home = self.ring;
        (self.data, self.open) = (staging, true);
        self.credits.begin(&self.ring, true);
    }

    fn enter(&mut self, ring: Ring, opens: bool) {
        (self.ring, self.wrapped) = (ring, false);
        self.data = ring.base.wrapping_add(ring.geometry.data_at());
        self.credits.begin(&ring, opens);
    }

    /// Ends a mapped ring with a packet that sends its reader to a new one, which has `name` in
    /// the transport, or with `None` home. The caller must then use the doorbell. Unless `opens`,
    /// all of the new ring is reserve until the reader has come to it.
    ///
    /// # Safety
    /// The writer must be open, with no batch. A new ring must stay valid until the next switch,
    /// and home may be chosen only once [the reader has come](Self::has_reader) to another.
    pub unsafe fn switch(&mut self, to: Option<(u64, Ring)>, opens: bool) {
        let (name, ring) = to.unwrap_or((0, self.home));
        let (slot, Geometry { slots, data }) = (self.ring.next_slot(), ring.geometry);
        let header = self.advance(Header::new(Kind::Switch, 0, 16), 0);
        // SAFETY: no other packet may take the last free slot. The reader may free the ring as soon
        // as it sees the header, so that is the last thing that is touched.
        unsafe {
            slot.add(8)
                .cast::<[u64; 3]>()
                .write([name, slots.into(), data.into()]);
            Word::at(slot, 0).publish(header.0);
        }
        if self.ring.base == self.home.base {
            self.home = self.ring;
        }
        self.enter(ring.after(&self.ring), opens);
    }

    /// Refuses everything from now on, and no longer touches any ring but the home.
    pub fn shut(&mut self) {
        if self.ring.base != self.home.base {
            self.ring = self.home;
        }
        (self.batch, self.batch_room, self.open) = (0, 0, false);
        self.credits.end(&self.ring);
    }

    pub fn is_open(&self) -> bool {
        self.open
    }

    pub fn geometry(&self) -> Geometry {
        self.ring.geometry
    }

    #[inline]
    pub fn is_mapped(&self) -> bool {
        !self.ring.base.is_null()
    }

    #[inline(always)]
    pub fn is_throttled(&self) -> bool {
        self.credits.is_throttled()
    }

    /// Whether the reader was seen in the present ring, and so has left all before it.
    pub fn has_reader(&self) -> bool {
        self.credits.any_was_read()
    }

    /// Whether packets can be written in place now.
    #[inline]
    pub fn is_direct(&self) -> bool {
        self.is_mapped() && self.batch == 0
    }

    /// Takes in the credits that have arrived.
    pub fn read_credits(&mut self) -> Result<(), Violation> {
        match self.open {
            // SAFETY: both are live while the writer is open.
            true => unsafe { self.credits.refresh(&self.ring, self.own) },
            false => Ok(()),
        }
    }

    /// Says whether the reader of a mapped ring must wake this rank when it gives a credit.
    pub fn await_credit(&mut self, waiting: bool) {
        if self.is_mapped() && std::mem::replace(&mut self.waiting, waiting) != waiting {
            // SAFETY: the word lies inside the inbox.
            unsafe { Word::at(self.home.base, WAITING_AT) }.publish(waiting.into());
        }
    }

    /// Stores a flag in the peer's mapped inbox, as a signal-only put would.
    pub fn store(&self, offset: usize, value: u64) {
        assert!(self.is_mapped() && offset <= REVOKED_AT);
        // SAFETY: the word lies inside the inbox.
        unsafe { Word::at(self.home.base, offset & !7) }.publish(value);
    }

    /// Tells the owner of a mapped inbox to trust nothing more that it reads from this rank's
    /// buffers. It asks for those messages by CTS instead.
    pub fn revoke_keys(&self) {
        self.store(REVOKED_AT, 1);
        // Orders that store before any that reuses a buffer. The peer reads, fences, then checks.
        fence(Ordering::SeqCst);
    }

    /// Whether streaming stores have proved the faster, as for a reader that shares no cache.
    pub fn streams(&self) -> bool {
        self.trials.stores() == Stores::Streaming
    }

    /// Whether the reader of a mapped ring needs a doorbell to see what was just stored.
    #[inline]
    pub fn needs_doorbell(&self) -> bool {
        // SAFETY: the flag is the first word of the ring.
        self.is_mapped() && Polling(unsafe { Word::at(self.ring.base, 0) }).needs_doorbell()
    }
}

// Room. None of this reads credits.
impl Writer {
    /// Where the next packet goes.
    pub fn next(&self) -> Position {
        self.ring.next
    }

    /// A number that changes with every packet or batch.
    pub fn position(&self) -> u32 {
        self.ring.count()
    }

    /// The position at which the reader of a mapped link gave its last credit, in whichever ring.
    pub fn reader_position(&self) -> Option<u32> {
        // SAFETY: the word lies inside the inbox.
        let count =
            (self.is_mapped()).then(|| unsafe { Word::at(self.home.base, COUNT_AT) }.read())?;
        (count != 0).then_some(count as u32)
    }

    /// Whether all that was written before `position` of the present ring lies within the window.
    pub fn is_in_window(&self, position: Position) -> bool {
        let (slots, bytes) = position.left_until(self.credits.limit(Reach::Window));
        slots >= 0 && bytes >= 0
    }

    /// The slots and data bytes that are free.
    pub fn room(&self, reach: Reach) -> (usize, usize) {
        let (slots, bytes) = self.ring.next.left_until(self.credits.limit(reach));
        (slots.max(0) as usize, bytes.max(0) as usize)
    }

    /// How much of the data ring's end must be skipped for a slot and `span` contiguous bytes, if
    /// there is room for them.
    #[inline(always)]
    fn fit(&self, span: u32, reach: Reach) -> Option<u32> {
        let left = self.ring.geometry.left_in_lap(self.ring.next.data);
        let skip = if span > left { left } else { 0 };
        let (slots, bytes) = self.ring.next.left_until(self.credits.limit(reach));
        (slots > 0 && bytes >= (skip + span) as i32).then_some(skip)
    }

    /// Whether a packet with `len` bytes of payload can be written or staged now. If a batch is
    /// open, sealing it may make room.
    pub fn has_room(&self, len: usize, reach: Reach) -> bool {
        let span = match self.is_direct() {
            _ if len > self.ring.geometry.max_payload() => return false,
            true => span_of(len),
            false => batch_span(self.batch as usize + HEADER_BYTES + round_up(len, 8)),
        };
        (self.batch == 0 || span <= self.batch_limit()) && self.fit(span, reach).is_some()
    }

    #[inline(always)]
    fn claim(&mut self, span: u32, reach: Reach) -> bool {
        let Some(skip) = self.fit(span, reach) else {
            return false;
        };
        if skip != 0 {
            self.ring.next.data = self.ring.next.data.wrapping_add(skip);
            self.wrapped = true;
        }
        true
    }

    /// Takes the next slot and `span` data bytes, and gives the header that publishes them.
    #[inline(always)]
    fn advance(&mut self, header: Header, span: u32) -> Header {
        self.ring.next = self.ring.next.plus(Position::new(1, span));
        let wraps = span != 0 && std::mem::take(&mut self.wrapped);
        header.placed(self.ring.next.slot as u16, wraps)
    }

    #[inline(always)]
    fn next_data(&self) -> *mut u8 {
        (self.data).wrapping_add(self.ring.geometry.data_offset(self.ring.next.data))
    }
}

/// The bytes of the data ring that a payload takes when it is written in place.
#[inline(always)]
fn span_of(len: usize) -> u32 {
    match len {
        ..=INLINE_BYTES => 0,
        _ => round_up(len, LINE) as u32,
    }
}

/// The bytes that a batch with `len` bytes of packets may take.
#[inline(always)]
fn batch_span(len: usize) -> u32 {
    round_up(len + STAMP_BYTES, LINE) as u32
}

// Single packets, written in place.
impl Writer {
    /// Writes and publishes a packet in a mapped ring. False if there is no room.
    #[inline(always)]
    pub fn write(
        &mut self,
        reach: Reach,
        header: Header,
        argument: u64,
        fill: impl FnOnce(Space<'_>),
    ) -> bool {
        debug_assert!(self.batch == 0, "an open batch lies where this would go");
        let (len, span) = (header.len(), span_of(header.len()));
        if !self.is_mapped() || !self.claim(span, reach) {
            return false;
        }
        let stores = match span {
            STREAMED_FROM.. => self.trials.stores(),
            _ => Stores::Cached,
        };
        // SAFETY: the ring is mapped, and `claim` has found the room.
        unsafe { self.publish((header, len), argument, span, |to| fill(to.with(stores))) };
        if span >= STREAMED_FROM {
            let left = self.ring.geometry.left_in_lap(self.ring.next.data);
            let free = self.room(Reach::Reserve).1.min(left as usize);
            // SAFETY: the reader has released those bytes, and they lie before the ring's end.
            unsafe { self.trials.count(span, self.next_data(), free) };
        }
        true
    }

    /// As [`write`](Self::write) within the window, for a payload that fits its slot. It makes no
    /// call. Says whether the reader needs a doorbell.
    #[inline(always)]
    pub fn write_inline(
        &mut self,
        header: Header,
        argument: u64,
        payload: Bytes<'_>,
    ) -> Option<bool> {
        let (base, limit) = (self.ring.base, self.credits.limit(Reach::Window));
        if payload.len() > INLINE_BYTES || base.is_null() || self.ring.next.left_until(limit).0 <= 0
        {
            return None;
        }
        // SAFETY: the ring is mapped, and a slot is free that holds the payload. The polling flag
        // is the first word of the ring.
        unsafe {
            self.publish(
                (header, payload.len()),
                argument,
                0,
                #[inline(always)]
                |mut to| to.put(payload),
            );
            Some(Polling(Word::at(base, 0)).needs_doorbell())
        }
    }

    /// # Safety
    /// The ring must be mapped. The reader must have released the next slot, and `span` bytes
    /// before the end of the data ring. `len` must fit those, or the slot if `span` is zero.
    #[inline(always)]
    unsafe fn publish(
        &mut self,
        (header, len): (Header, usize),
        argument: u64,
        span: u32,
        fill: impl FnOnce(Space<'_>),
    ) {
        let slot = self.ring.next_slot();
        // SAFETY: by the caller's contract.
        unsafe {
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
            claim_slots(&self.ring, self.credits.limit(Reach::Window).slot);
        }
    }
}

// Batches.
impl Writer {
    /// How long the open batch may grow.
    #[inline(always)]
    fn batch_limit(&self) -> u32 {
        let geometry = self.ring.geometry;
        (geometry.left_in_lap(self.ring.next.data)).min(geometry.data / 4)
    }

    /// Adds a packet, whose header says that it has `len` bytes, to the open batch.
    /// False if there is no room.
    #[inline(always)]
    pub fn stage(
        &mut self,
        reach: Reach,
        (header, len): (Header, usize),
        argument: u64,
        fill: impl FnOnce(Space<'_>),
    ) -> bool {
        let size = HEADER_BYTES + round_up(len, 8);
        let end = self.batch + size as u32;
        if end > self.batch_room && !self.extend_batch(batch_span(end as usize), reach) {
            return false;
        }
        // SAFETY: `claim` found the whole batch before the end of the ring. The peer has consumed
        // what was there, so the device has read it.
        unsafe {
            let packet = self.next_data().add(self.batch as usize);
            packet.cast::<[u64; 2]>().write([header.0, argument]);
            fill(Space::new(packet.add(HEADER_BYTES), len));
        }
        self.batch = end;
        true
    }

    #[inline(always)]
    fn extend_batch(&mut self, span: u32, reach: Reach) -> bool {
        if self.batch != 0 && span > self.batch_limit() || !self.claim(span, reach) {
            return false;
        }
        let credited = self.ring.next.left_until(self.credits.limit(reach)).1;
        self.batch_room = self.batch_limit().min(credited as u32) - STAMP_BYTES as u32;
        true
    }

    /// Closes the open batch, if there is one.
    #[inline]
    pub fn seal(&mut self) -> Option<Frame> {
        let (mut len, mut epoch) = (std::mem::take(&mut self.batch) as usize, 0);
        self.batch_room = 0;
        if len != 0 && !self.is_mapped() {
            let stamp = stamp(self.position().wrapping_add(1));
            // SAFETY: `extend_batch` has claimed room for this aligned word after the packets.
            unsafe { self.next_data().add(len).cast::<u64>().write(stamp) };
            (len, epoch) = (len + STAMP_BYTES, STAMPED);
        }
        let Ring { geometry, next, .. } = self.ring;
        let (staging_offset, span) = (geometry.data_offset(next.data), round_up(len, LINE));
        (len != 0).then(|| Frame {
            staging_offset,
            inbox_offset: geometry.data_at() + staging_offset,
            len,
            signal_offset: geometry.slot_at(next.slot),
            signal: self
                .advance(Header::new(Kind::Batch, epoch, len), span as u32)
                .0,
        })
    }

    /// Publishes the open batch, if there is one, in a mapped ring.
    #[inline]
    pub fn publish_batch(&mut self) {
        if self.is_mapped()
            && let Some(frame) = self.seal()
        {
            // SAFETY: the ring is mapped, and the window's slots are released. The store pairs with
            // the acquire in `Reader::peek`.
            unsafe {
                Word::at(self.ring.base, frame.signal_offset).publish(frame.signal);
                claim_slots(&self.ring, self.credits.limit(Reach::Window).slot);
            }
        }
    }
}
