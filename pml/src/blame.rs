//! Whether this process's failure may be another rank's doing.
//!
//! A launcher ends a job with the status of the first failure that it hears of. A rank closes its
//! worker before it exits, so the ranks that fail for want of it could be heard first. They hold
//! back for a while instead, and are ended meanwhile.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

static NOTICED: AtomicBool = AtomicBool::new(false);
static REPORTED: AtomicBool = AtomicBool::new(false);

/// Records that some peer is gone. That alone says little, since the peer may have finished its work.
pub fn notice() {
    NOTICED.store(true, Relaxed);
}

/// Records that another rank's end or failure is being put into words, which shows that it has
/// mattered to the program. It passes `cause` through, for use in a format.
pub fn reported<T>(cause: T) -> T {
    REPORTED.store(true, Relaxed);
    cause
}

/// Runs the closing of a worker. Peers that go meanwhile cannot be why it was closed.
pub fn unnoticed<T>(close: impl FnOnce() -> T) -> T {
    let before = NOTICED.load(Relaxed);
    let closed = close();
    NOTICED.fetch_and(before, Relaxed);
    closed
}

/// How long a process that fails waits before it tells the launcher. A launcher needs milliseconds,
/// and the rest is for the first rank's own exit handlers and for a loaded host.
pub fn grace() -> Duration {
    match (REPORTED.load(Relaxed), NOTICED.load(Relaxed)) {
        (true, _) => Duration::from_secs(5),
        (_, true) => Duration::from_secs(1),
        _ => Duration::ZERO,
    }
}
