//! The memory of `MPI_Alloc_mem`. It does not depend on the engine, so it outlives `MPI_Finalize`.
#![allow(unsafe_code)]

use std::alloc::Layout;
use std::ptr::NonNull;

use taglane::raw::Allocations;

use crate::rank::Rank;

static ALLOCATIONS: Allocations = Allocations::new();

#[unsafe(no_mangle)]
extern "C" fn tl_allocate(rank: Option<&Rank>, len: usize, align: usize) -> Option<NonNull<u8>> {
    let heap = rank.and_then(|rank| rank.with(|state| state.engine.heap()));
    let layout = Layout::from_size_align(len, align.checked_next_power_of_two()?).ok()?;
    ALLOCATIONS.allocate(heap.as_ref(), layout)
}

#[unsafe(no_mangle)]
extern "C" fn tl_deallocate(memory: *mut u8) {
    ALLOCATIONS.free(memory.addr());
}
