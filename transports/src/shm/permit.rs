//! The permit of a [loan](super::loans) for writing, which is a word in the lender's header:
//!
//! ```text
//!    lend            the peer begins a copy                 it has written the last byte
//! 0 ------> 2 * ticket --------------------> 2 * ticket + 1 ----------------------------> 0
//!   <------            <--------------------
//!    recall              it has more to write
//! ```
//!
//! A ticket is used once. After a recall the peer can never write, however long it was stopped.

use std::num::NonZeroU64;

use super::Recall;
use super::atomic::{AtomicU64, Ordering};

/// A permit, named by its ticket, which also selects its word.
#[derive(Clone, Copy)]
pub struct Permit(pub NonZeroU64);

impl Permit {
    /// Opens a permit in this rank's header, if a word is free. `last` counts the tickets.
    pub fn issue(words: &[AtomicU64], last: &mut u64) -> Option<Self> {
        let next = (*last + 1..).take(words.len()).filter_map(NonZeroU64::new);
        // This acquires the copy that freed the word, whose ticket's recall will now see another.
        let is_free = |permit: &Self| permit.word(words).load(Ordering::Acquire) == 0;
        let permit = next.map(Self).find(is_free)?;
        *last = permit.0.get();
        // The ring that carries the key publishes this.
        permit.word(words).store(permit.open(), Ordering::Relaxed);
        Some(permit)
    }

    fn word(self, words: &[AtomicU64]) -> &AtomicU64 {
        &words[self.0.get() as usize % words.len()]
    }

    fn open(self) -> u64 {
        2 * self.0.get()
    }

    fn writing(self) -> u64 {
        self.open() + 1
    }

    /// Changes the word if it is `from`, and gives what it was. The end of a copy releases its
    /// bytes to the recall that follows.
    fn change(self, words: &[AtomicU64], from: u64, to: u64) -> u64 {
        (self.word(words))
            .compare_exchange(from, to, Ordering::AcqRel, Ordering::Acquire)
            .unwrap_or_else(|other| other)
    }

    /// Closes the permit, unless the peer is copying.
    pub fn recall(self, words: &[AtomicU64]) -> Recall {
        match self.change(words, self.open(), 0) {
            was if was == self.open() => Recall::Withdrawn,
            was if was == self.writing() => Recall::Busy,
            _ => Recall::Over,
        }
    }

    /// Closes the permit of a peer that has ended in the middle of a copy.
    pub fn void(self, words: &[AtomicU64]) {
        self.change(words, self.writing(), 0);
    }

    /// Runs `write` on a lent buffer, unless that has been recalled. Says whether it did.
    #[must_use]
    pub fn while_open(self, words: &[AtomicU64], is_last: bool, write: impl FnOnce()) -> bool {
        if self.change(words, self.open(), self.writing()) != self.open() {
            return false;
        }
        write();
        let next = if is_last { 0 } else { self.open() };
        self.change(words, self.writing(), next);
        true
    }
}
