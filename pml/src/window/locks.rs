//! Locks on a window's members, as guards.

use std::fmt;
use std::mem::ManuallyDrop;

use bytemuck::Pod;

use super::memory::{Window, patience};
use super::state::Member;
use crate::engine::diag::report::Awaited;
use crate::engine::rma::LockMode;
use crate::{Error, Result};

/// A lock on one member of a [`Window`], or on all. Dropping it is [`unlock`](Self::unlock) with the
/// error ignored.
#[must_use = "the lock is released when this is dropped"]
pub struct Lock<'w, T: Pod> {
    window: &'w Window<T>,
    /// `None` is every member.
    rank: Option<u32>,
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
    /// its target or an [access epoch](Self::start). A wait fails if a rank dies, or drops the
    /// window, while it holds the lock or waits for it.
    #[inline]
    pub fn lock(&self, rank: u32, mode: LockMode) -> Result<Lock<'_, T>> {
        let member = self.member(rank)?;
        if member.lock.get().is_some() {
            return Err(misuse(format_args!(
                "holds the lock of rank {rank} already"
            )));
        }
        self.acquire(member, mode)?;
        let (window, rank) = (self, Some(rank));
        Ok(Lock { window, rank })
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
        let (window, rank) = (self, None);
        Ok(Lock { window, rank })
    }

    #[inline(always)]
    fn acquire(&self, member: &Member, mode: LockMode) -> Result<()> {
        let (local, channel) = (self.communicator.local(), member.end.channel);
        // Other ranks' locks may be waiting for this one, whose own seldom wait on mapped memory.
        self.count_read();
        let own = self.communicator.rank();
        if let Some(request) = local.with_rma(|rma| rma.lock(channel, mode, own))? {
            local.wait_for(None, |engine| {
                if engine.is_active(request) {
                    engine.note_wait(Awaited::Lock(channel, mode));
                    return None;
                }
                let outcome = engine.outcome(request);
                engine.free(request);
                Some(outcome)
            })??;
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
            member.lock.set(None);
            self.epochs.locks.set(self.epochs.locks.get() - 1);
        }
        is_free
    }

    /// Flushes some members, and releases those of their locks that this rank holds.
    #[inline(never)]
    pub(super) fn release(&self, members: &[Member]) -> Result<()> {
        let (local, own) = (self.communicator.local(), self.communicator.rank());
        let mut outcome = self.flush_members(members, patience());
        if matches!(outcome, Err(Error::Timeout)) {
            return outcome;
        }
        let mut is_free = true;
        for member in members {
            let (Some(mode), channel) = (member.lock.take(), member.end.channel) else {
                continue;
            };
            self.epochs.locks.set(self.epochs.locks.get() - 1);
            match local.with_rma(|rma| rma.unlock(channel, mode, own)) {
                Ok(is_done) => is_free &= is_done,
                Err(error) => outcome = outcome.and(Err(error)),
            }
        }
        self.epochs.has_locked_all.set(false);
        // Were the release left in a queue, the next holder would wait while this rank computes.
        match is_free {
            true => outcome,
            false => outcome.and(self.await_members(members, patience())),
        }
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
        let _ = self.window.end_lock(self.rank);
    }
}

impl<T: Pod> fmt::Debug for Lock<'_, T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Lock").field("rank", &self.rank).finish()
    }
}
