//! Contiguous memory through which a device moves the bytes of a buffer that has gaps.

use taglane_request::Buffer;

use crate::engine::pool::zeroed;

/// The most bytes that are kept for later messages, which then take no page faults. That holds the
/// faces of a large halo exchange.
const MOST_SPARE: usize = 16 << 20;

/// And the most blocks, since they are searched in turn.
const MOST_BLOCKS: usize = 64;

/// The first bytes of a block.
#[derive(Debug)]
pub struct Packed {
    block: Vec<u8>,
    len: usize,
}

impl Packed {
    pub fn bytes(&self) -> &[u8] {
        &self.block[..self.len]
    }

    pub fn bytes_mut(&mut self) -> &mut [u8] {
        &mut self.block[..self.len]
    }

    /// The engine uses this only while it keeps `self`, and has no other use for the bytes meanwhile.
    #[allow(unsafe_code)]
    pub fn buffer(&mut self) -> Buffer {
        // SAFETY: the block has that many bytes and never moves; the rest is as said above.
        unsafe { Buffer::contiguous(self.block.as_mut_ptr(), self.len) }
    }
}

/// The blocks that are not in use. Unlike those of a pool they are long, and are never cleared.
#[derive(Debug, Default)]
pub struct SpareBlocks(Vec<Vec<u8>>);

impl SpareBlocks {
    /// `len` bytes of any value, if memory allows. Their block is at most a quarter longer.
    pub fn take(&mut self, len: usize) -> Option<Packed> {
        let suits = |block: &Vec<u8>| (len..=len + len / 4).contains(&block.len());
        let block = match self.0.iter().rposition(suits) {
            Some(at) => self.0.remove(at),
            None => zeroed(len).ok()?,
        };
        Some(Packed { block, len })
    }

    /// Keeps a block, in place of the oldest if need be.
    pub fn recycle(&mut self, packed: Packed) {
        if packed.block.len() <= MOST_SPARE {
            self.0.push(packed.block);
        }
        while self.0.len() > MOST_BLOCKS || self.0.iter().map(Vec::len).sum::<usize>() > MOST_SPARE
        {
            self.0.remove(0);
        }
    }
}
