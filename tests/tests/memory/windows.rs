use taglane::{Any, Error, Target, Window, Worker, wait_all};
use taglane_tests::{
    assert_pattern, meet, meet_polling, on_every_transport, on_transports, pattern, poll_until,
};

use crate::{MOMENT, assert_error, job, ring};

/// Runs `body` on a window of the library's memory, and on one of the caller's.
fn on_both(worker: &Worker, len: usize, body: impl Fn(&Window<u8>)) {
    let world = worker.world();
    for registered in [false, true] {
        let window = match registered {
            false => world.allocate_window(len).unwrap(),
            true => world.register_window(vec![0; len]).unwrap(),
        };
        body(&window);
        window.fence().unwrap();
        let last = read(&window, 0, len);
        let back = window.close().unwrap().map(|storage| storage.into_vec());
        assert_eq!(back, registered.then_some(last));
    }
}

fn read(window: &Window<u8>, offset: usize, len: usize) -> Vec<u8> {
    let mut bytes = vec![0; len];
    window.read(offset, &mut bytes).unwrap();
    bytes
}

on_transports!([shm] job(2) => an_allocation_is_a_buffer_for_accesses = |worker| {
    let (rank, _, right) = ring(worker);
    let window = worker.world().allocate_window::<u32>(3).unwrap();
    let mut own = worker.allocate::<u32>(3).unwrap();
    own.fill(rank + 1);
    let (mut own, _) = window.iput(own, Target::new(right, 0)).unwrap().finish().unwrap();
    own.fill(0);
    window.get(&mut own, Target::new(right, 0)).unwrap();
    assert_eq!(*own, [rank + 1; 3]);
    window.close().unwrap();
});

fn every_completion_moves_the_bytes(worker: &Worker) {
    let (rank, left, right) = ring(worker);
    on_both(worker, 300_100, |window| {
        for len in [0, 1, 1024, 1025, 70_001] {
            let stamp = |way: usize, rank: u32| (8 * len + way) as u64 * 8 + u64::from(rank);
            let data = |way| pattern(stamp(way, rank), len);
            let at = |way| Target::new(right, 3 + way * len);
            let mut now = data(0);
            window.put(&now, at(0)).unwrap();
            now.fill(0);
            window.iput(data(1), at(1)).unwrap().detach();
            let deferred = window.iput(data(2), at(2)).unwrap();
            let (local, remote) = window.iput_split(data(3), at(3)).unwrap();
            local.finish().unwrap().0.fill(0);
            wait_all(&[&*deferred, &*remote]).unwrap();
            window.iflush(right).unwrap().wait().unwrap();
            meet_polling(worker);
            for way in 0..4 {
                assert_pattern(&read(window, 3 + way * len, len), stamp(way, left));
            }
            let later = window.iget(vec![0u8; len], at(1)).unwrap();
            window.get(&mut now, at(2)).unwrap();
            assert_eq!((later.finish().unwrap().0, now), (data(1), data(2)));
            window.fence().unwrap();
        }
    });
}

fn bounds_are_each_members_own(worker: &Worker) {
    let (rank, _, right) = ring(worker);
    let window = worker
        .world()
        .allocate_window::<u32>(rank as usize)
        .unwrap();
    let (len, theirs) = (window.len(), window.len_of(right).unwrap());
    assert_eq!((len, theirs), (rank as usize, right as usize));
    for offset in [theirs, usize::MAX / 4, usize::MAX] {
        assert_error(window.put(&[1u32], Target::new(right, offset)), "outside");
        assert_error(
            window.get(&mut [1u32], Target::new(right, offset)),
            "outside",
        );
    }
    let failure = window.iput(vec![7u32], Target::new(9, 0)).unwrap_err();
    assert_eq!(failure.buffer, [7]);
    assert_error(
        window.put(&[0u32; 0], Target::new(right, 0).notify(-1)),
        "tag",
    );
    assert_error(window.write(len, &[1]), "outside");
    assert_error(window.notification(Any, Any, 0), "count");
    window.close().unwrap();
}

fn notifications_follow_their_data_in_order(worker: &Worker) {
    const PIECES: usize = 40;
    let (rank, left, right) = ring(worker);
    let len = |piece: usize| if piece.is_multiple_of(5) { 9000 } else { 8 };
    let stamp = |piece: usize, rank| 8 * piece as u64 + u64::from(rank);
    on_both(worker, 9000 * PIECES, |window| {
        for piece in 0..PIECES {
            let to = Target::new(right, 9000 * piece).notify(piece as i32);
            let data = pattern(stamp(piece, rank), len(piece));
            match piece % 3 {
                0 => window.put(&data, to).unwrap(),
                1 => window.iput(data, to).unwrap().detach(),
                _ => drop(window.iput_split(data, to).unwrap()),
            }
        }
        let mut arrival = window.notification(Any, Any, 1).unwrap();
        for piece in 0..PIECES {
            arrival.start().unwrap();
            let status = arrival.wait().unwrap();
            assert_eq!((status.source(), status.tag()), (left, piece as i32));
            assert_eq!((status.offset(), status.len()), (9000 * piece, len(piece)));
            assert_pattern(&read(window, 9000 * piece, len(piece)), stamp(piece, left));
        }
    });
}

fn a_notified_get_frees_the_source(worker: &Worker) {
    let (_, left, right) = ring(worker);
    on_both(worker, 30_000, |window| {
        window.write(0, &pattern(1, 30_000)).unwrap();
        window.fence().unwrap();
        let get = window.iget(vec![0u8; 30_000], Target::new(right, 0).notify(4));
        let mut taken = window.notification(left, 4, 1).unwrap();
        taken.start().unwrap();
        taken.wait().unwrap();
        window.write(0, &pattern(2, 30_000)).unwrap();
        assert_pattern(&get.unwrap().finish().unwrap().0, 1);
    });
}

/// The target does not poll while they are sent, so it throttles them, and they find no receive.
fn notifications_tell_their_extent_under_any_limits(worker: &Worker) {
    const COUNT: usize = 3000;
    let (_, left, right) = ring(worker);
    let window = worker.world().allocate_window::<u32>(COUNT + 3).unwrap();
    let mut three = window.notification(left, 1, 3).unwrap();
    for at in 0..COUNT {
        let to = Target::new(right, at).notify(1);
        window.put(&[7; 3][..at % 4], to).unwrap();
    }
    window.fence().unwrap();
    let mut dropped = window.notification(left, 1, 1).unwrap();
    for last in (2..COUNT).step_by(3) {
        if last == 2 {
            dropped.start().unwrap();
            dropped = window.notification(left, 1, 1).unwrap();
        }
        three.start().unwrap();
        let status = three.wait().unwrap();
        let extent = (status.offset(), status.count::<u32>());
        assert_eq!(extent, (last, Some(last % 4)));
    }
    window.close().unwrap();
}

on_transports!([shm sim] job(2).with_seeds(2).with(|settings| {
    (settings.eager_limit, settings.unexpected_budget) = (Some(0), 4096);
}) => notifications_tell_their_extent_under_any_limits);

fn a_request_counts_and_can_be_cancelled(worker: &Worker) {
    let (world, rank) = (worker.world(), worker.world().rank());
    let message = world.irecv(vec![0u8; 1], Any, Any).unwrap();
    on_both(worker, 3, |window| {
        let mut four = window.notification(Any, 6, 4).unwrap();
        let mut other = window.notification(1, 7, 2).unwrap();
        other.start().unwrap();
        for round in 1..3 {
            let notify = || window.put(&[round], Target::new(0, rank as usize).notify(6));
            if rank == 0 {
                four.start().unwrap();
            }
            notify().unwrap();
            window.fence().unwrap();
            if rank == 0 {
                assert_eq!(four.wait_timeout(MOMENT), Err(Error::Timeout));
                notify().unwrap();
                four.wait().unwrap();
                assert_eq!(read(window, 0, 3), [round; 3]);
            }
            world.barrier().unwrap();
        }
        other.cancel();
        assert!(other.wait().unwrap().is_cancelled());
    });
    assert!(message.test().unwrap().is_none());
    meet_polling(worker);
}

on_every_transport!(job(3) =>
    every_completion_moves_the_bytes,
    bounds_are_each_members_own,
    notifications_follow_their_data_in_order,
    a_notified_get_frees_the_source,
    a_request_counts_and_can_be_cancelled,
);
on_transports!([loopback] job(1) => to_itself = |worker| {
    every_completion_moves_the_bytes(worker);
    notifications_follow_their_data_in_order(worker);
});

/// The target does not poll, so notifications pile up on every transport.
fn an_immediate_put_does_all_or_nothing(worker: &Worker) {
    const ROOM: usize = 100_000;
    let world = worker.world();
    let window = world.allocate_window::<u8>(ROOM).unwrap();
    meet_polling(worker);
    let mut count = [0];
    if world.rank() == 0 {
        let put = |at| window.put(&[1u8], Target::new(1, at).notify(0).immediate());
        count[0] = (0..ROOM)
            .take_while(|&at| put(at).inspect_err(is_busy).is_ok())
            .count();
        meet();
        window.flush(1).unwrap();
        world.send(&count, 1, 0).unwrap();
    } else {
        meet();
        world.recv(&mut count, 0, 0).unwrap();
        let bytes = read(&window, 0, ROOM);
        assert!((1..ROOM).contains(&count[0]));
        assert!(
            bytes
                .iter()
                .enumerate()
                .all(|(at, &byte)| byte == u8::from(at < count[0]))
        );
        let mut all = window.notification(0, 0, count[0] as u32).unwrap();
        all.start().unwrap();
        all.wait().unwrap();
        all.start().unwrap();
        assert!(all.test().unwrap().is_none());
    }
    window.close().unwrap();
}

fn is_busy(error: &Error) {
    assert_eq!(*error, Error::Busy);
}

fn a_dropped_window_fails_later_accesses(worker: &Worker) {
    let window = worker.world().register_window(vec![0u8; 5000]).unwrap();
    meet_polling(worker);
    if worker.world().rank() == 0 {
        let put = || window.put(&[1u8; 5000], Target::new(1, 0));
        poll_until(worker, || put().is_err());
        assert_error(put(), "rank 1 has closed");
    } else {
        drop(window);
    }
    meet_polling(worker);
}

fn one_members_failure_reaches_all(worker: &Worker) {
    let (len, words) = [(8, "another member"), (usize::MAX, "any memory")][ring(worker).0 as usize];
    assert_error(worker.world().allocate_window::<u64>(len), words);
    on_both(worker, 8, |_| {});
}

on_every_transport!(job(2) =>
    an_immediate_put_does_all_or_nothing,
    a_dropped_window_fails_later_accesses,
    one_members_failure_reaches_all,
);
