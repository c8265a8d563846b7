//! Loops that have warmed up allocate nothing. The allocator that shows it can also refuse.
#![allow(unsafe_code)]

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;

use taglane::{Atomic, HaloMethod, LockMode, Target, Worker};
use taglane_tests::{meet_polling, on_transports};

use crate::halo::small_plan;
use crate::{job, ring};

thread_local! {
    static ALLOCATIONS: Cell<usize> = const { Cell::new(0) };
    static LARGEST: Cell<usize> = const { Cell::new(usize::MAX) };
}

struct Counting;

// SAFETY: every call that is not refused goes on to the system's allocator unchanged.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALLOCATIONS.set(ALLOCATIONS.get() + 1);
        if layout.size() > LARGEST.get() {
            return std::ptr::null_mut();
        }
        // SAFETY: the contract is the caller's own.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        // SAFETY: the contract is the caller's own.
        unsafe { System.dealloc(block, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Counting = Counting;

/// Runs `body` while this rank's table of requests has room for `spare` more, and cannot grow.
pub fn without_requests<T>(worker: &Worker, spare: usize, body: impl FnOnce() -> T) -> T {
    const MOST: usize = 1 << 16;
    let (world, mut requests) = (worker.world(), Vec::with_capacity(MOST));
    LARGEST.set(256 << 10);
    let make = |_| world.recv_init(Vec::<u8>::new(), world.rank(), 0).ok();
    requests.extend((0..MOST).map_while(make));
    assert!(requests.len() < MOST, "the table has not run out");
    requests.truncate(requests.len() - spare);
    let outcome = body();
    LARGEST.set(usize::MAX);
    outcome
}

on_transports!([shm shm_no_cma] job(2) => loops_allocate_nothing = |worker| {
    let (world, (_, _, peer)) = (worker.world(), ring(worker));
    let mut plans = [HaloMethod::Direct, HaloMethod::Packed].map(|m| small_plan(worker, m).0);
    let lane = || world.lane::<u8>(0, 8).to(peer).from(peer);
    let mut lanes = [lane(), lane().receive_storage(vec![0; 16])].map(|l| l.open().unwrap());
    let window = world.allocate_window::<u8>(8).unwrap();
    let mut arrival = window.notification(peer, 0, 1).unwrap();
    let counters = [world.allocate_window(1), world.register_window(vec![0u64])].map(Result::unwrap);
    let mut step = || {
        for counter in &counters {
            let _lock = counter.lock(peer, LockMode::Exclusive).unwrap();
            counter.fetch_and_op(Atomic::Add, 1, Target::new(peer, 0)).unwrap();
            counter.accumulate(Atomic::Add, &[1], Target::new(peer, 0)).unwrap();
        }
        plans.iter_mut().for_each(|plan| plan.exchange(..).unwrap());
        for lane in &mut lanes {
            lane.acquire().unwrap();
            lane.publish(8).unwrap();
            lane.receive().unwrap();
            lane.release().unwrap();
        }
        window.put(&[1u8; 8], Target::new(peer, 0).notify(0)).unwrap();
        arrival.start().unwrap();
        arrival.wait().unwrap();
    };
    // A first sleep or a check on peers may allocate, but only now and then.
    let batches = [(); 10].map(|()| {
        let before = ALLOCATIONS.get();
        (0..20).for_each(|_| step());
        ALLOCATIONS.get() - before
    });
    assert!(batches.contains(&0), "{batches:?}");
    meet_polling(worker);
});
