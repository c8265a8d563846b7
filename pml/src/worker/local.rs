//! What a worker's communicators and requests have in common, and how its thread waits.

use std::any::Any;
use std::cell::RefCell;
use std::collections::VecDeque;
use std::rc::Weak;
use std::sync::Arc;
use std::time::{Duration, Instant};

use slab::Slab;
use taglane_request::Id;
use taglane_tag::Context;

use super::cell::{EngineCell, EngineRef};
use super::common::Common;
use crate::buffers::foreign;
use crate::engine::Engine;
use crate::engine::coll::Coll;
use crate::engine::rma::Rma;
use crate::engine::threads::ThreadWait;
use crate::engine::wait::{Idle, Interest};
use crate::tasks::reactor::Reactor;
use crate::{Error, Result};

/// The state of a worker that stays on its own thread.
pub(crate) struct Local {
    engine: EngineCell,
    /// The buffers of dropped requests, which the engine may still use.
    orphans: RefCell<Slab<Box<dyn Any>>>,
    /// The communicators that other threads have. Each keeps this state alive until it closes.
    shares: RefCell<Slab<Box<dyn Any>>>,
    /// One bit for each context, set while it is free on this rank.
    free_contexts: RefCell<Vec<u64>>,
    /// The lists of ended scopes, kept so that a warm scope allocates nothing.
    pub spare_lists: RefCell<Vec<Vec<Id>>>,
    pub reactor: Reactor,
    pub(super) services: RefCell<Slab<Option<Weak<dyn Service>>>>,
    /// What destructors could not tell the engine, oldest first.
    deferred: RefCell<VecDeque<Deferred>>,
}

type Deferred = Box<dyn FnOnce(&Local)>;

/// Something that acts on its requests' completions during any call, as active messages do.
pub(crate) trait Service {
    /// It runs outside the engine. It may be called needlessly, and from inside itself.
    fn serve(&self);
}

/// Whom a completion is for. Its cookie has this in the top three bits, and a number in the rest.
#[derive(Clone, Copy)]
pub(crate) enum Cookie {
    Orphan,
    Share,
    /// The futures of a request. Two that share a number are only woken needlessly.
    Task,
    /// What another thread has left in [`Common`].
    Thread,
    Service,
}

impl Cookie {
    const ALL: [Self; 5] = [
        Self::Orphan,
        Self::Share,
        Self::Task,
        Self::Thread,
        Self::Service,
    ];
    const NUMBER: u64 = u64::MAX >> 3;

    pub fn with(self, number: u64) -> u64 {
        (self as u64) << 61 | number & Self::NUMBER
    }
}

impl Local {
    pub fn new(engine: Engine) -> Self {
        Self {
            engine: EngineCell::new(engine),
            orphans: RefCell::default(),
            shares: RefCell::default(),
            free_contexts: vec![u64::MAX; (1 << 16) / 64].into(),
            spare_lists: RefCell::default(),
            reactor: Reactor::default(),
            services: RefCell::default(),
            deferred: RefCell::default(),
        }
    }

    #[inline(always)]
    pub fn engine(&self) -> EngineRef<'_> {
        self.engine.enter()
    }

    /// Runs a handler, in which any call into this worker panics.
    pub fn without_calls<T>(&self, handler: impl FnOnce() -> T) -> T {
        self.engine.without_entry(handler)
    }

    /// Whether a handler or a reduction's closure is running, or a panic is leaving the engine. A
    /// destructor cannot tell the engine anything then, and must [`defer`](Self::defer) that.
    #[inline(always)]
    pub fn is_in_engine(&self) -> bool {
        self.engine.is_entered()
    }

    /// Keeps a destructor's work, with all that the engine may still use, until the handler has
    /// returned. That of a reduction's closure waits for a later drop, or for the worker's close.
    #[cold]
    pub fn defer(&self, work: impl FnOnce(&Self) + 'static) {
        self.deferred.borrow_mut().push_back(Box::new(work));
    }

    pub fn run_deferred(&self) {
        let next = || (!self.is_in_engine()).then(|| self.deferred.borrow_mut().pop_front())?;
        std::iter::from_fn(next).for_each(|work| work(self));
    }

    /// Does a destructor's work in its turn: now, unless it has to be deferred.
    pub fn tear_down(&self, work: impl FnOnce(&Self) + 'static) {
        if self.is_in_engine() {
            return self.defer(work);
        }
        self.run_deferred();
        work(self);
    }

    #[inline(always)]
    pub fn with_rma<T>(&self, call: impl FnOnce(&mut Rma<'_>) -> T) -> T {
        self.engine().with_rma(call)
    }

    #[inline(always)]
    pub fn with_coll<T>(&self, call: impl FnOnce(&mut Coll<'_>) -> T) -> T {
        self.engine().with_coll(call)
    }

    pub fn free_contexts(&self) -> Vec<u64> {
        let mut free = self.free_contexts.borrow().clone();
        for context in self.engine().closing_contexts().map(Context::get) {
            free[context as usize / 64] &= !(1 << (context % 64));
        }
        free
    }

    pub fn set_context_free(&self, context: Context, free: bool) {
        let word = &mut self.free_contexts.borrow_mut()[context.get() as usize / 64];
        let bit = context.get() % 64;
        *word = *word & !(1 << bit) | u64::from(free) << bit;
    }

    /// Makes progress once and then runs `check`. Also says whether anything happened.
    #[inline]
    pub fn progress<T>(&self, check: impl FnOnce(&mut Engine) -> T) -> (bool, T) {
        if let Some(common) = self.engine.shared() {
            common.engine.let_others_in();
        }
        let mut engine = self.engine();
        let outcome = (engine.progress(), check(&mut engine));
        self.finish_call(engine);
        outcome
    }

    pub fn poll<T>(&self, check: impl FnOnce(&mut Engine) -> T) -> T {
        self.progress(check).1
    }

    /// Drives progress until `check` gives a value, or the timeout has passed.
    #[inline]
    pub fn wait_for<T>(
        &self,
        timeout: Option<Duration>,
        mut check: impl FnMut(&mut Engine) -> Option<T>,
    ) -> Result<T> {
        let deadline = || timeout.and_then(|time| Instant::now().checked_add(time));
        if self.engine.shared().is_some() {
            return self.wait_among_threads(deadline(), Interest::Anything, check);
        }
        let mut engine = self.engine();
        let mut found = check(&mut engine);
        if found.is_none() {
            let mut idle = Idle::until(deadline());
            loop {
                let late = idle.is_late();
                let busy = match late {
                    true => engine.progress_once(),
                    false => engine.advance(),
                };
                found = check(&mut engine);
                match busy {
                    _ if found.is_some() || late => break,
                    // A peer may be waiting for a handler to run before it ends this wait.
                    _ if engine.has_completion() => {
                        self.finish_call(engine);
                        engine = self.engine();
                        idle.reset();
                    }
                    true => idle.reset(),
                    false => engine.pause(&mut idle),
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

    /// As [`wait_for`](Self::wait_for), on a worker that has been shared. It lets go of the engine
    /// between polls, and serves the completions of all threads.
    #[cold]
    #[inline(never)]
    pub fn wait_among_threads<T>(
        &self,
        deadline: Option<Instant>,
        interest: Interest,
        mut check: impl FnMut(&mut Engine) -> Option<T>,
    ) -> Result<T> {
        let (common, mut wait) = (self.engine.share()?, ThreadWait::new(Idle::until(deadline)));
        let mut found = check(&mut self.engine()).map(Ok);
        loop {
            self.finish_call(self.engine());
            if let Some(found) = found {
                return found;
            }
            let late = wait.idle.is_late().then_some(Error::Timeout);
            let look = |engine: &mut Engine| match check(engine).map(Ok).or(late.map(Err)) {
                None if !engine.has_completion() => None,
                found => Some(found),
            };
            // A reduction's closure may run while `turn` makes progress. The cell counts as entered
            // meanwhile, so that a call from that closure into the library is refused.
            found = (self.engine)
                .without_entry(|| common.engine.turn(&mut wait, interest, look).flatten());
        }
    }

    /// Lets go of the engine, and serves the completions that are queued.
    #[inline(always)]
    pub fn finish_call(&self, mut engine: EngineRef<'_>) {
        if let Some(completion) = engine.next_completion() {
            drop(engine);
            self.serve_completions(completion.cookie);
        }
    }

    #[cold]
    fn serve_completions(&self, first: u64) {
        let rest = std::iter::from_fn(|| Some(self.engine().next_completion()?.cookie));
        for cookie in std::iter::once(first).chain(rest) {
            let number = cookie & Cookie::NUMBER;
            let take = |slab: &RefCell<Slab<_>>| slab.borrow_mut().try_remove(number as usize);
            match (Cookie::ALL[(cookie >> 61) as usize], self.engine.shared()) {
                (Cookie::Orphan, _) => drop(take(&self.orphans)),
                (Cookie::Share, _) => drop(take(&self.shares)),
                (Cookie::Task, _) => self.reactor.wake(cookie),
                (Cookie::Thread, Some(common)) => common.handle_completion(number),
                (Cookie::Thread, None) => {}
                (Cookie::Service, _) => {
                    let service = self.services.borrow().get(number as usize).cloned();
                    if let Some(service) = service.flatten().and_then(|weak| weak.upgrade()) {
                        service.serve();
                    }
                }
            }
        }
    }

    /// Keeps memory alive until the cookie that this gives is queued.
    pub fn adopt(&self, memory: Box<dyn Any>) -> u64 {
        Cookie::Orphan.with(self.orphans.borrow_mut().insert(memory) as u64)
    }

    /// Admits other threads, and keeps a communicator for them until the cookie is queued.
    pub fn share(&self, communicator: Box<dyn Any>) -> Result<(Arc<Common>, u64)> {
        if self.engine().is_closing() {
            return Err(Error::Closed);
        }
        let common = Arc::clone(self.engine.share()?);
        let number = self.shares.borrow_mut().insert(communicator) as u64;
        Ok((common, Cookie::Share.with(number)))
    }

    /// What [`share`](Self::share) keeps under a cookie, if that was this worker's call.
    pub fn kept_for<K: Clone + 'static>(&self, common: &Arc<Common>, cookie: u64) -> Option<K> {
        self.engine
            .shared()
            .filter(|own| Arc::ptr_eq(own, common))?;
        let shares = self.shares.borrow();
        (shares
            .get((cookie & Cookie::NUMBER) as usize)?
            .downcast_ref())
        .cloned()
    }

    pub fn has_shares(&self) -> bool {
        !self.shares.borrow().is_empty()
    }

    pub fn close(&self) -> Result<()> {
        self.run_deferred();
        let mut engine = self.engine();
        let closed = crate::blame::unnoticed(|| engine.close());
        self.finish_call(engine);
        self.engine.shared().inspect(|common| common.wake_all());
        drop(self.shares.take());
        closed
    }
}

impl Drop for Local {
    fn drop(&mut self) {
        let mut engine = self.engine();
        // Memory that was only lent cannot be leaked, so its last write must be waited for.
        if !foreign::is_expected() && engine.try_end_transports().is_some() {
            std::mem::forget((self.orphans.take(), self.deferred.take()));
            self.engine.leak();
        } else {
            engine.end_transports();
        }
    }
}
