//! Sending to one rank with many messages in flight, and a bound on their bytes.

use std::collections::VecDeque;
use std::fmt;
use std::future::poll_fn;
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use crate::worker::SEND_COST;
use crate::{OwnedData, Result, SendData, SendTag, SharedCommunicator, SharedRequest};

/// Sends to one rank without awaiting each send, and slows its task down when the receiver falls
/// behind. [`SharedCommunicator::outbox`] gives one.
///
/// ```
/// # let progress = taglane::ProgressThread::spawn(taglane::Worker::from_env)?;
/// # let world = progress.world();
/// # let runtime = tokio::runtime::Builder::new_current_thread().build().unwrap();
/// # runtime.block_on(async {
/// let mut outbox = world.outbox(0, 1 << 20);
/// for number in 0..100u32 {
///     outbox.send(vec![number], 7).await?;
/// }
/// outbox.flush().await
/// # })?;
/// # Ok::<(), taglane::Error>(())
/// ```
///
/// The error of a send is given by a later call. If the outbox is dropped, its sends are still
/// delivered.
pub struct Outbox<B> {
    communicator: SharedCommunicator,
    to: u32,
    capacity: usize,
    /// Oldest first, each with the bytes that it counts for.
    sends: VecDeque<(SharedRequest<B>, usize)>,
    bytes: usize,
}

impl SharedCommunicator {
    /// An outbox for rank `to`, which takes no further message while its unfinished sends hold over
    /// `capacity` bytes. Each counts for its buffer's length and 512 more.
    pub fn outbox<B: SendData + OwnedData + Send>(&self, to: u32, capacity: usize) -> Outbox<B> {
        Outbox {
            communicator: self.clone(),
            to,
            capacity,
            sends: VecDeque::new(),
            bytes: 0,
        }
    }
}

impl<B: SendData + OwnedData + Send> Outbox<B> {
    /// Frees the sends that have ended, and waits for the oldest while they hold over `most` bytes.
    fn poll_down_to(&mut self, most: usize, task: &mut Context<'_>) -> Poll<Result<()>> {
        while let Some((oldest, bytes)) = self.sends.front_mut()
            && (self.bytes > most || !oldest.is_active())
        {
            let outcome = ready!(Pin::new(oldest).poll(task));
            self.bytes -= *bytes;
            self.sends.pop_front();
            outcome?;
        }
        Poll::Ready(Ok(()))
    }

    /// Waits until there is room for a message. It may be dropped at any time.
    pub async fn ready(&mut self) -> Result<()> {
        poll_fn(|task| self.poll_down_to(self.capacity, task)).await
    }

    /// Starts a send, whether or not there is room. After [`ready`](Self::ready) in a `select!`, it
    /// keeps the message out of the branch that may lose.
    pub fn start(&mut self, data: B, tag: impl SendTag) {
        let bytes = data.memory().extent + SEND_COST;
        let mut send = self.communicator.isend(data, self.to, tag);
        send.never_block();
        self.sends.push_back((send, bytes));
        self.bytes += bytes;
    }

    /// Waits for room, and starts a send. After an error, or if the future is dropped, `data` has
    /// not been sent.
    pub async fn send(&mut self, data: B, tag: impl SendTag) -> Result<()> {
        self.ready().await.map(|()| self.start(data, tag))
    }

    /// Waits until every send has completed, or gives the error of the next one that failed.
    pub async fn flush(&mut self) -> Result<()> {
        poll_fn(|task| self.poll_down_to(0, task)).await
    }
}

impl<B> fmt::Debug for Outbox<B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Outbox")
            .field("to", &self.to)
            .field("sends", &self.sends.len())
            .field("bytes", &self.bytes)
            .finish()
    }
}
