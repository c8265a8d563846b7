//! Lanes: channels that are matched once, whose slots are filled and read in place.

mod builder;
mod futures;
mod pair;
mod receiver;
mod sender;
mod slots;

pub use builder::LaneBuilder;
pub use pair::{Lane, LaneStorage};
pub(crate) use slots::{MAX_DEPTH, MAX_SLOT};
