//! The engine's lock, whose bias each thread here earns with one turn.

#[path = "../../../pml/src/engine/lock.rs"]
mod lock;

use lock::Lock;
use loom::sync::Arc;
use loom::thread;

use crate::{check, memory};

/// What the lock takes from `taglane_sys::threading`.
pub mod threading {
    pub use loom::sync::{Mutex, MutexGuard};
    pub use loom::thread::yield_now;

    use crate::atomic::{Ordering::SeqCst, fence};

    pub fn thread_key() -> usize {
        loom::thread_local!(static KEY: Box<u8> = Box::default());
        KEY.with(|key| std::ptr::from_ref(&**key).addr())
    }

    pub fn allow_barriers() -> bool {
        true
    }

    /// With the compiler fence that stands for the interrupted thread's, it makes a pair.
    pub fn barrier() {
        fence(SeqCst);
    }
}

/// Adds one to the guarded byte, and gives the sum.
fn add(lock: &Lock<usize>) -> u8 {
    let guard = lock.lock();
    let at = std::ptr::with_exposed_provenance_mut(*guard);
    memory::write(at, memory::read(at) + 1);
    memory::read(at)
}

#[test]
fn a_biased_thread_and_one_that_withdraws_its_bias_exclude_each_other() {
    check(|| {
        let byte = memory::allocate(1, std::iter::empty());
        let lock = Arc::new(Lock::new(byte.expose_provenance()));
        lock.allow_bias();
        assert!(lock.lock().is_biased());
        let theirs = Arc::clone(&lock);
        let thread = thread::spawn(move || add(&theirs));
        add(&lock);
        add(&lock);
        thread.join().unwrap();
        assert_eq!(add(&lock), 4);
    });
}
