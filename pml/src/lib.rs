//! Tagged point-to-point messaging over shared memory and RDMA.
//!
//! A [`Worker`] is one rank. Its [`Communicator`]s send and receive in four ways:
//!
//! | Call | Buffer | Ends |
//! |---|---|---|
//! | [`send`](Communicator::send), [`recv`](Communicator::recv) | borrowed | before it returns |
//! | [`isend`](Communicator::isend), [`irecv`](Communicator::irecv) | owned by the [`Request`] | when waited for |
//! | [`send_init`](Communicator::send_init), [`recv_init`](Communicator::recv_init) | owned by the [`Persistent`] | after each start |
//! | [`scope`](Communicator::scope) | borrowed | before the scope does |
//!
//! ```
//! use taglane::{Worker, start_all, wait_all};
//!
//! let worker = Worker::from_env()?;
//! let world = worker.world();
//! let right = (world.rank() + 1) % world.size();
//! let left = (world.rank() + world.size() - 1) % world.size();
//!
//! let mut ring = [
//!     world.recv_init(vec![0.0f64; 512], left, 7)?,
//!     world.send_init(vec![0.0f64; 512], right, 7)?,
//! ];
//! for step in 0..100 {
//!     ring[1].buffer_mut()?.fill(f64::from(step));
//!     start_all(&mut ring)?;
//!     wait_all(&ring)?;
//!     assert_eq!(ring[0].buffer()?[0], f64::from(step));
//! }
//! # Ok::<(), taglane::Error>(())
//! ```
//!
//! Matching is MPI's: the oldest eligible receive takes the oldest eligible message, and messages
//! between two ranks in one communicator never overtake each other.

pub mod bootstrap;
mod collective;
mod communicator;
mod data;
mod engine;
mod error;
mod foreign;
mod future;
mod halo;
mod handle;
mod lane;
mod layout;
mod limits;
mod messages;
mod probe;
mod request;
mod scope;
mod select;
mod settings;
mod shared;
mod storage;
mod wait;
mod window;
mod worker;

// The files that the loom tests compile take their atomics from here.
use std::sync::atomic;

pub use communicator::Communicator;
pub use data::{OwnedData, RecvData, SendData};
pub use engine::diag::counters::{Counters, Traffic};
pub use engine::requests::Mode;
pub use error::{Error, Result};
pub use future::{HandleFuture, RequestFuture};
pub use halo::{Field, Grid, HaloBuilder, HaloMethod, HaloPlan};
pub use handle::Handle;
pub use lane::{Lane, LaneBuilder, LaneStorage};
pub use layout::{Gather, Layout, Scatter, View};
pub use probe::Message;
pub use request::{Failure, Persistent, Request, start_all};
pub use scope::{Scope, Scoped};
pub use select::{Any, MAX_TAG, RecvTag, RuntimeTag, SendTag, Source};
pub use settings::{Setting, Settings, SettingsError};
pub use shared::{ProgressThread, SharedCommunicator, SharedRequest};
pub use storage::Storage;
pub use taglane_request::{NULL_RANK, Status};
pub use taglane_tag::RangeError;
pub use wait::{
    test_all, test_any, test_some, wait_all, wait_all_timeout, wait_any, wait_any_timeout,
    wait_some, wait_some_timeout,
};
pub use window::{ElementsOf, Target, Window};
pub use worker::Worker;

/// The pointer-and-length core, for this project's other fronts and its tests. It is not
/// supported, and changes in any release.
#[doc(hidden)]
pub mod raw {
    pub use taglane_request::{Buffer, Bytes, Id, Packer, Space};
    pub use taglane_tag::{Context, Tag};

    pub use crate::engine::matching::Members;
    pub use crate::engine::peers::channel::wire::{WIRE_VERSION, decode_batch};
    pub use crate::engine::peers::{Addresses, Directory, Endpoint};
    pub use crate::engine::requests::Completion;
    pub use crate::engine::wait::Idle;
    pub use crate::engine::{Engine, MessageId};
    pub use crate::foreign::Foreign;
    pub use crate::limits::LIMITS;
    pub use crate::request::start_handles;
    pub use crate::worker::{join, worker};
}
