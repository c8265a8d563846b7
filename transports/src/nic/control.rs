//! Sends each peer's control messages, and reads the [mailboxes](super::mailbox).
#![allow(unsafe_code)]

use std::sync::atomic::{Ordering, fence};

use super::device::{Device, Update};
use super::mailbox::{
    CUT, Control, DOORBELL, LANDED_RECEIPT, LEFT, Landing, NOTE, NOTICES, QUIET, STAMP,
};
use super::slots::{self, Slot};
use super::state::{Nic, Owner, Task};
use crate::common::regions::Location;
use crate::{Error, Event, Peer, Region, Result};

/// How many mailboxes each `check_peers` reads in case a notice was lost. More would find such a
/// loss sooner in a large job, and make each check cost more than a few microseconds.
const SWEEP: usize = 256;

impl<D: Device> Nic<D> {
    pub(super) fn send_greeting(&mut self, peer: Peer, note: &[u8]) -> Result<()> {
        let (len, limit) = (note.len(), self.mail.first().layout.note);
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
        self.send_callers_mail(peer);
        Ok(())
    }

    /// As [`send_mail`](Self::send_mail), with one poll for room if the message could not start.
    pub(super) fn send_callers_mail(&mut self, peer: Peer) {
        self.send_mail(peer);
        if self.links[peer].outbox.waiting {
            self.drive();
        }
    }

    /// Starts a peer's next control message, if it has one and none is in flight.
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
        if due && !outbox.busy && !self.start_control(peer) {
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

    fn start_control(&mut self, peer: Peer) -> bool {
        let (outbox, own) = (&self.links[peer].outbox, *self.mail.first());
        if let Some(search) = outbox.search {
            return self.start_search(peer, search);
        }
        let (state, remote) = (outbox.state, outbox.remote);
        let cell = self.mail.free_cells.last().copied();
        // A sender with no notices left probes before it tells more, so that a stream of doorbells
        // cannot put off the probe that would bring it new notices.
        let probe = outbox.probe || (outbox.echo && outbox.notices == 0);
        let failed = self.links[peer].failure.is_some();
        let control = match cell {
            _ if failed || probe && state & LEFT == 0 => Control::Probe { failed },
            Some(cell) if outbox.note.is_some() => Control::Note(cell),
            None if outbox.note.is_some() => return false,
            _ if state != outbox.told => Control::Tell,
            _ if state & LEFT != 0 => return true,
            _ if outbox.echo && outbox.notices > 0 => Control::Echo,
            _ => return false,
        };
        let mut task = Task::new(peer, Owner::Mail(control));
        let offset = outbox.layout.mailbox(outbox.slot);
        if let Control::Probe { .. } = control {
            let receipt = (remote, outbox.layout.receipt(outbox.slot));
            task.transfer = Some((outbox.landing.location(LANDED_RECEIPT), receipt, 8));
            task.get = true;
        } else if let Control::Tell | Control::Echo = control {
            task.doorbell = outbox.notices > 0 || state & LEFT != 0;
            task.signal = Some(((remote, offset), state));
            if outbox.guarded {
                task.atomic = Some(Update::replacing(outbox.told));
                // Nothing orders a notice after an atomic, and a goodbye has no echo.
                task.rings_last = state & LEFT != 0;
            }
        }
        if let (Control::Note(cell), Some(note)) = (control, &outbox.note) {
            // SAFETY: the cell is inside the region, holds the longest note, and is free.
            unsafe {
                let source = own.region.base.add(own.layout.cell(cell));
                source.copy_from_nonoverlapping(note.as_ptr(), note.len());
            }
            let source = Location::new(own.region.id, own.layout.cell(cell));
            let len = note
                .len()
                .next_multiple_of(if outbox.guarded { 8 } else { 1 });
            task.transfer = Some((source, (remote, offset + 8), len));
            task.atomic = (outbox.guarded).then(|| Update::replacing(state & STAMP));
        }
        let (notify, takes_cell) = (task.doorbell, matches!(control, Control::Note(_)));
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
        match control {
            Control::Note(_) => outbox.note = None,
            Control::Tell => (outbox.told, outbox.echo) = (state, true),
            Control::Echo => outbox.echo = false,
            Control::Probe { .. } => outbox.probe = false,
            // It starts elsewhere, and leaves due whatever it is for.
            Control::Search { .. } => {}
        }
        true
    }

    /// A word that a get has brought.
    pub(super) fn landed(&self, landing: Landing, offset: usize) -> u64 {
        let Location { region: id, offset } = landing.location(offset);
        let (base, len) = (self.locals.regions[id].base, self.locals.regions[id].len);
        slots::word(&Region { id, base, len }, offset).load(Ordering::Acquire)
    }

    pub(super) fn fail_as_replaced(&mut self, peer: Peer) {
        let cause = "it has closed, and its queues are another's now";
        self.fail(peer, Error::Failed(cause.into()));
    }

    pub(super) fn handle_control(&mut self, peer: Peer, control: Control, failed: bool) {
        let receipt = self.landed(self.links[peer].outbox.landing, LANDED_RECEIPT);
        let outbox = &mut self.links[peer].outbox;
        outbox.busy = false;
        if let Control::Note(cell) = control {
            self.mail.free_cells.push(cell);
        }
        if let Control::Search { failed: is_last } = control {
            match failed {
                true => self.links[peer].quiet |= is_last,
                false => self.advance_search(peer),
            }
        } else if let (Control::Tell | Control::Echo, false) = (control, failed) {
            if outbox.guarded && outbox.fetched & STAMP != outbox.state & STAMP {
                self.fail_as_replaced(peer);
            }
        } else if let Control::Probe { failed: true } = control {
            let replaced = receipt & STAMP != outbox.state & STAMP;
            self.links[peer].quiet |= failed || replaced || receipt & QUIET != 0;
        } else if let (Control::Probe { .. }, false) = (control, failed) {
            if std::mem::replace(&mut outbox.receipt, receipt) != receipt {
                outbox.notices = NOTICES;
            }
            // With no notices left, the peer has unread ones that will lead it to the new word.
            outbox.echo &= outbox.notices > 0 && receipt != outbox.told;
            if receipt & STAMP != outbox.state & STAMP {
                self.fail_as_replaced(peer);
            } else if receipt & CUT != 0 {
                let cause = "it gave up on this rank after an error";
                self.fail(peer, Error::Failed(cause.into()));
            }
        }
        self.send_mail(peer);
    }

    /// Reports whatever is new in one mailbox.
    pub(super) fn read_mailbox(&mut self, peer: Peer) {
        let slot = match self.links.get_mut(peer) {
            Some(link) => {
                link.slot = link.slot.or_else(|| self.mail.find(peer));
                link.slot
            }
            None => self.mail.find(peer),
        };
        let Some(Slot { table, index }) = slot else {
            return;
        };
        let table = self.mail.slots.tables[table];
        let (layout, mailbox) = (table.layout, table.layout.mailbox(index));
        let receipt = table.word(layout.receipt(index));
        loop {
            let old = receipt.load(Ordering::Relaxed);
            // Acquire pairs with the device's ordering of the word after the note.
            let new = table.word(mailbox).load(Ordering::Acquire) & !(CUT | QUIET);
            if new == old || old & CUT != 0 || new & STAMP != self.mail.slots.stamp {
                return;
            }
            receipt.store(new, Ordering::Relaxed);
            // This rank stores the receipt and then loads the mailbox again, while the sender puts
            // a newer word and then probes the receipt. With the fence, either its probe sees this
            // receipt or the next round of this loop sees its word, so no word goes unread.
            fence(Ordering::SeqCst);
            if old & NOTE == 0 && new & NOTE != 0 {
                let len = (new & NOTE) as usize - 1;
                if len > layout.note {
                    let cause = format!("it sent a greeting of {len} bytes, which is too long");
                    return self.cut(peer, Error::Failed(cause));
                }
                let words = (1..=len.div_ceil(8)).map(|i| mailbox + 8 * i);
                let bytes = words.flat_map(|at| {
                    let word = table.word(at).load(Ordering::Relaxed);
                    word.to_ne_bytes()
                });
                let note = bytes.take(len).collect();
                self.events.push(Event::Greeting(peer, note));
            }
            if new / DOORBELL != old / DOORBELL {
                self.events.push(Event::Doorbell(peer));
            }
            if new & LEFT != 0 {
                return self.cut(peer, Error::Left);
            }
        }
    }

    /// Reads the mailboxes of ranks `first`, `first + step` and so on, or all if those are fewer.
    pub(super) fn read_mailboxes(&mut self, first: Peer, step: usize) {
        let ranks = (first..self.mail.first().layout.ranks).step_by(step);
        match self.mail.slots.len() {
            slots if slots < ranks.len() => self.sweep_slots(slots),
            _ => ranks.for_each(|peer| self.read_mailbox(peer)),
        }
    }

    /// Reads the next few mailboxes, whether or not a notice pointed at them.
    pub(super) fn sweep_mailboxes(&mut self) {
        self.sweep_slots(SWEEP.min(self.mail.slots.len()));
    }

    fn sweep_slots(&mut self, count: usize) {
        for _ in 0..count {
            if let Some(peer) = self.mail.slots.visit(&mut self.mail.swept) {
                self.read_mailbox(peer);
            }
        }
    }
}
