//! Up to which lengths a call is faster here than as a front's own messages.
//!
//! A schedule copies every byte twice, through a board or a ring, where a long message may go straight
//! from buffer to buffer. A front that has collective calls of its own leaves longer data to those.

use super::moving::SHORT_BLOCK;
use super::trees::PIECE;

/// Over TCP the copies through the rings lose from about this length on.
const LONGEST_BETWEEN_HOSTS: usize = 64 << 10;

/// A board gains by staying in the caches, which counts for little once the buffers no longer do. This
/// also bounds the copy that a call in place makes of its input.
const LONGEST_ALLTOALL: usize = 8 << 20;

/// The longest data, in bytes, for which the engine's collective calls gain. All members have the same.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(C)]
pub struct Cutoffs {
    /// One block of a gather or scatter.
    pub rooted_block: usize,
    /// One member's whole input to an alltoall.
    pub alltoall: usize,
    /// The data of a broadcast or reduction, and the whole output of an allgather.
    pub common: usize,
}

impl Cutoffs {
    /// Those of members on several hosts. No communicator has lower ones.
    pub const LEAST: Self = Self {
        rooted_block: SHORT_BLOCK,
        alltoall: PIECE,
        common: LONGEST_BETWEEN_HOSTS,
    };

    /// Those of members that all share a host.
    pub(crate) const ON_ONE_HOST: Self = Self {
        alltoall: LONGEST_ALLTOALL,
        common: usize::MAX,
        ..Self::LEAST
    };
}
