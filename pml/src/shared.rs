//! Many threads on one worker.
//!
//! Threads never touch the engine. They put jobs in one queue, and the worker's own thread takes
//! them in order, so each thread's calls keep their order and none can starve another.

mod desk;
mod request;
mod thread;

use std::fmt;
use std::sync::Arc;

use crate::{
    Communicator, Failure, Mode, OwnedData, RecvData, RecvTag, Result, SendData, SendTag, Source,
    Status, Worker,
};

pub(crate) use desk::Desk;
use desk::{Job, Mailbox};
use request::Action;
pub use request::SharedRequest;
pub use thread::ProgressThread;

/// A communicator that any thread may use. [`Communicator::share`] and [`ProgressThread`] give one.
///
/// Its calls are carried out by the worker's thread, in the order in which they were made. Once
/// the worker is closed they fail with [`Error::Closed`](crate::Error::Closed). A call that would
/// block the worker's own thread is [`Error::Invalid`](crate::Error::Invalid).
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
pub struct SharedCommunicator(Arc<Share>);

struct Share {
    mailbox: Arc<Mailbox>,
    /// Its number at the worker's desk.
    number: u64,
    rank: u32,
    size: u32,
}

impl Drop for Share {
    fn drop(&mut self) {
        self.mailbox.post(Job::Unshare(self.number));
    }
}

impl Communicator {
    /// A handle to this communicator for other threads. Their calls are carried out while this
    /// thread waits, tests, or is in [`Worker::progress`] or [`Worker::serve`].
    pub fn share(&self) -> Result<SharedCommunicator> {
        let (mailbox, number) = Desk::of(self.shared())?.share(self)?;
        Ok(SharedCommunicator(Arc::new(Share {
            mailbox,
            number,
            rank: self.rank(),
            size: self.size(),
        })))
    }
}

impl Worker {
    /// Carries out other threads' calls, and sleeps when there are none, until every
    /// [`SharedCommunicator`] and [`SharedRequest`] of this worker has been dropped.
    pub fn serve(&self) {
        let shared = self.world().shared();
        if let Some(desk) = shared.desk.get() {
            // The wait has no deadline, and so no error.
            let _ = shared.wait_for(None, |_| desk.is_unused().then_some(()));
        }
    }
}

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
        let action = tag.tag().map(|tag| Action::Send(mode, to, tag));
        SharedRequest::start(self, data, |data| data.memory(), action)
    }

    /// Starts a receive. Any error, also in an argument, is the request's outcome.
    pub fn irecv<B: RecvData + OwnedData + Send>(
        &self,
        buffer: B,
        from: impl Source,
        tag: impl RecvTag,
    ) -> SharedRequest<B> {
        let action = tag.filter().map(|tag| Action::Receive(from.source(), tag));
        SharedRequest::start(self, buffer, B::memory_mut, action)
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
        match self.0.mailbox.may_block() {
            Ok(()) => Ok(buffer),
            Err(error) => Err(Failure {
                error,
                buffer: Some(buffer),
            }),
        }
    }

    /// Waits for a message that a receive with this source and tag would take, and leaves it.
    /// Another thread may receive it first.
    pub fn probe(&self, from: impl Source, tag: impl RecvTag) -> Result<Status> {
        self.start_probe(from, tag, true).wait()
    }

    /// As [`probe`](Self::probe), but waits only for the worker's thread to look once.
    pub fn iprobe(&self, from: impl Source, tag: impl RecvTag) -> Result<Option<Status>> {
        let status = self.start_probe(from, tag, false).wait()?;
        Ok(Some(status).filter(|status| !status.is_cancelled()))
    }

    /// As [`probe`](Self::probe), as a future.
    pub async fn probe_async(&self, from: impl Source, tag: impl RecvTag) -> Result<Status> {
        Ok(self.start_probe(from, tag, true).await?.1)
    }

    fn start_probe(
        &self,
        from: impl Source,
        tag: impl RecvTag,
        waits: bool,
    ) -> SharedRequest<Vec<u8>> {
        use crate::data::sealed::RecvData;
        let action = (tag.filter()).map(|tag| Action::Probe(from.source(), tag, waits));
        SharedRequest::start(self, Vec::new(), Vec::memory_mut, action)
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
