//! How an operation ended, as C is told.

use std::ffi::c_int;

use taglane::{Error, Status};

use crate::arguments::TAGLANE_RUNTIME_TAGS;
use crate::error::{TAGLANE_OK, classify};

/// How a receive, a probe or a request ended.
#[repr(C)]
pub struct taglane_status {
    /// The sender's rank in the communicator, or `TAGLANE_NULL_RANK` if no message was received.
    pub source: c_int,
    pub tag: c_int,
    /// The message's whole length in bytes, even if it was truncated.
    pub len: usize,
    /// `TAGLANE_OK`, or its error.
    pub error: c_int,
    /// Whether it was withdrawn, and so moved nothing.
    pub cancelled: c_int,
}

/// Leaves an outcome in the caller's status, if there is one.
#[inline(always)]
pub(crate) fn report(
    outcome: taglane::Result<Status>,
    out: Option<&mut taglane_status>,
) -> taglane::Result<()> {
    if let Some(out) = out {
        let (status, error) = match &outcome {
            Ok(status) => (*status, TAGLANE_OK),
            Err(error @ Error::Truncated { status, .. }) => (*status, classify(error).0),
            Err(error) => (Status::EMPTY, classify(error).0),
        };
        *out = describe(status, error);
    }
    outcome.map(drop)
}

#[inline(always)]
pub(crate) fn describe(status: Status, error: c_int) -> taglane_status {
    taglane_status {
        source: status.source() as c_int,
        tag: match status.tag() {
            tag @ ..0 => TAGLANE_RUNTIME_TAGS + tag,
            tag => tag,
        },
        len: status.len(),
        error,
        cancelled: status.is_cancelled().into(),
    }
}
