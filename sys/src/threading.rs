//! What a lock needs of the threads of this process.
#![allow(unsafe_code)]

pub use std::sync::{Mutex, MutexGuard};
pub use std::thread::yield_now;
use std::time::Duration;

use rustix::thread::{MembarrierCommand, membarrier};

/// A number that no other live thread has, and never zero.
#[inline(always)]
pub fn thread_key() -> usize {
    // In a shared library a thread-local variable would cost a call that is several times as long.
    // SAFETY: it has no conditions. It gives the address of the thread's control block.
    unsafe { libc::pthread_self() as usize }
}

/// Readies this process for [`barrier`]. False if the kernel lacks or forbids it.
pub fn allow_barriers() -> bool {
    membarrier(MembarrierCommand::RegisterPrivateExpedited).is_ok()
        && membarrier(MembarrierCommand::PrivateExpedited).is_ok()
}

/// Has every running thread of this process pass a full fence. It interrupts only their cores.
pub fn barrier() {
    // The program may have installed a filter since. A processor drains its stores within
    // microseconds, and at each of the scheduler's ticks at the latest.
    if membarrier(MembarrierCommand::PrivateExpedited).is_err() {
        std::sync::atomic::fence(std::sync::atomic::Ordering::SeqCst);
        std::thread::sleep(Duration::from_millis(20));
    }
}
