//! The bytes that ranks exchange: addresses, keys and notes. Numbers are little-endian, and
//! nothing here trusts what it decodes.

use crate::{Error, Peer, Result};

/// Opens an address. The last byte is the version of everything in this file.
const MAGIC: [u8; 4] = *b"ofi\x01";

/// The longest endpoint name, which is libfabric's `FI_PATH_MAX`.
pub(super) const MAX_NAME: usize = 256;

/// The length of a note before its payload.
pub(super) const HEADER: usize = 64;

struct Reader<'a>(&'a [u8]);

impl<'a> Reader<'a> {
    fn array<const N: usize>(&mut self) -> Option<[u8; N]> {
        let (head, rest) = self.0.split_first_chunk()?;
        self.0 = rest;
        Some(*head)
    }

    fn word(&mut self) -> Option<u64> {
        self.array().map(u64::from_le_bytes)
    }

    fn counted(&mut self) -> Option<&'a [u8]> {
        let len = u16::from_le_bytes(self.array()?);
        let (head, rest) = self.0.split_at_checked(len.into())?;
        self.0 = rest;
        Some(head)
    }
}

/// How to reach a rank.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct Address {
    /// A random number that notes to the rank and keys from it carry, so that strays are known.
    pub cookie: u64,
    /// Names the host's network or shared memory, for endpoints that reach no further.
    pub host: u64,
    /// The port of its lifeline, or 0.
    pub port: u16,
    /// The provider and libfabric's number for its wire protocol, which both ends must share.
    pub provider: String,
    /// The provider's name for the endpoint.
    pub name: Vec<u8>,
}

impl Address {
    pub fn encode(&self) -> Vec<u8> {
        let mut bytes = MAGIC.to_vec();
        bytes.extend(self.cookie.to_le_bytes());
        bytes.extend(self.host.to_le_bytes());
        bytes.extend(self.port.to_le_bytes());
        for field in [self.provider.as_bytes(), &self.name] {
            bytes.extend((field.len() as u16).to_le_bytes());
            bytes.extend(field);
        }
        bytes
    }

    pub fn decode(bytes: &[u8]) -> Result<Self> {
        let decode = |mut reader: Reader| {
            reader.array().filter(|&magic| magic == MAGIC)?;
            let address = Self {
                cookie: reader.word()?,
                host: reader.word()?,
                port: u16::from_le_bytes(reader.array()?),
                provider: str::from_utf8(reader.counted()?).ok()?.to_owned(),
                name: reader.counted()?.to_vec(),
            };
            (reader.0.is_empty() && address.name.len() <= MAX_NAME).then_some(address)
        };
        decode(Reader(bytes)).ok_or_else(|| malformed("address", bytes))
    }
}

fn malformed(what: &str, bytes: &[u8]) -> Error {
    let len = bytes.len();
    Error::Invalid(format!(
        "its {what} of {len} bytes is malformed, or is from another version of taglane"
    ))
}

/// A region as its owner's peers know it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Key {
    /// The owner's cookie.
    pub owner: u64,
    /// The owner's name for it, for notes.
    pub region: u64,
    /// What the provider calls its first byte: a virtual address, or 0.
    pub start: u64,
    pub len: usize,
    /// The provider's key.
    pub key: u64,
    pub writable: bool,
}

impl Key {
    pub const LEN: usize = 56;

    fn words(&self) -> [u64; 6] {
        let (len, writable) = (self.len as u64, self.writable.into());
        [self.owner, self.region, self.start, len, self.key, writable]
    }

    /// A provider answers a damaged key by closing the connection, so catch it here.
    fn checksum(&self) -> u64 {
        let mix =
            |sum: u64, word: u64| (sum.rotate_left(23) ^ word).wrapping_mul(0x9e37_79b9_7f4a_7c15);
        self.words().into_iter().fold(1, mix)
    }

    pub fn encode(&self, bytes: &mut Vec<u8>) {
        let words = self.words().into_iter().chain([self.checksum()]);
        bytes.extend(words.flat_map(u64::to_le_bytes));
    }

    pub fn decode(bytes: &[u8]) -> Result<Self> {
        let decode = |mut reader: Reader| {
            let key = Self {
                owner: reader.word()?,
                region: reader.word()?,
                start: reader.word()?,
                len: reader.word()?.try_into().ok()?,
                key: reader.word()?,
                writable: reader.word().filter(|&flag| flag < 2)? == 1,
            };
            key.start.checked_add(key.len as u64)?;
            (reader.word()? == key.checksum() && reader.0.is_empty()).then_some(key)
        };
        decode(Reader(bytes)).ok_or_else(|| malformed("key", bytes))
    }
}

/// A place in one of the target's regions.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) struct Place {
    pub region: u64,
    pub offset: u64,
}

/// What a note asks of its target.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Note {
    /// Copy the payload, if any, to `data`, and then store `value` at `word`.
    Signal {
        data: Place,
        word: Place,
        value: u64,
    },
    /// Report the payload as a greeting.
    Greeting,
    Doorbell,
    /// Answer with `Flushed`. The payload is the sender's address, as the target may not have it.
    Flush,
    Flushed,
    /// Nothing: it is sent to see whether the provider can still deliver.
    Probe,
    /// The sender is closing, and this is its last note.
    Goodbye,
    /// The sender has given up on the target, for the reason in the payload.
    Rejected,
}

/// What every note starts with.
///
/// ```text
/// 0        8      12         16     24            40            56      64
/// | cookie | from | sequence | kind | data: Place | word: Place | value | payload
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Envelope {
    /// The target's cookie.
    pub cookie: u64,
    pub from: Peer,
    /// Counts the notes from this sender to this target, and wraps.
    pub sequence: u32,
}

impl Envelope {
    pub fn encode(self, note: Note) -> [u8; HEADER] {
        let mut words = [0; HEADER / 8];
        words[0] = self.cookie;
        words[1] = u64::from(self.from) | u64::from(self.sequence) << 32;
        words[2] = match note {
            Note::Signal { data, word, value } => {
                let body = [data.region, data.offset, word.region, word.offset, value];
                words[3..].copy_from_slice(&body);
                1
            }
            Note::Greeting => 2,
            Note::Doorbell => 3,
            Note::Flush => 4,
            Note::Flushed => 5,
            Note::Probe => 6,
            Note::Goodbye => 7,
            Note::Rejected => 8,
        };
        let mut bytes = [0; HEADER];
        for (room, word) in bytes.chunks_exact_mut(8).zip(words) {
            room.copy_from_slice(&word.to_le_bytes());
        }
        bytes
    }

    /// Splits off the envelope, or gives `None` if there is no whole one.
    pub fn decode(bytes: &[u8]) -> Option<(Self, &[u8])> {
        let mut reader = Reader(bytes);
        let envelope = Self {
            cookie: reader.word()?,
            from: u32::from_le_bytes(reader.array()?),
            sequence: u32::from_le_bytes(reader.array()?),
        };
        Some((envelope, reader.0))
    }
}

impl Note {
    /// Splits what follows an envelope into the note and its payload.
    pub fn decode(bytes: &[u8]) -> Option<(Self, &[u8])> {
        let mut reader = Reader(bytes);
        let kind = reader.word()?;
        let mut place = || {
            let (region, offset) = (reader.word()?, reader.word()?);
            Some(Place { region, offset })
        };
        let (data, word) = (place()?, place()?);
        let value = reader.word()?;
        let note = match kind {
            1 => Self::Signal { data, word, value },
            2 => Self::Greeting,
            3 => Self::Doorbell,
            4 => Self::Flush,
            5 => Self::Flushed,
            6 => Self::Probe,
            7 => Self::Goodbye,
            8 => Self::Rejected,
            _ => return None,
        };
        Some((note, reader.0))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_address_survives_whole_and_is_refused_when_cut() {
        let address = Address {
            cookie: 7,
            host: 8,
            port: 9,
            provider: "tcp".into(),
            name: vec![1, 2, 3],
        };
        let bytes = address.encode();
        assert_eq!(Address::decode(&bytes), Ok(address));
        assert!((0..bytes.len()).all(|len| Address::decode(&bytes[..len]).is_err()));
    }

    #[test]
    fn a_key_with_any_bit_flipped_is_refused() {
        let key = Key {
            owner: 1,
            region: 2,
            start: 3,
            len: 4,
            key: 5,
            writable: true,
        };
        let mut bytes = Vec::new();
        key.encode(&mut bytes);
        assert_eq!((bytes.len(), Key::decode(&bytes)), (Key::LEN, Ok(key)));
        for bit in 0..8 * Key::LEN {
            let mut damaged = bytes.clone();
            damaged[bit / 8] ^= 1 << (bit % 8);
            assert!(Key::decode(&damaged).is_err(), "bit {bit}");
        }
    }

    #[test]
    fn a_note_survives_whole_and_is_refused_when_cut() {
        let envelope = Envelope {
            cookie: 1,
            from: 2,
            sequence: 3,
        };
        let [data, word] = [(4, 5), (6, 7)].map(|(region, offset)| Place { region, offset });
        let value = u64::MAX;
        let note = Note::Signal { data, word, value };
        let bytes = [&envelope.encode(note)[..], b"payload"].concat();
        let (found, body) = Envelope::decode(&bytes).unwrap();
        assert_eq!(found, envelope);
        assert_eq!(Note::decode(body), Some((note, &b"payload"[..])));
        assert!((0..HEADER - 16).all(|len| Note::decode(&body[..len]).is_none()));
    }
}
