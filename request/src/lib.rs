//! The request table, statuses and buffer descriptions of taglane.
//!
//! This crate is a part of `taglane`, which is the crate to depend on. Its interface may change
//! in any release.

mod buffer;
mod bytes;
mod flags;
mod layout;
mod outline;
mod status;
mod table;

pub use buffer::{Buffer, Packer};
pub use bytes::{Bytes, Space};
pub use flags::Flags;
pub use layout::Runs;
pub use outline::Outline;
pub use status::{NULL_RANK, Status};
pub use table::{Entry, Id, Table, Vacancy};
pub use taglane_sys::{Gauge, Stores};
