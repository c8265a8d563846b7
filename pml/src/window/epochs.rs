//! Post, start, complete and wait: epochs among a few members, made of empty messages.

use std::fmt;
use std::mem::ManuallyDrop;
use std::time::Duration;

use bytemuck::Pod;

use super::completion::patience;
use super::memory::Window;
use super::state::Awaiting;
use crate::engine::rma::{COMPLETE_TAG, POST_TAG, order};
use crate::{Error, Request, Result, RuntimeTag};

/// The time in which a rank may access the members that it gave to [`Window::start`]. Dropping it is
/// [`complete`](Self::complete) with the error ignored. If a panic unwinds through it, the targets'
/// waits fail instead.
#[must_use = "the epoch ends when this is dropped"]
pub struct AccessEpoch<'w, T: Pod> {
    window: &'w Window<T>,
    /// A destructor has started it during a panic.
    began_in_panic: bool,
}

/// The message that ends an epoch is empty if all went well.
const FAILED: &[u8] = &[0];

/// The time in which the members that were given to [`Window::post`] may access this rank. Dropping
/// it waits for nobody, since its origins may have left by the same error as this rank.
#[must_use = "only `wait` shows that the origins have finished"]
pub struct ExposureEpoch<'w, T: Pod>(&'w Window<T>);

impl<T: Pod> Window<T> {
    /// Lets `origins` [`start`](Self::start) their accesses to this rank. It waits for nobody.
    ///
    /// ```
    /// # let worker = taglane::Worker::from_env()?;
    /// # let (left, right) = (0, 0);
    /// let window = worker.world().allocate_window::<f64>(1)?;
    /// let exposure = window.post(&[left])?;
    /// let access = window.start(&[right])?;
    /// window.put(&[1.5], taglane::Target::new(right, 0))?;
    /// access.complete()?;
    /// exposure.wait()?;
    /// # Ok::<(), taglane::Error>(())
    /// ```
    pub fn post(&self, origins: &[u32]) -> Result<ExposureEpoch<'_, T>> {
        if self.epochs.exposure.borrow().is_some() {
            let why = "this rank has posted already, and has not waited";
            return Err(Error::Invalid(why.into()));
        }
        let completions = self.expect(origins, COMPLETE_TAG)?;
        order::flush();
        // A rank that cannot be told is gone afterwards, and the wait for it says so.
        for &rank in origins {
            let _ = self.tell(rank, POST_TAG, &[]).map(Request::detach);
        }
        self.epochs.exposure.replace(Some(completions));
        Ok(ExposureEpoch(self))
    }

    /// Waits until each of `targets` has [posted](Self::post) for this rank. From now until the next
    /// [`fence`](Self::fence), each of this rank's accesses needs such an epoch or a
    /// [`lock`](Self::lock).
    pub fn start(&self, targets: &[u32]) -> Result<AccessEpoch<'_, T>> {
        if self.epochs.access.borrow().is_some() {
            let why = "this rank has started an epoch already, and has not completed it";
            return Err(Error::Invalid(why.into()));
        }
        if let Err(error) = self.await_all(&mut self.expect(targets, POST_TAG)?, None) {
            // The others' posts are spent, so they must not wait.
            for &rank in targets {
                let _ = self.tell(rank, COMPLETE_TAG, FAILED).map(Request::detach);
            }
            crate::remote::spread_failure(self.communicator.local());
            return Err(error);
        }
        for &rank in targets {
            self.members[rank as usize].is_started.set(true);
        }
        self.epochs.access.replace(Some(targets.to_vec()));
        self.epochs.are_required.set(true);
        Ok(AccessEpoch {
            window: self,
            began_in_panic: std::thread::panicking(),
        })
    }

    /// Sends a message that `rank` waits for, or else gives that rank up, which ends its wait.
    fn tell(&self, rank: u32, tag: i32, bytes: &[u8]) -> Result<Request<Vec<u8>>> {
        let (local, peer) = (self.communicator.local(), self.communicator.job_rank(rank));
        let sent = self
            .communicator
            .isend(bytes.to_vec(), rank, RuntimeTag(tag));
        let sent = sent.map_err(Error::from).and_then(|send| {
            let ended = send.check(&local.engine());
            ended.transpose().map(|_| send)
        });
        sent.inspect_err(|error| local.with_rma(|rma| rma.give_up(peer, error)))
    }

    /// Checks a group, and posts a receive from each of its ranks.
    fn expect(&self, ranks: &[u32], tag: i32) -> Result<Awaiting> {
        let mut sorted = ranks.to_vec();
        sorted.sort_unstable();
        sorted.last().map(|&last| self.member(last)).transpose()?;
        if let Some([rank, _]) = sorted.windows(2).find(|pair| pair[0] == pair[1]) {
            return Err(Error::Invalid(format!("rank {rank} is in the group twice")));
        }
        let receive = |rank| {
            Ok((
                rank,
                self.communicator.irecv(Vec::new(), rank, RuntimeTag(tag))?,
            ))
        };
        sorted.into_iter().map(receive).collect()
    }

    /// Waits until each request has ended or its rank has dropped the window, and gives the first
    /// error. After a timeout, those that are left stay in the list.
    fn await_all(&self, requests: &mut Awaiting, timeout: Option<Duration>) -> Result<()> {
        let (mut done, mut outcome) = (0, Ok(()));
        self.communicator.local().wait_for(timeout, |engine| {
            for (rank, request) in &requests[done..] {
                let channel = self.members[*rank as usize].end.channel;
                let ended = (request.check(engine))
                    .or_else(|| engine.rma().check_channel(channel).err().map(Err))?;
                if outcome.is_ok() {
                    outcome = ended.map(drop).map_err(|error| match error {
                        Error::Truncated { .. } => Error::Mismatch {
                            rank: self.communicator.job_rank(*rank),
                            what: "it could not start its access epoch, or panicked in it".into(),
                        },
                        error => error,
                    });
                }
                done += 1;
            }
            Some(())
        })?;
        requests.clear();
        outcome
    }

    /// Ends the access epoch, whose guard has been forgotten. It is for the C library.
    #[doc(hidden)]
    pub fn end_access(&self) -> Result<()> {
        self.end_access_with(&[])
    }

    fn end_access_with(&self, mut message: &[u8]) -> Result<()> {
        let Some(targets) = self.epochs.access.take() else {
            return Err(Error::Invalid("this rank has not started an epoch".into()));
        };
        let members = targets.iter().map(|&rank| &self.members[rank as usize]);
        (members.clone()).for_each(|member| member.is_started.set(false));
        let mut outcome = self.flush_members(members, patience());
        if matches!(outcome, Err(Error::Timeout)) {
            message = FAILED;
        }
        // The targets that are left must not wait because another has failed.
        let mut sends = Vec::new();
        for rank in targets {
            let sent = self.tell(rank, COMPLETE_TAG, message);
            outcome = outcome.and(sent.map(|send| sends.push((rank, send))));
        }
        outcome.and(self.await_all(&mut sends, patience()))
    }

    /// The same for the exposure epoch, which stays open after [`Error::Timeout`].
    #[doc(hidden)]
    pub fn end_exposure(&self, timeout: Option<Duration>) -> Result<()> {
        let Some(mut completions) = self.epochs.exposure.take() else {
            return Err(Error::Invalid("this rank has not posted".into()));
        };
        let outcome = self.await_all(&mut completions, timeout);
        if !completions.is_empty() {
            self.epochs.exposure.replace(Some(completions));
        }
        outcome
    }
}

impl<T: Pod> AccessEpoch<'_, T> {
    /// [Flushes](Window::flush) the targets, and tells them that this rank has finished.
    pub fn complete(self) -> Result<()> {
        ManuallyDrop::new(self).window.end_access()
    }
}

impl<T: Pod> ExposureEpoch<'_, T> {
    /// Waits until every origin has completed. Afterwards this rank sees all that they did.
    pub fn wait(self) -> Result<()> {
        ManuallyDrop::new(self).0.end_exposure(None)
    }

    /// Makes what progress it can without waiting, and says whether [`wait`](Self::wait) would
    /// return at once.
    pub fn test(&self) -> bool {
        let window = self.0;
        window.communicator.local().poll(|engine| {
            let completions = window.epochs.exposure.borrow();
            completions.iter().flatten().all(|(rank, request)| {
                let channel = window.members[*rank as usize].end.channel;
                !request.is_active_in(engine) || engine.rma().check_channel(channel).is_err()
            })
        })
    }
}

impl<T: Pod> Drop for AccessEpoch<'_, T> {
    fn drop(&mut self) {
        let has_panicked = std::thread::panicking() && !self.began_in_panic;
        let _ = (self.window).end_access_with(if has_panicked { FAILED } else { &[] });
    }
}

impl<T: Pod> Drop for ExposureEpoch<'_, T> {
    fn drop(&mut self) {
        // The receives go on, so that a later epoch never takes this one's completions.
        let completions = self.0.epochs.exposure.take().into_iter().flatten();
        completions.for_each(|(_, request)| request.detach());
    }
}

impl<T: Pod> fmt::Debug for AccessEpoch<'_, T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let targets = self.window.epochs.access.borrow();
        f.debug_tuple("AccessEpoch").field(&*targets).finish()
    }
}

impl<T: Pod> fmt::Debug for ExposureEpoch<'_, T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let origins = self.0.epochs.exposure.borrow();
        f.debug_tuple("ExposureEpoch").field(&*origins).finish()
    }
}
