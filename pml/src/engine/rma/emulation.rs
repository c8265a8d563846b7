//! The packets of RMA channels, and the accesses that are emulated over the ring because the
//! device cannot reach the memory. The target checks every range against the region that it showed.
//!
//! ```text
//! put   WRITE ... WRITTEN(signal) ->   <- FINISHED
//! get   READ ->                        <- DATA ... FINISHED
//! ```
#![allow(unsafe_code)]

use std::collections::VecDeque;

use taglane_request::{Bytes, Id, Space};
use taglane_transports::Peer;

use super::packets::{ABANDONED, DATA, MOST_UNANSWERED, READ_RUNS, UPDATE, WRITE_RUNS, locate};
use super::state::{Answer, Queues, RemoteOffer, Rma, Source, Stage, Started, Unsent};
use super::types::{MemoryRegion, Name, Offer};
use crate::engine::peers::channel::Reach;
use crate::engine::peers::channel::wire::{Header, Kind, Violation, take_words};
use crate::engine::peers::channel::word::Word;

/// Pieces of this length let the target copy out while the origin copies in. Shorter ones would
/// spend more on their headers than they gain by that.
const PIECE: usize = 8 << 10;

/// The offset in a `WRITTEN` that has no signal.
const NO_SIGNAL: u64 = u64::MAX;

// The argument of a `Kind::Rma` packet, and the words that its payload starts with.
// `packets.rs` has those of accesses in pieces.
/// Name (2), channel, flags, lengths of the regions (2) and of the four keys, parameters; then the
/// keys.
const OFFER: u64 = 0;
/// Channel.
const CLOSE: u64 = 1;
/// Channel, offset; then bytes.
const WRITE: u64 = 2;
/// Channel, access, the signal's offset and value.
const WRITTEN: u64 = 3;
/// Channel, access, offset, length.
const READ: u64 = 4;
/// Access.
const FINISHED: u64 = 6;
/// The sender's own channel, which it has closed before it was paired.
const WITHDRAW: u64 = 7;
/// Context, epoch, the number of a call, its signature. This and the next belong to collective calls.
pub const QUERY: u64 = 8;
/// Context, epoch, its kind, the number of a call, and a signature or a rank; then any text.
pub const ABSENT: u64 = 9;

// The flags of an offer.
const FOREIGN: u64 = 1;
const ONE_REGION: u64 = 2;
const SKEW_SHIFT: u32 = 8;

fn unsent(verb: u64, words: &[u64], bytes: &[u8]) -> Unsent {
    Unsent(verb, [bytemuck::cast_slice(words), bytes].concat())
}

fn decode_offer(mut payload: Bytes<'_>) -> Result<RemoteOffer, Violation> {
    const MALFORMED: Violation = Violation("an offer of memory is malformed");
    let [scope, purpose, id, flags, data, words, key_lens] = take_words(&mut payload)?;
    let parameters = take_words(&mut payload)?;
    if data.max(words) > isize::MAX as u64 {
        return Err(MALFORMED);
    }
    let mut keys: [Vec<u8>; 4] = Default::default();
    for (key, len) in keys.iter_mut().zip(bytemuck::cast::<_, [u16; 4]>(key_lens)) {
        payload.take(len.into()).ok_or(MALFORMED)?.append_to(key);
    }
    let [data_key, words_key, second_keys @ ..] = keys;
    Ok(RemoteOffer {
        name: Name([scope, purpose]),
        id,
        withdrawn: false,
        foreign: flags & FOREIGN != 0,
        one_region: flags & ONE_REGION != 0,
        lens: [data as usize, words as usize],
        keys: [data_key, words_key],
        second_keys,
        skew: (flags >> SKEW_SHIFT) as usize % 8,
        parameters,
    })
}

// Writing.
impl Rma<'_> {
    fn write(&mut self, peer: Peer, verb: u64, words: &[u64]) -> bool {
        (self.parts.peers).write_words(peer, Header::of(Kind::Rma), verb, words, &[])
    }

    /// Writes some words and then up to `len` bytes, which `fill` copies. Says how many, or `None`
    /// if there is no room.
    pub(super) fn write_piece(
        &mut self,
        peer: Peer,
        (verb, words): (u64, &[u64]),
        len: usize,
        fill: impl FnOnce(Space<'_>),
    ) -> Option<usize> {
        let len = len.min(self.piece_room(peer, words.len()));
        let header = Header::new(Kind::Rma, 0, 8 * words.len() + len);
        let written = self
            .parts
            .peers
            .write((peer, Reach::Window), header, verb, |mut to| {
                words.iter().for_each(|&word| to.put_word(word));
                fill(to);
            });
        written.then_some(len)
    }

    /// The most bytes that a piece can have after so many words.
    pub(super) fn piece_room(&mut self, peer: Peer, words: usize) -> usize {
        let geometry = self.parts.peers.link(peer).writer().geometry();
        PIECE.min(geometry.max_payload() - 8 * words)
    }

    /// A region's key on a device, which takes from the `room` that is left in a packet.
    fn key_of(&mut self, region: Option<MemoryRegion>, device: usize, room: &mut usize) -> Vec<u8> {
        let registration = region.and_then(|region| self.registration_on(region, device));
        let mut key = Vec::new();
        (self.parts.peers.device_at(device)).export(registration, *room, &mut key);
        *room -= key.len();
        key
    }

    pub(super) fn queue_offer(&mut self, peer: Peer, id: Id, name: Name, offer: Offer<'_>) {
        let mut parameters = [0; 12];
        parameters[..offer.parameters.len()].copy_from_slice(offer.parameters);
        let one_region = offer.data.map(|r| r.index) == offer.words.map(|r| r.index);
        let foreign = offer.data.is_some_and(|region| region.foreign);
        let mut room = self.parts.peers.max_payload(peer) - 8 * (7 + parameters.len());
        let devices = [
            Some(self.parts.peers.link(peer).device()),
            self.second_device(id),
        ];
        let keys = devices.map(|device| {
            device.map_or_else(Default::default, |device| {
                let words = self.key_of(offer.words.filter(|_| !one_region), device, &mut room);
                [self.key_of(offer.data, device, &mut room), words]
            })
        });
        let key_lens = keys
            .each_ref()
            .map(|pair| pair.each_ref().map(|key| key.len() as u16));
        let skew = offer.data.map_or(0, |region| region.base.addr() as u64 % 8);
        let flags = (u64::from(foreign) * FOREIGN) | (u64::from(one_region) * ONE_REGION);
        let [data, words] = [offer.data, offer.words].map(|r| r.map_or(0, |r| r.len as u64));
        let rest = [
            id.bits(),
            flags | skew << SKEW_SHIFT,
            data,
            words,
            bytemuck::cast(key_lens),
        ];
        let head = [&name.0[..], &rest, &parameters].concat();
        self.queue_pairing(peer, unsent(OFFER, &head, &keys.as_flattened().concat()));
    }

    /// Takes back the offer of a channel that has not been paired.
    pub(super) fn queue_withdrawal(&mut self, peer: Peer, id: Id) {
        self.queue_pairing(peer, unsent(WITHDRAW, &[id.bits()], &[]));
    }

    /// Closes a peer's channel that has no end here, and will get none.
    pub(super) fn queue_refusal(&mut self, peer: Peer, theirs: u64) {
        self.queue_pairing(peer, unsent(CLOSE, &[theirs], &[]));
    }

    fn queue_pairing(&mut self, peer: Peer, packet: Unsent) {
        self.queue(peer, |queues| queues.pairing.push_back(packet));
    }

    /// Queues a packet that is written behind every message and answer that is queued for the peer.
    pub fn queue_advisory(&mut self, peer: Peer, verb: u64, words: &[u64], bytes: &[u8]) {
        self.queue(peer, |queues| {
            queues.advisories.push_back(unsent(verb, words, bytes))
        });
    }

    /// Adds something for a peer, unless one of the two has left.
    fn queue(&mut self, peer: Peer, add: impl FnOnce(&mut Queues)) {
        let link = self.parts.peers.link(peer);
        if !(link.is_closed() || link.has_said_goodbye()) {
            add(self.state.of(peer));
            self.parts.peers.add_to_backlog(peer);
            self.parts.peers.request_dispatch();
        }
    }

    /// Says whether all are written.
    pub(super) fn write_pairing(&mut self, peer: Peer) -> bool {
        self.write_queued(peer, |queues| &mut queues.pairing)
    }

    pub(super) fn write_advisories(&mut self, peer: Peer) {
        let link = self.parts.peers.link(peer);
        if link.has_said_goodbye() {
            self.state.of(peer).advisories.clear();
        } else if link.backlog().sends() == 0 && link.backlog().control().is_none() {
            self.write_queued(peer, |queues| &mut queues.advisories);
        }
    }

    fn write_queued(
        &mut self,
        peer: Peer,
        queue: impl Fn(&mut Queues) -> &mut VecDeque<Unsent>,
    ) -> bool {
        let queue = queue(self.state.of(peer));
        while let Some(Unsent(verb, payload)) = queue.front()
            && (self.parts.peers).write_words(peer, Header::of(Kind::Rma), *verb, &[], payload)
        {
            queue.pop_front();
        }
        queue.is_empty()
    }

    pub(super) fn remote_id(&self, channel: Id) -> u64 {
        (self.state.channels[channel].remote.as_ref()).map_or(0, |end| end.id)
    }

    pub(super) fn write_close(&mut self, channel: Id) -> bool {
        let (peer, remote) = (self.state.channels[channel].peer, self.remote_id(channel));
        self.write(peer, CLOSE, &[remote])
    }

    /// Sends an access through the ring.
    pub(super) fn emulate(&mut self, peer: Peer, number: u64) {
        if let Some(error) = self.parts.peers.faults().gone(peer) {
            return self.end_access(peer, number, Some(error.clone()));
        }
        self.started(peer, number).stage = Stage::Emulated(0);
        self.state.of(peer).emulating.push_back(number);
    }

    pub(super) fn write_emulated(&mut self, peer: Peer) {
        while let Some(&number) = self.state.of(peer).emulating.front()
            && self.state.of(peer).unanswered < MOST_UNANSWERED
        {
            let is_whole = self.started(peer, number).pieces.is_none();
            let is_written = match is_whole {
                true => self.write_access(peer, number),
                false => self.write_pieces(peer, number),
            };
            if !is_written {
                return;
            }
            self.state.of(peer).emulating.pop_front();
            self.state.of(peer).unanswered += usize::from(is_whole);
        }
    }

    /// Says whether all of an emulated access is written.
    fn write_access(&mut self, peer: Peer, number: u64) -> bool {
        let (channel, access) = self.started(peer, number).target();
        let (remote, len) = (self.remote_id(channel), access.buffer.len());
        if access.is_get {
            let words = [remote, number, access.offset as u64, len as u64];
            return self.write(peer, READ, &words);
        }
        while let Stage::Emulated(at) = self.started(peer, number).stage
            && at < len
        {
            let words = [remote, (access.offset + at) as u64];
            let fill = |to: Space<'_>| access.buffer.read(at, to);
            let Some(piece) = self.write_piece(peer, (WRITE, &words), len - at, fill) else {
                return false;
            };
            self.started(peer, number).stage = Stage::Emulated(at + piece);
        }
        let (offset, value) =
            (access.signal).map_or((NO_SIGNAL, 0), |s| (s.offset as u64, s.value));
        self.write(peer, WRITTEN, &[remote, number, offset, value])
    }

    pub(super) fn write_answers(&mut self, peer: Peer) {
        while let Some(mut answer) = self.state.of(peer).owed.answers.pop_front() {
            if !self.write_answer(peer, &mut answer) {
                return self.state.of(peer).owed.answers.push_front(answer);
            }
        }
    }

    fn write_answer(&mut self, peer: Peer, answer: &mut Answer) -> bool {
        while answer.len > 0 {
            let written = match answer.source {
                Source::Range(offset) => self.write_range(peer, answer, offset),
                Source::Runs => self.write_asked(peer, answer),
                Source::Fetched => self.write_fetched(peer, answer),
            };
            let Some(written) = written else {
                return false;
            };
            answer.len -= written as u64;
            if let Source::Range(offset) = &mut answer.source {
                *offset += written as u64;
            }
        }
        self.write(peer, FINISHED, &[answer.access])
    }

    /// Writes some bytes of a range that was asked for. Says how many, if there is room.
    fn write_range(&mut self, peer: Peer, answer: &Answer, offset: u64) -> Option<usize> {
        let region = self.state.channels.get(answer.channel).and_then(|c| c.data);
        // A peer that said `CLOSE` before it had its answer gets a short one.
        let Ok(start) = locate(region, offset, answer.len) else {
            return Some(answer.len as usize);
        };
        // SAFETY: the piece is no longer than the range, which is in a region that is held.
        let fill = |mut to: Space<'_>| to.put(unsafe { Bytes::new(start, to.len()) });
        self.write_piece(peer, (DATA, &[answer.access]), answer.len as usize, fill)
    }

    /// Queues the answer to a peer's access, unless one of the two has left. Says whether it did.
    pub(super) fn queue_answer(&mut self, peer: Peer, answer: Answer) -> Result<bool, Violation> {
        let before = self.state.of(peer).owed.answers.len();
        if before >= MOST_UNANSWERED {
            return Err(Violation("it made too many accesses at once"));
        }
        self.queue(peer, |queues| queues.owed.answers.push_back(answer));
        Ok(self.state.of(peer).owed.answers.len() > before)
    }
}

// Reading.
impl Rma<'_> {
    /// The channel that a peer names, if it is one with that peer.
    pub(super) fn channel_named(&self, peer: Peer, bits: u64) -> Result<Id, Violation> {
        let is_theirs = |&id: &Id| self.state.channels.get(id).is_some_and(|c| c.peer == peer);
        (Id::from_bits(bits).filter(is_theirs))
            .ok_or(Violation("it named memory that it was not shown"))
    }

    /// The emulated access that a peer answers, and how many of its bytes have moved.
    fn answered(&mut self, peer: Peer, number: u64) -> Result<(&mut Started, usize), Violation> {
        let queues = self.state.of(peer);
        let asked = queues.unanswered > 0 && !queues.emulating.contains(&number);
        match queues
            .started(number)
            .map(|started| (started.stage, started))
        {
            Some((Stage::Emulated(at), started)) if asked => Ok((started, at)),
            _ => Err(Violation("it answered an access that was not made")),
        }
    }

    #[inline(never)]
    pub fn handle_packet(
        &mut self,
        peer: Peer,
        verb: u64,
        mut payload: Bytes<'_>,
    ) -> Result<(), Violation> {
        match verb {
            OFFER => self.handle_offer(peer, decode_offer(payload)?),
            CLOSE => {
                self.handle_close(self.channel_named(peer, take_words::<1>(&mut payload)?[0])?)
            }
            WITHDRAW => self.handle_withdrawal(peer, take_words::<1>(&mut payload)?[0]),
            WRITE => {
                let [channel, offset] = take_words(&mut payload)?;
                let region = self.state.channels[self.channel_named(peer, channel)?].data;
                let start = locate(region, offset, payload.len() as u64)?;
                // SAFETY: the range is inside a region that was shown to this peer for its puts.
                unsafe { Space::new(start, payload.len()) }.put(payload);
            }
            WRITTEN | READ => {
                let [channel, access, offset, last] = take_words(&mut payload)?;
                let channel = self.channel_named(peer, channel)?;
                let shown = &self.state.channels[channel];
                let len = if verb == READ { last } else { 0 };
                if verb == READ {
                    locate(shown.data, offset, len)?;
                } else if offset != NO_SIGNAL {
                    let word = locate(shown.words.filter(|_| offset.is_multiple_of(8)), offset, 8)?;
                    // SAFETY: the word is aligned, and inside a region shown for signals.
                    unsafe { Word::at(word, 0) }.publish(last);
                }
                let answer = Answer {
                    channel,
                    access,
                    source: Source::Range(offset),
                    len,
                };
                self.queue_answer(peer, answer)?;
            }
            ABANDONED => self.handle_abandoned(peer, payload)?,
            UPDATE => self.handle_update(peer, payload)?,
            WRITE_RUNS | READ_RUNS => self.handle_runs(peer, verb == READ_RUNS, payload)?,
            DATA => {
                let [number] = take_words(&mut payload)?;
                if self.handle_piece_answer(peer, number, Some(payload))? {
                    return Ok(());
                }
                let (started, at) = self.answered(peer, number)?;
                if !started.access.is_get || payload.len() > started.access.buffer.len() - at {
                    return Err(Violation("it sent data that was not asked for"));
                }
                started.access.buffer.write(at, payload);
                started.stage = Stage::Emulated(at + payload.len());
            }
            FINISHED => {
                let [number] = take_words(&mut payload)?;
                if self.handle_piece_answer(peer, number, None)? {
                    return Ok(());
                }
                let (started, at) = self.answered(peer, number)?;
                if at != started.access.buffer.len() {
                    return Err(Violation("it ended an access early"));
                }
                self.state.of(peer).unanswered -= 1;
                self.end_access(peer, number, None);
            }
            _ => return Err(Violation("a packet is of an unknown kind")),
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use taglane_tag::{Context, Tag};

    use super::*;
    use crate::engine::proto::Parts;
    use crate::engine::rma::{Purpose, RmaState};

    #[test]
    fn packets_that_reach_outside_a_region_are_refused() {
        let (mut parts, mut state) = (Parts::alone(), RmaState::default());
        let mut rma = state.over(&mut parts);
        let region = Some(rma.allocate_region([0], 64).unwrap());
        let offer = Offer {
            purpose: Purpose::Window,
            parameters: &[],
            data: region,
            words: region,
        };
        let (context, tag) = (Context::new(0), Tag::new(0).unwrap());
        let channel = rma.open_channel(context, 0, tag, offer).unwrap().bits();
        let mut handle = |verb, words: &[u64]| {
            let bytes: &[u8] = bytemuck::cast_slice(words);
            rma.handle_packet(0, verb, bytes.into()).map_err(|v| v.0)
        };
        assert_eq!(handle(WRITE, &[channel, 56, 7]), Ok(()));
        for (verb, words, complaint) in [
            (WRITE, &[channel, 57, 7][..], "outside"),
            (WRITE, &[channel, u64::MAX, 7], "outside"),
            (WRITE, &[channel + 1, 0, 7], "not shown"),
            (READ, &[channel, 0, 1, 64], "outside"),
            (WRITTEN, &[channel, 0, 64, 1], "outside"),
            (WRITTEN, &[channel, 0, 4, 1], "outside"),
            (UPDATE, &[channel, 0, 64, 0x403, 0, 1], "outside"),
            (UPDATE, &[channel, 0, 4, 0x403, 0, 1], "malformed"),
            (UPDATE, &[channel, 0, 0, 0x4ff, 0, 1], "malformed"),
            (WRITE_RUNS, &[channel, 0, 1, 60 << 16 | 8, 7], "outside"),
            (WRITE_RUNS, &[channel, 0, 1, 9, 7], "do not match"),
            (READ_RUNS, &[channel, 0, 2, 8, 64 << 16 | 1], "outside"),
            (READ_RUNS, &[channel, 0, u64::MAX, 8], "too short"),
            (DATA, &[0, 7], "not made"),
            (FINISHED, &[9], "not made"),
            (OFFER, &[0; 18], "too short"),
            (OFFER, &[u64::MAX; 19], "malformed"),
            (WITHDRAW, &[], "too short"),
            (99, &[], "unknown"),
        ] {
            assert!(handle(verb, words).unwrap_err().contains(complaint));
        }
    }
}
