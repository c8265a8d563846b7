//! Receiving a message of unknown length into a new vector, in one step.
#![allow(unsafe_code)]

use bytemuck::Pod;
use taglane_request::{Buffer, NULL_RANK};
use taglane_tag::{Context, Tag};

use crate::buffers::data::sealed::RecvData;
use crate::engine::wait::Interest;
use crate::engine::{Candidate, Engine, pool};
use crate::{Communicator, Error, RecvTag, Result, Source, Status};

fn count_of<T>(status: Status) -> Result<usize> {
    status.count::<T>().ok_or_else(|| {
        let (len, size) = (status.len(), size_of::<T>());
        Error::Invalid(format!(
            "a message of {len} bytes is no whole number of {size}-byte elements"
        ))
    })
}

/// A vector that a message fills exactly.
#[inline]
pub(crate) fn vector_for<T: Pod>(status: Status) -> Result<Vec<T>> {
    pool::zeroed(count_of::<T>(status)?)
}

/// The messages that a receive takes, and the most bytes that it allocates for one.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Wanted {
    context: Context,
    from: Option<u32>,
    tag: Option<Tag>,
    limit: usize,
}

impl Wanted {
    pub fn new(
        context: Context,
        from: impl Source,
        tag: impl RecvTag,
        limit: usize,
    ) -> Result<Self> {
        Ok(Self {
            context,
            from: from.source(),
            tag: tag.filter()?,
            limit,
        })
    }

    pub fn interest(&self) -> Interest {
        Interest::Whole(self.context, self.from, self.tag)
    }

    pub fn is_from_nobody(&self) -> bool {
        self.from == Some(NULL_RANK)
    }

    /// A message that can be taken or refused now.
    #[inline]
    pub fn find<T>(&self, engine: &mut Engine) -> Result<Option<Candidate>> {
        let fits = |len: usize| len <= self.limit && len.checked_rem(size_of::<T>()) == Some(0);
        engine.find_whole((self.context, self.from, self.tag), fits)
    }

    /// Why a message cannot be taken, if it cannot.
    #[inline]
    pub fn admit<T>(&self, status: Status) -> Result<()> {
        let limit = self.limit;
        match status.len() <= limit {
            true => count_of::<T>(status).map(drop),
            false => Err(Error::TooLong { status, limit }),
        }
    }

    /// Takes a message that has just been found and admitted.
    #[inline]
    pub fn take<T: Pod>(&self, engine: &mut Engine, found: Candidate) -> Result<(Vec<T>, Status)> {
        let status = found.status();
        if size_of::<T>() == 1
            && let Some(bytes) = engine.take_fetched(found)
        {
            return Ok((bytemuck::allocation::cast_vec(bytes), status));
        }
        let mut vector = vector_for::<T>(status)?;
        // SAFETY: the vector is not touched until its receive has ended, or else is leaked.
        let buffer = unsafe { vector.memory_mut().buffer() }?;
        match self.receive(engine, status, buffer) {
            Err(Error::Active) => {
                std::mem::forget(vector);
                Err(Error::Active)
            }
            outcome => outcome.map(|status| (vector, status)),
        }
    }

    /// Drops a message that has just been found. Its sender completes as usual.
    pub fn discard(&self, engine: &mut Engine, found: Candidate) -> Result<()> {
        match self.receive(engine, found.status(), Buffer::EMPTY) {
            Ok(_) | Err(Error::Truncated { .. } | Error::PeerGone { .. }) => Ok(()),
            Err(error) => Err(error),
        }
    }

    /// Runs a receive that is expected to end as it starts.
    #[inline]
    fn receive(&self, engine: &mut Engine, status: Status, buffer: Buffer) -> Result<Status> {
        if let Some(status) = engine.try_take(self.context, status.source(), self.tag, &buffer) {
            return Ok(status);
        }
        let id = engine.irecv(self.context, Some(status.source()), self.tag, buffer)?;
        let outcome = engine.outcome(id);
        engine.free(id);
        outcome
    }

    /// Takes a message, if one is all here.
    #[inline]
    pub fn check<T: Pod>(&self, engine: &mut Engine) -> Option<Result<(Vec<T>, Status)>> {
        if self.is_from_nobody() {
            return Some(Ok((Vec::new(), Status::EMPTY)));
        }
        let found = self.find::<T>(engine).transpose()?;
        Some(found.and_then(|found| {
            self.admit::<T>(found.status())?;
            self.take(engine, found)
        }))
    }
}

impl Communicator {
    /// Receives a message of up to `limit` bytes into a new vector of just its length.
    ///
    /// A longer one is [`Error::TooLong`], and one that is no whole number of elements is
    /// [`Error::Invalid`]. Either stays in its queue, for another receive.
    pub fn recv_vec<T: Pod>(
        &self,
        from: impl Source,
        tag: impl RecvTag,
        limit: usize,
    ) -> Result<(Vec<T>, Status)> {
        let wanted = Wanted::new(self.context(), from, tag, limit)?;
        self.local().wait_for(None, |engine| wanted.check(engine))?
    }

    /// Lets receives and probes from [`Any`](crate::Any) source go on waiting when every other
    /// member is gone, for a program that also sends to its own rank. It holds for the
    /// communicator's clones and shared handles too.
    pub fn keep_inbox_open(&self) {
        self.local().engine().keep_open(self.context());
    }
}
