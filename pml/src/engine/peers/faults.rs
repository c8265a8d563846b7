//! The one record of which peers have failed, and why.

use std::collections::{HashMap, VecDeque};

use taglane_transports::Peer;

use crate::error::Error;

/// The error for a peer that has shut down in good order.
pub fn has_left(rank: Peer) -> Error {
    let cause = taglane_transports::Error::Left.to_string();
    Error::PeerGone { rank, cause }
}

/// How far a failure has come. It only ever goes on to a later stage.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Stage {
    /// An operation on the peer failed, so nothing more is sent. What the peer sent may still be
    /// arriving, so it is read until the next tick.
    Broken,
    /// It has died, left or been given up. Nothing more is read, and what depends on it fails.
    Gone,
    /// Its transport has also said that nothing more lands from it, so its memory may be freed.
    Silent,
}

#[derive(Debug, Default)]
pub struct Faults {
    by_peer: HashMap<Peer, (Stage, Error)>,
    /// The peers that have become gone or silent, which `progress` has yet to tell the parts of.
    untold: VecDeque<Peer>,
    gone: usize,
}

impl Faults {
    /// Takes a peer's failure on to `stage`. The first cause of its being gone is the one kept.
    pub(super) fn record(&mut self, peer: Peer, stage: Stage, cause: Error) {
        let fault = (self.by_peer.entry(peer)).or_insert_with(|| (Stage::Broken, cause.clone()));
        if stage > fault.0 {
            if fault.0 == Stage::Broken {
                (fault.1, self.gone) = (cause, self.gone + 1);
            }
            fault.0 = stage;
            self.untold.push_back(peer);
        }
    }

    fn cause_at(&self, peer: Peer, stage: Stage) -> Option<&Error> {
        let (reached, cause) = self.by_peer.get(&peer)?;
        (*reached >= stage).then_some(cause)
    }

    /// Why nothing more can be sent to a peer, if that is so.
    pub fn failure(&self, peer: Peer) -> Option<&Error> {
        self.cause_at(peer, Stage::Broken)
    }

    /// Why a peer is gone, if it is.
    pub fn gone(&self, peer: Peer) -> Option<&Error> {
        self.cause_at(peer, Stage::Gone)
    }

    /// As [`gone`](Self::gone), unless it has shut down in good order.
    pub fn death(&self, peer: Peer) -> Option<&Error> {
        self.gone(peer).filter(|&cause| *cause != has_left(peer))
    }

    /// Whether nothing more can land from a peer.
    pub fn is_silent(&self, peer: Peer) -> bool {
        self.cause_at(peer, Stage::Silent).is_some()
    }

    /// How many peers are gone.
    #[inline]
    pub fn count(&self) -> usize {
        self.gone
    }

    /// The peers that are gone, in order.
    pub fn ranks(&self) -> Vec<Peer> {
        let all = self.by_peer.keys().copied();
        let mut ranks: Vec<Peer> = all.filter(|&peer| self.gone(peer).is_some()).collect();
        ranks.sort_unstable();
        ranks
    }

    pub(super) fn has_untold(&self) -> bool {
        !self.untold.is_empty()
    }

    pub(super) fn next_untold(&mut self) -> Option<(Peer, Error)> {
        let peer = self.untold.pop_front()?;
        Some((peer, self.gone(peer)?.clone()))
    }
}
