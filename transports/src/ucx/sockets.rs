//! Finds TCP connections whose path has died while data was on its way.
//!
//! TCP keepalive covers only an idle connection; with unacknowledged data Linux retries for a
//! quarter of an hour. `TCP_USER_TIMEOUT` is no cure: UCX 1.13 cannot set it, and it also ends a
//! connection to a live rank that is merely not reading. So we ask the kernel how long each of
//! the worker's sockets has gone unanswered, and shut the dead ones, which UCX then reports.
//!
//! The same sockets are kept from this process's children, which would hide its death.
#![allow(unsafe_code)]

use std::fmt::Write as _;
use std::fs::{self, File};
use std::io::Read;
use std::os::fd::{BorrowedFd, RawFd};
use std::time::{Duration, Instant};

use socket2::SockRef;

use crate::fork::Withheld;

/// Offsets into Linux's `struct tcp_info`, whose later fields the `libc` crate lacks.
const STATE: usize = 0;
const RETRANSMITS: usize = 2;
const PROBES: usize = 3;
const RTO: usize = 8;
const LAST_ACK_RECV: usize = 56;
const SND_WND: usize = 228;

const ESTABLISHED: u8 = 1;
const SYN_SENT: u8 = 2;
const LISTEN: u8 = 10;

type TcpInfo = [u8; SND_WND + 4];

/// A new link gets its sockets within this many checks, unless its peer makes no calls.
const CHECKS_TO_CONNECT: u8 = 10;

pub(super) struct Watch {
    worker: RawFd,
    timeout: Duration,
    last: Instant,
    /// How many links there were, and how many more checks are to be made early for their sake.
    links: (usize, u8),
    search: Search,
    _withheld: Vec<Withheld>,
}

impl Watch {
    /// `listeners` are the worker's own, which are not under its descriptor.
    pub fn new(worker: RawFd, listeners: &[RawFd], timeout: Duration) -> Self {
        listeners.iter().copied().for_each(close_on_exec);
        let connections = Withheld::all(worker, |worker| Search::new().run(worker).collect());
        let listeners = listeners.iter().copied().map(Withheld::one);
        Self {
            worker,
            timeout,
            last: Instant::now(),
            links: (0, 0),
            search: Search::new(),
            _withheld: listeners.chain([connections]).collect(),
        }
    }

    /// Looks at the worker's connections, if it is time to.
    pub fn check(&mut self, links: usize) {
        self.links = match self.links {
            (before, early) if before == links => (links, early.saturating_sub(1)),
            _ => (links, CHECKS_TO_CONNECT),
        };
        if self.links.1 == 0 && self.last.elapsed() < self.timeout / 8 {
            return;
        }
        self.last = Instant::now();
        for socket in self.search.run(self.worker) {
            close_on_exec(socket);
            if tcp_info(socket).is_some_and(|info| is_dead(&info, self.timeout)) {
                // SAFETY: the socket is the worker's, which closes it only during our own calls.
                unsafe { libc::shutdown(socket, libc::SHUT_RDWR) };
            }
        }
    }
}

/// UCX leaves this undone, and `posix_spawn` runs no fork handler.
fn close_on_exec(socket: RawFd) {
    // SAFETY: it takes no pointers.
    unsafe { libc::fcntl(socket, libc::F_SETFD, libc::FD_CLOEXEC) };
}

/// Every listening TCP socket of this process, with its port.
pub(super) fn listeners() -> Vec<(RawFd, u16)> {
    let listening = |entry: fs::DirEntry| {
        let socket = entry.file_name().to_str()?.parse().ok()?;
        tcp_info(socket).filter(|info| info[STATE] == LISTEN)?;
        // SAFETY: a descriptor that has closed since merely fails the query.
        let borrowed = unsafe { BorrowedFd::borrow_raw(socket) };
        let address = SockRef::from(&borrowed).local_addr().ok()?;
        Some((socket, address.as_socket()?.port()))
    };
    let entries = fs::read_dir("/proc/self/fd").into_iter().flatten();
    entries.flatten().filter_map(listening).collect()
}

/// The listeners that were not there `before` a worker was made, and that its address names.
pub(super) fn listeners_of(address: &[u8], before: &[(RawFd, u16)]) -> Vec<RawFd> {
    let named = |port: u16| address.windows(2).any(|pair| pair == port.to_be_bytes());
    let new = listeners().into_iter().filter(|one| !before.contains(one));
    (new.filter_map(|(socket, port)| named(port).then_some(socket))).collect()
}

/// Room to find a worker's connections in, so that a warm wait allocates nothing.
struct Search {
    text: String,
    path: String,
    found: Vec<RawFd>,
}

impl Search {
    fn new() -> Self {
        Self {
            text: String::with_capacity(4096),
            path: String::with_capacity(64),
            found: Vec::with_capacity(64),
        }
    }

    /// The worker's epoll set holds one set per interface, and those hold the sockets.
    fn run(&mut self, worker: RawFd) -> impl Iterator<Item = RawFd> {
        self.found.clear();
        self.add_members(worker);
        let interfaces = self.found.len();
        for index in 0..interfaces {
            self.add_members(self.found[index]);
        }
        let members = self.found[interfaces..].iter().copied();
        members.filter(|&member| tcp_info(member).is_some())
    }

    fn add_members(&mut self, epoll: RawFd) {
        self.path.clear();
        self.text.clear();
        if write!(self.path, "/proc/self/fdinfo/{epoll}").is_ok()
            && File::open(&self.path)
                .is_ok_and(|mut file| file.read_to_string(&mut self.text).is_ok())
        {
            let member = |line: &str| {
                line.strip_prefix("tfd:")?
                    .split_whitespace()
                    .next()?
                    .parse::<RawFd>()
                    .ok()
            };
            self.found.extend(self.text.lines().filter_map(member));
        }
    }
}

fn tcp_info(socket: RawFd) -> Option<TcpInfo> {
    // A kernel too old to report the peer's window leaves it looking open.
    let mut info = [u8::MAX; size_of::<TcpInfo>()];
    let (data, mut len) = (info.as_mut_ptr().cast(), info.len() as libc::socklen_t);
    // SAFETY: the kernel writes at most `len` bytes.
    let result =
        unsafe { libc::getsockopt(socket, libc::IPPROTO_TCP, libc::TCP_INFO, data, &mut len) };
    (result == 0).then_some(info)
}

/// A live peer's kernel answers every probe, and every segment that fits its window.
fn is_dead(info: &TcpInfo, timeout: Duration) -> bool {
    let field = |at: usize| u32::from_ne_bytes(std::array::from_fn(|i| info[at + i]));
    let silent = Duration::from_millis(field(LAST_ACK_RECV).into()) >= timeout;
    let ignored = info[PROBES] >= 2 || info[RETRANSMITS] >= 2 && field(SND_WND) != 0;
    // The wait doubles after each SYN, so it is also about the time spent, and UCX tries again.
    let spent = Duration::from_micros(field(RTO).into());
    match info[STATE] {
        ESTABLISHED => silent && ignored,
        SYN_SENT => info[RETRANSMITS] > 0 && spent >= timeout / 4,
        _ => false,
    }
}
