//! The header of every message, and the restoring of their order. Nothing in one is trusted.
//!
//! ```text
//! 0        8      12         16     20    24       40       56      64
//! | cookie | from | sequence | kind | len | target | signal | value | body
//! ```

use std::collections::BTreeMap;

use crate::common::regions::Location;
use crate::common::wire::words;
use crate::{Error, Peer, Result};

/// The length of a header.
pub const HEADER: usize = 64;

/// How far ahead of a missing message another may be. It is several times any provider's queue,
/// and bounds the memory that a faulty peer can take.
const MAX_EARLY: u32 = 1 << 14;

/// What a message asks of its receiver.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Kind {
    /// Nothing. It shows whether the provider can still deliver.
    #[default]
    Probe,
    /// It opens every link. The body is the sender's address, so that the receiver can answer.
    Hello,
    Greeting,
    Doorbell,
    /// Store the body at `target`.
    Write,
    /// Store the body, if any, at `target`, and then `value` at `signal`.
    Signal,
    /// Get bytes from the sender into `target`, store `value` at `signal`, and answer with `Done`.
    /// The body is the operation, the source's offset, the length and the source's key.
    Pull,
    /// Answer operation `value` with bytes from `target`, as `Data`. The body is their number.
    Get,
    Data,
    /// Answer operation `value` with `Done`.
    Flush,
    Done,
    /// The sender is closing, and this is its last message. If `value` is 1 it waits for ours.
    Goodbye,
    /// The sender has given up on the link, for the reason in the body. It has no sequence number.
    Abort,
}

impl Kind {
    const ALL: [Self; 13] = {
        use Kind::*;
        [
            Probe, Hello, Greeting, Doorbell, Write, Signal, Pull, Get, Data, Flush, Done, Goodbye,
            Abort,
        ]
    };
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Header {
    /// The receiver's random name, by which it knows what was meant for an earlier owner of its
    /// port or queue.
    pub cookie: u64,
    pub from: Peer,
    /// It counts the messages from this sender to this receiver, and wraps.
    pub sequence: u32,
    pub kind: Kind,
    /// The length of the body, without any padding that the provider adds.
    pub len: u32,
    pub target: Location,
    pub signal: Location,
    pub value: u64,
}

impl Header {
    pub fn new(kind: Kind, value: u64) -> Self {
        Self {
            kind,
            value,
            ..Self::default()
        }
    }

    pub fn encode(&self) -> [u8; HEADER] {
        let pair = |low: u32, high: u32| u64::from(low) | u64::from(high) << 32;
        let words = [
            self.cookie,
            pair(self.from, self.sequence),
            pair(self.kind as u32, self.len),
            self.target.region,
            self.target.offset as u64,
            self.signal.region,
            self.signal.offset as u64,
            self.value,
        ];
        let mut bytes = [0; HEADER];
        bytes.copy_from_slice(words.map(u64::to_le_bytes).as_flattened());
        bytes
    }

    pub fn decode(bytes: &[u8]) -> Option<Self> {
        let [cookie, sender, shape, places @ .., value] = words::<8>(bytes)?;
        Some(Self {
            cookie,
            from: sender as u32,
            sequence: (sender >> 32) as u32,
            kind: *Kind::ALL.get(shape as u32 as usize)?,
            len: (shape >> 32) as u32,
            target: Location::new(places[0], places[1] as usize),
            signal: Location::new(places[2], places[3] as usize),
            value,
        })
    }
}

/// Puts a peer's messages back in the order sent, which neither library promises to keep.
#[derive(Default)]
pub struct Arrivals {
    next: u32,
    early: BTreeMap<u32, (Header, Vec<u8>)>,
}

impl Arrivals {
    /// Whether this message is the next. If it is early, a copy is kept for [`Self::pop`].
    pub fn admit(&mut self, header: &Header, body: &[u8]) -> Result<bool> {
        let (sequence, next) = (header.sequence, self.next);
        let ahead = sequence.wrapping_sub(next);
        if ahead == 0 {
            self.next = next.wrapping_add(1);
        } else if ahead > MAX_EARLY
            || self
                .early
                .insert(sequence, (*header, body.into()))
                .is_some()
        {
            let text = format!("message {sequence} came when {next} was due");
            return Err(Error::Invalid(text));
        }
        Ok(ahead == 0)
    }

    /// An early message whose turn has come.
    pub fn pop(&mut self) -> Option<(Header, Vec<u8>)> {
        let message = self.early.remove(&self.next)?;
        self.next = self.next.wrapping_add(1);
        Some(message)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn numbered(sequence: u32) -> Header {
        Header {
            sequence,
            ..Header::default()
        }
    }

    #[test]
    fn every_kind_of_header_survives_the_wire() {
        for kind in Kind::ALL {
            let header = Header {
                cookie: u64::MAX,
                from: 1,
                len: 4,
                target: Location::new(5, 6),
                signal: Location::new(7, 8),
                value: 9,
                kind,
                ..numbered(u32::MAX)
            };
            let bytes = header.encode();
            assert_eq!(Header::decode(&bytes), Some(header));
            assert!((0..HEADER).all(|len| Header::decode(&bytes[..len]).is_none()));
        }
    }

    #[test]
    fn shuffled_messages_come_out_in_order_across_the_wrap() {
        let first = u32::MAX - 100;
        let mut arrivals = Arrivals {
            next: first,
            ..Arrivals::default()
        };
        let mut order: Vec<u8> = (0..=255).collect();
        fastrand::Rng::with_seed(1).shuffle(&mut order);
        let mut seen = Vec::new();
        for number in order {
            let header = numbered(first.wrapping_add(number.into()));
            if arrivals.admit(&header, &[number]).unwrap() {
                seen.push(number);
                seen.extend(std::iter::from_fn(|| arrivals.pop()).flat_map(|early| early.1));
            }
        }
        assert!(seen.into_iter().eq(0..=255));
    }

    #[test]
    fn repeated_and_distant_messages_are_refused() {
        let mut arrivals = Arrivals::default();
        assert_eq!(arrivals.admit(&numbered(0), &[]), Ok(true));
        assert_eq!(arrivals.admit(&numbered(2), &[]), Ok(false));
        for sequence in [0, 2, MAX_EARLY + 2] {
            assert!(arrivals.admit(&numbered(sequence), &[]).is_err());
        }
    }
}
