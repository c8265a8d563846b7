//! The routes that hardware providers take, over `fabrics.c`.

use taglane_transports::conformance::Verdict;
use taglane_transports::{Config, Error, Medium, Op, Outcome, Peer, Protection, Transfer, driver};

use crate::conformance::wrapper;
use crate::process::alone;
use crate::rank::{Rank, config, deliver, open, wait};
use crate::threads::{Report, Threads};

/// The wrapper's `fabric_facts`.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
struct Facts {
    version: i64,
    registrations: i64,
    posts_without_descriptor: i64,
    sends: i64,
    writes: i64,
    reads: i64,
}

/// The path of the wrapper.
struct Fabric(String);

impl Fabric {
    /// Runs the calling test's `body` in a process in which the wrapper acts as `provider`.
    fn with(provider: &str, body: impl FnOnce(Self)) {
        let (test, setting) = (
            std::thread::current(),
            format!("TAGLANE_TEST_PROVIDER={provider}"),
        );
        alone(test.name().unwrap(), &["env", &setting], || {
            body(Self(wrapper("fabrics", "NDEBUG")))
        });
    }

    fn config(&self, rank: Peer) -> Config {
        let mut config = config("tcp", rank);
        config.options.remove("TAGLANE_OFI_DOMAIN");
        config
            .options
            .insert("TAGLANE_OFI_LIB".into(), self.0.clone());
        config
    }

    fn pair(&self) -> [Rank; 2] {
        let mut ranks = [0, 1].map(|rank| Rank::with(&self.config(rank)));
        Rank::introduce(&mut ranks);
        deliver(&mut ranks, 8, 1);
        ranks
    }

    /// Runs the checks of order and size.
    fn check(&self) -> Report {
        let mut threads = Threads::new(2);
        threads.config.options = self.config(0).options;
        let names = ["put", "get", "long-transfer", "flush", "overlap"];
        (threads.checks)
            .retain(|check| check.name.starts_with("signal-") || names.contains(&check.name));
        threads.run(|_| driver("ofi").unwrap().open)
    }

    fn assert_passes(&self) {
        let report = self.check();
        assert!(
            report
                .verdicts
                .iter()
                .all(|(_, verdict)| *verdict == Verdict::Passed),
            "{report}"
        );
    }

    fn has_atomics(&self) -> bool {
        open(&self.config(0))
            .unwrap()
            .capabilities()
            .atomics
            .is_universal()
    }

    /// What a rank on each NIC says of its gets.
    fn unattended_gets(&self) -> [bool; 2] {
        [0, 1].map(|rank| {
            open(&self.config(rank))
                .unwrap()
                .capabilities()
                .unattended_gets
        })
    }

    fn facts(&self) -> Facts {
        // SAFETY: the wrapper is loaded, the symbol has this layout, and only this thread uses it.
        unsafe {
            let library = libloading::Library::new(&self.0).unwrap();
            library
                .get::<*const Facts>(b"fabric_facts")
                .unwrap()
                .read_volatile()
        }
    }
}

#[test]
fn a_provider_that_ignores_hints_is_not_trusted_with_order() {
    Fabric::with("opx", |fabric| {
        fabric.assert_passes();
        assert_eq!(fabric.facts().writes, 0);
        assert_eq!(fabric.unattended_gets(), [false; 2]);
        for way in ["ordered", "delivered"] {
            let mut config = fabric.config(0);
            config
                .options
                .insert("TAGLANE_OFI_SIGNAL".into(), way.into());
            assert!(matches!(open(&config), Err(Error::Unavailable(why)) if why.contains(way)));
        }
    });
}

#[test]
fn a_provider_that_lies_about_order_fails_the_checks() {
    Fabric::with("liar", |fabric| {
        let report = fabric.check();
        let failed = |(_, verdict): &(_, Verdict)| matches!(verdict, Verdict::Failed(why) if why.contains("behind their signal"));
        assert!(report.verdicts.iter().any(failed), "{report}");
    });
}

#[test]
fn an_endpoints_own_limits_are_obeyed() {
    Fabric::with("efa", |fabric| {
        fabric.assert_passes();
        assert_eq!(fabric.facts().version, 1 << 16 | 18);
        assert_eq!(fabric.unattended_gets(), [true, false]);
        assert!(!fabric.has_atomics());
    });
}

#[test]
fn without_order_a_write_is_messages_or_one_pull() {
    Fabric::with("cxi", |fabric| {
        let mut ranks = fabric.pair();
        // A pull takes a request and an answer.
        for (len, calls) in [(8, [1, 0, 0]), (20_000, [3, 0, 0]), (1 << 20, [2, 0, 1])] {
            let before = fabric.facts();
            ranks[0].data()[..len].fill(len as u8 + 1);
            deliver(&mut ranks, len, len as u64);
            let now = fabric.facts();
            let made = [
                now.sends - before.sends,
                now.writes - before.writes,
                now.reads - before.reads,
            ];
            assert_eq!(made, calls, "{len} bytes");
        }
    });
}

#[test]
fn messages_and_short_transfers_pin_no_memory() {
    Fabric::with("cxi", |fabric| {
        let ([mut a, mut b], mut buffer) = (fabric.pair(), [[7_u8; 4000], [0; 4000]]);
        let before = fabric.facts().registrations;
        for (token, range) in (10..).zip(&mut buffer) {
            let op = Op {
                peer: 1,
                token,
                rail: None,
            };
            // SAFETY: the range outlives its registration, which ends after the transfer.
            unsafe {
                let local = a
                    .transport
                    .register(range.as_mut_ptr(), 4000, Protection::ReadWrite)
                    .unwrap();
                let transfer = Transfer {
                    local,
                    local_offset: 0,
                    ..a.transfer(1, 0, 4000)
                };
                let outcome = match token {
                    10 => a.transport.put(op, transfer),
                    _ => a.transport.get(op, transfer),
                };
                assert_eq!(outcome, Ok(Outcome::Pending));
                wait("a transfer", || {
                    a.step();
                    b.step();
                    a.completed(token).is_some()
                });
                a.transport.release(local);
            }
        }
        assert_eq!(buffer[1], [7; 4000]);
        let facts = fabric.facts();
        assert_eq!(
            (facts.registrations, facts.posts_without_descriptor),
            (before, 0)
        );
    });
}

#[test]
fn ranks_spread_over_equally_near_nics_and_count_as_a_fabric() {
    Fabric::with("cxi", |fabric| {
        assert_eq!(fabric.unattended_gets(), [true; 2]);
        assert!(fabric.has_atomics());
        for (rank, nic) in [(0, "nic0"), (1, "nic1"), (2, "nic0")] {
            let transport = open(&fabric.config(rank)).unwrap();
            assert!(transport.describe().contains(&format!("cxi on {nic},")));
            assert_eq!(transport.capabilities().medium, Medium::Direct);
        }
        assert_eq!(
            open(&config("tcp", 0)).unwrap().capabilities().medium,
            Medium::Sockets
        );
    });
}

#[test]
fn nobody_sleeps_on_psms_descriptor() {
    Fabric::with("psm3", |fabric| {
        assert_eq!(open(&fabric.config(0)).unwrap().descriptor(), None);
        assert_eq!(fabric.unattended_gets(), [false; 2]);
    });
}
