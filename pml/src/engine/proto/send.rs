//! Starting sends.

use taglane_request::{Buffer, Flags, Id};
use taglane_tag::{Context, Envelope, Tag};
use taglane_transports::Peer;

use super::outbound::write_backlog;
use super::parts::Parts;
use crate::engine::requests::{Mode, Request, Role, State};
use crate::error::Result;

/// On a network, a send longer than this gains little by sharing a put, and so never waits for one.
const COALESCE_LIMIT: usize = 8 << 10;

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

/// Starts the send of a request that has just become active.
#[inline(always)]
pub fn start(parts: &mut Parts, id: Id) {
    let request = &parts.requests[id];
    let (peer, buffer, Role::Send(envelope, mode)) =
        (request.peer(), request.buffer(), request.role())
    else {
        return;
    };
    if mode != Mode::Synchronous && parts.peers.send_direct(peer, envelope, &buffer) {
        parts.requests.complete(id);
    } else if let Err(error) = start_queued(parts, id, peer, envelope, mode) {
        parts.requests.fail(id, error);
    }
}

#[inline(never)]
fn start_queued(
    parts: &mut Parts,
    id: Id,
    peer: Peer,
    envelope: Envelope,
    mode: Mode,
) -> Result<()> {
    parts.requests.trace_start(id);
    parts.peers.connect(peer)?;
    let buffer = parts.requests[id].buffer();
    let mut is_early = || (parts.peers).admit_early_copy(peer, buffer.len(), size_of::<Request>());
    if mode != Mode::Buffered && (mode == Mode::Synchronous || !is_early()) {
        return queue_and_write(parts, id, peer);
    }
    // The send completes now, and a send of a copy, which frees itself, takes its place.
    let flags = Flags::ACTIVE | Flags::DETACHED;
    let role = Role::Send(envelope, Mode::Standard);
    let copy = parts.requests.create(flags, peer, role, buffer)?;
    let queued =
        (parts.requests.stop_using_buffer(copy)).and_then(|()| queue_and_write(parts, copy, peer));
    queued.inspect_err(|_| parts.requests.destroy(copy))?;
    // Its caller will not wait, so it must not be left for the next poll.
    parts.peers.request_flush();
    parts.requests.complete(id);
    Ok(())
}

/// Puts an active send behind the others to its peer.
pub fn queue(parts: &mut Parts, id: Id, peer: Peer) -> Result<()> {
    let ticket = parts.peers.queue_send(peer, id)?;
    parts.requests.set_state(id, State::Queued(ticket));
    Ok(())
}

fn queue_and_write(parts: &mut Parts, id: Id, peer: Peer) -> Result<()> {
    queue(parts, id, peer)?;
    let (is_short, round) = (
        parts.requests[id].buffer().len() <= COALESCE_LIMIT,
        parts.peers.round(),
    );
    let staging = parts.peers.link(peer).staging().filter(|_| is_short);
    if staging.is_none_or(|staging| staging.admit_to_burst(round)) {
        write_backlog(parts, peer);
    }
    if parts.peers.link(peer).has_backlog() {
        parts.peers.add_to_backlog(peer);
    }
    Ok(())
}
