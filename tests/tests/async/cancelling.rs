//! Futures that are dropped at random poll points: each message arrives once and whole, and in order
//! for one consumer.

use std::pin::Pin;
use std::sync::Mutex;
use std::task::Poll;

use fastrand::Rng;
use taglane::{Any, Communicator, Error, Mode, SharedCommunicator, Status, Worker};
use taglane_tests::{Job, assert_pattern, on_every_transport, on_transports, pattern, seeds};

use crate::support::{Bell, block_on, on_another_thread, poll_with, spinning_job};

const SENDERS: u32 = 2;
const EACH: u64 = 20;
const TOTAL: usize = SENDERS as usize * EACH as usize;
const LONGEST: usize = 60_000;
const TASKS: usize = 4;

type Received = (Vec<u8>, Status);
type Attempt<'a> = Pin<Box<dyn Future<Output = Received> + 'a>>;

fn job(ranks: u32) -> Job {
    spinning_job(ranks).with(|settings| settings.eager_limit = Some(20_000))
}

/// Empty, whole, in pieces, and by rendezvous.
fn len_of(stamp: u64) -> usize {
    [8, 300, 18_000, LONGEST, 0, 25_000, 40][stamp as usize % 7]
}

/// A message's tag is its number, and its stamp tells its sender too.
fn stamp_of(source: u32, number: u64) -> u64 {
    u64::from(source) * EACH + number
}

fn send_all(world: &Communicator, random: &mut Rng) {
    let mut send = |number| {
        let stamp = stamp_of(world.rank(), number);
        let mode = [Mode::Standard, Mode::Synchronous][usize::from(random.u8(..4) == 0)];
        (world.isend_in(mode, pattern(stamp, len_of(stamp)), 0, number as i32)).unwrap()
    };
    for send in (0..EACH).map(&mut send).collect::<Vec<_>>() {
        block_on(send).unwrap();
    }
}

/// Checks a message, and gives its stamp.
fn check((bytes, status): Received) -> u64 {
    let stamp = stamp_of(status.source(), status.tag() as u64);
    assert_eq!((bytes.len(), status.len()), (len_of(stamp), len_of(stamp)));
    assert_pattern(&bytes, stamp);
    stamp
}

trait Inbox {
    /// One of the ways to receive the next message.
    fn attempt(&self, way: u8) -> Attempt<'_>;

    /// A receive that is never polled, and is too short for most messages.
    fn doomed(&self, len: usize) -> impl Sized;

    fn progress(&self);
}

macro_rules! inbox {
    ($($kind:ty),+) => {$(
        impl Inbox for $kind {
            fn attempt(&self, way: u8) -> Attempt<'_> {
                Box::pin(async move {
                    match way % 3 {
                        0 => self.recv_vec_async(Any, Any, LONGEST).await.unwrap(),
                        1 => self.messages(Any, Any, LONGEST).next().await.unwrap().unwrap(),
                        _ => {
                            let message = self.mprobe_async(Any, Any).await.unwrap();
                            let status = message.status();
                            (message.recv_vec_async().await.unwrap(), status)
                        }
                    }
                })
            }

            fn doomed(&self, len: usize) -> impl Sized {
                self.irecv(vec![0u8; len], Any, Any)
            }

            fn progress(&self) {
                self.iprobe(0, 999).unwrap();
                std::thread::yield_now();
            }
        }
    )+};
}

inbox!(Communicator, SharedCommunicator);

fn drop_a_short_receive(inbox: &impl Inbox, random: &mut Rng) {
    let _doomed = inbox.doomed(random.usize(..3) * random.usize(..200));
    (0..random.usize(..4)).for_each(|_| inbox.progress());
}

/// Polls a future a few times, and drops it unless it is ready.
fn try_once(inbox: &impl Inbox, random: &mut Rng) -> Option<Received> {
    if random.u8(..4) == 0 {
        drop_a_short_receive(inbox, random);
    }
    let mut attempt = inbox.attempt(random.u8(..));
    (0..random.usize(..5)).find_map(|_| match poll_with(&mut attempt, Bell::new()) {
        Poll::Ready(received) => Some(received),
        Poll::Pending => {
            inbox.progress();
            None
        }
    })
}

fn one_consumer(inbox: &impl Inbox, random: &mut Rng) {
    let mut next = [1, 2].map(|source| stamp_of(source, 0));
    for _ in 0..TOTAL {
        let early = (0..random.usize(..6)).find_map(|_| try_once(inbox, random));
        let received = early.unwrap_or_else(|| block_on(inbox.attempt(random.u8(..))));
        let next = &mut next[received.1.source() as usize - 1];
        assert_eq!(check(received), *next);
        *next += 1;
    }
}

fn assert_each_once(mut stamps: Vec<u64>) {
    stamps.sort_unstable();
    assert_eq!(stamps, Vec::from_iter(EACH..EACH + TOTAL as u64));
}

/// The tasks of one thread, which the seed schedules.
fn many_tasks(world: &Communicator, random: &mut Rng) {
    let mut tasks: Vec<_> = (0..TASKS).map(|_| world.attempt(random.u8(..))).collect();
    let mut stamps = Vec::new();
    while stamps.len() < TOTAL {
        let task = &mut tasks[random.usize(..TASKS)];
        match random.u8(..8) {
            0 => drop_a_short_receive(world, random),
            1 | 2 => *task = world.attempt(random.u8(..)),
            3 => Inbox::progress(world),
            _ => {
                if let Poll::Ready(received) = poll_with(task, Bell::new()) {
                    stamps.push(check(received));
                    *task = world.attempt(random.u8(..));
                }
            }
        }
    }
    assert_each_once(stamps);
}

fn many_threads(world: &SharedCommunicator, random: &mut Rng) {
    let stamps = Mutex::new(Vec::new());
    std::thread::scope(|threads| {
        for mut random in (0..TASKS).map(|_| random.fork()) {
            let stamps = &stamps;
            threads.spawn(move || {
                while stamps.lock().unwrap().len() < TOTAL {
                    let stamp = try_once(world, &mut random).map(check);
                    stamps.lock().unwrap().extend(stamp);
                }
            });
        }
    });
    assert_each_once(stamps.into_inner().unwrap());
}

fn no_message_is_lost_or_cut(worker: &Worker) {
    let world = worker.world();
    let consumers: [fn(&Worker, &mut Rng); 4] = [
        |worker, random| one_consumer(worker.world(), random),
        |worker, random| many_tasks(worker.world(), random),
        |worker, random| on_another_thread(worker, |world| one_consumer(&world, random)),
        |worker, random| on_another_thread(worker, |world| many_threads(&world, random)),
    ];
    for seed in seeds(1) {
        let mut random = Rng::with_seed(seed * 4 + u64::from(world.rank()));
        for consume in consumers {
            match world.rank() {
                0 => consume(worker, &mut random),
                _ => send_all(world, &mut random),
            }
            assert_eq!(worker.counters().posted, 0);
            world.barrier().unwrap();
        }
    }
    let left = world.iprobe(Any, Any);
    assert!(matches!(left, Ok(None) | Err(Error::PeerGone { .. })));
}

on_every_transport!(job(1 + SENDERS) => no_message_is_lost_or_cut);

/// Whether the message or the receive comes first, and however the receive is made.
fn a_short_receive_that_is_dropped_costs_no_bytes(worker: &Worker) {
    let world = worker.world();
    let cases = [100, 18_000, LONGEST].map(|len| (0..4).map(move |way| (len, way)));
    for (stamp, (len, way)) in (0..).zip(cases.into_iter().flatten()) {
        if world.rank() == 1 {
            world.barrier().unwrap();
            world.send(&pattern(stamp, len), 0, 1).unwrap();
            continue;
        }
        let mut persistent = world.recv_init(vec![0u8; 4], 1, 1).unwrap();
        let early = (way == 0).then(|| world.irecv(vec![0u8; 4], 1, 1).unwrap());
        (way == 1).then(|| persistent.start().unwrap());
        world.barrier().unwrap();
        let late = match way {
            2 => world.probe(1, 1).map(|_| world.irecv(vec![0u8; 4], 1, 1)),
            3 => world.mprobe(1, 1).map(|found| found.irecv(vec![0u8; 4])),
            _ => Err(Error::Stale),
        };
        let receive = early.or(late.ok().map(Result::unwrap));
        while persistent.is_active() || receive.as_ref().is_some_and(|it| it.is_active()) {
            worker.progress();
        }
        drop((receive, persistent));
        // The next one is too short as well.
        drop(world.irecv(vec![0u8; 50], 1, 1).unwrap());
        let mut whole = vec![0u8; len];
        assert_eq!(world.recv(&mut whole, 1, 1).unwrap().len(), len);
        assert_pattern(&whole, stamp);
    }
    world.barrier().unwrap();
}

on_transports!([shm sim ucx_tcp] job(2) => a_short_receive_that_is_dropped_costs_no_bytes);
