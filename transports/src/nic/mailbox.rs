//! The one registered region of each rank that carries greetings, doorbells, goodbyes and probes.
//!
//! ```text
//! mailboxes  per rank: state word, note   written by that rank's NIC
//!            and its last receipt         written by our probes
//! sink       one word                     written by doorbells, read by nobody
//! receipts   per rank: one word           written by our CPU, read by that rank's probes
//! cells      a few notes                  sources of our own greetings
//! ```
//!
//! No line is written by both a NIC and the CPU. A sender has one control message in flight per
//! peer, so its state word only moves forward. It sends each new word with a notice, which is an
//! entry in the target's completion queue. Once that has arrived it sends it again, because a
//! notice may show before its word does. Notices only say where to look, so that an idle poll reads
//! no mailbox, and stray ones do no harm.
//!
//! A receipt is the last state word that its owner acted on. A sender that has spent its notices
//! gets more only when the receipt moves, so it cannot overflow the queue of a rank that makes no
//! calls. Reading the receipt is also the probe: it fails when the peer is dead, and shows `CUT`
//! when the peer has given up on us, and `QUIET` when its last operation on us has finished too.
//!
//! A library may give a closed rank's queue ids and keys to the next one that opens. So state words
//! and receipts carry the region's stamp, a random number that is part of its owner's address.
#![allow(unsafe_code)]

use std::hash::{BuildHasher, RandomState};
use std::sync::atomic::{AtomicU64, Ordering};

use super::device::Handle;
use crate::{Peer, Region};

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

/// The longest line of any device.
const LINE: usize = 256;
/// How many greetings may be in flight at once. More would only speed up an all-to-all start.
const CELLS: usize = 32;
/// Notices that a peer may have unread. With uTofu's default queue of 131,072 entries, that
/// leaves room for 8,192 peers.
pub const NOTICES: u8 = 16;

/// Where things are in the region. It is the same on all ranks that can reach each other.
#[derive(Clone, Copy)]
pub(super) struct Layout {
    pub ranks: u32,
    /// The longest note, a multiple of 8.
    pub note: usize,
}

impl Layout {
    pub fn mailbox(self, rank: Peer) -> usize {
        rank as usize * (16 + self.note)
    }

    /// Where a probe of that rank lands.
    pub fn answer(self, rank: Peer) -> usize {
        self.mailbox(rank) + 8 + self.note
    }

    pub fn sink(self) -> usize {
        self.mailbox(self.ranks)
    }

    pub fn receipt(self, rank: Peer) -> usize {
        (self.sink() + 8).next_multiple_of(LINE) + rank as usize * 8
    }

    /// Where a note waits to be sent.
    pub fn cell(self, cell: usize) -> usize {
        self.receipt(self.ranks).next_multiple_of(LINE) + cell * self.note
    }

    pub fn len(self) -> usize {
        self.cell(CELLS)
    }
}

/// This rank's region.
pub(super) struct Mail {
    pub region: Region,
    pub layout: Layout,
    pub stamp: u64,
    pub free_cells: Vec<usize>,
    /// Peers with a control message that could not start.
    pub waiting: Vec<Peer>,
    /// The last mailbox that was read with no notice to say so.
    pub swept: Peer,
}

impl Mail {
    pub fn new(region: Region, layout: Layout) -> Self {
        let mail = Self {
            region,
            layout,
            stamp: match RandomState::new().hash_one(std::process::id()) & STAMP {
                0 => STAMP,
                stamp => stamp,
            },
            free_cells: (0..CELLS).collect(),
            waiting: Vec::new(),
            swept: 0,
        };
        for rank in 0..layout.ranks {
            let receipt = mail.word(layout.receipt(rank));
            receipt.store(mail.stamp, Ordering::Relaxed);
        }
        mail
    }

    pub fn word(&self, offset: usize) -> &AtomicU64 {
        assert!(offset.is_multiple_of(8) && offset < self.region.len);
        // SAFETY: the word is aligned and inside the region, which outlives every use of `Mail`.
        unsafe { AtomicU64::from_ptr(self.region.base.add(offset).cast()) }
    }

    /// Stops reading a peer's mailbox, and says whether it was still being read.
    pub fn close(&self, peer: Peer) -> bool {
        let receipt = self.word(self.layout.receipt(peer));
        receipt.fetch_or(CUT, Ordering::Relaxed) & CUT == 0
    }

    pub fn declare_quiet(&self, peer: Peer) {
        let receipt = self.word(self.layout.receipt(peer));
        receipt.fetch_or(QUIET, Ordering::Release);
    }

    pub fn is_closed(&self, peer: Peer) -> bool {
        self.word(self.layout.receipt(peer)).load(Ordering::Relaxed) & CUT != 0
    }
}

/// What is in flight to a peer's region.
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
}

/// What this rank has to tell one peer.
#[derive(Default)]
pub(super) struct Outbox {
    /// The key of the peer's region.
    pub remote: Handle,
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
    pub fn new(remote: Handle, stamp: u64) -> Self {
        Self {
            remote,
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
