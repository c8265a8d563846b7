//! The operations, requests and buffers of collective calls.
#![allow(unsafe_code)]

use std::ptr::NonNull;
use std::sync::Arc;

use taglane::raw::{self, Buffer, Bytes, Collective, Number, Operation, Operator, Packer, Space};
use taglane::reduce::{And, Max, Min, Or, Ordered, Product, Sum, Xor};
use taglane::{Error, Worker, start_all, wait_all};
use taglane_tests::{Job, meet, meet_polling, on_transports, poll_until};

use crate::warm_copy;

fn built_in_operations(worker: &Worker) {
    let (world, rank) = (worker.world(), worker.world().rank() as usize);
    macro_rules! check {
        ($operation:expr, $terms:expr, $expected:expr) => {
            let mut data = [$terms[rank]];
            world.allreduce(&mut data, $operation).unwrap();
            assert_eq!(data, [$expected], "{:?} of {:?}", $operation, $terms);
        };
    }
    macro_rules! integers {
        ($($type:ty)+) => {$(
            let (terms, most) = ([6, 3, 10 as $type], <$type>::MAX);
            check!(Sum, [most, 2, 1], <$type>::MIN + 2);
            check!(Product, [most, 2, 1], most.wrapping_mul(2));
            check!(Min, [1, <$type>::MIN, most], <$type>::MIN);
            check!(Max, [1, <$type>::MIN, most], most);
            check!(And, terms, 2);
            check!(Or, terms, 15);
            check!(Xor, [6, 3, 9 as $type], 12);
        )+};
    }
    macro_rules! floats {
        ($($type:ty)+) => {$(
            check!(Sum, [0.5, 2.0, -8.0 as $type], -5.5);
            check!(Product, [0.5, 2.0, -8.0 as $type], -8.0);
            check!(Min, [<$type>::NAN, 2.0, -8.0], -8.0);
            check!(Max, [0.5, -2.0, <$type>::NAN], 0.5);
        )+};
    }
    integers!(i8 u8 i16 u16 i32 u32 i64 u64 isize usize);
    floats!(f32 f64);
}

/// Rank 0 starts its barrier last, so no member's may complete before that.
fn a_barrier_waits_for_every_member(worker: &Worker) {
    let group = warm_copy(worker.world());
    let mut barriers = [group.barrier_init().unwrap(), group.barrier_init().unwrap()];
    for _ in 0..2 {
        if group.rank() != 0 {
            start_all(&mut barriers).unwrap();
            barriers[0].cancel();
        }
        meet_polling(worker);
        assert_eq!(barriers[0].is_active(), group.rank() != 0);
        meet_polling(worker);
        match group.rank() {
            0 => start_all(&mut barriers).unwrap(),
            _ => assert_eq!(barriers[1].start(), Err(Error::Active)),
        }
        wait_all(&barriers).unwrap();
    }
}

/// Each rank starts calls on two communicators in an order of its own, and awaits them together.
fn calls_on_two_communicators_overlap_as_futures(worker: &Worker) {
    let (rank, copies) = (
        worker.world().rank() as usize,
        [(); 2].map(|()| warm_copy(worker.world())),
    );
    let [first, second] = [rank % 2, 1 - rank % 2].map(|index| {
        copies[index]
            .iallreduce(vec![index as u64 + 1; 20_000], Sum)
            .unwrap()
    });
    let runtime = tokio::runtime::Builder::new_current_thread()
        .build()
        .unwrap();
    let sums = runtime.block_on(async { tokio::join!(first.into_future(), second.into_future()) });
    assert_eq!(sums.0.unwrap().0, vec![3 * (rank as u64 % 2 + 1); 20_000]);
    assert_eq!(sums.1.unwrap().0, vec![3 * (2 - rank as u64 % 2); 20_000]);
}

/// Rank 1 drops its request and its communicator before the others have begun.
fn a_dropped_call_goes_on_and_then_frees_its_closure(worker: &Worker) {
    let (group, alive) = (worker.world().duplicate().unwrap(), Arc::new(10));
    let digits = || {
        let base = Arc::clone(&alive);
        Ordered(move |a: [u64; 2], b: [u64; 2]| {
            [a[0] * u64::pow(*base, b[1] as u32) + b[0], a[1] + b[1]]
        })
    };
    let mut data = [[u64::from(group.rank()) + 1, 1]];
    drop(group.allreduce_init(data.to_vec(), digits()).unwrap());
    assert!(group.ireduce(data.to_vec(), digits(), 3).is_err());
    let group = match group.rank() {
        1 => group
            .iallreduce(data.to_vec(), digits())
            .map(|_| drop(group))
            .ok()
            .and(None),
        _ => Some(group),
    };
    // The context is still in use, so this must get another.
    let later = worker
        .world()
        .split(Some(worker.world().rank() % 2), 0)
        .unwrap()
        .unwrap();
    later.duplicate().unwrap().barrier().unwrap();
    if let Some(group) = group {
        group.allreduce(&mut data, digits()).unwrap();
        assert_eq!(data, [[123, 3]]);
    }
    poll_until(worker, || Arc::strong_count(&alive) == 1);
    meet_polling(worker);
}

/// Every other byte.
struct Gaps;

impl Packer for Gaps {
    unsafe fn pack(&self, base: *mut u8, offset: usize, mut to: Space<'_>) {
        for index in offset..offset + to.len() {
            // SAFETY: the buffer has two bytes for each that is packed.
            to.put(unsafe { Bytes::new(base.add(2 * index), 1) });
        }
    }

    unsafe fn unpack(&self, base: *mut u8, offset: usize, from: Bytes<'_>) {
        for index in 0..from.len() {
            // SAFETY: as above.
            unsafe { *base.add(2 * (offset + index)) = *from.as_ptr().add(index) };
        }
    }
}

/// What a front for MPI needs: gaps on some members only, separate buffers, and blocks anywhere.
fn buffers_may_have_gaps_or_be_one(worker: &Worker) {
    let (world, rank) = (worker.world(), worker.world().rank() as u8);
    let lend = |bytes: &mut [u8], has_gaps: bool| {
        let (base, gaps): (_, &dyn Packer) = (bytes.as_mut_ptr(), &Gaps);
        // SAFETY: each array outlives the one blocking call that has it.
        unsafe {
            match has_gaps {
                true => Buffer::packed(base, bytes.len() / 2, NonNull::from(gaps)),
                false => Buffer::contiguous(base, bytes.len()),
            }
        }
    };
    let run = |operation, input, output| {
        world
            .run_collective(Collective::new(operation, input, output))
            .unwrap()
    };
    let sum = raw::Reduction::built_in(Operator::Sum, Number::U8).unwrap();

    let (mut input, mut output) = ([rank, 9, 10 * rank, 9], [7; 4]);
    let len = if rank == 1 { 2 } else { 4 };
    run(
        Operation::Allreduce(sum),
        lend(&mut input, true),
        lend(&mut output[..len], rank != 1),
    );
    assert_eq!(
        output,
        if rank == 1 {
            [3, 30, 7, 7]
        } else {
            [3, 7, 30, 7]
        }
    );
    assert_eq!(input, [rank, 9, 10 * rank, 9]);

    let mut blocks = [0, 1, 2].map(|to| 10 * rank + to);
    let both = lend(&mut blocks, false);
    run(Operation::Alltoall, both, both);
    assert_eq!(blocks, [0, 10, 20].map(|from| from + rank));

    let (places, mut all) = ([vec![0..1, 1..2, 2..3], vec![4..5, 2..3, 0..1]], [7; 5]);
    let places = places[usize::from(rank == 0)].clone();
    run(
        Operation::Allgatherv(places),
        lend(&mut [rank], false),
        lend(&mut all, false),
    );
    assert_eq!(
        all,
        if rank == 0 {
            [2, 7, 1, 7, 0]
        } else {
            [0, 1, 2, 7, 7]
        }
    );
}

/// The root posts far more than a board holds, and sleeps until its readers have made room.
fn a_root_that_runs_ahead_loses_nothing(worker: &Worker) {
    let group = warm_copy(worker.world());
    meet();
    for number in 0..300u32 {
        let mut data =
            vec![if group.rank() == 2 { number } else { u32::MAX }; 1 + number as usize % 3 * 50];
        group.broadcast(&mut data, 2).unwrap();
        assert!(data.iter().all(|&found| found == number));
    }
}

on_transports!([shm sim] Job::new(3).with_seeds(1) => all_forms_work = |worker| {
    built_in_operations(worker);
    a_barrier_waits_for_every_member(worker);
    calls_on_two_communicators_overlap_as_futures(worker);
    a_dropped_call_goes_on_and_then_frees_its_closure(worker);
    buffers_may_have_gaps_or_be_one(worker);
    meet_polling(worker);
    a_root_that_runs_ahead_loses_nothing(worker);
});
