//! Loads libfabric, and undoes what it and its providers do to the process around them.
#![allow(unsafe_code)]

use std::ffi::{CStr, c_int};
use std::sync::Mutex;
use std::{mem, ptr};

use ofi_sys::Library;

use crate::common::load::{Environment, Vendor};
use crate::{Config, DriverOption, Result};

pub(super) const LIB: DriverOption = DriverOption {
    name: "TAGLANE_OFI_LIB",
    choices: &[],
    help: "Path of libfabric, when the loader's own search will not do",
};

static LIBFABRIC: Vendor<Loaded> = Vendor {
    file: ofi_sys::SONAME,
    option: LIB,
    package: "libfabric",
    loaded: Mutex::new(Vec::new()),
};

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

/// A libfabric in this process.
#[derive(Clone, Copy, Debug)]
pub(super) struct Loaded {
    pub api: Library,
    /// It started under our settings, so a TCP send completes only once the kernel has it.
    pub unstaged: bool,
    /// It did not, so on the shm provider a peer may write straight into our buffers.
    pub cross_memory: bool,
}

/// Runs `open` with the library that `config` names. The process has the same signal handlers and
/// environment afterwards. Calls are serialised.
pub(super) fn with<T>(config: &Config, open: impl FnOnce(Loaded) -> Result<T>) -> Result<T> {
    let load = |path: &str, environment: &Environment| {
        let _handlers = Handlers::save(path);
        let fresh = !Library::is_loaded(path.as_ref());
        environment.add_defaults(DEFAULTS);
        let is = |name, value: &str| fresh && std::env::var(name).is_ok_and(|set| set == value);
        // SAFETY: the file is the system's libfabric, or one that the user named as such.
        let api = unsafe { Library::load(path.as_ref()) }?;
        // Providers read their settings at the first query, which must not wait for a later call.
        super::provider::start(&api);
        Ok(Loaded {
            api,
            unstaged: is("FI_TCP_STAGING_SBUF_SIZE", "0") && is("FI_NET_STAGING_SBUF_SIZE", "0"),
            cross_memory: !is("FI_SHM_DISABLE_CMA", "1"),
        })
    };
    LIBFABRIC.start(config, load, |&library| {
        let _handlers = Handlers::save(LIBFABRIC.path(config));
        open(library)
    })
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
