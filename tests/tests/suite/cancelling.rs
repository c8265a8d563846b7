//! Withdrawing receives and sends.

use taglane::wait_all;

use crate::support::*;

const WAITING_SENDS: [(Mode, usize); 5] = [
    (Mode::Synchronous, 0),
    (Mode::Synchronous, 8),
    (Mode::Synchronous, 20_000),
    (Mode::Synchronous, LONG),
    (Mode::Standard, LONG),
];

fn a_cancelled_receive_takes_nothing(worker: &Worker) {
    let (world, _, peer) = pair(worker);
    let [first, second] = [(); 2].map(|()| world.irecv(vec![0u8; 8], Any, 1).unwrap());
    first.cancel();
    first.cancel();
    world.barrier().unwrap();
    world.send(&pattern(1, 8), peer, 1).unwrap();
    world.barrier().unwrap();
    second.cancel();
    assert!(!expect_in(second, 1, 8).is_cancelled());
    let (buffer, status) = first.finish().unwrap();
    assert!(status.is_cancelled() && buffer == [0; 8]);
}

fn an_unmatched_send_is_withdrawn(worker: &Worker) {
    let (world, _, peer) = pair(worker);
    for (mode, len) in WAITING_SENDS {
        for arrived in [false, true] {
            let send = world.isend_in(mode, pattern(1, len), peer, 1).unwrap();
            if arrived {
                world.barrier().unwrap();
            }
            send.cancel();
            assert!(send.wait().unwrap().is_cancelled());
            world.send(&pattern(2, 8), peer, 2).unwrap();
            world.probe(peer, 2).unwrap();
            expect(world, 2, 8, peer, Any);
        }
    }
}

fn a_cancel_that_races_a_match_is_withdrawn_or_delivered(worker: &Worker) {
    let (world, rank, peer) = pair(worker);
    for (round, (mode, len)) in (0..20).zip(WAITING_SENDS.into_iter().cycle()) {
        let mut withdrawn = [0u8];
        if rank == 0 {
            let send = world.isend_in(mode, pattern(round, len), peer, 1).unwrap();
            (0..round % 7).for_each(|_| _ = worker.progress());
            send.cancel();
            withdrawn[0] = send.wait().unwrap().is_cancelled().into();
            world.send(&withdrawn, peer, 2).unwrap();
        } else {
            (0..round % 3 * 20).for_each(|_| _ = worker.progress());
            let receive = world.irecv(vec![0u8; len], peer, 1).unwrap();
            world.recv(&mut withdrawn, peer, 2).unwrap();
            receive.cancel();
            assert_eq!(receive.wait().unwrap().is_cancelled(), withdrawn == [1]);
            if withdrawn == [0] {
                expect_in(receive, round, len);
            }
        }
        world.barrier().unwrap();
    }
}

fn queued_sends_are_withdrawn_without_their_receiver(worker: &Worker) {
    let (world, rank, peer) = pair(worker);
    world.barrier().unwrap();
    meet_polling(worker);
    meet();
    if rank == 0 {
        let sends: Vec<_> = (0..100).map(|n| isend(world, n, 1000, peer, 1)).collect();
        for send in [&sends[50], &sends[99]] {
            send.cancel();
            assert!(send.wait().unwrap().is_cancelled());
        }
        meet();
        wait_all(&sends).unwrap();
    } else {
        meet();
        for number in (0..99).filter(|&number| number != 50) {
            expect(world, number, 1000, peer, 1);
        }
    }
}

fn a_send_to_a_rank_that_is_leaving_is_withdrawn(worker: &Worker) {
    let (world, rank, peer) = pair(worker);
    let send = (rank == 0).then(|| isend(world, 1, LONG, peer, 1));
    world.barrier().unwrap();
    meet_polling(worker);
    meet();
    if let Some(send) = send {
        std::thread::sleep(BRIEF);
        send.cancel();
        assert!(send.wait().unwrap().is_cancelled());
    }
}

on_every_transport!(every_protocol(2) =>
    a_cancelled_receive_takes_nothing,
    an_unmatched_send_is_withdrawn,
    a_cancel_that_races_a_match_is_withdrawn_or_delivered,
    queued_sends_are_withdrawn_without_their_receiver,
);
on_transports!([shm sim] every_protocol(2) => a_send_to_a_rank_that_is_leaving_is_withdrawn);
