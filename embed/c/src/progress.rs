//! The progress threads of the process, and how each ends its worker.

use std::ops::Range;
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError};
use std::thread::ThreadId;

use taglane::{ProgressThread, Worker};

use crate::handles::{taglane_comm, taglane_worker};
use crate::objects::call;
use crate::shared;
use crate::table::Table;

/// Whether the process failed, and the part of its stack that has ended.
pub(crate) type Exit = (bool, Range<usize>);

/// What a progress thread needs to end its worker.
#[derive(Default)]
pub(crate) struct Ending {
    pub worker: OnceLock<u64>,
    exit: OnceLock<Exit>,
}

pub(crate) struct Thread {
    pub progress: ProgressThread,
    pub ending: Arc<Ending>,
    pub worker: taglane_worker,
    pub world: taglane_comm,
    /// The process and the thread whose exit closes it.
    pub opener: (u32, ThreadId),
}

static THREADS: Mutex<Table<Arc<Thread>>> = Mutex::new(Table::shared("progress thread"));

pub(crate) fn threads() -> MutexGuard<'static, Table<Arc<Thread>>> {
    THREADS.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Closes the worker on its own thread, and frees the handles that were made from it.
pub(crate) fn end(worker: Worker, ending: &Ending) -> taglane::Result<()> {
    let mut closed = Ok(());
    call(|objects| {
        let owner = ending.worker.get().copied().unwrap_or_default();
        // It points to where the worker was.
        drop(objects.workers.take(&mut { owner }));
        if let Some((failed, ended)) = ending.exit.get() {
            worker.close_at_exit(*failed, ended.clone());
            // Dropping it would close what that has left open on purpose.
            std::mem::forget(worker);
            return Ok(());
        }
        closed = worker.close();
        objects.sweep(owner);
        shared::sweep(owner);
        Ok(())
    });
    closed
}

/// Closes the idle progress threads that the exiting thread has opened.
pub(crate) fn close_at_exit(exit: impl Fn() -> Exit) {
    // A forked child may have inherited the lock from a thread that it does not have.
    let Ok(mut all) = THREADS.try_lock() else {
        return;
    };
    let is_ours = |thread: &Arc<Thread>| {
        thread.opener.0 == std::process::id()
            && thread.opener.1 == std::thread::current().id()
            && Arc::strong_count(thread) == 1
    };
    let ours = all.take_if(|entry| is_ours(&entry.value));
    drop(all);
    for thread in ours {
        thread.ending.exit.get_or_init(&exit);
    }
}
