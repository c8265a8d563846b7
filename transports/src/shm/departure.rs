//! How a rank says that it has closed, and learns that no peer still writes to its private memory.
//!
//! This file imports only `atomic`, so that the loom tests can compile it against loom's atomics.

use super::atomic::{AtomicU64, Ordering, fence};

/// Some words of a rank's header. `writers` has a bit for each rank, and `goodbyes` two. A goodbye
/// is stored as one more than its reason, which is 0, 1 or 2.
#[derive(Clone, Copy)]
pub struct Departure<'a> {
    pub closed: &'a AtomicU64,
    pub goodbyes: &'a [AtomicU64],
    pub writers: &'a [AtomicU64],
}

impl Departure<'_> {
    /// Publishes all that the owner ever wrote to `reason`.
    pub fn close(self, reason: u64) {
        self.closed.store(1 + reason, Ordering::Release);
        // Pairs with the fence in `while_open`.
        fence(Ordering::SeqCst);
    }

    /// Why the owner has closed, if it has.
    pub fn reason(self) -> Option<u64> {
        self.closed.load(Ordering::Acquire).checked_sub(1)
    }

    pub fn is_closed(self) -> bool {
        self.reason().is_some()
    }

    /// Records that `peer` has closed, for an owner that never mapped its closed flag
    /// and now cannot. Publishes all that the peer ever wrote to `goodbye`.
    pub fn record_goodbye(self, peer: u32, reason: u64) {
        let bits = (1 + reason) << (peer % 32 * 2);
        self.goodbyes[peer as usize / 32].fetch_or(bits, Ordering::Release);
    }

    /// Readies the bits of a peer that has stopped writing for another peer.
    pub fn clear(self, peer: u32) {
        self.goodbyes[peer as usize / 32].fetch_and(!(3 << (peer % 32 * 2)), Ordering::Relaxed);
        self.writers[peer as usize / 64].fetch_and(!(1 << (peer % 64)), Ordering::Relaxed);
    }

    /// Why `peer` has closed, if that has been recorded.
    pub fn goodbye(self, peer: u32) -> Option<u64> {
        let word = self.goodbyes[peer as usize / 32].load(Ordering::Acquire);
        (word >> (peer % 32 * 2) & 3).checked_sub(1)
    }

    pub fn has_goodbye(self, peer: u32) -> bool {
        self.goodbye(peer).is_some()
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
