//! Ranks that MPI started.

use std::{fmt, io};

use mpi::Count;
use mpi::datatype::PartitionMut;
use mpi::traits::{Communicator, CommunicatorCollectives};

use super::Bootstrap;

/// The ranks of an MPI communicator, numbered as they are there.
///
/// MPI carries only the addresses, in collective calls on the communicator while the worker is
/// made. Afterwards the two libraries are independent, and either may be shut down first.
///
/// Neither makes progress for the other. Finish the sends that a peer waits for, or keep calling
/// [`Worker::progress`](crate::Worker::progress), before blocking in MPI.
///
/// ```no_run
/// use taglane::{Settings, Worker, bootstrap::Mpi};
///
/// let universe = mpi::initialize().expect("MPI starts once");
/// let worker = Worker::new(&mut Mpi::new(&universe.world())?, Settings::from_env()?)?;
/// # Ok::<(), taglane::Error>(())
/// ```
pub struct Mpi<'a, C> {
    communicator: &'a C,
}

impl<'a, C: Communicator> Mpi<'a, C> {
    /// Fails for an intercommunicator, whose two groups have no common numbering.
    pub fn new(communicator: &'a C) -> crate::Result<Self> {
        if communicator.test_inter() {
            return Err(crate::Error::Bootstrap(
                "an MPI intercommunicator is not one job; merge it first".into(),
            ));
        }
        Ok(Self { communicator })
    }
}

impl<C: Communicator> Bootstrap for Mpi<'_, C> {
    fn rank(&self) -> u32 {
        self.communicator.rank() as u32
    }

    fn size(&self) -> u32 {
        self.communicator.size() as u32
    }

    fn all_gather(&mut self, mine: &[u8]) -> io::Result<Vec<Vec<u8>>> {
        let mut lengths = vec![0u64; self.size() as usize];
        (self.communicator).all_gather_into(&(mine.len() as u64), &mut lengths[..]);

        // Every rank sees the same lengths, so all or none of them give up here.
        let total: u64 = lengths.iter().sum();
        if Count::try_from(total).is_err() {
            let message = format!("{total} bytes are too many for one MPI all-gather");
            return Err(io::Error::new(io::ErrorKind::InvalidInput, message));
        }
        let counts: Vec<_> = lengths.iter().map(|&len| len as Count).collect();
        let next_start = |end: &mut Count, &count| Some(std::mem::replace(end, *end + count));
        let starts: Vec<_> = counts.iter().scan(0, next_start).collect();

        // An empty slice has the address 1, which Open MPI takes for `MPI_IN_PLACE`. The spare
        // byte gives both buffers a real one.
        let padded = [mine, &[0]].concat();
        let mut all = vec![0u8; total as usize + 1];
        let mut pieces = PartitionMut::new(&mut all[..total as usize], &counts[..], &starts[..]);
        (self.communicator).all_gather_varcount_into(&padded[..mine.len()], &mut pieces);

        let piece = |(&start, &count)| all[start as usize..][..count as usize].to_vec();
        Ok(starts.iter().zip(&counts).map(piece).collect())
    }
}

impl<C: Communicator> fmt::Debug for Mpi<'_, C> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (rank, size) = (self.rank(), self.size());
        write!(f, "Mpi {{ rank: {rank}, size: {size} }}")
    }
}
