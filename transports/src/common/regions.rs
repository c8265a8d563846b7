//! The tables of this rank's regions and of those imported from peers, and the keys between them.
#![allow(unsafe_code)]

use std::ops::{Index, IndexMut};
use std::ptr::NonNull;
use std::sync::atomic::{AtomicU64, Ordering};

use slab::Slab;

use super::wire::{malformed, seal, unseal};
use crate::error::{Error, Result};
use crate::interface::Peer;
use crate::memory::{Protection, Region, Remote};

/// A slab whose ids are not used again: the low half is the slot, and the high half a serial
/// number. So a stale id, which may come from a peer, finds nothing.
pub struct Table<T> {
    slots: Slab<(u64, T)>,
    serial: u32,
}

impl<T> Default for Table<T> {
    fn default() -> Self {
        let (slots, serial) = (Slab::new(), 0);
        Self { slots, serial }
    }
}

impl<T> Table<T> {
    pub fn insert(&mut self, value: T) -> u64 {
        let id = self.next_id();
        self.slots.insert((id, value));
        id
    }

    /// An id that is never given again. [`fill`](Self::fill) can use it until the table next changes.
    pub fn next_id(&mut self) -> u64 {
        self.serial = self.serial.wrapping_add(1).max(1);
        u64::from(self.serial) << 32 | self.slots.vacant_key() as u64
    }

    pub fn fill(&mut self, id: u64, value: T) {
        assert_eq!(self.slots.insert((id, value)), id as u32 as usize);
    }

    pub fn get(&self, id: u64) -> Option<&T> {
        let (found, value) = self.slots.get(id as u32 as usize)?;
        (*found == id).then_some(value)
    }

    pub fn get_mut(&mut self, id: u64) -> Option<&mut T> {
        let (found, value) = self.slots.get_mut(id as u32 as usize)?;
        (*found == id).then_some(value)
    }

    pub fn remove(&mut self, id: u64) -> Option<T> {
        self.get(id)?;
        Some(self.slots.remove(id as u32 as usize).1)
    }

    pub fn iter(&self) -> impl Iterator<Item = (u64, &T)> {
        self.slots.iter().map(|(_, (id, value))| (*id, value))
    }
}

impl<T> Index<u64> for Table<T> {
    type Output = T;

    fn index(&self, id: u64) -> &T {
        self.get(id).expect("the entry is live")
    }
}

impl<T> IndexMut<u64> for Table<T> {
    fn index_mut(&mut self, id: u64) -> &mut T {
        self.get_mut(id).expect("the entry is live")
    }
}

/// A byte of a region.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Location {
    pub region: u64,
    pub offset: usize,
}

impl Location {
    pub fn new(region: u64, offset: usize) -> Self {
        Self { region, offset }
    }

    pub fn after(self, len: usize) -> Self {
        Self::new(self.region, self.offset.wrapping_add(len))
    }
}

/// Whose memory a region is, and so what may be done to it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Origin {
    Allocated,
    Registered(Protection),
}

impl Origin {
    const ALL: [Self; 3] = [
        Self::Allocated,
        Self::Registered(Protection::Read),
        Self::Registered(Protection::ReadWrite),
    ];

    pub fn allows(self, access: Protection) -> bool {
        access == Protection::Read || self != Self::Registered(Protection::Read)
    }
}

/// A live region, with what its transport keeps for it.
pub struct Local<B> {
    pub base: *mut u8,
    pub len: usize,
    pub origin: Origin,
    pub backing: B,
}

// SAFETY: the pointer names memory that belongs to no thread.
unsafe impl<B: Send> Send for Local<B> {}

/// This rank's regions.
pub type Regions<B> = Table<Local<B>>;

/// Refuses a range that no device can register.
pub fn check_range(base: *mut u8, len: usize) -> Result<()> {
    match len > 0 && !base.is_null() && base.addr().checked_add(len).is_some() {
        true => Ok(()),
        false => Err(Error::Invalid(format!(
            "a region cannot have {len} bytes at {base:p}"
        ))),
    }
}

#[cold]
fn outside(offset: usize, len: usize, why: &str) -> Error {
    Error::Invalid(format!(
        "{len} bytes at {offset} are outside the memory that may be used: their region {why}"
    ))
}

impl<B> Regions<B> {
    pub fn add(&mut self, base: *mut u8, len: usize, origin: Origin, backing: B) -> Result<Region> {
        check_range(base, len)?;
        let id = self.insert(Local {
            base,
            len,
            origin,
            backing,
        });
        Ok(Region { id, base, len })
    }

    pub fn live(&self, id: u64) -> Result<&Local<B>> {
        (self.get(id)).ok_or_else(|| Error::Invalid("the region has been released".into()))
    }

    /// The address of a range, if it lies in a live region that allows `access`.
    #[inline(always)]
    pub fn resolve(&self, at: Location, len: usize, access: Protection) -> Result<*mut u8> {
        let why = match self.get(at.region) {
            None => "is not registered",
            Some(local) if at.offset.saturating_add(len) > local.len => "is shorter",
            Some(local) if !local.origin.allows(access) => "is read-only",
            Some(local) => return Ok(local.base.wrapping_add(at.offset)),
        };
        Err(outside(at.offset, len, why))
    }

    /// The word of a signal. Storing to it with release order publishes what was written before.
    pub fn word(&self, at: Location) -> Result<&AtomicU64> {
        let word = self.resolve(at, 8, Protection::ReadWrite)?.cast::<u64>();
        if !word.is_aligned() {
            return Err(Error::Invalid("a signal is not aligned".into()));
        }
        // SAFETY: the word is aligned, and lies in a writable region that outlives the borrow.
        Ok(unsafe { AtomicU64::from_ptr(word) })
    }

    /// Does what a peer's message asks, or nothing if any of it is out of bounds.
    pub fn store(&self, at: Location, bytes: &[u8], signal: Option<(Location, u64)>) -> Result<()> {
        let signal = signal.map(|(at, value)| Ok((self.word(at)?, value)));
        let signal = signal.transpose()?;
        if !bytes.is_empty() {
            let target = self.resolve(at, bytes.len(), Protection::ReadWrite)?;
            // SAFETY: the range lies in a live, writable region, and `bytes` in a message's buffer.
            unsafe { target.copy_from_nonoverlapping(bytes.as_ptr(), bytes.len()) };
        }
        // Publishes these bytes and earlier ones to whoever loads the word with acquire order.
        signal.inspect(|(word, value)| word.store(*value, Ordering::Release));
        Ok(())
    }

    /// Appends the key of a region of `owner`, with what `vendor` appends for the device.
    pub fn export(
        &self,
        id: u64,
        owner: u64,
        key: &mut Vec<u8>,
        vendor: impl FnOnce(&Local<B>, &mut Vec<u8>),
    ) -> Result<()> {
        let local = self.live(id)?;
        let origin = Origin::ALL.iter().take_while(|&&one| one != local.origin);
        let words = [id, (local.len as u64) << 2 | origin.count() as u64];
        seal(("key", owner), &words, key, |key| vendor(local, key));
        Ok(())
    }
}

/// What a key says of a peer's region, which may have been released since.
#[derive(Clone, Copy, Debug)]
pub struct Key {
    pub region: u64,
    pub len: usize,
    pub origin: Origin,
}

impl Key {
    /// The length of a key without its device's part.
    pub const BYTES: usize = 24;

    /// Decodes a key of `owner`, and gives its device's part too.
    pub fn decode(bytes: &[u8], owner: u64) -> Result<(Self, &[u8])> {
        let ([region, shape], vendor) = unseal(("key", owner), bytes)?;
        let origin = Origin::ALL.get(shape as usize & 3);
        let key = Self {
            region,
            len: (shape >> 2) as usize,
            origin: *origin.ok_or_else(|| malformed("key"))?,
        };
        Ok((key, vendor))
    }

    /// Refuses an access that the region's owner has not allowed.
    pub fn check(&self, offset: usize, len: usize, access: Protection) -> Result<Location> {
        match (self.origin.allows(access), offset.saturating_add(len)) {
            (false, _) => Err(Error::Invalid("the remote region is read-only".into())),
            (_, end) if end > self.len => {
                Err(Error::Invalid("the remote region is shorter".into()))
            }
            _ => Ok(Location::new(self.region, offset)),
        }
    }
}

/// The regions of peers that this rank has imported, each with what its transport keeps for it.
pub type Imports<T> = Table<(Peer, T)>;

impl<T> Imports<T> {
    pub fn import(
        &mut self,
        peer: Peer,
        len: usize,
        mapped: Option<NonNull<u8>>,
        kept: T,
    ) -> Remote {
        let id = self.insert((peer, kept));
        Remote { id, len, mapped }
    }

    pub fn of(&self, peer: Peer, remote: Remote) -> Result<&T> {
        match self.get(remote.id) {
            Some((owner, kept)) if *owner == peer => Ok(kept),
            _ => Err(Error::Invalid(format!(
                "the region is not a live import from rank {peer}"
            ))),
        }
    }
}
