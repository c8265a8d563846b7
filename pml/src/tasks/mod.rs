//! Using a worker from futures, event loops and other threads.

pub mod departures;
mod descriptor;
mod fairness;
pub mod fronts;
pub mod future;
pub mod outbox;
pub mod polling;
pub mod progress_thread;
pub mod reactor;
pub mod share;
pub mod shared;
pub mod shared_probe;
pub mod shared_request;
pub mod stream;
pub mod waiter;
pub mod waking;
