//! Receiving messages of unknown length.

use std::future::poll_fn;
use std::pin::Pin;
use std::time::Duration;

use futures_core::{FusedStream, Stream};
use taglane::{Any, Error, NULL_RANK, Settings, Worker};
use taglane_tests::{Job, assert_pattern, isolated, meet, on_transports, pattern};

use crate::support::{
    Bell, LONG, block_on, on_another_thread, poll_with, progress_threads, spinning_job, tokio,
};

#[test]
fn tasks_share_messages_of_unknown_length() {
    const COUNT: usize = 2000;
    let len = |index: usize| 1 + index * 7919 % 3000 + usize::from(index % 100 == 7) * LONG;
    isolated(|| {
        let [zero, one] = progress_threads(&Settings::default());
        let mut builder = tokio::runtime::Builder::new_multi_thread();
        let runtime = builder.worker_threads(2).enable_all().build().unwrap();
        let consume = |task| {
            let world = zero.world().clone();
            runtime.spawn(async move {
                let (mut messages, mut seen) =
                    (world.messages::<u8>(Any, Any, 2 * LONG), Vec::new());
                loop {
                    let next = async {
                        match task {
                            0 | 1 => messages.next().await,
                            _ => Some(world.recv_vec_async(Any, Any, 2 * LONG).await),
                        }
                    };
                    match tokio::time::timeout(Duration::from_millis(1), next).await {
                        Ok(None | Some(Err(Error::PeerGone { .. }))) => return seen,
                        Ok(Some(message)) => {
                            let (bytes, status) = message.unwrap();
                            assert_eq!(bytes, vec![status.tag() as u8; len(status.tag() as usize)]);
                            seen.push(status.tag());
                        }
                        Err(_) => {}
                    }
                }
            })
        };
        let tasks = [0, 1, 2, 3].map(consume);
        runtime.block_on(async {
            let mut outbox = one.world().outbox(0, LONG);
            for index in 0..COUNT {
                let data = vec![index as u8; len(index)];
                outbox.send(data, index as i32).await.unwrap();
            }
            outbox.flush().await.unwrap();
        });
        one.close().unwrap();
        let mut seen = tasks.map(|task| runtime.block_on(task).unwrap()).concat();
        seen.sort_unstable();
        assert_eq!(seen, Vec::from_iter(0..COUNT as i32));
    });
}

/// Rank 1 computes while its long message needs it, until the others have met it.
fn a_sender_that_computes_holds_up_no_timer_and_no_other_sender(worker: &Worker) {
    let world = worker.world();
    (0..3).for_each(|root| world.broadcast(&mut [0u8], root).unwrap());
    let long = (world.rank() == 1).then(|| {
        let send = world.isend(pattern(1, 16 * LONG), 0, 1).unwrap();
        world.recv(&mut [0u8; 0], 0, 2).unwrap();
        send
    });
    if world.rank() == 0 {
        world.probe(1, 1).unwrap();
        world.send(&[0u8; 0], 1, 2).unwrap();
    }
    taglane_tests::meet_polling(worker);
    meet();
    if world.rank() == 2 {
        world.send(&pattern(2, LONG), 0, 1).unwrap();
    } else if world.rank() == 0 {
        tokio().block_on(async {
            let (soon, mut all) = (Duration::from_millis(20), world.messages(Any, 1, 16 * LONG));
            let (bytes, status) = all.next().await.unwrap().unwrap();
            assert_eq!((status.source(), bytes), (2, pattern(2, LONG)));
            assert!(tokio::time::timeout(soon, all.next()).await.is_err());
            let claimed = async { world.mprobe_async(1, 1).await?.recv_vec_async::<u8>().await };
            assert!(tokio::time::timeout(soon, claimed).await.is_err());
            assert_eq!(world.iprobe(1, 1).unwrap().unwrap().len(), 16 * LONG);
        });
    }
    meet();
    if world.rank() == 0 {
        let (bytes, _) = block_on(world.recv_vec_async(Any, 1, 16 * LONG)).unwrap();
        assert_pattern(&bytes, 1);
    }
    long.map(|send| send.wait().unwrap());
    world.barrier().unwrap();
}

on_transports!([shm_no_cma ofi_tcp] Job::new(3) =>
    a_sender_that_computes_holds_up_no_timer_and_no_other_sender,
);

// The first fetch alone puts the budget over.
on_transports!([shm_no_cma] Job::new(3).with(|settings| settings.unexpected_budget = 4 * LONG) =>
    also_past_the_budget = a_sender_that_computes_holds_up_no_timer_and_no_other_sender);

/// The same on both kinds of communicator.
macro_rules! unfit_messages {
    ($world:expr) => {
        block_on(async {
            let error = $world.recv_vec_async::<u8>(1, 1, LONG - 1).await.unwrap_err();
            assert!(matches!(error, Error::TooLong { status, .. } if status.len() == LONG));
            assert!(error.to_string().contains("over the limit of 599999 bytes"));
            let (words, _) = $world.recv_vec_async::<u64>(1, 1, LONG).await.unwrap();
            assert_eq!(words[0].to_ne_bytes(), pattern(0, 8)[..]);
            assert_eq!(words.len(), LONG / 8);

            let mut messages = $world.messages::<u32>(1, 1, 100);
            let mut next = async || poll_fn(|it| Pin::new(&mut messages).poll_next(it)).await;
            assert!(matches!(next().await, Some(Err(Error::TooLong { .. }))));
            assert_pattern(&$world.recv_vec::<u8>(1, 1, LONG).unwrap().0, 1);
            assert!(matches!(next().await, Some(Err(Error::TooLong { .. }))));
            assert!(matches!(next().await, Some(Err(Error::Invalid(_)))));
            assert_eq!(next().await.unwrap().unwrap().0.len(), 25);

            let mut wrong = $world.messages::<u8>(7, 1, 100);
            assert!(matches!(wrong.next().await, Some(Err(Error::NoSuchRank { .. }))));
            assert!(wrong.is_terminated() && wrong.next().await.is_none());
            let mut wrong = $world.messages::<u8>(1, -5, 100);
            assert!(matches!(wrong.next().await, Some(Err(Error::Range(_)))));
            assert!($world.messages::<u8>(NULL_RANK, 1, 100).next().await.is_none());
            let (nothing, _) = $world.recv_vec_async::<u8>(NULL_RANK, 1, 0).await.unwrap();
            assert!(nothing.is_empty());
        })
    };
}

fn a_message_that_does_not_fit_is_reported_and_kept(worker: &Worker) {
    let world = worker.world();
    if world.rank() == 1 {
        for (stamp, len) in [(0, LONG), (1, LONG), (2, LONG), (3, 7), (4, 100)].repeat(2) {
            world.send(&pattern(stamp, len), 0, 1).unwrap();
        }
        return world.barrier().unwrap();
    }
    unfit_messages!(world);
    on_another_thread(worker, |world| unfit_messages!(world));
    assert_eq!(world.iprobe(1, 1), Ok(None));
    world.barrier().unwrap();
}

on_transports!([shm ucx_tcp] Job::new(2) => a_message_that_does_not_fit_is_reported_and_kept);

fn a_shared_matched_probe_takes_its_message_until_it_is_dropped(worker: &Worker) {
    on_another_thread(worker, |world| {
        assert!(world.improbe(Any, Any).unwrap().is_none());
        for text in ["first", "second"] {
            world.send(text, 0, 1).unwrap();
        }
        let [first, second] = [(); 2].map(|()| world.mprobe(0, 1).unwrap());
        let bell = Bell::new();
        let mut waiting = Box::pin(world.recv_vec_async::<u8>(0, 1, 10));
        assert!(poll_with(&mut waiting, bell.clone()).is_pending());
        drop(first);
        bell.wait_past(0);
        assert_eq!(block_on(waiting).unwrap().0, b"first");
        assert_eq!(second.recv_vec::<u8>().unwrap(), b"second");
    });
}

on_transports!([loopback] Job::new(1) =>
    a_shared_matched_probe_takes_its_message_until_it_is_dropped,
);

/// One task's future is spinning when it is set aside, or ends, while the others' have stood by.
fn tasks_that_take_turns_at_spinning_lose_no_wake_up(worker: &Worker) {
    const ROUNDS: u32 = 100;
    let (world, tasks) = (worker.world(), tokio::task::LocalSet::new());
    let slow = std::rc::Rc::new(std::cell::Cell::new(0));
    let handles = [0, 1, 2].map(|tag| {
        let (world, other, slow) = (world.clone(), 1 - world.rank(), slow.clone());
        tasks.spawn_local(async move {
            for round in 0..ROUNDS {
                let start = std::time::Instant::now();
                if world.rank() == round % 2 {
                    world.isend(vec![round], other, tag).unwrap().await.unwrap();
                    continue;
                }
                let mut aside = Box::pin(world.recv_vec_async::<u8>(world.rank(), 9, 1));
                let received = tokio::select! {
                    biased;
                    received = world.recv_vec_async::<u32>(other, tag, 4) => received,
                    () = poll_fn(|_| poll_with(&mut aside, Bell::new()).map(drop)) => unreachable!(),
                };
                assert_eq!(received.unwrap().0, [round]);
                slow.set(slow.get() + u32::from(start.elapsed() > Duration::from_millis(90)));
            }
        })
    });
    for handle in handles {
        tasks.block_on(&tokio(), handle).unwrap();
    }
    assert!(slow.get() < ROUNDS / 2, "{slow:?} waited for the tick");
    world.barrier().unwrap();
}

on_transports!([shm ucx_tcp] spinning_job(2) => tasks_that_take_turns_at_spinning_lose_no_wake_up);
