//! Starting sends.

use taglane_request::{Buffer, Flags, Id};
use taglane_tag::{Context, Envelope, Tag};
use taglane_transports::Peer;

use super::inbound::try_deliver_own;
use super::outbound::{try_write_alone, write_backlog};
use super::parts::Parts;
use crate::engine::requests::{Mode, Request, Role, State};
use crate::error::Result;

/// Makes the request of a send, and connects to its peer. One to the null rank moves nothing.
#[inline(always)]
pub fn create(
    parts: &mut Parts,
    flags: Flags,
    (context, to, tag): (Context, u32, Tag),
    buffer: Buffer,
    mode: Mode,
) -> Result<Id> {
    let Some((peer, envelope)) = parts.matcher.contexts().address(context, to, tag) else {
        parts.matcher.contexts().expect_null(context, to)?;
        return parts.requests.create_null(flags - Flags::ACTIVE);
    };
    parts.requests.check_open()?;
    parts.peers.connect(peer)?;
    parts
        .requests
        .create(flags, peer, Role::Send(envelope, mode), buffer)
}

/// Starts the send of a request that has just become active. With `more`, the present call starts
/// another to the same peer next, and the two may share a put. Nothing else waits for a later send.
#[inline(always)]
pub fn start(parts: &mut Parts, id: Id, more: bool) {
    let request = &parts.requests[id];
    let (peer, buffer, Role::Send(envelope, mode)) =
        (request.peer(), request.buffer(), request.role())
    else {
        return;
    };
    if mode != Mode::Synchronous && parts.peers.send_direct(peer, envelope, &buffer)
        || peer == parts.peers.rank() && try_deliver_own(parts, envelope, &buffer)
    {
        parts.requests.complete(id);
    } else if (more || !try_write_alone(parts, id, (peer, envelope, mode)))
        && let Err(error) = start_queued(parts, id, (peer, envelope, mode), more)
    {
        parts.requests.fail(id, error);
    }
}

#[inline(never)]
fn start_queued(
    parts: &mut Parts,
    id: Id,
    (peer, envelope, mode): (Peer, Envelope, Mode),
    more: bool,
) -> Result<()> {
    parts.requests.trace_start(id);
    parts.peers.connect(peer)?;
    let buffer = parts.requests[id].buffer();
    // A runtime may follow its own sends with a wait outside the library, where no copy would leave.
    let mut is_early = || {
        envelope.tag.tag().get() >= 0
            && (parts.peers).admit_early_copy(peer, buffer.len(), size_of::<Request>())
    };
    if mode != Mode::Buffered && (mode == Mode::Synchronous || !is_early()) {
        return queue_and_write(parts, id, peer, more);
    }
    // The send completes now, and a send of a copy, which frees itself, takes its place.
    let flags = Flags::ACTIVE | Flags::DETACHED;
    let role = Role::Send(envelope, Mode::Standard);
    let copy = parts.requests.create(flags, peer, role, buffer)?;
    let queued = (parts.requests.stop_using_buffer(copy))
        .and_then(|()| queue_and_write(parts, copy, peer, more));
    queued.inspect_err(|_| parts.requests.destroy(copy))?;
    parts.requests.complete(id);
    Ok(())
}

/// Puts an active send behind the others to its peer.
pub fn queue(parts: &mut Parts, id: Id, peer: Peer) -> Result<()> {
    let ticket = parts.peers.queue_send(peer, id)?;
    parts.requests.set_state(id, State::Queued(ticket));
    Ok(())
}

fn queue_and_write(parts: &mut Parts, id: Id, peer: Peer, more: bool) -> Result<()> {
    queue(parts, id, peer)?;
    if parts.peers.link(peer).is_mapped() || !more {
        write_backlog(parts, peer);
    }
    if parts.peers.link(peer).has_backlog() {
        parts.peers.add_to_backlog(peer);
    }
    Ok(())
}
