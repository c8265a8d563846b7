//! The `shm` transport.

use crate::{Driver, Error, Span};

pub(crate) const DRIVER: Driver = Driver {
    name: "shm",
    span: Span::Host,
    options: &[],
    open: |_| Err(Error::Unavailable("it is not written yet".into())),
};
