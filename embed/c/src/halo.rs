//! Halo plans.

use std::ffi::{c_int, c_void};

use taglane::{Grid, HaloMethod};

use crate::arguments::{array, duration_of, rank_of, required, storage_of};
use crate::error::{Result, invalid};
use crate::handles::{taglane_comm, taglane_halo};
use crate::objects::{Halo, call};
use crate::options;

/// Each face of a halo moves by whichever method was faster when its plan was opened.
pub const TAGLANE_HALO_MEASURED: c_int = 0;
/// A face moves by a put for each row, from the field into the neighbour's halo.
pub const TAGLANE_HALO_DIRECT: c_int = 1;
/// The faces of all fields are packed into one slot of a lane.
pub const TAGLANE_HALO_PACKED: c_int = 2;

/// One rank's part of a 3-D field that is divided in i and j. Counting from the halo's outer edge,
/// a cell's index is `(j * (interior[0] + 2 * halo[0]) + i) * levels + k`.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct taglane_grid {
    pub struct_size: usize,
    /// Cells in k.
    pub levels: usize,
    /// Cells in i and j.
    pub interior: [usize; 2],
    /// Further cells on each side of those.
    pub halo: [usize; 2],
    /// The rank at lower i. Set all four: an open edge is `TAGLANE_NULL_RANK`, not zero.
    pub west: c_int,
    pub east: c_int,
    /// The rank at lower j.
    pub south: c_int,
    pub north: c_int,
    /// Whether the corners are filled too.
    pub corners: c_int,
    /// A `TAGLANE_HALO_*`, the same on all ranks.
    pub method: c_int,
}

/// A field of a halo plan.
#[repr(C)]
pub struct taglane_field {
    /// Your own memory for the whole grid. If it is NULL, opening the plan sets it to zeroed memory
    /// of the library's, which is faster within a host and lasts until the plan is closed.
    pub cells: *mut c_void,
    /// The bytes of one cell.
    pub cell_size: usize,
}

fn grid_of(grid: taglane_grid) -> Result<Grid> {
    let method = match grid.method {
        TAGLANE_HALO_MEASURED => HaloMethod::Measured,
        TAGLANE_HALO_DIRECT => HaloMethod::Direct,
        TAGLANE_HALO_PACKED => HaloMethod::Packed,
        method => return Err(invalid!("a halo plan has no method {method}")),
    };
    Ok(Grid::new(grid.levels, grid.interior, grid.halo)
        .west_east(rank_of(grid.west)?, rank_of(grid.east)?)
        .south_north(rank_of(grid.south)?, rank_of(grid.north)?)
        .corners(grid.corners != 0)
        .method(method))
}

/// Opens a plan for `count` fields. It waits for the neighbours, so ranks must open their plans in
/// the same order. After a timeout, the tag cannot be used again with those neighbours.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn taglane_halo_open(
    comm: taglane_comm,
    grid: *const taglane_grid,
    fields: *mut taglane_field,
    count: usize,
    tag: c_int,
    timeout_ns: i64,
    halo: Option<&mut taglane_halo>,
) -> c_int {
    call(|objects| {
        let (out, comm) = (required(halo, "halo")?, objects.comms.entry(comm.id)?);
        objects.halos.add(&mut out.id, comm.owner, || {
            // SAFETY: the caller keeps to the header.
            let (grid, given) = unsafe { (options::read(grid)?, array(fields, count, "fields")?) };
            let (grid, timeout) = (grid_of(required(grid, "grid")?)?, duration_of(timeout_ns)?);
            let mut builder = comm.value.halo_plan(tag, grid)?;
            let mut fields = Vec::new();
            for field in &*given {
                // SAFETY: the caller keeps to the header.
                let storage = |bytes| unsafe { storage_of(field.cells, bytes) };
                fields.push(builder.add_untyped(field.cell_size, storage)?);
            }
            let plan = match timeout {
                None => builder.build(),
                Some(timeout) => builder.build_timeout(timeout),
            }?;
            for (given, field) in given.iter_mut().zip(&fields) {
                given.cells = field.as_ptr().cast();
            }
            Ok(Halo { plan, fields })
        })
    })
}

/// Starts the exchange of `count` fields from number `first` on. Neighbours must give the same
/// ones. Until it has finished, their interiors may only be read, and their halos not touched.
#[unsafe(no_mangle)]
pub extern "C" fn taglane_halo_start(halo: taglane_halo, first: usize, count: usize) -> c_int {
    call(|objects| {
        let plan = &mut objects.halos.get_mut(halo.id)?.plan;
        Ok(plan.start(first..first.saturating_add(count))?)
    })
}

/// Waits until the halos are full. Any error but a timeout ends the plan, which still needs
/// closing.
#[unsafe(no_mangle)]
pub extern "C" fn taglane_halo_finish(halo: taglane_halo, timeout_ns: i64) -> c_int {
    call(|objects| {
        let plan = &mut objects.halos.get_mut(halo.id)?.plan;
        Ok(match duration_of(timeout_ns)? {
            None => plan.finish(),
            Some(timeout) => plan.finish_timeout(timeout),
        }?)
    })
}

/// Finishes an exchange that is under way, tells the neighbours, and frees the plan and the fields
/// that it allocated.
#[unsafe(no_mangle)]
pub extern "C" fn taglane_halo_close(halo: Option<&mut taglane_halo>) -> c_int {
    call(|objects| {
        let Halo { plan, fields } = objects.halos.take(&mut required(halo, "halo")?.id)?;
        plan.close()?;
        for field in fields {
            field.into_storage()?;
        }
        Ok(())
    })
}
