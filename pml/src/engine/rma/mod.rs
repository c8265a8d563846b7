//! Remote memory access: the core of lanes, halo plans and windows.
//!
//! A [memory region](regions) is local memory that devices can reach. An [RMA channel](channels)
//! pairs an object here with one on a peer, and shows each the other's regions. An
//! [access](accesses) is one put, get or flush through a channel. Where the device refuses one, it
//! is [emulated](emulation) over the ring. A [triggered put](triggers) waits until the peer asks.
//!
//! A [window](windows) has a channel to each member. Its accesses may also be [strided] or
//! [atomics], of which its [locks] are made, and may complete in [groups].
//!
//! A region is released only when no peer can touch it any more. The engine sees to that by
//! itself, so a front never has to wait in a destructor.

mod abandoned;
mod accesses;
mod atomics;
mod channels;
mod emulation;
mod groups;
mod locks;
pub mod order;
mod packets;
mod pieces;
mod regions;
mod state;
mod strided;
mod ticket;
mod triggers;
mod types;
mod update;
mod windows;

pub use accesses::MOST_ACCESSES;
pub use atomics::COPIED_OPERANDS;
pub use emulation::{ABSENT, QUERY};
pub use packets::{LONGEST_CAUSE, shortened};
pub use state::{Rma, RmaState};
pub use ticket::{LockMode, lock_bytes};
pub use types::{
    Access, AccessNumber, COMPLETE_TAG, Form, MemoryRegion, Name, Notification, Offer, POST_TAG,
    Purpose, RemoteEnd, Rows, Signal, WIDEST_LINE,
};
pub use update::{Number, Operator, Update};
