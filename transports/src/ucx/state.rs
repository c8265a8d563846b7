//! The open transport: its worker and links, how they are driven, and how they close.
#![allow(unsafe_code)]

use std::hash::{BuildHasher, RandomState};
use std::rc::Rc;
use std::thread;
use std::time::{Duration, Instant};

use slab::Slab;
use taglane_sys::clock::coarse_now;
use taglane_sys::reserve::{self, Claim};
use ucx_sys::UCS_ERR_BUSY;

use super::Writes;
use super::inbound::Inbound;
use super::library::Library;
use super::link::{LINGER, Link, Links, Phase};
use super::listeners::{Listeners, ROOM};
use super::outbox::{Message, Outbox};
use super::regions::{Import, Regions};
use super::settings::{self, Devices, HEADROOM, Medium};
use super::sockets::{self, Watch};
use super::wire::{Address, Header, Kind, Place};
use super::worker::{Context, Endpoint, Worker};
use crate::common::float::Untrapped;
use crate::common::{SHORTAGE_PATIENCE, no_descriptors};
use crate::{Config, Error, Event, Peer, Readiness, Result};

/// How long closing waits for a peer to answer its `Bye`, if nothing else is at stake.
const FAREWELL: Duration = Duration::from_millis(200);

/// Writing to a socket that the peer has closed makes UCX discard what is still unread in it. So
/// a rank that may have missed a `Bye` reads before it writes. This is well inside [`FAREWELL`].
const STALE: Duration = Duration::from_millis(50);

/// The most polls that one attempt to drain the worker makes, so that a flood cannot hold it.
const DRAIN_POLLS: usize = 1024;

/// The fields are dropped in this order, which is the one that UCX needs.
pub(super) struct State {
    listeners: Option<Listeners>,
    watch: Option<Watch>,
    /// The connections over which peers were told that they had been given up.
    refusals: Vec<(Endpoint, Outbox)>,
    pub links: Links,
    pub imports: Slab<Import>,
    pub worker: Worker,
    pub regions: Regions,
    pub address: Vec<u8>,
    pub events: Vec<Event>,
    pub devices: Devices,
    pub writes: Writes,
    pub rank: Peer,
    instance: u32,
    place: Place,
    /// When a post last made sure of having read everything.
    drained: Duration,
    /// Whether a peer's put can land without the worker's knowledge.
    silent_puts: bool,
    /// Since when connections have waited for want of descriptors.
    short_since: Option<Instant>,
    /// The instances and worker addresses of peers that called after they had been given up.
    late: Vec<(u32, Vec<u8>)>,
    /// When descriptors were last left free, if any peer can call through shared memory. UCX opens
    /// that peer's memory in whichever poll meets the call, and ignores the peer if it cannot.
    room_made: Option<Duration>,
    _reserve: Claim,
}

// SAFETY: the worker is made for serialised use from any thread, and every `Rc` and raw pointer
// in here is shared only among the parts of this one value.
unsafe impl Send for State {}

impl State {
    pub fn new(library: &'static Library, config: &Config, writes: Writes) -> Result<Self> {
        // The settings depend on the devices, and only a context can list those.
        let devices = Devices::parse(&Context::new(library, &settings::basic(), 1)?.info());
        let tuned = settings::tuned(&devices, config.peer_timeout);
        let context = Rc::new(Context::new(library, &tuned, config.size)?);
        let listeners = devices.has(Medium::Tcp).then(sockets::listeners);
        let worker = Worker::new(Rc::clone(&context))?;
        let own = listeners.map(|before| sockets::listeners_of(&worker.address, &before));
        let watch = own.as_ref().zip(worker.descriptor);
        let watch = watch.map(|(own, set)| Watch::new(set, own, config.peer_timeout));
        // SAFETY: they are the worker's, which is dropped after them.
        let take =
            |(handlers, own)| unsafe { Listeners::take_over(handlers, own, &worker.address) };
        let listeners = library.handlers.zip(own).map(take).transpose()?;

        let auto = |medium| writes == Writes::Auto && devices.has(medium);
        let rma = writes == Writes::Put || auto(Medium::Rdma);
        let regions = Regions::new(context, rma || auto(Medium::Shared), rma);
        let (rank, place) = (config.rank, Place::here(&devices));
        let instance = RandomState::new().hash_one(rank) as u32;
        Ok(Self {
            links: Links::new(config.size),
            imports: Slab::new(),
            address: Address {
                rank,
                instance,
                place,
                worker: &worker.address,
            }
            .encode(),
            worker,
            regions,
            events: Vec::new(),
            listeners,
            watch,
            refusals: Vec::new(),
            short_since: None,
            room_made: None,
            late: Vec::new(),
            _reserve: Claim::for_network(),
            devices,
            writes,
            rank,
            instance,
            place,
            drained: coarse_now(),
            silent_puts: false,
        })
    }

    /// Checks a peer's address, and that there is a path to it.
    pub fn locate<'a>(&mut self, peer: Peer, address: &'a [u8]) -> Result<Address<'a>> {
        let address = Address::decode(address)?;
        if address.rank != peer || peer as usize >= self.links.size() {
            let (owner, size) = (address.rank, self.links.size());
            return Err(Error::Invalid(format!(
                "the address of rank {owner} was given for rank {peer} of {size}"
            )));
        }
        if peer == self.rank {
            return Err(Error::Unreachable(
                "a rank does not reach itself through UCX".into(),
            ));
        }
        if !self.place.reaches(&address.place) {
            let devices = self.devices.list();
            return Err(Error::Unreachable(format!(
                "none of these UCX devices leads to it: {devices}"
            )));
        }
        if self.place.shares_memory(&address.place) {
            self.room_made.get_or_insert_default();
        }
        Ok(address)
    }

    /// Opens a link, unless the peer's hello already has. A failure is reported as `PeerGone`.
    pub fn open_link(&mut self, address: &Address) {
        if self.links.get(address.rank).is_none() {
            let outbox = Outbox::new(self.rank, address.instance);
            self.links
                .insert(Link::new(address.rank, outbox, address.worker));
        }
        self.dial(address.rank);
        self.advance(address.rank);
    }

    #[cold]
    fn dial(&mut self, peer: Peer) {
        let Some(link) = self.links.get(peer) else {
            return;
        };
        let Phase::Called(address) = &link.phase else {
            return;
        };
        reserve::make_room(ROOM);
        let endpoint = match sockets::opening(2 * ROOM, address, || self.worker.connect(address)) {
            Ok(endpoint) => endpoint,
            Err(status) => {
                let cause = self.worker.library().explain(status);
                return link.fail(
                    Error::Failed(format!("UCX cannot connect to it: {cause}")),
                    None,
                );
            }
        };
        link.medium = Medium::of_endpoint(&endpoint.info());
        let segment = match link.medium {
            Some(Medium::Tcp) => settings::tcp_segment(),
            _ => self.worker.segment,
        };
        link.outbox.piece = segment.saturating_sub(HEADROOM).max(HEADROOM);
        self.silent_puts |= match link.medium {
            Some(Medium::Tcp | Medium::Datagram) => false,
            Some(Medium::Shared) => self.writes == Writes::Put,
            Some(Medium::Rdma) | None => self.writes != Writes::Message,
        };
        (link.endpoint, link.phase) = (Some(endpoint), Phase::Open);
        // SAFETY: the address never changes, and is dropped after the worker.
        let hello = unsafe {
            Message::new(
                Header::of(Kind::Hello),
                self.address.as_ptr(),
                self.address.len(),
            )
        };
        link.outbox.push_first(hello);
    }

    /// Polls the worker once, and says whether anything happened.
    fn receive(&mut self) -> bool {
        if self.listeners.as_ref().is_some_and(Listeners::is_deferred) {
            self.accept_deferred();
        }
        if let Some(made) = &mut self.room_made
            && std::mem::replace(made, coarse_now()) != *made
        {
            reserve::make_room(ROOM);
        }
        let mut inbound = Inbound {
            late: &mut self.late,
            rank: self.rank,
            instance: self.instance,
            links: &mut self.links,
            regions: &self.regions,
            events: &mut self.events,
        };
        self.worker
            .progress(&mut |header, body| inbound.handle_message(header, body))
    }

    /// If connections cannot be accepted for long, gives up the peers whose own may be among them.
    #[cold]
    fn accept_deferred(&mut self) {
        if self
            .listeners
            .as_ref()
            .is_some_and(Listeners::accept_deferred)
        {
            self.short_since = None;
        } else if self.short_since.get_or_insert_with(Instant::now).elapsed() > SHORTAGE_PATIENCE {
            self.short_since = None;
            self.for_each_link(|link| {
                if !link.heard {
                    link.fail(no_descriptors(), None);
                }
            });
        }
    }

    /// Tells each peer that called too late that it has been given up, or it would wait for ever.
    fn refuse_late_callers(&mut self) {
        for (instance, address) in std::mem::take(&mut self.late) {
            if let Ok(endpoint) = self.worker.connect(&address) {
                let mut outbox = Outbox::new(self.rank, instance);
                outbox.send_last(&endpoint, Kind::Abort);
                self.refusals.push((endpoint, outbox));
            }
        }
    }

    #[cold]
    fn drain(&mut self) {
        for _ in 0..DRAIN_POLLS {
            if !self.receive() {
                break;
            }
        }
    }

    /// Called before writing anything. See [`STALE`].
    pub fn catch_up(&mut self) {
        let now = coarse_now();
        if now.saturating_sub(self.drained) > STALE {
            self.drained = now;
            self.drain();
        }
    }

    /// Fails a link for UCX, after taking in what the peer had already sent.
    #[cold]
    pub fn fail(&mut self, peer: Peer, status: ucx_sys::ucs_status_t) {
        self.drain();
        if let Some(link) = self.links.get(peer) {
            link.fail_with(self.worker.library(), status);
        }
        self.links.wake(peer);
    }

    /// Moves one link's operations on.
    pub fn advance(&mut self, peer: Peer) {
        if let Some(link) = self.links.get(peer)
            && let Err(status) = link.advance(&self.regions, &mut self.events)
        {
            self.fail(peer, status);
        }
        self.links.wake(peer);
    }

    /// Drives everything once, and says whether the worker had anything.
    pub fn poll(&mut self) -> bool {
        let _untrapped = Untrapped::if_needed();
        let active = self.receive();
        while let Some((handle, status)) = self.worker.take_fault() {
            let owns = |link: &&Link| link.endpoint.as_ref().is_some_and(|e| e.handle == handle);
            let owner = self.links.iter().find(owns).map(|link| link.peer);
            if let Some(peer) = owner {
                self.fail(peer, status);
            }
        }
        if !self.links.busy.is_empty() {
            self.catch_up();
        }
        let mut index = 0;
        while let Some(&peer) = self.links.busy.get(index) {
            if self
                .links
                .get(peer)
                .is_some_and(|link| matches!(link.phase, Phase::Called(_)))
            {
                self.dial(peer);
            }
            self.advance(peer);
            let Some(link) = self.links.get(peer) else {
                break;
            };
            if link.error().is_some() {
                link.wind_up(&mut self.events);
            }
            link.listed = link.has_work();
            if link.listed {
                index += 1;
            } else {
                self.links.busy.swap_remove(index);
            }
        }
        active
    }

    pub fn check_sockets(&mut self) {
        if let Some(watch) = &mut self.watch {
            watch.check();
        }
        let _untrapped = Untrapped::if_needed();
        self.refuse_late_callers();
    }

    pub fn prepare_to_sleep(&mut self) -> Readiness {
        // UCX may be armed only after a poll that found nothing.
        if self.poll() || !self.events.is_empty() {
            return Readiness::Busy;
        }
        // Only a socket tells us when there is room to send again.
        for index in 0..self.links.busy.len() {
            let link = self.links.get(self.links.busy[index]);
            if link.is_some_and(|link| link.error().is_some() || link.medium != Some(Medium::Tcp)) {
                return Readiness::Unarmed;
            }
        }
        match self.worker.arm() {
            Ok(()) if !self.silent_puts => Readiness::Armed,
            Err(UCS_ERR_BUSY) => Readiness::Busy,
            _ => Readiness::Unarmed,
        }
    }

    /// Polls until `done` or for `limit`.
    fn poll_until(&mut self, limit: Duration, mut done: impl FnMut(&mut Links) -> bool) {
        let start = Instant::now();
        while !done(&mut self.links) && start.elapsed() < limit {
            self.events.clear();
            if !self.poll() {
                thread::sleep(Duration::from_micros(100));
            }
        }
    }

    fn for_each_link(&mut self, mut action: impl FnMut(&mut Link)) {
        for index in 0..self.links.known.len() {
            let peer = self.links.known[index];
            self.links.get(peer).map(&mut action);
            self.links.wake(peer);
        }
    }
}

/// Queues a `Bye` behind everything else, as soon as a link's true puts have landed.
fn say_goodbye(links: &mut Links) {
    for index in 0..links.known.len() {
        let peer = links.known[index];
        if let Some(link) = links
            .get(peer)
            .filter(|link| !link.leaving && link.rma.len() == 0)
        {
            link.leaving = true;
            link.outbox.push(Message::empty(Header::of(Kind::Bye)));
            links.wake(peer);
        }
    }
}

impl Drop for State {
    /// Says goodbye to every peer. An answer proves that the peer has all that we sent.
    fn drop(&mut self) {
        let _untrapped = Untrapped::new();
        self.drain();
        self.for_each_link(Link::settle_puts);
        // A peer that puts has to flush them through us before it answers.
        let patience = if self.writes == Writes::Put {
            LINGER
        } else {
            FAREWELL
        };
        let start = Instant::now();
        self.poll_until(LINGER, |links| {
            say_goodbye(links);
            let impatient = start.elapsed() > patience;
            links.iter().all(|link| match link.phase {
                Phase::Called(_) | Phase::Open => impatient && !link.has_data_at_stake(),
                Phase::Parting(_) => false,
                _ => true,
            })
        });
        self.for_each_link(|link| link.fail(Error::Left, None));
        self.poll_until(FAREWELL, |links| links.busy.is_empty());
    }
}
