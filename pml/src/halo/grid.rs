//! The shape of one rank's part of a field, and the blocks that it exchanges.
#![allow(unsafe_code)]

use std::ops::Range;

use taglane_request::Stores;

use crate::{Error, NULL_RANK, Result};

/// The step in i and j to each neighbour. Opposite directions differ in the last bit.
#[rustfmt::skip]
pub(super) const DIRECTIONS: [[i8; 2]; 8] = [
    [-1, 0], [1, 0], [0, -1], [0, 1],
    [-1, -1], [1, 1], [1, -1], [-1, 1],
];

/// How a [`HaloPlan`](crate::HaloPlan) moves a face.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum HaloMethod {
    /// Whichever of the others was faster for that face when the plan was built.
    #[default]
    Measured,
    /// A put for each row, from the field into the neighbour's halo.
    Direct,
    /// All fields packed into one slot of a lane, and unpacked from it.
    Packed,
}

/// One rank's part of a 3-D field that is divided in i and j, and its neighbours.
///
/// In memory k runs fastest, then i, then j. A column of all k is exchanged whole.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[must_use]
pub struct Grid {
    pub(super) levels: usize,
    pub(super) interior: [usize; 2],
    pub(super) halo: [usize; 2],
    /// In the order of [`DIRECTIONS`].
    pub(super) neighbours: [u32; 4],
    pub(super) corners: bool,
    pub(super) method: HaloMethod,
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

    pub(super) fn check(&self) -> Result<()> {
        let Self { interior, halo, .. } = *self;
        if self.levels == 0 || interior.contains(&0) {
            return Err(Error::Invalid("a grid has no cells".into()));
        }
        if halo[0] > interior[0] || halo[1] > interior[1] {
            return Err(Error::Invalid(format!(
                "a halo of {halo:?} is wider than an interior of {interior:?}"
            )));
        }
        crate::remote::bytes_of::<u8>(self.cells()).map(drop)
    }

    /// The interior cells that the neighbour in a direction needs.
    pub(super) fn edge(&self, direction: usize) -> Patch {
        self.patch(direction, |step, len, halo| match step {
            -1 => halo..2 * halo,
            0 => halo..halo + len,
            _ => len..len + halo,
        })
    }

    /// The halo cells that the neighbour in a direction fills.
    pub(super) fn halo(&self, direction: usize) -> Patch {
        self.patch(direction, |step, len, halo| match step {
            -1 => 0..halo,
            0 => halo..halo + len,
            _ => halo + len..2 * halo + len,
        })
    }

    fn patch(&self, direction: usize, span: fn(i8, usize, usize) -> Range<usize>) -> Patch {
        let step = DIRECTIONS[direction];
        let [i, j] = [0, 1].map(|axis| span(step[axis], self.interior[axis], self.halo[axis]));
        Patch {
            start: self.index(i.start, j.start, 0),
            pitch: self.index(0, 1, 0),
            len: i.len() * self.levels,
            rows: if i.is_empty() { 0 } else { j.len() },
        }
    }
}

/// Equally spaced rows of cells, or of bytes once it is [scaled](Self::scaled).
#[derive(Clone, Copy, Debug)]
pub(super) struct Patch {
    pub start: usize,
    pub pitch: usize,
    pub len: usize,
    pub rows: usize,
}

impl Patch {
    pub fn size(self) -> usize {
        self.len * self.rows
    }

    /// The same rows in a field whose cells have `size` bytes.
    pub fn scaled(self, size: usize) -> Self {
        Self {
            start: self.start.saturating_mul(size),
            pitch: self.pitch.saturating_mul(size),
            len: self.len * size,
            rows: self.rows,
        }
    }

    /// The same rows with no gaps, from offset zero.
    pub fn dense(self) -> Self {
        Self {
            start: 0,
            pitch: self.len,
            ..self
        }
    }

    /// Copies these rows of `from` to as many of `to`.
    ///
    /// # Safety
    /// Both patches must be valid memory that nothing else is writing, and must not overlap.
    #[inline]
    pub unsafe fn copy(self, from: *const u8, (to, there): (*mut u8, Self), stores: Stores) {
        // SAFETY: by the caller's contract.
        unsafe {
            let (from, to) = (from.add(self.start), to.add(there.start));
            stores.copy_runs((from, self.pitch), (to, there.pitch), self.len, self.rows);
        }
    }
}
