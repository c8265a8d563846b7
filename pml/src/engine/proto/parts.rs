//! The parts that every protocol works on.

use taglane_transports::Peer;

use super::handshakes::Handshakes;
use crate::engine::diag::trace::Trace;
use crate::engine::matching::Matcher;
use crate::engine::peers::{Directory, Endpoint, Peers};
use crate::engine::requests::Requests;
use crate::error::Result;

/// They lie together so that a function borrows them all by one pointer. Each owns its state.
pub struct Parts {
    pub requests: Requests,
    pub matcher: Matcher,
    pub peers: Peers,
    pub handshakes: Handshakes,
}

impl Parts {
    pub fn new(endpoint: Endpoint, directory: Box<dyn Directory>) -> Result<Self> {
        let (settings, config) = (endpoint.settings(), endpoint.config());
        let open = |directory| Trace::open(directory, config.rank, config.size);
        let trace = settings.trace.as_deref().map(open).transpose()?;
        let matcher = Matcher::new(settings.unexpected_budget);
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
        })
    }

    /// Gives a peer its room back, if enough has been read, and says whether it must hold back.
    #[inline(always)]
    pub fn return_credit(&mut self, peer: Peer) {
        let is_throttling = self.matcher.budget().is_throttling();
        self.peers.return_credit(peer, is_throttling);
    }
}
