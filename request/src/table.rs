//! A slab whose handles go stale instead of naming a newer entry.

use std::collections::TryReserveError;
use std::num::NonZeroU64;
use std::ops::{Deref, DerefMut, Index, IndexMut};

/// The handle of an entry: its generation in the high half and its slot in the low half.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[repr(transparent)]
pub struct Id(NonZeroU64);

impl Id {
    /// The handle as a number, never zero.
    #[inline]
    pub fn bits(self) -> u64 {
        self.0.get()
    }

    /// Any nonzero number as a handle. A table checks it on each use.
    #[inline]
    pub fn from_bits(bits: u64) -> Option<Self> {
        NonZeroU64::new(bits).map(Self)
    }

    #[inline]
    fn slot(self) -> usize {
        self.bits() as u32 as usize
    }

    /// The next handle of the same slot. Generations are odd, which keeps handles nonzero.
    #[inline]
    fn successor(self) -> Self {
        Self(FIRST_GENERATION | self.bits().wrapping_add(2 * FIRST_GENERATION.get()))
    }
}

const FIRST_GENERATION: NonZeroU64 = NonZeroU64::new(1 << 32).unwrap();
const NO_SLOT: u32 = u32::MAX;

#[derive(Debug)]
struct Slot<T> {
    /// The handle of the present entry, or of the next one if the slot is free.
    id: Id,
    next_free: u32,
    value: Option<T>,
}

/// Entries by [`Id`]. Freed slots are reused last first, so a warm table allocates nothing.
#[derive(Debug)]
pub struct Table<T> {
    slots: Vec<Slot<T>>,
    free: u32,
    len: u32,
}

impl<T> Default for Table<T> {
    fn default() -> Self {
        Self {
            slots: Vec::new(),
            free: NO_SLOT,
            len: 0,
        }
    }
}

impl<T> Table<T> {
    /// Adds the entry that `make` gives, building it in place.
    #[inline(always)]
    pub fn insert_with(&mut self, make: impl FnOnce() -> T) -> Result<Id, TryReserveError> {
        if self.free == NO_SLOT {
            self.grow()?;
        }
        let vacancy = self.vacancy().expect("a slot is free");
        let id = vacancy.id();
        vacancy.fill(make());
        Ok(id)
    }

    /// A free slot, if there is one without growing.
    #[inline(always)]
    pub fn vacancy(&mut self) -> Option<Vacancy<'_, T>> {
        let slot = self.slots.get_mut(self.free as usize)?;
        let (free, len) = (&mut self.free, &mut self.len);
        Some(Vacancy(Cursor { slot, free, len }))
    }

    /// The entry, to be changed or removed with one look-up, unless the handle is stale.
    #[inline(always)]
    pub fn entry(&mut self, id: Id) -> Option<Entry<'_, T>> {
        let slot = self.slots.get_mut(id.slot())?;
        let (free, len) = (&mut self.free, &mut self.len);
        (slot.id == id && slot.value.is_some()).then_some(Entry(Cursor { slot, free, len }))
    }

    /// Adds an entry.
    #[inline]
    pub fn insert(&mut self, value: T) -> Result<Id, TryReserveError> {
        self.insert_with(|| value)
    }

    #[cold]
    fn grow(&mut self) -> Result<(), TryReserveError> {
        let full = self.slots.len() >= NO_SLOT as usize;
        self.slots.try_reserve(if full { usize::MAX } else { 1 })?;
        self.free = self.slots.len() as u32;
        self.slots.push(Slot {
            id: Id(FIRST_GENERATION | u64::from(self.free)),
            next_free: NO_SLOT,
            value: None,
        });
        Ok(())
    }

    /// The entry, unless the handle is stale.
    #[inline]
    pub fn get(&self, id: Id) -> Option<&T> {
        let slot = self.slots.get(id.slot()).filter(|slot| slot.id == id)?;
        slot.value.as_ref()
    }

    /// The entry, unless the handle is stale.
    #[inline]
    pub fn get_mut(&mut self, id: Id) -> Option<&mut T> {
        let slot = self.slots.get_mut(id.slot()).filter(|slot| slot.id == id)?;
        slot.value.as_mut()
    }

    /// Takes the entry out and makes its handle stale.
    #[inline(always)]
    pub fn remove(&mut self, id: Id) -> Option<T> {
        self.entry(id)?.remove()
    }

    /// How many entries there are.
    #[inline]
    pub fn len(&self) -> usize {
        self.len as usize
    }

    /// Whether there is no entry.
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// Every entry, in no set order.
    pub fn iter(&self) -> impl Iterator<Item = (Id, &T)> {
        let slots = self.slots.iter();
        slots.filter_map(|slot| Some((slot.id, slot.value.as_ref()?)))
    }
}

#[derive(Debug)]
struct Cursor<'a, T> {
    slot: &'a mut Slot<T>,
    free: &'a mut u32,
    len: &'a mut u32,
}

/// The slot that the next entry takes.
#[derive(Debug)]
pub struct Vacancy<'a, T>(Cursor<'a, T>);

impl<T> Vacancy<'_, T> {
    /// The handle that the entry will have.
    #[inline(always)]
    pub fn id(&self) -> Id {
        self.0.slot.id
    }

    /// Adds the entry.
    #[inline(always)]
    pub fn fill(self, value: T) {
        let Cursor { slot, free, len } = self.0;
        *free = slot.next_free;
        *len += 1;
        // A free slot holds `None`, so there is nothing to drop.
        std::mem::forget(slot.value.replace(value));
    }
}

/// A live entry, to which it dereferences.
#[derive(Debug)]
pub struct Entry<'a, T>(Cursor<'a, T>);

impl<T> Entry<'_, T> {
    /// Takes the entry out and makes its handle stale.
    #[inline(always)]
    pub fn remove(self) -> Option<T> {
        let Cursor { slot, free, len } = self.0;
        slot.next_free = std::mem::replace(free, slot.id.slot() as u32);
        slot.id = slot.id.successor();
        *len -= 1;
        slot.value.take()
    }
}

impl<T> Deref for Entry<'_, T> {
    type Target = T;

    #[inline(always)]
    fn deref(&self) -> &T {
        self.0.slot.value.as_ref().expect("the entry is live")
    }
}

impl<T> DerefMut for Entry<'_, T> {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut T {
        self.0.slot.value.as_mut().expect("the entry is live")
    }
}

/// For handles that the caller knows to be live. A stale one is the caller's bug, and panics.
impl<T> Index<Id> for Table<T> {
    type Output = T;

    #[inline]
    fn index(&self, id: Id) -> &T {
        self.get(id).expect("the handle is live")
    }
}

impl<T> IndexMut<Id> for Table<T> {
    #[inline]
    fn index_mut(&mut self, id: Id) -> &mut T {
        self.get_mut(id).expect("the handle is live")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_stale_handle_never_names_the_next_entry() {
        let mut table = Table::default();
        let old = table.insert("old").unwrap();
        assert_eq!(table.remove(old), Some("old"));
        let new = table.insert("new").unwrap();
        assert_eq!(old.slot(), new.slot());
        assert_eq!(table.get(old), None);
        assert_eq!(table.remove(old), None);
        assert_eq!(table[new], "new");
        assert_eq!(table.len(), 1);
    }

    #[test]
    fn made_up_handles_find_nothing() {
        let mut table = Table::default();
        let id = table.insert(1).unwrap();
        table.remove(id);
        for bits in [1, u64::MAX, id.successor().bits()] {
            let guess = Id::from_bits(bits).unwrap();
            assert_eq!(table.get(guess), None);
            assert_eq!(table.remove(guess), None);
        }
        assert!(table.is_empty());
    }

    #[test]
    fn generations_wrap_past_zero() {
        let last = Id::from_bits(u64::from(u32::MAX) << 32).unwrap();
        assert_eq!(last.successor().bits(), 1 << 32);
    }
}
