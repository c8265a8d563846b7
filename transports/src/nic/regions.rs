//! Local registrations, imported keys, and the reserve that keeps `allocate` working.
#![allow(unsafe_code)]

use std::collections::HashMap;
use std::ops::{Index, IndexMut};

use super::device::{Device, Purpose};
use crate::{Error, Pages, Peer, Protection, Region, Remote, Result};

/// Registrations held back from the caller's memory: an inbox and a staging region for each of
/// four new peers. They are topped up before any more of the caller's memory is registered.
const RESERVE: usize = 8;
/// Keeps the placeholders of the reserve apart, so that no library merges them.
const PLACEHOLDER: usize = 4096;

/// A slab whose vacant entries keep their buffers, so that a warm one never allocates.
#[derive(Default)]
pub(super) struct Table<T> {
    entries: Vec<T>,
    vacant: Vec<usize>,
}

impl<T: Default> Table<T> {
    fn claim(&mut self) -> usize {
        self.vacant.pop().unwrap_or_else(|| {
            self.entries.push(T::default());
            self.entries.len() - 1
        })
    }
}

impl<T> Index<u64> for Table<T> {
    type Output = T;
    fn index(&self, id: u64) -> &T {
        &self.entries[id as usize]
    }
}

impl<T> IndexMut<u64> for Table<T> {
    fn index_mut(&mut self, id: u64) -> &mut T {
        &mut self.entries[id as usize]
    }
}

/// The address, length and access of some of the caller's memory.
type Buffer = (usize, usize, Protection);

#[derive(Default)]
pub(super) struct Local {
    /// Empty while the entry is vacant.
    pub key: Vec<u64>,
    pages: Option<Pages>,
    buffer: Option<Buffer>,
    /// How many more times its buffer was registered.
    twins: usize,
    /// It is the caller's memory, and peers have a key with which to write it.
    exposed: bool,
}

/// Every registration of this rank.
#[derive(Default)]
pub(super) struct Locals {
    pub table: Table<Local>,
    /// A buffer that is in several transfers at once is registered once.
    buffers: HashMap<Buffer, u64>,
    reserve: Vec<Region>,
    exposed: usize,
}

impl Locals {
    /// Takes note that peers are given a region's key.
    pub fn export(&mut self, id: u64) {
        let local = &mut self.table[id];
        if matches!(local.buffer, Some((_, _, Protection::ReadWrite))) && !local.exposed {
            (local.exposed, self.exposed) = (true, self.exposed + 1);
        }
    }

    /// Whether a peer's put could land in the caller's memory.
    pub fn is_exposed(&self) -> bool {
        self.exposed > 0
    }

    pub fn allocate(
        &mut self,
        device: &mut impl Device,
        len: usize,
        purpose: Purpose,
    ) -> Result<Region> {
        let pages = Pages::new(len)?;
        loop {
            // SAFETY: the entry owns the pages until it is deregistered.
            match unsafe { self.insert(device, pages.base(), len, purpose) } {
                Ok(region) => {
                    self.table[region.id].pages = Some(pages);
                    return Ok(region);
                }
                Err(error) => match self.reserve.pop() {
                    Some(placeholder) => self.release(device, placeholder.id),
                    None => return Err(error),
                },
            }
        }
    }

    /// # Safety
    /// The memory must stay valid for `access` until it is released.
    pub unsafe fn register<D: Device>(
        &mut self,
        device: &mut D,
        base: *mut u8,
        len: usize,
        access: Protection,
    ) -> Result<Region> {
        let buffer = (base.addr(), len, access);
        if let Some(&id) = self.buffers.get(&buffer) {
            self.table[id].twins += 1;
            return Ok(Region { id, base, len });
        }
        if self.buffers.len() == D::CALLER_REGISTRATIONS {
            let limit = self.buffers.len();
            return Err(Error::Exhausted(format!(
                "{limit} buffers are registered already"
            )));
        }
        while self.reserve.len() < RESERVE {
            let pages = Pages::new(PLACEHOLDER)?;
            // SAFETY: the entry owns the pages until it is deregistered.
            let region =
                unsafe { self.insert(device, pages.base(), PLACEHOLDER, Purpose::Allocation) }?;
            self.table[region.id].pages = Some(pages);
            self.reserve.push(region);
        }
        // SAFETY: the caller keeps the memory valid.
        let region = unsafe { self.insert(device, base, len, Purpose::Caller(access)) }?;
        self.table[region.id].buffer = Some(buffer);
        self.buffers.insert(buffer, region.id);
        Ok(region)
    }

    /// # Safety
    /// The memory must stay valid for the purpose until it is released.
    unsafe fn insert(
        &mut self,
        device: &mut impl Device,
        base: *mut u8,
        len: usize,
        purpose: Purpose,
    ) -> Result<Region> {
        if len == 0 || base.is_null() || base.addr().checked_add(len).is_none() {
            return Err(Error::Invalid(format!(
                "cannot register {len} bytes at {base:p}"
            )));
        }
        let id = self.table.claim();
        let local = &mut self.table.entries[id];
        // SAFETY: the caller keeps the memory valid.
        if let Err(error) = unsafe { device.register(base, len, purpose, &mut local.key) } {
            local.key.clear();
            self.table.vacant.push(id);
            return Err(error);
        }
        let id = id as u64;
        Ok(Region { id, base, len })
    }

    pub fn release(&mut self, device: &mut impl Device, id: u64) {
        let local = &mut self.table[id];
        if local.twins > 0 {
            local.twins -= 1;
        } else if !local.key.is_empty() {
            device.deregister(&local.key);
            local.key.clear();
            local.pages = None;
            self.exposed -= usize::from(std::mem::take(&mut local.exposed));
            if let Some(buffer) = local.buffer.take() {
                self.buffers.remove(&buffer);
            }
            self.table.vacant.push(id as usize);
        }
    }

    pub fn release_all(&mut self, device: &mut impl Device) {
        for id in 0..self.table.entries.len() {
            self.table.entries[id].twins = 0;
            self.release(device, id as u64);
        }
    }
}

#[derive(Default)]
pub(super) struct Import {
    pub key: Vec<u64>,
    pub peer: Peer,
    /// The caller's handle, and each pending use.
    users: usize,
}

impl Table<Import> {
    pub fn import(&mut self, peer: Peer, len: usize, key: impl Iterator<Item = u64>) -> Remote {
        let id = self.claim();
        let import = &mut self.entries[id];
        import.key.clear();
        import.key.extend(key);
        (import.peer, import.users) = (peer, 1);
        let (id, mapped) = (id as u64, None);
        Remote { id, len, mapped }
    }

    pub fn hold(&mut self, remote: Remote) {
        self[remote.id].users += 1;
    }

    pub fn forget(&mut self, remote: Remote) {
        self[remote.id].users -= 1;
        if self[remote.id].users == 0 {
            self.vacant.push(remote.id as usize);
        }
    }
}
