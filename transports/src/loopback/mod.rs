//! The `self` transport.

use crate::{Driver, Error, Span};

pub(crate) const DRIVER: Driver = Driver {
    name: "self",
    span: Span::Host,
    options: &[],
    open: |_| Err(Error::Unavailable("it is not written yet".into())),
};
