//! Receives that wait for a message.

use std::collections::TryReserveError;
use std::convert::identity;

use super::index::{Index, Scan, grow, kinds};
use super::list::{FEW, List, NIL, Ticket};
use crate::packed::MASKS;
use crate::{PackedTag, Pattern};

/// Posted receives, oldest first.
#[derive(Debug)]
pub struct Posted<T> {
    list: List<Pattern, T>,
    /// Files each receive under its own pattern. A message can match one pattern for each mask.
    index: Index,
    /// Bit `n` is set if mask `n` was indexed since the index was last empty. Others cost no lookup.
    masks: u8,
    /// By slot, the posting number of each indexed receive. It decides between masks.
    numbers: Vec<u64>,
    next_number: u64,
}

impl<T> Posted<T> {
    /// An empty queue. It allocates nothing.
    pub const fn new() -> Self {
        Self {
            list: List::new(),
            index: Index::new(),
            masks: 0,
            numbers: Vec::new(),
            next_number: 0,
        }
    }

    /// How many receives wait.
    #[inline]
    pub fn len(&self) -> usize {
        self.list.len()
    }

    /// Whether no receive waits.
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// Makes sure that the next [`push`](Self::push) needs no memory.
    ///
    /// Searches never fail for want of memory: they walk the queue instead.
    #[inline]
    pub fn reserve_one(&mut self) -> Result<(), TryReserveError> {
        self.list.reserve_one()
    }

    /// Whether the next [`push`](Self::push) reuses an entry, and so makes no call.
    #[inline(always)]
    pub fn has_vacancy(&self) -> bool {
        self.list.has_vacancy()
    }

    /// Adds a receive behind all the others.
    #[inline(always)]
    pub fn push(&mut self, pattern: Pattern, value: T) -> Ticket {
        Ticket(self.list.push(pattern, value))
    }

    /// Removes the oldest receive that accepts a message with this tag.
    #[inline(always)]
    pub fn take(&mut self, tag: PackedTag) -> Option<T> {
        let (head, pattern) = self.list.head()?;
        if pattern.matches(tag) && self.index.is_empty() {
            return self.list.remove(head).map(|(_, value)| value);
        }
        self.take_deep(tag)
    }

    /// Whether no receive accepts this tag, if that shows without a search.
    #[inline(always)]
    pub fn surely_refuses(&self, tag: PackedTag) -> bool {
        (self.list.head()).is_none_or(|(_, pattern)| self.len() == 1 && !pattern.matches(tag))
    }

    /// Whether no receive could take a message that `pattern` accepts, if a short look shows that.
    #[inline(always)]
    pub fn surely_avoids(&self, pattern: Pattern) -> bool {
        self.list.has_few_and_none(|own| own.overlaps(pattern))
    }

    /// Whether a receive would get every message that it accepts, if a short look shows that.
    #[inline(always)]
    pub fn surely_leads(&self, ticket: Ticket) -> bool {
        let Some((pattern, _)) = self.list.get(ticket.0).filter(|_| self.len() <= FEW) else {
            return false;
        };
        let mut older = (self.list.after(NIL)).take_while(|&(slot, _)| slot != ticket.0);
        !older.any(|(_, other)| other.overlaps(pattern))
    }

    /// Removes the oldest receive of all, if it accepts this tag and `wanted` then accepts it.
    /// It makes no call, so it also declines while the queue is indexed.
    #[inline(always)]
    pub fn take_head_if(&mut self, tag: PackedTag, wanted: impl FnOnce(&T) -> bool) -> bool {
        self.index.is_empty()
            && (self.list).pop_if(|pattern, value| pattern.matches(tag) && wanted(value))
    }

    /// Withdraws a receive.
    #[inline(always)]
    pub fn remove(&mut self, ticket: Ticket) -> Option<T> {
        self.unlink(ticket.0)
    }

    /// The receives, oldest first.
    pub fn iter(&self) -> impl Iterator<Item = (Pattern, &T)> {
        self.list.iter()
    }

    /// Removes the receives that `wanted` accepts, and returns them oldest first.
    pub fn drain_where(&mut self, wanted: impl FnMut(Pattern, &T) -> bool) -> Vec<T> {
        let slots = self.list.select(wanted).into_iter();
        slots.filter_map(|slot| self.unlink(slot)).collect()
    }

    #[inline(always)]
    fn unlink(&mut self, slot: u32) -> Option<T> {
        if !self.index.is_empty() {
            self.unindex(slot);
        }
        self.list.remove(slot).map(|(_, value)| value)
    }

    #[inline(never)]
    fn unindex(&mut self, slot: u32) {
        self.index.remove(&self.list, identity, slot);
    }

    #[inline(never)]
    fn take_deep(&mut self, tag: PackedTag) -> Option<T> {
        // Deep queues mostly use one mask, and then the first receive found is the oldest.
        if !self.index.is_empty() && self.masks.is_power_of_two() {
            let pattern = Pattern::masked(tag, MASKS[kinds(self.masks).next()?]);
            if let Some(slot) = self
                .index
                .remove_leader(&self.list, identity, pattern, |_| true)
            {
                return self.list.remove(slot).map(|(_, value)| value);
            }
        }
        self.search(tag)
    }

    #[inline(never)]
    fn search(&mut self, tag: PackedTag) -> Option<T> {
        if self.index.is_empty() {
            self.masks = 0;
        }
        // Whatever the index holds is older than whatever it does not.
        let slot = match (self.masks != 0)
            .then(|| self.oldest_indexed(tag))
            .flatten()
        {
            Some(slot) => slot,
            None => match self.index.scan(&self.list, |p| p.matches(tag)) {
                Scan::Found(slot) => slot,
                Scan::Nothing => return None,
                Scan::TooLong => self.index_and_search(tag)?,
            },
        };
        self.unlink(slot)
    }

    #[inline(always)]
    fn oldest_indexed(&self, tag: PackedTag) -> Option<u32> {
        let patterns = kinds(self.masks).map(|kind| Pattern::masked(tag, MASKS[kind]));
        patterns
            .filter_map(|pattern| self.index.leader(&self.list, identity, pattern))
            .min_by_key(|&slot| self.numbers[slot as usize])
    }

    #[cold]
    fn index_and_search(&mut self, tag: PackedTag) -> Option<u32> {
        let extended = grow(&mut self.numbers, self.list.slots(), 0).and_then(|()| {
            self.index.extend(&self.list, identity, |slot, pattern| {
                self.masks |= 1 << pattern.kind();
                self.numbers[slot as usize] = self.next_number;
                self.next_number += 1;
            })
        });
        if extended.is_ok() {
            return self.oldest_indexed(tag);
        }
        let mut rest = self.list.after(self.index.last());
        rest.find_map(|(slot, pattern)| pattern.matches(tag).then_some(slot))
    }
}

impl<T> Default for Posted<T> {
    fn default() -> Self {
        Self::new()
    }
}
