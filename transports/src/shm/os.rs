//! The system calls behind shared files, with their failures in the transport's words.

use std::fs::File;
use std::io;

use taglane_sys::memory::{self, Mapping};
use taglane_sys::{file, is_shortage};

use crate::{Error, Result};

/// Names a failed call. Shortages are [`Error::Exhausted`], and `otherwise` makes the rest.
#[cold]
pub fn failure(what: &str, error: &io::Error, otherwise: fn(String) -> Error) -> Error {
    let text = format!("cannot {what}: {error}");
    if is_shortage(error) {
        Error::Exhausted(text)
    } else {
        otherwise(text)
    }
}

/// Names a failure to do something with `len` bytes of shared memory.
pub fn exhausted(verb: &str, len: impl std::fmt::Display) -> impl FnOnce(io::Error) -> Error {
    move |error| {
        Error::Exhausted(format!(
            "cannot {verb} {len} bytes of shared memory: {error}"
        ))
    }
}

/// Lengthens a file without backing it.
pub fn grow(file: &File, len: u64) -> Result<()> {
    file::grow(file, len).map_err(exhausted("make a sparse file for", len))
}

/// Refuses a length that the host cannot back. Trying would call the out-of-memory killer.
pub fn check_available(len: usize) -> Result<()> {
    // Reading the figures takes tens of microseconds, which is nothing beside backing this much.
    match (len >= 16 << 20).then(memory::available).flatten() {
        Some(free) if len > free => Err(Error::Exhausted(format!(
            "{len} bytes of shared memory are needed, but the host has {free} available"
        ))),
        _ => Ok(()),
    }
}

/// Backs a range of a file, so that a shortage is an error now rather than a SIGBUS later.
pub fn back(file: &File, offset: u64, len: usize) -> Result<()> {
    file::back(file, offset, len).map_err(exhausted("reserve", len))
}

/// Maps a range of a file.
pub fn map(file: &File, offset: u64, len: usize) -> Result<Mapping> {
    // Inboxes and lanes take no fault on first use. Larger regions are windows, of which a peer
    // may touch little, so their page tables are left to grow on demand.
    Mapping::shared(file, offset, len, len <= 4 << 20).map_err(exhausted("map", len))
}

/// Maps zeroed memory that nobody else sees.
pub fn map_private(len: usize) -> Result<Mapping> {
    Mapping::private(len).map_err(exhausted("map", len))
}
