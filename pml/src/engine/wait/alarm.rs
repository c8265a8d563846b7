//! Sleeping outside the engine: one descriptor to sleep on, and a way for other threads to end
//! any sleep.
//!
//! A sleeper that set an alarm does not hold the engine, so other calls may take the very event
//! that it waits for, or start work that no descriptor announces. They sound the alarm instead.

use std::io;
use std::os::fd::{AsRawFd, RawFd};
use std::sync::Arc;
use std::sync::atomic::{AtomicU8, Ordering};
use std::time::Duration;

use taglane_sys::event::{Epoll, Flag, Timer};

use crate::error::{Error, Result};

/// Who sleeps. Each has an alarm of its own, so that neither clears the other's readiness.
#[derive(Clone, Copy, Debug)]
pub enum Sleeper {
    /// The program's own event loop.
    Program,
    /// The thread that wakes futures.
    Watcher,
}

/// An epoll descriptor over the engine's descriptors and a timer.
#[derive(Debug)]
pub struct Alarm {
    epoll: Epoll,
    timer: Timer,
}

fn exhausted(cause: io::Error) -> Error {
    Error::Exhausted(format!("cannot make a descriptor to sleep on: {cause}"))
}

impl Alarm {
    fn new(descriptors: impl Iterator<Item = RawFd>) -> io::Result<Self> {
        let (epoll, timer) = (Epoll::new()?, Timer::new()?);
        let alarm = Self { epoll, timer };
        for fd in descriptors.chain([alarm.timer.as_raw_fd()]) {
            alarm.epoll.add(fd)?;
        }
        Ok(alarm)
    }

    pub fn descriptor(&self) -> RawFd {
        self.epoll.as_raw_fd()
    }

    /// Makes the descriptor readable.
    pub fn sound(&self) {
        self.timer.set(Duration::from_nanos(1));
    }

    /// Sleeps until the descriptor is readable, or a little less.
    pub fn sleep(&self) {
        self.epoll.sleep();
    }
}

const AWAKE: u8 = 0;
const ASLEEP: u8 = 1;
const RAISED: u8 = 2;

/// Lets any thread end the engine's sleep. It costs a system call only if there is one to end.
///
/// Every change of the state is a read-modify-write, so of a raise and an arming, the later one
/// sees the earlier.
#[derive(Debug)]
pub struct Interrupt {
    state: AtomicU8,
    event: Flag,
}

impl Interrupt {
    pub fn raise(&self) {
        // Publishes the caller's work to the swap in `take`.
        if self.state.swap(RAISED, Ordering::AcqRel) == ASLEEP {
            self.event.raise();
        }
    }

    /// Whether it was raised. If so, the caller must look for work after this.
    #[inline]
    pub fn take(&self) -> bool {
        self.state.load(Ordering::Relaxed) == RAISED
            && self.state.swap(AWAKE, Ordering::AcqRel) == RAISED
    }

    /// Says whether a sleep may begin.
    fn arm(&self) -> bool {
        self.event.clear();
        let sleep = |state| (state != RAISED).then_some(ASLEEP);
        self.state
            .fetch_update(Ordering::AcqRel, Ordering::Acquire, sleep)
            .is_ok()
    }
}

#[derive(Debug, Default)]
pub struct Alarms {
    /// A bit for each sleeper that trusts its alarm to tell it of everything.
    set: u8,
    by_sleeper: [Option<Arc<Alarm>>; 2],
    interrupt: Option<Arc<Interrupt>>,
}

impl Alarms {
    pub fn interrupt_descriptor(&self) -> Option<RawFd> {
        Some(self.interrupt.as_ref()?.event.as_raw_fd())
    }

    /// False if another thread has work for this one.
    pub fn arm_interrupt(&self) -> bool {
        self.interrupt.as_deref().is_none_or(Interrupt::arm)
    }

    /// Makes the engine's one interrupt.
    pub fn open_interrupt(&mut self) -> Result<Arc<Interrupt>> {
        let (event, state) = (Flag::new().map_err(exhausted)?, AtomicU8::new(AWAKE));
        for alarm in self.by_sleeper.iter().flatten() {
            alarm.epoll.add(event.as_raw_fd()).map_err(exhausted)?;
        }
        // Whoever sleeps now has not armed it.
        self.sound_all();
        Ok(Arc::clone(
            self.interrupt.insert(Arc::new(Interrupt { state, event })),
        ))
    }

    /// A sleeper's alarm, which is made over `descriptors` on first use.
    pub fn of(
        &mut self,
        sleeper: Sleeper,
        descriptors: impl Iterator<Item = RawFd>,
    ) -> Result<&Arc<Alarm>> {
        let descriptors = descriptors.chain(self.interrupt_descriptor());
        let alarm = match self.by_sleeper[sleeper as usize].take() {
            Some(alarm) => alarm,
            None => Arc::new(Alarm::new(descriptors).map_err(exhausted)?),
        };
        Ok(self.by_sleeper[sleeper as usize].insert(alarm))
    }

    /// Has a sleeper's alarm, which exists, sound after `time` at the latest.
    pub fn set(&mut self, sleeper: Sleeper, time: Duration) {
        match &self.by_sleeper[sleeper as usize] {
            Some(alarm) if time.is_zero() => alarm.sound(),
            Some(alarm) => {
                alarm.timer.set(time);
                self.set |= 1 << sleeper as u8;
            }
            None => {}
        }
    }

    /// Whether no call has done anything since the alarm was set.
    pub fn is_set(&self, sleeper: Sleeper) -> bool {
        self.set & 1 << sleeper as u8 != 0
    }

    #[inline(always)]
    pub fn is_any_set(&self) -> bool {
        self.set != 0
    }

    /// Notes that a sleeper is awake, and need not be told of anything.
    pub fn clear(&mut self, sleeper: Sleeper) {
        self.set &= !(1 << sleeper as u8);
    }

    /// Wakes those who set an alarm, because a call has done what no descriptor tells them.
    #[cold]
    pub fn sound_all(&mut self) {
        let set = std::mem::take(&mut self.set);
        for (index, alarm) in self.by_sleeper.iter().enumerate() {
            if let Some(alarm) = alarm.as_ref().filter(|_| set & 1 << index != 0) {
                alarm.sound();
            }
        }
    }
}
