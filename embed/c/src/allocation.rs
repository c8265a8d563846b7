//! Memory that the library gives out: that which peers can map, and that of received messages.

use std::alloc::Layout;
use std::ffi::{c_int, c_void};

use taglane::raw::{Allocations, heap};
use taglane::{Error, Status};

use crate::arguments::{duration_of, filter_of, required, source_of};
use crate::error::{Fault, Result, invalid};
use crate::handles::{taglane_comm, taglane_message, taglane_worker};
use crate::objects::{Objects, call, guard};
use crate::shared;
use crate::status::{describe, taglane_status};
use crate::table::is_shared;

/// A message that is over the limit of `taglane_recv_alloc` stays in its queue, for another receive.
pub const TAGLANE_KEEP_LONGER: c_int = 0;
/// It is dropped, so that a loop of such receives goes on. Its sender completes as usual.
pub const TAGLANE_DROP_LONGER: c_int = 1;

/// Sets `*memory` to `len` bytes of your own and returns zero, or else returns an error of its own.
/// It is asked for an empty message too, and may then leave NULL. It cannot call into the library.
/// It must return: no exception or `longjmp` may leave it. For a shared communicator it runs under the
/// worker's lock, so it must take no lock that another thread holds while it calls the library.
pub type taglane_allocator = Option<
    unsafe extern "C" fn(context: *mut c_void, len: usize, memory: *mut *mut c_void) -> c_int,
>;

/// The status of one message, and its bytes or why they are not given.
type Whole = (Status, taglane::Result<Vec<u8>>);

/// Those of all threads and workers.
static ALLOCATIONS: Allocations = Allocations::new();

/// Gives `len` bytes, as `malloc` does, that the other ranks of this host can map. A message over
/// the eager limit that is sent from any part of them, or received into one, moves between those
/// ranks in one plain copy. If they cannot be shared they are private, and work like any other
/// buffer. They last until `taglane_deallocate`, even past the worker.
#[unsafe(no_mangle)]
pub extern "C" fn taglane_allocate(
    worker: taglane_worker,
    len: usize,
    memory: Option<&mut *mut c_void>,
) -> c_int {
    call(|objects| {
        let memory = required(memory, "memory")?;
        *memory = std::ptr::null_mut();
        let heap = heap(&objects.workers.get(worker.id)?.worker);
        let base = (Layout::array::<u8>(len).ok())
            .and_then(|layout| ALLOCATIONS.allocate(heap.as_ref(), layout))
            .ok_or_else(|| Error::Exhausted(format!("no memory for {len} bytes")))?;
        *memory = base.as_ptr().cast();
        Ok(())
    })
}

#[cold]
fn unknown(memory: *const c_void) -> Fault {
    invalid!("{memory:p} did not come from the library, or was freed already")
}

/// Tells whether the other ranks of this host can map what `taglane_allocate` gave.
#[unsafe(no_mangle)]
pub extern "C" fn taglane_allocation_is_shared(
    memory: *const c_void,
    is_shared: Option<&mut c_int>,
) -> c_int {
    guard(|| {
        let found = ALLOCATIONS.is_shared(memory.addr());
        *required(is_shared, "is_shared")? = found.ok_or_else(|| unknown(memory))?.into();
        Ok(())
    })
}

/// Runs a receive, whose status is set even if the message that it found has failed.
fn reporting(
    status: Option<&mut taglane_status>,
    receive: impl FnOnce(&mut Objects, &mut Status) -> Result,
) -> c_int {
    let mut found = Status::EMPTY;
    let code = call(|objects| receive(objects, &mut found));
    if let Some(status) = status {
        *status = describe(found, code);
    }
    code
}

/// Hands the message that `receive` finds to the caller.
fn give(
    data: Option<&mut *mut c_void>,
    status: Option<&mut taglane_status>,
    receive: impl FnOnce(&mut Objects) -> Result<Whole>,
) -> c_int {
    reporting(status, |objects, found| {
        let data = required(data, "data")?;
        *data = std::ptr::null_mut();
        let bytes;
        (*found, bytes) = receive(objects)?;
        if let Some(base) = ALLOCATIONS.adopt(bytes?) {
            *data = base.as_ptr().cast();
        }
        Ok(())
    })
}

/// Waits for a message, and takes it unless `reserve` refuses its length.
fn recv_whole(
    objects: &Objects,
    comm: taglane_comm,
    (from, tag): (c_int, c_int),
    (limit, if_longer): (usize, c_int),
    timeout_ns: i64,
    reserve: &mut dyn FnMut(usize) -> taglane::Result<()>,
) -> Result<Whole> {
    if !matches!(if_longer, TAGLANE_KEEP_LONGER | TAGLANE_DROP_LONGER) {
        return Err(invalid!(
            "`if_longer` is {if_longer}, and no TAGLANE_*_LONGER"
        ));
    }
    let limit = (limit, if_longer == TAGLANE_DROP_LONGER);
    let (wanted, timeout) = ((source_of(from)?, filter_of(tag)), duration_of(timeout_ns)?);
    Ok(match is_shared(comm.id) {
        true => (shared::comm(comm.id)?.0).recv_whole(wanted, limit, timeout, reserve),
        false => (objects.comms.get(comm.id)?).recv_whole(wanted, limit, timeout, reserve),
    }?)
}

/// Receives a message of up to `limit` bytes into new memory, which is aligned as by `malloc` and
/// lasts until `taglane_deallocate`. `*data` is NULL for an empty message, and after an error. A
/// longer one is `TAGLANE_ERROR_TOO_LONG`, and `if_longer` says what becomes of it.
///
/// A message is taken only by the call that returns it, so a timeout loses none and reorders none.
/// After an error that concerns one message the status describes that, and further ones may follow.
/// After any other its source is `TAGLANE_NULL_RANK`, as when no sender is left.
#[unsafe(no_mangle)]
pub extern "C" fn taglane_recv_alloc(
    comm: taglane_comm,
    limit: usize,
    from: c_int,
    tag: c_int,
    if_longer: c_int,
    timeout_ns: i64,
    data: Option<&mut *mut c_void>,
    status: Option<&mut taglane_status>,
) -> c_int {
    give(data, status, |objects| {
        let (wanted, limit) = ((from, tag), (limit, if_longer));
        recv_whole(objects, comm, wanted, limit, timeout_ns, &mut |_| Ok(()))
    })
}

/// As `taglane_recv_alloc`, into memory from `allocator`, such as a vector's. That is called at most
/// once, on this thread, when all of the message is here. If it fails, the error is
/// `TAGLANE_ERROR_EXHAUSTED` and the message stays in its queue. What it gave is yours to free, even
/// after an error.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn taglane_recv_alloc_with(
    comm: taglane_comm,
    limit: usize,
    from: c_int,
    tag: c_int,
    if_longer: c_int,
    timeout_ns: i64,
    allocator: taglane_allocator,
    context: *mut c_void,
    status: Option<&mut taglane_status>,
) -> c_int {
    reporting(status, |objects, found| {
        let (allocator, mut memory) = (required(allocator, "allocator")?, std::ptr::null_mut());
        // SAFETY: the caller keeps to the header.
        let mut reserve = |len| match unsafe { allocator(context, len, &mut memory) } {
            0 if len == 0 || !memory.is_null() => Ok(()),
            _ => Err(Error::Exhausted(format!(
                "no memory for a message of {len} bytes, which stays in its queue"
            ))),
        };
        let (wanted, limit) = ((from, tag), (limit, if_longer));
        let bytes;
        (*found, bytes) = recv_whole(objects, comm, wanted, limit, timeout_ns, &mut reserve)?;
        let bytes = bytes?;
        if !bytes.is_empty() {
            // SAFETY: the allocator has given this many bytes, which are not the library's.
            unsafe { std::ptr::copy_nonoverlapping(bytes.as_ptr(), memory.cast(), bytes.len()) };
        }
        Ok(())
    })
}

/// As `taglane_mrecv`, into new memory like that of `taglane_recv_alloc`. If the receive cannot
/// begin, the message goes back to its queue.
#[unsafe(no_mangle)]
pub extern "C" fn taglane_mrecv_alloc(
    message: Option<&mut taglane_message>,
    data: Option<&mut *mut c_void>,
    status: Option<&mut taglane_status>,
) -> c_int {
    give(data, status, |objects| {
        let id = &mut required(message, "message")?.id;
        if is_shared(*id) {
            let (message, _) = shared::objects().messages.take(id)?;
            return Ok((message.status(), message.recv_vec()));
        }
        let message = objects.messages.take(id)?;
        Ok((message.status(), message.recv_vec()))
    })
}

/// Frees what `taglane_allocate` or a receive that allocates gave, on any thread. No request may
/// still use it. NULL is ignored, and any other address is `TAGLANE_ERROR_INVALID`.
#[unsafe(no_mangle)]
pub extern "C" fn taglane_deallocate(memory: *mut c_void) -> c_int {
    guard(
        || match memory.is_null() || ALLOCATIONS.free(memory.addr()) {
            true => Ok(()),
            false => Err(unknown(memory)),
        },
    )
}
