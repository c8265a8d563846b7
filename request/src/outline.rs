//! What another process needs to find a buffer's runs in this one's memory.

/// Each dimension at least doubles a length, so no layout has more.
const MOST_DIMENSIONS: usize = 64;

/// A layout in a few words. Its dimensions or listed runs stay in its owner's memory.
#[derive(Clone, Copy, Debug)]
pub struct Outline {
    base: u64,
    pub(crate) kind: u64,
    pub(crate) start: u64,
    /// The length of each run, or the mean of a list.
    pub(crate) block: u64,
    /// The stride, or the period of a list.
    pub(crate) step: u64,
    /// The address of the list, and how many entries it has.
    pub(crate) list: [u64; 2],
}

impl Outline {
    /// How many words it has.
    pub const WORDS: usize = 7;

    /// Takes any words.
    pub fn from_words([base, kind, start, block, step, at, entries]: [u64; Self::WORDS]) -> Self {
        Self {
            base,
            kind,
            start,
            block,
            step,
            list: [at, entries],
        }
    }

    /// The words that travel.
    pub fn words(&self) -> [u64; Self::WORDS] {
        let (it, [at, entries]) = (self, self.list);
        [it.base, it.kind, it.start, it.block, it.step, at, entries]
    }

    /// The address from which the runs' offsets count.
    pub fn base(&self) -> u64 {
        self.base
    }

    /// The mean length of its runs.
    pub fn mean_run(&self) -> u64 {
        self.block
    }

    /// The address of the list, and how many of its entries the first `len` packed bytes may need.
    pub fn list(&self, len: usize) -> (u64, usize) {
        let [at, entries] = self.list;
        (at, (entries as usize).min(len.max(MOST_DIMENSIONS)))
    }
}
