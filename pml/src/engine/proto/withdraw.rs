//! Ending requests and messages early: by a cancel or a drop, with their communicator, or because
//! their peer is gone.

use taglane_request::{Flags, Id};
use taglane_tag::{Context, PackedTag};
use taglane_transports::{Peer, Recall};

use super::handshakes::Step;
use super::parts::Parts;
use super::receive::{check_any_source, deliver, discard};
use super::{deferred, rendezvous};
use crate::engine::matching::{Body, Message};
use crate::engine::peers::channel::wire::FinStatus;
use crate::engine::peers::{Control, Sink};
use crate::engine::requests::{ANY_PEER, State};
use crate::error::{Error, Result};

/// Asks for a request to be withdrawn. It still has to complete: either cancelled, with nothing
/// moved, or as if this had not been called.
pub fn cancel(parts: &mut Parts, id: Id) -> Result<()> {
    if !parts.requests.begin_cancel(id)? {
        return Ok(());
    }
    let request = &parts.requests[id];
    match request.state() {
        _ if request.is(Flags::COUNTED) => {
            (parts.requests.take_tickets(id)).for_each(|ticket| parts.matcher.unpost(ticket))
        }
        State::Posted(ticket) => parts.matcher.unpost(ticket),
        State::Queued(ticket) => {
            let link = parts.peers.link(request.peer());
            link.backlog().remove_send(ticket);
            link.update_direct();
        }
        // Only the receiver knows whether it has matched, so its FIN decides.
        State::Handshake(handshake) if parts.handshakes.is_unmatched(handshake) => {
            parts
                .peers
                .queue_control(request.peer(), Control::Cancel(handshake));
            return Ok(());
        }
        _ => return Ok(()),
    }
    parts.requests.complete_cancelled(id);
    Ok(())
}

/// Frees a request. With a context, a receive ends as if it had never been posted: it is withdrawn,
/// or its message is requeued. If its buffer stays in use, `cookie` is called, and queued when that
/// ends.
pub fn abandon(parts: &mut Parts, id: Id, context: Option<Context>, cookie: impl FnOnce() -> u64) {
    let is_receive = parts.requests.get(id).is_some_and(|r| !r.is_send());
    if is_receive && context.is_some() {
        // The handle is live, and a cancel has no other error.
        let _ = cancel(parts, id);
    }
    let context = context.filter(|_| !parts.requests.is_closed());
    if let Some(matched) = context.and_then(|context| parts.requests.matched(id, context)) {
        let members = parts.matcher.contexts().members(matched.tag.context());
        let peer = members.get(matched.tag.source().get()).unwrap_or(ANY_PEER);
        let body = Body::Requeued(parts.requests.requeue(id, cookie));
        requeue(parts, matched.tag, Message::new(peer, matched, 0, body));
    } else if parts.requests.free(id) {
        parts.requests.set_cookie(id, cookie());
    }
    deferred::resume(parts);
}

/// Puts a message that a matched probe has claimed back in its place.
pub fn unclaim(parts: &mut Parts, claim: Id) {
    match parts.matcher.take_claimed(claim) {
        Some((_, message)) if parts.requests.is_closed() => {
            discard(parts, message, FinStatus::Refused)
        }
        Some((tag, message)) => requeue(parts, tag, message),
        None => {}
    }
}

pub(super) fn requeue(parts: &mut Parts, tag: PackedTag, message: Message) {
    // A probe that sleeps may be waiting for it.
    parts.peers.request_wake();
    if let Some((id, message)) = parts.matcher.requeue(tag, message) {
        deliver(parts, id, tag, message);
    }
}

/// Lets a cancelled request that is not persistent end by itself, with no further use of its
/// buffer, if that needs nothing from its peer. A send that only its peer could release costs the
/// connection, and then fails. Says whether the request has been freed.
pub fn release_buffer(parts: &mut Parts, id: Id) -> bool {
    let (peer, is_send) = (parts.requests[id].peer(), parts.requests[id].is_send());
    let unshared = match parts.requests[id].state() {
        State::Handshake(handshake) => unshare_buffer(parts, handshake, is_send),
        _ => true,
    };
    if unshared && parts.requests.stop_using_buffer(id).is_ok() {
        return parts.requests.free(id);
    }
    if is_send {
        let cause = "this rank gave it up after a panic, to get a buffer back";
        parts.peers.give_up(peer, Error::lost(peer, cause));
    }
    false
}

/// Makes sure that neither a device nor the peer touches a handshake's buffer, if that can be done.
fn unshare_buffer(parts: &mut Parts, id: Id, is_send: bool) -> bool {
    let handshake = &mut parts.handshakes.table[id];
    if handshake.packed().is_some() {
        return true;
    }
    if handshake.is_lent {
        let is_recalled = rendezvous::recall(&mut parts.peers, handshake) != Recall::Busy;
        if is_recalled {
            rendezvous::release_keys(&mut parts.peers, handshake);
        }
        return is_recalled;
    }
    let (link, is_pinned) = (parts.peers.link(handshake.peer), handshake.pinned.is_some());
    // A receiver that holds the sender's key has pinned its buffer to pull. It has sent no key, or
    // has recalled the one that it lent.
    let is_revocable = link.is_mapped() && (is_send || handshake.imported.is_some());
    if handshake.is_in_device() || is_pinned && !is_revocable {
        return false;
    }
    if is_send && (is_pinned || handshake.gaps.is_some()) {
        link.writer().revoke_keys();
    }
    rendezvous::release_keys(&mut parts.peers, handshake);
    true
}

/// Frees a context: cancels its posted receives, and drops its messages. Its sends carry on.
pub fn close_context(parts: &mut Parts, context: Context) {
    let members = parts.matcher.contexts().members(context).clone();
    parts.matcher.contexts_mut().close(context);
    members.iter().for_each(|peer| parts.peers.release(peer));
    for id in (parts.matcher).unpost_where(|pattern, _| pattern.context() == context) {
        if parts.requests.is_active(id) {
            parts.requests.complete_cancelled(id);
        }
    }
    for (_, message) in parts.matcher.take_where(|tag, _| tag.context() == context) {
        discard(parts, message, FinStatus::Delivered);
    }
}

/// Starts nothing more, fails the posted receives, and refuses every message from now on.
pub fn close_all(parts: &mut Parts) {
    parts.requests.close();
    parts.peers.forbid_fast_paths();
    for id in parts.matcher.unpost_where(|_, _| true) {
        parts.requests.fail(id, Error::Closed);
    }
    for (_, message) in parts.matcher.take_where(|_, _| true) {
        discard(parts, message, FinStatus::Refused);
    }
    for claim in parts.matcher.claims() {
        unclaim(parts, claim);
    }
    deferred::resume(parts);
}

/// Fails the requests that depend on a peer that is gone. Its unexpected messages stay queued: an
/// eager one is still delivered, and an RTS fails the receive that matches it.
#[cold]
pub fn fail_peer(parts: &mut Parts, peer: Peer, error: &Error) {
    let (requests, matcher) = (&mut parts.requests, &mut parts.matcher);
    let mut failed = matcher.unpost_where(|_, id| requests[id].peer() == peer);
    if let Some(link) = parts.peers.find_mut(peer) {
        match link.take_partial(0).map(|partial| partial.sink) {
            Some(Sink::Receive(id)) => failed.push(id),
            Some(Sink::Copy(payload)) => _ = matcher.budget_mut().release(peer, payload),
            Some(Sink::Nowhere) | None => {}
        }
        std::iter::from_fn(|| link.rings()?.pop_deferred(false))
            .for_each(|id| requests.complete(id));
        failed.extend(std::iter::from_fn(|| link.rings()?.pop_deferred(true)));
        failed.extend(std::iter::from_fn(|| link.staging()?.pop_unsealed()));
        let queued = std::iter::from_fn(|| link.backlog().pop_send());
        failed.extend(queued.filter(|&id| !matches!(requests[id].state(), State::Handshake(_))));
    }
    for id in failed {
        requests.fail(id, error.clone());
    }
    // One that has a put or get in the device ends with that, when its memory is free again.
    let open = parts.handshakes.table.iter();
    let open = open.filter(|(_, open)| open.peer == peer && !open.is_in_device());
    for (id, step) in open.map(|(id, open)| (id, open.step)).collect::<Vec<_>>() {
        let request = rendezvous::close(parts, id);
        // A peer that closes its worker has answered every message that it matched.
        let is_unmatched = step == Step::AwaitingMatch && error.is_close();
        match is_unmatched && parts.requests[request].is(Flags::CANCELLING) {
            true => parts.requests.complete_cancelled(request),
            false => parts.requests.fail(request, error.clone()),
        }
    }
}

/// Drops what matching keeps of a guest that has no context, and says whether nothing is left.
pub fn forget_guest(parts: &mut Parts, peer: Peer) -> bool {
    if !parts.matcher.has_none_from(peer) {
        for (_, message) in parts.matcher.take_where(|_, message| message.peer == peer) {
            discard(parts, message, FinStatus::Refused);
        }
    }
    parts.matcher.contexts_mut().forget(peer);
    parts.matcher.budget_mut().forget(peer);
    parts.standstill.passing.remove(&peer);
    parts.handshakes.unreadable.retain(|&other| other != peer);
    parts.matcher.has_none_from(peer)
}

/// Fails the receives from any source that nobody is left to satisfy. Says whether there were any.
pub fn review_wildcards(parts: &mut Parts) -> bool {
    let (mut index, mut failed) = (0, false);
    while let Some((context, rank)) = { parts.matcher.contexts().with_wildcards(index).next() } {
        index = usize::from(context.get()) + 1;
        if let Err(error) = connect_to_a_member(parts, context, rank)
            .and_then(|()| check_any_source(parts, context))
        {
            let requests = &mut parts.requests;
            let is_wildcard = |id| requests[id].peer() == ANY_PEER;
            for id in (parts.matcher)
                .unpost_where(|pattern, id| pattern.context() == context && is_wildcard(id))
            {
                requests.fail(id, error.clone());
                failed = true;
            }
        }
    }
    failed
}

/// A network reports the death only of a connected peer, so a wait for any source needs one live
/// connection in its context. While those that are tried turn out to be dead, twice as many are
/// tried each time. A rank that lacks the resources to connect could not accept its sender either.
fn connect_to_a_member(parts: &mut Parts, context: Context, rank: u32) -> Result<()> {
    let (members, peers) = (parts.matcher.contexts().members(context), &mut parts.peers);
    let (size, own) = (members.size(), peers.rank());
    // Each rank starts after itself, so that not all connect to the same one.
    let all = || (1..=size).filter_map(|step| members.get((rank + step) % size));
    let others = || all().filter(|&peer| peer != own);
    if others().any(|peer| peers.find(peer).is_some_and(|link| !link.is_closed())) {
        return Ok(());
    }
    let gone = others().filter(|&peer| peers.faults().gone(peer).is_some());
    let mut wanted = gone.count().max(1);
    for peer in others() {
        match peers.connect(peer) {
            Ok(()) if wanted == 1 => break,
            Ok(()) => wanted -= 1,
            Err(error @ Error::Exhausted(_)) if peers.faults().gone(peer).is_none() => {
                return Err(error);
            }
            Err(_) => {}
        }
    }
    Ok(())
}
