//! One round of polling, the timers, and shutdown.
//!
//! The parts below this one never call upwards. They queue what has happened, an operation that has
//! ended or a peer that has failed, and [`Core::flush`] tells each part that it concerns.

mod poll;
mod shutdown;
mod timers;

pub use poll::Core;
pub use timers::Timers;
