//! Objects by handle.
//!
//! A handle is a slot and a serial number. Serial numbers are unique in the process until 2^34 have
//! been used, so a handle that is stale, or of another table or thread, finds nothing.

use std::sync::atomic::{AtomicU64, Ordering};

use crate::error::{Fault, Result, TAGLANE_ERROR_EXHAUSTED, TAGLANE_ERROR_STALE};

const SLOT_BITS: u32 = 28;
const SLOTS: usize = 1 << SLOT_BITS;
/// The top two bits of a handle, so that none is zero, and so that its sign tells its kind.
const OF_ONE_THREAD: u64 = 2 << 62;
const SHARED: u64 = 1 << 62;
/// A table takes this many serial numbers at once, so that threads seldom share a cache line.
const BATCH: u64 = 1 << 12;

pub(crate) struct Entry<T> {
    id: u64,
    /// The handle of the worker that it belongs to.
    pub owner: u64,
    pub value: T,
}

pub(crate) struct Table<T> {
    noun: &'static str,
    kind: u64,
    slots: Vec<Option<Entry<T>>>,
    /// It has room for every slot, so freeing one never allocates.
    free: Vec<u32>,
    serial: u64,
}

fn slot_of(id: u64) -> usize {
    id as usize % SLOTS
}

/// Whether any thread may use this handle.
#[inline(always)]
pub(crate) fn is_shared(id: u64) -> bool {
    id as i64 >= SHARED as i64
}

#[cold]
fn stale(noun: &str, kind: u64, id: u64) -> Fault {
    let why = match id {
        0 => "is null",
        _ if is_shared(id) && kind == SHARED => "was freed already, or its worker was closed",
        _ if is_shared(id) => "is shared, and this call takes only those of one thread",
        _ if kind == SHARED => "is not shared, and this call takes only those that are",
        _ => "was freed already, or belongs to another thread",
    };
    Fault::new(
        TAGLANE_ERROR_STALE,
        &format_args!("the {noun} handle {why}"),
    )
}

impl<T> Table<T> {
    pub(crate) const fn new(noun: &'static str) -> Self {
        Self::of_kind(noun, OF_ONE_THREAD)
    }

    pub(crate) const fn shared(noun: &'static str) -> Self {
        Self::of_kind(noun, SHARED)
    }

    const fn of_kind(noun: &'static str, kind: u64) -> Self {
        Self {
            noun,
            kind,
            slots: Vec::new(),
            free: Vec::new(),
            serial: 0,
        }
    }

    /// Adds what `make` gives, and leaves its handle in `out`, which is null after an error. Room
    /// is found first, so nothing is started that could not be kept.
    #[inline(always)]
    pub(crate) fn add(
        &mut self,
        out: &mut u64,
        owner: u64,
        make: impl FnOnce() -> Result<T>,
    ) -> Result {
        static NEXT_BATCH: AtomicU64 = AtomicU64::new(0);
        *out = 0;
        let slot = match self.free.last() {
            Some(&slot) => slot,
            None => self.grow()?,
        };
        let value = make()?;
        self.free.pop();
        if self.serial.is_multiple_of(BATCH) {
            self.serial = NEXT_BATCH.fetch_add(BATCH, Ordering::Relaxed);
        }
        let id = self.kind | (self.serial << SLOT_BITS) & (SHARED - 1) | u64::from(slot);
        self.serial += 1;
        self.slots[slot as usize] = Some(Entry { id, owner, value });
        *out = id;
        Ok(())
    }

    /// Makes sure that the next `count` objects have room.
    pub(crate) fn reserve(&mut self, count: usize) -> Result {
        while self.free.len() < count {
            self.grow()?;
        }
        Ok(())
    }

    #[cold]
    fn grow(&mut self) -> Result<u32> {
        let slot = self.slots.len();
        if slot == SLOTS
            || self.slots.try_reserve(1).is_err()
            || self.free.try_reserve(slot + 1).is_err()
        {
            let message = format_args!("out of resources: no room for another {}", self.noun);
            return Err(Fault::new(TAGLANE_ERROR_EXHAUSTED, &message));
        }
        self.slots.push(None);
        self.free.push(slot as u32);
        Ok(slot as u32)
    }

    #[inline(always)]
    pub(crate) fn entry(&self, id: u64) -> Result<&Entry<T>> {
        match self.slots.get(slot_of(id)) {
            Some(Some(entry)) if entry.id == id => Ok(entry),
            _ => Err(stale(self.noun, self.kind, id)),
        }
    }

    #[inline(always)]
    pub(crate) fn get(&self, id: u64) -> Result<&T> {
        self.entry(id).map(|entry| &entry.value)
    }

    #[inline(always)]
    pub(crate) fn get_mut(&mut self, id: u64) -> Result<&mut T> {
        match self.slots.get_mut(slot_of(id)) {
            Some(Some(entry)) if entry.id == id => Ok(&mut entry.value),
            _ => Err(stale(self.noun, self.kind, id)),
        }
    }

    pub(crate) fn values(&self) -> impl Iterator<Item = &T> {
        self.slots.iter().flatten().map(|entry| &entry.value)
    }

    /// Takes an object out, and makes the caller's handle null.
    #[inline(always)]
    pub(crate) fn take(&mut self, id: &mut u64) -> Result<T> {
        let slot = self.slots.get_mut(slot_of(*id));
        let entry = slot.and_then(|slot| slot.take_if(|entry| entry.id == *id));
        let entry = entry.ok_or_else(|| stale(self.noun, self.kind, *id))?;
        self.free.push(slot_of(*id) as u32);
        *id = 0;
        Ok(entry.value)
    }

    /// Takes out the objects that are chosen. A table that is left empty gives its memory back.
    pub(crate) fn take_if(&mut self, mut is_chosen: impl FnMut(&Entry<T>) -> bool) -> Vec<T> {
        let mut taken = Vec::new();
        for (slot, entry) in self.slots.iter_mut().enumerate() {
            if let Some(entry) = entry.take_if(|entry| is_chosen(entry)) {
                self.free.push(slot as u32);
                taken.push(entry.value);
            }
        }
        if self.free.len() == self.slots.len() {
            (self.slots, self.free) = (Vec::new(), Vec::new());
        }
        taken
    }

    /// Takes out the objects of a worker.
    pub(crate) fn sweep(&mut self, owner: u64) -> Vec<T> {
        self.take_if(|entry| entry.owner == owner)
    }
}
