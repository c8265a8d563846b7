//! The life of a request: created, started, completed, perhaps restarted, and freed.

use taglane_request::{Buffer, Flags, Id, Status};
use taglane_tag::{PackedTag, Pattern, Ticket};
use taglane_transports::Peer;

use super::Engine;
use super::device::Pinned;
use super::send::Mode;
use super::trace::Stamp;
use super::wire::Envelope;
use crate::{Error, Result};

/// The peer of a receive from any source.
pub(super) const ANY_PEER: Peer = Peer::MAX;

#[derive(Clone, Copy, Debug)]
pub(super) enum Role {
    Send(Envelope, Mode),
    Receive(Pattern),
    /// It completes as soon as it starts.
    Null,
    /// Another part of the engine completes it, and it cannot be cancelled.
    Other,
}

/// Where an active request is, so that a cancel can find it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Place {
    Posted(Ticket),
    /// In its link's queue of sends, with nothing written.
    Queued(Ticket),
    Handshake(Id),
    /// In a batch, which also completes this other send.
    Batched(Option<Id>),
    /// It gets its message from this abandoned receive, once that is complete.
    Inheriting(Id),
    /// Past the point where it could be withdrawn.
    Committed,
}

/// What few requests need, kept apart so that the common ones stay small.
#[derive(Debug, Default)]
pub(super) struct Rare {
    pub error: Option<Error>,
    /// It is a send that failed, and nobody has asked for its outcome.
    pub unreported: std::cell::Cell<bool>,
    /// A persistent request's registration.
    pub pinned: Option<Pinned>,
    /// The memory behind the buffer of a buffered send.
    pub copy: Vec<u8>,
    /// How many messages a counted receive takes, and how many it still lacks.
    pub count: (u32, u32),
    /// The receive that gets the message of a returned one.
    pub heir: Option<Id>,
}

#[derive(Debug)]
pub(super) struct Request {
    pub flags: Flags,
    pub peer: Peer,
    pub role: Role,
    pub place: Place,
    pub buffer: Buffer,
    pub status: Status,
    /// The number among all arrivals of the message that it has matched.
    pub order: u64,
    pub stamp: Stamp,
    pub cookie: u64,
    pub rare: Option<Box<Rare>>,
}

impl Request {
    #[inline(always)]
    pub fn new(flags: Flags, peer: Peer, role: Role, buffer: Buffer) -> Self {
        Self {
            flags,
            peer,
            role,
            place: Place::Committed,
            buffer,
            status: Status::EMPTY,
            order: 0,
            stamp: Stamp::default(),
            cookie: 0,
            rare: None,
        }
    }

    /// Whether it is an active send that its owner has not asked to withdraw.
    pub fn is_owed(&self) -> bool {
        matches!(self.role, Role::Send(..))
            && self.flags & (Flags::ACTIVE | Flags::CANCELLING) == Flags::ACTIVE
    }

    pub fn rare(&mut self) -> &mut Rare {
        self.rare.get_or_insert_default()
    }

    #[cold]
    fn error(&self) -> Option<Error> {
        if let Some(rare) = self.rare.as_ref().filter(|rare| rare.error.is_some()) {
            rare.unreported.set(false);
            return rare.error.clone();
        }
        let (status, capacity) = (self.status, self.buffer.len());
        if status.len() > capacity {
            return Some(Error::Truncated { status, capacity });
        }
        (!self.buffer.holds(status.len())).then(|| {
            let element = self.buffer.element();
            Error::PartialElement { status, element }
        })
    }
}

/// Word that a request has completed.
#[derive(Clone, Copy, Debug)]
pub struct Notice {
    /// What was given to [`Engine::notify`].
    pub cookie: u64,
    tag: PackedTag,
    len: usize,
}

impl Notice {
    const UNKNOWN: usize = usize::MAX;

    pub(super) fn bare(cookie: u64) -> Self {
        Self::received(cookie, PackedTag::default(), Self::UNKNOWN)
    }

    #[inline(always)]
    pub(super) fn received(cookie: u64, tag: PackedTag, len: usize) -> Self {
        Self { cookie, tag, len }
    }

    /// The status of a receive that plainly succeeded, and is persistent or has been freed with
    /// this notice. Otherwise ask [`Engine::outcome`].
    #[inline(always)]
    pub fn status(&self) -> Option<Status> {
        (self.len != Self::UNKNOWN).then(|| super::inbound::status_of(self.tag, self.len))
    }
}

impl Engine {
    #[inline(always)]
    pub(super) fn create(
        &mut self,
        flags: Flags,
        peer: Peer,
        role: Role,
        buffer: Buffer,
    ) -> Result<Id> {
        if self.closing {
            return Err(Error::Closed);
        }
        let make = || Request::new(flags, peer, role, buffer);
        self.requests.insert_with(make).map_err(Error::no_memory)
    }

    /// A request that has completed already, having moved nothing.
    pub fn completed_request(&mut self) -> Result<Id> {
        self.create(Flags::empty(), ANY_PEER, Role::Null, Buffer::EMPTY)
    }

    /// Starts a persistent request that is not active. If its peer is gone, it completes with
    /// that error. Call [`flush_sends`](Self::flush_sends) after a group of starts.
    #[inline]
    pub fn start(&mut self, id: Id) -> Result<()> {
        let Some(request) = self.requests.get_mut(id) else {
            return Err(Error::Stale);
        };
        if request.flags & (Flags::PERSISTENT | Flags::ACTIVE) != Flags::PERSISTENT || self.closing
        {
            return Err(self.why_not_started(id));
        }
        request.flags.remove(Flags::CANCELLED | Flags::CANCELLING);
        request.flags.insert(Flags::ACTIVE);
        request.status = Status::EMPTY;
        if let Some(rare) = &mut request.rare {
            rare.error = None;
            if rare.unreported.take() {
                self.undelivered.add(request.peer);
            }
        }
        match request.role {
            Role::Send(envelope, mode) => {
                let (peer, buffer) = (request.peer, request.buffer);
                self.start_send(id, peer, envelope, &buffer, mode);
            }
            Role::Receive(pattern) if request.flags.contains(Flags::COUNTED) => {
                self.start_counted(id, pattern);
            }
            Role::Receive(pattern) => {
                let peer = request.peer;
                self.start_receive(id, peer, pattern);
            }
            Role::Null | Role::Other => self.complete(id),
        }
        Ok(())
    }

    /// Starts persistent requests, none of them active: first the sends, in order, so that they
    /// travel while the receives are posted, in order.
    #[inline]
    pub fn start_all(&mut self, ids: impl Iterator<Item = Id> + Clone) -> Result<()> {
        let mut outcome = Ok(());
        let mut previous = None;
        for id in ids.clone() {
            let request = self.requests.get(id);
            if let Some(&Request {
                peer,
                role: Role::Send(..),
                ..
            }) = request
                && let Some((before, its_peer)) = previous.replace((id, peer))
            {
                outcome = outcome.and(self.start_grouped(before, its_peer == peer));
            }
        }
        if let Some((last, _)) = previous {
            outcome = outcome.and(self.start_grouped(last, false));
        }
        for id in ids {
            let sends = |request: &Request| matches!(request.role, Role::Send(..));
            if !self.try_restart(id) && !self.requests.get(id).is_some_and(sends) {
                outcome = outcome.and(self.start(id));
            }
        }
        self.flush_sends();
        outcome
    }

    #[inline(always)]
    fn start_grouped(&mut self, id: Id, more: bool) -> Result<()> {
        let Request {
            flags,
            peer,
            role,
            buffer,
            ref rare,
            ..
        } = self.requests[id];
        // Such a request looks the same after a run that ends at once as it did before.
        if let Role::Send(envelope, Mode::Standard | Mode::Ready) = role
            && flags == Flags::PERSISTENT
            && rare.is_none()
            && self.send_grouped(peer, envelope, &buffer, more)
        {
            return Ok(());
        }
        self.start(id)
    }

    #[cold]
    fn why_not_started(&self, id: Id) -> Error {
        match self.requests[id].flags {
            flags if flags.contains(Flags::ACTIVE) => Error::Active,
            _ if self.closing => Error::Closed,
            _ => Error::Invalid("only a persistent request can be started".into()),
        }
    }

    /// Whether a request has started and not completed. A stale one has not.
    #[inline]
    pub fn is_active(&self, id: Id) -> bool {
        let request = self.requests.get(id);
        request.is_some_and(|request| request.flags.contains(Flags::ACTIVE))
    }

    /// How a request's last run ended.
    #[inline]
    pub fn outcome(&self, id: Id) -> Result<Status> {
        let Some(request) = self.requests.get(id) else {
            return Err(Error::Stale);
        };
        if request.flags.contains(Flags::ACTIVE) {
            return Err(Error::Active);
        }
        if (request.rare.is_some() || !request.buffer.holds(request.status.len()))
            && let Some(error) = request.error()
        {
            return Err(error);
        }
        Ok(request.status)
    }

    /// Has every later completion of a request queue `cookie` for
    /// [`next_notification`](Self::next_notification). Says whether the request is active; if it
    /// is not, nothing is queued for the run that has ended.
    #[inline]
    pub fn notify(&mut self, id: Id, cookie: u64) -> bool {
        self.requests.get_mut(id).is_some_and(|request| {
            request.cookie = cookie;
            request.flags.insert(Flags::NOTIFY);
            request.flags.contains(Flags::ACTIVE)
        })
    }

    /// The cookie of a completed request, newest first.
    #[inline]
    pub fn next_notification(&mut self) -> Option<u64> {
        self.notices.pop().map(|notice| notice.cookie)
    }

    /// As [`next_notification`](Self::next_notification), with the outcome where it is known.
    #[inline(always)]
    pub fn next_notice(&mut self) -> Option<Notice> {
        self.notices.pop()
    }

    /// Whether [`next_notification`](Self::next_notification) has a cookie to give.
    #[inline]
    pub fn has_notification(&self) -> bool {
        !self.notices.is_empty()
    }

    /// Gives up a request's handle. If the request is active the answer is true: it carries on,
    /// and its buffer is in use until it completes, which [`notify`](Self::notify) can tell.
    #[inline]
    pub fn free(&mut self, id: Id) -> bool {
        let Some(request) = self.requests.get_mut(id) else {
            return false;
        };
        let active = request.flags.contains(Flags::ACTIVE);
        match active {
            true => request.flags.insert(Flags::DETACHED),
            false => self.destroy(id),
        }
        active
    }

    #[inline(always)]
    pub(super) fn destroy(&mut self, id: Id) {
        if let Some(Request {
            peer,
            rare: Some(rare),
            ..
        }) = self.requests.remove(id)
        {
            self.destroy_rare(peer, *rare);
        }
    }

    #[cold]
    fn destroy_rare(&mut self, peer: Peer, rare: Rare) {
        if rare.unreported.get() {
            self.undelivered.add(peer);
        }
        if let Some(pinned) = rare.pinned {
            let device = self.link(peer).device;
            self.devices[device].unpin(pinned);
        }
        self.store.recycle(rare.copy);
    }

    /// Asks for a request to be withdrawn. It still has to complete: either cancelled, with
    /// nothing moved, or as if this had not been called.
    pub fn cancel(&mut self, id: Id) -> Result<()> {
        let request = self.requests.get_mut(id).ok_or(Error::Stale)?;
        if request.flags & (Flags::ACTIVE | Flags::CANCELLING) != Flags::ACTIVE {
            return Ok(());
        }
        request.flags.insert(Flags::CANCELLING);
        match (request.role, request.place) {
            (Role::Receive(_), _) if request.flags.contains(Flags::COUNTED) => {
                self.posted.drain_where(|_, &posted| posted == id);
                self.complete_cancelled(id);
            }
            (Role::Receive(_), Place::Posted(ticket)) => {
                self.posted.remove(ticket);
                self.complete_cancelled(id);
            }
            (Role::Send(..), Place::Queued(ticket)) => {
                let peer = request.peer;
                let link = self.link(peer);
                link.sends.remove(ticket);
                link.update_direct();
                self.complete_cancelled(id);
            }
            (Role::Send(..), Place::Handshake(handshake)) => {
                self.request_withdrawal(handshake);
                self.settle();
            }
            _ => {}
        }
        Ok(())
    }

    #[inline(always)]
    pub(super) fn complete(&mut self, id: Id) {
        let request = &mut self.requests[id];
        request.flags.remove(Flags::ACTIVE);
        if request
            .flags
            .intersects(Flags::DETACHED | Flags::NOTIFY | Flags::TRACED)
        {
            self.announce_completion(id);
        }
    }

    pub(super) fn announce_completion(&mut self, id: Id) {
        if self.requests[id].flags.contains(Flags::TRACED) {
            self.trace_completion(id);
        }
        self.disturb();
        let request = &self.requests[id];
        if request.flags.contains(Flags::RETURNED) {
            return self.bequeath(id);
        }
        if request.flags.contains(Flags::NOTIFY) {
            self.notices.push(Notice::bare(request.cookie));
        }
        if request.flags.contains(Flags::DETACHED) {
            self.destroy(id);
        }
    }

    #[cold]
    pub(super) fn complete_cancelled(&mut self, id: Id) {
        let request = &mut self.requests[id];
        request.flags.insert(Flags::CANCELLED);
        request.status = Status::CANCELLED;
        self.complete(id);
    }

    /// Completes a request with an error. A counted receive may be named more than once.
    #[cold]
    pub(super) fn fail(&mut self, id: Id, error: Error) {
        if self.is_active(id) {
            let request = &mut self.requests[id];
            let is_lost = request.is_owed();
            request.rare().error = Some(error);
            request.rare().unreported.set(is_lost);
            self.complete(id);
        }
    }
}
