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
//! Where the inbox is mapped, packets are written in place. Elsewhere they gather in a local
//! twin of the data ring and travel as one batch, with a slot's header as the put's signal.
#![allow(unsafe_code)]

use std::ptr;
use std::sync::atomic::{Ordering, fence};

use taglane_request::{Bytes, Gauge, Space, Stores};
use taglane_sys::cache::prefetch_to_write;

use super::wire::{HEADER_BYTES, Header, Kind, Raw, Violation, WholeMessages, round_up};
use super::word::{Polling, Word};

const LINE: usize = 64;
const CREDITS_AT: usize = 256;
const SLOTS_AT: usize = 512;
const INLINE_BYTES: usize = LINE - HEADER_BYTES;

/// Each credit returns a quarter of the slots or of the data ring, so at most eight are unread.
/// With twice as many words, read in turn, a late put never lands on a newer credit.
const CREDIT_WORDS: u32 = 16;
const THROTTLE_BIT: u64 = 1 << 48;

/// Streaming stores end with a fence, which a shorter payload does not pay for.
const STREAMED_FROM: u32 = 1 << 10;

/// After so many bytes that could be streamed, both ways of storing are timed on so many more.
const TRIAL_INTERVAL: u32 = 512 << 10;
const TRIAL_BYTES: usize = 8 << 10;

/// Where a peer says that it has given up on this link.
pub(super) const ABORT_AT: usize = CREDITS_AT + 8 * CREDIT_WORDS as usize;

/// Where a peer says that the buffers whose keys it has sent may no longer hold their messages.
const REVOKED_AT: usize = ABORT_AT + 8;

/// The sizes of a ring, which all ranks of a job share.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Geometry {
    slots: u32,
    data: u32,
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

    fn data_at(self) -> usize {
        SLOTS_AT + self.slots as usize * LINE
    }

    #[inline]
    fn slot_at(self, position: u32) -> usize {
        SLOTS_AT + (position & (self.slots - 1)) as usize * LINE
    }

    #[inline]
    fn data_offset(self, position: u32) -> usize {
        (position & (self.data - 1)) as usize
    }

    /// The bytes from `position` to the end of the data ring.
    #[inline]
    fn left_in_lap(self, position: u32) -> u32 {
        self.data - (position & (self.data - 1))
    }

    /// Both counters start four laps before they wrap, so that every long run tests the wrap.
    /// No sequence number of the first lap is then zero, which is what a new inbox holds.
    fn origin(self) -> Position {
        Position {
            slot: (4 * self.slots).wrapping_neg(),
            data: (4 * self.data).wrapping_neg(),
        }
    }
}

/// How many slots and data bytes have gone by.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
struct Position {
    slot: u32,
    data: u32,
}

/// A batch that is ready to be put.
#[derive(Clone, Copy, Debug)]
pub(super) struct Frame {
    pub staging_offset: usize,
    pub inbox_offset: usize,
    pub len: usize,
    pub signal_offset: usize,
    pub signal: u64,
}

/// The sending end of a ring.
#[derive(Debug)]
pub(super) struct Writer {
    geometry: Geometry,
    /// The peer's inbox if it is mapped, or null.
    inbox: *mut u8,
    /// The peer's data ring if it is mapped, or its local twin.
    data: *mut u8,
    /// This rank's inbox, where the credits arrive.
    own: *mut u8,
    next: Position,
    limit: Position,
    credits_read: u32,
    /// The length of the open batch, which starts at `next.data`.
    batch: u32,
    /// The next payload was moved to the start of the data ring.
    wrapped: bool,
    open: bool,
    gauge: Gauge,
    /// The bytes until the next trial for `gauge`.
    untried: u32,
    /// The receiver is over its budget, so messages must wait here.
    pub throttled: bool,
    /// A credit claimed more than was sent.
    pub cheated: bool,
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
            wrapped: false,
            open: false,
            gauge: Gauge::default(),
            untried: TRIAL_INTERVAL,
            throttled: false,
            cheated: false,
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
        self.open = true;
        self.grant(self.next);
    }

    /// Refuses everything from now on.
    pub fn shut(&mut self) {
        self.open = false;
        self.batch = 0;
        self.limit = self.next;
    }

    #[inline]
    pub fn is_mapped(&self) -> bool {
        !self.inbox.is_null()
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

    /// Whether the owner of a mapped inbox must be rung to see what was just stored.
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
        while self.open {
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
                self.cheated = true;
                return self.shut();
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
            STREAMED_FROM.. => self.gauge.stores(),
            _ => Stores::Cached,
        };
        // SAFETY: a slot lies inside the inbox. `claim` found `span` bytes before the end of the
        // data ring (no credit grants more than one ring), and the peer has released them.
        unsafe {
            let slot = self.inbox.add(self.geometry.slot_at(self.next.slot));
            let payload = match span {
                0 => slot.add(HEADER_BYTES),
                _ => self.data.add(self.geometry.data_offset(self.next.data)),
            };
            fill(Space::new(payload, len).with(stores));
            slot.add(8).cast::<u64>().write(argument);
            // Pairs with the acquire in `Reader::peek`, and publishes the argument and payload.
            Word::at(slot, 0).publish(self.advance(header, span).0);
        }
        self.claim_slots_ahead();
        if span >= STREAMED_FROM {
            self.untried = self.untried.saturating_sub(span);
            if self.untried == 0 {
                self.try_both_stores();
            }
        }
        if stores == Stores::Cached {
            self.claim_data_ahead(span as usize);
        }
        true
    }

    /// As [`write`](Self::write) for a payload that fits its slot, and gives
    /// [`needs_doorbell`](Self::needs_doorbell). It makes no call, so it also does nothing when it
    /// would have to read credits.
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
        // SAFETY: a slot lies inside the inbox and holds the payload, and the peer has released
        // it. The polling flag is the first word of the inbox.
        unsafe {
            let slot = inbox.add(self.geometry.slot_at(self.next.slot));
            let header = self.advance(header, 0);
            Space::new(slot.add(HEADER_BYTES), payload.len()).put(payload);
            slot.add(8).cast::<u64>().write(argument);
            // Pairs with the acquire in `Reader::peek`, and publishes the argument and payload.
            Word::at(slot, 0).publish(header.0);
            self.claim_slots_ahead();
            Some(Polling(Word::at(inbox, 0)).needs_doorbell())
        }
    }

    /// Takes the lines of the slots after the next few from the reader, which has had them since
    /// the last lap. Stores wait for their lines in order, so a group costs what one does. They
    /// are real stores because some CPUs ignore a prefetch of a line that they already share.
    #[inline(always)]
    fn claim_slots_ahead(&mut self) {
        const GROUP: u32 = 8;
        let next = self.next.slot;
        if next.is_multiple_of(GROUP) && self.limit.slot.wrapping_sub(next) >= 2 * GROUP {
            let group = self.geometry.slot_at(next.wrapping_add(GROUP));
            for slot in 0..GROUP as usize {
                // SAFETY: an aligned group of slots lies inside the inbox, and the peer has
                // released these. It reads a slot's argument only after its header.
                unsafe { self.inbox.add(group + slot * LINE + 8).write_volatile(0) };
            }
        }
    }

    /// Times both ways of storing on lines that the reader has released, if there are enough.
    #[cold]
    fn try_both_stores(&mut self) {
        static ZEROS: [u8; TRIAL_BYTES] = [0; TRIAL_BYTES];
        let free = self.limit.data.wrapping_sub(self.next.data);
        if (free.min(self.geometry.left_in_lap(self.next.data)) as usize) < 2 * TRIAL_BYTES {
            self.untried = TRIAL_INTERVAL / 16;
            return;
        }
        self.untried = TRIAL_INTERVAL;
        let next = self.geometry.data_offset(self.next.data);
        for (stores, at) in [
            (Stores::Cached, next),
            (Stores::Streaming, next + TRIAL_BYTES),
        ] {
            // Stores that are still on their way must not count in a trial, nor stay out of one.
            fence(Ordering::SeqCst);
            self.gauge.time(stores, TRIAL_BYTES, |stores| {
                // SAFETY: both trials lie before the end of the data ring, and are released.
                unsafe {
                    stores.copy_runs((ZEROS.as_ptr(), 0), (self.data.add(at), 0), TRIAL_BYTES, 1)
                };
                fence(Ordering::SeqCst);
            });
        }
    }

    /// Fetches the lines that the next payload will take, if it is as short as the last.
    #[inline(always)]
    fn claim_data_ahead(&self, span: usize) {
        if span <= 8 << 10 {
            let next = self
                .data
                .wrapping_add(self.geometry.data_offset(self.next.data));
            for line in 0..span / LINE {
                prefetch_to_write(next.wrapping_add(line * LINE));
            }
        }
    }

    /// Publishes the open batch, if there is one, in a mapped inbox.
    #[inline]
    pub fn publish_batch(&mut self) {
        if self.is_mapped()
            && let Some(frame) = self.seal()
        {
            // SAFETY: a slot lies inside the inbox. Pairs with the acquire in `Reader::peek`.
            unsafe { Word::at(self.inbox, frame.signal_offset) }.publish(frame.signal);
            self.claim_slots_ahead();
            self.claim_data_ahead(round_up(frame.len, LINE));
        }
    }

    /// Whether a packet with `len` bytes of payload can be written or staged now. If a batch is
    /// open, sealing it may make room.
    pub fn has_room(&mut self, len: usize) -> bool {
        let span = round_up(self.batch as usize + HEADER_BYTES + len, LINE) as u32;
        if self.batch != 0 {
            return span <= self.batch_limit() && self.claim(span);
        }
        // Only looks: a skip is settled when a payload is placed.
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
        let span = round_up(self.batch as usize + size, LINE) as u32;
        if self.batch != 0 && span > self.batch_limit() || !self.claim(span) {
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
        self.batch += size as u32;
        true
    }

    /// Closes the open batch, if there is one.
    #[inline]
    pub fn seal(&mut self) -> Option<Frame> {
        let len = std::mem::take(&mut self.batch) as usize;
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

/// The receiving end of a ring.
#[derive(Debug)]
pub(super) struct Reader {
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

    /// Whether the peer has called [`Writer::revoke_keys`].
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
pub(super) struct Slots {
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
