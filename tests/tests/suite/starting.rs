//! Joining a job, and leaving it.

use std::thread;

use taglane::bootstrap::{Bootstrap, Threads};

use crate::support::*;

/// Gives what each of three ranks makes of its attempt to join, with its own settings.
fn join<T: Send>(
    change: impl Fn(u32, &mut Settings) + Sync,
    then: impl Fn(taglane::Result<Worker>) -> T + Sync,
) -> Vec<T> {
    let rank = |mut member: Threads| {
        let mut settings = Settings::default();
        change(member.rank(), &mut settings);
        then(Worker::new(&mut member, settings))
    };
    thread::scope(|scope| {
        let start = |member| scope.spawn(|| rank(member));
        let ranks: Vec<_> = Threads::group(3).into_iter().map(start).collect();
        ranks.into_iter().map(|rank| rank.join().unwrap()).collect()
    })
}

#[test]
fn a_rank_that_cannot_start_fails_every_rank() {
    let missing_library = |settings: &mut Settings| {
        settings.transports = Some(vec!["ucx".into()]);
        let options = &mut settings.driver_options;
        options.insert("TAGLANE_UCX_LIB".into(), "/nowhere/libucp.so".into());
    };
    let cases: [(fn(&mut Settings), _); 3] = [
        (
            |settings| settings.ring_size = Some(16 << 10),
            "TAGLANE_RING_SIZE one value",
        ),
        (|settings| settings.ring_size = Some(1000), "a power of two"),
        (missing_library, "/nowhere/libucp.so"),
    ];
    isolated(|| {
        for (change, words) in cases {
            let on_one = |rank, settings: &mut _| (rank == 1).then(|| change(settings));
            join(
                |rank, s| _ = on_one(rank, s),
                |joined| assert_says(joined, words),
            );
        }
    });
}

#[test]
fn a_rank_that_never_joins_fails_the_others() {
    isolated(|| {
        let mut first = Threads::group(2).swap_remove(0);
        assert_says(Worker::new(&mut first, Settings::default()), "rank 1");
    });
}

#[test]
fn ranks_may_differ_in_eager_limit_and_budget() {
    let differ = |rank: u32, settings: &mut Settings| {
        settings.eager_limit = Some([0, 1000, 1 << 20][rank as usize]);
        settings.unexpected_budget = [1 << 20, 0, 1000][rank as usize];
    };
    isolated(|| {
        join(differ, |worker| {
            let worker = worker.unwrap();
            let world = worker.world();
            for len in ONE_OF_EACH {
                let sends = [0, 1, 2].map(|to| isend(world, 1, len, to, 0));
                (0..3).for_each(|from| _ = expect(world, 1, len, from, 0));
                taglane::wait_all(&sends).unwrap();
            }
        });
    });
}

#[test]
fn an_unreachable_peer_is_an_error_that_lists_what_was_tried() {
    let cut_off = |rank, settings: &mut Settings| {
        settings.transports = Some(["shm".into()][..usize::from(rank != 2)].to_vec());
    };
    isolated(|| {
        join(cut_off, |worker| {
            let worker = worker.unwrap();
            let world = worker.world();
            if world.rank() == 2 {
                return assert_says(world.send(&[1u8], 0, 0), "no transport is open");
            }
            let words = "rank 2 is unreachable: shm: it is not open on that rank";
            assert_says(world.send(&[1u8], 2, 0), words);
            assert_says(world.recv(&mut [1u8], 2, 0), words);
            world.send(&pattern(1, 8), 1 - world.rank(), 0).unwrap();
            expect(world, 1, 8, Any, 0);
        });
    });
}

#[test]
fn wildcards_span_two_transports_in_one_job() {
    let mixed = |network: Net| {
        move |rank, settings: &mut Settings| {
            network.select(settings);
            if rank != 2 {
                settings
                    .transports
                    .as_mut()
                    .unwrap()
                    .insert(0, "shm".into());
            }
        }
    };
    let gather = |worker: taglane::Result<Worker>| {
        let worker = worker.unwrap();
        let (world, mut next) = (worker.world(), [0; 3]);
        for len in ONE_OF_EACH.into_iter().filter(|_| world.rank() != 0) {
            world.send(&pattern(1, len), 0, 0).unwrap();
        }
        for _ in (0..8).filter(|_| world.rank() == 0) {
            let message = world.mprobe(Any, Any).unwrap();
            let index = &mut next[message.status().source() as usize];
            assert!(message.recv_vec::<u8>().unwrap() == pattern(1, ONE_OF_EACH[*index]));
            *index += 1;
        }
        let transports = worker.counters().transports.into_iter();
        let received = transports.map(|(name, traffic)| (name, traffic.received_messages));
        received.collect::<Vec<_>>()
    };
    for network in ["ucx_tcp", "ofi_tcp"].map(Net::named) {
        let child = Isolated {
            env: network.env(),
            ..Isolated::default()
        };
        child.run(|| {
            let expected = [("self", 0), ("shm", 4), (network.transport, 4)];
            assert_eq!(join(mixed(network), gather)[0], expected);
        });
    }
}

#[test]
fn a_closed_worker_refuses_everything() {
    let use_after_close = |worker: taglane::Result<Worker>| {
        let worker = worker.unwrap();
        let world = worker.world().clone();
        let (rank, right) = (world.rank(), (world.rank() + 1) % 3);
        let posted = world.irecv(vec![0u8], rank, 1).unwrap();
        let mut persistent = world.send_init(vec![0u8], right, 1).unwrap();
        world.send(&[1u8], rank, 2).unwrap();
        let message = world.mprobe(rank, 2).unwrap();
        world.barrier().unwrap();
        worker.close().unwrap();
        for _ in 0..20 {
            let errors = [
                posted.test().err(),
                persistent.start().err(),
                world.send(&NOTHING, rank, 1).err(),
                world.send(&NOTHING, right, 1).err(),
                world.recv(&mut [0u8], right, 1).err(),
                world.iprobe(Any, Any).err(),
                world.duplicate().err(),
            ];
            assert_eq!(errors, [const { Some(Error::Closed) }; 7]);
            thread::sleep(BRIEF);
        }
        assert_eq!(message.recv(&mut [0u8]), Err(Error::Closed));
    };
    isolated(|| drop(join(|_, _| {}, use_after_close)));
}

#[test]
fn closing_gives_up_on_a_rank_that_never_receives() {
    let barrier = std::sync::Barrier::new(3);
    let impatient = |_, settings: &mut Settings| settings.linger = 10 * BRIEF;
    let rank = |worker: taglane::Result<Worker>| {
        let worker = worker.unwrap();
        let world = worker.world().clone();
        if world.rank() == 0 {
            drop((isend(&world, 1, LONG, 1, 0), world));
            assert_says(
                worker.close(),
                "1 messages not delivered, some of them to rank 1",
            );
            drop(vec![0xaau8; LONG]);
            barrier.wait();
            return;
        }
        if world.rank() == 1 {
            // It has the key of the buffer, but no longer the right to read it.
            let message = world.mprobe(0, 0);
            barrier.wait();
            assert_gone(message.and_then(|message| message.recv_vec::<u8>()), 0);
        } else {
            barrier.wait();
        }
    };
    isolated(|| drop(join(impatient, rank)));
}

/// Starts, exchanges and shuts down at different times, with sends queued and receives left over.
fn come_and_go(net: Net, rounds: u64) {
    let child = Isolated {
        env: net.env(),
        ..Isolated::default()
    };
    let round = |round: u64, worker: &Worker| {
        let (world, rank, peer) = pair(worker);
        let skew = fastrand::Rng::with_seed(2 * round + u64::from(rank)).u64(..200);
        let lengths = [8, 1000, 20_000, 40_000];
        world.irecv(vec![0u8; 8], Any, 9).unwrap().detach();
        thread::sleep(std::time::Duration::from_micros(skew));
        for len in lengths {
            match u64::from(rank) == round % 2 {
                true => isend(world, round, len, peer, 1).detach(),
                false => _ = expect(world, round, len, peer, 1),
            }
        }
    };
    child.run(|| {
        for seed in 0..rounds {
            every_protocol(2).run_here(net, seed, &|worker| round(seed, worker));
        }
    });
}

#[test]
fn thousands_of_jobs_start_and_shut_down() {
    come_and_go(Net::named("shm"), 1500);
    come_and_go(Net::named("sim"), 500);
}

#[test]
fn jobs_start_and_shut_down_on_every_network() {
    let networks = "ucx_tcp ucx_as_rdma ucx_sm ucx_sm_put ofi_tcp ofi_shm utofu_model ugni_model";
    for name in networks.split(' ') {
        come_and_go(Net::named(name), 10);
    }
}

/// The closing rank refuses more messages than the ring has room to say, while it waits for
/// another rank.
fn refusing_a_flood_does_not_delay_closing(worker: &Worker) {
    let world = worker.world();
    world.barrier().unwrap();
    meet_polling(worker);
    match world.rank() {
        0 => isend(world, 1, LONG, 2, 0).detach(),
        1 => {
            let send = |_| world.isend_in(Mode::Synchronous, vec![0u8], 0, 0);
            let sends: Vec<_> = (0..2000).flat_map(send).collect();
            assert_gone(taglane::wait_all(&sends).and(world.probe(0, 0)), 0);
        }
        _ => {
            thread::sleep(20 * BRIEF);
            expect(world, 1, LONG, 0, 0);
        }
    }
}

on_transports!([shm sim] every_protocol(3).with(|s| s.linger *= 100) =>
    refusing_a_flood_does_not_delay_closing);
