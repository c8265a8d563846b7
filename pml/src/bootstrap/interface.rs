//! What a rank needs from whatever started it.

use std::io;

pub(super) const RANK_VARIABLE: &str = "TAGLANE_RANK";
pub(super) const SIZE_VARIABLE: &str = "TAGLANE_SIZE";
pub(super) const SOCKET_VARIABLE: &str = "TAGLANE_BOOTSTRAP";
pub(crate) const PMIX_LIBRARY_VARIABLE: &str = "TAGLANE_PMIX_LIB";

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

    /// An all-gather that may leave the pieces with the launcher.
    #[doc(hidden)]
    fn publish(&mut self, mine: &[u8]) -> io::Result<Pieces> {
        self.all_gather(mine).map(Pieces::Gathered)
    }
}

/// Fetches the piece of one rank from the launcher.
pub type Fetch = Box<dyn FnMut(u32) -> io::Result<Vec<u8>> + Send>;

/// What all ranks have published in one round.
pub enum Pieces {
    /// All of them, in rank order.
    Gathered(Vec<Vec<u8>>),
    /// Each costs a request, and can be had for as long as the process lives.
    Stored(Fetch),
}

/// A launcher's store of keys and values, and its way to end a job.
pub(super) trait Store: Send + Sync {
    /// Stores this rank's piece of a round, and waits until all ranks have stored theirs.
    fn put(&self, round: u64, piece: &[u8]) -> io::Result<()>;

    /// A rank's piece of a round that has ended.
    fn get(&self, round: u64, rank: u32) -> io::Result<Vec<u8>>;

    /// Tells the launcher that this process will exit in good order. Like [`abort`](Self::abort),
    /// it waits for no other thread's round.
    fn finalize(&self);

    /// Has the launcher end the job, with the status that this process is about to exit with.
    fn abort(&self, status: i32);
}

/// This process's place in a job, and its connection to the launcher.
pub(super) struct Client {
    pub rank: u32,
    pub size: u32,
    pub store: Box<dyn Store>,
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
