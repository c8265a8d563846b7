//! Starting sends.

use taglane_request::{Buffer, Flags, Id};
use taglane_tag::{Context, Tag};
use taglane_transports::{Peer, Protection};

use super::Engine;
use super::link::link_of;
use super::request::{ANY_PEER, Place, Role};
use super::wire::Envelope;
use crate::{Error, Result};

/// When a send completes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Mode {
    /// When its buffer may be reused, which may be before or after a receive matches.
    #[default]
    Standard,
    /// Only once a receive has matched it.
    Synchronous,
    /// At once. What cannot be sent yet is copied, and goes out during later calls.
    Buffered,
    /// As a standard send. The caller says that the receive is posted, but nothing rests on it.
    Ready,
}

/// On a network, this many small sends to one peer go out one by one between two polls. Later
/// ones wait for the next poll and share a put. Four lets the faces of a halo leave at once.
const BURST: u8 = 4;

/// A send longer than this gains little by sharing a put.
const COALESCE_LIMIT: usize = 8 << 10;

impl Engine {
    #[cold]
    pub(crate) fn ring(&mut self, peer: Peer) {
        let device = self.link(peer).device;
        self.devices[device].transport.notify(peer);
        if peer == self.rank {
            self.disturb();
        }
    }

    /// Starts a send. `to` counts in the context, and may be the null rank.
    pub fn isend(
        &mut self,
        context: Context,
        to: u32,
        tag: Tag,
        buffer: Buffer,
        mode: Mode,
    ) -> Result<Id> {
        let Some((peer, envelope)) = self.address_to(context, to, tag) else {
            self.expect_null(context, to)?;
            return self.completed_request();
        };
        self.connect_to_send(peer)?;
        let id = self.create(Flags::ACTIVE, peer, Role::Send(envelope, mode), buffer)?;
        self.start_send(id, peer, envelope, &buffer, mode);
        Ok(id)
    }

    /// Makes a persistent send, settling its tag, route and registration.
    pub fn send_init(
        &mut self,
        context: Context,
        to: u32,
        tag: Tag,
        buffer: Buffer,
        mode: Mode,
    ) -> Result<Id> {
        let Some((peer, envelope)) = self.address_to(context, to, tag) else {
            self.expect_null(context, to)?;
            return self.create(Flags::PERSISTENT, ANY_PEER, Role::Null, buffer);
        };
        self.connect_to_send(peer)?;
        let id = self.create(Flags::PERSISTENT, peer, Role::Send(envelope, mode), buffer)?;
        if mode != Mode::Buffered {
            self.pin_for_life(id, Protection::Read);
        }
        Ok(id)
    }

    #[inline(always)]
    fn connect_to_send(&mut self, peer: Peer) -> Result<()> {
        match self.closing {
            true => Err(Error::Closed),
            false => self.connect(peer),
        }
    }

    /// Registers the buffer of a persistent request that is long enough for a rendezvous.
    pub(super) fn pin_for_life(&mut self, id: Id, access: Protection) {
        let request = &mut self.requests[id];
        let link = link_of(&mut self.links, request.peer);
        if request.buffer.len() > link.eager_limit {
            request.rare().pinned = self.devices[link.device].pin(&request.buffer, access);
        }
    }

    #[inline(always)]
    pub(super) fn start_send(
        &mut self,
        id: Id,
        peer: Peer,
        envelope: Envelope,
        buffer: &Buffer,
        mode: Mode,
    ) {
        if mode != Mode::Synchronous && self.send_direct(peer, envelope, buffer) {
            self.complete(id);
        } else {
            self.start_slow_send(id, peer, envelope, mode);
        }
    }

    #[inline(never)]
    fn start_slow_send(&mut self, id: Id, peer: Peer, envelope: Envelope, mode: Mode) {
        self.trace_start(id);
        let started = self.connect(peer).and_then(|()| match mode {
            Mode::Buffered => self.send_copy(id, peer, envelope),
            _ => {
                self.queue_send(id, peer);
                Ok(())
            }
        });
        if let Err(error) = started {
            self.fail(id, error);
        }
    }

    /// Completes a buffered send by starting a send of a copy, which frees itself.
    #[allow(unsafe_code)]
    fn send_copy(&mut self, id: Id, peer: Peer, envelope: Envelope) -> Result<()> {
        let original = self.requests[id].buffer;
        let mut copy = self.store.take_block(original.len())?;
        copy.resize(original.len(), 0);
        original.read(0, copy.as_mut_slice().into());
        // SAFETY: the request owns the vector below, and never touches it until it is destroyed.
        let buffer = unsafe { Buffer::contiguous(copy.as_mut_ptr(), copy.len()) };
        let role = Role::Send(envelope, Mode::Standard);
        let twin = self.create(Flags::ACTIVE | Flags::DETACHED, peer, role, buffer)?;
        self.requests[twin].rare().copy = copy;
        self.queue_send(twin, peer);
        // Its caller will not wait, so it must not be left for the next poll.
        self.settle();
        self.complete(id);
        Ok(())
    }

    fn queue_send(&mut self, id: Id, peer: Peer) {
        self.publish_group();
        let (request, link) = (&mut self.requests[id], link_of(&mut self.links, peer));
        if let Err(cause) = link.sends.try_reserve(1) {
            return self.fail(id, Error::no_memory(cause));
        }
        request.place = Place::Queued;
        link.sends.push_back(id);
        link.direct_below = 0;
        let mut now = true;
        if !link.writer.is_mapped() && request.buffer.len() <= COALESCE_LIMIT {
            let (poll, sent) = link.staged.burst;
            let sent = if poll == self.polls { sent } else { 0 };
            now = sent < BURST;
            link.staged.burst = (self.polls, sent.saturating_add(1));
        }
        if now {
            self.pump(peer);
        }
        self.note_backlog(peer);
    }

    /// Sends what is waiting to share a put, without waiting for the next poll.
    #[inline]
    pub fn flush_sends(&mut self) {
        self.publish_group();
        self.settle();
    }
}
