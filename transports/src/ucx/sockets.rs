//! Finds TCP connections whose path has died while data was on its way.
//!
//! TCP keepalive covers only an idle connection; with unacknowledged data Linux retries for a
//! quarter of an hour. `TCP_USER_TIMEOUT` is no cure: UCX 1.13 cannot set it, and it also ends a
//! connection to a live rank that is merely not reading. So we ask the kernel how long each of
//! the worker's sockets has gone unanswered, and shut the dead ones, which UCX then reports.
#![allow(unsafe_code)]

use std::fmt::Write as _;
use std::fs::File;
use std::io::Read;
use std::os::fd::RawFd;
use std::time::{Duration, Instant};

/// Offsets into Linux's `struct tcp_info`, whose later fields the `libc` crate lacks.
const STATE: usize = 0;
const RETRANSMITS: usize = 2;
const PROBES: usize = 3;
const RTO: usize = 8;
const LAST_ACK_RECV: usize = 56;
const SND_WND: usize = 228;

const ESTABLISHED: u8 = 1;
const SYN_SENT: u8 = 2;

type TcpInfo = [u8; SND_WND + 4];

pub(super) struct Watch {
    timeout: Duration,
    last: Instant,
    text: String,
    path: String,
    found: Vec<RawFd>,
}

impl Watch {
    pub fn new(timeout: Duration) -> Self {
        let text = String::with_capacity(4096);
        let (path, found) = (String::with_capacity(64), Vec::with_capacity(64));
        Self {
            timeout,
            last: Instant::now(),
            text,
            path,
            found,
        }
    }

    /// Looks at the sockets under the worker's descriptor, if it is time to.
    pub fn check(&mut self, worker: RawFd) {
        if self.last.elapsed() < self.timeout / 8 {
            return;
        }
        self.last = Instant::now();
        // The worker's epoll set holds one set per interface, and those hold the sockets.
        self.found.clear();
        self.add_members(worker);
        let interfaces = self.found.len();
        for index in 0..interfaces {
            self.add_members(self.found[index]);
        }
        for &socket in &self.found[interfaces..] {
            if tcp_info(socket).is_some_and(|info| is_dead(&info, self.timeout)) {
                // SAFETY: the socket is the worker's, which closes it only during our own calls.
                unsafe { libc::shutdown(socket, libc::SHUT_RDWR) };
            }
        }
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
