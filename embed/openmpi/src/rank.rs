//! This process's engine, and the lock that only `MPI_THREAD_MULTIPLE` pays for.
#![allow(unsafe_code)]

use std::time::Duration;

use taglane::raw::{Endpoint, Engine, Identity, Lock, Locked, warn};
use taglane::{Departure, Error, Result, Settings};

use crate::host::{Host, check_published};

/// How long the launcher gets to notice that a rank has died. It needs milliseconds; the limit is
/// for a peer that is lost but alive, of which the launcher knows nothing.
const LAUNCHER_GRACE: Duration = Duration::from_secs(5);

/// `struct tl_rank`.
pub struct Rank {
    pub state: Locked<State>,
    /// It guards the adapter's pool of requests.
    pub pool: Lock<()>,
    pub host: Host,
    pub threaded: bool,
}

/// What one thread at a time may use.
pub struct State {
    pub engine: Engine,
    /// The last error printed. One dead peer fails many requests in the same words.
    reported: Option<Error>,
    /// The launcher ends the job when a rank dies, and has not yet been given time to.
    defers_to_launcher: bool,
}

impl AsMut<Engine> for State {
    #[inline(always)]
    fn as_mut(&mut self) -> &mut Engine {
        &mut self.engine
    }
}

/// Whether an error says that a peer has called `MPI_Finalize`, which only one of another job can
/// have done before this rank.
pub fn is_finalized(error: &Error) -> bool {
    matches!(error, Error::PeerGone { departure, .. } if *departure == Departure::Closed)
}

impl State {
    /// An MPI error code cannot carry the cause, so it is printed.
    ///
    /// `mpirun` blames the first rank of whose end it learns. A survivor that is told of a death
    /// aborts or exits, which would race with that news, so it first waits to be ended.
    #[cold]
    pub fn report(&mut self, error: Error) {
        let (lost, guest) = match error {
            Error::PeerGone { rank, .. } | Error::Unreachable { rank, .. } => (
                !is_finalized(&error),
                self.engine.identity(rank).zip(Some(rank)),
            ),
            _ => (false, None),
        };
        if self.reported.as_ref() != Some(&error) {
            let guest = guest.map_or(String::new(), |(Identity { job, rank }, number)| {
                format!(" (rank {number} stands for rank {rank} of job {job})")
            });
            warn(format_args!("rank {}: {error}{guest}", self.engine.rank()));
            self.reported = Some(error);
        }
        if lost && std::mem::take(&mut self.defers_to_launcher) {
            std::thread::sleep(LAUNCHER_GRACE);
        }
    }
}

impl Rank {
    /// Opens the transports and publishes their address.
    pub fn open(host: Host, rank: u32, size: u32, networks: bool, threaded: bool) -> Result<Self> {
        let mut settings = Settings::from_env()?;
        // It has its parent's settings, and its ranks would write over the parent's files.
        if let Some(folder) = settings.trace.as_mut().filter(|_| host.is_spawned) {
            folder.push(format!("job-{}", host.job));
        }
        let mut endpoint = Endpoint::open_in(Some(host.job), settings, rank, size)?;
        if networks {
            endpoint.open_networks();
        }
        let address = endpoint.address();
        // SAFETY: the callback only reads the given range.
        check_published(unsafe { (host.publish)(address.as_ptr(), address.len()) })?;
        let mut engine = Engine::new(endpoint, Box::new(host))?;
        engine.expect_guests(Box::new(host));
        // Otherwise a copy could lie here for ever, in a wait that only its receiver would end.
        if host.polls_in_launcher_waits {
            engine.complete_early_sends_locally();
        }
        let state = Locked::new(State {
            engine,
            reported: None,
            defers_to_launcher: host.launcher_ends_job,
        });
        let pool = Lock::new(());
        if threaded {
            state.admit_threads()?;
            pool.allow_bias();
        }
        Ok(Self {
            state,
            pool,
            host,
            threaded,
        })
    }

    /// Runs `work` with the engine to itself. `work` must not call this again.
    #[inline(always)]
    pub fn with<T>(&self, work: impl FnOnce(&mut State) -> T) -> T {
        match self.threaded {
            true => self.with_lock_apart(
                #[inline(always)]
                move |state, _| work(state),
            ),
            // SAFETY: that was just tested.
            false => unsafe { self.alone(work) },
        }
    }

    /// As [`with`](Self::with), for work that spins. It declines while other threads use the engine.
    #[inline(always)]
    pub fn with_if_alone<T>(&self, work: impl FnOnce(&mut State) -> Option<T>) -> Option<T> {
        match self.threaded {
            true => self.with_lock_apart(
                #[inline(always)]
                move |state, is_alone| if is_alone { work(state) } else { None },
            ),
            // SAFETY: that was just tested.
            false => unsafe { self.alone(work) },
        }
    }

    /// As [`with`](Self::with), with no test for threads.
    ///
    /// # Safety
    /// The process must be below `MPI_THREAD_MULTIPLE`.
    #[inline(always)]
    pub unsafe fn alone<T>(&self, work: impl FnOnce(&mut State) -> T) -> T {
        // SAFETY: one thread at a time is then inside MPI, and neither the engine nor the host's
        // callbacks call back into this crate.
        self.host.guard(
            #[inline(always)]
            move || work(unsafe { self.state.as_ptr().as_mut() }),
        )
    }

    /// Keeps the lock's code out of the path of a process that has no threads.
    #[inline(never)]
    fn with_lock_apart<T>(&self, work: impl FnOnce(&mut State, bool) -> T) -> T {
        self.with_lock(work)
    }

    /// As [`with`](Self::with), for a process that has threads. `work` is told whether the others
    /// have left the engine alone for some time.
    #[inline(always)]
    pub fn with_lock<T>(&self, work: impl FnOnce(&mut State, bool) -> T) -> T {
        self.host.guard(
            #[inline(always)]
            move || {
                let mut held = self.state.lock();
                let is_alone = held.is_alone();
                work(&mut held, is_alone)
            },
        )
    }
}
