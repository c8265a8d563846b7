//! Registered memory, and the order in which the device writes it.
#![allow(unsafe_code)]

use std::collections::{HashMap, VecDeque};
use std::ptr;
use std::sync::atomic::{AtomicU64, Ordering, fence};

use crate::{Fault, Place};

/// One registration.
#[derive(Clone, Copy, Debug)]
pub struct Region {
    /// The address of its first byte.
    pub base: usize,
    /// Its length.
    pub len: usize,
    /// What commands call its first byte.
    pub origin: u64,
    /// Whether the device may write it.
    pub writable: bool,
    /// Whether writes to it may pass each other on the host's bus, so that a flag can come first.
    pub relaxed: bool,
}

impl Region {
    /// Finds the address of a range, which has to lie inside it.
    pub(crate) fn resolve(&self, at: u64, len: usize, write: bool) -> Result<usize, Fault> {
        let offset = at.checked_sub(self.origin).ok_or(Fault::Range)? as usize;
        if offset.checked_add(len).is_none_or(|end| end > self.len) {
            return Err(Fault::Range);
        }
        if write && !self.writable {
            return Err(Fault::ReadOnly);
        }
        Ok(self.base + offset)
    }
}

/// A port's registrations, by key.
#[derive(Default)]
pub(crate) struct Regions {
    pub live: HashMap<u64, Region>,
    /// Those that have ended, oldest first, but that peers can still use.
    stale: VecDeque<(u64, Region)>,
}

impl Regions {
    /// Ends a registration, and leaves the last `kept` of them usable.
    pub fn end(&mut self, key: u64, kept: usize) -> Option<Region> {
        let region = self.live.remove(&key)?;
        self.stale.push_back((key, region));
        self.stale.drain(..self.stale.len().saturating_sub(kept));
        Some(region)
    }

    /// Finds the address of a range for one of the port's own commands.
    pub fn resolve(&self, place: Place, len: usize, write: bool) -> Result<usize, Fault> {
        let region = self.live.get(&place.key).ok_or(Fault::Unregistered)?;
        region.resolve(place.at, len, write)
    }

    /// The region that a peer's command reaches. A stale one leads to whatever is mapped there now.
    pub fn reach(&self, place: Place, len: usize, write: bool) -> Result<Region, Fault> {
        let is_mapped = |region: &&Region| {
            (region.resolve(place.at, len, write)).is_ok_and(|at| can_pin(at, len, write))
        };
        let stale = || self.stale.iter().rfind(|(key, _)| *key == place.key);
        let stale = || stale().map(|(_, region)| region).filter(is_mapped);
        let region = self.live.get(&place.key).or_else(stale);
        region.copied().ok_or(Fault::Unregistered)
    }
}

/// Whether a driver could pin a range: all of it is mapped, and writable if need be.
pub fn can_pin(base: usize, len: usize, writable: bool) -> bool {
    let populate = |base: usize, len: usize, advice| {
        let slack = base % rustix::param::page_size();
        let start = ptr::without_provenance_mut(base - slack);
        // SAFETY: populating pages changes no byte, and the kernel checks the range.
        unsafe { libc::madvise(start, len.saturating_add(slack), advice) == 0 }
    };
    let advice = match writable {
        true => libc::MADV_POPULATE_WRITE,
        false => libc::MADV_POPULATE_READ,
    };
    // A kernel that refuses even our own stack is too old to tell.
    base != 0 && (populate(base, len, advice) || !populate((&raw const advice).addr(), 1, advice))
}

/// Appends `len` bytes at `address`. An aligned word is read whole.
///
/// # Safety
/// The range must be mapped.
pub(crate) unsafe fn read(address: usize, len: usize, bytes: &mut Vec<u8>) {
    let source = ptr::with_exposed_provenance_mut::<u8>(address);
    bytes.reserve(len);
    // SAFETY: the caller vouches for the source, and the vector has room for the copy.
    unsafe {
        if len == 8 && address.is_multiple_of(8) {
            bytes.extend(source.cast::<u64>().read_volatile().to_ne_bytes());
        } else if len > 0 {
            source.copy_to_nonoverlapping(bytes.as_mut_ptr().add(bytes.len()), len);
            bytes.set_len(bytes.len() + len);
        }
    }
}

/// Writes at most one line, after all that was written before. If it ends in an aligned word,
/// that appears last and whole.
///
/// # Safety
/// The range must be mapped and writable.
pub(crate) unsafe fn write_line(address: usize, bytes: &[u8]) {
    let target = ptr::with_exposed_provenance_mut::<u8>(address);
    fence(Ordering::Release);
    // SAFETY: the caller vouches for the range, and the word is checked to be aligned.
    unsafe {
        match bytes.split_last_chunk() {
            Some((head, word)) if (address + bytes.len()).is_multiple_of(8) => {
                target.copy_from_nonoverlapping(head.as_ptr(), head.len());
                let last = AtomicU64::from_ptr(target.add(head.len()).cast());
                last.store(u64::from_ne_bytes(*word), Ordering::Release);
            }
            _ => target.copy_from_nonoverlapping(bytes.as_ptr(), bytes.len()),
        }
    }
}

/// A random order for the lines of one write, and how far it has come.
pub(crate) struct Shuffle {
    line: usize,
    lines: usize,
    /// How many lines take part; an ordered write keeps its last line out.
    mixed: usize,
    next: usize,
    stride: usize,
    written: usize,
}

impl Shuffle {
    pub fn new(
        address: usize,
        len: usize,
        line: usize,
        ordered: bool,
        rng: &mut fastrand::Rng,
    ) -> Self {
        let lines = match len {
            0 => 0,
            _ => (address % line + len).div_ceil(line),
        };
        let mixed = lines.saturating_sub(ordered.into());
        // A prime that does not divide the count visits every line once.
        let primes = [2, 3, 5, 7, 11, 13, 17, 19, 23, 29, 31, 37];
        let stride = primes[rng.usize(..primes.len())];
        Self {
            line,
            lines,
            mixed,
            next: rng.usize(..mixed.max(1)),
            stride: match mixed.is_multiple_of(stride) {
                true => mixed.saturating_sub(1),
                false => stride % mixed,
            },
            written: 0,
        }
    }

    pub fn remaining(&self) -> usize {
        self.lines - self.written
    }

    /// Writes the next `count` lines of `bytes`, which belong at `address`.
    ///
    /// # Safety
    /// The whole range must be mapped and writable.
    pub unsafe fn write(&mut self, address: usize, bytes: &[u8], count: usize) {
        let skew = address % self.line;
        for _ in 0..count.min(self.remaining()) {
            let mut index = self.mixed;
            if self.written < self.mixed {
                index = self.next;
                self.next += self.stride;
                if self.next >= self.mixed {
                    self.next -= self.mixed;
                }
            }
            let start = (index * self.line).saturating_sub(skew);
            let end = ((index + 1) * self.line - skew).min(bytes.len());
            // SAFETY: the line is part of the caller's range.
            unsafe { write_line(address + start, &bytes[start..end]) };
            self.written += 1;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_shuffle_writes_every_byte_and_no_other() {
        let mut rng = fastrand::Rng::with_seed(1);
        for _ in 0..2000 {
            let (start, len) = (rng.usize(..300), rng.usize(..5000));
            let mut memory = vec![0_u8; 5400];
            let address = memory.as_mut_ptr().expose_provenance() + start;
            let mut shuffle = Shuffle::new(address, len, 64, rng.bool(), &mut rng);
            // SAFETY: the range is inside `memory`.
            unsafe { shuffle.write(address, &vec![1; len], usize::MAX) };
            let expected = |at| u8::from((start..start + len).contains(&at));
            assert!(memory.iter().enumerate().all(|(at, &b)| b == expected(at)));
        }
    }
}
