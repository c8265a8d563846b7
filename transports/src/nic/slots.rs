//! The registered tables that hold a rank's mailboxes, and which slot is whose.
//!
//! ```text
//! sink       one word                      written by doorbells, read by nobody
//! request    one word                      written by ranks that found no slot
//! resigned   one word                      written by ranks that were refused a slot
//! sequel     a status word and a key       written by our CPU: where the next table is
//! dismissed  one word                      written by our CPU: the answer to `resigned`
//! owners     per slot: one word            written by ranks' atomics
//! mailboxes  per slot: state word, note    written by its owner's NIC
//! receipts   per slot: one word            written by our CPU, read by its owner's probes
//! cells      a few notes                   sources of our own greetings
//! ```
//!
//! Once a table is registered, no line of it is written by both a NIC and the CPU.
//!
//! A table with a slot for every rank of the job is *direct*: it is indexed by rank, and has no
//! owner words. In any other, a rank has a few candidate slots and [claims](super::claim) the first
//! that is free. If all are taken it goes on to the next table, which is made when a rank asks for
//! it. Each is four times the last, up to a direct one, so there is room for every rank.
//!
//! No slot is ever given up. So the walk that a rank took can be repeated from the owner words
//! alone, and it ends at that rank's slot, or at a free one if the rank has none yet.
#![allow(unsafe_code)]

use std::sync::atomic::{AtomicU64, Ordering};

use super::device::{Device, KEY_WORDS};
use super::regions::Locals;
use crate::{Config, DriverOption, Error, Peer, Region, Result};

/// The longest line of any device.
const LINE: usize = 256;
/// How many greetings may be in flight at once. More would only speed up an all-to-all start.
pub(super) const CELLS: usize = 32;
/// The slots of the first table, which then takes about 140 KiB.
const FIRST_SLOTS: u32 = 1024;
/// A rank's candidates in one table, each of which costs it a round trip. With eight, a table of a
/// thousand slots is about half full when the first rank finds none.
const CANDIDATES: u32 = 8;
/// An owner word is the stamp, and from this bit up one more than a rank, or zero while it is free.
const OWNER_SHIFT: u32 = 36;

pub(super) const SINK: usize = 0;
pub(super) const REQUEST: usize = 8;
pub(super) const RESIGNED: usize = 16;
pub(super) const SEQUEL: usize = LINE;
pub(super) const SEQUEL_BYTES: usize = 8 * (1 + KEY_WORDS);
pub(super) const DISMISSED: usize = SEQUEL + SEQUEL_BYTES;
/// Beside the stamp in a request: a rank has made it.
pub(super) const ASKED: u64 = 1;
/// Beside the stamp in a sequel's status: its key is there, or it could not be made.
pub(super) const READY: u64 = 1;
pub(super) const REFUSED: u64 = 2;

/// The setting for the size of the first table.
pub(super) const fn option(name: &'static str) -> DriverOption {
    DriverOption {
        name,
        choices: &[],
        help: "How many mailboxes for its peers a rank starts with, from 1. Unset: 1024",
    }
}

/// How many slots the first table has, on a device that has compare-and-swap.
pub(super) fn first_slots(config: &Config, option: &DriverOption) -> Result<u32> {
    let slots = config.option(option).map_or(Ok(FIRST_SLOTS), |text| {
        text.trim().parse().ok().filter(|&n| n > 0).ok_or_else(|| {
            Error::Unavailable(format!("{} is {text:?}, not a count above 0", option.name))
        })
    })?;
    Ok(slots.min(config.size))
}

/// The owner word of a slot that `rank` holds.
pub(super) fn mark(stamp: u64, rank: Peer) -> u64 {
    stamp | (u64::from(rank) + 1) << OWNER_SHIFT
}

/// Where things are in a table.
#[derive(Clone, Copy, Default)]
pub(super) struct Layout {
    pub ranks: u32,
    pub slots: u32,
    /// The longest note, a multiple of 8.
    pub note: usize,
}

impl Layout {
    pub fn is_direct(self) -> bool {
        self.slots == self.ranks
    }

    pub fn next(self) -> Self {
        let slots = self.slots.saturating_mul(4).min(self.ranks);
        Self { slots, ..self }
    }

    /// The slot that a rank tries after so many were taken. The ranks are mixed well, since a
    /// rank's neighbours in a grid are a power of two apart as often as not.
    pub fn candidate(self, rank: Peer, taken: u32) -> Option<u32> {
        let mix = |x: u64| (x ^ x >> 32).wrapping_mul(0x9e37_79b9_7f4a_7c15);
        let seed = u64::from(rank) << 32 | u64::from(self.slots.wrapping_mul(CANDIDATES) | taken);
        let slot = ((mix(mix(mix(seed))) >> 32) * u64::from(self.slots)) >> 32;
        (taken < CANDIDATES.min(self.slots)).then_some(slot as u32)
    }

    pub fn owner(self, slot: u32) -> usize {
        2 * LINE + slot as usize * 8
    }

    pub fn mailbox(self, slot: u32) -> usize {
        let owners = if self.is_direct() { 0 } else { self.slots };
        self.owner(owners).next_multiple_of(LINE) + slot as usize * (8 + self.note)
    }

    pub fn receipt(self, slot: u32) -> usize {
        self.mailbox(self.slots).next_multiple_of(LINE) + slot as usize * 8
    }

    /// Where a note waits to be sent.
    pub fn cell(self, cell: usize) -> usize {
        self.receipt(self.slots).next_multiple_of(LINE) + cell * self.note
    }
}

/// A word of memory that lasts as long as the transport.
pub(super) fn word(region: &Region, offset: usize) -> &AtomicU64 {
    assert!(offset.is_multiple_of(8) && offset < region.len);
    // SAFETY: the word is aligned and inside the region, which is released after its last use.
    unsafe { AtomicU64::from_ptr(region.base.add(offset).cast()) }
}

#[derive(Clone, Copy)]
pub(super) struct Table {
    pub region: Region,
    pub layout: Layout,
}

impl Table {
    fn new(
        locals: &mut Locals,
        device: &mut impl Device,
        layout: Layout,
        stamp: u64,
    ) -> Result<Self> {
        let len = layout.cell(CELLS);
        let region = locals.allocate_mailboxes(device, len, |base| {
            let region = Region { id: 0, base, len };
            let owners = (0..layout.slots).filter(|_| !layout.is_direct());
            let receipts = (0..layout.slots).map(|slot| layout.receipt(slot));
            let owners = owners.map(|slot| layout.owner(slot));
            let mailboxes = (layout.mailbox(0)..layout.mailbox(layout.slots)).step_by(8);
            let head = [REQUEST, RESIGNED, SEQUEL, DISMISSED];
            for offset in owners.chain(mailboxes).chain(receipts).chain(head) {
                word(&region, offset).store(stamp, Ordering::Relaxed);
            }
        })?;
        Ok(Self { region, layout })
    }

    pub fn word(&self, offset: usize) -> &AtomicU64 {
        word(&self.region, offset)
    }

    fn owner(&self, slot: u32) -> u64 {
        self.word(self.layout.owner(slot)).load(Ordering::Acquire)
    }
}

/// A place in one of this rank's tables.
#[derive(Clone, Copy, Default)]
pub(super) struct Slot {
    pub table: usize,
    pub index: u32,
}

/// This rank's tables.
pub(super) struct Slots {
    pub tables: Vec<Table>,
    pub stamp: u64,
    /// The next table could not be made, and is not tried again until this is cleared.
    pub refused: bool,
}

impl Slots {
    pub fn new(
        locals: &mut Locals,
        device: &mut impl Device,
        layout: Layout,
        stamp: u64,
    ) -> Result<Self> {
        Ok(Self {
            tables: vec![Table::new(locals, device, layout, stamp)?],
            stamp,
            refused: false,
        })
    }

    pub fn len(&self) -> usize {
        self.tables.iter().map(|it| it.layout.slots as usize).sum()
    }

    pub fn find(&self, rank: Peer) -> Option<Slot> {
        for (table, it) in self.tables.iter().enumerate() {
            if it.layout.is_direct() {
                return Some(Slot { table, index: rank });
            }
            for index in (0..).map_while(|taken| it.layout.candidate(rank, taken)) {
                match it.owner(index) {
                    free if free == self.stamp => return None,
                    owner if owner == mark(self.stamp, rank) => return Some(Slot { table, index }),
                    _ => {}
                }
            }
        }
        None
    }

    /// Moves on to the next slot, round all tables, and gives the rank that may hold it.
    pub fn visit(&self, slot: &mut Slot) -> Option<Peer> {
        slot.index += 1;
        if slot.index >= self.tables[slot.table].layout.slots {
            (slot.table, slot.index) = ((slot.table + 1) % self.tables.len(), 0);
        }
        let table = &self.tables[slot.table];
        if table.layout.is_direct() {
            return Some(slot.index);
        }
        self.marked(table.owner(slot.index))
    }

    /// The rank whose [`mark`] a word is.
    fn marked(&self, word: u64) -> Option<Peer> {
        let rank = ((word >> OWNER_SHIFT) as Peer).checked_sub(1)?;
        (rank < self.tables[0].layout.ranks && word == mark(self.stamp, rank)).then_some(rank)
    }

    /// The last rank that gave this one up for want of a slot.
    pub fn resigned(&self) -> Option<Peer> {
        self.marked(self.tables[0].word(RESIGNED).load(Ordering::Relaxed))
    }

    /// Shows that rank what `QUIET` in a receipt would.
    pub fn dismiss(&self, rank: Peer) {
        (self.tables[0].word(DISMISSED)).store(mark(self.stamp, rank), Ordering::Release);
    }

    /// Makes the next table if a rank has asked for it.
    #[inline]
    pub fn serve_request(&mut self, locals: &mut Locals, device: &mut impl Device) {
        let last = &self.tables[self.tables.len() - 1];
        let is_asked = || last.word(REQUEST).load(Ordering::Relaxed) == self.stamp | ASKED;
        if !last.layout.is_direct() && !self.refused && is_asked() {
            self.grow(*last, locals, device);
        }
    }

    #[cold]
    fn grow(&mut self, last: Table, locals: &mut Locals, device: &mut impl Device) {
        let made = Table::new(locals, device, last.layout.next(), self.stamp);
        self.refused = made.is_err();
        if let Ok(table) = made {
            let key = &locals.regions[table.region.id].backing.handle;
            for (offset, &value) in (SEQUEL + 8..).step_by(8).zip(key) {
                last.word(offset).store(value, Ordering::Relaxed);
            }
            self.tables.push(table);
        }
        let status = if self.refused { REFUSED } else { READY };
        // A rank reads the key only after it has read this.
        (last.word(SEQUEL)).store(self.stamp | status, Ordering::Release);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_neighbours_in_a_grid_fit_in_the_first_table_whatever_their_stride() {
        let layout = Layout {
            ranks: 1 << 24,
            slots: FIRST_SLOTS,
            note: 8,
        };
        for stride in (0..16).map(|bit| 1 << bit).chain([3, 48, 100, 1000]) {
            let mut taken = vec![false; FIRST_SLOTS as usize];
            for rank in (0..200).map(|n| 5 + n * stride) {
                let mut slots = (0..).map_while(|tried| layout.candidate(rank, tried));
                let claimed = slots.any(|slot| !std::mem::replace(&mut taken[slot as usize], true));
                assert!(claimed, "rank {rank} with a stride of {stride}");
            }
        }
    }
}
