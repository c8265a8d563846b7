//! Which rings are polled, and how this rank asks to be woken when it polls none.
//!
//! Each mapped inbox has a flag that says whether its owner polls it, which a sender loads after
//! every write. On a network the sender says instead that it has parked.

use std::os::fd::RawFd;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicU64, fence};
use std::time::Duration;

use taglane_sys::clock::now;
use taglane_transports::{Event, Peer, Readiness};

use super::channel::wire::{Header, Kind};
use super::device::{Device, UNUSED_POLL_PERIOD};
use super::table::Peers;

/// How often peers are checked for death, and so the longest sleep. A failure must be known well
/// within a second, and each check costs system calls.
pub const TICK: Duration = Duration::from_millis(100);

/// The longest sleep when something might arrive with no wake-up, unless the rank has had nothing to
/// do for long. A longer one would add to the latency of a device that cannot wake a sleeper.
pub const NAP: Duration = Duration::from_millis(1);

/// A store of a peer that did not yet see the request for a doorbell has landed after this long: a
/// processor drains its stores within microseconds, and at once when it is interrupted. So the first
/// sleep ends then. A global barrier would spare that wake-up, and interrupt every core of the host.
const SETTLING: Duration = Duration::from_micros(100);

/// This many rings cost less to poll than to park and wake.
const ALWAYS_POLLED: usize = 4;

impl Peers {
    /// Counts a round of polling, and gives its number.
    #[inline(always)]
    pub fn begin_round(&mut self) -> u64 {
        self.polled.rounds += 1;
        self.polled.rounds
    }

    #[inline(always)]
    pub fn round(&self) -> u64 {
        self.polled.rounds
    }

    pub fn switches(&self) -> u64 {
        self.polled.switches
    }

    #[inline(always)]
    pub fn device_count(&self) -> usize {
        self.endpoint.devices().len()
    }

    #[inline(always)]
    pub fn is_device_due(&self, index: usize) -> bool {
        self.endpoint.devices()[index].is_due(self.polled.rounds)
    }

    /// Drives a device, and appends what happened.
    pub fn poll_device(&mut self, index: usize, events: &mut Vec<Event>) {
        self.device_at(index).transport().progress(events);
        if !events.is_empty() {
            self.disarm();
        }
    }

    #[inline(always)]
    pub fn polled(&self) -> &[Peer] {
        &self.polled.peers
    }

    /// The header of the next packet in a polled ring, for a caller that looks again and again.
    #[inline(always)]
    fn watch(&self, peer: Peer) -> Option<Header> {
        self.find(peer)?.watch()
    }

    /// Whether the polled ring of any peer other than `but` holds a packet.
    #[inline(always)]
    pub fn has_arrival(&self, but: Option<Peer>) -> bool {
        for &peer in self.polled() {
            if Some(peer) != but && self.watch(peer).is_some() {
                return true;
            }
        }
        false
    }

    /// Whether the next poll would do more than read the rings.
    #[inline(always)]
    fn has_other_work(&self) -> bool {
        // This and the other loops of the fast paths are written out, or they would become calls.
        for device in self.endpoint.devices() {
            if device.is_due(self.round() + 1) {
                return true;
            }
        }
        self.has_pending_output()
    }

    /// Whether the next poll would find nothing, unless in the ring of `but`.
    #[inline(always)]
    pub fn is_quiet(&self, but: Option<Peer>) -> bool {
        !(self.has_arrival(but) || self.has_other_work())
    }

    /// A peer and the header of its next packet, if the next poll would find nothing elsewhere.
    #[inline(always)]
    pub fn sole_arrival(&self) -> Option<(Peer, Header)> {
        let mut found = None;
        for &peer in self.polled() {
            if let Some(header) = self.watch(peer)
                && found.replace((peer, header)).is_some()
            {
                return None;
            }
        }
        found.filter(|_| !self.has_other_work())
    }

    /// Polls a peer's ring from now on.
    pub fn start_polling(&mut self, peer: Peer) {
        let link = self.links.of(peer);
        link.listing().idle.limit(0);
        if link.is_mapped() && !self.polled.armed {
            link.reader().polling().set(true);
        }
        if !std::mem::replace(&mut link.listing().polled, true) {
            self.polled.peers.push(peer);
        }
    }

    /// Stops polling the rings that have stood still since the last calls of this.
    ///
    /// A sender may have loaded the flag of a mapped ring just before it was cleared, and its store
    /// may land just after. Instead of a fence, the ring is polled for one more sweep, and
    /// [`resume_polling`](Self::resume_polling) looks at it again at each tick.
    pub fn sweep(&mut self) {
        let (armed, few) = (self.polled.armed, self.polled().len() <= ALWAYS_POLLED);
        self.polled.peers.retain(|&peer| {
            few || {
                let link = self.links.of(peer);
                let position = link.reader().position();
                let mut sweeps = link.listing().idle.look(position);
                if link.has_arrival() {
                    sweeps = 0;
                    link.listing().idle.limit(0);
                }
                let stays = match link.staging() {
                    Some(staging) => sweeps == 0 || !staging.has_peer_parked(position),
                    None => {
                        link.reader().polling().set(sweeps < 2 && !armed);
                        sweeps < 3
                    }
                } && !link.is_closed();
                link.listing().polled = stays;
                stays
            }
        });
    }

    /// Polls a ring again if it holds a packet that no doorbell announced. Says whether it did.
    pub fn resume_polling(&mut self, peer: Peer) -> bool {
        let missed = !self.link(peer).listing().polled && self.link(peer).has_arrival();
        if missed {
            self.start_polling(peer);
        }
        missed
    }

    /// Counts a tick, and tells a peer on a network to stop polling if nothing is being sent.
    pub fn park_if_idle(&mut self, peer: Peer) {
        let (many, link) = (self.connected.len() > ALWAYS_POLLED, self.links.of(peer));
        let position = link.writer().position();
        if (link.staging()).is_some_and(|staging| staging.is_due_to_park(position))
            && many
            && !link.listing().backlogged
            && self.write_words(peer, Header::of(Kind::Park), 0, &[], &[])
        {
            self.put_batch(peer);
            self.link(peer)
                .staging()
                .map(|staging| staging.set_parked(true));
        }
    }

    pub fn handle_park(&mut self, peer: Peer) {
        let position = self.link(peer).reader().position();
        if let Some(staging) = self.link(peer).staging() {
            staging.note_peer_parked(position);
        }
    }

    pub fn is_armed(&self) -> bool {
        self.polled.armed
    }

    /// Asks peers and devices to make a [descriptor](Self::descriptors) readable when they have
    /// something. Gives a limit for the sleep, unless it is sure to be woken.
    pub fn arm(&mut self) -> Option<Duration> {
        let newly = !std::mem::replace(&mut self.polled.armed, true);
        let devices = self.endpoint.devices_mut()[1..].iter_mut();
        let limits = devices.filter_map(|device| match device.transport().arm() {
            Readiness::Busy => Some(Duration::ZERO),
            Readiness::Armed => None,
            Readiness::Unarmed => Some(NAP),
        });
        let limit = limits.min();
        // A device that is busy would otherwise say so again.
        self.poll_every_device_next();
        if newly {
            self.set_polling_flags(false);
            fence(SeqCst);
            self.polled.armed_at = now();
        }
        let has_writers = self.endpoint.devices()[1..]
            .iter()
            .any(|d| d.is_used() && d.capabilities().mapped);
        let is_settling = has_writers && now() < self.polled.armed_at + SETTLING;
        // A full device queue may drain with no event.
        let stalled =
            (self.backlogged.iter()).any(|&peer| self.links.of(peer).backlog().is_stalled());
        [
            limit,
            stalled.then_some(NAP),
            is_settling.then_some(SETTLING),
        ]
        .into_iter()
        .flatten()
        .min()
    }

    /// Has the next round poll also the devices that no link uses.
    pub fn poll_every_device_next(&mut self) {
        self.polled.rounds |= UNUSED_POLL_PERIOD - 1;
    }

    /// Takes back the request for wake-ups.
    #[inline]
    fn disarm(&mut self) {
        if std::mem::take(&mut self.polled.armed) {
            self.due.wake = true;
            self.set_polling_flags(true);
            for device in &mut self.endpoint.devices_mut()[1..] {
                device.transport().disarm();
            }
        }
    }

    fn set_polling_flags(&mut self, polling: bool) {
        for &peer in &self.polled.peers {
            let link = self.links.of(peer);
            if link.is_mapped() {
                link.reader().polling().set(polling);
                // A sweep must clear the flag again, and wait, before it drops this ring.
                if polling {
                    link.listing().idle.limit(1);
                }
            }
        }
    }

    /// The descriptors to sleep on. They last as long as the devices.
    pub fn descriptors(&self) -> impl Iterator<Item = RawFd> {
        self.endpoint.devices().iter().flat_map(Device::descriptors)
    }

    /// The word by which this rank or a connected peer on its host tells the others how it waits.
    pub fn hint(&mut self, rank: Peer) -> Option<&AtomicU64> {
        let mut devices = self.endpoint.devices_mut()[1..].iter_mut();
        devices.find_map(|device| device.transport().hint(rank))
    }

    /// Sets `bits` in the hint word of each polled peer that was written to since the last call.
    pub fn hint_receivers(&mut self, bits: u64) {
        for index in 0..self.polled().len() {
            let peer = self.polled()[index];
            let link = self.links.of(peer);
            let position = link.writer().position();
            if std::mem::replace(&mut link.listing().hinted_at, position) != position
                && let Some(hint) = self.device(peer).transport().hint(peer)
            {
                hint.fetch_or(bits, Relaxed);
            }
        }
    }
}
