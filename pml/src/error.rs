//! The one error type of the library.

use std::collections::TryReserveError;
use std::fmt;

use taglane_request::Status;
use taglane_tag::RangeError;
use taglane_transports::Failure as Reason;

use crate::blame;

/// The result of a call into the library.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why a call or a request failed. The worker stays usable after every one of these.
///
/// `Debug` gives the same text as `Display`, since that is what `unwrap` and `main` print.
#[derive(Clone, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// A tag or rank does not fit its field. Nothing was done.
    #[error(transparent)]
    Range(#[from] RangeError),
    /// The communicator has no such rank. Nothing was done.
    #[error("rank {rank} is not in a communicator of {size} ranks")]
    #[non_exhaustive]
    NoSuchRank {
        /// The rank asked for.
        rank: u32,
        /// The communicator's size.
        size: u32,
    },
    /// The message was longer than the buffer, which holds its first bytes. The rest is dropped.
    #[error(
        "a message of {} bytes from rank {} with tag {} does not fit a buffer of {capacity} bytes",
        status.len(), status.source(), status.tag()
    )]
    #[non_exhaustive]
    Truncated {
        /// The message's source, tag and whole length.
        status: Status,
        /// The buffer's length in bytes.
        capacity: usize,
    },
    /// The message is longer than a receive that allocates was allowed to. It is still in its queue.
    #[error(
        "a message of {} bytes from rank {} with tag {} is over the limit of {limit} bytes",
        status.len(), status.source(), status.tag()
    )]
    #[non_exhaustive]
    TooLong {
        /// The message's source, tag and length.
        status: Status,
        /// The limit that the receive was given.
        limit: usize,
    },
    /// The message ended inside an element of the buffer, so the two ends' types differ. The
    /// buffer holds all of its bytes.
    #[error(
        "a message of {} bytes from rank {} with tag {} is no whole number of {element}-byte elements",
        status.len(), status.source(), status.tag()
    )]
    #[non_exhaustive]
    PartialElement {
        /// The message's source, tag and length.
        status: Status,
        /// The size in bytes of the buffer's elements.
        element: usize,
    },
    /// The peer has died, shut down or broken the protocol. Other peers are unaffected.
    #[error("rank {rank} is gone: {}", blame::reported(.cause))]
    #[non_exhaustive]
    PeerGone {
        /// Its rank in the whole job.
        rank: u32,
        /// What happened to it, for people.
        cause: String,
        /// The same, for code to match on.
        departure: Departure,
    },
    /// The peer has closed its end of a lane, halo plan or window, or has freed the communicator
    /// of a collective call. What it sent has been delivered.
    #[error("rank {rank} has closed its end")]
    #[non_exhaustive]
    PeerClosed {
        /// Its rank in the whole job.
        rank: u32,
    },
    /// The two ends of a lane, halo plan or window were described differently, or two members made
    /// different collective calls.
    #[error("rank {rank} disagrees: {what}")]
    #[non_exhaustive]
    Mismatch {
        /// The other end's rank in the whole job.
        rank: u32,
        /// What differs.
        what: String,
    },
    /// A rank has left a window's lock unusable: it panicked while it held the lock exclusively, or
    /// ran out of resources while it held it or waited for it.
    #[error("rank {rank} has abandoned the lock: {cause}")]
    #[non_exhaustive]
    Abandoned {
        /// That rank in the whole job.
        rank: u32,
        /// What happened to it.
        cause: String,
    },
    /// An immediate put or get found resources short. Nothing was done.
    #[error("resources are short for now")]
    Busy,
    /// No transport has a path to the peer.
    #[error("rank {rank} is unreachable: {tried}")]
    #[non_exhaustive]
    Unreachable {
        /// Its rank in the whole job.
        rank: u32,
        /// Each transport and why it would not do.
        tried: String,
    },
    /// The deadline passed. Requests stay active and can be waited for again.
    #[error("the deadline passed")]
    Timeout,
    /// The request is active, so it cannot be started and its buffer cannot be used. Wait for it.
    #[error("the request or halo exchange is still active; wait for it first")]
    Active,
    /// The handle was freed already, or never existed.
    #[error("the handle is stale")]
    Stale,
    /// Some member has all 65,536 contexts in use. Dropping a communicator makes room.
    #[error("all 65536 communicator contexts are in use")]
    NoContext,
    /// Memory, descriptors or registrations ran out. Free some and try again.
    #[error("out of resources: {0}")]
    Exhausted(String),
    /// An argument is wrong. Nothing was done.
    #[error("{0}")]
    Invalid(String),
    /// A setting is wrong.
    #[error(transparent)]
    Settings(#[from] SettingsError),
    /// The ranks could not form a job.
    #[error("cannot join the job: {0}")]
    Bootstrap(String),
    /// A transport could not be opened, or refused an operation.
    #[error("transport {name}: {cause}")]
    #[non_exhaustive]
    Transport {
        /// Its name in `TAGLANE_TRANSPORTS`.
        name: &'static str,
        /// What it said.
        cause: String,
    },
    /// Something that this rank had started never reached its peer, and no other call has said so.
    /// The peer was gone, or did not take it within `TAGLANE_LINGER`.
    #[error("shut down with {count} messages not delivered, some of them to rank {rank}")]
    #[non_exhaustive]
    Undelivered {
        /// How many sends, published slots and puts were not delivered.
        count: usize,
        /// The rank, in the whole job, that one of them was for.
        rank: u32,
    },
    /// The worker has been closed or dropped.
    #[error("the worker is closed")]
    Closed,
}

/// How a rank came to be [gone](Error::PeerGone).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Departure {
    /// It closed or dropped its worker in good order.
    Closed,
    /// A panic dropped its worker.
    Panicked,
    /// Its C program exited with a status other than zero, and had left its worker open.
    Failed,
    /// It closed its worker in one of those three ways, and has not been able to say which. That
    /// happens while it is still closing, and on a network if it left sends undelivered.
    Unknown,
    /// It died, broke the protocol or cannot be reached. On a network, so does a rank that had
    /// closed before this one first connected to it.
    Lost,
}

impl Departure {
    /// The one that has a number on the wire.
    pub(crate) fn from_number(number: u64) -> Self {
        let all = [Self::Closed, Self::Panicked, Self::Failed, Self::Unknown];
        let found = all.into_iter().find(|&it| it as u64 == number);
        found.unwrap_or(Self::Lost)
    }
}

impl fmt::Debug for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

impl Error {
    #[cold]
    pub(crate) fn no_memory(cause: TryReserveError) -> Self {
        Self::Exhausted(cause.to_string())
    }

    fn gone(rank: u32, departure: Departure, cause: impl ToString) -> Self {
        blame::notice();
        Self::PeerGone {
            rank,
            cause: cause.to_string(),
            departure,
        }
    }

    /// The error for a peer that has died or been given up.
    pub(crate) fn lost(rank: u32, cause: impl ToString) -> Self {
        Self::gone(rank, Departure::Lost, cause)
    }

    /// The error for a peer that has closed its worker, and said why.
    pub(crate) fn left(rank: u32, failure: Option<Reason>) -> Self {
        match failure {
            None => Self::gone(rank, Departure::Closed, taglane_transports::Error::Left),
            Some(why @ Reason::Panic) => Self::gone(rank, Departure::Panicked, why),
            Some(why @ Reason::Exit) => Self::gone(rank, Departure::Failed, why),
        }
    }

    /// The same for one that has not said why.
    pub(crate) fn left_unexplained(rank: u32) -> Self {
        Self::gone(rank, Departure::Unknown, taglane_transports::Error::Left)
    }

    /// Whether it says that a peer has closed its worker, for whatever reason.
    pub(crate) fn is_close(&self) -> bool {
        matches!(self, Self::PeerGone { departure, .. } if *departure != Departure::Lost)
    }

    /// Whether it says that a peer has closed its worker in good order.
    pub(crate) fn is_orderly_close(&self) -> bool {
        matches!(self, Self::PeerGone { departure, .. } if *departure == Departure::Closed)
    }

    /// What a transport's error about a peer means to the user. Only a mapped transport tells a
    /// close in good order from any other.
    #[cold]
    pub(crate) fn from_transport(
        (name, is_mapped): (&'static str, bool),
        rank: u32,
        error: taglane_transports::Error,
    ) -> Self {
        use taglane_transports::Error::{Exhausted, Failed, Left, Quit};
        let cause = error.to_string();
        match error {
            Left if is_mapped => Self::left(rank, None),
            Left => Self::left_unexplained(rank),
            Quit(failure) => Self::left(rank, Some(failure)),
            Failed(_) => Self::lost(rank, cause),
            Exhausted(_) => Self::Exhausted(format!("{name}: {cause}")),
            _ => Self::Transport { name, cause },
        }
    }
}

/// An error, with the buffer that the call or request owned. `?` turns it into its [`Error`].
#[non_exhaustive]
pub struct Failure<B> {
    /// What went wrong.
    pub error: Error,
    /// The buffer, free for any use.
    pub buffer: B,
}

impl<B> Failure<B> {
    #[inline(always)]
    pub(crate) fn new(error: Error, buffer: B) -> Self {
        Self { error, buffer }
    }
}

impl<B> From<Failure<B>> for Error {
    fn from(failure: Failure<B>) -> Self {
        failure.error
    }
}

impl<B> fmt::Debug for Failure<B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Debug::fmt(&self.error, f)
    }
}

impl<B> fmt::Display for Failure<B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(&self.error, f)
    }
}

impl<B> std::error::Error for Failure<B> {}

/// A setting has a value that it does not accept.
#[derive(Clone, PartialEq, Eq, thiserror::Error)]
#[error("{name}={value:?} is not valid: expected {accepts}")]
#[non_exhaustive]
pub struct SettingsError {
    /// The name of the variable.
    pub name: String,
    /// The value refused.
    pub value: String,
    /// What would have been accepted.
    pub accepts: String,
}

impl fmt::Debug for SettingsError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

/// Prints a line for a failure that has no caller to go to. A closed stderr is no reason to panic.
pub fn warn(message: impl fmt::Display) {
    print(&format!("taglane: {message}\n"));
}

/// Prints whole lines in one write, so that those of different ranks do not mix.
pub(crate) fn print(lines: &str) {
    use std::io::Write;
    let _ = std::io::stderr().write_all(lines.as_bytes());
}
