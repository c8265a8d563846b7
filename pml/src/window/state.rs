//! What a window records of its members, its epochs and its attached regions.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::rc::Rc;

use bytemuck::Pod;
use taglane_tag::Context;
use taglane_transports::Peer;

use crate::engine::rma::{AccessNumber, LockMode, Notification, Rma};
use crate::remote::{Block, End};
use crate::worker::Local;
use crate::{Request, Result};

/// What carries out the atomics of a [`Window`](crate::Window). All its members agree on that.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum AtomicRoute {
    /// The origin's CPU, since every member's elements are mapped.
    Mapped,
    /// The network's device, even within a host.
    Device,
    /// The target's CPU, during its calls into the library. Elements that are mapped need no such
    /// call, since the origin's CPU is atomic with it.
    Messages,
}

pub(super) struct Member {
    pub end: End,
    /// Its window's length in bytes.
    pub bytes: usize,
    /// Where its elements are in this process, if they are mapped.
    pub mapped: Option<*mut u8>,
    /// Its elements are those that it attaches.
    pub is_dynamic: bool,
    /// One of its attached regions has been accessed since the last flush began.
    pub needs_wide_flush: Cell<bool>,
    /// How this rank holds its lock.
    pub lock: Cell<Option<LockMode>>,
    /// It is in this rank's access epoch.
    pub is_started: Cell<bool>,
}

impl Member {
    /// Starts a flush, which is followed by the notification if there is one.
    #[inline]
    pub fn begin_flush(
        &self,
        rma: &mut Rma<'_>,
        notification: Option<Notification>,
    ) -> Result<Option<AccessNumber>> {
        if self.needs_wide_flush.take() {
            rma.widen_flush(self.end.channel);
        }
        rma.flush_channel(self.end.channel, notification)
    }
}

/// Slots for the copies of short puts, used in turn. They are allocated on first use.
#[derive(Default)]
pub(super) struct Bounce {
    pub block: Option<Block<u8>>,
    /// The last put from each slot.
    pub puts: Vec<(Peer, AccessNumber)>,
    pub next: usize,
}

/// The ranks of an epoch, each with the receive of its next message.
pub(super) type Awaiting = Vec<(u32, Request<Vec<u8>>)>;

#[derive(Default)]
pub(super) struct Epochs {
    /// An epoch has begun since the last fence, so every access needs one.
    pub are_required: Cell<bool>,
    /// How many members' locks this rank holds, and whether it took them all at once.
    pub locks: Cell<u32>,
    pub has_locked_all: Cell<bool>,
    /// The targets of the open access epoch.
    pub access: RefCell<Option<Vec<u32>>>,
    /// The origins that have yet to complete in the open exposure epoch.
    pub exposure: RefCell<Option<Awaiting>>,
}

impl Epochs {
    /// Whether this rank may access a member now.
    #[inline(always)]
    pub fn admit(&self, member: &Member) -> bool {
        !self.are_required.get() || member.lock.get().is_some() || member.is_started.get()
    }

    /// A fence opens the window to every access again, unless it lies inside an epoch.
    pub fn note_fence(&self) {
        (self.are_required).set(self.locks.get() != 0 || self.access.borrow().is_some());
    }
}

/// The regions of dynamic parts. Addresses count bytes.
pub(super) struct Regions<T: Pod> {
    /// This rank's, by address.
    pub own: BTreeMap<usize, Block<T>>,
    /// Where its next one goes.
    pub next_address: usize,
    /// Those that it has found on any member, by rank and address, each with its length.
    pub found: BTreeMap<(u32, usize), (usize, End)>,
    /// How many of those were left when the detached ones were last removed.
    pub kept: usize,
}

/// The engine's record of a window, which ends when this is dropped.
pub(super) struct Registration(pub Rc<Local>, pub Context);

impl Drop for Registration {
    fn drop(&mut self) {
        let context = self.1;
        self.0.tear_down(move |local| {
            let mut engine = local.engine();
            engine.close_window(context);
            local.finish_call(engine);
        });
    }
}
