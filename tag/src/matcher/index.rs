//! A hash table over a prefix of a list, from a pattern to the oldest entry filed under it.
//!
//! The entries filed under one pattern form a ring in arrival order. The oldest is the ring's
//! *leader*, and only leaders are chained into buckets, so a million equal tags lengthen no chain.
//! The table stores no keys: every method is given `file`, which maps an entry's key to its pattern.

use std::collections::TryReserveError;

use super::list::{List, MAX_SLOTS, NIL};
use super::step;
use crate::Pattern;
use crate::packed::TAG_SHIFT;

/// How many entries beyond the index a search walks before it indexes them. Walking this many
/// costs about as much as filing and unfiling one.
const SCAN: usize = 8;

/// This many consecutive tags fall in consecutive buckets: four cache lines of them.
const RUN: usize = 64;

/// In [`Link::chain`]: the entry is in a ring, behind its leader.
const FOLLOWER: u32 = MAX_SLOTS;
/// In [`Link::chain`]: the slot is vacant, or its entry is beyond the indexed prefix.
const ABSENT: u32 = MAX_SLOTS + 1;

#[derive(Clone, Copy, Debug)]
struct Link {
    older: u32,
    younger: u32,
    /// For a leader, the next leader in its bucket.
    chain: u32,
}

/// What a short walk beyond the index found.
pub(super) enum Scan {
    Found(u32),
    Nothing,
    TooLong,
}

#[derive(Debug)]
pub(super) struct Index {
    /// The youngest entry indexed; all older ones are indexed too.
    last: u32,
    /// By slot of the list.
    links: Vec<Link>,
    /// The first leader of each bucket. Empty, or a power of two no less than `RUN`.
    buckets: Vec<u32>,
}

impl Index {
    pub const fn new() -> Self {
        Self {
            last: NIL,
            links: Vec::new(),
            buckets: Vec::new(),
        }
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.last == NIL
    }

    #[inline]
    pub fn last(&self) -> u32 {
        self.last
    }

    /// The low bits of the tag are added unmixed, for locality. All the other bits are mixed
    /// twice, since a single multiplication sends some strides to a handful of buckets.
    #[inline]
    fn bucket(&self, pattern: Pattern) -> usize {
        const GOLDEN: u64 = 0x9e37_79b9_7f4a_7c15;
        let mix = |x: u64| (x ^ (x >> 32)).wrapping_mul(GOLDEN);
        let bits = pattern.bits.rotate_right(TAG_SHIFT);
        let start = mix(mix(bits / RUN as u64)) >> 32;
        (start + bits % RUN as u64) as usize & self.buckets.len().wrapping_sub(1)
    }

    /// The oldest indexed entry filed under `pattern`.
    #[inline]
    pub fn leader<K: Copy, T>(
        &self,
        list: &List<K, T>,
        file: impl Fn(K) -> Pattern,
        pattern: Pattern,
    ) -> Option<u32> {
        let mut slot = *self.buckets.get(self.bucket(pattern))?;
        while slot != NIL {
            step();
            if file(list.key(slot)) == pattern {
                return Some(slot);
            }
            slot = self.links[slot as usize].chain;
        }
        None
    }

    /// `leader` and the entries filed with it, oldest first.
    pub fn ring(&self, leader: u32) -> impl Iterator<Item = u32> {
        std::iter::successors(Some(leader), move |&slot| {
            Some(self.links[slot as usize].younger).filter(|&next| next != leader)
        })
    }

    /// Looks among the first few entries that are not indexed.
    #[inline]
    pub fn scan<K: Copy, T>(&self, list: &List<K, T>, eligible: impl Fn(K) -> bool) -> Scan {
        for (walked, (slot, key)) in list.after(self.last).enumerate() {
            if eligible(key) {
                return Scan::Found(slot);
            }
            if walked == SCAN {
                return Scan::TooLong;
            }
        }
        Scan::Nothing
    }

    /// Indexes the rest of the list, calling `added` for each entry. On failure it adds none.
    pub fn extend<K: Copy, T>(
        &mut self,
        list: &List<K, T>,
        file: impl Fn(K) -> Pattern,
        mut added: impl FnMut(u32, K),
    ) -> Result<(), TryReserveError> {
        self.make_room(list, &file)?;
        for (slot, key) in list.after(self.last) {
            let pattern = file(key);
            let bucket = self.bucket(pattern);
            self.links[slot as usize] = match self.leader(list, &file, pattern) {
                Some(leader) => {
                    let older = std::mem::replace(&mut self.links[leader as usize].older, slot);
                    self.links[older as usize].younger = slot;
                    Link {
                        older,
                        younger: leader,
                        chain: FOLLOWER,
                    }
                }
                None => Link {
                    older: slot,
                    younger: slot,
                    chain: std::mem::replace(&mut self.buckets[bucket], slot),
                },
            };
            self.last = slot;
            added(slot, key);
        }
        Ok(())
    }

    /// Provides a link for each slot, and a bucket or two for each entry.
    fn make_room<K: Copy, T>(
        &mut self,
        list: &List<K, T>,
        file: impl Fn(K) -> Pattern,
    ) -> Result<(), TryReserveError> {
        let absent = Link {
            older: NIL,
            younger: NIL,
            chain: ABSENT,
        };
        grow(&mut self.links, list.slots(), absent)?;
        if self.buckets.len() >= list.len() {
            return Ok(());
        }
        let mut larger = Vec::new();
        grow(&mut larger, list.len().next_power_of_two().max(RUN), NIL)?;
        for mut slot in std::mem::replace(&mut self.buckets, larger) {
            while slot != NIL {
                step();
                let bucket = self.bucket(file(list.key(slot)));
                let first = std::mem::replace(&mut self.buckets[bucket], slot);
                slot = std::mem::replace(&mut self.links[slot as usize].chain, first);
            }
        }
        Ok(())
    }

    /// Forgets an entry that is about to leave the list. Returns whether it was indexed.
    #[inline]
    pub fn remove<K: Copy, T>(
        &mut self,
        list: &List<K, T>,
        file: impl Fn(K) -> Pattern,
        slot: u32,
    ) -> bool {
        let Some(link) = self.links.get_mut(slot as usize) else {
            return false;
        };
        let (older, younger) = (link.older, link.younger);
        let chain = std::mem::replace(&mut link.chain, ABSENT);
        if chain == ABSENT {
            return false;
        }
        if slot == self.last {
            self.last = list.prev(slot);
        }
        let alone = younger == slot;
        if !alone {
            self.links[older as usize].younger = younger;
            self.links[younger as usize].older = older;
        }
        if chain != FOLLOWER {
            let mut successor = chain;
            if !alone {
                self.links[younger as usize].chain = chain;
                successor = younger;
            }
            let bucket = self.bucket(file(list.key(slot)));
            let mut place = &mut self.buckets[bucket];
            while *place != slot {
                step();
                let next = *place as usize;
                place = &mut self.links[next].chain;
            }
            *place = successor;
        }
        true
    }
}

/// Lengthens `vector` to `len` without aborting when memory has run out.
pub(super) fn grow<T: Copy>(
    vector: &mut Vec<T>,
    len: usize,
    fill: T,
) -> Result<(), TryReserveError> {
    vector.try_reserve(len - vector.len())?;
    vector.resize(len, fill);
    Ok(())
}
