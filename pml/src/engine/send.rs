//! Starting sends.

use std::time::{Duration, Instant};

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

/// The most memory for copies of sends to one peer that is still connecting. More would let a
/// sender run further ahead of a late peer; past it, sends wait as they do for a full ring.
const EARLY_BYTES: usize = 1 << 20;

/// Connecting over TCP takes a few milliseconds when both ranks are in the library. A longer
/// wait would only hold a sender up behind a peer that computes.
const CONNECT_GRACE: Duration = Duration::from_millis(20);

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
        let started = self.connect(peer).and_then(|()| {
            if mode == Mode::Buffered || mode != Mode::Synchronous && self.copies_early(id, peer) {
                return self.send_copy(id, peer, envelope);
            }
            self.queue_send(id, peer);
            Ok(())
        });
        if let Err(error) = started {
            self.fail(id, error);
        }
    }

    /// Has a short standard send to a peer that is still connecting complete at once, from a
    /// copy, as MPI programs expect. Such a message leaves only during a later call, so this suits
    /// a front whose programs must close their rank.
    pub fn complete_early_sends_locally(&mut self) {
        self.local_early_sends = true;
    }

    /// Whether a send is to be copied for that reason.
    fn copies_early(&mut self, id: Id, peer: Peer) -> bool {
        let (len, link) = (
            self.requests[id].buffer.len(),
            link_of(&mut self.links, peer),
        );
        if !self.local_early_sends || link.writer.is_mapped() || link.staged.established {
            return false;
        }
        let cost = link.staged.copied + len + size_of::<super::request::Request>();
        let copies = len <= link.eager_limit && cost <= EARLY_BYTES;
        if copies {
            link.staged.copied = cost;
        }
        copies
    }

    /// Gives a peer that is still connecting a moment to answer, after a blocking send that was
    /// copied. A peer that is in the library then gets the message although this rank goes on
    /// to compute. It waits once for each peer.
    pub fn await_connection(&mut self, context: Context, to: u32) {
        let peer = self.members(context).get(to);
        let Some(peer) = peer.filter(|&peer| self.links[peer as usize].is_some()) else {
            return;
        };
        let staged = &mut self.link(peer).staged;
        if staged.copied == 0 || std::mem::replace(&mut staged.awaited, true) {
            return;
        }
        let mut idle = super::Idle::until(Some(Instant::now() + CONNECT_GRACE));
        loop {
            let busy = self.advance();
            let link = self.link(peer);
            if link.staged.established || link.gone || idle.is_late() {
                return;
            } else if !busy {
                self.pause(&mut idle);
            }
        }
    }

    /// Whether a request is an active send that will complete with no receive at its peer. A wait
    /// for it needs only this engine to make progress.
    pub fn needs_no_match(&self, id: Id) -> bool {
        let request = self.requests.get(id).filter(|request| request.is_owed());
        request.is_some_and(|request| !matches!(request.place, Place::Handshake(_)))
    }

    /// Has a send use a copy of its bytes from now on.
    #[allow(unsafe_code)]
    pub(super) fn replace_with_copy(&mut self, id: Id) -> Result<()> {
        let request = &mut self.requests[id];
        let mut copy = self.store.take_block(request.buffer.len())?;
        copy.resize(request.buffer.len(), 0);
        request.buffer.read(0, copy.as_mut_slice().into());
        // SAFETY: the request owns the vector below, and never touches it until it is destroyed.
        request.buffer = unsafe { Buffer::contiguous(copy.as_mut_ptr(), copy.len()) };
        request.rare().copy = copy;
        Ok(())
    }

    /// Completes a send by starting a send of a copy, which frees itself.
    fn send_copy(&mut self, id: Id, peer: Peer, envelope: Envelope) -> Result<()> {
        let (role, buffer) = (
            Role::Send(envelope, Mode::Standard),
            self.requests[id].buffer,
        );
        let twin = self.create(Flags::ACTIVE | Flags::DETACHED, peer, role, buffer)?;
        self.replace_with_copy(twin)
            .inspect_err(|_| self.destroy(twin))?;
        self.queue_send(twin, peer);
        // Its caller will not wait, so it must not be left for the next poll.
        self.settle();
        self.complete(id);
        Ok(())
    }

    /// Puts a send behind the others to its peer, or fails it. Says whether it is queued.
    pub(super) fn enqueue_send(&mut self, id: Id, peer: Peer) -> bool {
        let link = link_of(&mut self.links, peer);
        match link.sends.push(id) {
            Ok(ticket) => (self.requests[id].place, link.direct_below) = (Place::Queued(ticket), 0),
            Err(cause) => self.fail(id, Error::no_memory(cause)),
        }
        self.is_active(id)
    }

    fn queue_send(&mut self, id: Id, peer: Peer) {
        self.publish_group();
        if !self.enqueue_send(id, peer) {
            return;
        }
        let (request, link) = (&self.requests[id], link_of(&mut self.links, peer));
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
