//! A communicator for any thread.

use std::fmt;
use std::future::poll_fn;
use std::sync::Arc;
use std::task::Poll;

use taglane_tag::Tag;

use super::shared_request::{Enlisted, Share, SharedRequest};
use crate::engine::Engine;
use crate::engine::wait::Interest;
use crate::{
    Communicator, Error, Failure, Mode, OwnedData, RecvData, RecvTag, Result, SendData, SendTag,
    Source, Status, Worker,
};

/// A communicator that any thread may use. [`Communicator::share`] and
/// [`ProgressThread`](crate::ProgressThread) give one.
///
/// Each call takes the worker's lock, and a thread that waits makes progress for all. Once the
/// worker is closed, calls fail with [`Error::Closed`]. The worker's own thread wakes the futures of
/// all others, so a call that would block it is [`Error::Invalid`].
///
/// ```
/// let worker = taglane::Worker::from_env()?;
/// let world = worker.world().share()?;
/// let thread = std::thread::spawn(move || -> taglane::Result<Vec<u8>> {
///     world.send(vec![1u8, 2, 3], 0, 7)?;
///     Ok(world.recv(vec![0u8; 3], 0, 7)?.0)
/// });
/// worker.serve();
/// assert_eq!(thread.join().unwrap()?, [1, 2, 3]);
/// # Ok::<(), taglane::Error>(())
/// ```
#[derive(Clone)]
pub struct SharedCommunicator(pub(super) Arc<Share>);

impl Communicator {
    /// A handle to this communicator for other threads. Their futures are woken while this thread
    /// waits, tests, or is in [`Worker::progress`] or [`Worker::serve`]. From now on every call on
    /// this worker takes a lock.
    pub fn share(&self) -> Result<SharedCommunicator> {
        Ok(SharedCommunicator(Arc::new(Share::new(self)?)))
    }
}

impl Worker {
    /// Makes progress for other threads, and sleeps when there is none to make, until every
    /// [`SharedCommunicator`] and [`SharedRequest`] of this worker has been dropped.
    pub fn serve(&self) {
        let local = self.world().local();
        let check = |_: &mut Engine| (!local.has_shares()).then_some(());
        if local.has_shares() {
            // The wait has no deadline, and so no error.
            let _ = local.wait_among_threads(None, Interest::Completions, check);
        }
    }
}

#[allow(unsafe_code)]
impl SharedCommunicator {
    /// This rank's number in the communicator.
    pub fn rank(&self) -> u32 {
        self.0.rank
    }

    /// How many ranks it has.
    pub fn size(&self) -> u32 {
        self.0.size
    }

    /// Starts a send. Any error, also in an argument, is the request's outcome.
    pub fn isend<B: SendData + OwnedData + Send>(
        &self,
        data: B,
        to: u32,
        tag: impl SendTag,
    ) -> SharedRequest<B> {
        self.isend_in(Mode::Standard, data, to, tag)
    }

    /// As [`isend`](Self::isend), in a chosen mode.
    pub fn isend_in<B: SendData + OwnedData + Send>(
        &self,
        mode: Mode,
        data: B,
        to: u32,
        tag: impl SendTag,
    ) -> SharedRequest<B> {
        SharedRequest::start(&self.0, data, |engine, data| {
            // SAFETY: the request owns the data, and gives nobody access while it is active.
            let buffer = unsafe { data.memory().buffer() }?;
            engine.send(self.0.context, to, tag.tag()?, &buffer, mode)
        })
    }

    /// Starts a receive. Any error, also in an argument, is the request's outcome.
    pub fn irecv<B: RecvData + OwnedData + Send>(
        &self,
        buffer: B,
        from: impl Source,
        tag: impl RecvTag,
    ) -> SharedRequest<B> {
        SharedRequest::start(&self.0, buffer, |engine, buffer| {
            // SAFETY: the request owns the buffer, and gives nobody access while it is active.
            let (buffer, tag) = (unsafe { buffer.memory_mut().buffer() }?, tag.filter()?);
            Ok(Some(engine.irecv(
                self.0.context,
                from.source(),
                tag,
                buffer,
            )?))
        })
    }

    /// Sends `data`, and gives it back when it may be reused.
    pub fn send<B: SendData + OwnedData + Send>(
        &self,
        data: B,
        to: u32,
        tag: impl SendTag,
    ) -> Result<B, Failure<Option<B>>> {
        let sent = self.isend(self.may_block(data)?, to, tag).finish();
        sent.map(|(data, _)| data)
    }

    /// Receives a message into the start of `buffer`.
    pub fn recv<B: RecvData + OwnedData + Send>(
        &self,
        buffer: B,
        from: impl Source,
        tag: impl RecvTag,
    ) -> Result<(B, Status), Failure<Option<B>>> {
        self.irecv(self.may_block(buffer)?, from, tag).finish()
    }

    fn may_block<B>(&self, buffer: B) -> Result<B, Failure<Option<B>>> {
        match self.0.may_block() {
            Ok(()) => Ok(buffer),
            Err(error) => Err(Failure::new(error, Some(buffer))),
        }
    }

    /// Waits for a message that a receive with this source and tag would take, and leaves it.
    /// Another thread may receive it first.
    pub fn probe(&self, from: impl Source, tag: impl RecvTag) -> Result<Status> {
        let (context, from, tag) = (self.0.context, from.source(), tag.filter()?);
        let peek = |engine: &mut Engine| self.peek(engine, from, tag).transpose();
        (self.0).wait(None, Interest::Probe(context, from, tag), peek)
    }

    /// As [`probe`](Self::probe), but makes progress once instead of waiting.
    pub fn iprobe(&self, from: impl Source, tag: impl RecvTag) -> Result<Option<Status>> {
        self.peek(
            &mut self.0.after(Engine::progress),
            from.source(),
            tag.filter()?,
        )
    }

    fn peek(
        &self,
        engine: &mut Engine,
        from: Option<u32>,
        tag: Option<Tag>,
    ) -> Result<Option<Status>> {
        self.0.may_call()?;
        match engine.is_closing() {
            true => Err(Error::Closed),
            false => engine.peek(self.0.context, from, tag),
        }
    }

    /// As [`probe`](Self::probe), as a future.
    pub async fn probe_async(&self, from: impl Source, tag: impl RecvTag) -> Result<Status> {
        let probe = Interest::Probe(self.0.context, from.source(), tag.filter()?);
        let mut enlisted = Enlisted::new(&self.0);
        let poll = |task: &mut std::task::Context<'_>| match self.iprobe(from, tag).transpose() {
            Some(found) => Poll::Ready(found),
            None => enlisted.wake_at(probe, task),
        };
        poll_fn(poll).await
    }
}

impl fmt::Debug for SharedCommunicator {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("SharedCommunicator")
            .field("rank", &self.rank())
            .field("size", &self.size())
            .finish()
    }
}
