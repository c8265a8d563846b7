//! Gives a forked child its own copy of shared mappings that hold the program's data.
//!
//! The kernel leaves a shared mapping shared. So the pages that are in use are copied before the
//! fork, and the child puts the copy in the mapping's place.
#![allow(unsafe_code)]

use std::fs::File;
use std::io::{self, Write};
use std::os::fd::AsRawFd;
use std::os::unix::fs::FileExt;
use std::sync::Arc;

use rustix::fs::{SeekFrom, seek};
use slab::Slab;

use crate::Errno;
use crate::memory::{self, Mapping};

/// So much is copied between two looks at the available memory, each of which costs far less.
const PIECE: usize = 8 << 20;

/// A shared mapping of a range of a sparse file.
struct Mapped {
    file: Arc<File>,
    offset: u64,
    address: usize,
    len: usize,
    /// False in a child, whose own children need no help.
    is_shared: bool,
    /// For the child of the fork that is under way.
    copy: Option<Mapping>,
}

/// The mappings that a child must not share.
pub(crate) struct Snapshots(Slab<Mapped>);

impl Snapshots {
    pub const fn new() -> Self {
        Self(Slab::new())
    }

    pub fn add(&mut self, mapping: &Mapping, file: Arc<File>, offset: u64) -> usize {
        self.0.insert(Mapped {
            file,
            offset,
            address: mapping.base().as_ptr().expose_provenance(),
            len: mapping.len(),
            is_shared: true,
            copy: None,
        })
    }

    pub fn remove(&mut self, key: usize) {
        self.0.remove(key);
    }

    fn shared(&mut self) -> impl Iterator<Item = &mut Mapped> {
        let all = self.0.iter_mut().map(|(_, mapped)| mapped);
        all.filter(|mapped| mapped.is_shared)
    }

    /// Copies them before a fork. Other ranks may be doing the same, so it looks at the available
    /// memory as it goes, and gives up when half of that has gone.
    pub fn take(&mut self) {
        let (mut floor, mut unchecked) = (None, PIECE);
        let mut may_copy = |len: usize| {
            unchecked += len;
            unchecked < PIECE || {
                unchecked = 0;
                memory::available().is_none_or(|free| free >= *floor.get_or_insert(free / 2))
            }
        };
        let copied = self.shared().try_for_each(|mapped| {
            mapped.copy = Some(mapped.copy_aside(&mut may_copy)?);
            io::Result::Ok(())
        });
        if let Err(error) = copied {
            self.discard();
            let _ = writeln!(
                io::stderr(),
                "taglane: a forked child gets no copy of its parent's shared allocations ({error}), \
                 so it sees the parent's later writes to them"
            );
        }
    }

    /// In the parent, after the fork.
    pub fn discard(&mut self) {
        self.shared().for_each(|mapped| mapped.copy = None);
    }

    /// In the child. It makes only system calls.
    pub fn install(&mut self) {
        self.shared().for_each(Mapped::make_private);
    }
}

impl Mapped {
    /// Gives the start in the mapping and the length of each run that has pages.
    fn for_each_used(
        &self,
        mut visit: impl FnMut(usize, usize) -> io::Result<()>,
    ) -> io::Result<()> {
        let (mut at, end) = (self.offset, self.offset + self.len as u64);
        while at < end {
            let start = match seek(&*self.file, SeekFrom::Data(at)) {
                Ok(start) if start < end => start,
                Ok(_) | Err(Errno::NXIO) => break,
                Err(errno) => return Err(errno.into()),
            };
            at = seek(&*self.file, SeekFrom::Hole(start))?.min(end);
            visit((start - self.offset) as usize, (at - start) as usize)?;
        }
        Ok(())
    }

    fn copy_aside(&self, may_copy: &mut impl FnMut(usize) -> bool) -> io::Result<Mapping> {
        let copy = Mapping::private(self.len)?;
        self.for_each_used(|at, len| {
            // SAFETY: the run lies inside the new mapping, which nothing else uses.
            let to = unsafe { std::slice::from_raw_parts_mut(copy.base().as_ptr().add(at), len) };
            let mut pieces = to.chunks_mut(PIECE).zip((at..).step_by(PIECE));
            pieces.try_for_each(|(piece, at)| match may_copy(piece.len()) {
                true => self.file.read_exact_at(piece, self.offset + at as u64),
                false => Err(io::ErrorKind::OutOfMemory.into()),
            })
        })?;
        Ok(copy)
    }

    /// With no copy the file is mapped privately. The child's writes then stay its own, but a page
    /// that it has not written follows the parent's.
    fn make_private(&mut self) {
        self.is_shared = false;
        let address = std::ptr::with_exposed_provenance_mut(self.address);
        // SAFETY: the range is a live mapping, and the one that takes its place has its bytes.
        unsafe {
            if (self.copy.take()).is_none_or(|copy| copy.move_to(address).is_err()) {
                let access = libc::PROT_READ | libc::PROT_WRITE;
                let flags = libc::MAP_PRIVATE | libc::MAP_FIXED | libc::MAP_NORESERVE;
                let (file, offset) = (self.file.as_raw_fd(), self.offset as libc::off_t);
                libc::mmap(address, self.len, access, flags, file, offset);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::Ordering::Relaxed;

    use super::*;

    #[test]
    fn with_a_copy_or_without_no_write_reaches_the_file() {
        const LEN: usize = 1 << 20;
        for is_copied in [true, false] {
            let file = Arc::new(crate::file::in_memory().unwrap());
            file.set_len(3 * LEN as u64).unwrap();
            let [parent, child] = [(); 2].map(|()| Mapping::shared(&file, LEN as u64, LEN, false));
            let (parent, child) = (parent.unwrap(), child.unwrap());
            let (old, new, last) = (parent.words(), child.words(), LEN / 8 - 1);
            old[0].store(1, Relaxed);
            old[last].store(2, Relaxed);
            let mut snapshots = Snapshots::new();
            snapshots.add(&child, file, LEN as u64);
            if is_copied {
                snapshots.take();
            }
            snapshots.install();
            assert_eq!(new[0].swap(3, Relaxed), 1);
            assert_eq!(old[0].load(Relaxed), 1);
            old[last].store(4, Relaxed);
            assert_eq!(new[last].load(Relaxed), if is_copied { 2 } else { 4 });
        }
    }
}
