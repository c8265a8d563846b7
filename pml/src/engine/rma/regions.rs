//! Local memory that devices can reach, kept for as long as anything uses it.
#![allow(unsafe_code)]

use taglane_transports::{Peer, Protection, Region};

use super::state::{Registrations, Rma};
use super::types::MemoryRegion;
use crate::error::Result;

impl Rma<'_> {
    /// Allocates zeroed memory, aligned to 256 bytes, on the transport of one of `users`. A mapped
    /// one is preferred, since the others can register its memory but it cannot map theirs.
    pub fn allocate_region(
        &mut self,
        users: impl IntoIterator<Item = Peer>,
        len: usize,
    ) -> Result<MemoryRegion> {
        let peers = &mut self.parts.peers;
        let (mut home, mut user) = (0, peers.rank());
        for peer in users {
            peers.connect(peer)?;
            let device = peers.link(peer).device();
            if home == 0 || device != 0 && peers.device(peer).capabilities().mapped {
                (home, user) = (device, peer);
            }
        }
        let device = peers.device_at(home);
        let allocation = device.transport().allocate(len.max(1));
        let allocation = allocation.map_err(|cause| device.error(user, cause))?;
        Ok(self.add_region(allocation.base, len, vec![(home, allocation)]))
    }

    /// Makes a region of the caller's memory. Each device registers it on first use.
    ///
    /// # Safety
    /// The memory must stay valid for reads and writes until the region or the engine has ended.
    pub unsafe fn adopt_region(&mut self, base: *mut u8, len: usize) -> MemoryRegion {
        self.add_region(base, len, Vec::new())
    }

    fn add_region(
        &mut self,
        base: *mut u8,
        len: usize,
        by_device: Vec<(usize, Region)>,
    ) -> MemoryRegion {
        let (foreign, address, users, cookie) = (by_device.is_empty(), base.addr(), 1, None);
        let index = (self.state.regions).insert(Registrations {
            by_device,
            address,
            len,
            users,
            cookie,
        });
        MemoryRegion {
            index,
            base,
            len,
            foreign,
        }
    }

    /// A region's registration on a peer's device. With `None` its accesses must be emulated.
    pub(super) fn registration(&mut self, region: MemoryRegion, peer: Peer) -> Option<Region> {
        let device = self.parts.peers.link(peer).device();
        self.registration_on(region, device)
    }

    pub(super) fn registration_on(
        &mut self,
        region: MemoryRegion,
        device: usize,
    ) -> Option<Region> {
        let Registrations {
            by_device: known,
            len,
            ..
        } = &mut self.state.regions[region.index];
        if let Some(&(_, registration)) = known.iter().find(|&&(on, _)| on == device) {
            return Some(registration);
        }
        let transport = (*len != 0).then(|| self.parts.peers.device_at(device).transport())?;
        // SAFETY: the memory is valid until the region ends, which releases this first.
        let made = unsafe { transport.register(region.base, *len, Protection::ReadWrite) };
        made.inspect(|&made| known.push((device, made))).ok()
    }

    pub(super) fn hold_region(&mut self, region: MemoryRegion) {
        self.state.regions[region.index].users += 1;
    }

    /// Whether anything but its owner may still touch a region.
    pub fn is_region_shared(&self, region: MemoryRegion) -> bool {
        self.state.regions[region.index].users > 1
    }

    /// Has `cookie` queued as a completion when a region ends.
    pub fn notify_region_end(&mut self, region: MemoryRegion, cookie: u64) {
        self.state.regions[region.index].cookie = Some(cookie);
    }

    /// Gives up one use of a region. It ends with the last.
    pub fn drop_region(&mut self, region: MemoryRegion) {
        self.state.regions[region.index].users -= 1;
        if self.state.regions[region.index].users > 0 {
            return;
        }
        let ended = self.state.regions.remove(region.index);
        for (device, registration) in ended.by_device.into_iter().rev() {
            let transport = self.parts.peers.device_at(device).transport();
            // SAFETY: it is live. A local access holds its region until it has ended, and a channel
            // until its peer has promised to leave the region alone, or is gone.
            unsafe { transport.release(registration) };
        }
        if let Some(cookie) = ended.cookie {
            self.parts.requests.push_completion(cookie);
        }
    }
}
