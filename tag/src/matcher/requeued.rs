//! Messages that had left the unexpected queue and were put back.

use std::collections::{BTreeMap, BTreeSet};

use crate::packed::MASKS;
use crate::{PackedTag, Pattern};

/// Messages in order of their arrival numbers, which may be added in any order. Each operation
/// takes logarithmic time.
#[derive(Debug)]
pub struct Requeued<T> {
    by_arrival: BTreeMap<u64, (PackedTag, T)>,
    /// Each message under each of the four patterns that accept it: mask, bits, arrival number.
    by_pattern: BTreeSet<(u64, u64, u64)>,
}

fn keys(tag: PackedTag, arrival: u64) -> [(u64, u64, u64); MASKS.len()] {
    MASKS.map(|mask| (mask, tag.bits() & mask, arrival))
}

impl<T> Requeued<T> {
    /// How many messages wait.
    #[inline]
    pub fn len(&self) -> usize {
        self.by_arrival.len()
    }

    /// Whether no message waits.
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// Adds a message whose arrival number no other has.
    pub fn insert(&mut self, arrival: u64, tag: PackedTag, value: T) {
        self.by_arrival.insert(arrival, (tag, value));
        self.by_pattern.extend(keys(tag, arrival));
    }

    /// The oldest message that `pattern` accepts, and its arrival number.
    pub fn oldest(&self, Pattern { mask, bits }: Pattern) -> Option<(u64, PackedTag, &T)> {
        let mut eligible = (self.by_pattern).range((mask, bits, 0)..=(mask, bits, u64::MAX));
        let &(.., arrival) = eligible.next()?;
        let (tag, value) = &self.by_arrival[&arrival];
        Some((arrival, *tag, value))
    }

    /// The message with this arrival number.
    pub fn get(&self, arrival: u64) -> Option<&T> {
        self.by_arrival.get(&arrival).map(|(_, value)| value)
    }

    /// Takes out the message with this arrival number.
    pub fn remove(&mut self, arrival: u64) -> Option<(PackedTag, T)> {
        let (tag, value) = self.by_arrival.remove(&arrival)?;
        for key in keys(tag, arrival) {
            self.by_pattern.remove(&key);
        }
        Some((tag, value))
    }

    /// The messages, oldest first.
    pub fn iter(&self) -> impl Iterator<Item = (PackedTag, &T)> {
        self.by_arrival.values().map(|(tag, value)| (*tag, value))
    }

    /// Removes the messages that are chosen, and returns them oldest first.
    pub fn drain_where(&mut self, chosen: impl Fn(PackedTag, &T) -> bool) -> Vec<(PackedTag, T)> {
        let all = self
            .by_arrival
            .iter()
            .filter(|(_, (tag, value))| chosen(*tag, value));
        let arrivals: Vec<u64> = all.map(|(&arrival, _)| arrival).collect();
        let removed = arrivals.into_iter().map(|arrival| self.remove(arrival));
        removed.flatten().collect()
    }
}

impl<T> Default for Requeued<T> {
    fn default() -> Self {
        Self {
            by_arrival: BTreeMap::new(),
            by_pattern: BTreeSet::new(),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{Context, Rank, Tag};

    #[test]
    fn the_oldest_eligible_message_comes_first_whatever_the_order_of_insertion() {
        let world = Context::new(0);
        let tag = |number: u64| PackedTag::new(Tag(number as i32 % 2), Rank(0), world);
        let mut queue = Requeued::default();
        for number in [5, 2, 9, 4] {
            queue.insert(number, tag(number), number);
        }
        let mut take = |tag| {
            let (number, ..) = queue.oldest(Pattern::new(tag, None, world))?;
            queue.remove(number).map(|(_, value)| value)
        };
        let taken = [Some(Tag(1)), None, None, Some(Tag(0)), None].map(&mut take);
        assert_eq!(taken, [Some(5), Some(2), Some(4), None, Some(9)]);
        assert!(queue.is_empty() && queue.by_pattern.is_empty());
    }
}
