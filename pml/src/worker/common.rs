//! The part of a worker that other threads can reach.

use std::collections::HashMap;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::task::Waker;

use super::dropped_sends::{Charge, DroppedSends};
use crate::engine::Engine;
use crate::engine::threads::Locked;
use crate::tasks::polling::Spinner;
use crate::tasks::waking::contain;

pub(crate) struct Common {
    pub engine: Locked<Engine>,
    pub spinner: Spinner,
    pub dropped_sends: Arc<DroppedSends>,
    /// By number. It is dropped after the engine, which may still use the buffers. Wakers and
    /// buffers are user code, so none is woken or dropped while this or the engine is locked.
    kept: Mutex<HashMap<u64, Kept>>,
    numbers: AtomicU64,
    /// The worker's own thread is in a handler. Only that thread acts on this.
    pub is_in_handler: AtomicBool,
}

/// What another thread has left for the completion of one of its requests.
pub(crate) enum Kept {
    Waker(Waker),
    /// The buffer of a request that was dropped while it was in use.
    #[expect(dead_code, reason = "they are only kept alive")]
    Buffer(Box<dyn Send>, Option<Charge>),
}

impl Common {
    pub fn new(engine: Engine) -> Self {
        Self {
            engine: Locked::new(engine),
            spinner: Spinner::default(),
            dropped_sends: Arc::default(),
            kept: Mutex::default(),
            numbers: AtomicU64::new(0),
            is_in_handler: AtomicBool::new(false),
        }
    }

    fn kept(&self) -> MutexGuard<'_, HashMap<u64, Kept>> {
        self.kept.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// A number that has not been used, so that a late completion is never taken for another.
    pub fn next_number(&self) -> u64 {
        self.numbers.fetch_add(1, Ordering::Relaxed)
    }

    /// Keeps something under a number, and gives what was there.
    pub fn keep(&self, number: u64, kept: Kept) -> Option<Kept> {
        self.kept().insert(number, kept)
    }

    pub fn take(&self, number: u64) -> Option<Kept> {
        self.kept().remove(&number)
    }

    /// Wakes the waker that has a number, or frees the buffer.
    pub fn handle_completion(&self, number: u64) {
        if let Some(Kept::Waker(waker)) = self.take(number) {
            contain(|| waker.wake());
        }
    }

    /// Ends every wait outside the engine, because the worker has closed.
    pub fn wake_all(&self) {
        self.dropped_sends.close();
        let is_waker = |_: &u64, kept: &mut Kept| matches!(kept, Kept::Waker(_));
        let wakers: Vec<_> = self.kept().extract_if(is_waker).collect();
        for (_, kept) in wakers {
            if let Kept::Waker(waker) = kept {
                contain(|| waker.wake());
            }
        }
    }
}
