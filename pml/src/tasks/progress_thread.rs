//! A worker on a thread of its own.

use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::mpsc::{self, Receiver, Sender, TryRecvError};
use std::thread::JoinHandle;

use taglane_transports::Failure;

use super::shared::SharedCommunicator;
use super::waking::spawn_without_signals;
use crate::engine::wait::Interest;
use crate::{Error, Result, Worker};

type Call = Box<dyn FnOnce(&Worker) + Send>;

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
        let (calls, called) = mpsc::channel();
        let (started, start) = mpsc::channel();
        let thread = spawn_without_signals("taglane-worker", move || {
            let worker = join()?;
            // The spawning thread is waiting for it.
            let _ = started.send(worker.world().share()?);
            serve(&worker, &called);
            worker.close()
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
        let (calls, _) = self.running.as_ref().ok_or(Error::Closed)?;
        let (done, outcome) = mpsc::channel();
        let call: Call = Box::new(move |worker| {
            // The caller is waiting for it.
            let _ = done.send(catch_unwind(AssertUnwindSafe(|| call(worker))));
        });
        calls.send(call).or(Err(Error::Closed))?;
        self.world.0.engine().wake_all();
        let outcome = outcome.recv().or(Err(Error::Closed))?;
        outcome.unwrap_or_else(|panic| resume_unwind(panic))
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
