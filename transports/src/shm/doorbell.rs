//! The doorbell and the sleep handshake, over nothing but atomics.
//!
//! A sleeper stores its flag, fences, and looks for work. A waker publishes work, fences, and
//! looks at the flag. The two fences are totally ordered, so whoever comes second sees what the
//! first stored: either the sleeper finds the work or the waker finds the sleeper.
//!
//! The atomics come from the parent module, so that a model checker can supply its own.

use super::atomic::{AtomicU64, Ordering, fence};

/// The bitmap is cut into this many groups, so that an answer in a large job reads little of it.
const GROUPS: usize = 32;

/// In the summary: a bit for each group in which some bit may be set.
pub const NOTIFIED: u64 = !0 << (64 - GROUPS);
/// In the summary: something else needs the owner's attention.
pub const ATTENTION: u64 = 2;
/// In the summary: the owner wants to be polled, but may sleep. Only the owner changes this bit.
pub const POLL: u64 = 4;

/// One rank's doorbell. Any rank notifies through it; only its owner answers and sleeps.
#[derive(Clone, Copy)]
pub struct Doorbell<'a> {
    /// Zero while the owner has nothing to answer.
    pub summary: &'a AtomicU64,
    /// Non-zero while the owner may be asleep and nobody has undertaken to wake it.
    pub sleeping: &'a AtomicU64,
    /// A bit for each rank.
    pub bitmap: &'a [AtomicU64],
}

impl Doorbell<'_> {
    /// Notifies for rank `from`. If this returns true, the caller must wake the owner.
    #[must_use]
    pub fn notify(self, from: u32) -> bool {
        // Publishes the notifier's earlier stores to the swap of this word in `answer`.
        self.bitmap[from as usize / 64].fetch_or(1 << (from % 64), Ordering::Release);
        self.raise(self.group_bit(from as usize / 64))
    }

    fn words_per_group(self) -> usize {
        self.bitmap.len().div_ceil(GROUPS)
    }

    fn group_bit(self, word: usize) -> u64 {
        1 << (64 - GROUPS + word / self.words_per_group())
    }

    /// Sets bits of the summary. If this returns true, the caller must wake the owner.
    #[must_use]
    pub fn raise(self, bits: u64) -> bool {
        // Publishes the bitmap, or whatever needs attention, to `take`.
        self.summary.fetch_or(bits, Ordering::Release);
        self.claim_wake_up()
    }

    /// Says, after work was published, whether the caller must wake the owner. It is true for
    /// one caller per sleep.
    #[must_use]
    pub fn claim_wake_up(self) -> bool {
        fence(Ordering::SeqCst);
        // Acquire pairs with `arm`: the wake-up comes after the owner cleared the stale ones.
        self.sleeping.load(Ordering::Relaxed) != 0 && self.sleeping.swap(0, Ordering::Acquire) != 0
    }

    /// Returns the summary and clears it, but for [`POLL`]. If it has any of [`NOTIFIED`], the
    /// owner must call `answer` with it.
    pub fn take(self) -> u64 {
        match self.summary.load(Ordering::Relaxed) {
            quiet @ (0 | POLL) => quiet,
            _ => self.summary.fetch_and(POLL, Ordering::Acquire),
        }
    }

    /// Sets or clears [`POLL`].
    pub fn set_poll(self, wanted: bool) {
        if (self.summary.load(Ordering::Relaxed) & POLL != 0) != wanted {
            self.summary.fetch_xor(POLL, Ordering::Relaxed);
        }
    }

    /// Clears the groups of the bitmap that are in `summary`, and names each rank that notified.
    pub fn answer(self, summary: u64, mut notified: impl FnMut(u32)) {
        let step = self.words_per_group();
        let groups = (0..self.bitmap.len()).step_by(step);
        let groups = groups.filter(|&first| summary & self.group_bit(first) != 0);
        for index in groups.flat_map(|first| first..self.bitmap.len().min(first + step)) {
            let word = &self.bitmap[index];
            if word.load(Ordering::Relaxed) == 0 {
                continue;
            }
            let mut bits = word.swap(0, Ordering::Acquire);
            while bits != 0 {
                notified(index as u32 * 64 + bits.trailing_zeros());
                bits &= bits - 1;
            }
        }
    }

    /// Announces a sleep, and says whether it may begin. Stale wake-ups must be cleared before
    /// this call, never after it.
    ///
    /// With `again`, the owner has looked at memory since it last armed and will not look once
    /// more. A put may have landed after that look, and its wake-up been cleared as stale. But its
    /// sender also cleared the flag, so the sleep is refused.
    #[must_use]
    pub fn arm(self, again: bool) -> bool {
        let claimed = self.sleeping.swap(1, Ordering::Release) == 0 && again;
        fence(Ordering::SeqCst);
        let idle = self.summary.load(Ordering::Relaxed) & !POLL == 0;
        if !idle {
            self.disarm();
        }
        idle && !claimed
    }

    /// Withdraws the announcement.
    pub fn disarm(self) {
        self.sleeping.store(0, Ordering::Relaxed);
    }
}
