//! Ranks that may not look into each other, and pass their files over a socket.

use std::fs;

use taglane_sys::process::credentials;
use taglane_transports::{Error, Event, Outcome, Readiness};

use crate::support::{
    End, Line, alone, eventually, fill, fork, hoard_descriptors, holds, open, set_dumpable,
};

/// Root could look into any process, so the test runs as somebody else.
fn as_ordinary_user(body: impl FnOnce()) {
    let run = |_| {
        // SAFETY: none of these takes a pointer.
        assert!(unsafe { libc::geteuid() != 0 || libc::setgid(65534) | libc::setuid(65534) == 0 });
        set_dumpable(true);
        body();
    };
    alone(|| fork(run).succeed());
}

fn become_undumpable() {
    set_dumpable(false);
}

/// As a rootless container does, it makes this user root of a new namespace.
fn enter_user_namespace() {
    let (user, group) = credentials();
    // SAFETY: the call takes no pointer.
    assert_eq!(unsafe { libc::unshare(libc::CLONE_NEWUSER) }, 0);
    fs::write("/proc/self/setgroups", "deny").unwrap();
    fs::write("/proc/self/uid_map", format!("0 {user} 1")).unwrap();
    fs::write("/proc/self/gid_map", format!("0 {group} 1")).unwrap();
}

fn send(end: &mut End, byte: u8) {
    end.connect().unwrap();
    let (_, outbox) = end.inboxes();
    fill(outbox.mapped.unwrap().as_ptr(), outbox.len, byte);
    end.transport.notify(end.peer);
}

/// Sleeps until the peer's doorbell has brought this byte.
fn receive(end: &mut End, byte: u8) {
    loop {
        if end.transport.arm() == Readiness::Armed {
            eventually("a wake-up", || end.is_woken().then_some(()));
        }
        end.transport.disarm();
        let mut events = Vec::new();
        end.transport.progress(&mut events);
        if events.contains(&Event::Doorbell(end.peer)) {
            end.connect().unwrap();
            if holds(end.inboxes().0, byte) {
                return;
            }
        }
    }
}

/// Passes bytes to and fro. With `at_once` both ends connect before either has heard anything.
fn converse(rank: u32, line: &Line, at_once: bool, short: bool) -> End {
    let mut end = End::reached(rank, line);
    let _hoard = short.then(hoard_descriptors);
    if at_once {
        end.connect().unwrap();
    }
    for byte in 1..=20 {
        match u32::from(byte % 2) == rank {
            true => send(&mut end, byte),
            false => receive(&mut end, byte),
        }
    }
    line.meet();
    end
}

#[test]
fn hidden_ranks_exchange_messages_and_map_each_others_regions() {
    as_ordinary_user(|| {
        let ways: [fn(); 2] = [become_undumpable, enter_user_namespace];
        for (hide, at_once) in ways.into_iter().flat_map(|way| [(way, false), (way, true)]) {
            let rank = |rank: u32, line: &Line| {
                let mut end = converse(rank, line, at_once, false);
                let (ours, local) = (end.allocate(5000, rank as u8 + 1), end.register(5000, 0));
                let key = line.swap(&end.key(ours));
                let theirs = end.import(&key).unwrap();
                assert_eq!(end.get(local, theirs), Ok(Outcome::Done));
                assert!(theirs.mapped.is_some() && holds(local, 2 - rank as u8));
                line.meet();
                end
            };
            let child = fork(|line| {
                hide();
                rank(1, &line);
            });
            assert_eq!(rank(0, &child.line).await_end(), Error::Left);
            child.succeed();
        }
    });
}

#[test]
fn hidden_ranks_with_no_descriptor_left_exchange_messages() {
    as_ordinary_user(|| {
        become_undumpable();
        let child = fork(|line| drop(converse(1, &line, false, true)));
        converse(0, &child.line, false, true);
        child.succeed();
    });
}

#[test]
fn a_first_message_needs_nothing_of_its_receiver_and_outlives_its_sender() {
    as_ordinary_user(|| {
        for (dies, connects_first) in [(false, false), (false, true), (true, false), (true, true)] {
            let mut child = fork(|line| {
                become_undumpable();
                let mut end = End::reached(1, &line);
                line.meet();
                send(&mut end, 7);
                if dies {
                    std::mem::forget(end);
                }
            });
            let mut end = End::reached(0, &child.line);
            if connects_first {
                end.connect().unwrap();
            }
            child.line.meet();
            assert_eq!(child.reap(), 0);
            let events = end.events();
            let [Event::Doorbell(1), .., Event::PeerGone(1, why)] = &events[..] else {
                panic!("{events:?}");
            };
            assert_eq!(*why == Error::Left, !dies, "{why}");
            end.connect().unwrap();
            assert!(holds(end.inboxes().0, 7));
        }
    });
}

#[test]
fn the_end_of_a_hidden_peer_that_never_connected_is_noticed() {
    as_ordinary_user(|| {
        for dies in [false, true] {
            let child = fork(|line| {
                become_undumpable();
                let _end = End::reached(1, &line);
                line.receive();
            });
            let mut end = End::reached(0, &child.line);
            assert_eq!(end.events(), []);
            match dies {
                true => child.kill(),
                false => child.line.send(b"leave"),
            }
            assert_eq!(end.await_end() == Error::Left, !dies);
        }
    });
}

#[test]
fn a_file_that_comes_without_the_token_is_ignored() {
    as_ordinary_user(|| {
        let child = fork(|line| {
            become_undumpable();
            let mut transport = open(1, 2);
            let mut address = line.swap(&transport.address());
            // The token is the second word.
            address[8] ^= 2;
            transport.connect(0, &address).unwrap();
            line.meet();
            line.hang();
        });
        let mut end = End::reached(0, &child.line);
        child.line.meet();
        assert!(end.is_woken());
        assert_eq!(end.events(), []);
    });
}
