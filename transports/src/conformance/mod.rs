//! The checks that every transport must pass, which test the [contract](crate::Transport).
//!
//! Every rank of a [`Job`] runs each of [`CHECKS`] in the same order, and all of them get the same
//! [`Verdict`]. A check opens a transport of its own, has a deadline on every wait, and reports a
//! failure rather than panicking.

mod atomics;
mod books;
mod buffer;
mod checks;
mod contact;
mod endings;
mod meetings;
mod rank;
mod refusals;
mod signals;
mod sizes;
mod speed;
mod started;
mod transfers;
mod verdict;

pub use self::checks::{CHECKS, Check, Job};
pub use self::rank::{AllGather, Open};
pub use self::speed::Speed;
pub use self::verdict::Verdict;
