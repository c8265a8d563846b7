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
//! that is busy elsewhere delays nobody. For that reason the last is used only by a sender that stays
//! in the library, or where a get would need it too. A synchronous eager send has only the FIN.
//!
//! On shared memory a buffer in its rank's heap is lent to the peer, which maps it. If that is the
//! receiver's, the message goes by put, whose source stays in one core's cache. A receiver that sees
//! none coming recalls its buffer and pulls. For the rest, see [`choose_way`], and for buffers that
//! have gaps, [`gaps`].

use std::sync::atomic::{Ordering, fence};
use std::time::{Duration, Instant};

use taglane_request::{Buffer, Bytes, Flags, Id, Outline};
use taglane_tag::Envelope;
use taglane_transports::Error::{Denied, Exhausted, Failed};
use taglane_transports::{Bulk, Peer, Protection, Recall, Region, Transfer};

use super::gaps::{self, Piece};
use super::handshakes::{Handshake, PULL_BYTES, Step};
use super::parts::Parts;
use super::pulls::{Class, Way};
use crate::engine::peers::channel::Reach;
use crate::engine::peers::channel::wire::{FinStatus, Header, Kind, SendFlags, Violation};
use crate::engine::peers::{Control, Owner, Peers, Work};
use crate::engine::requests::{Deferred, State};
use crate::error::Error;

/// A receiver pulls once its sender has written nothing for this long, which is several times what
/// a sender that is in the library takes to answer a CTS. Two cores that copy through the ring
/// beat one that pulls, so a shorter time would slow down the pairs that are both there.
const SENDER_PATIENCE: Duration = Duration::from_micros(10);

/// Gives a request a handshake. Without memory for one, the request fails.
pub(super) fn open(parts: &mut Parts, peer: Peer, request: Id) -> Option<Id> {
    let handshake = parts.handshakes.table.insert(Handshake {
        request,
        peer,
        step: Step::Writing,
        remote: 0,
        len: 0,
        moved: 0,
        end: 0,
        has_cts: false,
        is_lent: false,
        is_long_send: false,
        trial: None,
        pinned: None,
        imported: None,
        gaps: None,
    });
    let fail = |cause| parts.requests.fail(request, Error::no_memory(cause));
    let id = handshake.map_err(fail).ok()?;
    parts.requests.set_state(request, State::Handshake(id));
    parts.peers.link(peer).count_handshake(1);
    Some(id)
}

/// Ends a handshake that the device has no operation of, and gives its request.
pub(super) fn close(parts: &mut Parts, id: Id) -> Id {
    let mut handshake = (parts.handshakes.table.remove(id)).expect("the handshake is open");
    release_keys(&mut parts.peers, &mut handshake);
    if let Some(gaps) = handshake.gaps.take() {
        parts.handshakes.stock.recycle(gaps);
    }
    parts.peers.link(handshake.peer).count_handshake(-1);
    parts.handshakes.long_sends -= usize::from(handshake.is_long_send);
    if let Some(trial) = handshake.trial {
        parts.handshakes.pulls.learn(trial);
    }
    (parts.requests).set_state(handshake.request, State::Committed);
    handshake.request
}

pub(super) fn release_keys(peers: &mut Peers, handshake: &mut Handshake) {
    let device = peers.device(handshake.peer);
    handshake.is_lent = false;
    if let Some(pinned) = handshake.pinned.take() {
        device.unpin(pinned);
    }
    if let Some(imported) = handshake.imported.take() {
        device.unimport(imported);
    }
    if let Some(gaps) = &mut handshake.gaps {
        gaps.forget_outline();
    }
}

/// Makes sure that the sender does not write a buffer that was lent, unless it is writing now.
pub(super) fn recall(peers: &mut Peers, handshake: &mut Handshake) -> Recall {
    let Some(pinned) = handshake.pinned.as_ref().filter(|_| handshake.is_lent) else {
        return Recall::Withdrawn;
    };
    let recall = peers.device(handshake.peer).transport().recall(pinned.0);
    handshake.is_lent = recall == Recall::Busy;
    recall
}

/// How `len` bytes of a buffer travel to or from a peer. A device that would have to copy an
/// unaligned get on the way is faster with a put, but that needs the sender to be `attended`.
fn route(peers: &mut Peers, peer: Peer, (buffer, len): (Buffer, usize), attended: bool) -> Bulk {
    let device = peers.device(peer);
    let start = buffer.as_ptr().map_or(0, |start| start.addr());
    match device.capabilities().bulk {
        Bulk::Copy => Bulk::Copy,
        _ if !attended && device.capabilities().unattended_gets => Bulk::Get,
        Bulk::Get if (start | len).is_multiple_of(device.capabilities().get_alignment) => Bulk::Get,
        _ => Bulk::Put,
    }
}

/// The registration of a handshake's buffer, made now if need be.
fn region(parts: &mut Parts, id: Id, protection: Protection) -> Option<Region> {
    let handshake = &mut parts.handshakes.table[id];
    let request = &parts.requests[handshake.request];
    if request.region().is_none() && handshake.pinned.is_none() {
        handshake.pinned = (parts.peers.device(handshake.peer)).pin(&request.buffer(), protection);
    }
    (handshake.pinned.as_ref().map(|pinned| pinned.0)).or(request.region())
}

/// Writes an RTS or a CTS, for which there is room, with the key of the buffer if one is wanted.
fn write_keyed(
    parts: &mut Parts,
    id: Id,
    (head, argument): (Header, u64),
    words: [u64; 2],
    key: Option<Protection>,
) {
    let region = key.and_then(|protection| region(parts, id, protection));
    let (peer, key) = (parts.handshakes.table[id].peer, &mut parts.handshakes.key);
    let device = parts.peers.device(peer);
    device.export(region, device.capabilities().max_key, key);
    parts.peers.write_words(peer, head, argument, &words, key);
}

/// `more` is what the packet may have besides its two words and its key.
fn has_room_for_keyed(peers: &mut Peers, peer: Peer, keyed: bool, more: usize) -> bool {
    let len = 16 + more + usize::from(keyed) * peers.device(peer).capabilities().max_key;
    peers.make_room(peer, len, 0, Reach::Reserve)
}

fn import(parts: &mut Parts, id: Id, key: Bytes<'_>) {
    let (handshake, copy) = (&mut parts.handshakes.table[id], &mut parts.handshakes.key);
    copy.clear();
    key.append_to(copy);
    handshake.imported =
        (parts.peers.device(handshake.peer)).import(handshake.peer, copy, handshake.len);
}

/// Has the device move the last `len` bytes that have yet to, if both buffers can be reached.
fn transfer_tail(parts: &mut Parts, id: Id, len: usize, step: Step) -> Option<()> {
    let (handshake, is_put) = (&parts.handshakes.table[id], step == Step::Putting);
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
    parts.handshakes.table[id].step = step;
    parts.peers.submit(work, Owner::Handshake(id));
    parts.peers.request_dispatch();
    Some(())
}

/// Sends a FIN, if the sender of a message waits for one.
#[inline]
pub(super) fn send_fin(peers: &mut Peers, peer: Peer, send_handshake: u64, status: FinStatus) {
    if send_handshake != 0 {
        peers.send_fin(peer, send_handshake, status);
    }
}

// The sender's side.

/// Says whether there was room.
pub(super) fn write_rts(
    parts: &mut Parts,
    peer: Peer,
    request: Id,
    envelope: Envelope,
    flags: SendFlags,
) -> bool {
    let (buffer, peers) = (parts.requests[request].buffer(), &mut parts.peers);
    let len = buffer.len();
    // Registering a short message pays only if the receiver may have to fetch it alone.
    let is_long = len > peers.link(peer).eager_limit();
    let may_be_fetched = !flags.attended && peers.device(peer).capabilities().unattended_gets;
    let is_worth_a_key = is_long || may_be_fetched;
    let has_gaps = may_be_fetched && buffer.has_fetchable_gaps();
    let keyed = is_worth_a_key && route(peers, peer, (buffer, len), flags.attended) != Bulk::Put;
    let more = usize::from(has_gaps) * gaps::OUTLINE_BYTES;
    if !has_room_for_keyed(peers, peer, keyed, more) {
        return false;
    }
    if let Some(id) = open(parts, peer, request) {
        let head = (
            Header::new(Kind::Rts, envelope.epoch, 0).on(flags),
            envelope.tag.bits(),
        );
        let key = keyed.then_some(Protection::Read);
        parts.handshakes.long_sends += usize::from(is_long);
        parts.handshakes.table[id].is_long_send = is_long;
        parts.handshakes.table[id].pinned =
            key.and_then(|access| parts.peers.device(peer).lend(peer, (buffer, len), access));
        let words = [len as u64, id.bits()];
        if has_gaps && gaps::expose(parts, id) {
            (parts.peers).write_words(peer, head.0, head.1, &words, &parts.handshakes.key);
        } else {
            write_keyed(parts, id, head, words, key);
        }
        parts.peers.link(peer).traffic().count_rendezvous(len);
        await_match(parts, id);
    }
    true
}

/// All that precedes a match is written.
pub(super) fn await_match(parts: &mut Parts, id: Id) {
    let handshake = &mut parts.handshakes.table[id];
    handshake.step = Step::AwaitingMatch;
    if parts.requests[handshake.request].is(Flags::CANCELLING) {
        (parts.peers).queue_control(handshake.peer, Control::Cancel(id));
    }
}

pub(super) fn handle_cts(
    parts: &mut Parts,
    peer: Peer,
    [send_handshake, receiver]: [u64; 2],
    len: usize,
    key: Bytes<'_>,
) -> Result<(), Violation> {
    let (id, handshake) = (parts.handshakes.named_by(peer, send_handshake))
        .filter(|(_, handshake)| handshake.step == Step::AwaitingMatch)
        .ok_or(Violation("it sent a CTS that answers no RTS"))?;
    if len == 0 || len > parts.requests[handshake.request].buffer().len() {
        return Err(Violation(
            "it asked for a length that the message does not have",
        ));
    }
    (handshake.remote, handshake.len, handshake.end) = (receiver, len, len);
    import(parts, id, key);
    if transfer_tail(parts, id, len, Step::Putting).is_none() {
        stream(parts, id);
    }
    Ok(())
}

fn stream(parts: &mut Parts, id: Id) {
    let handshake = &mut parts.handshakes.table[id];
    handshake.step = Step::Streaming;
    parts.peers.queue_stream(handshake.peer, id);
}

pub(super) fn handle_fin(
    parts: &mut Parts,
    peer: Peer,
    send_handshake: u64,
    status: FinStatus,
) -> Result<(), Violation> {
    let is_mapped = parts.peers.link(peer).is_mapped();
    let (id, handshake) = (parts.handshakes.named_by(peer, send_handshake))
        .filter(|(_, open)| match open.step {
            Step::AwaitingMatch | Step::Streaming | Step::Sent => true,
            Step::Putting => is_mapped && status == FinStatus::Delivered,
            _ => false,
        })
        .ok_or(Violation("it sent a FIN for no open handshake"))?;
    if handshake.step == Step::Putting {
        handshake.step = Step::PuttingNeedlessly;
        return Ok(());
    }
    let cancelling = parts.requests[handshake.request].is(Flags::CANCELLING);
    if status == FinStatus::Cancelled && !cancelling {
        return Err(Violation("it withdrew a message unasked"));
    }
    let request = close(parts, id);
    match status {
        FinStatus::Delivered => parts.requests.complete(request),
        _ if cancelling => parts.requests.complete_cancelled(request),
        _ => parts.requests.fail(request, Error::left_unexplained(peer)),
    }
    Ok(())
}

// The receiver's side.

/// Fetches a message for the receive that has matched its RTS.
pub(super) fn accept_rts(
    parts: &mut Parts,
    request: Id,
    peer: Peer,
    send_handshake: u64,
    key: Bytes<'_>,
    attended: bool,
) {
    if parts.requests[request].is_deferred() {
        let mut copy = Vec::new();
        key.append_to(&mut copy);
        let (id, key) = (request, copy);
        let rts = Deferred {
            id,
            peer,
            send_handshake,
            key,
            attended,
        };
        return parts.requests.stand_ins.deferred.push_back(rts);
    }
    let buffer = parts.requests[request].buffer();
    let len = parts.requests[request].status().len().min(buffer.len());
    if len == 0 {
        send_fin(&mut parts.peers, peer, send_handshake, FinStatus::Delivered);
        return parts.requests.complete_receive(request);
    }
    // If the sender died while its RTS waited in the unexpected queue, this gives the recorded fault.
    if let Err(error) = parts.peers.connect(peer) {
        return parts.requests.fail(request, error);
    }
    let Some(id) = open(parts, peer, request) else {
        return send_fin(&mut parts.peers, peer, send_handshake, FinStatus::Refused);
    };
    let handshake = &mut parts.handshakes.table[id];
    (handshake.remote, handshake.len, handshake.end) = (send_handshake, len, len);
    let outline = gaps::outline_in(&mut parts.peers, peer, key);
    if outline.is_some() || buffer.as_ptr().is_none() {
        return accept_with_gaps(parts, id, (key, outline), attended);
    }
    let route = route(&mut parts.peers, peer, (buffer, len), attended);
    if route != Bulk::Put {
        import(parts, id, key);
    }
    let (handshake, peers) = (&mut parts.handshakes.table[id], &mut parts.peers);
    // A sender that gives no key could not put either.
    if route == Bulk::Copy && !key.is_empty() && len > peers.link(peer).eager_limit() {
        handshake.pinned = (peers.device(peer)).lend(peer, (buffer, len), Protection::ReadWrite);
        handshake.is_lent = handshake.pinned.is_some();
    }
    // A sender that stays in the library will put, and a pull could only get in its way.
    if let Some(imported) = (handshake.imported).take_if(|_| handshake.is_lent && attended) {
        peers.device(peer).unimport(imported);
    }
    let gets = match route {
        Bulk::Copy => choose_way(parts, id) == Way::Pull,
        route => route == Bulk::Get,
    };
    let get = |parts: &mut Parts| transfer_tail(parts, id, len, Step::Getting(len));
    if !gets || timed(parts, id, len, get).is_none() {
        queue_cts(parts, id);
    }
}

/// The rest of [`accept_rts`], if either buffer has gaps.
#[inline(never)]
fn accept_with_gaps(
    parts: &mut Parts,
    id: Id,
    (key, outline): (Bytes<'_>, Option<Outline>),
    attended: bool,
) {
    let peer = parts.handshakes.table[id].peer;
    let is_mapped = parts.peers.link(peer).is_mapped();
    let may_get = is_mapped || parts.peers.device(peer).capabilities().unattended_gets;
    if outline.is_none() && may_get && !attended {
        import(parts, id, key);
    }
    if outline.is_some() || parts.handshakes.table[id].imported.is_some() {
        gaps::prepare(parts, id, outline);
    }
    // The ring gains only by a second core, as in `choose_way`, or by packing many short runs.
    let reads_at_once = !is_mapped
        || parts.handshakes.is_crowded
            && gaps::is_cheap_to_read(outline)
            && pullable_key(parts, id).is_some();
    match reads_at_once {
        true => pull_rest(parts, id),
        false => queue_cts(parts, id),
    }
}

/// Reads on through gaps for a receive that has sent no CTS, and sends one if it cannot.
#[inline(never)]
fn pull_rest(parts: &mut Parts, id: Id) {
    while let Some(piece) = gaps::read_piece(parts, id) {
        let Piece::Read(result) = piece else { return };
        if !end_transfer(parts, id, result) {
            return;
        }
    }
    queue_cts(parts, id);
}

/// Reads the next piece through gaps for a receive that has sent its CTS. Says whether it could.
fn pull_piece(parts: &mut Parts, id: Id) -> bool {
    let piece = gaps::read_piece(parts, id);
    let could = piece.is_some();
    if let Some(Piece::Read(result)) = piece {
        handle_transfer(parts, id, result);
    }
    could
}

/// Whether a receiver holds a key that may be of use on shared memory, and whether that is mapped.
fn pullable_key(parts: &mut Parts, id: Id) -> Option<bool> {
    let handshake = &parts.handshakes.table[id];
    let (peer, is_mapped) = match (&handshake.imported, &handshake.gaps) {
        (Some(imported), _) => (&handshake.peer, imported.remote().mapped.is_some()),
        (_, Some(gaps)) if gaps.has_outline() => (&handshake.peer, false),
        _ => return None,
    };
    // Only a get that ends at once, as in mapped memory, can run beside arriving data.
    let can_read = is_mapped || !parts.handshakes.unreadable.contains(peer);
    (can_read && parts.peers.link(*peer).is_mapped()).then_some(is_mapped)
}

/// Whether to pull a message at once, on shared memory. Never from a core that is known to be
/// distant: its next write to the buffer would have to fetch each line back, which costs it more
/// than a copy into the ring.
fn choose_way(parts: &mut Parts, id: Id) -> Way {
    let (key, handshakes) = (pullable_key(parts, id), &mut parts.handshakes);
    let handshake = &mut handshakes.table[id];
    let (peer, len, link) = (
        handshake.peer,
        handshake.len,
        parts.peers.link(handshake.peer),
    );
    let (is_long, is_near) = (len > link.eager_limit(), !link.writer().streams());
    match key.filter(|_| !handshake.is_lent) {
        // The ring gains only by a second core that copies meanwhile, and a crowded host has none.
        Some(_) if handshakes.is_crowded => Way::Pull,
        Some(true) if is_near || !is_long => Way::Pull,
        Some(false) if is_long => {
            let is_sending = is_near && handshakes.long_sends != 0;
            let (way, trial) = handshakes.pulls.choose(Class::new(peer, len), is_sending);
            handshake.trial = trial;
            way
        }
        _ => Way::Ring,
    }
}

/// Runs a receiver's copy of `len` bytes, and counts it towards the message's trial if it has one.
#[inline(always)]
fn timed<T>(parts: &mut Parts, id: Id, len: usize, copy: impl FnOnce(&mut Parts) -> T) -> T {
    let start = (parts.handshakes.table[id].trial).map(|_| Instant::now());
    let value = copy(parts);
    if let (Some(start), Some(trial)) = (start, &mut parts.handshakes.table[id].trial) {
        trial.count(len, start.elapsed());
    }
    value
}

fn queue_cts(parts: &mut Parts, id: Id) {
    let is_pullable = pullable_key(parts, id).is_some();
    let (handshakes, peers) = (&mut parts.handshakes, &mut parts.peers);
    let handshake = &mut handshakes.table[id];
    (handshake.step, handshake.has_cts) = (Step::Receiving, true);
    (handshake.trial).take_if(|trial| trial.way == Way::Pull);
    let peer = handshake.peer;
    if is_pullable {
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
    // On a device that prefers gets, an RTS with no key means that the send buffer is unaligned.
    let capabilities = *peers.device(peer).capabilities();
    let puts = capabilities.bulk == Bulk::Put
        || capabilities.get_alignment > 1 && handshake.imported.is_none();
    let keyed = handshake.is_lent || puts && len > peers.link(peer).eager_limit();
    let has_room = has_room_for_keyed(peers, peer, keyed, 0);
    if has_room {
        let (head, key) = (
            (Header::of(Kind::Cts), remote),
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
    mut bytes: Bytes<'_>,
) -> Result<(), Violation> {
    // A receiver that has pulled the rest ends its handshake before the sender can know.
    let Some((id, handshake)) = parts.handshakes.named_by(peer, receiver) else {
        return Ok(());
    };
    let streamed = (handshake.gaps.as_ref()).map_or(handshake.moved, |gaps| gaps.streamed);
    if !handshake.has_cts || bytes.len() > handshake.len - streamed {
        return Err(Violation("it sent data that was not asked for"));
    }
    if let Some(gaps) = &mut handshake.gaps {
        gaps.streamed += bytes.len();
        // What has been pulled already is dropped.
        bytes.take(bytes.len().min(handshake.moved - streamed));
    }
    let (buffer, at) = (parts.requests[handshake.request].buffer(), handshake.moved);
    handshake.moved += bytes.len();
    timed(parts, id, bytes.len(), |_| buffer.write(at, bytes));
    finish_if_whole(parts, id);
    Ok(())
}

pub(super) fn handle_put_done(
    parts: &mut Parts,
    peer: Peer,
    receiver: u64,
) -> Result<(), Violation> {
    let (id, handshake) = (parts.handshakes.named_by(peer, receiver))
        .filter(|(_, handshake)| handshake.step == Step::Receiving)
        .ok_or(Violation("it wrote data that was not asked for"))?;
    handshake.moved = handshake.end;
    finish_if_whole(parts, id);
    Ok(())
}

fn finish_if_whole(parts: &mut Parts, id: Id) {
    let handshake = &parts.handshakes.table[id];
    let (peer, remote) = (handshake.peer, handshake.remote);
    if handshake.moved >= handshake.end && handshake.step == Step::Receiving {
        let request = close(parts, id);
        send_fin(&mut parts.peers, peer, remote, FinStatus::Delivered);
        parts.requests.complete_receive(request);
    }
}

/// Pulls part of a message whose sender has stopped sending. Says whether it did.
#[inline(never)]
pub fn pull_if_stalled(parts: &mut Parts) -> bool {
    while let Some(&id) = parts.handshakes.pullable.last() {
        if let Some(handshake) = parts.handshakes.table.get(id)
            && handshake.step == Step::Receiving
        {
            let (peer, rest) = (handshake.peer, handshake.end - handshake.moved);
            let (has_gaps, patience) = match handshake.gaps {
                Some(_) => (true, gaps::PATIENCE),
                None => (false, SENDER_PATIENCE),
            };
            let place = (peer, parts.peers.link(peer).reader().position());
            let (watched, now) = (&mut parts.handshakes.watched, taglane_sys::clock::now());
            watched.take_if(|(before, _)| *before != place);
            if now - watched.get_or_insert((place, now)).1 < patience {
                return false;
            }
            let len = PULL_BYTES.min(rest);
            if recall(&mut parts.peers, &mut parts.handshakes.table[id]) == Recall::Withdrawn
                && match has_gaps {
                    true => pull_piece(parts, id),
                    false => transfer_tail(parts, id, len, Step::Getting(len)).is_some(),
                }
            {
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
    if end_transfer(parts, id, result) {
        pull_rest(parts, id);
    }
}

/// All of [`handle_transfer`] but the next piece. Says whether one is due.
#[inline(always)]
fn end_transfer(parts: &mut Parts, id: Id, result: taglane_transports::Result<()>) -> bool {
    let (handshake, peers) = (&mut parts.handshakes.table[id], &mut parts.peers);
    let (peer, step, has_cts) = (handshake.peer, handshake.step, handshake.has_cts);
    if step == Step::PuttingNeedlessly {
        let request = close(parts, id);
        parts.requests.complete(request);
        return false;
    }
    // A sender that wants its buffer back early sets one of these two words first. So the bytes
    // that were read are the message's own only if neither is set afterwards.
    fence(Ordering::Acquire);
    let result = match peers.link(peer).reader() {
        reader if reader.is_aborted() => result.and(Err(Failed("it gave up on this rank".into()))),
        reader if reader.keys_are_revoked() => Err(Denied("it revoked its keys".into())),
        _ => result,
    };
    // A put is denied when its loan has been recalled, and a get when its range cannot be read.
    // Neither says anything about later reads.
    if matches!(result, Err(Denied(_)))
        && peers.link(peer).is_mapped()
        && (peers.link(peer).reader().keys_are_revoked()
            || peers.device(peer).transport().denies_all_reads(peer))
    {
        let unreadable = &mut parts.handshakes.unreadable;
        unreadable.extend((!unreadable.contains(&peer)).then_some(peer));
    }
    if let (Ok(()), Step::Getting(len)) = (&result, step) {
        match handshake.gaps {
            Some(_) => {
                gaps::store_piece(handshake, parts.requests[handshake.request].buffer(), len)
            }
            None => handshake.end -= len,
        }
        handshake.step = Step::Receiving;
        if handshake.moved >= handshake.end {
            finish_if_whole(parts, id);
            return false;
        }
    }
    // A receiver that tried a get has sent no key, so nothing else needs its registration.
    if result.is_err() && step != Step::Putting {
        release_keys(peers, handshake);
        if let Some(block) = handshake.gaps.as_mut().and_then(|gaps| gaps.packed.take()) {
            parts.handshakes.stock.recycle_block(block);
        }
    }
    match (peers.faults().gone(peer), result) {
        (Some(error), _) => {
            let error = error.clone();
            fail(parts, id, error);
        }
        (_, Ok(())) if step == Step::Putting => {
            handshake.step = Step::Sent;
            peers.queue_control(peer, Control::PutDone(handshake.remote));
        }
        (_, Ok(())) => return !has_cts,
        (_, Err(Denied(_) | Exhausted(_))) if step == Step::Putting => stream(parts, id),
        (_, Err(Denied(_) | Exhausted(_))) if !has_cts => queue_cts(parts, id),
        // The sender has the CTS. It still sends the data, or else its failure is reported.
        (_, Err(_)) if has_cts => {
            handshake.step = Step::Receiving;
            finish_if_whole(parts, id);
        }
        (_, Err(cause)) => {
            let error = peers.break_link(peer, cause);
            fail(parts, id, error);
        }
    }
    false
}

fn fail(parts: &mut Parts, id: Id, error: Error) {
    let request = close(parts, id);
    parts.requests.fail(request, error);
}
