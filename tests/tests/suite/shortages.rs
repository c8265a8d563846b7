//! Running out of memory, descriptors and registrations, and hosts that get in the way.

use taglane::{start_all, wait_all};

use crate::support::*;
use crate::system::*;

fn no_memory_for_a_request_is_an_error(worker: &Worker) {
    let (world, _, peer) = pair(worker);
    world.barrier().unwrap();
    let (long, mut posted) = (pattern(1, LONG), Vec::with_capacity(100_000));
    let (copied, refused) = with_blocks_up_to(64 << 10, || {
        let copied = world.send_in(Mode::Buffered, &long, peer, 1);
        let refused = loop {
            let request = world.irecv(Vec::<u8>::new(), peer, 9).map_err(Error::from);
            match request.and_then(|request| request.test().map(|_| request)) {
                Ok(request) => posted.push(request),
                Err(error) => break error,
            }
        };
        (copied, refused)
    });
    assert!(matches!(
        (copied, refused),
        (Err(Error::Exhausted(_)), Error::Exhausted(_))
    ));
    drop(posted);
    let send = isend(world, 2, LONG, peer, 1);
    expect(world, 2, LONG, peer, 1);
    send.wait().unwrap();
    world.barrier().unwrap();
}

on_transports!([shm] Job::new(2) => no_memory_for_a_request_is_an_error);

/// Rank 1 gives rank 0 up for want of memory. Rank 0 has matched a long message of rank 1 by
/// then, and must not read it from a buffer that has been used for something else.
fn a_rank_that_gave_up_is_not_read_from(worker: &Worker) {
    let (world, rank, peer) = pair(worker);
    if rank == 1 {
        let send = isend(world, 1, 200_000, peer, 1);
        meet();
        let failure = with_blocks_up_to(10_000, || send.finish()).unwrap_err();
        assert!(matches!(failure.error, Error::Exhausted(_)), "{failure}");
        let mut buffer = failure.buffer;
        buffer.fill(0);
        meet();
        return meet();
    }
    let message = world.mprobe(peer, 1).unwrap();
    world.send(&pattern(2, 12_000), peer, 1).unwrap();
    meet();
    meet();
    assert_gone(message.recv_vec::<u8>().map(drop), 1);
    meet();
}

on_transports!([shm] Job::new(2).with(|settings| settings.eager_limit = Some(16 << 10)) =>
    a_rank_that_gave_up_is_not_read_from);

fn no_memory_for_a_ring_is_an_error_at_both_ends(worker: &Worker) {
    let (world, rank, peer) = pair(worker);
    let send = (rank == 0).then(|| isend(world, 1, 8, peer, 1));
    meet();
    match send {
        Some(send) => assert_says(send.wait(), "could not connect"),
        None => {
            fabric().unwrap().tune(|fabric| fabric.allocation_limit = 0);
            assert!(matches!(
                world.recv(&mut [0u8], peer, 1),
                Err(Error::Exhausted(_))
            ));
        }
    }
    meet_polling(worker);
}

on_transports!([sim] Job::new(2).silent() => no_memory_for_a_ring_is_an_error_at_both_ends);

fn with_no_registrations_left_messages_are_copied(worker: &Worker) {
    let (world, _, peer) = pair(worker);
    let receives = (0..4).map(|_| world.recv_init(vec![0u8; LONG], peer, 1));
    let sends = (0..4).map(|stamp| world.send_init(pattern(stamp, LONG), peer, 1));
    let mut all: Vec<_> = receives.chain(sends).map(Result::unwrap).collect();
    start_all(&mut all).and_then(|()| wait_all(&all)).unwrap();
    for (stamp, receive) in (0..4).zip(&all) {
        assert_pattern(receive.buffer().unwrap(), stamp);
    }
}

on_transports!([sim] Job::new(2).with_fabric(|fabric| fabric.registration_limit = 1) =>
    with_no_registrations_left_messages_are_copied);

#[test]
fn ranks_with_no_descriptor_left_send_and_receive_their_first_messages() {
    let rank = |worker: Worker| {
        let (world, rank, peer) = pair(&worker);
        let _hoard = hoard_descriptors();
        if rank == 0 {
            world.send(&pattern(1, LONG), peer, 1).unwrap();
        } else {
            expect(world, 1, LONG, Any, 1);
        }
    };
    if let Some(job) = Job::new(2).spawn(Net::named("shm"), rank) {
        job.finish(&[]);
    }
}

#[test]
fn sixty_four_ranks_run_all_to_all_with_a_small_dev_shm() {
    let container = Isolated::with_own_dev_shm();
    let all_to_all = |worker: Worker| {
        let world = worker.world();
        let stamp = |from: u32, to: u32| u64::from(64 * from + to);
        let send = |to| isend(world, stamp(world.rank(), to), 40_000, to, 1);
        let sends: Vec<_> = (0..64).map(send).collect();
        for from in 0..64 {
            expect(world, stamp(from, world.rank()), 40_000, from, 1);
        }
        wait_all(&sends).unwrap();
    };
    let bystander = |worker: Worker| {
        announce("joined");
        let world = worker.world();
        assert_gone(world.probe(1 - world.rank(), 1), 0);
    };
    container.run(|| {
        let other = Job::new(2).spawn(Net::named("shm"), bystander);
        let job = Job::new(64).spawn(Net::named("shm"), all_to_all).unwrap();
        let mut other = other.unwrap();
        (0..2).for_each(|rank| other.expect(rank, "joined"));
        other.kill(0);
        other.finish(&[0]);
        job.finish(&[]);
        assert_eq!(std::fs::read_dir("/dev/shm").unwrap().count(), 0);
    });
}

/// While cross-memory attach works, a long message needs nothing of a sender that is busy.
fn refused_cross_memory_attach_falls_back_to_copying(worker: &Worker, from_round: u64) {
    let (world, rank, peer) = pair(worker);
    for round in 0..3 {
        if round == from_round {
            refuse_cross_memory_attach();
        }
        let send = (rank == 0).then(|| isend(world, round, 4 * LONG, peer, 1));
        let receive = (rank == 1).then(|| world.irecv(vec![0u8; 4 * LONG], peer, 1).unwrap());
        meet();
        match &receive {
            Some(receive) if round < from_round => _ = receive.wait().unwrap(),
            Some(receive) => assert_eq!(receive.wait_timeout(10 * BRIEF), Err(Error::Timeout)),
            None => {}
        }
        meet();
        send.inspect(|send| _ = send.wait().unwrap());
        receive.map(|receive| expect_in(receive, round, 4 * LONG));
        meet();
    }
}

on_transports!([shm] Job::new(2) =>
    cross_memory_attach_refused_at_the_start =
        |worker| refused_cross_memory_attach_falls_back_to_copying(worker, 0),
    cross_memory_attach_refused_midway =
        |worker| refused_cross_memory_attach_falls_back_to_copying(worker, 1),
);

fn new_pages_at_an_old_address_carry_new_bytes(worker: &Worker) {
    let (world, _, peer) = pair(worker);
    let (data, buffer) = (map_pages(1 << 19), map_pages(1 << 19));
    for round in 0..3 {
        data.copy_from_slice(&pattern(round, 1 << 19));
        world.sendrecv(data, peer, 1, buffer, peer, 1).unwrap();
        assert_pattern(buffer, round);
        replace_pages(data);
        replace_pages(buffer);
    }
}

on_every_transport!(Job::new(2) => new_pages_at_an_old_address_carry_new_bytes);

/// The sender's pages are mostly never written, so only the receiver's take memory.
fn messages_over_two_and_four_gibibytes_arrive(worker: &Worker) {
    const LONGEST: usize = (1 << 32) + 4099;
    const STRIDE: usize = (1 << 20) + 1;
    let (world, rank, peer) = pair(worker);
    let pages = map_pages(LONGEST + 1);
    for (round, len) in [(1, (1 << 31) + 1), (2, LONGEST)] {
        let marks = (0..len).rev().step_by(STRIDE);
        let mark = |at: usize| (at / STRIDE % 100 + round) as u8;
        if rank == 0 {
            marks.clone().for_each(|at| pages[at] = mark(at));
            world.send(&pages[..len], peer, 1).unwrap();
            marks.for_each(|at| pages[at] = 0);
            continue;
        }
        pages[..=len].fill(0xee);
        assert_eq!(world.recv(pages, peer, 1).unwrap().len(), len);
        marks.for_each(|at| assert_eq!(std::mem::take(&mut pages[at]), mark(at)));
        let zeros = |page: &[u8]| page == &[0; 4096][..page.len()];
        assert!(pages[..len].chunks(4096).all(zeros) && pages[len] == 0xee);
    }
}

on_transports!([shm] Job::new(2).with_deadline(std::time::Duration::from_secs(400)) =>
    messages_over_two_and_four_gibibytes_arrive);
