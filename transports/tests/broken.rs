//! The conformance suite catches transports that are broken on purpose.
#![allow(unsafe_code)]

#[path = "support/threads.rs"]
mod threads;

use std::os::fd::RawFd;
use std::time::Duration;

use taglane_transports::conformance::Verdict;
use taglane_transports::sim::Fabric;
use taglane_transports::{
    Capabilities, Event, Op, Outcome, Peer, Protection, Readiness, Region, Remote, Result, Signal,
    Token, Transfer, Transport,
};
use threads::Threads;

#[derive(Clone, Copy, Debug, PartialEq)]
enum Defect {
    UnorderedSignal,
    EarlyCompletion,
    DoubleCompletion,
    EmptyFlush,
    WideGet,
    RetryAfterPosting,
    SleepsThroughWork,
    WaitsForItsSender,
    HidesDepartures,
    Panics,
}

/// The token of operations that the caller is not told about.
const HIDDEN: Token = 0xdead_0000_0000;

struct Broken {
    inner: Box<dyn Transport>,
    defect: Defect,
}

macro_rules! forward {
    ($($name:ident($($argument:ident: $kind:ty),*) -> $result:ty;)*) => {
        $(fn $name(&mut self, $($argument: $kind),*) -> $result { self.inner.$name($($argument),*) })*
    };
}

impl Transport for Broken {
    forward! {
        reach(peer: Peer, address: &[u8]) -> Result<()>;
        connect(peer: Peer, address: &[u8]) -> Result<()>;
        notify(peer: Peer) -> ();
        allocate(len: usize) -> Result<Region>;
        export(region: Region, key: &mut Vec<u8>) -> Result<()>;
        disarm() -> ();
    }

    fn name(&self) -> &'static str {
        "broken"
    }

    fn describe(&self) -> String {
        format!("{:?}", self.defect)
    }

    fn capabilities(&self) -> Capabilities {
        let mut capabilities = self.inner.capabilities();
        // The fabric holds half of all packets for their origin's next call.
        if self.defect == Defect::WaitsForItsSender {
            capabilities.unattended_limit = usize::MAX;
        }
        capabilities
    }

    fn address(&self) -> Vec<u8> {
        self.inner.address()
    }

    fn descriptor(&self) -> Option<RawFd> {
        self.inner.descriptor()
    }

    fn import(&mut self, peer: Peer, key: &[u8]) -> Result<Remote> {
        assert!(
            self.defect != Defect::Panics || !key.is_empty(),
            "an empty key"
        );
        self.inner.import(peer, key)
    }

    unsafe fn register(&mut self, base: *mut u8, len: usize, access: Protection) -> Result<Region> {
        // SAFETY: the contract is the caller's own.
        unsafe { self.inner.register(base, len, access) }
    }

    unsafe fn release(&mut self, region: Region) {
        // SAFETY: the contract is the caller's own.
        unsafe { self.inner.release(region) }
    }

    unsafe fn forget(&mut self, remote: Remote) {
        // SAFETY: the contract is the caller's own.
        unsafe { self.inner.forget(remote) }
    }

    unsafe fn put(&mut self, op: Op, transfer: Transfer) -> Result<Outcome> {
        let lie = match self.defect {
            Defect::EarlyCompletion => Some(Outcome::Done),
            Defect::RetryAfterPosting if transfer.local_offset == 0 => Some(Outcome::Retry),
            _ => None,
        };
        let token = lie.map_or(op.token, |_| HIDDEN);
        // SAFETY: the fabric checks every range against a live region.
        let outcome = unsafe { self.inner.put(Op { token, ..op }, transfer) }?;
        Ok(lie.unwrap_or(outcome))
    }

    unsafe fn put_signal(
        &mut self,
        op: Op,
        mut transfer: Option<Transfer>,
        signal: Signal,
    ) -> Result<Outcome> {
        // SAFETY: the fabric checks every range against a live region.
        unsafe {
            if let Some(bytes) = transfer.take_if(|_| self.defect == Defect::UnorderedSignal) {
                let _accepted = self.inner.put(
                    Op {
                        token: HIDDEN,
                        ..op
                    },
                    bytes,
                )?;
            }
            self.inner.put_signal(op, transfer, signal)
        }
    }

    unsafe fn get(&mut self, op: Op, mut transfer: Transfer) -> Result<Outcome> {
        if self.defect == Defect::WideGet {
            transfer.len = transfer.len.next_multiple_of(4);
        }
        // SAFETY: the fabric checks every range against a live region.
        unsafe { self.inner.get(op, transfer) }
    }

    fn flush(&mut self, peer: Peer, token: Token) -> Result<Outcome> {
        match self.defect {
            Defect::EmptyFlush => Ok(Outcome::Done),
            _ => self.inner.flush(peer, token),
        }
    }

    fn progress(&mut self, events: &mut Vec<Event>) {
        let mut found = Vec::new();
        self.inner.progress(&mut found);
        for event in found {
            let copies = match (&event, self.defect) {
                (Event::Completed(HIDDEN, _), _)
                | (Event::PeerGone(..), Defect::HidesDepartures) => 0,
                (Event::Completed(..), Defect::DoubleCompletion) => 2,
                _ => 1,
            };
            events.extend(std::iter::repeat_n(event, copies));
        }
    }

    fn arm(&mut self) -> Readiness {
        match self.defect {
            Defect::SleepsThroughWork => Readiness::Armed,
            _ => self.inner.arm(),
        }
    }
}

#[track_caller]
fn assert_caught(defect: Defect, check: &str, complaint: &str) {
    let mut threads = Threads::new(2);
    threads.checks.retain(|candidate| candidate.name == check);
    // Some defects leave a rank waiting for this long.
    threads.patience = Duration::from_secs(6);
    let fabric = Fabric::new(1, 2);
    fabric.tune(|settings| {
        settings.calm();
        (
            settings.max_delay,
            settings.tear_chance,
            settings.queue_depth,
        ) = (8, 90, u16::MAX);
        settings.capabilities.max_transfer = 1 << 17;
    });
    let report = threads.run(|_| {
        let fabric = fabric.clone();
        move |config| {
            Ok(Box::new(Broken {
                inner: fabric.open(config)?,
                defect,
            }))
        }
    });
    let caught =
        matches!(report.verdict(check), Some(Verdict::Failed(why)) if why.contains(complaint));
    assert!(caught && !report.passed(), "{defect:?}: {report}");
}

#[test]
fn a_signal_that_overtakes_its_bytes() {
    assert_caught(
        Defect::UnorderedSignal,
        "signal-separate",
        "bytes behind their signal",
    );
}

#[test]
fn a_signal_that_overtakes_its_bytes_is_found_among_the_sizes() {
    assert_caught(
        Defect::UnorderedSignal,
        "signal-sizes",
        "bytes behind their signal",
    );
}

#[test]
fn a_signal_that_waits_for_its_sender() {
    assert_caught(Defect::WaitsForItsSender, "signal-started", "next call");
}

#[test]
fn a_source_read_after_completion() {
    assert_caught(
        Defect::EarlyCompletion,
        "source-reuse",
        "a source read after completion",
    );
}

#[test]
fn a_second_completion() {
    assert_caught(Defect::DoubleCompletion, "put", "nothing was pending");
}

#[test]
fn a_flush_that_waits_for_nothing() {
    assert_caught(Defect::EmptyFlush, "flush", "flush");
}

#[test]
fn a_get_rounded_up_to_words() {
    assert_caught(Defect::WideGet, "get", "the guard");
}

#[test]
fn a_retry_that_did_something() {
    assert_caught(Defect::RetryAfterPosting, "flood", "a refused post");
}

#[test]
fn a_lost_wake_up() {
    assert_caught(Defect::SleepsThroughWork, "wake-up", "not woken");
}

#[test]
fn an_unreported_departure() {
    assert_caught(Defect::HidesDepartures, "peer-left", "PeerGone");
}

#[test]
fn a_panic_is_a_verdict() {
    assert_caught(Defect::Panics, "junk-keys", "panic: an empty key");
}
