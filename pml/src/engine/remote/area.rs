//! Local memory that devices can reach, kept for as long as anything uses it.
#![allow(unsafe_code)]

use std::collections::HashSet;
use std::ops::Range;

use taglane_transports::{Peer, Protection, Region};

use crate::Result;
use crate::engine::Engine;

/// The name of an area, and where it is. It is good until [`Engine::drop_area`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Area {
    index: usize,
    pub base: *mut u8,
    pub len: usize,
    /// Whether the memory is the caller's, and not a transport's.
    pub foreign: bool,
}

// SAFETY: it only names memory; every use of its pointer is an unsafe act of its own.
unsafe impl Send for Area {}

pub(super) struct Entry {
    /// By device. An allocation comes first, and the rest are registrations.
    regions: Vec<(usize, Region)>,
    /// The address of its first byte.
    address: usize,
    /// Its owner, the bonds that show it, and the accesses that read it.
    users: usize,
    /// Queued as a notification when the area ends.
    cookie: Option<u64>,
}

impl Engine {
    /// Allocates zeroed memory, aligned to 256 bytes, on the transport of one of `peers`. A mapped
    /// one is preferred, since the others can register its memory but it cannot map theirs.
    pub(crate) fn allocate_area(
        &mut self,
        peers: impl IntoIterator<Item = Peer>,
        len: usize,
    ) -> Result<Area> {
        let (mut home, mut user) = (0, self.rank);
        for peer in peers {
            self.connect(peer)?;
            let device = self.link(peer).device;
            if home == 0 || device != 0 && self.devices[device].capabilities.mapped {
                (home, user) = (device, peer);
            }
        }
        let device = &mut self.devices[home];
        let region = device.transport.allocate(len.max(1));
        let region = region.map_err(|cause| device.error(user, cause))?;
        Ok(self.add_area(region.base, len, vec![(home, region)]))
    }

    /// Makes an area of the caller's memory. Each device registers it on first use.
    ///
    /// # Safety
    /// The memory must stay valid for reads and writes until the area or the engine has ended.
    pub(crate) unsafe fn adopt_area(&mut self, base: *mut u8, len: usize) -> Area {
        self.add_area(base, len, Vec::new())
    }

    fn add_area(&mut self, base: *mut u8, len: usize, regions: Vec<(usize, Region)>) -> Area {
        let foreign = regions.is_empty();
        let index = self.memories.areas.insert(Entry {
            regions,
            address: base.addr(),
            users: 1,
            cookie: None,
        });
        Area {
            index,
            base,
            len,
            foreign,
        }
    }

    /// An area's region on a peer's device. With `None` its bytes must be carried instead.
    pub(crate) fn area_region(&mut self, area: Area, peer: Peer) -> Option<Region> {
        let device = self.link(peer).device;
        let regions = &mut self.memories.areas[area.index].regions;
        if let Some(&(_, region)) = regions.iter().find(|&&(on, _)| on == device) {
            return Some(region);
        }
        if area.len == 0 {
            return None;
        }
        let transport = &mut self.devices[device].transport;
        // SAFETY: the memory is valid until the area ends, which releases this region first.
        let region =
            unsafe { transport.register(area.base, area.len, Protection::ReadWrite) }.ok()?;
        regions.push((device, region));
        Some(region)
    }

    /// Whether closing could touch memory that starts in a range: that of a lane, halo plan or
    /// window, or the buffer of a transfer. It never touches that of a receive that is only posted.
    pub(crate) fn uses_memory_in(&self, range: &Range<usize>) -> bool {
        let posted: HashSet<u64> = self.posted.iter().map(|(_, id)| id.bits()).collect();
        let requests = (self.requests.iter())
            .filter(|&(id, _)| self.is_active(id) && !posted.contains(&id.bits()))
            .map(|(_, request)| request.buffer);
        let accesses = (self.links.iter().flatten()).flat_map(|link| &link.remote.accesses);
        let buffers = requests.chain(accesses.map(|entry| entry.access.buffer));
        let areas = self.memories.areas.iter().map(|(_, area)| area.address);
        let mut starts = areas.chain(buffers.map(|buffer| buffer.address()));
        !self.is_forked() && starts.any(|start| range.contains(&start))
    }

    pub(super) fn hold_area(&mut self, area: Area) {
        self.memories.areas[area.index].users += 1;
    }

    /// Whether anything but its owner may still touch an area.
    pub(crate) fn is_area_shared(&self, area: Area) -> bool {
        self.memories.areas[area.index].users > 1
    }

    /// Has `cookie` queued as a notification when an area ends.
    pub(crate) fn watch_area(&mut self, area: Area, cookie: u64) {
        self.memories.areas[area.index].cookie = Some(cookie);
    }

    /// Gives up one use of an area. It ends with the last.
    pub(crate) fn drop_area(&mut self, area: Area) {
        let entry = &mut self.memories.areas[area.index];
        entry.users -= 1;
        if entry.users > 0 {
            return;
        }
        let entry = self.memories.areas.remove(area.index);
        for (device, region) in entry.regions.into_iter().rev() {
            // SAFETY: the region is live. A local access holds the area until it has ended, and a
            // bond until its peer has promised to leave the area alone, or is gone.
            unsafe { self.devices[device].transport.release(region) };
        }
        self.notices
            .extend(entry.cookie.map(crate::engine::Notice::bare));
    }
}
