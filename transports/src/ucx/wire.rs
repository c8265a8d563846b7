//! What ranks tell each other: addresses, keys and message headers. All of it is untrusted.
//!
//! Words are in native byte order; a peer with the other order fails the check of the magic word.
//! UCX parses its own addresses and keys with no length, so ours carry a checksum, and damaged
//! ones never reach it.

use std::fs;
use std::os::unix::fs::MetadataExt;

use super::settings::{Devices, Medium};
use crate::{Error, Peer, Result};

/// The last byte of each is the version of this file's formats.
pub(super) const ADDRESS_MAGIC: u64 = u64::from_be_bytes(*b"tl-ucxA1");
pub(super) const KEY_MAGIC: u64 = u64::from_be_bytes(*b"tl-ucxK1");

/// FNV-1a.
fn checksum(bytes: &[u8]) -> u64 {
    let step = |sum: u64, &byte: &u8| (sum ^ u64::from(byte)).wrapping_mul(0x100_0000_01b3);
    bytes.iter().fold(0xcbf2_9ce4_8422_2325, step)
}

fn words<const N: usize>(bytes: &[u8]) -> Option<([u64; N], &[u8])> {
    let (head, rest) = bytes.split_at_checked(8 * N)?;
    let (chunks, _) = head.as_chunks();
    Some((std::array::from_fn(|i| u64::from_ne_bytes(chunks[i])), rest))
}

/// Appends the magic word, the fields, UCX's bytes and a checksum of them all.
pub(super) fn seal(magic: u64, fields: &[u64], opaque: &[u8], out: &mut Vec<u8>) {
    let start = out.len();
    for word in [magic].iter().chain(fields) {
        out.extend_from_slice(&word.to_ne_bytes());
    }
    out.extend_from_slice(opaque);
    out.extend_from_slice(&checksum(&out[start..]).to_ne_bytes());
}

fn unseal<const N: usize>(magic: u64, bytes: &[u8]) -> Option<([u64; N], &[u8])> {
    let (body, sum) = bytes.split_last_chunk()?;
    let ([found], rest) = words(body)?;
    (found == magic && checksum(body) == u64::from_ne_bytes(*sum)).then(|| words(rest))?
}

/// Where a rank is, and which media it has.
#[derive(Clone, Copy)]
pub(super) struct Place {
    media: u64,
    /// Names for the sets of processes that share memory, and a loopback interface.
    memory: u64,
    loopback: u64,
}

impl Place {
    const SHARED: u64 = 1;
    const TCP: u64 = 2;
    const EXTERNAL_TCP: u64 = 4;
    const RDMA: u64 = 8;

    pub fn here(devices: &Devices) -> Self {
        let boot = checksum(&fs::read("/proc/sys/kernel/random/boot_id").unwrap_or_default());
        let namespace = |path| boot ^ fs::metadata(path).map_or(0, |file| file.ino());
        let bit = |bit, present| if present { bit } else { 0 };
        Self {
            media: bit(Self::SHARED, devices.has(Medium::Shared))
                | bit(Self::TCP, devices.has(Medium::Tcp))
                | bit(Self::EXTERNAL_TCP, devices.has_external_tcp())
                | bit(Self::RDMA, devices.has(Medium::Rdma)),
            memory: namespace("/proc/thread-self/ns/ipc"),
            loopback: namespace("/proc/thread-self/ns/net"),
        }
    }

    /// Whether the two have a medium in common. It is symmetric.
    pub fn reaches(&self, other: &Self) -> bool {
        let both = |bits| self.media & other.media & bits != 0;
        both(Self::RDMA | Self::EXTERNAL_TCP)
            || both(Self::TCP) && self.loopback == other.loopback
            || self.shares_memory(other)
    }

    pub fn shares_memory(&self, other: &Self) -> bool {
        self.media & other.media & Self::SHARED != 0 && self.memory == other.memory
    }
}

pub(super) struct Address<'a> {
    pub rank: Peer,
    /// A random name for the open transport, so that it can ignore what was meant for an earlier
    /// owner of its port.
    pub instance: u32,
    pub place: Place,
    pub worker: &'a [u8],
}

impl<'a> Address<'a> {
    pub fn encode(&self) -> Vec<u8> {
        let Place {
            media,
            memory,
            loopback,
        } = self.place;
        let fields = [pair(self.rank, self.instance), media, memory, loopback];
        let mut bytes = Vec::new();
        seal(ADDRESS_MAGIC, &fields, self.worker, &mut bytes);
        bytes
    }

    pub fn decode(bytes: &'a [u8]) -> Result<Self> {
        let ([name, media, memory, loopback], worker) = unseal(ADDRESS_MAGIC, bytes)
            .filter(|(_, worker)| !worker.is_empty())
            .ok_or_else(|| malformed("address"))?;
        let (rank, instance) = unpair(name);
        let place = Place {
            media,
            memory,
            loopback,
        };
        Ok(Self {
            rank,
            instance,
            place,
            worker,
        })
    }
}

pub(super) struct Key<'a> {
    pub owner: Peer,
    /// Whether UCX allocated it, in which case a mapping of it outlives its owner.
    pub allocated: bool,
    pub region: u64,
    pub base: u64,
    pub len: usize,
    /// UCX's packed key; empty if only messages reach the region.
    pub packed: &'a [u8],
}

impl<'a> Key<'a> {
    pub fn encode(&self, out: &mut Vec<u8>) {
        let name = pair(self.owner, self.allocated.into());
        let fields = [name, self.region, self.base, self.len as u64];
        seal(KEY_MAGIC, &fields, self.packed, out);
    }

    pub fn decode(bytes: &'a [u8]) -> Result<Self> {
        let ([name, region, base, len], packed) = unseal(KEY_MAGIC, bytes)
            .filter(|([_, _, base, len], _)| base.checked_add(*len).is_some())
            .ok_or_else(|| malformed("key"))?;
        let (owner, allocated) = unpair(name);
        let (allocated, len) = (allocated != 0, len as usize);
        Ok(Self {
            owner,
            allocated,
            region,
            base,
            len,
            packed,
        })
    }
}

fn malformed(what: &str) -> Error {
    Error::Invalid(format!(
        "the UCX {what} is damaged, or from another version of taglane"
    ))
}

fn pair(low: u32, high: u32) -> u64 {
    u64::from(low) | u64::from(high) << 32
}

fn unpair(word: u64) -> (u32, u32) {
    (word as u32, (word >> 32) as u32)
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) enum Kind {
    /// Opens every link. The body is the sender's address, so that the receiver can answer.
    #[default]
    Hello,
    Greeting,
    Ring,
    /// Store the body at `target`.
    Write,
    /// Store the body, if any, at `target`, and then `value` at `signal`.
    Signal,
    /// Answer with the `value` bytes at `target`, as `Data`.
    Get,
    Data,
    /// Answer with `Flushed`.
    Flush,
    Flushed,
    /// The sender is closing in good order.
    Bye,
    /// The sender has given up on this link.
    Abort,
}

impl Kind {
    const ALL: [Self; 11] = [
        Self::Hello,
        Self::Greeting,
        Self::Ring,
        Self::Write,
        Self::Signal,
        Self::Get,
        Self::Data,
        Self::Flush,
        Self::Flushed,
        Self::Bye,
        Self::Abort,
    ];
}

/// A position in a region of the receiver.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) struct Spot {
    pub region: u64,
    pub offset: u64,
}

/// What precedes the body of every active message.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) struct Header {
    pub kind: Kind,
    pub from: Peer,
    /// The receiver's [`Address::instance`].
    pub instance: u32,
    /// Counts a link's messages. Signals and flushes rely on their order, which UCX keeps but
    /// does not promise, so the receiver checks it.
    pub sequence: u16,
    /// The length of the body, without padding.
    pub len: u32,
    pub target: Spot,
    pub signal: Spot,
    pub value: u64,
}

pub(super) type EncodedHeader = [u64; 7];

impl Header {
    pub fn of(kind: Kind) -> Self {
        Self {
            kind,
            ..Self::default()
        }
    }

    pub fn encode(&self) -> EncodedHeader {
        [
            pair(self.from, self.instance),
            pair(self.len, u32::from(self.sequence) << 16 | self.kind as u32),
            self.target.region,
            self.target.offset,
            self.signal.region,
            self.signal.offset,
            self.value,
        ]
    }

    pub fn decode(bytes: &[u8]) -> Option<Self> {
        let (
            [
                name,
                shape,
                region,
                offset,
                signal_region,
                signal_offset,
                value,
            ],
            _,
        ) = words(bytes)?;
        let ((from, instance), (len, code)) = (unpair(name), unpair(shape));
        Some(Self {
            kind: *Kind::ALL.get(code as usize & 0xffff)?,
            from,
            instance,
            sequence: (code >> 16) as u16,
            len,
            target: Spot { region, offset },
            signal: Spot {
                region: signal_region,
                offset: signal_offset,
            },
            value,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_kind_of_header_survives_the_wire() {
        for kind in Kind::ALL {
            let header = Header {
                kind,
                from: 1,
                instance: u32::MAX,
                sequence: u16::MAX,
                len: 4,
                target: Spot {
                    region: 5,
                    offset: 6,
                },
                signal: Spot {
                    region: 7,
                    offset: 8,
                },
                value: 9,
            };
            let bytes = header.encode().map(u64::to_ne_bytes).concat();
            assert_eq!(Header::decode(&bytes), Some(header));
            assert_eq!(Header::decode(&bytes[1..]), None);
        }
    }

    #[test]
    fn loopback_does_not_reach_another_namespace() {
        let place = |media, loopback| Place {
            media,
            memory: 0,
            loopback,
        };
        let external = Place::TCP | Place::EXTERNAL_TCP;
        assert!(place(Place::TCP, 1).reaches(&place(external, 1)));
        assert!(!place(Place::TCP, 1).reaches(&place(external, 2)));
        assert!(place(external, 1).reaches(&place(external, 2)));
        assert!(!place(Place::SHARED, 1).reaches(&place(external, 1)));
    }
}
