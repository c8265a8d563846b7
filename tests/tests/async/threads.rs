//! Many threads on one worker.

use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;
use std::time::Duration;

use taglane::{Any, Error, Mode, ProgressThread, Settings, SharedCommunicator, Worker};
use taglane_tests::{
    Job, assert_pattern, isolated, on_every_transport, on_transports, pattern, poll_until,
};

use crate::support::{LONG, block_on, progress_threads, thread_status};

/// Each thread exchanges numbered messages with its twin on the other rank.
fn exchange(shared: &SharedCommunicator, tag: i32) {
    let other = 1 - shared.rank();
    let len = |stamp| if stamp == 7 { LONG } else { 24 };
    let sends: Vec<_> = (0..30)
        .map(|stamp| shared.isend(pattern(stamp, len(stamp)), other, tag))
        .collect();
    for stamp in 0..30 {
        assert_eq!(shared.probe(other, tag).unwrap().len(), len(stamp));
        let (data, _) = shared.recv(vec![0u8; len(stamp)], other, tag).unwrap();
        assert_pattern(&data, stamp);
    }
    for send in sends {
        send.finish().unwrap();
    }
}

fn each_thread_keeps_its_order(worker: &Worker) {
    let duplicate = worker.world().duplicate().unwrap();
    thread::scope(|threads| {
        for (communicator, tag) in [(worker.world(), 0), (worker.world(), 1), (&duplicate, 0)] {
            let shared = communicator.share().unwrap();
            threads.spawn(move || exchange(&shared, tag));
        }
        worker.serve();
    });
    worker.world().barrier().unwrap();
}

on_every_transport!(Job::new(2).with_seeds(3) => each_thread_keeps_its_order);

/// The owner only polls, and one thread floods, until the others have had their turns.
fn no_sender_starves(worker: &Worker) {
    let (world, done) = (worker.world(), AtomicBool::new(false));
    let shared = world.share().unwrap();
    thread::scope(|threads| {
        let flood = threads.spawn(|| {
            while !done.load(Ordering::Relaxed) {
                let flood: Vec<_> = (0..200).map(|_| shared.isend(vec![0u32], 0, 9)).collect();
                flood.iter().for_each(|send| _ = send.wait().unwrap());
            }
        });
        let sender = |tag| {
            let shared = &shared;
            threads.spawn(move || (0..50u32).for_each(|n| _ = shared.send(vec![n], 0, tag)))
        };
        let (_senders, mut next) = ([0, 1, 2].map(sender), [0; 3]);
        while next != [50; 3] {
            let Some(status) = world.iprobe(0, Any).unwrap() else {
                thread::yield_now();
                continue;
            };
            let mut number = [0u32];
            world.recv(&mut number, 0, status.tag()).unwrap();
            if let Some(next) = next.get_mut(status.tag() as usize) {
                assert_eq!(std::mem::replace(next, number[0] + 1), number[0]);
            }
        }
        done.store(true, Ordering::Relaxed);
        poll_until(worker, || flood.is_finished());
    });
}

fn mistakes_are_errors(worker: &Worker) {
    let shared = worker.world().share().unwrap();
    let failure = shared.send(vec![1u8], 0, 0).unwrap_err();
    assert!(matches!(failure.error, Error::Invalid(_)));
    assert_eq!(failure.buffer, Some(vec![1]));
    thread::scope(|threads| {
        threads.spawn(move || {
            let error = |to, tag| shared.send("x", to, tag).unwrap_err().error;
            assert!(matches!(error(5, 0), Error::NoSuchRank { rank: 5, .. }));
            assert!(matches!(error(0, -1), Error::Range(_)));
            assert_eq!(shared.iprobe(Any, Any), Ok(None));

            let receive = shared.irecv(vec![0u8], 0, 1);
            assert_eq!(receive.wait_timeout(Duration::ZERO), Err(Error::Timeout));
            receive.cancel();
            assert!(receive.wait().unwrap().is_cancelled());

            shared.send("long", 0, 1).unwrap();
            assert_eq!(block_on(shared.probe_async(0, 1)).unwrap().len(), 4);
            let failure = shared.recv(vec![0u8; 2], 0, 1).unwrap_err();
            assert!(matches!(failure.error, Error::Truncated { .. }));
            assert_eq!(failure.buffer.unwrap(), b"lo");
        });
        worker.serve();
    });
}

on_transports!([loopback] Job::new(1) => no_sender_starves, mistakes_are_errors);

#[test]
fn tokio_spawns_requests_on_a_split_communicator() {
    isolated(|| {
        let ranks = progress_threads::<2>(&Settings::default());
        let reversed = |worker: &Worker| {
            let key = -(worker.world().rank() as i32);
            worker.world().split(Some(0), key)?.unwrap().share()
        };
        let [zero, one] = thread::scope(|threads| {
            let calls = [1, 0].map(|rank| &ranks[rank]);
            let calls = calls.map(|rank| threads.spawn(move || rank.run(reversed).unwrap()));
            calls.map(|call| call.join().unwrap())
        });
        assert_eq!((zero.rank(), one.rank()), (0, 1));
        let mut builder = tokio::runtime::Builder::new_multi_thread();
        builder.worker_threads(2).build().unwrap().block_on(async {
            let receives = (0..100).map(|tag| tokio::spawn(one.irecv(vec![0], 0, tag)));
            let receives: Vec<_> = receives.collect();
            for tag in 0..100 {
                let zero = zero.clone();
                tokio::spawn(async move { zero.isend(vec![tag], 1, tag).await.unwrap() });
            }
            for (tag, receive) in (0..).zip(receives) {
                assert_eq!(receive.await.unwrap().unwrap().0, [tag]);
            }
        });
    });
}

#[test]
fn an_idle_progress_thread_sleeps_and_a_submission_wakes_it() {
    isolated(|| {
        let progress = ProgressThread::spawn(Worker::from_env).unwrap();
        let mut slow = 0;
        for _ in 0..20 {
            while !thread_status("taglane-worker", "State:")[0].starts_with('S') {
                thread::sleep(Duration::from_millis(1));
            }
            let send = progress.world().isend("x", 0, 0);
            slow += u32::from(send.wait_timeout(Duration::from_millis(80)).is_err());
        }
        assert!(slow < 10, "{slow} sends waited for the tick");
    });
}

#[test]
fn closing_delivers_sends_and_fails_the_rest() {
    isolated(|| {
        let mut settings = Settings::default();
        settings.linger = Duration::from_millis(300);
        let [zero, one] = progress_threads(&settings);
        let world = zero.world().clone();
        let receive = world.irecv(vec![5u8], 1, 0);
        let prober = world.clone();
        let probe = thread::spawn(move || prober.probe(1, 0));
        drop(world.isend("last words", 1, 1));
        let unmatched = world.isend_in(Mode::Synchronous, "unheard", 1, 2);
        assert!(matches!(zero.close(), Err(Error::Undelivered { .. })));

        let failure = receive.finish().unwrap_err();
        assert_eq!(
            (failure.error, failure.buffer),
            (Error::Closed, Some(vec![5]))
        );
        let failure = unmatched.finish().unwrap_err();
        assert_eq!((failure.error, failure.buffer), (Error::Closed, None));
        assert_eq!(probe.join().unwrap(), Err(Error::Closed));
        assert_eq!(world.send("late", 1, 0).unwrap_err().error, Error::Closed);
        let (words, _) = one.world().recv(vec![0u8; 10], 0, 1).unwrap();
        assert_eq!(words, b"last words");
    });
}

#[test]
fn a_progress_thread_passes_on_errors_and_panics() {
    isolated(|| {
        let refused = ProgressThread::spawn(|| Err(Error::Timeout));
        assert_eq!(refused.unwrap_err(), Error::Timeout);
        let progress = ProgressThread::spawn(Worker::from_env).unwrap();
        let call = || progress.run::<()>(|_| panic!("this call panics on purpose"));
        assert!(std::panic::catch_unwind(std::panic::AssertUnwindSafe(call)).is_err());
        assert_eq!(progress.run(|worker| Ok(worker.world().size())), Ok(1));
    });
}

/// Under a flood, the worker's own calls always find their messages there already.
#[test]
fn a_worker_that_never_has_to_wait_still_serves_other_threads() {
    let receives: [fn(&taglane::Communicator); 2] = [
        |world| _ = world.recv(&mut [0u8], 0, 1).unwrap(),
        |world| _ = world.irecv(vec![0u8], 0, 1).unwrap().wait().unwrap(),
    ];
    taglane_tests::isolated(|| {
        for receive in receives {
            let worker = Worker::from_env().unwrap();
            let (world, shared) = (worker.world(), worker.world().share().unwrap());
            (0..2).for_each(|_| world.send(&[1u8], 0, 1).unwrap());
            let send = shared.isend(vec![2u8], 0, 2);
            receive(world);
            assert!(send.test().unwrap().is_some());
        }
    });
}
