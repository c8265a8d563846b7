//! Safe wrappers of the system calls behind shared files.
#![allow(unsafe_code)]

use std::fs::File;
use std::io;
use std::os::fd::{AsRawFd, FromRawFd};
use std::ptr::{self, NonNull};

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

/// Whether a call failed for want of memory or descriptors, and so says nothing about a peer.
pub fn is_shortage(error: &io::Error) -> bool {
    use libc::{EAGAIN, EFBIG, EMFILE, ENFILE, ENOMEM, ENOSPC};
    matches!(
        error.raw_os_error(),
        Some(EMFILE | ENFILE | ENOMEM | ENOSPC | EFBIG | EAGAIN)
    )
}

fn check(result: libc::c_int) -> io::Result<libc::c_int> {
    if result < 0 {
        Err(io::Error::last_os_error())
    } else {
        Ok(result)
    }
}

pub fn page_size() -> usize {
    // SAFETY: the call takes no pointer, and cannot fail for this name.
    unsafe { libc::sysconf(libc::_SC_PAGESIZE) as usize }
}

/// The calling thread. Under `/proc` it shows the process's descriptors even after the first
/// thread has exited, which the process's own id does not.
pub fn thread_id() -> u32 {
    // SAFETY: the call takes no argument and cannot fail.
    unsafe { libc::syscall(libc::SYS_gettid) as u32 }
}

/// The effective user and group.
pub fn credentials() -> (u32, u32) {
    // SAFETY: neither call takes an argument or fails.
    unsafe { (libc::geteuid(), libc::getegid()) }
}

/// Whether other processes of this user may look into this one.
pub fn is_dumpable() -> bool {
    // SAFETY: this option takes no pointer.
    unsafe { libc::prctl(libc::PR_GET_DUMPABLE) == 1 }
}

/// Whether it is certain that no process has this id.
pub fn is_vacant(pid: u32) -> bool {
    // SAFETY: signal 0 is never delivered, and the call takes no pointer.
    let result = check(unsafe { libc::kill(pid as libc::pid_t, 0) });
    result.is_err_and(|error| error.raw_os_error() == Some(libc::ESRCH))
}

/// A number that nobody can guess, and never zero.
pub fn random() -> io::Result<u64> {
    let mut value = 0u64;
    // SAFETY: the kernel writes at most the 8 bytes of `value`.
    while unsafe { libc::getrandom((&raw mut value).cast(), 8, 0) } != 8 {
        let error = io::Error::last_os_error();
        if error.kind() != io::ErrorKind::Interrupted {
            return Err(error);
        }
    }
    Ok(value | 1)
}

/// Makes an empty, nameless file that only this user can open and nobody can shrink. A mapping
/// that lies inside it therefore always will.
pub fn memory_file() -> io::Result<File> {
    let flags = libc::MFD_CLOEXEC | libc::MFD_ALLOW_SEALING;
    // SAFETY: the name is a C string.
    let fd = check(unsafe { libc::memfd_create(c"taglane".as_ptr(), flags) })?;
    // SAFETY: the descriptor is new, so nothing else owns it.
    let file = unsafe { File::from_raw_fd(fd) };
    // SAFETY: the descriptor is open, and neither call takes a pointer.
    unsafe {
        check(libc::fchmod(fd, 0o600))?;
        check(libc::fcntl(
            fd,
            libc::F_ADD_SEALS,
            libc::F_SEAL_SHRINK | libc::F_SEAL_SEAL,
        ))?;
    }
    Ok(file)
}

pub fn cannot_shrink(file: &File) -> bool {
    // SAFETY: the descriptor is open, and this command takes no argument.
    let seals = check(unsafe { libc::fcntl(file.as_raw_fd(), libc::F_GET_SEALS) });
    seals.is_ok_and(|seals| seals & libc::F_SEAL_SHRINK != 0)
}

/// Lengthens a file without backing it. The limit is checked first, as passing it raises SIGXFSZ.
pub fn grow(file: &File, len: u64) -> Result<()> {
    let mut limit = libc::rlimit {
        rlim_cur: libc::RLIM_INFINITY,
        rlim_max: 0,
    };
    // SAFETY: `limit` is valid for the write.
    unsafe { libc::getrlimit(libc::RLIMIT_FSIZE, &mut limit) };
    if len > limit.rlim_cur {
        return Err(Error::Exhausted(format!(
            "shared memory needs a sparse file of {len} bytes, but the file size limit (ulimit -f) is {} bytes",
            limit.rlim_cur
        )));
    }
    file.set_len(len).map_err(|error| {
        Error::Exhausted(format!("cannot grow shared memory to {len} bytes: {error}"))
    })
}

/// Refuses a length that the host cannot back. Trying would call the out-of-memory killer.
pub fn check_available(len: usize) -> Result<()> {
    // Reading the figures takes about 10 us, which is nothing beside backing this much.
    if len < 16 << 20 {
        return Ok(());
    }
    let text = std::fs::read_to_string("/proc/meminfo").unwrap_or_default();
    let bytes = |name| {
        let line = text.lines().find_map(|line| line.strip_prefix(name))?;
        Some(line.split_whitespace().next()?.parse::<usize>().ok()? << 10)
    };
    match bytes("MemAvailable:").map(|free| free + bytes("SwapFree:").unwrap_or(0)) {
        Some(free) if len > free => Err(Error::Exhausted(format!(
            "{len} bytes of shared memory are needed, but the host has {free} available"
        ))),
        _ => Ok(()),
    }
}

/// Backs a range inside a file, so that a shortage is an error now rather than a SIGBUS later.
pub fn reserve(file: &File, offset: u64, len: usize) -> Result<()> {
    // A signal undoes a whole call, so each must fit between two ticks of a profiler's timer.
    const STEP: usize = 1 << 20;
    for done in (0..len).step_by(STEP) {
        let step = STEP.min(len - done);
        while let Err(error) =
            fallocate(file, libc::FALLOC_FL_KEEP_SIZE, offset + done as u64, step)
        {
            if error.kind() != io::ErrorKind::Interrupted {
                return Err(Error::Exhausted(format!(
                    "cannot reserve {len} bytes of shared memory: {error}"
                )));
            }
        }
    }
    Ok(())
}

/// Gives a range's memory back. Mappings of it stay valid, and read as zeros.
pub fn punch(file: &File, offset: u64, len: usize) {
    // If this fails, the memory goes back with the file instead.
    let _ = fallocate(
        file,
        libc::FALLOC_FL_PUNCH_HOLE | libc::FALLOC_FL_KEEP_SIZE,
        offset,
        len,
    );
}

fn fallocate(file: &File, mode: libc::c_int, offset: u64, len: usize) -> io::Result<()> {
    let (offset, len) = (offset as libc::off_t, len as libc::off_t);
    // SAFETY: the descriptor is open, and the call takes no pointer.
    check(unsafe { libc::fallocate(file.as_raw_fd(), mode, offset, len) }).map(drop)
}

/// Page-aligned memory that can be read and written, unmapped on drop.
pub struct Mapping {
    base: NonNull<u8>,
    len: usize,
}

// SAFETY: the mapping belongs to this value alone and is tied to no thread.
unsafe impl Send for Mapping {}

impl Mapping {
    /// Maps a range of a file.
    pub fn shared(file: &File, offset: u64, len: usize) -> Result<Self> {
        // Inboxes, rings and lanes take no fault on first use. Larger regions are windows, of
        // which a peer may touch little, so their page tables are left to grow on demand.
        let populate = if len <= 4 << 20 {
            libc::MAP_POPULATE
        } else {
            0
        };
        Self::new(libc::MAP_SHARED | populate, file.as_raw_fd(), offset, len)
    }

    /// Maps zeroed memory that nobody else sees. A forked child finds it zeroed again.
    pub fn private(len: usize) -> Result<Self> {
        let this = Self::new(libc::MAP_PRIVATE | libc::MAP_ANONYMOUS, -1, 0, len)?;
        // SAFETY: the range is this new mapping, and the advice changes nothing in this process.
        unsafe { libc::madvise(this.base.as_ptr().cast(), len, libc::MADV_WIPEONFORK) };
        Ok(this)
    }

    fn new(flags: libc::c_int, fd: libc::c_int, offset: u64, len: usize) -> Result<Self> {
        let protection = libc::PROT_READ | libc::PROT_WRITE;
        // SAFETY: a new mapping at an address of the kernel's choice replaces nothing.
        let base = unsafe {
            libc::mmap(
                ptr::null_mut(),
                len,
                protection,
                flags,
                fd,
                offset as libc::off_t,
            )
        };
        match NonNull::new(base.cast()) {
            Some(start) if base != libc::MAP_FAILED => Ok(Self { base: start, len }),
            _ => {
                let error = io::Error::last_os_error();
                Err(Error::Exhausted(format!(
                    "cannot map {len} bytes of shared memory: {error}"
                )))
            }
        }
    }

    pub fn base(&self) -> NonNull<u8> {
        self.base
    }

    /// The mapping as words, for memory that is only ever accessed atomically.
    pub fn words(&self) -> &[super::atomic::AtomicU64] {
        // SAFETY: the memory is aligned, initialised and mapped for as long as `self` lives, and
        // atomics allow others to change it.
        unsafe { std::slice::from_raw_parts(self.base.as_ptr().cast(), self.len / 8) }
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        // SAFETY: this is the whole mapping that `new` made, and nothing else unmaps it.
        unsafe { libc::munmap(self.base.as_ptr().cast(), self.len) };
    }
}
