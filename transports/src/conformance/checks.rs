//! The list of checks, and one rank's run of them.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::time::Duration;

use super::rank::{AllGather, Open, Rank};
use super::signals::{Form, never_torn};
use super::speed::{self, Speed};
use super::transfers::{Verb, allocated, registered};
use super::verdict::{Step, Stop, Verdict};
use super::{atomics, contact, endings, refusals, signals, sizes, started, transfers};
use crate::Config;

/// One rank's part in a run of the checks.
#[non_exhaustive]
pub struct Job<'a> {
    /// This rank, the job's size (2 or more; 1 for the loopback transport) and the options.
    pub config: Config,
    /// How long any one wait may last. It is 20 seconds unless changed.
    pub patience: Duration,
    open: &'a mut Open<'a>,
    all_gather: &'a mut AllGather<'a>,
}

impl<'a> Job<'a> {
    /// Both closures are called on the caller's thread only. While `all_gather` blocks, another
    /// thread drives the transport.
    pub fn new(config: Config, open: &'a mut Open<'a>, all_gather: &'a mut AllGather<'a>) -> Self {
        Self {
            config,
            patience: Duration::from_secs(20),
            open,
            all_gather,
        }
    }

    /// Times the transport between the last rank and the first, for about a third of a second.
    /// Every rank must call it, and all get the same answer.
    pub fn measure(&mut self) -> Result<Speed, String> {
        let mut found = None;
        let verdict = self.run(|rank| speed::measure(rank).map(|speed| found = Some(speed)));
        found
            .filter(|_| verdict == Verdict::Passed)
            .ok_or_else(|| verdict.to_string())
    }

    fn run(&mut self, body: impl FnOnce(&mut Rank) -> Step) -> Verdict {
        let mut rank = Rank::new(
            self.config.clone(),
            self.patience,
            self.open,
            self.all_gather,
        );
        let body = AssertUnwindSafe(|| body(&mut rank).and_then(|()| rank.finish()));
        let ending = catch_unwind(body).unwrap_or_else(|panic| Err(Stop::panicked(&*panic)));
        rank.conclude(ending)
    }
}

/// One part of the contract.
#[derive(Debug)]
pub struct Check {
    /// A short name, in lower case with hyphens.
    pub name: &'static str,
    body: fn(&mut Rank) -> Step,
}

impl Check {
    /// Runs this rank's part. Every rank must call it, and all get the same answer.
    pub fn run(&self, job: &mut Job) -> Verdict {
        job.run(self.body)
    }
}

const fn check(name: &'static str, body: fn(&mut Rank) -> Step) -> Check {
    Check { name, body }
}

/// Every check, simplest first.
pub const CHECKS: &[Check] = &[
    check("capabilities", contact::capabilities),
    check("allocation", transfers::allocation),
    check("greetings", contact::greetings),
    check("inboxes", contact::inboxes),
    check("doorbells", contact::doorbells),
    check("put", |rank| allocated(rank, Verb::Put)),
    check("get", |rank| allocated(rank, Verb::Get)),
    check("largest-transfer", transfers::largest),
    check("long-transfer", sizes::long_transfer),
    check("shared-lines", sizes::shared_lines),
    check("signal-separate", |rank| never_torn(rank, Form::Separate)),
    check("signal-trailing", |rank| never_torn(rank, Form::Trailing)),
    check("signal-only", |rank| never_torn(rank, Form::Alone)),
    check("signal-sizes", sizes::signalled),
    check("signal-unattended", signals::unattended),
    check("signal-started", started::signals_need_no_later_call),
    check("source-reuse", signals::source_reuse),
    check("flood", signals::flood),
    check("flush", signals::flush),
    check("registered-put", |rank| registered(rank, Verb::Put)),
    check("registered-get", |rank| registered(rank, Verb::Get)),
    check("read-only", transfers::read_only),
    check("overlap", transfers::overlap),
    check("address-reuse", transfers::address_reuse),
    check("early-forget", transfers::early_forget),
    check("atomics", atomics::allocated),
    check("atomics-registered", atomics::registered),
    check("atomics-contended", atomics::contended),
    check("junk-addresses", refusals::addresses),
    check("junk-keys", refusals::keys),
    check("out-of-range", refusals::ranges),
    check("wake-up", contact::wake_up),
    check("silent-peer", endings::silent_peer),
    check("teardown", endings::teardown),
    check("peer-left", endings::peer_left),
    check("late-connect", endings::late_connect),
];
