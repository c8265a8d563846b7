//! The `ugni` transport.

use crate::{Driver, Error, Span};

pub(crate) const DRIVER: Driver = Driver {
    name: "ugni",
    span: Span::Network,
    options: &[],
    open: |_| Err(Error::Unavailable("it is not written yet".into())),
};
