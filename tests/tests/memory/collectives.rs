//! Collective calls that cannot complete return on every member, whatever the others do next.
//!
//! A rank that has returned waits in `meet`, which makes no call into the library, so a member
//! that still needed it would hang the test.

use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};

use taglane::{Any, Communicator, Error, Grid, Mode, NULL_RANK, Target, Worker};
use taglane_tests::{
    Net, announce, between_processes, fabric, idle, meet, meet_polling, on_every_transport,
    on_transports, poll_until,
};

use crate::{assert_error, job, ring};

type Call = fn(&Communicator) -> taglane::Result<()>;

const CALLS: [(&str, Call); 4] = [
    ("a barrier", |group| group.barrier()),
    ("a duplicate", |group| group.duplicate().map(drop)),
    ("a split", |group| group.split(Some(0), 0).map(drop)),
    ("a window's opening", |group| {
        group.allocate_window::<u8>(8).map(drop)
    }),
];

fn different_calls_fail_on_every_member(worker: &Worker) {
    let world = worker.world();
    for odd in 0..CALLS.len() {
        let (usual, group) = (CALLS[(odd + 1) % CALLS.len()], world.duplicate().unwrap());
        let call = if world.rank() == 1 { CALLS[odd] } else { usual };
        let error = call.1(&group).unwrap_err();
        assert!(matches!(error, Error::Mismatch { .. }), "{error}");
        assert!(
            [usual.0, CALLS[odd].0]
                .iter()
                .all(|name| error.to_string().contains(name))
        );
        assert_eq!(group.barrier(), Err(error));
        meet_polling(worker);
    }
    let window = world.allocate_window::<u8>(8).unwrap();
    match world.rank() {
        1 => assert_error(window.close(), "a fence"),
        _ => assert_error(window.fence(), "a window's close"),
    }
    world.barrier().unwrap();
}

fn a_freed_communicator_fails_the_others_calls(worker: &Worker) {
    let group = worker.world().duplicate().unwrap();
    match group.rank() {
        1 => drop(group),
        _ => assert_error(group.barrier(), "rank 1 has closed"),
    }
    meet_polling(worker);
}

fn a_dropped_window_ends_every_wait_for_its_rank(worker: &Worker) {
    let window = worker.world().allocate_window::<u64>(8).unwrap();
    let rank = worker.world().rank();
    if rank != 0 {
        window
            .put(&[7], Target::new(0, rank as usize).notify(1))
            .unwrap();
        window.flush(0).unwrap();
        if rank == 2 {
            assert_error(window.fence(), "rank 1 has closed");
        }
        drop(window);
        return meet_polling(worker);
    }
    let mut named = window.notification(1, 1, 1).unwrap();
    let mut any = window.notification(Any, 1, 2).unwrap();
    assert_error(window.fence(), "rank 1 has closed");
    named.start().unwrap();
    assert_eq!(named.wait().unwrap().source(), 1);
    named.start().unwrap();
    assert_error(named.wait(), "rank 1 has closed");
    assert_error(window.get(&mut [0], Target::new(1, 0)), "rank 1 has closed");
    any.start().unwrap();
    assert_error(any.wait(), "has closed");
    assert_error(window.close(), "rank 1 has closed");
    meet_polling(worker);
}

fn a_members_own_failure_needs_no_later_call(worker: &Worker) {
    let (world, (rank, left, right)) = (worker.world(), ring(worker));
    let len = if rank == 1 { usize::MAX } else { 8 };
    assert_error(world.allocate_window::<u64>(len), "any memory");
    meet();
    let grid = Grid::new(1, [4, 4], [1, 1]).west_east(left, right);
    let mut builder = world.halo_plan(1, grid).unwrap();
    if rank == 1 {
        assert_error(builder.register(vec![0u8; 1]), "cells");
        drop(builder);
    } else {
        builder.allocate::<u8>().unwrap();
        assert_error(builder.build(), "has closed");
    }
    meet();
}

on_every_transport!(job(3) =>
    different_calls_fail_on_every_member,
    a_freed_communicator_fails_the_others_calls,
    a_dropped_window_ends_every_wait_for_its_rank,
);
on_transports!([shm ucx_tcp ofi_tcp] job(3) => a_members_own_failure_needs_no_later_call);

/// Rank 3 dies while the others are in a call, or go through a loop of them. Rank 1 may stay out.
/// Each survivor announces that it has returned, and then makes no call until it is killed.
fn survive(net: Net, body: impl Fn(&Worker) -> taglane::Result<()>) {
    let rank = |worker: Worker| {
        worker.world().barrier().unwrap();
        assert_error(body(&worker), "is gone");
        announce("returned");
        idle()
    };
    if let Some(mut ranks) = job(4).spawn(net, rank) {
        (0..4).for_each(|rank| ranks.expect(rank, "ready"));
        ranks.kill(3);
        [0, 2]
            .into_iter()
            .for_each(|rank| ranks.expect(rank, "returned"));
    }
}

fn a_death_ends_a_loop_of_calls(net: Net) {
    survive(net, |worker| {
        announce("ready");
        (CALLS.iter().cycle()).try_for_each(|(_, call)| match call(worker.world()) {
            // A member that has failed drops its window, which may be heard of before the death.
            Err(Error::PeerClosed { .. }) => worker.world().barrier(),
            outcome => outcome,
        })
    });
}

fn a_death_ends_a_call_that_a_survivor_never_makes(net: Net) {
    survive(net, |worker| {
        let window = worker.world().register_window(vec![0u8; 8]).unwrap();
        announce("ready");
        match worker.world().rank() {
            0 => window
                .put(&[1], Target::new(1, 0))
                .and_then(|()| window.fence()),
            2 => worker.world().duplicate().map(drop),
            _ => idle(),
        }
    });
}

fn a_death_ends_the_building_of_a_plan(net: Net) {
    survive(net, |worker| {
        let (_, left, right) = ring(worker);
        let grid = Grid::new(1, [4, 4], [1, 1]).west_east(left, right);
        let builder = worker.world().halo_plan(1, grid).unwrap();
        announce("ready");
        match worker.world().rank() {
            0 | 2 => builder.build().map(drop),
            _ => idle(),
        }
    });
}

/// Rank 3 panics. Rank 1 stays out of the call, and rank 0 waits for it first. Rank 2 asks how
/// rank 3 left. On shared memory the ranks have not even connected.
fn a_panic_ends_a_call_that_a_survivor_never_makes(net: Net) {
    let rank = |worker: Worker| {
        let world = worker.world();
        if net.transport != "shm" {
            world.barrier().unwrap();
            // Rank 3 panics only when it owes nobody anything.
            match world.rank() {
                3 => (0..3).for_each(|rank| _ = world.recv(&mut [0u8], rank, 1).unwrap()),
                _ => world.send_in(Mode::Synchronous, &[0u8], 3, 1).unwrap(),
            }
        }
        announce("ready");
        let outcome = match world.rank() {
            0 => world.barrier(),
            1 => idle(),
            2 => world.recv(&mut [0u8], 3, 0).map(drop),
            _ => {
                let fail = move || {
                    let _worker = worker;
                    resume_unwind(Box::new("on purpose"))
                };
                let _ = catch_unwind(AssertUnwindSafe(fail));
                idle()
            }
        };
        match outcome {
            Err(Error::PeerGone {
                rank, departure, ..
            }) => announce(&format!("{rank} {departure:?}")),
            outcome => announce(&format!("{outcome:?}")),
        }
        idle()
    };
    if let Some(ranks) = job(4).spawn(net, rank) {
        (0..4).for_each(|rank| ranks.expect(rank, "ready"));
        ranks.expect(0, "3 Panicked");
        ranks.expect(2, "3 Panicked");
    }
}

between_processes!(
    a_death_ends_a_loop_of_calls
    a_death_ends_a_call_that_a_survivor_never_makes
    a_death_ends_the_building_of_a_plan
    a_panic_ends_a_call_that_a_survivor_never_makes
);

/// Rank 2 learns of the death from a receive, and never enters the barrier. Rank 1 waits for it.
fn a_survivor_that_knows_of_a_death_answers_for_its_call(worker: &Worker) {
    let world = worker.world();
    meet_polling(worker);
    match world.rank() {
        1 => assert_error(world.barrier(), "rank 4 is gone"),
        2 => assert_error(world.recv(&mut [0u8], 4, 0), "rank 4 is gone"),
        4 => fabric().unwrap().kill(4),
        _ => {}
    }
    meet_polling(worker);
}

on_transports!([sim] job(8).with_seeds(2) => a_survivor_that_knows_of_a_death_answers_for_its_call);

fn a_plan_can_be_built_around_a_rank_that_has_left(worker: &Worker) {
    let (world, rank) = (worker.world(), worker.world().rank());
    world.barrier().unwrap();
    if rank == 2 {
        return;
    }
    poll_until(worker, || worker.gone_ranks() == [2]);
    let [west, east] = [[NULL_RANK, 1], [0, NULL_RANK]][rank as usize];
    let grid = Grid::new(1, [4, 4], [1, 1]).west_east(west, east);
    world
        .halo_plan(1, grid)
        .unwrap()
        .build()
        .unwrap()
        .close()
        .unwrap();
}

on_transports!([shm] job(3) => a_plan_can_be_built_around_a_rank_that_has_left);
