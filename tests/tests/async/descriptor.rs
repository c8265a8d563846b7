//! The worker's descriptor, under poll(2) and under tokio.
#![allow(unsafe_code)]

use std::os::fd::AsRawFd;
use std::time::{Duration, Instant};

use taglane::Worker;
use taglane_tests::{Job, assert_pattern, on_every_transport, on_transports, pattern};
use tokio::io::{Interest, unix::AsyncFd};

use crate::support::{LONG, tokio};

fn is_readable(worker: &Worker, within_ms: i32) -> bool {
    let mut entry = libc::pollfd {
        fd: worker.descriptor().unwrap().as_raw_fd(),
        events: libc::POLLIN,
        revents: 0,
    };
    // SAFETY: the pointer is to one local entry.
    unsafe { libc::poll(&mut entry, 1, within_ms) == 1 }
}

/// Each lost wake-up costs a tick of 100 ms.
fn tokio_sleeps_on_it_and_loses_no_wake_up(worker: &Worker) {
    const ROUNDS: u64 = 100;
    let world = worker.world();
    let other = 1 - world.rank();
    tokio().block_on(async {
        let descriptor = worker.descriptor().unwrap();
        // SAFETY: a borrowed descriptor stays open for as long as it is held.
        let descriptor = unsafe { AsyncFd::register_with_interest(descriptor, Interest::READABLE) };
        let descriptor = descriptor.unwrap();
        let mut slow = 0;
        for round in 0..ROUNDS {
            let (start, len) = (Instant::now(), if round == 5 { LONG } else { 16 });
            let receives = round % 2 == u64::from(other);
            let request = match receives {
                true => world.irecv(vec![0u8; len], other, 0).unwrap(),
                false => world.isend(pattern(round, len), other, 0).unwrap(),
            };
            loop {
                worker.prepare_sleep().unwrap();
                if request.test().unwrap().is_some() {
                    break;
                }
                descriptor.readable().await.unwrap().clear_ready();
            }
            assert_pattern(&request.finish().unwrap().0, round);
            slow += u64::from(start.elapsed() > Duration::from_millis(90));
        }
        assert!(slow < ROUNDS / 4, "{slow} rounds waited for the tick");
    });
}

on_every_transport!(Job::new(2).with_seeds(2) => tokio_sleeps_on_it_and_loses_no_wake_up);

/// Nothing that a rank does to itself reaches a device, so only the engine can tell the sleeper.
fn other_calls_make_it_readable(worker: &Worker) {
    let world = worker.world();
    let shared = world.share().unwrap();
    let wakes = |what: &str, action: &mut dyn FnMut()| {
        // It is well inside a tick, unless the machine is slow, which can only make it readable.
        while {
            worker.prepare_sleep().unwrap();
            is_readable(worker, 2)
        } {}
        action();
        assert!(is_readable(worker, 30), "{what} woke nobody");
    };
    world.send(&[0u8], 0, 0).unwrap();
    wakes("a send", &mut || world.send(&[1u8], 0, 1).unwrap());
    let mut receive = Some(world.irecv(vec![0u8], 0, 1).unwrap());
    wakes("a message given back", &mut || drop(receive.take()));
    let mut message = Some(world.mprobe(0, 0).unwrap());
    wakes("a dropped probe", &mut || drop(message.take()));
    let posted = world.irecv(vec![0u8; 20_000], 0, 3).unwrap();
    wakes("a long send", &mut || {
        drop(world.isend(vec![1u8; 20_000], 0, 3))
    });
    assert!(posted.wait().is_ok());
    wakes("another thread", &mut || drop(shared.isend("x", 0, 2)));
}

on_transports!([loopback] Job::new(1) => other_calls_make_it_readable);
