//! A rank that lives on cannot finish what it has begun, and nobody is left waiting for it.

use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::rc::Rc;

use taglane::LockMode::{Exclusive, Shared};
use taglane::{Error, Payload, Worker};
use taglane_tests::{fabric, meet, meet_polling, on_transports, poll_until};

use crate::warm::without_requests;
use crate::{assert_error, job, ring};

/// Breaks a link once all ranks have come this far, and waits until both ends know.
fn cut(worker: &Worker, ends: [u32; 2]) {
    let rank = worker.world().rank();
    meet_polling(worker);
    if ends.contains(&rank) {
        if rank == ends[0] {
            fabric().unwrap().cut(ends[0], ends[1]);
        }
        poll_until(worker, || !worker.gone_ranks().is_empty());
    }
    meet_polling(worker);
}

/// Unwinds through `held`, and prints nothing.
fn panic_with<T>(held: T) {
    let body = AssertUnwindSafe(|| {
        let _held = held;
        resume_unwind(Box::new(()))
    });
    catch_unwind::<_, ()>(body).unwrap_err();
}

/// Rank 2 still reaches both the holder and the lock's member.
fn a_holder_loses_its_target(worker: &Worker) {
    let (rank, window) = (
        ring(worker).0,
        worker.world().allocate_window::<u64>(1).unwrap(),
    );
    let lock = (rank == 1).then(|| window.lock(0, Exclusive).unwrap());
    cut(worker, [0, 1]);
    match lock {
        Some(lock) => assert_error(lock.unlock(), "rank 0 is gone"),
        None if rank == 2 => {
            assert_error(window.lock(0, Shared), "as rank 1 found");
            window.lock(2, Exclusive).unwrap().unlock().unwrap();
        }
        None => {}
    }
    meet_polling(worker);
}

/// Rank 2 takes the holder for dead and stops waiting. The holder then unlocks, and rank 0 would
/// be next after the ticket that rank 2 has left.
fn a_waiter_loses_the_holder(worker: &Worker) {
    let (rank, window) = (
        ring(worker).0,
        worker.world().allocate_window::<u64>(1).unwrap(),
    );
    let lock = (rank == 1).then(|| window.lock(0, Exclusive).unwrap());
    cut(worker, [1, 2]);
    if rank == 2 {
        assert_error(window.lock(0, Exclusive), "rank 1 is gone");
    }
    meet_polling(worker);
    drop(lock);
    if rank == 0 {
        assert_error(window.lock(0, Exclusive), "as rank 2 found");
    }
    meet_polling(worker);
}

on_transports!([sim] job(3).with_seeds(3) => a_holder_loses_its_target, a_waiter_loses_the_holder);

on_transports!([shm] job(2) => a_waiter_has_no_memory_to_wait_with = |worker| {
    let (rank, window) = (ring(worker).0, worker.world().allocate_window::<u64>(1).unwrap());
    let lock = (rank == 0).then(|| window.lock(0, Exclusive).unwrap());
    meet_polling(worker);
    if rank == 1 {
        without_requests(worker, 0, || assert_error(window.lock(0, Exclusive), "out of resources"));
    }
    meet_polling(worker);
    drop(lock);
    assert_error(window.lock(0, Exclusive), "rank 1 has abandoned the lock: out of resources");
    meet_polling(worker);
});

fn a_panic_fails_those_who_would_see_its_half_done_work(worker: &Worker) {
    let (rank, window) = (
        ring(worker).0,
        worker.world().allocate_window::<u64>(1).unwrap(),
    );
    let locks = (rank == 1).then(|| {
        [(0, Exclusive), (1, Shared)].map(|(rank, mode)| window.lock(rank, mode).unwrap())
    });
    meet_polling(worker);
    panic_with(locks);
    let error = window.lock(0, Shared).unwrap_err();
    assert!(matches!(error, Error::Abandoned { rank: 1, .. }), "{error}");
    window.lock(1, Exclusive).unwrap().unlock().unwrap();
    match rank {
        0 => assert_error(window.post(&[1]).unwrap().wait(), "panicked in it"),
        _ => panic_with(window.start(&[0]).unwrap()),
    }
    window.close().unwrap();
}

on_transports!([shm sim ucx_tcp] job(2).with_seeds(2) => a_panic_fails_those_who_would_see_its_half_done_work);

fn a_post_that_cannot_be_sent(worker: &Worker) {
    let window = worker.world().allocate_window::<u64>(1).unwrap();
    meet_polling(worker);
    match ring(worker).0 {
        0 => {
            let exposure = without_requests(worker, 1, || window.post(&[1]).unwrap());
            assert_error(exposure.wait(), "could not be sent a message");
        }
        _ => assert_error(window.start(&[0]), "gave up on this rank"),
    }
    meet_polling(worker);
}

fn a_reply_that_cannot_be_sent(worker: &Worker) {
    let handlers = (worker.world().active_messages(()))
        .handler(0, |_, message| {
            message.reply(1, &[], Payload::None).unwrap()
        })
        .handler(1, |_, _| {});
    let handlers = handlers.open().unwrap();
    meet_polling(worker);
    if ring(worker).0 == 0 {
        without_requests(worker, 0, || {
            meet();
            assert_error(handlers.wait_until(|_| false), "out of resources");
        });
    } else {
        meet();
        handlers.request(0, 0, &[], Payload::None).unwrap();
        assert_error(handlers.flush(), "gave up on this rank");
    }
    meet_polling(worker);
}

on_transports!([sim] job(2).with_seeds(2) => a_post_that_cannot_be_sent, a_reply_that_cannot_be_sent);

// The first payload's notification is left over, and must not be taken for the second's.
on_transports!([shm] job(2) => a_refused_long_request_misplaces_no_later_one = |worker| {
    let world = worker.world();
    let window = Rc::new(world.allocate_window::<u8>(8).unwrap());
    let handlers = world.active_messages(Vec::new()).window(window);
    let handlers = handlers.handler(0, |all, message| all.extend(message.landed().unwrap()));
    let handlers = handlers.open().unwrap();
    meet_polling(worker);
    if world.rank() == 0 {
        without_requests(worker, 0, || {
            meet();
            assert_error(handlers.wait_until(|_| false), "a long payload is lost");
        });
        meet();
    } else {
        meet();
        handlers.request(0, 0, &[], Payload::Long(&[1], 0)).unwrap();
        assert_error(handlers.flush(), "a long payload is lost");
        meet();
        for offset in [3, 6] {
            handlers.request(0, 0, &[], Payload::Long(&[1; 2], offset)).unwrap();
        }
    }
    assert_eq!(handlers.close().unwrap(), [&[3, 4, 6, 7][..], &[]][world.rank() as usize]);
});
