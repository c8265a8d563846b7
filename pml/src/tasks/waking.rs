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
    /// It has nothing to watch, and waits to be told of some.
    resting: bool,
    /// Some future has been polled since the thread last looked, so the engine is being driven.
    polled: bool,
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
        (state.latest, state.polled) = (key, true);
        let old = state.wakers.insert(key, waker);
        drop(state);
        contain(|| drop(old));
    }

    /// Forgets a future.
    pub fn remove(&self, key: Key) {
        let mut state = self.0.lock();
        let old = state.wakers.remove(&key);
        state.polled = true;
        drop(state);
        contain(|| drop(old));
    }

    pub fn has_wakers(&self) -> bool {
        !self.0.lock().wakers.is_empty()
    }

    /// Wakes the future that is likeliest to be polled.
    pub fn wake_one(&self) {
        let waker = self.0.lock().next();
        contain(|| waker.into_iter().for_each(Waker::wake));
    }

    /// Has the thread wake a future now and then, with no alarm set. That is for when another future
    /// drives the engine, since its task may set it aside.
    pub fn stand_by(&self) {
        if std::mem::take(&mut self.0.lock().resting) {
            self.0.changed.notify_one();
        }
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
        // How many futures to wake next.
        let mut count = 0usize;
        let mut state = self.lock();
        while !state.ended {
            let unchanged = |state: &mut State| !(state.asleep || state.ended);
            if state.asleep {
                drop(state);
                self.alarm.sleep();
                state = self.lock();
                (state.asleep, count) = (false, 1);
            } else if state.wakers.is_empty() && count > 1 {
                state.resting = true;
                let waited = (self.changed).wait_while(state, |it| it.resting && unchanged(it));
                state = waited.unwrap_or_else(PoisonError::into_inner);
                (state.resting, count) = (false, 0);
            } else {
                let wakers: Vec<_> = std::iter::from_fn(|| state.next()).take(count).collect();
                state.polled = false;
                drop(state);
                for waker in wakers {
                    contain(|| waker.wake());
                }
                let waited = (self.changed).wait_timeout_while(self.lock(), PATIENCE, unchanged);
                state = waited.unwrap_or_else(PoisonError::into_inner).0;
                count = match state.polled || count == 0 {
                    true => 1,
                    false => count.saturating_mul(2),
                };
            }
        }
    }
}

impl State {
    fn next(&mut self) -> Option<Waker> {
        (self.wakers.remove(&self.latest)).or_else(|| Some(self.wakers.pop_last()?.1))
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
