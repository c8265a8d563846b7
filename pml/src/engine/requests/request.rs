//! What is recorded of one request.

use std::cell::Cell;
use std::num::NonZeroUsize;

use taglane_request::{Buffer, Flags, Id, Status};
use taglane_tag::{Envelope, PackedTag, Pattern, Ticket};
use taglane_transports::{Peer, Region};

use super::extent::Extent;
use crate::engine::diag::trace::Serial;
use crate::error::Error;

/// The peer of a receive from any source.
pub const ANY_PEER: Peer = Peer::MAX;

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

#[derive(Clone, Copy, Debug)]
pub enum Role {
    Send(Envelope, Mode),
    Receive(Pattern),
    /// A collective call, by the number of its plan. It cannot be cancelled.
    Collective(u32),
    /// It cannot be cancelled: it is to or from the null rank, receives a claimed message, or
    /// stands for an RMA access.
    Other,
}

/// Where an active request is, so that a cancel can find it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum State {
    /// A receive in the posted queue.
    Posted(Ticket),
    /// A send in its peer's backlog, with nothing written.
    Queued(Ticket),
    /// It has this rendezvous handshake.
    Handshake(Id),
    /// It gets its message from this requeued receive, once that is complete.
    Awaiting(Id),
    /// Past the point where it could be withdrawn.
    Committed,
}

/// The message that a receive has matched.
#[derive(Clone, Copy, Debug)]
pub struct Match {
    pub tag: PackedTag,
    pub len: usize,
    /// Its number among all arrivals at this rank, by which it finds its place if it is requeued.
    pub order: u64,
    pub serial: Serial,
}

impl Match {
    #[inline(always)]
    pub fn new(tag: PackedTag, len: usize, order: u64, serial: Serial) -> Self {
        Self {
            tag,
            len,
            order,
            serial,
        }
    }
}

/// A request's buffer, registered with a device. It must be unpinned before the buffer is freed.
#[derive(Debug)]
pub struct Pinned(pub Region);

/// What few requests need, kept apart so that the common ones stay small.
#[derive(Debug, Default)]
pub(super) struct Rare {
    pub error: Option<Error>,
    /// It is a send that failed, and nobody has asked for its outcome.
    pub unreported: Cell<bool>,
    /// A persistent request's registration.
    pub pinned: Option<Pinned>,
    /// The memory behind the buffer of a send that was copied.
    pub copy: Vec<u8>,
    /// How many messages a counted receive takes, and how many it still lacks.
    pub count: (u32, u32),
    /// Its places in the posted queue in this run. They match in order, so the last ones are left.
    pub tickets: Vec<Ticket>,
    /// For a requeued receive, the receive that its message is copied to.
    pub successor: Option<Id>,
    /// For a receive that was truncated, the requeued one that holds all of its message.
    pub whole: Option<Id>,
    /// For such a stand-in, the bytes that it counts for.
    pub charged: usize,
    /// It is a stand-in that waits for room, and has no buffer yet.
    pub is_deferred: bool,
    /// For a receive of notifications, the size of its window's elements.
    pub element: Option<NonZeroUsize>,
    /// The address of those elements, which is only ever prefetched.
    pub window: usize,
}

#[derive(Debug)]
pub struct Request {
    pub(super) flags: Flags,
    pub(super) peer: Peer,
    pub(super) role: Role,
    pub(super) state: State,
    pub(super) buffer: Buffer,
    pub(super) status: Status,
    pub(super) order: u64,
    pub(super) serial: Serial,
    pub(super) cookie: u64,
    pub(super) rare: Option<Box<Rare>>,
}

#[inline(always)]
pub fn status_of(tag: PackedTag, len: usize) -> Status {
    Status::new(tag.source().get(), tag.tag().get(), len)
}

impl Request {
    #[inline(always)]
    pub fn new(flags: Flags, peer: Peer, role: Role, buffer: Buffer) -> Self {
        Self {
            flags,
            peer,
            role,
            state: State::Committed,
            buffer,
            status: Status::EMPTY,
            order: 0,
            serial: Serial::default(),
            cookie: 0,
            rare: None,
        }
    }

    #[inline(always)]
    pub fn is(&self, flags: Flags) -> bool {
        self.flags.contains(flags)
    }

    #[inline(always)]
    pub fn peer(&self) -> Peer {
        self.peer
    }

    #[inline(always)]
    pub fn role(&self) -> Role {
        self.role
    }

    #[inline(always)]
    pub fn state(&self) -> State {
        self.state
    }

    #[inline(always)]
    pub fn buffer(&self) -> Buffer {
        self.buffer
    }

    pub fn status(&self) -> Status {
        self.status
    }

    #[inline(always)]
    pub fn is_send(&self) -> bool {
        matches!(self.role, Role::Send(..))
    }

    /// Whether it is an active send that its owner has not asked to withdraw.
    pub fn is_owed(&self) -> bool {
        self.is_send() && self.flags & (Flags::ACTIVE | Flags::CANCELLING) == Flags::ACTIVE
    }

    /// Whether it is persistent and inactive, and its last run left nothing to clear. A fast path
    /// may then start it without [`Requests::restart`](super::Requests::restart).
    #[inline(always)]
    pub fn is_ready(&self) -> bool {
        const IGNORED: Flags = Flags::NOTIFY.union(Flags::REQUEUEABLE);
        self.flags.difference(IGNORED) == Flags::PERSISTENT
            && self.rare.as_ref().is_none_or(|rare| rare.error.is_none())
    }

    /// Whether it is a receive whose owner could still drop it, and so requeue its message.
    #[inline(always)]
    pub(super) fn may_requeue(&self) -> bool {
        self.flags & (Flags::REQUEUEABLE | Flags::DETACHED) == Flags::REQUEUEABLE
    }

    /// Whether it is a stand-in whose message must stay at its sender for now.
    #[inline]
    pub fn is_deferred(&self) -> bool {
        self.rare.as_ref().is_some_and(|rare| rare.is_deferred)
    }

    /// The registration that lasts as long as it does, if it has one.
    pub fn region(&self) -> Option<Region> {
        Some(self.rare.as_ref()?.pinned.as_ref()?.0)
    }

    pub(super) fn rare(&mut self) -> &mut Rare {
        self.rare.get_or_insert_default()
    }

    /// The line that a receive of notifications was last told of. A loop puts to the same place
    /// again, so a wait prefetches it. It then crosses beside the notification's instead of after it.
    #[inline(always)]
    pub fn last_access(&self) -> Option<*const u8> {
        let rare = self.rare.as_ref().filter(|rare| rare.window != 0)?;
        let (offset, _) = Extent::read(&rare.copy)?;
        Some(std::ptr::without_provenance(
            rare.window.wrapping_add(offset),
        ))
    }

    /// The status that its owner sees. That of a notification tells of the access.
    #[inline(never)]
    pub(super) fn reported_status(&self) -> Status {
        let told = self
            .rare
            .as_ref()
            .filter(|_| self.status.len() == Extent::BYTES);
        match told.and_then(|rare| Some((rare.element?, Extent::read(&rare.copy)?))) {
            Some((element, (offset, len))) => self.status.of_access(offset / element, len),
            None => self.status,
        }
    }

    /// Why its last run failed, if it did. Asking counts as having been told.
    #[cold]
    pub(super) fn error(&self) -> Option<Error> {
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

/// An entry of the completion queue.
#[derive(Clone, Copy, Debug)]
pub struct Completion {
    /// What its owner gave when it asked to be told.
    pub cookie: u64,
    tag: PackedTag,
    len: usize,
}

impl Completion {
    const UNKNOWN: usize = usize::MAX;

    pub(super) fn bare(cookie: u64) -> Self {
        Self::received(cookie, PackedTag::default(), Self::UNKNOWN)
    }

    #[inline(always)]
    pub(super) fn received(cookie: u64, tag: PackedTag, len: usize) -> Self {
        Self { cookie, tag, len }
    }

    /// The status of a receive that plainly succeeded, and is persistent or has been freed with
    /// this completion. Otherwise ask for the request's outcome.
    #[inline(always)]
    pub fn status(&self) -> Option<Status> {
        (self.len != Self::UNKNOWN).then(|| status_of(self.tag, self.len))
    }
}
