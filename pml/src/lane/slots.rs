//! Where a lane's slots and words are, and what a watchdog word says.
//!
//! ```text
//! library slots   | message ...   padding | watchdog |  | message ...   padding | watchdog |
//! caller's slots  | message ... | message ... |   and apart:   | padding | watchdog |  | ...
//! credits         | credit | credit |   one per slot, at the sender
//!
//! watchdog  63   48 47      34 33       0
//!           | lap  |  credit  |  length  |
//! ```
//!
//! A watchdog ends a line, so a short message shares that line, and one that stops in the line
//! before may travel with it in one put. The receiver compares `lap` with the one it expects.
//! Credits keep the sender within one lap, so the count may wrap. A credit is the number of
//! messages released so far.
//!
//! Some devices deliver a watchdog although the put before it has failed, unless the sender waits in
//! between. There a message between library slots is followed by a stamp, in the last line of its
//! put, and counts as arrived only once the stamp has.

use crate::engine::rma::{RemoteEnd, WIDEST_LINE};

pub(crate) const MAX_DEPTH: usize = 4096;
pub(crate) const MAX_SLOT: usize = (1 << 34) - 1;

/// The bits of a count that travel on a watchdog. They tell apart more than [`MAX_DEPTH`] values.
pub(super) const CREDIT_MASK: u64 = (1 << 14) - 1;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Watchdog(pub u64);

impl Watchdog {
    #[inline(always)]
    pub fn new(lap: u16, released: u64, len: usize) -> Self {
        Self(u64::from(lap) << 48 | (released & CREDIT_MASK) << 34 | len as u64)
    }

    #[inline(always)]
    pub fn lap(self) -> u16 {
        (self.0 >> 48) as u16
    }

    #[inline(always)]
    pub fn credit(self) -> u64 {
        self.0 >> 34 & CREDIT_MASK
    }

    #[inline(always)]
    pub fn len(self) -> usize {
        self.0 as usize & MAX_SLOT
    }
}

/// The place of the next message.
#[derive(Clone, Copy, Debug)]
pub(super) struct Cursor {
    /// How many came before it.
    pub count: u64,
    pub slot: usize,
    pub lap: u16,
}

impl Cursor {
    /// Fresh memory is zero, so laps start at one.
    pub const START: Self = Self {
        count: 0,
        slot: 0,
        lap: 1,
    };

    #[inline(always)]
    pub fn advance(&mut self, depth: usize) {
        self.count += 1;
        self.slot += 1;
        if self.slot == depth {
            (self.slot, self.lap) = (0, self.lap.wrapping_add(1));
        }
    }
}

/// The stamp of the message that `count` came before. No other message of its lane has the same.
pub(super) fn stamp(count: u64) -> u64 {
    (count + 1).wrapping_mul(0xd6e8_feb8_6659_fd93)
}

/// What one end of a lane says about itself.
#[derive(Clone, Copy, Debug)]
pub(super) struct Parameters {
    /// The bytes of a slot.
    pub capacity: usize,
    pub depth: usize,
    pub rail: Option<u8>,
    /// The same for both halves of one lane, and for no other lane of its rank.
    pub identity: u64,
    /// At a receiver, the distance between slots and between watchdogs.
    pub stride: usize,
    pub word_stride: usize,
    /// The device's line if this end wants stamps, and otherwise zero. They are used if both ends
    /// say the same.
    pub stamp_line: usize,
}

impl Parameters {
    /// Asks for stamps if `wanted`, on a device with lines of this size.
    pub fn stamped(self, wanted: bool, line: usize) -> Self {
        let stamp_line = if wanted { line } else { 0 };
        Self { stamp_line, ..self }
    }

    /// Gives up stamps unless the other end has asked for the same.
    pub fn agree_on_stamps(&mut self, theirs: &Self) {
        *self = self.stamped(self.stamp_line == theirs.stamp_line, self.stamp_line);
    }

    /// The distance between library slots, each with room for its watchdog and any stamp.
    pub fn library_stride(&self, line: usize) -> usize {
        let words = if self.stamp_line == 0 { 8 } else { 16 };
        (self.capacity + words).next_multiple_of(line)
    }

    /// Whether a message of `len` bytes ends in the line before its watchdog's, in a library slot.
    /// No order holds within a line, so only then can the two travel in one put.
    pub fn can_trail(&self, len: usize, line: usize) -> bool {
        len > 0 && len.next_multiple_of(line) + line == self.stride
    }

    /// Where in its slot a message of `len` bytes has its stamp, if it has one.
    #[inline]
    pub fn stamp_at(&self, len: usize) -> Option<usize> {
        let has_one = self.stamp_line != 0 && (1..=self.capacity).contains(&len);
        has_one.then(|| match self.can_trail(len, self.stamp_line) {
            true => self.stride - 16,
            false => len.next_multiple_of(8),
        })
    }

    /// Lays out a receiver's slots, which are the caller's if `line` is `None`.
    pub fn spaced(self, line: Option<usize>) -> Self {
        let (stride, word_stride) = match line {
            Some(line) => [self.library_stride(line); 2].into(),
            None => (self.capacity, WIDEST_LINE),
        };
        Self {
            stride,
            word_stride,
            ..self
        }
    }

    #[inline(always)]
    pub fn watchdog_at(&self, slot: usize) -> usize {
        (slot + 1) * self.word_stride - 8
    }

    pub fn encode(&self) -> [u64; 7] {
        let rail = self.rail.map_or(u64::MAX, u64::from);
        let sizes = [self.capacity, self.depth, self.stride, self.word_stride];
        let [capacity, depth, stride, word_stride] = sizes.map(|size| size as u64);
        let (identity, line) = (self.identity, self.stamp_line as u64);
        [capacity, depth, rail, identity, stride, word_stride, line]
    }

    pub fn of(remote: &RemoteEnd) -> Self {
        let [
            capacity,
            depth,
            rail,
            identity,
            stride,
            word_stride,
            line,
            ..,
        ] = remote.parameters;
        Self {
            capacity: capacity as usize,
            depth: depth as usize,
            rail: rail.try_into().ok(),
            identity,
            stride: stride as usize,
            word_stride: word_stride as usize,
            stamp_line: line as usize,
        }
    }

    /// Whether a receiver's slots and watchdogs are aligned, apart, and inside its memory.
    pub fn fits(&self, remote: &RemoteEnd) -> bool {
        let within = |stride: usize, len| stride.checked_mul(self.depth).is_some_and(|n| n <= len);
        let apart = match remote.foreign {
            true => self.stride >= self.capacity,
            false => self.stride == self.word_stride && self.stride >= self.capacity + 8,
        };
        apart
            && self.word_stride >= 64
            && self.word_stride.is_multiple_of(64)
            && within(self.stride, remote.data.len)
            && within(self.word_stride, remote.words.len)
    }

    /// An error if the other end has slots of another size or number.
    pub fn agree(&self, theirs: &Self, rank: u32) -> crate::Result<()> {
        if (self.capacity, self.depth) == (theirs.capacity, theirs.depth) {
            return Ok(());
        }
        let what = format!(
            "its lane has {} slots of {} bytes, and this one {} of {}",
            theirs.depth, theirs.capacity, self.depth, self.capacity
        );
        Err(crate::Error::Mismatch { rank, what })
    }

    /// The rails of a put from this end to the other. One that names none follows the other.
    pub fn rail_to(&self, theirs: &Self) -> Option<taglane_transports::Rail> {
        let (local, remote) = (self.rail.or(theirs.rail)?, theirs.rail.or(self.rail)?);
        Some(taglane_transports::Rail { local, remote })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn watchdog_fields_are_independent() {
        let word = Watchdog::new(u16::MAX - 1, u64::MAX - 2, MAX_SLOT - 3);
        let fields = (word.lap(), word.credit(), word.len());
        assert_eq!(fields, (u16::MAX - 1, CREDIT_MASK - 2, MAX_SLOT - 3));
    }
}
