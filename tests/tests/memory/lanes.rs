use std::time::Duration;

use taglane::{Any, Error, Lane, Worker};
use taglane_tests::{
    assert_pattern, fabric, meet, meet_polling, on_every_transport, on_transports, pattern,
    poll_until,
};

use crate::{MOMENT, assert_error, job, ring};

fn send(lane: &mut Lane<u8>, stamp: u64, len: usize) {
    lane.acquire().unwrap()[..len].copy_from_slice(&pattern(stamp, len));
    lane.publish(len).unwrap();
}

#[track_caller]
fn expect(lane: &mut Lane<u8>, stamp: u64, len: usize) {
    let message = lane.receive().unwrap();
    assert_eq!(message.len(), len);
    assert_pattern(message, stamp);
    lane.release().unwrap();
}

/// A one-way lane from rank 0 to rank 1.
fn one_way(worker: &Worker, tag: i32, len: usize) -> taglane::LaneBuilder<u8> {
    match worker.world().rank() {
        0 => worker.world().lane(tag, len).to(1),
        _ => worker.world().lane(tag, len).from(0),
    }
}

/// Every mix of the library's and the caller's memory, with short, full and split messages.
fn shifts_round_a_ring(worker: &Worker) {
    let (rank, left, right) = ring(worker);
    for (mix, capacity) in [8, 248, 70_001]
        .into_iter()
        .flat_map(|c| (0..4).map(move |m| (m, c)))
    {
        let depth = 1 + mix % 3;
        let mut lane = worker.world().lane(3, capacity).to(right).from(left);
        lane = lane.depth(depth).send_rail(mix as u8).receive_rail(5);
        if mix & 1 != 0 {
            lane = lane.send_storage(vec![0u8; depth * capacity]);
        }
        if mix & 2 != 0 {
            lane = lane.receive_storage(vec![0u8; depth * capacity]);
        }
        let mut lane = lane.open().unwrap();
        let stamp = |step: u64, rank: u32| 100 * step + u64::from(rank);
        for (len, step) in [0, 1, capacity / 2, capacity - 1, capacity, capacity]
            .into_iter()
            .zip(0..)
        {
            send(&mut lane, stamp(step, rank), len);
            expect(&mut lane, stamp(step, left), len);
        }
        let back = lane.close().unwrap();
        assert_eq!(back.send.is_some(), mix & 1 != 0);
        assert_eq!(back.receive.is_some(), mix & 2 != 0);
        if let Some(storage) = back.receive {
            let slot = 5 % depth * capacity;
            assert_pattern(&storage.into_vec()[slot..slot + capacity], stamp(5, left));
        }
    }
}

/// No rank waits in `open`, a tag may be used again, and no message is disturbed.
fn open_in_any_order(worker: &Worker) {
    let (world, (rank, left, right)) = (worker.world(), ring(worker));
    let wildcard = world.irecv(vec![0u8; 1], Any, Any).unwrap();
    let mut tags = [1, 2, 2];
    tags.rotate_left(rank as usize % 2);
    let mut outs = tags.map(|tag| (tag, world.lane(tag, 8).to(right).open().unwrap()));
    let mut intos = [2, 2, 1].map(|tag| world.lane(tag, 8).from(left).open().unwrap());
    outs.sort_by_key(|(tag, _)| -tag);
    for ((_, lane), stamp) in outs.iter_mut().zip(0..) {
        send(lane, stamp, 8);
    }
    for (lane, stamp) in intos.iter_mut().zip(0..) {
        expect(lane, stamp, 8);
    }
    assert!(wildcard.test().unwrap().is_none());
    meet_polling(worker);
}

fn relays_in_place(worker: &Worker) {
    let (rank, left, right) = ring(worker);
    let mut lane = worker
        .world()
        .lane::<u32>(0, 1)
        .to(right)
        .from(left)
        .open()
        .unwrap();
    lane.acquire().unwrap()[0] = rank;
    lane.publish(1).unwrap();
    for _ in 1..20 * worker.world().size() {
        let (from, to) = lane.receive_and_acquire().unwrap();
        to[0] = from[0] + 100;
        lane.publish(1).unwrap();
        lane.release().unwrap();
    }
    let hops = 20 * worker.world().size() - 1;
    assert_eq!(lane.receive().unwrap(), [rank + 100 * hops]);
    meet_polling(worker);
}

on_every_transport!(job(3) => shifts_round_a_ring, open_in_any_order, relays_in_place);
on_transports!([loopback] job(1) => to_itself = |worker| {
    shifts_round_a_ring(worker);
    relays_in_place(worker);
});

fn credits_stop_a_fast_sender(worker: &Worker) {
    let mut lane = one_way(worker, 0, 100).depth(3).open().unwrap();
    if worker.world().rank() == 0 {
        (0..3).for_each(|stamp| send(&mut lane, stamp, 100));
        assert!(lane.try_acquire().unwrap().is_none());
        assert_eq!(lane.acquire_timeout(MOMENT), Err(Error::Timeout));
        meet_polling(worker);
        (3..50).for_each(|stamp| send(&mut lane, stamp, 100));
    } else {
        assert_pattern(lane.receive().unwrap(), 0);
        meet_polling(worker);
        (0..50).for_each(|stamp| expect(&mut lane, stamp, 100));
    }
    lane.close().unwrap();
}

/// No socket holds this slot, so its put needs the receiver, who stays away.
fn a_flush_gives_up_and_can_be_repeated(worker: &Worker) {
    const LEN: usize = 32 << 20;
    let mut lane = one_way(worker, 0, LEN).depth(1).open().unwrap();
    lane.connect().unwrap();
    meet_polling(worker);
    meet();
    if worker.world().rank() == 0 {
        lane.acquire().unwrap()[LEN - 1] = 7;
        lane.publish(LEN).unwrap();
        assert_eq!(lane.flush_timeout(MOMENT), Err(Error::Timeout));
        meet();
        lane.flush_timeout(Duration::MAX).unwrap();
    } else {
        meet();
        assert_eq!(lane.receive().unwrap()[LEN - 1], 7);
    }
    lane.close().unwrap();
}

on_transports!([ucx_tcp] job(2) => a_flush_gives_up_and_can_be_repeated);

/// Credits ride on the replies, and must not free a slot that is still held.
fn replies_free_only_what_was_released(worker: &Worker) {
    let (rank, _, peer) = ring(worker);
    let mut lane = worker
        .world()
        .lane(0, 8)
        .to(peer)
        .from(peer)
        .open()
        .unwrap();
    if rank == 0 {
        (0..2).for_each(|stamp| send(&mut lane, stamp, 8));
        expect(&mut lane, 7, 8);
        send(&mut lane, 2, 8);
        assert!(lane.try_acquire().unwrap().is_none());
        meet_polling(worker);
    } else {
        expect(&mut lane, 0, 8);
        assert_pattern(lane.receive().unwrap(), 1);
        send(&mut lane, 7, 8);
        meet_polling(worker);
        (1..3).for_each(|stamp| expect(&mut lane, stamp, 8));
    }
    lane.close().unwrap();
}

/// Only 14 bits of a credit ride on a reply, which here waits while that many messages pass.
fn an_old_reply_frees_nothing(worker: &Worker) {
    const COUNT: u64 = 1 << 14;
    let (rank, _, peer) = ring(worker);
    let lane = worker.world().lane(0, 8).depth(1024);
    let mut lane = lane.to(peer).from(peer).open().unwrap();
    if rank == 0 {
        (0..COUNT).for_each(|stamp| send(&mut lane, stamp, 8));
        expect(&mut lane, 7, 8);
        assert!(lane.try_acquire().unwrap().is_none());
    } else {
        send(&mut lane, 7, 8);
        (0..COUNT - 1024).for_each(|stamp| expect(&mut lane, stamp, 8));
    }
    meet_polling(worker);
}

on_transports!([shm] job(2) => an_old_reply_frees_nothing);

fn the_end_follows_the_last_message(worker: &Worker) {
    for ending in ["close", "drop", "leave"] {
        let mut lane = one_way(worker, 0, 20_000).depth(4).open().unwrap();
        if worker.world().rank() == 0 {
            (0..4).for_each(|stamp| send(&mut lane, stamp, 20_000));
            match ending {
                "close" => drop(lane.close().unwrap()),
                "drop" => drop(lane),
                _ => return LEFT_OPEN.set(Some(lane)),
            }
        } else {
            (0..4).for_each(|stamp| expect(&mut lane, stamp, 20_000));
            let words = if ending == "leave" {
                "rank 0 is gone"
            } else {
                "rank 0 has closed"
            };
            assert_error(lane.receive(), words);
            lane.close().unwrap();
        }
    }
}

thread_local! {
    /// Outlives its worker.
    static LEFT_OPEN: std::cell::Cell<Option<Lane<u8>>> = const { std::cell::Cell::new(None) };
}

/// The receiver gets its memory back from a sender that only polls, which then cannot send.
fn a_receiver_may_close_first(worker: &Worker) {
    let lane = one_way(worker, 0, 8);
    if worker.world().rank() == 0 {
        let mut lane = lane.open().unwrap();
        lane.acquire().unwrap();
        meet_polling(worker);
        meet_polling(worker);
        assert_error(lane.publish(8), "rank 1 has closed");
        assert_error(lane.acquire(), "rank 1 has closed");
    } else {
        let lane = lane.receive_storage(vec![9; 16]).open().unwrap();
        meet_polling(worker);
        assert_eq!(lane.close().unwrap().receive.unwrap().into_vec(), [9; 16]);
        meet_polling(worker);
    }
}

fn ends_that_disagree_get_an_error(worker: &Worker) {
    let (rank, _, peer) = ring(worker);
    let own = rank as usize;
    for lane in [
        one_way(worker, 0, 8 + own),
        one_way(worker, 1, 8).depth(2 + own),
    ] {
        let outcome = lane.open().unwrap().connect();
        assert_error(outcome, &format!("rank {peer} disagrees: its lane has"));
    }
    meet_polling(worker);
}

on_every_transport!(job(2) =>
    credits_stop_a_fast_sender,
    replies_free_only_what_was_released,
    the_end_follows_the_last_message,
    a_receiver_may_close_first,
    ends_that_disagree_get_an_error,
);

on_transports!([shm] job(2).with(|s| s.linger = MOMENT) => closing_is_bounded = |worker| {
    let lane = one_way(worker, 0, 8);
    if worker.world().rank() == 0 {
        let mut lane = lane.open().unwrap();
        lane.connect().unwrap();
        meet();
        meet();
        // The receiver's memory must have outlived its failed close.
        send(&mut lane, 0, 8);
        meet();
    } else {
        let lane = lane.receive_storage(vec![0; 16]).open().unwrap();
        meet();
        assert_eq!(lane.close().unwrap_err(), Error::Timeout);
        meet();
        meet();
    }
});

on_transports!([loopback] job(1) => misuse_is_refused = |worker| {
    let lane = || worker.world().lane::<u16>(0, 4);
    assert_error(lane().to(1).open(), "rank 1 is not in");
    assert_error(lane().depth(0).open(), "depth of 0");
    assert_error(lane().to(0).send_storage(vec![0; 7]).open(), "do not hold 2 slots");
    assert_error(worker.world().lane::<u8>(-1, 4).open(), "tag");
    assert_error(worker.world().lane::<()>(0, 4).open(), "must have a size");
    assert_error(worker.world().lane::<u64>(0, usize::MAX).open(), "more than any memory");
    let mut into = lane().from(0).open().unwrap();
    assert_eq!(into.connect_timeout(Duration::ZERO), Err(Error::Timeout));
    assert_error(into.acquire(), "no rank to send to");
    assert_error(into.release(), "no message");
    let mut out = worker.world().lane::<u8>(0, 8).to(0).open().unwrap();
    assert!(into.try_receive().unwrap().is_none());
    assert_error(out.publish(1), "no slot");
    out.acquire().unwrap();
    assert_error(out.publish(9), "do not fit");
    out.publish(3).unwrap();
    assert_error(into.receive(), "published 3 bytes");
});

on_transports!([sim] job(2) => closed_lanes_leave_nothing_behind = |worker| {
    worker.world().barrier().unwrap();
    let held = || {
        let counts = fabric().unwrap().counts();
        (counts.allocated, counts.registered, counts.imported)
    };
    meet_polling(worker);
    let before = held();
    meet_polling(worker);
    shifts_round_a_ring(worker);
    drop(one_way(worker, 0, 8).open().unwrap());
    meet_polling(worker);
    poll_until(worker, || held() == before);
    meet_polling(worker);
});

/// Both ends run on one thread, so the seed fixes every reordering and stall.
#[test]
fn a_million_messages_survive_the_reordering_fabric() {
    const SEEDS: u64 = 8;
    const EACH: u64 = 1_000_000 / SEEDS;
    const WORDS: usize = 40;
    let length = |serial: u64| (serial.wrapping_mul(0x9e37_79b9) >> 8) as usize % WORDS + 1;
    for seed in 0..SEEDS {
        let fabric = taglane_transports::sim::Fabric::new(seed, 2);
        let [here, there] = [0, 1].map(|rank| {
            let mut settings = taglane::Settings::default();
            settings.linger = MOMENT;
            taglane::raw::worker(taglane_tests::sim_engine(&fabric, settings, rank, 2)).unwrap()
        });
        let depth = [2, 1, 7, 32][seed as usize % 4];
        let mut out = here
            .world()
            .lane::<u64>(0, WORDS)
            .depth(depth)
            .to(1)
            .open()
            .unwrap();
        let mut into = there
            .world()
            .lane::<u64>(0, WORDS)
            .depth(depth)
            .from(0)
            .open()
            .unwrap();
        let (mut rng, mut sent, mut received, mut stall) =
            (fastrand::Rng::with_seed(seed), 0, 0, 0);
        for round in 0.. {
            assert!(
                round < 10_000 + 1000 * received,
                "seed {seed} is stuck at {received}"
            );
            here.progress();
            while sent < EACH
                && let Some(slot) = out.try_acquire().unwrap()
            {
                slot[..length(sent)].fill(sent);
                out.publish(length(sent)).unwrap();
                sent += 1;
            }
            // It stalls with a message in hand, which must stay whole while later ones land.
            let Some(message) = into.try_receive().unwrap() else {
                continue;
            };
            let whole = message.len() == length(received) && message.iter().all(|&w| w == received);
            assert!(whole, "seed {seed}: message {received} is {message:?}");
            stall = if stall == 0 && rng.u8(..) == 0 {
                200
            } else {
                stall.max(1) - 1
            };
            if stall == 0 {
                into.release().unwrap();
                received += 1;
            }
            if received == EACH {
                break;
            }
        }
        assert!(into.try_receive().unwrap().is_none());
        assert_eq!(fabric.counts().violations, 0);
    }
}
