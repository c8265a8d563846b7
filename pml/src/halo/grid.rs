//! The subdomain of a weather model, by the names that such a code uses.

use super::subdomain::{Axis, HaloMethod, Order, Subdomain};
use crate::{Error, NULL_RANK, Result};

/// One rank's part of a 3-D field that is divided in i and j, and its neighbours.
///
/// In memory k runs fastest, then i, then j. A column of all k is exchanged whole. It is short
/// for a [`Subdomain`] in column-major order, with one whole axis and two split ones.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[must_use]
pub struct Grid {
    levels: usize,
    interior: [usize; 2],
    halo: [usize; 2],
    /// West, east, south and north.
    neighbours: [u32; 4],
    corners: bool,
    method: HaloMethod,
}

impl Grid {
    /// `levels` cells in k, `interior` cells in i and j, and `halo` more on each side of those.
    /// Every edge starts open.
    pub fn new(levels: usize, interior: [usize; 2], halo: [usize; 2]) -> Self {
        Self {
            levels,
            interior,
            halo,
            neighbours: [NULL_RANK; 4],
            corners: false,
            method: HaloMethod::Measured,
        }
    }

    /// The ranks at lower and higher i. [`NULL_RANK`] is an open edge, whose halo is left alone.
    pub fn west_east(mut self, west: u32, east: u32) -> Self {
        self.neighbours[..2].copy_from_slice(&[west, east]);
        self
    }

    /// The ranks at lower and higher j.
    pub fn south_north(mut self, south: u32, north: u32) -> Self {
        self.neighbours[2..].copy_from_slice(&[south, north]);
        self
    }

    /// Whether the corners are filled too, from the neighbours' neighbours.
    pub fn corners(self, corners: bool) -> Self {
        Self { corners, ..self }
    }

    /// Sets how faces move. All ranks must choose alike.
    pub fn method(self, method: HaloMethod) -> Self {
        Self { method, ..self }
    }

    /// How many cells a field has, with its halo.
    pub fn cells(&self) -> usize {
        let columns = self.extent(0).saturating_mul(self.extent(1));
        columns.saturating_mul(self.levels)
    }

    /// The place of a cell in its field. `i` and `j` count from the halo's outer edge.
    #[inline]
    pub fn index(&self, i: usize, j: usize, k: usize) -> usize {
        (j * self.extent(0) + i) * self.levels + k
    }

    #[inline]
    fn extent(&self, axis: usize) -> usize {
        self.interior[axis].saturating_add(self.halo[axis].saturating_mul(2))
    }

    pub(super) fn subdomain(&self) -> Result<Subdomain> {
        let Self { interior, halo, .. } = *self;
        if self.levels == 0 || interior.contains(&0) {
            return Err(Error::Invalid("a grid has no cells".into()));
        }
        if halo[0] > interior[0] || halo[1] > interior[1] {
            return Err(Error::Invalid(format!(
                "a halo of {halo:?} is wider than an interior of {interior:?}"
            )));
        }
        let [west, east, south, north] = self.neighbours;
        let axes = [
            Axis::whole(self.levels),
            Axis::split(interior[0], halo[0], [west, east]),
            Axis::split(interior[1], halo[1], [south, north]),
        ];
        let mut subdomain = Subdomain::new(Order::ColumnMajor, &axes);
        subdomain.is_grid = true;
        let reach = 1 + usize::from(self.corners);
        Ok(subdomain.reach(reach).method(self.method))
    }
}
