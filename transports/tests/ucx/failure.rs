//! Peers that die, vanish, stall or leave.

use std::time::{Duration, Instant};
use std::{env, process};

use taglane_transports::{Error, Event};

use crate::harness::*;
use crate::wires;

const TIMEOUT: Duration = Duration::from_secs(2);

/// Posts more than the sockets hold, and operations that need an answer.
fn pile_up(rank: &mut Rank) {
    for token in 0..8 {
        assert!(rank.put_signal(LEN / 2, 2, token).unwrap());
    }
    assert!(rank.flush(8).unwrap());
    assert!(rank.get(1000, 9).unwrap());
    rank.progress();
}

fn expect_failure(rank: &mut Rank) {
    // Without our help Linux would take many times the deadline.
    rank.run_until("the failure", |rank| rank.gone().is_some());
    assert!(
        matches!(rank.gone(), Some(Error::Failed(_))),
        "{:?}",
        rank.gone()
    );
    assert_eq!(rank.completed(), rank.pending);
    assert!(rank.put_signal(8, 3, 0).is_err());
}

fn killed(busy: bool) {
    if let Some(mut socket) = as_peer() {
        let _rank = Rank::join(1, TIMEOUT, &mut socket);
        resume(&mut socket);
        pause(&mut socket);
        process::exit(1);
    }
    let (mut child, mut socket) = spawn_peer(&[]);
    let mut rank = Rank::join(0, TIMEOUT, &mut socket);
    rank.serve_until_resumed(&mut socket);
    if busy {
        pile_up(&mut rank);
    }
    child.kill().unwrap();
    child.wait().unwrap();
    expect_failure(&mut rank);
}

#[test]
fn a_killed_peer_is_reported_to_a_rank_that_only_waits() {
    isolated(EVERY_ROUTE, || killed(false));
}

#[test]
fn a_killed_peer_completes_every_token() {
    isolated(EVERY_ROUTE, || killed(true));
}

/// Two network namespaces of the test's own, joined by a veth pair whose far end goes down.
#[test]
fn a_cut_link_is_reported_whether_idle_or_busy() {
    let veth = |more: Env<'static>| [TCP, &[("UCX_NET_DEVICES", "wire")], more].concat();
    let environments = [
        veth(&[]),
        veth(&[("BUSY", "")]),
        veth(&[("BUSY", ""), ("TAGLANE_UCX_WRITES", "put")]),
        veth(&[&[("BUSY", "")], AS_RDMA].concat().leak()[..]),
    ];
    let environments = environments.each_ref().map(Vec::as_slice);
    isolated_behind(wires::WRAPPER, &environments, || {
        if let Some(mut socket) = as_peer() {
            wires::accept(&["wire"], &mut socket);
            let _rank = Rank::join(1, TIMEOUT, &mut socket);
            resume(&mut socket);
            pause(&mut socket);
            wires::ip("link set wire down");
            resume(&mut socket);
            pause(&mut socket);
            process::exit(0);
        }
        let (mut child, mut socket) = wires::spawn_host(&["wire"]);
        let mut rank = Rank::join(0, TIMEOUT, &mut socket);
        rank.serve_until_resumed(&mut socket);
        resume(&mut socket);
        pause(&mut socket);
        if env::var_os("BUSY").is_some() {
            pile_up(&mut rank);
        }
        expect_failure(&mut rank);
        resume(&mut socket);
        child.wait().unwrap();
    });
}

#[test]
fn a_peer_that_makes_no_calls_has_not_failed() {
    isolated(&[TCP, SM_MESSAGE], || {
        if let Some(mut socket) = as_peer() {
            let mut rank = Rank::join(1, TIMEOUT, &mut socket);
            resume(&mut socket);
            pause(&mut socket);
            return rank.run_until("the other to leave", |rank| rank.gone().is_some());
        }
        let (mut child, mut socket) = spawn_peer(&[]);
        let mut rank = Rank::join(0, TIMEOUT, &mut socket);
        rank.serve_until_resumed(&mut socket);
        pile_up(&mut rank);
        let start = Instant::now();
        rank.run_until("time to pass", |_| start.elapsed() > 3 * TIMEOUT);
        assert!(rank.completed() < rank.pending);
        resume(&mut socket);
        rank.run_until("the operations", |rank| rank.completed() == rank.pending);
        let succeeded = |event: &Event| matches!(event, Event::Completed(_, Ok(())));
        assert!(rank.events.iter().all(succeeded), "{:?}", rank.events);
        drop(rank);
        assert!(child.wait().unwrap().success());
    });
}

#[test]
fn closing_delivers_what_was_accepted() {
    isolated(EVERY_ROUTE, || {
        let [mut a, mut b] = Rank::pair();
        a.bytes().fill(7);
        assert!(a.put_signal(LEN - 8, 5, 0).unwrap());
        let transport = a.transport;
        let closer = std::thread::spawn(move || drop(transport));
        b.run_until("the peer to leave", |b| b.gone().is_some());
        assert_eq!((b.gone(), b.word()), (Some(&Error::Left), 5));
        assert!(b.bytes().iter().all(|&byte| byte == 7));
        closer.join().unwrap();
    });
}

#[test]
fn writing_to_a_peer_that_has_left_loses_nothing_from_it() {
    isolated(&[TCP, SM], || {
        let [mut a, mut b] = Rank::pair();
        assert!(a.put_signal(1000, 5, 0).unwrap());
        drop(a);
        for token in 0..5 {
            assert!(matches!(
                b.put_signal(1000, 1, token),
                Ok(true) | Err(Error::Left)
            ));
        }
        b.run_until("the peer to leave", |b| b.gone().is_some());
        assert_eq!((b.gone(), b.word()), (Some(&Error::Left), 5));
        assert_eq!(b.completed(), b.pending);
    });
}

#[test]
fn closing_is_bounded_when_the_peer_never_reads() {
    isolated(&[TCP, TCP_PUT, SM, SM_PUT, SM_MESSAGE], || {
        let [mut a, mut b] = Rank::pair();
        pile_up(&mut a);
        let transport = a.transport;
        let closer = std::thread::spawn(move || drop(transport));
        wait_until("the close", || closer.is_finished());
        closer.join().unwrap();
        b.progress();
    });
}

#[test]
fn connecting_to_a_peer_that_is_gone_reports_it() {
    // UCX rightly logs an error here.
    let quiet = ("UCX_LOG_LEVEL", "fatal");
    isolated(&[&[TCP[0], quiet], &[SM[0], quiet]], || {
        let [mut a, b] = [0, 1].map(|rank| Rank::new(rank, TIMEOUT));
        let address = b.transport.address();
        drop(b);
        a.transport.connect(1, &address).unwrap();
        a.transport.greet(1, b"anybody there?").unwrap();
        a.run_until("the failure", |a| a.gone().is_some());
        assert!(matches!(a.gone(), Some(Error::Failed(_))));
    });
}

#[test]
fn leaving_while_the_peer_is_still_putting_harms_neither() {
    isolated(&[TCP_PUT, AS_RDMA, SM_PUT], || {
        for _ in 0..20 {
            let [a, mut b] = Rank::pair();
            let transport = a.transport;
            let closer = std::thread::spawn(move || drop(transport));
            wait_until("the peer to leave", || {
                (0..64).for_each(|token| _ = b.put_signal(4096, 1, token));
                b.progress();
                b.gone().is_some()
            });
            assert_eq!((b.gone(), b.completed()), (Some(&Error::Left), b.pending));
            closer.join().unwrap();
        }
    });
}

/// UCX's emulation of puts on TCP aborts the target when it cannot acknowledge one.
#[test]
fn a_peer_that_dies_with_puts_in_flight_does_not_abort_their_target() {
    isolated(&[TCP_PUT], || {
        if let Some(mut socket) = as_peer() {
            let mut rank = Rank::join(1, TIMEOUT, &mut socket);
            resume(&mut socket);
            pause(&mut socket);
            (0..64).for_each(|token| _ = rank.put_signal(1000, 2, token));
            process::exit(0);
        }
        let (mut child, mut socket) = spawn_peer(&[]);
        let mut rank = Rank::join(0, TIMEOUT, &mut socket);
        rank.serve_until_resumed(&mut socket);
        resume(&mut socket);
        child.wait().unwrap();
        expect_failure(&mut rank);
    });
}
