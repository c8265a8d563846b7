//! The packets of bonds, and accesses that travel through the ring because the device cannot
//! reach the memory. The target checks every range against the area that it showed.
//!
//! ```text
//! put   Write ... Written(mark) ->   <- Finished
//! get   Read ->                      <- Piece ... Finished
//! ```
#![allow(unsafe_code)]

use std::collections::VecDeque;

use taglane_request::{Bytes, Id, Space};
use taglane_transports::Peer;

use super::Queues;
use super::access::{Entry, Stage};
use super::area::Area;
use super::bond::{Name, Offer, Terms};
use crate::engine::Engine;
use crate::engine::wire::{Header, Kind, Violation};
use crate::engine::word::Word;

/// A rank leaves at most this many questions unanswered, which bounds its peer's memory.
const MOST_UNANSWERED: usize = 1024;

/// Pieces of this length let the target copy out while the origin copies in.
const PIECE: usize = 8 << 10;

/// The offset in a `Written` that has no mark.
const NO_MARK: u64 = u64::MAX;

// The argument of a `Kind::Memory` packet, and the words that its payload starts with.
/// Name (2), bond, flags, lengths of the areas (2) and of the first key, terms; then both keys.
const OFFER: u64 = 0;
/// Bond.
const QUIET: u64 = 1;
/// Bond, offset; then bytes.
const WRITE: u64 = 2;
/// Bond, access, the mark's offset and value.
const WRITTEN: u64 = 3;
/// Bond, access, offset, length.
const READ: u64 = 4;
/// Access; then bytes.
const PIECE_READ: u64 = 5;
/// Access.
const FINISHED: u64 = 6;
/// The sender's own bond, which it has closed before it was paired.
const WITHDRAW: u64 = 7;
/// Context, epoch. This and the next belong to collective calls.
pub(in crate::engine) const QUERY: u64 = 8;
/// Context, epoch, the kind of error, the rank that it names; then its text.
pub(in crate::engine) const ABSENT: u64 = 9;

/// A packet that waits for room in the ring: its argument and its payload.
pub(super) struct Queued(u64, Vec<u8>);

impl Queued {
    fn new(verb: u64, words: &[u64], bytes: &[u8]) -> Self {
        Self(verb, [bytemuck::cast_slice(words), bytes].concat())
    }
}

// The flags of an offer.
const FOREIGN: u64 = 1;
const ONE_AREA: u64 = 2;

/// A peer's offer. Its pairs are for the data and then the words.
pub(super) struct Received {
    pub name: Name,
    pub id: u64,
    /// The peer has closed it, and has been told that nothing will touch its memory.
    pub withdrawn: bool,
    pub foreign: bool,
    pub one_area: bool,
    pub lens: [usize; 2],
    pub keys: [Vec<u8>; 2],
    pub terms: Terms,
}

/// What is owed for a peer's access: the bytes of a range, if any, and then its end.
pub(super) struct Answer {
    bond: Id,
    access: u64,
    offset: u64,
    len: u64,
}

pub(in crate::engine) fn take_words<const N: usize>(
    payload: &mut Bytes<'_>,
) -> Result<[u64; N], Violation> {
    let mut words = [0; N];
    for word in &mut words {
        *word = (payload.take_word()).ok_or(Violation("a packet is too short"))?;
    }
    Ok(words)
}

/// The start of a range that a peer names, if it lies in the area.
fn locate(area: Option<Area>, offset: u64, len: u64) -> Result<*mut u8, Violation> {
    let fits = |area: &Area| {
        offset
            .checked_add(len)
            .is_some_and(|end| end <= area.len as u64)
    };
    let area = area.filter(fits);
    let start = area.map(|area| area.base.wrapping_add(offset as usize));
    start.ok_or(Violation("it reached outside the memory that it was shown"))
}

impl Received {
    fn decode(mut payload: Bytes<'_>) -> Result<Self, Violation> {
        let [scope, purpose, id, flags, data, words, key] = take_words(&mut payload)?;
        let terms = take_words(&mut payload)?;
        let lens = [data, if flags & ONE_AREA != 0 { data } else { words }];
        let malformed = Violation("an offer of memory is malformed");
        if lens.iter().any(|&len| len > isize::MAX as u64) {
            return Err(malformed);
        }
        let first = payload.take(key as usize).ok_or(malformed)?;
        let keys = [first, payload].map(|bytes| {
            let mut key = Vec::new();
            bytes.append_to(&mut key);
            key
        });
        Ok(Self {
            name: Name([scope, purpose]),
            id,
            withdrawn: false,
            foreign: flags & FOREIGN != 0,
            one_area: flags & ONE_AREA != 0,
            lens: lens.map(|len| len as usize),
            keys,
            terms,
        })
    }
}

impl Engine {
    /// Emits some words and then `len` bytes, which `fill` writes. False if there is no room.
    fn emit_memory(
        &mut self,
        peer: Peer,
        verb: u64,
        words: &[u64],
        (len, fill): (usize, impl FnOnce(Space<'_>)),
    ) -> bool {
        let header = Header::new(Kind::Memory, 0, 8 * words.len() + len);
        self.emit(peer, header, verb, |mut to| {
            words.iter().for_each(|&word| to.put_word(word));
            fill(to);
        })
    }

    fn emit_verb(&mut self, peer: Peer, verb: u64, words: &[u64]) -> bool {
        self.emit_words(peer, (Kind::Memory, 0), verb, words, false)
    }

    fn piece_limit(&self) -> usize {
        PIECE.min(self.geometry.max_payload() - 16)
    }

    /// The key of an area, or none if it cannot be had in `room` bytes.
    fn key_of(&mut self, area: Option<Area>, peer: Peer, room: usize) -> Vec<u8> {
        let (device, mut key) = (self.link(peer).device, Vec::new());
        let region = area.and_then(|area| self.area_region(area, peer));
        let transport = &mut self.devices[device].transport;
        if region.is_none_or(|region| transport.export(region, &mut key).is_err())
            || key.len() > room
        {
            key.clear();
        }
        key
    }

    pub(super) fn queue_offer(&mut self, peer: Peer, id: Id, name: Name, offer: Offer<'_>) {
        let mut terms = Terms::default();
        terms[..offer.terms.len()].copy_from_slice(offer.terms);
        let one_area = offer.data == offer.words;
        let foreign = offer.data.is_some_and(|area| area.foreign);
        let room = self.geometry.max_payload() - 8 * (7 + terms.len());
        let words_key = self.key_of(offer.words.filter(|_| !one_area), peer, room);
        let data_key = self.key_of(offer.data, peer, room - words_key.len());
        let flags = (u64::from(foreign) * FOREIGN) | (u64::from(one_area) * ONE_AREA);
        let [data, words] = [offer.data, offer.words].map(|a| a.map_or(0, |a| a.len as u64));
        let rest = [id.bits(), flags, data, words, data_key.len() as u64];
        let head = name.0.into_iter().chain(rest).chain(terms);
        let packet = (head.flat_map(u64::to_ne_bytes).chain(data_key)).chain(words_key);
        self.queue_pairing(peer, Queued(OFFER, packet.collect()));
    }

    /// Takes back the offer of a bond that has not been paired.
    pub(super) fn queue_withdrawal(&mut self, peer: Peer, id: Id) {
        self.queue_pairing(peer, Queued::new(WITHDRAW, &[id.bits()], &[]));
    }

    /// Says `Quiet` to a peer's bond that has no partner here, and will get none.
    pub(super) fn queue_refusal(&mut self, peer: Peer, theirs: u64) {
        self.queue_pairing(peer, Queued::new(QUIET, &[theirs], &[]));
    }

    fn queue_pairing(&mut self, peer: Peer, packet: Queued) {
        let link = self.link(peer);
        if !(link.gone || link.staged.said_goodbye) {
            link.remote.offers.push_back(packet);
            self.note_backlog(peer);
        }
    }

    /// Queues a packet that is written behind every message that is queued for the peer.
    pub(in crate::engine) fn queue_advisory(
        &mut self,
        peer: Peer,
        verb: u64,
        words: &[u64],
        bytes: &[u8],
    ) {
        let link = self.link(peer);
        if !link.gone {
            (link.remote.advisories).push_back(Queued::new(verb, words, bytes));
            self.note_backlog(peer);
        }
    }

    /// Says whether all are written.
    pub(super) fn write_offers(&mut self, peer: Peer) -> bool {
        self.write_queued(peer, |queues| &mut queues.offers)
    }

    pub(super) fn write_advisories(&mut self, peer: Peer) {
        let link = self.link(peer);
        if link.staged.said_goodbye {
            link.remote.advisories.clear();
        } else if !link.remote.advisories.is_empty() && link.sends.is_empty() {
            self.write_queued(peer, |queues| &mut queues.advisories);
        }
    }

    fn write_queued(
        &mut self,
        peer: Peer,
        queue: impl Fn(&mut Queues) -> &mut VecDeque<Queued>,
    ) -> bool {
        while let Some(packet) = queue(&mut self.link(peer).remote).pop_front() {
            let fill = |mut to: Space<'_>| to.put(packet.1.as_slice().into());
            if !self.emit_memory(peer, packet.0, &[], (packet.1.len(), fill)) {
                queue(&mut self.link(peer).remote).push_front(packet);
                return false;
            }
        }
        true
    }

    fn partner_id(&self, bond: Id) -> u64 {
        let partner = self.memories.bonds[bond].partner.as_ref();
        partner.map_or(0, |partner| partner.id)
    }

    pub(super) fn write_quiet(&mut self, bond: Id) -> bool {
        let peer = self.memories.bonds[bond].peer;
        self.emit_verb(peer, QUIET, &[self.partner_id(bond)])
    }

    /// Sends an access through the ring.
    pub(super) fn carry(&mut self, peer: Peer, number: u64) {
        if let Some(error) = self.gone.get(&peer) {
            return self.end_access(peer, number, Some(error.clone()));
        }
        self.entry(peer, number).stage = Stage::Carried(0);
        self.link(peer).remote.carrying.push_back(number);
    }

    pub(super) fn write_carried(&mut self, peer: Peer) {
        while let Some(&number) = self.link(peer).remote.carrying.front()
            && self.link(peer).remote.unanswered < MOST_UNANSWERED
            && self.write_access(peer, number)
        {
            let queues = &mut self.link(peer).remote;
            queues.carrying.pop_front();
            queues.unanswered += 1;
        }
    }

    /// Says whether all of a carried access is written.
    fn write_access(&mut self, peer: Peer, number: u64) -> bool {
        let Entry { bond, access, .. } = *self.entry(peer, number);
        let (partner, len) = (self.partner_id(bond), access.buffer.len());
        if access.is_get {
            let words = [partner, number, access.offset as u64, len as u64];
            return self.emit_verb(peer, READ, &words);
        }
        while let Stage::Carried(at) = self.entry(peer, number).stage
            && at < len
        {
            let (piece, offset) = (self.piece_limit().min(len - at), access.offset + at);
            let fill = |to: Space<'_>| access.buffer.read(at, to);
            if !self.emit_memory(peer, WRITE, &[partner, offset as u64], (piece, fill)) {
                return false;
            }
            self.entry(peer, number).stage = Stage::Carried(at + piece);
        }
        let (offset, value) = (access.mark).map_or((NO_MARK, 0), |m| (m.offset as u64, m.value));
        self.emit_verb(peer, WRITTEN, &[partner, number, offset, value])
    }

    pub(super) fn write_answers(&mut self, peer: Peer) {
        while let Some(mut answer) = self.link(peer).remote.answers.pop_front() {
            if !self.write_answer(peer, &mut answer) {
                return self.link(peer).remote.answers.push_front(answer);
            }
        }
    }

    fn write_answer(&mut self, peer: Peer, answer: &mut Answer) -> bool {
        // A peer that said `Quiet` before it had its answer gets a short one.
        let area = self.memories.bonds.get(answer.bond).and_then(|b| b.data);
        while answer.len > 0
            && let Ok(start) = locate(area, answer.offset, answer.len)
        {
            let piece = self.piece_limit().min(answer.len as usize);
            // SAFETY: the range is inside an area that its bond holds.
            let fill = |mut to: Space<'_>| to.put(unsafe { Bytes::new(start, piece) });
            if !self.emit_memory(peer, PIECE_READ, &[answer.access], (piece, fill)) {
                return false;
            }
            answer.offset += piece as u64;
            answer.len -= piece as u64;
        }
        self.emit_verb(peer, FINISHED, &[answer.access])
    }

    pub(super) fn fail_carried(&mut self, peer: Peer) {
        let error = self.link_failure(peer);
        let queues = &mut self.link(peer).remote;
        queues.carrying.clear();
        for number in queues.retired..queues.retired + queues.accesses.len() as u64 {
            if matches!(self.entry(peer, number).stage, Stage::Carried(_)) {
                self.end_access(peer, number, error.clone());
            }
        }
    }

    /// The bond that a peer names, if it is one with that peer.
    fn bond_named(&self, peer: Peer, bits: u64) -> Result<Id, Violation> {
        let ours = |&id: &Id| self.memories.bonds.get(id).is_some_and(|b| b.peer == peer);
        let id = Id::from_bits(bits).filter(ours);
        id.ok_or(Violation("it named memory that it was not shown"))
    }

    /// The carried access that a peer answers, and how many of its bytes have moved.
    fn answered(&mut self, peer: Peer, number: u64) -> Result<(&mut Entry, usize), Violation> {
        let queues = &mut self.link(peer).remote;
        let asked = queues.unanswered > 0 && !queues.carrying.contains(&number);
        match queues.entry(number).map(|entry| (entry.stage, entry)) {
            Some((Stage::Carried(at), entry)) if asked => Ok((entry, at)),
            _ => Err(Violation("it answered an access that was not made")),
        }
    }

    fn owe(&mut self, peer: Peer, answer: Answer) -> Result<(), Violation> {
        let link = self.link(peer);
        if link.remote.answers.len() >= MOST_UNANSWERED {
            return Err(Violation("it made too many accesses at once"));
        }
        if !link.staged.said_goodbye {
            link.remote.answers.push_back(answer);
            self.note_backlog(peer);
        }
        Ok(())
    }

    #[inline(never)]
    pub(in crate::engine) fn handle_memory(
        &mut self,
        peer: Peer,
        verb: u64,
        mut payload: Bytes<'_>,
    ) -> Result<(), Violation> {
        match verb {
            OFFER => self.handle_offer(peer, Received::decode(payload)?),
            QUIET => {
                let [bond] = take_words(&mut payload)?;
                self.handle_quiet(self.bond_named(peer, bond)?);
            }
            WITHDRAW => {
                let [theirs] = take_words(&mut payload)?;
                self.handle_withdrawal(peer, theirs);
            }
            QUERY => self.handle_query(peer, payload)?,
            ABSENT => self.handle_absent(peer, payload)?,
            WRITE => {
                let [bond, offset] = take_words(&mut payload)?;
                let area = self.memories.bonds[self.bond_named(peer, bond)?].data;
                let start = locate(area, offset, payload.len() as u64)?;
                // SAFETY: the range is inside an area that was shown to this peer for its puts.
                unsafe { Space::new(start, payload.len()) }.put(payload);
            }
            WRITTEN | READ => {
                let [bond, access, offset, last] = take_words(&mut payload)?;
                let bond = self.bond_named(peer, bond)?;
                let areas = &self.memories.bonds[bond];
                let len = if verb == READ { last } else { 0 };
                if verb == READ {
                    locate(areas.data, offset, len)?;
                } else if offset != NO_MARK {
                    let aligned = areas.words.filter(|_| offset.is_multiple_of(8));
                    let word = locate(aligned, offset, 8)?;
                    // SAFETY: the word is aligned, and inside an area shown for signals.
                    unsafe { Word::at(word, 0) }.publish(last);
                }
                let answer = Answer {
                    bond,
                    access,
                    offset,
                    len,
                };
                self.owe(peer, answer)?;
            }
            PIECE_READ => {
                let [number] = take_words(&mut payload)?;
                let (entry, at) = self.answered(peer, number)?;
                if !entry.access.is_get || payload.len() > entry.access.buffer.len() - at {
                    return Err(Violation("it sent data that was not asked for"));
                }
                entry.access.buffer.write(at, payload);
                entry.stage = Stage::Carried(at + payload.len());
            }
            FINISHED => {
                let [number] = take_words(&mut payload)?;
                let (entry, at) = self.answered(peer, number)?;
                if at != entry.access.buffer.len() {
                    return Err(Violation("it ended an access early"));
                }
                self.link(peer).remote.unanswered -= 1;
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
    use crate::engine::{Endpoint, Members, Purpose};
    use crate::raw::Addresses;

    #[test]
    fn packets_that_reach_outside_an_area_are_refused() {
        let endpoint = Endpoint::new(crate::Settings::default(), 0, 1).unwrap();
        let mut engine = Engine::new(endpoint, Box::new(Addresses::new(&[vec![]]))).unwrap();
        let context = Context::new(0);
        engine.open_context(context, 0, Members::First(1)).unwrap();
        let area = engine.allocate_area([0], 64).unwrap();
        let offer = Offer {
            purpose: Purpose::Window,
            terms: &[],
            data: Some(area),
            words: Some(area),
        };
        let tag = Tag::new(0).unwrap();
        let bond = engine.open_bond(context, 0, tag, offer).unwrap().bits();
        let mut handle = |verb, words: &[u64]| {
            let bytes: &[u8] = bytemuck::cast_slice(words);
            engine.handle_memory(0, verb, bytes.into()).map_err(|v| v.0)
        };
        assert_eq!(handle(WRITE, &[bond, 56, 7]), Ok(()));
        for (verb, words, complaint) in [
            (WRITE, &[bond, 57, 7][..], "outside"),
            (WRITE, &[bond, u64::MAX, 7], "outside"),
            (WRITE, &[bond + 1, 0, 7], "not shown"),
            (READ, &[bond, 0, 1, 64], "outside"),
            (WRITTEN, &[bond, 0, 64, 1], "outside"),
            (WRITTEN, &[bond, 0, 4, 1], "outside"),
            (PIECE_READ, &[0, 7], "not made"),
            (FINISHED, &[9], "not made"),
            (OFFER, &[0; 18], "too short"),
            (OFFER, &[u64::MAX; 19], "malformed"),
            (WITHDRAW, &[], "too short"),
            (QUERY, &[0], "too short"),
            (ABSENT, &[0; 3], "too short"),
            (99, &[], "unknown"),
        ] {
            assert!(handle(verb, words).unwrap_err().contains(complaint));
        }
    }
}
