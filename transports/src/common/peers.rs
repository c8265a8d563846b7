//! The table of what a transport keeps for each peer.

use std::ops::{Index, IndexMut};

use crate::error::{Error, Result};
use crate::interface::Peer;

/// Entries by rank. A rank that has none costs four bytes, in pages that may never be touched.
pub struct PeerTable<T> {
    /// By rank: one more than the position in `entries`, or zero.
    positions: Vec<u32>,
    entries: Vec<(Peer, T)>,
    ranks: u32,
}

impl<T> PeerTable<T> {
    pub fn new(ranks: u32) -> Self {
        let (positions, entries) = (vec![0; ranks as usize], Vec::new());
        Self {
            positions,
            entries,
            ranks,
        }
    }

    /// How many ranks the job has.
    pub fn ranks(&self) -> u32 {
        self.ranks
    }

    /// Whether a number is past those of the job.
    #[inline]
    pub fn is_guest(&self, peer: Peer) -> bool {
        peer >= self.ranks
    }

    /// Makes room for a guest's entry.
    pub fn admit(&mut self, peer: Peer) {
        let len = self.positions.len().max(peer as usize + 1);
        self.positions.resize(len, 0);
    }

    /// Takes a peer's entry out. The newest entry takes its place.
    pub fn remove(&mut self, peer: Peer) -> Option<T> {
        let at = self.position(peer)?;
        let (_, entry) = self.entries.swap_remove(at);
        if let Some(&(moved, _)) = self.entries.get(at) {
            self.positions[moved as usize] = at as u32 + 1;
        }
        self.positions[peer as usize] = 0;
        Some(entry)
    }

    pub fn check_rank(&self, peer: Peer) -> Result<()> {
        match self.ranks() {
            _ if (peer as usize) < self.positions.len() => Ok(()),
            ranks => Err(Error::Invalid(format!(
                "a job of {ranks} has no rank {peer}"
            ))),
        }
    }

    #[inline]
    fn position(&self, peer: Peer) -> Option<usize> {
        (*self.positions.get(peer as usize)? as usize).checked_sub(1)
    }

    #[inline]
    pub fn get(&self, peer: Peer) -> Option<&T> {
        self.position(peer).map(|at| &self.entries[at].1)
    }

    #[inline]
    pub fn get_mut(&mut self, peer: Peer) -> Option<&mut T> {
        self.position(peer).map(|at| &mut self.entries[at].1)
    }

    #[inline]
    pub fn connected(&mut self, peer: Peer) -> Result<&mut T> {
        self.get_mut(peer).ok_or_else(|| not_connected(peer))
    }

    /// The entry of a rank of the job or of a guest, which `make` makes if there is none.
    pub fn entry(&mut self, peer: Peer, make: impl FnOnce() -> T) -> &mut T {
        if self.position(peer).is_none() {
            self.admit(peer);
            self.entries.push((peer, make()));
            self.positions[peer as usize] = self.entries.len() as u32;
        }
        &mut self[peer]
    }

    /// The peer whose entry is the `index`th. A loop over these borrows nothing.
    pub fn nth(&self, index: usize) -> Option<Peer> {
        self.entries.get(index).map(|entry| entry.0)
    }

    pub fn iter(&self) -> impl Iterator<Item = (Peer, &T)> {
        self.entries.iter().map(|(peer, entry)| (*peer, entry))
    }

    pub fn iter_mut(&mut self) -> impl Iterator<Item = (Peer, &mut T)> {
        self.entries.iter_mut().map(|(peer, entry)| (*peer, entry))
    }

    /// The peers whose entries are `wanted`, for loops that are rare enough to allocate.
    pub fn select(&self, wanted: impl Fn(&T) -> bool) -> Vec<Peer> {
        let chosen = self.iter().filter(|(_, entry)| wanted(entry));
        chosen.map(|(peer, _)| peer).collect()
    }
}

impl<T> Index<Peer> for PeerTable<T> {
    type Output = T;

    fn index(&self, peer: Peer) -> &T {
        self.get(peer).expect("the peer has an entry")
    }
}

impl<T> IndexMut<Peer> for PeerTable<T> {
    fn index_mut(&mut self, peer: Peer) -> &mut T {
        self.get_mut(peer).expect("the peer has an entry")
    }
}

#[cold]
pub fn not_connected(peer: Peer) -> Error {
    Error::Invalid(format!("rank {peer} is not connected"))
}
