//! How the ranks of a job find each other.
//!
//! A worker needs three things from whatever started it: its rank, the size of the job, and a way
//! to swap addresses. Implement [`Bootstrap`] to embed taglane in a runtime of your own, or use
//! [`Launched`] under `taglane run`, [`Threads`] within one process, or [`Alone`]. The `mpi`
//! feature adds `Mpi`, for jobs that `mpirun` or `srun` starts.

mod hub;
mod interface;
mod launched;
#[cfg(feature = "mpi")]
mod mpi;
mod socket;
mod task;
mod threads;

#[doc(hidden)]
pub use hub::Hub;
pub(crate) use interface::LAUNCH_VARIABLES;
pub use interface::{Alone, Bootstrap};
pub use launched::Launched;
#[cfg(feature = "mpi")]
pub use mpi::Mpi;
#[doc(hidden)]
pub use task::Task;
pub use threads::Threads;

/// The job that `taglane run` started, or else this process alone, unless it is one of several
/// tasks of another launcher.
#[doc(hidden)]
pub fn from_env() -> crate::Result<Box<dyn Bootstrap>> {
    let found = Launched::from_env().and_then(|launched| match launched {
        Some(launched) => Ok(Box::new(launched) as Box<dyn Bootstrap>),
        None => task::ensure_alone().map(|()| Box::new(Alone) as _),
    });
    found.map_err(|cause| crate::Error::Bootstrap(cause.to_string()))
}

#[cfg(test)]
mod tests;
