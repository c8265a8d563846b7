//! A rank: joining the job, driving progress, and leaving.

use std::any::Any;
use std::cell::{OnceCell, RefCell, RefMut};
use std::fmt;
use std::rc::Rc;
use std::time::{Duration, Instant};

use slab::Slab;
use taglane_request::Id;
use taglane_tag::Context;

use crate::bootstrap::{self, Bootstrap};
use crate::collective::{FreeContexts, RoundBuffers};
use crate::engine::Engine;
use crate::engine::matching::Members;
use crate::engine::peers::{Addresses, Endpoint};
use crate::engine::wait::Idle;
use crate::future::Reactor;
use crate::shared::Desk;
use crate::{Communicator, Counters, Error, Result, Settings};

/// One rank of a job, on one thread. Workers on different threads share nothing.
///
/// Nothing moves in the background: messages progress during calls into the library. Dropping the
/// worker [closes](Self::close) it.
pub struct Worker {
    world: Communicator,
}

/// What a worker's communicators and requests have in common.
pub(crate) struct Shared {
    engine: RefCell<Engine>,
    /// By notification cookie. They are dropped after the engine, which may still use them.
    pub watchers: RefCell<Slab<Watcher>>,
    pub free_contexts: RefCell<FreeContexts>,
    pub round_buffers: RoundBuffers,
    /// The lists of ended scopes, kept so that a warm scope allocates nothing.
    pub spare_lists: RefCell<Vec<Vec<Id>>>,
    pub reactor: Reactor,
    /// It is there once a communicator has been shared with other threads.
    pub desk: OnceCell<Desk>,
}

/// What waits for a request that no handle polls.
pub(crate) enum Watcher {
    /// The buffer of a dropped request.
    Orphan(#[expect(dead_code, reason = "it is only kept alive")] Box<dyn Any>),
}

/// The kinds of notification cookie. One with neither bit names a [`Watcher`], and comes once.
/// The others may come when their owner has gone, so they must never be taken for a watcher's.
pub(crate) struct Cookie;

impl Cookie {
    const TASK: u64 = 1 << 63;
    const THREAD: u64 = 1 << 62;

    /// For the futures of a request. Two that share a cookie are only woken needlessly.
    pub fn task(bits: u64) -> u64 {
        Self::TASK | bits
    }

    /// For a request of another thread.
    pub fn thread(number: u64) -> u64 {
        Self::THREAD | number
    }
}

impl Shared {
    #[inline(always)]
    pub fn engine(&self) -> RefMut<'_, Engine> {
        self.engine.borrow_mut()
    }

    /// Polls once and then runs `check`.
    pub fn poll<T>(&self, check: impl FnOnce(&mut Engine) -> T) -> T {
        self.serve_threads();
        let mut engine = self.engine();
        engine.progress();
        let found = check(&mut engine);
        self.finish_call(engine);
        found
    }

    /// Drives progress until `check` gives a value, or the timeout has passed.
    #[inline]
    pub fn wait_for<T>(
        &self,
        timeout: Option<Duration>,
        mut check: impl FnMut(&mut Engine) -> Option<T>,
    ) -> Result<T> {
        // Under a flood no wait may ever get as far as the loop.
        self.serve_threads();
        let mut engine = self.engine();
        let mut found = check(&mut engine);
        if found.is_none() {
            let mut idle = Idle::until(timeout.and_then(|time| Instant::now().checked_add(time)));
            loop {
                let late = idle.is_late();
                let mut busy = if late {
                    engine.progress()
                } else {
                    engine.advance()
                };
                found = check(&mut engine);
                if found.is_some() || late {
                    break;
                }
                if self.desk.get().is_some() {
                    drop(engine);
                    busy |= self.serve_threads();
                    engine = self.engine();
                }
                if busy {
                    idle.reset()
                } else {
                    engine.pause(&mut idle)
                }
            }
        }
        self.finish_call(engine);
        // `ok_or` would make and drop an error on every wait.
        let Some(found) = found else {
            return Err(Error::Timeout);
        };
        Ok(found)
    }

    /// Lets go of the engine, and serves the watchers of requests that have completed.
    #[inline(always)]
    pub fn finish_call(&self, mut engine: RefMut<'_, Engine>) {
        if let Some(completion) = engine.next_completion() {
            drop(engine);
            self.serve_watchers(completion.cookie);
        }
    }

    #[cold]
    fn serve_watchers(&self, first: u64) {
        let rest = std::iter::from_fn(|| Some(self.engine().next_completion()?.cookie));
        for cookie in std::iter::once(first).chain(rest) {
            if cookie & Cookie::TASK != 0 {
                self.reactor.wake(cookie);
            } else if cookie & Cookie::THREAD == 0 {
                let watcher = self.watchers.borrow_mut().try_remove(cookie as usize);
                drop(watcher);
            } else if let Some(desk) = self.desk.get() {
                desk.handle_completion(self, cookie & !Cookie::THREAD);
            }
        }
    }

    /// Keeps memory alive until the cookie that this gives is queued.
    pub fn adopt(&self, memory: Box<dyn Any>) -> u64 {
        self.watchers.borrow_mut().insert(Watcher::Orphan(memory)) as u64
    }

    fn close(&self) -> Result<()> {
        match self.desk.get() {
            Some(desk) => desk.close(self),
            None => self.close_engine(),
        }
    }

    pub fn close_engine(&self) -> Result<()> {
        let mut engine = self.engine();
        let closed = engine.close();
        self.finish_call(engine);
        closed
    }
}

impl Drop for Shared {
    fn drop(&mut self) {
        // Memory that was only lent cannot be leaked, so the engine's drop then waits for it.
        if !crate::foreign::is_expected() && self.engine.get_mut().must_leak_memory() {
            std::mem::forget(self.watchers.take());
        }
    }
}

impl Worker {
    /// Joins the job that `taglane run` started, or else forms a job of this process alone, with
    /// the settings in the environment. In one of several tasks of `mpirun` or `srun` it is an
    /// error, which says how to join those.
    pub fn from_env() -> Result<Self> {
        let settings = Settings::from_env()?;
        Self::new(&mut *bootstrap::from_env()?, settings)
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

    /// Does whatever can be done without waiting, and says whether there was anything. Call it
    /// during long computations to keep large transfers moving.
    pub fn progress(&self) -> bool {
        let shared = self.world.shared();
        let served = shared.serve_threads();
        let mut engine = shared.engine();
        let busy = engine.progress();
        shared.finish_call(engine);
        busy || served
    }

    /// Makes progress once, and says what this rank waits for and what nearly matches it, what is
    /// in its queues, and which peers are gone. The text is for people, and its form may change.
    pub fn report(&self) -> String {
        self.world.shared().poll(|engine| engine.report())
    }

    /// What this rank has sent and received, and how deep its queues are.
    pub fn counters(&self) -> Counters {
        self.world.shared().engine().counters()
    }

    /// The ranks of the job that are known to have died or shut down.
    pub fn gone_ranks(&self) -> Vec<u32> {
        self.world.shared().engine().gone_ranks()
    }

    /// Delivers the sends that are still under way and leaves the job, without waiting for other
    /// ranks to do the same. Posted receives fail with [`Error::Closed`], as does every later use
    /// of its communicators.
    ///
    /// [`Error::Undelivered`] counts the sends, published slots and puts that did not reach their
    /// peers, unless another call has reported that. It gives up on them when none has ended for
    /// `TAGLANE_LINGER`.
    pub fn close(self) -> Result<()> {
        self.world.shared().close()
    }

    /// Closes the worker of a process that is exiting, for the C library, and warns of what is
    /// lost. The addresses in `ended` must not be touched. A process that has `failed` hardly waits.
    #[doc(hidden)]
    pub fn close_at_exit(&self, failed: bool, ended: std::ops::Range<usize>) {
        let mut engine = self.world.shared().engine();
        if engine.uses_memory_in(&ended) {
            return crate::error::warn(format_args!(
                "rank {} exits with a transfer or window on its stack, so its worker cannot be \
                 closed and its sends may be lost; close it before `main` returns",
                self.world.rank()
            ));
        }
        if failed {
            engine.shorten_linger();
        }
        drop(engine);
        self.close_or_warn();
    }

    fn close_or_warn(&self) {
        if let Err(error) = self.world.shared().close() {
            crate::error::warn(format_args!("rank {} {error}", self.world.rank()));
        }
    }
}

impl Drop for Worker {
    fn drop(&mut self) {
        // The engine is borrowed only if a panic inside it is unwinding.
        let shared = self.world.shared();
        if shared.engine.try_borrow_mut().is_err() {
            return;
        }
        if std::thread::panicking() {
            shared.engine().shorten_linger();
        }
        self.close_or_warn();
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
    let shared = Rc::new(Shared {
        engine: RefCell::new(engine),
        watchers: RefCell::default(),
        free_contexts: RefCell::default(),
        round_buffers: RoundBuffers::default(),
        spare_lists: RefCell::default(),
        reactor: Reactor::default(),
        desk: OnceCell::new(),
    });
    let world = Communicator::open(shared, Context::new(0), rank, members)?;
    Ok(Worker { world })
}

fn bootstrap_error(cause: std::io::Error) -> Error {
    Error::Bootstrap(cause.to_string())
}

/// Marks what a rank gathers in place of an address when it could not start.
const FAILED: &[u8] = b"failed: ";

/// Opens this rank's transports and exchanges addresses. Networks are opened only if some peer is
/// out of reach without them. If any rank fails, all do.
pub fn join(bootstrap: &mut dyn Bootstrap, settings: Settings) -> Result<Engine> {
    let (rank, size) = (bootstrap.rank(), bootstrap.size());
    let (mut endpoint, addresses) = exchange(bootstrap, Endpoint::open(settings, rank, size))?;
    let mut peers = (0..size).zip(&addresses).filter(|&(peer, _)| peer != rank);
    let reached = peers.try_fold(true, |all, (peer, address)| {
        Ok(endpoint.reaches(peer, address)? && all)
    });
    let completed = reached.map(|all| {
        if !all {
            endpoint.open_networks();
        }
        endpoint
    });
    let (endpoint, addresses) = exchange(bootstrap, completed)?;
    Engine::new(endpoint, Box::new(Addresses::new(&addresses)))
}

fn exchange(
    bootstrap: &mut dyn Bootstrap,
    endpoint: Result<Endpoint>,
) -> Result<(Endpoint, Vec<Vec<u8>>)> {
    let mine = match &endpoint {
        Ok(endpoint) => endpoint.address(),
        Err(error) => [FAILED, error.to_string().as_bytes()].concat(),
    };
    let gathered = bootstrap.all_gather(&mine);
    let (endpoint, all) = (endpoint?, gathered.map_err(bootstrap_error)?);
    if all.len() != bootstrap.size() as usize {
        let (found, size) = (all.len(), bootstrap.size());
        return Err(Error::Bootstrap(format!(
            "the all-gather gave {found} pieces for {size} ranks"
        )));
    }
    for (rank, address) in all.iter().enumerate() {
        if let Some(why) = address.strip_prefix(FAILED) {
            let why = String::from_utf8_lossy(why);
            return Err(Error::Bootstrap(format!(
                "rank {rank} could not start: {why}"
            )));
        }
    }
    Ok((endpoint, all))
}
