//! Carrying out one call: the set-up that it needs, and then its own schedules.
#![allow(unsafe_code)]

use std::ops::Range;
use std::ptr;

use taglane_transports::Peer;

use super::algorithms::{self, SEGMENT};
use super::board::{Board, Width};
use super::call::{Call, Signature};
use super::cells::{Found, Set};
use super::memory::Memory;
use super::operation::Collective;
use super::relay::{self, Part, Relay};
use super::schedule::{Beat, Schedule, Span, Step};
use super::site::{Setup, Site, Sites};
use super::transfers::{Blocker, Transfers};
use crate::engine::proto::Parts;
use crate::error::Result;

/// Barriers and the library's own calls do without the set-up this many times. It costs about as
/// much as those calls, and most communicators that make so few never make more.
const CALLS_BEFORE_SETUP: u64 = 8;

/// What a schedule depends on, for a call that has only one: the site's version, the signature, and
/// whether it works in place.
pub type Key = (u64, Signature, bool);

/// A call, and all that it works on.
pub struct Scene<'a> {
    pub call: &'a Collective,
    pub signature: Signature,
    /// Its number on its communicator.
    pub number: u64,
    pub site: &'a mut Site,
    pub sites: &'a mut Sites,
    pub parts: &'a mut Parts,
}

impl Scene<'_> {
    #[inline]
    pub fn key(&self) -> Option<Key> {
        let call = self.call;
        let is_reusable = !call.has_lists() && call.input.len().max(call.output.len()) <= SEGMENT;
        is_reusable.then(|| (self.site.version(), self.signature, call.is_in_place()))
    }

    #[inline(always)]
    fn board(&mut self, Beat(width, beat): Beat) -> (&mut Board, u64, &mut Parts) {
        let board = self
            .site
            .board(width)
            .expect("the schedule was made for this board");
        let beat = board.beat + beat;
        (board, beat, self.parts)
    }
}

/// It is kept for later calls, which skip working out the schedule if they have the same key.
#[derive(Debug, Default)]
pub struct Run {
    schedule: Schedule,
    key: Option<Key>,
    /// The index of the next step.
    next: usize,
    /// The step of the set-up that the schedule is, if it is one.
    setup: Option<Setup>,
    relay: Relay,
    /// The output of such a step, or of a relay's schedule that moves lengths.
    words: Vec<u64>,
    /// Where the present segment of the data starts, and the one after it.
    segments: (usize, Option<usize>),
    memory: Memory,
    transfers: Transfers,
    /// How many steps it has ever taken.
    moves: u64,
}

impl Run {
    pub fn key(&self) -> Option<Key> {
        self.key
    }

    pub fn moves(&self) -> u64 {
        self.moves
    }

    /// The bytes that keeping it costs.
    pub fn footprint(&self) -> usize {
        let lists = self.relay.footprint() + 8 * self.words.capacity();
        self.memory.footprint() + self.schedule.footprint() + lists
    }

    /// Begins a call.
    #[inline]
    pub fn begin(&mut self, scene: &mut Scene<'_>) -> Result<()> {
        let (call, number) = (scene.call, scene.number);
        let overwrites = matches!(call.call, Call::Alltoall | Call::Alltoallv)
            && call.input.address() == call.output.address();
        self.memory.begin([&call.input, &call.output], overwrites)?;
        self.transfers.begin(scene.signature, number);
        let needs_hosts = call.call.moves_data() || number >= CALLS_BEFORE_SETUP;
        self.setup = (needs_hosts && !scene.site.knows_hosts()).then_some(Setup::Hosts);
        self.segments.0 = 0;
        self.relay.reset();
        self.load(scene)
    }

    /// Readies the schedule of the set-up's step, or else of the segment or the relay's stage.
    #[inline]
    fn load(&mut self, scene: &mut Scene<'_>) -> Result<()> {
        if self.setup.is_some() || self.key.is_none() || self.key != scene.key() {
            self.build(scene)?;
        }
        self.next = 0;
        let words = (self.setup.is_some() || self.relay.moves_words()).then_some(&mut self.words);
        self.memory.prepare(self.schedule.scratch_bytes(), words)
    }

    #[inline(never)]
    fn build(&mut self, scene: &mut Scene<'_>) -> Result<()> {
        if self.setup.is_none() && relay::applies(scene.call, scene.site.hosts(false)) {
            self.schedule.reset([false; 2]);
            (self.key, self.segments.1) = (None, None);
            let part = Part {
                call: scene.call,
                signature: scene.signature,
                hosts: scene.site.hosts(false),
                members: scene.parts.matcher.contexts().members(scene.site.context()),
                rank: scene.site.rank(),
            };
            (self.relay).build(&mut self.schedule, &mut self.words, part)?;
        } else if self.setup.is_none() {
            self.schedule.reset(scene.site.has_boards());
            self.segments.1 =
                algorithms::build(&mut self.schedule, scene.call, scene.site, self.segments.0);
            self.key = scene.key();
            if self.schedule.lacks_wide_board()
                && scene.call.call.moves_data()
                && scene.site.may_widen()
            {
                self.setup = Some(Setup::Offer(Width::Wide));
            }
        }
        if let Some(setup) = self.setup {
            self.schedule.reset([false; 2]);
            self.key = None;
            (scene.site).begin(
                setup,
                &mut self.schedule,
                &mut self.words,
                (scene.sites, scene.parts),
            );
        }
        self.schedule.await_all();
        Ok(())
    }

    /// Takes all the steps that it can. Gives the member that it waits for, or `None` at the end.
    /// One that `is_absent` will read nothing more.
    #[inline]
    pub fn advance(
        &mut self,
        scene: &mut Scene<'_>,
        is_absent: impl Fn(Peer) -> bool,
    ) -> Result<Option<Blocker>> {
        loop {
            while self.next < self.schedule.steps().len() {
                if let Some(blocker) = self.step(scene, &is_absent)? {
                    return Ok(Some(blocker));
                }
                (self.next, self.moves) = (self.next + 1, self.moves + 1);
            }
            if let Some(setup) = self.setup {
                self.setup = scene
                    .site
                    .end(setup, &self.words, (scene.sites, scene.parts));
            } else if !self.relay.has_more() {
                self.count_beats(scene);
                let Some(start) = self.segments.1 else {
                    self.memory.end(&scene.call.output);
                    return Ok(None);
                };
                self.segments.0 = start;
            }
            self.load(scene)?;
        }
    }

    #[inline]
    fn count_beats(&self, scene: &mut Scene<'_>) {
        for (width, beats) in [Width::Narrow, Width::Wide]
            .into_iter()
            .zip(self.schedule.beats())
        {
            if let Some(board) = scene.site.board(width) {
                // Every member has begun this schedule, and so has ended those before it.
                if scene.call.call.synchronises() {
                    board.cells.clear(board.beat);
                }
                board.beat += beats;
            }
        }
    }

    #[inline(always)]
    fn step(
        &mut self,
        scene: &mut Scene<'_>,
        is_absent: impl Fn(Peer) -> bool,
    ) -> Result<Option<Blocker>> {
        let (memory, context) = (&self.memory, scene.site.context());
        match self.schedule.steps()[self.next] {
            // SAFETY: both spans are in bounds and of one length.
            Step::Copy(from, to) => unsafe { copy(memory.at(from), memory.at(to), to.len) },
            Step::CopyRows(from, to, rows, strides) => {
                for row in 0..rows as usize {
                    let [from, to] =
                        [(from, strides[0]), (to, strides[1])].map(|(span, stride)| Span {
                            start: span.start + row * stride,
                            ..span
                        });
                    // SAFETY: as above.
                    unsafe { copy(memory.at(from), memory.at(to), to.len) }
                }
            }
            Step::Combine(left, into) => {
                // SAFETY: as above, and a schedule combines only spans of whole elements that are apart.
                unsafe { combine(scene.call, memory.at(left), memory.at(into), into.len) }?
            }
            // SAFETY: a schedule waits for a send before it changes the span, and before it ends.
            Step::Send(to, span) => unsafe {
                self.transfers
                    .send(scene.parts, (context, to), memory.at(span), span.len)
            }?,
            // SAFETY: it waits for a receive before it uses the span, and before it ends.
            Step::Receive(from, span) => unsafe {
                self.transfers
                    .receive(scene.parts, (context, from), memory.at(span), span.len)
            }?,
            Step::AwaitSends(later) => {
                return self.transfers.poll_sends(scene.parts, later, is_absent);
            }
            Step::AwaitReceives => return self.transfers.poll_receives(scene.parts),
            Step::Post(beat, readers, span, ref unread) => {
                return self.post(scene, (beat, readers), (span, unread.clone()), is_absent);
            }
            Step::Read(beat, writer, offset, into, combines) => {
                return self.read(scene, (beat, writer, offset), into, combines);
            }
            Step::Release(beat, writers) => {
                let (board, beat, parts) = scene.board(beat);
                board.cells.release(beat);
                board.notify(&mut parts.peers, writers)?;
            }
        }
        Ok(None)
    }

    #[inline(always)]
    fn post(
        &self,
        scene: &mut Scene<'_>,
        (beat, readers): (Beat, Set),
        (span, unread): (Span, Range<usize>),
        is_absent: impl Fn(Peer) -> bool,
    ) -> Result<Option<Blocker>> {
        let (width, name) = (beat.0, (scene.signature, scene.number));
        let (board, beat, parts) = scene.board(beat);
        // The fast path may have posted before it gave up.
        if board.cells.has_posted(beat) {
            return Ok(None);
        }
        let contents = match board.claim(beat, |peer| {
            is_absent(peer) || parts.peers.faults().gone(peer).is_some()
        }) {
            Ok(contents) => contents,
            Err(reader) => return Ok(Some(Blocker::owing(reader))),
        };
        assert!(
            span.len <= width.capacity() && unread.start <= unread.end && unread.end <= span.len
        );
        // SAFETY: the cell is claimed and has room, and the span is in bounds.
        unsafe {
            let (from, to) = (self.memory.at(span), Board::sign(width, contents, name));
            copy(from, to, unread.start);
            copy(
                from.wrapping_add(unread.end),
                to.add(unread.end),
                span.len - unread.end,
            );
        }
        board.cells.post(beat, readers);
        board.notify(&mut parts.peers, readers).map(|()| None)
    }

    #[inline(always)]
    fn read(
        &self,
        scene: &mut Scene<'_>,
        (beat, writer, offset): (Beat, u32, usize),
        into: Span,
        combines: bool,
    ) -> Result<Option<Blocker>> {
        let (width, call) = (beat.0, scene.call);
        let (signature, number) = (scene.signature, scene.number);
        let (board, beat, parts) = scene.board(beat);
        let (own, peer) = (parts.peers.rank(), board.peers()[writer as usize]);
        let contents = match board.cells.look(writer, beat) {
            Found::Posted(contents) => contents,
            Found::Nothing => return Ok(Some(Blocker::owing(peer))),
            Found::Later => return Err(signature.passed_by(own, peer, Signature::NONE)),
        };
        assert!(offset + into.len <= width.capacity());
        // SAFETY: the cell is posted, and both ranges are in bounds.
        unsafe {
            let data = Board::open(width, contents, (signature, number));
            let from = data
                .map_err(|theirs| signature.passed_by(own, peer, theirs))?
                .add(offset);
            match combines {
                true => combine(call, from, self.memory.at(into), into.len)?,
                false => copy(from, self.memory.at(into), into.len),
            }
        }
        Ok(None)
    }

    /// The ranks that the schedule exchanges messages with.
    pub fn partners(&self) -> impl Iterator<Item = u32> {
        self.schedule.steps().iter().filter_map(|step| match *step {
            Step::Send(rank, _) | Step::Receive(rank, _) => Some(rank),
            _ => None,
        })
    }

    /// Ends every use of the buffers, for a call that has failed.
    #[cold]
    pub fn abandon(&mut self, parts: &mut Parts) {
        self.transfers.abandon(parts);
    }
}

/// A call in place may copy a block onto itself, and an empty buffer may have no address.
///
/// # Safety
/// Both ranges must be valid.
#[inline(always)]
unsafe fn copy(from: *const u8, to: *mut u8, len: usize) {
    if len != 0 && from != to {
        // SAFETY: by the caller's contract.
        unsafe { ptr::copy(from, to, len) }
    }
}

/// A barrier is a reduction of nothing, with no operation.
///
/// # Safety
/// The ranges must be valid and apart, and hold whole elements.
#[inline(always)]
unsafe fn combine(call: &Collective, left: *const u8, into: *mut u8, len: usize) -> Result<()> {
    // SAFETY: by the caller's contract.
    call.reduction()
        .map_or(Ok(()), |it| unsafe { it.combine(left, into, len) })
}
