//! Polling the devices and rings, and passing on what the parts have queued for each other.

use taglane_request::Bytes;
use taglane_transports::{Error as DeviceError, Event, Peer};

use crate::engine::coll::{Coll, Collectives};
use crate::engine::peers::Owner;
use crate::engine::proto::{Parts, deferred, flow, inbound, outbound, rendezvous, withdraw};
use crate::engine::rma::{ABSENT, QUERY, Rma, RmaState};
use crate::error::Error;

/// The parts that move data.
pub struct Core {
    pub parts: Parts,
    pub rma: RmaState,
    pub collectives: Collectives,
    /// Room for a device's events.
    events: Vec<Event>,
}

impl Core {
    pub fn new(parts: Parts) -> Self {
        let (rma, collectives, events) = Default::default();
        Self {
            parts,
            rma,
            collectives,
            events,
        }
    }

    #[inline(always)]
    pub fn rma(&mut self) -> Rma<'_> {
        self.rma.over(&mut self.parts)
    }

    #[inline(always)]
    pub fn coll(&mut self) -> Coll<'_> {
        self.collectives.over(&mut self.parts, &mut self.rma)
    }

    /// Whether only a new message can give this rank work. Otherwise its device may be serving a
    /// peer's accesses or a transfer at each poll, with no event to show for it.
    pub fn is_at_rest(&self) -> bool {
        let parts = &self.parts;
        parts.handshakes.len() + parts.peers.backlogged().len() == 0 && self.rma.is_unused()
    }

    /// Polls once. Says whether anything happened.
    #[inline]
    pub fn poll(&mut self) -> bool {
        let mut busy = false;
        // Devices come before rings, because a put may land in their poll with no event.
        for index in 0..self.parts.peers.device_count() {
            if self.parts.peers.is_device_due(index) {
                busy |= self.poll_device(index);
            }
        }
        let mut index = 0;
        while let Some(&peer) = self.parts.peers.polled().get(index) {
            if self.parts.peers.link(peer).reader().watch().is_some() {
                busy |= self.read_ring(peer);
            }
            index += 1;
        }
        if self.parts.handshakes.may_pull() {
            busy |= rendezvous::pull_if_stalled(&mut self.parts);
        }
        busy | deferred::resume(&mut self.parts) | self.dispatch()
    }

    /// Whether the next [`poll`](Self::poll) would find nothing to do.
    #[inline(always)]
    pub fn is_idle(&self) -> bool {
        let parts = &self.parts;
        parts.peers.is_quiet(None) && !(parts.handshakes.may_pull() || deferred::has_any(parts))
    }

    #[inline(always)]
    fn read_ring(&mut self, peer: Peer) -> bool {
        let (rma, collectives) = (&mut self.rma, &mut self.collectives);
        inbound::read_ring(
            &mut self.parts,
            peer,
            |parts: &mut Parts, peer, verb, payload: Bytes<'_>| match verb {
                QUERY => collectives.over(parts, rma).handle_query(peer, payload),
                ABSENT => collectives.over(parts, rma).handle_absent(peer, payload),
                _ => rma.over(parts).handle_packet(peer, verb, payload),
            },
        )
    }

    #[inline(never)]
    fn poll_device(&mut self, index: usize) -> bool {
        let mut events = std::mem::take(&mut self.events);
        self.parts.peers.poll_device(index, &mut events);
        let busy = !events.is_empty();
        for event in events.drain(..) {
            let peers = &mut self.parts.peers;
            match event {
                Event::Completed(token, result) => peers.handle_completion(token, result),
                // Its packets may have come before its greeting, and so be owed a credit.
                Event::Greeting(peer, key) if peers.handle_greeting(peer, &key) => {
                    if peers.link(peer).reader().owes_credit() {
                        self.parts.return_credit(peer);
                    }
                }
                Event::Doorbell(peer) if peers.accept(peer) => {
                    peers.start_polling(peer);
                    self.read_ring(peer);
                    self.check_abort(peer);
                }
                Event::PeerGone(peer, cause) => self.handle_peer_gone(index, peer, cause),
                Event::Greeting(..) | Event::Doorbell(_) => {}
            }
        }
        self.events = events;
        busy
    }

    /// Tells the parts of faults and of operations that have ended, and writes the backlog. Says
    /// whether anything happened.
    #[inline(always)]
    pub fn dispatch(&mut self) -> bool {
        self.parts.peers.has_pending_output() && self.dispatch_now()
    }

    #[inline(never)]
    fn dispatch_now(&mut self) -> bool {
        let mut busy = false;
        loop {
            while let Some((peer, error)) = self.parts.peers.next_fault() {
                withdraw::fail_peer(&mut self.parts, peer, &error);
                self.rma().fail_peer(peer, &error);
                self.coll().handle_fault(peer, &error);
                busy = true;
            }
            while let Some((peer, owner, result)) = self.parts.peers.next_ended() {
                let parts = &mut self.parts;
                match owner {
                    Owner::Handshake(id) => rendezvous::handle_transfer(parts, id, result),
                    Owner::Access(number) => self.rma().handle_ended(peer, number, result),
                    Owner::Element(slot) => self.rma().handle_element(peer, slot, result),
                    _ => parts
                        .peers
                        .handle_ended(&mut parts.requests, peer, owner, result),
                }
                busy = true;
            }
            while let Some((peer, name)) = self.rma.next_closed_window() {
                self.coll()
                    .note_closed_window(name.context(), peer, name.epoch());
            }
            flow::relieve(&mut self.parts);
            // A fault that came up meanwhile keeps its request, and so gets another turn.
            self.parts.peers.clear_dispatch_request();
            busy |= self.write_backlog();
            if self.parts.peers.polls_collectives() {
                busy |= self.coll().advance();
            }
            if !self.parts.peers.needs_another_dispatch() {
                return busy;
            }
        }
    }

    fn write_backlog(&mut self) -> bool {
        let (mut index, mut busy) = (0, false);
        while let Some(&peer) = self.parts.peers.backlogged().get(index) {
            let before = self.parts.peers.link(peer).output_mark();
            busy |= self.parts.peers.resume_operations(peer);
            busy |= self.rma.has_work(peer) && self.rma().advance(peer);
            outbound::write_backlog(&mut self.parts, peer);
            let link = self.parts.peers.link(peer);
            busy |= link.output_mark() != before;
            match link.has_backlog() || self.rma.has_work(peer) {
                true => {
                    link.writer().await_credit(true);
                    index += 1;
                }
                false => self.parts.peers.remove_from_backlog(index),
            }
        }
        busy
    }

    /// Gives the registrations of freed requests back, before their fronts free the buffers.
    #[inline(always)]
    pub fn unpin_freed(&mut self) {
        if self.parts.requests.has_unpinned() {
            self.unpin_now();
        }
    }

    #[cold]
    fn unpin_now(&mut self) {
        while let Some((peer, pinned)) = self.parts.requests.next_unpinned() {
            self.parts.peers.device(peer).unpin(pinned);
        }
    }

    /// What is done ten times a second. Says whether it found anything.
    pub fn tick(&mut self) -> bool {
        let mut busy = false;
        for index in 0..self.parts.peers.device_count() {
            self.parts.peers.device_at(index).transport().check_peers();
            busy |= self.poll_device(index);
        }
        for index in 0..self.parts.peers.connected().len() {
            let peer = self.parts.peers.connected()[index];
            if !self.parts.peers.link(peer).is_closed() {
                busy |= self.parts.peers.resume_polling(peer);
                self.check_abort(peer);
                self.check_broken(peer);
                if !self.parts.requests.is_closed() {
                    self.parts.peers.park_if_idle(peer);
                }
            }
            self.parts.peers.review_rings(peer);
        }
        busy |= self.dispatch() | deferred::tick(&mut self.parts) | self.review_guests();
        busy | withdraw::review_wildcards(&mut self.parts) | self.coll().tick() | self.dispatch()
    }

    /// Takes the guests that are leaving as far as they can go. Says whether a request may have ended.
    pub fn review_guests(&mut self) -> bool {
        let mut busy = false;
        for peer in self.parts.peers.disconnect_guests() {
            busy |= self.dispatch();
            self.unpin_freed();
            self.coll().forget_guest(peer);
            if withdraw::forget_guest(&mut self.parts, peer) && self.rma.forget_guest(peer) {
                self.parts.peers.dismiss(peer);
            }
        }
        busy
    }

    // A peer can fail in the three ways below. Each time, what it had sent is read first, and so
    // stays deliverable. `dispatch` then fails all that depends on it.

    /// Its transport says that it has died or left.
    #[cold]
    fn handle_peer_gone(&mut self, device: usize, peer: Peer, cause: DeviceError) {
        let peers = &mut self.parts.peers;
        if peers.is_peer(peer) && peers.find(peer).is_none_or(|link| link.device() == device) {
            let error = match cause {
                DeviceError::Exhausted(_) => peers.device_at(device).error(peer, cause),
                _ => peers.device_at(device).fatal_error(peer, cause),
            };
            self.read_all(peer);
            self.parts.peers.fail_quiesced(peer, error);
        }
    }

    /// It has given up on this rank.
    fn check_abort(&mut self, rank: Peer) {
        let link = self.parts.peers.link(rank);
        if !link.is_closed() && link.reader().is_aborted() {
            self.read_all(rank);
            let cause = "it gave up on this rank after an error";
            self.parts.peers.fail(rank, Error::lost(rank, cause));
        }
    }

    /// An operation on it failed before this tick.
    fn check_broken(&mut self, peer: Peer) {
        if let Some(error) = self.parts.peers.faults().failure(peer).cloned() {
            self.read_all(peer);
            self.parts.peers.give_up(peer, error);
        }
    }

    fn read_all(&mut self, peer: Peer) {
        // A ring holds fewer packets than this, so only a peer that is still writing reaches it.
        for _ in 0..1 << 16 {
            if self.parts.peers.find(peer).is_none() || !self.read_ring(peer) {
                break;
            }
        }
    }
}
