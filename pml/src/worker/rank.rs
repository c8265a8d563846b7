//! A rank: joining the job, driving progress, and leaving.

use std::fmt;
use std::rc::Rc;
use std::sync::Arc;

use bytemuck::Pod;
use taglane_tag::Context;
use taglane_transports::{Failure, Heap};

use super::communicator::Communicator;
use super::join::join;
use super::local::Local;
use crate::bootstrap::{self, Alone, Bootstrap};
use crate::engine::Engine;
use crate::engine::matching::Members;
use crate::{Allocation, Counters, Error, Result, Settings};

/// One rank of a job, on one thread. Workers on different threads share nothing.
///
/// Nothing moves in the background: messages progress during calls into the library. Dropping the
/// worker [closes](Self::close) it.
pub struct Worker {
    world: Communicator,
}

impl Worker {
    /// Joins the job of whatever started this process, with the settings in the environment. That
    /// is `taglane run`, or any launcher with PMIx or PMI-1, such as `mpirun`, `mpiexec` and `srun`.
    /// With no launcher it forms a job of this process alone, and under one that offers neither it
    /// is an error.
    ///
    /// Under PMIx and PMI-1, a process that later exits with a status other than zero ends the
    /// whole job with that status.
    pub fn from_env() -> Result<Self> {
        Self::under_launcher(Settings::from_env().map_err(Error::from))
    }

    /// As [`from_env`](Self::from_env), with settings of your own.
    pub fn with_settings(settings: Settings) -> Result<Self> {
        Self::under_launcher(Ok(settings))
    }

    /// Connects to the launcher even if the settings are wrong: some launchers leave the other
    /// ranks waiting for ever for a process that exits without a word.
    #[doc(hidden)]
    pub fn under_launcher<E: From<Error>>(settings: Result<Settings, E>) -> Result<Self, E> {
        let job = bootstrap::from_env(settings.as_ref().ok());
        let settings = settings?;
        let mut job = job?.unwrap_or_else(|| Box::new(Alone));
        Ok(Self::new(&mut *job, settings)?)
    }

    /// Joins a job. Every rank must call this, and none returns before all have.
    pub fn new(bootstrap: &mut dyn Bootstrap, settings: Settings) -> Result<Self> {
        worker(join(bootstrap, settings)?)
    }

    /// The communicator of all ranks.
    #[inline]
    pub fn world(&self) -> &Communicator {
        &self.world
    }

    /// Allocates `len` zeroed elements that the other ranks of this host can map, so that a long
    /// message to or from them is one plain copy. If they cannot be shared they are private, and
    /// work like any other buffer.
    ///
    /// ```
    /// # let worker = taglane::Worker::from_env()?;
    /// # let (world, peer) = (worker.world(), 0);
    /// let mut field = worker.allocate::<f64>(1 << 20)?;
    /// let (out, into) = field.split_at_mut(1 << 19);
    /// out.fill(1.5);
    /// world.sendrecv(out, peer, 7, into, peer, 7)?;
    /// # assert_eq!(field[(1 << 20) - 1], 1.5);
    /// # Ok::<(), taglane::Error>(())
    /// ```
    pub fn allocate<T: Pod>(&self, len: usize) -> Result<Allocation<T>> {
        Allocation::new(heap(self).as_ref(), len)
    }

    /// Does whatever can be done without waiting, and says whether there was anything. Call it
    /// during long computations to keep large transfers moving.
    pub fn progress(&self) -> bool {
        self.world.local().progress(|_| ()).0
    }

    /// Makes progress once, and says what this rank waits for and what nearly matches it, what is
    /// in its queues, and which peers are gone. The text is for people, and its form may change.
    pub fn report(&self) -> String {
        self.world.local().poll(|engine| engine.report())
    }

    /// What this rank has sent and received, and how deep its queues are.
    pub fn counters(&self) -> Counters {
        self.world.local().engine().counters()
    }

    /// The ranks of the job that are known to have died or shut down.
    pub fn gone_ranks(&self) -> Vec<u32> {
        self.world.local().engine().gone_ranks()
    }

    /// Delivers the sends that are still under way and leaves the job, without waiting for other
    /// ranks to do the same. Posted receives fail with [`Error::Closed`], as does every later use
    /// of its communicators.
    ///
    /// [`Error::Undelivered`] counts the sends, published slots and puts that did not reach their
    /// peers, unless another call has reported that. It gives up on them when none has ended for
    /// `TAGLANE_LINGER`.
    pub fn close(self) -> Result<()> {
        self.world.local().close()
    }

    /// Closes the worker of a process that is exiting, for the C library, and warns of what is
    /// lost. The addresses in `ended` must not be touched. A process that has `failed` hardly waits.
    #[doc(hidden)]
    pub fn close_at_exit(&self, failed: bool, ended: std::ops::Range<usize>) {
        let mut engine = self.world.local().engine();
        if engine.uses_memory_in(&ended) {
            return crate::error::warn(format_args!(
                "rank {} exits with a transfer or window on its stack, so its worker cannot be \
                 closed and its sends may be lost; close it before `main` returns",
                self.world.rank()
            ));
        }
        if failed {
            engine.set_failure(Failure::Exit);
        }
        drop(engine);
        close_or_warn(self.world.local(), self.world.rank());
    }
}

fn close_or_warn(local: &Local, rank: u32) {
    if let Err(error) = local.close() {
        crate::error::warn(format_args!("rank {rank} {error}"));
    }
}

/// The memory that the other ranks of a worker's host can map, if it shares any with them.
pub fn heap(worker: &Worker) -> Option<Arc<Heap>> {
    worker.world.local().engine().heap()
}

impl Drop for Worker {
    fn drop(&mut self) {
        let (rank, has_panicked) = (self.world.rank(), std::thread::panicking());
        self.world.local().tear_down(move |local| {
            if has_panicked {
                local.engine().set_failure(Failure::Panic);
            }
            close_or_warn(local, rank);
        });
    }
}

impl fmt::Debug for Worker {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Worker").field(&self.world).finish()
    }
}

/// The safe front of an engine that has no context open.
pub fn worker(engine: Engine) -> Result<Worker> {
    let (rank, members) = (engine.rank(), Members::First(engine.size()));
    let local = Rc::new(Local::new(engine));
    let world = Communicator::open(local, Context::new(0), rank, members)?;
    Ok(Worker { world })
}
