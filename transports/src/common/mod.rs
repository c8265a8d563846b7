//! What the transports share.

pub(crate) mod acceptor;
pub(crate) mod arena;
pub(crate) mod flush;
pub(crate) mod load;
pub(crate) mod messaging;
pub(crate) mod peers;
pub(crate) mod regions;
pub(crate) mod sockets;
pub(crate) mod wire;
