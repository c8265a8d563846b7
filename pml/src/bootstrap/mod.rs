//! How the ranks of a job find each other.
//!
//! A worker needs three things from whatever started it: its rank, the size of the job, and a way
//! to swap addresses. [`Worker::from_env`](crate::Worker::from_env) gets them from `taglane run`,
//! or from any launcher with PMIx or PMI-1. Implement [`Bootstrap`] to embed taglane in a runtime
//! of your own, or use [`Threads`] within one process, or [`Alone`]. The `mpi` feature adds `Mpi`,
//! which makes a job of the members of any MPI communicator.

mod detect;
mod hub;
mod interface;
mod launched;
#[cfg(feature = "mpi")]
mod mpi;
mod pmi;
mod pmix;
mod programs_mpi;
mod session;
mod socket;
mod task;
mod threads;

#[doc(hidden)]
pub use detect::from_env;
#[doc(hidden)]
pub use hub::Hub;
pub use interface::{Alone, Bootstrap};
#[doc(hidden)]
pub use interface::{Fetch, Pieces};
pub(crate) use interface::{LAUNCH_VARIABLES, PMIX_LIBRARY_VARIABLE};
pub use launched::Launched;
#[cfg(feature = "mpi")]
pub use mpi::Mpi;
#[doc(hidden)]
pub use task::Task;
pub use threads::Threads;

#[cfg(test)]
mod tests;
