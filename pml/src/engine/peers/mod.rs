//! This rank's devices and its links to other ranks: who is connected, whose rings are polled, what
//! waits to be written, what the devices have in flight, and who has failed.
//!
//! It carries packets and does not interpret them. What it has to tell the parts above it, an
//! operation that has ended or a peer that has failed, it queues for `progress`.

mod address;
mod admission;
mod atomics;
mod backlog;
pub mod channel;
mod device;
mod endpoint;
mod faults;
mod guests;
mod laps;
mod link;
mod operations;
mod output;
mod polling;
mod rings;
mod sizing;
mod staging;
mod stillness;
mod table;
#[cfg(test)]
mod tests;

pub use address::{Addresses, Directory};
pub use backlog::Control;
pub use device::Imported;
pub use endpoint::Endpoint;
pub use faults::Faults;
pub use guests::Registry;
pub use link::{Goodbye, Link, Partial, Sink};
pub use operations::{AtomicPost, Owner, Work};
pub use polling::{NAP, TICK};
pub use table::Peers;
