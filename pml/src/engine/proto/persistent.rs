//! Requests that are set up once and started many times.

use taglane_request::{Flags, Id};
use taglane_tag::Pattern;
use taglane_transports::{Peer, Protection};

use super::parts::Parts;
use super::{receive, send};
use crate::engine::requests::{ANY_PEER, Mode, Request, Requests, Role, State};
use crate::error::Result;

/// Registers the buffer of a new persistent request, if it is long enough for a rendezvous.
pub fn register(parts: &mut Parts, id: Id) {
    let (request, peers) = (&parts.requests[id], &mut parts.peers);
    let (peer, buffer) = (request.peer(), request.buffer());
    let protection = match request.role() {
        Role::Send(_, Mode::Buffered) | Role::Other => return,
        Role::Send(..) => Protection::Read,
        Role::Receive(_) => Protection::ReadWrite,
    };
    // A peer that is gone may have left messages, so only a start can fail for that.
    if peer != ANY_PEER
        && peers.connect(peer).is_ok()
        && buffer.len() > peers.link(peer).eager_limit()
        && let Some(pinned) = peers.device(peer).pin(&buffer, protection)
    {
        parts.requests.keep_pinned(id, pinned);
    }
}

/// Starts a persistent request that is not active. If its peer is gone, it completes with that.
/// `more` is as for [`send::start`].
#[inline(never)]
pub fn start(parts: &mut Parts, id: Id, more: bool) -> Result<()> {
    let request = parts.requests.restart(id)?;
    match (request.role(), request.peer()) {
        (Role::Send(..), _) => send::start(parts, id, more),
        (Role::Receive(pattern), peer) if request.is(Flags::COUNTED) => {
            start_counted(parts, id, peer, pattern)
        }
        (Role::Receive(pattern), peer) => receive::start(parts, id, peer, pattern),
        (Role::Other, _) => parts.requests.complete(id),
    }
    Ok(())
}

/// A counted receive stands in the posted queue once for each message that it lacks.
fn start_counted(parts: &mut Parts, id: Id, peer: Peer, pattern: Pattern) {
    parts.requests.set_state(id, State::Committed);
    for _ in 0..parts.requests.count(id) {
        receive::start(parts, id, peer, pattern);
        if !parts.requests.is_active(id) {
            // If it had been posted at all, it has run out of memory.
            return (parts.requests.take_tickets(id)).for_each(|at| parts.matcher.unpost(at));
        }
        parts.requests.keep_ticket(id);
    }
}

/// The fast path of [`start`] for a receive. False means that nothing was done.
#[inline(always)]
fn try_repost(parts: &mut Parts, id: Id) -> bool {
    parts.requests.restart_posted(id, |request| {
        let (Role::Receive(pattern), Some(link)) =
            (request.role(), parts.peers.find(request.peer()))
        else {
            return None;
        };
        let posts = link.allows_fast_paths() && parts.matcher.can_post_at_once(request.peer());
        posts.then(|| parts.matcher.post_reserved(pattern, id))
    })
}

/// Starts persistent requests, none of them active: first the sends, in order, so that they travel
/// while the receives are posted, in order. Short sends in a row to one peer share a signal.
/// Each list may hold requests of the other kind too, which are passed over.
///
/// A request that is refused, or a send that leaves at once, may queue no completion. What came
/// with its handle is then given to `ended`.
#[inline(always)]
pub fn start_all<T: Copy>(
    parts: &mut Parts,
    mut sends: impl Iterator<Item = (Id, T)>,
    receives: impl Iterator<Item = (Id, T)>,
    mut ended: impl FnMut(T, Result<()>),
) {
    let mut next = next_send(&parts.requests, &mut sends);
    while let Some((send, peer)) = next {
        next = next_send(&parts.requests, &mut sends);
        start_send(
            parts,
            send,
            matches!(next, Some((_, to)) if to == peer),
            &mut ended,
        );
    }
    for (id, owner) in receives {
        if !try_repost(parts, id)
            && !parts.requests.get(id).is_some_and(Request::is_send)
            && let Err(error) = start(parts, id, false)
        {
            ended(owner, Err(error));
        }
    }
}

#[inline(always)]
fn next_send<T>(
    requests: &Requests,
    all: impl Iterator<Item = (Id, T)>,
) -> Option<((Id, T), Peer)> {
    for (id, owner) in all {
        if let Some(request) = requests.get(id).filter(|request| request.is_send()) {
            return Some(((id, owner), request.peer()));
        }
    }
    None
}

/// With `more`, the next send goes to the same peer. The fast path records nothing in the request,
/// which looks the same after a run that ends at once as it did before.
#[inline(always)]
fn start_send<T>(
    parts: &mut Parts,
    (id, owner): (Id, T),
    more: bool,
    ended: &mut impl FnMut(T, Result<()>),
) {
    let request = &parts.requests[id];
    if let Role::Send(envelope, Mode::Standard | Mode::Ready) = request.role()
        && request.is_ready()
        && (parts.peers).send_grouped(request.peer(), envelope, &request.buffer(), more)
    {
        return ended(owner, Ok(()));
    }
    parts.peers.publish_group();
    if let Err(error) = start(parts, id, more) {
        ended(owner, Err(error));
    }
}
