//! The packets that ranks exchange, and the checks on what arrives.
//!
//! A packet is a header word, an argument word and a payload, all in native byte order.
//!
//! ```text
//! header  63 62 61  56 55   54     32 31      16 15       0
//!         |flags| kind |wrap| length  |  epoch   | sequence |
//! ```
//!
//! The ring owns `sequence` and `wrap`. `epoch` tells apart successive users of one context. Only
//! a packet that opens a handshake has [`SendFlags`].

use taglane_request::Bytes;
use taglane_tag::{Envelope, PackedTag};

/// Raised with every change to packets, rings or addresses. Ranks that differ refuse each other.
pub const WIRE_VERSION: u32 = 5;

/// The bytes before a packet's payload.
pub const HEADER_BYTES: usize = 16;

/// `next_multiple_of` for a packet's length and a power of two, in two instructions instead of six.
#[inline(always)]
pub fn round_up(len: usize, unit: usize) -> usize {
    (len + unit - 1) & !(unit - 1)
}

/// What a packet is, with its argument and then its payload.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u8)]
pub enum Kind {
    /// A whole message. Tag; its bytes.
    Eager = 1,
    /// The start of an eager message that is in pieces or waits for a FIN. Tag; length, handshake
    /// or zero, and all of its bytes or none.
    First,
    /// The next piece of that message. Nothing; its bytes.
    More,
    /// Request to send: a message that waits at the sender. Tag; length, handshake, and a key if
    /// it may be read.
    Rts,
    /// Clear to send: a receive has matched. Sender's handshake; receiver's, the length that it
    /// takes, and a key if its buffer may be written.
    Cts,
    /// The next piece of a message after its CTS. Receiver's handshake; its bytes.
    Data,
    /// The sender has put the whole message in place. Receiver's handshake.
    PutDone,
    /// A handshake is over. Sender's handshake; a [`FinStatus`].
    Fin,
    /// Withdraws a message that has a handshake, unless it has matched. Sender's handshake.
    Cancel,
    /// The sender will use the doorbell before it sends again, so its ring need not be polled.
    Park,
    /// The sender has shut down, and nothing follows. The number of its failure, or zero.
    Goodbye,
    /// Several packets that travelled in one put, each padded to 8 bytes.
    Batch,
    /// A packet of `rma` or `coll`. Which one; its fields.
    Rma,
    /// The stream goes on in another mapped ring. Its name in the transport, or zero for the home;
    /// its slots and data bytes. It is never part of a batch.
    Switch,
    /// A rank that holds messages back waits, perhaps through others, for the receiver of this. That
    /// rank; the number of its inquiry.
    Waits,
    /// Between guests. How many contexts the two have opened; one if the sender offers to disconnect.
    Contexts,
}

/// What a sender says of a message that has a handshake.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct SendFlags {
    /// It is short, and was only held back for want of room. Its send may complete with no match,
    /// so the receiver takes it as soon as its budget allows.
    pub held: bool,
    /// The sender stays in the library until the handshake ends.
    pub attended: bool,
}

/// The first word of a packet.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Header(pub u64);

impl Header {
    const WRAP: u64 = 1 << 55;
    const LENGTH_MASK: u64 = (1 << 23) - 1;

    #[inline]
    pub fn new(kind: Kind, epoch: u16, len: usize) -> Self {
        debug_assert!(len as u64 <= Self::LENGTH_MASK);
        Self((kind as u64) << 56 | (len as u64) << 32 | u64::from(epoch) << 16)
    }

    /// The header of a packet with no epoch, whose length is added later.
    pub fn of(kind: Kind) -> Self {
        Self::new(kind, 0, 0)
    }

    #[inline]
    pub fn with_len(self, len: usize) -> Self {
        Self(self.0 | (len as u64) << 32)
    }

    pub fn on(self, flags: SendFlags) -> Self {
        Self(self.0 | u64::from(flags.held) << 63 | u64::from(flags.attended) << 62)
    }

    /// Its flags, and the header without them.
    fn split_flags(self) -> (SendFlags, Self) {
        let (held, attended) = (self.0 >> 63 != 0, self.0 >> 62 & 1 != 0);
        (SendFlags { held, attended }, Self(self.0 << 2 >> 2))
    }

    #[inline]
    pub fn is(self, kind: Kind) -> bool {
        self.0 >> 56 == kind as u64
    }

    /// The length of a whole message of at most `limit` bytes that has not wrapped.
    #[inline]
    pub fn whole_within(self, limit: usize) -> Option<usize> {
        let len = (self.0 >> 32).wrapping_sub((Kind::Eager as u64) << 24);
        (len <= limit as u64).then_some(len as usize)
    }

    #[inline]
    pub fn len(self) -> usize {
        (self.0 >> 32 & Self::LENGTH_MASK) as usize
    }

    #[inline]
    pub fn epoch(self) -> u16 {
        (self.0 >> 16) as u16
    }

    #[inline]
    pub fn sequence(self) -> u16 {
        self.0 as u16
    }

    /// Whether the payload is at the start of the data ring, having skipped its end.
    #[inline]
    pub fn wraps(self) -> bool {
        self.0 & Self::WRAP != 0
    }

    #[inline]
    pub fn placed(self, sequence: u16, wraps: bool) -> Self {
        Self(self.0 | u64::from(sequence) | if wraps { Self::WRAP } else { 0 })
    }
}

/// A batch that a device has carried ends in a stamp, and has this in place of an epoch.
pub(super) const STAMPED: u16 = 1;
pub(super) const STAMP_BYTES: usize = 8;

/// The stamp of the batch that leaves its ring at `position`. No lap before it had the same.
pub(super) fn stamp(position: u32) -> u64 {
    u64::from(position).wrapping_mul(0x9e37_79b9_7f4a_7c15) ^ u64::MAX
}

/// How a peer broke the protocol.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Violation(pub &'static str);

/// A packet as it lies in a ring.
#[derive(Clone, Copy, Debug)]
pub struct Raw<'a> {
    pub header: Header,
    pub argument: u64,
    pub payload: Bytes<'a>,
}

impl<'a> Raw<'a> {
    #[inline(always)]
    pub fn new(header: Header, argument: u64, payload: Bytes<'a>) -> Self {
        Self {
            header,
            argument,
            payload,
        }
    }

    /// The tag of a packet that begins a message.
    #[inline(always)]
    pub fn tag(&self) -> PackedTag {
        PackedTag::from_bits(self.argument)
    }

    /// The packets of a batch that left its ring at `position`. A device may deliver the header
    /// although the put of the batch has failed, and the ring then holds an earlier lap's packets.
    #[inline(always)]
    pub fn unstamp(mut self, position: u32) -> Result<Bytes<'a>, Violation> {
        if self.header.epoch() != STAMPED {
            return Ok(self.payload);
        }
        let packets = self
            .payload
            .take(self.payload.len().saturating_sub(STAMP_BYTES));
        let is_whole = self.payload.take_word() == Some(stamp(position));
        (packets.filter(|_| is_whole)).ok_or(Violation("a batch did not arrive whole"))
    }

    /// Splits the next packet off a batch.
    #[inline(always)]
    pub fn take(batch: &mut Bytes<'a>) -> Result<Self, Violation> {
        let mut take = || {
            let header = Header(batch.take_word()?);
            let argument = batch.take_word()?;
            let padded = batch.take(round_up(header.len(), 8))?;
            Some(Self::new(header, argument, padded.first(header.len())))
        };
        take().ok_or(Violation("a packet runs past the end of its batch"))
    }
}

/// Packets that are taken for as long as each is a well-formed, whole message.
pub trait WholeMessages<'a> {
    /// The next packet, if it is such a one.
    fn front(&self) -> Option<Raw<'a>>;

    /// Moves past the packet that `front` gave, whose payload had `len` bytes.
    fn skip(&mut self, len: usize);
}

/// The rest of a batch.
impl<'a> WholeMessages<'a> for Bytes<'a> {
    #[inline(always)]
    fn front(&self) -> Option<Raw<'a>> {
        Raw::take(&mut { *self })
            .ok()
            .filter(|raw| raw.header.is(Kind::Eager))
    }

    #[inline(always)]
    fn skip(&mut self, len: usize) {
        self.take(HEADER_BYTES + round_up(len, 8));
    }
}

/// How a handshake ended at the receiver.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum FinStatus {
    Delivered,
    Cancelled,
    /// The receiver is shutting down.
    Refused,
}

impl FinStatus {
    /// The header and the payload of its FIN.
    #[inline(always)]
    pub fn packet(self) -> (Header, [u8; 8]) {
        (Header::new(Kind::Fin, 0, 8), (self as u64).to_ne_bytes())
    }
}

/// What the first packet of a message says of it.
#[derive(Clone, Copy, Debug)]
pub struct MessageHead {
    pub envelope: Envelope,
    pub len: usize,
    /// The sender's handshake, or zero if it waits for no FIN.
    pub send_handshake: u64,
    pub flags: SendFlags,
}

/// A packet with its fields copied out. See [`Kind`] for their meaning.
#[derive(Clone, Copy, Debug)]
pub enum Packet<'a> {
    Eager(Envelope, Bytes<'a>),
    First(MessageHead, Bytes<'a>),
    More(Bytes<'a>),
    Rts(MessageHead, Bytes<'a>),
    Cts([u64; 2], usize, Bytes<'a>),
    Data(u64, Bytes<'a>),
    PutDone(u64),
    Fin(u64, FinStatus),
    Cancel(u64),
    Waits(u64, u64),
    Park,
    Goodbye(u64),
    Contexts(u64, bool),
    Rma(u64, Bytes<'a>),
}

impl<'a> Packet<'a> {
    #[inline(always)]
    pub fn decode(raw: Raw<'a>) -> Result<Self, Violation> {
        let (header, argument, mut payload) = (raw.header, raw.argument, raw.payload);
        let (tag, epoch) = (raw.tag(), header.epoch());
        let (envelope, (flags, plain)) = (Envelope { tag, epoch }, header.split_flags());
        let mut word = || take_words(&mut payload).map(|[word]| word);
        let length = |word: u64| match isize::try_from(word) {
            Ok(len) => Ok(len as usize),
            Err(_) => Err(Violation("a message is longer than any memory")),
        };
        let key = |rest: Bytes<'a>| match rest.len() {
            ..=taglane_transports::MAX_KEY => Ok(rest),
            _ => Err(Violation("a key is too long")),
        };
        let head = |len, send_handshake| {
            Ok(MessageHead {
                envelope,
                len: length(len)?,
                send_handshake,
                flags,
            })
        };
        let status = |word| match word {
            0 => Ok(FinStatus::Delivered),
            1 => Ok(FinStatus::Cancelled),
            2 => Ok(FinStatus::Refused),
            _ => Err(Violation("a handshake ended with an unknown verdict")),
        };
        Ok(match header {
            h if h.is(Kind::Eager) => Self::Eager(envelope, payload),
            h if h.is(Kind::More) => Self::More(payload),
            h if h.is(Kind::Data) => Self::Data(argument, payload),
            _ if plain.is(Kind::First) => Self::First(head(word()?, word()?)?, payload),
            _ if plain.is(Kind::Rts) => Self::Rts(head(word()?, word()?)?, key(payload)?),
            h if h.is(Kind::Cts) => Self::Cts([argument, word()?], length(word()?)?, key(payload)?),
            h if h.is(Kind::Fin) => Self::Fin(argument, status(word()?)?),
            h if h.is(Kind::PutDone) => Self::PutDone(argument),
            h if h.is(Kind::Cancel) => Self::Cancel(argument),
            h if h.is(Kind::Rma) => Self::Rma(argument, payload),
            h if h.is(Kind::Waits) => Self::Waits(argument, word()?),
            h if h.is(Kind::Park) => Self::Park,
            h if h.is(Kind::Goodbye) => Self::Goodbye(argument),
            h if h.is(Kind::Contexts) => Self::Contexts(argument, word()? != 0),
            _ => return Err(Violation("a packet is of an unknown kind")),
        })
    }
}

/// Splits the words that a payload starts with off it.
pub fn take_words<const N: usize>(payload: &mut Bytes<'_>) -> Result<[u64; N], Violation> {
    let mut words = [0; N];
    for word in &mut words {
        *word = (payload.take_word()).ok_or(Violation("a packet is too short"))?;
    }
    Ok(words)
}

/// Decodes arbitrary bytes as a batch and counts its packets, for fuzzing.
pub fn decode_batch(bytes: &[u8]) -> Result<usize, &'static str> {
    let (mut batch, mut count) = (Bytes::from(bytes), 0);
    while !batch.is_empty() {
        Raw::take(&mut batch)
            .and_then(Packet::decode)
            .map_err(|v| v.0)?;
        count += 1;
    }
    Ok(count)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn batch(kind: Kind, len: usize, words: &[u64]) -> Vec<u8> {
        let head = [Header::new(kind, 0, len).0, 0];
        head.iter()
            .chain(words)
            .flat_map(|w| w.to_ne_bytes())
            .collect()
    }

    #[test]
    fn header_fields_are_independent() {
        let header = Header::new(Kind::Batch, 0xfffe, (1 << 23) - 1).placed(0xfffd, false);
        assert!(header.is(Kind::Batch) && !header.wraps());
        let fields = (header.epoch(), header.len(), header.sequence());
        assert_eq!(fields, (0xfffe, (1 << 23) - 1, 0xfffd));
    }

    #[test]
    fn malformed_packets_are_named() {
        assert_eq!(decode_batch(&batch(Kind::First, 16, &[5, 0])), Ok(1));
        for (bytes, complaint) in [
            (batch(Kind::Eager, 9, &[0]), "past the end"),
            (batch(Kind::First, 8, &[5]), "too short"),
            (batch(Kind::First, 16, &[u64::MAX, 0]), "longer than"),
            (batch(Kind::Fin, 16, &[3, 0]), "verdict"),
            (batch(Kind::Batch, 0, &[]), "unknown kind"),
        ] {
            assert!(decode_batch(&bytes).unwrap_err().contains(complaint));
        }
    }
}
