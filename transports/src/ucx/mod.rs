//! The transport over UCX's UCP layer.
//!
//! Each imported region has one of three routes. Where a NIC can reach it, writes are UCP puts
//! and gets (`rma`). Where UCX can map it, they are copies. Elsewhere, as on TCP, they travel as
//! active messages (`outbox`, `inbound`), which is much faster than UCX's own emulation of puts.
//! `docs/ucx.md` has the user's view.

#[cfg(fuzzing)]
pub(crate) mod fuzz;
mod inbound;
mod library;
mod link;
mod listeners;
mod outbox;
mod post;
mod regions;
mod rma;
mod settings;
mod sockets;
mod state;
mod transport;
mod wire;
mod worker;

use crate::{Config, Driver, DriverOption, Error, Result, Span};

pub(crate) const DRIVER: Driver = Driver {
    name: "ucx",
    span: Span::Network,
    options: &[library::LIB, WRITES],
    open: transport::open,
};

const WRITES: DriverOption = DriverOption {
    name: "TAGLANE_UCX_WRITES",
    choices: &["auto", "message", "put"],
    help: "Whether writes travel as active messages or as UCP puts; auto uses puts on RDMA devices",
};

/// The value of [`WRITES`].
#[derive(Clone, Copy, PartialEq, Eq)]
enum Writes {
    Auto,
    Message,
    Put,
}

impl Writes {
    fn of(config: &Config) -> Result<Self> {
        match config.option(&WRITES).unwrap_or_default() {
            "auto" => Ok(Self::Auto),
            "message" => Ok(Self::Message),
            "put" => Ok(Self::Put),
            other => Err(Error::Unavailable(format!(
                "{} is `{other}`, not one of {}",
                WRITES.name,
                WRITES.choices.join(", ")
            ))),
        }
    }
}
