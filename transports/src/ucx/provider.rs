//! UCX as a [`Provider`]: how it opens, connects, chooses routes and polls.
#![allow(unsafe_code)]

use std::os::fd::RawFd;
use std::rc::Rc;
use std::time::{Duration, Instant};

use taglane_sys::float::Untrapped;
use taglane_sys::reserve;
use ucx_sys::UCS_ERR_BUSY;

use super::bounce;
use super::library::Library;
use super::listeners::Listeners;
use super::memory::{self, Backing, Mapping, RemoteKey};
use super::reach::Site;
use super::requests::{Connection, Purpose, Requests};
use super::settings::{self, Devices, Family, HEADROOM, Writes};
use super::sockets::{self, Watch};
use super::worker::{Context, Worker};
use crate::atomic::Old;
use crate::common::arena::Arena;
use crate::common::messaging::{
    Bytes, Certainty, Completion, Direction, Ending, HEADER, Order, Plan, Provider, Route, Shortage,
};
use crate::common::regions::{Key, Local, Origin};
use crate::common::wire::{malformed, push_words, split_words};
use crate::{
    Atomic, Atomics, Capabilities, Config, Error, Medium, Outcome, Pages, Peer, Protection,
    Readiness, Result,
};

/// On loopback TCP, copying took 35 µs at 128 KiB against 48 µs for a get, and lost at 256 KiB.
const TCP_EAGER_LIMIT: usize = 128 << 10;

/// On a NIC, a rendezvous saves two copies, and costs a round trip and pinning at both ends. The
/// balance is estimated and not measured.
const RDMA_EAGER_LIMIT: usize = 64 << 10;

/// How long closing waits for a peer's goodbye when nothing is at stake, and for UCX to close its
/// endpoints. A peer that is making calls answers well within it, and any other costs all of it.
const GOODBYE_WAIT: Duration = Duration::from_millis(200);

/// How long it waits when data may be unconfirmed, since closing a socket can discard that.
const CONFIRMATION: Duration = Duration::from_secs(2);

/// The fields are dropped in this order, which is the one that UCX needs.
pub(super) struct Ucx {
    listeners: Option<Listeners>,
    watch: Option<Watch>,
    requests: Requests,
    /// The memory that UCX has allocated, each chunk with its first byte.
    arena: Arena<(*mut u8, Mapping)>,
    worker: Worker,
    devices: Devices,
    writes: Writes,
    atomics: Atomics,
    site: Site,
    shortage: Shortage,
    /// Some peer can call through shared memory.
    shares_memory: bool,
    /// What the next poll reports.
    found: Vec<Completion>,
}

impl Ucx {
    pub fn open(library: &'static Library, config: &Config, writes: Writes) -> Result<Self> {
        // The settings depend on the devices, and only a context can list those.
        let devices =
            Devices::parse(&Context::new(library, &settings::basic(library), 1, false)?.info());
        let wants_atomics = devices.has(Family::Rdma)
            && writes != Writes::Message
            && settings::has_old_protocols(library);
        let tuned = settings::tuned(library, &devices, config.peer_timeout);
        let context = Rc::new(Context::new(library, &tuned, config.size, wants_atomics)?);
        let listeners = devices.has(Family::Tcp).then(sockets::listeners);
        let worker = Worker::new(context)?;
        let own = listeners.map(|before| sockets::listeners_of(&worker.address, &before));
        let watch = own.as_ref().zip(worker.descriptor);
        let watch = watch.map(|(own, set)| Watch::new(set, own, config.peer_timeout));
        // SAFETY: they are the worker's, which is dropped after them.
        let take =
            |(handlers, own)| unsafe { Listeners::take_over(handlers, own, &worker.address) };
        let has_atomics = wants_atomics && settings::has_nic_atomics(&worker.info());
        Ok(Self {
            atomics: Atomics::matching(|_, op| has_atomics && memory::atomic_code(op).is_some()),
            listeners: library.handlers.zip(own).map(take).transpose()?,
            watch,
            requests: Requests::new(Rc::clone(&worker.context), config.size),
            arena: Arena::default(),
            worker,
            site: Site::here(&devices),
            devices,
            writes,
            shortage: Shortage::default(),
            shares_memory: false,
            found: Vec::new(),
        })
    }

    /// Polls until a flush finds nothing to wait for. False if that takes too long.
    fn finish_replies(&mut self) -> bool {
        let start = Instant::now();
        // Another call may come during any poll, so only a flush that needs none counts.
        while let Ok(Some(flush)) = self.worker.flush() {
            loop {
                self.poll(&mut |_, _| {}, &mut Vec::new());
                if start.elapsed() >= GOODBYE_WAIT {
                    return false;
                } else if flush.result().is_some() {
                    break;
                }
                std::thread::yield_now();
            }
        }
        true
    }

    /// Whether memory must be shown to UCX for a family's sake.
    fn maps_for(&self, family: Family) -> bool {
        self.writes == Writes::Put || self.writes == Writes::Auto && self.devices.has(family)
    }

    fn mapping<'a>(
        arena: &'a Arena<(*mut u8, Mapping)>,
        backing: &'a Backing,
    ) -> Option<&'a Mapping> {
        match backing {
            Backing::Piece(piece) => Some(&arena.chunk(*piece).1),
            Backing::Mapped(mapping) => Some(mapping),
            Backing::Deferred | Backing::Unmapped { .. } => None,
        }
    }

    /// Memory that UCX will not register, such as read-only pages, is reached by messages.
    ///
    /// # Safety
    /// The range must stay valid for `access` while the result lives.
    unsafe fn map(&self, base: *mut u8, len: usize, access: Protection) -> Backing {
        // SAFETY: the caller vouches for the range.
        let mapping = unsafe { Mapping::new(&self.worker.context, base, len, access) };
        mapping.map_or(Backing::Unmapped { _pages: None }, Backing::Mapped)
    }
}

impl Provider for Ucx {
    type Registration = Backing;
    type Key = Rc<RemoteKey>;

    const NAME: &'static str = "ucx";
    /// News of a death comes over the connection itself, behind the last messages.
    const SILENCE: Duration = Duration::ZERO;
    const IDLE_POLLS: usize = 1;

    fn describe(&self) -> String {
        let [major, minor, release] = self.worker.library().version;
        let writes = match self.writes {
            Writes::Auto if self.devices.has(Family::Rdma) => "puts on RDMA devices",
            Writes::Auto if self.devices.has(Family::Shared) => "messages and mapped memory",
            Writes::Put => "puts where the device has them",
            Writes::Auto | Writes::Message => "messages",
        };
        let devices = self.devices.list();
        format!("UCX {major}.{minor}.{release} on {devices}, writing by {writes}")
    }

    fn capabilities(&self) -> Capabilities {
        let medium = self.devices.medium();
        Capabilities {
            eager_limit: match medium {
                Medium::Direct => RDMA_EAGER_LIMIT,
                Medium::Datagrams | Medium::Sockets => TCP_EAGER_LIMIT,
            },
            // A queue in shared memory holds only a few pieces.
            unattended_limit: match self.devices.has(Family::Shared) && medium == Medium::Sockets {
                true => self.worker.segment,
                false => Plan::COPY_LIMIT,
            },
            unattended_gets: medium == Medium::Direct && self.writes != Writes::Message,
            medium,
            atomics: self.atomics,
            ..Capabilities::PLAIN
        }
    }

    fn address(&self) -> Vec<u8> {
        self.site.encode(&self.worker.address)
    }

    fn reach(&mut self, address: &[u8]) -> Result<()> {
        let (site, _) = Site::decode(address)?;
        if !self.site.reaches(&site) {
            let text = format!(
                "none of these UCX devices leads to it: {}",
                self.devices.list()
            );
            return Err(Error::Unreachable(text));
        }
        self.shares_memory |= self.site.shares_memory(&site);
        Ok(())
    }

    fn connect(&mut self, peer: Peer, _cookie: u64, address: &[u8], heard: bool) -> Result<Plan> {
        let ((_, address), _untrapped) = (Site::decode(address)?, Untrapped::new());
        // A peer that has called first is answered over the connection that it made.
        if reserve::make_room(Shortage::ROOM) < Shortage::ROOM && !heard {
            return Err(Shortage::error());
        }
        let library = self.worker.library();
        let failed = |why| {
            Error::Failed(format!(
                "UCX cannot connect to it: {}",
                library.explain(why)
            ))
        };
        let endpoint =
            sockets::opening(2 * Shortage::ROOM, address, || self.worker.connect(address));
        let endpoint = endpoint.map_err(failed)?;
        let connection = self.requests.connections.entry(peer, Connection::default);
        connection.family = Family::of_endpoint(&endpoint.info());
        connection.endpoint = Some(endpoint);
        let segment = match connection.family {
            Some(Family::Tcp) => settings::tcp_segment(),
            _ => self.worker.segment,
        };
        Ok(Plan {
            // UCX sends such a piece whole, so its receiver copies it straight to its place.
            piece: segment.saturating_sub(HEADROOM).max(HEADROOM),
            copy_limit: Plan::COPY_LIMIT,
            order: Order::Pull,
            avoids_puts: false,
        })
    }

    fn allocate(&mut self, len: usize) -> Result<(*mut u8, Backing)> {
        if !self.maps_for(Family::Rdma) && !self.maps_for(Family::Shared) {
            let pages = Pages::new(len)?;
            return Ok((
                pages.base(),
                Backing::Unmapped {
                    _pages: Some(pages),
                },
            ));
        }
        let piece = self.arena.allocate(len, |len| {
            Mapping::allocate(&self.worker.context, len).map_err(|status| {
                let cause = self.worker.library().explain(status);
                Error::Exhausted(format!("UCX cannot allocate {len} bytes: {cause}"))
            })
        })?;
        let base = self.arena.chunk(piece).0.wrapping_add(piece.offset);
        // SAFETY: the piece lies inside its chunk, and nothing else has been given it.
        unsafe { base.write_bytes(0, len) };
        Ok((base, Backing::Piece(piece)))
    }

    unsafe fn register(
        &mut self,
        base: *mut u8,
        len: usize,
        access: Protection,
    ) -> Result<Backing> {
        Ok(match self.maps_for(Family::Rdma) {
            false => Backing::Unmapped { _pages: None },
            true if len <= bounce::LONGEST => Backing::Deferred,
            // SAFETY: the caller vouches for the range.
            true => unsafe { self.map(base, len, access) },
        })
    }

    fn release(&mut self, region: u64, backing: Backing) {
        while let Some(peer) = self.requests.reader_of(region) {
            self.requests.close(peer);
            let error = Error::Failed("it used a region that had been released".into());
            self.found
                .push(Completion::Lost(peer, error, Certainty::Final));
        }
        if let Backing::Piece(piece) = backing {
            self.arena.release(piece);
        }
    }

    fn expose(&mut self, local: &mut Local<Backing>) {
        if let (Backing::Deferred, Origin::Registered(access)) = (&local.backing, local.origin) {
            // SAFETY: whoever registered the range keeps it valid until it is released.
            local.backing = unsafe { self.map(local.base, local.len, access) };
        }
    }

    fn export(&self, local: &Local<Backing>, key: &mut Vec<u8>) {
        push_words(&[local.base.addr() as u64], key);
        Self::mapping(&self.arena, &local.backing).inspect(|mapping| mapping.pack(key));
    }

    fn import(&mut self, peer: Peer, key: &Key, bytes: &[u8]) -> Result<Route<Self::Key>> {
        let ([base], packed) = split_words(bytes).ok_or_else(|| malformed("key"))?;
        let connection = self.requests.connections.connected(peer)?;
        let has_nic = self.atomics != Atomics::NONE;
        let usable = match connection.family {
            _ if self.writes == Writes::Message || packed.is_empty() => false,
            // Where the device has no puts UCX emulates them, and aborts if a peer dies meanwhile.
            Some(Family::Tcp | Family::Datagram) => false,
            // A NIC that does atomics reaches the ranks of its own host too.
            Some(Family::Shared) if has_nic => true,
            // UCX also emulates puts on shared memory that it did not allocate.
            Some(Family::Shared) => key.origin == Origin::Allocated,
            Some(Family::Rdma) | None => true,
        };
        let (endpoint, _untrapped) = (connection.endpoint.as_ref(), Untrapped::if_needed());
        let unpack = |endpoint| RemoteKey::unpack(endpoint, base, packed).ok();
        // Messages reach whatever UCX cannot, and show whether the peer is still there.
        Ok(
            match endpoint.filter(|_| usable).and_then(unpack).map(Rc::new) {
                None => Route::Message,
                Some(key) if connection.family != Some(Family::Shared) => Route::Direct(key),
                Some(key) => match key.pointer() {
                    Some(base) if self.writes == Writes::Auto => Route::Mapped(base, key),
                    None if !has_nic => Route::Message,
                    _ => Route::Direct(key),
                },
            },
        )
    }

    unsafe fn send(
        &mut self,
        to: (Peer, u64),
        header: &[u8; HEADER],
        body: &[u8],
        region: Option<u64>,
    ) -> Result<Outcome> {
        let _untrapped = Untrapped::if_needed();
        // SAFETY: the contracts are the same.
        unsafe { self.requests.send(to, header, body, region) }
    }

    unsafe fn transfer(
        &mut self,
        to: (Peer, u64),
        direction: Direction,
        local: Bytes<'_, Backing>,
        remote: (&Self::Key, usize),
    ) -> Result<Outcome> {
        let _untrapped = Untrapped::if_needed();
        let local = (
            local.start,
            local.len,
            Self::mapping(&self.arena, local.registration),
        );
        // SAFETY: the contracts are the same.
        unsafe { self.requests.transfer(to, direction, local, remote) }
    }

    unsafe fn atomic(
        &mut self,
        to: (Peer, u64),
        atomic: Atomic,
        key: &Self::Key,
        old: Old,
    ) -> Result<Outcome> {
        let _untrapped = Untrapped::if_needed();
        // SAFETY: the contracts are the same.
        unsafe { self.requests.atomic(to, atomic, key, old) }
    }

    fn flush(&mut self, to: (Peer, u64)) -> Result<Outcome> {
        let _untrapped = Untrapped::if_needed();
        self.requests.flush(to)
    }

    #[inline(always)]
    fn poll(&mut self, handle: &mut dyn FnMut(&[u8], &[u8]), found: &mut Vec<Completion>) -> bool {
        let _untrapped = Untrapped::if_needed();
        if let Some(listeners) = self.listeners.as_ref().filter(|it| it.is_deferred()) {
            found.extend(self.shortage.observe(!listeners.accept_deferred()));
        }
        if self.shares_memory {
            self.shortage.prepare_poll();
        }
        let active = self.worker.progress(handle);
        if !self.found.is_empty() {
            found.append(&mut self.found);
        }
        while let Some((handle, status)) = self.worker.take_fault() {
            let owns = |it: &Connection| it.endpoint.as_ref().is_some_and(|e| e.handle == handle);
            let error = self.worker.library().broken(status);
            let owners = self.requests.connections.select(owns).into_iter();
            found
                .extend(owners.map(|peer| Completion::Lost(peer, error.clone(), Certainty::Cause)));
        }
        self.requests.poll(found);
        active
    }

    fn check_peers(&mut self) {
        self.watch.iter_mut().for_each(Watch::check);
    }

    fn descriptor(&self) -> Option<RawFd> {
        self.worker.descriptor
    }

    fn arm(&mut self) -> Readiness {
        // Only a socket tells us when there is room to send again.
        let connections = &self.requests.connections;
        if (self.requests.peers()).any(|peer| connections[peer].family != Some(Family::Tcp)) {
            return Readiness::Unarmed;
        }
        match self.worker.arm() {
            Ok(()) => Readiness::Armed,
            Err(UCS_ERR_BUSY) => Readiness::Busy,
            Err(_) => Readiness::Unarmed,
        }
    }

    fn patience(&self) -> [Duration; 2] {
        // Where puts are emulated, the peer has to flush its own through us before it answers.
        match self.writes {
            Writes::Put => [CONFIRMATION; 2],
            _ => [GOODBYE_WAIT, CONFIRMATION],
        }
    }

    /// Where UCX emulates puts and gets, it crashes the process if an endpoint closes under them.
    fn finish_transfers(&mut self, peer: Peer) -> bool {
        if self
            .requests
            .connections
            .get(peer)
            .is_some_and(|it| it.has_put)
        {
            let _ = self.flush((peer, 0));
        }
        !(self.requests).has(peer, |it| {
            matches!(
                it,
                Purpose::Transfer { .. } | Purpose::Atomic { .. } | Purpose::Flush
            )
        })
    }

    fn disconnect(&mut self, peer: Peer, _: &Ending, _: bool) -> bool {
        let _untrapped = Untrapped::new();
        // One more poll follows the close, for what the device had already taken in.
        !self.requests.close(peer) && self.requests.abandon(peer)
    }

    fn dismiss(&mut self, peer: Peer) -> bool {
        let is_idle = !self.requests.has(peer, |_| true);
        if is_idle {
            self.found.retain(|news| !news.concerns(peer));
            self.requests.connections.remove(peer);
        }
        is_idle
    }

    fn stop(&mut self) {
        let (start, _untrapped) = (Instant::now(), Untrapped::new());
        let mut open = self.requests.connections.select(|_| true);
        open.iter().for_each(|&peer| _ = self.requests.close(peer));
        while !open.is_empty() && start.elapsed() < GOODBYE_WAIT {
            self.poll(&mut |_, _| {}, &mut Vec::new());
            open.retain(|&peer| !self.requests.abandon(peer));
            std::thread::yield_now();
        }
        // UCX 1.13 aborts if a worker is destroyed while its reply to a caller still waits for their
        // TCP connection, as it does when the call came in one of the last polls.
        let may_abort = self.worker.library().version < [1, 14, 0] && self.devices.has(Family::Tcp);
        if may_abort && !self.finish_replies() {
            self.worker.is_leaked = true;
            self.watch.iter_mut().for_each(Watch::shut_all);
        }
    }
}
