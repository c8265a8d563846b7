//! The steps of one member's part in a collective call, and how they are put together.
//!
//! An algorithm is written once, as posts and reads in beats. Here each beat is given to a board, if
//! its team is a host that has one with room, and otherwise to messages.

use std::ops::Range;

use super::board::Width;
use super::cells::Set;
use super::hosts::Team;

/// The most receives that a schedule has posted at once. More would keep more links busy in an
/// exchange with many members, and crowd their rings.
pub const WINDOW: u32 = 32;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Storage {
    Input,
    Output,
    Scratch,
}

/// A range of this member's memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Span {
    pub storage: Storage,
    pub start: usize,
    pub len: usize,
}

impl Span {
    pub const EMPTY: Self = Self::new(Storage::Scratch, 0);

    pub const fn new(storage: Storage, len: usize) -> Self {
        let start = 0;
        Self {
            storage,
            start,
            len,
        }
    }

    pub fn part(self, range: Range<usize>) -> Self {
        debug_assert!(range.start <= range.end && range.end <= self.len);
        let (start, len) = (self.start + range.start, range.len());
        Self { start, len, ..self }
    }

    /// One of its blocks of `len` bytes.
    pub fn block(self, index: u32, len: usize) -> Self {
        self.part(index as usize * len..(index as usize + 1) * len)
    }

    /// It and the next as one, if that starts where it ends.
    pub fn join(self, next: Self) -> Option<Self> {
        let len = self.len + next.len;
        self.is_followed_by(next).then_some(Self { len, ..self })
    }

    fn end(self) -> usize {
        self.start + self.len
    }

    fn overlaps(self, other: Self) -> bool {
        self.storage == other.storage && self.start.max(other.start) < self.end().min(other.end())
    }

    fn is_followed_by(self, next: Self) -> bool {
        self.storage == next.storage && self.end() == next.start
    }
}

/// Cuts `len` bytes into pieces of at most `most`. No bytes make one empty piece.
pub fn pieces(len: usize, most: usize) -> impl Iterator<Item = Range<usize>> {
    (0..len.max(1))
        .step_by(most)
        .map(move |at| at..at + most.min(len - at))
}

/// A beat of a board, counted from the start of the schedule.
#[derive(Clone, Copy, Debug)]
pub struct Beat(pub Width, pub u64);

/// A number in `Send` and `Receive` is a rank, and one in a step of a board is a seat.
#[derive(Clone, Debug)]
pub enum Step {
    Copy(Span, Span),
    /// Copies this many rows. The spans are the first, and the others follow at these strides.
    CopyRows(Span, Span, u32, [usize; 2]),
    /// The second becomes the operation of the first and itself.
    Combine(Span, Span),
    Send(u32, Span),
    Receive(u32, Span),
    /// Waits for all but this many of the latest sends.
    AwaitSends(usize),
    AwaitReceives,
    /// Posts a span for some readers, without a range of it that none of them reads.
    Post(Beat, Set, Span, Range<usize>),
    /// Copies from this offset of a member's post, or with `true` combines it as the left operand.
    Read(Beat, u32, usize, Span, bool),
    /// Ends this member's reads in a beat, which were of these writers.
    Release(Beat, Set),
}

/// One beat among a team: each member may post once, and read what others have posted.
#[derive(Clone, Copy, Debug)]
pub struct Round<'a> {
    pub team: Team<'a>,
    beat: Option<Beat>,
}

impl Round<'_> {
    /// The board that carries it, if one does.
    pub fn width(self) -> Option<Width> {
        self.beat.map(|beat| beat.0)
    }
}

#[derive(Debug, Default)]
pub struct Schedule {
    steps: Vec<Step>,
    scratch: usize,
    /// For each width: whether the host has such a board, and how many beats it carries.
    boards: [bool; 2],
    beats: [u64; 2],
    /// Some beat went to messages, which a wide board would have carried.
    lacks_wide_board: bool,
    /// What the sends that have not been waited for may still read.
    sending: Vec<Span>,
    receiving: u32,
    /// Scratch that holds a value only until the next read.
    temporary: Option<Span>,
}

impl Schedule {
    /// Begins another schedule, for a host that has these boards.
    pub fn reset(&mut self, boards: [bool; 2]) {
        self.steps.clear();
        self.sending.clear();
        (self.scratch, self.boards, self.beats) = (0, boards, [0; 2]);
        (self.lacks_wide_board, self.receiving, self.temporary) = (false, 0, None);
    }

    #[inline(always)]
    pub fn steps(&self) -> &[Step] {
        &self.steps
    }

    pub fn scratch_bytes(&self) -> usize {
        self.scratch
    }

    /// The bytes that its steps take up.
    pub fn footprint(&self) -> usize {
        self.steps.capacity() * size_of::<Step>()
    }

    pub fn beats(&self) -> [u64; 2] {
        self.beats
    }

    /// All members of a host have the same answer.
    pub fn lacks_wide_board(&self) -> bool {
        self.lacks_wide_board
    }

    /// New memory, aligned to a line.
    pub fn scratch(&mut self, len: usize) -> Span {
        let start = self.scratch.next_multiple_of(64);
        self.scratch = start + len;
        Span::new(Storage::Scratch, self.scratch).part(start..self.scratch)
    }

    pub fn temporary(&mut self, len: usize) -> Span {
        let kept = self.temporary.filter(|kept| kept.len >= len);
        let span = kept.unwrap_or_else(|| self.scratch(len));
        self.temporary.insert(span).part(0..len)
    }

    /// Adds a step that writes a span, once no send can still read that. Later sends are not waited
    /// for, since their receivers may be waiting here too.
    fn write(&mut self, written: Span, step: Step) {
        if let Some(last) = self.sending.iter().rposition(|sent| sent.overlaps(written)) {
            self.await_sends(last + 1);
        }
        self.steps.push(step);
    }

    /// A copy joins the one before it if both sides are adjacent, unless it reads what that wrote.
    pub fn copy(&mut self, from: Span, to: Span) {
        debug_assert_eq!(from.len, to.len);
        match self.steps.last_mut() {
            _ if from.len == 0 || from == to => {}
            Some(Step::Copy(source, target))
                if source.is_followed_by(from)
                    && target.is_followed_by(to)
                    && !target.overlaps(from)
                    && self.sending.is_empty() =>
            {
                (source.len, target.len) = (source.len + from.len, target.len + to.len)
            }
            _ => self.write(to, Step::Copy(from, to)),
        }
    }

    pub fn copy_rows(&mut self, from: Span, to: Span, rows: u32, strides: [usize; 2]) {
        let len = (rows as usize - 1) * strides[1] + to.len;
        self.write(Span { len, ..to }, Step::CopyRows(from, to, rows, strides));
    }

    pub fn combine(&mut self, left: Span, into: Span) {
        if into.len != 0 {
            self.write(into, Step::Combine(left, into));
        }
    }

    pub fn send(&mut self, team: Team<'_>, to: u32, span: Span) {
        self.sending.push(span);
        self.steps.push(Step::Send(team.rank(to), span));
    }

    /// Starts a receive. Its span has the data after [`await_receives`](Self::await_receives).
    pub fn start_receive(&mut self, team: Team<'_>, from: u32, span: Span) {
        if self.receiving == WINDOW {
            self.await_receives();
        }
        self.receiving += 1;
        self.write(span, Step::Receive(team.rank(from), span));
    }

    pub fn receive(&mut self, team: Team<'_>, from: u32, span: Span) {
        self.start_receive(team, from, span);
        self.await_receives();
    }

    /// Receives the left operand for a span.
    pub fn receive_and_combine(&mut self, team: Team<'_>, from: u32, into: Span) {
        let left = self.temporary(into.len);
        self.receive(team, from, left);
        self.combine(left, into);
    }

    pub fn await_receives(&mut self) {
        if std::mem::take(&mut self.receiving) != 0 {
            self.steps.push(Step::AwaitReceives);
        }
    }

    /// Waits for the oldest few.
    fn await_sends(&mut self, count: usize) {
        if count != 0 {
            self.sending.drain(..count);
            self.steps.push(Step::AwaitSends(self.sending.len()));
        }
    }

    /// Waits for every transfer. A schedule ends with this.
    pub fn await_all(&mut self) {
        self.await_receives();
        self.await_sends(self.sending.len());
    }

    /// Whether a host has a wide board, for an algorithm that is of use only on one. If not, it is asked for.
    pub fn asks_for_wide_board(&mut self, team: Team<'_>) -> bool {
        self.lacks_wide_board |= team.size > 1 && !self.boards[1];
        self.boards[1]
    }

    /// The next beat of a team, whose posts have at most `len` bytes. Every member of a host must
    /// ask for the same beats, also those in which it has no part.
    pub fn round<'a>(&mut self, team: Team<'a>, len: usize) -> Round<'a> {
        let width = Width::holding(len).filter(|_| team.is_local() && team.size > 1);
        self.lacks_wide_board |= width == Some(Width::Wide) && !self.boards[1];
        let beat = width.filter(|&it| self.boards[it as usize]).map(|width| {
            self.beats[width as usize] += 1;
            Beat(width, self.beats[width as usize])
        });
        Round { team, beat }
    }

    /// Posts a span that each of `readers` reads whole. This member is never its own reader.
    pub fn post(&mut self, round: Round<'_>, readers: Set, span: Span) {
        self.post_parts(round, readers, span, 0..0, |_| 0..span.len);
    }

    /// Posts a span of which each reader reads its own part, and none reads `unread`.
    pub fn post_parts(
        &mut self,
        Round { team, beat }: Round<'_>,
        readers: Set,
        span: Span,
        unread: Range<usize>,
        part: impl Fn(u32) -> Range<usize>,
    ) {
        let mut others = readers.iter(team.size).filter(|&reader| reader != team.own);
        match beat {
            Some(beat) if others.next().is_some() => {
                self.steps.push(Step::Post(beat, readers, span, unread))
            }
            _ => others.for_each(|reader| self.send(team, reader, span.part(part(reader)))),
        }
    }

    /// Copies this member's part of a post, which starts at `offset`.
    pub fn read(&mut self, round: Round<'_>, writer: u32, offset: usize, into: Span) {
        match round.beat {
            Some(beat) => self.write(into, Step::Read(beat, writer, offset, into, false)),
            None => self.receive(round.team, writer, into),
        }
    }

    /// The same, but the part is the left operand for `into`.
    pub fn read_and_combine(&mut self, round: Round<'_>, writer: u32, offset: usize, into: Span) {
        match round.beat {
            Some(beat) => self.write(into, Step::Read(beat, writer, offset, into, true)),
            None => self.receive_and_combine(round.team, writer, into),
        }
    }

    /// Follows this member's last read in a beat.
    pub fn release(&mut self, round: Round<'_>, writers: Set) {
        self.steps
            .extend(round.beat.map(|beat| Step::Release(beat, writers)));
    }
}
