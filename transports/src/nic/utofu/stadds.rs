//! The stadds of one VCQ that are in use.
//!
//! A library may answer two registrations at one address with the same stadd, and the header does
//! not say which of them a `utofu_dereg_mem` then ends. So none is undone until all can be.

use std::collections::HashMap;
use std::collections::hash_map::Entry;

use utofu_sys::Stadd;

#[derive(Default)]
struct Count {
    given: usize,
    released: usize,
}

#[derive(Default)]
pub(super) struct Stadds(HashMap<Stadd, Count>);

impl Stadds {
    pub fn add(&mut self, stadd: Stadd) {
        self.0.entry(stadd).or_default().given += 1;
    }

    /// Ends one use, and says how many registrations to undo now.
    pub fn remove(&mut self, stadd: Stadd) -> usize {
        let Entry::Occupied(mut entry) = self.0.entry(stadd) else {
            return 0;
        };
        let count = entry.get_mut();
        count.released += 1;
        match count.released == count.given {
            true => entry.remove().given,
            false => 0,
        }
    }
}
