//! Sends each peer's control messages, and reads the [mailboxes](super::mailbox).
#![allow(unsafe_code)]

use std::sync::atomic::{Ordering, fence};

use super::device::Device;
use super::mailbox::{CUT, Control, DOORBELL, LEFT, NOTE, NOTICES, QUIET, STAMP};
use super::state::{Nic, Owner, Task};
use crate::common::regions::Location;
use crate::{Error, Event, Peer, Result};

/// How many mailboxes each `check_peers` reads in case a notice was lost. More would find such a
/// loss sooner in a large job, and make each check cost more than a few microseconds.
const SWEEP: u32 = 256;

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
        let (outbox, layout) = (&self.links[peer].outbox, self.mail.layout);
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
        let transfer =
            |local, at, len| (Location::new(self.mail.region.id, local), (remote, at), len);
        let offset = layout.mailbox(self.rank);
        if let Control::Probe { .. } = control {
            let receipt = layout.receipt(self.rank);
            task.transfer = Some(transfer(layout.answer(peer), receipt, 8));
            task.get = true;
        } else if let Control::Tell | Control::Echo = control {
            task.doorbell = outbox.notices > 0 || state & LEFT != 0;
            task.signal = Some(((remote, offset), state));
        }
        if let (Control::Note(cell), Some(note)) = (control, &outbox.note) {
            // SAFETY: the cell is inside the region, holds the longest note, and is free.
            unsafe {
                let source = self.mail.region.base.add(layout.cell(cell));
                source.copy_from_nonoverlapping(note.as_ptr(), note.len());
            }
            task.transfer = Some(transfer(layout.cell(cell), offset + 8, note.len()));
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
        }
        true
    }

    pub(super) fn handle_control(&mut self, peer: Peer, control: Control, failed: bool) {
        let outbox = &mut self.links[peer].outbox;
        outbox.busy = false;
        if let Control::Note(cell) = control {
            self.mail.free_cells.push(cell);
        }
        let receipt = self.mail.word(self.mail.layout.answer(peer));
        let receipt = receipt.load(Ordering::Acquire);
        if let Control::Probe { failed: true } = control {
            let replaced = receipt & STAMP != outbox.state & STAMP;
            self.links[peer].quiet |= failed || replaced || receipt & QUIET != 0;
        } else if let (Control::Probe { .. }, false) = (control, failed) {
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
                let words = (1..=len.div_ceil(8)).map(|i| layout.mailbox(peer) + 8 * i);
                let bytes = words.flat_map(|at| {
                    let word = self.mail.word(at).load(Ordering::Relaxed);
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

    /// Reads the next few mailboxes, whether or not a notice pointed at them.
    pub(super) fn sweep_mailboxes(&mut self) {
        let ranks = self.mail.layout.ranks;
        for _ in 0..SWEEP.min(ranks) {
            self.mail.swept = (self.mail.swept + 1) % ranks;
            self.read_mailbox(self.mail.swept);
        }
    }
}
