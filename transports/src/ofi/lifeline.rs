//! Learns from a peer's kernel whether the peer is alive, which needs no call by the peer.
//!
//! Where endpoints have IP addresses, each rank listens on a TCP port beside its endpoint and its
//! peers hold an idle connection to it. The kernel accepts it, answers its keep-alives, and ends
//! it when the process dies. A rank that closes in good order, or gives a peer up, writes one byte
//! first that says which. On the shm provider a [file lock](super::segment) does the same job.

use std::fs::File;
use std::io::{self, ErrorKind, Read};
use std::net::{Shutdown, SocketAddr};
use std::os::fd::AsRawFd;
use std::path::Path;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use socket2::{Domain, Socket, TcpKeepalive, Type};
use taglane_sys::file::open_untrusted;
use taglane_sys::fork::Withheld;
use taglane_sys::{Errno, errno, is_shortage};

use super::segment;
use crate::common::acceptor::Acceptor;
use crate::common::sockets::{descriptors, with};
use crate::{Config, Error, Peer, Result};

/// The last byte on a lifeline.
const LEFT: u8 = 1;
const GAVE_UP: u8 = 2;

/// The first bytes on a lifeline: the cookie of the rank that it leads to, and its holder's rank.
type Introduction = [u8; 12];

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

/// A peer's lifeline to this rank.
struct Held {
    _withheld: Withheld,
    socket: Socket,
    peer: Option<Peer>,
}

struct Port {
    listener: (Withheld, Socket),
    held: Mutex<Vec<Held>>,
    /// No job needs more than one for each rank.
    limit: usize,
}

impl Port {
    fn held(&self) -> MutexGuard<'_, Vec<Held>> {
        self.held.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Takes the waiting connections, and says whether none is left.
    fn accept(&self) -> bool {
        let mut held = self.held();
        while held.len() < self.limit {
            let (_withheld, socket) = match self.listener.1.accept() {
                Ok((socket, _)) => withheld(socket),
                Err(error) => return error.kind() == ErrorKind::WouldBlock,
            };
            let peer = None;
            if socket.set_nonblocking(true).is_ok() {
                held.push(Held {
                    _withheld,
                    socket,
                    peer,
                });
            }
        }
        false
    }
}

/// The port that peers hold their lifelines to. Dropping it tells them that we left.
pub(super) struct Listener {
    _acceptor: Acceptor,
    shared: Arc<Port>,
    cookie: u64,
    pub port: u16,
}

impl Listener {
    pub fn open(mut address: SocketAddr, cookie: u64, config: &Config) -> Result<Self> {
        address.set_port(0);
        let listen = || {
            let listener = socket(address, config.peer_timeout)?;
            listener.bind(&address.into())?;
            listener.listen(i32::MAX)?;
            let port = listener.local_addr()?.as_socket().map_or(0, |a| a.port());
            io::Result::Ok((listener, port))
        };
        let (listener, port) = listen().map_err(|error| {
            Error::Unavailable(format!("cannot listen on {}: {error}", address.ip()))
        })?;
        let listeners = vec![listener.as_raw_fd()];
        let shared = Arc::new(Port {
            listener: withheld(listener),
            held: Mutex::default(),
            limit: config.size as usize + 16,
        });
        let accepting = Arc::clone(&shared);
        let _acceptor = Acceptor::start(listeners, move || accepting.accept())?;
        Ok(Self {
            _acceptor,
            shared,
            cookie,
            port,
        })
    }

    /// Learns whose each new lifeline is, and ends those of strangers and of peers that were given
    /// up. Such a peer may be alive, and would otherwise wait for this rank for ever.
    pub fn review(&self, is_gone: impl Fn(Peer) -> bool) {
        self.shared.held().retain_mut(|Held { socket, peer, .. }| {
            let mut bytes = Introduction::default();
            if peer.is_none() {
                match socket.read(&mut bytes) {
                    Ok(12) if bytes[..8] == self.cookie.to_le_bytes() => {
                        *peer = bytes.last_chunk().copied().map(Peer::from_le_bytes);
                    }
                    other => return other.is_err_and(|e| e.kind() == ErrorKind::WouldBlock),
                }
            }
            let gone = peer.is_some_and(&is_gone);
            if gone {
                let _ = socket.send_with_flags(&[GAVE_UP], libc::MSG_NOSIGNAL);
            }
            !gone
        });
    }
}

impl Drop for Listener {
    fn drop(&mut self) {
        self.shared.accept();
        for Held { socket, .. } in self.shared.held().iter_mut() {
            let _ = socket.send_with_flags(&[LEFT], libc::MSG_NOSIGNAL);
            // Closing with bytes unread would reset the connection, and that byte could be lost.
            let _ = socket.read(&mut Introduction::default());
        }
    }
}

/// What shows whether one peer is alive.
pub(super) enum Lifeline {
    Socket {
        socket: Socket,
        /// The peer's endpoint, not its listener.
        endpoint: SocketAddr,
        /// What has yet to be sent, once the connection is made.
        introduction: Option<Introduction>,
    },
    Segment(File),
}

/// How a lifeline ended.
pub(super) struct Break {
    pub error: Error,
    /// Whether the peer can no longer use its connections to this rank.
    pub stopped: bool,
    /// The peer's endpoint, if the path to its whole host is dead.
    pub cut: Option<SocketAddr>,
}

fn watch_error(error: io::Error) -> Error {
    match is_shortage(&error) || error.kind() == ErrorKind::AddrNotAvailable {
        true => Error::Exhausted(format!("cannot watch it: {error}")),
        false => Error::Failed(format!("it has ended, or cannot be reached: {error}")),
    }
}

impl Lifeline {
    /// Starts to connect to the listener beside a peer's endpoint.
    pub fn connect(
        rank: Peer,
        endpoint: SocketAddr,
        (cookie, port): (u64, u16),
        timeout: Duration,
    ) -> Result<Self> {
        let mut listener = endpoint;
        listener.set_port(port);
        let introduction = [&cookie.to_le_bytes()[..], &rank.to_le_bytes()].concat();
        let introduction = introduction.try_into().ok();
        let socket = socket(listener, timeout).map_err(watch_error)?;
        match socket.connect(&listener.into()) {
            Err(error) if errno(&error) != Some(Errno::INPROGRESS) => Err(watch_error(error)),
            _ => Ok(Self::Socket {
                socket,
                endpoint,
                introduction,
            }),
        }
    }

    pub fn open(path: &Path) -> Result<Self> {
        open_untrusted(path).map(Self::Segment).map_err(watch_error)
    }

    /// How the peer ended, if it has.
    pub fn poll(&mut self) -> Option<Break> {
        let (socket, endpoint, introduction) = match self {
            Self::Socket {
                socket,
                endpoint,
                introduction,
            } => (socket, *endpoint, introduction),
            Self::Segment(file) => {
                let (error, stopped, cut) = (segment::poll(file)?, true, None);
                return Some(Break {
                    error,
                    stopped,
                    cut,
                });
            }
        };
        let ended = || Error::Failed("its process ended".into());
        let mut last = [0];
        let mut outcome = socket.read(&mut last);
        if let Some(bytes) = introduction
            && (outcome.as_ref()).is_err_and(|error| error.kind() == ErrorKind::WouldBlock)
        {
            let Err(error) = socket.send_with_flags(bytes, libc::MSG_NOSIGNAL) else {
                *introduction = None;
                return None;
            };
            outcome = Err(error);
        }
        let (error, cut) = match outcome {
            Ok(0) => (ended(), None),
            Ok(_) if last == [LEFT] => (Error::Left, None),
            Ok(_) => (Error::Failed("it gave up on this rank".into()), None),
            Err(error) => match error.kind() {
                ErrorKind::WouldBlock | ErrorKind::Interrupted => return None,
                ErrorKind::ConnectionReset | ErrorKind::BrokenPipe => (ended(), None),
                ErrorKind::ConnectionRefused => (watch_error(error), None),
                _ => {
                    let text = format!("the path to {} is dead: {error}", endpoint.ip());
                    (Error::Failed(text), Some(endpoint))
                }
            },
        };
        let stopped = last != [GAVE_UP];
        Some(Break {
            error,
            stopped,
            cut,
        })
    }
}

/// Shuts the TCP provider's connections over a dead path, so that it fails their operations.
///
/// libfabric has no call for that. Left alone, it would hold the callers' buffers for many
/// minutes, and use them if the path came back.
pub(super) fn sever(ours: SocketAddr, theirs: SocketAddr) {
    let same = |a: SocketAddr, b: SocketAddr| (a.ip(), a.port()) == (b.ip(), b.port());
    for fd in descriptors() {
        let ends = [with(fd, |s| s.local_addr()), with(fd, |s| s.peer_addr())];
        let ends = ends.map(|end| end?.as_socket());
        if let [Some(near), Some(far)] = ends
            && (same(far, theirs) || (same(near, ours) && far.ip() == theirs.ip()))
        {
            with(fd, |socket| socket.shutdown(Shutdown::Both));
        }
    }
}
