//! A seeded, simulated fabric: the weakest device that the [`Transport`] contract allows.
//!
//! Operations wait for their origin's `progress` and then for their target's. They overtake each
//! other, land tail first over several calls, and read their source as late as they may. Posts are
//! refused at random. What a real device would answer with corruption is an error here.
//!
//! Ranks may run on any threads. When one thread drives them all, a seed always gives the same run.
//!
//! ```
//! use taglane_transports::{Config, Event, sim::Fabric};
//!
//! let fabric = Fabric::new(7, 100_000);
//! let mut rank = fabric.open(&Config::new(0, 100_000))?;
//! rank.reach(9, &fabric.address(9))?;
//! rank.connect(9, &fabric.address(9))?;
//! fabric.kill(9);
//! let mut events = Vec::new();
//! while !fabric.is_idle() {
//!     rank.progress(&mut events);
//! }
//! assert!(matches!(events[..], [Event::PeerGone(9, _)]));
//! # Ok::<(), taglane_transports::Error>(())
//! ```

mod endpoint;
mod network;
mod node;
mod settings;

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use self::endpoint::Endpoint;
use self::network::Network;
pub use self::settings::Settings;
use crate::{Config, Error, Peer, Result, Transport};

/// A simulated network. Clones are handles to the same one.
#[derive(Clone)]
pub struct Fabric {
    seed: u64,
    size: u32,
    network: Arc<Mutex<Network>>,
}

/// What is on a fabric now, and what has happened on it, over all ranks.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Counts {
    /// Live allocated regions.
    pub allocated: usize,
    /// Their total length.
    pub allocated_bytes: usize,
    /// Live registered regions.
    pub registered: usize,
    /// Imports that have not been forgotten.
    pub imported: usize,
    /// Connections made by open ranks, each direction counted.
    pub connections: usize,
    /// Operations and notices on their way.
    pub in_flight: usize,
    /// Posts accepted so far.
    pub accepted: u64,
    /// Posts answered with `Retry` so far.
    pub refused: u64,
    /// Breaches of the contract so far that may have no other trace: an operation that met a
    /// released region, a second release or forget, a doorbell for a peer that is not connected.
    pub violations: u64,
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

    /// Opens a rank. Each can be opened once.
    pub fn open(&self, config: &Config) -> Result<Box<dyn Transport>> {
        let (Config { rank, size, .. }, ranks) = (config, self.size);
        if *size != ranks || *rank >= ranks {
            return Err(Error::Unavailable(format!(
                "a fabric of {ranks} has no rank {rank} of {size}"
            )));
        }
        Ok(Box::new(Endpoint::open(self.clone(), *rank)?))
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

    /// Whether no open rank's `progress` has anything left to do.
    pub fn is_idle(&self) -> bool {
        self.lock()
            .nodes
            .iter()
            .all(|node| !node.is_open || !node.has_work())
    }

    /// What is on the fabric now. A rank's regions go when its transport is dropped.
    pub fn counts(&self) -> Counts {
        let network = self.lock();
        let mut counts = network.totals;
        for node in &network.nodes {
            counts.allocated += node.regions.len() - node.registered;
            counts.allocated_bytes += node.allocated_bytes;
            counts.registered += node.registered;
            counts.imported += node.imports.len();
            counts.connections += node.connections;
            counts.in_flight += node.outgoing.len() + node.incoming.len();
        }
        counts
    }

    fn lock(&self) -> MutexGuard<'_, Network> {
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
