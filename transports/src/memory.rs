//! Handles to memory that a device can reach, and plain pages to put behind them.
#![allow(unsafe_code)]

use std::ptr::NonNull;

use taglane_sys::memory::{Mapping, check_room_for_mapping};

use crate::{Error, Result};

/// Local memory that a transport allocated or registered. Copying the handle copies no memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Region {
    /// The transport's own name for it.
    pub id: u64,
    /// Its first byte.
    pub base: *mut u8,
    /// Its length in bytes, exactly as asked for.
    pub len: usize,
}

/// A peer's region, imported from its key.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Remote {
    /// The transport's own name for it.
    pub id: u64,
    /// Its length in bytes.
    pub len: usize,
    /// Where it is mapped in this process, if it is. The mapping stays valid until
    /// [`Transport::forget`](crate::Transport::forget), even if the peer frees the region or
    /// dies, and plain stores with release order do what a put does.
    pub mapped: Option<NonNull<u8>>,
}

// SAFETY: a handle only names memory; every use of its pointer is an unsafe act of its own.
unsafe impl Send for Region {}
// SAFETY: as for `Region`.
unsafe impl Send for Remote {}

/// Checks that a range lies inside a region of `size` bytes.
pub(crate) fn check_range(which: &str, offset: usize, len: usize, size: usize) -> Result<()> {
    match offset.checked_add(len) {
        Some(end) if end <= size => Ok(()),
        _ => Err(Error::Invalid(format!(
            "{which} range of {len} bytes at {offset} is outside its region of {size} bytes"
        ))),
    }
}

/// What may be done to registered memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Protection {
    /// The source of local puts and of peers' gets. The pages may be read-only.
    Read,
    /// Any use.
    ReadWrite,
}

/// Zeroed, page-aligned private memory, unmapped on drop.
#[derive(Debug)]
pub struct Pages(Mapping);

impl Pages {
    /// Maps at least `len` bytes.
    pub fn new(len: usize) -> Result<Self> {
        let mapping = check_room_for_mapping().and_then(|()| Mapping::private(len.max(1)));
        let failed = |error| Error::Exhausted(format!("cannot map {len} bytes: {error}"));
        mapping.map(Self).map_err(failed)
    }

    /// The first byte.
    pub fn base(&self) -> *mut u8 {
        self.0.base().as_ptr()
    }

    /// Frees the memory, but not its addresses, to which a device may still write.
    pub(crate) fn retire(self) {
        self.0.retire();
    }
}
