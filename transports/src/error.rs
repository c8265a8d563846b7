//! What can go wrong in a transport.

/// The result of a transport call.
pub type Result<T> = std::result::Result<T, Error>;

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
    /// The peer died, or the path to it broke.
    #[error("{0}")]
    Failed(String),
}
