//! This process's engine, and the lock that only `MPI_THREAD_MULTIPLE` pays for.
#![allow(unsafe_code)]

use std::cell::UnsafeCell;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use taglane::raw::{Endpoint, Engine};
use taglane::{Error, Result, Settings};

use crate::host::{Host, complain};
use crate::sleepers::Sleepers;

/// How long the launcher gets to notice that a rank has died. It needs milliseconds; the limit is
/// for a peer that is lost but alive, of which the launcher knows nothing.
const LAUNCHER_GRACE: Duration = Duration::from_secs(5);

/// `struct tl_rank`.
pub struct Rank {
    state: UnsafeCell<State>,
    pub host: Host,
    pub threaded: bool,
    lock: Mutex<()>,
    /// How many threads wait for the lock with something to start. Pollers stand back for them.
    queued: AtomicU32,
}

/// What one thread at a time may use.
pub struct State {
    pub engine: Engine,
    /// Counts the polls that found something, so that a waiter can tell that others had some.
    pub activity: u64,
    /// The last error printed. One dead peer fails many requests in the same words.
    reported: Option<Error>,
    /// The launcher ends the job when a rank dies, and has not yet been given time to.
    defers_to_launcher: bool,
    /// Only under `MPI_THREAD_MULTIPLE`.
    pub sleepers: Option<Sleepers>,
}

impl State {
    /// An MPI error code cannot carry the cause, so it is printed.
    ///
    /// `mpirun` blames the first rank of whose end it learns. A survivor that is told of a death
    /// aborts or exits, which would race with that news, so it first waits to be ended.
    #[cold]
    pub fn report(&mut self, error: Error) {
        let lost = matches!(error, Error::PeerGone { .. } | Error::Unreachable { .. });
        if self.reported.as_ref() != Some(&error) {
            complain(format_args!("rank {}: {error}", self.engine.rank()));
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
        let mut endpoint = Endpoint::open(Settings::from_env()?, rank, size)?;
        if networks {
            endpoint.open_networks();
        }
        let address = endpoint.address();
        // SAFETY: the callback only reads the given range.
        if !unsafe { (host.publish)(address.as_ptr(), address.len()) } {
            let why = "Open MPI did not accept this rank's address";
            return Err(Error::Bootstrap(why.into()));
        }
        let sleepers = threaded.then(Sleepers::new).transpose().map_err(|cause| {
            Error::Exhausted(format!("cannot make a descriptor to wake threads: {cause}"))
        })?;
        let mut engine = Engine::new(endpoint, Box::new(host))?;
        engine.complete_early_sends_locally();
        let state = State {
            engine,
            activity: 0,
            reported: None,
            defers_to_launcher: host.launcher_ends_job,
            sleepers,
        };
        Ok(Self {
            state: state.into(),
            host,
            threaded,
            lock: Mutex::new(()),
            queued: AtomicU32::new(0),
        })
    }

    /// Runs `work` with the engine to itself. `work` must not call this again.
    #[inline(always)]
    pub fn with<T>(&self, work: impl FnOnce(&mut State) -> T) -> T {
        match self.threaded {
            true => self.with_lock(work),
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
        self.host.guard(|| work(unsafe { &mut *self.state.get() }))
    }

    #[inline(never)]
    fn with_lock<T>(&self, work: impl FnOnce(&mut State) -> T) -> T {
        let _held = self.lock.try_lock().unwrap_or_else(|_| self.queue());
        // SAFETY: with threads, every use of the state holds the lock.
        let state = unsafe { &mut *self.state.get() };
        self.host.guard(|| {
            let result = work(state);
            if let Some(sleepers) = &mut state.sleepers {
                sleepers.wake_if_needed(&mut state.engine);
            }
            result
        })
    }

    #[cold]
    fn queue(&self) -> MutexGuard<'_, ()> {
        self.queued.fetch_add(1, Relaxed);
        let held = self.lock.lock().unwrap_or_else(PoisonError::into_inner);
        self.queued.fetch_sub(1, Relaxed);
        held
    }

    /// Lets threads that wait for the lock go first. A loop calls this before each poll, since
    /// the mutex is not fair and the loop would otherwise always take it back.
    #[inline(always)]
    pub fn stand_back(&self) {
        if self.threaded && self.queued.load(Relaxed) != 0 {
            std::thread::yield_now();
        }
    }
}
