//! What is special to this transport while peers are alive.

use taglane_transports::{Error, Outcome, Readiness};

use crate::rank::{Rank, config, deliver, wait};

#[test]
fn every_way_of_signalling_publishes_its_bytes_and_allocates_nothing_when_warm() {
    for provider in ["tcp", "shm"] {
        for way in ["auto", "ordered", "delivered"] {
            let mut ranks = [0, 1].map(|rank| {
                let mut config = config(provider, rank);
                (config.options).insert("TAGLANE_OFI_SIGNAL".into(), way.into());
                Rank::with(&config)
            });
            let description = ranks[0].transport.describe();
            assert!(description.contains(&way.replace("auto", "ordered")));
            Rank::introduce(&mut ranks);
            let mut value = 0;
            let mut round = || {
                let before = crate::allocations::count();
                // On each side of the longest put that fits in a note, on each provider.
                for len in [0, 1, 4032, 4033, 16320, 16321, 65536, 65537, 1 << 20] {
                    value += 1;
                    ranks[0].data()[..len].fill(value as u8);
                    deliver(&mut ranks, len, value);
                    ranks[0].events.clear();
                }
                crate::allocations::count() - before
            };
            round();
            assert_eq!(round(), 0, "{description}");
        }
    }
}

#[test]
fn a_signal_to_a_released_region_fails_the_sender_and_writes_nothing() {
    let mut ranks = Rank::pair("tcp");
    deliver(&mut ranks, 8, 1);
    let [mut sender, mut target] = ranks;
    // SAFETY: nothing is pending on it, and the transport checks the peer's use of it.
    unsafe { target.transport.release(target.region) };
    target.region = target.transport.allocate(4096).unwrap();
    assert_eq!(sender.send(1, 0, 8, 2), Ok(Outcome::Pending));
    wait("both ends", || {
        sender.step();
        target.step();
        sender.gone().is_some() && target.gone().is_some()
    });
    for rank in [&sender, &target] {
        let text = rank.gone().unwrap().to_string();
        assert!(text.contains("is not registered"), "{text}");
    }
    assert_eq!(target.signal(), 0);
}

#[test]
fn ranks_on_different_providers_do_not_reach_each_other() {
    let [mut a, mut b] = [Rank::new("tcp", 0), Rank::new("shm", 1)];
    let there = a.transport.reach(1, &b.transport.address());
    let back = b.transport.reach(0, &a.transport.address());
    assert!(matches!(there, Err(Error::Unreachable(_))));
    assert!(matches!(back, Err(Error::Unreachable(_))));
}

#[test]
fn a_signal_wakes_a_sleeper() {
    let mut ranks = Rank::pair("tcp");
    deliver(&mut ranks, 8, 1);
    let [sender, sleeper] = &mut ranks;
    let mut descriptor = libc::pollfd {
        fd: sleeper.transport.descriptor().unwrap(),
        events: libc::POLLIN,
        revents: 0,
    };
    // SAFETY: the list has one entry.
    let mut readable = |milliseconds| unsafe { libc::poll(&mut descriptor, 1, milliseconds) } == 1;
    wait("a quiet descriptor", || {
        sleeper.step();
        sleeper.transport.arm() == Readiness::Armed && !readable(20)
    });
    assert_eq!(sender.send(1, 0, 8, 2), Ok(Outcome::Pending));
    sender.until("its completion", |sender| sender.completed(2).is_some());
    assert!(readable(30_000));
}
