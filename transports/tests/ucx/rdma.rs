//! What the route of an RDMA device costs in calls of the library, as `stand_in.c` counts them.

use std::time::Duration;

use taglane_transports::conformance::Verdict;
use taglane_transports::{Medium, Outcome, Protection, Transfer, driver};

use crate::harness::*;
use crate::stand_in::STAND_IN;
use crate::threads::Threads;
use crate::wires;

/// The route that `auto` takes.
const RDMA: Env = &[AS_RDMA[0], AS_RDMA[2], AS_RDMA[3]];

/// The stand-in's `stand_in_counts`.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
struct Counts {
    sends: i64,
    puts: i64,
    gets: i64,
    flushes: i64,
    mappings: i64,
    others: i64,
    untyped: i64,
    unregistered: i64,
    caches_refused: i64,
}

/// The counts since the last call, apart from `others`.
fn take_counts() -> Counts {
    // SAFETY: the stand-in is loaded, the symbol has this layout, and only this thread counts.
    let counts = unsafe {
        let library = libloading::Library::new(&*STAND_IN).unwrap();
        library
            .get::<*mut Counts>(b"stand_in_counts")
            .unwrap()
            .replace(Counts::default())
    };
    Counts {
        others: 0,
        ..counts
    }
}

fn run_until_idle(a: &mut Rank, b: &mut Rank, value: u64) {
    wait_until("completions", || {
        a.progress();
        b.progress();
        a.completed() == a.pending && b.word() == value
    });
}

fn warm_pair() -> [Rank; 2] {
    let [mut a, mut b] = Rank::pair();
    assert!(a.put_signal(0, 1, 0).unwrap());
    run_until_idle(&mut a, &mut b, 1);
    take_counts();
    [a, b]
}

#[test]
fn a_short_put_and_its_signal_are_one_message_and_a_long_one_is_pulled() {
    isolated(&[RDMA], || {
        let [mut a, mut b] = warm_pair();
        // A pull takes a request and an answer.
        for (len, sends, gets) in [(8, 1, 0), (4000, 1, 0), (1 << 20, 2, 1)] {
            a.bytes()[..len].fill(len as u8 + 1);
            assert!(a.put_signal(len, len as u64, 0).unwrap());
            run_until_idle(&mut a, &mut b, len as u64);
            assert!(a.bytes()[..len] == b.bytes()[..len]);
            assert_eq!(
                take_counts(),
                Counts {
                    sends,
                    gets,
                    ..Counts::default()
                },
                "{len} bytes"
            );
        }
    });
}

#[test]
fn short_transfers_of_the_callers_memory_register_nothing() {
    isolated(&[RDMA], || {
        const LEN: usize = 16 << 10;
        let [mut a, mut b] = warm_pair();
        for round in 1..=20 {
            let mut buffers = [vec![round; LEN], vec![0; LEN]];
            for (index, buffer) in buffers.iter_mut().enumerate() {
                // SAFETY: the buffer outlives its registration, which ends after the transfer.
                unsafe {
                    let local =
                        a.transport
                            .register(buffer.as_mut_ptr(), LEN, Protection::ReadWrite);
                    let (op, transfer) = (
                        a.op(0),
                        Transfer {
                            local: local.unwrap(),
                            ..a.transfer(LEN)
                        },
                    );
                    let outcome = match index {
                        0 => a.transport.put(op, transfer),
                        _ => a.transport.get(op, transfer),
                    };
                    a.pending += usize::from(outcome.unwrap() == Outcome::Pending);
                    assert!(a.flush(1).unwrap());
                    run_until_idle(&mut a, &mut b, 1);
                    a.transport.release(transfer.local);
                }
            }
            assert!(buffers[0] == buffers[1]);
        }
        // The one mapping holds the buffers that they are copied through.
        let Counts {
            puts,
            gets,
            mappings,
            untyped,
            unregistered,
            ..
        } = take_counts();
        assert_eq!(
            [puts, gets, mappings, untyped, unregistered],
            [20, 20, 1, 0, 0]
        );
    });
}

#[test]
fn the_rings_of_200_peers_take_a_few_mappings() {
    isolated(&[RDMA], || {
        let mut transport = open(&config(0, 201)).unwrap();
        take_counts();
        for _ in 0..2 * 200 {
            transport.allocate(40_000).unwrap();
        }
        assert!((1..=6).contains(&take_counts().mappings));
    });
}

#[test]
fn the_cache_is_refused_where_taglane_has_loaded_ucx_without_hooks() {
    isolated(&[RDMA], || {
        assert_eq!(
            open(&config(0, 2)).unwrap().capabilities().medium,
            Medium::Direct
        );
        assert!(take_counts().caches_refused > 0);
    });
}

#[test]
fn the_cache_is_kept_where_the_program_has_loaded_ucx() {
    isolated(&[RDMA], || {
        // SAFETY: the library is UCX behind the stand-in, and is never unloaded.
        std::mem::forget(unsafe { libloading::Library::new(&*STAND_IN) }.unwrap());
        open(&config(0, 2)).unwrap();
        assert_eq!(take_counts().caches_refused, 0);
    });
}

#[test]
fn tcp_counts_as_sockets() {
    isolated(&[TCP], || {
        assert_eq!(
            open(&config(0, 2)).unwrap().capabilities().medium,
            Medium::Sockets
        );
    });
}

/// One setting gives rails to puts and gets. TCP has only puts of its own, so those show that it
/// holds. `make test-new-ucx` runs this on a UCX that has rails.
#[test]
fn long_transfers_take_two_rails_where_ucx_can() {
    const WIRES: [&str; 2] = ["rail0", "rail1"];
    const TIMEOUT: Duration = Duration::from_secs(60);
    let devices = ("UCX_NET_DEVICES", "rail0,rail1");
    let environment = [TCP[0], AS_RDMA[3], devices, ("TAGLANE_TEST_RAILS", "")];
    let byte = |at: usize| (at % 251) as u8;
    isolated_behind(wires::WRAPPER, &[&environment], || {
        if let Some(mut socket) = as_peer() {
            wires::accept(&WIRES, &mut socket);
            let mut rank = Rank::join(1, TIMEOUT, &mut socket);
            (rank.bytes().iter_mut().zip(0..)).for_each(|(place, at)| *place = byte(at));
            resume(&mut socket);
            return rank.run_until("the other to leave", |rank| rank.gone().is_some());
        }
        let (mut child, mut socket) = wires::spawn_host(&WIRES);
        let mut rank = Rank::join(0, TIMEOUT, &mut socket);
        rank.serve_until_resumed(&mut socket);
        take_counts();
        assert!(rank.get(LEN - 8, 0).unwrap());
        rank.run_until("the get", |rank| rank.completed() == rank.pending);
        assert!(rank.bytes().iter().copied().eq((0..LEN - 8).map(byte)));
        let before = WIRES.map(wires::sent);
        // SAFETY: both regions last as long as the transport, and the source stays as it is.
        let outcome = unsafe { rank.transport.put(rank.op(1), rank.transfer(LEN - 8)) };
        rank.pending += usize::from(outcome.unwrap() == Outcome::Pending);
        assert!(rank.flush(2).unwrap());
        rank.run_until("the put", |rank| rank.completed() == rank.pending);
        let counts = take_counts();
        assert_eq!((counts.gets, counts.puts), (1, 1));

        // It reads "UCX 1.13.1 on ...". The protocols that use rails are the default from 1.16.
        let description = rank.transport.describe();
        let minor: u32 = description.split('.').nth(1).unwrap().parse().unwrap();
        let sent = [0, 1].map(|rail| wires::sent(WIRES[rail]) - before[rail]);
        let used = sent.iter().filter(|&&bytes| bytes > LEN / 4).count();
        assert_eq!(used, 1 + usize::from(minor >= 16), "{sent:?}");
        drop(rank);
        assert!(child.wait().unwrap().success());
    });
}

#[test]
fn atomics_work_on_the_older_protocols_and_are_never_offered_in_vain() {
    let old = [RDMA, &[("UCX_PROTO_ENABLE", "n")]].concat();
    isolated(&[RDMA, &old], || {
        let mut threads = Threads::new(2);
        threads.config.options = config(0, 2).options;
        (threads.checks).retain(|check| check.name.starts_with("atomics"));
        let report = threads.run(|_| driver("ucx").unwrap().open);
        let ran = (report.verdicts.iter()).all(|(_, verdict)| *verdict == Verdict::Passed);
        let must_run = std::env::var_os("UCX_PROTO_ENABLE").is_some();
        let skipped = (report.verdicts.iter()).all(|(_, it)| matches!(it, Verdict::Skipped(_)));
        assert!(ran || skipped && !must_run, "{report}");
    });
}
