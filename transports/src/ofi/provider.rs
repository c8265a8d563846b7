//! libfabric as a [`Provider`]: how it opens, posts, polls, and lets go of a dead peer.
#![allow(unsafe_code)]

use std::ffi::c_void;
use std::mem::{self, ManuallyDrop};
use std::os::fd::RawFd;
use std::time::Duration;

use ofi_sys as sys;
use taglane_sys::reserve;

use super::address::Address;
use super::atomics;
use super::choice::{self, WATCH};
use super::endpoint::{Buffer, Endpoint, Polled};
use super::library;
use super::lifeline::{self, Listener};
use super::memory::{self, Backing, RemoteKey};
use super::peers::{Path, Peers};
use super::profile::WINDOW;
use super::segment::{self, Segment};
use super::slots::{Slots, Use};
use crate::atomic::Old;
use crate::common::messaging::{
    Bytes, Certainty, Completion, Direction, Ending, HEADER, Order, Plan, Provider, Route, Shortage,
};
use crate::common::regions::{Key, Local};
use crate::common::sockets::Connections;
use crate::{
    Atomic, Atomics, Capabilities, Closed, Config, Error, Medium, Outcome, Peer, Protection,
    Readiness, Result,
};

/// The most that one signalled put of the engine carries. A longer message takes several, and then
/// a get's extra round trip is expected to cost less.
const EAGER_LIMIT: usize = 64 << 10;

/// How many completions one poll takes. More would spare a flood some calls, and delay its answers.
const BATCH: usize = 32;

/// How long closing waits for a peer's goodbye. One that is making calls answers well within it;
/// for another, the bytes wait in its kernel or NIC.
const GOODBYE_WAIT: Duration = Duration::from_millis(250);

/// The first release whose shm provider was seen to go on after a peer died in mid-transfer.
const SHM_RECOVERS: u32 = sys::version(2, 6);

pub(super) struct Ofi {
    endpoint: ManuallyDrop<Endpoint>,
    atomics: Atomics,
    address: Address,
    peers: Peers,
    slots: Slots,
    /// How many receives the provider has.
    receives: usize,
    /// The provider has refused a post, and will not say when to try again.
    refused: bool,
    /// Why no transfer can complete any more, if that is so.
    jammed: Option<Error>,
    segment: Option<Segment>,
}

impl Ofi {
    pub fn open(config: &Config, cookie: u64) -> Result<Self> {
        let (endpoint, name, segment) = library::with(config, |library| {
            let (info, profile) = choice::choose(library, config)?;
            let wanted = profile.is_shm().then(|| {
                segment::sweep();
                segment::name(cookie)
            });
            let mut endpoint = Endpoint::open(library.api, info, profile, wanted.as_deref())?;
            let name = endpoint.name()?;
            let segment = wanted.map(|_| Segment::claim(&name)).transpose()?;
            Ok((endpoint, name, segment))
        })?;
        let (profile, watches) = (&endpoint.profile, config.choose(&WATCH, &[true, false])?);
        let mut address = Address::new(profile, name);
        let listener = address.socket(profile).filter(|_| watches);
        let listener = listener
            .map(|at| Listener::open(at, cookie, config))
            .transpose()?;
        address.port = listener.as_ref().map_or(0, |listener| listener.port);
        let sockets = endpoint.descriptor.filter(|_| profile.is_tcp());
        let mut this = Self {
            atomics: atomics::offered(&endpoint),
            address,
            peers: Peers::new(config, listener, sockets.map(Connections::under)),
            slots: Slots::new(profile.frame),
            endpoint: ManuallyDrop::new(endpoint),
            receives: 0,
            refused: false,
            jammed: None,
            segment,
        };
        (this.post_receives()).map_err(|error| Error::Unavailable(error.to_string()))?;
        Ok(this)
    }

    fn post_receives(&mut self) -> Result<()> {
        while self.receives < self.endpoint.profile.receives {
            let (context, mut frame) = self.slots.next(&mut self.endpoint)?;
            frame.len = self.endpoint.profile.frame;
            // SAFETY: the slot keeps its context and frame until the receive completes.
            if unsafe { self.endpoint.post_receive(frame, context) }? == Outcome::Retry {
                break;
            }
            self.slots.take(Use::Receive);
            self.receives += 1;
        }
        Ok(())
    }

    /// Has `post` give the provider a slot's context and frame, unless the peer has `limit` slots.
    fn post(
        &mut self,
        (peer, purpose, limit): (Peer, Use, usize),
        post: impl FnOnce(&mut Endpoint, sys::fi_addr_t, *mut c_void, Buffer) -> Result<Outcome>,
    ) -> Result<Outcome> {
        let path = self.peers.path(peer);
        let address = path.address.filter(|_| self.endpoint.is_open());
        let address =
            address.ok_or_else(|| Error::Failed("the endpoint had to be closed".into()))?;
        if path.slots >= limit {
            return Ok(Outcome::Retry);
        }
        let (context, frame) = self.slots.next(&mut self.endpoint)?;
        let outcome = post(&mut self.endpoint, address, context, frame)?;
        if outcome == Outcome::Pending {
            (path.slots, path.used) = (path.slots + 1, true);
            self.slots.take(purpose);
        }
        self.refused |= outcome == Outcome::Retry;
        Ok(outcome)
    }

    fn post_message(
        &mut self,
        (peer, id): (Peer, u64),
        limit: usize,
        parts: [&[u8]; 2],
    ) -> Result<Outcome> {
        self.post(
            (peer, Use::Send(peer, id), limit),
            |endpoint, to, context, mut frame| {
                // SAFETY: the frame is free and that long, and the slot keeps it until the send ends.
                unsafe {
                    let room = std::slice::from_raw_parts_mut(frame.base, frame.len);
                    frame.len = HEADER + parts[1].len();
                    room[..HEADER].copy_from_slice(parts[0]);
                    room[HEADER..frame.len].copy_from_slice(parts[1]);
                    endpoint.post_send(to, frame, context)
                }
            },
        )
    }

    fn complete(
        &mut self,
        context: *mut c_void,
        len: Result<usize>,
        handle: &mut dyn FnMut(&[u8], &[u8]),
    ) {
        match self.slots.complete(context) {
            None => {}
            // A failed receive names no sender. It is a stranger's, or part of a connection's end.
            Some((Use::Receive, frame)) => {
                self.receives -= 1;
                // SAFETY: the provider has given the frame back, and `handle` cannot post it again.
                let bytes = unsafe { std::slice::from_raw_parts(frame.base, frame.len) };
                let message = len
                    .ok()
                    .and_then(|len| bytes.get(..len)?.split_at_checked(HEADER));
                message.inspect(|(header, body)| handle(header, body));
            }
            Some((purpose @ (Use::Send(peer, id) | Use::Transfer(peer, id, _)), frame)) => {
                let path = self.peers.path(peer);
                let len = match (purpose, len) {
                    // Its range may have been given back, so what it fetched is lost.
                    (Use::Transfer(.., Some(_)), Ok(_)) if path.is_gone => {
                        Err(Error::Failed("its answer came too late".into()))
                    }
                    (Use::Transfer(.., Some((target, len))), Ok(_)) => {
                        // SAFETY: the get or atomic has filled the frame, and its range is lent
                        // until this completion or the end of its peer.
                        unsafe { target.copy_from_nonoverlapping(frame.base, len) };
                        Ok(len)
                    }
                    (_, len) => len,
                };
                (path.slots, path.disconnected) =
                    (path.slots - 1, path.disconnected || len.is_err());
                self.peers
                    .found
                    .push(Completion::Finished(id, len.map(drop)));
            }
        }
    }

    /// The endpoint itself has failed.
    #[cold]
    fn fail_all(&mut self, error: &Error) {
        for peer in self.peers.paths.select(|path| path.waited.is_none()) {
            self.peers.report(peer, error.clone());
        }
    }

    /// Whether it is certain that the provider touches no more memory for a peer that is ending.
    fn has_let_go(&self, peer: Peer, ending: &Ending, heard: bool) -> bool {
        let (path, profile) = (&self.peers.paths[peer], &self.endpoint.profile);
        let held = self.slots.transfers().any(|other| other == peer);
        if profile.is_shm() {
            // The shm provider copies only when the peer has answered. Once its transfers are held
            // up behind a dead peer (`check_for_jam`), no answer gets through.
            !held || path.stopped || self.jammed.is_some() && !profile.cross_memory
        } else if profile.is_tcp() {
            // A dead process's kernel still sends the writes that it had, until it is told to stop.
            let is_over = ending.certainty == Certainty::Final || !path.stopped || !heard;
            path.disconnected || !held && (is_over || path.address.is_none())
        } else {
            !held
        }
    }

    /// The old shm provider completes transfers in order across all peers, so one that a dead
    /// peer never answers holds up every later one. An error is better than that hang.
    fn check_for_jam(&mut self, dead: Peer) {
        if self.slots.transfers().any(|peer| peer == dead) {
            let error = self.jammed.get_or_insert(Error::Failed(format!(
                "this libfabric's shm provider is stuck on a transfer to rank {dead}, which is gone"
            )));
            for peer in self.slots.transfers().filter(|&peer| peer != dead) {
                self.peers.report(peer, error.clone());
            }
        }
    }
}

impl Provider for Ofi {
    type Registration = Backing;
    type Key = RemoteKey;

    const NAME: &'static str = "ofi";
    /// A peer's lifeline and its last messages travel separately. This allows for one of TCP's
    /// shortest retransmissions between them, and delays the report of each death by as much.
    const SILENCE: Duration = Duration::from_millis(250);
    /// One empty poll proves little, since a write lands with no completion here.
    const IDLE_POLLS: usize = WINDOW;

    fn describe(&self) -> String {
        let profile = &self.endpoint.profile;
        let version = sys::version_text(self.endpoint.api.version);
        let order = match profile.order {
            Order::SendAfterWrite => "ordered",
            Order::Delivery => "delivered",
            Order::Pull => "pulled",
        };
        let (name, domain) = (&profile.name, &profile.domain);
        format!("libfabric {version}, provider {name} on {domain}, {order} signals")
    }

    fn capabilities(&self) -> Capabilities {
        let profile = &self.endpoint.profile;
        Capabilities {
            max_transfer: profile.max_transfer,
            inline_size: profile.inject_size.min(profile.frame - HEADER),
            eager_limit: EAGER_LIMIT,
            atomics: self.atomics,
            unattended_limit: profile.unattended_limit(),
            unattended_gets: profile.nic_reads,
            medium: if profile.uses_sockets() {
                Medium::Sockets
            } else {
                Medium::Direct
            },
            ..Capabilities::PLAIN
        }
    }

    fn address(&self) -> Vec<u8> {
        self.address.encode()
    }

    fn reach(&mut self, address: &[u8]) -> Result<()> {
        (self.address.check_peer(&self.endpoint.profile, address)).map(drop)
    }

    fn connect(&mut self, peer: Peer, cookie: u64, address: &[u8], heard: bool) -> Result<Plan> {
        let profile = &self.endpoint.profile;
        let address = self.address.check_peer(profile, address)?;
        let plan = profile.plan(address.frame);
        // A peer that has called first is answered over the connection that it made.
        if reserve::make_room(Shortage::ROOM) < Shortage::ROOM && !heard {
            return Err(Shortage::error());
        }
        if self.peers.path(peer).address.is_none() {
            (self.peers).watch(peer, (cookie, address.clone()), profile, heard)?;
            let (path, mut name) = (self.peers.path(peer), address.name);
            if let Some((ours, theirs)) = self.segment.as_ref().zip(segment::path(&name)) {
                path.pin = Some(ours.pin(&theirs)?);
                name = segment::alias(&name).unwrap_or(name);
            }
            // SAFETY: `check_peer` has compared the name's form with the provider's.
            path.address = Some(unsafe { self.endpoint.insert(&name) }?);
        }
        Ok(plan)
    }

    fn allocate(&mut self, len: usize) -> Result<(*mut u8, Backing)> {
        Backing::allocate(&mut self.endpoint, len)
    }

    unsafe fn register(
        &mut self,
        base: *mut u8,
        len: usize,
        access: Protection,
    ) -> Result<Backing> {
        // SAFETY: the contracts are the same.
        unsafe { Backing::register(&mut self.endpoint, base, len, access) }
    }

    fn expose(&mut self, local: &mut Local<Backing>) {
        memory::expose(&mut self.endpoint, local);
    }

    fn export(&self, local: &Local<Backing>, key: &mut Vec<u8>) {
        memory::export(&self.endpoint, local, key);
    }

    fn import(&mut self, _: Peer, _: &Key, bytes: &[u8]) -> Result<Route<Self::Key>> {
        memory::import(bytes)
    }

    unsafe fn send(
        &mut self,
        to: (Peer, u64),
        header: &[u8; HEADER],
        body: &[u8],
        _: Option<u64>,
    ) -> Result<Outcome> {
        self.post_message(to, WINDOW, [header, body])
    }

    fn check_transfers(&self) -> Result<()> {
        self.jammed.clone().map_or(Ok(()), Err)
    }

    unsafe fn transfer(
        &mut self,
        (peer, id): (Peer, u64),
        direction: Direction,
        local: Bytes<'_, Backing>,
        (&[start, key], offset): (&Self::Key, usize),
    ) -> Result<Outcome> {
        let (base, len, addr) = (local.start, local.len, start.wrapping_add(offset as u64));
        let registration = local.registration.registration.as_ref();
        let copies_out = registration.is_none() && direction == Direction::Get;
        let purpose = Use::Transfer(peer, id, copies_out.then_some((base, len)));
        self.post((peer, purpose, WINDOW), |endpoint, to, context, frame| {
            let local = match registration.map(|it| it.descriptor()) {
                Some(descriptor) => Buffer {
                    base,
                    len,
                    descriptor,
                },
                None => Buffer { len, ..frame },
            };
            let remote = sys::fi_rma_iov { addr, len, key };
            // SAFETY: a region with no registration fits the frame, which is free. The slot keeps
            // that and the context until the completion, and the caller lends the range.
            unsafe {
                if registration.is_none() && direction == Direction::Put {
                    frame.base.copy_from_nonoverlapping(base, len);
                }
                endpoint.post_transfer(direction, to, local, remote, context)
            }
        })
    }

    unsafe fn atomic(
        &mut self,
        (peer, id): (Peer, u64),
        atomic: Atomic,
        &key: &Self::Key,
        old: Old,
    ) -> Result<Outcome> {
        // Its old value is copied out of the frame, as the bytes of a short get are.
        let purpose = Use::Transfer(peer, id, Some((old.0.as_ptr().cast(), 8)));
        self.post((peer, purpose, WINDOW), |endpoint, to, context, frame| {
            // SAFETY: the frame is free, and the slot keeps it and the context until the completion.
            unsafe { atomics::post(endpoint, (to, key), atomic, frame, context) }
        })
    }

    fn poll(&mut self, handle: &mut dyn FnMut(&[u8], &[u8]), found: &mut Vec<Completion>) -> bool {
        let (mut entries, mut active) = ([sys::fi_cq_msg_entry::default(); BATCH], false);
        if self.segment.is_some() {
            self.peers.shortage.prepare_poll();
        }
        if self.endpoint.is_open() {
            match self.endpoint.poll(&mut entries) {
                Polled::Done(count) => {
                    (entries[..count].iter())
                        .for_each(|it| self.complete(it.op_context, Ok(it.len), handle));
                    active = count > 0;
                }
                Polled::Failed(context, why) => {
                    let error = Error::Failed(format!("an operation to it failed: {why}"));
                    self.complete(context, Err(error), handle);
                    active = true;
                }
                Polled::Broken(why) => self.fail_all(&Error::Failed(why)),
            }
            match self.post_receives() {
                Ok(()) | Err(Error::Exhausted(_)) => {}
                Err(error) => self.fail_all(&error),
            }
        }
        found.append(&mut self.peers.found);
        active
    }

    fn check_peers(&mut self) {
        self.peers.check(&self.endpoint.profile);
    }

    fn descriptor(&self) -> Option<RawFd> {
        self.endpoint.descriptor
    }

    fn arm(&mut self) -> Readiness {
        let waiting =
            mem::take(&mut self.refused) || self.receives < self.endpoint.profile.receives;
        match (self.endpoint.is_open() && !waiting).then(|| self.endpoint.try_wait()) {
            Some(Some(true)) => Readiness::Armed,
            Some(Some(false)) => Readiness::Busy,
            _ => Readiness::Unarmed,
        }
    }

    fn patience(&self) -> [Duration; 2] {
        // What is in a peer's shared queue is as good as delivered.
        [GOODBYE_WAIT * u32::from(!self.endpoint.profile.is_shm()); 2]
    }

    /// libfabric cannot cancel a transfer, so this has the provider fail it.
    fn disconnect(&mut self, peer: Peer, ending: &Ending, heard: bool) -> bool {
        self.peers.poll_lifeline(peer);
        let (timeout, path) = (self.peers.timeout, self.peers.path(peer));
        let (profile, is_unwatched) = (&self.endpoint.profile, path.lifeline.is_none());
        let (is_shm, is_tcp) = (profile.is_shm(), profile.is_tcp());
        let is_overdue = *path.waited.get_or_insert_default() > timeout;
        if let (Some(ours), Some(theirs), true) =
            (self.address.socket(profile), path.cut.take(), is_tcp)
        {
            lifeline::sever(ours, theirs);
        }
        if !self.endpoint.is_open() || self.has_let_go(peer, ending, heard) {
            self.peers.give_up(peer);
            if is_shm && self.endpoint.api.version < SHM_RECOVERS {
                self.check_for_jam(peer);
            }
            return true;
        }
        if is_unwatched && is_overdue && !is_shm {
            // SAFETY: a closed endpoint is neither polled nor posted to.
            unsafe { self.endpoint.stop() };
            if !self.endpoint.is_open() {
                self.fail_all(&Error::Failed(format!(
                    "the endpoint had to be closed, since libfabric kept a transfer to rank {peer}, \
                     which is gone"
                )));
            }
        } else if is_unwatched && is_tcp && self.peers.path(peer).slots < 2 * WINDOW {
            // A message that nobody would accept shows whether the connection is still there.
            let taken = self.post_message((peer, 0), 2 * WINDOW, [&[0; HEADER], &[]]);
            self.peers.path(peer).disconnected |= taken != Ok(Outcome::Pending);
        }
        false
    }

    fn dismiss(&mut self, peer: Peer) -> bool {
        if (self.peers.paths.get(peer)).is_some_and(|path| path.slots > 0) {
            return false;
        }
        // The shm provider of libfabric 1.17 may crash in a later poll once an address is removed.
        if let Some(address) = self.peers.dismiss(peer).filter(|_| self.segment.is_none()) {
            // SAFETY: its path is gone, and held no slot.
            unsafe { self.endpoint.remove(address) };
        }
        true
    }

    fn close(&mut self) -> Closed {
        self.peers
            .paths
            .iter_mut()
            .for_each(|(_, path)| Path::unpin(path));
        if self.endpoint.profile.cross_memory {
            self.check_peers();
            self.poll(&mut |_, _| {}, &mut Vec::new());
            if let Some(peer) = self
                .slots
                .transfers()
                .find(|&peer| !self.peers.paths[peer].stopped)
            {
                return Closed::InUse(format!("rank {peer} has yet to carry out a transfer"));
            }
        }
        Closed::Released
    }

    fn stop(&mut self) {
        // Peers must hear that we left before they see the provider's connections close.
        self.peers.leave();
        if self.segment.is_none() {
            // SAFETY: from here the endpoint is only dropped.
            unsafe { self.endpoint.stop() };
        }
    }
}

impl Drop for Ofi {
    fn drop(&mut self) {
        self.stop();
        self.slots = Slots::default();
        // SAFETY: the field is not used again.
        let endpoint = unsafe { ManuallyDrop::take(&mut self.endpoint) };
        if let Some(segment) = self.segment.take() {
            segment.retire(endpoint);
        }
    }
}
