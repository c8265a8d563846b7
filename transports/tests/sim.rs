//! The simulated fabric is as hostile, as strict and as repeatable as it claims.
#![allow(unsafe_code)]

use taglane_transports::sim::Fabric;
use taglane_transports::{
    Config, Error, Event, Op, Outcome, Peer, Protection, Region, Remote, Result, Signal, Transfer,
    Transport,
};

const LEN: usize = 4096;

/// A rank with a region, connected to a peer and holding the peer's.
struct Side {
    transport: Box<dyn Transport>,
    peer: Peer,
    region: Region,
    remote: Remote,
    events: Vec<Event>,
}

fn pair(fabric: &Fabric, size: u32) -> [Side; 2] {
    let opened = [0, 1].map(|rank| {
        let mut transport = fabric.open(&Config::new(rank, size)).unwrap();
        let (region, mut key) = (transport.allocate(2 * LEN).unwrap(), Vec::new());
        transport.export(region, &mut key).unwrap();
        (transport, 1 - rank, region, key)
    });
    let keys = opened.each_ref().map(|side| side.3.clone());
    opened.map(|(mut transport, peer, region, _)| {
        transport.reach(peer, &fabric.address(peer)).unwrap();
        transport.connect(peer, &fabric.address(peer)).unwrap();
        let remote = transport.import(peer, &keys[peer as usize]).unwrap();
        Side {
            transport,
            peer,
            region,
            remote,
            events: Vec::new(),
        }
    })
}

impl Side {
    fn bytes(&mut self) -> &mut [u8] {
        // SAFETY: the region is live, and the fabric touches it only during this thread's calls.
        unsafe { std::slice::from_raw_parts_mut(self.region.base, self.region.len) }
    }

    /// Sends the first `len` bytes, and then `token` to the word at `LEN`.
    fn send(&mut self, token: u64, len: usize) -> Result<Outcome> {
        let Self {
            region: local,
            remote,
            peer,
            ..
        } = *self;
        let transfer = Transfer {
            local,
            local_offset: 0,
            remote,
            remote_offset: 0,
            len,
        };
        let signal = Signal {
            remote,
            offset: LEN,
            value: token,
            trailing: false,
            verified: false,
        };
        // SAFETY: the fabric checks both handles.
        unsafe {
            self.transport.put_signal(
                Op {
                    peer,
                    token,
                    rail: None,
                },
                Some(transfer),
                signal,
            )
        }
    }

    fn word(&mut self) -> u64 {
        u64::from_ne_bytes(*self.bytes()[LEN..].first_chunk().unwrap())
    }

    fn progress(&mut self) {
        self.transport.progress(&mut self.events);
    }
}

fn run_until_idle(fabric: &Fabric, sides: &mut [&mut Side]) {
    for _ in 0..1000 {
        sides.iter_mut().for_each(|side| side.progress());
        if fabric.is_idle() {
            return;
        }
    }
    panic!("{fabric:?} never fell idle");
}

fn calm(seed: u64) -> Fabric {
    let fabric = Fabric::new(seed, 2);
    fabric.tune(|settings| settings.calm());
    fabric
}

#[test]
fn a_seed_fixes_the_run() {
    let trace = |seed| {
        let [mut a, mut b] = pair(&Fabric::new(seed, 2), 2);
        let step = |token| {
            let outcome = a.send(token, 1 + token as usize);
            a.progress();
            b.progress();
            (outcome, b.word())
        };
        ((1..300).map(step).collect::<Vec<_>>(), a.events, b.events)
    };
    for seed in 0..20 {
        assert_eq!(trace(seed), trace(seed));
        assert_ne!(trace(seed), trace(seed + 1));
    }
}

#[test]
fn every_weakness_shows() {
    let [
        mut refused,
        mut overtaken,
        mut tail_first,
        mut read_late,
        mut early,
    ] = [0; 5];
    for seed in 0..100 {
        let fabric = Fabric::new(seed, 2);
        let [mut a, mut b] = pair(&fabric, 2);
        a.bytes()[..LEN].fill(1);
        while a.send(1, LEN) == Ok(Outcome::Retry) {
            refused += 1;
        }
        a.bytes()[..LEN].fill(2);
        (0..20).for_each(|_| a.progress());
        early += a.events.len();
        assert!(
            b.bytes().iter().all(|&byte| byte == 0),
            "it landed without the target's progress"
        );
        while b.word() == 0 {
            b.progress();
            tail_first += usize::from(b.bytes()[0] == 0 && b.bytes()[LEN - 1] != 0);
        }
        assert!(!b.bytes()[..LEN].contains(&0));
        read_late += usize::from(b.bytes()[0] == 2);
        let both = [2, 3].map(|token| a.send(token, 8).unwrap() != Outcome::Retry);
        run_until_idle(&fabric, &mut [&mut a, &mut b]);
        overtaken += usize::from(both == [true; 2] && b.word() == 2);
    }
    let seen = [refused, overtaken, tail_first, read_late, early];
    assert!(seen.iter().all(|&count| count >= 5), "{seen:?}");
}

#[test]
fn an_operation_on_a_released_region_fails() {
    for release_target in [false, true] {
        let fabric = calm(1);
        let [mut a, mut b] = pair(&fabric, 2);
        assert_eq!(a.send(1, LEN), Ok(Outcome::Pending));
        let side = if release_target { &mut b } else { &mut a };
        // SAFETY: the fabric exists to survive this breach of the contract.
        unsafe { side.transport.release(side.region) };
        side.region = side.transport.allocate(2 * LEN).unwrap();
        run_until_idle(&fabric, &mut [&mut a, &mut b]);
        assert!(
            matches!(a.events[..], [Event::Completed(1, Err(Error::Invalid(_)))]),
            "{:?}",
            a.events
        );
        assert_eq!((b.word(), fabric.counts().violations), (0, 1));
    }
}

#[test]
fn a_death_completes_everything_and_keeps_what_was_promised() {
    for seed in 0..300 {
        let fabric = Fabric::new(seed, 2);
        let [mut a, mut b] = pair(&fabric, 2);
        let pending: Vec<_> = (1..20)
            .filter(|&token| a.send(token, LEN) == Ok(Outcome::Pending))
            .collect();
        let last_word = b.send(77, 8).unwrap();
        for _ in 0..seed % 8 {
            a.progress();
            b.progress();
        }
        let promised =
            last_word == Outcome::Done || b.events.contains(&Event::Completed(77, Ok(())));
        fabric.kill(1);
        while !a
            .events
            .iter()
            .any(|event| matches!(event, Event::PeerGone(1, Error::Failed(_))))
        {
            assert!(!fabric.is_idle());
            a.progress();
        }
        let word = a.word();
        assert!(!promised || word == 77, "{fabric:?}");
        run_until_idle(&fabric, &mut [&mut a, &mut b]);
        assert_eq!(a.word(), word, "something landed after PeerGone");
        let token = |event: &Event| {
            if let Event::Completed(token, _) = event {
                Some(*token)
            } else {
                None
            }
        };
        let mut completed: Vec<_> = a.events.iter().filter_map(token).collect();
        completed.sort_unstable();
        assert_eq!(completed, pending);
        assert!(matches!(a.send(1, 8), Err(Error::Failed(_))));
        assert!(
            b.events
                .iter()
                .any(|event| matches!(event, Event::PeerGone(0, _)))
        );
        assert_eq!(
            (fabric.counts().in_flight, fabric.counts().violations),
            (0, 0)
        );
    }
}

#[test]
fn limits_are_errors_and_regions_are_counted() {
    let fabric = calm(1);
    let [mut a, b] = pair(&fabric, 2);
    fabric.tune(|settings| (settings.registration_limit, settings.allocation_limit) = (1, 2 * LEN));
    assert!(matches!(a.transport.allocate(1), Err(Error::Exhausted(_))));
    // SAFETY: the memory is the rank's own allocation, which lasts as long as its transport.
    let mut register = || unsafe { a.transport.register(a.region.base, 8, Protection::Read) };
    register().unwrap();
    assert!(matches!(register(), Err(Error::Exhausted(_))));
    let live =
        || [fabric.counts()].map(|c| (c.allocated, c.registered, c.imported, c.connections))[0];
    assert_eq!(live(), (2, 1, 2, 2));
    drop((a, b));
    assert_eq!(live(), (0, 0, 0, 0));
    assert!(matches!(
        fabric.open(&Config::new(0, 2)),
        Err(Error::Unavailable(_))
    ));
}

#[test]
fn a_greeting_waits_for_its_rank_to_open_in_a_huge_job() {
    const SIZE: u32 = 100_000;
    let fabric = Fabric::new(1, SIZE);
    let [mut a, mut b] = pair(&fabric, SIZE);
    (2..SIZE).for_each(|peer| a.transport.reach(peer, &fabric.address(peer)).unwrap());
    a.transport
        .connect(SIZE - 1, &fabric.address(SIZE - 1))
        .unwrap();
    a.transport.greet(SIZE - 1, b"hello").unwrap();
    run_until_idle(&fabric, &mut [&mut a, &mut b]);
    let (mut last, mut events) = (
        fabric.open(&Config::new(SIZE - 1, SIZE)).unwrap(),
        Vec::new(),
    );
    (0..20).for_each(|_| last.progress(&mut events));
    assert_eq!(events, [Event::Greeting(0, b"hello".into())]);
}

#[test]
fn a_million_operations_complete_once_each() {
    const COUNT: u64 = 1_000_000;
    let fabric = Fabric::new(3, 2);
    let [mut a, mut b] = pair(&fabric, 2);
    let mut sum = 0;
    for token in 1..=COUNT {
        let outcome = loop {
            match a.send(token, 64).unwrap() {
                Outcome::Retry => [&mut a, &mut b].into_iter().for_each(Side::progress),
                outcome => break outcome,
            }
        };
        sum += if outcome == Outcome::Done { token } else { 0 };
        if token == COUNT {
            run_until_idle(&fabric, &mut [&mut a, &mut b]);
        }
        for event in a.events.drain(..) {
            let Event::Completed(token, Ok(())) = event else {
                panic!("{event:?}")
            };
            sum += token;
        }
    }
    assert_eq!(
        (sum, fabric.counts().accepted),
        (COUNT * (COUNT + 1) / 2, COUNT)
    );
}
