//! How a message names its sender, which may be a guest.
//!
//! A guest does not know the number that its receiver has given it, so it signs with its identity:
//! its own rank and a flag in `from`, and its job folded into the receiver's cookie.

use std::collections::HashMap;

use super::message::Header;
use crate::{Config, Error, Identity, Peer, Result};

/// In `from`: the sender is of another job.
const FOREIGN: Peer = 1 << 31;

pub struct Names {
    rank: Peer,
    size: u32,
    job: Option<u32>,
    numbers: HashMap<Identity, Peer>,
    identities: HashMap<Peer, Identity>,
}

impl Names {
    pub fn new(config: &Config) -> Self {
        Self {
            rank: config.rank,
            size: config.size,
            job: config.job,
            numbers: HashMap::new(),
            identities: HashMap::new(),
        }
    }

    pub fn admit(&mut self, peer: Peer, identity: Identity) -> Result<()> {
        if self.job.is_none() || peer < self.size {
            return Err(Error::Invalid(format!("rank {peer} cannot be a guest")));
        }
        self.numbers.insert(identity, peer);
        self.identities.insert(peer, identity);
        Ok(())
    }

    pub fn dismiss(&mut self, peer: Peer) {
        if let Some(identity) = self.identities.remove(&peer) {
            self.numbers.remove(&identity);
        }
    }

    /// A peer's rank in its own job.
    pub fn own_rank_of(&self, peer: Peer) -> u32 {
        self.identities.get(&peer).map_or(peer, |guest| guest.rank)
    }

    /// Addresses a message to a peer that has this cookie.
    #[inline]
    pub fn sign(&self, header: &mut Header, peer: Peer, cookie: u64) {
        (header.cookie, header.from) = match self.job {
            Some(job) if peer >= self.size => (cookie ^ u64::from(job), self.rank | FOREIGN),
            _ => (cookie, self.rank),
        };
    }

    /// Who sent a message, if it is for the rank with this cookie and from a peer of that.
    #[inline]
    pub fn sender(&self, header: &Header, cookie: u64) -> Option<Peer> {
        if header.from < self.size {
            return (header.cookie == cookie).then_some(header.from);
        }
        let job = (header.cookie ^ cookie).try_into().ok()?;
        let rank = header.from ^ FOREIGN;
        self.numbers.get(&Identity { job, rank }).copied()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_guest_is_known_by_its_identity_while_it_is_admitted() {
        let names = |job, rank| {
            let mut config = Config::new(rank, 2);
            config.job = Some(job);
            Names::new(&config)
        };
        let (mut host, guest, mut header) = (names(7, 0), names(9, 1), Header::default());
        let cookie = 0xdead_beef_0123_4567;
        guest.sign(&mut header, 2, cookie);
        host.admit(4, Identity { job: 8, rank: 1 }).unwrap();
        assert_eq!(host.sender(&header, cookie), None);
        host.admit(5, Identity { job: 9, rank: 1 }).unwrap();
        assert_eq!(host.sender(&header, cookie), Some(5));
        assert_eq!(host.sender(&header, !cookie), None);
        host.dismiss(5);
        assert_eq!(host.sender(&header, cookie), None);
    }
}
