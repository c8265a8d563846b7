//! This rank's registered memory, and the checked stores that notes make to it.
#![allow(unsafe_code)]

use std::ptr;
use std::sync::atomic::{AtomicU64, Ordering};

use slab::Slab;

use super::endpoint::{Buffer, Endpoint, Registration};
use super::wire::{Key, Place};
use crate::{Error, Pages, Protection, Region, Result, Transfer};

struct Entry {
    region: Region,
    access: Protection,
    // Declared before the pages, so that it closes before they are unmapped.
    registration: Registration,
    pages: Option<Pages>,
}

/// The live regions. An id is a table index under a serial number, so a stale one finds nothing.
#[derive(Default)]
pub(super) struct Regions {
    entries: Slab<Entry>,
    serial: u32,
}

impl Regions {
    pub fn allocate(&mut self, endpoint: &mut Endpoint, len: usize) -> Result<Region> {
        let pages = Pages::new(len)?;
        // SAFETY: the entry owns the pages from the next line until it is released.
        let region = unsafe { self.register(endpoint, pages.base(), len, Protection::ReadWrite) }?;
        self.entries[index(region.id)].pages = Some(pages);
        Ok(region)
    }

    /// # Safety
    /// The memory must stay valid for `access` until it is released.
    pub unsafe fn register(
        &mut self,
        endpoint: &mut Endpoint,
        base: *mut u8,
        len: usize,
        access: Protection,
    ) -> Result<Region> {
        if len == 0 {
            return Err(Error::Invalid("a region cannot be empty".into()));
        }
        // SAFETY: the caller's promise.
        let registration = unsafe { endpoint.register(base, len, Some(access)) }?;
        self.serial = self.serial.wrapping_add(1);
        let id = u64::from(self.serial) << 32 | self.entries.vacant_key() as u64;
        let region = Region { id, base, len };
        self.entries.insert(Entry {
            region,
            access,
            registration,
            pages: None,
        });
        Ok(region)
    }

    pub fn release(&mut self, region: Region) {
        if self.find(region.id).is_ok() {
            self.entries.remove(index(region.id));
        }
    }

    fn find(&self, id: u64) -> Result<&Entry> {
        let entry = self.entries.get(index(id)).filter(|e| e.region.id == id);
        entry.ok_or_else(|| Error::Invalid(format!("region {id:#x} is not registered")))
    }

    pub fn key(&self, region: Region, owner: u64, virtual_addresses: bool) -> Result<Key> {
        let entry = self.find(region.id)?;
        let address = entry.region.base as u64;
        Ok(Key {
            owner,
            region: region.id,
            start: if virtual_addresses { address } else { 0 },
            len: entry.region.len,
            key: entry.registration.key(),
            writable: entry.access == Protection::ReadWrite,
        })
    }

    /// The local side of a transfer.
    pub fn buffer(&self, transfer: &Transfer, access: Protection) -> Result<Buffer> {
        let place = Place {
            region: transfer.local.id,
            offset: transfer.local_offset as u64,
        };
        self.range(place, transfer.len, access)
    }

    fn range(&self, place: Place, len: usize, access: Protection) -> Result<Buffer> {
        let entry = self.find(place.region)?;
        let (offset, size) = (place.offset, entry.region.len);
        if offset.saturating_add(len as u64) > size as u64 {
            return Err(Error::Invalid(format!(
                "{len} bytes at {offset} are outside a region of {size} bytes"
            )));
        }
        if access == Protection::ReadWrite && entry.access == Protection::Read {
            return Err(Error::Invalid("the local region is read-only".into()));
        }
        Ok(Buffer {
            base: entry.region.base.wrapping_add(offset as usize),
            len,
            descriptor: entry.registration.descriptor(),
        })
    }

    /// Does what a peer's signal asks, or nothing if any of it is out of bounds.
    pub fn signal(&self, data: Place, payload: &[u8], word: Place, value: u64) -> Result<()> {
        let word = self
            .range(word, 8, Protection::ReadWrite)?
            .base
            .cast::<u64>();
        if !word.is_aligned() {
            return Err(Error::Invalid("the signal is not aligned".into()));
        }
        if !payload.is_empty() {
            let target = self.range(data, payload.len(), Protection::ReadWrite)?.base;
            // SAFETY: the range lies in a live region that peers may write, and the payload is in
            // a buffer of the transport's own.
            unsafe { ptr::copy_nonoverlapping(payload.as_ptr(), target, payload.len()) };
        }
        // Release: publishes the payload, or the write before this note, to the acquiring load of
        // whoever polls the word.
        // SAFETY: the word is aligned and lies in a live region that peers may write.
        unsafe { AtomicU64::from_ptr(word) }.store(value, Ordering::Release);
        Ok(())
    }
}

fn index(id: u64) -> usize {
    id as u32 as usize
}
