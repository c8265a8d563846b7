//! A doubly linked list in arrival order, whose nodes live in one vector and are reused.

use std::collections::TryReserveError;

/// No slot. It is beyond the end of every vector, so a bounds check also tests for it.
pub(super) const NIL: u32 = u32::MAX;
/// The numbers from here up are markers, never slots.
pub(super) const MAX_SLOTS: u32 = NIL - 2;

/// A fast path looks through this many entries that are not for it. Looking through more would
/// cost as much as the general path, which has an index.
pub const FEW: usize = 4;

/// Names an entry of the queue that issued it, until that entry leaves.
///
/// After that it may name a later entry. The default ticket never names one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Ticket(pub(super) u32);

impl Default for Ticket {
    #[inline]
    fn default() -> Self {
        Self(NIL)
    }
}

#[cfg(test)]
thread_local!(pub static STEPS: std::cell::Cell<u64> = const { std::cell::Cell::new(0) });

/// Marks one visit to an entry, so that tests can bound the work done without a clock.
#[inline(always)]
pub(super) fn step() {
    #[cfg(test)]
    STEPS.set(STEPS.get() + 1);
}

#[derive(Debug)]
struct Node<K, T> {
    key: K,
    prev: u32,
    /// The next younger entry or, in a vacant slot, the next vacant slot.
    next: u32,
    value: Option<T>,
}

#[derive(Debug)]
pub(super) struct List<K, T> {
    nodes: Vec<Node<K, T>>,
    head: u32,
    vacant: u32,
    tail: u32,
    len: usize,
}

impl<K: Copy, T> List<K, T> {
    pub const fn new() -> Self {
        Self {
            nodes: Vec::new(),
            head: NIL,
            vacant: NIL,
            tail: NIL,
            len: 0,
        }
    }

    #[inline]
    pub fn len(&self) -> usize {
        self.len
    }

    /// How many slots there are, vacant ones included.
    pub fn slots(&self) -> usize {
        self.nodes.len()
    }

    /// The slot and key of the oldest entry.
    #[inline]
    pub fn head(&self) -> Option<(u32, K)> {
        let node = self.nodes.get(self.head as usize)?;
        Some((self.head, node.key))
    }

    #[inline]
    pub fn key(&self, slot: u32) -> K {
        self.nodes[slot as usize].key
    }

    #[inline]
    pub fn prev(&self, slot: u32) -> u32 {
        self.nodes[slot as usize].prev
    }

    #[inline]
    pub fn get(&self, slot: u32) -> Option<(K, &T)> {
        let node = self.nodes.get(slot as usize)?;
        Some((node.key, node.value.as_ref()?))
    }

    /// Whether a slot has an entry that `wanted` accepts.
    #[inline(always)]
    pub fn holds(&self, slot: u32, wanted: impl FnOnce(&T) -> bool) -> bool {
        self.get(slot).is_some_and(|(_, value)| wanted(value))
    }

    #[inline]
    pub fn get_mut(&mut self, slot: u32) -> Option<&mut T> {
        self.nodes.get_mut(slot as usize)?.value.as_mut()
    }

    /// The slots and keys of the entries younger than `slot`, oldest first; all of them for `NIL`.
    #[inline]
    pub fn after(&self, slot: u32) -> impl Iterator<Item = (u32, K)> {
        let start = self.nodes.get(slot as usize);
        let mut next = start.map_or(self.head, |node| node.next);
        std::iter::from_fn(move || {
            let node = self.nodes.get(next as usize)?;
            step();
            Some((std::mem::replace(&mut next, node.next), node.key))
        })
    }

    /// The slots of all entries, youngest first.
    pub fn slots_from_tail(&self) -> impl Iterator<Item = u32> {
        let valid = |slot: u32| (slot != NIL).then_some(slot);
        std::iter::successors(valid(self.tail), move |&slot| valid(self.prev(slot)))
    }

    pub fn iter(&self) -> impl Iterator<Item = (K, &T)> {
        self.after(NIL).filter_map(|(slot, _)| self.get(slot))
    }

    /// The slots of the entries that `wanted` accepts, oldest first.
    pub fn select(&self, mut wanted: impl FnMut(K, &T) -> bool) -> Vec<u32> {
        let slots = self.after(NIL).map(|(slot, _)| slot);
        slots
            .filter(|&slot| self.get(slot).is_some_and(|(k, v)| wanted(k, v)))
            .collect()
    }

    /// Whether there are at most [`FEW`] entries, and `wanted` accepts none of their keys.
    #[inline(always)]
    pub fn has_few_and_none(&self, wanted: impl Fn(K) -> bool) -> bool {
        self.len == 0 || self.len <= FEW && !self.after(NIL).any(|(_, key)| wanted(key))
    }

    #[inline(always)]
    pub fn has_vacancy(&self) -> bool {
        (self.vacant as usize) < self.nodes.len()
    }

    #[inline]
    pub fn reserve_one(&mut self) -> Result<(), TryReserveError> {
        match self.vacant {
            NIL => self.reserve_slot(),
            _ => Ok(()),
        }
    }

    #[cold]
    fn reserve_slot(&mut self) -> Result<(), TryReserveError> {
        // Asking for too much is the only way to make the "capacity overflow" error.
        let full = self.nodes.len() >= MAX_SLOTS as usize;
        self.nodes.try_reserve(if full { usize::MAX } else { 1 })
    }

    #[inline(always)]
    pub fn push(&mut self, key: K, value: T) -> u32 {
        let (slot, prev) = (self.vacant, self.tail);
        let node = Node {
            key,
            prev,
            next: NIL,
            value: Some(value),
        };
        let slot = match self.nodes.get_mut(slot as usize) {
            Some(vacant) => {
                self.vacant = vacant.next;
                *vacant = node;
                slot
            }
            None => self.append(node),
        };
        match self.nodes.get_mut(prev as usize) {
            Some(tail) => tail.next = slot,
            None => self.head = slot,
        }
        self.tail = slot;
        self.len += 1;
        slot
    }

    #[inline]
    fn append(&mut self, node: Node<K, T>) -> u32 {
        let slot = self.nodes.len();
        assert!(slot < MAX_SLOTS as usize, "a match queue is full");
        self.nodes.push(node);
        slot as u32
    }

    /// Removes the oldest entry if `wanted` accepts it, and says whether it did.
    #[inline(always)]
    pub fn pop_if(&mut self, wanted: impl FnOnce(K, &T) -> bool) -> bool {
        let slot = self.head;
        let Some(node) = self.nodes.get_mut(slot as usize) else {
            return false;
        };
        if !node
            .value
            .as_ref()
            .is_some_and(|value| wanted(node.key, value))
        {
            return false;
        }
        node.value = None;
        self.head = std::mem::replace(&mut node.next, self.vacant);
        self.vacant = slot;
        match self.nodes.get_mut(self.head as usize) {
            Some(younger) => younger.prev = NIL,
            None => self.tail = NIL,
        }
        self.len -= 1;
        true
    }

    #[inline(always)]
    pub fn remove(&mut self, slot: u32) -> Option<(K, T)> {
        let node = self.nodes.get_mut(slot as usize)?;
        let value = node.value.take()?;
        let (key, prev, next) = (node.key, node.prev, node.next);
        node.next = self.vacant;
        self.vacant = slot;
        match self.nodes.get_mut(prev as usize) {
            Some(older) => older.next = next,
            None => self.head = next,
        }
        match self.nodes.get_mut(next as usize) {
            Some(younger) => younger.prev = prev,
            None => self.tail = prev,
        }
        self.len -= 1;
        Some((key, value))
    }
}
