//! The protocols for tagged messages, as functions over the [`Parts`] that they borrow.
//!
//! | File | Does |
//! |---|---|
//! | `send`, `receive`, `persistent` | Start requests, each with its fast path beside its general one |
//! | `direct` | The fast paths that take one packet straight from its ring |
//! | `outbound` | Writes a peer's backlog: eager messages, and the packets of handshakes |
//! | `inbound` | Reads a peer's ring, and matches or queues the messages in it |
//! | `rendezvous` | Moves a long message once a receive has matched its RTS |
//! | `gaps` | Lets its receiver fetch it alone although a buffer has gaps |
//! | `pulls` | Learns whether the kernel's copy of a long message is faster than the ring's two |
//! | `deferred` | Starts those that had to wait for memory, because their receives are too short |
//! | `flow` | Takes the messages that were held back, and grows the budget if only it is in the way |
//! | `withdraw` | Ends requests early: cancelling, requeueing, and the failure of a peer |
//!
//! A fast path does exactly what the general one would, for the common case only, and otherwise
//! does nothing and says so. The commonest make no calls, so that their state stays in registers.

pub mod deferred;
pub mod direct;
mod fetch;
pub mod flow;
mod gap_state;
mod gaps;
mod handshakes;
pub mod inbound;
pub mod outbound;
mod parts;
pub mod persistent;
mod pulls;
pub mod receive;
pub mod rendezvous;
pub mod send;
mod standstill;
#[cfg(test)]
mod tests;
pub mod whole;
pub mod withdraw;

pub use parts::Parts;
