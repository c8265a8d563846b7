//! Writing what waits for a peer into its ring, as far as credits allow.

use taglane_request::{Id, Space};
use taglane_transports::{Peer, Signal, Transfer};

use super::Engine;
use super::link::link_of;
use super::operation::{Owner, Work};
use super::request::{Place, Role};
use super::ring::Geometry;
use super::send::Mode;
use super::wire::{self, Header, Kind, Verdict};

/// A packet with no message bytes, waiting for room.
#[derive(Clone, Copy, Debug)]
pub(super) enum Control {
    /// Names the local handshake, which may have ended by the time there is room.
    Clear(Id),
    Written(u64),
    Finish(u64, Verdict),
    Cancel(Id),
    Goodbye,
}

/// A batch that has been given to the device.
#[derive(Debug)]
pub(super) struct Batch {
    position: u32,
    /// The last send that it completes. It leads to the others.
    sends: Option<Id>,
    outcome: Option<crate::Result<()>>,
}

/// In mapped memory. Each piece costs its reader a cache miss that it cannot overlap with a copy,
/// so shorter ones lose more than their pipelining gains.
const PIECE: usize = 16 << 10;

/// Up to this, pieces gain less than the packet that opens them costs.
const WHOLE: usize = 3 * PIECE;

/// The longest message that goes in one packet. In mapped memory a longer one goes in pieces,
/// so that the receiver copies out while the sender copies in.
pub(super) fn whole_limit(geometry: Geometry, mapped: bool) -> usize {
    geometry
        .max_payload()
        .min(if mapped { WHOLE } else { usize::MAX })
}

/// The length of each piece of a message.
fn piece_size(geometry: Geometry, mapped: bool) -> usize {
    (geometry.max_payload() & !63).min(if mapped { PIECE } else { usize::MAX })
}

impl Engine {
    /// Makes sure that a peer with something to write is pumped at each poll.
    #[inline]
    pub(super) fn note_backlog(&mut self, peer: Peer) {
        let link = link_of(&mut self.links, peer);
        if !link.backlogged && link.has_backlog() {
            link.backlogged = true;
            self.backlogged.push(peer);
            self.disturb();
        }
    }

    pub(super) fn queue_control(&mut self, peer: Peer, control: Control) {
        let link = self.link(peer);
        if !link.gone {
            link.controls.push_back(control);
            self.note_backlog(peer);
        }
    }

    /// Writes as much as there is room for. Says whether anything was written.
    pub(super) fn pump(&mut self, peer: Peer) -> bool {
        self.publish_group();
        let resumed = !self.link(peer).staged.stalled.is_empty() && self.resume_operations(peer);
        let before = self.link(peer).writer.position();
        let resumed = (self.link(peer).remote.has_work() && self.pump_remote(peer)) | resumed;
        while let Some(&control) = self.link(peer).controls.front()
            && self.write_control(peer, control)
        {
            self.link(peer).controls.pop_front();
        }
        while let Some(&id) = self.link(peer).sends.front()
            && self.write_traced_send(peer, id)
        {
            self.link(peer).sends.pop();
        }
        while let Some(&handshake) = self.link(peer).streams.front()
            && self.write_stream(peer, handshake)
        {
            self.link(peer).streams.pop_front();
        }
        self.put_batch(peer);
        let link = self.link(peer);
        link.update_direct();
        let wrote = link.writer.position() != before;
        if link.writer.cheated {
            self.abandon(peer, "it gave credit for more than was sent");
        }
        wrote || resumed
    }

    /// Whether a packet of `len` bytes can be emitted now.
    pub(super) fn make_room(&mut self, peer: Peer, len: usize) -> bool {
        self.link(peer).writer.has_room(len)
            || self.put_batch(peer) && self.link(peer).writer.has_room(len)
    }

    /// Writes one packet, or adds it to the open batch. False if there is no room.
    #[inline]
    pub(super) fn emit(
        &mut self,
        peer: Peer,
        header: Header,
        argument: u64,
        fill: impl FnOnce(Space<'_>),
    ) -> bool {
        let writer = &mut self.link(peer).writer;
        if !writer.is_mapped() {
            return self.make_room(peer, header.len())
                && self.link(peer).writer.stage(header, argument, fill);
        }
        let written = writer.write(header, argument, fill);
        if written && writer.needs_doorbell() {
            self.ring(peer);
        }
        written
    }

    /// Emits a packet of some words, followed by `self.key` if `keyed`.
    pub(super) fn emit_words(
        &mut self,
        peer: Peer,
        (kind, epoch): (Kind, u16),
        argument: u64,
        words: &[u64],
        keyed: bool,
    ) -> bool {
        let key = std::mem::take(&mut self.key);
        let tail = if keyed { &key[..] } else { &[] };
        let header = Header::new(kind, epoch, 8 * words.len() + tail.len());
        let written = self.emit(peer, header, argument, |to| wire::encode(words, tail, to));
        self.key = key;
        written
    }

    /// Puts the open batch, if there is one.
    pub(super) fn put_batch(&mut self, peer: Peer) -> bool {
        let link = self.link(peer);
        let (Some(local), Some(remote)) = (link.staged.staging, link.staged.inbox) else {
            return false;
        };
        let Some(frame) = link.writer.seal() else {
            return false;
        };
        let position = link.writer.position();
        link.staged.flying.push_back(Batch {
            position,
            sends: link.staged.batched.take(),
            outcome: None,
        });
        let wakes = std::mem::take(&mut link.staged.dozing);
        let transfer = Transfer {
            local,
            local_offset: frame.staging_offset,
            remote,
            remote_offset: frame.inbox_offset,
            len: frame.len,
        };
        let signal = Signal {
            remote,
            offset: frame.signal_offset,
            value: frame.signal,
            trailing: false,
        };
        self.submit(
            Work::put(peer, Some(transfer), Some(signal)),
            Owner::Ring(peer, Some(position)),
        );
        if wakes {
            // The first ring may come too early and be swept away. The second cannot.
            self.ring(peer);
            self.submit(Work::flush(peer), Owner::Doorbell(peer));
        }
        true
    }

    /// Writes a word to the peer's inbox, outside its ring.
    pub(super) fn put_word(&mut self, peer: Peer, offset: usize, value: u64) {
        let link = self.link(peer);
        if link.writer.is_mapped() {
            link.writer.store(offset, value);
            if link.writer.needs_doorbell() {
                self.ring(peer);
            }
        } else if let Some(remote) = link.staged.inbox {
            let signal = Signal {
                remote,
                offset,
                value,
                trailing: false,
            };
            self.submit(Work::put(peer, None, Some(signal)), Owner::Ring(peer, None));
        }
    }

    /// Returns a credit if one is owed and the way to the peer is open.
    #[inline(never)]
    pub(super) fn return_credit(&mut self, peer: Peer) {
        let link = link_of(&mut self.links, peer);
        let open = !link.gone && (link.writer.is_mapped() || link.staged.inbox.is_some());
        if open && link.reader.owes_credit() {
            let (offset, word) = link.reader.credit(self.store.is_throttling());
            self.put_word(peer, offset, word);
        }
    }

    fn write_control(&mut self, peer: Peer, control: Control) -> bool {
        let throttled = self.store.is_throttling().into();
        let mut emit = |kind, argument, words: &[u64]| {
            self.emit_words(peer, (kind, 0), argument, words, false)
        };
        match control {
            Control::Clear(handshake) => self.write_clear(peer, handshake),
            Control::Written(receiver) => emit(Kind::Written, receiver, &[]),
            Control::Finish(sender, verdict) => {
                emit(Kind::Finish, sender, &[verdict as u64, throttled])
            }
            Control::Cancel(handshake) => emit(Kind::Cancel, handshake.bits(), &[]),
            Control::Goodbye => emit(Kind::Goodbye, 0, &[]),
        }
    }

    /// Writes the oldest queued send. Says whether all that it needs in this queue is written.
    pub(super) fn write_send(&mut self, peer: Peer, id: Id) -> bool {
        let (request, link) = (&self.requests[id], link_of(&mut self.links, peer));
        let Role::Send(envelope, mode) = request.role else {
            unreachable!("only sends are queued")
        };
        let (buffer, len) = (request.buffer, request.buffer.len());
        if link.sending.is_none() {
            if link.writer.throttled {
                link.writer.read_credits();
            }
            // A tiny message costs its receiver no more than its announcement would, and sent as
            // a synchronous one it needs no round trip once it has matched.
            let mode = match link.writer.throttled {
                true => Mode::Synchronous,
                false => mode,
            };
            if len > link.eager_limit || link.writer.throttled && len >= super::store::INLINE {
                return self.write_announce(peer, id, envelope);
            }
            if len <= link.whole_limit && mode != Mode::Synchronous {
                let header = Header::new(Kind::Eager, envelope.epoch, len);
                let written = self.emit(peer, header, envelope.tag.bits(), |to| buffer.read(0, to));
                if written {
                    self.finish_eager(peer, id, len);
                }
                return written;
            }
            if !self.make_room(peer, 16) {
                return false;
            }
            self.requests[id].place = Place::Committed;
            let sender = match mode {
                Mode::Synchronous => match self.open_handshake(peer, id) {
                    Some(handshake) => handshake.bits(),
                    None => return true,
                },
                _ => 0,
            };
            let words = [len as u64, sender];
            self.emit_words(
                peer,
                (Kind::First, envelope.epoch),
                envelope.tag.bits(),
                &words,
                false,
            );
        }
        let written = self.link(peer).sending.unwrap_or(0);
        let written = self.write_pieces(peer, id, (Kind::More, 0), written..len);
        self.link(peer).sending = (written < len).then_some(written);
        if written == len {
            self.finish_eager(peer, id, len);
        }
        written == len
    }

    /// Writes a range of a send's buffer in packets of one kind. Says how far it came.
    pub(super) fn write_pieces(
        &mut self,
        peer: Peer,
        id: Id,
        (kind, argument): (Kind, u64),
        range: std::ops::Range<usize>,
    ) -> usize {
        let buffer = self.requests[id].buffer;
        let piece = piece_size(self.geometry, self.link(peer).writer.is_mapped());
        let mut at = range.start;
        while at < range.end {
            let header = Header::new(kind, 0, piece.min(range.end - at));
            if !self.emit(peer, header, argument, |to| buffer.read(at, to)) {
                break;
            }
            at += header.len();
        }
        at
    }

    /// The last byte of an eager send is in the ring or in the open batch.
    fn finish_eager(&mut self, peer: Peer, id: Id, len: usize) {
        let (request, link) = (&mut self.requests[id], link_of(&mut self.links, peer));
        link.traffic.count_eager(len);
        match request.place {
            Place::Handshake(handshake) => self.offer(handshake),
            _ if link.writer.is_mapped() => self.complete(id),
            // It completes with the put, since its owner may make no call after that.
            _ => request.place = Place::Batched(link.staged.batched.replace(id)),
        }
    }

    /// A put to a peer's inbox has ended. The peer reads batches in order, so a send is on its
    /// way only once its own batch and all before it are.
    pub(super) fn handle_ring_put(
        &mut self,
        peer: Peer,
        position: Option<u32>,
        result: taglane_transports::Result<()>,
    ) {
        let outcome = result.map_err(|cause| self.break_link(peer, cause));
        let Some(position) = position else {
            return;
        };
        let flying = &mut self.link(peer).staged.flying;
        let index = position.wrapping_sub(flying[0].position) as usize;
        flying[index].outcome = Some(outcome);
        while let staged = &mut self.link(peer).staged
            && let Some(Some(outcome)) = staged.flying.front_mut().map(|b| b.outcome.take())
        {
            let sends = staged.flying.pop_front().and_then(|batch| batch.sends);
            staged.established = true;
            staged.lost = staged.lost.take().or(outcome.err());
            let error = staged.lost.clone();
            self.finish_batch(sends, error.as_ref());
        }
    }

    /// Completes the sends of one batch.
    pub(super) fn finish_batch(&mut self, mut next: Option<Id>, error: Option<&crate::Error>) {
        while let Some(id) = next {
            next = match self.requests[id].place {
                Place::Batched(next) => next,
                _ => None,
            };
            match error {
                None => self.complete(id),
                Some(error) => self.fail(id, error.clone()),
            }
        }
    }
}
