//! What happens when a peer dies, leaves or breaks the protocol.
//!
//! Whatever it had sent is read first and stays deliverable. Then everything that depends on it
//! fails, naming its rank. A receive from any source stays posted while any other member of its
//! communicator is left.

use taglane_request::Flags;
use taglane_tag::Context;
use taglane_transports::Peer;

use super::Engine;
use super::inbound::Target;
use super::link::link_of;
use super::rendezvous::Stage;
use super::request::{ANY_PEER, Place};
use super::ring::ABORT_AT;
use crate::{Error, Result};

pub(super) fn has_left(rank: Peer) -> Error {
    let cause = taglane_transports::Error::Left.to_string();
    Error::PeerGone { rank, cause }
}

impl Engine {
    /// The job ranks that are known to be gone, in order.
    pub fn gone_ranks(&self) -> Vec<u32> {
        let mut ranks: Vec<u32> = self.gone.keys().copied().collect();
        ranks.sort_unstable();
        ranks
    }

    #[cold]
    pub(super) fn handle_peer_gone(
        &mut self,
        device: usize,
        peer: Peer,
        cause: taglane_transports::Error,
    ) {
        match self.links.get(peer as usize) {
            Some(Some(link)) if link.device != device => {}
            Some(_) => {
                let cause = cause.to_string();
                self.drain_and_fail(peer, Error::PeerGone { rank: peer, cause });
                self.fail_bonds(peer, true);
            }
            None => {}
        }
    }

    fn drain_and_fail(&mut self, peer: Peer, error: Error) {
        // A ring holds fewer packets than this, so only a peer that is still writing reaches it.
        for _ in 0..1 << 16 {
            if self.links[peer as usize].is_none() || !self.drain(peer) {
                break;
            }
        }
        self.fail_peer(peer, error);
    }

    /// Gives up on a peer that broke the protocol.
    #[cold]
    pub(super) fn abandon(&mut self, rank: Peer, why: &str) {
        let cause = format!("it broke the protocol: {why}");
        self.abort_link(rank, Error::PeerGone { rank, cause });
    }

    /// Gives up on a peer that may be alive, and tells it so that it does not wait for ever.
    #[cold]
    pub(super) fn abort_link(&mut self, peer: Peer, error: Error) {
        if !self.link(peer).gone {
            self.fail_peer(peer, error);
            self.put_word(peer, ABORT_AT, 1);
            self.ring(peer);
        }
    }

    /// Says whether a peer has given up on this rank, and fails it if so.
    pub(super) fn check_abort(&mut self, rank: Peer) -> bool {
        let link = self.link(rank);
        let aborted = !link.gone && link.reader.is_aborted();
        if aborted {
            let cause = "it gave up on this rank after an error".into();
            self.drain_and_fail(rank, Error::PeerGone { rank, cause });
        }
        aborted
    }

    /// Notes that an operation on a peer failed, and gives the error for its owner. Nothing more
    /// is sent. What the peer sent may still be arriving, so it is given up only at the next tick.
    #[cold]
    pub(crate) fn break_link(&mut self, rank: Peer, cause: taglane_transports::Error) -> Error {
        if let Some(error) = self.gone.get(&rank) {
            return error.clone();
        }
        let link = link_of(&mut self.links, rank);
        link.writer.shut();
        let cause = cause.to_string();
        link.staged
            .broken
            .get_or_insert(Error::PeerGone { rank, cause })
            .clone()
    }

    pub(super) fn check_broken(&mut self, peer: Peer) -> bool {
        let Some(error) = self.link(peer).staged.broken.take() else {
            return false;
        };
        while self.drain(peer) {}
        self.abort_link(peer, error);
        true
    }

    /// Fails everything that depends on a peer.
    #[cold]
    pub(super) fn fail_peer(&mut self, peer: Peer, error: Error) {
        if self.gone.contains_key(&peer) {
            return;
        }
        self.gone.insert(peer, error.clone());
        if self.links[peer as usize].is_some() {
            self.fail_link(peer, &error);
        }
        let requests = &self.requests;
        for id in self.posted.drain_where(|_, &id| requests[id].peer == peer) {
            self.fail(id, error.clone());
        }
        for index in 0..self.contexts.len() {
            self.update_deserted(index);
        }
        self.answer_queries();
    }

    fn fail_link(&mut self, peer: Peer, error: &Error) {
        let link = self.link(peer);
        link.gone = true;
        link.update_direct();
        link.writer.shut();
        link.controls.clear();
        link.sending = None;
        link.streams.clear();
        let (mut sends, batched) = (std::mem::take(&mut link.sends), link.staged.batched.take());
        match link.incoming.take().map(|incoming| incoming.target) {
            Some(Target::Request(id)) => self.fail(id, error.clone()),
            Some(Target::Store(kept)) => self.store.release(kept),
            Some(Target::Nowhere) | None => {}
        }
        self.finish_batch(batched, Some(error));
        while let Some(id) = sends.pop() {
            match self.requests[id].place {
                Place::Handshake(_) => {}
                _ => self.fail(id, error.clone()),
            }
        }
        // One with a put or get in the device ends with that, when its memory is free again.
        let waiting = self.handshakes.iter().filter(|(_, handshake)| {
            handshake.peer == peer && !matches!(handshake.stage, Stage::Putting | Stage::Getting(_))
        });
        for (id, stage) in waiting.map(|(id, h)| (id, h.stage)).collect::<Vec<_>>() {
            let request = self.close_handshake(id);
            match stage == Stage::Offered
                && self.requests[request].flags.contains(Flags::CANCELLING)
                && *error == has_left(peer)
            {
                // A peer that leaves in good order has answered every message that it matched.
                true => self.complete_cancelled(request),
                false => self.fail(request, error.clone()),
            }
        }
        self.drop_operations(peer);
        self.fail_bonds(peer, false);
    }

    /// An error if nobody else is left to send in a context.
    pub(super) fn check_deserted(&self, context: Context) -> Result<()> {
        let state = self.contexts.get(context.get() as usize);
        match state.and_then(|state| state.deserted_by) {
            Some(peer) if !self.expects_from_itself() => Err(self.gone[&peer].clone()),
            _ => Ok(()),
        }
    }

    /// Whether this rank has sent itself something that the next poll will handle. No descriptor
    /// announces that.
    pub fn expects_from_itself(&self) -> bool {
        let link = self.links[self.rank as usize].as_ref();
        link.is_some_and(|link| link.reader.peek().is_some() || link.has_backlog())
    }

    /// Fails the receives from any source that nobody is left to satisfy.
    pub(super) fn fail_deserted_receives(&mut self) -> bool {
        if self.gone.is_empty()
            || self
                .contexts
                .iter()
                .all(|state| state.deserted_by.is_none())
        {
            return false;
        }
        let mut posted = std::mem::take(&mut self.posted);
        let mut failed = Vec::new();
        posted.drain_where(|pattern, &id| {
            let error = self.check_deserted(pattern.context()).err();
            let error = error.filter(|_| self.requests[id].peer == ANY_PEER);
            error.map(|error| failed.push((id, error))).is_some()
        });
        self.posted = posted;
        let any = !failed.is_empty();
        for (id, error) in failed {
            self.fail(id, error);
        }
        any
    }
}
