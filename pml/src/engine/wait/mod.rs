//! Waiting: when to spin, yield or sleep, and how a sleeper is woken. It moves no data.

mod alarm;
mod backoff;
mod turns;

pub use alarm::{Alarm, Alarms, Interrupt, Sleeper};
pub use backoff::{BackOff, Idle, Pause};
