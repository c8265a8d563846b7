//! This process and its threads, and copies to and from the memory of another.
#![allow(unsafe_code)]

use std::fs::File;
use std::io;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::sync::OnceLock;
use std::sync::atomic::AtomicU64;
use std::time::Duration;

use rustix::io::{Errno, retry_on_intr};
use rustix::process::{
    self, DumpableBehavior, PTracer, Pid, PidfdFlags, PidfdGetfdFlags, Resource,
};
use rustix::rand::{GetRandomFlags, getrandom};

/// The calling thread. Under `/proc` it shows the process's descriptors even after the first
/// thread has exited, which the process's own id does not.
pub fn thread_id() -> u32 {
    rustix::thread::gettid().as_raw_nonzero().get() as u32
}

/// The processor that the calling thread runs on.
#[inline]
pub fn processor() -> u32 {
    // SAFETY: it takes no arguments. The C library needs no system call for it, even on aarch64.
    unsafe { libc::sched_getcpu() as u32 }
}

/// How many processors the host had online when this was first called. It is at least one.
pub fn processor_count() -> u32 {
    static COUNT: OnceLock<u32> = OnceLock::new();
    // SAFETY: it only reads a property of the system.
    *COUNT.get_or_init(|| unsafe { libc::sysconf(libc::_SC_NPROCESSORS_ONLN) }.max(1) as u32)
}

/// How long all the threads of this process have run. Reading it is a system call.
pub fn processor_time() -> Duration {
    crate::clock::read(rustix::time::ClockId::ProcessCPUTime)
}

/// The effective user and group.
pub fn credentials() -> (u32, u32) {
    (process::geteuid().as_raw(), process::getegid().as_raw())
}

/// How many descriptors this process may have.
pub fn descriptor_limit() -> u64 {
    (process::getrlimit(Resource::Nofile).current).unwrap_or(u64::MAX)
}

/// Whether other processes of this user may look into this one.
pub fn is_dumpable() -> bool {
    process::dumpable_behavior() == Ok(DumpableBehavior::Dumpable)
}

fn pid_of(number: u32) -> Option<Pid> {
    Pid::from_raw(number.try_into().ok()?)
}

/// Whether it is certain that no process has this id.
pub fn is_vacant(pid: u32) -> bool {
    pid_of(pid).is_none_or(|pid| process::test_kill_process(pid) == Err(Errno::SRCH))
}

/// A descriptor that becomes readable when the process that now has this id has ended.
pub fn watch(pid: u32) -> io::Result<OwnedFd> {
    let pid = pid_of(pid).ok_or(Errno::SRCH)?;
    Ok(process::pidfd_open(pid, PidfdFlags::empty())?)
}

/// A copy of a descriptor of the process that a [`watch`] is on, closed on exec.
pub fn copy_descriptor(watch: BorrowedFd<'_>, number: u32) -> io::Result<File> {
    let number = number.try_into().or(Err(Errno::BADF))?;
    Ok(process::pidfd_getfd(watch, number, PidfdGetfdFlags::empty())?.into())
}

/// Whether a seccomp filter judges this thread's system calls, or may.
pub fn has_call_filter() -> bool {
    // SAFETY: it takes no pointer.
    unsafe { libc::prctl(libc::PR_GET_SECCOMP) != 0 }
}

/// Where Yama lets only a process's ancestors read its memory, lets `pid` and its descendants too.
/// It replaces any earlier such grant.
pub fn admit_readers(pid: u32) {
    if let Some(pid) = pid_of(pid) {
        // Without Yama it fails, and nothing is needed.
        let _ = process::set_ptracer(PTracer::ProcessID(pid));
    }
}

/// A number that nobody can guess, and never zero.
pub fn random() -> io::Result<u64> {
    let mut bytes = [0; 8];
    // The kernel never cuts so short a read.
    retry_on_intr(|| getrandom(&mut bytes, GetRandomFlags::empty()))?;
    Ok(u64::from_ne_bytes(bytes) | 1)
}

/// Runs `body` with all signals blocked. A thread that it starts inherits that, so there is no
/// moment at which one of the host program's signals could reach that thread.
pub fn without_signals<T>(body: impl FnOnce() -> T) -> T {
    // SAFETY: zeroes are a valid set, and the pointers are to locals.
    let before = unsafe {
        let (mut all, mut before) = std::mem::zeroed::<(libc::sigset_t, libc::sigset_t)>();
        libc::sigfillset(&mut all);
        libc::pthread_sigmask(libc::SIG_SETMASK, &all, &mut before);
        before
    };
    let value = body();
    // SAFETY: the pointer is to the mask that was read above.
    unsafe { libc::pthread_sigmask(libc::SIG_SETMASK, &before, std::ptr::null_mut()) };
    value
}

/// An address and a length, laid out as the kernel's `iovec`.
pub type Span = [u64; 2];

const _: () = assert!(size_of::<Span>() == size_of::<libc::iovec>());

/// Copies ranges of another process to two of this one, and says how many bytes moved.
///
/// # Safety
/// The ranges in `to` must be valid for writes.
pub unsafe fn read_from(pid: u32, from: &[Span], to: &[Span; 2]) -> io::Result<usize> {
    let (count, from, to) = (from.len() as _, from.as_ptr().cast(), to.as_ptr().cast());
    // SAFETY: the lists have those lengths. The kernel checks `from`, and the caller vouches for `to`.
    moved(unsafe { libc::process_vm_readv(pid as i32, to, 2, from, count, 0) })
}

/// Copies a range of this process to one of another, and says how many bytes moved. The kernel
/// reads `to` when the call begins, so until then whoever shares it can shorten the write.
///
/// # Safety
/// If `pid` is this process, the range in `to` must be valid for writes.
pub unsafe fn write_to(pid: u32, from: &Span, to: &[AtomicU64; 2]) -> io::Result<usize> {
    let (from, to) = (from.as_ptr().cast(), to.as_ptr().cast());
    // SAFETY: each list has one entry. The kernel checks `from`, and the caller vouches for `to`.
    moved(unsafe { libc::process_vm_writev(pid as i32, from, 1, to, 1, 0) })
}

fn moved(result: isize) -> io::Result<usize> {
    usize::try_from(result).map_err(|_| io::Error::last_os_error())
}
