//! The shared objects, which are in one table for the process.
//!
//! Its lock is held only to find, add or remove one, and never while the engine is called. So each is
//! counted by reference, and one that is taken out is dropped after the lock.

use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError};

use taglane::raw::{Foreign, UntypedAccess};
use taglane::{Outbox, SharedCommunicator, SharedMessage, SharedRequest, SharedWindow};

use crate::error::Result;
use crate::objects::Objects;
use crate::table::{Table, is_shared};

/// What a shared request handle names.
pub(crate) enum Request {
    Transfer(SharedRequest<Foreign>),
    Accesses(SharedRequest<Vec<UntypedAccess>>),
    Flush(SharedRequest<()>),
    Notification(SharedRequest<()>),
}

/// A request's place in the table, which it has before it starts.
pub(crate) type Slot = Arc<OnceLock<Request>>;

pub(crate) struct SharedObjects {
    pub comms: Table<SharedCommunicator>,
    pub requests: Table<Slot>,
    pub messages: Table<(SharedMessage, SharedCommunicator)>,
    pub outboxes: Table<Arc<Mutex<Outbox<Vec<u8>>>>>,
    pub windows: Table<Arc<SharedWindow<u8>>>,
}

pub(crate) fn objects() -> MutexGuard<'static, SharedObjects> {
    static OBJECTS: Mutex<SharedObjects> = Mutex::new(SharedObjects {
        comms: Table::shared("communicator"),
        requests: Table::shared("request"),
        messages: Table::shared("message"),
        outboxes: Table::shared("outbox"),
        windows: Table::shared("window"),
    });
    OBJECTS.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Drops what was shared from a worker that has been closed. A call that another thread is making
/// keeps its own references, and ends with an error.
pub(crate) fn sweep(worker: u64) {
    let mut all = objects();
    let swept = (
        all.requests.sweep(worker),
        all.messages.sweep(worker),
        all.outboxes.sweep(worker),
        all.windows.sweep(worker),
        all.comms.sweep(worker),
    );
    drop(all);
    drop(swept);
}

/// A communicator, and the handle of its worker.
pub(crate) fn comm(id: u64) -> Result<(SharedCommunicator, u64)> {
    let all = objects();
    let entry = all.comms.entry(id)?;
    Ok((entry.value.clone(), entry.owner))
}

/// This rank's place in a communicator of either kind.
pub(crate) struct Membership(u32, u32);

impl Membership {
    #[inline(always)]
    pub(crate) fn of(objects: &Objects, id: u64) -> Result<Self> {
        match is_shared(id) {
            true => comm(id).map(|(comm, _)| Self(comm.rank(), comm.size())),
            false => (objects.comms.get(id)).map(|comm| Self(comm.rank(), comm.size())),
        }
    }

    pub(crate) fn rank(&self) -> u32 {
        self.0
    }

    pub(crate) fn size(&self) -> u32 {
        self.1
    }
}
