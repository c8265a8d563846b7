//! The `ofi` transport.

use crate::{Driver, Error, Span};

pub(crate) const DRIVER: Driver = Driver {
    name: "ofi",
    span: Span::Network,
    options: &[],
    open: |_| Err(Error::Unavailable("it is not written yet".into())),
};
