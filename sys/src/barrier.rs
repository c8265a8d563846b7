//! A memory barrier on other processes' threads, which spares them one on their hot paths.

use std::sync::OnceLock;
use std::sync::atomic::{Ordering, fence};

use rustix::thread::{MembarrierCommand, membarrier};

/// Lets other processes' [`fence_everyone`] reach this one. False if the system forbids it.
pub fn accept_fences() -> bool {
    static ACCEPTED: OnceLock<bool> = OnceLock::new();
    *ACCEPTED.get_or_init(|| membarrier(MembarrierCommand::RegisterGlobalExpedited).is_ok())
}

/// Runs a full fence on every running thread of every process on this host for which
/// [`accept_fences`] was true. False if the system forbids it.
#[must_use]
pub fn fence_everyone() -> bool {
    fence(Ordering::SeqCst);
    accept_fences() && membarrier(MembarrierCommand::GlobalExpedited).is_ok()
}
