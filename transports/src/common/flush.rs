//! Which flushes to one peer still wait for earlier writes. Later writes hold up none.

use std::collections::VecDeque;

struct Waiting {
    flush: u64,
    /// It waits for the writes that are numbered below this, of which so many are left.
    before: u64,
    left: usize,
}

#[derive(Default)]
pub struct Flushes {
    begun: u64,
    open: usize,
    waiting: VecDeque<Waiting>,
}

impl Flushes {
    /// Counts a write, and gives the number with which to end it.
    pub fn begin_write(&mut self) -> u64 {
        (self.begun, self.open) = (self.begun + 1, self.open + 1);
        self.begun - 1
    }

    pub fn end_write(&mut self, number: u64) {
        self.open -= 1;
        let later = self.waiting.iter_mut().filter(|one| number < one.before);
        later.for_each(|one| one.left -= 1);
    }

    /// Has a flush wait for the writes so far. False if none is open, and it need not.
    pub fn wait(&mut self, flush: u64) -> bool {
        let (before, left) = (self.begun, self.open);
        (self.waiting).extend((left > 0).then_some(Waiting {
            flush,
            before,
            left,
        }));
        left > 0
    }

    /// The oldest flush whose writes have all ended.
    pub fn pop_ready(&mut self) -> Option<u64> {
        self.waiting.front().filter(|one| one.left == 0)?;
        self.waiting.pop_front().map(|one| one.flush)
    }
}
