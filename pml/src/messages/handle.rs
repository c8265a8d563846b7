//! Testing, waiting for and cancelling one request, of any kind.

use std::cell::Cell;
use std::fmt;
use std::time::Duration;

use taglane_request::Id;

use crate::engine::Engine;
use crate::{Communicator, Result, Status};

/// The part that all requests share. Each dereferences to it, and a list of `&Handle` lets
/// [`wait_all`](crate::wait_all) and its kin take requests of different types.
pub struct Handle {
    pub(crate) communicator: Communicator,
    /// `None` for a send that completed as it started.
    pub(crate) id: Option<Id>,
    pub(crate) seen: Cell<Seen>,
}

bitflags::bitflags! {
    /// What the caller has seen of a request's last run.
    #[derive(Clone, Copy, Debug, PartialEq, Eq)]
    pub(crate) struct Seen: u8 {
        /// A test or wait has reported it.
        const OUTCOME = 1;
        /// Its buffer has been lent, so its message is spent and may have been overwritten.
        const BUFFER = 2;
        /// It is a persistent request that has had no run.
        const UNSTARTED = 4;
        /// As `UNSTARTED`, for a receive.
        const UNSTARTED_RECEIVE = 4 | 8;
    }
}

impl Handle {
    #[inline]
    pub(crate) fn new(communicator: &Communicator, id: Option<Id>) -> Self {
        Self {
            communicator: communicator.clone(),
            id,
            seen: Cell::new(Seen::empty()),
        }
    }

    #[inline]
    pub(crate) fn is_active_in(&self, engine: &Engine) -> bool {
        self.id.is_some_and(|id| engine.is_active(id))
    }

    /// Adds to what the caller has seen, and gives what it had seen before.
    #[inline(always)]
    pub(crate) fn see(&self, more: Seen) -> Seen {
        self.seen.replace(self.seen.get() | more)
    }

    /// The outcome of a request that is not active.
    #[inline]
    pub(crate) fn report(&self, engine: &Engine) -> Result<Status> {
        self.see(Seen::OUTCOME);
        self.id.map_or(Ok(Status::EMPTY), |id| engine.outcome(id))
    }

    #[inline]
    pub(crate) fn check(&self, engine: &Engine) -> Option<Result<Status>> {
        (!self.id.is_some_and(|id| engine.is_awaited(id))).then(|| self.report(engine))
    }

    /// Whether it has started and not completed. This makes no progress.
    #[inline]
    pub fn is_active(&self) -> bool {
        self.is_active_in(&self.communicator.local().engine())
    }

    /// Makes what progress it can without waiting, and gives the status if the request has completed.
    pub fn test(&self) -> Result<Option<Status>> {
        self.communicator
            .local()
            .poll(|engine| self.check(engine))
            .transpose()
    }

    /// Waits until the request has completed. Waiting again gives the same answer.
    #[inline]
    pub fn wait(&self) -> Result<Status> {
        let local = self.communicator.local();
        if let Some(id) = self.id {
            local.engine().try_await(id);
        }
        local.wait_for(None, |engine| self.check(engine))?
    }

    /// As [`wait`](Self::wait), or [`Error::Timeout`](crate::Error::Timeout) with the request
    /// still active.
    pub fn wait_timeout(&self, timeout: Duration) -> Result<Status> {
        self.communicator
            .local()
            .wait_for(Some(timeout), |engine| self.check(engine))?
    }

    /// Asks for the request to be withdrawn. Wait for it, and [`Status::is_cancelled`] tells
    /// whether it was, or had matched already. It is never both.
    ///
    /// A short standard send completes without waiting for a match, and so cannot be withdrawn
    /// once it has left. Withdrawing any other takes a call into the library by its receiver.
    pub fn cancel(&self) {
        if let Some(id) = self.id {
            let local = self.communicator.local();
            let mut engine = local.engine();
            // The handle is live, and a cancel has no other error.
            let _ = engine.cancel(id);
            local.finish_call(engine);
        }
    }
}

impl AsRef<Handle> for Handle {
    fn as_ref(&self) -> &Handle {
        self
    }
}

impl fmt::Debug for Handle {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Handle")
            .field("active", &self.is_active())
            .finish()
    }
}

/// Makes a request type dereference to its handle.
macro_rules! has_handle {
    ([$($generics:tt)*] $type:ty, $($field:tt)+) => {
        impl<$($generics)*> std::ops::Deref for $type {
            type Target = $crate::Handle;

            #[inline]
            fn deref(&self) -> &$crate::Handle {
                &self.$($field)+
            }
        }

        impl<$($generics)*> AsRef<$crate::Handle> for $type {
            #[inline]
            fn as_ref(&self) -> &$crate::Handle {
                self
            }
        }

        impl<$($generics)*> std::fmt::Debug for $type {
            fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                (**self).fmt(f)
            }
        }
    };
}
pub(crate) use has_handle;
