//! Strided and gathered memory, packed piece by piece with no staging copy.
#![allow(unsafe_code)]

use std::ptr;

use taglane_sys::copy::copy;

use crate::{Bytes, Packer, Space};

/// Runs of bytes at offsets from a base address, in message order.
#[derive(Clone, Debug)]
pub struct Runs {
    shape: Shape,
    len: usize,
    extent: usize,
    element: usize,
}

#[derive(Clone, Debug)]
enum Shape {
    Strided {
        start: usize,
        block: usize,
        stride: usize,
    },
    /// Blocks in several dimensions, each a count of at least two and a stride, innermost first.
    Nested {
        start: usize,
        block: usize,
        dimensions: Vec<(usize, usize)>,
    },
    /// The end of each run in memory and in the message.
    Listed(Vec<(usize, usize)>),
}

impl Runs {
    /// `count` runs of `block` bytes, `stride` apart, from `start`. `None` on overflow.
    pub fn strided(start: usize, count: usize, block: usize, stride: usize) -> Option<Self> {
        let len = count.checked_mul(block)?;
        let extent = match len {
            0 => 0,
            _ => (count - 1)
                .checked_mul(stride)?
                .checked_add(start)?
                .checked_add(block)?,
        };
        let shape = Shape::Strided {
            start,
            block,
            stride,
        };
        Some(Self {
            shape,
            len,
            extent,
            element: 1,
        })
    }

    /// Runs of `block` bytes from `start`, repeated in each dimension: a count and a stride,
    /// innermost first. `None` on overflow.
    pub fn nested(
        start: usize,
        mut block: usize,
        given: impl Iterator<Item = (usize, usize)> + Clone,
    ) -> Option<Self> {
        if block == 0 || given.clone().any(|(count, _)| count == 0) {
            return Self::strided(start, 0, 0, 0);
        }
        let (mut len, mut extent) = (block, start.checked_add(block)?);
        let mut dimensions: Vec<(usize, usize)> = Vec::new();
        for (count, stride) in given.filter(|&(count, _)| count > 1) {
            len = len.checked_mul(count)?;
            extent = extent.checked_add((count - 1).checked_mul(stride)?)?;
            // A dimension that only continues the one inside it makes that one longer.
            match dimensions.last_mut() {
                None if stride == block => block = len,
                Some(inner) if inner.0.checked_mul(inner.1) == Some(stride) => inner.0 *= count,
                _ => dimensions.push((count, stride)),
            }
        }
        if dimensions.len() < 2 {
            let (count, stride) = dimensions.pop().unwrap_or((1, 0));
            return Self::strided(start, count, block, stride);
        }
        let shape = Shape::Nested {
            start,
            block,
            dimensions,
        };
        Some(Self {
            shape,
            len,
            extent,
            element: 1,
        })
    }

    /// The given runs, each an offset and a length. `None` on overflow.
    pub fn listed(runs: impl IntoIterator<Item = (usize, usize)>) -> Option<Self> {
        let (mut ends, mut len, mut extent) = (Vec::new(), 0usize, 0);
        for (start, run) in runs.into_iter().filter(|&(_, run)| run > 0) {
            let end = start.checked_add(run)?;
            len = len.checked_add(run)?;
            extent = extent.max(end);
            ends.push((end, len));
        }
        let shape = Shape::Listed(ends);
        Some(Self {
            shape,
            len,
            extent,
            element: 1,
        })
    }

    /// The same runs, in elements of `element` bytes that a message must not split.
    pub fn in_elements(self, element: usize) -> Self {
        Self { element, ..self }
    }

    /// The bytes in all runs together.
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether the runs hold no byte.
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// The offset just past the last byte that any run touches.
    pub fn extent(&self) -> usize {
        self.extent
    }

    /// How many runs there are.
    pub fn count(&self) -> usize {
        match self.shape {
            Shape::Strided { block, .. } | Shape::Nested { block, .. } => self.len / block.max(1),
            Shape::Listed(ref ends) => ends.len(),
        }
    }

    /// Visits the memory behind `len` packed bytes at `offset`, giving each run's address, its
    /// place in the piece and its length. Addresses are sums of integers, since runs from a null
    /// base may lie in separate allocations.
    fn walk(
        &self,
        base: *mut u8,
        offset: usize,
        len: usize,
        visit: impl Fn(*mut u8, usize, usize),
    ) {
        let (base, mut done) = (base.expose_provenance(), 0);
        self.visit(offset, len, |at, run| {
            visit(ptr::with_exposed_provenance_mut(base + at), done, run);
            done += run;
            true
        });
    }

    /// Gives `visit` the offset in memory and the length of each run behind `len` packed bytes at
    /// `offset`, for as long as it answers true. Those bytes must lie within the runs.
    #[inline(always)]
    pub fn visit(&self, offset: usize, len: usize, mut visit: impl FnMut(usize, usize) -> bool) {
        if len == 0 {
            return;
        }
        let mut done = 0;
        let mut step = |at: usize, left_in_run: usize| {
            let run = left_in_run.min(len - done);
            done += run;
            visit(at, run) && done < len
        };
        match self.shape {
            Shape::Strided {
                start,
                block,
                stride,
            } => {
                let (mut at, mut skip) = (start + offset / block * stride, offset % block);
                while step(at + skip, block - skip) {
                    (at, skip) = (at + stride, 0);
                }
            }
            Shape::Nested {
                start,
                block,
                ref dimensions,
            } => {
                let ((count, stride), index) = (dimensions[0], offset / block);
                let (mut first, mut skip) = (index % count, offset % block);
                for row in index / count.. {
                    let outer = |(at, rest), &(count, stride): &(usize, usize)| {
                        (at + rest % count * stride, rest / count)
                    };
                    let (at, _) = dimensions[1..].iter().fold((start, row), outer);
                    for place in first..count {
                        if !step(at + place * stride + skip, block - skip) {
                            return;
                        }
                        skip = 0;
                    }
                    first = 0;
                }
            }
            Shape::Listed(ref ends) => {
                let mut position = offset;
                for &(end, packed_end) in &ends[ends.partition_point(|run| run.1 <= offset)..] {
                    let left = packed_end - position;
                    if !step(end - left, left) {
                        break;
                    }
                    position = packed_end;
                }
            }
        }
    }
}

impl Packer for Runs {
    fn element(&self) -> usize {
        self.element
    }

    unsafe fn pack(&self, base: *mut u8, offset: usize, to: Space<'_>) {
        self.walk(base, offset, to.len(), |memory, at, len| {
            // SAFETY: the run is valid by the caller's contract, and `walk` stays inside `to`.
            unsafe { copy(memory, to.as_ptr().add(at), len) }
        });
    }

    unsafe fn unpack(&self, base: *mut u8, offset: usize, from: Bytes<'_>) {
        self.walk(base, offset, from.len(), |memory, at, len| {
            // SAFETY: the run is valid by the caller's contract, and `walk` stays inside `from`.
            unsafe { copy(from.as_ptr().add(at), memory, len) }
        });
    }
}

#[cfg(test)]
mod tests {
    use std::ptr::NonNull;

    use super::*;
    use crate::Buffer;

    /// Packs and unpacks in pieces of every size, and compares with the plain list of offsets.
    fn check(runs: &Runs, offsets: &[usize]) {
        assert_eq!(runs.len(), offsets.len());
        assert_eq!(runs.extent(), offsets.iter().max().unwrap() + 1);
        let describe = |memory: &mut [u8]| {
            // SAFETY: each array below outlives its buffer and covers the extent.
            unsafe { Buffer::packed(memory.as_mut_ptr(), runs.len(), NonNull::from(runs)) }
        };
        for piece in 1..=runs.len() {
            let mut source: [u8; 64] = std::array::from_fn(|at| at as u8);
            let mut target = [255u8; 64];
            let mut packed = vec![0u8; runs.len()];
            let (from, to) = (describe(&mut source), describe(&mut target));
            for (n, chunk) in packed.chunks_mut(piece).enumerate() {
                from.read(n * piece, (&mut *chunk).into());
                to.write(n * piece, (&*chunk).into());
            }
            assert!(
                packed
                    .iter()
                    .map(|&b| b as usize)
                    .eq(offsets.iter().copied())
            );
            for (at, &byte) in target.iter().enumerate() {
                assert_eq!(byte, if offsets.contains(&at) { at as u8 } else { 255 });
            }
        }
    }

    #[test]
    fn strided_runs_move_in_any_pieces() {
        let runs = Runs::strided(2, 3, 3, 10).unwrap();
        check(&runs, &[2, 3, 4, 12, 13, 14, 22, 23, 24]);
    }

    #[test]
    fn nested_runs_move_in_any_pieces() {
        let nested = |block, all: &[_]| Runs::nested(1, block, all.iter().copied()).unwrap();
        let cube = nested(2, &[(2, 3), (1, 99), (2, 20), (2, 8)]);
        let corners = [1, 4, 21, 24, 9, 12, 29, 32];
        check(&cube, corners.map(|at| [at, at + 1]).as_flattened());
        let merged = nested(1, &[(2, 1), (2, 4), (2, 8)]);
        check(&merged, &[1, 2, 5, 6, 9, 10, 13, 14]);
        assert_eq!((cube.count(), merged.count()), (8, 4));
        assert!(nested(1, &[(usize::MAX, 2), (0, 1)]).is_empty());
        assert!(Runs::nested(0, 2, [(1 << 32, 0), (1 << 32, 1)].into_iter()).is_none());
    }

    #[test]
    fn listed_runs_move_in_any_pieces() {
        let runs = Runs::listed([(40, 2), (9, 0), (0, 1), (5, 4)]).unwrap();
        check(&runs, &[40, 41, 0, 5, 6, 7, 8]);
    }

    #[test]
    fn overflow_is_refused() {
        assert!(Runs::strided(1, 3, 1, usize::MAX / 2).is_none());
        assert!(Runs::listed([(usize::MAX, 1)]).is_none());
    }
}
