//! The handle with which a test sets up, disturbs and inspects a simulated network.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use super::network::{Counts, Network};
use super::settings::Settings;
use crate::{Error, Peer};

/// A simulated network. Clones are handles to the same one.
#[derive(Clone)]
pub struct Fabric {
    pub(super) seed: u64,
    pub(super) size: u32,
    network: Arc<Mutex<Network>>,
}

impl Fabric {
    /// A fabric of `size` ranks, with [`Settings`] drawn from the seed. A rank that is never
    /// opened costs four bytes, and four more in each rank that is.
    pub fn new(seed: u64, size: u32) -> Self {
        Self {
            seed,
            size,
            network: Arc::new(Mutex::new(Network::new(seed, size))),
        }
    }

    /// Changes the settings. Faults change at once; a rank keeps the capabilities it opened with.
    pub fn tune(&self, change: impl FnOnce(&mut Settings)) -> &Self {
        change(&mut self.lock().settings);
        self
    }

    /// The settings in force.
    pub fn settings(&self) -> Settings {
        self.lock().settings.clone()
    }

    /// The address of a rank, open or not. What is sent to it waits until it opens.
    pub fn address(&self, rank: Peer) -> Vec<u8> {
        [
            &b"sim\x01"[..],
            &self.seed.to_le_bytes(),
            &rank.to_le_bytes(),
        ]
        .concat()
    }

    /// Kills a rank, open or not. Its completed signals still land; its other operations stop
    /// where they are, and those aimed at it fail. Its own transport finds every peer gone, so
    /// that whatever drives it can end.
    pub fn kill(&self, rank: Peer) {
        if rank < self.size {
            self.lock().end(rank, Error::Failed("it was killed".into()));
        }
    }

    /// Breaks the link between two ranks, each of which then finds the other gone. All the others
    /// still reach both.
    pub fn cut(&self, one: Peer, other: Peer) {
        if one.max(other) < self.size {
            self.lock().cut([one, other]);
        }
    }

    /// Whether no open rank's `progress` has anything left to do.
    pub fn is_idle(&self) -> bool {
        self.lock()
            .nodes
            .iter()
            .all(|(_, node)| !node.is_open || !node.has_work())
    }

    /// What is on the fabric now. A rank's regions go when its transport is dropped.
    pub fn counts(&self) -> Counts {
        let network = self.lock();
        let mut counts = network.totals;
        for (_, node) in network.nodes.iter() {
            counts.allocated += node.regions.iter().count() - node.registered;
            counts.registered += node.registered;
            counts.imported += node.imports.iter().count();
            counts.connections += node.connections;
            counts.in_flight += node.outgoing.len() + node.incoming.len();
        }
        counts
    }

    pub(super) fn lock(&self) -> MutexGuard<'_, Network> {
        // A test that panicked on one rank must still be able to drop the others.
        self.network.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl std::fmt::Debug for Fabric {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let Self { seed, size, .. } = self;
        write!(
            f,
            "Fabric {{ seed: {seed}, size: {size}, {:?} }}",
            self.settings()
        )
    }
}
