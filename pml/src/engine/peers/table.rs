//! The table of links: how a pair connects on first use, and how it fails.
#![allow(unsafe_code)]

use std::time::Duration;

use taglane_transports::{Closed, Error as DeviceError, Failure, Peer};

use super::address::{Addresses, Directory};
use super::channel::{Geometry, Reader, Writer};
use super::device::Device;
use super::endpoint::Endpoint;
use super::faults::{Faults, Severity};
use super::guests::Guests;
use super::link::{Carrier, Link, Paths};
use super::operations::Operations;
use super::staging::Staging;
use crate::engine::diag::counters::Traffic;
use crate::error::{Error, Result};

/// The greeting of a rank that could not make an inbox.
const NO_INBOX: &[u8] = b"no inbox";

/// The peers whose rings are polled. The others use the doorbell when they send.
#[derive(Debug, Default)]
pub(super) struct PollSet {
    pub peers: Vec<Peer>,
    /// How many rounds of polling there have been.
    pub rounds: u64,
    /// How many times a peer has been followed to another ring.
    pub switches: u64,
    /// Before a sleep all peers have been asked for doorbells, and none has been used since.
    pub armed: bool,
    /// When they were asked.
    pub armed_at: Duration,
}

/// What this part asks of the engine before the present call returns.
#[derive(Debug, Default)]
pub(super) struct Due {
    /// Why a dispatch is needed. The reasons share a byte, so that a poll tests them all at once.
    pub dispatch: u8,
    /// There is work that no descriptor announces, so threads that sleep must be woken.
    pub wake: bool,
}

impl Due {
    /// A packet is owed, or a fault is to be told.
    pub const NOW: u8 = 1;
    /// Collective calls are under way, so every poll must advance them.
    pub const COLLECTIVES: u8 = 2;

    #[inline(always)]
    pub fn set(&mut self, reason: u8, holds: bool) {
        self.dispatch = self.dispatch & !reason | if holds { reason } else { 0 };
    }
}

/// Its methods for output, polling, sizing and admission are in the files of those names.
pub struct Peers {
    /// By rank in the job, and then the guests. A peer that was never used costs only its empty entry.
    pub(super) links: Links,
    /// The peers that have a link.
    pub(super) connected: Vec<Peer>,
    pub(super) polled: PollSet,
    /// The peers for which something waits to be written, here or in a part above.
    pub(super) backlogged: Vec<Peer>,
    /// The peers to which this rank writes in another ring than their home.
    pub(super) promoted: Vec<Peer>,
    /// The peer whose mapped ring has an open batch.
    pub(super) grouped: Option<Peer>,
    pub(super) operations: Operations,
    pub(super) due: Due,
    pub(super) endpoint: Endpoint,
    pub(super) guests: Guests,
    /// By device, the traffic of the guests that have been dismissed.
    past_traffic: Vec<Traffic>,
    pub(super) faults: Faults,
    /// The paths of a new link, and whether sends to one that is connecting may be copied.
    policy: (Paths, bool),
    directory: Box<dyn Directory>,
}

pub(super) struct Links(Vec<Option<Box<Link>>>);

impl Links {
    #[inline(always)]
    pub fn of(&mut self, peer: Peer) -> &mut Link {
        self.0[peer as usize].as_mut().expect("the peer has a link")
    }

    /// Makes room for a guest's link.
    pub fn admit(&mut self, peer: Peer) {
        (self.0).resize_with(self.0.len().max(peer as usize + 1), || None);
    }
}

impl Peers {
    pub fn new(endpoint: Endpoint, directory: Box<dyn Directory>) -> Result<Self> {
        // Zeroed pages cost nothing until a peer in their range is used.
        let links = bytemuck::try_zeroed_vec(endpoint.config().size as usize);
        let links = links.or(Err(Error::Exhausted(
            "no memory for the table of peers".into(),
        )))?;
        Ok(Self {
            links: Links(links),
            connected: Vec::new(),
            polled: PollSet::default(),
            backlogged: Vec::new(),
            promoted: Vec::new(),
            grouped: None,
            operations: Operations::default(),
            due: Due::default(),
            guests: Guests::default(),
            past_traffic: Vec::new(),
            faults: Faults::default(),
            policy: (Paths::Any, false),
            endpoint,
            directory,
        })
    }

    #[inline]
    pub fn endpoint(&self) -> &Endpoint {
        &self.endpoint
    }

    #[inline]
    pub fn rank(&self) -> Peer {
        self.endpoint.config().rank
    }

    /// How many ranks the job has.
    pub fn size(&self) -> u32 {
        self.endpoint.config().size
    }

    pub fn connected(&self) -> &[Peer] {
        &self.connected
    }

    /// The link to a peer that is known to have one.
    #[inline(always)]
    pub fn link(&mut self, peer: Peer) -> &mut Link {
        self.links.of(peer)
    }

    /// The link to any number, if it is a peer that has one.
    #[inline(always)]
    pub fn find(&self, peer: Peer) -> Option<&Link> {
        self.links.0.get(peer as usize)?.as_deref()
    }

    #[inline(always)]
    pub fn find_mut(&mut self, peer: Peer) -> Option<&mut Link> {
        self.links.0.get_mut(peer as usize)?.as_deref_mut()
    }

    /// The device of a connected peer.
    #[inline]
    pub fn device(&mut self, peer: Peer) -> &mut Device {
        let index = self.links.of(peer).device();
        self.device_at(index)
    }

    #[inline]
    pub fn device_at(&mut self, index: usize) -> &mut Device {
        &mut self.endpoint.devices_mut()[index]
    }

    /// The name of each device, and the traffic over it.
    pub fn traffic(&self) -> Vec<(&'static str, Traffic)> {
        let devices = self.endpoint.devices().iter();
        let mut all: Vec<_> = devices.map(|d| (d.name(), Traffic::default())).collect();
        let links = self.connected.iter().filter_map(|&peer| self.find(peer));
        let past = self.past_traffic.iter().copied().enumerate();
        (links.map(Link::counted).chain(past))
            .for_each(|(device, traffic)| all[device].1.add(traffic));
        all
    }

    /// Sends every message by the general paths from now on.
    pub fn forbid_fast_paths(&mut self) {
        self.policy.0 = Paths::General;
        for &peer in &self.connected {
            self.links.of(peer).set_paths(Paths::General);
        }
    }

    /// Has short sends to a peer that is still connecting complete at once, from copies.
    pub fn allow_early_copies(&mut self) {
        self.policy.1 = true;
    }

    /// Says whether a send of `len` bytes is to be copied for that reason, and charges it.
    pub fn admit_early_copy(&mut self, peer: Peer, len: usize, overhead: usize) -> bool {
        // Jobs part in calls that wait outside the library, where a copy would never leave.
        let may_copy = self.policy.1 && peer < self.size();
        let link = self.links.of(peer);
        let is_short = may_copy && len <= link.eager_limit();
        is_short && (link.staging()).is_some_and(|staging| staging.admit_early_copy(len + overhead))
    }

    /// Has the devices tell their peers that this rank closes because it has failed.
    pub fn set_failure(&mut self, failure: Failure) {
        for device in self.endpoint.devices_mut() {
            device.transport().set_failure(failure);
        }
    }

    /// Closes and drops the devices. If one may still write to registered memory, it is kept and
    /// its reason is given.
    pub fn close_devices(&mut self) -> Option<String> {
        let mut reason = None;
        (self.endpoint.devices_mut()).retain_mut(|device| match device.transport().close() {
            Closed::Released => false,
            Closed::InUse(why) => {
                reason = Some(format!("{}: {why}", device.name()));
                true
            }
        });
        reason
    }

    /// Leaves the devices open for ever, so that they tell no peer and free no memory.
    pub fn leak_devices(&mut self) {
        std::mem::forget(std::mem::take(self.endpoint.devices_mut()));
    }
}

// Connecting.
impl Peers {
    /// Makes sure that a peer has a link and is not known to be gone.
    #[inline(always)]
    pub fn connect(&mut self, peer: Peer) -> Result<()> {
        match self.find(peer) {
            Some(link) if !link.is_closed() => Ok(()),
            _ => self.connect_first(peer),
        }
    }

    #[cold]
    fn connect_first(&mut self, peer: Peer) -> Result<()> {
        if let Some(why) = self.faults.gone(peer) {
            return Err(why.clone());
        }
        let bytes = match peer == self.rank() {
            true => self.device_at(0).address(),
            false => self.address_of(peer)?,
        };
        let (index, address) = match peer == self.rank() {
            true => (0, &bytes[..]),
            false => self.endpoint.route(peer, self.identity(peer), &bytes)?,
        };
        let device = self.device_at(index);
        (device.transport().connect(peer, address)).map_err(|cause| device.error(peer, cause))?;
        let mut link = self.make_link(peer, index).map_err(|cause| {
            // A transport connects once, so this peer cannot be tried again.
            let error = self.device_at(index).error(peer, cause);
            self.fail(peer, error.clone());
            error
        })?;
        link.set_paths(self.policy.0);
        self.device_at(index).mark_used();
        self.links.0[peer as usize] = Some(link);
        self.connected.push(peer);
        self.start_polling(peer);
        Ok(())
    }

    pub(super) fn address_of(&mut self, peer: Peer) -> Result<Vec<u8>> {
        let guests = self.guest_address(peer);
        guests.unwrap_or_else(|| self.directory.address(peer))
    }

    fn make_link(&mut self, peer: Peer, index: usize) -> Result<Box<Link>, DeviceError> {
        let geometry = self.endpoint.choose_inbox(index, peer);
        let eager_limit = self.endpoint.settings().eager_limit;
        let device = self.device_at(index);
        let eager_limit = eager_limit.unwrap_or(device.capabilities().eager_limit);
        let transport = device.transport();
        let (own, theirs, carrier) = match transport.inboxes(peer)? {
            Some((own, theirs)) if geometry == Geometry::QUIET => {
                (own, theirs.mapped, Carrier::Adaptive(Default::default()))
            }
            Some((own, theirs)) => (own, theirs.mapped, Carrier::Fixed),
            None => {
                let mut key = Vec::new();
                let mut prepare = || {
                    let own = transport.allocate(geometry.inbox_bytes())?;
                    let staging = Staging::new(own, transport.allocate(geometry.data_bytes())?);
                    transport
                        .export(own, &mut key)
                        .map(|()| (own, None, Carrier::Staged(staging)))
                };
                let made = prepare();
                // The peer is greeted in any case, or it would wait for ever.
                let greeted = transport.greet(peer, if made.is_ok() { &key } else { NO_INBOX });
                made.and_then(|made| greeted.map(|()| made))?
            }
        };
        // SAFETY: inboxes have the geometry's length, and last as long as the transport, which
        // the engine keeps for life. Those of a guest are freed only with its link.
        let (reader, writer) = unsafe {
            let mut writer = Writer::new(geometry, own.base);
            if let Some(theirs) = theirs {
                writer.open_mapped(theirs.as_ptr());
            }
            (Reader::new(geometry, own.base), writer)
        };
        Ok(Box::new(Link::new(
            (reader, writer, carrier),
            index,
            eager_limit,
        )))
    }

    /// Whether another rank is on this rank's host. It makes no connection.
    pub fn has_same_host(&mut self, peer: Peer) -> Result<bool> {
        let address = self.address_of(peer)?;
        Ok(self.endpoint.has_same_host(peer, &address))
    }

    /// Opens the networks if some rank cannot be reached without them, and gives the new address.
    pub fn open_networks_if_needed(&mut self) -> Option<Vec<u8>> {
        if self.endpoint.settings().transports.is_some() {
            return None;
        }
        let (rank, mut all) = (self.rank(), Vec::new());
        for peer in 0..self.size() {
            match self.directory.address(peer) {
                Ok(address) if peer != rank && !self.endpoint.shares_host(peer, &address) => {
                    self.endpoint.open_networks();
                    return Some(self.endpoint.address());
                }
                found => all.extend(found),
            }
        }
        // Asking the launcher again would take longer than the rest of a connection.
        if all.len() == self.size() as usize {
            self.directory = Box::new(Addresses::new(&all));
        }
        None
    }

    /// Connects to a peer that has called first. False if that cannot be done.
    pub fn accept(&mut self, peer: Peer) -> bool {
        // Its messages could never be read, so receives from it must fail rather than wait.
        self.is_peer(peer) && (self.connect(peer).map_err(|error| self.fail(peer, error))).is_ok()
    }

    /// Takes in the key of a peer's inbox, which opens the way to it. Says whether it did.
    #[cold]
    pub fn handle_greeting(&mut self, peer: Peer, key: &[u8]) -> bool {
        if !self.accept(peer) {
            return false;
        }
        let link = self.links.of(peer);
        let least = self.endpoint.geometry(link.device(), peer);
        let roomy = self.endpoint.roomy_geometry(link.device(), peer);
        let device = &mut self.endpoint.devices_mut()[link.device()];
        match link.staging().filter(|staging| !staging.is_greeted()) {
            _ if key == NO_INBOX => {
                let cause = "it could not connect, for want of memory or registrations";
                self.fail(peer, Error::lost(peer, cause));
            }
            None => self.reject(peer, "it greeted twice"),
            Some(staging) => match device.transport().import(peer, key) {
                Ok(inbox) if inbox.len >= least.inbox_bytes() => {
                    // The length of the peer's inbox says which ring it has chosen.
                    let geometry = roomy.filter(|it| inbox.len >= it.inbox_bytes());
                    let geometry = geometry.unwrap_or(least);
                    match staging.open(inbox, geometry.data_bytes(), device.transport()) {
                        Ok(ring) => {
                            // SAFETY: the staging ring is long enough, and lasts as long as the link.
                            unsafe { link.writer().open_staged(geometry, ring) };
                            link.update_limits();
                            return true;
                        }
                        Err(cause) => {
                            let error = device.error(peer, cause);
                            self.give_up(peer, error);
                        }
                    }
                }
                Ok(_) => self.reject(peer, "its inbox is too small"),
                Err(cause) => {
                    let error = device.error(peer, cause);
                    self.fail(peer, error);
                }
            },
        }
        false
    }
}

// Failing. Each of these records a fault and closes the link at once. `progress` then tells the
// other parts, before the present call returns.
impl Peers {
    #[inline(always)]
    pub fn faults(&self) -> &Faults {
        &self.faults
    }

    pub fn next_fault(&mut self) -> Option<(Peer, Error)> {
        self.faults.next_untold()
    }

    /// Records that a peer is gone.
    #[cold]
    pub fn fail(&mut self, peer: Peer, error: Error) {
        self.faults.record(peer, Severity::Gone, error);
        self.request_dispatch();
        if peer >= self.size() {
            self.guests.changed.insert(peer);
        }
        if let Some(link) = self.links.0[peer as usize].as_deref_mut() {
            link.set_paths(Paths::Closed);
            // What its last credit covers has arrived.
            let _ = link.read_credits();
            link.writer().shut();
            link.backlog().drop_packets();
            while let Some(token) = link.backlog().stalled().pop_front() {
                self.operations.abandon(token);
            }
        }
    }

    /// Records that a peer's transport has reported it gone, so that nothing more lands from it.
    #[cold]
    pub fn fail_quiesced(&mut self, peer: Peer, error: Error) {
        self.fail(peer, error.clone());
        self.faults.record(peer, Severity::Quiesced, error);
    }

    /// Frees all that this part and the devices keep for a guest that is gone and disconnected.
    /// False means not yet.
    pub(super) fn remove_link(&mut self, peer: Peer) -> bool {
        let is_busy = |link: &Link| {
            link.has_operations() || link.has_handshakes() || !self.faults.is_quiesced(peer)
        };
        if self.faults.has_untold()
            || self.find(peer).is_some_and(is_busy)
            || self.backlogged.contains(&peer)
        {
            return false;
        }
        if self.find(peer).is_some() {
            self.review_rings(peer);
        }
        if let Some(mut link) = self.links.0[peer as usize].take() {
            self.connected.retain(|&other| other != peer);
            self.polled.peers.retain(|&other| other != peer);
            let (device, traffic) = link.counted();
            (self.past_traffic).resize(self.endpoint.devices().len(), Traffic::default());
            self.past_traffic[device].add(traffic);
            if let Some(staging) = link.staging() {
                // SAFETY: the link is dropped here. It has no operation, and nothing lands from its peer.
                unsafe { staging.free(self.device_at(device).transport()) };
            }
        }
        let mut is_free = true;
        for device in self.endpoint.devices_mut() {
            device.unlinked().remove(&peer);
            // SAFETY: the link is gone, and the parts above have closed what they had imported.
            is_free &= unsafe { device.transport().dismiss(peer) };
        }
        if is_free {
            self.faults.forget(peer);
        }
        is_free
    }

    /// Gives up on a peer that broke the protocol.
    #[cold]
    pub fn reject(&mut self, rank: Peer, why: &str) {
        let cause = format!("it broke the protocol: {why}");
        self.give_up(rank, Error::lost(rank, cause));
    }

    /// Notes that an operation on a peer failed, and gives the error for its owner.
    #[cold]
    pub fn break_link(&mut self, rank: Peer, cause: DeviceError) -> Error {
        let error = self.device(rank).fatal_error(rank, cause);
        self.faults.record(rank, Severity::Broken, error.clone());
        self.link(rank).writer().shut();
        self.faults.failure(rank).map_or(error, Error::clone)
    }
}
