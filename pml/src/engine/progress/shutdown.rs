//! Shutting down: deliver what is queued, and then say goodbye to each peer.

use taglane_transports::{Failure, Peer};

use super::poll::Core;
use crate::engine::coll;
use crate::engine::peers::{Goodbye, Link, Owner, Work};
use crate::engine::proto::{Parts, outbound, withdraw};

impl Core {
    /// Tells each part that the rank is closing.
    pub fn begin_close(&mut self) {
        self.parts.requests.close();
        self.coll().close_all();
        withdraw::close_all(&mut self.parts);
        self.rma().flush_all();
    }

    /// How many sends and handshakes have yet to end.
    pub fn outstanding(&mut self) -> usize {
        let peers = &mut self.parts.peers;
        let connected = 0..peers.connected().len();
        let queued = connected.map(|index| peers.link(peers.connected()[index]).backlog().sends());
        queued.sum::<usize>() + self.parts.handshakes.len()
    }

    /// Says goodbye to each peer with which nothing is left to do. True once that is all of them.
    pub fn say_goodbyes(&mut self, failure: Option<Failure>) -> bool {
        let mut done = true;
        for index in 0..self.parts.peers.connected().len() {
            done &= self.say_goodbye(self.parts.peers.connected()[index], failure);
        }
        done
    }

    fn say_goodbye(&mut self, peer: Peer, failure: Option<Failure>) -> bool {
        let link = self.parts.peers.link(peer);
        if !link.is_closed() {
            if link.backlog().owes() || link.has_handshakes() || self.rma.owes(peer) {
                return false;
            }
            // Only a flush shows that a network has taken all that was put.
            let flushes =
                !link.is_mapped() && link.is_open() && link.traffic().sent_messages() != 0;
            if !link.has_said_goodbye() {
                self.parts.peers.queue_goodbye(peer, failure);
                outbound::write_backlog(&mut self.parts, peer);
                if flushes {
                    self.parts.peers.link(peer).set_goodbye(Goodbye::Flushing);
                    self.parts.peers.submit(Work::flush(peer), Owner::Goodbye);
                }
            }
        }
        // Also a peer that is gone may have taken a put whose completion is still to come.
        !self.parts.peers.link(peer).has_operations()
    }

    /// Counts what may not have arrived when the rank stops waiting. A short send completes when its
    /// put has left, so only the flush after the goodbye shows that a network has delivered it.
    pub fn count_losses(&mut self) {
        self.rma().count_lost_puts();
        let Parts {
            peers, requests, ..
        } = &mut self.parts;
        for &peer in peers.connected() {
            let is_unconfirmed =
                |link: &Link| link.goodbye() == Goodbye::Flushing && !link.is_closed();
            if peers.find(peer).is_some_and(is_unconfirmed) {
                requests.note_undelivered(peer);
            }
        }
    }

    /// Whether every peer will learn what this rank has closed or given up, with no further call.
    pub fn has_told_peers(&self) -> bool {
        coll::has_told_peers(&self.parts, &self.rma)
    }
}
