//! The record against which every event of a transport is checked.

use std::collections::{BTreeMap, BTreeSet};

use super::verdict::{Step, Stop, during, ensure};
use crate::{Error, Event, Peer, Token, Transport};

/// What the transport has accepted and reported.
#[derive(Default)]
pub struct Books {
    /// How many operations are pending under each token.
    pub pending: BTreeMap<Token, usize>,
    pub greetings: BTreeMap<Peer, Vec<u8>>,
    pub doorbells: BTreeSet<Peer>,
    pub gone: BTreeMap<Peer, Error>,
    /// Whether peers may go, and operations fail, without that failing the check.
    pub expects_loss: bool,
}

impl Books {
    fn record(&mut self, event: Event) -> Step {
        match event {
            Event::Completed(token, result) => {
                let count = self.pending.remove(&token).unwrap_or(0);
                ensure!(
                    count > 0,
                    "token {token} completed, but nothing was pending under it"
                );
                if count > 1 {
                    self.pending.insert(token, count - 1);
                }
                if !self.expects_loss {
                    during("a pending operation", result)?;
                }
            }
            Event::Greeting(peer, _) | Event::Doorbell(peer) | Event::PeerGone(peer, _)
                if self.gone.contains_key(&peer) =>
            {
                return Err(Stop::Failed(format!(
                    "{event:?} came after that peer's PeerGone"
                )));
            }
            Event::Greeting(peer, note) => {
                let first = self.greetings.insert(peer, note).is_none();
                ensure!(first, "the greeting of rank {peer} came twice");
            }
            Event::Doorbell(peer) => drop(self.doorbells.insert(peer)),
            Event::PeerGone(peer, error) => {
                ensure!(
                    self.expects_loss,
                    "rank {peer} is alive but was reported gone: {error}"
                );
                self.gone.insert(peer, error);
            }
        }
        Ok(())
    }

    pub fn poll(&mut self, transport: &mut dyn Transport) -> Step {
        // `progress` must append, so it is handed a list that has something in it.
        let marker = Event::Doorbell(Peer::MAX);
        let mut events = vec![marker.clone()];
        transport.progress(&mut events);
        ensure!(
            events.first() == Some(&marker),
            "progress removed an earlier event"
        );
        // Every event is booked, even after a bad one.
        let mut result = Ok(());
        for event in events.drain(1..) {
            result = result.and(self.record(event));
        }
        result
    }
}
