//! What the route of an RDMA device costs in calls of the library, as `stand_in.c` counts them.

use taglane_transports::{Medium, Outcome, Protection, Transfer};

use crate::harness::*;
use crate::stand_in::STAND_IN;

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

fn settle(a: &mut Rank, b: &mut Rank, value: u64) {
    wait_until("completions", || {
        a.progress();
        b.progress();
        a.completed() == a.pending && b.word() == value
    });
}

fn warm_pair() -> [Rank; 2] {
    let [mut a, mut b] = Rank::pair();
    assert!(a.put_signal(0, 1, 0).unwrap());
    settle(&mut a, &mut b, 1);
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
            settle(&mut a, &mut b, len as u64);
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
                    settle(&mut a, &mut b, 1);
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
