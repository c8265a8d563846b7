//! What taglane asks of the kernel and the processor.
//!
//! System calls go through `rustix`, which needs no `unsafe` and nothing of a recent C library.
//! Only those that it lacks go through `libc`.
//!
//! This crate is a part of `taglane`, which is the crate to depend on. Its interface may change
//! in any release.

pub mod cache;
mod cgroup;
pub mod clock;
pub mod copy;
pub mod descriptor;
pub mod environment;
pub mod event;
pub mod exit;
pub mod file;
pub mod float;
pub mod fork;
mod gauge;
pub mod memory;
pub mod process;
pub mod reserve;
pub mod signals;
mod snapshot;
pub mod socket;
mod stores;
pub mod symbol;
pub mod tcp;
pub mod threading;

pub use gauge::Gauge;
pub use rustix::io::Errno;
pub use stores::Stores;

/// The error number of a failed call, if it has one.
pub fn errno(error: &std::io::Error) -> Option<Errno> {
    Errno::from_io_error(error)
}

/// Whether a call failed for want of memory or descriptors, and so says nothing about a peer.
pub fn is_shortage(error: &std::io::Error) -> bool {
    const SHORTAGES: [Errno; 8] = [
        Errno::MFILE,
        Errno::NFILE,
        Errno::NOMEM,
        Errno::NOBUFS,
        Errno::NOSPC,
        Errno::FBIG,
        Errno::AGAIN,
        Errno::TOOMANYREFS,
    ];
    errno(error).is_some_and(|errno| SHORTAGES.contains(&errno))
}
