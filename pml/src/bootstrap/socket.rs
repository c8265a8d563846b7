//! The socket between a rank and its launcher: how it is inherited, and what goes over it.
//!
//! A *piece* is a little-endian 32-bit length and that many bytes. A rank sends one piece for each
//! all-gather. The launcher answers with a piece that is empty on success, followed by the piece of
//! every rank, or else holds the reason for failure.

#![allow(unsafe_code)]

use std::io::{self, Read};
use std::mem::MaybeUninit;
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd, RawFd};
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::process::Command;

/// Far above any address, yet small enough that stray text read as a length is refused.
const MAX_PIECE: usize = 64 << 20;

fn check_length(length: usize) -> io::Result<()> {
    if length <= MAX_PIECE {
        return Ok(());
    }
    let message = format!("a bootstrap piece of {length} bytes is over the limit of {MAX_PIECE}");
    Err(io::Error::new(io::ErrorKind::InvalidData, message))
}

pub(super) fn encode(piece: &[u8], out: &mut Vec<u8>) -> io::Result<()> {
    check_length(piece.len())?;
    out.extend((piece.len() as u32).to_le_bytes());
    out.extend(piece);
    Ok(())
}

pub(super) fn read_piece(mut socket: &UnixStream) -> io::Result<Vec<u8>> {
    let mut length = [0; 4];
    socket.read_exact(&mut length)?;
    let length = u32::from_le_bytes(length) as usize;
    check_length(length)?;
    let mut piece = vec![0; length];
    socket.read_exact(&mut piece)?;
    Ok(piece)
}

/// Like `write_all`, but a closed socket raises no SIGPIPE, which would kill a C host.
pub(super) fn send(socket: &UnixStream, mut bytes: &[u8]) -> io::Result<()> {
    while !bytes.is_empty() {
        let (fd, data) = (socket.as_raw_fd(), bytes.as_ptr().cast());
        // SAFETY: `data` points to `bytes.len()` readable bytes.
        let sent = unsafe { libc::send(fd, data, bytes.len(), libc::MSG_NOSIGNAL) };
        match usize::try_from(sent).map_err(|_| io::Error::last_os_error()) {
            Ok(sent) => bytes = &bytes[sent..],
            Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
            Err(error) => return Err(error),
        }
    }
    Ok(())
}

/// Names the socket open at `fd` as `descriptor:device:inode`. A number alone would not do: a
/// wrapper may have closed it, and the program opened something else there.
fn name(fd: RawFd) -> io::Result<String> {
    let mut stat = MaybeUninit::<libc::stat>::uninit();
    // SAFETY: `stat` has room for the answer, and a closed descriptor only makes the call fail.
    if unsafe { libc::fstat(fd, stat.as_mut_ptr()) } != 0 {
        return Err(io::Error::last_os_error());
    }
    // SAFETY: `fstat` succeeded, so it filled `stat`.
    let stat = unsafe { stat.assume_init() };
    if stat.st_mode & libc::S_IFMT != libc::S_IFSOCK {
        return Err(io::Error::from_raw_os_error(libc::ENOTSOCK));
    }
    Ok(format!("{fd}:{}:{}", stat.st_dev, stat.st_ino))
}

/// A new descriptor for the socket at `fd`, numbered `lowest` or above and closed on exec.
fn duplicate(fd: RawFd, lowest: RawFd) -> io::Result<OwnedFd> {
    // SAFETY: the call takes no pointers and leaves `fd` as it is.
    match unsafe { libc::fcntl(fd, libc::F_DUPFD_CLOEXEC, lowest) } {
        -1 => Err(io::Error::last_os_error()),
        // SAFETY: the descriptor is new, so nothing else owns it.
        copy => Ok(unsafe { OwnedFd::from_raw_fd(copy) }),
    }
}

/// Makes `command`, and no other child, inherit `socket`. Returns the name for [`inherited`].
pub(super) fn bequeath(socket: &UnixStream, command: &mut Command) -> io::Result<String> {
    /// Shell scripts treat the descriptors up to 9 as their own.
    const LOWEST: RawFd = 10;

    let socket = duplicate(socket.as_raw_fd(), LOWEST)?;
    let name = name(socket.as_raw_fd())?;
    // SAFETY: the closure owns the descriptor, and calls only `fcntl`, which is async-signal-safe.
    unsafe {
        command.pre_exec(
            move || match libc::fcntl(socket.as_raw_fd(), libc::F_SETFD, 0) {
                -1 => Err(io::Error::last_os_error()),
                _ => Ok(()),
            },
        );
    }
    Ok(name)
}

/// A copy of the inherited socket, or `None` if it is not where `expected` says. The original
/// stays open for later workers, but the programs that this one starts no longer inherit it.
pub(super) fn inherited(expected: &str) -> io::Result<Option<UnixStream>> {
    let fd = expected.split(':').next().and_then(|fd| fd.parse().ok());
    let Some(fd) = fd.filter(|&fd| name(fd).is_ok_and(|name| name == expected)) else {
        return Ok(None);
    };
    // SAFETY: the call takes no pointers, and `fd` was just seen to be the launcher's socket.
    unsafe { libc::fcntl(fd, libc::F_SETFD, libc::FD_CLOEXEC) };
    Ok(Some(duplicate(fd, 3)?.into()))
}
