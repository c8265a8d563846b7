//! Local registrations, and the reserve that keeps `allocate` working when they run out.
#![allow(unsafe_code)]

use std::collections::HashMap;

use super::device::{Device, Handle, Purpose};
use crate::common::regions::{Origin, Regions, check_range};
use crate::{Error, Pages, Protection, Region, Result};

/// Registrations held back from the caller's memory: an inbox and a staging region for each of
/// four new peers. They are topped up before any more of the caller's memory is registered.
const RESERVE: usize = 8;
/// It keeps the placeholders of the reserve apart, so that no library merges them.
const PLACEHOLDER: usize = 4096;

pub(super) struct Registration {
    pub handle: Handle,
    _pages: Option<Pages>,
    /// How many more times its buffer was registered.
    repeats: usize,
    /// It is the caller's memory, and peers have a key with which to write it.
    exposed: bool,
}

/// Every registration of this rank.
#[derive(Default)]
pub(super) struct Locals {
    pub regions: Regions<Registration>,
    /// By address, length and access. A buffer that is in several transfers is registered once.
    buffers: HashMap<(usize, usize, Protection), u64>,
    reserve: Vec<Region>,
    exposed: usize,
}

impl Locals {
    /// Takes note that peers are given a region's key.
    pub fn expose(&mut self, id: u64) {
        let local = self.regions.get_mut(id);
        if let Some(local) =
            local.filter(|it| it.origin == Origin::Registered(Protection::ReadWrite))
        {
            self.exposed += usize::from(!std::mem::replace(&mut local.backing.exposed, true));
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
        loop {
            match self.map(device, len, purpose) {
                Err(Error::Exhausted(_) | Error::Denied(_)) if !self.reserve.is_empty() => {
                    self.reserve.pop().inspect(|it| self.release(device, it.id));
                }
                result => return result,
            }
        }
    }

    fn map(&mut self, device: &mut impl Device, len: usize, purpose: Purpose) -> Result<Region> {
        let pages = Pages::new(len)?;
        // SAFETY: the entry owns the pages until it is deregistered.
        unsafe { self.insert(device, (pages.base(), len), purpose, Some(pages)) }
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
            self.regions[id].backing.repeats += 1;
            return Ok(Region { id, base, len });
        }
        if self.buffers.len() == D::CALLER_REGISTRATIONS {
            let text = format!("{} buffers are registered already", self.buffers.len());
            return Err(Error::Exhausted(text));
        }
        while self.reserve.len() < RESERVE {
            let placeholder = self.map(device, PLACEHOLDER, Purpose::Allocation)?;
            self.reserve.push(placeholder);
        }
        // SAFETY: the caller keeps the memory valid.
        let region = unsafe { self.insert(device, (base, len), Purpose::Caller(access), None) }?;
        self.buffers.insert(buffer, region.id);
        Ok(region)
    }

    /// # Safety
    /// The memory must stay valid for the purpose until it is released.
    unsafe fn insert(
        &mut self,
        device: &mut impl Device,
        (base, len): (*mut u8, usize),
        purpose: Purpose,
        _pages: Option<Pages>,
    ) -> Result<Region> {
        check_range(base, len)?;
        let registration = Registration {
            // SAFETY: the caller keeps the memory valid.
            handle: unsafe { device.register(base, len, purpose) }?,
            _pages,
            repeats: 0,
            exposed: false,
        };
        let origin = match purpose {
            Purpose::Caller(access) => Origin::Registered(access),
            _ => Origin::Allocated,
        };
        self.regions.add(base, len, origin, registration)
    }

    pub fn release(&mut self, device: &mut impl Device, id: u64) {
        if let Some(local) = self.regions.get_mut(id).filter(|it| it.backing.repeats > 0) {
            local.backing.repeats -= 1;
        } else if let Some(local) = self.regions.remove(id) {
            device.deregister(&local.backing.handle);
            self.exposed -= usize::from(local.backing.exposed);
            if let Origin::Registered(access) = local.origin {
                self.buffers.remove(&(local.base.addr(), local.len, access));
            }
        }
    }

    pub fn release_all(&mut self, device: &mut impl Device) {
        for (_, local) in std::mem::take(&mut self.regions).iter() {
            device.deregister(&local.backing.handle);
        }
    }
}
