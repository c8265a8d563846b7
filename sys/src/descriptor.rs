//! Descriptors that are known only by number: those of vendor libraries, and inherited ones.
#![allow(unsafe_code)]

use std::io;
use std::mem::ManuallyDrop;
use std::os::fd::{BorrowedFd, FromRawFd, OwnedFd, RawFd};
use std::os::unix::process::CommandExt;
use std::process::Command;

use rustix::fs::{FileType, fstat};
use rustix::io::{DupFlags, Errno, FdFlags, dup3, fcntl_dupfd_cloexec, fcntl_getfd, fcntl_setfd};

/// Makes one call on a number, which fails if that is not open. The call must not read, write or
/// close the file.
pub fn with_number<T>(
    fd: RawFd,
    call: impl FnOnce(BorrowedFd<'_>) -> Result<T, Errno>,
) -> io::Result<T> {
    if fd < 0 {
        return Err(Errno::BADF.into());
    }
    // SAFETY: it is not -1, and the borrow lasts for one call that leaves the file as it is.
    Ok(call(unsafe { BorrowedFd::borrow_raw(fd) })?)
}

/// The device and inode of the file that is open at `fd`.
pub fn identify(fd: RawFd) -> io::Result<(u64, u64)> {
    with_number(fd, |fd| fstat(fd)).map(|stat| (stat.st_dev, stat.st_ino))
}

/// The device and inode of the socket that is open at `fd`.
pub fn identify_socket(fd: RawFd) -> io::Result<(u64, u64)> {
    let stat = with_number(fd, |fd| fstat(fd))?;
    match FileType::from_raw_mode(stat.st_mode) {
        FileType::Socket => Ok((stat.st_dev, stat.st_ino)),
        _ => Err(Errno::NOTSOCK.into()),
    }
}

/// A new descriptor for the file at `fd`, numbered `lowest` or above and closed on exec.
pub fn duplicate(fd: RawFd, lowest: RawFd) -> io::Result<OwnedFd> {
    with_number(fd, |fd| fcntl_dupfd_cloexec(fd, lowest))
}

/// Keeps a descriptor from the programs that this process starts.
pub fn close_on_exec(fd: RawFd) -> io::Result<()> {
    with_number(fd, |fd| fcntl_setfd(fd, FdFlags::CLOEXEC))
}

/// Whether `fd` is a socket that could have come from the parent: it is not closed on exec.
pub fn is_inheritable_socket(fd: RawFd) -> bool {
    let flags = with_number(fd, |fd| fcntl_getfd(fd));
    identify_socket(fd).is_ok() && flags.is_ok_and(|flags| !flags.contains(FdFlags::CLOEXEC))
}

/// Puts `socket` in the place of the inherited socket at `fd`, closed on exec.
pub fn replace_socket(fd: RawFd, socket: OwnedFd) -> io::Result<()> {
    identify_socket(fd)?;
    // SAFETY: the number is open and stays so, for whoever owns it, and it is not closed here.
    let mut place = ManuallyDrop::new(unsafe { OwnedFd::from_raw_fd(fd) });
    Ok(dup3(socket, &mut place, DupFlags::CLOEXEC)?)
}

/// Makes `command`, and no other child, inherit a descriptor under its present number.
pub fn pass_to(command: &mut Command, fd: OwnedFd) {
    // SAFETY: the closure makes one `fcntl` call, which is safe between fork and exec.
    unsafe { command.pre_exec(move || Ok(fcntl_setfd(&fd, FdFlags::empty())?)) };
}
