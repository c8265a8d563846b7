//! How the ranks of a job find each other.
//!
//! A worker needs three things from whatever started it: its rank, the size of the job, and a way
//! to swap addresses. Implement [`Bootstrap`] to embed taglane in a runtime of your own, or use
//! [`Launched`] under `taglane run`, [`Threads`] within one process, or [`Alone`]. The `mpi`
//! feature adds `Mpi`, for jobs that `mpirun` or `srun` starts.

mod hub;
mod launched;
#[cfg(feature = "mpi")]
mod mpi;
mod socket;
mod task;
mod threads;

use std::io;

#[doc(hidden)]
pub use hub::Hub;
pub use launched::Launched;
#[cfg(feature = "mpi")]
pub use mpi::Mpi;
#[doc(hidden)]
pub use task::Task;
pub use threads::Threads;

const RANK_VARIABLE: &str = "TAGLANE_RANK";
const SIZE_VARIABLE: &str = "TAGLANE_SIZE";
const SOCKET_VARIABLE: &str = "TAGLANE_BOOTSTRAP";

/// The variables that `taglane run` gives each rank.
pub(crate) const LAUNCH_VARIABLES: [&str; 3] = [RANK_VARIABLE, SIZE_VARIABLE, SOCKET_VARIABLE];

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

/// One rank's view of a job that is starting.
pub trait Bootstrap {
    /// This rank, from 0 to `size() - 1`.
    fn rank(&self) -> u32;

    /// How many ranks the job has.
    fn size(&self) -> u32;

    /// Gives `mine` to every rank, and returns the pieces of all ranks in rank order.
    ///
    /// Pieces may differ in length. Every rank calls this the same number of times, and no call
    /// returns pieces before all ranks have made theirs. If a rank is known never to call, the
    /// others should get an error rather than wait.
    fn all_gather(&mut self, mine: &[u8]) -> io::Result<Vec<Vec<u8>>>;
}

/// A job of one rank.
#[derive(Clone, Copy, Debug, Default)]
pub struct Alone;

impl Bootstrap for Alone {
    fn rank(&self) -> u32 {
        0
    }

    fn size(&self) -> u32 {
        1
    }

    fn all_gather(&mut self, mine: &[u8]) -> io::Result<Vec<Vec<u8>>> {
        Ok(vec![mine.to_vec()])
    }
}

#[cfg(test)]
mod tests;
