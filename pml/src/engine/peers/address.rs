//! A rank's address, and where to look up the others'.
//!
//! ```text
//! "TGLN"  wire version: u32  byte-order mark: u16  ring size or zero: u32
//! then per transport, best first:  name length: u8  name  address length: u32  address
//! ```
//!
//! Numbers are little-endian, except the mark.

use super::channel::wire::WIRE_VERSION;
use crate::error::{Error, Result};

const MAGIC: &[u8; 4] = b"TGLN";
const BYTE_ORDER_MARK: u16 = 0x0102;

/// Looks up the address of a rank, when it is first needed.
pub trait Directory: Send {
    /// What [`Endpoint::address`](super::Endpoint::address) gave on that rank.
    fn address(&mut self, rank: u32) -> Result<Vec<u8>>;
}

impl<F: FnMut(u32) -> Result<Vec<u8>> + Send> Directory for F {
    fn address(&mut self, rank: u32) -> Result<Vec<u8>> {
        self(rank)
    }
}

/// Every rank's address, packed end to end.
#[derive(Clone, Debug)]
pub struct Addresses {
    bytes: Vec<u8>,
    ends: Vec<usize>,
}

impl Addresses {
    /// Packs the result of an all-gather.
    pub fn new(all: &[Vec<u8>]) -> Self {
        let mut end = 0;
        let ends = all.iter().map(|address| {
            end += address.len();
            end
        });
        Self {
            ends: ends.collect(),
            bytes: all.concat(),
        }
    }
}

impl Directory for Addresses {
    fn address(&mut self, rank: u32) -> Result<Vec<u8>> {
        let size = self.ends.len() as u32;
        let end = self.ends.get(rank as usize);
        let end = *end.ok_or(Error::NoSuchRank { rank, size })?;
        let start = rank.checked_sub(1).map_or(0, |r| self.ends[r as usize]);
        Ok(self.bytes[start..end].to_vec())
    }
}

pub(super) fn encode<'a>(
    ring_size: usize,
    transports: impl Iterator<Item = (&'a str, Vec<u8>)>,
) -> Vec<u8> {
    let mut bytes = MAGIC.to_vec();
    bytes.extend(WIRE_VERSION.to_le_bytes());
    bytes.extend(BYTE_ORDER_MARK.to_ne_bytes());
    bytes.extend((ring_size as u32).to_le_bytes());
    for (name, address) in transports {
        bytes.push(name.len() as u8);
        bytes.extend(name.as_bytes());
        bytes.extend((address.len() as u32).to_le_bytes());
        bytes.extend(address);
    }
    bytes
}

/// The name and address of each of a peer's transports, if the peer can work with this rank.
pub(super) fn decode(rank: u32, ring_size: usize, mut bytes: &[u8]) -> Result<Vec<(&str, &[u8])>> {
    let refuse = |why: String| Err(Error::Bootstrap(format!("rank {rank} {why}")));
    let malformed = || Error::Bootstrap(format!("the address of rank {rank} is malformed"));
    if take(&mut bytes) != Some(*MAGIC) {
        return Err(malformed());
    }
    let version = u32::from_le_bytes(take(&mut bytes).ok_or_else(malformed)?);
    if version != WIRE_VERSION {
        return refuse(format!(
            "speaks wire version {version} and this rank speaks {WIRE_VERSION}; \
             build every rank with one release of taglane"
        ));
    }
    if take(&mut bytes).ok_or_else(malformed)? != BYTE_ORDER_MARK.to_ne_bytes() {
        return refuse("has another byte order".into());
    }
    let theirs = u32::from_le_bytes(take(&mut bytes).ok_or_else(malformed)?);
    if theirs as usize != ring_size {
        let [theirs, own] = [theirs as usize, ring_size].map(|size| match size {
            0 => "no fixed size".into(),
            _ => format!("{size} bytes"),
        });
        return refuse(format!(
            "has rings of {theirs} and this rank of {own}; \
             give TAGLANE_RING_SIZE one value on every rank"
        ));
    }
    let mut transports = Vec::new();
    while !bytes.is_empty() {
        transports.push(take_transport(&mut bytes).ok_or_else(malformed)?);
    }
    Ok(transports)
}

fn take<const N: usize>(bytes: &mut &[u8]) -> Option<[u8; N]> {
    bytes.split_off(..N)?.try_into().ok()
}

fn take_transport<'a>(bytes: &mut &'a [u8]) -> Option<(&'a str, &'a [u8])> {
    let [name_len] = take(bytes)?;
    let name = str::from_utf8(bytes.split_off(..name_len as usize)?).ok()?;
    let len = u32::from_le_bytes(take(bytes)?);
    Some((name, bytes.split_off(..len as usize)?))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn sample() -> Vec<u8> {
        encode(4096, [("shm", vec![1, 2]), ("ucx", vec![])].into_iter())
    }

    #[test]
    fn an_address_round_trips() {
        let expected = vec![("shm", &[1u8, 2][..]), ("ucx", &[][..])];
        assert_eq!(decode(3, 4096, &sample()), Ok(expected));
    }

    #[test]
    fn mismatches_are_named() {
        let complaint = |ring, bytes: &[u8]| decode(3, ring, bytes).unwrap_err().to_string();
        let mut newer = sample();
        newer[4] += 1;
        assert!(complaint(4096, &newer).contains("rank 3 speaks wire version"));
        assert!(complaint(8192, &sample()).contains("TAGLANE_RING_SIZE"));
        assert!(complaint(4096, &sample()[..16]).contains("malformed"));
    }
}
