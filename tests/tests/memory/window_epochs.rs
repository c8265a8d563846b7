//! Atomics under contention, locks, epochs, attached regions, and the mistakes that each refuses.
#![allow(unsafe_code)]

#[path = "../../../pml/examples/hash_table.rs"]
#[allow(dead_code)]
mod hash_table;

use std::mem::forget;

use taglane::LockMode::{Exclusive, Shared};
use taglane::{Atomic, AtomicRoute, Layout, Target, Window, Worker};
use taglane_tests::{
    Net, fabric, meet, meet_polling, on_every_transport, on_transports, poll_until,
    wait_to_be_killed,
};

use crate::{assert_error, job, ring};

fn read<const N: usize>(window: &Window<u64>, offset: usize) -> [u64; N] {
    let mut values = [0; N];
    window.read(offset, &mut values).unwrap();
    values
}

/// Every rank draws numbers from one counter, and marks each in a table with another atomic.
fn a_counter_comes_out_exact(worker: &Worker, draws: u64) -> AtomicRoute {
    let (world, (rank, ..)) = (worker.world(), ring(worker));
    let total = draws * u64::from(world.size());
    let window = world.allocate_window::<u64>(2 + total as usize).unwrap();
    for _ in 0..draws {
        let number = (window.fetch_and_op(Atomic::Add, 1, Target::new(1, 0))).unwrap();
        let mark = Target::new(1, 2 + number as usize);
        window.accumulate(Atomic::Add, &[1], mark).unwrap();
        // Many devices lack this, so it is a loop of compare-and-swap there.
        (window.accumulate(Atomic::Max, &[number], Target::new(1, 1))).unwrap();
    }
    window.fence().unwrap();
    if rank == 1 {
        assert_eq!(read(&window, 0), [total, total - 1]);
        assert!((0..total as usize).all(|number| read(&window, 2 + number) == [1]));
    }
    let route = window.atomic_route();
    window.close().unwrap();
    route
}

on_transports!([sim ucx_tcp ucx_as_rdma ofi_tcp ofi_atomics utofu_model ugni_model]
    job(8).with_seeds(4).with_hosts(2) =>
    eight_ranks_on_two_hosts_count_exactly = |worker| {
        let route = a_counter_comes_out_exact(worker, 25);
        assert_ne!(route, AtomicRoute::Mapped);
        if let Some(fabric) = fabric().map(|fabric| fabric.settings()) {
            let is_able = fabric.capabilities.atomics.is_universal() && !fabric.deny_registered;
            assert!(fabric.registration_limit < 8 || is_able == (route == AtomicRoute::Device));
        } else if std::env::var_os("TAGLANE_UCX_LIB").is_none() {
            // A newer UCX than the system's may offer no atomics.
            let is_able = !["ucx_tcp", "ofi_tcp"].contains(&taglane_tests::net().name);
            assert_eq!(route == AtomicRoute::Device, is_able);
        }
    }
);

on_transports!([sim] job(2).with_seeds(3).with(|settings| settings.device_atomics = false) =>
    a_setting_turns_the_devices_atomics_off = |worker| {
        assert_eq!(a_counter_comes_out_exact(worker, 5), AtomicRoute::Messages);
    }
);

/// Writers raise two words by plain gets and puts, and readers never see them differ.
fn a_lock_excludes(worker: &Worker, window: &Window<u64>) {
    const ROUNDS: u64 = 6;
    let (at, mut pair) = (Target::new(0, 0), [0; 2]);
    for _ in 0..ROUNDS {
        let lock = window.lock(0, Exclusive).unwrap();
        window.get(&mut pair, at).unwrap();
        window.put(&[pair[0] + 1], at).unwrap();
        window.flush(0).unwrap();
        std::thread::yield_now();
        window.put(&[pair[1] + 1], Target::new(0, 1)).unwrap();
        lock.unlock().unwrap();
        let _all = window.lock_all().unwrap();
        window.get(&mut pair, at).unwrap();
        assert_eq!(pair[0], pair[1]);
    }
    window.fence().unwrap();
    window.get(&mut pair, at).unwrap();
    assert_eq!(pair, [ROUNDS * u64::from(worker.world().size()); 2]);
    window.fence().unwrap();
}

/// Readers take the lock again and again until they see what a writer has put.
fn readers_share_and_let_a_writer_in(worker: &Worker, window: &Window<u64>) {
    let (at, mut flag) = (Target::new(1, 0), [0]);
    let shared = window.lock(1, Shared).unwrap();
    meet_polling(worker);
    drop(shared);
    while flag == [0] {
        let is_writer = ring(worker).0 == 0;
        let _lock = window
            .lock(1, if is_writer { Exclusive } else { Shared })
            .unwrap();
        if is_writer {
            window.put(&[1], at).unwrap();
            window.flush(1).unwrap();
        }
        window.get(&mut flag, at).unwrap();
    }
    window.fence().unwrap();
}

fn accesses_outside_an_epoch_are_refused(worker: &Worker, window: &Window<u64>) {
    let (rank, left, right) = ring(worker);
    let refused = |rank| {
        let at = Target::new(rank, 3);
        assert_error(window.put(&[9], at), "outside any epoch");
        assert_error(window.get(&mut [9], at), "outside any epoch");
        assert_error(window.fetch_and_op(Atomic::Add, 9, at), "outside any epoch");
    };
    let lock = window.lock(right, Shared).unwrap();
    refused(left);
    assert_error(window.lock(right, Exclusive), "already");
    assert_error(window.lock_all(), "while it holds a lock");
    assert_error(window.lock(7, Shared), "not in a communicator");
    window.fence().unwrap();
    refused(left);
    drop(lock);
    refused(right);

    assert_error(window.post(&[left, left]), "twice");
    assert_error(window.start(&[7]), "not in a communicator");
    let exposure = window.post(&[left]).unwrap();
    assert_error(window.post(&[]), "posted already");
    let access = window.start(&[right]).unwrap();
    assert_error(window.start(&[]), "already");
    refused(left);
    window.put(&[rank.into()], Target::new(right, 2)).unwrap();
    assert!(!exposure.test());
    meet_polling(worker);
    drop(access);
    refused(right);
    poll_until(worker, || exposure.test());
    exposure.wait().unwrap();
    assert_eq!(read(window, 2), [left.into(), 0]);
    window.fence().unwrap();
}

fn layouts_and_atomics_notify_and_stay_inside(worker: &Worker, window: &Window<u64>) {
    let (_, left, right) = ring(worker);
    let (ends, at) = (Layout::strided(0, 2, 1, 3).unwrap(), |at| {
        Target::new(right, at)
    });
    assert_error(window.put(&[1, 2], ends.at(at(5))), "outside");
    assert_error(
        window.put(&[1, 2, 3], ends.at(at(4))),
        "the target's layout",
    );
    assert_error(window.accumulate(Atomic::Add, &[1; 5], at(4)), "outside");
    let mut group = window.group().unwrap();
    assert_eq!(group.put(vec![1; 5], at(4)).unwrap_err().buffer, [1; 5]);
    group.put(vec![6, 7], ends.at(at(4).notify(1))).unwrap();
    drop(group);
    (window.accumulate(Atomic::Add, &[5], at(5).notify(2))).unwrap();
    let mut arrival = window.notification(left, taglane::Any, 1).unwrap();
    for expected in [(1, 4, 16), (2, 5, 8)] {
        arrival.start().unwrap();
        let status = arrival.wait().unwrap();
        assert_eq!((status.tag(), status.offset(), status.len()), expected);
    }
    assert_eq!(read(window, 4), [6, 5, 0, 7]);
    window.fence().unwrap();
}

/// Only the group's second request tells the targets' origin that its accesses have landed.
fn a_groups_remote_request_covers_every_target(worker: &Worker) {
    let (world, (rank, ..)) = (worker.world(), ring(worker));
    let window = world.allocate_window::<u64>(3 * 400).unwrap();
    let mut group = window.group().unwrap();
    for to in 0..3 {
        let at = |offset| Target::new(to, 400 * rank as usize + offset);
        group.put(vec![1; 2], at(0)).unwrap();
        group.put(vec![1; 298], at(2)).unwrap();
        group
            .accumulate(Atomic::Add, vec![1; 100], at(300))
            .unwrap();
    }
    group.into_requests().1.wait().unwrap();
    meet_polling(worker);
    assert_eq!(read(&window, 0), [1; 1200]);
    window.close().unwrap();
}

fn only_attached_regions_are_reached(worker: &Worker) {
    let (world, (_, left, right)) = (worker.world(), ring(worker));
    let window = world.dynamic_window::<u64>().unwrap();
    let attach = |len| {
        let (own, mut theirs) = (window.attach(vec![0; len]).unwrap(), [0]);
        world
            .sendrecv(&[own], left, 0, &mut theirs, right, 0)
            .unwrap();
        (own, theirs[0])
    };
    let refused = |offset, len| {
        let outcome = window.put(&vec![9; len], Target::new(right, offset));
        assert_error(outcome, "has attached");
    };
    let kept = attach(300);
    for len in [4, 2000, 4] {
        let (own, theirs) = attach(len);
        for (offset, len) in [(0, 1), (theirs - 1, 2), (theirs + 1, len), (usize::MAX, 1)] {
            refused(offset, len);
        }
        (window.put(&vec![1; len - 1], Target::new(right, theirs))).unwrap();
        (window.accumulate(Atomic::Add, &[1], Target::new(right, kept.1))).unwrap();
        window.flush(right).unwrap();
        meet_polling(worker);
        assert_eq!(read(&window, own + len - 2), [1, 0]);
        assert_error(window.read(own + len - 1, &mut [0; 2]), "has attached");
        let back = window.detach(own).unwrap().into_vec();
        assert_eq!(back.iter().sum::<u64>(), len as u64 - 1);
        assert_error(window.detach(own), "no region");
        meet_polling(worker);
        refused(theirs, 1);
    }
    assert_eq!(read(&window, kept.0), [3]);
    window.close().unwrap();
}

/// The others add to a region until they are refused. Each addition that was accepted has landed.
fn a_detach_may_race_with_accesses(worker: &Worker) {
    let (world, (rank, ..)) = (worker.world(), ring(worker));
    let window = world.dynamic_window::<u64>().unwrap();
    let (offset, mut count) = (window.attach(vec![0; 3]).unwrap(), [0]);
    world.barrier().unwrap();
    if rank == 0 {
        let load = |at| window.fetch_and_op(Atomic::Read, 0, Target::new(0, offset + at));
        poll_until(worker, || load(1) != Ok(0) && load(2) != Ok(0));
        let counts = window.detach(offset).unwrap().into_vec();
        for origin in 1..3 {
            world.recv(&mut count, origin, 0).unwrap();
            assert_eq!(count[0], counts[origin as usize]);
        }
    } else {
        let add = || window.accumulate(Atomic::Add, &[1], Target::new(0, offset + rank as usize));
        poll_until(worker, || add().map(|()| count[0] += 1).is_err());
        assert_error(add(), "has attached");
        world.send(&count, 0, 0).unwrap();
    }
    window.close().unwrap();
}

/// A flag that follows its data with no flush is never seen first.
fn one_ranks_atomics_keep_their_order(worker: &Worker) {
    let (_, _, right) = ring(worker);
    let window = worker.world().allocate_window::<u64>(41).unwrap();
    for _ in 0..5 {
        (window.accumulate(Atomic::Add, &[1; 40], Target::new(right, 1))).unwrap();
        (window.accumulate(Atomic::Add, &[1], Target::new(right, 0))).unwrap();
    }
    let (own, mut flag, mut data) = (worker.world().rank(), 0, [0; 40]);
    while flag < 5 {
        flag = (window.fetch_and_op(Atomic::Read, 0, Target::new(own, 0))).unwrap();
        (window.get_accumulate(Atomic::Read, &mut data, Target::new(own, 1))).unwrap();
        assert!(data.iter().all(|&value| value >= flag));
        std::thread::yield_now();
    }
    window.close().unwrap();
}

fn a_holder_that_drops_the_window_fails_its_waiters(worker: &Worker, window: Window<u64>) {
    if ring(worker).0 == 1 {
        forget(window.lock(0, Shared).unwrap());
        meet_polling(worker);
        drop(window);
        meet_polling(worker);
    } else {
        meet_polling(worker);
        assert_error(window.lock(0, Exclusive), "rank 1 has closed");
        assert_error(window.start(&[1]), "rank 1 has closed");
        meet_polling(worker);
    }
}

fn all_of_them(worker: &Worker) {
    let world = worker.world();
    a_counter_comes_out_exact(worker, 20);
    hash_table::count_keys(world, 24).unwrap();
    a_groups_remote_request_covers_every_target(worker);
    one_ranks_atomics_keep_their_order(worker);
    only_attached_regions_are_reached(worker);
    a_detach_may_race_with_accesses(worker);
    for window in [world.register_window(vec![0; 8]), world.allocate_window(8)] {
        let window = window.unwrap();
        assert_error(
            window.attach(vec![1]).map_err(Into::into),
            "only a dynamic window",
        );
        a_lock_excludes(worker, &window);
        readers_share_and_let_a_writer_in(worker, &window);
        accesses_outside_an_epoch_are_refused(worker, &window);
        layouts_and_atomics_notify_and_stay_inside(worker, &window);
        a_holder_that_drops_the_window_fails_its_waiters(worker, window);
    }
    meet_polling(worker);
}

on_every_transport!(job(3).with_seeds(4) => atomics_locks_and_epochs = all_of_them);

on_transports!([shm] job(3) => a_mapped_target_makes_no_call = |worker| {
    let (world, (rank, ..)) = (worker.world(), ring(worker));
    let window = world.allocate_window::<u64>(2).unwrap();
    let registered = world.register_window(vec![0u64]).unwrap();
    let routes = [&window, &registered].map(Window::atomic_route);
    assert_eq!(routes, [AtomicRoute::Mapped, AtomicRoute::Messages]);
    assert_eq!(registered.ptr_of(2).unwrap().is_some(), rank == 2);
    assert_error(window.ptr_of(3), "not in a communicator");
    let theirs = window.ptr_of(2).unwrap().unwrap();
    meet_polling(worker);
    for _ in (0..200).filter(|_| rank != 2) {
        window.fetch_and_op(Atomic::Add, 1, Target::new(2, 0)).unwrap();
    }
    for _ in (0..200).filter(|_| rank != 2) {
        let _locks = [&window, &registered].map(|window| window.lock(2, Exclusive).unwrap());
        // SAFETY: the element is inside the window, and the lock keeps the other rank out.
        unsafe { *theirs.add(1) += 1 };
    }
    meet();
    assert!(rank != 2 || read(&window, 0) == [400, 400]);
    meet_polling(worker);
});

/// Rank 1 dies with one lock held and another released.
fn lose_a_holder(worker: &Worker, die: impl FnOnce()) {
    let (world, (rank, ..)) = (worker.world(), ring(worker));
    let window = world.allocate_window::<u64>(1).unwrap();
    if rank == 1 {
        drop(window.lock(2, Exclusive).unwrap());
        forget(window.lock(0, Exclusive).unwrap());
    }
    let exposure = (rank != 1).then(|| window.post(&[1, 2 - rank]).unwrap());
    world.barrier().unwrap();
    let Some(exposure) = exposure else {
        for other in [0, 2] {
            world.recv(&mut [0u8; 0], other, 0).unwrap();
        }
        return die();
    };
    // It may die before this completes.
    let _ = world.send(&[0u8; 0], 1, 0);
    let (gone, other) = ("rank 1 is gone", 2 - rank);
    assert_error(window.lock(0, Shared), gone);
    assert_error(window.lock(1, Shared), gone);
    assert_error(
        window.fetch_and_op(Atomic::Add, 1, Target::new(1, 0)),
        "rank 1",
    );
    assert_error(window.start(&[1, other]), gone);
    let first = if rank == 0 { gone } else { "could not start" };
    assert_error(exposure.wait(), first);
    let meet = || {
        world
            .sendrecv(&[0u8; 0], other, 1, &mut [0u8; 0], other, 1)
            .unwrap()
    };
    meet();
    for _ in 0..20 {
        let _lock = window.lock(2, Exclusive).unwrap();
        let mut count = [0];
        window.get(&mut count, Target::new(2, 0)).unwrap();
        window.put(&[count[0] + 1], Target::new(2, 0)).unwrap();
    }
    meet();
    assert!(rank != 2 || read(&window, 0) == [40]);
}

#[test]
fn a_holders_death_fails_only_the_waiters_for_its_lock() {
    for net in ["shm", "ucx_tcp", "ofi_tcp"] {
        let body = |worker: Worker| {
            lose_a_holder(&worker, || wait_to_be_killed());
        };
        if let Some(mut ranks) = job(3).spawn(Net::named(net), body) {
            ranks.expect(1, "ready");
            ranks.kill(1);
            ranks.finish(&[1]);
        }
    }
}

on_transports!([sim] job(3).with_seeds(3) => a_holder_is_cut_off = |worker| {
    lose_a_holder(worker, || fabric().unwrap().kill(1));
});
