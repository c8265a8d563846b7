//! A communicator for any thread.

use std::fmt;
use std::sync::Arc;

use super::share::Share;
use super::shared_request::SharedRequest;
use crate::engine::Engine;
use crate::engine::wait::Interest;
use crate::worker::Load;
use crate::{
    Communicator, Failure, Mode, OwnedData, RecvData, RecvTag, Result, SendData, SendTag, Source,
    Status, Worker,
};

/// A communicator that any thread may use. [`Communicator::share`] and
/// [`ProgressThread`](crate::ProgressThread) give one.
///
/// Each call takes the worker's lock, and a thread that waits makes progress for all. Once the
/// worker is closed, calls fail with [`Error::Closed`](crate::Error::Closed). The worker's own
/// thread wakes the futures of all others, so a call that would block it is
/// [`Error::Invalid`](crate::Error::Invalid).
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
pub struct SharedCommunicator(pub(crate) Arc<Share>);

impl Communicator {
    /// A handle to this communicator for other threads. Their futures are woken while this thread
    /// waits, tests, or is in [`Worker::progress`] or [`Worker::serve`]. From now on every call on
    /// this worker takes a lock.
    pub fn share(&self) -> Result<SharedCommunicator> {
        let share = Share::new(self, Box::new(self.clone()))?;
        Ok(SharedCommunicator(Arc::new(share)))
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
        self.0.members.size()
    }

    /// Starts a send. Any error, also in an argument, is the request's outcome.
    ///
    /// It never blocks. Await the request, or send through an [`Outbox`](crate::Outbox). While the
    /// sends to `to` that were dropped unfinished hold over 64 MiB, dropping a further one that was
    /// never polled blocks its thread to let them leave.
    #[inline]
    pub fn isend<B: SendData + OwnedData + Send>(
        &self,
        data: B,
        to: u32,
        tag: impl SendTag,
    ) -> SharedRequest<B> {
        self.isend_in(Mode::Standard, data, to, tag)
    }

    /// As [`isend`](Self::isend), in a chosen mode.
    #[inline]
    pub fn isend_in<B: SendData + OwnedData + Send>(
        &self,
        mode: Mode,
        data: B,
        to: u32,
        tag: impl SendTag,
    ) -> SharedRequest<B> {
        SharedRequest::start_bounded(&self.0, data, |engine, data| {
            // SAFETY: the request owns the data, and gives nobody access while it is active.
            let buffer = unsafe { data.memory().buffer() }?;
            let id = engine.send(self.0.context, to, tag.tag()?, &buffer, mode)?;
            // Only the null rank is no member, and a send to it is never unfinished.
            let peer = || self.0.members.get(to).unwrap_or(to);
            Ok(id.map(|id| (id, Load::of_send(peer(), buffer.len()))))
        })
    }

    /// Starts a receive. Any error, also in an argument, is the request's outcome.
    pub fn irecv<B: RecvData + OwnedData + Send>(
        &self,
        buffer: B,
        from: impl Source,
        tag: impl RecvTag,
    ) -> SharedRequest<B> {
        SharedRequest::start_receive(&self.0, buffer, |engine, buffer| {
            // SAFETY: the request owns the buffer, and gives nobody access while it is active.
            let (buffer, tag) = (unsafe { buffer.memory_mut().buffer() }?, tag.filter()?);
            Ok(Some(engine.irecv_requeueable(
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
        // Nobody can drop this receive, so it need not keep a message that is too long for it.
        let start = |engine: &mut Engine, buffer: &mut B| {
            // SAFETY: the request owns the buffer, and gives nobody access while it is active.
            let (buffer, tag) = (unsafe { buffer.memory_mut().buffer() }?, tag.filter()?);
            (engine.irecv(self.0.context, from.source(), tag, buffer)).map(Some)
        };
        SharedRequest::start_receive(&self.0, self.may_block(buffer)?, start).finish()
    }

    fn may_block<B>(&self, buffer: B) -> Result<B, Failure<Option<B>>> {
        match self.0.may_block() {
            Ok(()) => Ok(buffer),
            Err(error) => Err(Failure::new(error, Some(buffer))),
        }
    }

    /// As [`Communicator::keep_inbox_open`].
    pub fn keep_inbox_open(&self) {
        self.0.engine().keep_open(self.0.context);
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
