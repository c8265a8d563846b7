//! The mailboxes that carry greetings, doorbells, goodbyes and probes. Each peer that has something
//! to say has a [slot](super::slots), with a state word and a note that its NIC writes, and a
//! receipt that our CPU writes.
//!
//! A sender has one control message in flight per peer, so its state word only moves forward. It
//! sends each new word with a notice, which is an entry in the target's completion queue. Once that
//! has arrived it sends it again, because a notice may show before its word does. Notices only say
//! where to look, so that an idle poll reads no mailbox, and stray ones do no harm.
//!
//! A receipt is the last state word that its owner acted on. A sender that has spent its notices
//! gets more only when the receipt moves, so it cannot overflow the queue of a rank that makes no
//! calls. Reading the receipt is also the probe: it fails when the peer is dead, and shows `CUT`
//! when the peer has given up on us, and `QUIET` when its last operation on us has finished too. A
//! peer that is given up before it has a slot sees those once the slot that it claims is found.
//!
//! A library may give a closed rank's queue ids and keys to the next one that opens. So state words
//! and receipts carry the tables' stamp, a random number that is part of their rank's address.
//! Where slots are claimed, the heir may have given ours to another rank, or its key to other
//! memory. So there every word is written by compare-and-swap, against what this rank knows it to
//! hold: the stamp at first. Only the write behind a notice is not, and that goes to the first table.

use std::collections::HashMap;
use std::hash::{BuildHasher, RandomState};
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Instant;

use super::device::{Device, Handle};
use super::regions::Locals;
use super::slots::{CELLS, Layout, SEQUEL_BYTES, Slot, Slots, Table};
use crate::common::regions::Location;
use crate::{Peer, Result};

/// The state word's field for one more than the note's length.
pub const NOTE: u64 = 0xfff;
/// The sender has shut down.
pub const LEFT: u64 = 1 << 12;
/// In a receipt only: the mailbox is no longer read.
pub const CUT: u64 = 1 << 13;
/// In a receipt only: its owner has nothing in flight to that rank, and will post nothing more.
pub const QUIET: u64 = 1 << 14;
/// The field for the stamp, which is never zero.
pub(super) const STAMP: u64 = DOORBELL - (1 << 15);
/// The state word counts doorbells from this bit up.
pub const DOORBELL: u64 = 1 << 36;

/// Notices that a peer may have unread. With uTofu's default queue of 131,072 entries, that
/// leaves room for 8,192 peers.
pub const NOTICES: u8 = 16;

/// Where in a landing a receipt and a sequel are read to.
pub(super) const LANDED_RECEIPT: usize = 0;
pub(super) const LANDED_SEQUEL: usize = 8;
const LANDING_BYTES: usize = LANDED_SEQUEL + SEQUEL_BYTES;
/// How many landings are allocated at once.
const LANDINGS: usize = 32;

/// One link's memory for what it reads from its peer's tables. Only the NIC writes it.
#[derive(Clone, Copy, Default)]
pub(super) struct Landing {
    region: u64,
    offset: usize,
}

impl Landing {
    pub fn location(self, offset: usize) -> Location {
        Location::new(self.region, self.offset + offset)
    }
}

/// This rank's mailboxes, and what its control messages share.
pub(super) struct Mail {
    pub slots: Slots,
    /// What the receipts of ranks that have no slot yet are to show.
    owed: HashMap<Peer, u64>,
    pub free_cells: Vec<usize>,
    free_landings: Vec<Landing>,
    /// Peers with a control message that could not start.
    pub waiting: Vec<Peer>,
    /// The last mailbox that was read with no notice to say so.
    pub swept: Slot,
}

impl Mail {
    pub fn new(locals: &mut Locals, device: &mut impl Device, layout: Layout) -> Result<Self> {
        let stamp = match RandomState::new().hash_one(std::process::id()) & STAMP {
            0 => STAMP,
            stamp => stamp,
        };
        Ok(Self {
            slots: Slots::new(locals, device, layout, stamp)?,
            owed: HashMap::new(),
            free_cells: (0..CELLS).collect(),
            free_landings: Vec::new(),
            waiting: Vec::new(),
            swept: Slot::default(),
        })
    }

    /// The table that this rank's address names, and whose cells it uses.
    pub fn first(&self) -> &Table {
        &self.slots.tables[0]
    }

    pub fn landing(&mut self, locals: &mut Locals, device: &mut impl Device) -> Result<Landing> {
        if let Some(landing) = self.free_landings.pop() {
            return Ok(landing);
        }
        let region = locals.allocate(device, LANDINGS * LANDING_BYTES)?.id;
        let landing = |index| Landing {
            region,
            offset: index * LANDING_BYTES,
        };
        self.free_landings.extend((1..LANDINGS).map(landing));
        Ok(landing(0))
    }

    /// A peer's slot, if it has one. Its receipt is then up to date.
    pub fn find(&mut self, peer: Peer) -> Option<Slot> {
        let slot = self.slots.find(peer)?;
        if !self.owed.is_empty()
            && let Some(bits) = self.owed.remove(&peer)
        {
            self.receipt(slot).fetch_or(bits, Ordering::Release);
        }
        Some(slot)
    }

    fn receipt(&self, slot: Slot) -> &AtomicU64 {
        let table = &self.slots.tables[slot.table];
        table.word(table.layout.receipt(slot.index))
    }

    /// Sets a bit of a peer's receipt, and says whether that is news.
    fn show(&mut self, peer: Peer, bit: u64) -> bool {
        let old = match self.find(peer) {
            Some(slot) => self.receipt(slot).fetch_or(bit, Ordering::Release),
            None => {
                let bits = self.owed.entry(peer).or_default();
                std::mem::replace(bits, *bits | bit)
            }
        };
        old & bit == 0
    }

    /// Stops reading a peer's mailbox, and says whether it was still being read.
    pub fn close(&mut self, peer: Peer) -> bool {
        self.show(peer, CUT)
    }

    pub fn declare_quiet(&mut self, peer: Peer) {
        self.show(peer, QUIET);
    }

    fn shows(&mut self, peer: Peer, bit: u64) -> bool {
        match self.find(peer) {
            Some(slot) => self.receipt(slot).load(Ordering::Relaxed) & bit != 0,
            None => self.owed.get(&peer).is_some_and(|bits| bits & bit != 0),
        }
    }

    pub fn is_closed(&mut self, peer: Peer) -> bool {
        self.shows(peer, CUT)
    }

    pub fn is_quiet(&mut self, peer: Peer) -> bool {
        self.shows(peer, QUIET)
    }
}

/// What is in flight to a peer's tables.
#[derive(Clone, Copy)]
pub(super) enum Control {
    /// The note in this cell. The word that announces it waits until it has arrived, because the
    /// cell of a note that was abandoned is used again.
    Note(usize),
    /// A new state word.
    Tell,
    /// The same word again, for the sake of its notice.
    Echo,
    /// A read of the receipt, perhaps of a peer that has `failed`.
    Probe { failed: bool },
    /// The outbox's step towards a slot, which a probe of a peer that has `failed` needs too.
    Search { failed: bool },
}

/// The next step towards a slot in the peer's table that the outbox has the key of.
#[derive(Clone, Copy)]
pub(super) enum Search {
    /// Claim this slot, after so many candidates were taken.
    Claim { slot: u32, taken: u32 },
    /// All were taken, so read whether there is a next table.
    Look,
    /// There is none, so ask for it.
    Ask,
    /// Look again when that is due.
    Wait { since: Instant, due: Instant },
    /// There is one, so read its key. The read that said so may have passed the key too early.
    Follow,
    /// It was refused, so name this rank as one that has given up, in place of the word last `seen`.
    Resign { seen: u64 },
    /// Read whether the peer has stopped writing to this rank.
    Hear { seen: u64 },
}

/// What this rank has to tell one peer.
#[derive(Default)]
pub(super) struct Outbox {
    /// The key and layout of the peer's table that has this rank's slot, or is searched for one.
    pub remote: Handle,
    pub layout: Layout,
    /// The key of the peer's first table.
    pub first: Handle,
    /// That table's slots are claimed, so mail is written by compare-and-swap.
    pub guarded: bool,
    /// The slot counts once the search is over.
    pub slot: u32,
    pub search: Option<Search>,
    /// The word that the last compare-and-swap found.
    pub fetched: u64,
    pub landing: Landing,
    pub note: Option<Vec<u8>>,
    /// The state word as it is, as it was last sent, and as the peer last acknowledged it.
    pub state: u64,
    pub told: u64,
    pub receipt: u64,
    /// How many more notices the peer has room for.
    pub notices: u8,
    /// Which control messages are due.
    pub echo: bool,
    pub probe: bool,
    /// One is in flight, or the peer is in the list of those for which one could not start.
    pub busy: bool,
    pub waiting: bool,
}

impl Outbox {
    pub fn new(remote: Handle, layout: Layout, stamp: u64) -> Self {
        Self {
            remote,
            layout,
            first: remote,
            guarded: !layout.is_direct(),
            state: stamp,
            told: stamp,
            receipt: stamp,
            notices: NOTICES,
            ..Self::default()
        }
    }

    pub fn notify(&mut self) {
        self.state = self.state.wrapping_add(DOORBELL);
    }

    /// Adds the goodbye, and says whether that is news.
    pub fn leave(&mut self) -> bool {
        let news = self.state & LEFT == 0;
        self.state |= LEFT;
        news
    }

    pub fn is_empty(&self) -> bool {
        !self.busy && self.state == self.told
    }
}
