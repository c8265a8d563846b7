//! The requests of other threads than the worker's own, and how those threads wait.
//!
//! A closed engine may have lost its transports, so it is then only asked for outcomes.

use std::fmt;
use std::pin::Pin;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, PoisonError};
use std::task::{self, Poll};
use std::thread::ThreadId;
use std::time::{Duration, Instant};

use taglane_request::Id;
use taglane_tag::Context;

use crate::engine::Engine;
use crate::engine::threads::{Held, ThreadWait};
use crate::engine::wait::{Idle, Interest};
use crate::messages::request::InFlight;
use crate::worker::{Common, Cookie, Kept};
use crate::{Communicator, Error, Failure, OwnedData, Result, Status};

/// A communicator, as other threads have it. The worker keeps it open until this is dropped.
pub(super) struct Share {
    pub common: Arc<Common>,
    pub context: Context,
    pub rank: u32,
    pub size: u32,
    cookie: u64,
    owner: ThreadId,
}

impl Share {
    pub fn new(communicator: &Communicator) -> Result<Self> {
        let (common, cookie) = communicator.local().share(Box::new(communicator.clone()))?;
        Ok(Self {
            common,
            context: communicator.context(),
            rank: communicator.rank(),
            size: communicator.size(),
            cookie,
            owner: std::thread::current().id(),
        })
    }

    pub fn engine(&self) -> Held<'_, Engine> {
        self.common.engine.lock()
    }

    /// The engine, after it has made progress in the given way.
    pub fn after(&self, progress: fn(&mut Engine) -> bool) -> Held<'_, Engine> {
        self.common.engine.let_others_in();
        let mut engine = self.engine();
        if !engine.is_closing() {
            progress(&mut engine);
        }
        engine
    }

    /// An error inside one of the worker's handlers, which may make no call on it.
    pub fn may_call(&self) -> Result<()> {
        let is_busy = self.common.is_in_handler.load(Ordering::Relaxed);
        if is_busy && std::thread::current().id() == self.owner {
            let why = "a handler cannot use a shared communicator of its own worker";
            return Err(Error::Invalid(why.into()));
        }
        Ok(())
    }

    pub fn may_block(&self) -> Result<()> {
        if std::thread::current().id() == self.owner && !self.engine().is_closing() {
            let why = "the worker's own thread cannot wait on a shared communicator";
            return Err(Error::Invalid(why.into()));
        }
        Ok(())
    }

    /// Drives progress until `check` gives a value, which it must once the engine is closed.
    pub fn wait<T>(
        &self,
        deadline: Option<Instant>,
        interest: Interest,
        mut check: impl FnMut(&mut Engine) -> Option<Result<T>>,
    ) -> Result<T> {
        let (mut found, mut wait) = (check(&mut self.engine()), None);
        loop {
            let wait = match (found, &mut wait) {
                (Some(found), _) => return found,
                (None, Some(wait)) => wait,
                (None, none) => {
                    self.may_block()?;
                    none.insert(ThreadWait::new(Idle::until(deadline)))
                }
            };
            let late = wait.idle.is_late().then_some(Err(Error::Timeout));
            found = (self.common.engine).turn(wait, interest, |engine| check(engine).or(late));
        }
    }
}

impl Drop for Share {
    fn drop(&mut self) {
        self.engine().queue_completion(self.cookie);
    }
}

/// A future's place among those that the worker's thread wakes.
pub(super) struct Enlisted {
    share: Arc<Share>,
    number: Option<u64>,
}

impl Enlisted {
    pub fn new(share: &Arc<Share>) -> Self {
        let (share, number) = (Arc::clone(share), None);
        Self { share, number }
    }

    /// Has the task woken once `interest` is satisfied.
    pub fn wake_at<T>(&mut self, interest: Interest, task: &task::Context<'_>) -> Poll<T> {
        let common = &self.share.common;
        let number = *self.number.get_or_insert_with(|| common.next_number());
        drop(common.keep(number, Kept::Waker(task.waker().clone())));
        let waits = (self.share.engine()).complete_at(interest, Cookie::Thread.with(number));
        if !waits {
            task.waker().wake_by_ref();
        }
        Poll::Pending
    }
}

impl Drop for Enlisted {
    fn drop(&mut self) {
        if let Some(number) = self.number {
            self.share.engine().forget(Cookie::Thread.with(number));
            drop(self.share.common.take(number));
        }
    }
}

/// A send or receive on a [`SharedCommunicator`](crate::SharedCommunicator), which owns its buffer.
/// It is a future that may move between threads, and gives what [`finish`](Self::finish) gives.
///
/// Dropping it is as for a [`Request`](crate::Request): a send is still delivered, and a receive
/// that has not been reported loses no message.
#[must_use = "a receive that is dropped is withdrawn, and a send's error is lost"]
pub struct SharedRequest<B> {
    enlisted: Enlisted,
    /// `None` for a send that completed as it started, and an error for one that never started.
    id: Result<Option<Id>>,
    /// The mutex is never locked. It only lets the request be `Sync` although `B` is not.
    buffer: Mutex<Option<InFlight<B>>>,
    /// Boxes the buffer for the worker, which `Drop` could not do without a bound on `B`.
    erase: fn(Option<InFlight<B>>) -> Box<dyn Send>,
    /// The outcome has been given to the caller.
    reported: AtomicBool,
}

// The engine points at what the buffer owns, never into the request.
impl<B> Unpin for SharedRequest<B> {}

impl<B: OwnedData + Send> SharedRequest<B> {
    pub(super) fn start(
        share: &Arc<Share>,
        buffer: B,
        start: impl FnOnce(&mut Engine, &mut B) -> Result<Option<Id>>,
    ) -> Self {
        let (buffer, id) = InFlight::start(buffer, |buffer| match share.engine() {
            engine if engine.is_closing() => Err(Error::Closed),
            mut engine => share.may_call().and_then(|()| start(&mut engine, buffer)),
        });
        Self {
            enlisted: Enlisted::new(share),
            id,
            buffer: Mutex::new(Some(buffer)),
            erase: |buffer| Box::new(buffer),
            reported: AtomicBool::new(false),
        }
    }
}

impl<B> SharedRequest<B> {
    fn id(&self) -> Option<Id> {
        *self.id.as_ref().ok()?
    }

    fn is_active(&self) -> bool {
        (self.id()).is_some_and(|id| self.enlisted.share.engine().is_active(id))
    }

    fn check(&self, engine: &Engine) -> Option<Result<Status>> {
        let outcome = |id: Option<Id>| id.map_or(Ok(Status::EMPTY), |id| engine.outcome(id));
        let outcome = match self.id.clone().and_then(outcome) {
            Err(Error::Active) => engine.is_closing().then_some(Err(Error::Closed))?,
            outcome => outcome,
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
        self.check(&self.enlisted.share.after(Engine::progress))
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
        (self.enlisted.share).wait(deadline, interest, |engine| self.check(engine))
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
        let mut engine = self.enlisted.share.engine();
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
        let outcome = this.check(&this.enlisted.share.after(Engine::progress_once));
        match (outcome, this.id()) {
            (None, Some(id)) => this.enlisted.wake_at(Interest::Request(id), task),
            (outcome, _) => Poll::Ready(this.conclude(outcome.unwrap_or(Err(Error::Stale)))),
        }
    }
}

impl<B> Drop for SharedRequest<B> {
    fn drop(&mut self) {
        let Some(id) = self.id() else { return };
        // It is declared before the lock, and so dropped after it.
        let mut buffer = self.take_buffer();
        let Share {
            common, context, ..
        } = &*self.enlisted.share;
        let mut keep = || {
            let number = common.next_number();
            common.keep(number, Kept::Buffer((self.erase)(buffer.take())));
            Cookie::Thread.with(number)
        };
        let requeue_in = (!self.reported.load(Ordering::Relaxed)).then_some(*context);
        match common.engine.lock() {
            mut engine if !engine.is_closing() => _ = engine.abandon_request(id, requeue_in, keep),
            engine if engine.is_active(id) => _ = keep(),
            _ => {}
        };
    }
}

impl<B> fmt::Debug for SharedRequest<B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("SharedRequest")
            .field("active", &self.is_active())
            .finish()
    }
}
