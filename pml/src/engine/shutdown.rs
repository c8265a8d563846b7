//! Shutting down: deliver what is queued, say goodbye, and return whatever peers do.

use std::time::{Duration, Instant};

use taglane_transports::{Closed, Peer};

use super::operation::{Owner, Work};
use super::outbound::Control;
use super::wire::Verdict;
use super::{Engine, Idle};
use crate::{Error, Result};

/// What failed to reach its peer with nobody told, which `close` reports.
#[derive(Debug, Default)]
pub(super) struct Undelivered {
    count: usize,
    /// The peer of the last.
    rank: Peer,
}

impl Undelivered {
    #[cold]
    pub fn add(&mut self, peer: Peer) {
        (self.count, self.rank) = (self.count + 1, peer);
    }
}

impl Engine {
    /// Fails posted receives, refuses further messages, and waits until this rank's own sends
    /// are delivered, or until nothing has moved for the `linger` setting. Sends that are left
    /// stay active, so their buffers must outlive the engine. Calling it again does nothing.
    pub fn close(&mut self) -> Result<()> {
        if self.closing || self.is_forked() {
            return Ok(());
        }
        self.closing = true;
        for id in self.posted.drain_where(|_, _| true) {
            self.fail(id, Error::Closed);
        }
        self.report_unreceived();
        self.discard_messages(|_| true, Verdict::Refused);
        let claimed: Vec<_> = self.claimed.iter().map(|(id, _)| id).collect();
        for id in claimed {
            self.unclaim_message(super::MessageId(id), Default::default());
        }
        self.flush_bonds();
        for link in self.links.iter_mut().flatten() {
            link.closing = true;
            link.update_direct();
        }
        self.linger();
        self.count_lost_puts();
        self.flush_trace();
        self.disturb();
        if self.settings.stats {
            crate::error::print(&self.counters().report(self.rank));
        }
        for (_, request) in self.requests.iter() {
            if request.is_owed() || request.rare.as_ref().is_some_and(|r| r.unreported.take()) {
                self.undelivered.add(request.peer);
            }
        }
        match std::mem::take(&mut self.undelivered) {
            Undelivered { count: 0, .. } => Ok(()),
            Undelivered { count, rank } => Err(Error::Undelivered { count, rank }),
        }
    }

    /// Counts a message, slot or put that will never reach `peer`, and whose starter was not told.
    pub(super) fn note_undelivered(&mut self, peer: Peer) {
        self.undelivered.add(peer);
    }

    /// Makes [`close`](Self::close) give up almost at once on a peer that takes nothing. A rank
    /// that is ending by a panic must not keep its job waiting.
    pub(crate) fn shorten_linger(&mut self) {
        self.settings.linger = self.settings.linger.min(super::progress::TICK);
    }

    /// Closes and drops the transports. If one may still write to the caller's memory, it is
    /// kept and its reason is given.
    fn close_devices(&mut self) -> Option<String> {
        let mut reason = None;
        self.devices
            .retain_mut(|device| match device.transport.close() {
                Closed::Released => false,
                Closed::InUse(why) => {
                    reason = Some(format!("{}: {why}", device.transport.name()));
                    true
                }
            });
        reason
    }

    /// Waits, for as long as it takes, until nothing can write to the caller's memory. The owner
    /// of an engine may free every buffer once the engine has been dropped.
    pub(super) fn release_memory(&mut self) {
        let Some(why) = self.close_devices() else {
            return;
        };
        let rank = self.rank;
        crate::error::warn(format_args!(
            "rank {rank} waits for the last write to its memory to end ({why})"
        ));
        while self.close_devices().is_some() {
            std::thread::sleep(Duration::from_millis(10));
        }
    }

    /// Ends the transports without that wait, for an owner that can leak its buffers, and says
    /// whether it must. The engine may only be dropped afterwards.
    #[must_use]
    pub(crate) fn must_leak_memory(&mut self) -> bool {
        let in_use = !self.is_forked() && self.close_devices().is_some();
        if in_use {
            std::mem::forget(std::mem::take(&mut self.devices));
            // A get may be landing in the engine's own memory, such as a requeued message's.
            std::mem::forget(std::mem::take(&mut self.requests));
        }
        in_use
    }

    fn linger(&mut self) {
        let patience =
            |engine: &Self| Idle::until(Instant::now().checked_add(engine.settings.linger));
        let mut idle = patience(self);
        let mut outstanding = usize::MAX;
        loop {
            let busy = self.advance();
            if self.take_leave() || idle.is_late() {
                return;
            }
            // Only progress on what this rank owes renews the wait; a flood from a peer does not.
            let now_outstanding = self.outstanding();
            if now_outstanding < outstanding {
                (outstanding, idle) = (now_outstanding, patience(self));
            } else if busy {
                idle.reset();
            } else {
                self.pause(&mut idle);
            }
        }
    }

    fn outstanding(&self) -> usize {
        let links = self
            .connected
            .iter()
            .filter_map(|&peer| self.links[peer as usize].as_ref());
        links.map(|link| link.sends.len()).sum::<usize>() + self.handshakes.len()
    }

    /// Says goodbye to each peer with which nothing is left to do. True once that is all of them.
    fn take_leave(&mut self) -> bool {
        let mut done = true;
        for index in 0..self.connected.len() {
            done &= self.take_leave_of(self.connected[index]);
        }
        done
    }

    fn take_leave_of(&mut self, peer: Peer) -> bool {
        let link = self.link(peer);
        if link.gone {
            // A put that the peer has taken may still have its completion to come.
            return !self.has_operations(peer);
        }
        let (mapped, greeted) = (link.writer.is_mapped(), link.staged.inbox.is_some());
        let sending =
            !(link.sends.is_empty() && link.streams.is_empty() && link.remote.is_settled());
        let answering = link.controls.iter().any(|c| !matches!(c, Control::Goodbye));
        if sending || answering || self.handshakes.iter().any(|(_, h)| h.peer == peer) {
            return false;
        }
        if !std::mem::replace(&mut self.link(peer).staged.said_goodbye, true) && (mapped || greeted)
        {
            self.queue_control(peer, Control::Goodbye);
            self.pump(peer);
            // Only a flush shows that a network has taken all that was put.
            if !mapped && self.link(peer).traffic.has_sent() {
                self.submit(Work::flush(peer), Owner::Farewell);
            }
        }
        !self.has_operations(peer)
    }

    pub(super) fn has_operations(&self, peer: Peer) -> bool {
        let mut operations = self.operations.iter();
        operations.any(|(_, operation)| operation.peer() == peer)
    }
}
