//! The `ofi` transport: libfabric's reliable-datagram endpoints with remote memory access.
//!
//! Puts and gets are libfabric's writes and reads. Everything else is a *note*: a short message
//! that the target handles, in the order sent, while it makes progress. A signal is a note, which
//! either carries a small put's bytes or follows a large put's write.
//!
//! libfabric does not say when a peer dies, and an idle peer answers nothing, so each connected
//! peer is also watched through its kernel: see [`lifeline`].

mod endpoint;
mod failure;
#[cfg(fuzzing)]
pub(crate) mod fuzz;
mod library;
mod lifeline;
mod link;
mod provider;
mod receive;
mod regions;
mod segment;
mod send;
mod slots;
mod transport;
mod wire;

use crate::{Driver, DriverOption, Span};

const PROVIDER: DriverOption = DriverOption {
    name: "TAGLANE_OFI_PROVIDER",
    choices: &[],
    help: "The libfabric provider, such as tcp or verbs; unset, FI_PROVIDER or the first that fits",
};

const DOMAIN: DriverOption = DriverOption {
    name: "TAGLANE_OFI_DOMAIN",
    choices: &[],
    help: "The provider's device or interface, such as mlx5_0 or eth0; unset, its first",
};

const SIGNAL: DriverOption = DriverOption {
    name: "TAGLANE_OFI_SIGNAL",
    choices: &["auto", "ordered", "delivered"],
    help: "How a signal follows its bytes: the fastest way, by send-after-write order, or after \
           the write's delivery",
};

const WATCH: DriverOption = DriverOption {
    name: "TAGLANE_OFI_WATCH",
    choices: &["auto", "probe"],
    help: "How dead peers are found: through their kernels where possible, or only by probes",
};

pub(crate) const DRIVER: Driver = Driver {
    name: "ofi",
    span: Span::Network,
    options: &[library::LIB, PROVIDER, DOMAIN, SIGNAL, WATCH],
    open: |config| Ok(Box::new(transport::Ofi::open(config)?)),
};
