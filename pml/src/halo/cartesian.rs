//! Laying out the ranks of a job as a grid.

use std::ops::Range;

use crate::{Error, NULL_RANK, Result};

/// The ranks of a communicator as a grid of `N` axes. The last axis runs fastest, as in MPI.
///
/// It is arithmetic alone, so every rank that gives the same arguments gets the same grid.
///
/// ```
/// let ranks = taglane::Cartesian::new(12, [0, 0, 2], [true, false, false])?;
/// assert_eq!(ranks.shape(), [3, 2, 2]);
/// assert_eq!(ranks.coordinates(5), Some([1, 0, 1]));
/// assert_eq!(ranks.neighbours(1, 0), [9, 5]);
/// assert_eq!(ranks.part(5, 0, 100), 33..66);
/// # Ok::<(), taglane::Error>(())
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Cartesian<const N: usize> {
    shape: [u32; N],
    periodic: [bool; N],
}

/// The `count` factors of `product`, largest first and none over `most`, whose largest is least,
/// and then whose next is, and so on.
fn balanced(product: u32, count: usize, most: u32) -> Option<Vec<u32>> {
    if product == 1 || count == 0 {
        return (product == 1).then(|| vec![1; count]);
    }
    let small = (1..=product.isqrt()).filter(|&divisor| product.is_multiple_of(divisor));
    let large = small.clone().rev().map(|divisor| product / divisor);
    let suffices = |&first: &u32| first.saturating_pow(count as u32) >= product;
    let firsts = small.chain(large).take_while(|&first| first <= most);
    firsts.filter(suffices).find_map(|first| {
        let rest = balanced(product / first, count - 1, first)?;
        Some([&[first][..], &rest].concat())
    })
}

impl<const N: usize> Cartesian<N> {
    /// A grid of `size` ranks with `shape` ranks along each axis. The axes for which that is zero
    /// share what is left as evenly as they can, with the most ranks on the first of them.
    pub fn new(size: u32, mut shape: [u32; N], periodic: [bool; N]) -> Result<Self> {
        let given = shape.iter().filter(|&&ranks| ranks != 0);
        let free = N - given.clone().count();
        let fixed = given.fold(1u32, |product, &ranks| product.saturating_mul(ranks));
        let divides = (1..NULL_RANK).contains(&size) && size.is_multiple_of(fixed);
        let factors = divides.then(|| balanced(size / fixed, free, size));
        let Some(factors) = factors.flatten() else {
            return Err(Error::Invalid(format!(
                "{size} ranks do not form a grid of {shape:?}"
            )));
        };
        let chosen = shape.iter_mut().filter(|ranks| **ranks == 0);
        chosen.zip(factors).for_each(|(ranks, n)| *ranks = n);
        Ok(Self { shape, periodic })
    }

    /// How many ranks lie along each axis.
    pub fn shape(&self) -> [u32; N] {
        self.shape
    }

    /// Where a rank lies, if the grid has it.
    pub fn coordinates(&self, mut rank: u32) -> Option<[u32; N]> {
        let mut coordinates = [0; N];
        for axis in (0..N).rev() {
            (coordinates[axis], rank) = (rank % self.shape[axis], rank / self.shape[axis]);
        }
        (rank == 0).then_some(coordinates)
    }

    /// The rank at some coordinates. They wrap round on a periodic axis, and beyond the end of any
    /// other lies [`NULL_RANK`].
    pub fn rank_at(&self, coordinates: [i64; N]) -> u32 {
        let rank = (0..N).try_fold(0, |rank, axis| {
            let (at, ranks) = (coordinates[axis], i64::from(self.shape[axis]));
            let exists = self.periodic[axis] || (0..ranks).contains(&at);
            exists.then(|| rank * ranks + at.rem_euclid(ranks))
        });
        rank.map_or(NULL_RANK, |rank| rank as u32)
    }

    /// The ranks before and after `rank` along an axis, as [`Axis::split`](crate::Axis::split)
    /// takes them. A rank or axis that the grid lacks has none.
    pub fn neighbours(&self, rank: u32, axis: usize) -> [u32; 2] {
        let Some(own) = self.coordinates(rank).filter(|_| axis < N) else {
            return [NULL_RANK; 2];
        };
        [-1, 1].map(|step| {
            let mut there = own.map(i64::from);
            there[axis] += step;
            self.rank_at(there)
        })
    }

    /// A rank's share of `cells` along an axis. Shares differ by at most one cell, and that of a
    /// rank or axis that the grid lacks is empty.
    pub fn part(&self, rank: u32, axis: usize, cells: usize) -> Range<usize> {
        let Some(own) = self.coordinates(rank).filter(|_| axis < N) else {
            return 0..0;
        };
        let start = |at: u32| cells as u128 * u128::from(at) / u128::from(self.shape[axis]);
        start(own[axis]) as usize..start(own[axis] + 1) as usize
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_three_factors_are_more_even() {
        for size in 1..200 {
            let pairs = (1..=size).flat_map(|a| (1..=a).map(move |b| (a, b)));
            let mut all = pairs.map(|(a, b)| [a, b, size / a / b]);
            let best = all.find(|&[a, b, c]| c <= b && a * b * c == size);
            let grid = Cartesian::new(size, [0; 3], [false; 3]).unwrap();
            assert_eq!(Some(grid.shape()), best);
        }
        let shape = |size, shape| Cartesian::new(size, shape, [true; 4]).map(|grid| grid.shape());
        assert_eq!(shape(16_777_213, [0; 4]), Ok([16_777_213, 1, 1, 1]));
        assert_eq!(shape(158_976, [0, 48, 0, 0]), Ok([23, 48, 12, 12]));
        for (size, given) in [(0, [0; 4]), (9, [2, 0, 0, 0]), (8, [1, 1, 2, 2])] {
            assert!(shape(size, given).is_err());
        }
        assert!(shape(8, [u32::MAX; 4]).is_err());
    }

    #[test]
    fn neighbours_are_mutual_and_parts_tile() {
        let grid = Cartesian::new(24, [4, 0, 0], [true, false, true]).unwrap();
        for (rank, axis) in (0..24).flat_map(|rank| (0..3).map(move |axis| (rank, axis))) {
            let at = grid.coordinates(rank).unwrap();
            assert_eq!(grid.rank_at(at.map(i64::from)), rank);
            let (after, end) = (grid.neighbours(rank, axis)[1], grid.part(rank, axis, 7).end);
            assert_eq!(after == NULL_RANK, axis == 1 && at[1] == 2);
            if after != NULL_RANK {
                assert_eq!(grid.neighbours(after, axis)[0], rank);
                assert_eq!(grid.part(after, axis, 7).start, end % 7);
            }
        }
        assert_eq!(grid.coordinates(24), None);
        assert_eq!(grid.neighbours(0, 3), [NULL_RANK; 2]);
    }
}
