//! The transport over a library that has messages as well as puts and gets: UCX or libfabric.
//!
//! Greetings, doorbells, signals, flushes and goodbyes are [messages](message), which the target
//! handles in the order sent while it makes progress. A short put travels inside its signal's
//! message. A [`Provider`] moves the bytes, and keeps its own way to find that a peer has died.

mod ending;
#[cfg(fuzzing)]
pub(crate) mod fuzz;
mod guests;
mod inbound;
mod links;
mod message;
mod outbound;
mod provider;
mod session;
mod transport;

pub use self::message::HEADER;
pub use self::provider::{
    Bytes, Certainty, Completion, Direction, Ending, Order, Plan, Provider, Route, Shortage,
};
pub use self::session::Session;
