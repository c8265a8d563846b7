//! A rank's transports, opened and waiting for the other ranks' addresses.

use std::sync::Arc;

use taglane_tag::Rank;
use taglane_transports::{
    Config, DRIVERS, Driver, Heap, Identity, LOOPBACK, Medium, Peer, Span, Transport,
};

use super::address;
use super::channel::Geometry;
use super::device::Device;
use crate::error::{Error, Result};
use crate::settings::Settings;

/// What an engine is made from.
pub struct Endpoint {
    settings: Settings,
    config: Config,
    /// Loopback first, then in order of preference.
    devices: Vec<Device>,
    /// The transports that could not be opened, and why.
    unavailable: Vec<String>,
    /// The name of this rank's host, if the front has chosen one.
    host: Option<u64>,
    has_tried_networks: bool,
    /// How many peers have been given a roomy inbox.
    roomy_peers: usize,
}

/// The ring of a rank to itself, and the least on a network. It takes 16 KiB in one packet and a
/// stream of short messages at full speed.
const MIDDLING_RING: usize = 128 << 10;

/// A network's rings cannot change, so they share this much among all the peers that a rank has.
const NETWORK_RINGS: usize = 2 << 20;

/// Over sockets, what does not fit the ring waits for its sender, although the kernel would take it.
/// Those rings are not pinned either. So a rank gives its first peers rings of at least this size,
/// and there are enough of those for the 26 neighbours of a cube.
const ROOMY_RING: usize = 512 << 10;
const ROOMY_PEERS: usize = 32;

impl Endpoint {
    /// An endpoint that reaches only itself.
    pub fn new(settings: Settings, rank: u32, size: u32) -> Result<Self> {
        settings.check()?;
        if rank >= size {
            return Err(Error::NoSuchRank { rank, size });
        }
        Rank::new(size - 1)?;
        let mut config = settings.transport_config(rank, size);
        let ring = |unset| {
            settings
                .ring_size
                .map_or(unset, Geometry::new)
                .inbox_bytes()
        };
        let mapped_inbox = ring(Geometry::QUIET);
        config.inbox_bytes = ring(Geometry::new(MIDDLING_RING));
        let mut endpoint = Self {
            settings,
            devices: Vec::new(),
            config,
            unavailable: Vec::new(),
            host: None,
            has_tried_networks: false,
            roomy_peers: 0,
        };
        endpoint.demand(LOOPBACK)?;
        endpoint.config.inbox_bytes = mapped_inbox;
        Ok(endpoint)
    }

    /// Opens the transports that the settings demand, or else those for ranks on this host.
    pub fn open(settings: Settings, rank: u32, size: u32) -> Result<Self> {
        Self::open_in(None, settings, rank, size)
    }

    /// As [`open`](Self::open). A job that has a number may meet processes of other jobs.
    pub fn open_in(job: Option<u32>, settings: Settings, rank: u32, size: u32) -> Result<Self> {
        let mut endpoint = Self::new(settings, rank, size)?;
        endpoint.config.job = job;
        match endpoint.settings.transports.clone() {
            Some(names) => {
                let drivers = names.iter().filter_map(|n| taglane_transports::driver(n));
                for driver in drivers.filter(|driver| driver.name != LOOPBACK.name) {
                    endpoint.demand(driver)?;
                }
            }
            None if size > 1 || job.is_some() => endpoint.try_all(Span::Host),
            None => {}
        }
        Ok(endpoint)
    }

    /// Also opens every network transport that works here, unless the settings name their own.
    pub fn open_networks(&mut self) {
        if self.settings.transports.is_none()
            && !std::mem::replace(&mut self.has_tried_networks, true)
        {
            let first = self.devices.len();
            self.try_all(Span::Network);
            // The sort is stable, so the drivers' own order decides among equals.
            self.devices[first..].sort_by_key(|device| device.capabilities().medium);
        }
    }

    fn demand(&mut self, driver: &Driver) -> Result<()> {
        let transport = (driver.open)(&self.config).map_err(|cause| Error::Transport {
            name: driver.name,
            cause: cause.to_string(),
        })?;
        self.add(transport);
        Ok(())
    }

    fn try_all(&mut self, span: Span) {
        for driver in DRIVERS.iter().filter(|driver| driver.span == span) {
            match (driver.open)(&self.config) {
                Ok(transport) => self.add(transport),
                Err(cause) => self.unavailable.push(format!("{}: {cause}", driver.name)),
            }
        }
    }

    /// What a transport for [`add`](Self::add) must be opened with.
    pub fn config(&self) -> &Config {
        &self.config
    }

    /// Adds a transport, less preferred than those before it.
    pub fn add(&mut self, transport: Box<dyn Transport>) {
        self.devices.push(Device::new(transport));
    }

    /// A number that the ranks which talk to this one through shared memory have too, or zero if
    /// none does. Collective calls only run more slowly if it groups ranks that do not.
    pub fn host(&self) -> u64 {
        let preferred = || self.devices.get(1)?.host();
        self.host.or_else(preferred).unwrap_or(0)
    }

    /// Replaces that number, for a front whose directory keeps some ranks of a host apart.
    pub fn set_host(&mut self, host: u64) {
        self.host = Some(host);
    }

    /// The heap of the transport that has one.
    pub fn heap(&self) -> Option<Arc<Heap>> {
        self.devices.iter().find_map(Device::heap)
    }

    /// What the other ranks need to reach this one.
    pub fn address(&self) -> Vec<u8> {
        let devices = self.devices[1..].iter();
        self.address_with(devices.map(|device| (device.name(), device.address())))
    }

    /// The address that a rank with these settings and the given transports would have.
    pub fn address_with<'a>(
        &self,
        transports: impl Iterator<Item = (&'a str, Vec<u8>)>,
    ) -> Vec<u8> {
        address::encode(self.settings.ring_size.unwrap_or(0), transports)
    }

    /// Whether an open transport reaches a peer, which is then watched for failure where the
    /// transport can do that without connecting. An incompatible peer is an error.
    pub fn reaches(&mut self, peer: u32, address: &[u8]) -> Result<bool> {
        match self.route(peer, None, address) {
            Err(Error::Unreachable { .. }) => Ok(false),
            routed => routed.map(|_| true),
        }
    }

    /// Whether a peer can be reached with no network. One whose address is unusable counts, since
    /// no network would help it.
    pub(crate) fn shares_host(&mut self, peer: Peer, address: &[u8]) -> bool {
        let Ok(theirs) = address::decode(peer, self.settings.ring_size.unwrap_or(0), address)
        else {
            return true;
        };
        let mut devices = self.devices[1..].iter_mut();
        devices.any(|device| {
            (theirs.iter()).any(|&(name, address)| {
                name == device.name() && device.transport().shares_host(address)
            })
        })
    }

    /// Whether a peer's preferred transport is this rank's, and gives it the same [`host`](Self::host).
    /// Unlike being within reach, that holds among all of a set of ranks or fails for each of them.
    pub(super) fn has_same_host(&mut self, peer: Peer, address: &[u8]) -> bool {
        let theirs = address::decode(peer, self.settings.ring_size.unwrap_or(0), address);
        let preferred = theirs.ok().and_then(|all| all.first().copied());
        (preferred.zip(self.devices.get_mut(1))).is_some_and(|((name, address), device)| {
            let own = device.host().filter(|_| name == device.name());
            own.is_some() && own == device.transport().host_of(address)
        })
    }

    /// A peer's address on one device, if it has that open.
    pub(super) fn address_on(&self, device: usize, peer: Peer, address: &[u8]) -> Option<Vec<u8>> {
        let theirs = address::decode(peer, self.settings.ring_size.unwrap_or(0), address).ok()?;
        let name = self.devices[device].name();
        (theirs.iter()).find_map(|&(theirs, address)| (theirs == name).then(|| address.to_vec()))
    }

    /// The device for a peer, and the peer's address on it. Both ends must choose alike, so the
    /// order of preference of the lower rank holds, or with a guest that of the lower job.
    pub(super) fn route<'a>(
        &mut self,
        peer: Peer,
        guest: Option<Identity>,
        address: &'a [u8],
    ) -> Result<(usize, &'a [u8])> {
        let theirs = address::decode(peer, self.settings.ring_size.unwrap_or(0), address)?;
        let their_place = |device: &Device| theirs.iter().position(|t| t.0 == device.name());
        let mut order: Vec<usize> = (1..self.devices.len()).collect();
        if guest.map_or(peer < self.config.rank, |it| Some(it.job) < self.config.job) {
            order.sort_by_key(|&index| their_place(&self.devices[index]));
        }
        let mut tried = Vec::new();
        for index in order {
            let device = &mut self.devices[index];
            let name = device.name();
            match their_place(device).map(|place| theirs[place].1) {
                None => tried.push(format!("{name}: it is not open on that rank")),
                Some(address) => {
                    let transport = device.transport();
                    let admitted = guest.map_or(Ok(()), |guest| transport.admit(peer, guest));
                    match admitted.and_then(|()| transport.reach(peer, address)) {
                        Ok(()) => return Ok((index, address)),
                        // The peer knows nothing of that, and would not choose another device.
                        Err(cause @ taglane_transports::Error::Exhausted(_)) if guest.is_some() => {
                            return Err(device.error(peer, cause));
                        }
                        Err(cause) => tried.push(format!("{name}: {cause}")),
                    }
                }
            }
        }
        tried.extend(self.unavailable.iter().cloned());
        if tried.is_empty() {
            tried.push("no transport is open".into());
        }
        let tried = tried.join("; ");
        Err(Error::Unreachable { rank: peer, tried })
    }

    /// The settings that it was made with.
    pub fn settings(&self) -> &Settings {
        &self.settings
    }

    /// The least home ring of a link on a device. Both ends work it out alike, and a guest's job has
    /// another size.
    pub(super) fn geometry(&self, device: usize, peer: Peer) -> Geometry {
        let share = NETWORK_RINGS / (self.config.size - 1).next_power_of_two() as usize;
        match self.settings.ring_size {
            Some(size) => Geometry::new(size),
            None if device == 0 => Geometry::new(MIDDLING_RING),
            None if self.devices[device].capabilities().mapped => Geometry::QUIET,
            None if peer >= self.config.size => Geometry::new(MIDDLING_RING),
            None => Geometry::new(share.max(MIDDLING_RING)),
        }
    }

    /// The larger ring that either end of such a link may give the other, if there is one.
    pub(super) fn roomy_geometry(&self, device: usize, peer: Peer) -> Option<Geometry> {
        let is_small = self.geometry(device, peer).data_bytes() < ROOMY_RING;
        (is_small && self.settings.ring_size.is_none()).then(|| Geometry::new(ROOMY_RING))
    }

    /// Chooses the ring of this rank's inbox for a new peer.
    pub(super) fn choose_inbox(&mut self, device: usize, peer: Peer) -> Geometry {
        let uses_sockets = self.devices[device].capabilities().medium == Medium::Sockets;
        let roomy = (self.roomy_geometry(device, peer))
            .filter(|_| uses_sockets && peer < self.config.size && self.roomy_peers < ROOMY_PEERS);
        self.roomy_peers += usize::from(roomy.is_some());
        roomy.unwrap_or(self.geometry(device, peer))
    }

    #[inline(always)]
    pub(super) fn devices(&self) -> &[Device] {
        &self.devices
    }

    #[inline(always)]
    pub(super) fn devices_mut(&mut self) -> &mut Vec<Device> {
        &mut self.devices
    }
}
