//! The table of requests and the completion queue. It knows nothing of peers or matching.

mod extent;
mod packed;
mod request;
mod stand_ins;
mod table;
#[cfg(test)]
mod tests;

pub use extent::Extent;
pub use packed::{Packed, SpareBlocks};
pub use request::{ANY_PEER, Completion, Match, Mode, Pinned, Request, Role, State, status_of};
pub use stand_ins::Deferred;
pub use table::Requests;
