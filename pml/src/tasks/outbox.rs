//! Sending to one rank with many messages in flight, and a bound on their bytes.

use std::collections::VecDeque;
use std::fmt;
use std::future::poll_fn;
use std::pin::Pin;
use std::task::{Context, Poll, ready};
use std::time::{Duration, Instant};

use super::fronts::Pending;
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
    /// The oldest send, if it has ended or the sends hold over `most` bytes.
    fn due(&mut self, most: usize) -> Option<&mut SharedRequest<B>> {
        let (oldest, _) = self.sends.front_mut()?;
        (self.bytes > most || !oldest.is_active()).then_some(oldest)
    }

    fn free_oldest(&mut self) {
        self.bytes -= self.sends.pop_front().map_or(0, |(_, bytes)| bytes);
    }

    /// Frees the sends that have ended, and waits for the oldest while they hold over `most` bytes.
    fn poll_down_to(&mut self, most: usize, task: &mut Context<'_>) -> Poll<Result<()>> {
        while let Some(oldest) = self.due(most) {
            let outcome = ready!(Pin::new(oldest).poll(task));
            self.free_oldest();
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

/// The blocking forms, for the C library.
#[doc(hidden)]
impl Outbox<Vec<u8>> {
    fn wait_down_to(&mut self, most: usize, timeout: Option<Duration>) -> Result<()> {
        let timeout = timeout.map(|timeout| (timeout, Instant::now()));
        while let Some(oldest) = self.due(most) {
            if oldest.is_active() {
                let left = timeout.map(|(timeout, start)| timeout.saturating_sub(start.elapsed()));
                Pending::wait(&[Pending::from(&*oldest)], 1, left)?;
            }
            let outcome = oldest.wait();
            self.free_oldest();
            outcome?;
        }
        Ok(())
    }

    /// As [`send`](Self::send), of a copy that is made once there is room.
    pub fn send_copy(
        &mut self,
        data: &[u8],
        tag: impl SendTag,
        timeout: Option<Duration>,
    ) -> Result<()> {
        tag.tag()?;
        self.wait_down_to(self.capacity, timeout)?;
        let mut copy = Vec::new();
        (copy.try_reserve_exact(data.len())).map_err(crate::Error::no_memory)?;
        copy.extend_from_slice(data);
        self.start(copy, tag);
        Ok(())
    }

    /// As [`flush`](Self::flush).
    pub fn flush_within(&mut self, timeout: Option<Duration>) -> Result<()> {
        self.wait_down_to(0, timeout)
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
