//! What is known of each peer's endpoint, and how its death is found.

use std::mem;
use std::net::SocketAddr;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use ofi_sys::fi_addr_t;
use taglane_sys::reserve;

use super::address::Address;
use super::lifeline::{GUEST, Goodbye, Lifeline, Line, Listener};
use super::profile::Profile;
use super::segment;
use crate::common::messaging::{Certainty, Completion, Shortage};
use crate::common::peers::PeerTable;
use crate::common::sockets::Connections;
use crate::{Config, Error, Peer, Result};

/// The most that one check adds to a wait. Time in which this rank did not poll says nothing.
const LONGEST_TICK: Duration = Duration::from_millis(250);

#[derive(Default)]
pub(super) struct Path {
    pub address: Option<fi_addr_t>,
    pub lifeline: Option<Lifeline>,
    /// Its cookie and address, while there is no descriptor for a lifeline to it.
    unwatched: Option<(u64, Address)>,
    /// On the shm provider, the file that keeps ours in place until the peer has mapped it.
    pub pin: Option<PathBuf>,
    /// How many slots the provider holds for it.
    pub slots: usize,
    /// The provider has taken something for it, so a connection exists.
    pub used: bool,
    /// Its process has stopped calling the provider for good.
    pub stopped: bool,
    /// The provider has shown that it has no connection to it.
    pub disconnected: bool,
    /// Its endpoint, if the path to its whole host is dead.
    pub cut: Option<SocketAddr>,
    /// How long this rank has polled since it began to disconnect, if it has.
    pub waited: Option<Duration>,
    pub is_gone: bool,
}

impl Path {
    /// Drops the pin once the provider has taken a post, which shows that the peer has answered.
    pub fn unpin(&mut self) {
        if let Some(pin) = self.pin.take_if(|_| self.used) {
            let _ = std::fs::remove_file(pin);
        }
    }
}

/// Decides what becomes of a peer's lifeline to this rank, and gives it back if it is to be kept as
/// it is. A pair needs only one, so the higher rank gives up its own for the lower rank's.
fn place(line: Line, is_from_below: bool, path: Option<&mut Path>) -> Option<Line> {
    match path {
        Some(path) if path.is_gone => {
            line.end(&[], Goodbye::GaveUp);
            None
        }
        Some(Path {
            lifeline: Some(own),
            ..
        }) if is_from_below => own.replace(line),
        _ => (is_from_below || !line.has_ended()).then_some(line),
    }
}

pub(super) struct Peers {
    pub paths: PeerTable<Path>,
    /// What the next poll reports.
    pub found: Vec<Completion>,
    pub timeout: Duration,
    /// It is there if peers are watched through their sockets.
    listener: Option<Listener>,
    rank: Peer,
    /// The TCP provider's sockets, and how many peers had one when they were last listed.
    connections: Option<(Connections, usize)>,
    pub shortage: Shortage,
    probed: Instant,
    checked: Instant,
}

impl Peers {
    pub fn new(
        config: &Config,
        listener: Option<Listener>,
        connections: Option<Connections>,
    ) -> Self {
        Self {
            paths: PeerTable::new(config.size),
            found: Vec::new(),
            timeout: config.peer_timeout,
            listener,
            rank: config.rank,
            connections: connections.map(|connections| (connections, 0)),
            shortage: Shortage::default(),
            probed: Instant::now(),
            checked: Instant::now(),
        }
    }

    pub fn path(&mut self, peer: Peer) -> &mut Path {
        self.paths.entry(peer, Path::default)
    }

    /// Starts to watch a peer. If it `may_wait`, a shortage only puts that off.
    pub fn watch(
        &mut self,
        peer: Peer,
        (cookie, address): (u64, Address),
        profile: &Profile,
        may_wait: bool,
    ) -> Result<()> {
        if peer == self.rank {
            return Ok(());
        }
        let endpoint = address
            .socket(profile)
            .filter(|_| self.listener.is_some() && address.port != 0);
        let caller = match self.paths.is_guest(peer) {
            true => GUEST,
            false => self.rank,
        };
        let connect = |to| Lifeline::connect(caller, to, (cookie, address.port), self.timeout);
        let file = segment::path(&address.name).filter(|_| profile.is_shm());
        match endpoint
            .map(connect)
            .or(file.as_deref().map(Lifeline::open))
            .transpose()
        {
            Err(Error::Exhausted(_)) if may_wait => {
                self.path(peer).unwatched = Some((cookie, address))
            }
            lifeline => self.path(peer).lifeline = lifeline?,
        }
        Ok(())
    }

    /// Stops watching a peer. It may be alive, and would wait for ever if it were not told.
    pub fn give_up(&mut self, peer: Peer) {
        let path = self.path(peer);
        path.is_gone = true;
        if let Some(lifeline) = path.lifeline.take() {
            lifeline.end(Goodbye::GaveUp);
        }
    }

    /// Forgets a guest, and gives the provider's address for it.
    pub fn dismiss(&mut self, peer: Peer) -> Option<fi_addr_t> {
        self.found.retain(|news| !news.concerns(peer));
        let path = self.paths.remove(peer)?;
        if let Some(pin) = path.pin {
            let _ = std::fs::remove_file(pin);
        }
        path.address
    }

    /// Tells every peer that this rank has closed in good order.
    pub fn leave(&mut self) {
        self.listener = None;
        let lifelines = self
            .paths
            .iter_mut()
            .filter_map(|(_, path)| path.lifeline.take());
        lifelines.for_each(|lifeline| lifeline.end(Goodbye::Left));
    }

    pub fn report(&mut self, peer: Peer, error: Error) {
        self.found
            .push(Completion::Lost(peer, error, Certainty::Cause));
    }

    pub fn poll_lifeline(&mut self, peer: Peer) {
        let path = self.path(peer);
        if let Some(end) = path.lifeline.as_mut().and_then(Lifeline::poll) {
            (path.lifeline, path.stopped, path.cut) = (None, end.stopped, end.cut);
            self.report(peer, end.error);
        }
    }

    /// Polls the lifelines, and asks for probes of the peers that have none.
    pub fn check(&mut self, profile: &Profile) {
        // The provider opens sockets during any poll, and retries in silence if it cannot.
        let is_short = reserve::make_room(Shortage::ROOM) == 0;
        self.found.extend(self.shortage.observe(is_short));
        if let Some(listener) = &self.listener {
            let peers = self.paths.iter().map(|(peer, _)| peer);
            listener.expect_guests(peers.filter(|&peer| self.paths.is_guest(peer)).count());
            listener.review(|peer, line| match peer {
                GUEST => line.is_silent().then_some(line),
                _ => place(line, peer < self.rank, self.paths.get_mut(peer)),
            });
        }
        if let Some((connections, listed)) = &mut self.connections {
            let count = self.paths.iter().filter(|(_, path)| path.used).count();
            if mem::replace(listed, count) != count {
                connections.refresh();
            }
        }
        let tick = mem::replace(&mut self.checked, Instant::now()).elapsed();
        let probe = self.probed.elapsed() >= self.timeout / 4;
        if probe {
            self.probed = Instant::now();
        }
        let mut index = 0;
        while let Some(peer) = self.paths.nth(index) {
            let path = self.path(peer);
            path.unpin();
            path.waited = path.waited.map(|waited| waited + tick.min(LONGEST_TICK));
            if let Some(address) = path.unwatched.take().filter(|_| !path.is_gone) {
                let watched = self.watch(peer, address, profile, true);
                watched.unwrap_or_else(|error| self.report(peer, error));
            } else if path.lifeline.is_some() {
                self.poll_lifeline(peer);
            } else if probe && path.address.is_some() && path.waited.is_none() && path.slots == 0 {
                self.found.push(Completion::Probe(peer));
            }
            index += 1;
        }
    }
}
