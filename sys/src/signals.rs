//! Removing the signal handlers that a vendor's library installs.
#![allow(unsafe_code)]

use std::ffi::{CStr, c_int};
use std::{mem, ptr};

/// The signal handlers as they were. Dropping it removes those that a library installed since.
pub struct Handlers<F: Fn(&str) -> bool> {
    is_unwanted: F,
    saved: [libc::sigaction; 32],
}

impl<F: Fn(&str) -> bool> Handlers<F> {
    /// `is_unwanted` is asked about the file that holds each new handler, since another thread of
    /// the host may install one meanwhile, and that one must stay.
    pub fn save(is_unwanted: F) -> Self {
        let saved = std::array::from_fn(|signal| action(signal as c_int));
        Self { is_unwanted, saved }
    }

    fn must_go(&self, handler: libc::sighandler_t) -> bool {
        // SAFETY: `Dl_info` holds only pointers, for which zero is valid.
        let mut found: libc::Dl_info = unsafe { mem::zeroed() };
        // SAFETY: `dladdr` only looks the address up, and fills `found`.
        if unsafe { libc::dladdr(handler as _, &mut found) } == 0 || found.dli_fname.is_null() {
            return false;
        }
        // SAFETY: the loader gave a terminated name, which lasts while its object is loaded.
        let file = unsafe { CStr::from_ptr(found.dli_fname) }.to_string_lossy();
        (self.is_unwanted)(&file)
    }
}

impl<F: Fn(&str) -> bool> Drop for Handlers<F> {
    fn drop(&mut self) {
        for (signal, saved) in (0..).zip(&self.saved).skip(1) {
            let handler = action(signal).sa_sigaction;
            if handler != saved.sa_sigaction && self.must_go(handler) {
                // SAFETY: this is the action that the process had for this signal before.
                unsafe { libc::sigaction(signal, saved, ptr::null_mut()) };
            }
        }
    }
}

fn action(signal: c_int) -> libc::sigaction {
    // SAFETY: zero is the default action, and with no new action `sigaction` only reads.
    unsafe {
        let mut action = mem::zeroed();
        libc::sigaction(signal, ptr::null(), &mut action);
        action
    }
}
