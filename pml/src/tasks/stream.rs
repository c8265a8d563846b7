//! Awaiting messages of unknown length, one at a time or as a stream.

use std::fmt;
use std::future::poll_fn;
use std::marker::PhantomData;
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use bytemuck::Pod;
use futures_core::{FusedStream, Stream};

use super::polling::Wait;
use super::share::SharedWaiter;
use super::waiter::Waiter;
use crate::engine::Engine;
use crate::messages::whole::Wanted;
use crate::{Communicator, Error, RecvTag, Result, SharedCommunicator, Source, Status};

async fn receive<T: Pod>(mut wait: impl Wait, wanted: Wanted) -> Result<(Vec<T>, Status)> {
    poll_fn(|task| wait.poll(wanted.interest(), task, |engine| wanted.check(engine))).await
}

/// A stream of messages, on either kind of communicator.
struct Receiver<W> {
    wait: W,
    /// `None` once the stream has ended.
    wanted: Option<Result<Wanted>>,
    /// The arrival number of the last message that was reported as unfit.
    refused: Option<u64>,
}

type Item<T> = Result<(Vec<T>, Status)>;

impl<W: Wait> Receiver<W> {
    fn new(wait: W, wanted: Result<Wanted>) -> Self {
        Self {
            wait,
            wanted: Some(wanted).filter(|it| !it.as_ref().is_ok_and(Wanted::is_from_nobody)),
            refused: None,
        }
    }

    #[inline]
    fn poll_next<T: Pod>(&mut self, task: &Context<'_>) -> Poll<Option<Item<T>>> {
        let Some(Ok(wanted)) = self.wanted else {
            return Poll::Ready(self.wanted.take().and_then(Result::err).map(Err));
        };
        let check = |engine: &mut Engine| next(engine, &wanted, &mut self.refused).transpose();
        Poll::Ready(
            match ready!(self.wait.poll(wanted.interest(), task, check)) {
                Ok(item) => Some(item),
                Err(error @ Error::Exhausted(_)) => Some(Err(error)),
                Err(error) => {
                    self.wanted = None;
                    (error != Error::Closed && !error.is_orderly_close()).then_some(Err(error))
                }
            },
        )
    }
}

/// The next item. The outer error is the stream's, and the inner one a single message's.
#[inline]
fn next<T: Pod>(
    engine: &mut Engine,
    wanted: &Wanted,
    refused: &mut Option<u64>,
) -> Result<Option<Item<T>>> {
    while let Some(found) = wanted.find::<T>(engine)? {
        match wanted.admit::<T>(found.status()) {
            Ok(()) => return Ok(Some(wanted.take(engine, found))),
            Err(error) if refused.replace(found.order) != Some(found.order) => {
                return Ok(Some(Err(error)));
            }
            Err(_) => wanted.discard(engine, found)?,
        }
    }
    Ok(None)
}

/// The messages that a source and a tag select, each in a new vector. [`Communicator::messages`]
/// gives one.
///
/// A message is taken only in the poll that returns it, so the stream, or a wait for its next item,
/// may be dropped at any time.
///
/// An error that concerns one message does not end the stream. A message that is
/// [too long](Error::TooLong), or no whole number of elements, stays in its queue until the stream
/// is polled again, which drops it. The stream ends when the worker closes or no sender is left,
/// with a last error if one of them did not close in good order. A long message whose sender died
/// before it was fetched is an item of [`Error::PeerGone`].
#[must_use = "a stream does nothing until it is polled"]
pub struct Messages<T>(Receiver<Waiter>, PhantomData<fn() -> T>);

/// As [`Messages`], for any thread. Several may draw on the same messages, and each message goes to
/// one of them.
#[must_use = "a stream does nothing until it is polled"]
pub struct SharedMessages<T>(Receiver<SharedWaiter>, PhantomData<fn() -> T>);

macro_rules! streams {
    ($($stream:ident),+) => {$(
        impl<T: Pod> $stream<T> {
            /// The next message and its status, or `None` if the stream has ended.
            pub async fn next(&mut self) -> Option<Result<(Vec<T>, Status)>> {
                poll_fn(|task| self.0.poll_next(task)).await
            }
        }

        impl<T: Pod> Stream for $stream<T> {
            type Item = Result<(Vec<T>, Status)>;

            fn poll_next(self: Pin<&mut Self>, task: &mut Context<'_>) -> Poll<Option<Self::Item>> {
                self.get_mut().0.poll_next(task)
            }
        }

        impl<T: Pod> FusedStream for $stream<T> {
            fn is_terminated(&self) -> bool {
                self.0.wanted.is_none()
            }
        }

        impl<T> fmt::Debug for $stream<T> {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.debug_struct(stringify!($stream))
                    .field("has_ended", &self.0.wanted.is_none())
                    .finish()
            }
        }
    )+};
}

streams!(Messages, SharedMessages);

impl Communicator {
    /// As [`recv_vec`](Self::recv_vec), as a future. It takes a message only in the poll that returns
    /// it, so dropping it loses nothing and changes no order.
    ///
    /// ```
    /// # let worker = taglane::Worker::from_env()?;
    /// # let world = worker.world();
    /// # let runtime = tokio::runtime::Builder::new_current_thread().build().unwrap();
    /// # runtime.block_on(async {
    /// world.isend("of any length", 0, 7)?.await?;
    /// let (bytes, status) = world.recv_vec_async::<u8>(taglane::Any, 7, 1 << 20).await?;
    /// assert_eq!((&bytes[..], status.source()), (&b"of any length"[..], 0));
    /// # Ok::<(), taglane::Error>(())
    /// # })?;
    /// # Ok::<(), taglane::Error>(())
    /// ```
    pub async fn recv_vec_async<T: Pod>(
        &self,
        from: impl Source,
        tag: impl RecvTag,
        limit: usize,
    ) -> Result<(Vec<T>, Status)> {
        let wanted = Wanted::new(self.context(), from, tag, limit)?;
        receive(Waiter::new(self), wanted).await
    }

    /// A stream of the messages with this source and tag, of up to `limit` bytes each.
    pub fn messages<T: Pod>(
        &self,
        from: impl Source,
        tag: impl RecvTag,
        limit: usize,
    ) -> Messages<T> {
        let wanted = Wanted::new(self.context(), from, tag, limit);
        Messages(Receiver::new(Waiter::new(self), wanted), PhantomData)
    }
}

impl SharedCommunicator {
    /// As [`Communicator::recv_vec`].
    pub fn recv_vec<T: Pod>(
        &self,
        from: impl Source,
        tag: impl RecvTag,
        limit: usize,
    ) -> Result<(Vec<T>, Status)> {
        let wanted = Wanted::new(self.0.context, from, tag, limit)?;
        (self.0).wait_while_open(wanted.interest(), |engine| wanted.check(engine))
    }

    /// As [`Communicator::recv_vec_async`].
    pub async fn recv_vec_async<T: Pod>(
        &self,
        from: impl Source,
        tag: impl RecvTag,
        limit: usize,
    ) -> Result<(Vec<T>, Status)> {
        let wanted = Wanted::new(self.0.context, from, tag, limit)?;
        receive(SharedWaiter::new(&self.0), wanted).await
    }

    /// As [`Communicator::messages`].
    pub fn messages<T: Pod>(
        &self,
        from: impl Source,
        tag: impl RecvTag,
        limit: usize,
    ) -> SharedMessages<T> {
        let wanted = Wanted::new(self.0.context, from, tag, limit);
        SharedMessages(
            Receiver::new(SharedWaiter::new(&self.0), wanted),
            PhantomData,
        )
    }
}
