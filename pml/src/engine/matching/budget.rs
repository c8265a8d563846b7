//! The copied bytes of unexpected messages, and the budget that bounds their memory.

use taglane_request::{Bytes, Space};

use crate::engine::pool::{LARGEST_BLOCK, Pool};
use crate::error::{Error, Result};

/// Payloads shorter than this lie in the queue's own entry.
pub const INLINE: usize = 16;

/// What the budget is charged for an entry in the queue and its index.
const ENTRY_COST: usize = 128;

/// A copy of some bytes, charged to the budget until it is given to [`Budget::release`].
#[derive(Debug)]
pub enum Payload {
    Inline(u8, [u8; INLINE - 1]),
    Block(Vec<u8>),
}

impl Payload {
    #[inline]
    pub fn bytes(&self) -> Bytes<'_> {
        match self {
            Self::Inline(len, bytes) => bytes[..*len as usize].into(),
            Self::Block(block) => block[..].into(),
        }
    }

    #[inline(always)]
    fn append(&mut self, from: Bytes<'_>) {
        match self {
            Self::Inline(len, bytes) => {
                Space::from(&mut bytes[*len as usize..]).put(from);
                *len += from.len() as u8;
            }
            Self::Block(block) => from.append_to(block),
        }
    }

    #[inline]
    fn cost(&self) -> usize {
        match self {
            Self::Inline(..) => ENTRY_COST,
            Self::Block(block) => ENTRY_COST + block.capacity(),
        }
    }
}

#[derive(Debug, Default)]
pub struct Budget {
    limit: usize,
    used: usize,
    peak: usize,
    throttling: bool,
    pool: Pool,
}

impl Budget {
    pub fn new(limit: usize) -> Self {
        let empty = Self::default();
        Self { limit, ..empty }
    }

    /// Whether senders should keep their messages. It starts past the limit and ends at three
    /// quarters of it, so that senders do not switch protocol at every message.
    pub fn is_throttling(&self) -> bool {
        self.throttling
    }

    /// The bytes charged now, and the most that ever were.
    pub fn usage(&self) -> (usize, usize) {
        (self.used, self.peak)
    }

    #[inline(always)]
    pub fn copy(&mut self, bytes: Bytes<'_>) -> Result<Payload> {
        let mut payload = self.reserve(bytes.len())?;
        payload.append(bytes);
        Ok(payload)
    }

    /// Room for the first pieces of a message. `len` is only what its sender claims.
    pub fn begin(&mut self, len: usize) -> Result<Payload> {
        self.reserve(len.min(LARGEST_BLOCK))
    }

    /// Adds a piece to a message that was begun with `len`, which the pieces must not pass.
    pub fn extend(&mut self, payload: &mut Payload, piece: Bytes<'_>, len: usize) -> Result<()> {
        if let Payload::Block(block) = payload
            && piece.len() > block.capacity() - block.len()
        {
            let before = block.capacity();
            let room = before.max(piece.len()).min(len - block.len());
            block.try_reserve_exact(room).map_err(Error::no_memory)?;
            self.charge(block.capacity() - before);
        }
        payload.append(piece);
        Ok(())
    }

    #[inline(always)]
    pub fn release(&mut self, payload: Payload) {
        self.used -= payload.cost();
        self.throttling &= self.used > self.limit / 4 * 3;
        if let Payload::Block(block) = payload {
            self.pool.recycle(block);
        }
    }

    #[inline(always)]
    fn reserve(&mut self, len: usize) -> Result<Payload> {
        let payload = match len {
            ..INLINE => Payload::Inline(0, Default::default()),
            _ => Payload::Block(self.pool.take(len)?),
        };
        self.charge(payload.cost());
        Ok(payload)
    }

    #[inline]
    fn charge(&mut self, bytes: usize) {
        self.used += bytes;
        self.peak = self.peak.max(self.used);
        self.throttling |= self.used > self.limit;
    }
}
