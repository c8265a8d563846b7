//! The UCX transport on the real library. `TAGLANE_UCX_LIB` chooses another than the system's.
#![allow(unsafe_code)]

#[path = "../support/allocations.rs"]
mod allocations;
mod contract;
mod failure;
mod harness;
mod host;
mod rdma;
mod stand_in;
#[path = "../support/threads.rs"]
mod threads;
mod traffic;
mod wires;
