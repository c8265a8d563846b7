//! Waiting: when to spin, yield or sleep, and how a sleeper is woken. It moves no data.

mod alarm;
mod backoff;
mod siblings;
mod sleepers;
mod turns;

pub use alarm::{Alarm, Alarms, Sleeper, exhausted};
pub use backoff::{BackOff, Idle, Pause};
pub use sleepers::{Interest, Sleepers, Wakeup};
