//! Mailboxes that follow the peers in use: claims, collisions and further tables.

use model_core::harness::wait_until;
use taglane_transports::*;

use crate::rig::*;

const SIZE: u32 = 100_000;

fn open(vendor: &Vendor, rank: Peer, size: u32) -> Rank {
    Rank::new(vendor.open(&vendor.config(rank, size)).unwrap())
}

/// Opens a rank that greets rank 0 with its own number.
fn caller(vendor: &Vendor, rank: Peer, root: &Rank) -> Rank {
    let mut caller = open(vendor, rank, SIZE);
    caller.net.connect(0, &root.net.address()).unwrap();
    caller.net.greet(0, &rank.to_le_bytes()).unwrap();
    caller
}

/// Rank 0 with its one mailbox taken by rank 1, which is given too.
fn full(vendor: &Vendor) -> [Rank; 2] {
    let mut root = open(vendor, 0, SIZE);
    let mut first = caller(vendor, 1, &root);
    wait_until("the first greeting", || {
        first.poll();
        root.poll();
        !root.greetings.is_empty()
    });
    [root, first]
}

fn watch(ranks: &mut [&mut Rank], what: &str, done: impl Fn(&[&mut Rank]) -> bool) {
    wait_until(what, || {
        for rank in &mut *ranks {
            rank.net.check_peers();
            rank.poll();
        }
        done(ranks)
    });
}

/// The bytes that a rank registers as it opens, by the model's trace.
fn registered(vendor: &Vendor, trace: &str, size: u32) -> usize {
    std::fs::write(trace, "").unwrap();
    let _rank = open(vendor, 0, size);
    let text = std::fs::read_to_string(trace).unwrap();
    let lines = text.lines().filter(|line| line.starts_with("memory: "));
    let lens = lines.map(|line| line.rsplit(' ').next().unwrap().parse::<usize>().unwrap());
    lens.sum()
}

#[test]
fn a_rank_registers_as_much_at_start_up_in_any_large_job() {
    for vendor in [UTOFU, UGNI] {
        let trace = format!("{}/{}-start", env!("CARGO_TARGET_TMPDIR"), vendor.name);
        vendor.with(&[("TRACE", &trace), ("TNIS", "0")], || {
            let [small, large, huge] = [2, 2000, SIZE].map(|n| registered(&vendor, &trace, n));
            assert_eq!(large, huge);
            assert!((1..150 << 10).contains(&(large - small)), "{small} {large}");
        });
    }
}

/// Only notices can bring these, since nothing calls `check_peers`.
#[test]
fn a_crowd_of_callers_gets_further_tables() {
    for (vendor, settings) in [
        (UTOFU, &[("TNIS", "0")][..]),
        (UTOFU, &[("TOQ", "3"), ("BUSY", "40")]),
        (UGNI, &[]),
        (UGNI, &[("EVENTS", "0")]),
    ] {
        let vendor = vendor.starting_with(2);
        vendor.with(settings, || {
            let mut root = open(&vendor, 0, SIZE);
            // The first three tables have 42 slots, and these ranks share two low bytes.
            let peers = Vec::from_iter((1..=48).map(|n| 128 * n));
            let mut callers = Vec::from_iter(peers.iter().map(|&n| caller(&vendor, n, &root)));
            let poll = |root: &mut Rank, callers: &mut [Rank]| {
                callers.iter_mut().for_each(Rank::poll);
                root.poll();
                if settings == [("EVENTS", "0")] {
                    // With every event lost, the sweep is what is left.
                    root.net.check_peers();
                }
            };
            wait_until("the greetings", || {
                poll(&mut root, &mut callers);
                root.greetings.len() == peers.len()
            });
            assert!(peers.iter().all(|p| root.greetings[p] == p.to_le_bytes()));
            callers.iter_mut().for_each(|caller| caller.net.notify(0));
            wait_until("the doorbells", || {
                poll(&mut root, &mut callers);
                peers.iter().all(|peer| root.doorbells.contains(peer))
            });
            assert!(callers.iter().all(|caller| caller.gone.is_none()));
        });
    }
}

#[test]
fn a_claim_and_a_greeting_need_no_call_by_their_target() {
    for vendor in [UTOFU, UGNI] {
        vendor.with(&[], || {
            let mut root = open(&vendor, 0, SIZE);
            drop(caller(&vendor, 77_777, &root));
            assert_eq!(root.await_gone(), Error::Left);
            assert_eq!(root.greetings[&77_777], 77_777_u32.to_le_bytes());
        });
    }
}

#[test]
fn a_rank_that_waits_for_a_table_hears_of_a_close() {
    for vendor in [UTOFU, UGNI].map(|vendor| vendor.starting_with(1)) {
        vendor.with(&[("REUSE", "1")], || {
            let [root, _first] = full(&vendor);
            let mut late = caller(&vendor, 2, &root);
            for _ in 0..50 {
                std::thread::sleep(std::time::Duration::from_millis(1));
                late.net.check_peers();
                late.poll();
            }
            assert_eq!(late.gone, None);
            drop(root);
            let _heir = open(&vendor, 0, SIZE);
            assert!(matches!(late.await_gone(), Error::Failed(_)));
        });
    }
}

#[test]
fn a_table_that_cannot_be_registered_fails_its_caller_and_is_tried_again() {
    // On uGNI the limit is for all ranks together.
    for (vendor, limit) in [(UTOFU, "3"), (UGNI, "12")] {
        let vendor = vendor.starting_with(1);
        vendor.with(&[("REGISTRATIONS", limit)], || {
            let [mut root, _first] = full(&vendor);
            let mut second = caller(&vendor, 2, &root);
            let hoard = Vec::from_iter((0..99).map_while(|_| root.net.allocate(1 << 20).ok()));
            watch(&mut [&mut second, &mut root], "the refusal", |r| {
                r[0].gone.is_some()
            });
            assert!(
                second
                    .await_gone()
                    .to_string()
                    .contains("for more mailboxes")
            );
            // SAFETY: nothing is pending on them, and no peer has their keys.
            hoard
                .into_iter()
                .for_each(|it| unsafe { root.net.release(it) });
            root.net.check_peers();
            let mut third = caller(&vendor, 3, &root);
            watch(&mut [&mut root, &mut third], "the greeting", |r| {
                r[0].greetings.contains_key(&3)
            });
        });
    }
}

/// Registers a new buffer that peers may write.
fn lend(rank: &mut Rank) -> Result<Region> {
    let buffer = vec![0; 64].leak().as_mut_ptr();
    // SAFETY: the buffer is never freed.
    unsafe { rank.net.register(buffer, 64, Protection::ReadWrite) }
}

#[test]
fn a_refused_rank_with_memory_exposed_reports_its_peer_once_that_cannot_write() {
    for (vendor, limit) in [(UTOFU, "8"), (UGNI, "32")] {
        let vendor = vendor.starting_with(1);
        vendor.with(&[("REGISTRATIONS", limit)], || {
            let [mut root, _first] = full(&vendor);
            let [mut known, mut stranger] = [2, 3].map(|rank| caller(&vendor, rank, &root));
            let [key, _] = [&mut known, &mut stranger].map(|rank| {
                let lent = lend(rank).unwrap();
                rank.key(lent)
            });
            // A key needs no mailbox to travel.
            root.net.connect(2, &known.net.address()).unwrap();
            let regions = (root.patterned(64), root.net.import(2, &key).unwrap());
            while lend(&mut root).is_ok() {}
            assert!((0..99).any(|_| root.net.allocate(1 << 20).is_err()));
            // Rank 0 refuses both, but does not look for deaths, and so goes on writing.
            for _ in 0..50 {
                std::thread::sleep(std::time::Duration::from_millis(2));
                root.send(2, regions, (8, 8), (0, 1)).unwrap();
                root.drain();
                for rank in [&mut known, &mut stranger] {
                    rank.net.check_peers();
                    rank.poll();
                    assert_eq!(rank.gone, None);
                }
            }
            let mut events = Vec::new();
            wait_until("the refusals", || {
                root.net.check_peers();
                root.net.progress(&mut events);
                [&mut known, &mut stranger].map(|rank| {
                    rank.net.check_peers();
                    rank.poll();
                    rank.gone.is_some()
                }) == [true; 2]
            });
            assert!(root.send(2, regions, (8, 8), (0, 1)).is_err());
            for mut rank in [known, stranger] {
                assert!(rank.await_gone().to_string().contains("for more mailboxes"));
                assert!(matches!(rank.net.close(), Closed::Released));
            }
        });
    }
}

/// Opens a rank that has a mailbox at rank 0, and has yet to greet it.
fn holder(vendor: &Vendor, rank: Peer, root: &mut Rank) -> Rank {
    let mut holder = open(vendor, rank, SIZE);
    holder.net.connect(0, &root.net.address()).unwrap();
    holder.net.notify(0);
    wait_until("the doorbell", || {
        holder.poll();
        root.poll();
        root.doorbells.contains(&rank)
    });
    holder
}

#[test]
fn stale_mail_spares_the_rank_that_has_its_mailbox_now() {
    let vendor = UTOFU.starting_with(1);
    for mail in ["greeting", "doorbell"] {
        vendor.with(&[("REUSE", "1"), ("CASE", mail)], || {
            let mut root = open(&vendor, 0, SIZE);
            let mut stale = holder(&vendor, 1, &mut root);
            drop(root);
            let mut heir = open(&vendor, 0, SIZE);
            drop(caller(&vendor, 2, &heir));
            match mail {
                "greeting" => stale.net.greet(0, b"stale").unwrap(),
                _ => stale.net.notify(0),
            }
            drop(stale);
            heir.net.check_peers();
            heir.poll();
            assert_eq!(heir.gone, Some(Error::Left));
            assert_eq!(heir.greetings, [(2, 2_u32.to_le_bytes().to_vec())].into());
        });
    }
}

#[test]
fn stale_mail_spares_the_memory_that_has_a_later_tables_stadd_now() {
    let vendor = UTOFU.starting_with(1);
    vendor.with(&[("REUSE", "1")], || {
        let [mut root, _first] = full(&vendor);
        let mut stale = holder(&vendor, 2, &mut root);
        drop(root);
        let mut heir = open(&vendor, 0, SIZE);
        let bystander = heir.patterned(4096);
        let before = bytes(bystander, 0, 4096);
        stale.net.greet(0, b"stale").unwrap();
        drop(stale);
        assert!(bytes(bystander, 0, 4096) == before);
    });
}

#[test]
fn ugni_sends_a_damaged_claim_again() {
    UGNI.with(&[("FAILURE", "transient"), ("FAIL_AT", "1")], || {
        let [root, first] = full(&UGNI.starting_with(1));
        assert_eq!(
            (&root.greetings[&1][..], first.gone),
            (&1_u32.to_le_bytes()[..], None)
        );
    });
}

#[test]
fn a_device_with_no_compare_and_swap_has_a_mailbox_for_every_rank() {
    for (vendor, setting) in [(UTOFU, ("ARMW_OPS", "62")), (UGNI, ("GEMINI", "1"))] {
        let vendor = vendor.starting_with(1);
        vendor.with(&[setting], || {
            let mut root = open(&vendor, 0, SIZE);
            // Each has said all by the time that it is closed, and rank 0 has made no call.
            for rank in [1, SIZE - 1] {
                drop(caller(&vendor, rank, &root));
            }
            let mut events = Vec::new();
            wait_until("the greetings", || {
                root.net.progress(&mut events);
                events
                    .iter()
                    .filter(|it| matches!(it, Event::Greeting(..)))
                    .count()
                    == 2
            });
        });
    }
}

#[test]
fn a_count_of_no_mailboxes_is_refused_by_name() {
    for vendor in [UTOFU, UGNI].map(|vendor| vendor.starting_with(0)) {
        vendor.with(&[], || match vendor.open(&vendor.config(0, 2)) {
            Err(Error::Unavailable(text)) => assert!(text.contains("_MAILBOXES"), "{text}"),
            _ => panic!("it opened"),
        });
    }
}
