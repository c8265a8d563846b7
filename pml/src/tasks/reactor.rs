//! What a worker keeps for its pending futures.

use std::cell::{Cell, OnceCell, RefCell};
use std::collections::BTreeMap;

use super::polling::Spinner;
use super::waking::{Key, WakingThread};
use crate::Result;
use crate::engine::Engine;
use crate::engine::wait::{Interest, Sleeper};

#[derive(Default)]
pub(crate) struct Reactor {
    pub(super) thread: OnceCell<WakingThread>,
    /// The pending futures that no request stands for, which are looked at when something happens.
    pub(super) probes: RefCell<BTreeMap<Key, Interest>>,
    /// The engine's activity when they last were.
    pub(super) looked_at: Cell<u64>,
    pub(super) spinner: Spinner,
    pub(super) numbers: Cell<u64>,
    pub(super) warned: Cell<bool>,
}

impl Reactor {
    /// Wakes the futures of a request that has completed.
    pub fn wake(&self, cookie: u64) {
        if let Some(thread) = self.thread.get() {
            thread.wake((cookie, 0)..=(cookie, u64::MAX));
        }
    }

    pub(super) fn thread(&self, engine: &mut Engine) -> Result<&WakingThread> {
        if let Some(thread) = self.thread.get() {
            return Ok(thread);
        }
        let started = WakingThread::start(engine.alarm(Sleeper::Futures)?)?;
        Ok(self.thread.get_or_init(|| started))
    }

    /// Whether the waking thread is sure to hear of whatever happens next, or has happened unseen.
    pub(super) fn is_on_watch(&self, engine: &mut Engine) -> bool {
        engine.alarms().is_set(Sleeper::Futures)
            && self.thread.get().is_some_and(WakingThread::is_asleep)
    }
}
