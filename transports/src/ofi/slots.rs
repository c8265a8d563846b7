//! Room for operations in flight: contexts that never move, and a registered frame for a note.
//!
//! ```text
//! 0                64                   128
//! | note's context | transfer's context | frame ...
//! ```
#![allow(unsafe_code)]

use std::ffi::c_void;
use std::ops::{Index, IndexMut};

use super::endpoint::{Buffer, Endpoint, Registration};
use super::wire::HEADER;
use crate::{Pages, Peer, Result, Token};

const CONTEXT: usize = size_of::<ofi_sys::fi_context2>();

/// Slots are made this many at a time. Only the pages that notes touch take memory.
const CHUNK: usize = 128;

/// One of the two operations that a slot can have in the provider.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Part {
    Note,
    Transfer,
}

/// What a slot is doing.
#[derive(Default)]
pub(super) struct Slot {
    /// Whom it sends to. A slot that receives, or is free, has no peer.
    pub peer: Option<Peer>,
    /// What to report when both parts have ended.
    pub token: Option<Token>,
    /// Its note is in the peer's backlog.
    pub queued: bool,
    /// Which parts the provider holds.
    pub posted: [bool; 2],
    /// The length of its note.
    pub len: usize,
    /// The number of its write, if a note may have to wait for that.
    pub write: Option<u64>,
    /// Its note waits for the writes with numbers below this.
    pub after: u64,
    /// One of its parts failed.
    pub failed: bool,
}

impl Slot {
    pub fn is_busy(&self) -> bool {
        self.queued || self.posted != [false; 2]
    }
}

struct Chunk {
    // Declared before the pages, so that it closes before they are unmapped.
    registration: Option<Registration>,
    pages: Pages,
}

/// Every slot. The table grows to the most that were ever in use.
#[derive(Default)]
pub(super) struct Slots {
    stride: usize,
    chunks: Vec<Chunk>,
    slots: Vec<Slot>,
    free: Vec<usize>,
}

impl Slots {
    pub fn new(frame: usize) -> Self {
        Self {
            stride: (2 * CONTEXT + frame).next_multiple_of(64),
            ..Self::default()
        }
    }

    pub fn take(&mut self, endpoint: &mut Endpoint) -> Result<usize> {
        loop {
            match self.free.pop() {
                Some(slot) => return Ok(slot),
                None => self.grow(endpoint)?,
            }
        }
    }

    #[cold]
    fn grow(&mut self, endpoint: &mut Endpoint) -> Result<()> {
        let len = CHUNK * self.stride;
        let pages = Pages::new(len)?;
        let registration = (endpoint.profile.mr_mode & ofi_sys::FI_MR_LOCAL != 0)
            // SAFETY: the chunk keeps the pages mapped for longer than the registration.
            .then(|| unsafe { endpoint.register(pages.base(), len, None) })
            .transpose()?;
        self.chunks.push(Chunk {
            registration,
            pages,
        });
        let first = self.slots.len();
        self.slots.resize_with(first + CHUNK, Slot::default);
        self.free.reserve(first + CHUNK);
        self.free.extend((first..first + CHUNK).rev());
        Ok(())
    }

    /// Takes back a slot that is not busy.
    pub fn give(&mut self, slot: usize) -> Slot {
        debug_assert!(!self.slots[slot].is_busy());
        self.free.push(slot);
        std::mem::take(&mut self.slots[slot])
    }

    pub fn len(&self) -> usize {
        self.slots.len()
    }

    fn base(&self, slot: usize) -> *mut u8 {
        let pages = &self.chunks[slot / CHUNK].pages;
        pages.base().wrapping_add(slot % CHUNK * self.stride)
    }

    pub fn context(&self, slot: usize, part: Part) -> *mut c_void {
        self.base(slot).wrapping_add(part as usize * CONTEXT).cast()
    }

    /// Takes back a context from the provider. Error entries can hold ones that are not ours.
    pub fn complete(&mut self, context: *mut c_void) -> Option<(usize, Part)> {
        let (chunk, offset) = self.chunks.iter().enumerate().find_map(|(index, chunk)| {
            let offset = context.addr().wrapping_sub(chunk.pages.base().addr());
            (offset < CHUNK * self.stride).then_some((index, offset))
        })?;
        let slot = chunk * CHUNK + offset / self.stride;
        let part = match offset % self.stride {
            0 => Part::Note,
            CONTEXT => Part::Transfer,
            _ => return None,
        };
        std::mem::take(&mut self.slots[slot].posted[part as usize]).then_some((slot, part))
    }

    /// The first `len` bytes of a slot's frame.
    pub fn frame(&self, slot: usize, len: usize) -> Buffer {
        assert!(2 * CONTEXT + len <= self.stride, "a note outgrew its frame");
        let registration = self.chunks[slot / CHUNK].registration.as_ref();
        Buffer {
            base: self.base(slot).wrapping_add(2 * CONTEXT),
            len,
            descriptor: registration.map_or(std::ptr::null_mut(), Registration::descriptor),
        }
    }

    /// Writes a note into a slot that has none posted.
    pub fn fill(&mut self, slot: usize, header: &[u8; HEADER], payload: &[u8]) {
        assert!(!self.slots[slot].posted[Part::Note as usize]);
        let frame = self.frame(slot, HEADER + payload.len());
        // SAFETY: the frame has that length, the provider does not hold it, and `self` is
        // borrowed alone.
        let bytes = unsafe { std::slice::from_raw_parts_mut(frame.base, frame.len) };
        bytes[..HEADER].copy_from_slice(header);
        bytes[HEADER..].copy_from_slice(payload);
        self.slots[slot].len = frame.len;
    }
}

impl Index<usize> for Slots {
    type Output = Slot;

    fn index(&self, slot: usize) -> &Slot {
        &self.slots[slot]
    }
}

impl IndexMut<usize> for Slots {
    fn index_mut(&mut self, slot: usize) -> &mut Slot {
        &mut self.slots[slot]
    }
}
