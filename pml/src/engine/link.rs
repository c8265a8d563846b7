//! The state of one connected pair, and how a pair connects on first use.
#![allow(unsafe_code)]

use std::collections::VecDeque;

use taglane_request::Id;
use taglane_transports::{Peer, Region, Remote};

use super::counters::Traffic;
use super::inbound::Incoming;
use super::outbound::{Batch, Control};
use super::ring::{Reader, Writer};
use super::{Engine, address, endpoint};
use crate::{Error, Result};

/// The greeting of a rank that could not make an inbox.
const NO_INBOX: &[u8] = b"no inbox";

pub(super) struct Link {
    pub reader: Reader,
    pub writer: Writer,
    /// The longest message that may go straight into the peer's ring with no request, plus one.
    /// Zero when none may: the ring is not mapped, or earlier sends are queued.
    pub direct_below: usize,
    /// Receives may take the short ways: the peer is there, and nothing is closing or traced.
    pub express: bool,
    pub traffic: Traffic,
    pub gone: bool,
    /// This rank has begun to shut down, so no new message may go straight into the ring.
    pub closing: bool,
    /// A read of the peer's private memory was denied, so none is tried to help a copy along.
    pub unreadable: bool,
    /// Every message must take the general path, which records it.
    pub traced: bool,
    /// Sends whose first packet or last eager piece is not written yet, oldest first.
    pub sends: taglane_tag::Queue<Id>,
    /// How much of the first of `sends` is written, once its first packet is.
    pub sending: Option<usize>,
    /// Handshakes whose data is being written to the ring.
    pub streams: VecDeque<Id>,
    /// Short packets that may overtake messages.
    pub controls: VecDeque<Control>,
    /// The eager message that is arriving in pieces.
    pub incoming: Option<Incoming>,
    pub eager_limit: usize,
    /// The longest message that goes in one packet.
    pub whole_limit: usize,
    pub device: usize,
    /// Whether the peer is in `Engine::active`.
    pub active: bool,
    /// Whether the peer is in `Engine::backlogged`.
    pub backlogged: bool,
    /// The reader's position at the last sweep, and for how many sweeps it has stood there.
    pub quiet: (u32, u8),
    /// The writer's position when the peer was last flagged as having mail.
    pub flagged_at: u32,
    pub staged: Staged,
    pub remote: super::remote::Queues,
}

/// What a link has only when its peer's inbox is not mapped.
#[derive(Default)]
pub(super) struct Staged {
    /// The twin of the peer's data ring.
    pub staging: Option<Region>,
    /// The peer's inbox, once its greeting has come.
    pub inbox: Option<Remote>,
    /// The last send that the open batch completes. It leads to the others.
    pub batched: Option<Id>,
    /// The batches whose sends have not completed, oldest first.
    pub flying: VecDeque<Batch>,
    /// Why a batch failed, after which no later one can be read.
    pub lost: Option<Error>,
    /// The poll after which sends last went out one by one, and how many did.
    pub burst: (u64, u8),
    /// Operations that the device had no room for, oldest first.
    pub stalled: VecDeque<usize>,
    /// The writer's position at the last tick, and for how many ticks it has stood there.
    pub quiet: (u32, u8),
    /// This rank has promised to ring before it sends again.
    pub dozing: bool,
    /// The reader's position just after the peer made that promise.
    pub peer_dozed_at: Option<u32>,
    /// An operation failed. The peer is given up at the next tick, once its data has been read.
    pub broken: Option<Error>,
    pub said_goodbye: bool,
    /// A batch has left, so the connection is up and later ones need no call by the peer.
    pub established: bool,
    /// What the copies of sends that were started before then have cost, in bytes.
    pub copied: usize,
    /// A blocking send has given the peer time to connect.
    pub awaited: bool,
}

impl Link {
    /// Recomputes `express` and `direct_below` after a change to what they depend on.
    #[inline]
    pub fn update_direct(&mut self) {
        self.express = !(self.gone | self.closing | self.traced);
        let direct = self.express && self.writer.is_direct() && self.sends.is_empty();
        self.direct_below = if direct { self.whole_limit + 1 } else { 0 };
    }

    pub fn has_backlog(&self) -> bool {
        !(self.sends.is_empty()
            && self.streams.is_empty()
            && self.controls.is_empty()
            && self.staged.stalled.is_empty())
            || self.remote.has_work()
    }
}

/// The link to a peer that is known to have one. It borrows only the table of links.
#[inline(always)]
pub(super) fn link_of(links: &mut [Option<Box<Link>>], peer: Peer) -> &mut Link {
    links[peer as usize].as_mut().expect("the peer has a link")
}

impl Engine {
    #[inline(always)]
    pub(super) fn link(&mut self, peer: Peer) -> &mut Link {
        link_of(&mut self.links, peer)
    }

    /// Makes sure that a peer has a link and is not known to be gone.
    #[inline(always)]
    pub(crate) fn connect(&mut self, peer: Peer) -> Result<()> {
        match &self.links[peer as usize] {
            Some(link) if !link.gone => Ok(()),
            _ => self.connect_first(peer),
        }
    }

    #[cold]
    fn connect_first(&mut self, peer: Peer) -> Result<()> {
        if let Some(why) = self.gone.get(&peer) {
            return Err(why.clone());
        }
        let index = self.dial(peer)?;
        let link = self.make_link(peer, index).map_err(|cause| {
            // A transport connects once, so this peer cannot be tried again.
            let error = self.devices[index].error(peer, cause);
            self.fail_peer(peer, error.clone());
            error
        })?;
        self.devices[index].used = true;
        self.links[peer as usize] = Some(link);
        self.connected.push(peer);
        self.activate(peer);
        Ok(())
    }

    /// Chooses the device for a peer, and connects it.
    fn dial(&mut self, peer: Peer) -> Result<usize> {
        let bytes = match peer == self.rank {
            true => self.devices[0].transport.address(),
            false => self.directory.address(peer)?,
        };
        let (index, address) = match peer == self.rank {
            true => (0, &bytes[..]),
            false => self.route(peer, &bytes)?,
        };
        let device = &mut self.devices[index];
        match device.transport.connect(peer, address) {
            Ok(()) => Ok(index),
            Err(cause) => Err(device.error(peer, cause)),
        }
    }

    fn route<'a>(&mut self, peer: Peer, address: &'a [u8]) -> Result<(usize, &'a [u8])> {
        let theirs = address::decode(peer, self.geometry.data_bytes(), address)?;
        endpoint::choose(&mut self.devices, self.rank, peer, &theirs).map_err(|mut tried| {
            tried.extend(self.unavailable.iter().cloned());
            if tried.is_empty() {
                tried.push("no transport is open".into());
            }
            let tried = tried.join("; ");
            Error::Unreachable { rank: peer, tried }
        })
    }

    /// Lets the transport of a peer report its death before any message has passed.
    pub fn watch(&mut self, peer: u32) -> Result<()> {
        if peer != self.rank {
            let address = self.directory.address(peer)?;
            self.route(peer, &address)?;
        }
        Ok(())
    }

    fn make_link(&mut self, peer: Peer, index: usize) -> taglane_transports::Result<Box<Link>> {
        let (geometry, device) = (self.geometry, &mut self.devices[index]);
        let mut staged = Staged::default();
        let (own, theirs) = match device.transport.inboxes(peer)? {
            Some((own, theirs)) => (own, theirs.mapped),
            None => {
                self.key.clear();
                let mut prepare = || {
                    let own = device.transport.allocate(geometry.inbox_bytes())?;
                    staged.staging = Some(device.transport.allocate(geometry.data_bytes())?);
                    device.transport.export(own, &mut self.key).map(|()| own)
                };
                let own = prepare();
                // The peer is greeted in any case, or it would wait for ever.
                let note = if own.is_ok() { &self.key[..] } else { NO_INBOX };
                let greeted = device.transport.greet(peer, note);
                (own.and_then(|own| greeted.map(|()| own))?, None)
            }
        };
        // SAFETY: inboxes have the geometry's length, and last as long as the transport, which
        // the engine keeps for life.
        let (reader, writer) = unsafe {
            let mut writer = Writer::new(geometry, own.base);
            if let Some(theirs) = theirs {
                writer.open_mapped(theirs.as_ptr());
            }
            (Reader::new(geometry, own.base), writer)
        };
        let eager_limit = self.settings.eager_limit;
        let eager_limit = eager_limit.unwrap_or(device.capabilities.eager_limit);
        let whole_limit = super::outbound::whole_limit(geometry, writer.is_mapped());
        let mut link = Box::new(Link {
            flagged_at: writer.position(),
            reader,
            writer,
            direct_below: 0,
            express: false,
            traffic: Traffic::default(),
            gone: false,
            closing: self.closing,
            unreadable: false,
            traced: self.trace.is_some(),
            sends: Default::default(),
            sending: None,
            streams: VecDeque::new(),
            controls: VecDeque::new(),
            incoming: None,
            eager_limit,
            whole_limit: whole_limit.min(eager_limit),
            device: index,
            active: false,
            backlogged: false,
            quiet: (0, 0),
            staged,
            remote: Default::default(),
        });
        link.update_direct();
        Ok(link)
    }

    /// Takes in the key of a peer's inbox, which opens the way to it.
    #[cold]
    pub(super) fn handle_greeting(&mut self, peer: Peer, key: &[u8]) {
        if !self.accept(peer) {
            return;
        }
        if key == NO_INBOX {
            let cause = "it could not connect, for want of memory or registrations".into();
            return self.fail_peer(peer, Error::PeerGone { rank: peer, cause });
        }
        let link = link_of(&mut self.links, peer);
        let (Some(staging), None) = (link.staged.staging, link.staged.inbox) else {
            return self.abandon(peer, "it greeted twice");
        };
        let device = &mut self.devices[link.device];
        match device.transport.import(peer, key) {
            Ok(inbox) if inbox.len >= self.geometry.inbox_bytes() => {
                link.staged.inbox = Some(inbox);
                // SAFETY: the staging region has the data ring's length and is never released.
                unsafe { link.writer.open_staged(staging.base) };
                self.return_credit(peer);
            }
            Ok(_) => self.abandon(peer, "its inbox is too small"),
            Err(cause) => {
                let error = device.error(peer, cause);
                self.fail_peer(peer, error);
            }
        }
    }

    /// Connects to a peer that has called first. False if that cannot be done.
    pub(super) fn accept(&mut self, peer: Peer) -> bool {
        if peer >= self.size() {
            return false;
        }
        // Its messages can never be read, so receives from it must fail rather than wait.
        let connected = self.connect(peer);
        connected
            .map_err(|error| self.fail_peer(peer, error))
            .is_ok()
    }
}
