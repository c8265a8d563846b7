//! Using a worker from futures, event loops and other threads.

pub mod future;
pub mod progress_thread;
pub mod reactor;
pub mod shared;
pub mod shared_request;
mod waiter;
pub mod waking;
