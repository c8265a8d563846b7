//! Loads libfabric, and undoes what it and its providers do to the process around them.
#![allow(unsafe_code)]

use std::ffi::{CStr, OsStr, c_char, c_int};
use std::os::unix::ffi::OsStrExt;
use std::sync::{Mutex, PoisonError};
use std::{mem, ptr};

use ofi_sys::Library;

use crate::{Config, Error, Result};

/// What libfabric sees while it starts, unless the user has set the variable.
const DEFAULTS: &[&CStr] = &[
    // The PSM library installs crash handlers from its constructor.
    c"IPATH_NO_BACKTRACE=1",
    // A registration cache needs hooks in the allocator to stay right.
    c"FI_MR_CACHE_MONITOR=disabled",
    c"FI_MR_CACHE_MAX_COUNT=0",
    // A staged send completes while its bytes still wait for our next call.
    c"FI_TCP_STAGING_SBUF_SIZE=0",
    c"FI_NET_STAGING_SBUF_SIZE=0",
    // Over TCP, rxm would otherwise touch 64 MiB of receive buffers.
    c"FI_OFI_RXM_MSG_RX_SIZE=128",
    // With cross-memory attach, a slow peer can write to our memory after we have closed.
    c"FI_SHM_DISABLE_CMA=1",
];

unsafe extern "C" {
    static mut environ: *const *const c_char;
}

/// A libfabric in this process.
#[derive(Clone, Copy, Debug)]
pub(super) struct Loaded {
    pub api: Library,
    /// It started under our settings, so a TCP send completes only once the kernel has it.
    pub unstaged: bool,
}

/// Runs `open` with the library that `config` names. The process has the same signal handlers and
/// environment afterwards. Calls are serialised.
pub(super) fn with<T>(config: &Config, open: impl FnOnce(Loaded) -> Result<T>) -> Result<T> {
    static LOADED: Mutex<Vec<(String, Loaded)>> = Mutex::new(Vec::new());

    let path = config.option(&super::LIB).filter(|path| !path.is_empty());
    let path = path.unwrap_or(ofi_sys::SONAME);
    let mut loaded = LOADED.lock().unwrap_or_else(PoisonError::into_inner);
    let _handlers = Handlers::save(path);
    let environment = Environment::save();
    if let Some(&(_, known)) = loaded.iter().find(|(name, _)| name == path) {
        return open(known);
    }

    let is_unset = |name| std::env::var_os(name).is_none_or(|value| value == "0");
    let unstaged = !Library::is_loaded(path.as_ref())
        && is_unset("FI_TCP_STAGING_SBUF_SIZE")
        && is_unset("FI_NET_STAGING_SBUF_SIZE");
    environment.add_defaults();
    // SAFETY: the file is the system's libfabric, or one that the user named as such.
    let api = unsafe { Library::load(path.as_ref()) }.map_err(|why| {
        Error::Unavailable(format!(
            "cannot use {path}: {why}; install libfabric or set {} to its path",
            super::LIB.name
        ))
    })?;
    let library = Loaded { api, unstaged };
    // Providers read their settings at the first query, which must not wait for a later call.
    super::provider::start(&api);
    loaded.push((path.to_owned(), library));
    open(library)
}

/// The signal handlers as they were. Dropping it removes those that libfabric installed since.
struct Handlers<'a> {
    path: &'a str,
    saved: [libc::sigaction; 32],
}

impl<'a> Handlers<'a> {
    fn save(path: &'a str) -> Self {
        let saved = std::array::from_fn(|signal| action(signal as c_int));
        Self { path, saved }
    }

    /// Another thread of the host may install a handler meanwhile, and that one must stay.
    fn is_libfabrics(&self, handler: libc::sighandler_t) -> bool {
        // SAFETY: `Dl_info` holds only pointers, for which zero is valid.
        let mut found: libc::Dl_info = unsafe { mem::zeroed() };
        // SAFETY: `dladdr` only looks the address up, and fills `found`.
        if unsafe { libc::dladdr(handler as _, &mut found) } == 0 || found.dli_fname.is_null() {
            return false;
        }
        // SAFETY: the loader gave a terminated name, which lasts while its object is loaded.
        let file = unsafe { CStr::from_ptr(found.dli_fname) }.to_string_lossy();
        let name = file.rsplit('/').next().unwrap_or_default();
        let known = ["libfabric", "libpsm", "libinfinipath", "-fi.so"];
        file.ends_with(self.path) || known.iter().any(|part| name.contains(part))
    }
}

impl Drop for Handlers<'_> {
    fn drop(&mut self) {
        for (signal, saved) in (0..).zip(&self.saved).skip(1) {
            let handler = action(signal).sa_sigaction;
            if handler != saved.sa_sigaction && self.is_libfabrics(handler) {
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

/// The environment as it was. Dropping it undoes our defaults, and what providers set.
///
/// It never calls `setenv`, which frees the list under a thread that is in `getenv`. It swaps in
/// whole new lists instead, and leaks them.
struct Environment(Vec<*const c_char>);

impl Environment {
    fn save() -> Self {
        Self(Self::entries())
    }

    fn add_defaults(&self) {
        let missing = DEFAULTS.iter().filter(|entry| {
            let name = entry.to_bytes().split(|&byte| byte == b'=').next();
            std::env::var_os(OsStr::from_bytes(name.unwrap_or_default())).is_none()
        });
        let mut entries = self.0.clone();
        entries.extend(missing.map(|entry| entry.as_ptr()));
        Self::install(entries);
    }

    fn entries() -> Vec<*const c_char> {
        let mut entries = Vec::new();
        // SAFETY: `environ` is null or a list that ends with null. A thread that changes the
        // environment while C code such as libfabric may read it is at fault already.
        unsafe {
            let mut next = environ;
            while !next.is_null() && !(*next).is_null() {
                entries.push(*next);
                next = next.add(1);
            }
        }
        entries
    }

    fn install(mut entries: Vec<*const c_char>) {
        entries.push(ptr::null());
        let list = entries.leak().as_mut_ptr();
        std::sync::atomic::fence(std::sync::atomic::Ordering::Release);
        // SAFETY: POSIX lets a program assign `environ`. The list is writable and never freed,
        // and its strings are static or the environment's own, which are never freed either.
        unsafe { environ = list };
    }
}

impl Drop for Environment {
    fn drop(&mut self) {
        if Self::entries() != self.0 {
            Self::install(mem::take(&mut self.0));
        }
    }
}
