//! The `ofi` transport: libfabric's reliable-datagram endpoints with remote memory access.
//!
//! libfabric does not say when a peer dies, and an idle peer answers nothing, so each connected
//! peer is also watched through its kernel: see [`lifeline`].

mod address;
mod atomics;
mod choice;
mod endpoint;
mod info;
mod library;
mod lifeline;
mod memory;
mod nearest;
mod peers;
mod profile;
mod provider;
mod segment;
mod slots;

use self::choice::{ATOMICS, DOMAIN, PROVIDER, SIGNAL, WATCH};
use self::provider::Ofi;
use crate::common::messaging::{Provider, Session};
use crate::{Driver, Span};

pub(crate) const DRIVER: Driver = Driver {
    name: Ofi::NAME,
    span: Span::Network,
    options: &[library::LIB, PROVIDER, DOMAIN, SIGNAL, WATCH, ATOMICS],
    open: |config| {
        Ok(Box::new(Session::open(config, |cookie| {
            Ofi::open(config, cookie)
        })?))
    },
};

/// The parsers of addresses, for fuzzing. Nothing here opens what a name leads to.
#[cfg(fuzzing)]
pub(crate) fn fuzz(bytes: &[u8]) {
    assert!(address::Address::decode(bytes).is_none_or(|address| address.encode() == bytes));
    assert!(address::socket_address(bytes).is_none() || bytes.len() >= 8);
    assert!(segment::path(bytes).is_none_or(|path| path.parent() == Some("/dev/shm".as_ref())));
}
