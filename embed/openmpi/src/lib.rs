//! The Rust half of the Open MPI component: the engine, behind the calls in `adapter/core.h`.
//!
//! This half knows MPI's ranks and tags but none of Open MPI's structures. It never completes a
//! request itself: it hands ended operations to the adapter, which runs their callbacks once the
//! engine is free again.

mod collective;
mod exports;
mod fast;
mod host;
mod layout;
mod memory;
mod operation;
mod rank;
mod tags;
mod wait;
