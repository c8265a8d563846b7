//! One rank's part of a structured array, and the boxes of cells that it exchanges.

use std::ops::Range;

use super::selection::Patch;
use crate::direction::{Direction, SPLIT_AXES};
use crate::{Error, NULL_RANK, Result};

/// As many as a Fortran 90 array has. A description of more would not fit a channel's offer.
pub(crate) const MAX_AXES: usize = 7;

/// An offer has one word for an axis: its length in this many bits, and its halo's width above.
pub(super) const LEN_BITS: u32 = 40;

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

/// Which axis of a [`Subdomain`] runs fastest in memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Order {
    /// The last, as in C.
    RowMajor,
    /// The first, as in Fortran.
    ColumnMajor,
}

/// One axis of a [`Subdomain`]. Along it lie padding, halo, interior, halo and padding.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[must_use]
pub struct Axis {
    pub(super) len: usize,
    pub(super) halo: usize,
    pub(super) padding: [usize; 2],
    /// `None` if it is not split.
    pub(super) neighbours: Option<[u32; 2]>,
    rails: Option<[u8; 2]>,
}

impl Axis {
    /// An axis of which every rank has all `len` cells, such as a column's levels.
    pub fn whole(len: usize) -> Self {
        Self {
            len,
            halo: 0,
            padding: [0; 2],
            neighbours: None,
            rails: None,
        }
    }

    /// An axis of which this rank has `len` cells, with `halo` more on each side that the ranks
    /// before and after it fill. [`NULL_RANK`] is an open edge, whose halo is left alone.
    pub fn split(len: usize, halo: usize, neighbours: [u32; 2]) -> Self {
        Self {
            halo,
            neighbours: Some(neighbours),
            ..Self::whole(len)
        }
    }

    /// Adds cells outside the halo that a plan never touches. Ranks may pad differently.
    pub fn padding(self, before: usize, after: usize) -> Self {
        let padding = [before, after];
        Self { padding, ..self }
    }

    /// The NICs that send to the ranks before and after. A number past the last NIC wraps round.
    pub fn rails(self, before: u8, after: u8) -> Self {
        let rails = Some([before, after]);
        Self { rails, ..self }
    }

    #[inline]
    fn extent(&self) -> usize {
        let [before, after] = self.padding;
        let parts = [before, self.halo, self.len, self.halo, after];
        parts.into_iter().fold(0, usize::saturating_add)
    }

    #[inline]
    fn interior(&self) -> Range<usize> {
        let start = self.padding[0].saturating_add(self.halo);
        start..start.saturating_add(self.len)
    }
}

/// One rank's part of an array of up to seven axes, of which one to four are split among ranks.
///
/// ```
/// # let worker = taglane::Worker::from_env()?;
/// # let world = worker.world();
/// use taglane::{Axis, Cartesian, Order, Subdomain};
///
/// let ranks = Cartesian::new(world.size(), [0; 4], [true; 4])?;
/// let axes = [0, 1, 2, 3].map(|axis| Axis::split(4, 1, ranks.neighbours(world.rank(), axis)));
/// let lattice = Subdomain::new(Order::RowMajor, &axes);
/// let mut builder = world.halo_plan(1, &lattice)?;
/// let spinors = builder.allocate::<[f32; 24]>()?;
/// let mut plan = builder.build()?;
///
/// spinors.cells_mut()?[lattice.index(&[4, 1, 1, 1])] = [1.0; 24];
/// plan.exchange(..)?;
/// assert_eq!(spinors.cells()?[lattice.index(&[0, 1, 1, 1])], [1.0; 24]);
/// # Ok::<(), taglane::Error>(())
/// ```
#[derive(Clone, Debug, PartialEq, Eq)]
#[must_use]
pub struct Subdomain {
    pub(super) axes: Vec<Axis>,
    /// By axis.
    strides: Vec<usize>,
    cells: usize,
    pub(super) order: Order,
    pub(super) reach: usize,
    pub(super) method: HaloMethod,
    /// It stands for a [`Grid`](super::Grid), whose axes have names.
    pub(super) is_grid: bool,
}

/// The numbers of `count` axes, fastest first.
fn fastest_first(order: Order, count: usize) -> impl Iterator<Item = usize> {
    (0..count).map(move |place| match order {
        Order::RowMajor => count - 1 - place,
        Order::ColumnMajor => place,
    })
}

impl Subdomain {
    /// A part with these axes, whose plan fills only its faces.
    pub fn new(order: Order, axes: &[Axis]) -> Self {
        let (mut strides, mut cells) = (vec![0; axes.len()], 1usize);
        for axis in fastest_first(order, axes.len()) {
            (strides[axis], cells) = (cells, cells.saturating_mul(axes[axis].extent()));
        }
        Self {
            axes: axes.to_vec(),
            strides,
            cells,
            order,
            reach: 1,
            method: HaloMethod::Measured,
            is_grid: false,
        }
    }

    /// Fills the halo cells that lie outside the interior on up to this many axes: 1 for faces
    /// alone, 2 for edges too, 3 for a cube's corners, and 4 for everything.
    pub fn reach(self, reach: usize) -> Self {
        Self { reach, ..self }
    }

    /// Sets how faces move. All ranks must choose alike.
    pub fn method(self, method: HaloMethod) -> Self {
        Self { method, ..self }
    }

    /// How many cells a field has, with its halo and padding.
    pub fn cells(&self) -> usize {
        self.cells
    }

    /// The place of a cell in its field. Each coordinate counts from the array's first cell, which
    /// is padding or halo if there is any.
    ///
    /// # Panics
    /// If there is not one coordinate for each axis.
    #[inline]
    pub fn index(&self, coordinates: &[usize]) -> usize {
        assert!(
            coordinates.len() == self.strides.len(),
            "a cell has one coordinate for each axis"
        );
        let steps = coordinates.iter().zip(&self.strides);
        steps.map(|(at, stride)| at * stride).sum()
    }

    pub(super) fn check(&self) -> Result<()> {
        let (axes, split) = (self.axes.len(), self.split_axes().count());
        let invalid = |why| Err(Error::Invalid(why));
        if axes > MAX_AXES || !(1..=SPLIT_AXES).contains(&split) {
            return invalid(format!(
                "a subdomain has {axes} axes of which {split} are split, but it may have up to \
                 {MAX_AXES}, of which 1 to {SPLIT_AXES} are split"
            ));
        }
        if !(1..=SPLIT_AXES).contains(&self.reach) {
            let reach = self.reach;
            return invalid(format!("a reach of {reach} is outside 1..={SPLIT_AXES}"));
        }
        // An empty axis must not hide that the strides of the others overflow.
        let extents = self.axes.iter().map(|axis| axis.extent().max(1));
        crate::remote::bytes_of::<u8>(extents.fold(1, usize::saturating_mul))?;
        for (number, axis) in self.axes.iter().enumerate() {
            let widths = axis.halo | axis.padding[0] | axis.padding[1];
            if axis.len >> LEN_BITS != 0 || widths >> (u64::BITS - LEN_BITS) != 0 {
                return invalid(format!(
                    "axis {number} has 2^40 cells or more, or halo or padding of 2^24 or more"
                ));
            }
        }
        let mut sides = self
            .directions(1)
            .filter(|&to| self.beside(to) != NULL_RANK);
        sides.try_for_each(|direction| self.check_edge(direction))
    }

    /// Checks that this part has the cells that its neighbour in a direction needs.
    pub(super) fn check_edge(&self, direction: Direction) -> Result<()> {
        let mut steps = self.axes.iter().zip(self.steps(direction)).enumerate();
        match steps.find(|(_, (axis, step))| *step != 0 && axis.halo > axis.len) {
            None => Ok(()),
            Some((number, (Axis { halo, len, .. }, _))) => Err(Error::Invalid(format!(
                "a halo of {halo} is wider than an interior of {len} on axis {number}"
            ))),
        }
    }

    fn split_axes(&self) -> impl Iterator<Item = &Axis> {
        self.axes.iter().filter(|axis| axis.neighbours.is_some())
    }

    /// A direction's step along each axis, split or not.
    pub(super) fn steps(&self, direction: Direction) -> impl Iterator<Item = i8> {
        let mut steps = direction.steps().into_iter();
        let step = move |axis: &Axis| axis.neighbours.and_then(|_| steps.next()).unwrap_or(0);
        self.axes.iter().map(step)
    }

    /// The directions that step along just `count` axes. An edge or corner with no cells is left
    /// out, which all ranks see alike.
    pub(super) fn directions(&self, count: usize) -> impl Iterator<Item = Direction> {
        let has_halo = |(axis, _)| self.split_axes().nth(axis).is_some_and(|a| a.halo != 0);
        Direction::all(self.split_axes().count()).filter(move |direction| {
            direction.sides().count() == count && (count == 1 || direction.sides().all(has_halo))
        })
    }

    /// The rank on one side of a split axis.
    pub(super) fn neighbour(&self, (axis, side): (usize, usize)) -> u32 {
        let neighbours = self.split_axes().nth(axis).and_then(|axis| axis.neighbours);
        neighbours.map_or(NULL_RANK, |ranks| ranks[side])
    }

    /// The rank in a direction that steps along one axis.
    pub(super) fn beside(&self, direction: Direction) -> u32 {
        (direction.sides().next()).map_or(NULL_RANK, |side| self.neighbour(side))
    }

    /// The NIC that sends in a direction: that of the first of its axes that names one.
    pub(super) fn rail(&self, direction: Direction) -> Option<u8> {
        let rail = |(axis, side): (usize, usize)| Some(self.split_axes().nth(axis)?.rails?[side]);
        direction.sides().find_map(rail)
    }

    /// The interior cells that the neighbour in a direction needs.
    pub(super) fn edge(&self, direction: Direction) -> Patch {
        self.patch(direction, |interior, halo| {
            [interior.start, interior.end - halo]
        })
    }

    /// The halo cells that the neighbour in a direction fills.
    pub(super) fn halo(&self, direction: Direction) -> Patch {
        self.patch(direction, |interior, halo| {
            [interior.start - halo, interior.end]
        })
    }

    /// `starts` gives the first cells of an axis's two sides.
    fn patch(&self, direction: Direction, starts: fn(Range<usize>, usize) -> [usize; 2]) -> Patch {
        let steps = Vec::from_iter(self.steps(direction));
        let (mut start, mut axes) = (0, Vec::new());
        for number in fastest_first(self.order, self.axes.len()) {
            let (axis, stride) = (self.axes[number], self.strides[number]);
            let (first, count) = match (steps[number], starts(axis.interior(), axis.halo)) {
                (0, _) => (axis.interior().start, axis.len),
                (step, sides) => (sides[usize::from(step > 0)], axis.halo),
            };
            start = (first * stride).saturating_add(start);
            axes.push((count, stride));
        }
        Patch { start, axes }
    }

    /// Whether a range that has cells holds only those of the interior.
    pub(super) fn is_interior(&self, cells: &Range<usize>) -> bool {
        let (mut ends, mut may_wrap) = ([cells.start, cells.end - 1], true);
        cells.end <= self.cells
            && fastest_first(self.order, self.axes.len()).all(|number| {
                let (axis, extent) = (&self.axes[number], self.axes[number].extent());
                let at = ends.map(|end| end % extent);
                let fits = at.iter().all(|at| axis.interior().contains(at));
                let fits = fits && (may_wrap || at[0] == at[1]);
                ends = ends.map(|end| end / extent);
                may_wrap &= axis.len == extent;
                fits
            })
    }

    /// The interior columns of a grid's row.
    pub(super) fn grid_row(&self, row: usize) -> Result<Range<usize>> {
        let (&[k, i, j], true) = (&self.axes[..], self.is_grid) else {
            return Err(no_rows());
        };
        if !j.interior().contains(&row) {
            return Err(Error::Invalid(format!("row {row} is not in the interior")));
        }
        let start = self.index(&[0, i.halo, row]);
        Ok(start..start + i.len * k.len)
    }
}

pub(super) fn no_rows() -> Error {
    Error::Invalid("only the field of a `Grid` has rows; use `Field::interior`".into())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_direction_takes_the_rail_of_its_first_axis_that_has_one() {
        let line = Axis::split(2, 1, [0, 0]);
        let axes = [line, Axis::whole(3), line.rails(1, 2), line.rails(3, 4)];
        let part = Subdomain::new(Order::RowMajor, &axes);
        let steps = [[1, 0, 0], [0, -1, 0], [0, 0, 1], [1, 0, -1], [-1, 1, 1]];
        let rails = steps.map(|steps| part.rail(Direction::of(&steps).unwrap()));
        assert_eq!(rails, [None, Some(1), Some(4), Some(3), Some(2)]);
    }
}
