//! Which ranks UCX can join. It cannot be asked without connecting, so each rank says where it is.

use super::settings::{Devices, Family};
use crate::common::wire::{identify_host, malformed, push_words, split_words};
use crate::{Medium, Result};

/// Where a rank is, and which families of devices it has.
#[derive(Clone, Copy)]
pub(super) struct Site {
    families: u64,
    /// Names for the sets of processes that share memory, and a loopback interface.
    memory: u64,
    loopback: u64,
}

impl Site {
    const SHARED: u64 = 1;
    const TCP: u64 = 2;
    const EXTERNAL_TCP: u64 = 4;
    const RDMA: u64 = 8;

    pub fn here(devices: &Devices) -> Self {
        let bit = |bit, present| if present { bit } else { 0 };
        Self {
            families: bit(Self::SHARED, devices.has(Family::Shared))
                | bit(Self::TCP, devices.has(Family::Tcp))
                | bit(Self::EXTERNAL_TCP, devices.has_external_tcp())
                | bit(Self::RDMA, devices.medium() != Medium::Sockets),
            memory: identify_host(&["/proc/thread-self/ns/ipc"]),
            loopback: identify_host(&["/proc/thread-self/ns/net"]),
        }
    }

    /// The provider's address: the site, and then the worker's address.
    pub fn encode(&self, worker: &[u8]) -> Vec<u8> {
        let mut bytes = Vec::new();
        push_words(&[self.families, self.memory, self.loopback], &mut bytes);
        [&bytes, worker].concat()
    }

    pub fn decode(bytes: &[u8]) -> Result<(Self, &[u8])> {
        let words = split_words(bytes).filter(|(_, worker)| !worker.is_empty());
        let ([families, memory, loopback], worker) = words.ok_or_else(|| malformed("address"))?;
        Ok((
            Self {
                families,
                memory,
                loopback,
            },
            worker,
        ))
    }

    /// Whether the two have a family of devices in common. It is symmetric.
    pub fn reaches(&self, other: &Self) -> bool {
        let both = |bits| self.families & other.families & bits != 0;
        both(Self::RDMA | Self::EXTERNAL_TCP)
            || both(Self::TCP) && self.loopback == other.loopback
            || self.shares_memory(other)
    }

    pub fn shares_memory(&self, other: &Self) -> bool {
        self.families & other.families & Self::SHARED != 0 && self.memory == other.memory
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn loopback_does_not_reach_another_namespace() {
        let site = |families, loopback| Site {
            families,
            memory: 0,
            loopback,
        };
        let external = Site::TCP | Site::EXTERNAL_TCP;
        assert!(site(Site::TCP, 1).reaches(&site(external, 1)));
        assert!(!site(Site::TCP, 1).reaches(&site(external, 2)));
        assert!(site(external, 1).reaches(&site(external, 2)));
        assert!(!site(Site::SHARED, 1).reaches(&site(external, 1)));
    }
}
