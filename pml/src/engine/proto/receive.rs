//! Starting receives, probing, and opening the contexts that they name.

use taglane_request::{Buffer, Flags, Id, Status};
use taglane_tag::{Context, PackedTag, Pattern, Tag};
use taglane_transports::Peer;

use super::parts::Parts;
use super::rendezvous;
use crate::engine::matching::{Body, FORGERY, Members, Message};
use crate::engine::peers::channel::wire::FinStatus;
use crate::engine::requests::{ANY_PEER, Role, State, status_of};
use crate::error::{Error, Result};

/// Makes the request of a receive. One from the null rank moves nothing.
#[inline(always)]
pub fn create(
    parts: &mut Parts,
    flags: Flags,
    selected: Option<(Peer, Pattern)>,
    buffer: Buffer,
) -> Result<Id> {
    let requests = &mut parts.requests;
    match selected {
        Some((peer, pattern)) => requests.create(flags, peer, Role::Receive(pattern), buffer),
        None => requests.create_null(flags - Flags::ACTIVE),
    }
}

/// Gives an active receive the oldest eligible message, or else posts it.
#[inline(always)]
pub fn start(parts: &mut Parts, id: Id, peer: Peer, pattern: Pattern) {
    parts.requests.trace_start(id);
    if !parts.matcher.has_none_from(peer) && match_waiting(parts, id, pattern) {
        return;
    }
    match expect_from(parts, peer, pattern.context()).and_then(|()| parts.matcher.post(pattern, id))
    {
        Ok(ticket) => parts.requests.set_state(id, State::Posted(ticket)),
        Err(error) => parts.requests.fail(id, error),
    }
}

/// Readies a wait for a message, so that the death of whoever could send it will be known.
#[inline(always)]
fn expect_from(parts: &mut Parts, peer: Peer, context: Context) -> Result<()> {
    if peer != ANY_PEER {
        return parts.peers.connect(peer);
    }
    parts.matcher.contexts_mut().note_wildcard(context);
    Ok(())
}

#[inline(never)]
fn match_waiting(parts: &mut Parts, id: Id, pattern: Pattern) -> bool {
    let found = parts.matcher.take(pattern);
    (found.map(|(tag, message)| deliver(parts, id, tag, message))).is_some()
}

/// Gives a receive a message that had to wait for it. This is where an unexpected RTS is answered.
#[inline(always)]
pub(super) fn deliver(parts: &mut Parts, id: Id, tag: PackedTag, message: Message) {
    let (peer, send_handshake, matched) =
        (message.peer, message.send_handshake, message.as_match(tag));
    parts.requests.note_match(id, matched);
    let payload = match message.body {
        Body::Requeued(earlier) => return parts.requests.await_requeued(id, earlier),
        Body::Fetched(earlier) => {
            parts.release_fetched(peer, matched.len);
            return parts.requests.await_requeued(id, earlier);
        }
        Body::Rts(key, attended) => {
            let id = parts.requests.destination(id, peer, true);
            rendezvous::accept_rts(parts, id, peer, send_handshake, key.bytes(), attended);
            key
        }
        Body::Eager(payload) => {
            let id = parts.requests.destination(id, peer, false);
            parts.requests[id].buffer().write(0, payload.bytes());
            rendezvous::send_fin(&mut parts.peers, peer, send_handshake, FinStatus::Delivered);
            parts.requests.complete_receive(id);
            payload
        }
    };
    parts.release(peer, payload);
}

/// Drops a message, and tells its sender if that waits for a FIN.
#[cold]
pub(super) fn discard(parts: &mut Parts, message: Message, status: FinStatus) {
    match message.body {
        Body::Requeued(receive) => parts.requests.end_requeued(receive),
        Body::Fetched(receive) => {
            parts.release_fetched(message.peer, message.len);
            parts.requests.end_requeued(receive);
        }
        Body::Eager(payload) | Body::Rts(payload, _) => parts.release(message.peer, payload),
    }
    rendezvous::send_fin(
        &mut parts.peers,
        message.peer,
        message.send_handshake,
        status,
    );
}

/// The status of the oldest eligible message that has arrived. With no such message, and nobody
/// left who could send one, it is an error.
#[inline(always)]
pub fn peek(parts: &mut Parts, peer: Peer, pattern: Pattern) -> Result<Option<Status>> {
    if let Some((tag, message)) = parts.matcher.peek(pattern) {
        return Ok(Some(status_of(tag, message.len)));
    }
    parts.requests.check_open()?;
    expect_from(parts, peer, pattern.context())?;
    match peer {
        ANY_PEER if !parts.peers.faults().is_empty() => {
            check_any_source(parts, pattern.context()).map(|()| None)
        }
        _ => Ok(None),
    }
}

/// An error if every other member of a context is gone, and this rank has sent itself nothing and
/// has not said that it may. It names a member that did not close in good order, if there is one.
pub(super) fn check_any_source(parts: &Parts, context: Context) -> Result<()> {
    let (rank, faults) = (parts.peers.rank(), parts.peers.faults());
    let others = || (parts.matcher.contexts().members(context).iter()).filter(|&peer| peer != rank);
    if faults.is_empty()
        || parts.matcher.contexts().is_kept_open(context)
        || others().any(|peer| faults.gone(peer).is_none())
        || expects_from_itself(parts)
    {
        return Ok(());
    }
    let gone = others().filter_map(|peer| faults.gone(peer));
    let first = gone.min_by_key(|error| error.is_orderly_close());
    first.cloned().map_or(Ok(()), Err)
}

/// Whether this rank has sent itself something that it has not read yet.
pub fn expects_from_itself(parts: &Parts) -> bool {
    let link = parts.peers.find(parts.peers.rank());
    link.is_some_and(|link| link.has_arrival() || link.has_backlog())
}

/// Starts the receive of a message that a matched probe has claimed.
pub fn start_claimed(parts: &mut Parts, flags: Flags, claim: Id, buffer: Buffer) -> Result<Id> {
    parts.requests.check_open()?;
    if !parts.matcher.is_claimed(claim) {
        return Err(Error::Stale);
    }
    let id = (parts.requests).create(flags, ANY_PEER, Role::Other, buffer)?;
    parts.requests.trace_start(id);
    match parts.matcher.take_claimed(claim) {
        Some((tag, message)) => deliver(parts, id, tag, message),
        None => parts.requests.complete(id),
    }
    Ok(id)
}

/// Opens a context. Messages may have arrived for it already, and their sources are checked now.
pub fn open_context(
    parts: &mut Parts,
    context: Context,
    rank: u32,
    members: Members,
) -> Result<()> {
    parts.requests.check_open()?;
    let size = parts.peers.size();
    if let Some(rank) = members.iter().find(|&peer| !parts.peers.is_peer(peer)) {
        return Err(Error::NoSuchRank { rank, size });
    }
    (parts.matcher.contexts_mut()).open(context, rank, members.clone())?;
    members.iter().for_each(|peer| parts.peers.hold(peer));
    let is_forged = |tag: PackedTag, message: &Message| {
        tag.context() == context && members.get(tag.source().get()) != Some(message.peer)
    };
    for (_, message) in parts.matcher.take_where(is_forged) {
        parts.peers.reject(message.peer, FORGERY);
        discard(parts, message, FinStatus::Refused);
    }
    Ok(())
}

// The fast paths.

/// Posts a receive from one rank, if plainly no message waits for it and its link allows.
#[inline(always)]
pub fn try_post(
    parts: &mut Parts,
    (context, from, tag): (Context, u32, Option<Tag>),
    buffer: Buffer,
    cookie: Option<u64>,
) -> Option<Id> {
    let (peer, pattern) = parts.matcher.contexts().select_one(context, from, tag)?;
    if !(parts.peers.find(peer)?.allows_fast_paths()
        && parts.matcher.can_post_at_once(peer, pattern))
    {
        return None;
    }
    let request = (peer, Role::Receive(pattern), buffer);
    (parts.requests).create_posted(
        request,
        cookie,
        #[inline(always)]
        |id| parts.matcher.post_reserved(pattern, id),
    )
}

/// Receives from one rank an unexpected message whose bytes are all here, with no request.
#[inline(always)]
pub fn try_take(
    parts: &mut Parts,
    (context, from, tag): (Context, u32, Option<Tag>),
    buffer: &Buffer,
) -> Option<Status> {
    let (_, pattern) = parts.matcher.contexts().select_one(context, from, tag)?;
    if !may_skip_requests(parts) {
        return None;
    }
    let taken = (parts.matcher).take_if(pattern, |message| try_copy(message, buffer))?;
    Some(release(parts, taken))
}

/// As [`try_take`], for a message that a matched probe has claimed.
#[inline(always)]
pub fn try_take_claimed(parts: &mut Parts, claim: Id, buffer: &Buffer) -> Option<Status> {
    if !(may_skip_requests(parts) && try_copy(parts.matcher.claimed(claim)?, buffer)) {
        return None;
    }
    let taken = parts.matcher.take_claimed(claim)?;
    Some(release(parts, taken))
}

#[inline(always)]
fn may_skip_requests(parts: &mut Parts) -> bool {
    !parts.requests.is_closed() && parts.requests.trace().is_none()
}

/// Copies a message to `buffer`, if it needs nothing more. It is copied while still in its queue,
/// because a read of bytes that have just been moved waits for every earlier store.
#[inline(always)]
fn try_copy(message: &Message, buffer: &Buffer) -> bool {
    match &message.body {
        Body::Eager(payload) if message.send_handshake == 0 && buffer.holds(message.len) => {
            buffer.write(0, payload.bytes());
            true
        }
        _ => false,
    }
}

#[inline(always)]
fn release(parts: &mut Parts, (tag, message): (PackedTag, Message)) -> Status {
    if let Body::Eager(payload) = message.body {
        parts.release(message.peer, payload);
    }
    status_of(tag, message.len)
}
