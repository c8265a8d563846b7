//! Connected peers, and how their end is noticed and reported.

use std::collections::VecDeque;
use std::ops::{Index, IndexMut};
use std::time::{Duration, Instant};

use super::Nic;
use super::device::Device;
use super::mail::Outbox;
use super::tasks::Flush;
use crate::{Error, Event, Peer, Result};

/// A peer is probed after an eighth of the time that it has been unused, within these bounds: a
/// death is noticed soon, and a long wait costs the network next to nothing.
const PROBE_INTERVAL: (Duration, Duration) = (Duration::from_millis(50), Duration::from_secs(2));
/// The most that one check adds to the clocks. Time in which this rank did not poll says nothing
/// about its peers.
const LONGEST_TICK: Duration = Duration::from_millis(250);
/// How long a failed peer's puts may stay silent before their failure is reported. It is enough to
/// send a full queue of the longest commands at either device's speed.
pub(super) const DRAIN: Duration = Duration::from_secs(1);

/// The clocks of one link, advanced by `check_peers`.
#[derive(Default)]
pub(super) struct Watch {
    /// Since the caller last posted.
    unused: Duration,
    /// Since a command last finished.
    unheard: Duration,
    /// The part of `unheard` with commands in flight.
    stalled: Duration,
}

impl Watch {
    pub fn used(&mut self) {
        self.unused = Duration::ZERO;
    }

    pub fn answered(&mut self) {
        (self.unheard, self.stalled) = (Duration::ZERO, Duration::ZERO);
    }
}

pub(super) struct Link<P> {
    pub peer: Peer,
    /// The device's side.
    pub path: P,
    pub key_words: usize,
    pub outbox: Outbox,
    pub watch: Watch,
    /// Tasks ever started.
    pub started: u64,
    /// Tasks that have not ended.
    pub tasks: usize,
    /// Those of them that a flush waits for.
    pub writes: usize,
    /// Those of them in the backlog.
    pub queued: usize,
    /// Commands that have not finished.
    pub in_flight: usize,
    pub flushes: VecDeque<Flush>,
    pub lost_write: bool,
    pub failure: Option<Error>,
    /// It is known that nothing more from the peer can land.
    pub quiet: bool,
    /// Commands of the caller's that have not finished, abandoned ones included.
    pub unfinished: usize,
}

impl<P> Link<P> {
    pub fn new(peer: Peer, path: P, key_words: usize, outbox: Outbox) -> Self {
        Self {
            peer,
            path,
            key_words,
            outbox,
            watch: Watch::default(),
            started: 0,
            tasks: 0,
            writes: 0,
            queued: 0,
            in_flight: 0,
            flushes: VecDeque::new(),
            lost_write: false,
            failure: None,
            quiet: false,
            unfinished: 0,
        }
    }

    /// The result of an operation. Every failed one has failed its link.
    pub fn verdict(&self, failed: bool) -> Result<()> {
        match &self.failure {
            Some(error) if failed => Err(error.clone()),
            _ => Ok(()),
        }
    }
}

/// The links, by rank. A rank that is not connected costs four bytes.
pub(super) struct Links<P> {
    pub all: Vec<Link<P>>,
    /// One more than the position in `all`, or zero.
    positions: Vec<u32>,
}

impl<P> Links<P> {
    pub fn new(size: u32) -> Self {
        Self {
            all: Vec::new(),
            positions: vec![0; size as usize],
        }
    }

    pub fn insert(&mut self, link: Link<P>) {
        self.positions[link.peer as usize] = self.all.len() as u32 + 1;
        self.all.push(link);
    }

    pub fn get(&mut self, peer: Peer) -> Option<&mut Link<P>> {
        let position = self.positions.get(peer as usize)?.checked_sub(1)?;
        self.all.get_mut(position as usize)
    }

    pub fn connected(&mut self, peer: Peer) -> Result<&mut Link<P>> {
        self.get(peer)
            .ok_or_else(|| Error::Invalid(format!("rank {peer} is not connected")))
    }

    pub fn working(&mut self, peer: Peer) -> Result<&mut Link<P>> {
        let link = self.connected(peer)?;
        link.verdict(true)?;
        Ok(link)
    }
}

impl<P> Index<Peer> for Links<P> {
    type Output = Link<P>;
    fn index(&self, peer: Peer) -> &Link<P> {
        &self.all[self.positions[peer as usize] as usize - 1]
    }
}

impl<P> IndexMut<Peer> for Links<P> {
    fn index_mut(&mut self, peer: Peer) -> &mut Link<P> {
        &mut self.all[self.positions[peer as usize] as usize - 1]
    }
}

impl<D: Device> Nic<D> {
    /// Gives up on a peer, unless its mailbox has a better explanation.
    #[cold]
    pub(super) fn fail(&mut self, peer: Peer, error: Error) {
        self.read_mailbox(peer);
        self.cut(peer, error);
    }

    /// Stops all traffic with a peer. It is reported once its tasks have ended.
    pub(super) fn cut(&mut self, peer: Peer, error: Error) {
        if !self.mail.close(peer) {
            return;
        }
        match self.links.get(peer) {
            Some(link) => {
                link.quiet = error == Error::Left;
                link.failure = Some(error);
                link.watch.answered();
                self.departing.push(peer);
            }
            None => {
                self.mail.declare_quiet(peer);
                self.events.push(Event::PeerGone(peer, error));
            }
        }
    }

    /// Reports the failed peers whose tasks have ended, unless one may be alive and still writing
    /// to the caller's memory. Such a peer is probed until it has stopped, or has proved dead.
    pub(super) fn report_departures(&mut self) {
        self.departing.retain(|&peer| {
            let link = &mut self.links[peer];
            if link.unfinished == 0 {
                self.mail.declare_quiet(peer);
            }
            if link.tasks > 0 || !link.quiet && self.locals.is_exposed() {
                return true;
            }
            link.quiet = true;
            let gone = link.failure.clone().map(|e| Event::PeerGone(peer, e));
            self.events.extend(gone);
            false
        });
    }

    /// Advances every link's clocks, probes the quiet ones and gives up on the silent ones.
    pub(super) fn watch_links(&mut self) {
        let now = Instant::now();
        let tick = (now - std::mem::replace(&mut self.checked, now)).min(LONGEST_TICK);
        for position in 0..self.links.all.len() {
            let peer = self.links.all[position].peer;
            self.read_mailbox(peer);
            let link = &mut self.links.all[position];
            let watch = &mut link.watch;
            watch.unused += tick;
            watch.unheard += tick;
            if link.in_flight > 0 {
                watch.stalled += tick;
            }
            let interval = (watch.unused / 8).clamp(PROBE_INTERVAL.0, PROBE_INTERVAL.1);
            if link.failure.is_some() {
                if link.in_flight > 0 && watch.stalled > DRAIN {
                    watch.answered();
                    self.abandon(peer);
                } else if !link.quiet && link.tasks == 0 && watch.unheard >= PROBE_INTERVAL.0 {
                    link.outbox.probe = true;
                    self.send_mail(peer);
                }
            } else if watch.stalled > self.peer_timeout {
                let silence = format!("its NIC did not answer for {:?}", self.peer_timeout);
                self.fail(peer, Error::Failed(silence));
                self.abandon(peer);
            } else if link.in_flight == 0 && watch.unheard >= interval {
                link.outbox.probe = true;
                self.send_mail(peer);
            }
        }
    }
}
