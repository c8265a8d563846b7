//! Requests as futures, on a bare executor and on tokio.

use std::cell::RefCell;
use std::sync::Arc;
use std::task::{Poll, Wake};
use std::thread::sleep;
use std::time::{Duration, Instant};

use taglane::{Any, Communicator, Error, Worker};
use taglane_tests::{Job, assert_pattern, meet, on_every_transport, on_transports, pattern};

use crate::support::{Bell, LONG, block_on, count_wakes, poll_with, thread_status, tokio};

fn messages_of_every_protocol_are_awaited(worker: &Worker) {
    let world = worker.world();
    let other = 1 - world.rank();
    block_on(async {
        for (stamp, len) in (0..).zip([0, 8, 5000, LONG, 8]) {
            let send = world.isend(pattern(stamp, len), other, 3).unwrap();
            assert_eq!(world.probe_async(Any, Any).await.unwrap().len(), len);
            let receive = world.irecv(vec![0u8; len], other, 3).unwrap();
            assert_pattern(&receive.await.unwrap().0, stamp);
            send.await.unwrap();
        }
        let mut receive = world.recv_init(vec![0u32], other, 4).unwrap();
        for round in 0..20u32 {
            receive.start().unwrap();
            world.isend(vec![round], other, 4).unwrap().await.unwrap();
            assert_eq!((&receive).await.unwrap().len(), 4);
            assert_eq!(receive.buffer().unwrap(), [round]);
        }
        let send = world.isend("claimed", other, 5).unwrap();
        let message = world.mprobe_async(other, 5).await.unwrap();
        assert_eq!(message.recv_vec::<u8>().unwrap(), b"claimed");
        send.await.unwrap();
    });
}

/// Each lost wake-up costs a tick of 100 ms, and a busy loop takes thousands of wake-ups.
fn no_wake_up_is_lost(worker: &Worker) {
    const ROUNDS: u32 = 200;
    let world = worker.world();
    let other = 1 - world.rank();
    let mut slow = 0;
    for round in 0..ROUNDS {
        let start = Instant::now();
        if world.rank() == round % 2 {
            sleep(Duration::from_micros(fastrand::u64(..200)));
            block_on(world.isend(vec![round], other, 0).unwrap()).unwrap();
        } else {
            let (got, _) = block_on(world.irecv(vec![0u32], other, 0).unwrap()).unwrap();
            assert_eq!(got, [round]);
        }
        slow += u32::from(start.elapsed() > Duration::from_millis(90));
    }
    assert!(slow < ROUNDS / 4, "{slow} rounds waited for the tick");
}

on_every_transport!(Job::new(2) => messages_of_every_protocol_are_awaited);
on_every_transport!(Job::new(2).with_seeds(2) => no_wake_up_is_lost);

fn an_idle_future_sleeps_with_signals_blocked(worker: &Worker) {
    let world = worker.world();
    world.barrier().unwrap();
    if world.rank() == 1 {
        sleep(Duration::from_millis(500));
        return world.send(&[1u8], 0, 0).unwrap();
    }
    assert!(thread_status("taglane-watcher", "SigBlk:").is_empty());
    let start = Instant::now();
    let (received, wakes) = count_wakes(world.irecv(vec![0u8], 1, 0).unwrap());
    received.unwrap();
    let ticks = start.elapsed().as_millis() as usize / 100;
    assert!(wakes <= 2 * ticks + 6, "{wakes} wake-ups in {ticks} ticks");
    let masks = thread_status("taglane-watcher", "SigBlk:");
    let mask = u64::from_str_radix(&masks[0], 16).unwrap();
    for signal in [libc::SIGINT, libc::SIGTERM, libc::SIGCHLD, libc::SIGUSR1] {
        assert_ne!(mask & 1 << (signal - 1), 0);
    }
}

fn a_peer_that_leaves_fails_the_future(worker: &Worker) {
    let world = worker.world();
    world.barrier().unwrap();
    if world.rank() == 0 {
        let failure = block_on(world.irecv(vec![7u8], 1, 0).unwrap()).unwrap_err();
        assert!(matches!(failure.error, Error::PeerGone { rank: 1, .. }));
        assert_eq!(failure.buffer, [7]);
    }
}

fn tokio_selects_and_times_out(worker: &Worker) {
    let world = worker.world();
    tokio().block_on(async {
        let receive = |tag| world.irecv(vec![0u8], 0, tag).unwrap();
        if world.rank() == 0 {
            meet();
            return world.send(&[2u8], 1, 2).unwrap();
        }
        let soon = Duration::from_millis(20);
        assert!(tokio::time::timeout(soon, receive(2)).await.is_err());
        meet();
        let other = world.irecv(vec![0u8], 1, 1).unwrap();
        tokio::select! {
            _ = other => panic!("nobody sent tag 1"),
            got = receive(2) => assert_eq!(got.unwrap().0, [2]),
        }
        assert_eq!(worker.counters().posted, 0);
    });
}

/// The future that was polled last is the first to be woken, but nobody polls it again.
fn a_future_set_aside_holds_up_no_other(worker: &Worker) {
    let world = worker.world();
    if world.rank() == 1 {
        meet();
        world.send(&[1u8], 0, 1).unwrap();
        return world.barrier().unwrap();
    }
    let bell = Bell::new();
    let mut wanted = world.irecv(vec![0u8], 1, 1).unwrap().into_future();
    let mut rings = bell.rings();
    assert!(poll_with(&mut wanted, bell.clone()).is_pending());
    let receive = |_| world.irecv(vec![0u8], 1, 2).unwrap().into_future();
    let mut aside: Vec<_> = (0..50).map(receive).collect();
    for future in &mut aside {
        assert!(poll_with(future, Bell::new()).is_pending());
    }
    meet();
    loop {
        bell.wait_past(rings);
        rings = bell.rings();
        if poll_with(&mut wanted, bell.clone()).is_ready() {
            break;
        }
    }
    world.barrier().unwrap();
}

on_transports!([shm ucx_tcp] Job::new(2) =>
    a_peer_that_leaves_fails_the_future,
    tokio_selects_and_times_out,
    a_future_set_aside_holds_up_no_other,
);
on_transports!([shm] Job::new(2) => an_idle_future_sleeps_with_signals_blocked);

fn another_call_wakes_every_future_of_a_request(worker: &Worker) {
    let world = worker.world();
    let request = world.irecv(vec![0u8], 0, 1).unwrap();
    let bells = [Bell::new(), Bell::new()];
    let mut futures = [(&request).into_future(), (&request).into_future()];
    for (future, bell) in futures.iter_mut().zip(&bells) {
        assert!(poll_with(future, bell.clone()).is_pending());
    }
    request.cancel();
    for (future, bell) in futures.iter_mut().zip(&bells) {
        bell.wait_past(0);
        let outcome = poll_with(future, bell.clone());
        assert!(matches!(outcome, Poll::Ready(Ok(status)) if status.is_cancelled()));
    }
    world.send(&[1u8], 0, 1).unwrap();
}

fn many_futures_are_each_woken_a_few_times(worker: &Worker) {
    const COUNT: i32 = 2000;
    let world = worker.world();
    let local = tokio::task::LocalSet::new();
    let polls = std::rc::Rc::new(std::cell::Cell::new(0));
    for tag in 0..COUNT {
        let (world, polls) = (world.clone(), polls.clone());
        local.spawn_local(async move {
            let mut receive = world.irecv(vec![0], 0, tag).unwrap().into_future();
            let counted = std::future::poll_fn(|task| {
                polls.set(polls.get() + 1);
                std::pin::Pin::new(&mut receive).poll(task)
            });
            assert_eq!(counted.await.unwrap().0, [tag]);
            world
                .send(&[tag - 1], 0, (tag + COUNT - 1) % COUNT)
                .unwrap();
        });
    }
    world.send(&[COUNT - 1], 0, COUNT - 1).unwrap();
    tokio().block_on(local);
    assert!(polls.get() < 50 * COUNT, "{} polls", polls.get());
}

thread_local! {
    static WORLD: RefCell<Option<Communicator>> = const { RefCell::new(None) };
}

/// Calls into the library if it is on the worker's thread, and then panics.
struct Unruly(Arc<Bell>);

impl Wake for Unruly {
    fn wake(self: Arc<Self>) {
        if let Some(world) = WORLD.with_borrow(Clone::clone) {
            world.iprobe(Any, 99).unwrap();
        }
        self.0.clone().wake();
        panic!("this waker panics on purpose");
    }
}

/// A shared request's waker runs in the middle of the scope's wait, which must go on.
fn a_waker_may_panic_and_call_in(worker: &Worker) {
    let world = worker.world();
    WORLD.set(Some(world.clone()));
    let (shared, bell) = (world.share().unwrap(), Bell::new());
    let unruly = || Arc::new(Unruly(bell.clone()));
    let mut local = world.irecv(vec![0u8], 0, 1).unwrap().into_future();
    let mut remote = shared.irecv(vec![0u8], 0, 2);
    assert!(poll_with(&mut local, unruly()).is_pending());
    assert!(poll_with(&mut remote, unruly()).is_pending());
    let mut last = [0u8];
    std::thread::scope(|threads| {
        threads.spawn(|| {
            shared.send(vec![1u8], 0, 1).unwrap();
            shared.send(vec![2u8], 0, 2).unwrap();
            while bell.rings() < 2 {
                std::thread::yield_now();
            }
            shared.send(vec![3u8], 0, 3).unwrap();
        });
        let scope = world.scope(|scope| scope.irecv(&mut last, 0, 3).map(drop));
        scope.unwrap();
    });
    assert_eq!(last, [3]);
    assert_eq!(block_on(local).unwrap().0, [1]);
    assert_eq!(block_on(remote).unwrap().0, [2]);
    WORLD.take();
}

on_transports!([loopback] Job::new(1) =>
    another_call_wakes_every_future_of_a_request,
    many_futures_are_each_woken_a_few_times,
    a_waker_may_panic_and_call_in,
);

#[test]
fn closing_wakes_futures_and_ends_the_watcher() {
    taglane_tests::isolated(|| {
        let worker = Worker::from_env().unwrap();
        let bell = Bell::new();
        let receive = worker.world().irecv(vec![0u8], 0, 0).unwrap();
        let mut receive = receive.into_future();
        assert!(poll_with(&mut receive, bell.clone()).is_pending());
        worker.close().unwrap();
        bell.wait_past(0);
        assert_eq!(block_on(receive).unwrap_err().error, Error::Closed);
        while !thread_status("taglane-watcher", "State:").is_empty() {
            std::thread::yield_now();
        }
    });
}

#[test]
#[allow(unsafe_code)]
fn with_no_descriptors_left_futures_still_complete() {
    let output = taglane_tests::Isolated::default().run(|| {
        let worker = Worker::from_env().unwrap();
        let world = worker.world();
        let none = libc::rlimit {
            rlim_cur: 0,
            rlim_max: 0,
        };
        // SAFETY: the pointer is to a local.
        assert_eq!(unsafe { libc::setrlimit(libc::RLIMIT_NOFILE, &none) }, 0);
        assert!(matches!(worker.descriptor(), Err(Error::Exhausted(_))));
        assert!(matches!(world.share(), Err(Error::Exhausted(_))));
        let bell = Bell::new();
        let mut receive = world.irecv(vec![0u8], 0, 0).unwrap().into_future();
        assert!(poll_with(&mut receive, bell.clone()).is_pending());
        assert_eq!(bell.rings(), 1);
        world.send(&[4u8], 0, 0).unwrap();
        assert_eq!(block_on(receive).unwrap().0, [4]);
    });
    assert!(output.unwrap().contains("futures poll and never sleep"));
}
