//! Ranks that die, leave, fork or write nonsense.

use std::process::Command;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;
use std::{fs, thread};

use fastrand::Rng;
use taglane::{Target, Window, wait_all};

use crate::support::*;
use crate::system::*;

fn mortal(ranks: u32) -> Job {
    every_protocol(ranks).with(|settings| settings.peer_timeout = Duration::from_secs(3))
}

/// Rank 2 is killed with one message whole, one begun and one announced.
fn a_death_fails_what_depends_on_it_and_nothing_else(net: Net) -> Option<()> {
    let rank = |worker: Worker| {
        let world = worker.world();
        world.barrier().unwrap();
        if world.rank() == 2 {
            world.send(&pattern(1, 1000), 0, 1).unwrap();
            let _sends = [isend(world, 2, LONG, 0, 2), isend(world, 3, 30_000, 0, 3)];
            wait_to_be_killed();
        } else if world.rank() == 1 {
            assert_gone(world.barrier(), 2);
            expect(world, 4, 8, 0, 4);
            return world.send(&pattern(5, LONG), 0, 5).unwrap();
        }
        let wildcard = world.irecv(vec![0u8; LONG], Any, 5).unwrap();
        let doomed = [
            world.irecv(vec![0u8; 8], 2, 9).unwrap(),
            isend(world, 0, LONG, 2, 9),
            world.isend_in(Mode::Synchronous, vec![0u8], 2, 9).unwrap(),
        ];
        announce("waiting");
        doomed
            .iter()
            .for_each(|each| _ = assert_gone(each.wait(), 2));
        announce("noticed");
        expect(world, 1, 1000, 2, 1);
        assert_gone(world.recv(&mut vec![0u8; LONG], 2, 2), 2);
        assert_gone(world.send(&NOTHING, 2, 1), 2);
        assert_gone(world.probe(2, 1), 2);
        assert_gone(world.barrier(), 2);
        assert_eq!(worker.gone_ranks(), [2]);
        assert_eq!(wildcard.wait_timeout(80 * BRIEF), Err(Error::Timeout));
        world.send(&pattern(4, 8), 1, 4).unwrap();
        expect_in(wildcard, 5, LONG);
        let deserted = world.recv(&mut [0u8], Any, 9);
        assert!(matches!(deserted, Err(Error::PeerGone { .. })));
    };
    // Shared memory needs no timeout to notice a death, so there it gets one past the deadline.
    let job = match net.transport {
        "shm" => mortal(3).with(|settings| settings.peer_timeout = Duration::from_secs(3600)),
        _ => mortal(3),
    };
    let mut job = job.spawn(net, rank)?;
    job.expect(2, "ready");
    job.expect(0, "waiting");
    job.kill(2);
    job.expect(0, "noticed");
    job.finish(&[2]);
    Some(())
}

between_processes!(a_death_fails_what_depends_on_it_and_nothing_else:
    shm shm_no_cma ucx_tcp ucx_tcp_put ucx_sm ofi_tcp ofi_shm utofu_model ugni_model);

fn a_sender_is_killed_after_its_first_fragment(net: Net) -> Option<()> {
    let rank = |worker: Worker| {
        let (world, rank, peer) = pair(&worker);
        world.barrier().unwrap();
        if rank == 1 {
            pause("met");
            let _send = isend(world, 1, 32 << 10, peer, 1);
            wait_to_be_killed();
        }
        // It reads nothing, and so returns no credit, until the sender has stopped.
        let receive = world.irecv(vec![0u8; 32 << 10], Any, Any).unwrap();
        pause("posted");
        poll_until(&worker, || worker.counters().posted == 0);
        announce("matched");
        let failure = receive.finish().unwrap_err();
        assert_pattern(&failure.buffer[..1000], 1);
        assert_gone(Err::<(), _>(failure), 1);
    };
    let mut job = mortal(2).spawn(net, rank)?;
    job.expect(0, "posted");
    job.expect(1, "met");
    job.resume(1);
    job.expect(1, "ready");
    job.resume(0);
    job.expect(0, "matched");
    job.kill(1);
    job.finish(&[1]);
    Some(())
}

between_processes!(a_sender_is_killed_after_its_first_fragment: shm_no_cma ucx_tcp ofi_tcp);

fn what_a_rank_sent_before_it_left_is_delivered(worker: &Worker) {
    let (world, rank, peer) = pair(worker);
    let lengths = [8, 1000, 20_000, 0];
    if rank == 0 {
        return lengths
            .into_iter()
            .for_each(|len| isend(world, 1, len, peer, 1).detach());
    }
    poll_until(worker, || worker.gone_ranks() == [0]);
    lengths
        .into_iter()
        .for_each(|len| _ = expect(world, 1, len, Any, Any));
    assert!(assert_gone(world.recv(&mut [0u8], peer, 1), 0).contains("shut down"));
    assert_gone(world.recv(&mut [0u8], Any, 1), 0);
}

on_every_transport!(every_protocol(2) => what_a_rank_sent_before_it_left_is_delivered);

#[test]
fn a_process_exits_before_its_receiver_makes_any_call() {
    let rank = |worker: Worker| {
        let (world, rank, peer) = pair(&worker);
        if rank == 0 {
            return world.send(&pattern(1, 1000), peer, 1).unwrap();
        }
        pause("joined");
        expect(world, 1, 1000, peer, 1);
        assert_gone(world.probe(peer, 1), 0);
    };
    if let Some(mut job) = Job::new(2).spawn(Net::named("shm"), rank) {
        job.wait(0);
        job.resume(1);
        job.finish(&[]);
    }
}

fn a_fork_disturbs_nothing_and_keeps_no_rank_alive(net: Net) -> Option<()> {
    // Rust's runtime has its own handlers for SIGSEGV and SIGBUS.
    let handlers = signal_handlers();
    let rank = |worker: Worker| {
        let world = worker.world().clone();
        let (rank, peer) = (world.rank(), 1 - world.rank());
        let send = isend(&world, 1, 10 * LONG, peer, 1);
        let receive = world.irecv(vec![0u8; 10 * LONG], peer, 1).unwrap();
        world.barrier().unwrap();
        let mut worker = Some(worker);
        assert!(reap(fork(|| drop(worker.take()))));
        assert!(Command::new("true").status().unwrap().success());
        expect_in(receive, 1, 10 * LONG);
        send.wait().unwrap();
        world.barrier().unwrap();
        assert_eq!(signal_handlers(), handlers);
        if rank == 1 {
            announce(&fork(|| thread::sleep(Duration::from_secs(200))).to_string());
            wait_to_be_killed();
        }
        assert_gone(world.probe(peer, 1), 1);
    };
    outlive(mortal(2).spawn(net, rank)?);
    Some(())
}

/// Kills rank 1 and resumes rank 0. The child that rank 1 announces lives until rank 0 has ended.
fn outlive(mut job: Processes) {
    let orphan = job.hear(1).parse().unwrap();
    job.kill(1);
    job.resume(0);
    let finished = std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| job.finish(&[1])));
    kill(orphan);
    assert!(finished.is_ok());
}

between_processes!(a_fork_disturbs_nothing_and_keeps_no_rank_alive:
    shm ucx_tcp ucx_sm ofi_tcp ofi_shm);

/// Rank 0 first calls when rank 1 is dead already, and so meets whatever still listens.
fn a_forked_child_answers_no_first_call(net: Net) -> Option<()> {
    let rank = |worker: Worker| {
        let (world, rank, peer) = pair(&worker);
        if rank == 1 {
            announce(&fork(|| thread::sleep(Duration::from_secs(200))).to_string());
            wait_to_be_killed();
        }
        pause("joined");
        assert_gone(world.probe(peer, 1), 1);
    };
    outlive(mortal(2).spawn(net, rank)?);
    Some(())
}

between_processes!(a_forked_child_answers_no_first_call: ucx_tcp ofi_tcp);

fn a_spawned_program_keeps_no_rank_alive(net: Net) -> Option<()> {
    let rank = |worker: Worker| {
        let (world, rank, peer) = pair(&worker);
        world.barrier().unwrap();
        if rank == 1 {
            assert_eq!(
                world.probe_timeout(peer, 1, 100 * BRIEF),
                Err(Error::Timeout)
            );
            #[expect(clippy::zombie_processes, reason = "it outlives this process")]
            let program = Command::new("sleep").arg("200").spawn().unwrap();
            announce(&program.id().to_string());
            wait_to_be_killed();
        }
        assert_gone(world.probe(peer, 1), 1);
    };
    outlive(mortal(2).spawn(net, rank)?);
    Some(())
}

between_processes!(a_spawned_program_keeps_no_rank_alive: ucx_tcp ofi_tcp);

/// The child drops all that it has inherited, as one that returns from `main` does.
fn a_forked_child_does_not_speak_for_its_parent(net: Net) -> Option<()> {
    let rank = |worker: Worker| {
        let (world, _, peer) = pair(&worker);
        let twin = world.duplicate().unwrap();
        let mut lane = world.lane::<u8>(1, 8).to(peer).from(peer).open().unwrap();
        lane.connect().unwrap();
        let send = isend(&twin, 1, LONG, peer, 1);
        world.barrier().unwrap();
        let mut all = Some((send, lane, twin, worker));
        assert!(reap(fork(|| drop(all.take()))));
        let (send, mut lane, twin, worker) = all.unwrap();
        thread::sleep(10 * BRIEF);
        worker.world().barrier().unwrap();
        expect(&twin, 1, LONG, peer, 1);
        send.wait().unwrap();
        lane.acquire().unwrap().fill(7);
        lane.publish(8).unwrap();
        assert_eq!(lane.receive().unwrap(), [7; 8]);
        worker.world().barrier().unwrap();
    };
    mortal(2).spawn(net, rank)?.finish(&[]);
    Some(())
}

between_processes!(a_forked_child_does_not_speak_for_its_parent: shm ucx_tcp ofi_tcp);

/// Every rank trades with every other, until one is gone and then for a few more rounds.
fn trade_until_a_death(worker: Worker, victim: u32) {
    let world = worker.world();
    let mut peers: Vec<u32> = (0..4).filter(|&peer| peer != world.rank()).collect();
    let mut mourned = [0u8; 4];
    announce("joined");
    for round in 0.. {
        let len = ONE_OF_EACH[round as usize % 4];
        // The first byte says whether its sender knew of the death, so all stop in one round.
        let knows = u8::from(!peers.contains(&victim));
        let data = [vec![knows], pattern(round, len)].concat();
        let send = |&peer: &u32| world.isend(data.clone(), peer, 1);
        let sends: Vec<_> = peers.iter().flat_map(send).collect();
        peers.retain(|&peer| {
            let mut buffer = vec![0u8; len + 1];
            match world.recv(&mut buffer, peer, 1) {
                Ok(_) => assert_pattern(&buffer[1..], round),
                error => return assert_gone(error, victim).is_empty(),
            }
            mourned[peer as usize] = buffer[0];
            true
        });
        if let error @ Err(_) = wait_all(&sends) {
            assert_gone(error, victim);
        }
        if knows == 1 && peers.iter().all(|&peer| mourned[peer as usize] == 1) {
            return;
        }
    }
}

#[test]
fn a_rank_killed_at_a_random_moment_leaves_no_hang_and_no_trace() {
    let container = Isolated {
        env: vec![("TMPDIR".into(), "/dev/shm".into())],
        deadline: Duration::from_secs(120 + 2 * seeds(20).count() as u64),
        ..Isolated::with_own_dev_shm()
    };
    container.run(|| {
        for seed in seeds(20) {
            let mut rng = Rng::with_seed(seed);
            let (victim, net) = (rng.u32(..4), ["shm", "shm_no_cma"][rng.usize(..2)]);
            let rank = |worker| trade_until_a_death(worker, victim);
            let Some(mut job) = mortal(4).spawn(Net::named(net), rank) else {
                continue;
            };
            (0..4).for_each(|rank| job.expect(rank, "joined"));
            thread::sleep(Duration::from_micros(rng.u64(..30_000) >> rng.u32(..8)));
            job.kill(victim);
            job.finish(&[victim]);
            assert_eq!(fs::read_dir("/dev/shm").unwrap().count(), 0);
            assert!(has_no_children(), "seed {seed} left a process");
        }
    });
}

fn a_death_on_the_fabric_spares_the_others(worker: &Worker) {
    let world = worker.world();
    world.barrier().unwrap();
    meet_polling(worker);
    if world.rank() == 2 {
        return fabric().unwrap().kill(2);
    }
    assert_gone(world.send(&pattern(1, LONG), 2, 1), 2);
    assert_gone(world.duplicate(), 2);
    let (peer, mut buffer) = (1 - world.rank(), vec![0u8; LONG]);
    world
        .sendrecv(&pattern(2, LONG), peer, 1, &mut buffer, Any, 1)
        .unwrap();
    assert_pattern(&buffer, 2);
}

on_transports!([sim] Job::new(3) => a_death_on_the_fabric_spares_the_others);

/// Rank 2 dies during one of many calls, which may then succeed on one survivor only.
fn a_death_during_a_duplicate_leaves_the_survivors_in_step(worker: &Worker) {
    static RUNS: AtomicU64 = AtomicU64::new(0);
    let world = worker.world();
    let survivors = world.split((world.rank() < 2).then_some(0), 0).unwrap();
    meet_polling(worker);
    let killer = (world.rank() == 2).then(|| {
        let fabric = fabric().unwrap();
        let moment = fabric.counts().accepted + 10 + 3 * (RUNS.fetch_add(1, Relaxed) % 28);
        thread::spawn(move || {
            while fabric.counts().accepted < moment {
                thread::yield_now();
            }
            fabric.kill(2);
        })
    });
    for round in 0..12 {
        let made = match round % 2 {
            0 => world.duplicate(),
            _ => world.split(Some(0), 0).map(Option::unwrap),
        };
        // Where this succeeded alone, its message must not reach a later communicator.
        let _ = made.map(|made| made.send(&pattern(1, 8), made.rank() ^ 1, 1));
    }
    killer.map(thread::JoinHandle::join).transpose().unwrap();
    let Some(survivors) = survivors else { return };
    let (twin, peer) = (survivors.duplicate().unwrap(), 1 - survivors.rank());
    twin.send(&pattern(2, 8), peer, 1).unwrap();
    let receive = twin.irecv(vec![0u8; 8], peer, 1).unwrap();
    receive.wait_timeout(Duration::from_secs(20)).unwrap();
    expect_in(receive, 2, 8);
    survivors.barrier().unwrap();
}

on_transports!([sim] Job::new(3).with_seeds(28) =>
    a_death_during_a_duplicate_leaves_the_survivors_in_step);

/// On shared memory such an access is a plain copy, which nothing makes wait.
#[test]
fn a_loop_of_window_accesses_ends_when_their_target_dies() {
    type Access = fn(&Window<u8>, Target) -> taglane::Result<()>;
    let accesses: [Access; 3] = [
        |window, there| window.get(&mut [0u8], there),
        |window, there| window.put(&[1u8], there),
        |window, there| (window.put(&[1u8], there.notify(0))).and_then(|()| window.flush(1)),
    ];
    for access in accesses {
        let rank = |worker: Worker| {
            let window = worker.world().allocate_window(1).unwrap();
            if worker.world().rank() == 1 {
                wait_to_be_killed();
            }
            access(&window, Target::new(1, 0)).unwrap();
            pause("looping");
            let slowly = || access(&window, Target::new(1, 0)).map(|()| thread::sleep(30 * BRIEF));
            assert_gone((0..100).try_for_each(|_| slowly()), 1);
        };
        if let Some(mut job) = Job::new(2).spawn(Net::named("shm"), rank) {
            job.expect(0, "looping");
            job.kill(1);
            job.resume(0);
            job.finish(&[1]);
        }
    }
}

/// Ranks 1 and 2 die before any call names them, and rank 0 waits for any source.
fn a_wait_for_any_source_ends_when_unconnected_peers_die(net: Net) -> Option<()> {
    let rank = |worker: Worker| {
        let world = worker.world();
        if world.rank() != 0 {
            wait_to_be_killed();
        }
        pause("joined");
        let gone = |outcome| matches!(outcome, Err(Error::PeerGone { .. }));
        assert!(gone(world.recv(&mut [0u8], Any, 1)) && gone(world.probe(Any, 1)));
    };
    let mut job = mortal(3).spawn(net, rank)?;
    for rank in [1, 2] {
        job.expect(rank, "ready");
    }
    job.kill(1);
    job.kill(2);
    job.resume(0);
    job.finish(&[1, 2]);
    Some(())
}

between_processes!(a_wait_for_any_source_ends_when_unconnected_peers_die: shm ucx_tcp ofi_tcp);

fn a_wait_for_any_source_connects_to_one_peer_only(worker: &Worker) {
    if worker.world().rank() == 0 {
        let wait = || {
            let outcome = worker.world().probe_timeout(Any, 1, 100 * BRIEF);
            assert_eq!(outcome, Err(Error::Timeout));
        };
        while worker.counters().connections == 0 {
            wait();
        }
        wait();
        assert_eq!(worker.counters().connections, 1);
    }
    meet();
}

on_transports!([shm ofi_tcp] Job::new(5).silent() => a_wait_for_any_source_connects_to_one_peer_only);

/// Rank 2 is alive and sends nothing, so the receive alone would wait for ever.
fn sendrecv_returns_when_its_send_fails(worker: &Worker) {
    let world = worker.world();
    world.barrier().unwrap();
    match world.rank() {
        0 => {
            let data = pattern(1, LONG);
            assert_gone(world.sendrecv(&data, 1, 1, &mut [0u8], 2, 1), 1);
            assert_eq!(worker.counters().posted, 0);
            world.send(&NOTHING, 2, 2).unwrap();
        }
        2 => _ = expect(world, 0, 0, 0, 2),
        _ => {}
    }
}

on_every_transport!(Job::new(3) => sendrecv_returns_when_its_send_fails);
