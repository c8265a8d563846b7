//! The worker's side of its futures: polling the engine for them, and leaving somebody on watch.
//!
//! Any future that is polled drives the engine for all. While some are pending, either the watcher
//! sleeps on an alarm that is set or has sounded, or it is waking them until one is polled.

use std::cell::{Cell, OnceCell, RefCell};
use std::collections::BTreeMap;
use std::task::{self, Poll};

use taglane_request::Id;
use taglane_tag::{Context, Tag};

use super::watcher::{Key, Watcher};
use crate::engine::Engine;
use crate::engine::wait::Sleeper;
use crate::worker::{Cookie, Shared};
use crate::{Communicator, Result};

/// A poll gives the executor its thread back after this many rounds that found work. A round
/// copies at most a ring from each peer, so a flood holds other tasks up for under a millisecond.
const ROUNDS: usize = 16;

/// What a future waits for.
#[derive(Clone, Copy, Debug)]
pub(super) enum Topic {
    Request(Id),
    Probe(Context, Option<u32>, Option<Tag>),
}

/// A context, a source and a tag.
type Probe = (Context, Option<u32>, Option<Tag>);

#[derive(Default)]
pub(crate) struct Reactor {
    watcher: OnceCell<Watcher>,
    /// The pending probes. No request stands for them, so they are looked at before each sleep.
    probes: RefCell<BTreeMap<Key, Probe>>,
    tickets: Cell<u64>,
    warned: Cell<bool>,
}

impl Reactor {
    /// Wakes the futures of a request that has completed.
    pub fn wake(&self, cookie: u64) {
        if let Some(watcher) = self.watcher.get() {
            watcher.wake((cookie, 0)..=(cookie, u64::MAX));
        }
    }

    fn watcher(&self, engine: &mut Engine) -> Result<&Watcher> {
        if let Some(watcher) = self.watcher.get() {
            return Ok(watcher);
        }
        let started = Watcher::start(engine.alarm(Sleeper::Watcher)?)?;
        Ok(self.watcher.get_or_init(|| started))
    }

    /// Whether the watcher is sure to hear of whatever happens next, or has happened unseen.
    fn is_on_watch(&self, engine: &mut Engine) -> bool {
        engine.alarms().is_set(Sleeper::Watcher)
            && self.watcher.get().is_some_and(Watcher::is_asleep)
    }
}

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
        topic: Topic,
        task: &task::Context<'_>,
        mut check: impl FnMut(&mut Engine) -> Option<T>,
    ) -> Poll<T> {
        let found = drive(self.communicator.shared(), &mut check).or_else(|| {
            self.enlist(topic, task);
            check(&mut self.communicator.shared().engine())
        });
        if found.is_some() {
            self.leave();
        }
        found.map_or(Poll::Pending, Poll::Ready)
    }

    fn enlist(&mut self, topic: Topic, task: &task::Context<'_>) {
        let shared = &**self.communicator.shared();
        let reactor = &shared.reactor;
        let watcher = reactor.watcher(&mut shared.engine());
        let watcher = match watcher {
            Ok(watcher) => watcher,
            // An active request cannot give its buffer back with an error, but it can go on.
            Err(error) => {
                if !reactor.warned.replace(true) {
                    crate::error::warn(format_args!("futures poll and never sleep: {error}"));
                }
                return task.waker().wake_by_ref();
            }
        };
        let cookie = Cookie::task(match topic {
            Topic::Request(id) => id.bits(),
            Topic::Probe(..) => 0,
        });
        let ticket = || reactor.tickets.replace(reactor.tickets.get() + 1);
        let key = *self.key.get_or_insert_with(|| (cookie, ticket()));
        watcher.insert(key, task.waker().clone());
        match topic {
            Topic::Request(id) => _ = shared.engine().notify(id, cookie),
            Topic::Probe(context, from, tag) => {
                let mut probes = reactor.probes.borrow_mut();
                probes.insert(key, (context, from, tag));
            }
        }
        keep_watch(shared, watcher);
    }

    /// This future may be the one that was woken to drive the engine, so it hands that on.
    fn leave(&mut self) {
        let shared = &**self.communicator.shared();
        if let (Some(key), Some(watcher)) = (self.key.take(), shared.reactor.watcher.get()) {
            shared.reactor.probes.borrow_mut().remove(&key);
            if watcher.remove(key) {
                keep_watch(shared, watcher);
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
fn drive<T>(shared: &Shared, mut check: impl FnMut(&mut Engine) -> Option<T>) -> Option<T> {
    let mut engine = shared.engine();
    let mut found = check(&mut engine);
    if found.is_none() && !shared.reactor.is_on_watch(&mut engine) {
        engine.alarms().clear(Sleeper::Watcher);
        for _ in 0..ROUNDS {
            let busy = engine.progress();
            found = check(&mut engine);
            if found.is_some() || !busy {
                break;
            }
        }
    }
    shared.finish_call(engine);
    found
}

/// Wakes the futures that are ready, and leaves the watcher asleep on behalf of the rest.
fn keep_watch(shared: &Shared, watcher: &Watcher) {
    if shared.reactor.is_on_watch(&mut shared.engine()) {
        return;
    }
    shared.serve_threads();
    let mut engine = shared.engine();
    // The watcher has the alarm already, and making one is all that can fail.
    let _ = engine.set_alarm(Sleeper::Watcher);
    watcher.put_to_sleep();
    let ready: Vec<Key> = (shared.reactor.probes.borrow().iter())
        .filter(|&(_, &(context, from, tag))| engine.peek(context, from, tag) != Ok(None))
        .map(|(&key, _)| key)
        .collect();
    shared.finish_call(engine);
    for key in ready {
        watcher.wake(key..=key);
    }
}
