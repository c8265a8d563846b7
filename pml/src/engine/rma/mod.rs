//! Remote memory access: the core of lanes, halo plans and windows.
//!
//! A [memory region](regions) is local memory that devices can reach. An [RMA channel](channels)
//! pairs an object here with one on a peer, and shows each the other's regions. An
//! [access](accesses) is one put, get or flush through a channel. Where the device refuses one, it
//! is [emulated](emulation) over the ring. A [triggered put](triggers) waits until the peer asks.
//!
//! A region is released only when no peer can touch it any more. The engine sees to that by
//! itself, so a front never has to wait in a destructor.

mod accesses;
mod channels;
mod emulation;
pub mod order;
mod regions;
mod state;
mod triggers;
mod types;

pub use accesses::MOST_ACCESSES;
pub use emulation::{ABSENT, QUERY};
pub use state::{Rma, RmaState};
pub use types::{
    Access, AccessNumber, MemoryRegion, Name, Notification, Offer, Purpose, RemoteEnd, Rows,
    Signal, WIDEST_LINE,
};
