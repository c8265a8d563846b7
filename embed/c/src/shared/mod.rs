//! The calls on handles that any thread may use. A function that takes both kinds of handle tells
//! them apart by [`is_shared`](crate::table::is_shared), and comes here.

pub(crate) mod messages;
pub(crate) mod requests;
mod store;
pub(crate) mod windows;

pub(crate) use store::{Membership, Request, comm, objects, sweep};
