//! Unix sockets: sending without SIGPIPE, and handing a file to another process.

use std::fs::File;
use std::io::{self, IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, AsRawFd, OwnedFd, RawFd};
use std::os::unix::net::UnixStream;

use rustix::cmsg_space;
use rustix::io::{Errno, retry_on_intr};
use rustix::net::{
    self, AddressFamily, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, ReturnFlags,
    SendAncillaryBuffer, SendAncillaryMessage, SendFlags, SocketAddrUnix, SocketFlags, SocketType,
};

const FLAGS: SocketFlags = SocketFlags::CLOEXEC.union(SocketFlags::NONBLOCK);

/// Like `write_all`, but a closed socket raises no SIGPIPE, which would kill a C host.
pub fn send_all(socket: &UnixStream, mut bytes: &[u8]) -> io::Result<()> {
    while !bytes.is_empty() {
        let sent = retry_on_intr(|| net::send(socket, bytes, SendFlags::NOSIGNAL))?;
        bytes = &bytes[sent..];
    }
    Ok(())
}

/// A socket that keeps the bounds of messages, and the address for `name`. That lies in the
/// abstract namespace, so it is in no file system and ends with its socket.
fn socket_for(name: u64) -> io::Result<(OwnedFd, SocketAddrUnix)> {
    let mut path = *b"taglane-0000000000000000";
    io::Write::write_fmt(&mut &mut path[8..], format_args!("{name:016x}"))?;
    let socket = net::socket_with(AddressFamily::UNIX, SocketType::SEQPACKET, FLAGS, None)?;
    Ok((socket, SocketAddrUnix::new_abstract_name(&path)?))
}

/// A socket at which connections queue, with what was sent on them, until its owner looks.
#[derive(Debug)]
pub struct Listener(OwnedFd);

impl Listener {
    /// Listens under a name that nobody has.
    pub fn bind(name: u64) -> io::Result<Self> {
        let (socket, address) = socket_for(name)?;
        net::bind(&socket, &address)?;
        // The kernel cuts the queue's length to `net.core.somaxconn`.
        net::listen(&socket, i32::MAX)?;
        Ok(Self(socket))
    }

    /// Whether anything has this name. Unlike a connection, asking leaves nothing in its queue.
    pub fn exists(name: u64) -> io::Result<bool> {
        let (socket, address) = socket_for(name)?;
        match net::bind(&socket, &address) {
            Err(Errno::ADDRINUSE) => Ok(true),
            bound => Ok(bound.map(|()| false)?),
        }
    }

    /// Whether a connection waits. Unlike [`accept`](Self::accept), it needs no free descriptor.
    pub fn is_ready(&self) -> bool {
        use rustix::event::{PollFd, PollFlags, Timespec, poll};
        let mut entry = [PollFd::new(&self.0, PollFlags::IN)];
        retry_on_intr(|| poll(&mut entry, Some(&Timespec::default()))) != Ok(0)
    }

    /// Takes the oldest connection, without waiting.
    pub fn accept(&self) -> io::Result<Connection> {
        Ok(Connection(net::accept_with(&self.0, FLAGS)?))
    }
}

impl AsRawFd for Listener {
    fn as_raw_fd(&self) -> RawFd {
        self.0.as_raw_fd()
    }
}

/// A connection to or from a [`Listener`]. No call on it blocks.
#[derive(Debug)]
pub struct Connection(OwnedFd);

impl Connection {
    /// Joins a listener's queue.
    pub fn to(name: u64) -> io::Result<Self> {
        let (socket, address) = socket_for(name)?;
        net::connect(&socket, &address)?;
        Ok(Self(socket))
    }

    /// The process and user at the other end, as the kernel vouches for them.
    #[allow(unsafe_code)]
    pub fn peer(&self) -> io::Result<(u32, u32)> {
        // Rustix's type for this cannot hold the id of a process in another pid namespace, zero.
        let (mut ids, mut len) = ([0u32; 3], size_of::<libc::ucred>() as libc::socklen_t);
        let (fd, to) = (self.0.as_raw_fd(), ids.as_mut_ptr().cast());
        // SAFETY: a `ucred` is three 32-bit numbers, and the kernel writes at most `len` bytes.
        match unsafe { libc::getsockopt(fd, libc::SOL_SOCKET, libc::SO_PEERCRED, to, &mut len) } {
            0 => Ok((ids[0], ids[1])),
            _ => Err(io::Error::last_os_error()),
        }
    }

    /// Sends one message, and with it a file if there is one.
    pub fn send(&self, bytes: &[u8], file: Option<&File>) -> io::Result<()> {
        let (file, message) = (file.map(AsFd::as_fd), [IoSlice::new(bytes)]);
        let mut space = [MaybeUninit::uninit(); cmsg_space!(ScmRights(1))];
        let mut control = SendAncillaryBuffer::new(&mut space);
        if file.is_some() {
            control.push(SendAncillaryMessage::ScmRights(file.as_slice()));
        }
        net::sendmsg(&self.0, &message, &mut control, SendFlags::NOSIGNAL)?;
        Ok(())
    }

    /// Copies the first message and gives its length and its file. Both stay queued, because the
    /// kernel would discard a file for which the process has no free descriptor.
    pub fn peek(&self, bytes: &mut [u8]) -> io::Result<(usize, Option<File>)> {
        let mut space = [MaybeUninit::uninit(); cmsg_space!(ScmRights(1))];
        let mut control = RecvAncillaryBuffer::new(&mut space);
        let flags = RecvFlags::PEEK | RecvFlags::CMSG_CLOEXEC;
        let message = net::recvmsg(&self.0, &mut [IoSliceMut::new(bytes)], &mut control, flags)?;
        let file = control.drain().find_map(|item| match item {
            RecvAncillaryMessage::ScmRights(mut files) => files.next(),
            _ => None,
        });
        match file {
            None if message.flags.contains(ReturnFlags::CTRUNC) => Err(Errno::MFILE.into()),
            file => Ok((message.bytes, file.map(File::from))),
        }
    }
}
