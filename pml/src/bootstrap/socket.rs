//! The socket between a rank and its launcher: how it is inherited, and what goes over it.
//!
//! A *piece* is a little-endian 32-bit length and that many bytes. A rank sends one piece for each
//! all-gather. The launcher answers with a piece that is empty on success, followed by the piece of
//! every rank, or else holds the reason for failure.

use std::io::{self, Read};
use std::os::fd::{AsRawFd, RawFd};
use std::os::unix::net::UnixStream;
use std::process::Command;

use taglane_sys::descriptor::{self, duplicate};
pub(super) use taglane_sys::socket::send_all as send;

/// Far above any address, yet small enough that stray text read as a length is refused.
const MAX_PIECE: usize = 64 << 20;

pub(super) fn check_length(length: usize) -> io::Result<()> {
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

/// Names the socket open at `fd` as `descriptor:device:inode`. A number alone would not do: a
/// wrapper may have closed it, and the program opened something else there.
fn name(fd: RawFd) -> io::Result<String> {
    let (device, inode) = descriptor::identify_socket(fd)?;
    Ok(format!("{fd}:{device}:{inode}"))
}

/// Makes `command`, and no other child, inherit `socket`. Returns the name for [`inherited`].
pub(super) fn pass_to_child(socket: &UnixStream, command: &mut Command) -> io::Result<String> {
    /// Shell scripts treat the descriptors up to 9 as their own.
    const LOWEST: RawFd = 10;

    let socket = duplicate(socket.as_raw_fd(), LOWEST)?;
    let name = name(socket.as_raw_fd())?;
    descriptor::pass_to(command, socket);
    Ok(name)
}

/// A copy of the inherited socket, or `None` if it is not where `expected` says. The original
/// stays open for later workers, but the programs that this one starts no longer inherit it.
pub(super) fn inherited(expected: &str) -> io::Result<Option<UnixStream>> {
    let fd = expected.split(':').next().and_then(|fd| fd.parse().ok());
    let Some(fd) = fd.filter(|&fd| name(fd).is_ok_and(|name| name == expected)) else {
        return Ok(None);
    };
    descriptor::close_on_exec(fd)?;
    Ok(Some(duplicate(fd, 3)?.into()))
}
