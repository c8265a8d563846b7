//! How peers are found to be gone and reported, and how this rank leaves.
#![allow(unsafe_code)]

use std::mem;
use std::time::{Duration, Instant};

use taglane_sys::reserve;

use super::lifeline::{self, Lifeline};
use super::link::{Ending, Health, Link, WINDOW};
use super::slots::Part;
use super::transport::Ofi;
use super::wire::Note;
use crate::common::{SHORTAGE_PATIENCE, no_descriptors};
use crate::{Error, Event, Peer};

/// How long a dead peer must be silent before it is reported. Its lifeline and its last notes
/// travel separately; this allows for one of TCP's shortest retransmissions between them.
const SILENCE: Duration = Duration::from_millis(250);

/// The descriptors that one connection may need at once: a lifeline and a socket in each direction.
pub(super) const ROOM: usize = 4;

/// The most that one check adds to a wait. Time in which this rank did not poll says nothing.
const LONGEST_TICK: Duration = Duration::from_millis(250);

/// How long closing waits for a peer to take operations that it has no room for yet.
const LINGER: Duration = Duration::from_secs(2);

/// How long closing then waits to hear that they arrived. A peer that is making calls answers
/// well within it; for another, the bytes wait in its kernel or NIC.
const CONFIRM: Duration = Duration::from_millis(250);

/// The first release whose shm provider was seen to go on after a peer died in mid-transfer.
const SHM_RECOVERS: u32 = ofi_sys::version(2, 6);

impl Ofi {
    /// Starts a peer's end. With `last`, no more of its notes are wanted.
    #[cold]
    pub fn end(&mut self, peer: Peer, error: Error, last: bool) {
        let link = self.links.entry(peer).or_default();
        match &mut link.health {
            Health::Good => {
                link.health = Health::Ending(Ending {
                    error,
                    since: Instant::now(),
                    silent: last,
                    waited: Duration::ZERO,
                });
                self.ending.push(peer);
            }
            Health::Ending(ending) if last && !ending.silent => {
                (ending.error, ending.silent) = (error, true);
            }
            _ => {}
        }
    }

    /// The endpoint itself has failed.
    #[cold]
    pub fn end_all(&mut self, why: &str) {
        for peer in self.peers(Link::is_good) {
            self.end(peer, Error::Failed(why.into()), false);
        }
    }

    /// Gives up on a peer that broke the protocol, and tells it why if that is possible at once.
    #[cold]
    pub fn reject(&mut self, peer: Peer, why: &Error) {
        let (link, why) = (self.link(peer), why.to_string());
        if link.is_good() && link.route.is_some() {
            let text = &why.as_bytes()[..why.len().min(256)];
            let _ = self.post_note(peer, None, Note::Rejected, text);
        }
        self.end(
            peer,
            Error::Failed(format!("it sent bad data: {why}")),
            true,
        );
    }

    fn peers(&self, wanted: impl Fn(&Link) -> bool) -> Vec<Peer> {
        let links = self.links.iter().filter(|(_, link)| wanted(link));
        links.map(|(&peer, _)| peer).collect()
    }

    /// Polls the lifelines, and probes the peers that have none.
    pub fn watch_peers(&mut self) {
        self.keep_descriptors_free();
        if let Some(anchor) = &self.anchor {
            let is_gone = |link: &Link| matches!(link.health, Health::Gone(_));
            anchor.tend(self.address.cookie, |peer| {
                self.links.get(&peer).is_some_and(is_gone)
            });
        }
        if let Some((connections, listed)) = &mut self.connections {
            let count = self.links.values().filter(|l| l.used || l.heard).count();
            if mem::replace(listed, count) != count {
                connections.refresh();
            }
        }
        let tick = mem::replace(&mut self.checked, Instant::now()).elapsed();
        let probe = self.probed.elapsed() >= self.peer_timeout / 4;
        if probe {
            self.probed = Instant::now();
        }
        let mut next = 0;
        while let Some((&peer, link)) = self.links.range_mut(next..).next() {
            next = peer + 1;
            link.unpin();
            if let Health::Ending(ending) = &mut link.health {
                ending.waited += tick.min(LONGEST_TICK);
            }
            if let Some(address) = link.unwatched.take() {
                match self.lifeline(&address) {
                    Ok(lifeline) => self.link(peer).lifeline = lifeline,
                    Err(Error::Exhausted(_)) => self.link(peer).unwatched = Some(address),
                    Err(error) => self.end(peer, error, false),
                }
            } else if link.lifeline.is_some() {
                self.poll_lifeline(peer);
            } else if probe && link.connected && link.is_good() && link.slots == 0 {
                self.post_or_end(peer, Note::Probe);
            }
        }
    }

    /// The provider opens sockets during any poll, and retries in silence if it cannot. When the
    /// reserve has long been spent, the peers that may be waiting for one are given up.
    fn keep_descriptors_free(&mut self) {
        if reserve::make_room(ROOM) > 0 {
            self.short_since = None;
        } else if self.short_since.get_or_insert_with(Instant::now).elapsed() > SHORTAGE_PATIENCE {
            self.short_since = None;
            self.drain();
            for peer in self.peers(|link| link.connected && link.is_good() && !link.heard) {
                self.end(peer, no_descriptors(), true);
            }
        }
    }

    fn poll_lifeline(&mut self, peer: Peer) {
        let link = self.link(peer);
        let Some(snapped) = link.lifeline.as_mut().and_then(Lifeline::poll) else {
            return;
        };
        (link.lifeline, link.stopped) = (None, snapped.stopped);
        match &mut link.health {
            // It knows the cause better than an operation that failed.
            Health::Ending(ending) if !ending.silent => ending.error = snapped.error,
            _ => self.end(peer, snapped.error, false),
        }
        if let (Some(ours), Some(theirs)) = (self.socket, snapped.cut)
            && self.endpoint.profile.is_tcp()
        {
            self.drain();
            lifeline::sever(ours, theirs);
        }
    }

    /// Reports the peers from which nothing more can come.
    #[cold]
    pub fn report_ends(&mut self) {
        for peer in self.ending.clone() {
            if !self.is_silent(peer) {
                continue;
            }
            // The wait may have passed with no calls, and its last notes may be unread.
            self.drain();
            self.poll_lifeline(peer);
            if self.is_silent(peer) && self.has_let_go(peer) {
                self.drain();
                self.report_end(peer);
            }
        }
    }

    fn is_silent(&self, peer: Peer) -> bool {
        let health = &self.links[&peer].health;
        matches!(health, Health::Ending(ending) if ending.silent || ending.since.elapsed() >= SILENCE)
    }

    /// Whether the provider has a write or read to a peer, and so some of the caller's memory.
    pub fn holds_transfer(&self, peer: Peer) -> bool {
        let mut slots = (0..self.slots.len()).map(|slot| &self.slots[slot]);
        slots.any(|slot| slot.peer == Some(peer) && slot.posted[Part::Transfer as usize])
    }

    /// Whether it is certain that the provider touches no more memory for an ending peer. If it is
    /// not, this takes the next step towards that. libfabric cannot cancel a transfer.
    fn has_let_go(&mut self, peer: Peer) -> bool {
        let (link, profile) = (&self.links[&peer], &self.endpoint.profile);
        let (Health::Ending(ending), held) = (&link.health, self.holds_transfer(peer)) else {
            return false;
        };
        let certain = match () {
            () if !self.endpoint.is_open() => true,
            // It copies only when the peer has answered, and a jam lets no answer through.
            () if profile.is_shm() => {
                !held || link.stopped || self.jammed.is_some() && !profile.cross_memory
            }
            // A dead process's kernel still sends the writes that it had, until it is told to stop.
            () if profile.is_tcp() => {
                link.disconnected || !held && (ending.silent || !link.stopped || !link.heard)
            }
            () => !held,
        };
        if certain {
            return true;
        }
        if ending.waited > self.peer_timeout && link.lifeline.is_none() && !profile.is_shm() {
            // SAFETY: a closed endpoint is not driven, and no peer stays good enough for a post.
            unsafe { self.endpoint.stop() };
            if !self.endpoint.is_open() {
                let why = format!("libfabric kept a transfer to rank {peer}, which is gone");
                self.end_all(&format!("the endpoint had to be closed, since {why}"));
            }
        } else if profile.is_tcp() && link.lifeline.is_none() && link.slots < 2 * WINDOW {
            self.test_connection(peer);
        }
        false
    }

    fn report_end(&mut self, peer: Peer) {
        self.ending.retain(|&other| other != peer);
        let link = self.link(peer);
        let Health::Ending(Ending { error, .. }) = mem::take(&mut link.health) else {
            return;
        };
        link.health = Health::Gone(error.clone());
        (link.lifeline, link.unwatched) = (None, None);
        link.backlog.clear();
        let mut tokens = mem::take(&mut link.failed);
        tokens.extend(link.flushes.drain(..).flatten());
        for slot in 0..self.slots.len() {
            if self.slots[slot].peer == Some(peer) {
                // A slot that the provider still holds stays out of use.
                tokens.extend(self.slots[slot].token.take());
                self.slots[slot].queued = false;
                self.finish(slot, peer);
            }
        }
        let failed = |token| Event::Completed(token, Err(error.clone()));
        self.events.extend(tokens.into_iter().map(failed));
        self.events.push(Event::PeerGone(peer, error));
        if self.endpoint.profile.is_shm() && self.endpoint.api.version < SHM_RECOVERS {
            self.check_for_jam(peer);
        }
    }

    /// The old shm provider completes transfers in order across all peers, so one that a dead
    /// peer never answers holds up every later one. An error is better than that hang.
    fn check_for_jam(&mut self, dead: Peer) {
        let slots = (0..self.slots.len()).map(|slot| &self.slots[slot]);
        let held = slots.filter(|slot| slot.posted[Part::Transfer as usize]);
        let peers: Vec<Peer> = held.filter_map(|slot| slot.peer).collect();
        if peers.contains(&dead) {
            let error = self.jammed.get_or_insert(Error::Failed(format!(
                "this libfabric's shm provider is stuck on a transfer to rank {dead}, which is gone"
            )));
            let error = error.clone();
            for peer in peers {
                self.end(peer, error.clone(), false);
            }
        }
    }

    /// Says goodbye, and gives what was accepted a bounded time to get out.
    pub fn linger(&mut self) {
        self.catch_up();
        // What is in a peer's shared queue is as good as delivered.
        let confirm = !self.endpoint.profile.is_shm();
        // A peer that we never sent to learns from its lifeline, with no connection made for it.
        for peer in self.peers(|link| link.is_good() && (link.used || link.slots > 0)) {
            if confirm && self.link(peer).dirty {
                let _ = self.post_flush(peer, None);
            }
            self.post_or_end(peer, Note::Goodbye);
        }
        self.wait_while(LINGER.min(self.peer_timeout), |link| link.slots > 0);
        if confirm {
            self.wait_while(CONFIRM, |link| !link.flushes.is_empty());
        }
        self.links.values_mut().for_each(Link::unpin);
    }

    fn wait_while(&mut self, limit: Duration, busy: impl Fn(&Link) -> bool) {
        let start = Instant::now();
        while start.elapsed() < limit && self.links.values().any(|l| l.is_good() && busy(l)) {
            if !self.drive() {
                self.watch_peers();
                std::thread::sleep(Duration::from_micros(100));
            }
            self.events.clear();
        }
    }
}
