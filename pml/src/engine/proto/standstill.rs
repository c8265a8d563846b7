//! What a rank remembers while it looks for a deadlock that only a budget causes.

use std::collections::BTreeMap;
use std::time::Duration;

use taglane_transports::Peer;

/// Its fields are private to `proto`.
#[derive(Debug, Default)]
pub struct Standstill {
    /// How many messages had been matched and sent, and since when that has stood still.
    pub(super) since: Option<((u64, u64), Duration)>,
    /// The numbers of this rank's inquiries since then.
    pub(super) inquiries: std::ops::Range<u64>,
    /// One of those has come back from a peer that this rank throttles.
    pub(super) is_proven: bool,
    /// The latest inquiry of each other rank, and whether it has yet to be passed on.
    pub(super) passing: BTreeMap<Peer, (u64, bool)>,
}
