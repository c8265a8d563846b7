//! The uTofu and uGNI transports, each run through its C interface over its model.
#![allow(unsafe_code)]

#[path = "../../../../tests/support/allocations.rs"]
mod allocations;
mod atomics;
mod conformance;
mod failures;
mod hardware;
mod limits;
mod mailboxes;
mod rig;
#[path = "../../../../tests/support/threads.rs"]
mod threads;
