//! Pairing an object with its partner on a peer, and parting from it.
//!
//! ```text
//! opening   Offer(name, terms, keys) ->   <- Offer(name, terms, keys)
//! closing   flush, Quiet ->               <- flush, Quiet
//! ```
//!
//! Neither end waits to send its offer, so bonds may be opened in any order. Those of one name
//! pair oldest first. `Quiet` promises that the sender's accesses have all ended and that none
//! follows. An end whose partner shows it the caller's memory answers `Quiet` by itself, because
//! that caller is waiting. Any other keeps the mappings, which it may have lent, until it closes.

use taglane_request::Id;
use taglane_tag::{Context, Tag};
use taglane_transports::{Peer, Remote};

use super::access::Ticket;
use super::area::Area;
use super::carry::Received;
use super::gate::Gate;
use crate::engine::Engine;
use crate::engine::device::Imported;
use crate::engine::failure::has_left;
use crate::engine::link::link_of;
use crate::{Error, Result};

/// What a bond is for. Its two ends give the same purpose, or opposite ones where there are two.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Purpose {
    /// The ends of a lane. The number is zero for the user's, and else a halo plan's direction.
    Sending(u8),
    Receiving(u8),
    /// A halo plan's neighbour in one of eight directions. Opposite ones differ in the last bit.
    Neighbour(u8),
    Field,
    Window,
}

impl Purpose {
    fn bits(self) -> u64 {
        match self {
            Self::Sending(number) => 0x100 | u64::from(number),
            Self::Receiving(number) => 0x200 | u64::from(number),
            Self::Neighbour(direction) => 0x300 | u64::from(direction),
            Self::Field => 0x400,
            Self::Window => 0x500,
        }
    }

    fn opposite(self) -> Self {
        match self {
            Self::Sending(number) => Self::Receiving(number),
            Self::Receiving(number) => Self::Sending(number),
            Self::Neighbour(direction) => Self::Neighbour(direction ^ 1),
            same => same,
        }
    }
}

/// What the two ends of a bond tell each other about themselves.
pub(crate) type Terms = [u64; 12];

/// One end of a bond, as its front describes it.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Offer<'a> {
    pub purpose: Purpose,
    /// Up to twelve words. The partner sees them followed by zeros.
    pub terms: &'a [u64],
    /// What the partner's puts and gets reach.
    pub data: Option<Area>,
    /// What its signals reach. It must be allocated for this peer, and may be `data`.
    pub words: Option<Area>,
}

/// The other end of a bond. All of it came from the peer, and is unchecked.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Partner {
    pub terms: Terms,
    /// Whether its data is its caller's memory.
    pub foreign: bool,
    pub data: Reach,
    pub words: Reach,
    pub(super) id: u64,
}

/// One of a partner's areas.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Reach {
    pub len: usize,
    /// At least `len` bytes, good until the bond is closed. With `None` bytes must be carried.
    pub(super) remote: Option<Remote>,
}

impl Reach {
    /// Where it is in this process, if it is mapped.
    #[inline]
    pub fn mapped(&self) -> Option<*mut u8> {
        Some(self.remote?.mapped?.as_ptr())
    }
}

pub(super) struct Bond {
    pub peer: Peer,
    /// The name that the partner's offer will have.
    wanted: [u64; 2],
    pub data: Option<Area>,
    pub words: Option<Area>,
    pub partner: Option<Partner>,
    imports: [Option<Imported>; 2],
    pub gate: Gate,
    /// How many of its accesses have not retired.
    pub pending: usize,
    /// The first error of any of them.
    pub failure: Option<Error>,
    /// The device has been given a put that no flush has followed.
    pub unflushed: bool,
    /// The device has denied an access, so it is not asked again.
    pub denied: bool,
    /// Its front has closed it.
    closed: bool,
    /// The access that says `Quiet`.
    quiet: Option<Ticket>,
    /// The partner has said it.
    heard: bool,
}

impl Engine {
    /// Opens a bond with a rank of a context. It pairs during later calls.
    pub(crate) fn open_bond(
        &mut self,
        context: Context,
        rank: u32,
        tag: Tag,
        offer: Offer<'_>,
    ) -> Result<Id> {
        if self.closing {
            return Err(Error::Closed);
        }
        let Some((peer, envelope)) = self.address_to(context, rank, tag) else {
            let size = self.members(context).size();
            return Err(Error::NoSuchRank { rank, size });
        };
        self.connect(peer)?;
        let scope = u64::from(context.get()) << 48
            | u64::from(envelope.epoch) << 32
            | u64::from(tag.get() as u32);
        let bond = self.memories.bonds.insert(Bond {
            peer,
            wanted: [scope, offer.purpose.opposite().bits()],
            data: offer.data,
            words: offer.words,
            partner: None,
            imports: [None, None],
            gate: Gate::default(),
            pending: 0,
            failure: None,
            unflushed: false,
            denied: false,
            closed: false,
            quiet: None,
            heard: false,
        });
        let id = bond.map_err(Error::no_memory)?;
        for area in [offer.data, offer.words].into_iter().flatten() {
            self.hold_area(area);
        }
        self.queue_offer(peer, id, [scope, offer.purpose.bits()], offer);
        let wanted = self.memories.bonds[id].wanted;
        let queues = &mut self.link(peer).remote;
        let early = queues.early.iter().position(|early| early.name == wanted);
        match early.and_then(|place| queues.early.remove(place)) {
            Some(received) => self.pair(id, received),
            None => queues.unpaired.push_back(id),
        }
        self.settle();
        Ok(id)
    }

    pub(super) fn handle_offer(&mut self, peer: Peer, received: Received) {
        let (queues, bonds) = (
            &mut link_of(&mut self.links, peer).remote,
            &self.memories.bonds,
        );
        let named = |&id: &Id| bonds.get(id).is_some_and(|b| b.wanted == received.name);
        let place = queues.unpaired.iter().position(named);
        match place.and_then(|place| queues.unpaired.remove(place)) {
            Some(id) => self.pair(id, received),
            None => queues.early.push_back(received),
        }
    }

    fn pair(&mut self, id: Id, received: Received) {
        let bond = &mut self.memories.bonds[id];
        let device = &mut self.devices[link_of(&mut self.links, bond.peer).device];
        let Received { keys, lens, .. } = received;
        bond.imports = [0, 1].map(|which| device.import(bond.peer, &keys[which], lens[which]));
        let reach = |which: usize| Reach {
            len: lens[which],
            remote: bond.imports[which].as_ref().map(Imported::remote),
        };
        bond.partner = Some(Partner {
            terms: received.terms,
            foreign: received.foreign,
            data: reach(0),
            words: reach(usize::from(!received.one_area)),
            id: received.id,
        });
        self.review_bond(id);
    }

    /// The other end of a bond once its offer has come, or why it never will.
    pub(crate) fn partner(&self, id: Id) -> Option<Result<Partner>> {
        match self.memories.bonds[id].partner {
            Some(partner) => Some(Ok(partner)),
            None => self.check_bond(id).err().map(Err),
        }
    }

    /// An error if nothing more can be sent through a bond, and nothing more will come.
    #[inline(always)]
    pub(crate) fn check_bond(&self, id: Id) -> Result<()> {
        let bond = &self.memories.bonds[id];
        let link = self.links[bond.peer as usize].as_deref();
        match bond.heard || self.closing || link.is_none_or(|link| link.gone) {
            true => Err(self.why_broken(bond)),
            false => Ok(()),
        }
    }

    #[cold]
    fn why_broken(&self, bond: &Bond) -> Error {
        match self.gone.get(&bond.peer) {
            _ if self.closing => Error::Closed,
            Some(error) if !bond.heard => error.clone(),
            _ => Error::PeerClosed { rank: bond.peer },
        }
    }

    /// Gives up on a bond's peer, which has broken the protocol of its front.
    #[cold]
    pub(crate) fn reject_partner(&mut self, id: Id, why: &str) -> Error {
        let peer = self.memories.bonds[id].peer;
        self.abandon(peer, why);
        self.gone[&peer].clone()
    }

    /// Ends a bond for its front, which must not use it or its mappings again. The peer is told
    /// after the bond's accesses have ended.
    pub(crate) fn close_bond(&mut self, id: Id) {
        if self.is_forked() {
            return;
        }
        self.memories.bonds[id].closed = true;
        self.review_bond(id);
        self.settle();
    }

    /// Whether a closed bond has nothing left to do but wait for its partner, and if so whether
    /// its peer has failed.
    pub(crate) fn parting(&self, id: Id, peer: Peer) -> Option<Result<()>> {
        let failure = self.gone.get(&peer).filter(|&why| *why != has_left(peer));
        let bond = self.memories.bonds.get(id);
        let busy = bond.is_some_and(|bond| bond.pending > 0) || self.has_operations(peer);
        (!busy).then(|| failure.cloned().map_or(Ok(()), Err))
    }

    pub(super) fn handle_quiet(&mut self, id: Id) {
        self.memories.bonds[id].heard = true;
        self.review_bond(id);
    }

    /// Takes whichever steps of closing have become due.
    pub(super) fn review_bond(&mut self, id: Id) {
        let bond = &mut self.memories.bonds[id];
        let (peer, closed, heard) = (bond.peer, bond.closed, bond.heard);
        let link = link_of(&mut self.links, peer);
        let (gone, lost) = (link.gone, link.remote.lost);
        let awaited = heard && bond.partner.is_some_and(|partner| partner.foreign);
        if closed || heard {
            link.remote.gated.retain(|&gated| gated != id);
        }
        let speaks = bond.partner.is_some() && !gone && !self.closing;
        if (closed || awaited) && bond.quiet.is_none() && speaks {
            self.memories.bonds[id].quiet = Some(self.queue_quiet(id));
        }
        let bond = &self.memories.bonds[id];
        if !closed || bond.pending > 0 {
            return;
        }
        // A goodbye follows the end of every access. Only mapped slots may still be lent after it.
        let left = bond.data.is_some_and(|area| area.foreign)
            && self.gone.get(&peer) == Some(&has_left(peer));
        if (heard || lost || left)
            && let Some(bond) = self.memories.bonds.remove(id)
        {
            let device = self.link(peer).device;
            for imported in bond.imports.into_iter().flatten() {
                self.devices[device].unimport(imported);
            }
            for area in [bond.data, bond.words].into_iter().flatten() {
                self.drop_area(area);
            }
        }
    }

    /// Ends what waits for a peer that is gone. With `lost`, nothing more lands from it either.
    #[cold]
    pub(in crate::engine) fn fail_bonds(&mut self, peer: Peer, lost: bool) {
        let Some(link) = &mut self.links[peer as usize] else {
            return;
        };
        let queues = &mut link.remote;
        queues.lost |= lost;
        queues.offers.clear();
        queues.answers.clear();
        queues.gated.clear();
        self.fail_carried(peer);
        let bonds = self.memories.bonds.iter();
        let ids = bonds
            .filter(|(_, bond)| bond.peer == peer)
            .map(|(id, _)| id);
        for id in ids.collect::<Vec<_>>() {
            self.review_bond(id);
        }
    }

    /// Makes every put land before the engine says goodbye.
    pub(in crate::engine) fn flush_bonds(&mut self) {
        let bonds = self.memories.bonds.iter();
        let ids = bonds.filter(|(_, bond)| bond.unflushed || bond.pending > 0);
        for id in ids.map(|(id, _)| id).collect::<Vec<_>>() {
            self.queue_flush(id);
        }
        for link in self.links.iter_mut().flatten() {
            link.remote.gated.clear();
        }
    }
}
