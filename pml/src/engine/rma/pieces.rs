//! Atomics, and puts and gets of runs, emulated over the ring.
//!
//! Such an access travels in pieces, each of one packet that is answered by itself. The target
//! takes them in order, and checks each against the region that it showed.
//!
//! ```text
//! atomic   UPDATE ->       <- DATA ... FINISHED, with the data only if it fetches
//! put      WRITE_RUNS ->   <- FINISHED
//! get      READ_RUNS ->    <- DATA ... FINISHED
//! ```
#![allow(unsafe_code)]

use std::collections::VecDeque;

use taglane_request::{Bytes, Runs, Space};
use taglane_transports::Peer;

use super::atomics::BLOCK;
use super::packets::{DATA, MOST_UNANSWERED, READ_RUNS, UPDATE, WRITE_RUNS, locate};
use super::state::{Answer, Rma, Shape, Source, Stage, WhichRegion};
use super::update::Update;
use crate::engine::peers::channel::wire::{Violation, take_words};

// The flags of an `UPDATE`, above the update's own code.
const FETCHES: u64 = 1 << 16;
const IN_WORDS: u64 = 1 << 17;

/// A run on the wire is one word, with its length in this many low bits and its offset above.
const LEN_BITS: u32 = 16;
const LONGEST_RUN: usize = (1 << LEN_BITS) - 1;

/// The offset and the length of a run on the wire.
fn unpack(run: u64) -> (u64, u64) {
    (run >> LEN_BITS, run & LONGEST_RUN as u64)
}

/// Takes `len` bytes from the front of some runs, and visits the offset and length of each part.
fn take_runs(runs: &mut VecDeque<u64>, mut len: u64, mut visit: impl FnMut(usize, usize)) {
    while len > 0
        && let Some((offset, whole)) = runs.pop_front().map(unpack)
    {
        let part = whole.min(len);
        visit(offset as usize, part as usize);
        len -= part;
        if part < whole {
            runs.push_front((offset + part) << LEN_BITS | (whole - part));
        }
    }
}

// At the origin.
impl Rma<'_> {
    /// Says whether every piece of an access is written.
    pub(super) fn write_pieces(&mut self, peer: Peer, number: u64) -> bool {
        let (len, shape) = {
            let len = self.started(peer, number).access.buffer.len();
            (len, self.pieces(peer, number).shape.clone())
        };
        while let Stage::Emulated(at) = self.started(peer, number).stage
            && at < len
        {
            let written = match &shape {
                _ if self.state.of(peer).unanswered >= MOST_UNANSWERED => None,
                Shape::Update(update, which) => {
                    self.write_update(peer, number, at, *update, *which)
                }
                Shape::Runs(runs) => self.write_runs(peer, number, at, runs),
            };
            let Some(written) = written else {
                return false;
            };
            self.started(peer, number).stage = Stage::Emulated(at + written);
            self.pieces(peer, number).in_flight += 1;
            self.state.of(peer).unanswered += 1;
        }
        true
    }

    /// Writes a piece from byte `at` of an access, if there is room. Says how many bytes it covers.
    fn write_update(
        &mut self,
        peer: Peer,
        number: u64,
        at: usize,
        update: Update,
        which: WhichRegion,
    ) -> Option<usize> {
        let (channel, access) = self.started(peer, number).target();
        let flags = (u64::from(access.is_get) * FETCHES)
            | (u64::from(which == WhichRegion::Words) * IN_WORDS);
        let (remote, offset) = (self.remote_id(channel), (access.offset + at) as u64);
        let words = [
            remote,
            number,
            offset,
            update.code() | flags,
            update.expected,
        ];
        let room = self.piece_room(peer, words.len()) / 8 * 8;
        let len = room.min(access.buffer.len() - at);
        self.write_piece(peer, (UPDATE, &words), len, |to| access.buffer.read(at, to))
    }

    /// As [`write_update`](Self::write_update).
    fn write_runs(&mut self, peer: Peer, number: u64, at: usize, runs: &Runs) -> Option<usize> {
        let (channel, access) = self.started(peer, number).target();
        let mut words = std::mem::take(&mut self.state.scratch);
        words.clear();
        words.extend([self.remote_id(channel), number, 0]);
        let (mut room, mut covered) = (self.piece_room(peer, words.len()), 0);
        runs.visit(at, runs.len() - at, |mut offset, mut left| {
            while left > 0 && room > 8 {
                let len = left.min(if access.is_get { LONGEST_RUN } else { room - 8 });
                words.push(((access.offset + offset) as u64) << LEN_BITS | len as u64);
                room -= if access.is_get { 8 } else { 8 + len };
                (offset, left, covered) = (offset + len, left - len, covered + len);
            }
            room > 8
        });
        words[2] = words.len() as u64 - 3;
        let written = match access.is_get {
            true => self.write_piece(peer, (READ_RUNS, &words), 0, |_| {}),
            false => {
                let fill = |to: Space<'_>| access.buffer.read(at, to);
                self.write_piece(peer, (WRITE_RUNS, &words), covered, fill)
            }
        };
        self.state.scratch = words;
        written.map(|_| covered)
    }

    /// Takes some bytes of an answer, or with `None` its end. Says whether it was for pieces.
    pub(super) fn handle_piece_answer(
        &mut self,
        peer: Peer,
        number: u64,
        data: Option<Bytes<'_>>,
    ) -> Result<bool, Violation> {
        let Some(started) = self.state.of(peer).started(number) else {
            return Ok(false);
        };
        let (Stage::Emulated(asked), Some(pieces)) = (started.stage, &mut started.pieces) else {
            return Ok(false);
        };
        let access = &started.access;
        let owed = if access.is_get { asked } else { 0 } - pieces.answered;
        match data {
            _ if pieces.in_flight == 0 => Err(Violation("it answered an access that was not made")),
            Some(data) if data.len() > owed => {
                Err(Violation("it sent data that was not asked for"))
            }
            Some(data) => {
                if !data.is_empty() {
                    access.buffer.write(pieces.answered, data);
                }
                pieces.answered += data.len();
                Ok(true)
            }
            None if pieces.in_flight == 1 && owed != 0 => {
                Err(Violation("it ended an access early"))
            }
            None => {
                pieces.in_flight -= 1;
                let is_done = pieces.in_flight == 0 && asked == access.buffer.len();
                self.state.of(peer).unanswered -= 1;
                if is_done {
                    self.end_access(peer, number, None);
                }
                Ok(true)
            }
        }
    }
}

// At the target.
impl Rma<'_> {
    pub(super) fn handle_update(
        &mut self,
        peer: Peer,
        mut payload: Bytes<'_>,
    ) -> Result<(), Violation> {
        let [channel, access, offset, code, expected] = take_words(&mut payload)?;
        let channel = self.channel_named(peer, channel)?;
        let shown = &self.state.channels[channel];
        let region = if code & IN_WORDS != 0 {
            shown.words
        } else {
            shown.data
        };
        let (first, len) = (locate(region, offset, payload.len() as u64)?, payload.len());
        let fits = |update: &Update| (first.addr() | len).is_multiple_of(update.number.size());
        let update = (Update::decode(code, expected).filter(fits))
            .ok_or(Violation("an atomic is malformed"))?;
        let fetched = if code & FETCHES != 0 { len } else { 0 };
        let answer = Answer {
            channel,
            access,
            source: Source::Fetched,
            len: fetched as u64,
        };
        let keeps = self.queue_answer(peer, answer)? && fetched != 0;
        let mut block = [0; BLOCK];
        for at in (0..len).step_by(BLOCK) {
            let block = &mut block[..BLOCK.min(len - at)];
            Space::from(&mut *block).put(payload.take(BLOCK).unwrap_or(payload));
            // SAFETY: the range is aligned, and inside a region that was shown to this peer.
            unsafe { update.apply_all(first.add(at), block) };
            if keeps {
                self.state.of(peer).owed.fetched.extend(&*block);
            }
        }
        Ok(())
    }

    pub(super) fn handle_runs(
        &mut self,
        peer: Peer,
        is_get: bool,
        mut payload: Bytes<'_>,
    ) -> Result<(), Violation> {
        let [channel, access, count] = take_words(&mut payload)?;
        let channel = self.channel_named(peer, channel)?;
        let region = self.state.channels[channel].data;
        // The peer can still write its ring, so the runs are copied before they are checked.
        let (mut runs, mut len) = (std::mem::take(&mut self.state.scratch), 0);
        runs.clear();
        for _ in 0..count {
            let [run] = take_words(&mut payload)?;
            locate(region, unpack(run).0, unpack(run).1)?;
            runs.extend((unpack(run).1 != 0).then_some(run));
            len += unpack(run).1;
        }
        if payload.len() as u64 != if is_get { 0 } else { len } {
            return Err(Violation("its runs do not match their bytes"));
        }
        let answer = Answer {
            channel,
            access,
            source: Source::Runs,
            len: if is_get { len } else { 0 },
        };
        if self.queue_answer(peer, answer)? && is_get {
            self.state.of(peer).owed.asked.extend(&runs);
        }
        for (offset, len) in runs.iter().filter(|_| !is_get).map(|&run| unpack(run)) {
            let start = locate(region, offset, len)?;
            let bytes = payload.take(len as usize).expect("the lengths were added");
            // SAFETY: the run is inside a region that was shown to this peer for its puts.
            unsafe { Space::new(start, bytes.len()) }.put(bytes);
        }
        self.state.scratch = runs;
        Ok(())
    }

    /// Writes some of the bytes that an atomic has fetched. Says how many, if there is room.
    pub(super) fn write_fetched(&mut self, peer: Peer, answer: &Answer) -> Option<usize> {
        let mut fetched = std::mem::take(&mut self.state.of(peer).owed.fetched);
        let (front, _) = fetched.as_slices();
        let len = front.len().min(answer.len as usize);
        let fill = |mut to: Space<'_>| to.put(front[..to.len()].into());
        let written = self.write_piece(peer, (DATA, &[answer.access]), len, fill);
        fetched.drain(..written.unwrap_or(0));
        self.state.of(peer).owed.fetched = fetched;
        written
    }

    /// The same for runs that were asked for. Those of a region that has ended are passed over.
    pub(super) fn write_asked(&mut self, peer: Peer, answer: &Answer) -> Option<usize> {
        let mut asked = std::mem::take(&mut self.state.of(peer).owed.asked);
        let region = self.state.channels.get(answer.channel).and_then(|c| c.data);
        let written = if let Some(region) = region {
            let fill = |mut to: Space<'_>| {
                take_runs(&mut asked, to.len() as u64, |offset, len| {
                    // SAFETY: the run was checked against the region, which is held.
                    to.put(unsafe { Bytes::new(region.base.add(offset), len) });
                });
            };
            self.write_piece(peer, (DATA, &[answer.access]), answer.len as usize, fill)
        } else {
            take_runs(&mut asked, answer.len, |_, _| {});
            Some(answer.len as usize)
        };
        self.state.of(peer).owed.asked = asked;
        written
    }
}
