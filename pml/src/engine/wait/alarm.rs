//! Sleeping outside the engine, on one descriptor.
//!
//! A sleeper that set an alarm does not hold the engine, so other calls may take the very event
//! that it waits for, or start work that no descriptor announces. They sound the alarm instead.

use std::io;
use std::os::fd::{AsRawFd, RawFd};
use std::sync::Arc;
use std::time::Duration;

use taglane_sys::event::{Epoll, Timer};

use crate::error::{Error, Result};

/// Who sleeps. Each has an alarm of its own, so that neither clears the other's readiness.
#[derive(Clone, Copy, Debug)]
pub enum Sleeper {
    /// The program's own event loop.
    Program,
    /// The thread that wakes futures.
    Futures,
    /// Threads that share the engine. They have no alarm, only the note that one is set.
    Threads,
}

/// An epoll descriptor over the engine's descriptors and a timer.
#[derive(Debug)]
pub struct Alarm {
    epoll: Epoll,
    timer: Timer,
}

pub fn exhausted(cause: io::Error) -> Error {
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

#[derive(Debug, Default)]
pub struct Alarms {
    /// A bit for each sleeper that trusts its alarm to tell it of everything.
    set: u8,
    by_sleeper: [Option<Arc<Alarm>>; 3],
}

impl Alarms {
    /// A sleeper's alarm, which is made over `descriptors` on first use.
    pub fn of(
        &mut self,
        sleeper: Sleeper,
        descriptors: impl Iterator<Item = RawFd>,
    ) -> Result<&Arc<Alarm>> {
        let alarm = match self.by_sleeper[sleeper as usize].take() {
            Some(alarm) => alarm,
            None => Arc::new(Alarm::new(descriptors).map_err(exhausted)?),
        };
        Ok(self.by_sleeper[sleeper as usize].insert(alarm))
    }

    /// Has a sleeper's alarm sound after `time` at the latest.
    pub fn set(&mut self, sleeper: Sleeper, time: Duration) {
        self.set |= u8::from(!time.is_zero()) << sleeper as u8;
        if let Some(alarm) = &self.by_sleeper[sleeper as usize] {
            alarm.timer.set(time.max(Duration::from_nanos(1)));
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
