//! Messages that wait for a receive, and the budget that bounds their memory.

use taglane_request::Bytes;
use taglane_transports::Peer;

use crate::{Error, Result};

/// Payloads shorter than this lie in the queue's own entry.
pub(super) const INLINE: usize = 16;

/// What the budget is charged for an entry in the queue and its index.
const ENTRY_COST: usize = 128;

/// Blocks of 32 bytes to 256 KiB are kept for reuse, in classes a power of two apart.
const SMALLEST_CLASS: u32 = 5;
const CLASSES: usize = 14;
const LARGEST_BLOCK: usize = 1 << (SMALLEST_CLASS as usize + CLASSES - 1);

/// The most bytes kept for reuse: several rings' worth, which covers any steady exchange.
const POOL_LIMIT: usize = 4 << 20;

/// A message that no receive has matched.
#[derive(Debug)]
pub(super) struct Arrival {
    pub peer: Peer,
    /// The bytes are still at the sender, and `kept` holds its key, if any.
    pub announced: bool,
    pub len: usize,
    /// The sender's handshake, or zero if it waits for no answer.
    pub sender: u64,
    pub kept: Kept,
    /// Its number among all arrivals.
    pub order: u64,
    pub stamp: super::trace::Stamp,
}

/// A copy of some bytes, charged to the budget until it is given to [`Store::release`].
#[derive(Debug)]
pub(super) enum Kept {
    Inline(u8, [u8; INLINE - 1]),
    Block(Vec<u8>),
}

impl Kept {
    #[inline]
    pub fn as_slice(&self) -> &[u8] {
        match self {
            Self::Inline(len, bytes) => &bytes[..*len as usize],
            Self::Block(block) => block,
        }
    }

    /// Adds bytes, for which [`Store::reserve`] made room.
    #[inline(always)]
    pub fn append(&mut self, from: Bytes<'_>) {
        match self {
            Self::Inline(len, bytes) => {
                taglane_request::Space::from(&mut bytes[*len as usize..]).put(from);
                *len += from.len() as u8;
            }
            Self::Block(block) => from.append_to(block),
        }
    }
}

#[derive(Debug)]
pub(super) struct Store {
    budget: usize,
    used: usize,
    pub peak: usize,
    throttling: bool,
    pool: [Vec<Vec<u8>>; CLASSES],
    pooled: usize,
}

fn class_of(len: usize) -> usize {
    let bits = len
        .checked_next_power_of_two()
        .map_or(usize::BITS, usize::ilog2);
    bits.saturating_sub(SMALLEST_CLASS) as usize
}

impl Store {
    pub fn new(budget: usize) -> Self {
        Self {
            budget,
            used: 0,
            peak: 0,
            throttling: false,
            pool: Default::default(),
            pooled: 0,
        }
    }

    /// Whether senders should keep their messages. It starts past the budget and ends at three
    /// quarters of it, so that senders do not switch protocol at every message.
    pub fn is_throttling(&self) -> bool {
        self.throttling
    }

    pub fn used(&self) -> usize {
        self.used
    }

    /// An empty vector with room for `len` bytes, not charged to the budget.
    #[inline(never)]
    pub fn take_block(&mut self, len: usize) -> Result<Vec<u8>> {
        let class = class_of(len);
        let size = match self.pool.get_mut(class).map(Vec::pop) {
            Some(Some(block)) => {
                self.pooled -= block.capacity();
                return Ok(block);
            }
            Some(None) => 1 << (class as u32 + SMALLEST_CLASS),
            None => len,
        };
        let mut block = Vec::new();
        block.try_reserve_exact(size).map_err(Error::no_memory)?;
        Ok(block)
    }

    #[inline(never)]
    pub fn recycle(&mut self, mut block: Vec<u8>) {
        let size = block.capacity();
        if size.is_power_of_two()
            && self.pooled + size <= POOL_LIMIT
            && let Some(class) = self.pool.get_mut(class_of(size))
        {
            block.clear();
            self.pooled += size;
            class.push(block);
        }
    }

    /// Room for `len` bytes of one message.
    #[inline(always)]
    pub fn reserve(&mut self, len: usize) -> Result<Kept> {
        let kept = match len {
            ..INLINE => Kept::Inline(0, Default::default()),
            _ => Kept::Block(self.take_block(len)?),
        };
        self.charge(cost(&kept));
        Ok(kept)
    }

    /// Room for the first pieces of a message. `len` is only what its sender claims.
    pub fn begin(&mut self, len: usize) -> Result<Kept> {
        self.reserve(len.min(LARGEST_BLOCK))
    }

    /// Adds a piece to a message that was begun with `len`, which the pieces must not pass.
    pub fn extend(&mut self, kept: &mut Kept, piece: Bytes<'_>, len: usize) -> Result<()> {
        if let Kept::Block(block) = kept
            && piece.len() > block.capacity() - block.len()
        {
            let before = block.capacity();
            let room = before.max(piece.len()).min(len - block.len());
            block.try_reserve_exact(room).map_err(Error::no_memory)?;
            self.charge(block.capacity() - before);
        }
        kept.append(piece);
        Ok(())
    }

    #[inline]
    fn charge(&mut self, bytes: usize) {
        self.used += bytes;
        self.peak = self.peak.max(self.used);
        self.throttling |= self.used > self.budget;
    }

    #[inline(always)]
    pub fn release(&mut self, kept: Kept) {
        self.used -= cost(&kept);
        self.throttling &= self.used > self.budget / 4 * 3;
        if let Kept::Block(block) = kept {
            self.recycle(block);
        }
    }
}

#[inline]
fn cost(kept: &Kept) -> usize {
    match kept {
        Kept::Inline(..) => ENTRY_COST,
        Kept::Block(block) => ENTRY_COST + block.capacity(),
    }
}
