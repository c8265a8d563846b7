//! Messages that wait at the sender until a receive matches.
//!
//! ```text
//! by copy   RTS ->        <- CTS         Data ... ->        <- FIN
//! by get    RTS(key) ->                  receiver gets      <- FIN
//! by put    RTS ->        <- CTS(key)    put, PutDone ->    <- FIN
//! ```
//!
//! Either of the last two falls back to the first when memory cannot be registered or reached.
//! In the first, a receiver that holds a key and sees no data pulls the rest itself, so a sender
//! that is busy elsewhere delays nobody. A synchronous eager send has only the FIN.

use std::sync::atomic::{Ordering, fence};
use std::time::Duration;

use taglane_request::{Buffer, Bytes, Flags, Id};
use taglane_tag::Envelope;
use taglane_transports::Error::{Denied, Exhausted, Failed};
use taglane_transports::{Bulk, MAX_KEY, Peer, Protection, Region, Transfer};

use super::handshakes::{Handshake, Stage};
use super::parts::Parts;
use crate::engine::peers::channel::wire::{Kind, Verdict, Violation};
use crate::engine::peers::{Control, Owner, Peers, Work, has_left};
use crate::engine::requests::State;
use crate::error::Error;

/// A receiver pulls once its sender has written nothing for this long, which is several times what
/// a sender that is in the library takes to answer a CTS. Two cores that copy through the ring
/// beat one that pulls, so a shorter time would slow down the pairs that are both there.
const SENDER_PATIENCE: Duration = Duration::from_micros(10);

/// A receiver pulls this much at a time, so that a sender that comes back can share the work. The
/// system call's own cost is small beside it.
const PULL_BYTES: usize = 256 << 10;

/// Gives a request a handshake. Without memory for one, the request fails.
pub(super) fn open(parts: &mut Parts, peer: Peer, request: Id) -> Option<Id> {
    let handshake = parts.handshakes.table.insert(Handshake {
        request,
        peer,
        stage: Stage::Writing,
        remote: 0,
        len: 0,
        moved: 0,
        end: 0,
        has_cts: false,
        pinned: None,
        imported: None,
    });
    let fail = |cause| parts.requests.fail(request, Error::no_memory(cause));
    let id = handshake.map_err(fail).ok()?;
    parts.requests.set_state(request, State::Handshake(id));
    *parts.peers.link(peer).handshakes() += 1;
    Some(id)
}

/// Ends a handshake that the device has no operation of, and gives its request.
pub(super) fn close(parts: &mut Parts, id: Id) -> Id {
    let mut handshake = (parts.handshakes.table.remove(id)).expect("the handshake is open");
    release_keys(&mut parts.peers, &mut handshake);
    *parts.peers.link(handshake.peer).handshakes() -= 1;
    (parts.requests).set_state(handshake.request, State::Committed);
    handshake.request
}

pub(super) fn release_keys(peers: &mut Peers, handshake: &mut Handshake) {
    let device = peers.device(handshake.peer);
    if let Some(pinned) = handshake.pinned.take() {
        device.unpin(pinned);
    }
    if let Some(imported) = handshake.imported.take() {
        device.unimport(imported);
    }
}

/// How `len` bytes of a buffer travel fastest to or from a peer. A device that would have to copy
/// an unaligned get on the way uses a put instead.
fn route(peers: &mut Peers, peer: Peer, buffer: Buffer, len: usize) -> Bulk {
    let capabilities = peers.device(peer).capabilities();
    let start = buffer.as_ptr().map_or(0, |start| start.addr());
    match capabilities.bulk {
        Bulk::Get if !(start | len).is_multiple_of(capabilities.get_alignment) => Bulk::Put,
        bulk => bulk,
    }
}

/// The registration of a handshake's buffer, made now if need be.
fn region(parts: &mut Parts, id: Id, protection: Protection) -> Option<Region> {
    let handshake = &mut parts.handshakes.table[id];
    let request = &parts.requests[handshake.request];
    if request.region().is_none() && handshake.pinned.is_none() {
        handshake.pinned = (parts.peers.device(handshake.peer)).pin(&request.buffer(), protection);
    }
    (request.region()).or(handshake.pinned.as_ref().map(|pinned| pinned.0))
}

/// Writes an RTS or a CTS, for which there is room, with the key of the buffer if one is wanted.
fn write_keyed(
    parts: &mut Parts,
    id: Id,
    (kind, argument): ((Kind, u16), u64),
    words: [u64; 2],
    key: Option<Protection>,
) {
    let region = key.and_then(|protection| region(parts, id, protection));
    let (peer, key) = (parts.handshakes.table[id].peer, &mut parts.handshakes.key);
    parts.peers.device(peer).export(region, MAX_KEY, key);
    parts.peers.write_words(peer, kind, argument, &words, key);
}

fn has_room_for_keyed(peers: &mut Peers, peer: Peer, keyed: bool) -> bool {
    peers.make_room(peer, 16 + if keyed { MAX_KEY } else { 0 })
}

fn import(parts: &mut Parts, id: Id, key: Bytes<'_>) {
    let (handshake, copy) = (&mut parts.handshakes.table[id], &mut parts.handshakes.key);
    copy.clear();
    key.append_to(copy);
    handshake.imported =
        (parts.peers.device(handshake.peer)).import(handshake.peer, copy, handshake.len);
}

/// Has the device move the last `len` bytes that have yet to, if both buffers can be reached.
fn transfer_tail(parts: &mut Parts, id: Id, len: usize, stage: Stage) -> Option<()> {
    let (handshake, is_put) = (&parts.handshakes.table[id], stage == Stage::Putting);
    let (peer, offset) = (handshake.peer, handshake.end - len);
    let remote = handshake.imported.as_ref()?.remote();
    let protection = match is_put {
        true => Protection::Read,
        false => Protection::ReadWrite,
    };
    let transfer = Transfer {
        local: region(parts, id, protection)?,
        local_offset: offset,
        remote,
        remote_offset: offset,
        len,
    };
    let work = match is_put {
        true => Work::put(peer, Some(transfer), None).flushed(),
        false => Work::get(peer, transfer),
    };
    parts.handshakes.table[id].stage = stage;
    parts.peers.submit(work, Owner::Handshake(id));
    parts.peers.request_flush();
    Some(())
}

/// Sends a FIN, if the sender of a message waits for one.
#[inline]
pub(super) fn answer(peers: &mut Peers, peer: Peer, sender: u64, verdict: Verdict) {
    if sender != 0 {
        peers.queue_control(peer, Control::Fin(sender, verdict));
    }
}

// The sender's side.

/// Says whether there was room.
pub(super) fn write_rts(parts: &mut Parts, peer: Peer, request: Id, envelope: Envelope) -> bool {
    let (buffer, peers) = (parts.requests[request].buffer(), &mut parts.peers);
    let len = buffer.len();
    let keyed =
        len > peers.link(peer).eager_limit() && route(peers, peer, buffer, len) != Bulk::Put;
    if !has_room_for_keyed(peers, peer, keyed) {
        return false;
    }
    if let Some(id) = open(parts, peer, request) {
        let head = ((Kind::Rts, envelope.epoch), envelope.tag.bits());
        let key = keyed.then_some(Protection::Read);
        write_keyed(parts, id, head, [len as u64, id.bits()], key);
        parts.peers.link(peer).traffic().count_rendezvous(len);
        offer(parts, id);
    }
    true
}

/// All that precedes a match is written.
pub(super) fn offer(parts: &mut Parts, id: Id) {
    let handshake = &mut parts.handshakes.table[id];
    handshake.stage = Stage::Offered;
    if parts.requests[handshake.request].is(Flags::CANCELLING) {
        (parts.peers).queue_control(handshake.peer, Control::Cancel(id));
    }
}

pub(super) fn handle_cts(
    parts: &mut Parts,
    peer: Peer,
    [sender, receiver]: [u64; 2],
    len: usize,
    key: Bytes<'_>,
) -> Result<(), Violation> {
    let (id, handshake) = (parts.handshakes.named_by(peer, sender))
        .filter(|(_, handshake)| handshake.stage == Stage::Offered)
        .ok_or(Violation("it cleared a message that was not offered"))?;
    if len == 0 || len > parts.requests[handshake.request].buffer().len() {
        return Err(Violation(
            "it asked for a length that the message does not have",
        ));
    }
    (handshake.remote, handshake.len, handshake.end) = (receiver, len, len);
    import(parts, id, key);
    if transfer_tail(parts, id, len, Stage::Putting).is_none() {
        stream(parts, id);
    }
    Ok(())
}

fn stream(parts: &mut Parts, id: Id) {
    let handshake = &mut parts.handshakes.table[id];
    handshake.stage = Stage::Streaming;
    parts.peers.queue_stream(handshake.peer, id);
}

pub(super) fn handle_fin(
    parts: &mut Parts,
    peer: Peer,
    sender: u64,
    verdict: Verdict,
) -> Result<(), Violation> {
    let (id, handshake) = (parts.handshakes.named_by(peer, sender))
        .filter(|(_, open)| matches!(open.stage, Stage::Offered | Stage::Streaming | Stage::Sent))
        .ok_or(Violation("it finished a message that was not offered"))?;
    let cancelling = parts.requests[handshake.request].is(Flags::CANCELLING);
    if verdict == Verdict::Cancelled && !cancelling {
        return Err(Violation("it withdrew a message unasked"));
    }
    let request = close(parts, id);
    match verdict {
        Verdict::Delivered => parts.requests.complete(request),
        _ if cancelling => parts.requests.complete_cancelled(request),
        _ => parts.requests.fail(request, has_left(peer)),
    }
    Ok(())
}

// The receiver's side.

/// Fetches a message for the receive that has matched its RTS.
pub(super) fn accept(parts: &mut Parts, request: Id, peer: Peer, sender: u64, key: Bytes<'_>) {
    let buffer = parts.requests[request].buffer();
    let len = parts.requests[request].status().len().min(buffer.len());
    if len == 0 {
        answer(&mut parts.peers, peer, sender, Verdict::Delivered);
        return parts.requests.complete_receive(request);
    }
    // The sender may have died while its RTS waited in the unexpected queue.
    if let Err(error) = parts.peers.connect(peer) {
        return parts.requests.fail(request, error);
    }
    let Some(id) = open(parts, peer, request) else {
        return answer(&mut parts.peers, peer, sender, Verdict::Refused);
    };
    let handshake = &mut parts.handshakes.table[id];
    (handshake.remote, handshake.len, handshake.end) = (sender, len, len);
    let route = route(&mut parts.peers, peer, buffer, len);
    if buffer.as_ptr().is_some() && route != Bulk::Put {
        import(parts, id, key);
    }
    if route != Bulk::Get || transfer_tail(parts, id, len, Stage::Getting(len)).is_none() {
        queue_cts(parts, id);
    }
}

fn queue_cts(parts: &mut Parts, id: Id) {
    let (handshakes, peers) = (&mut parts.handshakes, &mut parts.peers);
    let handshake = &mut handshakes.table[id];
    (handshake.stage, handshake.has_cts) = (Stage::Receiving, true);
    let (peer, has_key) = (handshake.peer, handshake.imported.is_some());
    // Only a get that ends at once, as in mapped memory, can run beside arriving data.
    if has_key && peers.link(peer).is_mapped() && !handshakes.unreadable.contains(&peer) {
        if handshakes.pullable.len() >= 2 * handshakes.table.len() {
            (handshakes.pullable).retain(|&id| handshakes.table.get(id).is_some());
        }
        handshakes.pullable.push(id);
    }
    peers.queue_control(peer, Control::Cts(id));
}

/// Says whether there was room, or the handshake has ended and needs none.
pub(super) fn write_cts(parts: &mut Parts, peer: Peer, id: Id) -> bool {
    let Some(handshake) = parts.handshakes.table.get(id) else {
        return true;
    };
    let (remote, len, peers) = (handshake.remote, handshake.len, &mut parts.peers);
    // A sender that sent no key, on a device that could have got, has an unaligned buffer.
    let capabilities = *peers.device(peer).capabilities();
    let puts = capabilities.bulk == Bulk::Put
        || capabilities.get_alignment > 1 && handshake.imported.is_none();
    let keyed = puts && len > peers.link(peer).eager_limit();
    let has_room = has_room_for_keyed(peers, peer, keyed);
    if has_room {
        let (head, key) = (
            ((Kind::Cts, 0), remote),
            keyed.then_some(Protection::ReadWrite),
        );
        write_keyed(parts, id, head, [id.bits(), len as u64], key);
    }
    has_room
}

pub(super) fn handle_data(
    parts: &mut Parts,
    peer: Peer,
    receiver: u64,
    bytes: Bytes<'_>,
) -> Result<(), Violation> {
    // A receiver that has pulled the rest ends its handshake before the sender can know.
    let Some((id, handshake)) = parts.handshakes.named_by(peer, receiver) else {
        return Ok(());
    };
    if !handshake.has_cts || bytes.len() > handshake.len - handshake.moved {
        return Err(Violation("it sent data that was not asked for"));
    }
    (parts.requests[handshake.request].buffer()).write(handshake.moved, bytes);
    handshake.moved += bytes.len();
    finish_if_whole(parts, id);
    Ok(())
}

pub(super) fn handle_put_done(
    parts: &mut Parts,
    peer: Peer,
    receiver: u64,
) -> Result<(), Violation> {
    let (id, handshake) = (parts.handshakes.named_by(peer, receiver))
        .filter(|(_, handshake)| handshake.stage == Stage::Receiving)
        .ok_or(Violation("it wrote data that was not asked for"))?;
    handshake.moved = handshake.end;
    finish_if_whole(parts, id);
    Ok(())
}

fn finish_if_whole(parts: &mut Parts, id: Id) {
    let handshake = &parts.handshakes.table[id];
    let (peer, remote) = (handshake.peer, handshake.remote);
    if handshake.moved >= handshake.end && handshake.stage == Stage::Receiving {
        let request = close(parts, id);
        answer(&mut parts.peers, peer, remote, Verdict::Delivered);
        parts.requests.complete_receive(request);
    }
}

/// Pulls part of a message whose sender has stopped sending. Says whether it did.
#[inline(never)]
pub fn pull_if_stalled(parts: &mut Parts) -> bool {
    while let Some(&id) = parts.handshakes.pullable.last() {
        if let Some(handshake) = parts.handshakes.table.get(id)
            && handshake.stage == Stage::Receiving
        {
            let (peer, rest) = (handshake.peer, handshake.end - handshake.moved);
            let place = (peer, parts.peers.link(peer).reader().position());
            let (watched, now) = (&mut parts.handshakes.watched, taglane_sys::clock::now());
            watched.take_if(|(before, _)| *before != place);
            if now - watched.get_or_insert((place, now)).1 < SENDER_PATIENCE {
                return false;
            }
            let len = PULL_BYTES.min(rest);
            if transfer_tail(parts, id, len, Stage::Getting(len)).is_some() {
                return true;
            }
        }
        parts.handshakes.pullable.pop();
    }
    parts.handshakes.watched = None;
    false
}

// Both sides.

/// A handshake's put or get has ended.
pub fn handle_transfer(parts: &mut Parts, id: Id, result: taglane_transports::Result<()>) {
    let (handshake, peers) = (&mut parts.handshakes.table[id], &mut parts.peers);
    let (peer, stage, has_cts) = (handshake.peer, handshake.stage, handshake.has_cts);
    // A sender that wants its buffer back early sets one of these two words first. So the bytes
    // that were read are the message's own only if neither is set afterwards.
    fence(Ordering::Acquire);
    let result = match peers.link(peer).reader() {
        reader if reader.is_aborted() => result.and(Err(Failed("it gave up on this rank".into()))),
        reader if reader.keys_are_revoked() => Err(Denied("it revoked its keys".into())),
        _ => result,
    };
    if matches!(result, Err(Denied(_))) && peers.link(peer).is_mapped() {
        let unreadable = &mut parts.handshakes.unreadable;
        unreadable.extend((!unreadable.contains(&peer)).then_some(peer));
    }
    if let (Ok(()), Stage::Getting(len)) = (&result, stage) {
        (handshake.end, handshake.stage) = (handshake.end - len, Stage::Receiving);
        if handshake.moved >= handshake.end {
            return finish_if_whole(parts, id);
        }
    }
    // A receiver that tried a get has sent no key, so nothing else needs its registration.
    if result.is_err() && stage != Stage::Putting {
        release_keys(peers, handshake);
    }
    let error = match (peers.faults().gone(peer), result) {
        (Some(error), _) => error.clone(),
        (_, Ok(())) if stage == Stage::Putting => {
            handshake.stage = Stage::Sent;
            return peers.queue_control(peer, Control::PutDone(handshake.remote));
        }
        (_, Ok(())) => return,
        (_, Err(Denied(_) | Exhausted(_))) if stage == Stage::Putting => return stream(parts, id),
        (_, Err(Denied(_) | Exhausted(_))) if !has_cts => return queue_cts(parts, id),
        // The sender has the CTS. It still sends the data, or else its failure is reported.
        (_, Err(_)) if has_cts => {
            handshake.stage = Stage::Receiving;
            return finish_if_whole(parts, id);
        }
        (_, Err(cause)) => peers.break_link(peer, cause),
    };
    let request = close(parts, id);
    parts.requests.fail(request, error);
}
