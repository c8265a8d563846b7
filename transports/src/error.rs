//! What can go wrong in a transport.

/// The result of a transport call.
pub type Result<T> = std::result::Result<T, Error>;

/// Why a rank closes when its program has not finished. The numbers travel between ranks.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Failure {
    /// A panic is unwinding it.
    #[error("it panicked")]
    Panic = 1,
    /// Its process is exiting with a status other than zero.
    #[error("it exited with a failure")]
    Exit = 2,
}

impl Failure {
    /// The number of a reason for closing, where zero is good order.
    pub fn number(failure: Option<Self>) -> u64 {
        failure.map_or(0, |failure| failure as u64)
    }

    /// The reverse of that.
    pub fn from_number(number: u64) -> Option<Self> {
        match number {
            0 => None,
            1 => Some(Self::Panic),
            _ => Some(Self::Exit),
        }
    }
}

/// A transport's failure. A full queue is not one: see [`Outcome::Retry`](crate::Outcome::Retry).
///
/// Each text names the cause. The caller adds the peer's rank and the transport's name.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The transport cannot be opened here: no library, no device or a bad option.
    #[error("{0}")]
    Unavailable(String),
    /// This transport has no path to the peer. Another may have one.
    #[error("{0}")]
    Unreachable(String),
    /// Memory, descriptors or registrations ran out. Nothing was done, and the peer is still good.
    #[error("{0}")]
    Exhausted(String),
    /// The system does not allow direct access to that memory. The peer is still good, and the
    /// bytes can travel through memory from [`Transport::allocate`](crate::Transport::allocate).
    #[error("{0}")]
    Denied(String),
    /// An address, key or range is malformed or out of bounds. Nothing was done.
    #[error("{0}")]
    Invalid(String),
    /// The peer closed its transport in good order.
    #[error("it has shut down")]
    Left,
    /// The same, after it had said that it was failing.
    #[error("{0}")]
    Quit(Failure),
    /// The peer died, or the path to it broke.
    #[error("{0}")]
    Failed(String),
}
