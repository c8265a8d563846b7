//! Loads libfabric, and undoes what it and its providers do to the process around them.
#![allow(unsafe_code)]

use std::ffi::CStr;

use ofi_sys::Library;
use taglane_sys::environment::Environment;
use taglane_sys::signals::Handlers;

use super::profile::{self, Loaded};
use crate::common::load::Vendor;
use crate::{Config, DriverOption, Result};

pub(super) const LIB: DriverOption = DriverOption {
    name: "TAGLANE_OFI_LIB",
    choices: &[],
    help: "Path of libfabric, when the loader's own search will not do",
};

static LIBFABRIC: Vendor<Loaded> = Vendor::new(ofi_sys::SONAME, LIB, "libfabric");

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

/// Runs `open` with the library that `config` names. The process has the same signal handlers and
/// environment afterwards. Calls are serialised.
pub(super) fn with<T>(config: &Config, open: impl FnOnce(Loaded) -> Result<T>) -> Result<T> {
    let load = |path: &str, environment: &Environment| {
        let _handlers = keep_handlers(path);
        let fresh = !Library::is_loaded(path.as_ref());
        environment.add_defaults(DEFAULTS);
        let is = |name, value: &str| fresh && std::env::var(name).is_ok_and(|set| set == value);
        // SAFETY: the file is the system's libfabric, or one that the user named as such.
        let api = unsafe { Library::load(path.as_ref()) }?;
        // Providers read their settings at the first query, which must not wait for a later call.
        profile::start(&api);
        Ok(Loaded {
            api,
            unstaged: is("FI_TCP_STAGING_SBUF_SIZE", "0") && is("FI_NET_STAGING_SBUF_SIZE", "0"),
            cross_memory: !is("FI_SHM_DISABLE_CMA", "1"),
        })
    };
    LIBFABRIC.start(config, load, |&library| {
        let _handlers = keep_handlers(LIBFABRIC.path(config));
        open(library)
    })
}

/// Dropping the result removes the signal handlers that libfabric has installed since.
fn keep_handlers(path: &str) -> Handlers<impl Fn(&str) -> bool> {
    Handlers::save(move |file: &str| {
        let name = file.rsplit('/').next().unwrap_or_default();
        let known = ["libfabric", "libpsm", "libinfinipath", "-fi.so"];
        file.ends_with(path) || known.iter().any(|part| name.contains(part))
    })
}
