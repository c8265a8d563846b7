//! Ranks that compute between their calls. `meet` stands for the computing: it makes no call.

use taglane::{Layout, wait_all};
use taglane_transports::{Medium, sim};

use crate::support::*;

/// Both ends are connected, and have nothing in flight.
pub fn warm_up(worker: &Worker) {
    let (world, _, peer) = pair(worker);
    for _ in 0..4 {
        world
            .sendrecv(&NOTHING, peer, 9, &mut [0u8], peer, 9)
            .unwrap();
    }
    meet_polling(worker);
}

/// Rank 1 receives so many messages while rank 0 makes no call.
pub fn arrive_alone(worker: &Worker, count: u64, len: usize) {
    let (world, rank, peer) = pair(worker);
    let mut sends = Vec::new();
    for stamp in 0..count {
        match rank {
            0 => sends.push(isend(world, stamp, len, peer, 1)),
            _ => _ = expect(world, stamp, len, peer, 1),
        }
    }
    meet();
    wait_all(&sends).unwrap();
}

fn short_sends_arrive_without_their_sender(worker: &Worker) {
    warm_up(worker);
    // UCX's queue in shared memory refuses more while its reader is not running.
    arrive_alone(worker, if net().name == "ucx_sm" { 12 } else { 60 }, 64);
}

on_transports!([shm shm_no_cma ucx_tcp ucx_sm ofi_tcp ofi_shm] Job::new(2) =>
    short_sends_arrive_without_their_sender);

/// Rank 0 only computes and starts short sends, which need no wait. Rank 1's long send needs its help.
fn a_rank_that_only_sends_serves_its_peers(worker: &Worker) {
    const LONG: usize = 1 << 20;
    let (world, rank, peer) = pair(worker);
    warm_up(worker);
    if rank == 1 {
        world.send(&pattern(1, LONG), peer, 1).unwrap();
        while world.recv(&mut [0u8], peer, Any).unwrap().tag() == 2 {}
        return;
    }
    let (receive, mut sends) = (world.irecv(vec![0u8; LONG], peer, 1).unwrap(), Vec::new());
    while receive.is_active() {
        std::thread::sleep(std::time::Duration::from_millis(5));
        sends.push(world.isend(vec![0u8], peer, 2).unwrap());
    }
    world.send(&NOTHING, peer, 3).unwrap();
    wait_all(&sends).unwrap();
}

on_transports!([ucx_tcp] Job::new(2) => a_rank_that_only_sends_serves_its_peers);

/// Rank 0 has more peers than it gives large rings, and each of them gives it one.
fn faces_over_sockets_arrive_in_a_large_job(worker: &Worker) {
    let (world, rank) = (worker.world(), worker.world().rank());
    let (peers, faces) = (if rank == 0 { 1..world.size() } else { 0..1 }, 0..8);
    for peer in peers.clone() {
        (world.sendrecv(&pattern(1, 100_000), peer, 9, &mut [0u8; 100_000], peer, 9)).unwrap();
    }
    meet_polling(worker);
    let start = |peer| (faces.clone()).map(move |stamp| isend(world, stamp, 40_000, peer, 1));
    let sends = Vec::from_iter(peers.filter(|_| rank == 0).flat_map(start));
    meet();
    if rank != 0 {
        faces.for_each(|stamp| _ = expect(world, stamp, 40_000, 0, 1));
    }
    meet();
    wait_all(&sends).unwrap();
}

/// They take whatever they are given, and need their target to serve a get.
fn sockets(settings: &mut sim::Settings) {
    let capabilities = &mut settings.capabilities;
    (capabilities.medium, capabilities.eager_limit) = (Medium::Sockets, 128 << 10);
    (capabilities.unattended_limit, capabilities.max_transfer) = (usize::MAX, 1 << 20);
    (settings.refuse_chance, settings.queue_depth) = (0, u16::MAX);
}

on_transports!([sim] Job::new(34).with_fabric(sockets).with_seeds(1) =>
    faces_over_sockets_arrive_in_a_large_job);

/// The receiver is away too, so the sender meets a full ring whatever its size.
fn a_burst_arrives_without_its_sender(worker: &Worker) {
    let (world, rank, peer) = pair(worker);
    for (count, len) in [(1, 40_000), (40, 120_000), (20_000, 8), (3000, 3000)] {
        let start = |stamp| (rank == 0).then(|| isend(world, stamp, len, peer, 1));
        let sends: Vec<_> = (0..count).filter_map(start).collect();
        meet();
        if rank == 1 {
            (0..count).for_each(|stamp| _ = expect(world, stamp, len, peer, 1));
        }
        meet();
        wait_all(&sends).unwrap();
    }
}

fn a_strided_face_arrives_without_its_sender(worker: &Worker) {
    let (world, rank, peer) = pair(worker);
    let (halves, data) = (
        Layout::strided(0, 100, 1000, 2000).unwrap(),
        vec![7u8; 200_000],
    );
    let (face, mut buffer) = (halves.of(&data[..]), vec![0u8; 100_000]);
    let exchange = world.scope(|scope| {
        (0..40)
            .filter(|_| rank == 0)
            .try_for_each(|_| scope.isend(&face, peer, 1).map(drop))?;
        meet();
        for _ in (0..40).filter(|_| rank == 1) {
            buffer.fill(0);
            assert!(world.recv(&mut buffer, peer, 1)?.len() == 100_000 && buffer[99_999] == 7);
        }
        meet();
        Ok(())
    });
    exchange.unwrap();
}

fn faces_reach_strided_receives_without_their_sender(worker: &Worker) {
    let (world, rank, peer) = pair(worker);
    let halves = Layout::strided(0, 100, 1000, 2000).unwrap();
    let start = |stamp| (rank == 0).then(|| isend(world, stamp, 100_000, peer, 1));
    let mut fields = vec![vec![0u8; 200_000]; if rank == 1 { 40 } else { 0 }];
    let mut faces = Vec::from_iter(fields.iter_mut().map(|field| halves.of(&mut field[..])));
    let sends: Vec<_> = (0..40).filter_map(start).collect();
    let exchange = world.scope(|scope| {
        faces
            .iter_mut()
            .try_for_each(|face| scope.irecv(face, peer, 1).map(drop))?;
        meet();
        Ok(())
    });
    exchange.unwrap();
    meet();
    wait_all(&sends).unwrap();
    for (stamp, field) in (0..).zip(&fields) {
        assert_pattern(
            &Vec::from_iter(field.chunks(1000).step_by(2).flatten().copied()),
            stamp,
        );
    }
}

/// The receiver takes some of a burst that went through several rings, and makes no further call.
fn a_send_that_has_been_received_completes(worker: &Worker) {
    let (world, rank, peer) = pair(worker);
    if rank == 0 {
        let sends: Vec<_> = (0..30_000)
            .map(|stamp| isend(world, stamp, 8, peer, 1))
            .collect();
        meet();
        wait_all(&sends[..900]).unwrap();
        meet();
        return wait_all(&sends).unwrap();
    }
    meet();
    (0..900).for_each(|stamp| _ = expect(world, stamp, 8, peer, 1));
    meet();
    (900..30_000).for_each(|stamp| _ = expect(world, stamp, 8, peer, 1));
}

on_transports!([shm] Job::new(2) =>
    faces_reach_strided_receives_without_their_sender,
    a_send_that_has_been_received_completes,
);

on_transports!([shm shm_no_cma] Job::new(2) =>
    a_burst_arrives_without_its_sender,
    a_strided_face_arrives_without_its_sender,
);

fn one_test_or_probe_moves_all_that_can_move(worker: &Worker) {
    const LEN: usize = 40 << 20;
    let (world, rank, peer) = pair(worker);
    if rank == 0 {
        let mut sends = vec![isend(world, 1, LEN, peer, 1)];
        sends.extend((0..50_000).map(|_| isend(world, 2, 8, peer, 2)));
        sends.push(isend(world, 3, 8, peer, 3));
        meet();
        meet();
        return wait_all(&sends).unwrap();
    }
    meet();
    assert!(world.iprobe(peer, 3).unwrap().is_some());
    let receive = world.irecv(vec![0u8; LEN], peer, 1).unwrap();
    assert!(receive.test().unwrap().is_some());
    meet();
    expect_in(receive, 1, LEN);
}

on_transports!([shm] Job::new(2) => one_test_or_probe_moves_all_that_can_move);

/// The receiver makes no call after the one that matched the message.
fn an_acknowledgement_leaves_with_the_call_that_owes_it(worker: &Worker) {
    let (world, rank, peer) = pair(worker);
    warm_up(worker);
    if rank == 0 {
        world
            .send_in(Mode::Synchronous, &pattern(1, 8), peer, 1)
            .unwrap();
        return meet();
    }
    world.probe(peer, 1).unwrap();
    while worker.progress() {}
    let receive = world.irecv(vec![0u8; 8], peer, 1).unwrap();
    meet();
    expect_in(receive, 1, 8);
}

on_transports!([shm ucx_tcp ofi_tcp] Job::new(2) =>
    an_acknowledgement_leaves_with_the_call_that_owes_it);

/// The message is over the eager limit and cannot be fetched. Its sender makes its last calls right
/// after the one that matched it, so the bytes are written only if the CTS has left by then.
fn a_cts_leaves_with_the_call_that_owes_it(worker: &Worker) {
    let (world, rank, peer) = pair(worker);
    warm_up(worker);
    // The first CTS may follow a fetch that was denied. The later ones are due at the match.
    for stamp in 0..3 {
        if rank == 0 {
            let send = isend(world, stamp, 5000, peer, 1);
            meet();
            while worker.progress() {}
            meet();
            meet();
            send.wait().unwrap();
        } else {
            world.probe(peer, 1).unwrap();
            while worker.progress() {}
            let receive = world.irecv(vec![0u8; 5000], peer, 1).unwrap();
            meet();
            meet();
            expect_in(receive, stamp, 5000);
            meet();
        }
    }
}

on_transports!([shm_no_cma] every_protocol(2).with(|s| s.eager_limit = Some(1000)) =>
    a_cts_leaves_with_the_call_that_owes_it);

/// The ring has room for one round's messages and not for two, and the ranks take turns. So each
/// round needs the credit of the receiver's one call since the last.
fn a_credit_leaves_with_the_call_that_owes_it(worker: &Worker) {
    let (world, rank, peer) = pair(worker);
    warm_up(worker);
    for round in 0..8 {
        for tag in (0..7).filter(|_| rank == 0) {
            world.send(&pattern(round, 900), peer, tag).unwrap();
        }
        meet();
        if rank == 1 {
            expect(world, round, 900, peer, 6);
        }
        meet();
    }
}

on_transports!([shm shm_no_cma ucx_tcp ofi_tcp] every_protocol(2) =>
    a_credit_leaves_with_the_call_that_owes_it);
