//! Writing to a peer: packets, credits, doorbells and device operations, and the backlog of those
//! that must wait.

use taglane_request::{Buffer, Id, Space};
use taglane_tag::{Envelope, Ticket};
use taglane_transports::{Error as DeviceError, Failure, Peer, Token};

use super::backlog::Control;
use super::channel::wire::{FinStatus, Header};
use super::channel::{ABORT_AT, Reach};
use super::link::Goodbye;
use super::operations::{Owner, Work};
use super::table::{Due, Peers};
use crate::engine::requests::Requests;
use crate::error::{Error, Result};

// Packets.
impl Peers {
    /// The most bytes of payload that any ring to a peer takes in one packet.
    pub fn max_payload(&mut self, peer: Peer) -> usize {
        let device = self.link(peer).device();
        self.endpoint.geometry(device, peer).max_payload()
    }

    /// Writes one packet, or adds it to the open batch. False if there is no room.
    #[inline]
    pub fn write(
        &mut self,
        (peer, reach): (Peer, Reach),
        header: Header,
        argument: u64,
        fill: impl FnOnce(Space<'_>),
    ) -> bool {
        self.make_room(peer, header.len(), 0, reach)
            && self.write_in_room((peer, reach), header, argument, fill)
    }

    /// As [`write`](Self::write), with only the room that there is already.
    #[inline(always)]
    pub fn write_in_room(
        &mut self,
        (peer, reach): (Peer, Reach),
        header: Header,
        argument: u64,
        fill: impl FnOnce(Space<'_>),
    ) -> bool {
        let writer = self.link(peer).writer();
        if !writer.is_mapped() {
            return writer.stage(reach, (header, header.len()), argument, fill);
        }
        let written = writer.write(reach, header, argument, fill);
        self.notify_if_idle(peer);
        written
    }

    /// As [`write`](Self::write), for a payload of some words and then some bytes. It may use the
    /// reserve.
    pub fn write_words(
        &mut self,
        peer: Peer,
        head: Header,
        argument: u64,
        words: &[u64],
        bytes: &[u8],
    ) -> bool {
        let header = head.with_len(8 * words.len() + bytes.len());
        self.write((peer, Reach::Reserve), header, argument, |mut to| {
            words.iter().for_each(|&word| to.put_word(word));
            to.put(bytes.into());
        })
    }

    /// Puts the open batch of a link that is not mapped, if there is one.
    pub fn put_batch(&mut self, peer: Peer) -> bool {
        let link = self.link(peer);
        let frame = (!link.is_mapped()).then(|| link.writer().seal()).flatten();
        let position = link.writer().position();
        let (Some(frame), Some(staging)) = (frame, link.staging()) else {
            return false;
        };
        let was_parked = staging.set_parked(false);
        if let Some((transfer, signal)) = staging.seal(frame, position) {
            self.submit(
                Work::put(peer, Some(transfer), Some(signal)),
                Owner::Batch(position),
            );
        }
        // A put that has ended at once completes its sends before the present call returns.
        if self.operations.has_ended() {
            self.request_dispatch();
        }
        if was_parked {
            // This doorbell can overtake the put. The peer would then find its ring empty and stop
            // polling it again, so a second doorbell follows once a flush has shown the put landed.
            self.notify(peer);
            self.submit(Work::flush(peer), Owner::Doorbell);
        }
        true
    }

    /// Writes a whole message straight into a mapped ring. False means that nothing was done.
    #[inline(always)]
    pub fn send_direct(&mut self, peer: Peer, envelope: Envelope, buffer: &Buffer) -> bool {
        let Some(link) = self.find_mut(peer) else {
            return false;
        };
        let written = link.write_direct(envelope, buffer);
        if written == Some(true) {
            self.notify(peer);
        }
        written.is_some()
    }

    /// As [`send_direct`](Self::send_direct), for a send that is started together with others.
    /// If `more` says that the next goes to the same peer, they share one signal, and the receiver
    /// fetches all their lines at once. The caller must [publish](Self::publish_group) the last group.
    #[inline(always)]
    pub fn send_grouped(
        &mut self,
        peer: Peer,
        envelope: Envelope,
        buffer: &Buffer,
        more: impl FnOnce() -> bool,
    ) -> bool {
        let continues = self.grouped == Some(peer);
        if !continues {
            self.publish_group();
        }
        if (continues || more())
            && let Some(link) = self.find_mut(peer)
            && link.add_to_group(continues, envelope, buffer)
        {
            self.grouped = Some(peer);
            return true;
        }
        self.send_alone(peer, envelope, *buffer)
    }

    #[inline(never)]
    fn send_alone(&mut self, peer: Peer, envelope: Envelope, buffer: Buffer) -> bool {
        self.publish_group();
        self.send_direct(peer, envelope, &buffer)
    }

    /// Publishes the sends that wait to share a signal, if any do.
    #[inline(always)]
    pub fn publish_group(&mut self) {
        if let Some(peer) = self.grouped {
            self.grouped = None;
            let link = self.link(peer);
            link.writer().publish_batch();
            link.update_direct();
            self.notify_if_idle(peer);
        }
    }
}

// Words and doorbells.
impl Peers {
    /// Uses a peer's doorbell.
    #[cold]
    pub fn notify(&mut self, peer: Peer) {
        self.device(peer).transport().notify(peer);
        // The loopback device has no descriptor to wake another thread of this rank by.
        self.due.wake |= peer == self.rank();
    }

    /// Uses a peer's doorbell after a store to its mapped memory, unless it is polling.
    #[inline(always)]
    pub fn notify_if_idle(&mut self, peer: Peer) {
        if self.link(peer).writer().needs_doorbell() {
            self.notify(peer);
        }
    }

    /// Writes a word of the peer's inbox, outside its ring.
    fn write_word(&mut self, peer: Peer, offset: usize, value: u64) {
        let link = self.link(peer);
        if link.is_mapped() {
            link.writer().store(offset, value);
            self.notify_if_idle(peer);
        } else if let Some(signal) = link.staging().and_then(|s| s.signal(offset, value)) {
            self.submit(Work::put(peer, None, Some(signal)), Owner::Word);
        }
    }

    /// Gives a peer back the room of all that has been read, if the way to it is open.
    #[inline(never)]
    pub fn return_credit(&mut self, peer: Peer, throttles: bool) {
        let link = self.link(peer);
        if link.is_open() && !link.is_mapped() {
            let (offset, word) = link.reader().credit(throttles);
            self.write_word(peer, offset, word);
        } else if link.is_open() && link.reader().credit_in_place(throttles) {
            self.notify_if_idle(peer);
        }
    }

    /// Gives up on a connected peer that may be alive, and tells it so that it does not wait.
    #[cold]
    pub fn give_up(&mut self, peer: Peer, error: Error) {
        if !self.link(peer).is_closed() {
            self.fail(peer, error);
            self.write_word(peer, ABORT_AT, 1);
            self.notify(peer);
        }
    }
}

// The backlog.
impl Peers {
    /// Has `progress` write to a peer at each poll, until nothing is left for it.
    #[inline]
    pub fn add_to_backlog(&mut self, peer: Peer) {
        if !std::mem::replace(&mut self.links.of(peer).listing().backlogged, true) {
            self.backlogged.push(peer);
            self.due.wake = true;
        }
    }

    #[inline(always)]
    pub fn backlogged(&self) -> &[Peer] {
        &self.backlogged
    }

    /// Takes a peer off that list. The last one takes its place.
    pub fn remove_from_backlog(&mut self, index: usize) {
        let peer = self.backlogged.swap_remove(index);
        self.link(peer).listing().backlogged = false;
        self.link(peer).writer().await_credit(false);
    }

    /// Queues a send behind the others to its peer.
    pub fn queue_send(&mut self, peer: Peer, id: Id) -> Result<Ticket> {
        let link = self.link(peer);
        let ticket = link.backlog().push_send(id)?;
        link.update_direct();
        Ok(ticket)
    }

    /// Queues a packet that leaves before the present call returns, if there is room for it.
    pub fn queue_control(&mut self, peer: Peer, control: Control) {
        if !self.link(peer).is_closed() {
            self.link(peer).backlog().push_control(control);
            self.add_to_backlog(peer);
            self.request_dispatch();
        }
    }

    /// Queues a FIN, or writes it at once if that overtakes nothing and shares no put.
    #[inline(never)]
    pub fn send_fin(&mut self, peer: Peer, send_handshake: u64, status: FinStatus) {
        let (is_grouping, link) = (self.grouped.is_some(), self.link(peer));
        let is_next =
            link.is_mapped() && link.is_open() && !(is_grouping || link.listing().backlogged);
        let (header, word) = status.packet();
        let write = || (link.writer()).write_inline(header, send_handshake, word[..].into());
        match is_next.then(write).flatten() {
            Some(true) => self.notify(peer),
            Some(false) => {}
            None => self.queue_control(peer, Control::Fin(send_handshake, status)),
        }
    }

    pub fn queue_stream(&mut self, peer: Peer, handshake: Id) {
        self.link(peer).backlog().push_stream(handshake);
        self.add_to_backlog(peer);
    }

    /// Says that nothing follows, if the way to the peer has ever opened.
    pub fn queue_goodbye(&mut self, peer: Peer, failure: Option<Failure>) {
        self.link(peer).set_goodbye(Goodbye::Said);
        if self.link(peer).is_open() {
            self.queue_control(peer, Control::Goodbye(failure));
        }
    }

    /// Has the backlog written before the present call returns.
    pub fn request_dispatch(&mut self) {
        self.due.set(Due::NOW, true);
    }

    /// Says whether every poll must advance the collective calls.
    #[inline]
    pub fn poll_collectives(&mut self, are_running: bool) {
        // A thread that sleeps has looked at nothing that a new call waits for.
        self.due.wake |= are_running && !self.polls_collectives();
        self.due.set(Due::COLLECTIVES, are_running);
    }

    #[inline(always)]
    pub fn polls_collectives(&self) -> bool {
        self.due.dispatch & Due::COLLECTIVES != 0
    }

    /// Whether that has been asked for, and not yet done.
    #[inline(always)]
    pub fn is_dispatch_requested(&self) -> bool {
        self.due.dispatch & Due::NOW != 0
    }

    /// Whether a dispatch would find anything to do.
    #[inline(always)]
    pub fn has_pending_output(&self) -> bool {
        !self.backlogged.is_empty() || self.operations.has_ended() || self.due.dispatch != 0
    }

    pub fn clear_dispatch_request(&mut self) {
        self.due.set(Due::NOW, self.faults().has_untold());
    }

    /// Whether the dispatch that has just run has itself made more to do.
    pub fn needs_another_dispatch(&self) -> bool {
        self.is_dispatch_requested() || self.operations.has_ended()
    }

    /// Says that this call has done something that a sleeping thread may be waiting for.
    pub fn request_wake(&mut self) {
        self.due.wake = true;
    }

    #[inline]
    pub fn take_wake_request(&mut self) -> bool {
        std::mem::take(&mut self.due.wake)
    }
}

// Device operations.
impl Peers {
    /// Starts an operation on a connected peer. Operations on one peer are posted in order, so a
    /// flush covers all before it.
    #[inline]
    pub fn submit(&mut self, work: Work, owner: Owner) {
        let (peer, link) = (work.peer(), self.links.of(work.peer()));
        *link.operations() += 1;
        self.due.wake = true;
        let may_post = !link.backlog().is_stalled();
        let devices = may_post.then(|| (&mut self.endpoint.devices_mut()[..], link.device()));
        if let Some(token) = self.operations.start(work, owner, devices) {
            link.backlog().stalled().push_back(token);
            self.add_to_backlog(peer);
        }
    }

    /// Posts the operations that the device had refused. Says whether any went out.
    pub fn resume_operations(&mut self, peer: Peer) -> bool {
        let link = self.links.of(peer);
        let (devices, linked) = (self.endpoint.devices_mut(), link.device());
        let (stalled, mut resumed) = (link.backlog().stalled(), false);
        while let Some(&token) = stalled.front()
            && self.operations.resume(token, devices, linked)
        {
            stalled.pop_front();
            resumed = true;
        }
        resumed
    }

    pub fn handle_completion(&mut self, token: Token, result: Result<(), DeviceError>) {
        self.operations.handle_completion(token, result);
    }

    /// An operation that has ended. Give those of this part's own to
    /// [`handle_ended`](Self::handle_ended).
    pub fn next_ended(&mut self) -> Option<(Peer, Owner, Result<(), DeviceError>)> {
        let ended = self.operations.next_ended()?;
        *self.link(ended.0).operations() -= 1;
        Some(ended)
    }

    pub fn handle_ended(
        &mut self,
        requests: &mut Requests,
        peer: Peer,
        owner: Owner,
        result: Result<(), DeviceError>,
    ) {
        let succeeded = result.is_ok();
        if let (Owner::Batch(_) | Owner::Word, Err(cause)) = (owner, result) {
            self.break_link(peer, cause);
        }
        let (link, faults) = (self.links.of(peer), &self.faults);
        match (owner, link.is_closed(), link.staging()) {
            (Owner::Doorbell, false, _) if succeeded => self.notify(peer),
            (Owner::Goodbye, ..) => link.set_goodbye(Goodbye::Said),
            (Owner::Batch(position), _, Some(staging)) => {
                let end = |id, has_left| match has_left {
                    true => requests.complete(id),
                    false => requests.end(id, faults.failure(peer).cloned()),
                };
                staging.end_batch(position, succeeded, end);
            }
            _ => {}
        }
    }
}
