//! A rank's one shared file: its layout, its header, and how its owner and its peers open it.
//!
//! ```text
//! offset  written by    (where lines are padded to 128 bytes)
//!      0  owner, once   magic and version, token, rank, wake-up pipe, address of the token page
//!    128  anyone        summary of the doorbell
//!    256  owner, waker  sleeping flag
//!    320  anyone        hint
//!    384  owner         closed flag
//!    448  anyone        how much has been allocated
//!    512  owner, target range of the owner's latest kernel write to a peer
//!    640  owner, peers  permits to write buffers that the owner has lent
//!   1664  peers         bitmaps by slot: doorbells, kernel writes under way, goodbyes (two bits)
//!  pages  each peer     an inbox for each slot, backed when either end connects
//!  pages  owner         the token of the guest in each guest's slot, if the job may have guests
//!  pages  anyone        regions, larger rings and the heap, at offsets that are never reused
//! ```

use std::fs::File;
use std::os::unix::fs::MetadataExt;
use std::sync::Arc;

use taglane_sys::file::{cannot_shrink, check_length, punch};
use taglane_sys::is_shortage;
use taglane_sys::memory::{Mapping, page_size};
use taglane_sys::process::credentials;
use taglane_sys::reserve::Brief;

use super::address::{Locator, MAGIC};
use super::atomic::{AtomicU64, Ordering, fence};
use super::departure::Departure;
use super::doorbell::Doorbell;
use super::os;
use super::process::{Fate, Handle};
use super::views::View;
use super::watch::Watch;
use crate::{Config, Error, Peer, Result};

// Indices of the header's words.
const LINE: usize = taglane_sys::cache::PADDING / 8;
const IDENTITY: usize = 0;
const PIPE_FD: usize = 3;
const PIPE_INODE: usize = 4;
const TOKEN_PAGE: usize = 5;
const SUMMARY: usize = LINE;
const SLEEPING: usize = 2 * LINE;
const HINT: usize = SLEEPING + LINE / 2;
const CLOSED: usize = 3 * LINE;
const ALLOCATED: usize = CLOSED + LINE / 2;
const WRITE_RANGE: usize = 4 * LINE;
const FIRST_PERMIT: usize = 5 * LINE;
const BITMAPS: usize = FIRST_PERMIT + PERMITS;

/// How many buffers a rank can lend for writing at once: one for each rank of a large host.
pub const PERMITS: usize = 128;

/// A peer's bits and inbox are those of its slot. That is its rank, or for a guest one of this many
/// more. They cost only address space, and are several for each core of a large host.
pub const GUEST_SLOTS: u32 = 1024;

/// A ring that ends within this much of a peer's file shares one mapping with its header. That saves
/// a tenth of a connection's time, and costs up to 2 KiB of page tables for what lies between.
const ONE_MAPPING: u64 = 1 << 20;

/// Where things are in the file. It is the same for every rank of a job.
#[derive(Clone, Copy)]
pub struct Layout {
    pub page: usize,
    pub inbox_bytes: usize,
    pub header_bytes: usize,
    /// Where allocations begin.
    pub heap: u64,
    /// How many ranks the job has, and where the tokens of its guests are.
    pub ranks: u32,
    pub guest_tokens: u64,
    bitmap_words: usize,
    inbox_stride: u64,
}

impl Layout {
    pub fn new(config: &Config) -> Result<Self> {
        Self::with_page(config, page_size())
    }

    fn with_page(config: &Config, page: usize) -> Result<Self> {
        let Config {
            rank,
            size,
            inbox_bytes,
            ..
        } = *config;
        let guests = config.job.map_or(0, |_| GUEST_SLOTS as usize);
        let slots = size as usize + guests;
        let bitmap_words = slots.div_ceil(64).next_multiple_of(LINE);
        let header_bytes = ((BITMAPS + 4 * bitmap_words) * 8).next_multiple_of(page);
        let layout = || {
            let inbox_stride = inbox_bytes.checked_next_multiple_of(page)? as u64;
            let guest_tokens = inbox_stride
                .checked_mul(slots as u64)?
                .checked_add(header_bytes as u64)?;
            let heap = guest_tokens.checked_add((8 * guests).next_multiple_of(page) as u64)?;
            Some(Self {
                page,
                inbox_bytes,
                header_bytes,
                heap,
                ranks: size,
                guest_tokens,
                bitmap_words,
                inbox_stride,
            })
        };
        layout()
            .filter(|_| rank < size && inbox_bytes > 0)
            .ok_or_else(|| {
                Error::Unavailable(format!(
                    "there can be no rank {rank} of {size} with inboxes of {inbox_bytes} bytes"
                ))
            })
    }

    /// Checks that a range that a peer names can be an allocation in a file.
    pub fn check_allocation(&self, file: &File, start: u64, len: usize) -> Result<()> {
        let metadata = file.metadata();
        let size =
            (metadata.map_err(|e| os::failure("examine its memory", &e, Error::Failed))?).len();
        self.check_range(start, len, size)
    }

    fn check_range(&self, start: u64, len: usize, size: u64) -> Result<()> {
        let aligned = start.is_multiple_of(self.page as u64);
        if !aligned || start < self.header_bytes as u64 || start.saturating_add(len as u64) > size {
            return Err(Error::Invalid(format!(
                "the key names {len} bytes at {start}, which is no region in a file of {size} bytes"
            )));
        }
        Ok(())
    }

    /// Backs and maps a file's ring for the peer in one slot. Both ends do, in either order; it
    /// never clears what is there.
    pub fn map_ring(&self, file: &File, slot: u32) -> Result<Mapping> {
        os::map(file, self.back_ring(file, slot)?, self.inbox_bytes)
    }

    /// Only backs that ring, and gives its offset.
    pub fn back_ring(&self, file: &File, slot: u32) -> Result<u64> {
        let offset = self.ring_offset(slot);
        os::check_available(self.inbox_bytes)?;
        os::back(file, offset, self.inbox_bytes).map(|()| offset)
    }

    /// Gives back the memory of a ring that nobody writes, so that it is zeroed for its next user.
    pub fn clear_ring(&self, file: &File, slot: u32) {
        punch(file, self.ring_offset(slot), self.inbox_stride as usize);
    }

    fn ring_offset(&self, slot: u32) -> u64 {
        self.header_bytes as u64 + self.inbox_stride * u64::from(slot)
    }
}

/// The mapped header of this rank's file or a peer's.
pub struct Header {
    mapping: Arc<Mapping>,
    bitmap_words: usize,
}

impl Header {
    fn map(file: &File, layout: &Layout) -> Result<Self> {
        os::map(file, 0, layout.header_bytes).map(|mapping| Self::of(Arc::new(mapping), layout))
    }

    fn of(mapping: Arc<Mapping>, layout: &Layout) -> Self {
        Self {
            mapping,
            bitmap_words: layout.bitmap_words,
        }
    }

    /// Lays out an empty file.
    pub fn create(
        file: &File,
        layout: &Layout,
        rank: Peer,
        token: u64,
        pipe: Handle,
        token_page: u64,
    ) -> Result<Self> {
        os::grow(file, layout.heap)?;
        os::back(file, 0, layout.header_bytes)?;
        let this = Self::map(file, layout)?;
        let words = [
            MAGIC,
            token,
            rank.into(),
            pipe.fd.into(),
            pipe.inode,
            token_page,
        ];
        for (index, value) in words.into_iter().enumerate() {
            // Whatever carries the address to a peer publishes these.
            this.word(IDENTITY + index).store(value, Ordering::Relaxed);
        }
        Ok(this)
    }

    /// Maps a peer's header, once sure that the file is the one in its address.
    pub fn attach(file: &File, layout: &Layout, rank: Peer, token: u64) -> Result<Self> {
        Self::attach_by(file, layout, (rank, token), || Self::map(file, layout))
    }

    /// The same, and as [`Layout::map_ring`] for the ring in one slot.
    pub fn attach_with_ring(
        file: &File,
        layout: &Layout,
        (rank, token): (Peer, u64),
        slot: u32,
    ) -> Result<(Self, View)> {
        let end = layout.ring_offset(slot) + layout.inbox_bytes as u64;
        if end > ONE_MAPPING || layout.inbox_bytes > layout.page {
            let header = Self::attach(file, layout, rank, token)?;
            return Ok((header, View::whole(Arc::new(layout.map_ring(file, slot)?))));
        }
        // A fault for a load would map the neighbouring pages too, which are other ranks' rings.
        // This exchange changes nothing, and unlike an addition of zero it is never compiled as a load.
        let fault_in = |word: &AtomicU64| {
            let _ = word.compare_exchange(0, 0, Ordering::Relaxed, Ordering::Relaxed);
        };
        let header = Self::attach_by(file, layout, (rank, token), || {
            let mapping = Mapping::shared(file, 0, end as usize, false);
            let header = Self::of(
                Arc::new(mapping.map_err(os::exhausted("map", end))?),
                layout,
            );
            fault_in(header.word(IDENTITY));
            Ok(header)
        })?;
        let at = layout.back_ring(file, slot)? as usize;
        (header.mapping.words().get(at / 8).into_iter()).for_each(fault_in);
        let ring = View::at(Arc::clone(&header.mapping), at);
        Ok((header, ring))
    }

    fn attach_by(
        file: &File,
        layout: &Layout,
        (rank, token): (Peer, u64),
        map: impl FnOnce() -> Result<Self>,
    ) -> Result<Self> {
        let refuse = |why| Err(Error::Unreachable(format!("its shared memory {why}")));
        let metadata = file.metadata();
        let metadata =
            metadata.map_err(|e| os::failure("examine its memory", &e, Error::Unreachable))?;
        if metadata.uid() != credentials().0 {
            return refuse("belongs to another user");
        }
        if !cannot_shrink(file) || metadata.len() < layout.heap {
            return refuse("is not a sealed file of this job's size");
        }
        let this = map()?;
        let identity = [0, 1, 2].map(|index| this.word(IDENTITY + index).load(Ordering::Relaxed));
        if identity != [MAGIC, token, rank.into()] {
            return refuse("has another token than its address, so it belongs to another job");
        }
        Ok(this)
    }

    fn word(&self, index: usize) -> &AtomicU64 {
        &self.mapping.words()[index]
    }

    pub fn doorbell(&self) -> Doorbell<'_> {
        Doorbell {
            summary: self.word(SUMMARY),
            sleeping: self.word(SLEEPING),
            bitmap: &self.mapping.words()[BITMAPS..][..self.bitmap_words],
        }
    }

    pub fn departure(&self) -> Departure<'_> {
        let words = self.bitmap_words;
        let (writers, goodbyes) =
            self.mapping.words()[BITMAPS + words..][..3 * words].split_at(words);
        Departure {
            closed: self.word(CLOSED),
            goodbyes,
            writers,
        }
    }

    /// Backs `len` new bytes of this header's file, and gives their offset. As offsets are never
    /// reused, a stale key cannot reach a new allocation.
    pub fn allocate(&self, file: &File, layout: &Layout, len: usize) -> Result<u64> {
        os::check_available(len)?;
        let span = len
            .checked_next_multiple_of(layout.page)
            .unwrap_or(usize::MAX);
        let (allocated, count) = (self.word(ALLOCATED), (span / layout.page) as u64);
        let pages = allocated.fetch_add(count, Ordering::Relaxed);
        let offset = pages
            .saturating_mul(layout.page as u64)
            .saturating_add(layout.heap);
        os::back(file, offset, span).inspect_err(|_| {
            punch(file, offset, span);
            // No key names the range, so it is given back unless another has been taken since.
            let end = pages.wrapping_add(count);
            let _ = allocated.compare_exchange(end, pages, Ordering::Relaxed, Ordering::Relaxed);
        })?;
        Ok(offset)
    }

    /// Sets aside whole pages of this rank's own file, and lengthens that without backing them.
    pub fn reserve(file: &File, layout: &Layout, len: usize) -> Result<u64> {
        let header = Self::map(file, layout)?;
        let (allocated, count) = (header.word(ALLOCATED), (len / layout.page) as u64);
        let pages = allocated.fetch_add(count, Ordering::Relaxed);
        let offset = layout.heap + pages * layout.page as u64;
        // Setting the length could race with a peer that lengthens the file further.
        let last = offset + (len - layout.page) as u64;
        // Half of any limit on the file's length is left to what has nothing to fall back on.
        let allowed = check_length(last.saturating_mul(2)).map_err(os::exhausted("reserve", len));
        let lengthened =
            (allowed.and_then(|()| os::back(file, last, layout.page))).inspect_err(|_| {
                let end = pages + count;
                let _ =
                    allocated.compare_exchange(end, pages, Ordering::Relaxed, Ordering::Relaxed);
            });
        lengthened.map(|()| punch(file, last, layout.page))?;
        Ok(offset)
    }

    /// Maps an allocation in this header's file, for a rank that has no descriptor of that.
    pub fn map_allocation(&self, layout: &Layout, offset: u64, len: usize) -> Result<Mapping> {
        let pages = self.word(ALLOCATED).load(Ordering::Relaxed);
        let end = pages
            .saturating_mul(layout.page as u64)
            .saturating_add(layout.heap);
        layout.check_range(offset, len, end)?;
        (self.mapping.map_more(offset as usize, len)).map_err(os::exhausted("map", len))
    }

    pub fn permits(&self) -> &[AtomicU64] {
        &self.mapping.words()[FIRST_PERMIT..BITMAPS]
    }

    pub fn hint(&self) -> &AtomicU64 {
        self.word(HINT)
    }

    pub fn pipe(&self) -> Handle {
        let [fd, inode] = [PIPE_FD, PIPE_INODE].map(|at| self.word(at).load(Ordering::Relaxed));
        Handle {
            fd: fd as u32,
            inode,
        }
    }

    /// Where the owner's process keeps its [`TokenPage`](super::direct::TokenPage).
    pub fn token_page(&self) -> u64 {
        self.word(TOKEN_PAGE).load(Ordering::Relaxed)
    }

    /// Records the target of the owner's next kernel write, for the kernel to read from here.
    pub fn prepare_write(&self, address: u64, len: usize) -> &[AtomicU64; 2] {
        let range = self.mapping.words()[WRITE_RANGE..].first_chunk();
        let range = range.expect("the header has its fixed lines");
        range[0].store(address, Ordering::Relaxed);
        range[1].store(len as u64, Ordering::Relaxed);
        range
    }

    /// Empties the owner's kernel write, unless the kernel has begun it. An owner that is then seen
    /// outside the system call can no longer write, however long it stays stopped.
    pub fn revoke_write(&self) {
        self.word(WRITE_RANGE + 1).store(0, Ordering::Relaxed);
        fence(Ordering::SeqCst);
    }
}

/// Opens a descriptor of a peer's, or gives `None` if the peer no longer has it.
pub fn open(
    locator: &Locator,
    watch: Option<&Watch>,
    handle: Handle,
) -> Result<Option<Brief<File>>> {
    if let Some(file) = watch.and_then(|watch| watch.open(handle)) {
        return Ok(Some(file));
    }
    let process = locator.process;
    let mut thread = process.pid;
    let error = loop {
        match handle.open(thread) {
            Ok(file) => return Ok(Some(file)),
            Err(error) if is_shortage(&error) => break error,
            Err(error) => match process.examine(handle) {
                Fate::Closed | Fate::Dead => return Ok(None),
                Fate::Holds(other) if other != thread => thread = other,
                Fate::Holds(_) => break error,
                Fate::Unknown(error) => break error,
            },
        }
    };
    Err(os::failure(
        &format!("open /proc/{thread}/fd/{}", handle.fd),
        &error,
        |text| {
            Error::Unreachable(format!(
                "{text}; the process is not dumpable, although it was when it joined, or hidepid or a security module hides it"
            ))
        },
    ))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_part_of_the_file_has_whole_pages_of_any_size_to_itself() {
        for page in [4 << 10, 16 << 10, 64 << 10] {
            for (size, inbox_bytes) in [(1, 1), (48, 3584), (3, page + 1), (200_000, 40_000)] {
                let mut config = Config::new(0, size);
                config.inbox_bytes = inbox_bytes;
                let layout = Layout::with_page(&config, page).unwrap();
                let (header, stride) = (layout.header_bytes, layout.inbox_stride as usize);
                assert!(header.is_multiple_of(page) && stride.is_multiple_of(page));
                assert!(64 * layout.bitmap_words >= size as usize);
                assert!(header >= 8 * (BITMAPS + 4 * layout.bitmap_words));
                assert!((inbox_bytes..inbox_bytes + page).contains(&stride));
                assert_eq!(layout.heap as usize, header + size as usize * stride);
            }
        }
    }
}
