//! A hash table over a prefix of a list, from a pattern to the oldest entry filed under it.
//!
//! The entries filed under one pattern form a ring in arrival order. The oldest is the ring's
//! *leader*, and only leaders are chained into buckets, so a million equal tags lengthen no chain.
//! The table stores no keys: every method is given `file`, which maps an entry's key to its pattern.

use std::collections::TryReserveError;

use super::list::{List, MAX_SLOTS, NIL, step};
use crate::Pattern;
use crate::packed::{MASKS, TAG_SHIFT};

/// How many entries beyond the index a search walks before it indexes them. Walking this many
/// costs about as much as filing and unfiling one.
const SCAN: usize = 8;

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

/// Where a leader hangs.
struct Found {
    bucket: usize,
    /// The leader ahead of it in the bucket, if any.
    before: u32,
    slot: u32,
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
    /// The first leader of each bucket. Its length is zero or a power of two.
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

    /// As many low bits of the tag as select a bucket are added unmixed, so consecutive tags fall
    /// in consecutive buckets and never collide. All the other bits are mixed twice, since a single
    /// multiplication sends some strides to a handful of buckets.
    #[inline]
    fn bucket(&self, pattern: Pattern) -> usize {
        const GOLDEN: u64 = 0x9e37_79b9_7f4a_7c15;
        let mix = |x: u64| (x ^ (x >> 32)).wrapping_mul(GOLDEN);
        let low = self.buckets.len().wrapping_sub(1) as u64;
        let bits = pattern.bits.rotate_right(TAG_SHIFT);
        let start = mix(mix(bits & !low)) >> 32;
        (start.wrapping_add(bits) & low) as usize
    }

    /// The oldest indexed entry filed under `pattern`.
    #[inline]
    pub fn leader<K: Copy, T>(
        &self,
        list: &List<K, T>,
        file: impl Fn(K) -> Pattern,
        pattern: Pattern,
    ) -> Option<u32> {
        self.locate(list, file, pattern).map(|place| place.slot)
    }

    #[inline(always)]
    fn locate<K: Copy, T>(
        &self,
        list: &List<K, T>,
        file: impl Fn(K) -> Pattern,
        pattern: Pattern,
    ) -> Option<Found> {
        let bucket = self.bucket(pattern);
        let (mut before, mut slot) = (NIL, *self.buckets.get(bucket)?);
        while slot != NIL {
            step();
            if file(list.key(slot)) == pattern {
                return Some(Found {
                    bucket,
                    before,
                    slot,
                });
            }
            (before, slot) = (slot, self.links[slot as usize].chain);
        }
        None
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
        grow(&mut larger, list.len().next_power_of_two(), NIL)?;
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

    /// [`leader`](Self::leader) and [`remove`](Self::remove) in one lookup, if `wanted` accepts.
    #[inline(always)]
    pub fn remove_leader<K: Copy, T>(
        &mut self,
        list: &List<K, T>,
        file: impl Fn(K) -> Pattern,
        pattern: Pattern,
        wanted: impl FnOnce(u32) -> bool,
    ) -> Option<u32> {
        let Found {
            bucket,
            before,
            slot,
        } = (self.locate(list, file, pattern)).filter(|place| wanted(place.slot))?;
        let Link { younger, chain, .. } = self.leave_ring(list, slot);
        let mut successor = chain;
        if younger != slot {
            self.links[younger as usize].chain = chain;
            successor = younger;
        }
        match self.links.get_mut(before as usize) {
            Some(link) => link.chain = successor,
            None => self.buckets[bucket] = successor,
        }
        Some(slot)
    }

    /// Forgets an entry that is about to leave the list, if it is indexed.
    pub fn remove<K: Copy, T>(
        &mut self,
        list: &List<K, T>,
        file: impl Fn(K) -> Pattern,
        slot: u32,
    ) {
        match self.links.get(slot as usize).map(|link| link.chain) {
            None | Some(ABSENT) => {}
            Some(FOLLOWER) => _ = self.leave_ring(list, slot),
            Some(_) => _ = self.remove_leader(list, &file, file(list.key(slot)), |_| true),
        }
    }

    /// Marks an indexed entry absent, and returns the link that it had.
    #[inline(always)]
    fn leave_ring<K: Copy, T>(&mut self, list: &List<K, T>, slot: u32) -> Link {
        let link = self.links[slot as usize];
        self.links[slot as usize].chain = ABSENT;
        if slot == self.last {
            self.last = list.prev(slot);
        }
        if link.younger != slot {
            self.links[link.older as usize].younger = link.younger;
            self.links[link.younger as usize].older = link.older;
        }
        link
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

/// The positions in `MASKS` of the bits of `set`.
#[inline]
pub(super) fn kinds(mut set: u8) -> impl Iterator<Item = usize> {
    std::iter::from_fn(move || {
        let kind = (set != 0).then(|| set.trailing_zeros() as usize % MASKS.len())?;
        set &= set - 1;
        Some(kind)
    })
}
