//! Loads libfabric, and undoes what it and its providers do to the process around them.
#![allow(unsafe_code)]

use std::ffi::CStr;
use std::fs;

use ofi_sys::Library;
use taglane_sys::environment::Environment;
use taglane_sys::signals::Handlers;

use super::choice::PROVIDER;
use super::info;
use super::profile::Loaded;
use crate::common::load::Vendor;
use crate::{Config, DriverOption, Result};

pub(super) const LIB: DriverOption = DriverOption {
    name: "TAGLANE_OFI_LIB",
    choices: &[],
    help: "Path of libfabric.so.1. Unset: the loader's choice",
};

static LIBFABRIC: Vendor<Loaded> = Vendor::new(ofi_sys::SONAME, LIB, "libfabric");

/// What libfabric sees while it starts, unless the user has set the variable.
const DEFAULTS: &[&CStr] = &[
    // The PSM library installs crash handlers from its constructor.
    c"IPATH_NO_BACKTRACE=1",
    // A staged send completes while its bytes still wait for our next call.
    c"FI_TCP_STAGING_SBUF_SIZE=0",
    c"FI_NET_STAGING_SBUF_SIZE=0",
    // With cross-memory attach, a slow peer can write to our memory after we have closed.
    c"FI_SHM_DISABLE_CMA=1",
];

/// The devices of this host that libfabric's settings depend on.
#[derive(Clone, Copy, Default)]
struct Host {
    verbs: bool,
    slingshot: bool,
    kdreg2: bool,
}

impl Host {
    fn read() -> Self {
        let has = |class| fs::read_dir(class).is_ok_and(|mut devices| devices.next().is_some());
        Self {
            verbs: has("/sys/class/infiniband"),
            slingshot: has("/sys/class/cxi"),
            kdreg2: fs::exists("/dev/kdreg2").unwrap_or(false),
        }
    }
}

/// The defaults that depend on the host, and on the provider if one is named.
fn host_defaults(host: Host, provider: Option<&str>) -> Vec<&'static CStr> {
    let may_be = |name| provider.is_none_or(|list| list.starts_with('^') || list.contains(name));
    // Without the registration cache cxi pins the buffer of each message, even one that comes with
    // a descriptor. These two monitors keep the cache right with no hooks in the allocator.
    let mut defaults = match (host.slingshot && may_be("cxi"), host.kdreg2) {
        (true, true) => vec![c"FI_MR_CACHE_MONITOR=kdreg2"],
        (true, false) => vec![c"FI_MR_CACHE_MONITOR=userfaultfd"],
        (false, _) => vec![c"FI_MR_CACHE_MONITOR=disabled", c"FI_MR_CACHE_MAX_COUNT=0"],
    };
    // Over TCP, rxm would otherwise touch 64 MiB of receive buffers. Over verbs the one queue takes
    // the packets of all peers, and a full one stalls their senders.
    if !(host.verbs && may_be("verbs")) {
        defaults.push(c"FI_OFI_RXM_MSG_RX_SIZE=128");
    }
    defaults
}

/// Runs `open` with the library that `config` names. The process has the same signal handlers and
/// environment afterwards. Calls are serialised.
pub(super) fn with<T>(config: &Config, open: impl FnOnce(Loaded) -> Result<T>) -> Result<T> {
    let load = |path: &str, environment: &Environment| {
        let _handlers = keep_handlers(path);
        let fresh = !Library::is_loaded(path.as_ref());
        let filter = std::env::var("FI_PROVIDER").ok();
        let provider = config.option(&PROVIDER).filter(|name| !name.is_empty());
        environment.add_defaults(DEFAULTS);
        environment.add_defaults(&host_defaults(Host::read(), provider.or(filter.as_deref())));
        // A library that was loaded before may have read its settings already.
        let is = |name, value: &str| {
            std::env::var(name).is_ok_and(|set| set == value) && (fresh || inherited(name, value))
        };
        // SAFETY: the file is the system's libfabric, or one that the user named as such.
        let api = unsafe { Library::load(path.as_ref()) }?;
        // Providers read their settings at the first query, which must not wait for a later call.
        info::start(&api);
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

/// Whether this process was started with a variable.
fn inherited(name: &str, value: &str) -> bool {
    let (all, entry) = (fs::read("/proc/self/environ"), format!("{name}={value}"));
    all.is_ok_and(|all| {
        all.split(|&byte| byte == 0)
            .any(|it| it == entry.as_bytes())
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_receive_queue_is_shortened_only_where_verbs_cannot_be_chosen() {
        let shortens = |provider, verbs| {
            host_defaults(
                Host {
                    verbs,
                    ..Host::default()
                },
                provider,
            )
            .contains(&c"FI_OFI_RXM_MSG_RX_SIZE=128")
        };
        assert!(shortens(None, false) && shortens(Some("tcp"), true));
        for provider in [
            None,
            Some("verbs;ofi_rxm"),
            Some("tcp,verbs"),
            Some("^psm3"),
        ] {
            assert!(!shortens(provider, true), "{provider:?}");
        }
    }

    #[test]
    fn the_cache_is_on_only_where_cxi_can_be_chosen() {
        let monitor = |slingshot, kdreg2, provider| {
            host_defaults(
                Host {
                    slingshot,
                    kdreg2,
                    verbs: false,
                },
                provider,
            )[0]
        };
        assert_eq!(monitor(true, true, None), c"FI_MR_CACHE_MONITOR=kdreg2");
        assert_eq!(
            monitor(true, false, Some("cxi")),
            c"FI_MR_CACHE_MONITOR=userfaultfd"
        );
        assert_eq!(
            monitor(true, true, Some("tcp")),
            c"FI_MR_CACHE_MONITOR=disabled"
        );
        assert_eq!(monitor(false, false, None), c"FI_MR_CACHE_MONITOR=disabled");
    }
}
