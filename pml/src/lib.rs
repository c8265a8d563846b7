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
//!
//! | For | Start from |
//! |---|---|
//! | Barriers, broadcasts, reductions and exchanges | [`Communicator::allreduce`] and its like, and [`reduce`] |
//! | A stream between two fixed ranks, in place | [`Communicator::lane`] |
//! | The halos of a grid, or the ghosts of a mesh | [`Communicator::halo_plan`] |
//! | Puts, gets, atomics and locks | [`Communicator::allocate_window`] |
//! | Handlers that run on another rank | [`Communicator::active_messages`] |
//! | Many threads, or an async runtime | [`ProgressThread`] and [`SharedCommunicator`] |

mod active;
mod blame;
pub mod bootstrap;
mod buffers;
mod collective;
mod direction;
mod engine;
mod error;
mod halo;
mod lane;
mod limits;
mod messages;
mod remote;
mod settings;
mod tasks;
mod window;
mod worker;

// The files that the loom tests compile take their atomics and threads from here.
use std::sync::atomic;

use taglane_sys::threading;

pub use active::{ActiveBuilder, ActiveMessage, ActiveMessages, Payload};
pub use buffers::allocation::Allocation;
pub use buffers::data::{OwnedData, RecvData, SendData};
pub use buffers::layout::{Gather, Layout, Scatter, View};
pub use buffers::owner::Owner;
pub use buffers::storage::Storage;
pub use collective::reduce;
pub use engine::diag::counters::{Counters, Traffic};
pub use engine::requests::Mode;
pub use engine::rma::LockMode;
pub use error::{Departure, Error, Failure, Result, SettingsError};
pub use halo::{
    Axis, Cartesian, Field, Grid, HaloBuilder, HaloMethod, HaloPlan, HaloShape, Mesh, Order,
    Subdomain,
};
pub use lane::{Lane, LaneBuilder, LaneStorage};
pub use messages::handle::Handle;
pub use messages::persistent::{Persistent, start_all};
pub use messages::probe::Message;
pub use messages::request::Request;
pub use messages::scope::{Scope, Scoped};
pub use messages::select::{Any, MAX_TAG, RecvTag, RuntimeTag, SendTag, Source};
pub use messages::wait::{
    test_all, test_any, test_some, wait_all, wait_all_timeout, wait_any, wait_any_timeout,
    wait_some, wait_some_timeout,
};
pub use settings::{Setting, Settings};
pub use taglane_request::{NULL_RANK, Status};
pub use taglane_tag::RangeError;
pub use tasks::departures::{Departed, Departures, SharedDepartures};
pub use tasks::future::{HandleFuture, RequestFuture};
pub use tasks::outbox::Outbox;
pub use tasks::progress_thread::ProgressThread;
pub use tasks::shared::SharedCommunicator;
pub use tasks::shared_probe::SharedMessage;
pub use tasks::shared_request::SharedRequest;
pub use tasks::stream::{Messages, SharedMessages};
pub use window::{
    AccessEpoch, AccessGroup, Atomic, AtomicElement, AtomicRoute, ElementsOf, ExposureEpoch, Lock,
    SharedWindow, Target, TargetOf, TargetView, Window,
};
pub use worker::{Communicator, Worker};

/// The pointer-and-length core, for this project's other fronts and its tests. It is not
/// supported, and changes in any release.
#[doc(hidden)]
pub mod raw {
    pub use taglane_request::{Buffer, Bytes, Id, Packer, Runs, Space};
    pub use taglane_tag::{Context, Tag};
    pub use taglane_transports::Identity;

    pub use crate::buffers::allocation::Allocations;
    pub use crate::buffers::foreign::Foreign;
    pub use crate::direction::SPLIT_AXES;
    pub use crate::engine::coll::{
        Collective, Combine, Cutoffs, Form, Number, Operation, Operator, Reduction,
    };
    pub use crate::engine::lock::Lock;
    pub use crate::engine::matching::Members;
    pub use crate::engine::peers::channel::wire::decode_batch;
    pub use crate::engine::peers::{Addresses, Directory, Endpoint, Registry};
    pub use crate::engine::requests::Completion;
    pub use crate::engine::rma::Number as AtomicNumber;
    pub use crate::engine::threads::{Locked, ThreadWait};
    pub use crate::engine::wait::{Idle, Interest};
    pub use crate::engine::{Engine, MessageId};
    pub use crate::error::warn;
    pub use crate::limits::LIMITS;
    pub use crate::messages::persistent::start_handles;
    pub use crate::messages::select::{EitherTag, TagFilter};
    pub use crate::tasks::fronts::Pending;
    pub use crate::window::fronts::{AccessKind, UntypedAccess};
    pub use crate::worker::{heap, join, worker};
}
