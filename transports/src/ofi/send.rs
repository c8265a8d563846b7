//! Posts transfers and notes, and keeps each note behind the writes that it publishes.
#![allow(unsafe_code)]

use std::mem;

use super::endpoint::{Direction, Refusal};
use super::link::{Health, Link, WINDOW};
use super::provider::Order;
use super::slots::Part;
use super::transport::Ofi;
use super::wire::{Envelope, HEADER, Key, Note, Place};
use crate::{Error, Event, Op, Outcome, Peer, Protection, Remote, Result, Signal, Token, Transfer};

impl Ofi {
    pub fn connected(&self, peer: Peer) -> Result<&Link> {
        let link = self.links.get(&peer).filter(|link| link.connected);
        link.ok_or_else(|| Error::Invalid(format!("rank {peer} is not connected")))
    }

    pub fn link(&mut self, peer: Peer) -> &mut Link {
        self.links.entry(peer).or_default()
    }

    /// Whether a peer can take another operation now. It is an error if it never will.
    pub fn has_room(&mut self, peer: Peer) -> Result<bool> {
        self.catch_up();
        let link = self.connected(peer)?;
        match &link.health {
            Health::Good => Ok(link.slots < WINDOW),
            Health::Ending(_) => Ok(false),
            Health::Gone(error) => Err(error.clone()),
        }
    }

    /// The key of a peer's region, if it allows a transfer in this direction.
    fn key(&self, peer: Peer, remote: Remote, direction: Direction) -> Result<Key> {
        let invalid = |text: &str| Err(Error::Invalid(text.into()));
        match self.remotes.get(remote.id as usize) {
            Some(&(owner, key)) if owner == peer && key.len == remote.len => match direction {
                Direction::Write if !key.writable => invalid("the remote region is read-only"),
                _ => Ok(key),
            },
            _ => invalid("the remote region was not imported from this peer"),
        }
    }

    /// # Safety
    /// As for [`Transport::put_signal`](crate::Transport::put_signal).
    pub unsafe fn post_signal(
        &mut self,
        op: Op,
        transfer: Option<Transfer>,
        signal: Signal,
    ) -> Result<Outcome> {
        signal.check()?;
        let word = Place {
            region: self.key(op.peer, signal.remote, Direction::Write)?.region,
            offset: signal.offset as u64,
        };
        let (mut data, mut payload, value) = (Place::default(), &[][..], signal.value);
        if let Some(transfer) = &transfer {
            if transfer.len > self.endpoint.profile.packed {
                let note = Note::Signal { data, word, value };
                // SAFETY: the caller's promise.
                return unsafe { self.post_transfer(op, Direction::Write, transfer, Some(note)) };
            }
            transfer.check()?;
            data.region = self.key(op.peer, transfer.remote, Direction::Write)?.region;
            data.offset = transfer.remote_offset as u64;
            let source = self.regions.buffer(transfer, Protection::Read)?;
            // SAFETY: the range lies in a live region, and the caller keeps it unchanged.
            payload = unsafe { std::slice::from_raw_parts(source.base, source.len) };
        }
        if !self.has_room(op.peer)? {
            return Ok(Outcome::Retry);
        }
        let note = Note::Signal { data, word, value };
        self.post_note(op.peer, Some(op.token), note, payload)?;
        Ok(Outcome::Pending)
    }

    /// Posts a write or a read, and then the note, if any, that publishes it.
    ///
    /// # Safety
    /// As for [`Transport::put`](crate::Transport::put) or [`get`](crate::Transport::get).
    pub unsafe fn post_transfer(
        &mut self,
        op: Op,
        direction: Direction,
        transfer: &Transfer,
        note: Option<Note>,
    ) -> Result<Outcome> {
        transfer.check()?;
        let (peer, len, largest) = (op.peer, transfer.len, self.endpoint.profile.max_transfer);
        if !(1..=largest).contains(&len) {
            return Err(Error::Invalid(format!(
                "a transfer has 1 to {largest} bytes, not {len}"
            )));
        }
        let key = self.key(peer, transfer.remote, direction)?;
        let remote = ofi_sys::fi_rma_iov {
            addr: key.start + transfer.remote_offset as u64,
            len,
            key: key.key,
        };
        let local = match direction {
            Direction::Write => self.regions.buffer(transfer, Protection::Read)?,
            Direction::Read => self.regions.buffer(transfer, Protection::ReadWrite)?,
        };
        let room = self.has_room(peer)?;
        if let Some(error) = &self.jammed {
            return Err(error.clone());
        }
        let Some(route) = self.link(peer).route.filter(|_| room) else {
            return Ok(Outcome::Retry);
        };

        let slot = self.slots.take(&mut self.endpoint)?;
        let context = self.slots.context(slot, Part::Transfer);
        // SAFETY: the slot keeps the context until it completes, and the caller lends the buffer.
        let posted = unsafe {
            (self.endpoint).post_transfer(direction, route.address, local, remote, context)
        };
        if let Err(refusal) = posted {
            self.slots.give(slot);
            match refusal {
                Refusal::Again => self.refused = true,
                Refusal::Error(error @ Error::Exhausted(_)) => return Err(error),
                Refusal::Error(error) => self.end(peer, error, false),
            }
            return Ok(Outcome::Retry);
        }

        self.assign(slot, peer, Some(op.token));
        self.slots[slot].posted[Part::Transfer as usize] = true;
        let link = self.links.entry(peer).or_default();
        link.used = true;
        if direction == Direction::Write {
            link.dirty = true;
            if self.endpoint.profile.order == Order::Delivery {
                self.slots[slot].write = Some(link.writes);
                link.undelivered.push_back(link.writes);
                link.writes += 1;
            }
        }
        if let Some(note) = note {
            self.enqueue(slot, peer, note, &[]);
        }
        Ok(Outcome::Pending)
    }

    /// Sends a gone peer a note that nobody would accept, to learn whether it is still connected.
    pub fn test_connection(&mut self, peer: Peer) {
        let (Some(route), Ok(slot)) = (self.link(peer).route, self.slots.take(&mut self.endpoint))
        else {
            return;
        };
        self.assign(slot, peer, None);
        self.slots.fill(slot, &[0; HEADER], &[]);
        let context = self.slots.context(slot, Part::Note);
        let frame = self.slots.frame(slot, HEADER);
        // SAFETY: the slot keeps its context and frame until the note completes.
        let taken = unsafe { self.endpoint.post_send(route.address, frame, context) }.is_ok();
        self.slots[slot].posted[Part::Note as usize] = taken;
        self.link(peer).disconnected |= !taken;
        self.finish(slot, peer);
    }

    /// Asks a peer to answer once it has handled everything sent so far.
    pub fn post_flush(&mut self, peer: Peer, token: Option<Token>) -> Result<()> {
        let address = mem::take(&mut self.encoded);
        let posted = self.post_note(peer, None, Note::Flush, &address);
        self.encoded = address;
        posted?;
        let link = self.link(peer);
        link.flushes.push_back(token);
        link.dirty = false;
        Ok(())
    }

    /// Sends a note that its caller has no way to fail.
    pub fn post_or_end(&mut self, peer: Peer, note: Note) {
        if let Err(error) = self.post_note(peer, None, note, &[]) {
            self.end(peer, Error::Failed(error.to_string()), false);
        }
    }

    /// Sends a note now, or as soon as it may go. It fails only if there is no memory for it.
    pub fn post_note(
        &mut self,
        peer: Peer,
        token: Option<Token>,
        note: Note,
        payload: &[u8],
    ) -> Result<()> {
        let slot = self.slots.take(&mut self.endpoint)?;
        self.assign(slot, peer, token);
        self.enqueue(slot, peer, note, payload);
        Ok(())
    }

    fn assign(&mut self, slot: usize, peer: Peer, token: Option<Token>) {
        (self.slots[slot].peer, self.slots[slot].token) = (Some(peer), token);
        self.link(peer).slots += 1;
    }

    fn enqueue(&mut self, slot: usize, peer: Peer, note: Note, payload: &[u8]) {
        let link = self.links.entry(peer).or_default();
        let envelope = Envelope {
            cookie: link.route.map_or(0, |route| route.cookie),
            from: self.rank,
            sequence: link.sent,
        };
        link.sent = link.sent.wrapping_add(1);
        match note {
            Note::Doorbell => (link.doorbell, link.dirty) = (Some(slot), true),
            Note::Signal { .. } | Note::Greeting => link.dirty = true,
            _ => {}
        }
        self.slots.fill(slot, &envelope.encode(note), payload);
        (self.slots[slot].queued, self.slots[slot].after) = (true, link.writes);
        link.backlog.push_back(slot);
        if !self.pump(peer) && !mem::replace(&mut self.link(peer).listed, true) {
            self.backlogged.push(peer);
        }
    }

    /// Posts a peer's backlog, and says whether all of it went.
    fn pump(&mut self, peer: Peer) -> bool {
        let link = self.links.entry(peer).or_default();
        while let (Some(&slot), Some(route)) = (link.backlog.front(), link.route) {
            let (after, len) = (self.slots[slot].after, self.slots[slot].len);
            if !link.is_good() || link.undelivered.front().is_some_and(|&write| write < after) {
                break;
            }
            let context = self.slots.context(slot, Part::Note);
            let frame = self.slots.frame(slot, len);
            // SAFETY: the slot keeps its context and frame until the note completes.
            match unsafe { self.endpoint.post_send(route.address, frame, context) } {
                Ok(()) => {}
                Err(Refusal::Again | Refusal::Error(Error::Exhausted(_))) => break,
                Err(Refusal::Error(error)) => {
                    self.end(peer, error, false);
                    return false;
                }
            }
            link.backlog.pop_front();
            link.doorbell.take_if(|&mut doorbell| doorbell == slot);
            link.used = true;
            self.slots[slot].queued = false;
            self.slots[slot].posted[Part::Note as usize] = true;
        }
        link.backlog.is_empty()
    }

    pub fn pump_backlogs(&mut self) {
        let mut peers = mem::take(&mut self.backlogged);
        peers.retain(|&peer| {
            let stuck = !self.pump(peer);
            self.link(peer).listed = stuck;
            stuck
        });
        self.backlogged = peers;
    }

    /// Takes note that the provider has finished a part of a slot that sends to `peer`.
    pub fn handle_sent(&mut self, slot: usize, part: Part, peer: Peer, failure: Option<String>) {
        if let Some(why) = failure {
            let error = Error::Failed(format!("an operation to it failed: {why}"));
            (self.slots[slot].failed, self.link(peer).disconnected) = (true, true);
            self.end(peer, error, false);
        }
        if let Some(write) = self.slots[slot].write.filter(|_| part == Part::Transfer) {
            self.link(peer).undelivered.retain(|&other| other != write);
        }
        self.finish(slot, peer);
    }

    /// Frees a slot and reports its token, if nothing is left of its operation.
    pub fn finish(&mut self, slot: usize, peer: Peer) {
        if self.slots[slot].is_busy() {
            return;
        }
        let state = self.slots.give(slot);
        let link = self.links.entry(peer).or_default();
        link.slots -= 1;
        match (state.token, state.failed) {
            (Some(token), false) => self.events.push(Event::Completed(token, Ok(()))),
            // It is reported with the peer's end, once the cause of that is known.
            (Some(token), true) => link.failed.push(token),
            (None, _) => {}
        }
    }
}
