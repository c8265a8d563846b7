//! The transport's state, how it opens and connects, and its face to the engine.
#![allow(unsafe_code)]

use std::collections::BTreeMap;
use std::hash::{BuildHasher, RandomState};
use std::mem::ManuallyDrop;
use std::net::SocketAddr;
use std::os::fd::RawFd;
use std::os::unix::fs::MetadataExt;
use std::time::{Duration, Instant};

use ofi_sys as sys;
use slab::Slab;
use taglane_sys::reserve::{self, Claim};

use super::endpoint::{Direction, Endpoint};
use super::failure::ROOM;
use super::lifeline::{self, Anchor, Lifeline};
use super::link::{Link, Route};
use super::provider::{self, Order};
use super::regions::Regions;
use super::segment::{self, Segment};
use super::slots::Slots;
use super::wire::{Address, HEADER, Key, Note};
use crate::common::no_descriptors;
use crate::common::sockets::Connections;
use crate::{
    Bulk, Capabilities, Closed, Config, Error, Event, Op, Outcome, Peer, Protection, Readiness,
    Region, Remote, Result, Signal, Token, Transfer, Transport,
};

/// The most that one signalled put of the engine carries. A longer message takes several, and then
/// a get's extra round trip is expected to cost less.
const EAGER_LIMIT: usize = 64 << 10;

pub(super) struct Ofi {
    pub rank: Peer,
    pub size: u32,
    pub peer_timeout: Duration,
    pub address: Address,
    /// The address as peers get it. Each flush carries it.
    pub encoded: Vec<u8>,
    /// The endpoint's IP address, if it has one.
    pub socket: Option<SocketAddr>,
    /// Whether peers are watched through lifelines where they can be.
    watch: bool,
    pub endpoint: ManuallyDrop<Endpoint>,
    pub regions: Regions,
    pub remotes: Slab<(Peer, Key)>,
    pub slots: Slots,
    pub links: BTreeMap<Peer, Link>,
    /// Peers with a backlog.
    pub backlogged: Vec<Peer>,
    /// Peers that are gone and not yet reported.
    pub ending: Vec<Peer>,
    /// Slots for receiving that the provider does not hold.
    pub unposted: Vec<usize>,
    /// What the next `progress` reports.
    pub events: Vec<Event>,
    /// A note was handled since the last `progress` returned.
    pub landed: bool,
    /// The provider refused the last post, and will not say when to try again.
    pub refused: bool,
    /// Why no transfer can complete any more, if that is so.
    pub jammed: Option<Error>,
    /// When the provider was last driven, by the coarse clock.
    pub driven: Duration,
    pub probed: Instant,
    pub checked: Instant,
    /// Since when the process has had no descriptor free.
    pub short_since: Option<Instant>,
    /// The TCP provider's sockets, and how many peers had one when they were last listed.
    pub connections: Option<(Connections, usize)>,
    lingered: bool,
    _reserve: Claim,
    pub anchor: Option<Anchor>,
    segment: Option<Segment>,
}

// SAFETY: the only members that are not `Send` are registrations, which move together with the
// endpoint whose domain they belong to.
unsafe impl Send for Ofi {}

impl Ofi {
    pub fn open(config: &Config) -> Result<Self> {
        let cookie = RandomState::new().hash_one(std::process::id());
        let (endpoint, name, segment) = super::library::with(config, |library| {
            let (info, profile) = provider::choose(library, config)?;
            let wanted = profile.is_shm().then(|| {
                segment::sweep();
                segment::name(cookie)
            });
            let mut endpoint = Endpoint::open(library.api, info, profile, wanted.as_deref())?;
            let name = endpoint.name()?;
            let segment = wanted.map(|_| Segment::claim(&name)).transpose()?;
            Ok((endpoint, name, segment))
        })?;

        let profile = &endpoint.profile;
        let socket = match profile.address_format {
            sys::FI_SOCKADDR | sys::FI_SOCKADDR_IN | sys::FI_SOCKADDR_IN6 => {
                lifeline::socket_address(&name)
            }
            _ => None,
        };
        let watch = config.option(&super::WATCH) != Some("probe");
        let anchor = socket.filter(|_| watch);
        let anchor = anchor.map(|at| Anchor::open(at, config.size, config.peer_timeout));
        let anchor = anchor.transpose()?;
        let address = Address {
            cookie,
            host: host(profile.is_shm()),
            port: anchor.as_ref().map_or(0, |anchor| anchor.port),
            provider: profile.protocol.clone(),
            name,
        };
        let mut this = Self {
            rank: config.rank,
            size: config.size,
            peer_timeout: config.peer_timeout,
            encoded: address.encode(),
            address,
            socket,
            watch,
            regions: Regions::default(),
            remotes: Slab::new(),
            slots: Slots::new(profile.frame),
            connections: (endpoint.descriptor.filter(|_| profile.is_tcp()))
                .map(|epoll| (Connections::under(epoll), 0)),
            lingered: false,
            endpoint: ManuallyDrop::new(endpoint),
            links: BTreeMap::new(),
            backlogged: Vec::new(),
            ending: Vec::new(),
            unposted: Vec::new(),
            events: Vec::new(),
            landed: false,
            refused: false,
            jammed: None,
            driven: Duration::ZERO,
            probed: Instant::now(),
            checked: Instant::now(),
            short_since: None,
            _reserve: Claim::for_network(),
            anchor,
            segment,
        };
        for _ in 0..this.endpoint.profile.receives {
            let slot = this.slots.take(&mut this.endpoint)?;
            this.unposted.push(slot);
        }
        let posted = this.post_receives();
        posted.map_err(|error| Error::Unavailable(error.to_string()))?;
        Ok(this)
    }

    /// Decodes a peer's address, and checks that the provider can be given it and can get there.
    pub fn check_address(&self, peer: Peer, bytes: &[u8]) -> Result<Address> {
        if peer >= self.size {
            let size = self.size;
            return Err(Error::Invalid(format!(
                "a job of {size} has no rank {peer}"
            )));
        }
        let (ours, theirs) = (&self.address, Address::decode(bytes)?);
        if ours.provider != theirs.provider {
            return Err(Error::Unreachable(format!(
                "it uses the provider {:?}, and this rank uses {:?}",
                theirs.provider, ours.provider
            )));
        }
        let profile = &self.endpoint.profile;
        let socket = self.socket.and(lifeline::socket_address(&theirs.name));
        let ends = self.socket.zip(socket);
        if ends.is_some_and(|(near, far)| near.is_ipv4() != far.is_ipv4()) {
            let text = "one end uses IPv4 and the other IPv6";
            return Err(Error::Unreachable(text.into()));
        }
        let well_formed = match profile.address_format {
            _ if profile.is_shm() => segment::path(&theirs.name).is_some(),
            sys::FI_ADDR_STR => theirs.name.last() == Some(&0),
            _ => theirs.name.len() == ours.name.len() && self.socket.is_some() == socket.is_some(),
        };
        if !well_formed {
            return Err(Error::Invalid("its endpoint's name is malformed".into()));
        }
        let loopback = ends.is_some_and(|(a, b)| a.ip().is_loopback() || b.ip().is_loopback());
        if (loopback || profile.is_shm()) && ours.host != theirs.host {
            return Err(Error::Unreachable(format!(
                "it is on another host, and one end uses {}",
                if loopback { "loopback" } else { "shm" }
            )));
        }
        Ok(theirs)
    }

    /// Gives the provider a peer's address, unless it has it.
    ///
    /// # Safety
    /// The address must have come from [`Self::check_address`].
    pub unsafe fn add_route(&mut self, peer: Peer, address: &Address) -> Result<()> {
        let link = self.links.entry(peer).or_default();
        if link.route.is_none() {
            if let Some((ours, theirs)) = self.segment.as_ref().zip(segment::path(&address.name)) {
                link.pin = Some(ours.pin(&theirs)?);
            }
            let alias = self.segment.as_ref().and(segment::alias(&address.name));
            link.route = Some(Route {
                // SAFETY: `check_address` compared the name's form with the provider's.
                address: unsafe {
                    self.endpoint
                        .insert(alias.as_ref().unwrap_or(&address.name))
                }?,
                cookie: address.cookie,
            });
        }
        Ok(())
    }

    pub fn lifeline(&self, address: &Address) -> Result<Option<Lifeline>> {
        let endpoint = self.socket.and(lifeline::socket_address(&address.name));
        let segment = self.segment.as_ref().and(segment::path(&address.name));
        match (endpoint, segment) {
            (Some(endpoint), _) if self.watch && address.port != 0 => {
                Lifeline::connect(self.rank, endpoint, address, self.peer_timeout).map(Some)
            }
            (_, Some(path)) => Lifeline::open(&path).map(Some),
            _ => Ok(None),
        }
    }
}

/// A number that ranks share if they have the same loopback network, or the same shared memory.
fn host(shm: bool) -> u64 {
    let mut facts = std::fs::read("/proc/sys/kernel/random/boot_id").unwrap_or_default();
    let shared: &[&str] = match shm {
        true => &[segment::DIRECTORY, "/proc/self/ns/pid"],
        false => &["/proc/thread-self/ns/net"],
    };
    for file in shared.iter().flat_map(std::fs::metadata) {
        facts.extend([file.dev(), file.ino()].map(u64::to_le_bytes).concat());
    }
    // FNV-1a, since ranks from different builds must agree.
    let mix = |hash: u64, &byte: &u8| (hash ^ u64::from(byte)).wrapping_mul(0x100_0000_01b3);
    facts.iter().fold(0xcbf2_9ce4_8422_2325, mix)
}

impl Transport for Ofi {
    fn name(&self) -> &'static str {
        super::DRIVER.name
    }

    fn describe(&self) -> String {
        let profile = &self.endpoint.profile;
        let version = sys::version_text(self.endpoint.api.version);
        let order = match profile.order {
            Order::SendAfterWrite => "ordered",
            Order::Delivery => "delivered",
        };
        let (name, domain) = (&profile.name, &profile.domain);
        format!("libfabric {version}, provider {name} on {domain}, {order} signals")
    }

    fn capabilities(&self) -> Capabilities {
        let profile = &self.endpoint.profile;
        Capabilities {
            max_transfer: profile.max_transfer,
            inline_size: profile.inject_size.min(profile.frame - HEADER),
            line_size: 64,
            rails: 1,
            mapped: false,
            bulk: Bulk::Get,
            get_alignment: 1,
            eager_limit: EAGER_LIMIT,
        }
    }

    fn address(&self) -> Vec<u8> {
        self.encoded.clone()
    }

    fn reach(&mut self, peer: Peer, address: &[u8]) -> Result<()> {
        self.check_address(peer, address).map(drop)
    }

    fn connect(&mut self, peer: Peer, address: &[u8]) -> Result<()> {
        let address = self.check_address(peer, address)?;
        // A peer that has called first is answered over the connection that it made.
        let heard = self.links.get(&peer).is_some_and(|link| link.heard);
        if reserve::make_room(ROOM) < ROOM && !heard {
            return Err(no_descriptors());
        }
        let lifeline = match self.lifeline(&address) {
            _ if !self.endpoint.is_open() => {
                return Err(Error::Failed("the endpoint had to be closed".into()));
            }
            Err(Error::Exhausted(_)) if heard => {
                self.link(peer).unwatched = Some(address.clone());
                None
            }
            // What it sent before it went must still arrive, so its end is an event as usual.
            Err(error @ Error::Failed(_)) => {
                let link = self.links.entry(peer).or_default();
                (link.connected, link.cookie) = (true, address.cookie);
                self.end(peer, error, false);
                return Ok(());
            }
            other => other?,
        };
        // SAFETY: the address was checked above.
        unsafe { self.add_route(peer, &address) }?;
        let link = self.links.entry(peer).or_default();
        (link.connected, link.cookie, link.lifeline) = (true, address.cookie, lifeline);
        Ok(())
    }

    fn greet(&mut self, peer: Peer, note: &[u8]) -> Result<()> {
        if note.len() > Key::LEN + 32 {
            let len = note.len();
            return Err(Error::Invalid(format!(
                "a greeting of {len} bytes is too long"
            )));
        }
        if self.connected(peer)?.is_good() {
            self.post_note(peer, None, Note::Greeting, note)?;
        }
        Ok(())
    }

    fn notify(&mut self, peer: Peer) {
        if (self.connected(peer)).is_ok_and(|link| link.is_good() && link.doorbell.is_none()) {
            self.post_or_end(peer, Note::Doorbell);
        }
    }

    fn allocate(&mut self, len: usize) -> Result<Region> {
        self.regions.allocate(&mut self.endpoint, len)
    }

    unsafe fn register(&mut self, base: *mut u8, len: usize, access: Protection) -> Result<Region> {
        // SAFETY: the caller's promise.
        unsafe { self.regions.register(&mut self.endpoint, base, len, access) }
    }

    unsafe fn release(&mut self, region: Region) {
        self.regions.release(region);
    }

    fn export(&mut self, region: Region, key: &mut Vec<u8>) -> Result<()> {
        let by_address = self.endpoint.profile.mr_mode & sys::FI_MR_VIRT_ADDR != 0;
        let owner = self.address.cookie;
        self.regions.key(region, owner, by_address)?.encode(key);
        Ok(())
    }

    fn import(&mut self, peer: Peer, key: &[u8]) -> Result<Remote> {
        let key = Key::decode(key)?;
        if key.owner != self.connected(peer)?.cookie {
            return Err(Error::Invalid("the key is another rank's".into()));
        }
        Ok(Remote {
            id: self.remotes.insert((peer, key)) as u64,
            len: key.len,
            mapped: None,
        })
    }

    unsafe fn forget(&mut self, remote: Remote) {
        self.remotes.try_remove(remote.id as usize);
    }

    unsafe fn put(&mut self, op: Op, transfer: Transfer) -> Result<Outcome> {
        // SAFETY: the caller's promise.
        unsafe { self.post_transfer(op, Direction::Write, &transfer, None) }
    }

    unsafe fn put_signal(
        &mut self,
        op: Op,
        transfer: Option<Transfer>,
        signal: Signal,
    ) -> Result<Outcome> {
        // SAFETY: the caller's promise.
        unsafe { self.post_signal(op, transfer, signal) }
    }

    unsafe fn get(&mut self, op: Op, transfer: Transfer) -> Result<Outcome> {
        // SAFETY: the caller's promise.
        unsafe { self.post_transfer(op, Direction::Read, &transfer, None) }
    }

    fn flush(&mut self, peer: Peer, token: Token) -> Result<Outcome> {
        let link = self.connected(peer)?;
        if link.is_good() && !link.dirty && link.flushes.is_empty() {
            return Ok(Outcome::Done);
        }
        if !self.has_room(peer)? {
            return Ok(Outcome::Retry);
        }
        self.post_flush(peer, Some(token))?;
        Ok(Outcome::Pending)
    }

    fn progress(&mut self, events: &mut Vec<Event>) {
        self.drive();
        if !self.ending.is_empty() {
            self.report_ends();
        }
        self.landed = false;
        events.append(&mut self.events);
    }

    fn check_peers(&mut self) {
        self.watch_peers();
    }

    fn descriptor(&self) -> Option<RawFd> {
        self.endpoint.descriptor
    }

    fn close(&mut self) -> Closed {
        if !std::mem::replace(&mut self.lingered, true) {
            self.linger();
        }
        if self.endpoint.profile.cross_memory {
            self.watch_peers();
            self.drive();
            let reads =
                |(peer, link): &(&Peer, &Link)| !link.stopped && self.holds_transfer(**peer);
            if let Some((peer, _)) = self.links.iter().find(reads) {
                return Closed::InUse(format!("rank {peer} has yet to carry out a transfer"));
            }
        }
        Closed::Released
    }

    fn arm(&mut self) -> Readiness {
        if !self.endpoint.is_open() {
            return Readiness::Unarmed;
        }
        self.drive();
        if self.landed || !self.events.is_empty() {
            return Readiness::Busy;
        }
        let waiting = [&self.backlogged, &self.ending]
            .iter()
            .any(|l| !l.is_empty());
        if waiting || std::mem::take(&mut self.refused) || !self.unposted.is_empty() {
            return Readiness::Unarmed;
        }
        match self.endpoint.try_wait() {
            Some(true) => Readiness::Armed,
            Some(false) => Readiness::Busy,
            None => Readiness::Unarmed,
        }
    }
}

impl Drop for Ofi {
    fn drop(&mut self) {
        let _ = self.close();
        // SAFETY: the field is not used again.
        let mut endpoint = unsafe { ManuallyDrop::take(&mut self.endpoint) };
        // Peers must hear that we left before they see the provider's connections close.
        self.anchor = None;
        if self.segment.is_none() {
            // SAFETY: from here the endpoint is only dropped.
            unsafe { endpoint.stop() };
        }
        self.regions = Regions::default();
        self.slots = Slots::default();
        if let Some(segment) = self.segment.take() {
            segment.retire(endpoint);
        }
    }
}
