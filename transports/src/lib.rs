//! The put interface of taglane and the devices behind it.
//!
//! A [`Transport`] moves bytes into a peer's registered memory and states its limits. It knows
//! nothing of tags or requests. [`DRIVERS`] lists the transports that can be opened by name.
//!
//! This crate is a part of `taglane`, which is the crate to depend on. Its interface may change
//! in any release.

mod atomic;
mod common;
#[cfg(feature = "conformance")]
pub mod conformance;
mod driver;
mod error;
mod heap;
mod interface;
mod loopback;
mod memory;
mod nic;
mod ofi;
mod shm;
#[cfg(feature = "sim")]
pub mod sim;
mod ucx;

pub use atomic::{Atomic, AtomicOp, Atomics, Width};
pub use driver::{Config, Driver, DriverOption, Span};
pub use error::{Error, Failure, Result};
pub use heap::{Block, Heap};
pub use interface::{
    Bulk, Capabilities, Closed, Event, Identity, MAX_KEY, MAX_RANGES, Medium, Op, Outcome, Peer,
    Rail, Readiness, Recall, Signal, Token, Transfer, Transport,
};
pub use memory::{Pages, Protection, Region, Remote};

/// The transport from a rank to itself. It is always open, whatever the settings say.
pub const LOOPBACK: &Driver = &loopback::DRIVER;

/// Every transport between ranks, best first.
pub const DRIVERS: &[Driver] = &[
    shm::DRIVER,
    nic::utofu::DRIVER,
    nic::ugni::DRIVER,
    ucx::DRIVER,
    ofi::DRIVER,
];

/// Finds a driver by the name that `TAGLANE_TRANSPORTS` uses for it.
pub fn driver(name: &str) -> Option<&'static Driver> {
    DRIVERS.iter().chain([LOOPBACK]).find(|d| d.name == name)
}

/// Each runs a transport's parsers on any bytes, and panics if one accepts what it should not.
#[cfg(fuzzing)]
pub const PARSERS: &[fn(&[u8])] = &[shm::fuzz::parse, common::messaging::fuzz::parse, ofi::fuzz];
