//! Halo plans.

use std::ffi::{c_int, c_void};

use taglane::raw::SPLIT_AXES;
use taglane::{Axis, Communicator, Grid, HaloBuilder, HaloMethod, Order, Subdomain};

use crate::arguments::{array, const_array, duration_of, rank_of, required, storage_of, tag_of};
use crate::cartesian::TAGLANE_MAX_AXES;
use crate::error::{Result, invalid};
use crate::handles::{taglane_comm, taglane_halo};
use crate::lane::rail_of;
use crate::objects::{Halo, call};
use crate::options;
use crate::reduction::{
    TAGLANE_NUMBER_DOUBLE, TAGLANE_NUMBER_FLOAT, TAGLANE_NUMBER_INT8, TAGLANE_NUMBER_INT16,
    TAGLANE_NUMBER_INT32, TAGLANE_NUMBER_INT64, TAGLANE_NUMBER_UINT8, TAGLANE_NUMBER_UINT16,
    TAGLANE_NUMBER_UINT32, TAGLANE_NUMBER_UINT64,
};

/// Each face of a halo moves by whichever method was faster when its plan was opened.
pub const TAGLANE_HALO_MEASURED: c_int = 0;
/// A face moves by a put for each row, from the field into the neighbour's halo.
pub const TAGLANE_HALO_DIRECT: c_int = 1;
/// The faces of all fields are packed into one slot of a lane.
pub const TAGLANE_HALO_PACKED: c_int = 2;
/// What `taglane_halo_method` gives where no face is sent.
pub const TAGLANE_HALO_NO_FACE: c_int = -1;

/// The last axis of a subdomain runs fastest in memory, as in C.
pub const TAGLANE_ROW_MAJOR: c_int = 0;
/// The first runs fastest, as in Fortran.
pub const TAGLANE_COLUMN_MAJOR: c_int = 1;

/// One axis of a subdomain. Along it lie padding, halo, interior, halo and padding.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct taglane_axis {
    /// The cells of the interior.
    pub len: usize,
    /// Further cells on each side of those, if it is split.
    pub halo: usize,
    /// Cells before and after those that a plan never touches. Ranks may pad differently.
    pub padding: [usize; 2],
    /// Whether it is divided among ranks. Otherwise every rank has all of it.
    pub is_split: c_int,
    /// The ranks before and after, if it is split. An open edge is `TAGLANE_NULL_RANK`, not zero.
    pub neighbours: [c_int; 2],
    /// The NICs that send to those, counted from 1 and wrapping round. Set both or neither.
    pub rails: [c_int; 2],
}

/// One rank's part of an array, of whose axes one to four are split.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct taglane_subdomain {
    pub struct_size: usize,
    pub axis_count: usize,
    pub axes: [taglane_axis; TAGLANE_MAX_AXES],
    /// `TAGLANE_ROW_MAJOR` or `TAGLANE_COLUMN_MAJOR`.
    pub order: c_int,
    /// On how many axes a filled cell may lie outside the interior: 0 or 1 for faces alone, 2 for
    /// edges too, 3 for a cube's corners, and 4 for everything.
    pub reach: c_int,
    /// A `TAGLANE_HALO_*`, the same on all ranks.
    pub method: c_int,
}

/// One rank's part of an unstructured mesh. A field holds the owned cells and then the ghosts.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct taglane_mesh {
    pub struct_size: usize,
    /// The ids of this rank's cells, which may be any numbers. No other rank may own the same.
    pub owned: *const u64,
    pub owned_count: usize,
    /// The ids of the cells of which it needs copies.
    pub ghosts: *const u64,
    pub ghost_count: usize,
}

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
    /// Your own memory for all its cells. If it is NULL, opening the plan sets it to zeroed memory
    /// of the library's, which is faster within a host and lasts until the plan is closed.
    pub cells: *mut c_void,
    /// The bytes of one cell.
    pub cell_size: usize,
}

fn method_of(method: c_int) -> Result<HaloMethod> {
    match method {
        TAGLANE_HALO_MEASURED => Ok(HaloMethod::Measured),
        TAGLANE_HALO_DIRECT => Ok(HaloMethod::Direct),
        TAGLANE_HALO_PACKED => Ok(HaloMethod::Packed),
        method => Err(invalid!("a halo plan has no method {method}")),
    }
}

fn grid_of(grid: taglane_grid) -> Result<Grid> {
    Ok(Grid::new(grid.levels, grid.interior, grid.halo)
        .method(method_of(grid.method)?)
        .west_east(rank_of(grid.west)?, rank_of(grid.east)?)
        .south_north(rank_of(grid.south)?, rank_of(grid.north)?)
        .corners(grid.corners != 0))
}

fn axis_of(given: &taglane_axis) -> Result<Axis> {
    let [before, after] = given.neighbours;
    let axis = match (given.is_split, given.halo) {
        (0, 0) => Axis::whole(given.len),
        (0, _) => return Err(invalid!("an axis has a halo, but is not split")),
        (_, halo) => Axis::split(given.len, halo, [rank_of(before)?, rank_of(after)?]),
    };
    let axis = axis.padding(given.padding[0], given.padding[1]);
    match (rail_of(given.rails[0])?, rail_of(given.rails[1])?) {
        (Some(before), Some(after)) => Ok(axis.rails(before, after)),
        (None, None) => Ok(axis),
        _ => Err(invalid!("an axis has one rail; set both or neither")),
    }
}

fn subdomain_of(given: taglane_subdomain) -> Result<Subdomain> {
    let taglane_subdomain {
        axis_count, reach, ..
    } = given;
    let Some(axes) = given.axes.get(..axis_count) else {
        return Err(invalid!("{axis_count} axes are more than TAGLANE_MAX_AXES"));
    };
    let order = match given.order {
        TAGLANE_ROW_MAJOR => Order::RowMajor,
        TAGLANE_COLUMN_MAJOR => Order::ColumnMajor,
        order => return Err(invalid!("a subdomain has no order {order}")),
    };
    let reach = usize::try_from(reach).map_err(|_| invalid!("a reach of {reach} is negative"))?;
    let axes = axes.iter().map(axis_of).collect::<Result<Vec<_>>>()?;
    Ok(Subdomain::new(order, &axes)
        .reach(reach.max(1))
        .method(method_of(given.method)?))
}

/// Adds the caller's fields to the plan that `begin` gives, and builds it.
///
/// # Safety
/// The fields must keep to the header.
unsafe fn open(
    comm: taglane_comm,
    (fields, count): (*mut taglane_field, usize),
    timeout_ns: i64,
    halo: Option<&mut taglane_halo>,
    begin: impl FnOnce(&Communicator) -> Result<HaloBuilder>,
) -> c_int {
    call(|objects| {
        let (out, comm) = (required(halo, "halo")?, objects.comms.entry(comm.id)?);
        objects.halos.add(&mut out.id, comm.owner, || {
            // SAFETY: by the caller's contract.
            let given = unsafe { array(fields, count, "fields") }?;
            let (timeout, mut fields) = (duration_of(timeout_ns)?, Vec::new());
            let mut builder = begin(&comm.value)?;
            for field in &*given {
                // SAFETY: by the caller's contract.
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
    // SAFETY: the caller keeps to the header.
    unsafe {
        open(comm, (fields, count), timeout_ns, halo, |comm| {
            let grid = grid_of(required(options::read(grid)?, "grid")?)?;
            Ok(comm.halo_plan(tag_of(tag), grid)?)
        })
    }
}

/// As `taglane_halo_open`, for an array of any shape.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn taglane_halo_open_subdomain(
    comm: taglane_comm,
    subdomain: *const taglane_subdomain,
    fields: *mut taglane_field,
    count: usize,
    tag: c_int,
    timeout_ns: i64,
    halo: Option<&mut taglane_halo>,
) -> c_int {
    // SAFETY: the caller keeps to the header.
    unsafe {
        open(comm, (fields, count), timeout_ns, halo, |comm| {
            let subdomain = subdomain_of(required(options::read(subdomain)?, "subdomain")?)?;
            Ok(comm.halo_plan(tag_of(tag), &subdomain)?)
        })
    }
}

/// As `taglane_halo_open`, for a mesh. Every member must call it, since all first find out together
/// who owns each ghost. The timeout does not cover that step. The lists may be freed afterwards.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn taglane_halo_open_mesh(
    comm: taglane_comm,
    mesh: *const taglane_mesh,
    fields: *mut taglane_field,
    count: usize,
    tag: c_int,
    timeout_ns: i64,
    halo: Option<&mut taglane_halo>,
) -> c_int {
    // SAFETY: the caller keeps to the header.
    unsafe {
        open(comm, (fields, count), timeout_ns, halo, |comm| {
            let mesh = required(options::read(mesh)?, "mesh")?;
            let owned = const_array(mesh.owned, mesh.owned_count, "owned")?;
            let ghosts = const_array(mesh.ghosts, mesh.ghost_count, "ghosts")?;
            Ok(comm.halo_plan(tag_of(tag), &comm.mesh(owned, ghosts)?)?)
        })
    }
}

/// Gives the number of a plan's fields.
#[unsafe(no_mangle)]
pub extern "C" fn taglane_halo_field_count(halo: taglane_halo, count: Option<&mut usize>) -> c_int {
    call(|objects| {
        *required(count, "count")? = objects.halos.get(halo.id)?.fields.len();
        Ok(())
    })
}

/// Gives the memory of the field with this index, as opening the plan left it in `cells`.
#[unsafe(no_mangle)]
pub extern "C" fn taglane_halo_cells(
    halo: taglane_halo,
    index: usize,
    cells: Option<&mut *mut c_void>,
) -> c_int {
    call(|objects| {
        let fields = &objects.halos.get(halo.id)?.fields;
        let missing = || invalid!("the plan has only {} fields", fields.len());
        *required(cells, "cells")? = fields.get(index).ok_or_else(missing)?.as_ptr().cast();
        Ok(())
    })
}

/// Gives the method by which this rank sends to one neighbour. `steps` has -1, 0 or 1 for each split
/// axis in turn, as {1, 0} for east. It is `TAGLANE_HALO_NO_FACE` at an open edge, where the rank is
/// its own neighbour, and in a mesh.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn taglane_halo_method(
    halo: taglane_halo,
    steps: *const c_int,
    count: usize,
    method: Option<&mut c_int>,
) -> c_int {
    call(|objects| {
        // SAFETY: the caller keeps to the header.
        let steps = unsafe { const_array(steps, count, "steps") }?;
        if count > SPLIT_AXES {
            return Err(invalid!(
                "{count} steps are more than a plan has split axes"
            ));
        } else if steps.iter().any(|step| !(-1..=1).contains(step)) {
            return Err(invalid!("the steps {steps:?} are not all -1, 0 or 1"));
        }
        let step: [_; SPLIT_AXES] = std::array::from_fn(|n| steps.get(n).map_or(0, |&it| it as i8));
        *required(method, "method")? = match objects.halos.get(halo.id)?.plan.method(step) {
            Some(HaloMethod::Direct) => TAGLANE_HALO_DIRECT,
            Some(_) => TAGLANE_HALO_PACKED,
            None => TAGLANE_HALO_NO_FACE,
        };
        Ok(())
    })
}

/// Waits until an exchange or a sum can start at once. On a network a start may otherwise wait for a
/// neighbour to give back the slot of an earlier one, which an event loop must avoid. A neighbour's
/// failure ends the plan, as in `taglane_halo_finish`.
#[unsafe(no_mangle)]
pub extern "C" fn taglane_halo_ready(halo: taglane_halo, timeout_ns: i64) -> c_int {
    call(|objects| {
        let plan = &mut objects.halos.get_mut(halo.id)?.plan;
        Ok(plan.wait_for_slots(duration_of(timeout_ns)?)?)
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

/// Starts the reverse exchange of a mesh, which adds each ghost to the cell that it stands for, in
/// an order that every run repeats. Cells are taken for arrays of a `TAGLANE_NUMBER_*`.
/// Until `taglane_halo_finish` has ended it, the fields may not be touched.
#[unsafe(no_mangle)]
pub extern "C" fn taglane_halo_start_sum(
    halo: taglane_halo,
    first: usize,
    count: usize,
    number: c_int,
) -> c_int {
    call(|objects| {
        let plan = &mut objects.halos.get_mut(halo.id)?.plan;
        let fields = first..first.saturating_add(count);
        Ok(match number {
            TAGLANE_NUMBER_INT8 | TAGLANE_NUMBER_UINT8 => plan.start_sum::<u8>(fields),
            TAGLANE_NUMBER_INT16 | TAGLANE_NUMBER_UINT16 => plan.start_sum::<u16>(fields),
            TAGLANE_NUMBER_INT32 | TAGLANE_NUMBER_UINT32 => plan.start_sum::<u32>(fields),
            TAGLANE_NUMBER_INT64 | TAGLANE_NUMBER_UINT64 => plan.start_sum::<u64>(fields),
            TAGLANE_NUMBER_FLOAT => plan.start_sum::<f32>(fields),
            TAGLANE_NUMBER_DOUBLE => plan.start_sum::<f64>(fields),
            _ => return Err(invalid!("type {number} is no TAGLANE_NUMBER_*")),
        }?)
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
