//! One round of polling, the timers, and shutdown.
//!
//! The parts below this one do not call upwards, except that reading a ring gives the packets of `rma`
//! and `coll` to a closure from here. They queue what has happened, an operation that has
//! ended or a peer that has failed, and [`Core::dispatch`] tells each part that it concerns.

mod poll;
mod shutdown;
mod timers;

pub use poll::Core;
pub use timers::Timers;
