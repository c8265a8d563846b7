//! How a check ends, and how its steps say so.

use std::any::Any;
use std::fmt;

use crate::{Error, Result};

/// How a check ended.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Verdict {
    /// The transport did as the contract says.
    Passed,
    /// The check does not apply to this transport or job, for this reason.
    Skipped(String),
    /// What went wrong, and on which ranks.
    Failed(String),
}

impl fmt::Display for Verdict {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Passed => write!(f, "passed"),
            Self::Skipped(why) => write!(f, "skipped: {why}"),
            Self::Failed(why) => write!(f, "FAILED: {why}"),
        }
    }
}

/// Why a check ends early.
pub enum Stop {
    Failed(String),
    Skipped(String),
    /// A failure, except in the checks of registered memory.
    Denied(String),
    /// The last meeting has been held.
    Agreed(Verdict),
}

pub type Step<T = ()> = std::result::Result<T, Stop>;

macro_rules! ensure {
    ($condition:expr, $($message:tt)+) => {
        if !$condition {
            return Err($crate::conformance::verdict::Stop::Failed(format!($($message)+)));
        }
    };
}
pub(super) use ensure;

impl Stop {
    pub fn panicked(panic: &(dyn Any + Send)) -> Self {
        let text = panic.downcast_ref::<String>().map(String::as_str);
        let text = text.or(panic.downcast_ref::<&str>().copied());
        Self::Failed(format!("panic: {}", text.unwrap_or("no message")))
    }
}

/// Names the call that an error came from.
pub fn during<T>(call: &str, result: Result<T>) -> Step<T> {
    result.map_err(|error| match error {
        Error::Denied(why) => Stop::Denied(format!("{call} was denied: {why}")),
        other => Stop::Failed(format!("{call} failed: {other:?}")),
    })
}

pub fn skip_if(condition: bool, why: &str) -> Step {
    if condition {
        Err(Stop::Skipped(why.into()))
    } else {
        Ok(())
    }
}
