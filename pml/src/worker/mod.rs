//! A rank and its communicators, and the state that they have in common.

mod cell;
mod common;
mod communicator;
mod dropped_sends;
mod join;
mod local;
mod rank;
mod service;

pub(crate) use common::{Common, Kept};
pub use communicator::Communicator;
pub(crate) use dropped_sends::{Congestion, Load, SEND_COST};
pub use join::join;
pub(crate) use local::{Cookie, Local, Service};
pub use rank::{Worker, heap, worker};
pub(crate) use service::ServiceSlot;
