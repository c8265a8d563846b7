//! The parts that every protocol works on.

use taglane_transports::Peer;

use super::handshakes::Handshakes;
use super::standstill::Standstill;
use crate::engine::diag::counters::Traffic;
use crate::engine::diag::trace::Trace;
use crate::engine::matching::{Matcher, Payload};
use crate::engine::peers::{Directory, Endpoint, Peers};
use crate::engine::requests::Requests;
use crate::error::Result;

/// They lie together so that a function borrows them all by one pointer. Each owns its state.
pub struct Parts {
    pub requests: Requests,
    pub matcher: Matcher,
    pub peers: Peers,
    pub handshakes: Handshakes,
    pub standstill: Standstill,
}

impl Parts {
    pub fn new(endpoint: Endpoint, directory: Box<dyn Directory>) -> Result<Self> {
        let (settings, config) = (endpoint.settings(), endpoint.config());
        let open = |directory| Trace::open(directory, config.rank, config.size);
        let trace = settings.trace.as_deref().map(open).transpose()?;
        let matcher = Matcher::new(settings.unexpected_budget, config.size);
        let mut peers = Peers::new(endpoint, directory)?;
        if trace.is_some() {
            peers.forbid_fast_paths();
        }
        let (requests, handshakes) = (Requests::new(trace), Handshakes::default());
        Ok(Self {
            requests,
            matcher,
            peers,
            handshakes,
            standstill: Standstill::default(),
        })
    }

    /// How many messages have been matched, and how many sent. While neither changes, none moves.
    pub fn moved(&self) -> (u64, u64) {
        let mut total = Traffic::default();
        for (_, traffic) in self.peers.traffic() {
            total.add(traffic);
        }
        let matched = (total.received_messages).wrapping_sub(self.matcher.waiting() as u64);
        (matched, total.sent_messages())
    }

    /// Gives a peer back the room of all that has been read, and says whether it must hold back.
    #[inline(always)]
    pub fn return_credit(&mut self, peer: Peer) {
        let throttles = self.matcher.budget_mut().throttles(peer);
        self.peers.return_credit(peer, throttles);
    }

    /// Frees the copy of a peer's message. Whoever waited for that hears before the call returns.
    #[inline(always)]
    pub fn release(&mut self, peer: Peer, payload: Payload) {
        if self.matcher.budget_mut().release(peer, payload) {
            self.peers.request_dispatch();
        }
    }

    /// The same for a message that was fetched.
    #[cold]
    pub fn release_fetched(&mut self, peer: Peer, len: usize) {
        if self.matcher.budget_mut().release_fetched(peer, len) {
            self.peers.request_dispatch();
        }
    }
}
