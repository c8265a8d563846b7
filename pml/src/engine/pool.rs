//! Vectors kept for reuse, so that a steady exchange of copied messages allocates nothing.

use crate::error::{Error, Result};

/// Blocks of 32 bytes to 256 KiB are kept, in classes a power of two apart.
const SMALLEST_CLASS: u32 = 5;
const CLASSES: usize = 14;
pub const LARGEST_BLOCK: usize = 1 << (SMALLEST_CLASS as usize + CLASSES - 1);

/// The most bytes kept: several rings' worth, which covers any steady exchange. More would only
/// hold on to the memory of a burst that is over.
const LIMIT: usize = 4 << 20;

#[derive(Debug, Default)]
pub struct Pool {
    classes: [Vec<Vec<u8>>; CLASSES],
    bytes: usize,
}

fn class_of(len: usize) -> usize {
    let size = len.checked_next_power_of_two();
    let bits = size.map_or(usize::BITS, usize::ilog2);
    bits.saturating_sub(SMALLEST_CLASS) as usize
}

impl Pool {
    /// An empty vector with room for `len` bytes.
    #[inline(never)]
    pub fn take(&mut self, len: usize) -> Result<Vec<u8>> {
        let class = class_of(len);
        let size = match self.classes.get_mut(class).map(Vec::pop) {
            Some(Some(block)) => {
                self.bytes -= block.capacity();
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
            && self.bytes + size <= LIMIT
            && let Some(class) = self.classes.get_mut(class_of(size))
        {
            block.clear();
            self.bytes += size;
            class.push(block);
        }
    }
}
