//! Locks on a window's members, as guards.

use std::fmt;
use std::mem::ManuallyDrop;

use bytemuck::Pod;

use super::completion::patience;
use super::memory::Window;
use super::state::Member;
use crate::engine::diag::report::Awaited;
use crate::engine::rma::LockMode;
use crate::remote::spread_failure;
use crate::{Error, Result};

/// A lock on one member of a [`Window`], or on all. Dropping it is [`unlock`](Self::unlock) with the
/// error ignored.
///
/// A panic that unwinds through an exclusive one may have left the elements half changed. So the
/// lock is not released, and every wait for it is [`Error::Abandoned`].
#[must_use = "the lock is released when this is dropped"]
pub struct Lock<'w, T: Pod> {
    window: &'w Window<T>,
    /// `None` is every member.
    rank: Option<u32>,
    /// It is exclusive, and was not taken by a destructor during a panic.
    may_abandon: bool,
}

impl<'w, T: Pod> Lock<'w, T> {
    #[inline(always)]
    fn new(window: &'w Window<T>, rank: Option<u32>, mode: LockMode) -> Self {
        let may_abandon = mode == LockMode::Exclusive && !std::thread::panicking();
        Self {
            window,
            rank,
            may_abandon,
        }
    }
}

impl<T: Pod> Window<T> {
    /// Waits for a member's lock. Ranks get it in the order in which they ask, and those that ask to
    /// share it one after another get it together.
    ///
    /// ```
    /// # let worker = taglane::Worker::from_env()?;
    /// use taglane::{LockMode, Target};
    ///
    /// let window = worker.world().allocate_window::<u64>(2)?;
    /// let mut pair = [0; 2];
    /// let lock = window.lock(0, LockMode::Exclusive)?;
    /// window.get(&mut pair, Target::new(0, 0))?;
    /// window.put(&[pair[1], pair[0] + 1], Target::new(0, 0))?;
    /// lock.unlock()?;
    /// # Ok::<(), taglane::Error>(())
    /// ```
    ///
    /// From now until the next [`fence`](Self::fence), each of this rank's accesses needs a lock on
    /// its target or an [access epoch](Self::start). A wait fails if a rank dies, drops the
    /// window or loses a link while it holds the lock or waits for it.
    #[inline]
    pub fn lock(&self, rank: u32, mode: LockMode) -> Result<Lock<'_, T>> {
        let member = self.member(rank)?;
        if member.lock.get().is_some() {
            return Err(misuse(format_args!(
                "holds the lock of rank {rank} already"
            )));
        }
        self.acquire(member, mode)?;
        Ok(Lock::new(self, Some(rank), mode))
    }

    /// Takes a shared [`lock`](Self::lock) on every member, in the order of their ranks.
    pub fn lock_all(&self) -> Result<Lock<'_, T>> {
        if self.epochs.locks.get() != 0 {
            return Err(misuse(format_args!(
                "cannot lock all while it holds a lock"
            )));
        }
        for (taken, member) in self.members.iter().enumerate() {
            if let Err(error) = self.acquire(member, LockMode::Shared) {
                let _ = self.release(&self.members[..taken]);
                return Err(error);
            }
        }
        self.epochs.has_locked_all.set(true);
        Ok(Lock::new(self, None, LockMode::Shared))
    }

    #[inline(always)]
    fn acquire(&self, member: &Member, mode: LockMode) -> Result<()> {
        let (local, channel) = (self.communicator.local(), member.end.channel);
        // Other ranks' locks may be waiting for this one, whose own seldom wait on mapped memory.
        self.count_read();
        let own = self.communicator.rank();
        let asked = local.with_rma(|rma| rma.lock(channel, mode, own));
        if let Some(request) = asked.inspect_err(|_| spread_failure(local))? {
            local
                .wait_for(None, |engine| {
                    if engine.is_active(request) {
                        engine.note_wait(Awaited::Lock(channel, mode));
                        return None;
                    }
                    let outcome = engine.outcome(request);
                    engine.free(request);
                    Some(outcome)
                })?
                .inspect_err(|_| spread_failure(local))?;
        }
        member.lock.set(Some(mode));
        self.epochs.locks.set(self.epochs.locks.get() + 1);
        self.epochs.are_required.set(true);
        Ok(())
    }

    /// The fast path of [`release`](Self::release). False means that nothing was done.
    #[inline(always)]
    fn try_release(&self, member: &Member) -> bool {
        let Some(mode) = member.lock.get().filter(|_| !member.needs_wide_flush.get()) else {
            return false;
        };
        let (local, own) = (self.communicator.local(), self.communicator.rank());
        let is_free = (local.engine().rma()).try_unlock(member.end.channel, mode, own);
        if is_free {
            self.note_released(member);
        }
        is_free
    }

    #[inline(always)]
    fn note_released(&self, member: &Member) {
        member.lock.set(None);
        self.epochs.locks.set(self.epochs.locks.get() - 1);
    }

    #[cold]
    fn abandon(&self, member: &Member, why: &Error) {
        (self.communicator.local()).with_rma(|rma| rma.abandon_lock(member.end.channel, why));
    }

    /// Flushes some members, and releases those of their locks that this rank holds.
    #[inline(never)]
    pub(super) fn release(&self, members: &[Member]) -> Result<()> {
        let (local, own) = (self.communicator.local(), self.communicator.rank());
        let mut outcome = self.flush_members(members, patience());
        let held = || {
            members
                .iter()
                .filter_map(|member| Some((member, member.lock.get()?)))
        };
        // A member whose accesses are still under way must stay locked.
        let outstanding = |member: &Member| {
            local
                .engine()
                .rma()
                .channel_outcome(member.end.channel)
                .is_none()
        };
        let (is_late, mut is_free) = (matches!(outcome, Err(Error::Timeout)), true);
        for (member, mode) in held() {
            if is_late && outstanding(member) {
                self.abandon(member, &Error::Timeout);
                continue;
            }
            match local.with_rma(|rma| rma.unlock(member.end.channel, mode, own)) {
                Ok(is_done) => is_free &= is_done,
                Err(error) => outcome = outcome.and(Err(error)),
            }
        }
        // Were the release left in a queue, the next holder would wait while this rank computes.
        if !is_free {
            outcome = outcome.and(self.await_members(members, patience()));
        }
        for (member, _) in held() {
            // The channel does not say which of its accesses failed, so the release may have.
            if outcome.is_err() {
                let flow = local.engine().rma().check_flow(member.end.channel);
                flow.unwrap_or_else(|error| self.abandon(member, &error));
            }
            self.note_released(member);
        }
        self.epochs.has_locked_all.set(false);
        outcome.inspect_err(|_| spread_failure(local))
    }

    /// Releases the lock of a rank, or with `None` that on all, whose guard has been forgotten. It
    /// is for the C library.
    #[doc(hidden)]
    #[inline]
    pub fn end_lock(&self, rank: Option<u32>) -> Result<()> {
        match (rank, self.epochs.has_locked_all.get()) {
            (None, true) => self.release(&self.members),
            (None, false) => Err(misuse(format_args!("has not locked all members"))),
            (Some(_), true) => Err(misuse(format_args!("must unlock all members at once"))),
            (Some(rank), false) => match self.member(rank)? {
                member if self.try_release(member) => Ok(()),
                member if member.lock.get().is_some() => self.release(std::slice::from_ref(member)),
                _ => Err(misuse(format_args!(
                    "does not hold the lock of rank {rank}"
                ))),
            },
        }
    }
}

#[cold]
fn misuse(what: fmt::Arguments<'_>) -> Error {
    Error::Invalid(format!("this rank {what}"))
}

impl<T: Pod> Lock<'_, T> {
    /// [Flushes](Window::flush) the locked members, and releases them. The next holder sees all that
    /// this one did.
    #[inline]
    pub fn unlock(self) -> Result<()> {
        let lock = ManuallyDrop::new(self);
        lock.window.end_lock(lock.rank)
    }
}

impl<T: Pod> Drop for Lock<'_, T> {
    fn drop(&mut self) {
        match self.rank {
            Some(rank) if self.may_abandon && std::thread::panicking() => {
                let member = &self.window.members[rank as usize];
                let why = Error::Invalid("it panicked while it held it".into());
                self.window.abandon(member, &why);
                self.window.note_released(member);
                spread_failure(self.window.communicator.local());
            }
            rank => _ = self.window.end_lock(rank),
        }
    }
}

impl<T: Pod> fmt::Debug for Lock<'_, T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Lock").field("rank", &self.rank).finish()
    }
}
