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
        Role::Send(_, Mode::Buffered) | Role::Collective(_) | Role::Other => return,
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
        (Role::Collective(plan), _) => {
            parts.requests.note_started_collective(plan);
            parts.peers.poll_collectives(true);
            parts.peers.request_dispatch();
        }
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
        let posts =
            link.allows_fast_paths() && parts.matcher.can_post_at_once(request.peer(), pattern);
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
    mut sends: impl Iterator<Item = (Id, T)> + Clone,
    receives: impl Iterator<Item = (Id, T)>,
    mut ended: impl FnMut(T, Result<()>),
) {
    while let Some((id, owner)) = sends.next() {
        let requests = &parts.requests;
        let Some(request) = requests.get(id) else {
            continue;
        };
        let (Role::Send(envelope, mode), peer) = (request.role(), request.peer()) else {
            continue;
        };
        let more = || next_peer(requests, sends.clone()) == Some(peer);
        // The fast path records nothing in the request, which looks the same after a run that ends
        // at once as it did before.
        if matches!(mode, Mode::Standard | Mode::Ready)
            && request.is_ready()
            && (parts.peers).send_grouped(peer, envelope, &request.buffer(), more)
        {
            ended(owner, Ok(()));
            continue;
        }
        let more = more();
        parts.peers.publish_group();
        if let Err(error) = start(parts, id, more) {
            ended(owner, Err(error));
        }
    }
    parts.peers.publish_group();
    for (id, owner) in receives {
        if !try_repost(parts, id)
            && !parts.requests.get(id).is_some_and(Request::is_send)
            && let Err(error) = start(parts, id, false)
        {
            ended(owner, Err(error));
        }
    }
}

/// The peer of the first send in a list.
#[inline(always)]
fn next_peer<T>(requests: &Requests, all: impl Iterator<Item = (Id, T)>) -> Option<Peer> {
    let mut requests = all.filter_map(|(id, _)| requests.get(id));
    requests
        .find(|request| request.is_send())
        .map(Request::peer)
}
