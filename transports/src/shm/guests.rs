//! The slots of guests, which are processes of other jobs.
//!
//! A rank gives each guest on its host a free slot, and writes the guest's token there. The guest
//! finds its slot by that. A slot is given out again only after its guest has recorded its goodbye,
//! which is the last thing that it writes, or has lost its file.

use std::fs::File;
use std::os::unix::fs::FileExt;

use slab::Slab;

use super::address::Address;
use super::os;
use super::segment::{GUEST_SLOTS, Layout};
use crate::{Config, Error, Peer, Result};

/// What a rank knows of a guest besides what it knows of any peer.
pub struct Guest {
    /// Its rank in its own job, and the layout of its file.
    pub rank: Peer,
    pub layout: Layout,
    /// Its slot in this rank's file, and this rank's in its file once that has been looked up.
    pub slot: u32,
    pub our_slot: Option<u32>,
    /// This rank has recorded its goodbye there, after which that slot may be another's.
    pub is_told: bool,
}

impl Guest {
    /// Looks up this rank's slot in the guest's file. It has none until the guest has reached it.
    pub fn find_our_slot(&mut self, file: &File, own_token: u64) -> Option<u32> {
        if self.our_slot.is_none() {
            let mut tokens = [[0; 8]; GUEST_SLOTS as usize];
            (file.read_exact_at(tokens.as_flattened_mut(), self.layout.guest_tokens)).ok()?;
            let index = tokens.iter().position(|&it| it == own_token.to_ne_bytes());
            self.our_slot = index.map(|index| self.layout.ranks + index as u32);
        }
        self.our_slot
    }
}

/// The guest in each slot that is in use.
#[derive(Default)]
pub struct GuestSlots(Slab<Peer>);

impl GuestSlots {
    /// Gives a guest a slot in this rank's file.
    pub fn assign(
        &mut self,
        (file, own): (&File, &Layout),
        peer: Peer,
        address: &Address,
    ) -> Result<Guest> {
        let mut config = Config::new(address.rank, address.job_size());
        (config.job, config.inbox_bytes) = (Some(0), own.inbox_bytes);
        let (layout, index) = (Layout::new(&config)?, self.0.vacant_key());
        if index == GUEST_SLOTS as usize {
            return Err(Error::Exhausted(format!(
                "this rank already knows {GUEST_SLOTS} live processes of other jobs on its host"
            )));
        }
        write_token(file, own, index, address.locator.token)?;
        Ok(Guest {
            rank: address.rank,
            layout,
            slot: own.ranks + self.0.insert(peer) as u32,
            our_slot: None,
            is_told: false,
        })
    }

    /// Frees the slot of a guest that writes no more.
    pub fn free(&mut self, (file, own): (&File, &Layout), guest: &Guest) {
        let index = (guest.slot - own.ranks) as usize;
        // The page is backed already, so this cannot fail.
        let _ = write_token(file, own, index, 0);
        own.clear_ring(file, guest.slot);
        self.0.remove(index);
    }

    /// The peer in any slot of a file with this layout.
    #[inline]
    pub fn peer_in(&self, own: &Layout, slot: u32) -> Option<Peer> {
        match slot.checked_sub(own.ranks) {
            None => Some(slot),
            Some(index) => self.0.get(index as usize).copied(),
        }
    }
}

fn write_token(file: &File, own: &Layout, index: usize, token: u64) -> Result<()> {
    let written = file.write_all_at(&token.to_ne_bytes(), own.guest_tokens + 8 * index as u64);
    written.map_err(os::exhausted("reserve", own.page))
}
