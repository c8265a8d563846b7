//! The last moments of a process that calls `exit`, or returns from `main`.
#![allow(unsafe_code)]

use std::ffi::{c_int, c_void};
use std::sync::OnceLock;
use std::time::{Duration, Instant};
use std::{mem, ptr, thread};

use rustix::fs::{FileType, fstat};
use rustix::io::ioctl_fionread;

use crate::descriptor::with_number;

/// The handler, and the process that it belongs to.
static LAST: OnceLock<(Handler, u32)> = OnceLock::new();

/// Takes the exit status.
pub type Handler = fn(i32);

#[used]
#[unsafe(link_section = ".fini_array")]
static DESTRUCTOR: extern "C" fn() = queue_last;

/// Has `handler` called with the exit status, after the program's own exit handlers and the
/// destructors of all libraries. A process has one such handler, which a forked child does not run.
///
/// Only glibc tells the status. With another C library the handler is given zero.
pub fn run_last(handler: Handler) {
    // A static link keeps the destructor only if something refers to it.
    std::hint::black_box(&DESTRUCTOR);
    if LAST.set((handler, std::process::id())).is_ok() {
        stay_loaded();
    }
}

/// Keeps `dlclose` from unloading this code, if it is in a shared library.
pub(crate) fn stay_loaded() {
    // SAFETY: `Dl_info` holds only pointers, for which zero is valid. `dladdr` fills it with a
    // terminated name, and with these flags `dlopen` loads nothing.
    unsafe {
        let mut found: libc::Dl_info = mem::zeroed();
        if libc::dladdr((&raw const DESTRUCTOR).cast(), &mut found) != 0 {
            let flags = libc::RTLD_LAZY | libc::RTLD_NOLOAD | libc::RTLD_NODELETE;
            libc::dlopen(found.dli_fname, flags);
        }
    }
}

/// All destructors are run by one exit handler, so a handler that one of them adds comes after all.
extern "C" fn queue_last() {
    #[cfg(target_env = "gnu")]
    {
        unsafe extern "C" {
            fn on_exit(handler: extern "C" fn(c_int, *mut c_void), argument: *mut c_void) -> c_int;
        }
        // SAFETY: the handler ignores its pointer, and `stay_loaded` has kept its code in place.
        if LAST.get().is_none() || unsafe { on_exit(call_last, ptr::null_mut()) } == 0 {
            return;
        }
    }
    call_last(0, ptr::null_mut());
}

extern "C" fn call_last(status: c_int, _: *mut c_void) {
    if let Some((handler, _)) = LAST.get().filter(|last| last.1 == std::process::id()) {
        // The parent gets only the low byte.
        handler(status & 0xff);
    }
}

/// Writes out what C's streams hold, and waits up to `limit` until whoever reads standard output
/// and error through a pipe has taken it all.
pub fn flush_output(limit: Duration) {
    let began = Instant::now();
    // This takes each stream's lock, which a thread that is blocked in a read may hold for ever.
    // SAFETY: null stands for all streams.
    let flusher = thread::Builder::new().spawn(|| unsafe { libc::fflush(ptr::null_mut()) });
    let is_flushing = || flusher.as_ref().is_ok_and(|thread| !thread.is_finished());
    while (is_flushing() || [1, 2].into_iter().any(has_unread_bytes)) && began.elapsed() < limit {
        thread::sleep(Duration::from_millis(1));
    }
}

fn has_unread_bytes(fd: c_int) -> bool {
    let unread = with_number(fd, |fd| match FileType::from_raw_mode(fstat(fd)?.st_mode) {
        FileType::Fifo => ioctl_fionread(fd),
        _ => Ok(0),
    });
    unread.is_ok_and(|bytes| bytes > 0)
}
