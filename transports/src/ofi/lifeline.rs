//! Learns from a peer's kernel whether the peer is alive, which needs no call by the peer.
//!
//! Where endpoints have IP addresses, each rank listens on a TCP port beside its endpoint and its
//! peers hold an idle connection to it. The kernel accepts it, answers its keep-alives, and ends
//! it when the process dies. Two ranks that have both connected keep only one of the connections.
//! A rank that closes in good order, or gives a peer up, writes one byte first that says which.
//! On the shm provider a [file lock](super::segment) does the same job.

use std::fs::File;
use std::io::{self, ErrorKind, Read};
use std::net::{Shutdown, SocketAddr};
use std::os::fd::AsRawFd;
use std::path::Path;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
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
#[derive(Clone, Copy)]
pub(super) enum Goodbye {
    Left = 1,
    GaveUp = 2,
}

/// The first bytes on a lifeline: the cookie of the rank that it leads to, and the rank that connects.
type Introduction = [u8; 12];

/// What a guest gives for its rank, since it does not know its number here. So the two of them keep
/// a lifeline each.
pub(super) const GUEST: Peer = Peer::MAX;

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

/// One end of a connection, which no forked child inherits.
pub(super) struct Line {
    _withheld: Withheld,
    socket: Socket,
}

impl Line {
    fn new(socket: Socket) -> Self {
        let _withheld = Withheld::one(socket.as_raw_fd());
        Self { _withheld, socket }
    }

    /// Whether the other end has closed, with nothing left to read.
    pub fn has_ended(&self) -> bool {
        let peeked = self.socket.peek(&mut [std::mem::MaybeUninit::uninit()]);
        peeked.map_or_else(
            |error| error.kind() != ErrorKind::WouldBlock,
            |len| len == 0,
        )
    }

    /// Whether the other end has neither said goodbye nor closed.
    pub fn is_silent(&self) -> bool {
        let peeked = self.socket.peek(&mut [std::mem::MaybeUninit::uninit()]);
        peeked.is_err_and(|error| error.kind() == ErrorKind::WouldBlock)
    }

    /// Sends what is still unsent and a goodbye, and closes.
    pub fn end(mut self, unsent: &[u8], goodbye: Goodbye) {
        let bytes = [unsent, &[goodbye as u8]].concat();
        let _ = self.socket.send_with_flags(&bytes, libc::MSG_NOSIGNAL);
        // Closing with bytes unread would reset the connection, and the goodbye could be lost.
        let _ = self.socket.read(&mut [0; size_of::<Introduction>() + 1]);
    }
}

/// A peer's lifeline to this rank, and whose it is once it has said so.
type Held = (Line, Option<Peer>);

struct Port {
    listener: Line,
    held: Mutex<Vec<Held>>,
    /// No job needs more than one for each rank, and one for each guest.
    limit: usize,
    guests: AtomicUsize,
}

impl Port {
    fn held(&self) -> MutexGuard<'_, Vec<Held>> {
        self.held.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Takes the waiting connections, and says whether none is left.
    fn accept(&self) -> bool {
        let mut held = self.held();
        while held.len() < self.limit + self.guests.load(Relaxed) {
            match self.listener.socket.accept() {
                Ok((socket, _)) if socket.set_nonblocking(true).is_ok() => {
                    held.push((Line::new(socket), None));
                }
                Ok(_) => {}
                Err(error) => return error.kind() == ErrorKind::WouldBlock,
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
            listener: Line::new(listener),
            held: Mutex::default(),
            limit: config.size as usize + 16,
            guests: AtomicUsize::new(0),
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

    /// Makes room for the lifelines of so many guests.
    pub fn expect_guests(&self, count: usize) {
        self.shared.guests.store(count, Relaxed);
    }

    /// Learns whose each new lifeline is, and ends those of strangers. It offers each of the others
    /// to `place`, and keeps those that come back.
    pub fn review(&self, mut place: impl FnMut(Peer, Line) -> Option<Line>) {
        let mut held = self.shared.held();
        for index in (0..held.len()).rev() {
            let ((mut line, mut peer), mut bytes) =
                (held.swap_remove(index), Introduction::default());
            match peer.is_none().then(|| line.socket.read(&mut bytes)) {
                None => {}
                Some(Ok(12)) if bytes[..8] == self.cookie.to_le_bytes() => {
                    peer = bytes.last_chunk().copied().map(Peer::from_le_bytes);
                }
                Some(Err(error)) if error.kind() == ErrorKind::WouldBlock => {}
                Some(_) => continue,
            }
            let kept = match peer {
                Some(peer) => place(peer, line),
                None => Some(line),
            };
            held.extend(kept.map(|line| (line, peer)));
        }
    }
}

impl Drop for Listener {
    fn drop(&mut self) {
        self.shared.accept();
        for (line, _) in self.shared.held().drain(..) {
            line.end(&[], Goodbye::Left);
        }
    }
}

/// What shows whether one peer is alive.
pub(super) enum Lifeline {
    Socket {
        line: Line,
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
                line: Line::new(socket),
                endpoint,
                introduction,
            }),
        }
    }

    pub fn open(path: &Path) -> Result<Self> {
        open_untrusted(path).map(Self::Segment).map_err(watch_error)
    }

    /// Watches the peer through its own line instead, or gives that back if this is no socket.
    pub fn replace(&mut self, theirs: Line) -> Option<Line> {
        let Self::Socket {
            line, introduction, ..
        } = self
        else {
            return Some(theirs);
        };
        (*line, *introduction) = (theirs, None);
        None
    }

    pub fn end(self, goodbye: Goodbye) {
        if let Self::Socket {
            line, introduction, ..
        } = self
        {
            line.end(introduction.as_slice().as_flattened(), goodbye);
        }
    }

    /// How the peer ended, if it has.
    pub fn poll(&mut self) -> Option<Break> {
        let (socket, endpoint, introduction) = match self {
            Self::Socket {
                line,
                endpoint,
                introduction,
            } => (&mut line.socket, *endpoint, introduction),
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
            Ok(_) if last == [Goodbye::Left as u8] => (Error::Left, None),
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
        let stopped = last != [Goodbye::GaveUp as u8];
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
