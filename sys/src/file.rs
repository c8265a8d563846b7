//! Nameless files in memory, and locks on named ones.

use std::fs::File;
use std::io;
use std::path::Path;

use rustix::fs::{self, FallocateFlags, FlockOperation, MemfdFlags, Mode, OFlags, SealFlags};
use rustix::io::retry_on_intr;
use rustix::process::{Resource, getrlimit};

/// Makes an empty, nameless file that only this user can open and nobody can shrink. A mapping
/// that lies inside it therefore always will.
pub fn in_memory() -> io::Result<File> {
    let file = fs::memfd_create("taglane", MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING)?;
    fs::fchmod(&file, Mode::RUSR | Mode::WUSR)?;
    fs::fcntl_add_seals(&file, SealFlags::SHRINK | SealFlags::SEAL)?;
    Ok(file.into())
}

/// Whether a file is sealed as [`in_memory`] seals it.
pub fn cannot_shrink(file: &File) -> bool {
    fs::fcntl_get_seals(file).is_ok_and(|seals| seals.contains(SealFlags::SHRINK))
}

/// Opens a file or a pipe for reading and writing, neither of which will block.
pub fn open_nonblocking(path: &str) -> io::Result<File> {
    let flags = OFlags::RDWR | OFlags::NONBLOCK | OFlags::NOCTTY | OFlags::CLOEXEC;
    Ok(retry_on_intr(|| fs::open(path, flags, Mode::empty()))?.into())
}

/// Opens a file for reading, without following a link or blocking on a pipe.
pub fn open_untrusted(path: &Path) -> io::Result<File> {
    let flags = OFlags::RDONLY | OFlags::NONBLOCK | OFlags::NOFOLLOW | OFlags::CLOEXEC;
    Ok(retry_on_intr(|| fs::open(path, flags, Mode::empty()))?.into())
}

/// Locks a file for as long as it is open, waiting for any other holder.
pub fn lock(file: &File) -> io::Result<()> {
    Ok(retry_on_intr(|| {
        fs::flock(file, FlockOperation::LockExclusive)
    })?)
}

/// Whether nobody holds a [`lock`] on a file. If so, nobody can take one while `file` is open.
pub fn is_unlocked(file: &File) -> bool {
    fs::flock(file, FlockOperation::NonBlockingLockShared).is_ok()
}

/// Fails if a file may not be so long. Passing the limit would raise SIGXFSZ.
pub fn check_length(len: u64) -> io::Result<()> {
    match getrlimit(Resource::Fsize).current {
        Some(limit) if len > limit => Err(io::Error::other(format!(
            "the file size limit (ulimit -f) is {limit} bytes"
        ))),
        _ => Ok(()),
    }
}

/// Lengthens a file without backing it.
pub fn grow(file: &File, len: u64) -> io::Result<()> {
    check_length(len).and_then(|()| file.set_len(len))
}

/// Backs a range of a file, so that a shortage is an error now rather than a SIGBUS later. It
/// lengthens the file if need be, which several processes may do at once.
pub fn back(file: &File, offset: u64, len: usize) -> io::Result<()> {
    // A signal undoes a whole call, so each must fit between two ticks of a profiler's timer.
    const STEP: usize = 1 << 20;
    check_length(offset.saturating_add(len as u64))?;
    for done in (0..len).step_by(STEP) {
        let (start, step) = (offset + done as u64, STEP.min(len - done) as u64);
        retry_on_intr(|| fs::fallocate(file, FallocateFlags::empty(), start, step))?;
    }
    Ok(())
}

/// Gives a range's memory back. Mappings of it stay valid, and read as zeros.
pub fn punch(file: &File, offset: u64, len: usize) {
    let mode = FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE;
    // If this fails, the memory goes back with the file instead.
    let _ = fs::fallocate(file, mode, offset, len as u64);
}
