//! Reading a peer's ring, and matching or queueing the messages in it.

use taglane_request::{Buffer, Bytes, Flags, Id};
use taglane_tag::{Envelope, FEW};
use taglane_transports::{Failure, Peer};

use super::flow;
use super::parts::Parts;
use super::receive::discard;
use super::rendezvous;
use crate::engine::diag::trace::Serial;
use crate::engine::matching::{Body, FORGERY, INLINE, Matcher, Message};
use crate::engine::peers::channel::wire::{
    FinStatus, Kind, MessageHead, Packet, Raw, SendFlags, Violation, WholeMessages,
};
use crate::engine::peers::{Partial, Sink};
use crate::engine::requests::{Match, Requests};
use crate::error::Error;

/// One poll takes at most this many packets or runs from a peer. More would save a little time in
/// a stream, and let a flood keep the other peers waiting.
const READ_LIMIT: usize = 256;

/// A longer message to this rank itself always has a rendezvous. That costs little beside its copy,
/// and lets it stay at its sender if its receive is too short.
const LONGEST_OWN: usize = 256 << 10;

/// Handles a packet that belongs to a part above this one, given its argument and payload.
pub trait Upper: FnMut(&mut Parts, Peer, u64, Bytes<'_>) -> Result<(), Violation> {}

impl<F: FnMut(&mut Parts, Peer, u64, Bytes<'_>) -> Result<(), Violation>> Upper for F {}

/// Why a peer's ring cannot be read any further.
#[derive(Debug)]
enum Stop {
    Violation(Violation),
    /// There was no memory for a message. Skipping it would break the order of the rest.
    NoMemory,
}

impl From<Violation> for Stop {
    fn from(violation: Violation) -> Self {
        Self::Violation(violation)
    }
}

/// The signs of what the program may be waiting for.
#[derive(Clone, Copy)]
struct Awaited {
    posted: usize,
    has_handshakes: bool,
    has_unexpected: bool,
}

impl Awaited {
    #[inline(always)]
    fn of(parts: &Parts) -> Self {
        Self {
            posted: parts.matcher.posted().len(),
            has_handshakes: parts.handshakes.len() != 0,
            has_unexpected: parts.matcher.waiting() != 0,
        }
    }

    /// Whether a last receive or handshake has ended since, or a probe now has a message to find.
    /// Programs keep a few receives posted for long, so those are not counted.
    #[inline(always)]
    fn may_have_come(self, now: Self) -> bool {
        now.posted <= FEW
            && (now.posted < self.posted
                || self.has_handshakes && !now.has_handshakes
                || now.has_unexpected && !self.has_unexpected)
    }
}

/// Handles the packets that have come from a peer. Says whether there were any.
#[inline(never)]
pub fn read_ring(parts: &mut Parts, peer: Peer, mut upper: impl Upper) -> bool {
    let (mut handled, before) = (false, Awaited::of(parts));
    let had_stream = parts.peers.link(peer).backlog().stream().is_some();
    // The fast path is given up once it fails, since what follows is mostly more of the same.
    let mut in_runs = true;
    for _ in 0..READ_LIMIT {
        let link = parts.peers.link(peer);
        let Some(header) = link.reader().peek() else {
            break;
        };
        // In an exchange, a rank that has just had its CTS writes before it reads. Otherwise the two
        // directions would take turns, each reading lines that are still in the other's cache.
        if header.is(Kind::Data) && !had_stream && link.backlog().stream().is_some() {
            break;
        }
        in_runs = in_runs && take_slots(parts, peer);
        if !in_runs && !handle_next(parts, peer, &mut upper) {
            break;
        }
        handled = true;
        let link = parts.peers.link(peer);
        let between_messages = !link.has_partial();
        if link.reader().owes_credit() {
            parts.return_credit(peer);
            // A run may be long, and ends at each credit.
            if in_runs {
                break;
            }
        }
        // What follows the last expected packet is cheaper left in the ring, where the next
        // receive finds it, than copied aside. Even a look at the next slot costs a cache miss.
        if between_messages && before.may_have_come(Awaited::of(parts)) {
            break;
        }
    }
    handled
}

/// Handles one packet or batch, if one has come.
#[inline(never)]
fn handle_next(parts: &mut Parts, peer: Peer, upper: &mut impl Upper) -> bool {
    let link = parts.peers.link(peer);
    let Some(header) = link.reader().peek().filter(|_| !link.is_closed()) else {
        return false;
    };
    let handled = match link.reader().take(header) {
        Ok(raw) if header.is(Kind::Batch) => handle_batch(parts, peer, raw, upper),
        Ok(raw) if header.is(Kind::Switch) => {
            (parts.peers.handle_switch(peer, raw.argument, raw.payload)).map_err(Stop::from)
        }
        Ok(raw) => handle_packet(parts, peer, raw, upper),
        Err(violation) => Err(violation.into()),
    };
    match handled {
        Ok(()) => {}
        Err(Stop::Violation(Violation(why))) => parts.peers.reject(peer, why),
        Err(Stop::NoMemory) => parts.peers.give_up(peer, flow::no_memory(peer)),
    }
    true
}

/// The only error of a copy is a lack of memory.
impl From<Error> for Stop {
    fn from(_: Error) -> Self {
        Self::NoMemory
    }
}

#[inline(never)]
fn handle_batch(
    parts: &mut Parts,
    peer: Peer,
    raw: Raw<'_>,
    upper: &mut impl Upper,
) -> Result<(), Stop> {
    let mut batch = raw.unstamp(parts.peers.link(peer).reader().position())?;
    // Each header is found from the one before, so their lines would otherwise come one by one.
    for line in (0..batch.len().min(1024)).step_by(64) {
        taglane_sys::cache::prefetch(batch.as_ptr().wrapping_add(line));
    }
    take_run(parts, peer, &mut batch);
    while !batch.is_empty() && !parts.peers.link(peer).is_closed() {
        handle_packet(parts, peer, Raw::take(&mut batch)?, upper)?;
    }
    Ok(())
}

#[inline(always)]
fn handle_packet(
    parts: &mut Parts,
    peer: Peer,
    raw: Raw<'_>,
    upper: &mut impl Upper,
) -> Result<(), Stop> {
    match Packet::decode(raw)? {
        Packet::Eager(envelope, bytes) => {
            let head = MessageHead {
                envelope,
                len: bytes.len(),
                send_handshake: 0,
                flags: SendFlags::default(),
            };
            handle_eager(parts, peer, head, bytes)?
        }
        Packet::First(head, bytes) => handle_first(parts, peer, head, bytes)?,
        Packet::More(bytes) => handle_more(parts, peer, bytes)?,
        Packet::Rts(head, key) => handle_rts(parts, peer, head, key)?,
        Packet::Cts(ends, len, key) => rendezvous::handle_cts(parts, peer, ends, len, key)?,
        Packet::Data(receiver, bytes) => rendezvous::handle_data(parts, peer, receiver, bytes)?,
        Packet::PutDone(receiver) => rendezvous::handle_put_done(parts, peer, receiver)?,
        Packet::Fin(send_handshake, status) => {
            rendezvous::handle_fin(parts, peer, send_handshake, status)?
        }
        // A message that is not here has matched, and its own FIN is on the way.
        Packet::Cancel(send_handshake) => {
            if let Some(message) = parts.matcher.take_cancelled(peer, send_handshake) {
                discard(parts, message, FinStatus::Cancelled);
            }
        }
        Packet::Rma(verb, bytes) => upper(parts, peer, verb, bytes)?,
        Packet::Waits(origin, number) => flow::handle_waits(parts, peer, origin, number),
        Packet::Contexts(opened, offers) => parts.peers.handle_contexts(peer, opened, offers)?,
        Packet::Park => parts.peers.handle_park(peer),
        Packet::Goodbye(why) => {
            (parts.peers).fail(peer, Error::left(peer, Failure::from_number(why)))
        }
    }
    Ok(())
}

/// Counts a message whose first packet has come.
#[inline(always)]
fn begin_message(parts: &mut Parts, peer: Peer, len: usize) -> Result<Serial, Violation> {
    let link = parts.peers.link(peer);
    match link.has_partial() {
        true => Err(Violation("a message began inside another")),
        false => Ok(Serial::new(peer, link.traffic().count_received(1, len))),
    }
}

/// Records a message in the oldest posted receive that takes it, and gives the request whose buffer
/// gets its bytes.
#[inline(always)]
fn match_posted(
    parts: &mut Parts,
    peer: Peer,
    head: MessageHead,
    serial: Serial,
    is_rts: bool,
) -> Option<Id> {
    let (id, order) = parts.matcher.match_arrival(peer, head.envelope)?;
    let matched = Match::new(head.envelope.tag, head.len, order, serial);
    parts.requests.note_match(id, matched);
    Some(parts.requests.destination(id, peer, is_rts))
}

/// Queues a message that no receive has taken, unless it is to be dropped.
#[inline(always)]
fn queue_unexpected(
    parts: &mut Parts,
    (peer, serial): (Peer, Serial),
    head: MessageHead,
    body: Body,
) -> Result<(), Stop> {
    let (Envelope { tag, epoch }, matcher) = (head.envelope, &mut parts.matcher);
    let arrival = Match::new(tag, head.len, 0, serial);
    let mut message = Message::new(peer, arrival, head.send_handshake, body);
    let (status, outcome) = if parts.requests.is_closed() {
        (FinStatus::Refused, Ok(()))
    } else if matcher.contexts().has_freed(tag.context(), peer, epoch) {
        (FinStatus::Delivered, Ok(()))
    } else if matcher.contexts().is_forged(peer, tag) {
        (FinStatus::Refused, Err(Violation(FORGERY).into()))
    } else if !matcher.reserve() {
        (FinStatus::Refused, Err(Stop::NoMemory))
    } else {
        message.order = matcher.next_order();
        let ticket = matcher.push(tag, message);
        if head.flags.held && head.send_handshake != 0 {
            flow::handle_held(parts, peer, ticket);
        }
        return Ok(());
    };
    discard(parts, message, status);
    outcome
}

/// Matches or queues a message that has come in one packet.
#[inline(always)]
fn handle_eager(
    parts: &mut Parts,
    peer: Peer,
    head: MessageHead,
    bytes: Bytes<'_>,
) -> Result<(), Stop> {
    let (len, tag) = (head.len, head.envelope.tag);
    let serial = begin_message(parts, peer, len)?;
    let Some((id, order)) = parts.matcher.match_arrival(peer, head.envelope) else {
        let body = Body::Eager(parts.matcher.budget_mut().copy(peer, bytes)?);
        return queue_unexpected(parts, (peer, serial), head, body);
    };
    let delivered = FinStatus::Delivered;
    rendezvous::send_fin(&mut parts.peers, peer, head.send_handshake, delivered);
    copy_whole(
        parts,
        (id, peer),
        Match::new(tag, len, order, serial),
        bytes,
    );
    Ok(())
}

/// Copies a whole message to the receive that has just matched it.
#[inline(always)]
fn copy_whole(parts: &mut Parts, (id, peer): (Id, Peer), matched: Match, bytes: Bytes<'_>) {
    if !(parts.requests).receive_whole(id, matched.tag, matched.order, bytes) {
        parts.requests.note_match(id, matched);
        let id = parts.requests.destination(id, peer, false);
        parts.requests[id].buffer().write(0, bytes);
        parts.requests.complete_receive(id);
    }
}

/// The fast path of a message from this rank to itself, as to a neighbour in a periodic grid. If it
/// overtakes nothing and its receive is posted, it is copied there with no packet.
#[inline(never)]
pub fn try_deliver_own(parts: &mut Parts, envelope: Envelope, buffer: &Buffer) -> bool {
    let (peer, len) = (parts.peers.rank(), buffer.len());
    if let Some(bytes) = buffer.as_bytes().filter(|_| len <= LONGEST_OWN)
        && let Some(link) = parts.peers.find_mut(peer)
        && link.allows_fast_reads()
        && !(link.has_arrival() || link.has_backlog())
        && let Some((id, order)) = parts.matcher.match_arrival(peer, envelope)
    {
        link.traffic().count_eager(len);
        let serial = Serial::new(peer, link.traffic().count_received(1, len));
        copy_whole(
            parts,
            (id, peer),
            Match::new(envelope.tag, len, order, serial),
            bytes,
        );
        parts.peers.request_wake();
        return true;
    }
    false
}

/// Answers an RTS whose receive is posted. Any other waits in the unexpected queue, until
/// `receive::deliver` gives it to a receive.
#[inline(never)]
fn handle_rts(
    parts: &mut Parts,
    peer: Peer,
    head: MessageHead,
    key: Bytes<'_>,
) -> Result<(), Stop> {
    let serial = begin_message(parts, peer, head.len)?;
    if head.send_handshake == 0 {
        return Err(Violation("a request to send names no handshake").into());
    }
    let Some(id) = match_posted(parts, peer, head, serial, true) else {
        let key = parts.matcher.budget_mut().copy(peer, key)?;
        let body = Body::Rts(key, head.flags.attended);
        return queue_unexpected(parts, (peer, serial), head, body);
    };
    rendezvous::accept_rts(
        parts,
        id,
        peer,
        head.send_handshake,
        key,
        head.flags.attended,
    );
    Ok(())
}

#[inline(never)]
fn handle_first(
    parts: &mut Parts,
    peer: Peer,
    head: MessageHead,
    bytes: Bytes<'_>,
) -> Result<(), Stop> {
    if bytes.len() == head.len {
        return handle_eager(parts, peer, head, bytes);
    } else if !bytes.is_empty() {
        return Err(Violation("a message's first packet has only some of its bytes").into());
    }
    let serial = begin_message(parts, peer, head.len)?;
    let sink = match match_posted(parts, peer, head, serial, false) {
        Some(id) => sink_of(&mut parts.requests, id),
        None => Sink::Copy(parts.matcher.budget_mut().begin(peer, head.len)?),
    };
    parts.peers.link(peer).keep_partial(Partial {
        head,
        received: 0,
        serial,
        sink,
    });
    Ok(())
}

/// Where the pieces go of the message that a receive has just matched. A counted receive may end
/// at any moment, so no message is left to depend on it.
fn sink_of(requests: &mut Requests, id: Id) -> Sink {
    if !requests[id].is(Flags::COUNTED) {
        return Sink::Receive(id);
    }
    requests.complete_receive(id);
    Sink::Nowhere
}

#[inline(never)]
fn handle_more(parts: &mut Parts, peer: Peer, bytes: Bytes<'_>) -> Result<(), Stop> {
    let Some(mut partial) = parts.peers.link(peer).take_partial(bytes.len()) else {
        return Err(Violation("a piece belongs to no message").into());
    };
    let (head, serial, len) = (partial.head, partial.serial, partial.head.len);
    // A receive may have been posted since the last piece.
    if let Sink::Copy(payload) = &partial.sink
        && let Some(id) = match_posted(parts, peer, head, serial, false)
    {
        parts.requests[id].buffer().write(0, payload.bytes());
        let sink = sink_of(&mut parts.requests, id);
        if let Sink::Copy(payload) = std::mem::replace(&mut partial.sink, sink) {
            parts.release(peer, payload);
        }
    }
    let mut stored = Ok(());
    match &mut partial.sink {
        Sink::Receive(id) => parts.requests[*id].buffer().write(partial.received, bytes),
        Sink::Copy(payload) => {
            stored = parts.matcher.budget_mut().extend(peer, payload, bytes, len)
        }
        Sink::Nowhere => {}
    }
    partial.received += bytes.len();
    if partial.received < len || stored.is_err() {
        // After an error the peer is given up, which releases what was copied.
        parts.peers.link(peer).keep_partial(partial);
        return Ok(stored?);
    }
    match partial.sink {
        Sink::Copy(payload) => {
            return queue_unexpected(parts, (peer, serial), head, Body::Eager(payload));
        }
        Sink::Receive(id) => parts.requests.complete_receive(id),
        Sink::Nowhere => {}
    }
    rendezvous::send_fin(
        &mut parts.peers,
        peer,
        head.send_handshake,
        FinStatus::Delivered,
    );
    Ok(())
}

// The fast path: runs of whole messages that come in the order of their receives, or that no
// receive waits for.

/// Takes a run from the slots at the front of a peer's ring. Says whether it took any message.
#[inline(always)]
fn take_slots(parts: &mut Parts, peer: Peer) -> bool {
    let mut slots = parts.peers.link(peer).reader().slots();
    let taken = take_run(parts, peer, &mut slots);
    parts.peers.link(peer).reader().pass(slots);
    taken
}

#[inline(always)]
fn take_run<'a>(parts: &mut Parts, peer: Peer, packets: &mut impl WholeMessages<'a>) -> bool {
    let (link, matcher) = (parts.peers.link(peer), &mut parts.matcher);
    let Some(first) = packets.front().filter(|_| link.allows_fast_reads()) else {
        return false;
    };
    let (tag, epoch) = (first.tag(), first.header.epoch());
    if !matcher.contexts().is_current(peer, Envelope { tag, epoch }) {
        return false;
    }
    let (before, checked) = (matcher.arrivals(), signature(first));
    let bytes = match matcher.posted().surely_refuses(tag) {
        true => queue_run(matcher, peer, packets, checked),
        false => deliver_run(matcher, &mut parts.requests, packets, checked),
    };
    let count = matcher.arrivals() - before;
    link.traffic().count_received(count, bytes);
    count != 0
}

/// A message's source, context and epoch, which are checked once for a run that shares them.
#[inline(always)]
fn signature(raw: Raw<'_>) -> u64 {
    raw.argument << 24 | u64::from(raw.header.epoch())
}

/// Delivers messages while each has the given signature and the oldest receive takes it. Gives the
/// sum of their lengths. It borrows the two parts apart, so that they are known not to alias.
#[inline(never)]
fn deliver_run<'a>(
    matcher: &mut Matcher,
    requests: &mut Requests,
    packets: &mut impl WholeMessages<'a>,
    checked: u64,
) -> usize {
    let mut bytes = 0;
    while let Some(raw) = packets.front().filter(|&raw| signature(raw) == checked)
        && let tag = raw.tag()
        && matcher.match_oldest(tag, |id, order| {
            requests.receive_whole(id, tag, order, raw.payload)
        })
    {
        packets.skip(raw.payload.len());
        bytes += raw.payload.len();
        // A look at the next slot would be a cache miss, which holds up the program's reply.
        if matcher.posted().is_empty() {
            break;
        }
    }
    bytes
}

/// Queues tiny messages while each has the given signature and no receive could take it. Gives the
/// sum of their lengths.
#[inline(never)]
fn queue_run<'a>(
    matcher: &mut Matcher,
    peer: Peer,
    packets: &mut impl WholeMessages<'a>,
    checked: u64,
) -> usize {
    let mut bytes = 0;
    while let Some(raw) = packets.front().filter(|&raw| signature(raw) == checked)
        && let (tag, len) = (raw.tag(), raw.payload.len())
        && len < INLINE
        && matcher.posted().surely_refuses(tag)
        && matcher.reserve()
        && let Ok(payload) = matcher.budget_mut().copy(peer, raw.payload)
    {
        let arrival = Match::new(tag, len, matcher.next_order(), Serial::default());
        matcher.push(tag, Message::new(peer, arrival, 0, Body::Eager(payload)));
        packets.skip(len);
        bytes += len;
        // A probe may be waiting for it, and a look at the next slot would be a cache miss.
        if matcher.waiting() == 1 {
            break;
        }
    }
    bytes
}
