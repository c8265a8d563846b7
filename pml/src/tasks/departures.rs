//! Awaiting the next member of a communicator that dies or leaves.

use std::fmt;
use std::future::poll_fn;
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use futures_core::{FusedStream, Stream};

use super::polling::Wait;
use super::share::SharedWaiter;
use super::waiter::Waiter;
use crate::engine::Engine;
use crate::engine::matching::Members;
use crate::engine::wait::Interest;
use crate::{Communicator, Departure, Error, Result, SharedCommunicator};

/// A member that is gone.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Departed {
    /// Its rank in the communicator.
    pub rank: u32,
    /// How it left, for code to match on.
    pub departure: Departure,
    /// The same, for people.
    pub cause: String,
}

/// A stream of departures, on either kind of communicator.
struct Watch<W> {
    wait: W,
    members: Members,
    /// How many of the job's departures have been looked at.
    seen: usize,
    /// How many other members have yet to be reported.
    left: u32,
}

/// Connects to the other members, since a network reports the death only of a connected peer.
pub(super) fn watch(engine: &mut Engine, members: &Members) -> Result<()> {
    let own = engine.rank();
    if engine.is_closing() {
        return Err(Error::Closed);
    }
    for peer in members.iter().filter(|&peer| peer != own) {
        engine.watch(peer)?;
    }
    Ok(())
}

impl<W: Wait> Watch<W> {
    fn new(engine: &mut Engine, wait: W, members: &Members) -> Result<Self> {
        watch(engine, members)?;
        Ok(Self {
            wait,
            members: members.clone(),
            seen: 0,
            left: members.size() - 1,
        })
    }

    fn poll_next(&mut self, task: &Context<'_>) -> Poll<Option<Departed>> {
        while self.left != 0 {
            let seen = self.seen;
            let check = |engine: &mut Engine| match engine.departure(seen) {
                Some((peer, _)) if peer == engine.rank() => Some(Ok(None)),
                Some((peer, why)) => {
                    Some(Ok(self.members.rank_of(peer).map(|it| (it, why.clone()))))
                }
                None => engine.is_closing().then_some(Err(Error::Closed)),
            };
            let Ok(found) = ready!(self.wait.poll(Interest::Departure(seen), task, check)) else {
                break;
            };
            self.seen += 1;
            if let Some((rank, why)) = found {
                self.left -= 1;
                return Poll::Ready(Some(describe(rank, why)));
            }
        }
        self.left = 0;
        Poll::Ready(None)
    }
}

pub(super) fn describe(rank: u32, why: Error) -> Departed {
    let (departure, cause) = match why {
        Error::PeerGone {
            departure, cause, ..
        } => (departure, cause),
        why => (Departure::Lost, why.to_string()),
    };
    Departed {
        rank,
        departure,
        cause,
    }
}

/// The other members of a communicator, each once, as they die or leave. It begins with those that
/// are gone already, and ends after the last or when the worker closes. A wait for its next item may
/// be dropped at any time. [`Communicator::departures`] gives one.
///
/// What a member sent before it left may still be waiting to be received.
#[must_use = "a stream does nothing until it is polled"]
pub struct Departures(Watch<Waiter>);

/// As [`Departures`], for any thread.
#[must_use = "a stream does nothing until it is polled"]
pub struct SharedDepartures(Watch<SharedWaiter>);

macro_rules! streams {
    ($($stream:ident),+) => {$(
        impl $stream {
            /// The next member to be gone, or `None` if the stream has ended.
            pub async fn next(&mut self) -> Option<Departed> {
                poll_fn(|task| self.0.poll_next(task)).await
            }
        }

        impl Stream for $stream {
            type Item = Departed;

            fn poll_next(self: Pin<&mut Self>, task: &mut Context<'_>) -> Poll<Option<Departed>> {
                self.get_mut().0.poll_next(task)
            }
        }

        impl FusedStream for $stream {
            fn is_terminated(&self) -> bool {
                self.0.left == 0
            }
        }

        impl fmt::Debug for $stream {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.debug_struct(stringify!($stream))
                    .field("left", &self.0.left)
                    .finish()
            }
        }
    )+};
}

streams!(Departures, SharedDepartures);

impl Communicator {
    /// Watches the other members. That connects to each of them, so in a large job a supervisor
    /// should watch a communicator of only its own workers.
    pub fn departures(&self) -> Result<Departures> {
        let wait = Waiter::new(self);
        Watch::new(&mut self.local().engine(), wait, self.members()).map(Departures)
    }
}

impl SharedCommunicator {
    /// As [`Communicator::departures`].
    pub fn departures(&self) -> Result<SharedDepartures> {
        let wait = SharedWaiter::new(&self.0);
        Watch::new(&mut self.0.engine(), wait, &self.0.members).map(SharedDepartures)
    }
}
