//! A distributed hash table that counts keys. Any rank inserts and looks up by itself, with atomics,
//! and the owner of a slot takes no part. The result is checked against a serial count.
//!
//! `cargo build --example hash_table && cargo run -- run -n 4 -- target/debug/examples/hash_table`

use std::collections::HashMap;

use taglane::{Atomic, Communicator, Result, Target, Window, Worker};

/// The key of a free slot.
const FREE: u64 = 0;

/// Slots of a key and a count, spread over all ranks and probed in turn.
struct Table {
    window: Window<u64>,
    slots_per_rank: u64,
    slots: u64,
}

impl Table {
    fn new(world: &Communicator, slots_per_rank: u64) -> Result<Self> {
        Ok(Self {
            window: world.allocate_window(2 * slots_per_rank as usize)?,
            slots_per_rank,
            slots: slots_per_rank * u64::from(world.size()),
        })
    }

    /// The slots that may hold a key, each as its rank and offset.
    fn probes(&self, key: u64) -> impl Iterator<Item = (u32, usize)> {
        let slots = (0..self.slots).map(move |step| (mix(key) % self.slots + step) % self.slots);
        slots.map(|slot| {
            let (rank, index) = (slot / self.slots_per_rank, slot % self.slots_per_rank);
            (rank as u32, 2 * index as usize)
        })
    }

    /// Counts a key once more. Says whether there was room.
    fn insert(&self, key: u64) -> Result<bool> {
        for (rank, offset) in self.probes(key) {
            let slot = Target::new(rank, offset);
            let found = (self.window).fetch_and_op(Atomic::CompareSwap(FREE), key, slot)?;
            if found == FREE || found == key {
                let count = Target::new(rank, offset + 1);
                return (self.window.accumulate(Atomic::Add, &[1], count)).map(|()| true);
            }
        }
        Ok(false)
    }

    fn count(&self, key: u64) -> Result<u64> {
        for (rank, offset) in self.probes(key) {
            let mut slot = [0; 2];
            (self.window).get_accumulate(Atomic::Read, &mut slot, Target::new(rank, offset))?;
            match slot {
                [FREE, _] => break,
                [found, count] if found == key => return Ok(count),
                _ => {}
            }
        }
        Ok(0)
    }
}

fn mix(number: u64) -> u64 {
    let product = number.wrapping_mul(0x9e37_79b9_7f4a_7c15);
    (product ^ product >> 31).wrapping_mul(0xbf58_476d_1ce4_e5b9) >> 16
}

/// Has each rank insert `inserts` keys, many of which the others insert too, and then look up its
/// share of all possible keys. Gives how many different ones the table holds.
pub fn count_keys(world: &Communicator, inserts: u64) -> Result<usize> {
    let (rank, size) = (u64::from(world.rank()), u64::from(world.size()));
    let possible = inserts * size / 2;
    let key = |number: u64| 1 + mix(number) % possible;
    let table = Table::new(world, inserts)?;
    for number in rank * inserts..(rank + 1) * inserts {
        assert!(table.insert(key(number))?, "the table is full");
    }
    table.window.fence()?;

    let mut expected = HashMap::new();
    (0..inserts * size).for_each(|number| *expected.entry(key(number)).or_insert(0) += 1);
    for key in (1 + rank..=possible).step_by(size as usize) {
        let count = expected.get(&key).copied().unwrap_or(0);
        assert_eq!(table.count(key)?, count, "the count of key {key}");
    }
    table.window.close()?;
    Ok(expected.len())
}

fn main() -> Result<()> {
    let worker = Worker::from_env()?;
    let keys = count_keys(worker.world(), 20_000)?;
    if worker.world().rank() == 0 {
        println!("{keys} keys have the counts that a serial table gives");
    }
    worker.close()
}
