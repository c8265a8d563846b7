//! A descriptor for each connected peer's process. It tells of that peer's death, and leads to its
//! files with no walk through `/proc`, which costs more than the rest of a connection's system calls.

use std::fs::File;
use std::io;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::sync::LazyLock;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use taglane_sys::event::Epoll;
use taglane_sys::reserve::{self, Brief};
use taglane_sys::{Errno, errno, process};

use super::process::Handle;
use super::ration::{Ration, Rationed};
use super::yama;
use crate::Peer;

static WATCHES: Ration = Ration::new();

/// Whether to try copying a peer's descriptors. That needs the right to trace it: Yama would log a
/// refusal, and a filter of system calls may answer with a kill.
static MAY_COPY: LazyLock<AtomicBool> =
    LazyLock::new(|| AtomicBool::new(yama::scope() == 0 && !process::has_call_filter()));

/// The watches of one rank, which a single system call looks at.
pub struct Watches(Epoll);

impl Watches {
    pub fn new() -> io::Result<Self> {
        Epoll::new().map(Self)
    }

    /// Watches the process that now has a peer's id, if a descriptor can be spared.
    pub fn add(&self, peer: Peer, pid: u32) -> Option<Watch> {
        let watch = WATCHES.keep(process::watch(pid).ok()?)?;
        self.0.add_once(watch.as_raw_fd(), peer.into()).ok()?;
        Some(Watch(watch))
    }

    /// A peer whose process has ended. Each is given once, perhaps after its watch was dropped.
    pub fn next_ended(&self) -> Option<Peer> {
        self.0.next_ready().map(|peer| peer as Peer)
    }
}

pub struct Watch(Rationed<OwnedFd>);

impl Watch {
    /// One of the process's files. `None` proves nothing, and the caller must look in `/proc`.
    pub fn open(&self, handle: Handle) -> Option<Brief<File>> {
        MAY_COPY.load(Relaxed).then_some(())?;
        let file = reserve::open(|| process::copy_descriptor(self.0.as_fd(), handle.fd));
        if let Err(Some(Errno::PERM | Errno::ACCESS | Errno::NOSYS)) = file.as_ref().map_err(errno)
        {
            MAY_COPY.store(false, Relaxed);
        }
        file.ok().filter(|file| handle.expect_in(file).is_ok())
    }
}
