//! Each device's limits, and what the transports may spend.

use model_core::harness::wait_until;
use taglane_transports::*;

use crate::rig::*;

#[test]
fn warm_operations_allocate_nothing() {
    for vendor in [UTOFU, UGNI] {
        vendor.with(&[], || {
            let [mut a, mut b] = vendor.pair(PATIENT);
            let (local, pages) = (a.patterned(4096), Pages::new(4096).unwrap());
            let mut key = Vec::new();
            b.doorbells.reserve(1000);
            let mut rounds = |count| {
                let before = crate::allocations::count();
                for _ in 0..count {
                    // SAFETY: the pages outlive the round, at whose end nothing is pending.
                    unsafe {
                        let region = b
                            .net
                            .register(pages.base(), 4096, Protection::ReadWrite)
                            .unwrap();
                        key.clear();
                        b.net.export(region, &mut key).unwrap();
                        let remote = a.net.import(1, &key).unwrap();
                        a.send(1, (local, remote), (8, 1000), (0, 1)).unwrap();
                        let odd = transfer((local, 2049), (remote, 2050), 999);
                        a.post(|net| net.get(op(1), odd)).unwrap();
                        a.post(|net| net.flush(1, 0)).unwrap();
                        a.net.notify(1);
                        a.net.forget(remote);
                        a.drain();
                        b.poll();
                        b.net.release(region);
                    }
                }
                crate::allocations::count() - before
            };
            rounds(100);
            // A queue may still grow when the model first bunches its notices, but only so often.
            assert!((0..5).any(|_| rounds(100) == 0));
        });
    }
}

#[test]
fn a_transfer_past_the_longest_command_is_signalled_after_all_of_it() {
    const LEN: usize = (40 << 20) + 24;
    for (vendor, settings) in [(UTOFU, &[][..]), (UTOFU, &[("TNIS", "0")]), (UGNI, &[])] {
        vendor.with(settings, || {
            let [mut a, mut b] = vendor.pair(PATIENT);
            let (source, target) = (a.patterned(LEN), b.net.allocate(LEN).unwrap());
            let remote = a.net.import(1, &b.key(target)).unwrap();
            a.send(1, (source, remote), (8, LEN - 8), (0, 1)).unwrap();
            wait_until("the signal", || {
                a.poll();
                word(target, 0) == 1
            });
            assert!(bytes(target, 8, LEN - 8) == bytes(source, 8, LEN - 8));
        });
    }
}

#[test]
fn ugni_gets_any_range_and_writes_nothing_around_it() {
    UGNI.with(&[], || {
        let [mut a, mut b] = UGNI.pair(PATIENT);
        let source = b.patterned(200_000);
        let remote = a.net.import(1, &b.key(source)).unwrap();
        for len in [1, 2, 3, 4, 5, 8191, 8193, 8196, 32_767, 170_001] {
            for (from, to) in (0..16).map(|n| (n / 4, 4 + n % 4)) {
                let local = a.net.allocate(len + 16).unwrap();
                let range = transfer((local, to), (remote, from), len);
                // SAFETY: both handles are live, and nothing else uses the new region.
                a.post(|net| unsafe { net.get(op(1), range) }).unwrap();
                a.drain();
                let expected = [vec![0; to], bytes(source, from, len), vec![0; 16 - to]];
                assert!(
                    bytes(local, 0, len + 16) == expected.concat(),
                    "{len} {from} {to}"
                );
                // SAFETY: nothing is pending on it, and no peer has its key.
                unsafe { a.net.release(local) };
            }
        }
    });
}

#[test]
fn registering_until_exhaustion_leaves_room_to_allocate() {
    for vendor in [UTOFU, UGNI] {
        for limit in ["24", "100000"] {
            vendor.with(&[("REGISTRATIONS", limit)], || {
                let (pages, mut len) = (Pages::new(8192).unwrap(), 0);
                let mut net = vendor.open(&vendor.config(0, 2)).unwrap();
                let mut register = || {
                    len += 1;
                    // SAFETY: the pages outlive the transport.
                    unsafe { net.register(pages.base(), len, Protection::Read) }
                };
                assert!(register().is_ok());
                let refusal = (0..5000).find_map(|_| register().err());
                assert!(matches!(refusal, Some(Error::Exhausted(_))), "{refusal:?}");
                for _ in 0..8 {
                    net.allocate(4096).unwrap();
                }
            });
        }
    }
}

#[test]
fn a_buffer_that_is_sent_many_times_at_once_takes_one_registration() {
    for vendor in [UTOFU, UGNI] {
        vendor.with(&[("REGISTRATIONS", "24")], || {
            let pages = Pages::new(64).unwrap();
            let mut net = vendor.open(&vendor.config(0, 2)).unwrap();
            for _ in 0..5000 {
                // SAFETY: the pages outlive the transport.
                unsafe { net.register(pages.base(), 64, Protection::Read) }.unwrap();
            }
        });
    }
}

#[test]
fn registrations_that_share_a_stadd_end_apart() {
    UTOFU.with(&[("MERGE", "1")], || {
        let pages = Pages::new(4096).unwrap();
        let [mut a, mut b] = UTOFU.pair(PATIENT);
        let source = a.patterned(4096);
        for (kept, ended) in [(4096, 4096), (4096, 64), (64, 4096)] {
            // SAFETY: the pages outlive the transports.
            let mut register =
                |len| unsafe { b.net.register(pages.base(), len, Protection::ReadWrite) };
            let [kept, ended] = [kept, ended].map(|len| register(len).unwrap());
            // SAFETY: nothing is pending on it, and no peer has its key.
            unsafe { b.net.release(ended) };
            let remote = a.net.import(1, &b.key(kept)).unwrap();
            let all = transfer((source, 0), (remote, 0), kept.len);
            // SAFETY: both handles are live, and nothing writes to the source.
            a.post(|net| unsafe { net.put(op(1), all) }).unwrap();
            a.drain();
            assert_eq!(a.failed, 0);
            assert!(bytes(kept, 0, kept.len) == bytes(source, 0, kept.len));
            // SAFETY: the put has ended, and the key is not used again.
            unsafe { b.net.release(kept) };
        }
    });
}

/// A ring of 2 MiB is filled by four batches, each with its signal in the same region.
#[test]
fn the_batches_of_a_large_ring_are_whole_behind_their_signals() {
    const BATCH: usize = 512 << 10;
    for (vendor, settings) in [(UTOFU, &[][..]), (UTOFU, &[("TNIS", "0")]), (UGNI, &[])] {
        vendor.with(settings, || {
            let [mut a, mut b] = vendor.pair(PATIENT);
            let source = a.patterned(256 + 4 * BATCH);
            for len in [
                BATCH,
                BATCH - 16,
                (128 << 10) - 1,
                128 << 10,
                (16 << 10) + 1,
            ] {
                let target = b.net.allocate(source.len).unwrap();
                let remote = a.net.import(1, &b.key(target)).unwrap();
                let place = |batch| ((256 + batch * BATCH, len), (64 * batch, 1));
                let mut unseen: Vec<_> = (0..4).map(place).collect();
                for &(range, signal) in &unseen {
                    a.send(1, (source, remote), range, signal).unwrap();
                }
                wait_until("the signals", || {
                    a.poll();
                    unseen.retain(|&((at, len), (signal, _))| {
                        let seen = word(target, signal) == 1;
                        assert!(!seen || bytes(target, at, len) == bytes(source, at, len));
                        !seen
                    });
                    unseen.is_empty()
                });
            }
        });
    }
}

/// The model counts an overflow of an MRQ, and `with` fails on that.
#[test]
fn ringing_cannot_overflow_a_rank_that_makes_no_calls() {
    UTOFU.with(&[("MRQ", "40")], || {
        let [mut a, mut b] = UTOFU.pair(PATIENT);
        let (local, region) = (a.patterned(64), b.net.allocate(64).unwrap());
        let remote = a.net.import(1, &b.key(region)).unwrap();
        for _ in 0..3 {
            for _ in 0..200 {
                a.net.notify(1);
                a.send(1, (local, remote), (8, 8), (0, 1)).unwrap();
                a.drain();
            }
            // Only a notice can bring each of these, since nothing calls `check_peers`.
            for _ in 0..3 {
                b.doorbells.clear();
                a.net.notify(1);
                wait_until("a doorbell", || {
                    a.poll();
                    b.poll();
                    !b.doorbells.is_empty()
                });
            }
        }
        assert!(a.gone.is_none());
    });
}

#[test]
fn greetings_reach_a_rank_of_a_large_job_even_when_events_are_lost() {
    const SIZE: u32 = 100_000;
    for (vendor, settings) in [(UTOFU, &[][..]), (UGNI, &[]), (UGNI, &[("EVENTS", "2")])] {
        vendor.with(settings, || {
            let open = |rank| Rank::new(vendor.open(&vendor.config(rank, SIZE)).unwrap());
            // Some of these share the low byte, which is all that a uTofu notice carries.
            let peers = [1, 255, 256, 257, 65_537, SIZE - 1];
            let (mut root, mut others) = (open(0), peers.map(open));
            for (peer, rank) in peers.iter().zip(&mut others) {
                rank.net.connect(0, &root.net.address()).unwrap();
                rank.net.greet(0, &peer.to_le_bytes()).unwrap();
            }
            wait_until("the greetings", || {
                others.iter_mut().for_each(Rank::poll);
                root.poll();
                root.greetings.len() == peers.len()
            });
            assert!(peers.iter().all(|p| root.greetings[p] == p.to_le_bytes()));
        });
    }
}

/// An operation takes `commands` commands if an error in the last fails it, and one in the next
/// does not.
#[test]
fn operations_take_the_commands_that_the_manual_says() {
    for (vendor, mode, len, commands) in [
        (UTOFU, "trailing", 1016, 1),
        (UTOFU, "ordered", 1016, 2),
        // The word does not end a line.
        (UTOFU, "trailing", 1000, 2),
        // A stripe on each of six TNIs, and then the word.
        (UTOFU, "trailing", (1 << 20) - 8, 7),
        (UGNI, "", 16 << 10, 1),
        (UGNI, "", 1 << 20, 2),
    ] {
        for fail_at in [commands, commands + 1] {
            // The model ignores the second setting, which tells the cases apart.
            let (at, name) = (fail_at.to_string(), format!("{mode}-{len}"));
            vendor.with(&[("FAIL_AT", &at), ("CASE", &name)], || {
                let mut config = vendor.config(0, 2);
                config
                    .options
                    .insert("TAGLANE_UTOFU_SIGNAL".into(), mode.into());
                let mut a = Rank::new(vendor.open(&config).unwrap());
                let mut b = Rank::new(vendor.open(&vendor.config(1, 2)).unwrap());
                a.net.connect(1, &b.net.address()).unwrap();
                let (source, target) = (a.patterned(len + 8), b.net.allocate(len + 8).unwrap());
                let remote = a.net.import(1, &b.key(target)).unwrap();
                let signal = Signal {
                    remote,
                    offset: len,
                    value: word(source, len),
                    trailing: true,
                    verified: false,
                };
                let all = Some(transfer((source, 0), (remote, 0), len));
                // SAFETY: both handles are live, and nothing writes to the source.
                a.post(|net| unsafe { net.put_signal(op(1), all, signal) })
                    .unwrap();
                a.drain();
                assert_eq!(a.failed, usize::from(fail_at == commands));
                assert_eq!(word(target, len) == signal.value, a.failed == 0);
            });
        }
    }
}

#[test]
fn utofu_piggybacks_injects_and_stripes_as_the_manual_says() {
    let trace = concat!(env!("CARGO_TARGET_TMPDIR"), "/utofu-commands");
    let settings = [("TRACE", trace), ("TNIS", "7,8,9"), ("PIGGYBACK", "16")];
    UTOFU.with(&settings, || {
        let [mut a, mut b] = UTOFU.pair(PATIENT);
        let (source, target) = (a.patterned(1 << 20), b.net.allocate(1 << 20).unwrap());
        let remote = a.net.import(1, &b.key(target)).unwrap();
        let stripes = ["7: put 102400", "8: put 102400", "9: put 102400"];
        for (len, commands) in [
            (16, &["7: piggyback 16 ordered injected"][..]),
            (17, &["7: put 17 ordered injected"]),
            (65_537, &["7: put 65537 ordered"]),
            (3 * 102_400, &stripes),
        ] {
            std::fs::write(trace, "").unwrap();
            a.send(1, (source, remote), (256, len), (0, 1)).unwrap();
            a.drain();
            let text = std::fs::read_to_string(trace).unwrap();
            let expected = [commands, &["7: piggyback 8 ordered injected"]].concat();
            assert_eq!(text.lines().collect::<Vec<_>>(), expected);
        }
    });
}
