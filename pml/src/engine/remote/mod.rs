//! Memory that peers read and write directly: the core of lanes, halo plans and windows.
//!
//! An [area](area) is local memory that devices can reach. A [bond](bond) pairs an object here
//! with one on a peer, and shows each the other's areas. An [access](access) is one put, get or
//! flush through a bond. Where the device refuses one, its bytes are [carried](carry) through the
//! ring. A [gate](gate) holds puts back until the peer asks for them.
//!
//! An area is released only when no peer can touch it any more. The engine sees to that by
//! itself, so a front never has to wait in a destructor.

mod access;
mod area;
mod bond;
mod carry;
mod gate;
pub(crate) mod order;
mod waits;

use std::collections::VecDeque;
use std::sync::atomic;

use slab::Slab;
use taglane_request::{Id, Table};
use taglane_transports::Peer;

pub(crate) use access::{Access, MOST_ACCESSES, Mark, Ticket};
pub(crate) use area::Area;
pub(crate) use bond::{Offer, Partner, Purpose};
pub(super) use carry::{ABSENT, QUERY, take_words};
pub(crate) use gate::Rows;

use super::Engine;
use super::word::Word;

/// The widest line that any device writes. Words this far apart never share one.
pub(crate) const WIDEST_LINE: usize = 256;

/// How often [`Engine::spin_on`] looks at its word: a few round trips between two cores.
const DIRECT_POLLS: u32 = 4096;

/// The areas and bonds of an engine.
#[derive(Default)]
pub(super) struct Memories {
    areas: Slab<area::Entry>,
    bonds: Table<bond::Bond>,
}

/// What is under way with one peer.
#[derive(Default)]
pub(super) struct Queues {
    /// The packets that pair bonds and refuse them, for which the ring has had no room.
    offers: VecDeque<carry::Queued>,
    /// Packets that follow every queued message, and for which shutdown does not wait.
    advisories: VecDeque<carry::Queued>,
    /// Bonds that wait for the peer's offer, and offers that wait for a bond, oldest first.
    unpaired: VecDeque<Id>,
    early: VecDeque<carry::Received>,
    /// Accesses in the order of their tickets. The first one's is `retired`.
    accesses: VecDeque<access::Entry>,
    retired: u64,
    /// The accesses whose bytes or questions have yet to be written to the ring.
    carrying: VecDeque<u64>,
    /// How many carried accesses have had no answer.
    unanswered: usize,
    answers: VecDeque<carry::Answer>,
    /// The bonds whose gates are shut.
    gated: Vec<Id>,
    /// The transport has said that nothing more lands from the peer.
    lost: bool,
}

impl Queues {
    /// Whether this rank owes the peer nothing.
    #[inline]
    pub fn is_settled(&self) -> bool {
        self.offers.is_empty() && self.accesses.is_empty() && self.answers.is_empty()
    }

    #[inline]
    pub fn has_work(&self) -> bool {
        !(self.is_settled() && self.gated.is_empty() && self.advisories.is_empty())
    }
}

impl Engine {
    /// Moves a peer's accesses on. Says whether any ended or began.
    #[inline(never)]
    pub(super) fn pump_remote(&mut self, peer: Peer) -> bool {
        let mut moved = self.open_gates(peer);
        // The peer can make nothing of a bond's packets before it has the offer.
        if self.write_offers(peer) {
            moved |= self.retire_accesses(peer);
            self.write_carried(peer);
            self.write_answers(peer);
        }
        self.write_advisories(peer);
        moved | self.retire_accesses(peer)
    }

    /// Whether every peer will learn what this rank has closed or given up, with no further call.
    pub(crate) fn has_told_peers(&self) -> bool {
        let mut links =
            (self.backlogged.iter()).filter_map(|&peer| self.links[peer as usize].as_ref());
        self.operations.is_empty()
            && links.all(|link| link.remote.is_settled() && link.remote.advisories.is_empty())
    }

    /// Makes progress if a tick is due, for a call that needs none but may be made for ever.
    #[inline]
    pub(crate) fn progress_if_due(&mut self) {
        self.keep_time();
    }

    /// Whether [`close`](Self::close) has been called.
    pub(crate) fn is_closing(&self) -> bool {
        self.closing
    }

    /// Those of a connected peer's device.
    pub(crate) fn capabilities_for(&mut self, peer: Peer) -> taglane_transports::Capabilities {
        let device = self.link(peer).device;
        self.devices[device].capabilities
    }

    /// Wakes a peer that may not be polling, after a store to its mapped memory.
    #[inline(always)]
    pub(crate) fn nudge(&mut self, peer: Peer) {
        if self.link(peer).writer.needs_doorbell() {
            self.ring(peer);
        }
    }

    /// Watches one mapped word for a few microseconds, unless something else needs this core.
    #[inline(always)]
    pub(crate) fn spin_on(&mut self, word: Word<'_>, wanted: impl Fn(u64) -> bool) -> Option<u64> {
        // A loop that always finds its word here must still serve other peers now and then.
        self.polls += 1;
        if self.polls.is_multiple_of(256) {
            self.progress();
        }
        let free = self.sleep.may_spin() && self.backlogged.is_empty();
        let polls = if free { DIRECT_POLLS } else { 1 };
        (0..polls).map(|_| word.read()).find(|&value| wanted(value))
    }
}
