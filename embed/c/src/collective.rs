//! Collective calls. Each function makes all three forms of one.

use std::any::Any;
use std::ffi::{c_int, c_void};
use std::ops::Range;
use std::sync::Arc;

use taglane::raw::{Buffer, Collective, Foreign, Operation as Kind, Reduction};

use crate::arguments::{check_array, const_array, rank_of, required};
use crate::error::{Result, invalid};
use crate::handles::{taglane_comm, taglane_request};
use crate::objects::{Objects, Operation, call};
use crate::reduction::taglane_reduction;
use crate::shared::Membership;
use crate::shared::messages::{self as shared, Ending};
use crate::table::is_shared;

/// The forms of a collective call. This one returns when the call has ended, and ignores `request`.
///
/// Every member makes the same calls in the same order, in any forms. `input` and `output` must not
/// overlap, except to work in place: a reduction or an alltoall may be given one pointer twice, and
/// a gather or scatter this member's own block of the other buffer. What only the root needs may be
/// NULL on the others. `lens` and `offsets` have an entry for each member, in bytes. With NULL for
/// `offsets` the blocks lie end to end.
pub const TAGLANE_BLOCKING: c_int = 0;
/// It starts the call and gives a request. Leave the buffers alone until that has completed.
pub const TAGLANE_NONBLOCKING: c_int = 1;
/// It gives a persistent request, each start of which counts as a call.
pub const TAGLANE_PERSISTENT: c_int = 2;

/// The last two arguments of each function.
type Form<'a> = (c_int, Option<&'a mut taglane_request>);

#[inline(always)]
fn make(
    objects: &mut Objects,
    comm: taglane_comm,
    (form, request): Form<'_>,
    kept: Option<Arc<taglane_reduction>>,
    collective: Collective,
) -> Result {
    // SAFETY: it has no bytes. The buffers are C's, so the request owns nothing.
    let nothing = unsafe { Foreign::new(std::ptr::null_mut(), 0, None) };
    if is_shared(comm.id) {
        let ending = match form {
            TAGLANE_BLOCKING => Ending::Wait(None),
            TAGLANE_NONBLOCKING => Ending::Request(request),
            _ => return Err(invalid!("a shared communicator has no persistent calls")),
        };
        let kept = kept.map(|kept| Box::new(kept) as Box<dyn Send>);
        return shared::collective(comm.id, (nothing, kept), collective, ending);
    }
    let comm = objects.comms.entry(comm.id)?;
    let kept = kept.map(|kept| Box::new(kept) as Box<dyn Any>);
    let make = || {
        Ok(match form {
            TAGLANE_NONBLOCKING => {
                Operation::Once(comm.value.start_collective(nothing, kept, |_| collective)?)
            }
            _ => Operation::Persistent(comm.value.init_collective(nothing, kept, |_| collective)?),
        })
    };
    objects
        .requests
        .add(&mut required(request, "request")?.id, comm.owner, make)
}

/// Makes the call that `describe` gives, in the form that is asked for.
#[inline(always)]
fn run(
    comm: taglane_comm,
    form: Form<'_>,
    describe: impl FnOnce(&Membership) -> Result<Collective>,
) -> c_int {
    call(|objects| {
        let collective = describe(&Membership::of(objects, comm.id)?)?;
        match is_blocking(form.0)? && !is_shared(comm.id) {
            true => Ok(objects.comms.get(comm.id)?.run_collective(collective)?),
            false => make(objects, comm, form, None, collective),
        }
    })
}

#[inline(always)]
fn is_blocking(form: c_int) -> Result<bool> {
    match form {
        TAGLANE_BLOCKING..=TAGLANE_PERSISTENT => Ok(form == TAGLANE_BLOCKING),
        _ => Err(invalid!(
            "form {form} is not TAGLANE_BLOCKING, _NONBLOCKING or _PERSISTENT"
        )),
    }
}

/// `count` blocks of `len` bytes. With none, the pointer is ignored.
///
/// # Safety
/// Unless it is null, the pointer must be to so many bytes, as the header says.
#[inline(always)]
unsafe fn buffer(start: *const c_void, len: usize, count: u32, name: &str) -> Result<Buffer> {
    let len = len.saturating_mul(count as usize);
    check_array(start.cast::<u8>(), len, name)?;
    // SAFETY: by the caller's contract.
    Ok(unsafe { Buffer::contiguous(start.cast_mut().cast(), len) })
}

/// A buffer with `count` listed blocks, and their ranges.
///
/// # Safety
/// Unless they are null, the lists must have `count` entries, and the buffer the bytes that they name.
unsafe fn listed(
    start: *const c_void,
    [lens, offsets]: [*const usize; 2],
    count: u32,
    name: &str,
) -> Result<(Buffer, Vec<Range<usize>>)> {
    let count = count as usize;
    // SAFETY: by the caller's contract.
    let (lens, offsets) = unsafe {
        let given = if offsets.is_null() { 0 } else { count };
        (
            const_array(lens, count, "lens")?,
            const_array(offsets, given, "offsets")?,
        )
    };
    let mut end = 0;
    let blocks = Vec::from_iter(lens.iter().enumerate().map(|(index, &len)| {
        // An empty block may have any offset.
        let start = offsets
            .get(index)
            .copied()
            .filter(|_| len != 0)
            .unwrap_or(end);
        end = start.saturating_add(len);
        start..end
    }));
    let extent = blocks.iter().map(|block| block.end).max().unwrap_or(0);
    // SAFETY: by the caller's contract.
    Ok((unsafe { buffer(start, extent, 1, name) }?, blocks))
}

/// The root, and how many blocks this member's buffer of them all has.
fn root_of(comm: &Membership, root: c_int) -> Result<(u32, u32)> {
    let root = rank_of(root)?;
    Ok((root, if root == comm.rank() { comm.size() } else { 0 }))
}

/// The same as `run`, for a reduction. Without a root every member has an output.
///
/// # Safety
/// The pointers must be as the header says.
#[inline(always)]
unsafe fn reduce(
    comm: taglane_comm,
    (input, output, len): (*const c_void, *mut c_void, usize),
    (reduction, root): (*const taglane_reduction, Option<c_int>),
    form: Form<'_>,
    kind: impl FnOnce(Reduction, u32) -> Kind,
) -> c_int {
    call(|objects| {
        let (members, root) = (
            Membership::of(objects, comm.id)?,
            root.map(rank_of).transpose()?,
        );
        let has_output = root.is_none_or(|root| root == members.rank());
        // A shared call is a request even if it blocks.
        let is_blocking = is_blocking(form.0)? && !is_shared(comm.id);
        // SAFETY: by the caller's contract. A copy of a callback's struct is kept for a request.
        unsafe {
            let (input, output) = (
                buffer(input, len, 1, "input")?,
                buffer(output, len, has_output.into(), "output")?,
            );
            let given = taglane_reduction::read(reduction)?;
            let kept = (!is_blocking && given.has_callback()).then(|| Arc::new(given));
            match kind(
                kept.as_deref().unwrap_or(&given).describe()?,
                root.unwrap_or(0),
            ) {
                Kind::Allreduce(it) if is_blocking => Ok(objects
                    .comms
                    .get(comm.id)?
                    .run_allreduce(input, output, it)?),
                kind if is_blocking => Ok(objects
                    .comms
                    .get(comm.id)?
                    .run_collective(Collective::new(kind, input, output))?),
                kind => make(
                    objects,
                    comm,
                    form,
                    kept,
                    Collective::new(kind, input, output),
                ),
            }
        }
    })
}

/// Ends once every member has begun it.
#[unsafe(no_mangle)]
pub extern "C" fn taglane_barrier(
    comm: taglane_comm,
    form: c_int,
    request: Option<&mut taglane_request>,
) -> c_int {
    match form {
        TAGLANE_BLOCKING if !is_shared(comm.id) => {
            call(|objects| Ok(objects.comms.get(comm.id)?.barrier()?))
        }
        _ => run(comm, (form, request), |_| {
            Ok(Collective::new(Kind::Barrier, Buffer::EMPTY, Buffer::EMPTY))
        }),
    }
}

/// Gives every member the `len` bytes that `root` has in `data`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn taglane_broadcast(
    comm: taglane_comm,
    data: *mut c_void,
    len: usize,
    root: c_int,
    form: c_int,
    request: Option<&mut taglane_request>,
) -> c_int {
    run(comm, (form, request), |_| {
        // SAFETY: the caller keeps to the header.
        let data = unsafe { buffer(data, len, 1, "data") }?;
        Ok(Collective::new(Kind::Broadcast(rank_of(root)?), data, data))
    })
}

/// Sets each element of `output` to an operation over all members' elements at that index. Every
/// member gets the same bits, and so does every run with the same ranks on the same hosts.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn taglane_allreduce(
    comm: taglane_comm,
    input: *const c_void,
    output: *mut c_void,
    len: usize,
    reduction: *const taglane_reduction,
    form: c_int,
    request: Option<&mut taglane_request>,
) -> c_int {
    // SAFETY: the caller keeps to the header.
    unsafe {
        reduce(
            comm,
            (input, output, len),
            (reduction, None),
            (form, request),
            |it, _| Kind::Allreduce(it),
        )
    }
}

/// The same, but only `root` has an output.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn taglane_reduce(
    comm: taglane_comm,
    input: *const c_void,
    output: *mut c_void,
    len: usize,
    reduction: *const taglane_reduction,
    root: c_int,
    form: c_int,
    request: Option<&mut taglane_request>,
) -> c_int {
    // SAFETY: the caller keeps to the header.
    unsafe {
        reduce(
            comm,
            (input, output, len),
            (reduction, Some(root)),
            (form, request),
            Kind::Reduce,
        )
    }
}

/// The same, but each member gets the reduction over the ranks up to its own.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn taglane_scan(
    comm: taglane_comm,
    input: *const c_void,
    output: *mut c_void,
    len: usize,
    reduction: *const taglane_reduction,
    form: c_int,
    request: Option<&mut taglane_request>,
) -> c_int {
    // SAFETY: the caller keeps to the header.
    unsafe {
        reduce(
            comm,
            (input, output, len),
            (reduction, None),
            (form, request),
            |it, _| Kind::Scan(it),
        )
    }
}

/// The same, over the ranks below its own. Rank 0's output stays as it is.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn taglane_exclusive_scan(
    comm: taglane_comm,
    input: *const c_void,
    output: *mut c_void,
    len: usize,
    reduction: *const taglane_reduction,
    form: c_int,
    request: Option<&mut taglane_request>,
) -> c_int {
    // SAFETY: the caller keeps to the header.
    unsafe {
        reduce(
            comm,
            (input, output, len),
            (reduction, None),
            (form, request),
            |it, _| Kind::ExclusiveScan(it),
        )
    }
}

/// Fills the `output` of `root` with every member's `len` bytes, in rank order.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn taglane_gather(
    comm: taglane_comm,
    input: *const c_void,
    output: *mut c_void,
    len: usize,
    root: c_int,
    form: c_int,
    request: Option<&mut taglane_request>,
) -> c_int {
    run(comm, (form, request), |comm| {
        let (root, count) = root_of(comm, root)?;
        // SAFETY: the caller keeps to the header.
        let (input, output) = unsafe {
            (
                buffer(input, len, 1, "input")?,
                buffer(output, len, count, "output")?,
            )
        };
        Ok(Collective::new(Kind::Gather(root), input, output))
    })
}

/// The same for inputs of any lengths, which the root lists.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn taglane_gatherv(
    comm: taglane_comm,
    input: *const c_void,
    len: usize,
    output: *mut c_void,
    lens: *const usize,
    offsets: *const usize,
    root: c_int,
    form: c_int,
    request: Option<&mut taglane_request>,
) -> c_int {
    run(comm, (form, request), |comm| {
        let (root, count) = root_of(comm, root)?;
        // SAFETY: the caller keeps to the header.
        let (input, (output, blocks)) = unsafe {
            (
                buffer(input, len, 1, "input")?,
                listed(output, [lens, offsets], count, "output")?,
            )
        };
        Ok(Collective::new(Kind::Gatherv(blocks, root), input, output))
    })
}

/// Gives each member its own `len` bytes of the `input` of `root`, in rank order.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn taglane_scatter(
    comm: taglane_comm,
    input: *const c_void,
    output: *mut c_void,
    len: usize,
    root: c_int,
    form: c_int,
    request: Option<&mut taglane_request>,
) -> c_int {
    run(comm, (form, request), |comm| {
        let (root, count) = root_of(comm, root)?;
        // SAFETY: the caller keeps to the header.
        let (input, output) = unsafe {
            (
                buffer(input, len, count, "input")?,
                buffer(output, len, 1, "output")?,
            )
        };
        Ok(Collective::new(Kind::Scatter(root), input, output))
    })
}

/// The same for blocks of any lengths, which the root lists.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn taglane_scatterv(
    comm: taglane_comm,
    input: *const c_void,
    lens: *const usize,
    offsets: *const usize,
    output: *mut c_void,
    len: usize,
    root: c_int,
    form: c_int,
    request: Option<&mut taglane_request>,
) -> c_int {
    run(comm, (form, request), |comm| {
        let (root, count) = root_of(comm, root)?;
        // SAFETY: the caller keeps to the header.
        let ((input, blocks), output) = unsafe {
            (
                listed(input, [lens, offsets], count, "input")?,
                buffer(output, len, 1, "output")?,
            )
        };
        Ok(Collective::new(Kind::Scatterv(blocks, root), input, output))
    })
}

/// As `taglane_gather`, into every member's `output`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn taglane_allgather(
    comm: taglane_comm,
    input: *const c_void,
    output: *mut c_void,
    len: usize,
    form: c_int,
    request: Option<&mut taglane_request>,
) -> c_int {
    run(comm, (form, request), |comm| {
        let count = comm.size();
        // SAFETY: the caller keeps to the header.
        let (input, output) = unsafe {
            (
                buffer(input, len, 1, "input")?,
                buffer(output, len, count, "output")?,
            )
        };
        Ok(Collective::new(Kind::Allgather, input, output))
    })
}

/// As `taglane_gatherv`, into every member's `output`. All give the same `lens`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn taglane_allgatherv(
    comm: taglane_comm,
    input: *const c_void,
    len: usize,
    output: *mut c_void,
    lens: *const usize,
    offsets: *const usize,
    form: c_int,
    request: Option<&mut taglane_request>,
) -> c_int {
    run(comm, (form, request), |comm| {
        let count = comm.size();
        // SAFETY: the caller keeps to the header.
        let (input, (output, blocks)) = unsafe {
            (
                buffer(input, len, 1, "input")?,
                listed(output, [lens, offsets], count, "output")?,
            )
        };
        Ok(Collective::new(Kind::Allgatherv(blocks), input, output))
    })
}

/// Both buffers have a block of `len` bytes for each member. Block `j` of member `i`'s `input`
/// becomes block `i` of member `j`'s `output`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn taglane_alltoall(
    comm: taglane_comm,
    input: *const c_void,
    output: *mut c_void,
    len: usize,
    form: c_int,
    request: Option<&mut taglane_request>,
) -> c_int {
    run(comm, (form, request), |comm| {
        let count = comm.size();
        // SAFETY: the caller keeps to the header.
        let (input, output) = unsafe {
            (
                buffer(input, len, count, "input")?,
                buffer(output, len, count, "output")?,
            )
        };
        Ok(Collective::new(Kind::Alltoall, input, output))
    })
}

/// The same for blocks of any lengths.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn taglane_alltoallv(
    comm: taglane_comm,
    input: *const c_void,
    input_lens: *const usize,
    input_offsets: *const usize,
    output: *mut c_void,
    output_lens: *const usize,
    output_offsets: *const usize,
    form: c_int,
    request: Option<&mut taglane_request>,
) -> c_int {
    run(comm, (form, request), |comm| {
        let count = comm.size();
        // SAFETY: the caller keeps to the header.
        let ((input, sent), (output, received)) = unsafe {
            (
                listed(input, [input_lens, input_offsets], count, "input")?,
                listed(output, [output_lens, output_offsets], count, "output")?,
            )
        };
        Ok(Collective::new(
            Kind::Alltoallv(sent, received),
            input,
            output,
        ))
    })
}
