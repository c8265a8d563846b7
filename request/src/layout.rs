//! Strided and gathered memory, packed piece by piece with no staging copy.
#![allow(unsafe_code)]

mod outline;

use std::ptr;

use taglane_sys::copy::copy;

use crate::{Bytes, Outline, Packer, Space, Stores};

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
    /// The end of each run in memory and in the message. If the message is longer than these runs,
    /// they begin again `period` further on in memory.
    Listed {
        ends: Vec<(usize, usize)>,
        period: usize,
    },
}

/// Runs of one length at equal distances in memory, which follow each other in the message.
#[derive(Clone, Copy)]
struct Row {
    start: usize,
    block: usize,
    count: usize,
    stride: usize,
}

impl Row {
    #[inline(always)]
    fn single(start: usize, block: usize) -> Self {
        Self {
            start,
            block,
            count: 1,
            stride: 0,
        }
    }

    /// Gives `visit` the bytes from `skip` on, at most `left` of them, as rows of equal runs. Says
    /// whether more is wanted.
    #[inline(always)]
    fn cut(mut self, skip: usize, left: &mut usize, visit: &mut impl FnMut(Self) -> bool) -> bool {
        let mut visit = |row: Self, left: &mut usize| {
            *left -= row.count * row.block;
            visit(row) && *left != 0
        };
        if skip != 0 {
            let (passed, inside) = (skip.div_ceil(self.block), skip % self.block);
            let start = self.start + skip / self.block * self.stride + inside;
            let rest = Self::single(start, (self.block - inside).min(*left));
            if inside != 0 && !visit(rest, left) {
                return false;
            }
            self.start = self.start.wrapping_add(passed.wrapping_mul(self.stride));
            self.count -= passed;
        }
        if self.count * self.block <= *left {
            return visit(self, left);
        }
        self.count = *left / self.block;
        visit(self, left)
            && visit(
                Self::single(self.start + self.count * self.stride, *left),
                left,
            )
    }

    /// Copies the runs. Each side is its first run and the distance between runs.
    ///
    /// # Safety
    /// As for [`Stores::copy_runs`].
    #[inline(always)]
    unsafe fn copy(self, from: (*const u8, usize), to: (*mut u8, usize), stores: Stores) {
        // SAFETY: by the contract.
        unsafe {
            // With a constant length, each run is a move or two and no call.
            match self.block {
                ..=64 if self.count == 1 => copy(from.0, to.0, self.block),
                1 => Stores::Cached.copy_runs(from, to, 1, self.count),
                2 => Stores::Cached.copy_runs(from, to, 2, self.count),
                4 => Stores::Cached.copy_runs(from, to, 4, self.count),
                8 => Stores::Cached.copy_runs(from, to, 8, self.count),
                16 => Stores::Cached.copy_runs(from, to, 16, self.count),
                ..=64 => (0..self.count)
                    .for_each(|n| copy(from.0.add(n * from.1), to.0.add(n * to.1), self.block)),
                // Each streamed row ends with a fence, and only its whole lines are streamed.
                _ if self.block.min(self.count * self.block / 8) < STREAMED_RUN => {
                    Stores::Cached.copy_runs(from, to, self.block, self.count)
                }
                _ => stores.copy_runs(from, to, self.block, self.count),
            }
        }
    }
}

/// The shortest run that gains by streaming stores, in a row of at least eight times as much.
const STREAMED_RUN: usize = 256;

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
        Self::listed_in(Vec::new(), runs)
    }

    /// The same, kept in an empty vector that may have room for them already.
    fn listed_in(
        mut ends: Vec<(usize, usize)>,
        runs: impl IntoIterator<Item = (usize, usize)>,
    ) -> Option<Self> {
        let (mut len, mut extent) = (0usize, 0);
        for (start, run) in runs.into_iter().filter(|&(_, run)| run > 0) {
            let end = start.checked_add(run)?;
            len = len.checked_add(run)?;
            extent = extent.max(end);
            // A run that only continues the last makes that one longer.
            ends.pop_if(|last: &mut (usize, usize)| last.0 == start);
            ends.push((end, len));
        }
        if ends.len() < 2 {
            return Self::strided(extent - len, 1, len, 0);
        }
        let shape = Shape::Listed { ends, period: 0 };
        Some(Self {
            shape,
            len,
            extent,
            element: 1,
        })
    }

    /// These runs `count` times, `stride` apart. `None` on overflow, and for listed runs that are
    /// repeated already.
    pub fn repeated(self, count: usize, stride: usize) -> Option<Self> {
        let (outer, runs) = (std::iter::once((count, stride)), self.count());
        match self.shape {
            _ if count == 1 => Some(self),
            Shape::Strided {
                start,
                block,
                stride,
            } => Self::nested(start, block, [(runs, stride)].into_iter().chain(outer)),
            Shape::Nested {
                start,
                block,
                dimensions,
            } => Self::nested(start, block, dimensions.into_iter().chain(outer)),
            Shape::Listed { ref ends, .. } if runs != ends.len() => None,
            Shape::Listed { ends, .. } => Some(Self {
                len: self.len.checked_mul(count)?,
                extent: (count.checked_sub(1)?.checked_mul(stride)?).checked_add(self.extent)?,
                element: 1,
                shape: Shape::Listed {
                    ends,
                    period: stride,
                },
            }),
        }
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
            Shape::Listed { ref ends, .. } => self.len / ends[ends.len() - 1].1 * ends.len(),
        }
    }

    /// Gives `visit` the offset in memory and the length of each run behind `len` packed bytes at
    /// `offset`, for as long as it answers true. Those bytes must lie within the runs.
    #[inline(always)]
    pub fn visit(&self, offset: usize, len: usize, mut visit: impl FnMut(usize, usize) -> bool) {
        self.visit_rows(offset, len, |row| {
            (0..row.count).all(|n| visit(row.start + n * row.stride, row.block))
        });
    }

    /// As [`visit`](Self::visit), with equal runs at equal distances given together.
    #[inline(always)]
    fn visit_rows(&self, offset: usize, mut left: usize, mut visit: impl FnMut(Row) -> bool) {
        let (start, block, (count, stride), outer) = match self.shape {
            _ if left == 0 => return,
            Shape::Strided {
                start,
                block,
                stride,
            } => (start, block, (self.len / block, stride), &[][..]),
            Shape::Nested {
                start,
                block,
                ref dimensions,
            } => (start, block, dimensions[0], &dimensions[1..]),
            Shape::Listed { ref ends, period } => {
                let lap = ends[ends.len() - 1].1;
                let (mut shift, mut position) = (offset / lap * period, offset % lap);
                let mut rest = &ends[ends.partition_point(|run| run.1 <= position)..];
                loop {
                    for &(end, packed_end) in rest {
                        let (whole, taken) = (packed_end - position, left);
                        left -= whole.min(left);
                        if !visit(Row::single(shift + end - whole, taken - left)) || left == 0 {
                            return;
                        }
                        position = packed_end;
                    }
                    (shift, position, rest) = (shift + period, 0, ends);
                }
            }
        };
        let (mut index, mut skip) = (offset / (count * block), offset % (count * block));
        let (rows, pitch) = outer.first().copied().unwrap_or((1, 0));
        loop {
            let place = |(at, rest), &(count, stride): &(usize, usize)| {
                (at + rest % count * stride, rest / count)
            };
            let (first, _) = outer.iter().fold((start, index), place);
            let in_plane = rows - index % rows;
            for n in 0..in_plane {
                let row = Row {
                    start: first + n * pitch,
                    block,
                    count,
                    stride,
                };
                if !row.cut(std::mem::take(&mut skip), &mut left, &mut visit) {
                    return;
                }
            }
            index += in_plane;
        }
    }
}

// Addresses are sums of integers, since runs from a null base may lie in separate allocations.
impl Packer for Runs {
    fn element(&self) -> usize {
        self.element
    }

    fn outline(&self, base: *mut u8) -> Option<Outline> {
        Some(self.outline_from(base.expose_provenance()))
    }

    fn is_worth_a_copy(&self) -> bool {
        true
    }

    unsafe fn pack(&self, base: *mut u8, offset: usize, to: Space<'_>) {
        let (base, mut next) = (base.expose_provenance(), to.as_ptr());
        self.visit_rows(
            offset,
            to.len(),
            #[inline(always)]
            |row| {
                let from = ptr::with_exposed_provenance(base.wrapping_add(row.start));
                // SAFETY: the runs are valid by the caller's contract, and add up to `to`.
                unsafe { row.copy((from, row.stride), (next, row.block), to.stores) };
                next = next.wrapping_add(row.count * row.block);
                true
            },
        );
    }

    unsafe fn unpack(&self, base: *mut u8, offset: usize, from: Bytes<'_>) {
        let (base, mut next) = (base.expose_provenance(), from.as_ptr());
        self.visit_rows(
            offset,
            from.len(),
            #[inline(always)]
            |row| {
                let to = ptr::with_exposed_provenance_mut(base.wrapping_add(row.start));
                // SAFETY: the runs are valid by the caller's contract, and add up to `from`.
                unsafe { row.copy((next, row.block), (to, row.stride), Stores::Cached) };
                next = next.wrapping_add(row.count * row.block);
                true
            },
        );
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
    fn repeated_runs_move_in_any_pieces() {
        let listed = Runs::listed([(7, 1), (8, 1), (0, 3)]).unwrap();
        let thrice = listed.repeated(3, 20).unwrap();
        let offsets = [0, 20, 40].map(|lap| [7, 8, 0, 1, 2].map(|at| lap + at));
        check(&thrice, offsets.as_flattened());
        assert_eq!(thrice.count(), 6);
        assert!(thrice.repeated(2, 1).is_none());
        for block in [1, 2, 4, 8, 9, 16] {
            let pair = Runs::strided(1, 2, block, block + 1).unwrap();
            let starts = [1, block + 2, 30, block + 31];
            let offsets = starts.iter().flat_map(|&start| start..start + block);
            if block < 14 {
                check(&pair.repeated(2, 29).unwrap(), &Vec::from_iter(offsets));
            } else {
                check(&pair, &Vec::from_iter(offsets.take(2 * block)));
            }
        }
    }

    #[test]
    fn overflow_is_refused() {
        assert!(Runs::strided(1, 3, 1, usize::MAX / 2).is_none());
        assert!(Runs::listed([(usize::MAX, 1)]).is_none());
    }
}
