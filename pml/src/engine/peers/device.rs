//! An open transport, and the engine's use of its memory calls.
#![allow(unsafe_code)]

use std::collections::HashMap;
use std::os::fd::RawFd;
use std::ptr::NonNull;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use taglane_request::Buffer;
use taglane_transports::{Capabilities, Heap, Peer, Protection, Region, Remote, Transport};

use crate::engine::requests::Pinned;
use crate::error::Error;

/// A device that no link uses is polled this seldom, for greetings. Polling a network costs as
/// much as a whole message on shared memory, and only a pair's first message waits for this.
pub const UNUSED_POLL_PERIOD: u64 = 32;

pub struct Device {
    transport: Box<dyn Transport>,
    capabilities: Capabilities,
    activity: Option<NonNull<AtomicU64>>,
    /// Whether any link uses it.
    used: bool,
    /// The peers that another device links, and whether this one has connected to them for atomics.
    unlinked: HashMap<Peer, bool>,
}

// SAFETY: `activity` points into the transport, which moves with it and is `Send`.
unsafe impl Send for Device {}

/// A peer's buffer, imported. It is closed by [`Device::unimport`].
#[derive(Debug)]
pub struct Imported(Remote);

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
            unlinked: HashMap::new(),
            transport,
        }
    }

    pub fn name(&self) -> &'static str {
        self.transport.name()
    }

    pub fn address(&self) -> Vec<u8> {
        self.transport.address()
    }

    pub fn host(&self) -> Option<u64> {
        self.transport.host()
    }

    pub fn heap(&self) -> Option<Arc<Heap>> {
        self.transport.heap()
    }

    #[inline]
    pub fn capabilities(&self) -> &Capabilities {
        &self.capabilities
    }

    #[inline]
    pub fn transport(&mut self) -> &mut dyn Transport {
        &mut *self.transport
    }

    /// The descriptors that wake a rank that sleeps on it.
    pub fn descriptors(&self) -> impl Iterator<Item = RawFd> + use<> {
        [self.transport.descriptor(), self.transport.listener()]
            .into_iter()
            .flatten()
    }

    pub(super) fn unlinked(&mut self) -> &mut HashMap<Peer, bool> {
        &mut self.unlinked
    }

    pub fn is_used(&self) -> bool {
        self.used
    }

    pub fn mark_used(&mut self) {
        self.used = true;
    }

    /// Whether to call `progress` in this round of polling.
    #[inline(always)]
    pub fn is_due(&self, polls: u64) -> bool {
        match self.activity {
            // SAFETY: the word lasts as long as the transport.
            Some(word) => unsafe { word.as_ref() }.load(Ordering::Relaxed) != 0,
            None => self.used || polls.is_multiple_of(UNUSED_POLL_PERIOD),
        }
    }

    pub fn error(&self, peer: Peer, error: taglane_transports::Error) -> Error {
        Error::from_transport((self.name(), self.capabilities.mapped), peer, error)
    }

    /// The same for an error that ends the link, whatever its kind.
    pub fn fatal_error(&self, peer: Peer, error: taglane_transports::Error) -> Error {
        match self.error(peer, error.clone()) {
            gone @ Error::PeerGone { .. } => gone,
            _ => Error::lost(peer, error),
        }
    }

    /// Registers a contiguous buffer. With `None` its bytes must be copied instead.
    pub fn pin(&mut self, buffer: &Buffer, access: Protection) -> Option<Pinned> {
        let base = buffer.as_ptr().filter(|_| !buffer.is_empty())?;
        // SAFETY: a request's buffer is valid until the request ends, and it is unpinned by then.
        let region = unsafe { self.transport.register(base, buffer.len(), access) };
        region.ok().map(Pinned)
    }

    /// As [`pin`](Self::pin), for the first `len` bytes of a buffer in the heap, which `peer` can
    /// then map.
    pub fn lend(
        &mut self,
        peer: Peer,
        (buffer, len): (Buffer, usize),
        access: Protection,
    ) -> Option<Pinned> {
        let base = buffer
            .as_ptr()
            .filter(|_| (1..=buffer.len()).contains(&len))?;
        // SAFETY: as in `pin`.
        unsafe { self.transport.lend(peer, base, len, access) }.map(Pinned)
    }

    /// The engine calls this only when no local operation is pending on the buffer, and the peer
    /// has finished with it or is gone.
    pub fn unpin(&mut self, pinned: Pinned) {
        // SAFETY: a `Pinned` is live until it is consumed here; the rest is as said above.
        unsafe { self.transport.release(pinned.0) }
    }

    /// The key by which a peer can reach a region. It is empty if there is none of at most `room`
    /// bytes, and the region's bytes must then be copied instead.
    pub fn export(&mut self, region: Option<Region>, room: usize, key: &mut Vec<u8>) {
        key.clear();
        if region.is_none_or(|region| self.transport.export(region, key).is_err())
            || key.len() > room
        {
            key.clear();
        }
    }

    /// Opens a peer's buffer of at least `len` bytes. With `None` its bytes must be copied instead.
    pub fn import(&mut self, peer: Peer, key: &[u8], len: usize) -> Option<Imported> {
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

    pub fn unimport(&mut self, imported: Imported) {
        // SAFETY: an `Imported` is live until it is consumed here, after its last operation.
        unsafe { self.transport.forget(imported.0) }
    }
}
