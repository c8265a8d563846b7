//! What other threads than the worker's own have of it, and how they and their futures wait.
//!
//! A closed engine may have lost its transports, so it is then only asked for outcomes.

use std::any::Any;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::task::{self, Poll, ready};
use std::thread::ThreadId;
use std::time::Instant;

use taglane_tag::Context;

use super::fairness::Fairness;
use super::polling::{Wait, drive, yield_core};
use crate::engine::Engine;
use crate::engine::matching::Members;
use crate::engine::threads::{Held, ThreadWait};
use crate::engine::wait::{Idle, Interest, Pause};
use crate::worker::{Common, Cookie, Kept};
use crate::{Communicator, Error, Result};

/// A communicator, as other threads have it. The worker keeps it open until this is dropped.
pub(crate) struct Share {
    pub common: Arc<Common>,
    pub context: Context,
    pub rank: u32,
    pub members: Members,
    cookie: u64,
    owner: ThreadId,
}

impl Share {
    /// `kept` holds the communicator open, and stays with the worker until this is dropped.
    pub fn new(communicator: &Communicator, kept: Box<dyn Any>) -> Result<Self> {
        let (common, cookie) = communicator.local().share(kept)?;
        Ok(Self {
            common,
            context: communicator.context(),
            rank: communicator.rank(),
            members: communicator.members().clone(),
            cookie,
            owner: std::thread::current().id(),
        })
    }

    /// What the worker keeps for this, given one of that worker's own communicators.
    pub fn kept<K: Clone + 'static>(&self, communicator: &Communicator) -> Result<K> {
        let kept = communicator.local().kept_for(&self.common, self.cookie);
        kept.ok_or_else(|| Error::Invalid("it was shared by another worker".into()))
    }

    #[inline]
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

    pub fn is_on_workers_thread(&self) -> bool {
        std::thread::current().id() == self.owner
    }

    /// An error inside one of the worker's handlers, which may make no call on it.
    #[inline]
    fn may_call(&self) -> Result<()> {
        if self.common.is_in_handler.load(Ordering::Relaxed) && self.is_on_workers_thread() {
            let why = "a handler cannot use a shared communicator of its own worker";
            return Err(Error::Invalid(why.into()));
        }
        Ok(())
    }

    /// An error if the engine has been closed, or may not be called from here.
    #[inline]
    pub fn check_open(&self, engine: &Engine) -> Result<()> {
        match engine.is_closing() {
            true => Err(Error::Closed),
            false => self.may_call(),
        }
    }

    /// Makes progress once, and then runs `check` if the engine is open.
    pub fn test<T>(&self, check: impl FnOnce(&mut Engine) -> Result<T>) -> Result<T> {
        let mut engine = self.after(Engine::progress);
        self.check_open(&engine).and_then(|()| check(&mut engine))
    }

    /// Drives progress until `check` gives a value or the engine is closed.
    pub fn wait_while_open<T>(
        &self,
        interest: Interest,
        mut check: impl FnMut(&mut Engine) -> Option<Result<T>>,
    ) -> Result<T> {
        self.wait(None, interest, |engine| match self.check_open(engine) {
            Ok(()) => check(engine),
            Err(error) => Some(Err(error)),
        })
    }

    pub fn may_block(&self) -> Result<()> {
        if self.is_on_workers_thread() && !self.engine().is_closing() {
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
pub(crate) struct SharedWaiter {
    pub share: Arc<Share>,
    number: Option<u64>,
    /// Its number at the [`Spinner`](super::polling::Spinner) while it spins, and otherwise zero.
    claim: u64,
    fairness: Fairness,
}

impl Wait for SharedWaiter {
    #[inline]
    fn poll<T>(
        &mut self,
        interest: Interest,
        task: &task::Context<'_>,
        mut check: impl FnMut(&mut Engine) -> Option<Result<T>>,
    ) -> Poll<Result<T>> {
        let refusal = self.share.may_call().err();
        self.poll_for(interest, task, |engine| match engine.is_closing() {
            true => Some(Err(Error::Closed)),
            false => refusal.clone().map(Err).or_else(|| check(engine)),
        })
    }
}

impl SharedWaiter {
    #[inline]
    pub fn new(share: &Arc<Share>) -> Self {
        Self {
            share: Arc::clone(share),
            number: None,
            claim: 0,
            fairness: Fairness::default(),
        }
    }

    /// The poll of a future that has its outcome already, and so needs no lock.
    #[inline]
    pub fn poll_ended(&mut self, task: &task::Context<'_>) -> Poll<()> {
        (self.fairness.proceed(task)).map(|()| self.fairness.note_ready())
    }

    /// As [`Wait::poll`]. `check` must give a value once the engine is closed.
    #[inline]
    pub fn poll_for<T>(
        &mut self,
        interest: Interest,
        task: &task::Context<'_>,
        mut check: impl FnMut(&mut Engine) -> Option<T>,
    ) -> Poll<T> {
        ready!(self.fairness.proceed(task));
        let common = &*self.share.common;
        common.engine.let_others_in();
        let mut engine = common.engine.lock();
        let (found, was_busy) = match check(&mut engine) {
            None => drive(&mut engine, check),
            found => (found, true),
        };
        if was_busy || found.is_some() {
            engine.backoff().renew_tasks();
        }
        if let Some(found) = found {
            drop(engine);
            self.fairness.note_ready();
            self.leave();
            return Poll::Ready(found);
        }
        let pause = engine.backoff().choose_for_task();
        let spins = !matches!(pause, Pause::Sleep(_)) && common.spinner.claim(&mut self.claim);
        drop(engine);
        if spins && pause == Pause::Yield {
            let taken = yield_core();
            common.engine.lock().backoff().note_yield(taken);
        }
        if spins || !self.enlist(interest, task) {
            task.waker().wake_by_ref();
        }
        Poll::Pending
    }

    /// Has the task woken once `interest` is satisfied. False means that it is already.
    fn enlist(&mut self, interest: Interest, task: &task::Context<'_>) -> bool {
        let common = &self.share.common;
        common.spinner.release(&mut self.claim);
        let number = *self.number.get_or_insert_with(|| common.next_number());
        drop(common.keep(number, Kept::Waker(task.waker().clone())));
        (self.share.engine()).complete_at(interest, Cookie::Thread.with(number))
    }

    #[inline]
    fn leave(&mut self) {
        self.share.common.spinner.release(&mut self.claim);
        if let Some(number) = self.number.take() {
            self.share.engine().forget(Cookie::Thread.with(number));
            drop(self.share.common.take(number));
        }
    }
}

impl Drop for SharedWaiter {
    #[inline]
    fn drop(&mut self) {
        self.leave();
    }
}
