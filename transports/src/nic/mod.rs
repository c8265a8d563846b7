//! The transport over a bare RDMA NIC, which uTofu and uGNI share.
//!
//! Such a device has puts, gets and completion queues, but no connections, messages or news of a
//! peer's death. This module builds those on a [`device::Device`]. An operation completes only once
//! it has taken effect at its destination, so nothing here depends on the order of the network.

mod claim;
mod control;
mod device;
mod failure;
mod mailbox;
mod regions;
mod slots;
mod state;
mod tasks;
mod transport;
pub(crate) mod ugni;
pub(crate) mod utofu;
