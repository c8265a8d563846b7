//! Checks that every transport must pass: the sentences of [`Transport`](crate::Transport)'s contract, as code.
//!
//! Every rank of a [`Job`] runs each of [`CHECKS`] in the same order, and all of them get the same
//! [`Verdict`]. A check opens a transport of its own, has a deadline on every wait, and reports a
//! failure rather than panicking. [`run_on_threads`] does all of that within one process:
//!
//! ```
//! use taglane_transports::{LOOPBACK, conformance};
//!
//! let report = conformance::run_on_threads(LOOPBACK, 1, &[]);
//! assert!(report.passed(), "{report}");
//! ```

mod books;
mod buffer;
mod checks;
mod contact;
mod endings;
mod meetings;
mod rank;
mod refusals;
mod signals;
mod threads;
mod transfers;
mod verdict;

pub use self::checks::{CHECKS, Check, Job, Report};
pub use self::rank::{AllGather, Open};
pub use self::threads::{Threads, run_on_threads};
pub use self::verdict::Verdict;
