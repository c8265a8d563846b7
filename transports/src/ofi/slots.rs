//! Room for operations in flight: a context that never moves, and a registered frame for a message.
//!
//! ```text
//! 0         64
//! | context | frame ...
//! ```
#![allow(unsafe_code)]

use std::ffi::c_void;

use super::endpoint::{Buffer, Endpoint, Registration};
use crate::{Pages, Peer, Result};

const CONTEXT: usize = size_of::<ofi_sys::fi_context2>();

/// Slots are made this many at a time. More would mean fewer registrations, and more pinned memory
/// that is never used. Where nothing is pinned, only the pages that messages touch take memory.
const CHUNK: usize = 128;

/// What the provider is doing with a slot.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Use {
    Receive,
    /// With its peer and its operation.
    Send(Peer, u64),
    /// With the range that a get or an atomic into the frame is for.
    Transfer(Peer, u64, Option<(*mut u8, usize)>),
}

struct Chunk {
    // It is declared before the pages, so that it closes before they are unmapped.
    registration: Option<Registration>,
    pages: Pages,
}

/// Every slot. The table grows to the most that were ever in use.
#[derive(Default)]
pub(super) struct Slots {
    stride: usize,
    chunks: Vec<Chunk>,
    uses: Vec<Option<Use>>,
    free: Vec<usize>,
}

impl Slots {
    pub fn new(frame: usize) -> Self {
        Self {
            stride: (CONTEXT + frame).next_multiple_of(64),
            ..Self::default()
        }
    }

    /// A free slot, with its context and its whole frame. It stays free until it is taken.
    pub fn next(&mut self, endpoint: &mut Endpoint) -> Result<(*mut c_void, Buffer)> {
        if self.free.is_empty() {
            self.grow(endpoint)?;
        }
        let slot = self.free[self.free.len() - 1];
        Ok((self.base(slot).cast(), self.frame(slot)))
    }

    /// Notes that the provider has taken the slot that [`next`](Self::next) gave.
    pub fn take(&mut self, purpose: Use) {
        let slot = self.free.pop().expect("`next` has made room");
        self.uses[slot] = Some(purpose);
    }

    #[cold]
    fn grow(&mut self, endpoint: &mut Endpoint) -> Result<()> {
        let (len, first) = (CHUNK * self.stride, self.uses.len());
        let pages = Pages::new(len)?;
        let registration = (endpoint.profile.pins())
            // SAFETY: the chunk keeps the pages mapped for longer than the registration.
            .then(|| unsafe { endpoint.register(pages.base(), len, None) })
            .transpose()?;
        self.chunks.push(Chunk {
            registration,
            pages,
        });
        self.uses.resize(first + CHUNK, None);
        self.free.reserve(first + CHUNK);
        self.free.extend((first..first + CHUNK).rev());
        Ok(())
    }

    fn base(&self, slot: usize) -> *mut u8 {
        let pages = &self.chunks[slot / CHUNK].pages;
        pages.base().wrapping_add(slot % CHUNK * self.stride)
    }

    fn frame(&self, slot: usize) -> Buffer {
        let registration = self.chunks[slot / CHUNK].registration.as_ref();
        Buffer {
            base: self.base(slot).wrapping_add(CONTEXT),
            len: self.stride - CONTEXT,
            descriptor: registration.map_or(std::ptr::null_mut(), Registration::descriptor),
        }
    }

    /// Frees the slot of a context that has come back, and gives its frame, which keeps its bytes
    /// until the next post. Error entries can hold contexts that are not ours.
    pub fn complete(&mut self, context: *mut c_void) -> Option<(Use, Buffer)> {
        let slot = self.chunks.iter().enumerate().find_map(|(index, chunk)| {
            let offset = context.addr().wrapping_sub(chunk.pages.base().addr());
            let is_ours = offset < CHUNK * self.stride && offset.is_multiple_of(self.stride);
            is_ours.then_some(index * CHUNK + offset / self.stride)
        })?;
        let purpose = self.uses[slot].take()?;
        self.free.push(slot);
        Some((purpose, self.frame(slot)))
    }

    /// The peer of each put or get that the provider has, and so some of the caller's memory.
    pub fn transfers(&self) -> impl Iterator<Item = Peer> {
        self.uses.iter().filter_map(|purpose| match purpose {
            Some(Use::Transfer(peer, ..)) => Some(*peer),
            _ => None,
        })
    }
}
