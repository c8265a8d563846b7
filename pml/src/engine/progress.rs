//! One round of polling, and the chores that run by the clock.

use std::time::Duration;

use taglane_sys::clock::coarse_now;
use taglane_transports::{Event, Peer};

use super::Engine;
use super::link::link_of;
use super::wire::Kind;

/// How often peers are checked for death. A failure must be known well within a second.
pub(super) const TICK: Duration = Duration::from_millis(100);

/// How often idle rings are looked for. Two sweeps outlast any store that is still on its way.
const SWEEP: Duration = Duration::from_millis(2);

/// This many rings are cheaper to poll than to park and wake.
const ALWAYS_POLLED: usize = 4;

/// After this many ticks with nothing sent on a network, the peer is told to stop polling.
const TICKS_TO_DOZE: u8 = 10;

#[derive(Debug, Default)]
pub(super) struct Clock {
    next_sweep: Duration,
    next_tick: Duration,
    /// The poll at which the clock is next read in any case.
    next_reading: u64,
}

impl Engine {
    /// Does all that can be done now, for a caller that may not come back soon. Says whether
    /// anything happened.
    pub fn progress(&mut self) -> bool {
        let chores = self.run_chores() == Some(true);
        self.advance() || chores || self.note_idle_poll()
    }

    /// Makes progress if a tick is due, for a call that needs none but may be made for ever.
    #[inline]
    pub(super) fn keep_time(&mut self) {
        if coarse_now() >= self.clock.next_tick {
            self.progress();
        }
    }

    /// Polls once, for a loop that calls [`pause`](Self::pause) when nothing happened.
    #[inline]
    pub fn advance(&mut self) -> bool {
        self.polls += 1;
        let mut busy = false;
        if self.polls >= self.clock.next_reading {
            busy |= self.run_chores() == Some(true);
        }
        // Devices come before rings, because a put may land in their poll with no event.
        for index in 0..self.devices.len() {
            if self.devices[index].is_due(self.polls) {
                busy |= self.poll_device(index);
            }
        }
        let mut index = 0;
        while let Some(&peer) = self.active.get(index) {
            if self.link(peer).reader.peek().is_some() {
                busy |= self.drain(peer);
            }
            index += 1;
        }
        busy |= self.settle();
        if busy {
            self.sleep.idle_polls = 0;
            self.disturb();
        }
        busy
    }

    #[inline(never)]
    pub(super) fn poll_device(&mut self, index: usize) -> bool {
        let mut events = std::mem::take(&mut self.events);
        self.devices[index].transport.progress(&mut events);
        let busy = !events.is_empty();
        if busy {
            self.wake_up();
        }
        for event in events.drain(..) {
            match event {
                Event::Completed(token, result) => self.handle_completion(token, result),
                Event::Greeting(peer, key) => self.handle_greeting(peer, &key),
                Event::Doorbell(peer) if self.accept(peer) => {
                    self.activate(peer);
                    self.drain(peer);
                    self.check_abort(peer);
                }
                Event::Doorbell(_) => {}
                Event::PeerGone(peer, cause) => self.handle_peer_gone(index, peer, cause),
            }
        }
        self.events = events;
        busy
    }

    /// Writes what is waiting, and tells the owners of operations that have ended.
    #[inline(always)]
    pub(crate) fn settle(&mut self) -> bool {
        !(self.backlogged.is_empty() && self.ended.is_empty()) && self.settle_now()
    }

    #[inline(never)]
    fn settle_now(&mut self) -> bool {
        let mut busy = false;
        loop {
            while let Some((owner, result)) = self.ended.pop() {
                self.tell_owner(owner, result);
                busy = true;
            }
            let mut index = 0;
            while let Some(&peer) = self.backlogged.get(index) {
                busy |= self.pump(peer);
                let link = link_of(&mut self.links, peer);
                link.backlogged = link.has_backlog();
                match link.backlogged {
                    true => index += 1,
                    false => _ = self.backlogged.swap_remove(index),
                }
            }
            if self.ended.is_empty() {
                return busy;
            }
        }
    }

    /// Polls a peer's ring from now on.
    pub(super) fn activate(&mut self, peer: Peer) {
        let link = link_of(&mut self.links, peer);
        link.quiet.1 = 0;
        if link.writer.is_mapped() && !self.sleep.armed {
            link.reader.polling().set(true);
        }
        if !std::mem::replace(&mut link.active, true) {
            self.active.push(peer);
        }
    }

    /// Says whether a tick found something, if one was due.
    #[inline(never)]
    pub(super) fn run_chores(&mut self) -> Option<bool> {
        self.clock.next_reading = self.polls + 1024;
        let now = coarse_now();
        if now < self.clock.next_sweep {
            return None;
        }
        self.clock.next_sweep = now + SWEEP;
        if self.active.len() > ALWAYS_POLLED {
            self.sweep();
        }
        if now < self.clock.next_tick {
            return None;
        }
        self.clock.next_tick = now + TICK;
        self.flush_trace();
        self.watch_for_stall(now);
        Some(self.tick())
    }

    /// Stops polling rings that stand still. A mapped one first asks for doorbells and is polled
    /// for one more sweep, which spares a fence; each tick then looks at it once, to be sure.
    fn sweep(&mut self) {
        let armed = self.sleep.armed;
        self.active.retain(|&peer| {
            let link = link_of(&mut self.links, peer);
            let position = link.reader.position();
            let moved = position != link.quiet.0 || link.reader.peek().is_some();
            link.quiet = (
                position,
                if moved {
                    0
                } else {
                    link.quiet.1.saturating_add(1)
                },
            );
            link.active = !link.gone
                && if link.writer.is_mapped() {
                    link.reader.polling().set(link.quiet.1 < 2 && !armed);
                    link.quiet.1 < 3
                } else {
                    moved || link.staged.peer_dozed_at != Some(position)
                };
            link.active
        });
    }

    fn tick(&mut self) -> bool {
        let mut busy = false;
        for index in 0..self.devices.len() {
            self.devices[index].transport.check_peers();
            busy |= self.poll_device(index);
        }
        for index in 0..self.connected.len() {
            let peer = self.connected[index];
            let link = self.link(peer);
            if link.gone {
                continue;
            }
            if !link.active && link.reader.peek().is_some() {
                self.activate(peer);
                busy = true;
            }
            busy |= self.check_abort(peer) || self.check_broken(peer);
            self.doze_if_quiet(peer);
        }
        self.connect_for_wildcards();
        busy | self.fail_deserted_receives() | self.tick_collectives() | self.steal()
    }

    fn doze_if_quiet(&mut self, peer: Peer) {
        let crowd = self.connected.len() > ALWAYS_POLLED;
        let link = link_of(&mut self.links, peer);
        let (position, (before, ticks)) = (link.writer.position(), link.staged.quiet);
        let ticks = if position == before {
            ticks.saturating_add(1)
        } else {
            0
        };
        link.staged.quiet = (position, ticks);
        if crowd
            && ticks >= TICKS_TO_DOZE
            && !(link.writer.is_mapped()
                || link.staged.dozing
                || link.has_backlog()
                || self.closing)
            && self.emit_words(peer, (Kind::Doze, 0), 0, &[], false)
        {
            self.put_batch(peer);
            self.link(peer).staged.dozing = true;
        }
    }
}
