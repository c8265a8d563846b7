//! The thread that sleeps for a worker's futures. It touches only their wakers, never the engine.

use std::collections::BTreeMap;
use std::ops::RangeInclusive;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::task::Waker;
use std::thread::JoinHandle;
use std::time::Duration;

use crate::engine::wait::Alarm;
use crate::{Error, Result};

/// One future is woken to drive the engine, but its task may have set it aside. Each time that
/// none has been polled for this long, twice as many are woken. It is about a time slice.
const PATIENCE: Duration = Duration::from_millis(1);

/// The cookie of a future's request, and a number of its own.
pub(super) type Key = (u64, u64);

/// The worker's end of the thread, which ends when this is dropped.
pub(super) struct WakingThread(Arc<Inner>);

struct Inner {
    alarm: Arc<Alarm>,
    state: Mutex<State>,
    changed: Condvar,
}

/// Wakers are user code, so none is cloned, woken or dropped while this is locked.
#[derive(Default)]
struct State {
    /// Of the futures that are pending and have not been woken.
    wakers: BTreeMap<Key, Waker>,
    /// The future that was polled last, which is the likeliest to be polled again.
    latest: Key,
    /// The thread sleeps on the alarm, or is about to.
    asleep: bool,
    ended: bool,
}

impl WakingThread {
    pub fn start(alarm: &Arc<Alarm>) -> Result<Self> {
        let inner = Arc::new(Inner {
            alarm: Arc::clone(alarm),
            state: Mutex::default(),
            changed: Condvar::new(),
        });
        let theirs = Arc::clone(&inner);
        // It is never joined: a waker that it runs may be waiting for the worker's thread.
        spawn_without_signals("taglane-watcher", move || theirs.run())?;
        Ok(Self(inner))
    }

    pub fn insert(&self, key: Key, waker: Waker) {
        let mut state = self.0.lock();
        state.latest = key;
        let old = state.wakers.insert(key, waker);
        drop(state);
        contain(|| drop(old));
    }

    /// Forgets a future. Says whether others are left.
    pub fn remove(&self, key: Key) -> bool {
        let mut state = self.0.lock();
        let (old, others) = (state.wakers.remove(&key), !state.wakers.is_empty());
        drop(state);
        contain(|| drop(old));
        others
    }

    pub fn wake(&self, keys: RangeInclusive<Key>) {
        let next = |from| {
            let mut state = self.0.lock();
            let key = *state.wakers.range(from..).next()?.0;
            keys.contains(&key)
                .then(|| state.wakers.remove_entry(&key))?
        };
        let mut from = *keys.start();
        while let Some(((cookie, number), waker)) = next(from) {
            contain(|| waker.wake());
            from = (cookie, number + 1);
        }
    }

    pub fn is_asleep(&self) -> bool {
        self.0.lock().asleep
    }

    /// Has the thread sleep on the alarm, which must have been set or sounded.
    pub fn put_to_sleep(&self) {
        if !std::mem::replace(&mut self.0.lock().asleep, true) {
            self.0.changed.notify_one();
        }
    }
}

impl Drop for WakingThread {
    fn drop(&mut self) {
        self.0.lock().ended = true;
        self.0.changed.notify_one();
        self.0.alarm.sound();
    }
}

impl Inner {
    fn lock(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn run(&self) {
        let mut count = 1usize;
        let mut state = self.lock();
        while !state.ended {
            let unchanged = |state: &mut State| !(state.asleep || state.ended);
            if state.asleep {
                drop(state);
                self.alarm.sleep();
                state = self.lock();
                (state.asleep, count) = (false, 1);
            } else if state.wakers.is_empty() {
                let waited = self.changed.wait_while(state, unchanged);
                state = waited.unwrap_or_else(PoisonError::into_inner);
            } else {
                let wakers = state.take(count);
                drop(state);
                for waker in wakers {
                    contain(|| waker.wake());
                }
                count = count.saturating_mul(2);
                let waited = (self.changed).wait_timeout_while(self.lock(), PATIENCE, unchanged);
                state = waited.unwrap_or_else(PoisonError::into_inner).0;
            }
        }
    }
}

impl State {
    fn take(&mut self, count: usize) -> Vec<Waker> {
        let latest = self.wakers.remove(&self.latest);
        let others = std::iter::from_fn(|| Some(self.wakers.pop_last()?.1));
        latest.into_iter().chain(others).take(count).collect()
    }
}

/// Runs a waker, and stops its panic here, where the panic hook has reported it. It must not
/// unwind through a call that waits on borrowed buffers, nor keep other tasks from being woken.
pub(crate) fn contain(user_code: impl FnOnce()) {
    if let Err(payload) = catch_unwind(AssertUnwindSafe(user_code)) {
        // Dropping it could panic again.
        std::mem::forget(payload);
    }
}

/// Starts a thread that takes none of the host program's signals.
pub(crate) fn spawn_without_signals<T: Send + 'static>(
    name: &str,
    body: impl FnOnce() -> T + Send + 'static,
) -> Result<JoinHandle<T>> {
    let builder = std::thread::Builder::new().name(name.into());
    let thread = taglane_sys::process::without_signals(|| builder.spawn(body));
    thread.map_err(|cause| Error::Exhausted(format!("cannot start a thread: {cause}")))
}
