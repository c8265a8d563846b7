//! What is recorded of guests: processes of other jobs, which a rank numbers past those of its own.

use std::collections::{BTreeSet, HashMap};

use slab::Slab;
use taglane_transports::{Identity, Peer};

use crate::error::Result;

/// Where the processes of all jobs publish their addresses.
pub trait Registry: Send {
    /// The address that a process published when it started.
    fn first_address(&mut self, of: Identity) -> Result<Vec<u8>>;

    /// The address that it has published since, having opened its networks.
    fn later_address(&mut self, of: Identity) -> Result<Vec<u8>>;

    /// Publishes that for this rank. It is called at most once.
    fn publish_later(&mut self, address: &[u8]) -> Result<()>;
}

/// Which of a guest's addresses leads to it.
pub(super) enum Source {
    /// Its messages lie in shared memory, and may be read when the registry has forgotten it.
    Kept(Box<[u8]>),
    First,
    Later,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Stage {
    Staying,
    /// This rank has offered to disconnect.
    Offered,
    /// So has the guest.
    Agreed,
    /// The devices have been told.
    Disconnected,
}

pub(super) struct Guest {
    pub identity: Identity,
    pub source: Source,
    /// How many open contexts have it.
    pub contexts: u32,
    /// How many have had it since it was admitted, and whether it has offered to stop at that.
    pub opened: u64,
    pub has_offered: bool,
    pub stage: Stage,
}

#[derive(Default)]
pub(super) struct Guests {
    /// With it, how many devices were in this rank's first address. That is `None` once a later one
    /// has been published.
    pub registry: Option<(Box<dyn Registry>, Option<usize>)>,
    /// By number, less the size of the job.
    pub table: Slab<Guest>,
    pub numbers: HashMap<Identity, Peer>,
    /// Those that have agreed or failed, or have lost their last context, since they were reviewed.
    pub changed: BTreeSet<Peer>,
}
