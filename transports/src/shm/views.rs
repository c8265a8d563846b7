//! Mappings of regions. Small regions share them, since a process may have only so many.
//!
//! A file is cut into chunks, and a region that lies within one is seen through a mapping of the
//! whole chunk. The owner and its importers do this alike, so a key need not say so.

use std::collections::HashMap;
use std::fs::File;
use std::io;
use std::ptr::NonNull;
use std::sync::atomic::Ordering;
use std::sync::{Arc, Weak};

use taglane_sys::memory::{Mapping, check_room_for_mapping, page_size};

use super::os;
use crate::{Peer, Result};

/// A chunk holds the regions of some 250 short lanes. It costs only address space, and at this size
/// at most two pages of page tables.
const CHUNK: usize = 2 << 20;

/// A region's bytes in this process.
#[derive(Clone)]
pub struct View {
    mapping: Arc<Mapping>,
    offset: usize,
}

impl View {
    pub fn whole(mapping: Arc<Mapping>) -> Self {
        Self { mapping, offset: 0 }
    }

    pub fn at(mapping: Arc<Mapping>, offset: usize) -> Self {
        Self { mapping, offset }
    }

    /// Puts another mapping in the place of one that only this view has.
    pub fn replace(&mut self, other: Mapping) -> io::Result<()> {
        let mapping = Arc::get_mut(&mut self.mapping);
        mapping.ok_or(io::ErrorKind::ResourceBusy)?.replace(other)
    }

    #[inline]
    pub fn base(&self) -> NonNull<u8> {
        (self.mapping.base()).map_addr(|base| base.saturating_add(self.offset))
    }
}

/// The chunks that are mapped, by the rank that owns the file and their offset in it.
#[derive(Default)]
pub struct Views(HashMap<(Peer, u64), Weak<Mapping>>);

impl Views {
    /// Maps a page-aligned range that lies inside `owner`'s file.
    pub fn map(&mut self, owner: Peer, file: &File, start: u64, len: usize) -> Result<View> {
        let check_room = || check_room_for_mapping().map_err(os::exhausted("map", len));
        self.map_if(check_room, (owner, file), start, len)
    }

    /// The same, where `check_room` is asked before each new mapping.
    pub fn map_if(
        &mut self,
        check_room: impl Fn() -> Result<()>,
        (owner, file): (Peer, &File),
        start: u64,
        len: usize,
    ) -> Result<View> {
        let offset = (start % CHUNK as u64) as usize;
        if len > CHUNK - offset {
            check_room()?;
            return Ok(View::whole(Arc::new(os::map(file, start, len)?)));
        }
        let chunk = start - offset as u64;
        let mapping = match self.0.get(&(owner, chunk)).and_then(Weak::upgrade) {
            Some(mapping) => mapping,
            None => {
                check_room()?;
                // A chunk may reach past the file's end. No region lies there, so nothing faults.
                let mapping = Mapping::shared(file, chunk, CHUNK, false);
                let mapping = Arc::new(mapping.map_err(os::exhausted("map", len))?);
                if self.0.len() == self.0.capacity() {
                    self.0.retain(|_, chunk| chunk.strong_count() > 0);
                    self.0.reserve(self.0.len());
                }
                self.0.insert((owner, chunk), Arc::downgrade(&mapping));
                mapping
            }
        };
        // Take the page faults now, and not in the first messages.
        for at in (offset..offset + len).step_by(page_size()) {
            std::hint::black_box(mapping.words()[at / 8].load(Ordering::Relaxed));
        }
        Ok(View { mapping, offset })
    }
}
