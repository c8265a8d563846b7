//! Jobs whose ranks share memory in groups, and reach the others over the reordering fabric.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::time::Duration;

use taglane::bootstrap::{Bootstrap, Threads};
use taglane::raw::{self, Endpoint, Engine};
use taglane::reduce::Sum;
use taglane::{Communicator, Settings, Worker};
use taglane_tests::{Job, isolated, on_transports, seeds};
use taglane_transports::sim::Fabric;

use crate::model::{LONG, SHORT, check_bits, check_every_size, check_program, check_segments};
use crate::{assert_error, warm_copy};

/// Runs a rank for each entry of `hosts`, which names its host. Unless `are_named`, the ranks all
/// take themselves to be on one host, although they cannot all share memory. Each message then also
/// waits for its receive.
fn run(hosts: &[u64], (seed, are_named): (u64, bool), body: impl Fn(&Worker) + Sync) {
    let size = hosts.len() as u32;
    let fabric = Fabric::new(seed, size);
    println!("{hosts:?} on {fabric:?}");
    let rank = |mut member: Threads| {
        let (rank, mut settings) = (member.rank(), Settings::default());
        (settings.transports, settings.spin) = (Some(vec!["shm".into()]), Duration::ZERO);
        settings.eager_limit = (!are_named).then_some(0);
        let mut endpoint = Endpoint::open(settings, rank, size).unwrap();
        endpoint.add(fabric.open(endpoint.config()).unwrap());
        if are_named {
            endpoint.set_host(1 + hosts[rank as usize]);
        }
        let mut addresses = member.all_gather(&endpoint.address()).unwrap();
        for peer in (0..size).filter(|&peer| hosts[peer as usize] != hosts[rank as usize]) {
            let network = [("sim", fabric.address(peer))];
            addresses[peer as usize] = endpoint.address_with(network.into_iter());
        }
        let directory = move |peer: u32| Ok(addresses[peer as usize].clone());
        let worker = raw::worker(Engine::new(endpoint, Box::new(directory)).unwrap()).unwrap();
        body(&worker);
        worker.close().unwrap();
    };
    std::thread::scope(|scope| {
        for member in Threads::group(size) {
            // The other ranks' errors would bury the first.
            let rank = AssertUnwindSafe(|| rank(member));
            scope.spawn(|| catch_unwind(rank).unwrap_or_else(|_| std::process::exit(101)));
        }
    });
    assert_eq!(fabric.counts().violations, 0);
}

#[test]
fn short_calls_agree_with_the_model() {
    let placements = [
        [0, 0, 0, 1, 1, 1, 2, 2, 2],
        [0, 1, 2, 0, 1, 2, 0, 1, 0],
        [0, 1, 1, 2, 3, 3, 3, 4, 5],
    ];
    isolated(|| {
        for seed in seeds(3) {
            let hosts = &placements[seed as usize % placements.len()];
            run(hosts, (seed, true), |worker| {
                check_every_size(worker.world(), seed)
            });
        }
    });
}

#[test]
fn long_calls_agree_with_the_model() {
    isolated(|| {
        for seed in seeds(2) {
            let hosts = [[0, 0, 0, 1, 2, 2], [0, 1, 0, 2, 1, 0]][seed as usize % 2];
            run(&hosts, (seed, true), |worker| {
                check_program(worker.world(), seed, LONG);
                check_bits(worker.world(), 5000);
            });
        }
        run(&[0, 0, 1, 1], (0, true), |worker| {
            check_segments(worker.world(), 0)
        });
    });
}

/// A relay takes its hosts, and a leader its members, in windows of 32.
#[test]
fn relays_among_more_than_a_window_agree_with_the_model() {
    let many_hosts = Vec::from_iter((0..34u64).map(|rank| rank % 33));
    let many_members = Vec::from_iter((0..35u64).map(|rank| rank / 33));
    isolated(|| {
        for (hosts, seed) in [&many_hosts, &many_members].into_iter().zip(seeds(2)) {
            run(hosts, (seed, true), |worker| {
                check_program(worker.world(), seed, &[1, 300])
            });
        }
    });
}

/// The first host's trees have two levels, and the job has more ranks than a window of receives.
#[test]
fn a_crowded_host_agrees_with_the_model() {
    let hosts = Vec::from_iter((0..34u64).map(|rank| rank / 27));
    isolated(|| {
        for seed in seeds(1) {
            run(&hosts, (seed, true), |worker| {
                check_program(worker.world(), seed, &SHORT[..6]);
                let host = worker.world().split_by_host().unwrap();
                check_program(&host, seed, &[1, 19, 100, 400]);
                check_bits(&host, 2);
            });
        }
    });
}

#[test]
fn ranks_that_cannot_map_their_board_use_messages() {
    isolated(|| {
        run(&[0, 0, 1, 0], (0, false), |worker| {
            check_program(worker.world(), 0, SHORT);
            check_program(worker.world(), 1, &LONG[..4]);
        })
    });
}

fn sent(worker: &Worker, transport: &str) -> u64 {
    let counters = worker.counters();
    let found = counters
        .transports
        .iter()
        .find(|(name, _)| *name == transport);
    found.map_or(0, |(_, traffic)| {
        traffic.eager_messages + traffic.rendezvous_messages
    })
}

#[test]
fn only_leaders_send_and_a_split_finds_the_hosts() {
    let hosts = [0, 1, 0, 1, 1, 0, 2];
    isolated(|| {
        run(&hosts, (0, true), |worker| {
            let (world, rank) = (warm_copy(worker.world()), worker.world().rank());
            let host = world.split_by_host().unwrap();
            let neighbours = (0..7).filter(|&other| hosts[other as usize] == hosts[rank as usize]);
            assert!(neighbours.eq((0..host.size()).map(|rank| host.job_rank(rank))));

            let calls = || {
                world.barrier().unwrap();
                world.broadcast(&mut [1u8; 5000], 0).unwrap();
                world.allreduce(&mut [1.0; 1000], Sum).unwrap();
                world.reduce(&mut [1], Sum, 1).unwrap();
                world.gather(&[1], &mut [0; 7], 0).unwrap();
                world.scatter(&[1; 7], &mut [0], 6).unwrap();
                world.allgather(&[1], &mut [0; 7]).unwrap();
                world.alltoall(&[1; 7], &mut [0; 7]).unwrap();
            };
            calls();
            let before = ["shm", "sim"].map(|name| sent(worker, name));
            calls();
            assert_eq!(sent(worker, "shm"), before[0]);
            assert_eq!(sent(worker, "sim") > before[1], host.rank() == 0);

            let (long, counts) = ([1u8; 7 * 2000], [2000; 7]);
            let (mut all, mut one) = (long, [0; 2000]);
            world.gather(&one, &mut all, 0).unwrap();
            world.gatherv(&one, &mut all, &counts, 1).unwrap();
            world.scatter(&long, &mut one, 6).unwrap();
            world.scatterv(&long, &mut one, &counts, 0).unwrap();
            world.alltoall(&long, &mut all).unwrap();
            world.alltoallv(&long, &mut all, &counts, &counts).unwrap();
            assert_eq!(sent(worker, "sim") > before[1], host.rank() == 0);
        })
    });
}

/// Blocks that fill a leader's batch exactly or pass it, beside short and empty ones. No send is
/// buffered.
fn relay_blocks_of_several_batches(worker: &Worker) {
    let (world, rank) = (worker.world(), worker.world().rank() as usize);
    let lengths = [(512 << 10) + 1, 0, 3, 512 << 10, 0, 300_000, 40];
    let count = |from: usize, to: usize| lengths[(2 * from + to) % lengths.len()];
    let block = |from: usize, to: usize| {
        let mut bytes = vec![0; count(from, to)];
        fastrand::Rng::with_seed((5 * from + to) as u64).fill(&mut bytes);
        bytes
    };
    let sent = Vec::from_iter((0..5).map(|to| block(rank, to)));
    let expected = Vec::from_iter((0..5).map(|from| block(from, rank)));
    let [sent_counts, counts] =
        [&sent, &expected].map(|it| Vec::from_iter(it.iter().map(Vec::len)));
    let mut output = vec![0; counts.iter().sum()];
    (world.alltoallv(&sent.concat(), &mut output, &sent_counts, &counts)).unwrap();
    assert!(output == expected.concat());
}

on_transports!([sim] Job::new(5).with_hosts(2).with_seeds(1).with(|it| it.eager_limit = Some(0)) =>
    relays_need_no_send_buffered = |worker| {
        relay_blocks_of_several_batches(worker);
        check_program(worker.world(), 0, &SHORT[8..]);
    }
);

/// Ranks 1 and 3 lead no host, and rank 1 counts wrongly.
#[test]
fn leaders_find_counts_that_differ() {
    let exchange = |group: &Communicator, counts: [usize; 4]| {
        let counts = if group.rank() == 1 { counts } else { [2; 4] };
        group.alltoallv(&[0u8; 8], &mut [0; 9], &[2; 4], &counts)
    };
    isolated(|| {
        run(&[0, 0, 1, 1], (0, true), |worker| {
            let fails = |words: &str, call: &dyn Fn(&Communicator) -> taglane::Result<()>| {
                let group = worker.world().duplicate().unwrap();
                assert_error(call(&group).and_then(|()| group.barrier()), words);
                worker.world().barrier().unwrap();
            };
            let words = "sends 8 bytes in 4 blocks where the host of rank 0 counts 6 bytes in 3";
            fails(words, &|group| exchange(group, [2, 2, 2, 0]));
            fails("other ranks or lengths", &|group| {
                exchange(group, [2, 2, 1, 3])
            });
            fails("sends 2 bytes where rank 1 counts 3", &|group| {
                exchange(group, [3, 2, 2, 2])
            });
            fails(
                "in a gatherv (root 1), the host of rank 2 sends 2 bytes",
                &|group| group.gatherv(&[0u8], &mut [0; 2], &[1, 1, 0, 0], 1),
            );
        })
    });
}

/// A rank has room for few wide boards, so the last of these communicators reduce by messages.
#[test]
fn the_bits_do_not_depend_on_boards_and_boards_are_given_back() {
    isolated(|| {
        run(&[0; 4], (0, true), |worker| {
            let mut all_bits = Vec::new();
            let mut uses_board = |group: &Communicator| {
                check_bits(group, 2000);
                let before = sent(worker, "shm");
                all_bits.push(check_bits(group, 2000));
                sent(worker, "shm") == before
            };
            let copies = || Vec::from_iter((0..10).map(|_| worker.world().duplicate().unwrap()));
            for _ in 0..2 {
                let (copies, mut expected) = (copies(), [true; 10]);
                expected[8..].fill(false);
                assert_eq!(Vec::from_iter(copies.iter().map(&mut uses_board)), expected);
                drop(copies);
                worker.world().barrier().unwrap();
            }
            assert!(all_bits.iter().all(|bits| *bits == all_bits[0]));
        })
    });
}
