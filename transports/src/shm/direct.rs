//! Copies to and from a peer's private memory, by cross-memory attach.
//!
//! The kernel checks the peer's addresses, so a bad key is an error even between threads.
#![allow(unsafe_code)]

use std::io;

use super::atomic::Ordering;
use super::os::Mapping;
use crate::Result;

/// A rank's token in private memory, there only while its transport is open. A process that took
/// over its id does not have it, and nor does a forked child.
pub struct Witness(Mapping);

impl Witness {
    pub fn new(token: u64) -> Result<Self> {
        let page = Mapping::private(8)?;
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
    pub witness: u64,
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
            // The witness comes last in the same call, so the peer held its buffer throughout.
            let mut seen = 0u64;
            let left = len - done;
            let here = [
                span(local as u64 + done as u64, left),
                span(&raw mut seen as u64, 8),
            ];
            let there = [span(remote + done as u64, left), span(self.witness, 8)];
            // SAFETY: the kernel writes only to the rest of the caller's range and to `seen`.
            let moved = count(unsafe {
                libc::process_vm_readv(self.pid as i32, here.as_ptr(), 2, there.as_ptr(), 2, 0)
            });
            match moved {
                Ok(moved) if moved < left => done += moved,
                Ok(_) if seen == self.token => return Ok(()),
                Err(error) if left > 0 || error.raw_os_error() != Some(libc::EFAULT) => {
                    return Err(error);
                }
                _ => return Err(io::Error::from_raw_os_error(libc::ESRCH)),
            }
        }
    }

    /// Writes the peer's memory. The error is `ESRCH` if the process is no longer the peer.
    ///
    /// # Safety
    /// `local` must be valid for reads of `len` bytes. If the peer is in this process, the remote
    /// range must be one that it registered for writing.
    pub unsafe fn write(self, local: *mut u8, remote: u64, len: usize) -> io::Result<()> {
        let mut done = 0;
        while done < len {
            // No call writes by pidfd. After this check, the peer would have to die, be reaped
            // and have its id come round again between two system calls.
            // SAFETY: an empty range is valid anywhere.
            unsafe { self.read(local, remote, 0) }?;
            let here = span(local as u64 + done as u64, len - done);
            let there = span(remote + done as u64, len - done);
            // SAFETY: the caller vouches for both ranges.
            done +=
                count(unsafe { libc::process_vm_writev(self.pid as i32, &here, 1, &there, 1, 0) })?;
        }
        Ok(())
    }
}

fn span(address: u64, len: usize) -> libc::iovec {
    libc::iovec {
        iov_base: address as *mut libc::c_void,
        iov_len: len,
    }
}

/// How many bytes a call moved: at least one.
fn count(result: isize) -> io::Result<usize> {
    match result {
        1.. => Ok(result as usize),
        // Only a filter that fakes success moves nothing without an error.
        0 => Err(io::Error::from_raw_os_error(libc::EPERM)),
        _ => Err(io::Error::last_os_error()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_process_without_the_witness_is_never_written() {
        let witness = Witness::new(7).unwrap();
        let peer = Target {
            pid: std::process::id(),
            witness: witness.address(),
            token: 7,
        };
        let (mut source, mut target) = (1u8, 0u8);
        let mut write = |to: Target| {
            // SAFETY: both bytes are live locals.
            let result = unsafe { to.write(&raw mut source, &raw mut target as u64, 1) };
            (result.map_err(|error| error.raw_os_error()), target)
        };
        assert_eq!(
            write(Target { token: 9, ..peer }),
            (Err(Some(libc::ESRCH)), 0)
        );
        assert_eq!(
            write(Target { witness: 8, ..peer }),
            (Err(Some(libc::ESRCH)), 0)
        );
        assert_eq!(write(peer), (Ok(()), 1));
    }
}
