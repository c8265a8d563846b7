//! The one thread model: threads take turns in the engine under a lock, and pause outside it.
//!
//! Whichever thread waits makes progress for all. A thread that lets go of the lock wakes the
//! sleepers whose waits it has ended. This wraps the whole [`Engine`], so no part imports it.
#![allow(unsafe_code)]

use std::cell::UnsafeCell;
use std::ops::{Deref, DerefMut};
use std::os::fd::AsRawFd;
use std::ptr::NonNull;
use std::sync::Arc;
use std::time::{Duration, Instant};

use taglane_sys::event::{Flag, Poller};

use super::Engine;
use super::lock::{Guard, Lock};
use super::peers::{NAP, TICK};
use super::wait::{BackOff, Idle, Interest, Pause, Sleeper, Sleepers, Wakeup, exhausted};
use crate::error::Result;

/// A spinning thread polls this often before it lets go of the lock. More would take the lock less
/// often, and keep a thread that has something to send waiting for longer.
const POLLS_PER_TURN: u32 = 16;

/// The same for a thread that has had the lock and its core to itself.
const POLLS_ALONE: u32 = 256;

/// An engine, or a front's state around one, that several threads may use.
pub struct Locked<T> {
    value: UnsafeCell<T>,
    sleepers: Lock<Sleepers>,
}

// SAFETY: safe code reaches the value only through `Held`, which has the lock.
unsafe impl<T: Send> Sync for Locked<T> {}

/// The lock of a [`Locked`]. It dereferences to the value.
pub struct Held<'a, T: AsMut<Engine>> {
    value: NonNull<T>,
    sleepers: Guard<'a, Sleepers>,
}

/// The state of one thread's waiting loop.
#[derive(Clone, Copy, Debug)]
pub struct ThreadWait {
    /// How long it has waited, and how long it may.
    pub idle: Idle,
    /// With `false` it only ever yields, because its caller has other things to poll.
    pub may_sleep: bool,
    /// Its caller waits for something that it must poll itself, so no turn may be long.
    pub is_brief: bool,
    /// How long its last yield took, which the engine has yet to learn from.
    yielded: Option<Duration>,
    /// The counts of wake-ups and of busy polls when it last wanted to sleep.
    seen: Option<(u64, u64)>,
}

impl ThreadWait {
    /// A wait that has just begun.
    #[inline(always)]
    pub fn new(idle: Idle) -> Self {
        Self {
            idle,
            may_sleep: true,
            is_brief: false,
            yielded: None,
            seen: None,
        }
    }

    /// Whether its next turn may sleep. A caller whose condition lies outside the engine must then
    /// see to it that [`Held::wake_all`] follows any change, and check the condition once more.
    pub fn is_about_to_sleep(&self) -> bool {
        self.seen.is_some()
    }
}

impl<T: AsMut<Engine>> Locked<T> {
    /// Its threads never sleep until [`admit_threads`](Self::admit_threads) has been called.
    pub fn new(value: T) -> Self {
        Self {
            value: UnsafeCell::new(value),
            sleepers: Lock::new(Sleepers::default()),
        }
    }

    /// Makes the descriptor by which one thread wakes another.
    pub fn admit_threads(&self) -> Result<()> {
        self.sleepers.allow_bias();
        let mut held = self.lock();
        held.parts().1.backoff().admit_threads();
        let flag = &mut held.parts().0.flag;
        if flag.is_none() {
            *flag = Some(Flag::new().map_err(exhausted)?);
        }
        Ok(())
    }

    /// The value, for a caller that knows that no other thread is using it.
    #[inline(always)]
    pub fn as_ptr(&self) -> NonNull<T> {
        NonNull::from(&self.value).cast()
    }

    /// Takes the lock, and panics if this thread holds it already.
    #[inline(always)]
    pub fn lock(&self) -> Held<'_, T> {
        let (sleepers, value) = (self.sleepers.lock(), self.as_ptr());
        Held { value, sleepers }
    }

    /// Lets threads that wait for the lock go first. A loop calls this before each poll, since
    /// the mutex is not fair and the loop would otherwise always take it back.
    #[inline(always)]
    pub fn let_others_in(&self) {
        if self.sleepers.is_wanted() {
            std::thread::yield_now();
        }
    }

    /// One turn of a wait: polls, and gives what `look` then finds. If that is nothing and nothing
    /// happened, it pauses without the lock.
    pub fn turn<R>(
        &self,
        wait: &mut ThreadWait,
        interest: Interest,
        look: impl FnOnce(&mut T) -> Option<R>,
    ) -> Option<R> {
        self.let_others_in();
        let mut held = self.lock();
        let most = match held.is_alone() && !wait.is_brief && held.as_mut().backoff.may_spin() {
            true => POLLS_ALONE,
            false => POLLS_PER_TURN,
        };
        let engine = held.as_mut();
        if let Some(taken) = wait.yielded.take() {
            engine.backoff.note_yield(taken);
        }
        // A closed engine may have lost its transports.
        let polls = most * u32::from(!wait.idle.is_yielding() && !engine.has_completion());
        let busy =
            engine.is_closing() || (0..polls).any(|_| engine.advance()) || engine.progress_once();
        let found = look(&mut held);
        if busy || found.is_some() {
            wait.idle.reset();
            wait.seen = None;
        } else {
            self.pause(held, wait, interest);
        }
        found
    }

    fn pause(&self, mut held: Held<'_, T>, wait: &mut ThreadWait, interest: Interest) {
        let (sleepers, engine) = held.parts();
        match engine
            .backoff
            .choose(&mut wait.idle, &mut engine.core.parts)
        {
            Pause::Spin => {}
            Pause::Sleep(allowed) if wait.may_sleep && sleepers.flag.is_some() => {
                let now = (sleepers.wakes, engine.activity());
                match wait.seen.replace(now) {
                    Some((wakes, _)) if wakes != now.0 => {}
                    Some(_) if sleepers.leader.is_some() => self.follow(held, interest, allowed),
                    Some(seen) => self.lead(held, &mut wait.idle, interest, allowed, seen != now),
                    None => {}
                }
            }
            Pause::Sleep(_) | Pause::Yield => {
                drop(held);
                let start = Instant::now();
                std::thread::yield_now();
                wait.yielded = Some(start.elapsed());
            }
        }
    }

    /// Sleeps on the engine's descriptors. While other threads are driving the engine it only
    /// naps, since asking peers for wake-ups would slow those threads down.
    fn lead(
        &self,
        mut held: Held<'_, T>,
        idle: &mut Idle,
        interest: Interest,
        allowed: Duration,
        is_driven: bool,
    ) {
        let nap = || Some(BackOff::unwoken_sleep(idle, NAP).min(allowed));
        let time = if is_driven { nap() } else { None };
        let Some(time) = time.or_else(|| held.as_mut().prepare_sleep(idle, allowed)) else {
            return;
        };
        let (sleepers, engine) = held.enlist(!is_driven || interest == Interest::Anything);
        (sleepers.leader, sleepers.is_leader_armed) = (Some(interest), !is_driven);
        let mut descriptors = Vec::from_iter(sleepers.flag.as_ref().map(Flag::as_raw_fd));
        descriptors.extend(engine.core.parts.peers.descriptors().filter(|_| !is_driven));
        drop(held);
        Poller::default().sleep(descriptors, time);
        self.lock().parts().0.leave(None);
    }

    /// Sleeps until another thread has ended this wait, or has left the descriptors unwatched.
    fn follow(&self, mut held: Held<'_, T>, interest: Interest, allowed: Duration) {
        let own = Arc::new(Wakeup::default());
        let sleepers = held.enlist(interest == Interest::Anything).0;
        sleepers.followers.push((interest, Arc::clone(&own)));
        drop(held);
        own.sleep(allowed.min(TICK));
        self.lock().parts().0.leave(Some(&own));
    }
}

impl<T: AsMut<Engine>> Held<'_, T> {
    #[inline(always)]
    fn parts(&mut self) -> (&mut Sleepers, &mut Engine) {
        // SAFETY: as in `deref`.
        (&mut self.sleepers, unsafe { self.value.as_mut() }.as_mut())
    }

    /// Readies the engine for one more sleeper, which may want to hear of anything that happens.
    fn enlist(&mut self, hears_all: bool) -> (&mut Sleepers, &mut Engine) {
        self.wake_interested();
        let (sleepers, engine) = self.parts();
        if hears_all {
            engine.core.parts.peers.take_wake_request();
            engine.alarms.set(Sleeper::Threads, TICK);
        }
        (sleepers, engine)
    }

    /// Whether no other thread has used the engine for some time, so that this one may spin in it.
    #[inline(always)]
    pub fn is_alone(&self) -> bool {
        self.sleepers.is_biased()
    }

    /// Wakes every sleeping thread, for something that has changed outside the engine.
    pub fn wake_all(&mut self) {
        let sleepers = self.parts().0;
        sleepers.wakes += 1;
        sleepers.wake_where(|_| true);
    }

    /// Has `cookie` queued as a completion when a request ends or a probe is answered. False means
    /// that it has been already.
    pub(crate) fn complete_at(&mut self, interest: Interest, cookie: u64) -> bool {
        self.forget(cookie);
        let (sleepers, engine) = self.parts();
        match interest {
            _ if engine.satisfies(interest) => return false,
            Interest::Request(id) => _ = engine.set_cookie(id, cookie),
            _ => sleepers.probes.push((interest, cookie)),
        }
        true
    }

    /// Stops looking for the answer to the probe that has a cookie, if one has.
    pub(crate) fn forget(&mut self, cookie: u64) {
        self.parts().0.probes.retain(|probe| probe.1 != cookie);
    }

    #[inline(never)]
    fn wake_interested(&mut self) {
        let (sleepers, engine) = self.parts();
        let answered = sleepers
            .probes
            .extract_if(.., |probe| engine.satisfies(probe.0));
        for (_, cookie) in Vec::from_iter(answered) {
            engine.queue_completion(cookie);
        }
        sleepers.wake_where(|interest| engine.satisfies(interest));
        // Another thread may have taken the event that the leader's descriptors were to announce,
        // and none announces a message of this rank to itself.
        let is_stale = sleepers.is_leader_armed && engine.satisfies(Interest::Anything);
        if is_stale || !engine.is_closing() && engine.expects_from_itself() {
            sleepers.wake_leader();
        }
    }
}

impl<T: AsMut<Engine>> Deref for Held<'_, T> {
    type Target = T;

    #[inline(always)]
    fn deref(&self) -> &T {
        // SAFETY: the lock is held, and its guard borrows the `Locked` that has the value.
        unsafe { self.value.as_ref() }
    }
}

impl<T: AsMut<Engine>> DerefMut for Held<'_, T> {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut T {
        // SAFETY: as in `deref`.
        unsafe { self.value.as_mut() }
    }
}

impl<T: AsMut<Engine>> Drop for Held<'_, T> {
    #[inline(always)]
    fn drop(&mut self) {
        if !self.sleepers.is_empty() {
            self.wake_interested();
        }
    }
}
