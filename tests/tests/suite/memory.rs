//! What a rank spends, in memory and in processor time, and what it does when it runs out.

use std::time::{Duration, Instant};

use taglane::raw::{self, Engine};
use taglane::{Layout, start_all, wait_all};
use taglane_transports::sim::Fabric;

use crate::support::*;
use crate::system::*;

const MIB: isize = 1 << 20;

/// A pool or queue may meet a new peak in any round, so one clean round among a few is the proof
/// that nothing is allocated per message.
#[track_caller]
fn assert_warms_up(what: &str, len: usize, mut step: impl FnMut()) {
    let rounds = [(); 6].map(|()| heap_use(|| (0..40).for_each(|_| step())).allocations);
    assert!(rounds.contains(&0), "{what} of {len} bytes: {rounds:?}");
}

fn warm_loops_allocate_nothing(worker: &Worker) {
    let (world, rank, peer) = pair(worker);
    for len in ONE_OF_EACH {
        let (data, mut buffer) = (pattern(1, len), vec![0u8; len]);
        assert_warms_up("send and recv", len, || {
            for turn in 0..2 {
                match turn == rank {
                    true => world.send(&data, peer, 1).unwrap(),
                    false => _ = world.recv(&mut buffer, peer, 1).unwrap(),
                }
            }
        });
        assert_warms_up("a scope", len, || {
            let exchange = world.scope(|scope| {
                scope.isend(&data, peer, 1)?;
                scope.irecv(&mut buffer, Any, 1).map(drop)
            });
            exchange.unwrap();
        });
        let mut both = [
            world.recv_init(buffer, peer, 1).unwrap(),
            world.send_init(data, peer, 1).unwrap(),
        ];
        assert_warms_up("persistent requests", len, || {
            start_all(&mut both).and_then(|()| wait_all(&both)).unwrap();
        });
        assert_pattern(both[0].buffer().unwrap(), 1);
    }
}

on_transports!([shm shm_no_cma] every_protocol(2) => warm_loops_allocate_nothing);

fn a_strided_message_is_not_staged_whole(worker: &Worker) {
    let (world, _, peer) = pair(worker);
    let halves = Layout::strided(0, 1 << 14, 512, 1024).unwrap();
    let (data, mut buffer) = (vec![7u8; 16 << 20], vec![0u8; 16 << 20]);
    let heap = heap_use(|| {
        let (from, mut into) = (halves.of(&data[..]), halves.of(&mut buffer[..]));
        world.sendrecv(&from, peer, 1, &mut into, peer, 1).unwrap();
    });
    assert!(heap.peak < MIB, "{heap:?}");
    assert_eq!(buffer.iter().filter(|&&byte| byte == 7).count(), 8 << 20);
}

on_transports!([shm] Job::new(2) => a_strided_message_is_not_staged_whole);

/// Rank 0 polls but receives nothing until its senders have stalled, and then takes everything.
fn flood(worker: &Worker, each: u32, budget: usize, constant: usize) {
    let (world, mut message) = (worker.world(), [0u32; 256]);
    if world.rank() != 0 {
        for number in 0..each {
            message[255] = number;
            world.send(&message, 0, 1).unwrap();
        }
        return assert_ne!(worker.counters().total().rendezvous_messages, 0);
    }
    let mut next = vec![0; world.size() as usize];
    // A message that its sender holds back is charged up to a KiB less than one that has arrived.
    let all_are_throttled = || {
        let counters = worker.counters();
        let spared = (counters.unexpected * (128 + 1024)).saturating_sub(counters.unexpected_bytes);
        spared > (world.size() as usize - 2) * 1024
    };
    let mut most = budget + constant;
    let heap = heap_use(|| {
        poll_until(worker, || worker.counters().unexpected_bytes > budget);
        poll_until(worker, all_are_throttled);
        let start = Instant::now();
        assert_eq!(world.probe_timeout(Any, 2, 30 * BRIEF), Err(Error::Timeout));
        // A wait that the machine has stretched to 300 ms is a deadlock, for which the budget grows.
        if start.elapsed() > 90 * BRIEF {
            most += budget;
        }
        for _ in 0..each * (world.size() - 1) {
            let from = world.recv(&mut message, Any, 1).unwrap().source() as usize;
            assert_eq!(message[255], next[from]);
            next[from] += 1;
        }
    });
    let charged = worker.counters().unexpected_bytes_peak;
    println!("budget {budget}, charged {charged}, {heap:?}");
    assert!(charged.max(heap.peak as usize) < most, "{charged} {heap:?}");
}

on_transports!([shm] Job::new(2) =>
    a_million_kibibytes_stay_within_the_budget = |worker| flood(worker, 1_000_000, 64 << 20, 8 << 20));
on_every_transport!(every_protocol(3).with(|settings| settings.unexpected_budget = 256 << 10) =>
    senders_that_outrun_a_polling_receiver_slow_down = |worker| flood(worker, 600, 256 << 10, 2 << 20));

/// Runs `body` for a million messages. If each of them walked the queue, that would be 5 * 10^11
/// steps, which no machine takes within the job's deadline.
fn run_for_a_million(bytes_each: isize, body: impl Fn(i32)) {
    let heap = heap_use(|| body(1_000_000));
    assert!(heap.peak < bytes_each * 1_000_000, "{heap:?}");
}

fn a_million_sends_are_received_last_first(worker: &Worker) {
    let world = worker.world();
    run_for_a_million(640, |count| {
        let numbers: Vec<i64> = (0..count.into()).collect();
        let exchange = world.scope(|scope| {
            for (tag, number) in (0..).zip(numbers.chunks(1)) {
                scope.isend(number, 0, tag)?;
            }
            for tag in [count - 1].into_iter().chain(0..count - 1) {
                let mut number = [0i64];
                world.recv(&mut number, 0, tag)?;
                assert_eq!(number, [tag.into()]);
            }
            Ok(())
        });
        exchange.unwrap();
    });
}

fn pending_receives_match_in_reverse_at_a_flat_cost(worker: &Worker) {
    let world = worker.world();
    run_for_a_million(400, |count| {
        let mut numbers = vec![-1; count as usize];
        let exchange = world.scope(|scope| {
            for (tag, number) in (0..).zip(numbers.chunks_mut(1)) {
                scope.irecv(number, Some(0).filter(|_| tag % 3 != 0), tag)?;
            }
            (0..count)
                .rev()
                .try_for_each(|tag| world.send(&[tag], 0, tag))
        });
        exchange.unwrap();
        assert!(numbers.into_iter().eq(0..count));
    });
}

on_transports!([loopback] Job::new(1) =>
    a_million_sends_are_received_last_first,
    pending_receives_match_in_reverse_at_a_flat_cost,
);

/// A rank that spun or yielded would never have slept, and so would run into the deadline.
fn a_blocked_rank_sleeps_and_seldom_wakes(worker: &Worker) {
    const ENOUGH: u64 = 8;
    let (world, rank, peer) = pair(worker);
    let (own, mut other) = (Sleeper::current(), [0]);
    (world.sendrecv(&[own.0], peer, 2, &mut other, peer, 2)).unwrap();
    let (start, before) = (Instant::now(), own.sleeps());
    if rank == 0 {
        let goals = [own, Sleeper(other[0])].map(|it| (it, it.sleeps() + ENOUGH));
        while goals.iter().any(|(it, goal)| it.sleeps() < *goal) {
            let outcome = world.probe_timeout(peer, 1, Duration::from_secs(1));
            assert_eq!(outcome, Err(Error::Timeout));
        }
        world.send(&pattern(1, 8), peer, 1).unwrap();
    } else {
        expect(world, 1, 8, peer, 1);
    }
    // A slow machine only lengthens a sleep. Each lasts 100 ms, and the first few are shorter.
    // On a device that cannot wake a sleeper they grow, and a second's wait has about 400.
    let shortest = if net().name == "ofi_shm" {
        2000
    } else {
        20_000
    };
    let (sleeps, time) = (own.sleeps() - before, start.elapsed());
    let most = 200 + time.as_micros() as u64 / shortest;
    assert!(sleeps < most, "{sleeps} sleeps in {time:?}");
}

// The models are left out: their devices run on the rank's own processor.
on_transports!([shm sim ucx_tcp ucx_sm ofi_tcp ofi_shm]
    Job::new(2).with_seeds(1).with(|settings| settings.spin = Settings::default().spin) =>
    a_blocked_rank_sleeps_and_seldom_wakes);

fn eight_ranks_burn_no_time_slice_per_message(worker: &Worker) {
    const LAPS: u32 = 500;
    let world = worker.world();
    let (rank, mut token) = (world.rank(), [0u32]);
    stay_on_first_processor();
    let mut costs = Vec::new();
    for lap in 0..LAPS {
        let start = cpu_time();
        if (rank, lap) != (0, 0) {
            world.recv(&mut token, (rank + 7) % 8, 1).unwrap();
        }
        assert_eq!(token, [8 * lap + rank]);
        if (rank, lap) != (7, LAPS - 1) {
            world.send(&[token[0] + 1], (rank + 1) % 8, 1).unwrap();
        }
        costs.push(cpu_time() - start);
    }
    // A rank that kept the one core would burn a time slice, which is over a millisecond, in every
    // lap. A lap takes microseconds, and noise would have to spoil nine in ten.
    costs.sort();
    let cheap = costs[costs.len() / 10];
    assert!(cheap < Duration::from_millis(1), "{cheap:?}");
}

on_transports!([shm] Job::new(8).with(|settings| settings.spin = Settings::default().spin) =>
    eight_ranks_burn_no_time_slice_per_message);

fn idle_rings_leave_the_poll_set_and_wake_again(worker: &Worker) {
    let world = worker.world();
    for round in 0..2 {
        if world.rank() != 0 {
            world.send(&pattern(round, 8), 0, 1).unwrap();
            meet_polling(worker);
            continue;
        }
        (1..7).for_each(|_| _ = expect(world, round, 8, Any, 1));
        poll_until(worker, || worker.counters().polled_rings <= 4);
        assert_eq!(worker.counters().connections, 6);
        meet_polling(worker);
    }
}

on_transports!([shm] Job::new(7) => idle_rings_leave_the_poll_set_and_wake_again);

/// On a network only a sender with many peers of its own offers to be left alone.
fn idle_rings_of_a_crowd_leave_the_poll_set_and_wake_again(worker: &Worker) {
    let world = worker.world();
    let others = || (0..6).filter(|&peer| peer != world.rank());
    for round in 0..2 {
        let sends: Vec<_> = others().map(|to| isend(world, round, 8, to, 1)).collect();
        others().for_each(|from| _ = expect(world, round, 8, from, 1));
        wait_all(&sends).unwrap();
        poll_until(worker, || round == 1 || worker.counters().polled_rings <= 4);
        meet_polling(worker);
    }
}

on_transports!([shm sim ucx_tcp ofi_tcp] Job::new(6).with_seeds(1) =>
    idle_rings_of_a_crowd_leave_the_poll_set_and_wake_again);

/// The heap of rank 0, its share of the fabric included, after an exchange with eight peers.
fn cost_of_eight_peers(size: u32) -> isize {
    let fabric = Fabric::new(1, size);
    let open = |rank| -> Engine {
        let mut settings = Settings::default();
        (settings.ring_size, settings.linger) = (Some(32 << 10), Duration::ZERO);
        sim_engine(&fabric, settings, rank, size)
    };
    let ranks = (1..=8).map(|n| n * (size / 9));
    let peers: Vec<_> = ranks.map(|rank| raw::worker(open(rank)).unwrap()).collect();
    let heap = heap_use(|| {
        let worker = raw::worker(open(0)).unwrap();
        let twin = worker.world();
        for peer in &peers {
            let send = isend(twin, 1, 1000, peer.world().rank(), 1);
            let receive = peer.world().irecv(vec![0u8; 1000], Any, 1).unwrap();
            while send.test().unwrap().is_none() | receive.test().unwrap().is_none() {}
            expect_in(receive, 1, 1000);
        }
        assert_eq!(worker.counters().connections, 8);
    });
    heap.peak
}

#[test]
fn eight_peers_of_a_hundred_thousand_cost_little_for_the_rest() {
    isolated(|| {
        let each = (cost_of_eight_peers(100_000) - cost_of_eight_peers(9)) / (100_000 - 9);
        println!("{each} bytes for each other rank");
        assert!((1..=256).contains(&each));
    });
}
