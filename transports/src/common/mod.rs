//! What the transports share.

pub(crate) mod acceptor;
pub(crate) mod float;
pub(crate) mod load;
pub(crate) mod sockets;

use std::time::Duration;

use crate::error::Error;

/// How long connections may wait for a free descriptor before their peers are given up. A longer
/// time rides out a longer burst of open files, and keeps the error from the program for longer.
pub(crate) const SHORTAGE_PATIENCE: Duration = Duration::from_secs(1);

pub(crate) fn no_descriptors() -> Error {
    Error::Exhausted("too many open files: no descriptor is left for a connection".into())
}
