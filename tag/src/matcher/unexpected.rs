//! Messages that wait for a receive.

use std::collections::TryReserveError;

use super::index::{Index, Scan, kinds};
use super::list::{List, Ticket};
use crate::packed::MASKS;
use crate::{PackedTag, Pattern};

/// Unexpected messages, oldest first.
#[derive(Debug)]
pub struct Unexpected<T> {
    list: List<PackedTag, T>,
    /// One for each mask. It stays empty until a deep search uses that mask.
    indexes: [Index; MASKS.len()],
    /// Bit `n` is set while index `n` has entries.
    in_use: u8,
}

/// How the index for `mask` files a message.
#[inline]
fn under(mask: u64) -> impl Fn(PackedTag) -> Pattern {
    move |tag| Pattern::masked(tag, mask)
}

impl<T> Unexpected<T> {
    /// An empty queue. It allocates nothing.
    pub const fn new() -> Self {
        Self {
            list: List::new(),
            indexes: [const { Index::new() }; MASKS.len()],
            in_use: 0,
        }
    }

    /// How many messages wait.
    #[inline]
    pub fn len(&self) -> usize {
        self.list.len()
    }

    /// Whether no message waits.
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

    /// Adds a message behind all the others.
    #[inline(always)]
    pub fn push(&mut self, tag: PackedTag, value: T) -> Ticket {
        Ticket(self.list.push(tag, value))
    }

    /// The message that [`take`](Self::take) would remove.
    #[inline]
    pub fn peek(&mut self, pattern: Pattern) -> Option<(PackedTag, &T)> {
        let slot = self.oldest(pattern)?;
        self.list.get(slot)
    }

    /// Whether `pattern` accepts no message, if a short look shows that.
    #[inline(always)]
    pub fn surely_lacks(&self, pattern: Pattern) -> bool {
        self.list.has_few_and_none(|tag| pattern.matches(tag))
    }

    /// Removes the oldest message that `pattern` accepts.
    #[inline]
    pub fn take(&mut self, pattern: Pattern) -> Option<(PackedTag, T)> {
        self.take_if(pattern, |_| true)
    }

    /// As [`take`](Self::take), but leaves that message if `wanted` refuses it.
    #[inline(always)]
    pub fn take_if(
        &mut self,
        pattern: Pattern,
        wanted: impl Fn(&T) -> bool,
    ) -> Option<(PackedTag, T)> {
        let (head, tag) = self.list.head()?;
        let slot = if pattern.matches(tag) && self.in_use == 0 {
            Some(head).filter(|&head| self.list.holds(head, &wanted))
        } else {
            self.find_and_unindex(pattern, wanted)
        };
        self.list.remove(slot?)
    }

    /// The message that a ticket names.
    #[inline]
    pub fn get_mut(&mut self, ticket: Ticket) -> Option<&mut T> {
        self.list.get_mut(ticket.0)
    }

    /// Withdraws a message.
    pub fn remove(&mut self, ticket: Ticket) -> Option<T> {
        self.unlink(ticket.0).map(|(_, value)| value)
    }

    /// The messages and their tickets, newest first.
    pub fn newest_first(&self) -> impl Iterator<Item = (Ticket, &T)> {
        let slots = self.list.slots_from_tail();
        slots.filter_map(|slot| Some((Ticket(slot), self.list.get(slot)?.1)))
    }

    /// The messages, oldest first.
    pub fn iter(&self) -> impl Iterator<Item = (PackedTag, &T)> {
        self.list.iter()
    }

    /// Removes the messages that `wanted` accepts, and returns them oldest first.
    pub fn drain_where(
        &mut self,
        wanted: impl FnMut(PackedTag, &T) -> bool,
    ) -> Vec<(PackedTag, T)> {
        let slots = self.list.select(wanted).into_iter();
        slots.filter_map(|slot| self.unlink(slot)).collect()
    }

    #[inline]
    fn oldest(&mut self, pattern: Pattern) -> Option<u32> {
        let (head, tag) = self.list.head()?;
        if pattern.matches(tag) {
            return Some(head);
        }
        self.search(pattern)
    }

    fn unlink(&mut self, slot: u32) -> Option<(PackedTag, T)> {
        self.unindex(slot);
        self.list.remove(slot)
    }

    #[inline(never)]
    fn find_and_unindex(&mut self, pattern: Pattern, wanted: impl Fn(&T) -> bool) -> Option<u32> {
        // Deep queues are mostly searched with one mask, and then one lookup does both jobs.
        let index = &mut self.indexes[pattern.kind()];
        if self.in_use == 1 << pattern.kind()
            && let Some(slot) =
                index.remove_leader(&self.list, under(pattern.mask), pattern, |slot| {
                    self.list.holds(slot, &wanted)
                })
        {
            if index.is_empty() {
                self.in_use = 0;
            }
            return Some(slot);
        }
        let slot = (self.oldest(pattern)).filter(|&slot| self.list.holds(slot, &wanted))?;
        if self.in_use != 0 {
            self.unindex(slot);
        }
        Some(slot)
    }

    #[inline(never)]
    fn unindex(&mut self, slot: u32) {
        for kind in kinds(self.in_use) {
            let index = &mut self.indexes[kind];
            index.remove(&self.list, under(MASKS[kind]), slot);
            if index.is_empty() {
                self.in_use &= !(1 << kind);
            }
        }
    }

    #[inline(never)]
    fn search(&mut self, pattern: Pattern) -> Option<u32> {
        // Whatever the index holds is older than whatever it does not.
        let index = &self.indexes[pattern.kind()];
        if !index.is_empty()
            && let Some(slot) = index.leader(&self.list, under(pattern.mask), pattern)
        {
            return Some(slot);
        }
        match index.scan(&self.list, |tag| pattern.matches(tag)) {
            Scan::Found(slot) => Some(slot),
            Scan::Nothing => None,
            Scan::TooLong => self.index_and_search(pattern),
        }
    }

    #[cold]
    fn index_and_search(&mut self, pattern: Pattern) -> Option<u32> {
        let index = &mut self.indexes[pattern.kind()];
        // If there is no memory to bring the index up to date, the rest of the list is walked.
        let extended = index.extend(&self.list, under(pattern.mask), |_, _| ());
        self.in_use |= u8::from(extended.is_ok()) << pattern.kind();
        let leader = index.leader(&self.list, under(pattern.mask), pattern);
        leader.or_else(|| {
            let mut rest = self.list.after(index.last());
            rest.find_map(|(slot, tag)| pattern.matches(tag).then_some(slot))
        })
    }
}

impl<T> Default for Unexpected<T> {
    fn default() -> Self {
        Self::new()
    }
}
