//! Copies to and from a peer's private memory, by cross-memory attach.
//!
//! The kernel checks the peer's addresses, so a bad key is an error even between threads.
#![allow(unsafe_code)]

use std::io;

use taglane_sys::memory::Mapping;
use taglane_sys::process::{read_from, write_to};
use taglane_sys::{Errno, errno};

use super::atomic::{AtomicU64, Ordering};
use super::os;
use crate::{MAX_RANGES, Result};

/// A rank's token in private memory, there only while its transport is open. A process that took
/// over its id does not have it, and nor does a forked child.
pub struct TokenPage(Mapping);

impl TokenPage {
    pub fn new(token: u64) -> Result<Self> {
        let page = os::map_private(8)?;
        page.wipe_on_fork();
        page.words()[0].store(token, Ordering::Relaxed);
        Ok(Self(page))
    }

    pub fn address(&self) -> u64 {
        self.0.base().as_ptr() as u64
    }
}

/// A peer's process, and how to know it.
#[derive(Clone, Copy)]
pub struct Target {
    pub pid: u32,
    pub token_page: u64,
    pub token: u64,
}

impl Target {
    /// Reads the peer's memory. The error is `ESRCH` if the process is no longer the peer.
    ///
    /// # Safety
    /// `local` must be valid for writes of `len` bytes.
    pub unsafe fn read(self, local: *mut u8, remote: u64, len: usize) -> io::Result<()> {
        let mut done = 0;
        loop {
            // The token page comes last in the same call, so the peer held its buffer throughout.
            let mut seen = 0u64;
            let left = len - done;
            let here = [
                [local as u64 + done as u64, left as u64],
                [&raw mut seen as u64, 8],
            ];
            let there = [[remote + done as u64, left as u64], [self.token_page, 8]];
            // SAFETY: the kernel writes only to the rest of the caller's range and to `seen`.
            match unsafe { read_from(self.pid, &there, &here) } {
                // Only a filter that fakes success moves nothing without an error.
                Ok(0) => return Err(Errno::PERM.into()),
                Ok(moved) if moved < left => done += moved,
                Ok(_) if seen == self.token => return Ok(()),
                Err(error) if left > 0 || errno(&error) != Some(Errno::FAULT) => return Err(error),
                _ => return Err(Errno::SRCH.into()),
            }
        }
    }

    /// Reads up to [`MAX_RANGES`] ranges of the peer's memory, whose lengths add up to that of `to`.
    /// The error is `EFAULT` if one is not mapped, and otherwise as for [`read`](Self::read).
    pub fn gather(self, ranges: &[[u64; 2]], to: &mut [u8]) -> io::Result<()> {
        let (mut there, mut seen) = ([[self.token_page, 8]; MAX_RANGES + 1], 0u64);
        there[..ranges.len()].copy_from_slice(ranges);
        let here = [
            [to.as_mut_ptr() as u64, to.len() as u64],
            [&raw mut seen as u64, 8],
        ];
        // SAFETY: the kernel writes only to `to` and to `seen`.
        match unsafe { read_from(self.pid, &there[..=ranges.len()], &here) }? {
            0 => Err(Errno::PERM.into()),
            moved if moved < to.len() => Err(Errno::FAULT.into()),
            _ if seen == self.token => Ok(()),
            _ => Err(Errno::SRCH.into()),
        }
    }

    /// Writes to the range of the peer's memory in `remote`, and says how many bytes moved: none
    /// if the write was [revoked](super::segment::Header::revoke_write). The error is `ESRCH` if
    /// the process is no longer the peer.
    ///
    /// # Safety
    /// If the peer is in this process, the remote range must be one that it registered for writing.
    pub unsafe fn write(
        self,
        local: *mut u8,
        len: usize,
        remote: &[AtomicU64; 2],
    ) -> io::Result<usize> {
        // No call writes by pidfd. After this check, the peer would have to die, be reaped and
        // have its id come round again between two system calls.
        // SAFETY: an empty range is valid anywhere.
        unsafe { self.read(local, self.token_page, 0) }?;
        // SAFETY: by the caller's contract.
        match unsafe { write_to(self.pid, &[local as u64, len as u64], remote) }? {
            0 if remote[1].load(Ordering::Relaxed) != 0 => Err(Errno::PERM.into()),
            moved => Ok(moved),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_process_without_the_token_is_never_written() {
        let token_page = TokenPage::new(7).unwrap();
        let peer = Target {
            pid: std::process::id(),
            token_page: token_page.address(),
            token: 7,
        };
        let (mut source, mut target) = (1u8, 0u8);
        let mut write = |to: Target| {
            let remote = [&raw mut target as u64, 1].map(AtomicU64::new);
            // SAFETY: both bytes are live locals.
            let result = unsafe { to.write(&raw mut source, 1, &remote) };
            (result.map_err(|error| errno(&error)), target)
        };
        assert_eq!(
            write(Target { token: 9, ..peer }),
            (Err(Some(Errno::SRCH)), 0)
        );
        assert_eq!(
            write(Target {
                token_page: 8,
                ..peer
            }),
            (Err(Some(Errno::SRCH)), 0)
        );
        assert_eq!(write(peer), (Ok(1), 1));
    }
}
