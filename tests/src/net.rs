//! The transports that the suites run on, and what each needs.

use std::env;
use std::ops::Range;

use taglane::Settings;
use taglane_transports::Bulk;
use taglane_transports::sim::Fabric;

use crate::stand_in::STAND_IN;

type Pairs = &'static [(&'static str, &'static str)];

/// A transport in one configuration.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Net {
    /// The name of its tests.
    pub name: &'static str,
    /// The name of the transport in a worker's counters.
    pub transport: &'static str,
    options: Pairs,
    env: Pairs,
    /// The setting that names the library, and the model's file.
    model: Option<(&'static str, &'static str)>,
}

const fn net(name: &'static str, transport: &'static str, options: Pairs, env: Pairs) -> Net {
    Net {
        name,
        transport,
        options,
        env,
        model: None,
    }
}

const TCP: Pairs = &[("UCX_TLS", "tcp")];
/// TCP's own puts may land in parts, unlike a NIC's or those that UCX emulates.
const EMULATED: Pairs = &[("UCX_TLS", "tcp"), ("UCX_TCP_PUT_ENABLE", "n")];
const SM: Pairs = &[("UCX_TLS", "sm")];
const PUT: Pairs = &[("TAGLANE_UCX_WRITES", "put")];
const MESSAGE: Pairs = &[("TAGLANE_UCX_WRITES", "message")];
const ATOMICS: Pairs = &[
    ("TAGLANE_OFI_PROVIDER", "tcp"),
    ("TAGLANE_OFI_ATOMICS", "provider"),
];

const NETS: &[Net] = &[
    net("loopback", "self", &[], &[]),
    net("shm", "shm", &[], &[]),
    net("shm_no_cma", "shm", &[("TAGLANE_SHM_CMA", "off")], &[]),
    net("sim", "sim", &[], &[]),
    net("ucx_tcp", "ucx", MESSAGE, TCP),
    net("ucx_tcp_put", "ucx", PUT, TCP),
    net("ucx_as_rdma", "ucx", PUT, EMULATED),
    net("ucx_sm", "ucx", &[], SM),
    net("ucx_sm_put", "ucx", PUT, SM),
    net("ofi_tcp", "ofi", &[("TAGLANE_OFI_PROVIDER", "tcp")], &[]),
    net("ofi_atomics", "ofi", ATOMICS, &[]),
    net("ofi_shm", "ofi", &[("TAGLANE_OFI_PROVIDER", "shm")], &[]),
    // With one mailbox to start with, a few ranks claim slots and add tables as a large job does.
    Net {
        model: Some(("TAGLANE_UTOFU_LIB", "libtofucom.so")),
        ..net(
            "utofu_model",
            "utofu",
            &[("TAGLANE_UTOFU_MAILBOXES", "1")],
            &[("UTOFU_MODEL_REPORT", "/dev/stdout")],
        )
    },
    Net {
        model: Some(("TAGLANE_UGNI_LIB", "libugni.so")),
        ..net(
            "ugni_model",
            "ugni",
            &[("TAGLANE_UGNI_MAILBOXES", "1")],
            &[("UGNI_MODEL_REPORT", "/dev/stdout")],
        )
    },
];

impl Net {
    /// The one whose tests have this name, such as `shm` or `ucx_tcp_put`.
    pub fn named(name: &str) -> Self {
        let found = NETS.iter().find(|net| net.name == name);
        *found.unwrap_or_else(|| panic!("no transport is called {name}"))
    }

    /// Whether it is a software device that stands in for a vendor's.
    pub fn is_model(self) -> bool {
        self.model.is_some()
    }

    /// What its processes need in their environment.
    pub fn env(self) -> Vec<(String, String)> {
        let pairs = self.env.iter();
        pairs.map(|&(k, v)| (k.into(), v.into())).collect()
    }

    /// Makes `settings` select it.
    pub fn select(self, settings: &mut Settings) {
        let between_ranks = !["self", "sim"].contains(&self.transport);
        let names = between_ranks.then(|| self.transport.to_owned());
        settings.transports = Some(names.into_iter().collect());
        let options = &mut settings.driver_options;
        for &(name, value) in self.options {
            options.insert(name.into(), value.into());
        }
        for name in ["TAGLANE_UCX_LIB", "TAGLANE_OFI_LIB"] {
            options.extend(env::var(name).map(|path| (name.into(), path)));
        }
        if self.name == "ucx_as_rdma" {
            options.insert("TAGLANE_UCX_LIB".into(), STAND_IN.clone());
        }
        if let Some((name, file)) = self.model {
            let path = env::current_exe().unwrap().with_file_name(file);
            options.insert(name.into(), path.display().to_string());
        }
    }
}

/// The seeds to try: the first `default`, unless `TAGLANE_TEST_SEEDS` gives a count or a range.
pub fn seeds(default: u64) -> Range<u64> {
    let Ok(text) = env::var("TAGLANE_TEST_SEEDS") else {
        return 0..default;
    };
    let (start, end) = text.split_once("..").unwrap_or(("0", &text));
    let number = |text: &str| text.parse().expect("TAGLANE_TEST_SEEDS is N or FIRST..END");
    number(start)..number(end)
}

/// How many seeds it takes [`covering_fabric`] to cover every kind of device.
pub(crate) const KINDS_OF_FABRIC: u64 = 7;

/// A fabric with random faults, whose way of moving long messages goes round with the seed.
pub(crate) fn covering_fabric(seed: u64, size: u32) -> Fabric {
    let (bulk, denied, registrations) = match seed % KINDS_OF_FABRIC {
        0 => (Bulk::Copy, false, usize::MAX),
        1 => (Bulk::Get, false, usize::MAX),
        2 => (Bulk::Put, false, usize::MAX),
        3 => (Bulk::Get, true, usize::MAX),
        4 => (Bulk::Put, true, usize::MAX),
        5 => (Bulk::Get, false, 2),
        _ => (Bulk::Put, false, 2),
    };
    let fabric = Fabric::new(seed, size);
    fabric.tune(|settings| {
        settings.capabilities.bulk = bulk;
        settings.deny_registered = denied;
        settings.registration_limit = registrations;
    });
    fabric
}
