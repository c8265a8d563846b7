//! The transport over UCX's UCP layer.
//!
//! Each imported region has one of three routes. Where a NIC can reach it, transfers are UCP puts
//! and gets. Where UCX can map it, they are copies. Elsewhere, as on TCP, they travel as active
//! messages, which is much faster than UCX's own emulation of puts. `docs/ucx.md` has the user's
//! view.

mod bounce;
mod library;
mod listeners;
mod memory;
mod provider;
mod reach;
mod requests;
mod settings;
mod sockets;
mod worker;

use self::library::{LIB, Library, UCX};
use self::provider::Ucx;
use self::settings::{WRITES, Writes};
use crate::common::messaging::{Provider, Session};
use crate::{Driver, Span};

pub(crate) const DRIVER: Driver = Driver {
    name: Ucx::NAME,
    span: Span::Network,
    options: &[LIB, WRITES],
    open: |config| {
        let writes = config.choose(&WRITES, &[Writes::Auto, Writes::Message, Writes::Put])?;
        let open = |library| Session::open(config, |_| Ucx::open(library, config, writes));
        Ok(Box::new(UCX.start(config, Library::load, open)?))
    },
};
