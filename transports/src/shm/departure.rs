//! How a rank says that it has closed, and learns that no peer still writes to its private memory.
//!
//! This file imports only `atomic`, so that the loom tests can compile it against loom's atomics.

use super::atomic::{AtomicU64, Ordering, fence};

/// Some words of a rank's header. The bitmaps have a bit for each rank.
#[derive(Clone, Copy)]
pub struct Departure<'a> {
    pub closed: &'a AtomicU64,
    pub goodbyes: &'a [AtomicU64],
    pub writers: &'a [AtomicU64],
}

impl Departure<'_> {
    /// Publishes all that the owner ever wrote to `is_closed`.
    pub fn close(self) {
        self.closed.store(1, Ordering::Release);
        // Pairs with the fence in `while_open`.
        fence(Ordering::SeqCst);
    }

    pub fn is_closed(self) -> bool {
        self.closed.load(Ordering::Acquire) != 0
    }

    /// Records that `peer` closed in good order, for an owner that never mapped its closed flag
    /// and now cannot. Publishes all that the peer ever wrote to `has_goodbye`.
    pub fn record_goodbye(self, peer: u32) {
        self.goodbyes[peer as usize / 64].fetch_or(1 << (peer % 64), Ordering::Release);
    }

    pub fn has_goodbye(self, peer: u32) -> bool {
        self.goodbyes[peer as usize / 64].load(Ordering::Acquire) & 1 << (peer % 64) != 0
    }

    /// Runs a write by `peer` to the owner's private memory, unless the owner has closed. Either
    /// this sees the closed flag, or the owner sees `is_written_by` and waits.
    pub fn while_open<T>(self, peer: u32, write: impl FnOnce() -> T) -> Option<T> {
        let bit = 1 << (peer % 64);
        // Orders the writer's `prepare_write` before the owner's `revoke_write`.
        self.writers[peer as usize / 64].fetch_or(bit, Ordering::Release);
        fence(Ordering::SeqCst);
        let result = (!self.is_closed()).then(write);
        // Publishes the end of the write to `is_written_by`.
        self.writers[peer as usize / 64].fetch_and(!bit, Ordering::Release);
        result
    }

    pub fn is_written_by(self, peer: u32) -> bool {
        self.writers[peer as usize / 64].load(Ordering::Acquire) & 1 << (peer % 64) != 0
    }
}
