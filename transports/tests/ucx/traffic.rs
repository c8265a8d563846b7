//! What is particular to UCX's routes.

use taglane_transports::{Error, Event, Protection, Readiness, Remote, Transfer};

use crate::harness::*;

/// Runs both until `a` has nothing pending.
fn run_until_idle(a: &mut Rank, b: &mut Rank) {
    wait_until("completions", || {
        a.progress();
        b.progress();
        a.completed() == a.pending
    });
}

#[test]
fn warm_operations_allocate_nothing() {
    isolated(EVERY_ROUTE, || {
        let [mut a, mut b] = Rank::pair();
        let mut round = |value: u64| {
            for len in [0, 16, 1 << 16, 1 << 20] {
                a.bytes()[..len].fill(value as u8);
                assert!(a.put_signal(len, value, 0).unwrap() && a.flush(1).unwrap());
                run_until_idle(&mut a, &mut b);
                assert_eq!(b.word(), value);
                assert!(a.bytes()[..len] == b.bytes()[..len]);
                assert!(a.get(len.max(1), 2).unwrap());
                run_until_idle(&mut a, &mut b);
                a.events.clear();
                a.pending = 0;
            }
        };
        (1..5).for_each(&mut round);
        let before = crate::allocations::count();
        (5..15).for_each(&mut round);
        assert_eq!(crate::allocations::count(), before);
    });
}

#[test]
fn shared_memory_is_mapped() {
    isolated(&[SM], || {
        let [a, mut b] = Rank::pair();
        // SAFETY: the import is live, and nothing else uses the byte.
        unsafe { a.remote().mapped.unwrap().add(100).write(9) };
        assert_eq!(b.bytes()[100], 9);
    });
}

#[test]
fn a_signal_wakes_a_sleeper() {
    isolated(&[TCP, TCP_PUT, SM, SM_MESSAGE], || {
        let [mut a, mut b] = Rank::pair();
        let fd = b.transport.descriptor().unwrap();
        let readable = || {
            let mut poll = libc::pollfd {
                fd,
                events: libc::POLLIN,
                revents: 0,
            };
            // SAFETY: there is one entry.
            unsafe { libc::poll(&mut poll, 1, 0) == 1 }
        };
        for value in 1..20 {
            wait_until("quiet", || {
                a.progress();
                b.progress();
                b.transport.arm() == Readiness::Armed && !readable()
            });
            assert!(a.put_signal(0, value, 0).unwrap());
            wait_until("the descriptor", || {
                a.progress();
                readable()
            });
            b.run_until("the signal", |b| b.word() == value);
        }
    });
}

/// Has `a` use a range of `b`'s that `spoil` has made wrong, and checks that both hear of it and
/// that the memory is untouched.
fn misuse(
    access: Protection,
    get: bool,
    spoil: fn(&mut Rank, taglane_transports::Region, &mut Remote),
) {
    let [mut a, mut b] = Rank::pair();
    let mut memory = [1u8; 200];
    let mut key = Vec::new();
    // SAFETY: the array outlives both ranks' use of it.
    let region = unsafe { b.transport.register(memory.as_mut_ptr(), 100, access) }.unwrap();
    b.transport.export(region, &mut key).unwrap();
    let mut remote = a.transport.import(1, &key).unwrap();
    spoil(&mut b, region, &mut remote);
    let (op, transfer) = (
        a.op(0),
        Transfer {
            remote,
            ..a.transfer(remote.len)
        },
    );
    // SAFETY: the local range is live, and the peer checks the remote one.
    let outcome = unsafe {
        if get {
            a.transport.get(op, transfer)
        } else {
            a.transport.put(op, transfer)
        }
    };
    assert!(outcome.is_ok());
    wait_until("the refusal", || {
        a.progress();
        b.progress();
        a.gone().is_some() && b.gone().is_some()
    });
    assert!(
        b.gone().unwrap().to_string().contains("outside"),
        "{:?}",
        b.gone()
    );
    assert!(matches!(a.gone(), Some(Error::Failed(_))));
    assert!(!get || matches!(a.events[0], Event::Completed(0, Err(_))));
    assert_eq!((memory, a.bytes()[0]), ([1; 200], 0));
}

#[test]
fn messages_cannot_reach_outside_a_region() {
    isolated(&[TCP, SM_MESSAGE], || {
        for get in [false, true] {
            misuse(Protection::ReadWrite, get, |_, _, remote| remote.len += 1);
            misuse(Protection::ReadWrite, get, |b, region, _| {
                // SAFETY: the second registration takes over the first one's memory and slot.
                unsafe {
                    b.transport.release(region);
                    b.transport
                        .register(region.base, region.len, Protection::ReadWrite)
                        .unwrap();
                }
            });
        }
        misuse(Protection::Read, false, |_, _, _| {});
    });
}

#[test]
fn damaged_addresses_and_keys_are_refused() {
    isolated(&[TCP, SM], || {
        let [mut a, mut b] = Rank::pair();
        let (address, mut key) = (b.transport.address(), Vec::new());
        b.transport.export(b.local, &mut key).unwrap();
        let damaged = |good: Vec<u8>| {
            (0..good.len()).flat_map(move |at| {
                let mut flipped = good.clone();
                flipped[at] ^= 0x10;
                [flipped, good[..at].to_vec()]
            })
        };
        for bad in damaged(address) {
            assert!(matches!(a.transport.reach(1, &bad), Err(Error::Invalid(_))));
        }
        for bad in damaged(key) {
            assert!(matches!(
                a.transport.import(1, &bad),
                Err(Error::Invalid(_))
            ));
        }
    });
}
