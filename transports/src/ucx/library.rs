//! Loads `libucp` without letting it take over the process.
//!
//! As it loads, UCX installs signal handlers and patches `mmap` in the C library, unless the
//! environment tells it not to. No call can forestall that, and none can undo the patches.
#![allow(unsafe_code)]

use std::ffi::{CStr, OsStr, c_char, c_uint};
use std::os::unix::ffi::OsStrExt;
use std::sync::atomic::{AtomicPtr, Ordering};
use std::sync::{Mutex, PoisonError};
use std::{env, ptr};

use libloading::os::unix::Library as Handle;
use ucx_sys::{UCP_API_MAJOR, UCP_API_MINOR, Ucp, ucs_status_t};

use super::LIB;
use crate::{Error, Result};

const DEFAULT_PATH: &str = "libucp.so.0";

/// A loaded UCX. It is never unloaded, because UCX keeps threads and exit handlers.
pub(super) struct Library {
    pub ucp: Ucp,
    pub version: [c_uint; 3],
    path: String,
}

impl Library {
    pub fn load(path: Option<&str>) -> Result<&'static Self> {
        static LOADED: Mutex<Vec<&'static Library>> = Mutex::new(Vec::new());
        let path = path.filter(|path| !path.is_empty()).unwrap_or(DEFAULT_PATH);
        let mut loaded = LOADED.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(library) = loaded.iter().find(|library| library.path == path) {
            return Ok(library);
        }
        let library = Self::open(path).map_err(|cause| {
            Error::Unavailable(format!(
                "cannot use {path}: {cause}; install UCX {UCP_API_MAJOR}.{UCP_API_MINOR} or \
                 later, or set {} to the path of its libucp",
                LIB.name
            ))
        })?;
        let library = Box::leak(Box::new(library));
        loaded.push(library);
        Ok(library)
    }

    fn open(path: &str) -> std::result::Result<Self, String> {
        let flags = libc::RTLD_LAZY | libc::RTLD_LOCAL | libc::RTLD_NODELETE;
        // SAFETY: the user chose this library, and so vouches for its constructors.
        let load = || unsafe { Handle::open(Some(path), flags) };
        let handle = with_variables(&restraints(), load).map_err(|e| e.to_string())?;

        type GetVersion = unsafe extern "C" fn(*mut c_uint, *mut c_uint, *mut c_uint);
        let (mut major, mut minor, mut release) = (0, 0, 0);
        // SAFETY: the function has had this signature in every release, and only fills the three.
        unsafe {
            let get = handle.get::<GetVersion>(b"ucp_get_version\0");
            get.map_err(|e| e.to_string())?(&mut major, &mut minor, &mut release);
        }
        if major != UCP_API_MAJOR || minor < UCP_API_MINOR {
            return Err(format!("it is UCX {major}.{minor}.{release}"));
        }
        Ok(Self {
            // SAFETY: the version is one whose functions have the signatures in the bindings.
            ucp: unsafe { Ucp::from_library(handle) }.map_err(|e| e.to_string())?,
            version: [major, minor, release],
            path: path.to_owned(),
        })
    }

    /// UCX's words for a status.
    pub fn explain(&self, status: ucs_status_t) -> String {
        // SAFETY: it returns a terminated string in static storage for any value.
        let text = unsafe { CStr::from_ptr(self.ucp.ucs_status_string(status)) };
        text.to_string_lossy().into_owned()
    }
}

/// Whether the user lets UCX hook the allocator, without which a registration cache goes stale.
pub(super) fn hooks_wanted() -> bool {
    let off = |value: &str| ["n", "no", "0", "off"].contains(&&*value.to_ascii_lowercase());
    env::var("UCX_MEM_EVENTS").is_ok_and(|value| !off(&value))
}

/// The variables that keep UCX in its place, less those on which the user has spoken.
fn restraints() -> Vec<&'static CStr> {
    let all: [(&CStr, &[&str]); 3] = [
        (
            c"UCX_HANDLE_ERRORS=",
            &["UCX_HANDLE_ERRORS", "UCX_ERROR_SIGNALS"],
        ),
        (c"UCX_DEBUG_SIGNO=0", &["UCX_DEBUG_SIGNO"]),
        (c"UCX_MEM_EVENTS=n", &["UCX_MEM_EVENTS"]),
    ];
    let unspoken = |names: &[&str]| names.iter().all(|name| env::var_os(name).is_none());
    all.into_iter()
        .filter(|(_, names)| unspoken(names))
        .map(|(entry, _)| entry)
        .collect()
}

/// Runs `action` with some `NAME=value` entries added to the environment.
///
/// `setenv` may free the array that another thread's `getenv` is reading. So this points
/// `environ` at a longer copy and back again, and both arrays stay whole for ever.
fn with_variables<T>(entries: &[&'static CStr], action: impl FnOnce() -> T) -> T {
    unsafe extern "C" {
        static environ: AtomicPtr<*const c_char>;
    }
    // SAFETY: the C library's variable is an aligned pointer that lasts as long as the process.
    let current = unsafe { &environ };
    let original = current.load(Ordering::Acquire);
    let mut extended: Vec<_> = entries.iter().map(|entry| entry.as_ptr()).collect();
    if !original.is_null() {
        // SAFETY: the array ends with a null entry, and nothing past that is read.
        let existing = (0..).map(|index| unsafe { *original.add(index) });
        extended.extend(existing.take_while(|entry| !entry.is_null()));
    }
    extended.push(ptr::null());
    let copy = extended.clone().leak().as_mut_ptr();

    current.store(copy, Ordering::Release);
    let result = action();

    // SAFETY: the copy is never freed, and has this length.
    let intact = unsafe { std::slice::from_raw_parts(copy, extended.len()) } == extended;
    if intact && current.load(Ordering::Acquire) == copy {
        current.store(original, Ordering::Release);
    } else {
        for entry in entries {
            let name = entry.to_bytes().split(|&byte| byte == b'=').next();
            // SAFETY: something in `action` has just changed the environment, which is sound only
            // if no other thread uses it. Its change has to stay, and the original may be freed.
            unsafe { env::remove_var(OsStr::from_bytes(name.unwrap_or_default())) };
        }
    }
    result
}
