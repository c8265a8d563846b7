//! The open transport: its tables, how it connects, and one round of driving it.
#![allow(unsafe_code)]

use std::collections::VecDeque;
use std::hash::{BuildHasher, RandomState};
use std::time::Duration;

use taglane_sys::clock::coarse_now;
use taglane_sys::reserve::Claim;

use super::inbound::Inbound;
use super::links::{Health, Link, Links};
use super::message::{Header, Kind};
use super::outbound::Outbound;
use super::provider::{Certainty, Completion, Provider, Route, Shortage};
use crate::common::regions::{Imports, Key, Regions};
use crate::common::wire::{digest, seal, unseal};
use crate::{Atomics, Config, Error, Peer, Result};

/// Writing to a socket that the peer has closed makes both libraries discard what is still unread
/// in it. So a rank that has not read everything for this long does so before it writes. A shorter
/// time would cost more polls, and a longer one could outlast a closing peer's patience.
const STALE: Duration = Duration::from_millis(50);

/// The most polls in one attempt to read everything, so that a flood cannot hold the caller.
const DRAIN_POLLS: usize = 1024;

/// One rank's transport over a provider. The fields are dropped in the order that providers need.
pub struct Session<P: Provider> {
    pub(super) links: Links<P::Key>,
    pub(super) imports: Imports<(Key, Route<P::Key>)>,
    pub(super) regions: Regions<P::Registration>,
    pub(super) provider: P,
    pub(super) rank: Peer,
    pub(super) cookie: u64,
    pub(super) address: Vec<u8>,
    /// A message has come since the last `progress` returned.
    pub(super) landed: bool,
    pub(super) has_closed: bool,
    /// [`STALE`] after a poll last found nothing, by the coarse clock.
    stale_at: Duration,
    /// What the present poll has found: the provider's completions, and answered operations.
    found: (Vec<Completion>, Vec<u64>),
    _reserve: Claim,
}

// SAFETY: providers are opened for use by any thread, one at a time, and every `Rc` and raw
// pointer in here is shared only among the parts of this one value.
unsafe impl<P: Provider> Send for Session<P> {}

impl<P: Provider> Session<P> {
    /// `open` is given this rank's random name.
    pub fn open(config: &Config, open: impl FnOnce(u64) -> Result<P>) -> Result<Self> {
        let (rank, cookie) = (config.rank, RandomState::new().hash_one(std::process::id()));
        let (provider, mut address) = (open(cookie)?, Vec::new());
        let own = |out: &mut Vec<u8>| out.extend(provider.address());
        seal(Self::label(rank), &[cookie], &mut address, own);
        Ok(Self {
            links: Links::new(config),
            imports: Imports::default(),
            regions: Regions::default(),
            provider,
            rank,
            cookie,
            address,
            landed: false,
            has_closed: false,
            stale_at: coarse_now() + STALE,
            found: Default::default(),
            _reserve: Claim::for_network(),
        })
    }

    pub(super) fn label(rank: Peer) -> (&'static str, u64) {
        ("address", digest(P::NAME.as_bytes()) ^ u64::from(rank))
    }

    pub(super) fn outbound(&mut self) -> Outbound<'_, P> {
        Outbound {
            links: &mut self.links,
            regions: &self.regions,
            provider: &mut self.provider,
        }
    }

    /// Checks a peer's address and the path to it. It gives the cookie and the provider's part.
    pub(super) fn locate<'a>(&mut self, peer: Peer, address: &'a [u8]) -> Result<(u64, &'a [u8])> {
        self.links.table.check_rank(peer)?;
        let ([cookie], address) = unseal(Self::label(self.links.names.own_rank_of(peer)), address)?;
        // A rank's atomics on its own memory must pass through the device, like everyone else's.
        if peer == self.rank && self.provider.capabilities().atomics == Atomics::NONE {
            let text = format!("a rank does not reach itself through {}", P::NAME);
            return Err(Error::Unreachable(text));
        }
        self.provider.reach(address).map(|()| (cookie, address))
    }

    /// Connects to a peer, unless that has been done, and puts a hello ahead of all else.
    #[cold]
    pub(super) fn dial(&mut self, peer: Peer, address: &[u8]) -> Result<()> {
        let (cookie, address) = self.locate(peer, address)?;
        let link = self.links.link(peer);
        let is_due = link.contact.plan.is_none() && link.is_good();
        match is_due.then(|| (self.provider).connect(peer, cookie, address, link.contact.heard)) {
            None => {}
            Some(Ok(plan)) => {
                link.contact.plan = Some(plan);
                let answers: VecDeque<u64> = std::mem::take(&mut link.queue);
                (self.links).tell(peer, Header::new(Kind::Hello, 0), &self.address);
                self.links.table[peer].queue.extend(answers);
            }
            // What it sent before it went must still arrive, so its end is an event as usual.
            Some(Err(error @ Error::Failed(_))) => {
                self.links.end(peer, error, Certainty::Cause, None)
            }
            Some(Err(error)) => return Err(error),
        }
        self.links.table[peer].contact.cookie = Some(cookie);
        Ok(())
    }

    /// Connects back to a peer whose hello has come. One that was given up before that is told
    /// so over a new connection, or it would wait for ever.
    #[cold]
    fn answer_hello(&mut self, peer: Peer, address: &[u8]) {
        let link = &self.links.table[peer];
        let error = match &link.health {
            Health::Ending(ending, _) => Some(ending.error.clone()),
            Health::Gone(error) => Some(error.clone()),
            Health::Good => None,
        };
        if let Some(error @ Error::Exhausted(_)) = error
            && let Ok((cookie, address)) = self.locate(peer, address)
            && self.provider.connect(peer, cookie, address, true).is_ok()
        {
            self.outbound().send_last(peer, Kind::Abort, &error);
        } else if let Err(error) = self.dial(peer, address) {
            let error = Error::Failed(format!("it cannot be answered: {error}"));
            self.links.end(peer, error, Certainty::Cause, None);
        }
    }

    /// Polls the provider once and posts no answer. It says whether anything happened.
    #[inline(always)]
    fn receive(&mut self) -> bool {
        let (completions, answered) = &mut self.found;
        let mut inbound = Inbound {
            cookie: self.cookie,
            links: &mut self.links,
            regions: &self.regions,
            answered,
        };
        let mut handle = |header: &[u8], body: &[u8]| {
            self.landed = true;
            inbound.handle(header, body);
        };
        self.provider.poll(&mut handle, completions)
    }

    /// Polls the provider until it seems idle.
    #[cold]
    pub(super) fn drain(&mut self) {
        let (mut idle, mut polls) = (0, 0);
        while idle < P::IDLE_POLLS && polls < DRAIN_POLLS {
            (idle, polls) = (if self.receive() { 0 } else { idle + 1 }, polls + 1);
        }
        self.stale_at = coarse_now() + STALE;
    }

    /// It comes before anything is written, and gives the time. See [`STALE`].
    #[inline(always)]
    pub(super) fn catch_up(&mut self) -> Duration {
        let now = coarse_now();
        if now > self.stale_at {
            self.drain();
            self.post_due();
        }
        now
    }

    /// Drives everything once, and says whether the provider had anything. The calls down to the
    /// provider's are inlined, because each return after a system call is mispredicted.
    #[inline(always)]
    pub(super) fn drive(&mut self) -> bool {
        let now = self.catch_up();
        let active = self.receive();
        if !active {
            self.stale_at = self.stale_at.max(now + STALE);
        }
        if self.links.has_work() || !(self.found.0.is_empty() && self.found.1.is_empty()) {
            self.post_due();
        }
        active
    }

    /// Acts on what polls have found, and posts all that the provider takes.
    pub(super) fn post_due(&mut self) {
        if !(self.found.0.is_empty() && self.found.1.is_empty()) {
            let mut found = std::mem::take(&mut self.found);
            (found.0.drain(..)).for_each(|completion| self.handle_completion(completion));
            found.1.drain(..).for_each(|id| self.outbound().resume(id));
            self.found = found;
        }
        let mut index = 0;
        while let Some(peer) = self.links.nth_busy(index) {
            if let Some(address) = self.links.table[peer].contact.caller.take() {
                self.answer_hello(peer, &address);
            }
            self.outbound().post_queue(peer);
            index += 1;
        }
        self.links.prune();
        if !self.links.pulls.is_empty() {
            self.outbound().start_pulls();
        }
    }

    fn handle_completion(&mut self, completion: Completion) {
        match completion {
            Completion::Finished(id, result) => self.outbound().handle_finished(id, result),
            Completion::Lost(peer, error, how) => self.links.end(peer, error, how, None),
            // Nothing follows a goodbye: a guest would take it for a part of the pair's next link.
            Completion::Probe(peer) if self.links.link(peer).contact.leaving => {}
            Completion::Probe(peer) => self.links.tell(peer, Header::default(), &[]),
            Completion::Shortage => {
                let is_unheard =
                    |link: &Link<_>| link.contact.plan.is_some() && !link.contact.heard;
                for peer in self.links.table.select(is_unheard) {
                    (self.links).end(peer, Shortage::error(), Certainty::Final, None);
                }
            }
        }
    }
}
