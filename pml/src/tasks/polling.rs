//! What the futures of the worker's thread and those of other threads have in common.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::task::{Context, Poll};
use std::time::{Duration, Instant};

use crate::Result;
use crate::engine::Engine;
use crate::engine::wait::Interest;

/// A poll gives the executor its thread back after this many rounds that found work. A round
/// copies at most a ring from each peer, so a flood holds other tasks up for under a millisecond.
const ROUNDS: usize = 16;

/// A future's means of waiting, on either kind of communicator.
pub(crate) trait Wait {
    /// Gives what `check` finds, or sees to it that the task is woken when `interest` is satisfied.
    /// Whatever `check` finds is returned by the same poll.
    fn poll<T>(
        &mut self,
        interest: Interest,
        task: &Context<'_>,
        check: impl FnMut(&mut Engine) -> Option<Result<T>>,
    ) -> Poll<Result<T>>;
}

/// Makes progress until `check` finds something or nothing is left to do. Also says whether
/// anything happened.
#[inline]
pub(super) fn drive<T>(
    engine: &mut Engine,
    mut check: impl FnMut(&mut Engine) -> Option<T>,
) -> (Option<T>, bool) {
    let (mut found, mut was_busy) = (None, false);
    for _ in 0..ROUNDS {
        let busy = engine.progress_once();
        (found, was_busy) = (check(engine), was_busy | busy);
        if found.is_some() || !busy {
            break;
        }
    }
    (found, was_busy)
}

/// Gives up the core, and says how long that took.
pub(super) fn yield_core() -> Duration {
    let start = Instant::now();
    std::thread::yield_now();
    start.elapsed()
}

/// Which future spins, by having its task polled again and again. One is enough, since it drives the
/// engine for all. It is the last to have asked, so one that is set aside keeps no other waiting.
#[derive(Debug, Default)]
pub(crate) struct Spinner {
    /// Its claim number, or zero.
    current: AtomicU64,
    claims: AtomicU64,
}

impl Spinner {
    /// Lets a future spin, unless it did in its last poll and another has taken over since. Its
    /// `claim` is zero unless it spins. The caller must have the engine.
    #[inline]
    pub(super) fn claim(&self, claim: &mut u64) -> bool {
        let current = self.current.load(Relaxed);
        if *claim != 0 && current != 0 && current != *claim {
            *claim = 0;
            return false;
        }
        *claim = self.claims.load(Relaxed) + 1;
        self.claims.store(*claim, Relaxed);
        self.current.store(*claim, Relaxed);
        true
    }

    /// Ends a future's spinning. Says whether it was the one that spins.
    #[inline]
    pub(super) fn release(&self, claim: &mut u64) -> bool {
        let claim = std::mem::take(claim);
        claim != 0 && (self.current.compare_exchange(claim, 0, Relaxed, Relaxed)).is_ok()
    }

    pub(super) fn is_vacant(&self) -> bool {
        self.current.load(Relaxed) == 0
    }
}
