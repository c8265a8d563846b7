//! Changes to the process's environment that are safe beside other threads, and are undone.
#![allow(unsafe_code)]

use std::ffi::{CStr, OsStr, c_char};
use std::os::unix::ffi::OsStrExt;
use std::ptr;
use std::sync::atomic::{AtomicPtr, Ordering};

unsafe extern "C" {
    static environ: AtomicPtr<*const c_char>;
}

/// The process's environment as it was. Dropping it puts that back.
///
/// `setenv` may free the list that another thread's `getenv` is reading. So this points `environ`
/// at whole new lists, and leaks them.
pub struct Environment(Vec<*const c_char>);

impl Environment {
    /// Notes how it is now.
    pub fn save() -> Self {
        Self(entries())
    }

    /// Adds each `NAME=value` whose name the user has not set.
    pub fn add_defaults(&self, defaults: &[&'static CStr]) {
        let unset = defaults.iter().filter(|entry| {
            let name = entry.to_bytes().split(|&byte| byte == b'=').next();
            std::env::var_os(OsStr::from_bytes(name.unwrap_or_default())).is_none()
        });
        install([entries(), unset.map(|entry| entry.as_ptr()).collect()].concat());
    }

    /// Leaves the changes in place.
    pub fn keep(mut self) {
        self.0 = entries();
    }
}

impl Drop for Environment {
    fn drop(&mut self) {
        if entries() != self.0 {
            install(std::mem::take(&mut self.0));
        }
    }
}

fn entries() -> Vec<*const c_char> {
    // SAFETY: `environ` is null or a list that ends with null, and nothing past that is read. A
    // thread that changes the environment while C code may read it is at fault already.
    unsafe {
        let list = environ.load(Ordering::Acquire);
        let all = (0..).map_while(|index| (!list.is_null()).then(|| *list.add(index)));
        all.take_while(|entry| !entry.is_null()).collect()
    }
}

fn install(mut entries: Vec<*const c_char>) {
    entries.push(ptr::null());
    // SAFETY: POSIX lets a program assign `environ`. The list is writable and never freed, and its
    // strings are static or the environment's own, which are never freed either.
    unsafe { environ.store(entries.leak().as_mut_ptr(), Ordering::Release) };
}
