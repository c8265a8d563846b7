//! Completing a window's accesses: flushes, fences and closing.

use std::time::Duration;

use bytemuck::Pod;
use taglane_request::Id;
use taglane_transports::Peer;

use super::memory::Window;
use super::state::Member;
use crate::engine::coll::Call;
use crate::engine::rma::{AccessNumber, Notification, Rma, order};
use crate::remote::End;
use crate::{Request, Result, Storage};

/// How long the end of an epoch may wait. A rank that is ending by a panic must not keep its job
/// waiting, and a target that is in the library answers far sooner than this.
#[inline]
pub(super) fn patience() -> Option<Duration> {
    std::thread::panicking().then_some(Duration::from_millis(500))
}

impl<T: Pod> Window<T> {
    /// Starts a [`flush`](Self::flush), whose request is the remote completion of earlier puts.
    pub fn iflush(&self, rank: u32) -> Result<Request<()>> {
        self.flush_request(self.member(rank)?, None)
    }

    pub(super) fn flush_request(
        &self,
        member: &Member,
        notification: Option<Notification>,
    ) -> Result<Request<()>> {
        let end = &member.end;
        let start = |rma: &mut Rma<'_>| {
            let number = member.begin_flush(rma, notification)?;
            request_of_flush(rma, (end.channel, end.peer), number)
        };
        let request = Request::new(&self.communicator, (), |()| end.local.with_rma(start));
        Ok(request?)
    }

    /// Waits until every earlier put to `rank` is visible there, every get from it has ended, and
    /// their notifications are on their way. Those, and every earlier [`write`](Self::write), take
    /// effect before any later access of this rank.
    pub fn flush(&self, rank: u32) -> Result<()> {
        self.flush_members(std::slice::from_ref(self.member(rank)?), None)
    }

    /// [`flush`](Self::flush) for every member. It gives the first error once all have ended.
    pub fn flush_all(&self) -> Result<()> {
        self.flush_members(&self.members, None)
    }

    /// As [`flush_all`](Self::flush_all), or [`Error::Timeout`](crate::Error::Timeout).
    pub fn flush_all_timeout(&self, timeout: Duration) -> Result<()> {
        self.flush_members(&self.members, Some(timeout))
    }

    #[inline]
    pub(super) fn flush_members<'a>(
        &self,
        members: impl IntoIterator<Item = &'a Member> + Clone,
        timeout: Option<Duration>,
    ) -> Result<()> {
        for member in members.clone() {
            (self.communicator.local()).with_rma(|rma| member.begin_flush(rma, None))?;
        }
        let outcome = self.await_members(members, timeout);
        order::flush();
        outcome
    }

    /// Waits until no access to some members is under way, and gives the first error of any.
    #[inline]
    pub(super) fn await_members<'a>(
        &self,
        members: impl IntoIterator<Item = &'a Member>,
        timeout: Option<Duration>,
    ) -> Result<()> {
        let (mut members, mut first_error) = (members.into_iter().peekable(), None);
        self.communicator.local().wait_for(timeout, |engine| {
            while let Some(Member { end, .. }) = members.peek() {
                if let Err(error) = engine.rma().channel_outcome(end.channel)? {
                    first_error.get_or_insert(error);
                }
                members.next();
            }
            Some(())
        })?;
        first_error.map_or(Ok(()), Err)
    }

    /// Flushes, and waits until every member has. Afterwards all see all earlier puts, and
    /// accesses need no epoch unless one is open.
    pub fn fence(&self) -> Result<()> {
        self.epochs.note_fence();
        self.fence_in(Call::Fence)
    }

    fn fence_in(&self, call: Call) -> Result<()> {
        self.communicator.collective(call, |rounds| {
            let local = self.communicator.local();
            for member in &self.members {
                local.with_rma(|rma| member.begin_flush(rma, None))?;
            }
            for Member { end, .. } in &self.members {
                let outcome = local.engine().rma().channel_outcome(end.channel);
                outcome.unwrap_or_else(|| {
                    rounds.wait(end.peer, |e| e.rma().channel_outcome(end.channel))
                })?;
            }
            order::flush();
            rounds.meet()
        })
    }

    /// [`fence`](Self::fence), then frees the window and gives back the caller's memory. Every
    /// member must call it. After an error the worker keeps the memory for as long as a peer might
    /// write it.
    pub fn close(self) -> Result<Option<Storage<T>>> {
        // Ranks that wait for the end of an epoch whose guard was forgotten would never come.
        if self.epochs.locks.get() != 0 {
            let _ = self.release(&self.members);
        }
        if self.epochs.access.borrow().is_some() {
            let _ = self.end_access();
        }
        self.fence_in(Call::CloseWindow)?;
        let found = self.detach_all()?;
        let ends = (self.members.into_iter().map(|member| member.end)).chain(found);
        End::close_all(self.communicator.local(), ends)?;
        self.block.reclaim()
    }
}

/// The request of a flush that has just begun, unless that has ended already.
pub(super) fn request_of_flush(
    rma: &mut Rma<'_>,
    (channel, peer): (Id, Peer),
    number: Option<AccessNumber>,
) -> Result<Option<Id>> {
    order::flush();
    if number.is_none() {
        return rma.channel_outcome(channel).transpose().and(Ok(None));
    }
    let request = rma.create_request(peer)?;
    rma.attach(channel, number, request);
    Ok(Some(request))
}
