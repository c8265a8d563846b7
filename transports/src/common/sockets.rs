//! Finds the TCP sockets that a vendor's library has opened, and keeps them from children.
//!
//! A peer learns of this rank's death when they close, and a child's copies would hold them open.

use std::fmt::Write as _;
use std::fs::File;
use std::io::{self, Read};
use std::os::fd::RawFd;

use socket2::SockRef;
use taglane_sys::descriptor::{close_on_exec, with_number};
use taglane_sys::fork::Withheld;

/// Makes one query or setting on a socket that is known only by number.
pub fn with<T>(socket: RawFd, call: impl FnOnce(SockRef) -> io::Result<T>) -> Option<T> {
    with_number(socket, |socket| Ok(call(SockRef::from(&socket))))
        .ok()?
        .ok()
}

/// Every descriptor of this process.
pub fn descriptors() -> impl Iterator<Item = RawFd> {
    let entries = std::fs::read_dir("/proc/self/fd").into_iter().flatten();
    (entries.flatten()).filter_map(|entry| entry.file_name().to_str()?.parse().ok())
}

/// The TCP sockets under a library's epoll descriptor, which no forked child inherits.
pub struct Connections {
    epoll: RawFd,
    search: Search,
    _withheld: Withheld,
}

impl Connections {
    pub fn under(epoll: RawFd) -> Self {
        Self {
            epoll,
            search: Search::new(),
            _withheld: Withheld::all(epoll, |epoll| Search::new().run(epoll).to_vec()),
        }
    }

    /// Lists them, and closes them on exec, since `system` and `posix_spawn` run no fork handler.
    pub fn refresh(&mut self) -> &[RawFd] {
        let sockets = self.search.run(self.epoll);
        sockets.iter().for_each(|&one| _ = close_on_exec(one));
        sockets
    }
}

/// Room to search in, so that a warm wait allocates nothing.
struct Search {
    text: String,
    found: Vec<RawFd>,
}

impl Search {
    fn new() -> Self {
        let (text, found) = (String::with_capacity(4096), Vec::with_capacity(64));
        Self { text, found }
    }

    /// An epoll set may hold further sets, but the kernel allows no loop of them.
    fn run(&mut self, epoll: RawFd) -> &[RawFd] {
        self.found.clear();
        self.found.push(epoll);
        let mut index = 0;
        while let Some(&member) = self.found.get(index) {
            if with(member, |socket| socket.tcp_nodelay()).is_some() {
                index += 1;
                continue;
            }
            self.found.swap_remove(index);
            self.text.clear();
            let _ = write!(self.text, "/proc/self/fdinfo/{member}");
            let _ = File::open(&self.text).and_then(|mut file| file.read_to_string(&mut self.text));
            let members = self
                .text
                .lines()
                .filter_map(|line| line.strip_prefix("tfd:"));
            let number = |line: &str| line.split_whitespace().next()?.parse::<RawFd>().ok();
            self.found.extend(members.filter_map(number));
        }
        &self.found
    }
}
