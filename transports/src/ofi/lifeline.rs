//! Learns from a peer's kernel whether the peer is alive, which needs no call by the peer.
//!
//! Where endpoints have IP addresses, each rank listens on a TCP port beside its endpoint and its
//! peers hold an idle connection to it. The kernel accepts it, answers its keep-alives, and ends
//! it when the process dies. A rank that closes in good order writes one byte first. On the shm
//! provider a [file lock](super::segment) does the same job.
#![allow(unsafe_code)]

use std::fs::{self, File};
use std::io::{self, ErrorKind, Read};
use std::net::{Ipv4Addr, Ipv6Addr, Shutdown, SocketAddr, SocketAddrV6};
use std::os::fd::{AsRawFd, BorrowedFd};
use std::path::Path;
use std::time::Duration;

use socket2::{Domain, SockRef, Socket, TcpKeepalive, Type};

use super::segment;
use crate::fork::Withheld;
use crate::{Error, Result};

/// The IP address in an endpoint's name, which is a `sockaddr`.
pub(super) fn socket_address(name: &[u8]) -> Option<SocketAddr> {
    let field = |start: usize| name.get(start..).unwrap_or_default();
    let family = u16::from_ne_bytes(*name.first_chunk()?);
    let port = u16::from_be_bytes(*field(2).first_chunk()?);
    match family.into() {
        libc::AF_INET => Some((Ipv4Addr::from(*field(4).first_chunk()?), port).into()),
        libc::AF_INET6 => {
            let host = Ipv6Addr::from(*field(8).first_chunk::<16>()?);
            let scope = u32::from_ne_bytes(*field(24).first_chunk()?);
            Some(SocketAddrV6::new(host, port, 0, scope).into())
        }
        _ => None,
    }
}

/// A socket that fails once its path has been dead for `timeout`.
fn socket(address: SocketAddr, timeout: Duration) -> io::Result<Socket> {
    let socket = Socket::new(Domain::for_address(address), Type::STREAM, None)?;
    socket.set_nonblocking(true)?;
    // The kernel counts keep-alives in whole seconds, up to 32,767, and gives up only at one.
    let second = Duration::from_secs(1);
    let period = (timeout / 6).clamp(second, 3600 * second);
    socket.set_tcp_keepalive(&TcpKeepalive::new().with_time(period).with_interval(period))?;
    socket.set_tcp_user_timeout(Some(timeout.clamp(second, 1_000_000 * second)))?;
    Ok(socket)
}

fn withheld(socket: Socket) -> (Withheld, Socket) {
    (Withheld::one(socket.as_raw_fd()), socket)
}

/// The port that peers hold their lifelines to. Dropping it tells them that we left.
pub(super) struct Anchor {
    listener: (Withheld, Socket),
    held: Vec<(Withheld, Socket)>,
    /// No job needs more than one for each rank.
    limit: usize,
    pub port: u16,
}

impl Anchor {
    pub fn open(mut address: SocketAddr, ranks: u32, timeout: Duration) -> Result<Self> {
        address.set_port(0);
        let listen = || {
            let listener = socket(address, timeout)?;
            listener.bind(&address.into())?;
            // Connections wait here for as long as we make no calls. The kernel caps the number.
            listener.listen(i32::MAX)?;
            let port = listener.local_addr()?.as_socket().map_or(0, |a| a.port());
            io::Result::Ok((listener, port))
        };
        let (listener, port) = listen().map_err(|error| {
            Error::Unavailable(format!("cannot listen on {}: {error}", address.ip()))
        })?;
        Ok(Self {
            listener: withheld(listener),
            held: Vec::new(),
            limit: ranks as usize + 16,
            port,
        })
    }

    /// Takes the waiting connections, to make room for more.
    pub fn accept(&mut self) {
        while self.held.len() < self.limit {
            match self.listener.1.accept() {
                Ok((socket, _)) if socket.set_nonblocking(true).is_ok() => {
                    self.held.push(withheld(socket))
                }
                _ => return,
            }
        }
        // Peers never write, so whatever can be read has ended or is a stranger.
        self.held.retain_mut(|(_, socket)| {
            matches!(socket.read(&mut [0]), Err(error) if error.kind() == ErrorKind::WouldBlock)
        });
    }
}

impl Drop for Anchor {
    fn drop(&mut self) {
        self.accept();
        for (_, socket) in &self.held {
            let _ = socket.send_with_flags(&[1], libc::MSG_NOSIGNAL);
        }
    }
}

/// Our hold on one peer.
pub(super) enum Lifeline {
    Socket {
        socket: Socket,
        /// The peer's endpoint, not its anchor.
        endpoint: SocketAddr,
    },
    Segment(File),
}

/// How a lifeline ended.
pub(super) struct Snapped {
    pub error: Error,
    /// The peer's endpoint, if the path to its whole host is dead.
    pub cut: Option<SocketAddr>,
}

fn hold_error(error: io::Error) -> Error {
    match error.raw_os_error() {
        Some(libc::EMFILE | libc::ENFILE | libc::ENOMEM | libc::ENOBUFS | libc::EADDRNOTAVAIL) => {
            Error::Exhausted(format!("cannot watch it: {error}"))
        }
        _ => Error::Failed(format!("it has ended, or cannot be reached: {error}")),
    }
}

impl Lifeline {
    /// Starts to connect to the anchor at `port` beside a peer's endpoint.
    pub fn connect(endpoint: SocketAddr, port: u16, timeout: Duration) -> Result<Self> {
        let mut anchor = endpoint;
        anchor.set_port(port);
        let socket = socket(anchor, timeout).map_err(hold_error)?;
        match socket.connect(&anchor.into()) {
            Err(error) if error.raw_os_error() != Some(libc::EINPROGRESS) => Err(hold_error(error)),
            _ => Ok(Self::Socket { socket, endpoint }),
        }
    }

    pub fn open(path: &Path) -> Result<Self> {
        segment::open(path).map(Self::Segment).map_err(hold_error)
    }

    /// How the peer ended, if it has.
    pub fn poll(&self) -> Option<Snapped> {
        let (mut socket, endpoint) = match self {
            Self::Socket { socket, endpoint } => (socket, *endpoint),
            Self::Segment(file) => {
                let error = segment::poll(file)?;
                return Some(Snapped { error, cut: None });
            }
        };
        let ended = || Error::Failed("its process ended".into());
        let (error, cut) = match socket.read(&mut [0]) {
            Ok(0) => (ended(), None),
            Ok(_) => (Error::Left, None),
            Err(error) => match error.kind() {
                ErrorKind::WouldBlock | ErrorKind::Interrupted => return None,
                ErrorKind::ConnectionReset => (ended(), None),
                ErrorKind::ConnectionRefused => (hold_error(error), None),
                _ => {
                    let text = format!("the path to {} is dead: {error}", endpoint.ip());
                    (Error::Failed(text), Some(endpoint))
                }
            },
        };
        Some(Snapped { error, cut })
    }
}

/// Shuts the TCP provider's connections over a dead path, so that it fails their operations.
///
/// libfabric has no call for that. Left alone, it would hold the callers' buffers for many
/// minutes, and use them if the path came back.
pub(super) fn sever(ours: SocketAddr, theirs: SocketAddr) {
    let same = |a: SocketAddr, b: SocketAddr| (a.ip(), a.port()) == (b.ip(), b.port());
    let entries = fs::read_dir("/proc/self/fd")
        .into_iter()
        .flatten()
        .flatten();
    for fd in entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok()) {
        // SAFETY: a descriptor that has closed since merely fails the two queries. One that
        // passes them is a provider's connection over the dead path.
        let fd = unsafe { BorrowedFd::borrow_raw(fd) };
        let socket = SockRef::from(&fd);
        let ends = [socket.local_addr(), socket.peer_addr()].map(|end| end.ok()?.as_socket());
        if let [Some(near), Some(far)] = ends
            && (same(far, theirs) || (same(near, ours) && far.ip() == theirs.ip()))
        {
            let _ = socket.shutdown(Shutdown::Both);
        }
    }
}
