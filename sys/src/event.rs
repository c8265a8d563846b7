//! Sleeping until a descriptor is readable, and descriptors that become so on demand.
#![allow(unsafe_code)]

use std::io;
use std::mem::MaybeUninit;
use std::os::fd::{AsRawFd, BorrowedFd, OwnedFd, RawFd};
use std::time::Duration;

use rustix::event::{EventfdFlags, PollFd, PollFlags, epoll, eventfd, poll};
use rustix::time::{
    Itimerspec, TimerfdClockId, TimerfdFlags, TimerfdTimerFlags, timerfd_create, timerfd_settime,
};

use crate::clock::timespec;
use crate::descriptor::with_number;

/// Sleeps on several descriptors. It keeps its list, so that a warm sleep allocates nothing.
#[derive(Debug, Default)]
pub struct Poller(Vec<PollFd<'static>>);

impl Poller {
    /// Says whether a descriptor became readable before `time` had passed or a signal came.
    pub fn sleep(&mut self, descriptors: impl IntoIterator<Item = RawFd>, time: Duration) -> bool {
        let open = descriptors.into_iter().filter(|&fd| fd >= 0);
        // SAFETY: none is -1, polling changes no file, and the list is emptied before returning.
        let borrowed = open.map(|fd| unsafe { BorrowedFd::borrow_raw(fd) });
        (self.0).extend(borrowed.map(|fd| PollFd::from_borrowed_fd(fd, PollFlags::IN)));
        let ready = poll(&mut self.0, Some(&timespec(time)));
        self.0.clear();
        ready.is_ok_and(|count| count > 0)
    }
}

/// One descriptor that is readable whenever one of a set is.
#[derive(Debug)]
pub struct Epoll(OwnedFd);

impl Epoll {
    /// An empty set.
    pub fn new() -> io::Result<Self> {
        Ok(Self(epoll::create(epoll::CreateFlags::CLOEXEC)?))
    }

    /// Adds a descriptor, which leaves the set when its file is closed.
    pub fn add(&self, fd: RawFd) -> io::Result<()> {
        let data = epoll::EventData::new_u64(0);
        with_number(fd, |fd| {
            epoll::add(&self.0, fd, data, epoll::EventFlags::IN)
        })
    }

    /// Adds a descriptor that [`next_ready`](Self::next_ready) names once, when it is readable.
    pub fn add_once(&self, fd: RawFd, name: u64) -> io::Result<()> {
        let flags = epoll::EventFlags::IN | epoll::EventFlags::ONESHOT;
        with_number(fd, |fd| {
            epoll::add(&self.0, fd, epoll::EventData::new_u64(name), flags)
        })
    }

    /// The name of a descriptor that is readable now, if one is.
    pub fn next_ready(&self) -> Option<u64> {
        let (mut room, now) = ([MaybeUninit::uninit()], timespec(Duration::ZERO));
        let (ready, _) = epoll::wait(&self.0, &mut room, Some(&now)).ok()?;
        ready.first().map(|event| { event.data }.u64())
    }

    /// Sleeps until the set is readable or a signal comes.
    pub fn sleep(&self) {
        let _ = epoll::wait(&self.0, &mut [MaybeUninit::uninit()], None);
    }
}

/// A descriptor that becomes readable after a time.
#[derive(Debug)]
pub struct Timer(OwnedFd);

impl Timer {
    /// A timer that is not running.
    pub fn new() -> io::Result<Self> {
        let flags = TimerfdFlags::CLOEXEC | TimerfdFlags::NONBLOCK;
        Ok(Self(timerfd_create(TimerfdClockId::Monotonic, flags)?))
    }

    /// Clears its readiness until `time` has passed, or for good if that is zero.
    pub fn set(&self, time: Duration) {
        let setting = Itimerspec {
            it_interval: timespec(Duration::ZERO),
            it_value: timespec(time),
        };
        // With a timer and a valid time it cannot fail.
        let _ = timerfd_settime(&self.0, TimerfdTimerFlags::empty(), &setting);
    }
}

/// A descriptor that any thread can make readable.
#[derive(Debug)]
pub struct Flag(OwnedFd);

impl Flag {
    /// A flag that is clear.
    pub fn new() -> io::Result<Self> {
        let flags = EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK;
        Ok(Self(eventfd(0, flags)?))
    }

    /// Makes it readable.
    pub fn raise(&self) {
        // It never blocks, and fails only when it is readable already.
        let _ = rustix::io::write(&self.0, &1u64.to_ne_bytes());
    }

    /// Makes it unreadable.
    pub fn clear(&self) {
        let _ = rustix::io::read(&self.0, &mut [0; 8]);
    }
}

macro_rules! has_descriptor {
    ($($name:ident),+) => {$(
        impl AsRawFd for $name {
            fn as_raw_fd(&self) -> RawFd {
                self.0.as_raw_fd()
            }
        }
    )+};
}

has_descriptor!(Epoll, Timer, Flag);
