//! What the engine needs from Open MPI: addresses, the datatype convertor, and a way to give up.
#![allow(unsafe_code)]

use std::ffi::c_void;

use taglane::raw::{Bytes, Directory, Packer, Space, warn};
use taglane::{Error, Result};

/// `struct tl_host`. None of these calls back into this crate.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Host {
    pub publish: unsafe extern "C" fn(address: *const u8, len: usize) -> bool,
    /// The address in memory from `malloc`, or null.
    look_up: unsafe extern "C" fn(rank: u32, len: &mut usize) -> *mut u8,
    pack: unsafe extern "C" fn(scatter: *mut c_void, offset: usize, to: *mut u8, len: usize),
    unpack: unsafe extern "C" fn(scatter: *mut c_void, offset: usize, from: *const u8, len: usize),
    abort: extern "C" fn(),
    /// The launcher ends the whole job when a rank dies.
    pub launcher_ends_job: bool,
}

impl Host {
    /// Runs `work`. A panic is a bug of ours that leaves requests which can never complete, so
    /// it ends the job, through Open MPI.
    #[inline(always)]
    pub fn guard<T>(&self, work: impl FnOnce() -> T) -> T {
        std::panic::catch_unwind(std::panic::AssertUnwindSafe(work))
            .unwrap_or_else(|_| self.give_up())
    }

    #[cold]
    fn give_up(&self) -> ! {
        warn("an internal error has stopped the engine; please report the message above");
        (self.abort)();
        std::process::abort()
    }
}

impl Directory for Host {
    fn address(&mut self, rank: u32) -> Result<Vec<u8>> {
        let mut len = 0;
        // SAFETY: the callback takes any rank.
        let start = unsafe { (self.look_up)(rank, &mut len) };
        if start.is_null() {
            return Err(Error::Bootstrap(format!(
                "rank {rank} has published no address; every rank must run with --mca pml taglane"
            )));
        }
        // SAFETY: the callback gave `len` bytes from `malloc`, which are ours to free.
        unsafe {
            let address = std::slice::from_raw_parts(start, len).to_vec();
            libc::free(start.cast());
            Ok(address)
        }
    }
}

/// The base of a packed buffer is the adapter's `struct tl_scatter`, not the user's memory.
impl Packer for Host {
    unsafe fn pack(&self, base: *mut u8, offset: usize, to: Space<'_>) {
        // SAFETY: the callback's contract is this method's.
        unsafe { (self.pack)(base.cast(), offset, to.as_ptr(), to.len()) }
    }

    unsafe fn unpack(&self, base: *mut u8, offset: usize, from: Bytes<'_>) {
        // SAFETY: the callback's contract is this method's.
        unsafe { (self.unpack)(base.cast(), offset, from.as_ptr(), from.len()) }
    }
}
