//! The one record of which peers have failed, and why.

use std::collections::{HashMap, VecDeque};

use taglane_transports::Peer;

use crate::error::Error;

/// How far a failure has come. It only ever goes on to a later severity.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Severity {
    /// An operation on the peer failed, so nothing more is sent. What the peer sent may still be
    /// arriving, so it is read until the next tick.
    Broken,
    /// It has died, left or been given up. Nothing more is read, and what depends on it fails.
    Gone,
    /// Its transport has also said that nothing more lands from it, so its memory may be freed.
    Quiesced,
}

#[derive(Debug, Default)]
pub struct Faults {
    by_peer: HashMap<Peer, (Severity, Error)>,
    /// The peers that have become gone or silent, which `progress` has yet to tell the parts of.
    untold: VecDeque<Peer>,
    /// In the order in which that became known.
    gone: Vec<Peer>,
    /// How many guests have been taken off that list.
    forgotten: usize,
}

impl Faults {
    /// Takes a peer's failure on to `severity`. The first cause of its being gone is the one kept.
    pub(super) fn record(&mut self, peer: Peer, severity: Severity, cause: Error) {
        let fault = (self.by_peer.entry(peer)).or_insert_with(|| (Severity::Broken, cause.clone()));
        if severity > fault.0 {
            if fault.0 == Severity::Broken {
                fault.1 = cause;
                self.gone.push(peer);
            }
            fault.0 = severity;
            self.untold.push_back(peer);
        }
    }

    fn cause_at(&self, peer: Peer, severity: Severity) -> Option<&Error> {
        let (reached, cause) = self.by_peer.get(&peer)?;
        (*reached >= severity).then_some(cause)
    }

    /// Why nothing more can be sent to a peer, if that is so.
    pub fn failure(&self, peer: Peer) -> Option<&Error> {
        self.cause_at(peer, Severity::Broken)
    }

    /// Why a peer is gone, if it is.
    pub fn gone(&self, peer: Peer) -> Option<&Error> {
        self.cause_at(peer, Severity::Gone)
    }

    /// As [`gone`](Self::gone), unless it has closed its worker.
    pub fn death(&self, peer: Peer) -> Option<&Error> {
        self.gone(peer).filter(|cause| !cause.is_close())
    }

    /// As [`gone`](Self::gone), unless it is known to have closed its worker in good order.
    pub fn untimely_end(&self, peer: Peer) -> Option<&Error> {
        self.gone(peer).filter(|cause| !cause.is_orderly_close())
    }

    /// Whether nothing more can land from a peer.
    pub fn is_quiesced(&self, peer: Peer) -> bool {
        self.cause_at(peer, Severity::Quiesced).is_some()
    }

    /// Forgets a guest that has been dismissed.
    pub(super) fn forget(&mut self, peer: Peer) {
        self.by_peer.remove(&peer);
        self.forgotten += self.gone.extract_if(.., |other| *other == peer).count();
    }

    /// Whether no present peer is gone.
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.gone.is_empty()
    }

    /// How many peers have gone. It never falls, so it also shows whether another has.
    #[inline]
    pub fn count(&self) -> usize {
        self.gone.len() + self.forgotten
    }

    /// The peer that was found to be gone after `earlier` others, and why.
    pub fn departure(&self, earlier: usize) -> Option<(Peer, &Error)> {
        let &peer = self.gone.get(earlier)?;
        Some((peer, self.gone(peer)?))
    }

    /// The peers that are gone, in order.
    pub fn ranks(&self) -> Vec<Peer> {
        let mut ranks = self.gone.clone();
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

#[test]
fn a_dismissed_guest_leaves_only_its_count() {
    let mut faults = Faults::default();
    for round in 1..4 {
        faults.record(7, Severity::Quiesced, Error::left(7, None));
        assert!(!faults.is_empty() && faults.ranks() == [7]);
        faults.forget(7);
        assert!(faults.is_empty() && faults.ranks().is_empty());
        assert_eq!(faults.count(), round);
    }
}
