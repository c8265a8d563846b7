//! Writing what waits for a peer into its ring, as far as credits allow.

use std::ops::Range;

use taglane_request::{Buffer, Id};
use taglane_transports::Peer;

use super::handshakes::Stage;
use super::parts::Parts;
use super::rendezvous;
use crate::engine::diag::trace::Trace;
use crate::engine::matching::INLINE;
use crate::engine::peers::channel::wire::{Header, Kind};
use crate::engine::peers::{Control, Link, Peers};
use crate::engine::requests::{Mode, Role, State};

/// Writes as much of a peer's backlog as there is room for.
pub fn write_backlog(parts: &mut Parts, peer: Peer) {
    while let Some(control) = parts.peers.link(peer).backlog().control()
        && write_control(parts, peer, control)
    {
        parts.peers.link(peer).backlog().pop_control();
    }
    while let Some((id, written)) = parts.peers.link(peer).backlog().send()
        && match parts.requests.trace() {
            None => write_send(parts, peer, id, written),
            Some(_) => write_traced_send(parts, peer, id, written),
        }
    {
        parts.peers.link(peer).backlog().pop_send();
    }
    while let Some(handshake) = parts.peers.link(peer).backlog().stream()
        && write_stream(parts, peer, handshake)
    {
        parts.peers.link(peer).backlog().pop_stream();
    }
    parts.peers.put_batch(peer);
    let link = parts.peers.link(peer);
    link.update_direct();
    if link.writer().is_cheated() {
        parts
            .peers
            .reject(peer, "it gave credit for more than was sent");
    }
}

fn write_control(parts: &mut Parts, peer: Peer, control: Control) -> bool {
    let throttled = parts.matcher.budget().is_throttling().into();
    let (kind, argument, words): (_, _, &[u64]) = match control {
        Control::Cts(handshake) => return rendezvous::write_cts(parts, peer, handshake),
        Control::PutDone(receiver) => (Kind::PutDone, receiver, &[]),
        Control::Fin(sender, verdict) => (Kind::Fin, sender, &[verdict as u64, throttled]),
        Control::Cancel(handshake) => (Kind::Cancel, handshake.bits(), &[]),
        Control::Goodbye => (Kind::Goodbye, 0, &[]),
    };
    parts
        .peers
        .write_words(peer, (kind, 0), argument, words, &[])
}

/// Writes the oldest queued send, of which so much is `written` if it has begun. This is where a
/// message's protocol is chosen. Says whether it has finished with the queue.
fn write_send(parts: &mut Parts, peer: Peer, id: Id, written: Option<usize>) -> bool {
    let (request, link) = (&parts.requests[id], parts.peers.link(peer));
    let Role::Send(envelope, mode) = request.role() else {
        unreachable!("only sends are queued")
    };
    let (buffer, tag) = (request.buffer(), envelope.tag.bits());
    let len = buffer.len();
    if written.is_none() {
        if link.writer().is_throttled() {
            link.writer().read_credits();
        }
        // A receiver that is over its budget gets no more bytes than an RTS would cost it. Those
        // go as a synchronous message, which needs no round trip once it has matched.
        let throttled = link.writer().is_throttled();
        let synchronous = throttled || mode == Mode::Synchronous;
        if len > link.eager_limit() || throttled && len >= INLINE {
            return rendezvous::write_rts(parts, peer, id, envelope);
        }
        if len <= link.whole_limit() && !synchronous {
            let header = Header::new(Kind::Eager, envelope.epoch, len);
            let written = parts
                .peers
                .write(peer, header, tag, |to| buffer.read(0, to));
            return written && finish_eager(parts, peer, id, len);
        }
        if !parts.peers.make_room(peer, 16) {
            return false;
        }
        parts.requests.set_state(id, State::Committed);
        let sender = match synchronous.then(|| rendezvous::open(parts, peer, id)) {
            Some(Some(handshake)) => handshake.bits(),
            Some(None) => return true,
            None => 0,
        };
        let (kind, words) = ((Kind::First, envelope.epoch), [len as u64, sender]);
        parts.peers.write_words(peer, kind, tag, &words, &[]);
    }
    let rest = written.unwrap_or(0)..len;
    let written = write_pieces(&mut parts.peers, peer, buffer, (Kind::More, 0), rest);
    parts.peers.link(peer).backlog().set_written(written);
    written == len && finish_eager(parts, peer, id, len)
}

/// As [`write_send`], and begins an arrow if the message's first packet was written.
#[cold]
fn write_traced_send(parts: &mut Parts, peer: Peer, id: Id, written: Option<usize>) -> bool {
    // A message in pieces is counted only after its last.
    let begun = |link: &mut Link, finished: bool| {
        let in_pieces = !finished && matches!(link.backlog().send(), Some((_, Some(_))));
        link.traffic().sent_messages() + u64::from(in_pieces)
    };
    let (role, len) = (parts.requests[id].role(), parts.requests[id].buffer().len());
    let (before, start) = (begun(parts.peers.link(peer), false), Trace::now());
    let finished = write_send(parts, peer, id, written);
    let count = begun(parts.peers.link(peer), finished);
    if let (true, Role::Send(envelope, _), Some(trace)) =
        (count > before, role, parts.requests.trace())
    {
        trace.sent(start, (peer, count), envelope.tag.tag().get(), len);
    }
    finished
}

/// The last byte of an eager send is in the ring or in the open batch. The answer is always true.
fn finish_eager(parts: &mut Parts, peer: Peer, id: Id, len: usize) -> bool {
    let link = parts.peers.link(peer);
    link.traffic().count_eager(len);
    match (parts.requests[id].state(), link.staging()) {
        (State::Handshake(handshake), _) => rendezvous::offer(parts, handshake),
        (_, None) => parts.requests.complete(id),
        (_, Some(staging)) => {
            staging.add_send(id);
            parts.requests.set_state(id, State::Committed);
        }
    }
    true
}

/// Writes the data of a message that has had its CTS. Says whether none is left.
fn write_stream(parts: &mut Parts, peer: Peer, id: Id) -> bool {
    // The receiver may have pulled the rest itself, and its FIN has then ended the handshake.
    let Some(handshake) = parts.handshakes.table.get_mut(id) else {
        return true;
    };
    let buffer = parts.requests[handshake.request].buffer();
    let (head, rest) = (
        (Kind::Data, handshake.remote),
        handshake.moved..handshake.end,
    );
    handshake.moved = write_pieces(&mut parts.peers, peer, buffer, head, rest);
    if handshake.moved == handshake.end {
        handshake.stage = Stage::Sent;
    }
    handshake.stage == Stage::Sent
}

/// Writes a range of a buffer in packets of one kind. Says how far it came.
fn write_pieces(
    peers: &mut Peers,
    peer: Peer,
    buffer: Buffer,
    (kind, argument): (Kind, u64),
    range: Range<usize>,
) -> usize {
    let (piece, mut at) = (peers.link(peer).piece_size(), range.start);
    while at < range.end {
        let header = Header::new(kind, 0, piece.min(range.end - at));
        if !peers.write(peer, header, argument, |to| buffer.read(at, to)) {
            break;
        }
        at += header.len();
    }
    at
}
