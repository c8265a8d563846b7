//! The requests of other threads than the worker's own.

use std::fmt;
use std::pin::Pin;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, PoisonError};
use std::task::{self, Poll, ready};
use std::time::{Duration, Instant};

use taglane_request::Id;

use super::share::{Share, SharedWaiter};
use crate::buffers::foreign;
use crate::engine::Engine;
use crate::engine::wait::Interest;
use crate::messages::owned::InFlight;
use crate::worker::{Congestion, Cookie, Kept, Load};
use crate::{Error, Failure, Result, Status};

/// A send or receive on a [`SharedCommunicator`](crate::SharedCommunicator), which owns its buffer.
/// It is a future that may move between threads, and gives what [`finish`](Self::finish) gives.
///
/// Dropping it is as for a [`Request`](crate::Request): a send is still delivered, and a receive
/// that has not been reported loses no message. Dropping a send or an access that was never polled
/// may block its thread: see [`isend`](crate::SharedCommunicator::isend).
#[must_use = "a receive that is dropped is withdrawn, and a send's error is lost"]
pub struct SharedRequest<B> {
    waiter: SharedWaiter,
    /// `None` for a send that completed as it started, and an error for one that never started.
    id: Result<Option<Id>>,
    /// The mutex is never locked. It only lets the request be `Sync` although `B` is not.
    buffer: Mutex<Option<InFlight<B>>>,
    /// Boxes the buffer for the worker, which `Drop` could not do without a bound on `B`.
    erase: fn(Option<InFlight<B>>) -> Box<dyn Send>,
    /// The outcome has been given to the caller.
    reported: AtomicBool,
    /// What it counts for if it is dropped unfinished.
    load: Option<Load>,
    /// It was started while its rank's allowance was full, and no task has taken charge of it.
    congestion: Option<Congestion>,
}

// The engine points at what the buffer owns, never into the request.
impl<B> Unpin for SharedRequest<B> {}

impl<B: Send + 'static> SharedRequest<B> {
    /// Takes a request that `start` makes on what `buffer` owns, and that sends something.
    #[inline]
    pub(crate) fn start(
        share: &Arc<Share>,
        buffer: B,
        start: impl FnOnce(&mut Engine, &mut B) -> Result<Option<Id>>,
    ) -> Self {
        Self::start_receive(share, buffer, |engine, buffer| {
            // An answer may come soon, so futures should poll for it. That is noted here because
            // the poll of a send that has already left never enters the engine.
            engine.backoff().renew_tasks();
            start(engine, buffer)
        })
    }

    /// As [`start`](Self::start), for a send or an access, which `start` also gives the load of.
    #[inline]
    pub(crate) fn start_bounded(
        share: &Arc<Share>,
        buffer: B,
        start: impl FnOnce(&mut Engine, &mut B) -> Result<Option<(Id, Load)>>,
    ) -> Self {
        let mut load = None;
        let mut request = Self::start(share, buffer, |engine, buffer| {
            let id;
            (id, load) = start(engine, buffer)?.unzip();
            Ok(id)
        });
        request.load = load;
        request.congestion = load.and_then(|load| share.common.dropped_sends.congestion(load));
        request
    }

    /// As [`start`](Self::start), for a request that only waits. It does not renew the time for
    /// which futures poll, so a loop that posts and drops receives lets them sleep.
    #[inline]
    pub(crate) fn start_receive(
        share: &Arc<Share>,
        buffer: B,
        start: impl FnOnce(&mut Engine, &mut B) -> Result<Option<Id>>,
    ) -> Self {
        let (buffer, id) = InFlight::start(buffer, |buffer| {
            let mut engine = share.engine();
            share.check_open(&engine)?;
            start(&mut engine, buffer)
        });
        Self {
            waiter: SharedWaiter::new(share),
            id,
            buffer: Mutex::new(Some(buffer)),
            erase: |buffer| Box::new(buffer),
            reported: AtomicBool::new(false),
            load: None,
            congestion: None,
        }
    }
}

fn outcome_of(engine: &Engine, id: Id) -> Option<Result<Status>> {
    match engine.outcome(id) {
        // Lent memory goes back to its owner with this answer, so no peer may be using it still.
        Err(Error::Active) if foreign::is_expected() && engine.has_transports() => None,
        Err(Error::Active) => engine.is_closing().then_some(Err(Error::Closed)),
        outcome => Some(outcome),
    }
}

impl<B> SharedRequest<B> {
    fn id(&self) -> Option<Id> {
        *self.id.as_ref().ok()?
    }

    pub(super) fn parts(&self) -> (&Share, Option<Id>) {
        (&self.waiter.share, self.id())
    }

    /// The error that kept it from starting, if any.
    #[doc(hidden)]
    pub fn started(&self) -> Result<()> {
        self.id.clone().map(drop)
    }

    /// Makes dropping it the same as [`Request::detach`](crate::Request::detach).
    #[doc(hidden)]
    pub fn count_as_reported(&self) {
        self.reported.store(true, Ordering::Relaxed);
    }

    /// Keeps its drop from blocking, because its owner has another way to slow down.
    pub(super) fn never_block(&mut self) {
        self.congestion = None;
    }

    pub(super) fn is_active(&self) -> bool {
        (self.id()).is_some_and(|id| self.waiter.share.engine().is_active(id))
    }

    fn check(&self, engine: &Engine) -> Option<Result<Status>> {
        let outcome = match self.id() {
            Some(id) => outcome_of(engine, id)?,
            None => self.id.clone().map(|_| Status::EMPTY),
        };
        self.reported.store(true, Ordering::Relaxed);
        Some(outcome)
    }

    fn take_buffer(&mut self) -> Option<InFlight<B>> {
        let buffer = self.buffer.get_mut();
        buffer.unwrap_or_else(PoisonError::into_inner).take()
    }

    fn conclude(&mut self, outcome: Result<Status>) -> Result<(B, Status), Failure<Option<B>>> {
        let buffer = (outcome.is_ok() || !self.is_active()).then(|| self.take_buffer());
        match (outcome, buffer.flatten().map(InFlight::into_inner)) {
            (Ok(status), Some(buffer)) => Ok((buffer, status)),
            (outcome, buffer) => Err(Failure::new(outcome.err().unwrap_or(Error::Stale), buffer)),
        }
    }

    /// Makes what progress it can without waiting, and gives the status if the request has completed.
    pub fn test(&self) -> Result<Option<Status>> {
        self.check(&self.waiter.share.after(Engine::progress))
            .transpose()
    }

    /// Waits until the request has completed. Waiting again gives the same answer.
    pub fn wait(&self) -> Result<Status> {
        self.wait_until(None)
    }

    /// As [`wait`](Self::wait), or [`Error::Timeout`] with the request still active.
    pub fn wait_timeout(&self, timeout: Duration) -> Result<Status> {
        self.wait_until(Instant::now().checked_add(timeout))
    }

    fn wait_until(&self, deadline: Option<Instant>) -> Result<Status> {
        let interest = self.id().map_or(Interest::Anything, Interest::Request);
        (self.waiter.share).wait(deadline, interest, |engine| self.check(engine))
    }

    /// Waits for completion, and gives the buffer back. A failure lacks the buffer only if a
    /// transfer may still be using it: the worker closed midway, or this is the worker's thread.
    pub fn finish(mut self) -> Result<(B, Status), Failure<Option<B>>> {
        // After an error that is not the request's own, its message must not count as received.
        match self.wait() {
            Err(error) if !*self.reported.get_mut() => Err(Failure::new(error, None)),
            outcome => self.conclude(outcome),
        }
    }

    /// As [`Handle::cancel`](crate::Handle::cancel).
    pub fn cancel(&self) {
        let mut engine = self.waiter.share.engine();
        if let Some(id) = self.id().filter(|_| !engine.is_closing()) {
            // The handle is live, and a cancel has no other error.
            let _ = engine.cancel(id);
        }
    }
}

impl<B> Future for SharedRequest<B> {
    type Output = Result<(B, Status), Failure<Option<B>>>;

    fn poll(self: Pin<&mut Self>, task: &mut task::Context<'_>) -> Poll<Self::Output> {
        let this = self.get_mut();
        this.never_block();
        let outcome = ready!(match this.id() {
            Some(id) => {
                let check = |engine: &mut Engine| outcome_of(engine, id);
                this.waiter.poll_for(Interest::Request(id), task, check)
            }
            None => (this.waiter.poll_ended(task)).map(|()| this.id.clone().map(|_| Status::EMPTY)),
        });
        *this.reported.get_mut() = true;
        Poll::Ready(this.conclude(outcome))
    }
}

impl<B> Drop for SharedRequest<B> {
    fn drop(&mut self) {
        let Some(id) = self.id() else { return };
        // It is declared before the lock, and so dropped after it.
        let mut buffer = self.take_buffer();
        let Share {
            common, context, ..
        } = &*self.waiter.share;
        let mut engine = common.engine.lock();
        let load = self.load.filter(|_| engine.is_active(id));
        let mut keep = || {
            let number = common.next_number();
            let charge = load.map(|load| common.dropped_sends.charge(load));
            common.keep(number, Kept::Buffer((self.erase)(buffer.take()), charge));
            Cookie::Thread.with(number)
        };
        let requeue_in = (!self.reported.load(Ordering::Relaxed)).then_some(*context);
        if !engine.is_closing() {
            engine.abandon_request(id, requeue_in, keep);
        } else if engine.is_active(id) {
            keep();
        }
        drop(engine);
        if let (Some(load), Some(congestion)) = (load, self.congestion)
            && !self.waiter.share.is_on_workers_thread()
            && !std::thread::panicking()
        {
            common.dropped_sends.wait_out(load, congestion);
        }
    }
}

impl<B> fmt::Debug for SharedRequest<B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("SharedRequest")
            .field("active", &self.is_active())
            .finish()
    }
}
