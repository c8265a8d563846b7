//! How a peer's end is reported, and how this rank says goodbye.

use std::time::{Duration, Instant};

use super::links::{Body, Health, Link, Operation};
use super::message::{Header, Kind};
use super::provider::{Certainty, Ending, Provider};
use super::session::Session;
use crate::{Event, Peer};

/// How long closing waits for peers to take what was accepted. A longer time would save the data
/// of a peer that is away for longer, and hold up every close whose peer is stuck.
const LINGER: Duration = Duration::from_secs(2);

impl<P: Provider> Session<P> {
    /// Reports the peers from which nothing more can come, and fails their operations.
    #[cold]
    pub(super) fn report_ends(&mut self) {
        for peer in self.links.ending.clone() {
            if self.is_silent(peer) {
                // This rank may have made no calls while the peer's silence was timed, so the
                // peer's last messages may be unread. They are read before it is judged again.
                self.drain();
                self.post_due();
                if self.is_silent(peer) && self.end_connection(peer) {
                    self.drain();
                    self.post_due();
                    self.report_end(peer);
                }
            }
        }
    }

    fn is_silent(&self, peer: Peer) -> bool {
        let silent =
            |it: &Ending| it.certainty == Certainty::Final || it.since.elapsed() >= P::SILENCE;
        matches!(&self.links.table[peer].health, Health::Ending(ending, _) if silent(ending))
    }

    /// Sends the last message, and says whether the provider has let go of our memory.
    fn end_connection(&mut self, peer: Peer) -> bool {
        let link = &mut self.links.table[peer];
        if let Health::Ending(ending, last @ Some(_)) = &mut link.health {
            // A peer that waits for our goodbye stays until our transfers to it have ended.
            if *last == Some(Kind::Goodbye)
                && !self.provider.finish_transfers(peer)
                && ending.since.elapsed() < self.provider.patience()[0]
            {
                return false;
            }
            let (error, last) = (ending.error.clone(), last.take());
            if let (Some(kind), Some(_)) = (last, link.contact.plan) {
                self.outbound().send_last(peer, kind, &error);
            }
        }
        let link = &self.links.table[peer];
        matches!(&link.health, Health::Ending(ending, _)
            if self.provider.disconnect(peer, ending, link.contact.heard))
    }

    fn report_end(&mut self, peer: Peer) {
        let links = &mut self.links;
        links.ending.retain(|&other| other != peer);
        let link = &mut links.table[peer];
        let Health::Ending(Ending { error, .. }, _) = std::mem::take(&mut link.health) else {
            return;
        };
        link.health = Health::Gone(error.clone());
        (link.queue, link.sources, link.flushes) = Default::default();
        let theirs = links.operations.iter().filter(|(_, one)| one.peer == peer);
        for id in theirs.map(|(id, _)| id).collect::<Vec<_>>() {
            let token = links.operations.remove(id).and_then(|one| one.token);
            (links.events).extend(token.map(|token| Event::Completed(token, Err(error.clone()))));
        }
        links.events.push(Event::PeerGone(peer, error));
    }

    /// Says goodbye to every peer, and gives what was accepted a bounded time to get out. A peer's
    /// own goodbye proves that it has all that we sent.
    pub(super) fn linger(&mut self) {
        let (start, patience) = (Instant::now(), self.provider.patience());
        self.drain();
        self.post_due();
        let mut sent = None;
        while start.elapsed() < LINGER {
            for peer in self.links.table.select(Self::is_due_a_goodbye) {
                if self.provider.finish_transfers(peer) {
                    self.say_goodbye(peer, !patience[1].is_zero());
                }
            }
            let active = self.drive();
            self.report_ends();
            self.links.events.clear();
            let (table, operations) = (&self.links.table, &self.links.operations);
            let has_data =
                (operations.iter()).any(|(_, it)| table[it.peer].is_good() && it.holds_data());
            let waited = sent.filter(|_| !has_data).unwrap_or_else(Instant::now);
            sent = Some(waited);
            let is_awaited = |(_, link): (Peer, &Link<_>)| match link.health {
                Health::Good if link.contact.plan.is_none() => false,
                Health::Good if has_data || !link.contact.leaving => true,
                Health::Good => {
                    waited.elapsed() < patience[usize::from(link.written > link.confirmed)]
                }
                Health::Ending(_, last) => last.is_some(),
                Health::Gone(_) => false,
            };
            if !table.iter().any(is_awaited) {
                break;
            }
            if !active {
                self.provider.check_peers();
                std::thread::sleep(Duration::from_micros(100));
            }
        }
    }

    /// Says goodbye to one guest, and asks for its own.
    pub(super) fn part_from(&mut self, peer: Peer) {
        self.catch_up();
        if (self.links.table.get(peer)).is_some_and(Self::is_due_a_goodbye) {
            self.say_goodbye(peer, true);
            self.outbound().post_queue(peer);
        }
    }

    /// Frees what is kept for a guest, unless its link or the provider still has work.
    pub(super) fn free_guest(&mut self, peer: Peer) -> bool {
        self.drive();
        let is_over = |link: &Link<_>| match link.health {
            Health::Good => link.contact.plan.is_none() && !link.contact.heard,
            Health::Ending(..) => false,
            Health::Gone(_) => true,
        };
        let is_free = self.links.table.get(peer).is_none_or(is_over) && self.provider.dismiss(peer);
        if is_free {
            self.links.dismiss(peer);
        }
        is_free
    }

    fn is_due_a_goodbye(link: &Link<P::Key>) -> bool {
        link.is_good() && link.contact.plan.is_some() && !link.contact.leaving
    }

    fn say_goodbye(&mut self, peer: Peer, wants_answer: bool) {
        let header = Header::new(Kind::Goodbye, wants_answer.into());
        let goodbye = Operation::message(peer, header, Body::Own(Vec::new()));
        let (id, link) = (
            self.links.operations.insert(goodbye),
            &mut self.links.table[peer],
        );
        link.contact.leaving = true;
        if !link.flushes.wait(id) {
            self.links.enqueue(peer, id);
        }
    }
}
