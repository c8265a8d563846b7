//! The `utofu` transport.

use crate::{Driver, Error, Span};

pub(crate) const DRIVER: Driver = Driver {
    name: "utofu",
    span: Span::Network,
    options: &[],
    open: |_| Err(Error::Unavailable("it is not written yet".into())),
};
