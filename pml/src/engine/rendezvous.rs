//! Messages that wait at the sender until a receive matches.
//!
//! ```text
//! by copy   Announce ->   <- Clear         Data ... ->        <- Finish
//! by get    Announce(key) ->               receiver gets      <- Finish
//! by put    Announce ->   <- Clear(key)    put, Written ->    <- Finish
//! ```
//!
//! Either of the last two falls back to the first when memory cannot be registered or reached.
//! In the first, a receiver that holds a key and sees no data reads from the tail itself, so a
//! sender that is busy elsewhere delays nobody. A synchronous eager send has only the `Finish`.

use taglane_request::{Bytes, Flags, Id};
use taglane_transports::{Bulk, Peer, Protection, Region, Transfer};

use super::Engine;
use super::device::{Imported, Pinned};
use super::link::link_of;
use super::operation::{Owner, Work};
use super::outbound::Control;
use super::request::{Place, Role};
use super::wire::{Envelope, Kind, Verdict, Violation};
use crate::Error;

/// Room for the words and key of an announcement or a clearance.
const KEYED_PAYLOAD: usize = 16 + taglane_transports::MAX_KEY;

/// A receiver reads this much of a stalled message at a time, so that a sender that comes back
/// can share the work. The system call's own cost is small beside it.
const STEAL_BYTES: usize = 256 << 10;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Stage {
    /// The sender is still writing the eager pieces of a synchronous message.
    Writing,
    /// The sender waits for a match.
    Offered,
    Streaming,
    Putting,
    /// The sender has done its part, and waits for the end.
    Sent,
    /// The receiver waits for data, or for word of a put.
    Cleared,
    /// The receiver is getting this many bytes before `end`.
    Getting(usize),
}

/// One end of a rendezvous. It has a handle of its own, new at each start of its request, so
/// that a late packet can never be taken for the next run's.
#[derive(Debug)]
pub(super) struct Handshake {
    pub request: Id,
    pub peer: Peer,
    pub stage: Stage,
    /// The other end's handshake.
    partner: u64,
    /// How much the receiver takes.
    len: usize,
    /// The bytes in `moved..end` have yet to move.
    moved: usize,
    end: usize,
    /// A receiver has asked for the data by copy or put.
    cleared: bool,
    pinned: Option<Pinned>,
    imported: Option<Imported>,
}

impl Engine {
    /// Gives a request a handshake. Without memory for one, the request fails.
    pub(super) fn open_handshake(&mut self, peer: Peer, request: Id) -> Option<Id> {
        let handshake = self.handshakes.insert(Handshake {
            request,
            peer,
            stage: Stage::Writing,
            partner: 0,
            len: 0,
            moved: 0,
            end: 0,
            cleared: false,
            pinned: None,
            imported: None,
        });
        let id = handshake
            .map_err(|cause| self.fail(request, Error::no_memory(cause)))
            .ok()?;
        self.requests[request].place = Place::Handshake(id);
        Some(id)
    }

    /// Ends a handshake that has no operation pending, and gives its request.
    pub(super) fn close_handshake(&mut self, id: Id) -> Id {
        let handshake = self.handshakes.remove(id).expect("the handshake is open");
        let link = link_of(&mut self.links, handshake.peer);
        let device = &mut self.devices[link.device];
        if let Some(pinned) = handshake.pinned {
            device.unpin(pinned);
        }
        if let Some(imported) = handshake.imported {
            device.unimport(imported);
        }
        self.requests[handshake.request].place = Place::Committed;
        handshake.request
    }

    /// The handshake that a peer names, if it is one with that peer.
    fn named_by(&mut self, peer: Peer, bits: u64) -> Option<(Id, &mut Handshake)> {
        let id = Id::from_bits(bits)?;
        let handshake = self.handshakes.get_mut(id).filter(|h| h.peer == peer)?;
        Some((id, handshake))
    }

    fn bulk(&mut self, peer: Peer) -> Bulk {
        let device = self.link(peer).device;
        self.devices[device].capabilities.bulk
    }

    /// The registration of a handshake's buffer, made now if need be.
    fn region(&mut self, id: Id, access: Protection) -> Option<Region> {
        let handshake = &mut self.handshakes[id];
        let request = &self.requests[handshake.request];
        let for_life = request.rare.as_ref().and_then(|rare| rare.pinned.as_ref());
        if for_life.is_none() && handshake.pinned.is_none() {
            let device = link_of(&mut self.links, handshake.peer).device;
            handshake.pinned = self.devices[device].pin(&request.buffer, access);
        }
        for_life.or(handshake.pinned.as_ref()).map(Pinned::region)
    }

    /// Leaves the key of a handshake's buffer in `self.key`, if it can be registered.
    fn export(&mut self, id: Id, access: Protection) -> bool {
        let device = self.link(self.handshakes[id].peer).device;
        self.key.clear();
        self.region(id, access).is_some_and(|region| {
            let exported = self.devices[device].transport.export(region, &mut self.key);
            exported.is_ok() && self.key.len() <= taglane_transports::MAX_KEY
        })
    }

    fn import(&mut self, id: Id, key: Bytes<'_>) {
        self.key.clear();
        key.append_to(&mut self.key);
        let handshake = &mut self.handshakes[id];
        let device = &mut self.devices[link_of(&mut self.links, handshake.peer).device];
        handshake.imported = device.import(handshake.peer, &self.key, handshake.len);
    }

    /// The last `len` bytes that have yet to move, if both buffers can be reached.
    fn tail(&mut self, id: Id, len: usize, access: Protection) -> Option<Transfer> {
        let remote = self.handshakes[id].imported.as_ref()?.remote();
        let offset = self.handshakes[id].end - len;
        Some(Transfer {
            local: self.region(id, access)?,
            local_offset: offset,
            remote,
            remote_offset: offset,
            len,
        })
    }

    // The sender's side.

    pub(super) fn write_announce(&mut self, peer: Peer, request: Id, envelope: Envelope) -> bool {
        let len = self.requests[request].buffer.len();
        let keyed = len > self.link(peer).eager_limit && self.bulk(peer) != Bulk::Put;
        if !self.make_room(peer, if keyed { KEYED_PAYLOAD } else { 16 }) {
            return false;
        }
        if let Some(id) = self.open_handshake(peer, request) {
            let keyed = keyed && self.export(id, Protection::Read);
            let (kind, words) = ((Kind::Announce, envelope.epoch), [len as u64, id.bits()]);
            self.emit_words(peer, kind, envelope.tag.bits(), &words, keyed);
            self.link(peer).traffic.count_rendezvous(len);
            self.offer(id);
        }
        true
    }

    /// All that precedes a match is written.
    pub(super) fn offer(&mut self, id: Id) {
        let handshake = &mut self.handshakes[id];
        handshake.stage = Stage::Offered;
        if self.requests[handshake.request]
            .flags
            .contains(Flags::CANCELLING)
        {
            self.request_withdrawal(id);
        }
    }

    pub(super) fn request_withdrawal(&mut self, id: Id) {
        let handshake = &self.handshakes[id];
        if handshake.stage == Stage::Offered {
            self.queue_control(handshake.peer, Control::Cancel(id));
        }
    }

    pub(super) fn handle_clear(
        &mut self,
        peer: Peer,
        sender: u64,
        receiver: u64,
        len: usize,
        key: Bytes<'_>,
    ) -> Result<(), Violation> {
        let (id, handshake) = self
            .named_by(peer, sender)
            .filter(|(_, handshake)| handshake.stage == Stage::Offered)
            .ok_or(Violation("it cleared a message that was not offered"))?;
        (handshake.partner, handshake.len, handshake.end) = (receiver, len, len);
        let request = handshake.request;
        if len == 0 || len > self.requests[request].buffer.len() {
            return Err(Violation(
                "it asked for a length that the message does not have",
            ));
        }
        self.import(id, key);
        match self.tail(id, len, Protection::Read) {
            Some(transfer) => {
                self.handshakes[id].stage = Stage::Putting;
                self.submit(
                    Work::put(peer, Some(transfer), None).flushed(),
                    Owner::Handshake(id),
                );
            }
            None => self.stream(id),
        }
        Ok(())
    }

    fn stream(&mut self, id: Id) {
        let handshake = &mut self.handshakes[id];
        handshake.stage = Stage::Streaming;
        let peer = handshake.peer;
        self.link(peer).streams.push_back(id);
        self.note_backlog(peer);
    }

    /// Says whether all of a cleared message is written.
    pub(super) fn write_stream(&mut self, peer: Peer, id: Id) -> bool {
        // The receiver may have read the rest itself, which ends the handshake.
        let Some(&Handshake {
            request,
            partner,
            moved,
            end,
            ..
        }) = self.handshakes.get(id)
        else {
            return true;
        };
        let moved = self.write_pieces(peer, request, (Kind::Data, partner), moved..end);
        let handshake = &mut self.handshakes[id];
        handshake.moved = moved;
        if moved == end {
            handshake.stage = Stage::Sent;
        }
        moved == end
    }

    pub(super) fn handle_finish(
        &mut self,
        peer: Peer,
        sender: u64,
        verdict: Verdict,
    ) -> Result<(), Violation> {
        let (id, _) = self
            .named_by(peer, sender)
            .filter(|(_, h)| matches!(h.stage, Stage::Offered | Stage::Streaming | Stage::Sent))
            .ok_or(Violation("it finished a message that was not offered"))?;
        let request = self.close_handshake(id);
        let cancelling = self.requests[request].flags.contains(Flags::CANCELLING);
        match verdict {
            Verdict::Delivered => self.complete(request),
            Verdict::Cancelled | Verdict::Refused if cancelling => self.complete_cancelled(request),
            Verdict::Cancelled => {
                self.abandon(peer, "it withdrew a message unasked");
                self.fail(request, self.gone[&peer].clone());
            }
            Verdict::Refused => self.fail(request, super::failure::has_left(peer)),
        }
        Ok(())
    }

    // The receiver's side.

    /// Fetches an announced message for the receive that matched it, whose status is set.
    pub(super) fn accept_announced(
        &mut self,
        request: Id,
        peer: Peer,
        sender: u64,
        key: Bytes<'_>,
    ) {
        let receive = &self.requests[request];
        let len = receive.status.len().min(receive.buffer.len());
        if len == 0 {
            self.answer(peer, sender, Verdict::Delivered);
            return self.complete_receive(request);
        }
        if let Err(error) = self.connect(peer) {
            return self.fail(request, error);
        }
        let contiguous = self.requests[request].buffer.as_ptr().is_some();
        let Some(id) = self.open_handshake(peer, request) else {
            return self.answer(peer, sender, Verdict::Refused);
        };
        let handshake = &mut self.handshakes[id];
        (handshake.partner, handshake.len, handshake.end) = (sender, len, len);
        if contiguous {
            self.import(id, key);
        }
        if !(self.bulk(peer) == Bulk::Get && self.get_tail(id, len)) {
            self.clear(id);
        }
    }

    fn get_tail(&mut self, id: Id, len: usize) -> bool {
        let Some(transfer) = self.tail(id, len, Protection::ReadWrite) else {
            return false;
        };
        let handshake = &mut self.handshakes[id];
        handshake.stage = Stage::Getting(len);
        let work = Work::get(handshake.peer, transfer);
        self.submit(work, Owner::Handshake(id));
        true
    }

    fn clear(&mut self, id: Id) {
        let handshake = &mut self.handshakes[id];
        (handshake.stage, handshake.cleared) = (Stage::Cleared, true);
        let peer = handshake.peer;
        // Only a get that ends at once can run beside arriving data.
        let link = link_of(&mut self.links, peer);
        if handshake.imported.is_some() && link.writer.is_mapped() && !link.unreadable {
            if self.stealable.len() >= 2 * self.handshakes.len() {
                self.stealable
                    .retain(|&id| self.handshakes.get(id).is_some());
            }
            self.stealable.push(id);
        }
        self.queue_control(peer, Control::Clear(id));
    }

    pub(super) fn write_clear(&mut self, peer: Peer, id: Id) -> bool {
        let Some(&Handshake { partner, len, .. }) = self.handshakes.get(id) else {
            return true;
        };
        let keyed = len > self.link(peer).eager_limit && self.bulk(peer) == Bulk::Put;
        self.make_room(peer, if keyed { KEYED_PAYLOAD } else { 16 }) && {
            let keyed = keyed && self.export(id, Protection::ReadWrite);
            self.emit_words(
                peer,
                (Kind::Clear, 0),
                partner,
                &[id.bits(), len as u64],
                keyed,
            )
        }
    }

    pub(super) fn handle_data(
        &mut self,
        peer: Peer,
        receiver: u64,
        bytes: Bytes<'_>,
    ) -> Result<(), Violation> {
        // A receiver that read the rest itself has ended before the sender can know.
        let Some((id, handshake)) = self.named_by(peer, receiver) else {
            return Ok(());
        };
        if !handshake.cleared || bytes.len() > handshake.len - handshake.moved {
            return Err(Violation("it sent data that was not asked for"));
        }
        let (request, at) = (handshake.request, handshake.moved);
        handshake.moved += bytes.len();
        let done = handshake.moved >= handshake.end && handshake.stage == Stage::Cleared;
        self.requests[request].buffer.write(at, bytes);
        if done {
            self.finish_receiving(id);
        }
        Ok(())
    }

    pub(super) fn handle_written(&mut self, peer: Peer, receiver: u64) -> Result<(), Violation> {
        let (id, _) = self
            .named_by(peer, receiver)
            .filter(|(_, handshake)| handshake.stage == Stage::Cleared)
            .ok_or(Violation("it wrote data that was not asked for"))?;
        self.finish_receiving(id);
        Ok(())
    }

    fn finish_receiving(&mut self, id: Id) {
        let Handshake { peer, partner, .. } = self.handshakes[id];
        let request = self.close_handshake(id);
        self.answer(peer, partner, Verdict::Delivered);
        self.complete_receive(request);
    }

    /// Reads part of a message whose sender is not sending. Says whether there was one.
    #[cold]
    pub(super) fn steal(&mut self) -> bool {
        while let Some(&id) = self.stealable.last() {
            if let Some(handshake) = self.handshakes.get(id)
                && handshake.stage == Stage::Cleared
                && self.get_tail(id, STEAL_BYTES.min(handshake.end - handshake.moved))
            {
                self.settle();
                return true;
            }
            self.stealable.pop();
        }
        false
    }

    // Both sides.

    /// Makes a handshake stop using its request's buffer other than through the request. False
    /// if a device or the peer may still touch it.
    pub(super) fn unshare_buffer(&mut self, id: Id) -> bool {
        let Handshake {
            peer,
            stage,
            request,
            ..
        } = self.handshakes[id];
        let sends = matches!(self.requests[request].role, Role::Send(..));
        let is_pinned = self.handshakes[id].pinned.is_some();
        match stage {
            Stage::Putting | Stage::Getting(_) => return false,
            _ if is_pinned && !self.link(peer).writer.is_mapped() => return false,
            _ if is_pinned && sends => self.link(peer).writer.revoke_keys(),
            _ if is_pinned && self.bulk(peer) == Bulk::Put => return false,
            _ => {}
        }
        let device = &mut self.devices[link_of(&mut self.links, peer).device];
        let handshake = &mut self.handshakes[id];
        if let Some(pinned) = handshake.pinned.take() {
            device.unpin(pinned);
        }
        if let Some(imported) = handshake.imported.take() {
            device.unimport(imported);
        }
        true
    }

    /// A handshake's put or get has ended.
    pub(super) fn handle_transfer(&mut self, id: Id, result: taglane_transports::Result<()>) {
        use taglane_transports::Error::{Denied, Exhausted, Failed};
        let handshake = &mut self.handshakes[id];
        let (peer, stage) = (handshake.peer, handshake.stage);
        let link = link_of(&mut self.links, peer);
        // A sender that gives up says so before it lets its buffer be reused. So bytes are the
        // message's own only if it has still not said so once they have been read.
        std::sync::atomic::fence(std::sync::atomic::Ordering::Acquire);
        let result = match link.reader.is_aborted() {
            true => result.and(Err(Failed("it gave up on this rank".into()))),
            false if link.reader.keys_are_revoked() => Err(Denied("it revoked its keys".into())),
            false => result,
        };
        link.unreadable |= matches!(result, Err(Denied(_)));
        let device = &mut self.devices[link.device];
        if let (Ok(()), Stage::Getting(len)) = (&result, stage) {
            (handshake.end, handshake.stage) = (handshake.end - len, Stage::Cleared);
            if handshake.moved >= handshake.end {
                return self.finish_receiving(id);
            }
        }
        if let Some(imported) = handshake.imported.take_if(|_| result.is_err()) {
            device.unimport(imported);
        }
        let error = match result {
            _ if self.gone.contains_key(&peer) => self.gone[&peer].clone(),
            Ok(()) if stage == Stage::Putting => {
                handshake.stage = Stage::Sent;
                let partner = handshake.partner;
                return self.queue_control(peer, Control::Written(partner));
            }
            Ok(()) => return,
            Err(Denied(_) | Exhausted(_)) if stage == Stage::Putting => return self.stream(id),
            Err(Denied(_) | Exhausted(_)) if !handshake.cleared => return self.clear(id),
            // The sender was asked already. It still sends, or else its end is reported.
            Err(_) if handshake.cleared => {
                handshake.stage = Stage::Cleared;
                if handshake.moved >= handshake.end {
                    self.finish_receiving(id);
                }
                return;
            }
            Err(cause) => self.break_link(peer, cause),
        };
        let request = self.close_handshake(id);
        self.fail(request, error);
    }
}
