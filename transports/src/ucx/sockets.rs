//! Finds TCP connections whose path has died while data was on its way.
//!
//! TCP keepalive covers only an idle connection; with unacknowledged data Linux retries for a
//! quarter of an hour. `TCP_USER_TIMEOUT` is no cure: UCX 1.13 cannot set it, and it also ends a
//! connection to a live rank that is merely not reading. So we ask the kernel how long each of
//! the worker's sockets has gone unanswered, and shut the dead ones, which UCX then reports.
//!
//! The same sockets are kept from this process's children, which would hide its death.

use std::os::fd::RawFd;
use std::time::{Duration, Instant};

use socket2::{SockAddr, SockFilter};
use taglane_sys::descriptor::close_on_exec;
use taglane_sys::fork::Withheld;
use taglane_sys::reserve;
use taglane_sys::tcp::{Info, State};

use crate::common::sockets::{Connections, descriptors, with};

pub(super) struct Watch {
    timeout: Duration,
    last: Instant,
    connections: Connections,
    listeners: Vec<RawFd>,
    _withheld: Vec<Withheld>,
}

impl Watch {
    /// `listeners` are the worker's own, which are not under its descriptor.
    pub fn new(worker: RawFd, listeners: &[RawFd], timeout: Duration) -> Self {
        listeners.iter().for_each(|&one| _ = close_on_exec(one));
        Self {
            timeout,
            last: Instant::now(),
            connections: Connections::under(worker),
            listeners: listeners.to_vec(),
            _withheld: listeners.iter().copied().map(Withheld::one).collect(),
        }
    }

    /// Has every peer see the end of a worker that is not destroyed. UCX would abort if a listener
    /// were shut, so later callers are ignored, and fail as on a dead path.
    pub fn shut_all(&mut self) {
        self.listeners.iter().copied().for_each(ignore_callers);
        for &socket in self.connections.refresh() {
            with(socket, |socket| socket.shutdown(std::net::Shutdown::Both));
        }
    }

    /// Looks at the worker's connections, if it is time to.
    pub fn check(&mut self) {
        if self.last.elapsed() < self.timeout / 8 {
            return;
        }
        self.last = Instant::now();
        for &socket in self.connections.refresh() {
            if Info::of(socket).is_some_and(|info| is_dead(&info, self.timeout)) {
                with(socket, |socket| socket.shutdown(std::net::Shutdown::Both));
            }
        }
    }
}

/// Whether a worker's address has the port of a socket's end in it.
fn names(address: &[u8], end: Option<SockAddr>) -> bool {
    let port = end.and_then(|end| Some(end.as_socket()?.port().to_be_bytes()));
    port.is_some_and(|port| address.windows(2).any(|pair| pair == port))
}

/// Runs a call in which UCX opens up to `count` connections to or from the worker at `address`,
/// and keeps them from programs that this process starts. UCX leaves that undone, and `system`
/// and `posix_spawn` run no fork handler.
pub(super) fn opening<T>(count: usize, address: &[u8], call: impl FnOnce() -> T) -> T {
    // The kernel gives out the lowest free numbers.
    let vacant: Vec<_> = reserve::vacancies().take(count).collect();
    let result = call();
    for socket in vacant {
        // A socket that is still connecting does not tell its far end.
        if Info::of(socket).is_some_and(|info| info.state == State::SynSent)
            || names(address, with(socket, |socket| socket.local_addr()))
            || names(address, with(socket, |socket| socket.peer_addr()))
        {
            let _ = close_on_exec(socket);
        }
    }
    result
}

/// Has a listener drop new connections, until its filter is detached.
pub(super) fn ignore_callers(listener: RawFd) {
    let drop_all = [SockFilter::new(libc::BPF_RET as u16, 0, 0, 0)];
    with(listener, |socket| socket.attach_filter(&drop_all));
}

/// How many connections wait for a listener to accept them.
pub(super) fn waiting(listener: RawFd) -> usize {
    Info::of(listener).map_or(0, |info| info.waiting)
}

/// Every listening TCP socket of this process, with its address.
pub(super) fn listeners() -> Vec<(RawFd, SockAddr)> {
    let listening = |socket| {
        Info::of(socket).filter(|info| info.state == State::Listen)?;
        Some((socket, with(socket, |socket| socket.local_addr())?))
    };
    descriptors().filter_map(listening).collect()
}

/// The listeners that were not there `before` a worker was made, and that its address names.
pub(super) fn listeners_of(address: &[u8], before: &[(RawFd, SockAddr)]) -> Vec<RawFd> {
    let new = listeners().into_iter().filter(|one| !before.contains(one));
    (new.filter_map(|(socket, end)| names(address, Some(end)).then_some(socket))).collect()
}

/// A live peer's kernel answers every probe, and every segment that fits its window.
fn is_dead(info: &Info, timeout: Duration) -> bool {
    let ignored = info.probes >= 2 || info.retransmits >= 2 && info.is_window_open;
    match info.state {
        State::Established => info.silence >= timeout && ignored,
        // The wait doubles after each SYN, so it is also about the time spent, and UCX tries again.
        State::SynSent => info.retransmits > 0 && info.timeout >= timeout / 4,
        _ => false,
    }
}
