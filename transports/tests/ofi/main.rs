//! The `ofi` transport on libfabric's `tcp` and `shm` providers. Set `TAGLANE_OFI_LIB` to test
//! another libfabric than the system's.
#![allow(unsafe_code)]

#[path = "../support/allocations.rs"]
mod allocations;
mod conformance;
mod fabrics;
mod failure;
mod host;
mod process;
mod rank;
#[path = "../support/threads.rs"]
mod threads;
mod traffic;
