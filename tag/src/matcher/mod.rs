//! The two queues of MPI matching.
//!
//! Each is one [list](list::List) in arrival order, and a push only appends to it. A search tries
//! the head, which is nearly always the answer. Failing that it asks an [index](index::Index),
//! which covers a prefix of the list, then scans a few of the entries after that prefix, and only
//! then extends the index over the rest. An entry joins an index once, so every operation takes
//! amortised constant time, and short queues never pay for hashing.

mod index;
mod list;
mod posted;
mod queue;
mod requeued;
mod unexpected;

pub use list::{FEW, Ticket};
pub use posted::Posted;
pub use queue::Queue;
pub use requeued::Requeued;
pub use unexpected::Unexpected;

#[cfg(test)]
mod tests;
