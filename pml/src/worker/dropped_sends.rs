//! Back-pressure on threads that start sends faster than they leave, and drop the requests.
//!
//! Nothing awaits such a send, so only the next call can slow its thread down. As at a receiver that
//! is flooded, that may slow a program and never stop it: the allowance grows if nothing leaves.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

/// The bytes that dropped sends may hold before the next send waits.
const ALLOWANCE: usize = 64 << 20;

/// About what the library keeps for a send, besides its buffer.
pub(crate) const SEND_COST: usize = 512;

/// One send counts for no more than this, so that a few long ones that wait for their receives
/// delay nothing.
const HEAVIEST: usize = ALLOWANCE / 16;

/// The allowance grows by half when no send has ended for this long, times the square of its
/// growth so far. A program that needs a little more loses a second, and a flood comes to a crawl.
const PATIENCE: Duration = Duration::from_secs(1);

#[derive(Debug, Default)]
pub(crate) struct DroppedSends {
    state: Mutex<State>,
    freed: Condvar,
    /// It follows from the state, and spares most sends the mutex.
    is_full: AtomicBool,
}

#[derive(Debug, Default)]
struct State {
    bytes: usize,
    /// What the allowance has grown by.
    extra: usize,
    /// How many sends have ended.
    ended: u64,
    is_closed: bool,
}

/// A dropped send's part of the allowance, until this is dropped.
pub(crate) struct Charge(Arc<DroppedSends>, usize);

impl DroppedSends {
    fn lock(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Once it is full, senders wait until an eighth is free, so that each end need not wake them.
    fn review(&self, state: &mut State) {
        let (allowance, was_full) = (ALLOWANCE + state.extra, self.is_full.load(Relaxed));
        let is_full = state.bytes > allowance - usize::from(was_full) * (allowance / 8);
        self.is_full.store(is_full && !state.is_closed, Relaxed);
        if was_full && !self.is_full() {
            self.freed.notify_all();
        }
    }

    pub fn charge(self: &Arc<Self>, len: usize) -> Charge {
        let (bytes, mut state) = (len.min(HEAVIEST) + SEND_COST, self.lock());
        state.bytes += bytes;
        self.review(&mut state);
        Charge(Arc::clone(self), bytes)
    }

    #[inline]
    pub fn is_full(&self) -> bool {
        self.is_full.load(Relaxed)
    }

    /// Blocks while it is full. The worker's own thread frees the sends, and so must not call this.
    #[cold]
    pub fn wait_for_room(&self) {
        let mut state = self.lock();
        while self.is_full() {
            let (before, growth) = (
                (state.ended, state.extra),
                1.0 + state.extra as f64 / ALLOWANCE as f64,
            );
            let patience = PATIENCE.mul_f64(growth * growth);
            let waited = (self.freed).wait_timeout_while(state, patience, |_| self.is_full());
            state = waited.unwrap_or_else(PoisonError::into_inner).0;
            if self.is_full() && (state.ended, state.extra) == before {
                state.extra = (state.bytes + state.bytes / 2).saturating_sub(ALLOWANCE);
                self.review(&mut state);
            }
        }
    }

    /// Nobody waits from now on.
    pub fn close(&self) {
        let mut state = self.lock();
        state.is_closed = true;
        self.review(&mut state);
    }
}

impl Drop for Charge {
    fn drop(&mut self) {
        let mut state = self.0.lock();
        (state.bytes, state.ended) = (state.bytes - self.1, state.ended + 1);
        if state.bytes < ALLOWANCE / 2 {
            state.extra = 0;
        }
        self.0.review(&mut state);
    }
}
