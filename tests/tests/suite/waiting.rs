//! Tests, waits and scopes.

use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::time::{Duration, Instant};

use taglane::*;

use crate::support::*;

fn each_completion_is_reported_once(worker: &Worker) {
    let (world, rank, peer) = pair(worker);
    if rank == 0 {
        for tags in [&[2][..], &[0, 4], &[3], &[1]] {
            world.barrier().unwrap();
            for &tag in tags {
                world.send(&[tag], peer, tag).unwrap();
            }
            world.barrier().unwrap();
        }
        return;
    }
    let receives = [0, 1, 2, 3, 4].map(|tag| world.irecv(vec![9i32], peer, tag).unwrap());
    let next_batch = || (0..2).for_each(|_| world.barrier().unwrap());
    let mut indices = vec![99];
    let start = Instant::now();
    assert_eq!(wait_any_timeout(&receives, BRIEF), Err(Error::Timeout));
    assert_eq!(wait_all_timeout(&receives, BRIEF), Err(Error::Timeout));
    assert_eq!(
        wait_some_timeout(&receives, &mut indices, BRIEF),
        Err(Error::Timeout)
    );
    assert!(start.elapsed() >= 3 * BRIEF);
    assert_eq!(
        receives[0].wait_timeout(Duration::ZERO),
        Err(Error::Timeout)
    );
    assert_eq!(
        (test_any(&receives), test_all(&receives)),
        (Ok(None), Ok(false))
    );
    next_batch();
    assert_eq!(wait_any(&receives), Ok(Some(2)));
    assert_eq!(test_any(&receives), Ok(None));
    next_batch();
    wait_some(&receives, &mut indices).unwrap();
    assert_eq!(indices, [0, 4]);
    next_batch();
    test_some(&receives, &mut indices).unwrap();
    assert_eq!(indices, [3]);
    next_batch();
    assert_eq!(test_any(&receives), Ok(Some(1)));
    assert_eq!(
        (wait_any(&receives), test_all(&receives)),
        (Ok(None), Ok(true))
    );
    wait_all_timeout(&receives, Duration::MAX).unwrap();
    for (tag, receive) in (0..).zip(receives) {
        assert_eq!(receive.test().unwrap().unwrap().tag(), tag);
        assert_eq!(receive.finish().unwrap().0, [tag]);
    }
}

fn a_scope_waits_for_its_borrowed_buffers(worker: &Worker) {
    let (world, rank, peer) = pair(worker);
    let data = ONE_OF_EACH.map(|len| pattern(rank.into(), len));
    let mut buffers = ONE_OF_EACH.map(|len| vec![0u8; len]);
    let exchange = world.scope(|scope| {
        for (data, buffer) in data.iter().zip(&mut buffers) {
            std::mem::drop(scope.irecv(buffer, peer, 1)?);
            scope.isend(data, peer, 1)?;
        }
        Ok(7)
    });
    assert_eq!(exchange, Ok(7));
    for buffer in buffers {
        assert_pattern(&buffer, peer.into());
    }
}

fn a_panic_in_a_scope_withdraws_its_requests(worker: &Worker) {
    /// Just long enough for a rendezvous, so that it has time to end.
    const LEN: usize = 40_000;
    static WAS_HELD_UP: AtomicBool = AtomicBool::new(false);
    let (world, rank, peer) = pair(worker);
    let (data, mut unmatched, mut matched) = (pattern(1, LEN), vec![0u8; 8], vec![0u8; LEN]);
    let send = isend(world, 2, LEN, peer, 3);
    world.barrier().unwrap();
    let start = Instant::now();
    let panicked = catch_unwind(AssertUnwindSafe(|| {
        world.scope(|scope| -> Result<()> {
            scope.irecv(&mut unmatched, peer, 1)?;
            scope.isend(&data, peer, 2)?;
            scope.irecv(&mut matched, peer, 3)?;
            resume_unwind(Box::new("on purpose"))
        })
    }));
    assert!(panicked.is_err());
    // After a second a panic gives up on its peer, which a loaded machine can bring about.
    WAS_HELD_UP.fetch_or(start.elapsed() >= Duration::from_secs(1), SeqCst);
    drop(data);
    meet_polling(worker);
    if WAS_HELD_UP.load(SeqCst) {
        _ = send.wait();
        return meet_polling(worker);
    }
    assert_pattern(&matched, 2);
    send.wait().unwrap();
    world.barrier().unwrap();
    assert_eq!(world.iprobe(peer, 2), Ok(None));
    world.send(&pattern(rank.into(), 8), peer, 1).unwrap();
    expect(world, peer.into(), 8, peer, 1);
    assert_eq!(unmatched, [0; 8]);
}

/// Each message finds its receiver asleep, or on its way to sleep.
fn a_sleeper_is_woken(worker: &Worker) {
    let (world, rank, peer) = pair(worker);
    world.barrier().unwrap();
    let mut delays = Vec::new();
    for round in 0..40 {
        let start = Instant::now();
        let nap = Duration::from_micros(1500 + 100 * round);
        if rank == 0 {
            std::thread::sleep(nap);
            world.send(&NOTHING, peer, 1).unwrap();
            expect(world, 0, 0, peer, 1);
            delays.push(start.elapsed() - nap);
        } else {
            expect(world, 0, 0, peer, 1);
            world.send(&NOTHING, peer, 1).unwrap();
        }
    }
    // With no wake-up, a sleep would last for a tenth of a second.
    delays.retain(|delay| delay.as_millis() > 80);
    assert!(delays.len() < 20, "{delays:?}");
}

on_every_transport!(every_protocol(2) =>
    each_completion_is_reported_once,
    a_scope_waits_for_its_borrowed_buffers,
    a_panic_in_a_scope_withdraws_its_requests,
);
on_every_transport!(Job::new(2).with_seeds(2) => a_sleeper_is_woken);

#[test]
fn waits_refuse_the_requests_of_two_workers() {
    let lone = || Worker::new(&mut bootstrap::Alone, Settings::default()).unwrap();
    let workers = [lone(), lone()];
    let post = |worker: &Worker| worker.world().irecv(vec![0u8], 0, 0).unwrap();
    assert_says(wait_all(&workers.each_ref().map(post)), "different workers");
    let none: [&Handle; 0] = [];
    assert_eq!((wait_all(&none), wait_any(&none)), (Ok(()), Ok(None)));
}
