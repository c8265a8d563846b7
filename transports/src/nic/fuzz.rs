//! The parsers that uTofu and uGNI share, for fuzzing, over a device that leads nowhere.
#![allow(unsafe_code)]

use super::Nic;
use super::device::{Device, Notice, Purpose, Step, Work};
use crate::{Bulk, Capabilities, Config, Error, Peer, Result};

pub fn parse(bytes: &[u8]) {
    let mut nic = Nic::open(Nowhere, &Config::new(0, 2)).unwrap();
    let good = nic.address();
    let mut damaged = good.clone();
    damaged.iter_mut().zip(bytes).for_each(|(to, by)| *to ^= by);
    for address in [bytes, &damaged] {
        assert!(nic.reach(1, address).is_err() || address[..24] == good[..24]);
    }
    nic.connect(1, &good).unwrap();
    let sealed = [bytes, &Nic::<Nowhere>::checksum(1, bytes)].concat();
    for key in [bytes, &sealed] {
        if let Ok(remote) = nic.import(1, key) {
            assert_eq!(key.len(), 24);
            assert_eq!((remote.len as u64).to_le_bytes(), key[..8]);
        }
    }
}

/// Its addresses and keys are one word long, and it fails every command.
struct Nowhere;

impl Device for Nowhere {
    type Link = ();

    const NAME: &'static str = "none";
    const CALLER_REGISTRATIONS: usize = 0;

    fn describe(&self) -> String {
        String::new()
    }

    fn capabilities(&self) -> Capabilities {
        Capabilities {
            max_transfer: 4096,
            inline_size: 0,
            line_size: 64,
            rails: 1,
            mapped: false,
            bulk: Bulk::Get,
            get_alignment: 1,
            eager_limit: 4096,
        }
    }

    fn max_key_words(&self) -> usize {
        1
    }

    fn address(&self) -> Vec<u64> {
        vec![0]
    }

    fn reach(&self, address: &[u64]) -> Result<usize> {
        Ok(address.len())
    }

    fn connect(&mut self, _: Peer, _: &[u64]) -> Result<()> {
        Ok(())
    }

    unsafe fn register(
        &mut self,
        _: *mut u8,
        _: usize,
        _: Purpose,
        key: &mut Vec<u64>,
    ) -> Result<()> {
        key.push(0);
        Ok(())
    }

    fn deregister(&mut self, _: &[u64]) {}

    unsafe fn post(&mut self, (): &mut (), _: &Work<'_>) -> Result<Step> {
        Err(Error::Left)
    }

    fn poll(&mut self, _: &mut Vec<Notice>) {}
}
