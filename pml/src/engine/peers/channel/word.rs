//! Words that publish data between processes, and the flag that lets a reader stop polling.
//!
//! The atomics come from `crate::atomic`, so that a model checker can supply its own.
#![allow(unsafe_code)]

use crate::atomic::{AtomicU64, Ordering, compiler_fence};

/// A 64-bit word in memory that a peer or a device shares.
#[derive(Clone, Copy, Debug)]
pub struct Word<'a>(&'a AtomicU64);

impl Word<'_> {
    /// # Safety
    /// The word must be aligned, stay valid while the value is used, and be accessed only as one.
    #[inline(always)]
    pub unsafe fn at(base: *mut u8, offset: usize) -> Self {
        // SAFETY: by the caller's contract.
        Self(unsafe { AtomicU64::from_ptr(base.add(offset).cast()) })
    }

    /// Stores `value` so that whoever reads it also sees this thread's earlier writes.
    #[inline(always)]
    pub fn publish(self, value: u64) {
        self.0.store(value, Ordering::Release);
    }

    /// Loads the word, and with it everything written before it was published.
    #[inline(always)]
    pub fn read(self) -> u64 {
        self.0.load(Ordering::Acquire)
    }
}

/// Whether the owner of an inbox is polling it. If not, a writer must use its doorbell.
///
/// The writer publishes and then loads the flag; the owner clears the flag and then looks once
/// more. For one of them to see the other's store takes a full fence on both sides, which would cost
/// the writer more than its whole send. So it has only a compiler fence, and the owner looks again
/// when a store that was on its way must have landed: see `Peers::arm` and `Peers::sweep`.
#[derive(Clone, Copy, Debug)]
pub struct Polling<'a>(pub Word<'a>);

impl Polling<'_> {
    #[inline]
    pub fn set(self, polling: bool) {
        self.0.0.store(polling.into(), Ordering::Relaxed);
    }

    #[inline(always)]
    pub fn needs_doorbell(self) -> bool {
        compiler_fence(Ordering::SeqCst);
        self.0.0.load(Ordering::Relaxed) == 0
    }
}
