//! Test patterns in memory that a device also reaches.
#![allow(unsafe_code)]

use std::sync::atomic::{AtomicU64, Ordering};

use super::verdict::{Step, ensure};
use crate::{Region, Remote, Signal, Transfer};

/// The widest line of any device. Ranges this far apart never share one.
pub const LINE: usize = 256;

/// What a range holds.
#[derive(Clone, Copy, Debug)]
pub enum Pattern {
    Zero,
    /// What surrounds a transfer, and must survive it.
    Guard,
    /// Bytes that depend on the seed and on their distance from the start of the range.
    Data(usize),
}

impl Pattern {
    fn byte(self, index: usize) -> u8 {
        match self {
            Self::Zero => 0,
            Self::Guard => 0xa5,
            Self::Data(seed) => {
                let mixed =
                    (((seed as u64 + 1) << 32) + index as u64).wrapping_mul(0x9e37_79b9_7f4a_7c15);
                ((mixed ^ mixed >> 29).wrapping_mul(0xbf58_476d_1ce4_e5b9) >> 56) as u8
            }
        }
    }
}

/// Indices below `len`, less than the shortest line apart. The last comes first, as it tends to
/// land last.
fn samples(len: usize) -> impl Iterator<Item = usize> {
    (0..len).rev().step_by(61)
}

/// Memory that the check's rank keeps mapped for as long as the check uses this handle.
#[derive(Clone, Copy)]
pub struct Buffer(pub Region);

impl Buffer {
    /// The mapping of a peer's region, if it has one.
    pub fn mapping(remote: Remote) -> Option<Self> {
        Some(Self(Region {
            id: remote.id,
            base: remote.mapped?.as_ptr(),
            len: remote.len,
        }))
    }

    fn at(self, offset: usize, len: usize) -> *mut u8 {
        assert!(
            offset + len <= self.0.len,
            "a check went outside its buffer"
        );
        self.0.base.wrapping_add(offset)
    }

    pub fn fill(self, offset: usize, len: usize, pattern: Pattern) {
        self.fill_some(offset, len, 0..len, pattern);
    }

    pub fn fill_all(self, pattern: Pattern) {
        self.fill(0, self.0.len, pattern);
    }

    /// Fills a byte or two of each line, which is enough to tell whether a long range has landed.
    pub fn fill_samples(self, offset: usize, len: usize, pattern: Pattern) {
        self.fill_some(offset, len, samples(len), pattern);
    }

    fn fill_some(
        self,
        offset: usize,
        len: usize,
        indices: impl Iterator<Item = usize>,
        pattern: Pattern,
    ) {
        let start = self.at(offset, len);
        for index in indices {
            // SAFETY: `at` checked that the range is inside the mapped buffer.
            unsafe { start.add(index).write_volatile(pattern.byte(index)) };
        }
    }

    pub fn expect(self, offset: usize, len: usize, pattern: Pattern, what: &str) -> Step {
        self.expect_some((offset, len), 0..len, pattern, what)
    }

    pub fn expect_all(self, pattern: Pattern, what: &str) -> Step {
        self.expect(0, self.0.len, pattern, what)
    }

    /// Checks the bytes that [`fill_samples`](Self::fill_samples) fills.
    pub fn expect_samples(self, offset: usize, len: usize, pattern: Pattern, what: &str) -> Step {
        self.expect_some((offset, len), samples(len), pattern, what)
    }

    fn expect_some(
        self,
        (offset, len): (usize, usize),
        indices: impl Iterator<Item = usize>,
        pattern: Pattern,
        what: &str,
    ) -> Step {
        let start = self.at(offset, len);
        for index in indices {
            // SAFETY: `at` checked that the range is inside the mapped buffer.
            let found = unsafe { start.add(index).read_volatile() };
            let wanted = pattern.byte(index);
            ensure!(
                found == wanted,
                "{what}: byte {index} of {len} at offset {offset} is {found:#04x}, not {wanted:#04x}"
            );
        }
        Ok(())
    }

    pub fn word(&self, offset: usize) -> &AtomicU64 {
        let word = self.at(offset, 8).cast::<u64>();
        assert!(word.is_aligned(), "a signal word is not aligned");
        // SAFETY: the word is aligned and inside the mapped buffer.
        unsafe { AtomicU64::from_ptr(word) }
    }

    pub fn load(self, offset: usize) -> u64 {
        self.word(offset).load(Ordering::Acquire)
    }

    pub fn store(self, offset: usize, value: u64) {
        self.word(offset).store(value, Ordering::Release);
    }

    /// A transfer between this buffer and a peer's.
    pub fn with(
        self,
        local_offset: usize,
        remote: Remote,
        remote_offset: usize,
        len: usize,
    ) -> Transfer {
        Transfer {
            local: self.0,
            local_offset,
            remote,
            remote_offset,
            len,
        }
    }
}

/// A signal that does not trail its bytes.
pub fn signal(remote: Remote, offset: usize, value: u64) -> Signal {
    Signal {
        remote,
        offset,
        value,
        trailing: false,
        verified: false,
    }
}
