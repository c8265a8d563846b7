//! Mappings, and how many more the kernel and the host can bear.
#![allow(unsafe_code)]

use std::fs::File;
use std::io::{self, BufRead, BufReader, Read};
use std::mem::ManuallyDrop;
use std::ptr::{self, NonNull};
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering::Relaxed};

use rustix::mm::{self, Advice, MapFlags, MprotectFlags, MremapFlags, ProtFlags};
pub use rustix::param::page_size;

use crate::reserve;

const READ_WRITE: ProtFlags = ProtFlags::READ.union(ProtFlags::WRITE);

/// How many values of [`Mapping`] this process has.
static LIVE: AtomicUsize = AtomicUsize::new(0);

/// Page-aligned memory that can be read and written, unmapped on drop.
#[derive(Debug)]
pub struct Mapping {
    base: NonNull<u8>,
    len: usize,
}

// SAFETY: the mapping belongs to this value alone and is tied to no thread.
unsafe impl Send for Mapping {}
// SAFETY: a shared reference gives only a pointer and atomics.
unsafe impl Sync for Mapping {}

impl Mapping {
    /// Maps a range of a file. With `populate`, its first use takes no fault.
    pub fn shared(file: &File, offset: u64, len: usize, populate: bool) -> io::Result<Self> {
        let mut flags = MapFlags::SHARED;
        flags.set(MapFlags::POPULATE, populate);
        // SAFETY: a new mapping at an address of the kernel's choice replaces nothing.
        let base = unsafe { mm::mmap(ptr::null_mut(), len, READ_WRITE, flags, file, offset) }?;
        Self::count(base.cast(), len)
    }

    /// Maps zeroed memory that no other process sees.
    pub fn private(len: usize) -> io::Result<Self> {
        let flags = MapFlags::PRIVATE;
        // SAFETY: a new mapping at an address of the kernel's choice replaces nothing.
        let base = unsafe { mm::mmap_anonymous(ptr::null_mut(), len, READ_WRITE, flags) }?;
        Self::count(base.cast(), len)
    }

    fn count(base: *mut u8, len: usize) -> io::Result<Self> {
        let base = NonNull::new(base).ok_or(io::ErrorKind::OutOfMemory)?;
        LIVE.fetch_add(1, Relaxed);
        Ok(Self { base, len })
    }

    /// Has a forked child find a private mapping zeroed, on kernels that can.
    pub fn wipe_on_fork(&self) {
        // SAFETY: the range is this mapping, and the advice changes nothing in this process.
        let _ = unsafe { mm::madvise(self.as_void(), self.len, Advice::LinuxWipeOnFork) };
    }

    /// Frees the pages of a private mapping, and keeps its addresses from ever being used again.
    pub fn retire(self) {
        // SAFETY: the range is this mapping, which nothing borrows any more.
        let _ = unsafe { mm::madvise(self.as_void(), self.len, Advice::LinuxDontNeed) };
        std::mem::forget(self);
    }

    /// Maps another range of the file that this maps from its start, with no descriptor.
    pub fn map_more(&self, offset: usize, len: usize) -> io::Result<Self> {
        let end = offset.checked_add(len).ok_or(io::ErrorKind::OutOfMemory)?;
        // SAFETY: with an old length of zero the kernel makes a new mapping of the same file, and
        // the part that is cut off it has been lent to nobody.
        unsafe {
            let whole = mm::mremap(self.as_void(), 0, end, MremapFlags::MAYMOVE)?;
            let _ = mm::munmap(whole, offset);
            Self::count(whole.cast::<u8>().add(offset), len)
        }
    }

    /// Unmaps a shared mapping, and gives its memory back. Other mappings of it read as zeros.
    pub fn discard(self) {
        // SAFETY: the range is this mapping. If it fails, the memory goes back with the file instead.
        let _ = unsafe { mm::madvise(self.as_void(), self.len, Advice::LinuxRemove) };
    }

    /// Puts another mapping of the same length in this one's place, so that pointers into this
    /// one lead to the other's memory. To them it is as if a peer had written every byte.
    pub fn replace(&mut self, other: Self) -> io::Result<()> {
        assert_eq!(self.len, other.len);
        // SAFETY: the range is this whole mapping, which is borrowed by nothing else.
        unsafe { other.move_to(self.as_void()) }
    }

    /// Moves it to an address, and leaves it to whoever unmaps that.
    ///
    /// # Safety
    /// The range there must be a mapping of the same length, whose owner allows that.
    pub(crate) unsafe fn move_to(self, to: *mut std::ffi::c_void) -> io::Result<()> {
        let (from, flags) = (self.as_void(), MremapFlags::MAYMOVE);
        // SAFETY: by the caller's contract, and this mapping is consumed.
        unsafe { mm::mremap_fixed(from, self.len, self.len, flags, to) }?;
        let _moved = ManuallyDrop::new(self);
        LIVE.fetch_sub(1, Relaxed);
        Ok(())
    }

    /// Gives back whole pages of a shared mapping, unless they are locked. It calls the C library,
    /// where the registration caches of network libraries watch for pages that go.
    pub fn remove_pages(&self, offset: usize, len: usize) {
        assert!(offset <= self.len && len <= self.len - offset);
        // SAFETY: the range lies in this mapping, and stays valid. It is as if a peer wrote zeros.
        unsafe { libc::madvise(self.as_void().byte_add(offset), len, libc::MADV_REMOVE) };
    }

    /// The first byte.
    #[inline]
    pub fn base(&self) -> NonNull<u8> {
        self.base
    }

    /// Its length in bytes.
    pub(crate) fn len(&self) -> usize {
        self.len
    }

    fn as_void(&self) -> *mut std::ffi::c_void {
        self.base.as_ptr().cast()
    }

    /// The mapping as words, for memory that is only ever accessed atomically.
    #[inline]
    pub fn words(&self) -> &[AtomicU64] {
        // SAFETY: the memory is aligned, initialised and mapped for as long as `self` lives, and
        // atomics allow others to change it.
        unsafe { std::slice::from_raw_parts(self.base.as_ptr().cast(), self.len / 8) }
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        // SAFETY: this is the whole mapping, and nothing else unmaps it.
        let _ = unsafe { mm::munmap(self.as_void(), self.len) };
        LIVE.fetch_sub(1, Relaxed);
    }
}

/// Makes pages read-only.
///
/// # Safety
/// They must be the caller's, and must not be written again.
pub unsafe fn make_read_only(base: *mut u8, len: usize) -> io::Result<()> {
    // SAFETY: by the caller's contract.
    Ok(unsafe { mm::mprotect(base.cast(), len, MprotectFlags::READ) }?)
}

/// Puts new, zeroed pages at the address of old ones.
///
/// # Safety
/// The old ones must be the caller's, and borrowed by nothing.
pub unsafe fn renew_pages(base: *mut u8, len: usize) -> io::Result<()> {
    let flags = MapFlags::PRIVATE | MapFlags::FIXED;
    // SAFETY: by the caller's contract.
    unsafe { mm::mmap_anonymous(base.cast(), len, READ_WRITE, flags) }?;
    Ok(())
}

/// Fails if the process is near the kernel's limit on mappings, where the allocator would fail and
/// abort the program. The last eighth is left to the program and to connections.
pub fn check_room_for_mapping() -> io::Result<()> {
    /// The value of `LIVE` at which the process's mappings are next counted. That takes about a
    /// microsecond for each, so it is done when half of the room last seen has been used.
    static NEXT_COUNT: AtomicUsize = AtomicUsize::new(64);

    let live = LIVE.load(Relaxed);
    if live < NEXT_COUNT.load(Relaxed) {
        return Ok(());
    }
    let limit = read_text("/proc/sys/vm/max_map_count").and_then(|text| text.trim().parse().ok());
    let limit: usize = limit.unwrap_or(65_530);
    let maps = reserve::open(|| File::open("/proc/thread-self/maps"));
    let lines = |maps: &File| {
        BufReader::new(maps)
            .split(b'\n')
            .map_while(Result::ok)
            .count()
    };
    let used = maps.map_or(live, |maps| lines(&maps));
    let room = (limit - limit / 8).saturating_sub(used);
    NEXT_COUNT.store(live + room.div_ceil(2), Relaxed);
    match room {
        0 => Err(io::Error::other(format!(
            "this process has {used} mappings, and the kernel allows {limit} (vm.max_map_count)"
        ))),
        _ => Ok(()),
    }
}

/// How many more bytes the host can back with memory and swap, if it says, within the limits of this
/// process's control groups.
pub fn available() -> Option<usize> {
    let text = read_text("/proc/meminfo")?;
    let bytes = |name| {
        let line = text.lines().find_map(|line| line.strip_prefix(name))?;
        Some(line.split_whitespace().next()?.parse::<usize>().ok()? << 10)
    };
    let host = bytes("MemAvailable:")? + bytes("SwapFree:").unwrap_or(0);
    let groups = read_text("/proc/self/cgroup").unwrap_or_default();
    Some(host.min(crate::cgroup::room(&groups, &read_text)))
}

/// Whether the kernel refuses memory that it could not back (`vm.overcommit_memory` is 2).
pub fn forbids_overcommit() -> bool {
    read_text("/proc/sys/vm/overcommit_memory").is_some_and(|text| text.trim() == "2")
}

fn read_text(path: &str) -> Option<String> {
    let (file, mut text) = (reserve::open(|| File::open(path)).ok()?, String::new());
    (&*file).read_to_string(&mut text).ok().map(|_| text)
}
