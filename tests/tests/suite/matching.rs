//! Which receive gets which message, and probing.

use taglane::{RuntimeTag, wait_all};

use crate::support::*;

fn the_oldest_eligible_receive_wins(worker: &Worker) {
    let (world, rank, peer) = pair(worker);
    let wanted = [
        (Some(0), Some(9)),
        (None, Some(5)),
        (Some(0), None),
        (None, None),
        (Some(0), Some(5)),
    ];
    let post = |(from, tag)| world.irecv(vec![0u8; LONG], from, tag).unwrap();
    let receives = (rank == 1).then(|| wanted.map(post));
    world.barrier().unwrap();
    let messages = [
        (4, 9, 8),
        (0, 5, LONG),
        (1, 5, 8),
        (2, 5, 20_000),
        (3, 5, 0),
    ];
    match receives {
        Some(receives) => {
            for (request, (stamp, tag, len)) in receives.into_iter().zip(messages) {
                assert_eq!(expect_in(request, stamp, len).tag(), tag);
            }
        }
        None => {
            let send = |index: usize| {
                let (stamp, tag, len) = messages[index];
                isend(world, stamp, len, peer, tag)
            };
            wait_all(&[1, 2, 3, 4, 0].map(send)).unwrap();
        }
    }
}

fn wildcards_keep_each_senders_order(worker: &Worker) {
    let world = worker.world();
    let len = |number: u64| ONE_OF_EACH[(number * 7 % 11 % 4) as usize];
    if world.rank() != 0 {
        let send = |number| isend(world, number, len(number), 0, 20 - number as i32);
        return wait_all(&(0..12).map(send).collect::<Vec<_>>()).unwrap();
    }
    let (mut next, mut buffer) = ([0; 4], vec![0u8; LONG]);
    for _ in 0..3 * 12 {
        let status = world.recv(&mut buffer, Any, Any).unwrap();
        let number = &mut next[status.source() as usize];
        assert_eq!(
            (status.tag(), status.len()),
            (20 - *number as i32, len(*number))
        );
        assert_pattern(&buffer[..status.len()], *number);
        *number += 1;
    }
}

fn any_tag_never_sees_runtime_or_library_traffic(worker: &Worker) {
    let (world, _, peer) = pair(worker);
    let wildcard = world.irecv(vec![0u8; 8], Any, Any).unwrap();
    world.send(&pattern(1, 8), peer, RuntimeTag(-1)).unwrap();
    drop(world.split(Some(0), 0).unwrap());
    assert_eq!(
        (wildcard.test(), world.iprobe(Any, Any)),
        (Ok(None), Ok(None))
    );
    assert_eq!(expect(world, 1, 8, Any, RuntimeTag(-1)).tag(), -1);
    world.barrier().unwrap();
    world.send(&pattern(2, 8), peer, 0).unwrap();
    expect_in(wildcard, 2, 8);
}

fn probing_alone_sees_the_message(worker: &Worker) {
    let (world, rank, peer) = pair(worker);
    for len in ONE_OF_EACH {
        if rank == 0 {
            world.send(&pattern(3, len), peer, 4).unwrap();
            continue;
        }
        let seen = loop {
            match world.iprobe(Any, Any).unwrap() {
                Some(status) => break status,
                None => std::thread::yield_now(),
            }
        };
        assert_eq!((seen.source(), seen.tag(), seen.len()), (0, 4, len));
        assert_eq!(world.probe(peer, 4), Ok(seen));
        assert_eq!(world.probe_timeout(peer, 5, BRIEF), Err(Error::Timeout));
        assert_eq!(expect(world, 3, len, peer, 4), seen);
    }
    world.barrier().unwrap();
}

fn a_matched_probe_hides_its_message(worker: &Worker) {
    let (world, rank, peer) = pair(worker);
    for len in ONE_OF_EACH {
        let send = |stamp| isend(world, stamp, len, peer, 1);
        let sends = (rank == 0).then(|| [0, 1, 2, 3].map(send));
        world.barrier().unwrap();
        if let Some(sends) = sends {
            wait_all(&sends).unwrap();
        } else {
            let first = world.mprobe(Any, Any).unwrap();
            let [second, third] = [(); 2].map(|()| world.improbe(peer, 1).unwrap().unwrap());
            expect(world, 3, len, Any, Any);
            assert!(world.improbe(Any, Any).unwrap().is_none());
            assert_eq!(third.recv_vec::<u8>().unwrap(), pattern(2, len));
            expect_in(second.irecv(vec![0u8; len]).unwrap(), 1, len);
            let (status, mut buffer) = (first.status(), vec![0u8; len]);
            assert_eq!(first.recv(&mut buffer), Ok(status));
            assert_pattern(&buffer, 0);
        }
        world.barrier().unwrap();
    }
}

on_every_transport!(every_protocol(4) => wildcards_keep_each_senders_order);
on_every_transport!(every_protocol(2) =>
    the_oldest_eligible_receive_wins,
    any_tag_never_sees_runtime_or_library_traffic,
    probing_alone_sees_the_message,
    a_matched_probe_hides_its_message,
);

/// Sends `count` messages of mixed protocols on one tag, a window at a time.
fn mix(worker: &Worker, count: u64) {
    let (world, rank, peer) = pair(worker);
    let len = |number: u64| match number % 97 {
        0 => 40_000,
        1 => 9000,
        n if n % 8 == 2 => 700,
        n => n as usize % 40,
    };
    for window in (0..count).step_by(500).map(|start| start..start + 500) {
        if rank == 0 {
            let send = |number| isend(world, number, len(number), peer, 1);
            wait_all(&window.map(send).collect::<Vec<_>>()).unwrap();
        } else {
            let post = |number| (number, world.irecv(vec![0u8; len(number)], peer, 1));
            for (number, receive) in window.map(post).collect::<Vec<_>>() {
                expect_in(receive.unwrap(), number, len(number));
            }
        }
    }
}

// The 32-bit positions start four laps before their wrap. A sequence number has 16 bits, and a
// credit's number 8, of which a small ring uses one per 4 KiB.
on_transports!([shm] every_protocol(2) =>
    order_holds_until_every_counter_has_wrapped = |worker| mix(worker, 70_000));
on_every_transport!(every_protocol(2) =>
    order_holds_until_positions_and_credits_have_wrapped = |worker| mix(worker, 2500));

/// More than the budget, in sends that leave only a header once it is spent.
fn the_last_message_is_received_first_over_budget(worker: &Worker) {
    let (world, rank, peer) = pair(worker);
    let len = |number: u64| [0, 8, 1000][number as usize % 3];
    if rank == 0 {
        let send = |number| isend(world, number, len(number), peer, number as i32);
        wait_all(&(0..600).map(send).collect::<Vec<_>>()).unwrap();
        return assert!(worker.counters().total().rendezvous_messages > 50);
    }
    expect(world, 599, len(599), peer, 599);
    let post = |_| world.irecv(vec![0u8; 1000], peer, Any).unwrap();
    for (number, receive) in (0..).zip((0..599).map(post).collect::<Vec<_>>()) {
        expect_in(receive, number, len(number));
    }
    assert_eq!(worker.counters().unexpected_bytes, 0);
}

on_every_transport!(every_protocol(2).with(|settings| settings.unexpected_budget = 16 << 10) =>
    the_last_message_is_received_first_over_budget);
