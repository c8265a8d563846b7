//! Polling the engine for a future, and seeing to it that somebody will wake its task.
//!
//! Any future that is polled drives the engine for all. Just after something has happened one of them
//! spins. While others are pending, either the waking thread sleeps on an alarm that is set or has
//! sounded, or it is waking them until one is polled.

use std::future::poll_fn;
use std::task::{self, Poll, ready};

use super::fairness::Fairness;
use super::polling::{Wait, drive, yield_core};
use super::waking::{Key, WakingThread};
use crate::engine::Engine;
use crate::engine::wait::{Interest, Pause, Sleeper};
use crate::worker::{Cookie, Local};
use crate::{Communicator, Result};

/// One future's place among those that are pending.
#[derive(Debug)]
pub(crate) struct Waiter {
    communicator: Communicator,
    key: Option<Key>,
    /// Its number at the [`Spinner`](super::polling::Spinner) while it spins, and otherwise zero.
    claim: u64,
    fairness: Fairness,
}

impl Communicator {
    /// As [`Local::wait_for`], as a future. `check` is run again whenever anything has happened.
    pub(crate) async fn until<T>(&self, mut check: impl FnMut(&mut Engine) -> Option<T>) -> T {
        let mut waiter = Waiter::new(self);
        poll_fn(|task| waiter.poll_for(Interest::Anything, task, &mut check)).await
    }
}

impl Wait for Waiter {
    #[inline]
    fn poll<T>(
        &mut self,
        interest: Interest,
        task: &task::Context<'_>,
        check: impl FnMut(&mut Engine) -> Option<Result<T>>,
    ) -> Poll<Result<T>> {
        self.poll_for(interest, task, check)
    }
}

impl Waiter {
    #[inline]
    pub fn new(communicator: &Communicator) -> Self {
        Self {
            communicator: communicator.clone(),
            key: None,
            claim: 0,
            fairness: Fairness::default(),
        }
    }

    /// Gives what `check` finds, or sees to it that the task is woken when it may find something.
    #[inline]
    pub fn poll_for<T>(
        &mut self,
        interest: Interest,
        task: &task::Context<'_>,
        mut check: impl FnMut(&mut Engine) -> Option<T>,
    ) -> Poll<T> {
        ready!(self.fairness.proceed(task));
        let found = self.look(&mut check).or_else(|| {
            let has_enlisted = self.pause(interest, task);
            has_enlisted.then(|| check(&mut self.communicator.local().engine()))?
        });
        if found.is_some() {
            self.communicator.local().engine().backoff().renew_tasks();
            self.fairness.note_ready();
            self.leave();
        }
        found.map_or(Poll::Pending, Poll::Ready)
    }

    /// Runs `check`, and makes progress for it unless the waking thread would hear of any work.
    #[inline]
    fn look<T>(&self, mut check: impl FnMut(&mut Engine) -> Option<T>) -> Option<T> {
        let local = &**self.communicator.local();
        let (reactor, mut engine) = (&local.reactor, local.engine());
        let (mut found, mut is_news) = (check(&mut engine), false);
        if found.is_none() {
            let is_on_watch = reactor.is_on_watch(&mut engine);
            if !is_on_watch {
                engine.alarms().clear(Sleeper::Futures);
            }
            if !is_on_watch || engine.backoff().may_tasks_poll() {
                (found, is_news) = drive(&mut engine, check);
            }
            if is_news {
                engine.backoff().renew_tasks();
            }
            is_news |= reactor.looked_at.replace(engine.activity()) != engine.activity();
        }
        local.finish_call(engine);
        if is_news && !reactor.probes.borrow().is_empty() {
            wake_answered(local, self.key);
        }
        found
    }

    /// Has the task polled again, at once or when there is news. Says whether it is the latter.
    fn pause(&mut self, interest: Interest, task: &task::Context<'_>) -> bool {
        let local = &**self.communicator.local();
        let (spinner, pause) = (
            &local.reactor.spinner,
            local.engine().backoff().choose_for_task(),
        );
        // A store to a lane or a halo completes no request, so another future that spins would not
        // notice it. The futures of lanes and halo plans therefore always claim the spin.
        if interest == Interest::Anything {
            spinner.release(&mut self.claim);
        }
        if matches!(pause, Pause::Sleep(_)) || !spinner.claim(&mut self.claim) {
            spinner.release(&mut self.claim);
            self.enlist(interest, task, matches!(pause, Pause::Sleep(_)));
            return true;
        }
        if pause == Pause::Yield {
            let taken = yield_core();
            local.engine().backoff().note_yield(taken);
        }
        delist(local, self.key.take());
        task.waker().wake_by_ref();
        false
    }

    fn enlist(&mut self, interest: Interest, task: &task::Context<'_>, sleeps: bool) {
        let local = &**self.communicator.local();
        let reactor = &local.reactor;
        let thread = reactor.thread(&mut local.engine());
        let thread = match thread {
            Ok(thread) => thread,
            // An active request cannot give its buffer back with an error, but it can go on.
            Err(error) => {
                if !reactor.warned.replace(true) {
                    crate::error::warn(format_args!("futures poll and never sleep: {error}"));
                }
                return task.waker().wake_by_ref();
            }
        };
        let cookie = Cookie::Task.with(match interest {
            Interest::Request(id) => id.bits(),
            _ => 0,
        });
        let number = || reactor.numbers.replace(reactor.numbers.get() + 1);
        let key = *self.key.get_or_insert_with(|| (cookie, number()));
        thread.insert(key, task.waker().clone());
        match interest {
            Interest::Request(id) => _ = local.engine().set_cookie(id, cookie),
            probe => _ = reactor.probes.borrow_mut().insert(key, probe),
        }
        match sleeps {
            true => keep_watch(local, thread, Some(key)),
            false => thread.stand_by(),
        }
    }

    /// This future may be the one that drives the engine, so it hands that on.
    #[inline]
    fn leave(&mut self) {
        if self.key.is_some() || self.claim != 0 {
            self.hand_on();
        }
    }

    fn hand_on(&mut self) {
        let local = &**self.communicator.local();
        let reactor = &local.reactor;
        reactor.spinner.release(&mut self.claim);
        delist(local, self.key.take());
        let Some(thread) = reactor.thread.get().filter(|thread| thread.has_wakers()) else {
            return;
        };
        if local.is_in_engine() {
            return thread.stand_by();
        }
        let mut engine = local.engine();
        let (may_poll, is_on_watch) = (
            engine.backoff().may_tasks_poll(),
            reactor.is_on_watch(&mut engine),
        );
        drop(engine);
        if !may_poll {
            keep_watch(local, thread, None);
        } else if !is_on_watch {
            thread.stand_by();
            if reactor.spinner.is_vacant() {
                thread.wake_one();
            }
        }
    }
}

impl Drop for Waiter {
    #[inline]
    fn drop(&mut self) {
        self.leave();
    }
}

fn delist(local: &Local, key: Option<Key>) {
    if let (Some(key), Some(thread)) = (key, local.reactor.thread.get()) {
        local.reactor.probes.borrow_mut().remove(&key);
        thread.remove(key);
    }
}

/// Leaves the waking thread asleep on behalf of all futures, and wakes those that may be ready.
fn keep_watch(local: &Local, thread: &WakingThread, own: Option<Key>) {
    if local.reactor.is_on_watch(&mut local.engine()) {
        return;
    }
    // The waking thread has the alarm already, and making one is all that can fail.
    let _ = local.engine().set_alarm(Sleeper::Futures);
    thread.put_to_sleep();
    wake_answered(local, own);
}

/// Wakes the futures that may be ready, except for the caller's `own`, which looks for itself.
fn wake_answered(local: &Local, own: Option<Key>) {
    let mut engine = local.engine();
    let ready: Vec<Key> = (local.reactor.probes.borrow().iter())
        .filter(|&(&key, _)| Some(key) != own)
        .filter(|&(_, &probe)| probe == Interest::Anything || engine.satisfies(probe))
        .map(|(&key, _)| key)
        .collect();
    local.finish_call(engine);
    if let Some(thread) = local.reactor.thread.get() {
        ready.into_iter().for_each(|key| thread.wake(key..=key));
    }
}
