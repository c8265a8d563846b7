//! Reading a peer's ring, and matching or keeping the messages in it.

use taglane_request::{Bytes, Flags, Id, Status};
use taglane_tag::PackedTag;
use taglane_transports::Peer;

use super::Engine;
use super::context::is_current;
use super::landing::land;
use super::link::link_of;
use super::outbound::Control;
use super::request::Place;
use super::store::Arrival;
use super::trace::Stamp;
use super::wire::{Envelope, Kind, Packet, Raw, Verdict, Violation};
use crate::Error;

/// One poll takes at most this many packets or runs from a peer, so that a flood starves no other.
const DRAIN_LIMIT: usize = 256;

/// Why a peer's ring cannot be read any further.
#[derive(Debug)]
pub(super) enum Fault {
    Violation(Violation),
    /// There was no memory for a message. Skipping it would break the order of the rest.
    NoMemory,
}

impl From<Violation> for Fault {
    fn from(violation: Violation) -> Self {
        Self::Violation(violation)
    }
}

/// An eager message that is arriving in pieces. It joins the unexpected queue only when whole.
#[derive(Debug)]
pub(super) struct Incoming {
    envelope: Envelope,
    len: usize,
    received: usize,
    sender: u64,
    pub target: Target,
}

#[derive(Debug)]
pub(super) enum Target {
    Request(Id),
    Store(super::store::Kept),
    /// A counted receive has counted it, and wants none of its bytes.
    Nowhere,
}

#[inline(always)]
pub(super) fn status_of(tag: PackedTag, len: usize) -> Status {
    Status::new(tag.source().get(), tag.tag().get(), len)
}

impl Engine {
    /// Handles the packets that have come from a peer. Says whether there were any.
    #[inline(never)]
    pub(super) fn drain(&mut self, peer: Peer) -> bool {
        let mut handled = false;
        let expecting = !self.posted.is_empty();
        // The short way is given up once it fails, since what follows is mostly more of the same.
        let mut in_runs = true;
        for _ in 0..DRAIN_LIMIT {
            if self.link(peer).reader.peek().is_none() {
                break;
            }
            in_runs = in_runs && self.take_slots(peer);
            if !in_runs && !self.handle_next(peer) {
                break;
            }
            handled = true;
            let link = link_of(&mut self.links, peer);
            let between_messages = link.incoming.is_none();
            if link.reader.owes_credit() {
                self.return_credit(peer);
                // A run may be long, and ends at each credit.
                if in_runs {
                    break;
                }
            }
            // What follows the last expected message is cheaper left in the ring, where the next
            // receive finds it, than copied aside.
            if expecting && self.posted.is_empty() && between_messages {
                break;
            }
        }
        handled
    }

    /// Handles one packet or batch, if one has come.
    #[inline(never)]
    fn handle_next(&mut self, peer: Peer) -> bool {
        let link = link_of(&mut self.links, peer);
        let Some(header) = link.reader.peek().filter(|_| !link.gone) else {
            return false;
        };
        let handled = match link.reader.take(header) {
            Ok(raw) if header.is(Kind::Batch) => self.handle_batch(peer, raw.payload),
            Ok(raw) => self.handle_raw(peer, raw),
            Err(violation) => Err(violation.into()),
        };
        if let Err(fault) = handled {
            self.handle_fault(peer, fault);
        }
        true
    }

    #[cold]
    pub(super) fn handle_fault(&mut self, peer: Peer, fault: Fault) {
        match fault {
            Fault::Violation(Violation(why)) => self.abandon(peer, why),
            Fault::NoMemory => {
                let why = format!("no memory is left for the messages of rank {peer}");
                self.abort_link(peer, Error::Exhausted(why));
            }
        }
    }

    #[inline(never)]
    fn handle_batch(&mut self, peer: Peer, mut batch: Bytes<'_>) -> Result<(), Fault> {
        // Each header is found from the one before, so their lines would come one by one.
        for line in (0..batch.len().min(1024)).step_by(64) {
            taglane_sys::cache::prefetch(batch.as_ptr().wrapping_add(line));
        }
        self.take_run(peer, &mut batch);
        while !batch.is_empty() && !self.link(peer).gone {
            self.handle_raw(peer, Raw::take(&mut batch)?)?;
        }
        Ok(())
    }

    #[inline(always)]
    fn handle_raw(&mut self, peer: Peer, raw: Raw<'_>) -> Result<(), Fault> {
        let link = link_of(&mut self.links, peer);
        if !raw.header.is(Kind::Eager) || link.incoming.is_some() {
            return self.handle_packet(peer, raw);
        }
        let (tag, epoch) = (PackedTag::from_bits(raw.argument), raw.header.epoch());
        link.traffic.count_received(raw.payload.len());
        self.arriving = Stamp::new(peer, link.traffic.received_messages);
        self.handle_eager(peer, Envelope { tag, epoch }, raw.payload)
    }

    #[inline(never)]
    fn handle_packet(&mut self, peer: Peer, raw: Raw<'_>) -> Result<(), Fault> {
        let packet = Packet::decode(raw)?;
        let link = link_of(&mut self.links, peer);
        let new_message = match packet {
            Packet::Eager => return Err(Violation("a message began inside another").into()),
            Packet::First { len, .. } | Packet::Announce { len, .. } => Some(len),
            _ => None,
        };
        if let Some(len) = new_message {
            if link.incoming.is_some() {
                return Err(Violation("a message began inside another").into());
            }
            link.traffic.count_received(len);
        }
        self.arriving = Stamp::new(peer, link.traffic.received_messages);
        match packet {
            Packet::Eager => {}
            Packet::First {
                envelope,
                len,
                sender,
            } => self.handle_first(peer, envelope, len, sender)?,
            Packet::More(bytes) => self.handle_more(peer, bytes)?,
            Packet::Announce {
                envelope,
                len,
                sender,
                key,
            } => {
                self.handle_announce(peer, envelope, len, sender, key)?;
            }
            Packet::Clear {
                sender,
                receiver,
                len,
                key,
            } => self.handle_clear(peer, sender, receiver, len, key)?,
            Packet::Data(receiver, bytes) => self.handle_data(peer, receiver, bytes)?,
            Packet::Written(receiver) => self.handle_written(peer, receiver)?,
            Packet::Finish {
                sender,
                verdict,
                throttled,
            } => {
                link.writer.throttled = throttled;
                self.handle_finish(peer, sender, verdict)?;
            }
            Packet::Cancel(sender) => self.handle_cancel(peer, sender),
            Packet::Memory(verb, bytes) => self.handle_memory(peer, verb, bytes)?,
            Packet::Doze => link.staged.peer_dozed_at = Some(link.reader.position()),
            Packet::Goodbye => self.fail_peer(peer, super::failure::has_left(peer)),
        }
        Ok(())
    }

    /// The oldest posted receive that takes a message, with its status set.
    #[inline(always)]
    fn match_posted(&mut self, peer: Peer, envelope: Envelope, len: usize) -> Option<Id> {
        if !is_current(&self.contexts, peer, envelope) {
            return None;
        }
        let id = self.posted.take(envelope.tag)?;
        self.arrivals += 1;
        self.note_match(id, (envelope.tag, self.arrivals), len);
        Some(id)
    }

    #[inline(always)]
    fn note_match(&mut self, id: Id, (tag, order): (PackedTag, u64), len: usize) {
        let request = &mut self.requests[id];
        (request.status, request.place) = (status_of(tag, len), Place::Committed);
        (request.order, request.stamp) = (order, self.arriving);
    }

    #[inline(always)]
    fn handle_eager(
        &mut self,
        peer: Peer,
        envelope: Envelope,
        bytes: Bytes<'_>,
    ) -> Result<(), Fault> {
        let current = is_current(&self.contexts, peer, envelope);
        let Some(id) = current.then(|| self.posted.take(envelope.tag)).flatten() else {
            return self.keep(peer, envelope, (false, bytes.len(), 0), bytes);
        };
        self.arrivals += 1;
        let arrival = (envelope.tag, self.arrivals);
        if !land(&mut self.requests, &mut self.notices, id, arrival, bytes) {
            self.land_slowly(id, arrival, bytes);
        }
        Ok(())
    }

    /// Gives a whole message to the receive that has just matched it.
    #[inline(never)]
    fn land_slowly(&mut self, id: Id, arrival: (PackedTag, u64), bytes: Bytes<'_>) {
        self.note_match(id, arrival, bytes.len());
        self.requests[id].buffer.write(0, bytes);
        self.complete_receive(id);
    }

    /// Completes a receive whose message is in its buffer, or counts that message.
    #[inline(always)]
    pub(super) fn complete_receive(&mut self, id: Id) {
        if !self.requests[id].flags.contains(Flags::COUNTED) || self.count_message(id) {
            self.complete(id);
        }
    }

    /// Keeps a message, or with `announced` its key, until a receive comes.
    #[inline(never)]
    fn keep(
        &mut self,
        peer: Peer,
        envelope: Envelope,
        (announced, len, sender): (bool, usize, u64),
        bytes: Bytes<'_>,
    ) -> Result<(), Fault> {
        let mut kept = self.store.reserve(bytes.len()).or(Err(Fault::NoMemory))?;
        kept.append(bytes);
        let arrival = Arrival {
            peer,
            announced,
            len,
            sender,
            kept,
            order: self.arrivals + 1,
            stamp: self.arriving,
        };
        self.enqueue(envelope, arrival)
    }

    #[inline(always)]
    fn enqueue(&mut self, envelope: Envelope, arrival: Arrival) -> Result<(), Fault> {
        let wanted = self.is_wanted(arrival.peer, envelope);
        if self.closing {
            self.discard(arrival, Verdict::Refused);
        } else if let Err(violation) = wanted {
            self.store.release(arrival.kept);
            return Err(violation.into());
        } else if wanted == Ok(false) {
            self.discard(arrival, Verdict::Delivered);
        } else if self.unexpected.reserve_one().is_err() {
            self.store.release(arrival.kept);
            return Err(Fault::NoMemory);
        } else {
            self.arrivals = arrival.order;
            self.unexpected.push(envelope.tag, arrival);
            self.peaks.unexpected = self.peaks.unexpected.max(self.unexpected.len());
        }
        Ok(())
    }

    /// Drops a message, and tells a sender that waits.
    #[cold]
    pub(super) fn discard(&mut self, arrival: Arrival, verdict: Verdict) {
        self.store.release(arrival.kept);
        self.answer(arrival.peer, arrival.sender, verdict);
    }

    #[inline]
    pub(super) fn answer(&mut self, peer: Peer, sender: u64, verdict: Verdict) {
        if sender != 0 {
            self.queue_control(peer, Control::Finish(sender, verdict));
        }
    }

    fn handle_first(
        &mut self,
        peer: Peer,
        envelope: Envelope,
        len: usize,
        sender: u64,
    ) -> Result<(), Fault> {
        let target = match self.match_posted(peer, envelope, len) {
            Some(id) => self.target_of(id),
            None => Target::Store(self.store.begin(len).or(Err(Fault::NoMemory))?),
        };
        self.link(peer).incoming = Some(Incoming {
            envelope,
            len,
            received: 0,
            sender,
            target,
        });
        match len {
            0 => self.handle_more(peer, Bytes::from(&[][..])),
            _ => Ok(()),
        }
    }

    /// Where the pieces go of the message that a receive has just matched. A counted receive may
    /// end at any moment, so no message is left to depend on it.
    fn target_of(&mut self, id: Id) -> Target {
        if !self.requests[id].flags.contains(Flags::COUNTED) {
            return Target::Request(id);
        }
        self.complete_receive(id);
        Target::Nowhere
    }

    fn handle_more(&mut self, peer: Peer, bytes: Bytes<'_>) -> Result<(), Fault> {
        let fits = |incoming: &mut Incoming| bytes.len() <= incoming.len - incoming.received;
        let Some(mut incoming) = self.link(peer).incoming.take_if(fits) else {
            return Err(Violation("a piece belongs to no message").into());
        };
        if let Target::Store(kept) = &incoming.target
            && let Some(id) = self.match_posted(peer, incoming.envelope, incoming.len)
        {
            self.requests[id].buffer.write(0, kept.as_slice().into());
            if let Target::Store(kept) = std::mem::replace(&mut incoming.target, self.target_of(id))
            {
                self.store.release(kept);
            }
        }
        match &mut incoming.target {
            Target::Request(id) => self.requests[*id].buffer.write(incoming.received, bytes),
            Target::Store(kept) => {
                if self.store.extend(kept, bytes, incoming.len).is_err() {
                    // Failing the peer releases what was kept.
                    self.link(peer).incoming = Some(incoming);
                    return Err(Fault::NoMemory);
                }
            }
            Target::Nowhere => {}
        }
        incoming.received += bytes.len();
        if incoming.received < incoming.len {
            self.link(peer).incoming = Some(incoming);
            return Ok(());
        }
        let Incoming {
            envelope,
            len,
            sender,
            ..
        } = incoming;
        match incoming.target {
            Target::Request(id) => {
                self.answer(peer, sender, Verdict::Delivered);
                self.complete_receive(id);
                Ok(())
            }
            Target::Nowhere => {
                self.answer(peer, sender, Verdict::Delivered);
                Ok(())
            }
            Target::Store(kept) => self.enqueue(
                envelope,
                Arrival {
                    peer,
                    announced: false,
                    len,
                    sender,
                    kept,
                    order: self.arrivals + 1,
                    stamp: self.arriving,
                },
            ),
        }
    }

    fn handle_announce(
        &mut self,
        peer: Peer,
        envelope: Envelope,
        len: usize,
        sender: u64,
        key: Bytes<'_>,
    ) -> Result<(), Fault> {
        if sender == 0 {
            return Err(Violation("an announcement names no handshake").into());
        }
        let Some(id) = self.match_posted(peer, envelope, len) else {
            return self.keep(peer, envelope, (true, len, sender), key);
        };
        self.accept_announced(id, peer, sender, key);
        Ok(())
    }

    fn handle_cancel(&mut self, peer: Peer, sender: u64) {
        // A message that is not here has matched, and its own answer is on the way.
        if let Some(arrival) = self.take_withdrawn(peer, sender) {
            self.discard(arrival, Verdict::Cancelled);
        }
    }
}
