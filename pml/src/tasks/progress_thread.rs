//! A worker on a thread of its own.

use std::future::poll_fn;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::mpsc::{self, Receiver, Sender, TryRecvError};
use std::sync::{Arc, Mutex, PoisonError};
use std::task::{Poll, Waker};
use std::thread::JoinHandle;

use taglane_transports::Failure;

use super::shared::SharedCommunicator;
use super::waking::{contain, spawn_without_signals};
use crate::engine::wait::Interest;
use crate::{Error, Result, Worker};

type Call = Box<dyn FnOnce(&Worker) + Send>;

/// The waker of a future that waits for a call.
#[derive(Default)]
struct WakerSlot(Mutex<Option<Waker>>);

impl WakerSlot {
    fn replace(&self, waker: Option<Waker>) -> Option<Waker> {
        let mut slot = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        std::mem::replace(&mut slot, waker)
    }
}

/// A worker on a thread of its own, which wakes the futures of its [`SharedCommunicator`]s
/// and keeps transfers moving. The thread sleeps when idle. Dropping this closes the worker.
///
/// ```
/// use taglane::{ProgressThread, Worker};
///
/// let progress = ProgressThread::spawn(Worker::from_env)?;
/// let private = progress.run(|worker| worker.world().duplicate()?.share())?;
/// let receive = private.irecv(vec![0u8; 5], 0, 7);
/// private.send("hello", 0, 7)?;
/// assert_eq!(receive.finish()?.0, b"hello");
/// progress.close()?;
/// # Ok::<(), taglane::Error>(())
/// ```
#[derive(Debug)]
pub struct ProgressThread {
    world: SharedCommunicator,
    running: Option<(Sender<Call>, JoinHandle<Result<()>>)>,
}

impl ProgressThread {
    /// Starts the thread, and waits until `join` has made the worker there.
    pub fn spawn(join: impl FnOnce() -> Result<Worker> + Send + 'static) -> Result<Self> {
        Self::spawn_with(join, Worker::close)
    }

    /// As [`spawn`](Self::spawn), where `close` ends the worker on its thread.
    #[doc(hidden)]
    pub fn spawn_with(
        join: impl FnOnce() -> Result<Worker> + Send + 'static,
        close: impl FnOnce(Worker) -> Result<()> + Send + 'static,
    ) -> Result<Self> {
        let (calls, called) = mpsc::channel();
        let (started, start) = mpsc::channel();
        let thread = spawn_without_signals("taglane-worker", move || {
            let worker = join()?;
            // The spawning thread is waiting for it.
            let _ = started.send(worker.world().share()?);
            serve(&worker, &called);
            close(worker)
        })?;
        match start.recv() {
            Ok(world) => Ok(Self {
                world,
                running: Some((calls, thread)),
            }),
            Err(_) => (thread.join())
                .unwrap_or_else(|panic| resume_unwind(panic))
                .and(Err(Error::Closed)),
        }
    }

    /// The communicator of all ranks.
    pub fn world(&self) -> &SharedCommunicator {
        &self.world
    }

    /// Runs `call` on the worker's thread and waits for it: to duplicate, split and share
    /// communicators, or to read counters. Such calls run one at a time, and other threads' futures
    /// are woken whenever one waits. A panic in it is passed on to the caller.
    pub fn run<T: Send + 'static>(
        &self,
        call: impl FnOnce(&Worker) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        self.world.0.may_block()?;
        let outcome = self.submit(call, None)?.recv().or(Err(Error::Closed))?;
        outcome.unwrap_or_else(|panic| resume_unwind(panic))
    }

    /// As [`run`](Self::run), as a future. Once that has been polled, `call` runs even if it is
    /// dropped.
    pub async fn run_async<T: Send + 'static>(
        &self,
        call: impl FnOnce(&Worker) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let waker = Arc::new(WakerSlot::default());
        let outcome = self.submit(call, Some(Arc::clone(&waker)))?;
        let outcome = poll_fn(move |task| {
            drop(waker.replace(Some(task.waker().clone())));
            match outcome.try_recv() {
                Err(TryRecvError::Empty) => Poll::Pending,
                outcome => Poll::Ready(outcome.or(Err(Error::Closed))),
            }
        });
        outcome.await?.unwrap_or_else(|panic| resume_unwind(panic))
    }

    /// Queues a call. The thread runs all that are queued before it ends.
    fn submit<T: Send + 'static>(
        &self,
        call: impl FnOnce(&Worker) -> Result<T> + Send + 'static,
        waker: Option<Arc<WakerSlot>>,
    ) -> Result<Receiver<std::thread::Result<Result<T>>>> {
        let (calls, _) = self.running.as_ref().ok_or(Error::Closed)?;
        let (done, outcome) = mpsc::channel();
        let call: Call = Box::new(move |worker| {
            // Nobody waits for it if its future was dropped.
            let _ = done.send(catch_unwind(AssertUnwindSafe(|| call(worker))));
            if let Some(waker) = waker.and_then(|slot| slot.replace(None)) {
                contain(|| waker.wake());
            }
        });
        calls.send(call).or(Err(Error::Closed))?;
        self.world.0.engine().wake_all();
        Ok(outcome)
    }

    /// [Closes](Worker::close) the worker and ends the thread. Sends that were started before
    /// this are delivered, and what else is pending fails with [`Error::Closed`].
    pub fn close(mut self) -> Result<()> {
        self.stop()
    }

    fn stop(&mut self) -> Result<()> {
        let Some((calls, thread)) = self.running.take() else {
            return Ok(());
        };
        if std::thread::panicking() {
            // A thread that has ended needs no hurrying.
            let _ = calls.send(Box::new(|worker| {
                worker.world().local().engine().set_failure(Failure::Panic)
            }));
        }
        drop(calls);
        self.world.0.engine().wake_all();
        // A waker or a call on the thread itself may hold the last reference to this.
        if thread.thread().id() == std::thread::current().id() {
            return Ok(());
        }
        thread.join().unwrap_or(Err(Error::Closed))
    }
}

impl Drop for ProgressThread {
    fn drop(&mut self) {
        if let Err(error) = self.stop() {
            crate::error::warn(format_args!("rank {} {error}", self.world.rank()));
        }
    }
}

fn serve(worker: &Worker, calls: &Receiver<Call>) {
    let local = worker.world().local();
    let next = || match calls.try_recv() {
        Err(TryRecvError::Empty) => None,
        call => Some(call.ok()),
    };
    while let Ok(Some(call)) = local.wait_among_threads(None, Interest::Completions, |_| next()) {
        call(worker);
    }
}
