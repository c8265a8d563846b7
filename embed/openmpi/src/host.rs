//! What the engine needs from Open MPI: addresses, the datatype convertor, and a way to give up.
#![allow(unsafe_code)]

use std::ffi::c_void;
use std::fmt::Arguments;

use taglane::raw::{Bytes, Directory, Identity, Packer, Registry, Space, warn};
use taglane::{Error, Result};

/// `struct tl_host`. None of these calls back into this crate.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Host {
    pub publish: unsafe extern "C" fn(address: *const u8, len: usize) -> bool,
    /// The address in memory from `malloc`, or null.
    look_up: unsafe extern "C" fn(rank: u32, len: &mut usize) -> *mut u8,
    publish_later: unsafe extern "C" fn(address: *const u8, len: usize) -> bool,
    look_up_guest: unsafe extern "C" fn(guest: Identity, later: bool, len: &mut usize) -> *mut u8,
    pack: unsafe extern "C" fn(scatter: *mut c_void, offset: usize, to: *mut u8, len: usize),
    unpack: unsafe extern "C" fn(scatter: *mut c_void, offset: usize, from: *const u8, len: usize),
    abort: extern "C" fn(),
    pub job: u32,
    /// Another job has started this one.
    pub is_spawned: bool,
    /// The launcher ends the whole job when a rank dies.
    pub launcher_ends_job: bool,
    /// The engine is polled while Open MPI waits for its launcher.
    pub polls_in_launcher_waits: bool,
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

/// The address that `look_up` finds for the process that `name` describes.
///
/// # Safety
/// `look_up` must give null, or as many bytes from `malloc` as it says, which are then freed.
unsafe fn fetch(name: Arguments, look_up: impl FnOnce(&mut usize) -> *mut u8) -> Result<Vec<u8>> {
    let mut len = 0;
    let start = look_up(&mut len);
    if start.is_null() {
        return Err(Error::Bootstrap(format!(
            "{name} has published no address; every rank must run with --mca pml taglane"
        )));
    }
    // SAFETY: by the contract.
    unsafe {
        let address = std::slice::from_raw_parts(start, len).to_vec();
        libc::free(start.cast());
        Ok(address)
    }
}

/// What a call that publishes an address has answered.
pub fn check_published(is_accepted: bool) -> Result<()> {
    let refusal = || Error::Bootstrap("Open MPI did not accept this rank's address".into());
    is_accepted.then_some(()).ok_or_else(refusal)
}

impl Directory for Host {
    fn address(&mut self, rank: u32) -> Result<Vec<u8>> {
        // SAFETY: the callback takes any rank, and keeps that contract.
        unsafe { fetch(format_args!("rank {rank}"), |len| (self.look_up)(rank, len)) }
    }
}

impl Host {
    fn guest_address(&self, guest: Identity, later: bool) -> Result<Vec<u8>> {
        let Identity { job, rank } = guest;
        // SAFETY: the callback takes any process, and keeps that contract.
        unsafe {
            let look_up = |len: &mut usize| (self.look_up_guest)(guest, later, len);
            fetch(format_args!("rank {rank} of job {job}"), look_up)
        }
    }
}

impl Registry for Host {
    fn first_address(&mut self, of: Identity) -> Result<Vec<u8>> {
        self.guest_address(of, false)
    }

    fn later_address(&mut self, of: Identity) -> Result<Vec<u8>> {
        self.guest_address(of, true)
    }

    fn publish_later(&mut self, address: &[u8]) -> Result<()> {
        // SAFETY: the callback only reads the given range.
        check_published(unsafe { (self.publish_later)(address.as_ptr(), address.len()) })
    }
}

/// The base of a packed buffer is the adapter's `struct tl_scatter`, not the user's memory.
impl Packer for Host {
    fn is_worth_a_copy(&self) -> bool {
        true
    }

    unsafe fn pack(&self, base: *mut u8, offset: usize, to: Space<'_>) {
        // SAFETY: the callback's contract is this method's.
        unsafe { (self.pack)(base.cast(), offset, to.as_ptr(), to.len()) }
    }

    unsafe fn unpack(&self, base: *mut u8, offset: usize, from: Bytes<'_>) {
        // SAFETY: the callback's contract is this method's.
        unsafe { (self.unpack)(base.cast(), offset, from.as_ptr(), from.len()) }
    }
}
