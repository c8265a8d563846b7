//! Greetings, doorbells, farewells and probes, through one registered region per rank.
//!
//! ```text
//! mailboxes  per rank: state word, note   written by that rank's NIC
//!            and its last receipt         written by our probes
//! sink       one word                     written by bells, read by nobody
//! receipts   per rank: one word           written by our CPU, read by that rank's probes
//! cells      a few notes                  sources of our own greetings
//! ```
//!
//! No line is written by both a NIC and the CPU. A sender has one errand in flight per peer, so its
//! state word only moves forward. It sends each new word with a notice, and once that has arrived
//! sends it again, because a notice may show before its word does. Notices only say where to look,
//! so that an idle poll reads no mailbox, and stray ones do no harm.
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
use std::sync::atomic::{AtomicU64, Ordering, fence};

use super::Nic;
use super::device::Device;
use super::tasks::{Owner, Task};
use crate::{Error, Event, Peer, Region, Remote, Result, Signal, Transfer};

/// The state word's field for one more than the note's length.
const NOTE: u64 = 0xfff;
/// The sender has shut down.
const LEFT: u64 = 1 << 12;
/// In a receipt only: the mailbox is no longer read.
const CUT: u64 = 1 << 13;
/// In a receipt only: its owner has nothing in flight to that rank, and will post nothing more.
const QUIET: u64 = 1 << 14;
/// The field for the stamp, which is never zero.
pub(super) const STAMP: u64 = RING - (1 << 15);
/// The state word counts rings from this bit up.
const RING: u64 = 1 << 36;

/// The longest line of any device.
const LINE: usize = 256;
/// How many greetings may be in flight at once; more wait their turn.
const CELLS: usize = 32;
/// Notices that a peer may have unread. With uTofu's default queue of 131,072 entries, that
/// leaves room for 8,192 peers.
const NOTICES: u8 = 16;
/// Mailboxes read per `check_peers` in case a notice was lost: a few microseconds' worth.
const SWEEP: u32 = 256;

/// Where things are in the region. It is the same on all ranks that can reach each other.
#[derive(Clone, Copy)]
pub(super) struct Layout {
    pub ranks: u32,
    /// The longest note, a multiple of 8.
    pub note: usize,
}

impl Layout {
    fn mailbox(self, rank: Peer) -> usize {
        rank as usize * (16 + self.note)
    }

    /// Where a probe of that rank lands.
    fn answer(self, rank: Peer) -> usize {
        self.mailbox(rank) + 8 + self.note
    }

    pub fn sink(self) -> usize {
        self.mailbox(self.ranks)
    }

    fn receipt(self, rank: Peer) -> usize {
        (self.sink() + 8).next_multiple_of(LINE) + rank as usize * 8
    }

    /// Where a note waits to be sent.
    fn cell(self, cell: usize) -> usize {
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
    free_cells: Vec<usize>,
    /// Peers with an errand that could not start.
    waiting: Vec<Peer>,
    swept: Peer,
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

    fn word(&self, offset: usize) -> &AtomicU64 {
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
pub(super) enum Errand {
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
pub(super) struct Outbox {
    remote: Remote,
    note: Option<Vec<u8>>,
    state: u64,
    told: u64,
    receipt: u64,
    notices: u8,
    echo: bool,
    pub probe: bool,
    busy: bool,
    waiting: bool,
}

impl Outbox {
    pub fn new(remote: Remote, stamp: u64) -> Self {
        Self {
            remote,
            note: None,
            state: stamp,
            told: stamp,
            receipt: stamp,
            notices: NOTICES,
            echo: false,
            probe: false,
            busy: false,
            waiting: false,
        }
    }

    pub fn ring(&mut self) {
        self.state = self.state.wrapping_add(RING);
    }

    /// Adds the farewell, and says whether that is news.
    pub fn leave(&mut self) -> bool {
        let news = self.state & LEFT == 0;
        self.state |= LEFT;
        news
    }

    pub fn is_empty(&self) -> bool {
        !self.busy && self.state == self.told
    }
}

impl<D: Device> Nic<D> {
    pub(super) fn send_greeting(&mut self, peer: Peer, note: &[u8]) -> Result<()> {
        let (len, limit) = (note.len(), self.mail.layout.note);
        if len > limit {
            return Err(Error::Invalid(format!(
                "a greeting of {len} bytes is longer than {limit}"
            )));
        }
        let outbox = &mut self.links.connected(peer)?.outbox;
        if outbox.state & NOTE != 0 {
            return Err(Error::Invalid("the peer was greeted already".into()));
        }
        outbox.state |= len as u64 + 1;
        outbox.note = (len > 0).then(|| note.to_vec());
        self.send_mail(peer);
        Ok(())
    }

    /// Starts a peer's next errand, if it has one and none is in flight.
    pub(super) fn send_mail(&mut self, peer: Peer) {
        // The peer may have left since the last poll.
        self.read_mailbox(peer);
        let link = &self.links[peer];
        let outbox = &link.outbox;
        let due = outbox.state != outbox.told || outbox.echo || outbox.probe;
        let due = if link.failure.is_some() {
            outbox.probe && !link.quiet
        } else {
            due
        };
        if due && !outbox.busy && !self.start_errand(peer) {
            let outbox = &mut self.links[peer].outbox;
            if !std::mem::replace(&mut outbox.waiting, true) {
                self.mail.waiting.push(peer);
            }
        }
    }

    pub(super) fn retry_mail(&mut self) {
        let count = self.mail.waiting.len();
        for position in 0..count {
            let peer = self.mail.waiting[position];
            self.links[peer].outbox.waiting = false;
            self.send_mail(peer);
        }
        self.mail.waiting.drain(..count);
    }

    fn start_errand(&mut self, peer: Peer) -> bool {
        let (outbox, layout) = (&self.links[peer].outbox, self.mail.layout);
        let (state, remote) = (outbox.state, outbox.remote);
        let cell = self.mail.free_cells.last().copied();
        // A spent sender probes before it tells more, so that ceaseless ringing cannot put off
        // the probe that would bring it new notices.
        let probe = outbox.probe || (outbox.echo && outbox.notices == 0);
        let failed = self.links[peer].failure.is_some();
        let errand = match cell {
            _ if failed || probe && state & LEFT == 0 => Errand::Probe { failed },
            Some(cell) if outbox.note.is_some() => Errand::Note(cell),
            None if outbox.note.is_some() => return false,
            _ if state != outbox.told => Errand::Tell,
            _ if state & LEFT != 0 => return true,
            _ if outbox.echo && outbox.notices > 0 => Errand::Echo,
            _ => return false,
        };
        let mut task = Task::new(peer, Owner::Mail(errand));
        let transfer = |local_offset, remote_offset, len| Transfer {
            local: self.mail.region,
            local_offset,
            remote,
            remote_offset,
            len,
        };
        let offset = layout.mailbox(self.rank);
        if let Errand::Probe { .. } = errand {
            let receipt = layout.receipt(self.rank);
            task.transfer = Some(transfer(layout.answer(peer), receipt, 8));
            task.get = true;
        } else if let Errand::Tell | Errand::Echo = errand {
            task.bell = outbox.notices > 0 || state & LEFT != 0;
            task.signal = Some(Signal {
                remote,
                offset,
                value: state,
                trailing: false,
            });
        }
        if let (Errand::Note(cell), Some(note)) = (errand, &outbox.note) {
            // SAFETY: the cell is inside the region, holds the longest note, and is free.
            unsafe {
                let source = self.mail.region.base.add(layout.cell(cell));
                source.copy_from_nonoverlapping(note.as_ptr(), note.len());
            }
            task.transfer = Some(transfer(layout.cell(cell), offset + 8, note.len()));
        }
        let (notify, takes_cell) = (task.bell, matches!(errand, Errand::Note(_)));
        // SAFETY: both regions last as long as the transport, and the cell is taken below.
        if !unsafe { self.start(task) } {
            return false;
        }
        if takes_cell {
            self.mail.free_cells.pop();
        }
        let outbox = &mut self.links[peer].outbox;
        outbox.busy = true;
        outbox.notices = outbox.notices.saturating_sub(notify.into());
        match errand {
            Errand::Note(_) => outbox.note = None,
            Errand::Tell => (outbox.told, outbox.echo) = (state, true),
            Errand::Echo => outbox.echo = false,
            Errand::Probe { .. } => outbox.probe = false,
        }
        true
    }

    pub(super) fn handle_errand(&mut self, peer: Peer, errand: Errand, failed: bool) {
        let outbox = &mut self.links[peer].outbox;
        outbox.busy = false;
        if let Errand::Note(cell) = errand {
            self.mail.free_cells.push(cell);
        }
        let receipt = self.mail.word(self.mail.layout.answer(peer));
        let receipt = receipt.load(Ordering::Acquire);
        if let Errand::Probe { failed: true } = errand {
            let replaced = receipt & STAMP != outbox.state & STAMP;
            self.links[peer].quiet |= failed || replaced || receipt & QUIET != 0;
        } else if let (Errand::Probe { .. }, false) = (errand, failed) {
            if std::mem::replace(&mut outbox.receipt, receipt) != receipt {
                outbox.notices = NOTICES;
            }
            // With no notices left, the peer has unread ones that will lead it to the new word.
            outbox.echo &= outbox.notices > 0 && receipt != outbox.told;
            if receipt & STAMP != outbox.state & STAMP {
                let cause = "it has closed, and its queues are another's now";
                self.fail(peer, Error::Failed(cause.into()));
            } else if receipt & CUT != 0 {
                let cause = "it gave up on this rank after an error";
                self.fail(peer, Error::Failed(cause.into()));
            }
        }
        self.send_mail(peer);
    }

    /// Reports whatever is new in one mailbox.
    pub(super) fn read_mailbox(&mut self, peer: Peer) {
        let layout = self.mail.layout;
        loop {
            let receipt = self.mail.word(layout.receipt(peer));
            let old = receipt.load(Ordering::Relaxed);
            // Acquire pairs with the device's ordering of the word after the note.
            let new = self.mail.word(layout.mailbox(peer)).load(Ordering::Acquire) & !(CUT | QUIET);
            if new == old || old & CUT != 0 || new & STAMP != self.mail.stamp {
                return;
            }
            receipt.store(new, Ordering::Relaxed);
            // Either the sender's probe sees this receipt, or the next turn sees its newer word.
            fence(Ordering::SeqCst);
            if old & NOTE == 0 && new & NOTE != 0 {
                let len = (new & NOTE) as usize - 1;
                if len > layout.note {
                    let cause = format!("it sent a greeting of {len} bytes, which is too long");
                    return self.cut(peer, Error::Failed(cause));
                }
                let words = (1..=len.div_ceil(8)).map(|i| layout.mailbox(peer) + 8 * i);
                let bytes = words.flat_map(|at| {
                    let word = self.mail.word(at).load(Ordering::Relaxed);
                    word.to_ne_bytes()
                });
                let note = bytes.take(len).collect();
                self.events.push(Event::Greeting(peer, note));
            }
            if new / RING != old / RING {
                self.events.push(Event::Doorbell(peer));
            }
            if new & LEFT != 0 {
                return self.cut(peer, Error::Left);
            }
        }
    }

    /// Reads the next few mailboxes, whether or not a notice pointed at them.
    pub(super) fn sweep_mailboxes(&mut self) {
        let ranks = self.mail.layout.ranks;
        for _ in 0..SWEEP.min(ranks) {
            self.mail.swept = (self.mail.swept + 1) % ranks;
            self.read_mailbox(self.mail.swept);
        }
    }
}
