//! What a rank needs from whatever started it.

use std::io;

pub(super) const RANK_VARIABLE: &str = "TAGLANE_RANK";
pub(super) const SIZE_VARIABLE: &str = "TAGLANE_SIZE";
pub(super) const SOCKET_VARIABLE: &str = "TAGLANE_BOOTSTRAP";

/// The variables that `taglane run` gives each rank.
pub(crate) const LAUNCH_VARIABLES: [&str; 3] = [RANK_VARIABLE, SIZE_VARIABLE, SOCKET_VARIABLE];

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
