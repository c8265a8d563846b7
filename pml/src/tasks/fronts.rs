//! What the C library needs of shared communicators besides their public calls: waits with a
//! timeout, waits for several requests, and collective calls on bytes.

use std::sync::Arc;
use std::time::{Duration, Instant};

use taglane_request::Id;

use super::departures::{Departed, describe, watch};
use super::share::Share;
use crate::buffers::foreign::Foreign;
use crate::engine::Engine;
use crate::engine::coll::{Collective, Form};
use crate::engine::matching::Members;
use crate::engine::wait::Interest;
use crate::messages::whole::Wanted;
use crate::worker::{Cookie, Kept};
use crate::{
    Communicator, Error, NULL_RANK, RecvTag, Result, SharedCommunicator, SharedRequest, Source,
    Status,
};

fn deadline(timeout: Option<Duration>) -> Option<Instant> {
    Instant::now().checked_add(timeout?)
}

/// A [`SharedRequest`] with any buffer.
#[derive(Clone, Copy)]
pub struct Pending<'a>(&'a Share, Option<Id>);

impl<'a, B> From<&'a SharedRequest<B>> for Pending<'a> {
    fn from(request: &'a SharedRequest<B>) -> Self {
        let (share, id) = request.parts();
        Self(share, id)
    }
}

impl Pending<'_> {
    /// Waits until `enough` of one worker's requests have ended, and gives the places of all that
    /// have. It reports none. With a timeout of zero it makes progress once.
    pub fn wait(requests: &[Self], enough: usize, timeout: Option<Duration>) -> Result<Vec<usize>> {
        let Some(&Self(share, first)) = requests.first() else {
            return Ok(Vec::new());
        };
        if (requests.iter()).any(|other| !Arc::ptr_eq(&other.0.common, &share.common)) {
            let why = "the requests belong to different workers";
            return Err(Error::Invalid(why.into()));
        }
        let check = |engine: &mut Engine| {
            let is_active = |id| !engine.is_closing() && engine.is_active(id);
            let ended = (0..requests.len()).filter(|&at| !requests[at].1.is_some_and(is_active));
            (ended.clone().count() >= enough).then(|| Ok(ended.collect()))
        };
        match (timeout, first, requests.len()) {
            (Some(Duration::ZERO), ..) => {
                check(&mut share.after(Engine::progress)).unwrap_or(Err(Error::Timeout))
            }
            (_, Some(id), 1) => share.wait(deadline(timeout), Interest::Request(id), check),
            _ => share.wait(deadline(timeout), Interest::Anything, check),
        }
    }
}

/// The first of the job's departures from number `seen` on that is of another member.
fn next_departed(engine: &Engine, members: &Members, seen: &mut usize) -> Option<Result<Departed>> {
    while let Some((peer, why)) = engine.departure(*seen) {
        *seen += 1;
        if let Some(rank) = members.rank_of(peer).filter(|_| peer != engine.rank()) {
            return Some(Ok(describe(rank, why.clone())));
        }
    }
    engine.is_closing().then_some(Err(Error::Closed))
}

/// The status of one message, and its bytes or why they are not given.
type Whole = (Status, Result<Vec<u8>>);

/// Is told the length of a message that is about to be taken. Its error leaves that in its queue.
type Reserve<'a> = &'a mut dyn FnMut(usize) -> Result<()>;

/// The next message, if it is all here or too long. The outer error concerns no single message.
fn next_whole(
    engine: &mut Engine,
    wanted: &Wanted,
    drops: bool,
    reserve: Reserve<'_>,
) -> Option<Result<Whole>> {
    if wanted.is_from_nobody() {
        return Some(Ok((Status::EMPTY, reserve(0).map(|()| Vec::new()))));
    }
    Some(wanted.find::<u8>(engine).transpose()?.map(|found| {
        let bytes = match wanted.admit::<u8>(found.status()) {
            Ok(()) => reserve(found.status().len())
                .and_then(|()| wanted.take(engine, found))
                .map(|(bytes, _)| bytes),
            Err(error) if drops => wanted.discard(engine, found).and(Err(error)),
            Err(error) => Err(error),
        };
        (found.status(), bytes)
    }))
}

impl Communicator {
    /// As [`recv_vec`](Self::recv_vec), with a timeout. If it `drops`, a message that is over the
    /// limit leaves its queue, as in a stream.
    #[doc(hidden)]
    pub fn recv_whole(
        &self,
        (from, tag): (impl Source, impl RecvTag),
        (limit, drops): (usize, bool),
        timeout: Option<Duration>,
        reserve: Reserve<'_>,
    ) -> Result<Whole> {
        let wanted = Wanted::new(self.context(), from, tag, limit)?;
        (self.local()).wait_for(timeout, |engine| {
            next_whole(engine, &wanted, drops, reserve)
        })?
    }

    /// A blocking form of [`departures`](Self::departures), whose place is `seen`, at first zero.
    #[doc(hidden)]
    pub fn next_departed(&self, seen: &mut usize, timeout: Option<Duration>) -> Result<Departed> {
        if *seen == 0 {
            watch(&mut self.local().engine(), self.members())?;
        }
        (self.local()).wait_for(timeout, |engine| {
            next_departed(engine, self.members(), seen)
        })?
    }
}

#[doc(hidden)]
impl SharedCommunicator {
    /// As [`Communicator::next_departed`].
    pub fn next_departed(&self, seen: &mut usize, timeout: Option<Duration>) -> Result<Departed> {
        let members = &self.0.members;
        if *seen == 0 {
            watch(&mut self.0.engine(), members)?;
        }
        // Ranks outside this communicator may leave first, which moves `seen` on. So the wait
        // cannot name the number of the departure that it wants.
        let check = |engine: &mut Engine| next_departed(engine, members, seen);
        self.wait_or_test(timeout, Interest::Anything, check)
    }

    /// As [`Communicator::job_rank`].
    pub fn job_rank(&self, rank: u32) -> u32 {
        self.0.members.get(rank).unwrap_or(NULL_RANK)
    }

    /// An error on the worker's own thread, which cannot wait.
    pub fn check_may_block(&self) -> Result<()> {
        self.0.may_block()
    }

    /// As [`probe`](Self::probe), or [`Error::Timeout`].
    pub fn probe_within(
        &self,
        from: impl Source,
        tag: impl RecvTag,
        timeout: Option<Duration>,
    ) -> Result<Status> {
        let (context, from, tag) = (self.0.context, from.source(), tag.filter()?);
        let peek = |engine: &mut Engine| match self.0.check_open(engine) {
            Ok(()) => engine.peek(context, from, tag).transpose(),
            Err(error) => Some(Err(error)),
        };
        self.wait_or_test(timeout, Interest::Probe(context, from, tag), peek)
    }

    /// As [`Communicator::recv_whole`].
    pub fn recv_whole(
        &self,
        (from, tag): (impl Source, impl RecvTag),
        (limit, drops): (usize, bool),
        timeout: Option<Duration>,
        reserve: Reserve<'_>,
    ) -> Result<Whole> {
        let wanted = Wanted::new(self.0.context, from, tag, limit)?;
        let check = |engine: &mut Engine| match self.0.check_open(engine) {
            Ok(()) => next_whole(engine, &wanted, drops, reserve),
            Err(error) => Some(Err(error)),
        };
        self.wait_or_test(timeout, wanted.interest(), check)
    }

    fn wait_or_test<T>(
        &self,
        timeout: Option<Duration>,
        interest: Interest,
        mut check: impl FnMut(&mut Engine) -> Option<Result<T>>,
    ) -> Result<T> {
        match timeout {
            Some(Duration::ZERO) => (self.0).test(|it| check(it).unwrap_or(Err(Error::Timeout))),
            _ => self.0.wait(deadline(timeout), interest, check),
        }
    }

    /// Starts a collective call on the caller's memory. The worker has `kept` until it has ended.
    pub fn start_untyped(
        &self,
        nothing: Foreign,
        kept: Option<Box<dyn Send>>,
        mut call: Collective,
    ) -> SharedRequest<Foreign> {
        SharedRequest::start(&self.0, nothing, |engine, _| {
            if let Some(kept) = kept {
                let number = self.0.common.next_number();
                self.0.common.keep(number, Kept::Buffer(kept, None));
                call = call.releasing(Cookie::Thread.with(number));
            }
            (engine.collective(self.0.context, call, Form::Nonblocking)).map(Some)
        })
    }
}
