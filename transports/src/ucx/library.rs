//! Loads `libucp` without letting it take over the process.
//!
//! As it loads, UCX installs signal handlers and patches `mmap` in the C library, unless the
//! environment tells it not to. No call can forestall that, and none can undo the patches.
#![allow(unsafe_code)]

use std::env;
use std::ffi::{CStr, c_int, c_uint};
use std::sync::LazyLock;

use libloading::os::unix::{Library as Handle, RTLD_LAZY, RTLD_LOCAL};
use taglane_sys::environment::Environment;
use ucx_sys::{UCP_API_MAJOR, UCP_API_MINOR, Ucp, ucs_status_t};

use crate::common::load::Vendor;
use crate::{DriverOption, Error};

pub(super) const LIB: DriverOption = DriverOption {
    name: "TAGLANE_UCX_LIB",
    choices: &[],
    help: "Path of libucp.so.0. Unset: the loader's choice",
};

pub(super) static UCX: Vendor<Library> = Vendor::new("libucp.so.0", LIB, "UCX 1.13 or later");

/// `ucs_async_modify_handler` and `ucs_async_dispatch_handlers`, from the `libucs` under `libucp`.
#[derive(Clone, Copy)]
pub(super) struct AsyncHandlers {
    /// Sets the events for which UCX's own thread runs a descriptor's handler.
    pub modify: unsafe extern "C" fn(c_int, u8) -> ucs_status_t,
    /// Runs the handlers of some descriptors on this thread. If another thread holds the worker's
    /// lock it fails, and the worker's next poll runs them.
    pub dispatch: unsafe extern "C" fn(*const c_int, usize, u8) -> ucs_status_t,
}

pub(super) struct Library {
    pub ucp: Ucp,
    pub version: [c_uint; 3],
    pub handlers: Option<AsyncHandlers>,
    /// Whether it may hook the allocator, without which a registration cache goes stale.
    pub has_hooks: bool,
}

impl Library {
    pub fn load(path: &str, environment: &Environment) -> Result<Self, String> {
        let has_hooks = has_hooks();
        // A UCX that is there already has read its settings, and would warn of these as unused.
        if !is_loaded() {
            environment.add_defaults(&[c"UCX_DEBUG_SIGNO=0", c"UCX_MEM_EVENTS=n"]);
            if env::var_os("UCX_ERROR_SIGNALS").is_none() {
                environment.add_defaults(&[c"UCX_HANDLE_ERRORS="]);
            }
        }
        let text = |error: libloading::Error| error.to_string();
        let flags = RTLD_LAZY | RTLD_LOCAL | libc::RTLD_NODELETE;
        // SAFETY: the user chose this library, and so vouches for its constructors.
        let handle = unsafe { Handle::open(Some(path), flags) }.map_err(text)?;

        type GetVersion = unsafe extern "C" fn(*mut c_uint, *mut c_uint, *mut c_uint);
        let (mut major, mut minor, mut release) = (0, 0, 0);
        // SAFETY: the function has had this signature in every release, and only fills the three.
        unsafe {
            let get = handle.get::<GetVersion>(b"ucp_get_version\0");
            get.map_err(text)?(&mut major, &mut minor, &mut release);
        }
        if major != UCP_API_MAJOR || minor < UCP_API_MINOR {
            return Err(format!("it is UCX {major}.{minor}.{release}"));
        }
        // SAFETY: the version is one whose functions have the signatures given to them here.
        unsafe {
            let modify = handle.get(b"ucs_async_modify_handler\0").map(|f| *f);
            let dispatch = handle.get(b"ucs_async_dispatch_handlers\0").map(|f| *f);
            let both = modify.ok().zip(dispatch.ok());
            Ok(Self {
                handlers: both.map(|(modify, dispatch)| AsyncHandlers { modify, dispatch }),
                ucp: Ucp::from_library(handle).map_err(text)?,
                version: [major, minor, release],
                has_hooks,
            })
        }
    }

    /// UCX's words for a status.
    pub fn explain(&self, status: ucs_status_t) -> String {
        // SAFETY: it returns a terminated string in static storage for any value.
        let text = unsafe { CStr::from_ptr(self.ucp.ucs_status_string(status)) };
        text.to_string_lossy().into_owned()
    }

    /// The error of an operation or an endpoint that has failed.
    pub fn broken(&self, status: ucs_status_t) -> Error {
        Error::Failed(format!(
            "the connection to it broke: {}",
            self.explain(status)
        ))
    }
}

/// Whether the process has the part of UCX that holds the hooks.
fn is_loaded() -> bool {
    // SAFETY: with `RTLD_NOLOAD` nothing is loaded, so no constructor runs.
    unsafe { Handle::open(Some("libucm.so.0"), RTLD_LAZY | libc::RTLD_NOLOAD) }.is_ok()
}

/// Whether the user has asked for UCX's hooks, or the program has loaded UCX and left them on.
fn has_hooks() -> bool {
    static WAS_LOADED: LazyLock<bool> = LazyLock::new(is_loaded);
    let was_loaded = *WAS_LOADED;
    env::var("UCX_MEM_EVENTS").map_or(was_loaded, |value| !is_off(&value))
}

/// Whether UCX takes the value of one of its switches for "no".
pub(super) fn is_off(value: &str) -> bool {
    ["n", "no", "0", "off"].contains(&&*value.to_ascii_lowercase())
}
