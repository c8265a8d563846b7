//! What the kernel knows of a TCP socket that is known only by number.
#![allow(unsafe_code)]

use std::os::fd::RawFd;
use std::time::Duration;

/// Whether a socket is connected, connecting or listening.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
pub enum State {
    Established,
    SynSent,
    Listen,
    Other,
}

/// Some of Linux's `struct tcp_info`, whose later fields the `libc` crate lacks.
#[derive(Clone, Copy, Debug)]
pub struct Info {
    /// How far its connection has come.
    pub state: State,
    /// How often the oldest unacknowledged segment has been sent again.
    pub retransmits: u8,
    /// How many keep-alives or window probes are unanswered.
    pub probes: u8,
    /// The wait before the next retransmission.
    pub timeout: Duration,
    /// Of a listener: how many connections wait to be accepted.
    pub waiting: usize,
    /// The time since the last acknowledgement.
    pub silence: Duration,
    /// Whether the peer has room for more. A kernel too old to tell leaves it looking open.
    pub is_window_open: bool,
}

impl Info {
    /// It is `None` for anything but a TCP socket.
    pub fn of(socket: RawFd) -> Option<Self> {
        let mut info = [u8::MAX; 232];
        let (data, mut len) = (info.as_mut_ptr().cast(), info.len() as libc::socklen_t);
        // SAFETY: the kernel writes at most `len` bytes.
        let result =
            unsafe { libc::getsockopt(socket, libc::IPPROTO_TCP, libc::TCP_INFO, data, &mut len) };
        let field = |at: usize| u32::from_ne_bytes(std::array::from_fn(|i| info[at + i]));
        (result == 0).then(|| Self {
            state: match info[0] {
                1 => State::Established,
                2 => State::SynSent,
                10 => State::Listen,
                _ => State::Other,
            },
            retransmits: info[2],
            probes: info[3],
            timeout: Duration::from_micros(field(8).into()),
            waiting: field(24) as usize,
            silence: Duration::from_millis(field(56).into()),
            is_window_open: field(228) != 0,
        })
    }
}
