//! An open transport, and the engine's use of its memory calls.
#![allow(unsafe_code)]

use std::ptr::NonNull;
use std::sync::atomic::{AtomicU64, Ordering};

use taglane_request::Buffer;
use taglane_transports::{Capabilities, Peer, Protection, Region, Remote, Transport};

use crate::Error;

pub(crate) struct Device {
    pub transport: Box<dyn Transport>,
    pub capabilities: Capabilities,
    activity: Option<NonNull<AtomicU64>>,
    /// Whether any link uses it. One that is not used is polled seldom, for greetings.
    pub used: bool,
}

// SAFETY: `activity` points into the transport, which moves with it and is `Send`.
unsafe impl Send for Device {}

/// A request's buffer, registered. It must be given to [`Device::unpin`] before the request ends.
#[derive(Debug)]
pub(super) struct Pinned(Region);

impl Pinned {
    pub fn region(&self) -> Region {
        self.0
    }
}

/// A peer's buffer, imported. It is closed by [`Device::unimport`].
#[derive(Debug)]
pub(super) struct Imported(Remote);

impl Imported {
    pub fn remote(&self) -> Remote {
        self.0
    }
}

impl Device {
    pub fn new(transport: Box<dyn Transport>) -> Self {
        Self {
            capabilities: transport.capabilities(),
            activity: transport.activity(),
            used: false,
            transport,
        }
    }

    /// Whether to call `progress` in this round of polling.
    #[inline(always)]
    pub fn is_due(&self, polls: u64) -> bool {
        match self.activity {
            // SAFETY: the word lasts as long as the transport.
            Some(word) => unsafe { word.as_ref() }.load(Ordering::Relaxed) != 0,
            None => self.used || polls.is_multiple_of(32),
        }
    }

    pub fn error(&self, peer: Peer, error: taglane_transports::Error) -> Error {
        Error::from_transport(self.transport.name(), peer, error)
    }

    /// Registers a contiguous buffer. With `None` its bytes must be copied instead.
    pub(super) fn pin(&mut self, buffer: &Buffer, access: Protection) -> Option<Pinned> {
        let base = buffer.as_ptr().filter(|_| !buffer.is_empty())?;
        // SAFETY: a request's buffer is valid until the request ends, and it is unpinned by then.
        let region = unsafe { self.transport.register(base, buffer.len(), access) };
        region.ok().map(Pinned)
    }

    /// The engine calls this only when no local operation is pending on the buffer, and the peer
    /// has finished with it or is gone.
    pub(super) fn unpin(&mut self, pinned: Pinned) {
        // SAFETY: a `Pinned` is live until it is consumed here; the rest is as said above.
        unsafe { self.transport.release(pinned.0) }
    }

    /// Opens a peer's buffer of at least `len` bytes. With `None` its bytes must be copied instead.
    pub(super) fn import(&mut self, peer: Peer, key: &[u8], len: usize) -> Option<Imported> {
        if key.is_empty() {
            return None;
        }
        let imported = Imported(self.transport.import(peer, key).ok()?);
        if imported.0.len < len {
            self.unimport(imported);
            return None;
        }
        Some(imported)
    }

    pub(super) fn unimport(&mut self, imported: Imported) {
        // SAFETY: an `Imported` is live until it is consumed here, after its last operation.
        unsafe { self.transport.forget(imported.0) }
    }
}
