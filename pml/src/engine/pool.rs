//! Vectors kept for reuse, so that a steady exchange of copied messages allocates nothing.

use crate::error::{Error, Result};

/// Blocks of 32 bytes to 256 KiB are kept. Each doubling has eight classes, so that a block is at
/// most an eighth larger than what it holds. More classes would waste less, and reuse fewer blocks.
const SMALLEST_BLOCK: usize = 32;
pub const LARGEST_BLOCK: usize = 256 << 10;
const CLASSES: usize = class_of(LARGEST_BLOCK).0 + 1;

/// The most bytes kept: several rings' worth, which covers any steady exchange. More would only
/// hold on to the memory of a burst that is over.
const LIMIT: usize = 4 << 20;

#[derive(Debug, Default)]
pub struct Pool {
    /// It is empty until a block is kept.
    classes: Vec<Vec<Vec<u8>>>,
    bytes: usize,
}

/// The class for `len` bytes, which must not pass the largest, and the size of its blocks.
const fn class_of(len: usize) -> (usize, usize) {
    let last = if len < SMALLEST_BLOCK {
        SMALLEST_BLOCK
    } else {
        len
    } - 1;
    let step = last.ilog2() as usize - 3;
    let steps = (last >> step) + 1;
    (8 * step + steps - 24, steps << step)
}

/// A new vector of `len` zeros, or [`Error::Exhausted`].
#[inline]
pub fn zeroed<T: bytemuck::Zeroable>(len: usize) -> Result<Vec<T>> {
    bytemuck::allocation::try_zeroed_vec(len).map_err(|()| {
        let bytes = len.saturating_mul(size_of::<T>());
        Error::Exhausted(format!("cannot allocate {bytes} bytes for a message"))
    })
}

impl Pool {
    /// An empty vector with room for `len` bytes.
    #[inline(always)]
    pub fn take(&mut self, len: usize) -> Result<Vec<u8>> {
        let (class, size) = if len <= LARGEST_BLOCK {
            class_of(len)
        } else {
            (CLASSES, len)
        };
        if let Some(block) = self.classes.get_mut(class).and_then(Vec::pop) {
            self.bytes -= size;
            return Ok(block);
        }
        Self::allocate(size)
    }

    #[inline(never)]
    fn allocate(size: usize) -> Result<Vec<u8>> {
        let mut block = Vec::new();
        block.try_reserve_exact(size).map_err(Error::no_memory)?;
        Ok(block)
    }

    /// A vector of `len` zeros. The pages of a long one are not touched until they are written.
    pub fn take_zeroed(&mut self, len: usize) -> Result<Vec<u8>> {
        if len > LARGEST_BLOCK {
            return zeroed(len);
        }
        let mut block = self.take(len)?;
        block.resize(len, 0);
        Ok(block)
    }

    #[inline(never)]
    pub fn recycle(&mut self, mut block: Vec<u8>) {
        let (class, size) = class_of(block.capacity().min(LARGEST_BLOCK));
        if size == block.capacity() && self.bytes + size <= LIMIT {
            if self.classes.is_empty() {
                self.classes.resize_with(CLASSES, Vec::new);
            }
            block.clear();
            self.bytes += size;
            self.classes[class].push(block);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_block_is_at_most_an_eighth_larger_than_asked_and_is_reused() {
        let mut pool = Pool::default();
        for len in (SMALLEST_BLOCK..=LARGEST_BLOCK).step_by(97) {
            let block = pool.take(len).unwrap();
            let (size, start) = (block.capacity(), block.as_ptr());
            assert!((len..=len + len / 8).contains(&size), "{size} for {len}");
            pool.recycle(block);
            let again = pool.take(size).unwrap();
            assert_eq!(again.as_ptr(), start);
        }
    }
}
