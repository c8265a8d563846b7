//! Local registrations, and the reserve that keeps `allocate` working when they run out.
#![allow(unsafe_code)]

use std::collections::HashMap;

use super::device::{Device, Handle, Purpose};
use crate::common::arena::{Arena, Piece};
use crate::common::regions::{Origin, Regions, check_range};
use crate::{Error, Pages, Protection, Region, Result};

/// Registrations held back from the caller's memory, and topped up before any more of that is
/// registered. As chunks they hold the rings of dozens of new peers; more would be idle.
const RESERVE: usize = 4;
/// It keeps the placeholders of the reserve apart, so that no library merges them.
const PLACEHOLDER: usize = 4096;

/// Registered memory of this rank's own.
struct Chunk {
    handle: Handle,
    pages: Pages,
}

impl Chunk {
    fn new(device: &mut impl Device, len: usize, purpose: Purpose) -> Result<Self> {
        Self::filled(device, len, purpose, |_| {})
    }

    /// `fill` is given the memory before the device knows of it.
    fn filled(
        device: &mut impl Device,
        len: usize,
        purpose: Purpose,
        fill: impl Fn(*mut u8),
    ) -> Result<Self> {
        let pages = Pages::new(len)?;
        fill(pages.base());
        // SAFETY: the chunk owns the pages until it is deregistered.
        let handle = unsafe { device.register(pages.base(), len, purpose) }?;
        Ok(Self { handle, pages })
    }

    fn free<D: Device>(self, device: &mut D) {
        device.deregister(&self.handle);
        // A peer that was given up, or has not heard that we closed, may still write there.
        if !D::REVOKES {
            self.pages.retire();
        }
    }
}

/// Makes a chunk, and gives up as much of the reserve as that takes.
fn with_reserve<D: Device>(
    reserve: &mut Vec<Chunk>,
    device: &mut D,
    make: impl Fn(&mut D) -> Result<Chunk>,
) -> Result<Chunk> {
    loop {
        match make(device) {
            Err(error) => reserve.pop().ok_or(error)?.free(device),
            made => return made,
        }
    }
}

/// Where a region's memory is from.
enum Home {
    Caller,
    Piece(Piece),
    Chunk(Chunk),
}

pub(super) struct Registration {
    pub handle: Handle,
    home: Home,
    /// How many more times its buffer was registered.
    repeats: usize,
    /// It is the caller's memory, and peers have a key with which to write it.
    exposed: bool,
}

impl Registration {
    fn new(handle: Handle, home: Home) -> Self {
        Self {
            handle,
            home,
            repeats: 0,
            exposed: false,
        }
    }
}

/// Every registration of this rank.
#[derive(Default)]
pub(super) struct Locals {
    pub regions: Regions<Registration>,
    /// By address, length and access. A buffer that is in several transfers is registered once.
    buffers: HashMap<(usize, usize, Protection), u64>,
    arena: Arena<Chunk>,
    reserve: Vec<Chunk>,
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

    /// Allocates a table of mailboxes, which needs a registration of its own. `fill` is given the
    /// memory before the device knows of it.
    pub fn allocate_mailboxes(
        &mut self,
        device: &mut impl Device,
        len: usize,
        fill: impl Fn(*mut u8),
    ) -> Result<Region> {
        let chunk = with_reserve(&mut self.reserve, device, |device| {
            Chunk::filled(device, len, Purpose::Mailboxes, &fill)
        })?;
        let (base, handle) = (chunk.pages.base(), chunk.handle);
        let registration = Registration::new(handle, Home::Chunk(chunk));
        self.regions.add(base, len, Origin::Allocated, registration)
    }

    pub fn allocate(&mut self, device: &mut impl Device, len: usize) -> Result<Region> {
        if len == 0 {
            return Err(Error::Invalid("a region cannot be empty".into()));
        }
        let piece = self.arena.allocate(len, |len| {
            with_reserve(&mut self.reserve, device, |device| {
                Chunk::new(device, len, Purpose::Allocation)
            })
        })?;
        let chunk = self.arena.chunk(piece);
        let base = chunk.pages.base().wrapping_add(piece.offset);
        let handle = device.key_at(&chunk.handle, piece.offset);
        let registration = Registration::new(handle, Home::Piece(piece));
        self.regions.add(base, len, Origin::Allocated, registration)
    }

    /// # Safety
    /// The memory must stay valid for `access` until it is released.
    pub unsafe fn register(
        &mut self,
        device: &mut impl Device,
        base: *mut u8,
        len: usize,
        access: Protection,
    ) -> Result<Region> {
        let buffer = (base.addr(), len, access);
        if let Some(&id) = self.buffers.get(&buffer) {
            self.regions[id].backing.repeats += 1;
            return Ok(Region { id, base, len });
        }
        if self.buffers.len() == device.caller_registrations() {
            let text = format!("{} buffers are registered already", self.buffers.len());
            return Err(Error::Exhausted(text));
        }
        check_range(base, len)?;
        while self.reserve.len() < RESERVE {
            self.reserve
                .push(Chunk::new(device, PLACEHOLDER, Purpose::Allocation)?);
        }
        // SAFETY: the caller keeps the memory valid.
        let handle = unsafe { device.register(base, len, Purpose::Caller(access)) }?;
        let registration = Registration::new(handle, Home::Caller);
        let region = (self.regions).add(base, len, Origin::Registered(access), registration)?;
        self.buffers.insert(buffer, region.id);
        Ok(region)
    }

    pub fn release(&mut self, device: &mut impl Device, id: u64) {
        if let Some(local) = self.regions.get_mut(id).filter(|it| it.backing.repeats > 0) {
            local.backing.repeats -= 1;
        } else if let Some(local) = self.regions.remove(id) {
            self.exposed -= usize::from(local.backing.exposed);
            if let Origin::Registered(access) = local.origin {
                self.buffers.remove(&(local.base.addr(), local.len, access));
            }
            match local.backing.home {
                Home::Caller => device.deregister(&local.backing.handle),
                Home::Piece(piece) => self
                    .arena
                    .release(piece)
                    .into_iter()
                    .for_each(|it| it.free(device)),
                Home::Chunk(chunk) => chunk.free(device),
            }
        }
    }

    pub fn release_all(&mut self, device: &mut impl Device) {
        for id in self.regions.iter().map(|(id, _)| id).collect::<Vec<_>>() {
            self.regions[id].backing.repeats = 0;
            self.release(device, id);
        }
        self.reserve.drain(..).for_each(|chunk| chunk.free(device));
    }
}
