//! The fast paths that take one packet straight from its ring, with no round of polling.
//!
//! Each checks all that it can before the packet comes, when that delays no reply.

use taglane_request::{Buffer, Flags, Id, Status};
use taglane_sys::cache::{prefetch, spin};
use taglane_tag::{Context, Envelope, Pattern, Tag, Ticket};
use taglane_transports::Peer;

use super::handshakes::Step;
use super::parts::Parts;
use super::{deferred, rendezvous};
use crate::engine::peers::Link;
use crate::engine::peers::channel::wire::{FinStatus, Header, Kind, Packet, Raw};
use crate::engine::requests::{Role, State, status_of};

/// The messages that a receive from one peer accepts.
#[derive(Clone, Copy)]
struct Wanted {
    peer: Peer,
    pattern: Pattern,
    epoch: u16,
}

impl Wanted {
    #[inline(always)]
    fn new(parts: &Parts, peer: Peer, pattern: Pattern) -> Self {
        let epoch = parts.matcher.contexts().epoch(pattern.context(), peer);
        Self {
            peer,
            pattern,
            epoch,
        }
    }

    /// Whether it accepts the message that a packet begins.
    #[inline(always)]
    fn accepts(self, raw: Raw<'_>) -> bool {
        raw.header.epoch() == self.epoch && self.pattern.matches(raw.tag())
    }
}

/// What the caller of a fast path has in the engine's tables.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Own {
    Nothing,
    PostedReceive,
    Handshake,
}

/// The link to a peer, if this rank may watch its ring alone for a while: nothing waits for this
/// rank's help, and none of its other receives could be served now.
#[inline(always)]
fn link_to_watch(parts: &mut Parts, peer: Peer, own: Own) -> Option<&mut Link> {
    let has_other_receives = parts.matcher.posted().len() != usize::from(own == Own::PostedReceive);
    if !parts.peers.backlogged().is_empty()
        || parts.handshakes.len() != usize::from(own == Own::Handshake)
        || has_other_receives && !parts.peers.is_quiet(Some(peer))
    {
        return None;
    }
    let link = parts.peers.find_mut(peer)?;
    (link.allows_fast_reads() && link.is_mapped()).then_some(link)
}

/// Counts a message that was taken, and whose bytes have been copied.
#[inline(always)]
fn count_taken(parts: &mut Parts, peer: Peer, len: usize) {
    let link = parts.peers.link(peer);
    link.traffic().count_received(1, len);
    if link.reader().owes_credit() {
        parts.return_credit(peer);
    }
}

/// Receives a short message with no request, looking for it up to `polls` times.
#[inline(always)]
pub fn try_receive(
    parts: &mut Parts,
    (context, from, tag): (Context, u32, Option<Tag>),
    buffer: Buffer,
    polls: u32,
) -> Option<Status> {
    let matcher = &parts.matcher;
    let (peer, pattern) = matcher.contexts().select_one(context, from, tag)?;
    // No other message or receive comes first.
    if !(matcher.surely_lacks(peer, pattern) && matcher.posted().surely_avoids(pattern)) {
        return None;
    }
    let (wanted, _) = (Wanted::new(parts, peer, pattern), buffer.as_ptr()?);
    let link = link_to_watch(parts, peer, Own::Nothing)?;
    let header = spin(
        polls,
        #[inline(always)]
        || link.reader().watch(),
    )?;
    if !header.is(Kind::Eager) {
        return try_receive_synchronous(parts, wanted, header, buffer);
    }
    let raw = link.reader().take_if(
        header,
        #[inline(always)]
        |raw| (wanted.accepts(raw) && buffer.holds(header.len())).then_some(raw),
    )?;
    buffer.write(0, raw.payload);
    count_taken(parts, peer, header.len());
    Some(status_of(raw.tag(), header.len()))
}

/// The rest of that, for a synchronous message that has come in one packet. Its FIN leaves first.
#[inline(always)]
fn try_receive_synchronous(
    parts: &mut Parts,
    wanted: Wanted,
    header: Header,
    buffer: Buffer,
) -> Option<Status> {
    let peer = wanted.peer;
    let (head, bytes) = parts.peers.link(peer).reader().take_if(
        header,
        #[inline(always)]
        |raw| {
            let Ok(Packet::First(head, bytes)) = Packet::decode(raw) else {
                return None;
            };
            (wanted.accepts(raw) && bytes.len() == head.len && buffer.holds(head.len))
                .then_some((head, bytes))
        },
    )?;
    let delivered = FinStatus::Delivered;
    rendezvous::send_fin(&mut parts.peers, peer, head.send_handshake, delivered);
    buffer.write(0, bytes);
    count_taken(parts, peer, head.len);
    Some(status_of(head.envelope.tag, head.len))
}

/// Completes a short receive or a short synchronous send with its one packet, looking for that up
/// to `polls` times.
#[inline(always)]
pub fn try_complete(parts: &mut Parts, id: Id, polls: u32) -> Option<()> {
    let request = (parts.requests.get(id)).filter(|request| request.is(Flags::ACTIVE))?;
    let peer = request.peer();
    match (request.state(), request.role()) {
        (State::Posted(ticket), Role::Receive(pattern)) => {
            let wanted = Wanted::new(parts, peer, pattern);
            try_complete_receive(parts, (id, ticket), wanted, polls)
        }
        (State::Handshake(handshake), Role::Send(..)) => {
            try_take_fin(parts, peer, handshake, polls)
        }
        _ => None,
    }
}

#[inline(always)]
fn try_complete_receive(
    parts: &mut Parts,
    (id, ticket): (Id, Ticket),
    wanted: Wanted,
    polls: u32,
) -> Option<()> {
    let (peer, request) = (wanted.peer, &parts.requests[id]);
    let (len, access) = (request.buffer().len(), request.last_access());
    if !parts.matcher.posted().surely_leads(ticket) {
        return None;
    }
    // A long message needs this rank's help, and then others probably do too.
    let link =
        link_to_watch(parts, peer, Own::PostedReceive).filter(|link| len <= link.eager_limit())?;
    let header = spin(polls, || {
        access.inspect(|&line| prefetch(line));
        link.reader().watch()
    })?;
    let (matcher, requests) = (&mut parts.matcher, &mut parts.requests);
    let link = parts.peers.link(peer);
    link.reader().take_if(
        header,
        #[inline(always)]
        |raw| {
            let is_taken = header.is(Kind::Eager)
                && wanted.accepts(raw)
                && requests.receive_whole(id, raw.tag(), matcher.arrivals() + 1, raw.payload);
            is_taken.then_some(())
        },
    )?;
    matcher.note_match(ticket);
    count_taken(parts, peer, header.len());
    Some(())
}

#[inline(never)]
fn try_take_fin(parts: &mut Parts, peer: Peer, handshake: Id, polls: u32) -> Option<()> {
    let open = &parts.handshakes.table[handshake];
    if open.step != Step::AwaitingMatch || open.is_long_send {
        return None;
    }
    let reader = link_to_watch(parts, peer, Own::Handshake)?.reader();
    reader.take_if(spin(polls, || reader.watch())?, |raw| {
        let is_it = |named| named == handshake.bits();
        matches!(Packet::decode(raw), Ok(Packet::Fin(named, FinStatus::Delivered)) if is_it(named))
            .then_some(())
    })?;
    let request = rendezvous::close(parts, handshake);
    parts.requests.complete(request);
    if parts.peers.link(peer).reader().owes_credit() {
        parts.return_credit(peer);
    }
    Some(())
}

/// Claims a whole message that is next in the only ring that has any, and that nothing comes before.
#[inline(always)]
pub fn try_claim(parts: &mut Parts, pattern: Pattern) -> Option<(Id, Status)> {
    let (peer, header) = parts.peers.sole_arrival()?;
    if parts.handshakes.may_pull() || deferred::has_any(parts) {
        return None;
    }
    let (matcher, link) = (&mut parts.matcher, parts.peers.link(peer));
    if !(header.is(Kind::Eager) && link.allows_fast_reads() && matcher.has_few_and_none(pattern)) {
        return None;
    }
    let (id, tag) = link.reader().take_if(
        header,
        #[inline(always)]
        |raw| {
            let (tag, epoch) = (raw.tag(), header.epoch());
            let is_wanted = pattern.matches(tag)
                && matcher.contexts().is_current(peer, Envelope { tag, epoch })
                && matcher.posted().surely_refuses(tag);
            match is_wanted {
                true => Some((matcher.claim_arrival(peer, tag, raw.payload)?, tag)),
                false => None,
            }
        },
    )?;
    count_taken(parts, peer, header.len());
    Some((id, status_of(tag, header.len())))
}
