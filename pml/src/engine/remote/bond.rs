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
//!
//! An end that closes before it is paired says `Withdraw` in place of `Quiet`. An offer that is
//! withdrawn, or whose communicator has been freed, is answered with `Quiet` at once, so that its
//! memory can go. A withdrawn one keeps its turn, and its partner starts closed and sends no offer.

use std::cell::Cell;

use taglane_request::Id;
use taglane_tag::{Context, Tag};
use taglane_transports::{Peer, Remote};

use super::area::Area;
use super::carry::Received;
use super::gate::Gate;
use crate::engine::device::Imported;
use crate::engine::failure::has_left;
use crate::engine::link::link_of;
use crate::engine::{Engine, Members};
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

/// What a bond is called on the wire: its context, epoch and tag, and then its purpose.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Name(pub [u64; 2]);

impl Name {
    fn new(context: Context, epoch: u16, tag: Tag, purpose: Purpose) -> Self {
        let scope = u64::from(context.get()) << 48 | u64::from(epoch) << 32;
        Self([scope | u64::from(tag.get() as u32), purpose.bits()])
    }

    pub fn context(self) -> Context {
        Context::new((self.0[0] >> 48) as u16)
    }

    fn epoch(self) -> u16 {
        (self.0[0] >> 32) as u16
    }

    pub fn tag(self) -> i32 {
        self.0[0] as i32
    }

    pub fn purpose(self) -> Purpose {
        match (self.0[1] >> 8, self.0[1] as u8) {
            (1, number) => Purpose::Sending(number),
            (2, number) => Purpose::Receiving(number),
            (3, direction) => Purpose::Neighbour(direction),
            (4, _) => Purpose::Field,
            _ => Purpose::Window,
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
    pub wanted: Name,
    pub data: Option<Area>,
    pub words: Option<Area>,
    pub partner: Option<Partner>,
    imports: [Option<Imported>; 2],
    pub gate: Gate,
    /// How many of its accesses have not retired.
    pub pending: usize,
    /// The first error of any of them.
    pub failure: Option<Error>,
    /// How many of its puts have failed with no request to tell of it.
    pub lost_puts: usize,
    /// A flush of its puts has failed, so they may not have landed.
    pub unconfirmed: bool,
    /// Its front has been given an error, so the user knows that it is broken.
    pub reported: Cell<bool>,
    /// The device has been given a put that no flush has followed.
    pub unflushed: bool,
    /// The device has denied an access, so it is not asked again.
    pub denied: bool,
    /// Its front has closed it.
    closed: bool,
    /// It has said `Quiet` or `Withdraw`, or has queued that.
    quiet: bool,
    /// The partner has said either.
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
        let named = |purpose| Name::new(context, envelope.epoch, tag, purpose);
        let wanted = named(offer.purpose.opposite());
        let bond = self.memories.bonds.insert(Bond {
            peer,
            wanted,
            data: offer.data,
            words: offer.words,
            partner: None,
            imports: [None, None],
            gate: Gate::default(),
            pending: 0,
            failure: None,
            lost_puts: 0,
            unconfirmed: false,
            reported: Cell::new(false),
            unflushed: false,
            denied: false,
            closed: false,
            quiet: false,
            heard: false,
        });
        let id = bond.map_err(Error::no_memory)?;
        for area in [offer.data, offer.words].into_iter().flatten() {
            self.hold_area(area);
        }
        let queues = &mut self.link(peer).remote;
        let early = queues.early.iter().position(|early| early.name == wanted);
        match early.and_then(|place| queues.early.remove(place)) {
            Some(received) if received.withdrawn => self.handle_quiet(id),
            Some(received) => {
                self.queue_offer(peer, id, named(offer.purpose), offer);
                self.pair(id, received);
            }
            None => {
                queues.unpaired.push_back(id);
                self.queue_offer(peer, id, named(offer.purpose), offer);
            }
        }
        self.settle();
        Ok(id)
    }

    pub(super) fn handle_offer(&mut self, peer: Peer, received: Received) {
        let is_stale = self.has_freed(received.name.context(), peer, received.name.epoch());
        let (queues, bonds) = (
            &mut link_of(&mut self.links, peer).remote,
            &self.memories.bonds,
        );
        let named = |&id: &Id| bonds.get(id).is_some_and(|b| b.wanted == received.name);
        let place = queues.unpaired.iter().position(named);
        match place.and_then(|place| queues.unpaired.remove(place)) {
            Some(id) => self.pair(id, received),
            None if is_stale => self.queue_refusal(peer, received.id),
            None => queues.early.push_back(received),
        }
    }

    pub(super) fn handle_withdrawal(&mut self, peer: Peer, theirs: u64) {
        let mut early = self.link(peer).remote.early.iter_mut();
        if let Some(received) = early.rfind(|early| early.id == theirs && !early.withdrawn) {
            (received.withdrawn, received.keys) = (true, Default::default());
            return self.queue_refusal(peer, theirs);
        }
        // This rank's offer or refusal crossed the withdrawal on its way.
        let is_its_partner = |bond: &Bond| bond.partner.is_some_and(|partner| partner.id == theirs);
        let paired = (self.memories.bonds.iter())
            .find_map(|(id, bond)| (bond.peer == peer && is_its_partner(bond)).then_some(id));
        if let Some(id) = paired {
            self.handle_quiet(id);
        }
    }

    /// Refuses the offers that wait in a context that has just been freed.
    pub(in crate::engine) fn refuse_offers(&mut self, context: Context, members: &Members) {
        for peer in members.iter() {
            let Some(link) = &mut self.links[peer as usize] else {
                continue;
            };
            let mut refused = Vec::new();
            link.remote.early.retain(|early| {
                let is_stale = early.name.context() == context;
                refused.extend((is_stale && !early.withdrawn).then_some(early.id));
                !is_stale
            });
            (refused.into_iter()).for_each(|theirs| self.queue_refusal(peer, theirs));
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
        bond.reported.set(true);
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

    /// Whether every put of a bond has been delivered, once that is known. It must follow a flush.
    pub(crate) fn delivery(&self, id: Id) -> Option<Result<()>> {
        let bond = &self.memories.bonds[id];
        match self.untold_losses(bond) {
            _ if bond.pending > 0 => None,
            0 => Some(Ok(())),
            // Whether the peer had left is known only once all that it sent has been read.
            _ => self
                .gone
                .get(&bond.peer)
                .and_then(|_| self.bond_outcome(id)),
        }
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
        let bond = &mut self.memories.bonds[id];
        bond.heard = true;
        let (peer, name) = (bond.peer, bond.wanted);
        if bond.partner.is_none() {
            (self.link(peer).remote.unpaired).retain(|&unpaired| unpaired != id);
        }
        if name.purpose() == Purpose::Window {
            self.note_closed_window(name.context(), peer, name.epoch());
        }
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
        if (closed || awaited) && !(bond.quiet || gone || self.closing) {
            bond.quiet = true;
            match bond.partner {
                Some(_) => self.queue_quiet(id),
                None if heard => {}
                None => self.queue_withdrawal(peer, id),
            }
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
            (0..self.untold_losses(&bond)).for_each(|_| self.note_undelivered(peer));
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
        queues.advisories.clear();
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

    /// How many of a bond's puts have failed without its user's knowledge.
    fn untold_losses(&self, bond: &Bond) -> usize {
        // A peer that has taken all it wanted may leave before a flush of that can be answered.
        let parted = || bond.heard || self.gone.get(&bond.peer) == Some(&has_left(bond.peer));
        match bond.reported.get() {
            true => 0,
            false => bond
                .lost_puts
                .max(usize::from(bond.unconfirmed && !parted())),
        }
    }

    /// At shutdown, counts the puts and slots that have failed unseen or are still under way.
    pub(in crate::engine) fn count_lost_puts(&mut self) {
        let mut lost = Vec::new();
        for (_, bond) in self.memories.bonds.iter() {
            lost.extend(std::iter::repeat_n(bond.peer, self.untold_losses(bond)));
        }
        for &peer in &self.connected {
            let accesses = self.links[peer as usize]
                .iter()
                .flat_map(|link| &link.remote.accesses);
            let unfinished = accesses.filter(|entry| entry.is_undelivered(&self.memories.bonds));
            lost.extend(unfinished.map(|_| peer));
        }
        lost.into_iter()
            .for_each(|peer| self.note_undelivered(peer));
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
