//! Sets of a field's cells, and the loops that copy them. Places count in cells, so that one set
//! serves fields of any type.
#![allow(unsafe_code)]

use std::mem::MaybeUninit;
use std::ptr;
use std::rc::Rc;

use taglane_request::{Gauge, Stores};
use taglane_sys::cache::prefetch;

/// Runs this short are copied inline. A longer one is worth a call, and may be streamed.
const SHORT_RUN: usize = 64;

/// Short runs for another core's memory are gathered here first, since one long copy takes over
/// that core's lines faster than many short stores do, and can be streamed. A larger buffer would
/// not stay in the first-level cache, and from a smaller one `memcpy` makes short stores again.
const STAGE_BYTES: usize = 16 << 10;

/// A long gather fetches the cell this many places ahead in its list, since no hardware prefetcher
/// can guess that. Copying so many takes about as long as a load from memory.
const FETCH_AHEAD: usize = 32;

/// A box of cells in an array: its first cell, and the count and stride of each axis, fastest first.
#[derive(Clone, Debug)]
pub(super) struct Patch {
    pub start: usize,
    pub axes: Vec<(usize, usize)>,
}

/// Equally spaced runs of cells, and their places somewhere else.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Strip {
    pub count: usize,
    pub len: usize,
    /// The first run and the distance between runs, at each end.
    pub from: (usize, usize),
    pub to: (usize, usize),
}

impl Patch {
    /// The same box with no gaps, from cell zero.
    fn dense(&self) -> Self {
        let mut stride = 1;
        let packed = |&(count, _): &(usize, usize)| {
            let axis = (count, stride);
            stride *= count;
            axis
        };
        let axes = self.axes.iter().map(packed).collect();
        Self { start: 0, axes }
    }

    /// The strips that copy this box to one of the same counts, in runs as long as both allow.
    pub fn strips_to(&self, to: &Self) -> Vec<Strip> {
        // Each is a count and its strides at the two ends. The first is the run.
        let mut loops = vec![(1, 1, 1)];
        for (&(count, here), &(_, there)) in self.axes.iter().zip(&to.axes) {
            let inner = loops.last_mut().expect("the run is never removed");
            match count {
                0 => return Vec::new(),
                1 => {}
                _ if (inner.0 * inner.1, inner.0 * inner.2) == (here, there) => inner.0 *= count,
                _ => loops.push((count, here, there)),
            }
        }
        let (count, here, there) = loops.get(1).copied().unwrap_or((1, 0, 0));
        let mut strips = vec![Strip {
            count,
            len: loops[0].0,
            from: (self.start, here),
            to: (to.start, there),
        }];
        for &(count, here, there) in loops.iter().skip(2) {
            let inner = strips.len();
            for index in inner..count * inner {
                let mut strip = strips[index - inner];
                (strip.from.0, strip.to.0) = (strip.from.0 + here, strip.to.0 + there);
                strips.push(strip);
            }
        }
        strips
    }
}

/// Calls a function that is generic over a size in bytes: with that size if it is a common one, so
/// that each copy is a few moves, and otherwise with zero.
macro_rules! by_size {
    ($size:expr, $function:ident $arguments:tt) => {
        by_size!($size, $function $arguments, 4 8 12 16 24 32 40 48 56 64)
    };
    ($size:expr, $function:ident $arguments:tt, $($common:literal)+) => {
        match $size {
            $($common => $function::<$common> $arguments,)+
            _ => $function::<0> $arguments,
        }
    };
}

/// Copies `N` bytes, or `size` if that is zero, between each pair of places.
///
/// # Safety
/// As for [`ptr::copy_nonoverlapping`], for each pair.
#[inline(always)]
unsafe fn copy_each<const N: usize>(
    size: usize,
    places: impl Iterator<Item = (*const u8, *mut u8)>,
) {
    for (from, to) in places {
        // SAFETY: by the caller's contract.
        unsafe {
            match N {
                0 => taglane_sys::copy::copy(from, to, size),
                _ => ptr::copy_nonoverlapping(from, to, N),
            }
        }
    }
}

impl Strip {
    /// One run.
    pub fn run(from: usize, to: usize, len: usize) -> Self {
        Self {
            count: 1,
            len,
            from: (from, 0),
            to: (to, 0),
        }
    }

    pub fn reversed(self) -> Self {
        Self {
            from: self.to,
            to: self.from,
            ..self
        }
    }

    /// The same runs in bytes, for cells of `size` bytes. A neighbour's layout is unchecked, and
    /// so may saturate.
    #[inline]
    pub fn scaled(self, size: usize) -> Self {
        let scale = |(at, by): (usize, usize)| (at.saturating_mul(size), by.saturating_mul(size));
        Self {
            count: self.count,
            len: self.len * size,
            from: scale(self.from),
            to: scale(self.to),
        }
    }

    /// The start of each run at the two ends.
    #[inline(always)]
    pub fn runs(self) -> impl Iterator<Item = (usize, usize)> {
        let Self { from, to, .. } = self;
        (0..self.count).map(move |run| (from.0 + run * from.1, to.0 + run * to.1))
    }

    /// Copies the runs, in arrays whose cells have `size` bytes.
    ///
    /// # Safety
    /// The runs must be valid memory that nothing else is writing, and must not overlap.
    #[inline]
    pub unsafe fn copy(self, from: *const u8, to: *mut u8, size: usize, stores: Stores) {
        let bytes = self.scaled(size);
        // SAFETY: by the caller's contract.
        unsafe {
            if bytes.len > SHORT_RUN {
                let (from, to) = (from.add(bytes.from.0), to.add(bytes.to.0));
                let (from, to) = ((from, bytes.from.1), (to, bytes.to.1));
                return stores.copy_runs(from, to, bytes.len, bytes.count);
            }
            let places = (bytes.runs()).map(|(here, there)| (from.add(here), to.add(there)));
            by_size!(bytes.len, copy_each(bytes.len, places));
        }
    }
}

/// Cells of a field, in the order in which they are packed.
#[derive(Clone, Debug)]
pub(super) struct Selection {
    len: usize,
    places: Places,
}

#[derive(Clone, Debug)]
enum Places {
    /// From the field to the packed cells.
    Strips(Rc<[Strip]>),
    List(Rc<[u32]>),
}

impl Selection {
    pub fn of_patch(patch: &Patch) -> Self {
        Self {
            len: patch.axes.iter().map(|axis| axis.0).product(),
            places: Places::Strips(patch.strips_to(&patch.dense()).into()),
        }
    }

    pub fn of_list(cells: Vec<u32>) -> Self {
        let len = cells.len();
        let is_one_run = cells.is_sorted_by(|&a, &b| a.checked_add(1) == Some(b));
        let places = match cells.first().filter(|_| is_one_run) {
            Some(&first) => Places::Strips([Strip::run(first as usize, 0, len)].into()),
            None => Places::List(cells.into()),
        };
        Self { len, places }
    }

    pub fn len(&self) -> usize {
        self.len
    }

    /// The first cell, if the rest follow it with no gap.
    pub fn run_start(&self) -> Option<usize> {
        match &self.places {
            Places::Strips(strips) => Some(strips.first().filter(|s| s.len == self.len)?.from.0),
            Places::List(_) => None,
        }
    }

    /// Copies the cells of `field`, which have `size` bytes, to `to`, with no gaps.
    ///
    /// # Safety
    /// The cells must be in the field, and nothing may be writing them. `to` must hold them.
    pub unsafe fn pack(&self, field: *const u8, size: usize, to: *mut u8, stores: Stores) {
        // SAFETY: by the caller's contract.
        unsafe {
            match &self.places {
                Places::Strips(strips) => {
                    (strips.iter()).for_each(|strip| strip.copy(field, to, size, stores));
                }
                Places::List(cells) => by_size!(size, gather(cells, field, to, size)),
            }
        }
    }

    /// As [`pack`](Self::pack), into memory that another core will read. `gauge` times the stores
    /// to that alone, since the gathering costs the same either way.
    ///
    /// # Safety
    /// As for that.
    pub unsafe fn pack_shared(
        &self,
        field: *const u8,
        size: usize,
        to: *mut u8,
        gauge: &mut Gauge,
    ) {
        let run = size
            * match &self.places {
                Places::Strips(strips) => strips.first().map_or(0, |strip| strip.len),
                Places::List(_) => 1,
            };
        if run > STAGE_BYTES / 4 || self.len * size < STAGE_BYTES / 4 {
            // SAFETY: by the caller's contract.
            let pack = |stores| unsafe { self.pack(field, size, to, stores) };
            return gauge.copy(self.len * size, pack);
        }
        #[repr(align(64))]
        struct Stage([u8; STAGE_BYTES]);
        let mut stage = MaybeUninit::<Stage>::uninit();
        // SAFETY: by the caller's contract. No more than `most` runs are staged at once, and they
        // go to `to` in the order in which they are packed.
        unsafe {
            let (stage, most) = (
                (&raw mut (*stage.as_mut_ptr()).0).cast::<u8>(),
                STAGE_BYTES / run,
            );
            let mut to = to;
            let mut flush = |runs: usize| {
                let len = runs * run;
                gauge.copy(len, |stores| stores.copy_runs((stage, 0), (to, 0), len, 1));
                to = to.add(len);
            };
            let strips = match &self.places {
                Places::Strips(strips) => strips,
                Places::List(cells) => {
                    return (0..cells.len()).step_by(most).for_each(|first| {
                        let count = most.min(cells.len() - first);
                        by_size!(
                            size,
                            gather_first(count, &cells[first..], field, stage, size)
                        );
                        flush(count);
                    });
                }
            };
            let mut staged = 0;
            for mut rest in strips.iter().copied() {
                while rest.count > 0 {
                    let (count, to) =
                        (rest.count.min(most - staged), (staged * rest.len, rest.len));
                    Strip { count, to, ..rest }.copy(field, stage, size, Stores::Cached);
                    (rest.count, rest.from.0) =
                        (rest.count - count, rest.from.0 + count * rest.from.1);
                    staged += count;
                    if staged == most {
                        flush(std::mem::take(&mut staged));
                    }
                }
            }
            flush(staged);
        }
    }

    /// The reverse of [`pack`](Self::pack).
    ///
    /// # Safety
    /// The cells must be in the field, and nothing else may be using them.
    pub unsafe fn unpack(&self, packed: &[u8], field: *mut u8, size: usize) {
        let from = packed[..self.len * size].as_ptr();
        // SAFETY: by the caller's contract, and `packed` holds the cells.
        unsafe {
            match &self.places {
                Places::Strips(strips) => (strips.iter())
                    .for_each(|strip| strip.reversed().copy(from, field, size, Stores::Cached)),
                Places::List(cells) => by_size!(size, scatter(cells, from, field, size)),
            }
        }
    }

    /// Gives `visit` each run in order: its place among the packed cells, its place in the field,
    /// and its length.
    #[inline(always)]
    pub fn for_each_run(&self, mut visit: impl FnMut(usize, usize, usize)) {
        match &self.places {
            Places::Strips(strips) => strips.iter().for_each(|strip| {
                (strip.runs()).for_each(|(cell, packed)| visit(packed, cell, strip.len));
            }),
            Places::List(cells) => {
                (cells.iter().enumerate()).for_each(|(at, &cell)| visit(at, cell as usize, 1));
            }
        }
    }
}

/// # Safety
/// As for [`Selection::pack`].
unsafe fn gather<const N: usize>(cells: &[u32], field: *const u8, to: *mut u8, size: usize) {
    let size = if N == 0 { size } else { N };
    // SAFETY: by the caller's contract.
    unsafe {
        let place = |(at, &cell)| (field.add(cell as usize * size), to.add(at * size));
        copy_each::<N>(size, cells.iter().enumerate().map(place));
    }
}

/// Gathers the first `count` cells of a long list, and prefetches those that follow them.
///
/// # Safety
/// As for [`Selection::pack`].
unsafe fn gather_first<const N: usize>(
    count: usize,
    cells: &[u32],
    field: *const u8,
    to: *mut u8,
    size: usize,
) {
    let size = if N == 0 { size } else { N };
    let ahead = cells.get(FETCH_AHEAD..).unwrap_or_default();
    let fetching = count.min(ahead.len());
    // SAFETY: by the caller's contract.
    unsafe {
        let place = |(at, (&cell, &later)): (usize, (&u32, &u32))| {
            let later = field.add(later as usize * size);
            prefetch(later);
            // A cell that is longer than a word may end in another line.
            if size > 8 {
                prefetch(later.add(size - 1));
            }
            (field.add(cell as usize * size), to.add(at * size))
        };
        let pairs = cells[..fetching].iter().zip(ahead);
        copy_each::<N>(size, pairs.enumerate().map(place));
        gather::<N>(
            &cells[fetching..count],
            field,
            to.add(fetching * size),
            size,
        );
    }
}

/// # Safety
/// As for [`Selection::unpack`], and `from` must hold the cells.
unsafe fn scatter<const N: usize>(cells: &[u32], from: *const u8, field: *mut u8, size: usize) {
    let size = if N == 0 { size } else { N };
    // SAFETY: by the caller's contract.
    unsafe {
        let place = |(at, &cell)| (from.add(at * size), field.add(cell as usize * size));
        copy_each::<N>(size, cells.iter().enumerate().map(place));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn staged_cells_equal_plain_ones() {
        let field = Vec::from_iter((0..9000 * 100).map(|n: usize| (n % 251 + n / 251) as u8));
        let boxes = [[(1, 1), (90, 3), (29, 300)], [(7, 1), (30, 9), (29, 300)]];
        let patches = boxes.map(|axes| {
            let axes = axes.to_vec();
            Selection::of_patch(&Patch { start: 5, axes })
        });
        let list = Selection::of_list((0..5000).map(|n| n * 77 % 9000).collect());
        let mut gauge = Gauge::default();
        for cells in patches.iter().chain([&list]) {
            for size in [3, 8, 40, 100] {
                let (mut plain, mut staged) = (
                    vec![0; cells.len() * size + 64],
                    vec![0; cells.len() * size + 64],
                );
                // SAFETY: every cell is below 9,000, and both vectors hold them.
                unsafe {
                    cells.pack(field.as_ptr(), size, plain.as_mut_ptr(), Stores::Cached);
                    cells.pack_shared(field.as_ptr(), size, staged.as_mut_ptr(), &mut gauge);
                }
                assert!(plain == staged && plain.iter().any(|&byte| byte != 0));
            }
        }
    }
}
