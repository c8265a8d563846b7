//! Polling the engine for a future, and seeing to it that somebody will wake its task.
//!
//! Any future that is polled drives the engine for all. While some are pending, either the waking
//! thread sleeps on an alarm that is set or has sounded, or it is waking them until one is polled.

use std::task::{self, Poll};

use super::waking::{Key, WakingThread};
use crate::Communicator;
use crate::engine::Engine;
use crate::engine::wait::{Interest, Sleeper};
use crate::worker::{Cookie, Local};

/// A poll gives the executor its thread back after this many rounds that found work. A round
/// copies at most a ring from each peer, so a flood holds other tasks up for under a millisecond.
const ROUNDS: usize = 16;

/// One future's place among those that are pending.
#[derive(Debug)]
pub(super) struct Waiter {
    communicator: Communicator,
    key: Option<Key>,
}

impl Waiter {
    pub fn new(communicator: &Communicator) -> Self {
        Self {
            communicator: communicator.clone(),
            key: None,
        }
    }

    /// Gives what `check` finds, or sees to it that the task is woken when it may find something.
    pub fn poll<T>(
        &mut self,
        interest: Interest,
        task: &task::Context<'_>,
        mut check: impl FnMut(&mut Engine) -> Option<T>,
    ) -> Poll<T> {
        let found = drive(self.communicator.local(), &mut check).or_else(|| {
            self.enlist(interest, task);
            check(&mut self.communicator.local().engine())
        });
        if found.is_some() {
            self.leave();
        }
        found.map_or(Poll::Pending, Poll::Ready)
    }

    fn enlist(&mut self, interest: Interest, task: &task::Context<'_>) {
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
        keep_watch(local, thread);
    }

    /// This future may be the one that was woken to drive the engine, so it hands that on.
    fn leave(&mut self) {
        let local = &**self.communicator.local();
        if let (Some(key), Some(thread)) = (self.key.take(), local.reactor.thread.get()) {
            local.reactor.probes.borrow_mut().remove(&key);
            if thread.remove(key) {
                keep_watch(local, thread);
            }
        }
    }
}

impl Drop for Waiter {
    fn drop(&mut self) {
        self.leave();
    }
}

/// Makes progress until `check` finds something or nothing is left to do.
fn drive<T>(local: &Local, mut check: impl FnMut(&mut Engine) -> Option<T>) -> Option<T> {
    let mut engine = local.engine();
    let mut found = check(&mut engine);
    if found.is_none() && !local.reactor.is_on_watch(&mut engine) {
        engine.alarms().clear(Sleeper::Futures);
        for _ in 0..ROUNDS {
            let busy = engine.progress_once();
            found = check(&mut engine);
            if found.is_some() || !busy {
                break;
            }
        }
    }
    local.finish_call(engine);
    found
}

/// Wakes the futures that are ready, and leaves the waking thread asleep on behalf of the rest.
fn keep_watch(local: &Local, thread: &WakingThread) {
    if local.reactor.is_on_watch(&mut local.engine()) {
        return;
    }
    let mut engine = local.engine();
    // The waking thread has the alarm already, and making one is all that can fail.
    let _ = engine.set_alarm(Sleeper::Futures);
    thread.put_to_sleep();
    let ready: Vec<Key> = (local.reactor.probes.borrow().iter())
        .filter(|&(_, &probe)| engine.satisfies(probe))
        .map(|(&key, _)| key)
        .collect();
    local.finish_call(engine);
    for key in ready {
        thread.wake(key..=key);
    }
}
