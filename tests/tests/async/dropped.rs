//! Receives that are dropped at every stage lose no message and keep the order.

use std::task::Poll;

use taglane::{Any, Worker};
use taglane_tests::{Job, assert_pattern, on_every_transport, on_transports, pattern};

use crate::support::{Bell, block_on, poll_with};

const COUNT: u64 = 60;
const ROOM: usize = 100_000;

fn job() -> Job {
    Job::new(2).with(|settings| settings.eager_limit = Some(20_000))
}

/// Whole, in pieces, and by rendezvous.
fn len_of(stamp: u64) -> usize {
    [8, 300, 18_000, ROOM, 40][stamp as usize % 5]
}

fn send_all(worker: &Worker) {
    let send = |stamp| {
        let data = pattern(stamp, len_of(stamp));
        worker.world().isend(data, 0, stamp as i32 % 3).unwrap()
    };
    for send in (0..COUNT).map(send).collect::<Vec<_>>() {
        block_on(send).unwrap();
    }
}

/// Before each message is taken, a few receives are started, run for a while, and dropped in any
/// order. `run` gives them time without reporting any.
fn receive_all<F>(start: impl Fn(Option<i32>) -> F, run: impl Fn())
where
    F: Future<Output: Received> + Unpin,
{
    let mut random = fastrand::Rng::with_seed(7);
    for stamp in 0..COUNT {
        for _ in 0..random.usize(..3) {
            let mut doomed: Vec<F> = (0..random.usize(1..5))
                .map(|_| start(random.bool().then(|| random.i32(0..3))))
                .collect();
            random.shuffle(&mut doomed);
            for future in doomed {
                (0..random.usize(..4)).for_each(|_| run());
                drop(future);
            }
        }
        // As in a select loop: it is polled, and dropped unless it is ready.
        let mut tries = 0..random.usize(..4);
        let received = loop {
            let mut future = start(None);
            if tries.next().is_none() {
                break block_on(future);
            }
            if let Poll::Ready(received) = poll_with(&mut future, Bell::new()) {
                break received;
            }
            run();
        };
        let bytes = received.bytes();
        assert_eq!(bytes.len(), len_of(stamp), "message {stamp}");
        assert_pattern(&bytes, stamp);
    }
}

trait Received {
    fn bytes(self) -> Vec<u8>;
}

impl<E: std::fmt::Debug> Received for Result<(Vec<u8>, taglane::Status), E> {
    fn bytes(self) -> Vec<u8> {
        let (mut buffer, status) = self.unwrap();
        buffer.truncate(status.len());
        buffer
    }
}

fn futures_of_the_worker(worker: &Worker) {
    let world = worker.world();
    match world.rank() {
        0 => receive_all(
            |tag| world.irecv(vec![0u8; ROOM], 1, tag).unwrap().into_future(),
            || _ = worker.progress(),
        ),
        _ => send_all(worker),
    }
    world.barrier().unwrap();
    assert_eq!(world.iprobe(world.rank(), Any).unwrap(), None);
    assert_eq!(worker.counters().unexpected, 0);
}

fn futures_of_another_thread(worker: &Worker) {
    let world = worker.world();
    match world.rank() {
        0 => std::thread::scope(|threads| {
            let shared = world.share().unwrap();
            threads.spawn(move || {
                receive_all(
                    |tag| shared.irecv(vec![0u8; ROOM], 1, tag),
                    || _ = shared.iprobe(1, 9).unwrap(),
                );
            });
            worker.serve();
        }),
        _ => send_all(worker),
    }
    world.barrier().unwrap();
    assert_eq!(worker.counters().unexpected, 0);
}

on_every_transport!(job() => futures_of_the_worker);
on_transports!([shm sim ucx_tcp] job().with_seeds(3) => futures_of_another_thread);
