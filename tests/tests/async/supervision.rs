//! Learning how ranks have left, and carrying on without them.

use std::task::Poll;
use std::thread;

use taglane::{Any, Departure, Error, Settings, Worker};
use taglane_tests::{Job, Net, isolated, on_transports, pause};

use crate::support::{Bell, LONG, block_on, on_another_thread, poll_with, progress_threads, tokio};
use crate::work_queue;

/// Rank 1 closes, rank 2 panics and rank 3 is killed, each when the test says so.
fn departures_tell_their_causes(net: &str, is_shared: bool) {
    let job = Job::new(4).spawn(Net::named(net), |worker| {
        let world = worker.world();
        let reversed = world
            .split(Some(0), -(world.rank() as i32))
            .unwrap()
            .unwrap();
        if world.rank() != 0 {
            world.recv(&mut 0u8, 0, 1).unwrap();
            world.send(&0u8, 0, 1).unwrap();
            pause("ready");
            return assert_eq!(world.rank(), 1, "this rank panics on purpose");
        }
        for rank in 1..4 {
            world.sendrecv(&0u8, rank, 1, &mut 0u8, rank, 1).unwrap();
        }
        macro_rules! watch {
            ($world:expr) => {{
                let mut departures = $world.departures().unwrap();
                let expected = [
                    (2, Departure::Closed),
                    (1, Departure::Panicked),
                    (0, Departure::Lost),
                ];
                for expected in expected {
                    assert!(poll_with(&mut Box::pin(departures.next()), Bell::new()).is_pending());
                    taglane_tests::announce("watching");
                    let gone = block_on(departures.next()).unwrap();
                    assert_eq!((gone.rank, gone.departure), expected, "{}", gone.cause);
                }
                assert_eq!(block_on(departures.next()), None);
                assert_eq!(
                    block_on($world.departures().unwrap().next()).unwrap().rank,
                    2
                );
                let mut messages = $world.messages::<u8>(1, 5, 10);
                assert!(matches!(
                    block_on(messages.next()),
                    Some(Err(Error::PeerGone { .. }))
                ));
                assert!(block_on(messages.next()).is_none());
                assert!(block_on($world.messages::<u8>(2, 5, 10).next()).is_none());
            }};
        }
        if !is_shared {
            watch!(reversed);
            // The first of the world's other members is the one that closed.
            let last = block_on(world.messages::<u8>(Any, 5, 10).next());
            let Some(Err(Error::PeerGone { departure, .. })) = last else {
                panic!("the stream ended with {last:?}");
            };
            return assert_eq!(departure, Departure::Panicked);
        }
        thread::scope(|threads| {
            let shared = reversed.share().unwrap();
            threads.spawn(move || watch!(shared));
            worker.serve();
        });
    });
    let Some(mut job) = job else { return };
    (1..4).for_each(|rank| job.expect(rank, "ready"));
    for rank in 1..4 {
        job.expect(0, "watching");
        match rank {
            3 => job.kill(rank),
            _ => job.resume(rank),
        }
    }
    job.finish(&[2, 3]);
}

#[test]
fn departures_tell_their_causes_on_shm() {
    departures_tell_their_causes("shm", false);
    departures_tell_their_causes("shm", true);
}

#[test]
fn departures_tell_their_causes_on_tcp() {
    departures_tell_their_causes("ucx_tcp", true);
    departures_tell_their_causes("ofi_tcp", false);
}

fn an_inbox_that_is_kept_open_outlasts_the_other_ranks(worker: &Worker) {
    let (world, plain) = (worker.world(), worker.world().duplicate().unwrap());
    world.keep_inbox_open();
    world.barrier().unwrap();
    if world.rank() == 1 {
        return;
    }
    let posted = world.irecv(vec![0u8], Any, 2).unwrap();
    // This fails at the tick that would have failed the other too.
    let failure = block_on(plain.irecv(vec![0u8], Any, 1).unwrap()).unwrap_err();
    assert!(matches!(failure.error, Error::PeerGone { rank: 1, .. }));
    world.send(&2u8, 0, 2).unwrap();
    assert_eq!(posted.finish().unwrap().0, [2]);
    on_another_thread(worker, |world| {
        let mut inbox = world.messages::<u8>(Any, 1, 10);
        let mut next = Box::pin(inbox.next());
        assert!((0..3).all(|_| poll_with(&mut next, Bell::new()).is_pending()));
        world.send("own", 0, 1).unwrap();
        assert_eq!(block_on(next).unwrap().unwrap().0, b"own");
    });
}

on_transports!([shm ucx_tcp] Job::new(2) => an_inbox_that_is_kept_open_outlasts_the_other_ranks);

#[test]
fn closing_ends_the_streams_of_other_threads() {
    isolated(|| {
        let [zero, _one] = progress_threads(&Settings::default());
        let (world, bell) = (zero.world().clone(), Bell::new());
        let mut messages = world.messages::<u8>(Any, Any, 1);
        let mut departures = world.departures().unwrap();
        let mut both = Box::pin(async { tokio::join!(messages.next(), departures.next()) });
        assert!(poll_with(&mut both, bell.clone()).is_pending());
        zero.close().unwrap();
        bell.wait_past(0);
        assert_eq!(poll_with(&mut both, bell), Poll::Ready((None, None)));
        assert_eq!(
            block_on(world.recv_vec_async::<u8>(1, 1, 1)),
            Err(Error::Closed)
        );
        assert_eq!(world.departures().unwrap_err(), Error::Closed);
    });
}

#[test]
fn the_work_queue_outlives_a_slow_job_and_a_crash() {
    assert!(
        include_str!("../../../pml/examples/work_queue.rs")
            .lines()
            .count()
            < 150
    );
    isolated(|| {
        let [zero, workers @ ..] = progress_threads::<4>(&Settings::default());
        let workers = workers.map(|progress| {
            thread::spawn(move || {
                tokio()
                    .block_on(work_queue::work(progress.world()))
                    .unwrap();
                progress.close().unwrap();
            })
        });
        let summary = tokio()
            .block_on(work_queue::supervise(zero.world()))
            .unwrap();
        assert_eq!(
            summary.words,
            (0..24).map(|job| (job, 100 * job * job)).collect()
        );
        assert_ne!(summary.timeouts, 0);
        for (rank, worker) in (1..).zip(workers) {
            let gone = summary.departures.iter().find(|gone| gone.rank == rank);
            let expected = worker
                .join()
                .map_or(Departure::Panicked, |()| Departure::Closed);
            assert_eq!(gone.unwrap().departure, expected);
        }
        let crashes = summary
            .departures
            .iter()
            .filter(|it| it.departure == Departure::Panicked);
        assert_eq!(crashes.count(), 1);
        zero.close().unwrap();
    });
}

/// Rank 1 leaves with a long answer that was never fetched, and rank 2 does all the work.
#[test]
fn the_work_queue_outlives_an_answer_that_is_lost() {
    isolated(|| {
        let mut settings = Settings::default();
        settings.linger = std::time::Duration::from_millis(50);
        let [zero, one, two] = progress_threads(&settings);
        drop(one.world().isend(vec![b' '; LONG], 0, 2));
        zero.world().probe(1, 2).unwrap();
        one.close().unwrap_err();
        let worker = thread::spawn(move || {
            loop {
                let (order, _) = two.world().recv_vec::<u8>(0, 1, 1 << 20).unwrap();
                let order: serde_json::Value = serde_json::from_slice(&order).unwrap();
                let Some(count) = order.get("Count") else {
                    return two.close().unwrap();
                };
                let answer = format!(r#"{{"job":{},"words":1}}"#, count["job"]);
                two.world().send(answer, 0, 2).unwrap();
            }
        });
        let summary = tokio().block_on(work_queue::supervise(zero.world()));
        assert_eq!(summary.unwrap().words.len(), 24);
        worker.join().unwrap();
    });
}
