//! The protocol of a board: shared memory on which the members of a host post data for each other.
//!
//! ```text
//! board   | seat 0 | seat 1 | ...                 only its own member writes a seat
//! seat    | released, left | cell | cell | ...    each on lines of its own
//! cell    | beat | contents |
//! ```
//!
//! The members count *beats* alike. In a beat, a member may post once, in the cell that the beat
//! selects, and any others may read that. A reader then *releases* the beat, and a writer fills a cell
//! again only when those who were to read it have. Nothing is ever changed by two members, so one
//! that is stopped or dies holds up only those who need its data.
//!
//! This file imports only `Word`, so that the loom tests can compile it against loom's atomics.
#![allow(unsafe_code)]

use crate::engine::peers::channel::word::Word;

/// The most cells in a seat.
pub const MOST_CELLS: usize = 8;

/// Where a seat says that its member will never use the board again.
const LEFT_AT: usize = 8;

/// Some members of a team: `count` of them, `stride` apart, going round from the last to the first.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Set {
    pub first: u32,
    pub stride: u32,
    pub count: u32,
}

impl Set {
    #[inline(always)]
    pub fn run(first: u32, count: u32) -> Self {
        let stride = 1;
        Self {
            first,
            stride,
            count,
        }
    }

    pub fn one(member: u32) -> Self {
        Self::run(member, 1)
    }

    /// Its members, in a team of `size`.
    #[inline(always)]
    pub fn iter(self, size: u32) -> impl DoubleEndedIterator<Item = u32> + Clone {
        let member = move |index| self.first + index * self.stride;
        (0..self.count)
            .map(member)
            .map(move |it| if it < size { it } else { it % size })
    }
}

/// The sizes of a board's parts. Those in bytes are multiples of a line.
#[derive(Clone, Copy, Debug)]
pub struct Layout {
    /// The bytes before a seat's first cell.
    pub head: usize,
    pub cell: usize,
    /// How many cells a seat has: a power of two.
    pub cells: usize,
}

impl Layout {
    #[inline(always)]
    pub const fn seat(self) -> usize {
        self.head + self.cells * self.cell
    }
}

/// What a reader finds in a cell.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Found {
    Nothing,
    /// The contents, which stay as they are until this member releases the beat.
    Posted(*const u8),
    /// A later beat, so the writer did not count this member among its readers.
    Later,
}

/// One member's view of a board.
#[derive(Debug)]
pub struct Cells {
    base: *mut u8,
    layout: Layout,
    seats: u32,
    own: u32,
    /// The last post in each of this member's cells, and who may not have released it yet.
    posts: [(u64, Set); MOST_CELLS],
    /// Every member is known to have finished with the beats up to this.
    cleared: u64,
}

// SAFETY: it only names shared memory, which any thread may use.
unsafe impl Send for Cells {}

impl Cells {
    /// # Safety
    /// `base` must be aligned to 8 bytes, and have `seats` seats that start zeroed and stay mapped
    /// while this is used. No other value may have seat `own`.
    pub unsafe fn new(base: *mut u8, layout: Layout, seats: u32, own: u32) -> Self {
        assert!(own < seats && layout.cells.is_power_of_two() && layout.cells <= MOST_CELLS);
        Self {
            base,
            layout,
            seats,
            own,
            posts: Default::default(),
            cleared: 0,
        }
    }

    #[inline(always)]
    pub fn own(&self) -> u32 {
        self.own
    }

    #[inline(always)]
    fn word(&self, seat: u32, offset: usize) -> (Word<'_>, *mut u8) {
        assert!(seat < self.seats);
        let offset = seat as usize * self.layout.seat() + offset;
        // SAFETY: the seat is on the board, and callers give the offset of a word in it.
        (
            unsafe { Word::at(self.base, offset) },
            self.base.wrapping_add(offset + 8),
        )
    }

    #[inline(always)]
    fn index(&self, beat: u64) -> usize {
        beat as usize & (self.layout.cells - 1) & (MOST_CELLS - 1)
    }

    /// The beat in a member's cell, and the contents that follow it.
    #[inline(always)]
    fn cell(&self, seat: u32, beat: u64) -> (Word<'_>, *mut u8) {
        self.word(seat, self.layout.head + self.index(beat) * self.layout.cell)
    }

    /// Where this member's cell for a beat starts. It is only for a prefetch.
    #[inline(always)]
    pub fn start(&self, beat: u64) -> *const u8 {
        self.cell(self.own, beat).1.wrapping_sub(8)
    }

    /// Whether this member has posted in a beat that is not over.
    #[inline(always)]
    pub fn has_posted(&self, beat: u64) -> bool {
        self.posts[self.index(beat)].0 == beat
    }

    /// The contents of this member's cell for a beat, to fill. Or else a member that may still be
    /// reading them, and that is not `excused` because it will read nothing more.
    #[inline(always)]
    pub fn claim(&mut self, beat: u64, excused: impl Fn(u32) -> bool) -> Result<*mut u8, u32> {
        let (index, mut others, mut least) = (self.index(beat), 0, u64::MAX);
        while let (old, readers) = self.posts[index]
            && old > self.cleared
            && let Some(reader) = readers.iter(self.seats).next_back()
        {
            if reader != self.own {
                // Pairs with `release`: the reader's loads come before this member's next stores.
                let released = self.word(reader, 0).0.read();
                if released < old && !excused(reader) {
                    return Err(reader);
                }
                (others, least) = (others + 1, least.min(released));
            }
            self.posts[index].1.count -= 1;
        }
        // What all the others have released needs no loads in the claims that follow.
        if others != 0 && others + 1 == self.seats {
            self.cleared = self.cleared.max(least);
        }
        Ok(self.cell(self.own, beat).1)
    }

    /// Publishes the contents that `claim` gave to `look`.
    #[inline(always)]
    pub fn post(&mut self, beat: u64, readers: Set) {
        self.cell(self.own, beat).0.publish(beat);
        self.posts[self.index(beat)] = (beat, readers);
    }

    #[inline(always)]
    pub fn look(&self, writer: u32, beat: u64) -> Found {
        let (word, contents) = self.cell(writer, beat);
        match word.read() {
            found if found == beat => Found::Posted(contents),
            found if found < beat => Found::Nothing,
            _ => Found::Later,
        }
    }

    /// Says that this member has finished reading in every beat up to this one.
    #[inline(always)]
    pub fn release(&self, beat: u64) {
        self.word(self.own, 0).0.publish(beat);
    }

    /// Spares `claim` its loads for the beats up to this one. The caller has seen something that
    /// each member published, directly or not, after it had finished with them.
    #[inline(always)]
    pub fn clear(&mut self, beat: u64) {
        self.cleared = beat;
    }

    /// Publishes to `has_left` that this member has read all that it ever will.
    pub fn leave(&self) {
        self.word(self.own, LEFT_AT).0.publish(1);
    }

    pub fn has_left(&self, seat: u32) -> bool {
        self.word(seat, LEFT_AT).0.read() != 0
    }
}
