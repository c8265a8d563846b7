//! Flow control may slow a program, and never stop it.

use std::time::Duration;

use taglane::wait_all;

use crate::support::*;

const BUDGET: usize = 1 << 20;

fn tight(ranks: u32) -> Job {
    let job = Job::new(ranks).with_seeds(2);
    job.with(|settings| {
        (settings.unexpected_budget, settings.eager_limit) = (BUDGET, Some(8 << 10))
    })
}

fn rendezvous_messages(worker: &Worker) -> u64 {
    worker.counters().total().rendezvous_messages
}

fn a_message_is_charged_about_its_size(worker: &Worker) {
    let world = worker.world();
    (0..100).for_each(|stamp| world.send(&pattern(stamp, 2100), 0, 1).unwrap());
    poll_until(worker, || worker.counters().unexpected == 100);
    assert!((210_000..250_000).contains(&worker.counters().unexpected_bytes));
}

on_transports!([loopback] Job::new(1) => a_message_is_charged_about_its_size);

/// Each rank sends twice `BUDGET` to the next before it receives anything.
fn sends_that_wait_for_each_other_get_through(worker: &Worker) {
    let world = worker.world();
    let (rank, size) = (world.rank(), world.size());
    let count = 2 * BUDGET as u64 / 4000;
    (0..count).for_each(|stamp| {
        world
            .send(&pattern(stamp, 4000), (rank + 1) % size, 1)
            .unwrap()
    });
    (0..count).for_each(|stamp| _ = expect(world, stamp, 4000, (rank + size - 1) % size, 1));
    assert_eq!(worker.counters().unexpected_bytes, 0);
}

fn small_rings(ranks: u32) -> Job {
    tight(ranks).with(|settings| settings.ring_size = Some(16 << 10))
}

on_every_transport!(small_rings(2) => sends_that_wait_for_each_other_get_through);

/// This budget must grow at least four times. That takes a few seconds if the ranks find that they
/// are in a deadlock, and ten seconds each time if they do not.
fn far_too_tight() -> Job {
    let job = small_rings(3).with_deadline(Duration::from_secs(39));
    job.with(|settings| settings.unexpected_budget = BUDGET / 16)
}

on_transports!([shm ucx_tcp] far_too_tight() =>
    so_do_sends_round_a_ring = sends_that_wait_for_each_other_get_through);

fn a_receive_behind_a_flood_gets_through(worker: &Worker) {
    let (world, rank, peer) = pair(worker);
    if rank == 0 {
        (0..30_000).for_each(|stamp| world.send(&pattern(stamp, 8), peer, 1).unwrap());
        return world.send(&pattern(1, 8), peer, 2).unwrap();
    }
    expect(world, 1, 8, Any, 2);
    (0..30_000).for_each(|stamp| _ = expect(world, stamp, 8, peer, 1));
}

on_transports!([shm] tight(2) => a_receive_behind_a_flood_gets_through);

/// Rank 1 starts more sends than rank 0 has budget for, and rank 0 sees them all.
fn flood(worker: &Worker) -> Vec<Request<Vec<u8>>> {
    let world = worker.world();
    let mut sends = Vec::new();
    match world.rank() {
        0 => poll_until(worker, || worker.counters().unexpected == 1000),
        1 => {
            for stamp in 0..1000 {
                sends.push(isend(world, stamp, 4000, 0, 1));
                (0..3).for_each(|_| _ = worker.progress());
            }
        }
        _ => {}
    }
    meet_polling(worker);
    sends
}

fn drain(worker: &Worker, stamps: std::ops::Range<u64>) {
    if worker.world().rank() == 0 {
        stamps.for_each(|stamp| _ = expect(worker.world(), stamp, 4000, 1, 1));
    }
}

fn a_flood_throttles_only_its_sender(worker: &Worker) {
    let (world, sends) = (worker.world(), flood(worker));
    for stamp in 0..2000 {
        match world.rank() {
            0 => _ = expect(world, stamp, 100, 2, 2),
            2 => world.send(&pattern(stamp, 100), 0, 2).unwrap(),
            _ => {}
        }
        // A rank that ran far ahead of its receiver would be a flood itself.
        match (world.rank(), stamp % 40) {
            (0, 39) => world.send(&NOTHING, 2, 3).unwrap(),
            (2, 39) => _ = expect(world, 0, 0, 0, 3),
            _ => {}
        }
    }
    assert_eq!(rendezvous_messages(worker) != 0, world.rank() == 1);
    drain(worker, 0..1000);
    wait_all(&sends).unwrap();
}

on_transports!([shm] small_rings(3) => a_flood_throttles_only_its_sender);

fn a_throttle_ends_when_the_receiver_has_drained(worker: &Worker) {
    let (world, sends) = (worker.world(), flood(worker));
    // The last hundred fit the budget, so their sends complete with no receive.
    drain(worker, 0..900);
    if world.rank() == 1 {
        wait_all(&sends).unwrap();
    }
    meet_polling(worker);
    drain(worker, 900..1000);
    meet_polling(worker);
    if world.rank() == 0 {
        expect(world, 2, 100, 1, 3);
        expect(world, 1, 100, 1, 2);
        return;
    }
    let before = rendezvous_messages(worker);
    world.send(&pattern(1, 100), 0, 2).unwrap();
    world.send(&pattern(2, 100), 0, 3).unwrap();
    assert!(before != 0 && rendezvous_messages(worker) == before);
}

on_transports!([shm shm_no_cma sim ucx_tcp ofi_tcp] small_rings(2) =>
    a_throttle_ends_when_the_receiver_has_drained);

/// A rank that polls and waits for nothing is only slow.
fn a_slow_receiver_stays_within_its_budget(worker: &Worker) {
    let sends = flood(worker);
    let until = std::time::Instant::now() + Duration::from_secs(1);
    poll_until(worker, || std::time::Instant::now() > until);
    assert!(worker.counters().unexpected_bytes_peak < BUDGET + BUDGET / 2);
    meet_polling(worker);
    drain(worker, 0..1000);
    wait_all(&sends).unwrap();
}

on_transports!([shm] small_rings(2) => a_slow_receiver_stays_within_its_budget);

/// Rank 0 is blocked and nothing moves, but rank 2 is only computing.
fn a_wait_for_a_slow_rank_stays_within_the_budget(worker: &Worker) {
    let (world, sends) = (worker.world(), flood(worker));
    match world.rank() {
        0 => _ = expect(world, 1, 8, 2, 2),
        1 => wait_all(&sends).unwrap(),
        _ => {
            std::thread::sleep(Duration::from_secs(2));
            world.send(&pattern(1, 8), 0, 2).unwrap();
        }
    }
    assert!(worker.counters().unexpected_bytes_peak < BUDGET + BUDGET / 2);
    drain(worker, 0..1000);
}

on_transports!([shm] small_rings(3) => a_wait_for_a_slow_rank_stays_within_the_budget);

/// No inquiry follows rank 0's wait, and rank 2, which could end it, is not throttled.
fn a_wildcard_behind_a_flood_gets_through_beside_a_third_rank(worker: &Worker) {
    let (world, count) = (worker.world(), (BUDGET + BUDGET / 4) as u64 / 4000);
    if world.rank() == 0 {
        expect(world, 1, 8, Any, 2);
        drain(worker, 0..count);
    } else if world.rank() == 1 {
        (0..count).for_each(|stamp| world.send(&pattern(stamp, 4000), 0, 1).unwrap());
        world.send(&pattern(1, 8), 0, 2).unwrap();
    }
    world.barrier().unwrap();
}

on_transports!([shm] small_rings(3) => a_wildcard_behind_a_flood_gets_through_beside_a_third_rank);
