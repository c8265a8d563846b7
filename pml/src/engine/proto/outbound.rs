//! Writing what waits for a peer into its ring, as far as credits allow.

use std::ops::Range;

use taglane_request::{Buffer, Flags, Id, Space};
use taglane_tag::Envelope;
use taglane_transports::{Failure, Peer};

use super::handshakes::Step;
use super::parts::Parts;
use super::rendezvous;
use crate::engine::diag::trace::Time;
use crate::engine::matching::INLINE;
use crate::engine::peers::channel::Reach;
use crate::engine::peers::channel::wire::{Header, Kind, SendFlags};
use crate::engine::peers::{Control, Link, Peers};
use crate::engine::requests::{Mode, Role, State};

/// A message of up to this length is copied to the ring's reserve when the window is full, and a
/// longer one is left for the receiver to fetch. A fetch costs about as much as this copy.
const RESERVE_LIMIT: usize = 4 << 10;

/// The bytes of the length and the handshake in a packet of [`Kind::First`].
const FIRST_WORDS: usize = 16;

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
    complete_deferred(parts, peer);
    parts.peers.link(peer).update_direct();
}

/// The fast path of a send that needs its request, because it is synchronous or a device carries it.
/// It writes a message that takes one packet and has nothing ahead of it.
#[inline(never)]
pub fn try_write_alone(
    parts: &mut Parts,
    id: Id,
    (peer, envelope, mode): (Peer, Envelope, Mode),
) -> bool {
    let (buffer, is_answered) = (parts.requests[id].buffer(), mode == Mode::Synchronous);
    let (len, tag) = (buffer.len(), envelope.tag.bits());
    let size = len.saturating_add(if is_answered { FIRST_WORDS } else { 0 });
    if mode == Mode::Buffered
        || !parts
            .peers
            .find(peer)
            .is_some_and(|it| it.has_way_for(size))
    {
        return false;
    }
    if is_answered {
        let Some(handshake) = rendezvous::open(parts, peer, id) else {
            return true;
        };
        let header = Header::new(Kind::First, envelope.epoch, size);
        (parts.peers).write_in_room((peer, Reach::Window), header, tag, |to| {
            fill_first(to, buffer, handshake.bits())
        });
    } else {
        let header = Header::new(Kind::Eager, envelope.epoch, len);
        (parts.peers).write_in_room((peer, Reach::Window), header, tag, |to| buffer.read(0, to));
    }
    finish_eager(parts, peer, id, len);
    if !parts.peers.link(peer).is_mapped() {
        parts.peers.put_batch(peer);
    }
    true
}

/// Fills a message's first packet, which has room for all of its bytes or for none.
#[inline(always)]
fn fill_first(mut to: Space<'_>, buffer: Buffer, send_handshake: u64) {
    to.put_word(buffer.len() as u64);
    to.put_word(send_handshake);
    if !to.is_empty() {
        buffer.read(0, to);
    }
}

/// Completes the sends that lay past the window, as far as it has moved. A rank that is closing
/// can run no further ahead, and its rings outlive it.
fn complete_deferred(parts: &mut Parts, peer: Peer) {
    if (parts.peers.link(peer).rings()).is_some_and(|rings| rings.deferred() != 0) {
        parts.peers.read_credits(peer);
        let (link, all) = (parts.peers.link(peer), parts.requests.is_closed());
        let all = all && !link.is_closed();
        while let Some(id) = link.rings().and_then(|rings| rings.pop_deferred(all)) {
            parts.requests.complete(id);
        }
    }
}

fn write_control(parts: &mut Parts, peer: Peer, control: Control) -> bool {
    let (kind, argument, words): (_, _, &[u64]) = match control {
        Control::Cts(handshake) => return rendezvous::write_cts(parts, peer, handshake),
        Control::PutDone(receiver) => (Kind::PutDone, receiver, &[]),
        Control::Fin(send_handshake, status) => {
            let (header, word) = status.packet();
            return (parts.peers).write(
                (peer, Reach::Reserve),
                header,
                send_handshake,
                |mut to| to.put(word[..].into()),
            );
        }
        Control::Cancel(handshake) => (Kind::Cancel, handshake.bits(), &[]),
        Control::Waits(origin, number) => (Kind::Waits, parts.peers.name(origin), &[number]),
        Control::Contexts(opened, offers) => (Kind::Contexts, opened, &[offers.into()]),
        Control::Goodbye(failure) => (Kind::Goodbye, Failure::number(failure), &[]),
    };
    parts
        .peers
        .write_words(peer, Header::of(kind), argument, words, &[])
}

/// How a message travels.
#[derive(Clone, Copy)]
enum Protocol {
    Eager,
    /// Eagerly, and its send completes with the receiver's FIN.
    Answered(SendFlags),
    Rendezvous(SendFlags),
}

/// This is where a message's protocol is chosen. A sender that may leave the library puts all of
/// it where the receiver can reach it, and a blocking one waits for room.
fn choose(parts: &mut Parts, peer: Peer, id: Id, mode: Mode) -> Protocol {
    let (request, peers) = (&parts.requests[id], &mut parts.peers);
    let (buffer, attended) = (request.buffer(), request.is(Flags::BLOCKING));
    let (len, held) = (buffer.len(), mode != Mode::Synchronous);
    if len > peers.link(peer).eager_limit() && !request.is(Flags::NOTIFICATION) {
        return Protocol::Rendezvous(SendFlags {
            held: false,
            attended,
        });
    }
    if peers.link(peer).writer().is_throttled() {
        peers.read_credits(peer);
    }
    let fits = peers.link(peer).writer().is_throttled() || peers.make_room_for_message(peer, len);
    // A ring that can grow takes a message with gaps at less cost than its receiver could fetch it.
    let can_be_fetched = len > RESERVE_LIMIT
        && (buffer.as_ptr().is_some()
            || buffer.has_fetchable_gaps() && peers.link(peer).rings().is_none())
        && peers.device(peer).capabilities().unattended_gets;
    let flags = SendFlags { held, attended };
    // A receiver that is over its budget gets no more bytes than an RTS would cost it.
    match peers.link(peer).writer().is_throttled() {
        true if len < INLINE => Protocol::Answered(flags),
        true => Protocol::Rendezvous(flags),
        false if !fits && !attended && can_be_fetched => Protocol::Rendezvous(flags),
        false if !held => Protocol::Answered(flags),
        false => Protocol::Eager,
    }
}

/// Writes the oldest queued send, of which so much is `written` if it has begun. Says whether it
/// has finished with the queue.
fn write_send(parts: &mut Parts, peer: Peer, id: Id, written: Option<usize>) -> bool {
    let request = &parts.requests[id];
    let Role::Send(envelope, mode) = request.role() else {
        unreachable!("only sends are queued")
    };
    let (buffer, tag) = (request.buffer(), envelope.tag.bits());
    let (len, attended) = (buffer.len(), request.is(Flags::BLOCKING));
    let reach = if attended {
        Reach::Window
    } else {
        Reach::Reserve
    };
    if written.is_none() {
        let flags = match choose(parts, peer, id, mode) {
            Protocol::Rendezvous(flags) => {
                return rendezvous::write_rts(parts, peer, id, envelope, flags);
            }
            Protocol::Eager if len <= parts.peers.link(peer).whole_limit() => {
                let header = Header::new(Kind::Eager, envelope.epoch, len);
                let written =
                    (parts.peers).write((peer, reach), header, tag, |to| buffer.read(0, to));
                return written && finish_eager(parts, peer, id, len);
            }
            Protocol::Eager => None,
            Protocol::Answered(flags) => Some(flags),
        };
        let is_whole = FIRST_WORDS + len <= parts.peers.link(peer).piece_size(len);
        let first = FIRST_WORDS + if is_whole { len } else { 0 };
        if !parts.peers.make_room(peer, first, 0, reach) {
            return false;
        }
        parts.requests.set_state(id, State::Committed);
        let send_handshake = match flags.map(|_| rendezvous::open(parts, peer, id)) {
            Some(Some(handshake)) => handshake.bits(),
            Some(None) => return true,
            None => 0,
        };
        let head = Header::new(Kind::First, envelope.epoch, first).on(flags.unwrap_or_default());
        (parts.peers).write((peer, reach), head, tag, |to| {
            fill_first(to, buffer, send_handshake)
        });
        if is_whole {
            return finish_eager(parts, peer, id, len);
        }
    }
    let rest = written.unwrap_or(0)..len;
    let written = write_pieces(
        &mut parts.peers,
        (peer, reach),
        (buffer, rest),
        (Kind::More, 0),
        |_| true,
    );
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
    let (before, start) = (begun(parts.peers.link(peer), false), Time::now());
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
    if let State::Handshake(handshake) = parts.requests[id].state() {
        rendezvous::await_match(parts, handshake);
    } else if link.complete_later(id) {
        parts.requests.set_state(id, State::Committed);
    } else {
        parts.requests.complete(id);
    }
    true
}

/// Writes the data of a message that has had its CTS. Says whether none is left.
fn write_stream(parts: &mut Parts, peer: Peer, id: Id) -> bool {
    // The receiver may have pulled the rest itself, and its FIN has then ended the handshake.
    let Some(handshake) = parts.handshakes.table.get_mut(id) else {
        return true;
    };
    let buffer = (handshake.packed()).unwrap_or(parts.requests[handshake.request].buffer());
    let (head, rest) = (
        (Kind::Data, handshake.remote),
        handshake.moved..handshake.end,
    );
    // A receiver that was pulling while this rank was away may end the handshake at any moment.
    let to = (peer, Reach::Window);
    let goes_on = |link: &mut Link| !link.reader().has_fin(id.bits());
    handshake.moved = write_pieces(&mut parts.peers, to, (buffer, rest), head, goes_on);
    if handshake.moved == handshake.end {
        handshake.step = Step::Sent;
    }
    handshake.step == Step::Sent
}

/// Writes a range of a buffer in packets of one kind. Says how far it came.
fn write_pieces(
    peers: &mut Peers,
    (peer, reach): (Peer, Reach),
    (buffer, range): (Buffer, Range<usize>),
    (kind, argument): (Kind, u64),
    goes_on: impl Fn(&mut Link) -> bool,
) -> usize {
    let mut at = range.start;
    while at < range.end && goes_on(peers.link(peer)) {
        let left = range.end - at;
        let piece = peers.link(peer).piece_size(range.end);
        let header = Header::new(kind, 0, piece.min(left));
        if !(peers.make_room(peer, header.len(), left, reach)
            && peers.write((peer, reach), header, argument, |to| buffer.read(at, to)))
        {
            break;
        }
        at += header.len();
    }
    at
}
