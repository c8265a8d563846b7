//! Laying out the ranks of a job as a grid.

use std::ffi::c_int;

use taglane::Cartesian;

use crate::arguments::{array, const_array, required};
use crate::error::{Result, invalid};
use crate::objects::call;
use crate::options;

/// The most axes that a `taglane_cartesian` or a `taglane_subdomain` has.
pub const TAGLANE_MAX_AXES: usize = 7;

/// Ranks as a grid, in which the last axis runs fastest. Its functions only calculate.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct taglane_cartesian {
    pub struct_size: usize,
    pub axis_count: usize,
    /// The ranks along each axis. `taglane_cartesian_factor` chooses those that are zero.
    pub shape: [c_int; TAGLANE_MAX_AXES],
    /// Whether each axis wraps round.
    pub periodic: [c_int; TAGLANE_MAX_AXES],
}

/// The caller's grid, made up with axes of one rank.
struct Ranks {
    grid: Cartesian<TAGLANE_MAX_AXES>,
    axes: usize,
    size: u32,
}

impl Ranks {
    /// Without a `size`, the shape must be whole.
    ///
    /// # Safety
    /// As for [`options::read`].
    unsafe fn read(given: *const taglane_cartesian, size: Option<c_int>) -> Result<Self> {
        // SAFETY: by the caller's contract.
        let given = required(unsafe { options::read(given) }?, "cartesian")?;
        let Some(lens) = given.shape.get(..given.axis_count) else {
            let count = given.axis_count;
            return Err(invalid!("{count} axes are more than TAGLANE_MAX_AXES"));
        };
        if lens.iter().any(|&ranks| ranks < size.is_none().into()) {
            return Err(invalid!(
                "a shape of {lens:?} is negative, or has not been factored"
            ));
        }
        let whole = || lens.iter().fold(1, |all, &n| n.saturating_mul(all));
        let size = size.unwrap_or_else(whole).max(0) as u32;
        let shape = std::array::from_fn(|axis| lens.get(axis).map_or(1, |&ranks| ranks as u32));
        let grid = Cartesian::new(size, shape, given.periodic.map(|flag| flag != 0));
        let grid = grid.map_err(|_| invalid!("{size} ranks do not form a grid of {lens:?}"))?;
        let axes = lens.len();
        Ok(Self { grid, axes, size })
    }

    fn rank(&self, rank: c_int) -> Result<u32> {
        let known = u32::try_from(rank).ok().filter(|&rank| rank < self.size);
        known.ok_or_else(|| invalid!("rank {rank} is not in a grid of {} ranks", self.size))
    }

    fn axis(&self, axis: usize) -> Result<usize> {
        let known = (axis < self.axes).then_some(axis);
        known.ok_or_else(|| invalid!("axis {axis} is not in a grid of {} axes", self.axes))
    }
}

/// Fills in the zeros of the shape, as evenly as it can and largest first, to make `size` ranks.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn taglane_cartesian_factor(
    cartesian: *mut taglane_cartesian,
    size: c_int,
) -> c_int {
    call(|_| {
        // SAFETY: the caller keeps to the header, and a struct that could be read is whole.
        let (ranks, out) = unsafe { (Ranks::read(cartesian, Some(size))?, &mut *cartesian) };
        let shape = ranks.grid.shape().map(|ranks| ranks as c_int);
        out.shape[..ranks.axes].copy_from_slice(&shape[..ranks.axes]);
        Ok(())
    })
}

/// Gives a rank's coordinate on each axis.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn taglane_cartesian_coordinates(
    cartesian: *const taglane_cartesian,
    rank: c_int,
    coordinates: *mut c_int,
) -> c_int {
    call(|_| {
        // SAFETY: the caller keeps to the header.
        let ranks = unsafe { Ranks::read(cartesian, None) }?;
        // SAFETY: as above.
        let out = unsafe { array(coordinates, ranks.axes, "coordinates") }?;
        let found = ranks.grid.coordinates(ranks.rank(rank)?).into_iter();
        (out.iter_mut().zip(found.flatten())).for_each(|(out, at)| *out = at as c_int);
        Ok(())
    })
}

/// Gives the rank at some coordinates. They wrap round on a periodic axis, and beyond the end of
/// any other lies `TAGLANE_NULL_RANK`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn taglane_cartesian_rank(
    cartesian: *const taglane_cartesian,
    coordinates: *const c_int,
    rank: Option<&mut c_int>,
) -> c_int {
    call(|_| {
        // SAFETY: the caller keeps to the header.
        let ranks = unsafe { Ranks::read(cartesian, None) }?;
        // SAFETY: as above.
        let given = unsafe { const_array(coordinates, ranks.axes, "coordinates") }?;
        let at = std::array::from_fn(|axis| given.get(axis).map_or(0, |&at| at.into()));
        *required(rank, "rank")? = ranks.grid.rank_at(at) as c_int;
        Ok(())
    })
}

/// Gives the two ranks before and after `rank` along an axis, as a `taglane_axis` takes them.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn taglane_cartesian_neighbours(
    cartesian: *const taglane_cartesian,
    rank: c_int,
    axis: usize,
    neighbours: *mut c_int,
) -> c_int {
    call(|_| {
        // SAFETY: the caller keeps to the header.
        let (ranks, out) = unsafe {
            (
                Ranks::read(cartesian, None)?,
                array(neighbours, 2, "neighbours")?,
            )
        };
        let found = ranks.grid.neighbours(ranks.rank(rank)?, ranks.axis(axis)?);
        out.copy_from_slice(&found.map(|rank| rank as c_int));
        Ok(())
    })
}

/// Gives a rank's share of `cells` along an axis. Shares differ by at most one cell.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn taglane_cartesian_part(
    cartesian: *const taglane_cartesian,
    rank: c_int,
    axis: usize,
    cells: usize,
    first: Option<&mut usize>,
    len: Option<&mut usize>,
) -> c_int {
    call(|_| {
        // SAFETY: the caller keeps to the header.
        let ranks = unsafe { Ranks::read(cartesian, None) }?;
        let (first, len) = (required(first, "first")?, required(len, "len")?);
        let part = ranks.grid.part(ranks.rank(rank)?, ranks.axis(axis)?, cells);
        (*first, *len) = (part.start, part.len());
        Ok(())
    })
}
