//! Memory that a long message leaves or reaches in one copy.

use std::alloc::Layout;
use std::ffi::{c_int, c_void};

use taglane::Error;
use taglane::raw::{Allocations, heap};

use crate::arguments::required;
use crate::error::invalid;
use crate::handles::taglane_worker;
use crate::objects::{call, guard};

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

/// Frees what `taglane_allocate` gave, on any thread. No request may still use it. NULL is ignored,
/// and any other address is `TAGLANE_ERROR_INVALID`.
#[unsafe(no_mangle)]
pub extern "C" fn taglane_deallocate(memory: *mut c_void) -> c_int {
    guard(
        || match memory.is_null() || ALLOCATIONS.free(memory.addr()) {
            true => Ok(()),
            false => Err(invalid!(
                "{memory:p} did not come from taglane_allocate, or was freed already"
            )),
        },
    )
}
