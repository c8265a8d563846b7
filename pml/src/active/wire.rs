//! What an active message carries.
//!
//! ```text
//! message  | header | up to 16 arguments | a medium payload, or the text of a refusal | padding |
//!
//! header   63      48 47    32 31     25    24     23       16 15     8 7    0
//!          | answers | window | padding | is long | arguments | handler | kind |
//! ```
//!
//! The padding makes it whole words, which is what the receiver's aligned buffer takes.

use crate::{Error, Result};

/// As many as GASNet has.
pub(crate) const MAX_ARGUMENTS: usize = 16;

/// With this much a message is still eager on every transport between ranks. More would let one
/// sender that computes hold up the single receive, and raise what a credit may cost.
pub(crate) const MAX_MEDIUM: usize = 4096;

/// The words of the longest message.
pub(super) const MAX_WORDS: usize = 1 + MAX_ARGUMENTS + MAX_MEDIUM / 8;

/// The bytes that go with the arguments of an active message. The call copies or sends them before
/// it returns.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Payload<'a> {
    /// A short message has none.
    None,
    /// Up to 4,096 bytes, which are lent to the handler.
    Medium(&'a [u8]),
    /// Any number of bytes, which land at this offset of the target's window before its handler
    /// runs.
    Long(&'a [u8], usize),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Kind {
    Request,
    Reply,
    /// It answers requests whose handlers did not reply.
    Acknowledgement,
    /// It answers a request that could not be handled, and says why.
    Refusal,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Header {
    pub kind: Kind,
    pub handler: u8,
    /// The context of the window that a long payload is put to.
    pub window: Option<u16>,
    /// How many of the receiver's requests it answers.
    pub answers: u16,
}

impl Header {
    pub fn new(kind: Kind, handler: u8) -> Self {
        Self {
            kind,
            handler,
            window: None,
            answers: u16::from(kind != Kind::Request),
        }
    }
}

/// A message's parts.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Packet<'a> {
    pub header: Header,
    pub arguments: &'a [u64],
    pub bytes: &'a [u8],
}

impl<'a> Packet<'a> {
    /// A request or a reply, unless it is past a limit. A long one still needs its window named.
    pub fn new(header: Header, arguments: &'a [u64], payload: Payload<'a>) -> Result<Self> {
        let bytes = match payload {
            Payload::Medium(bytes) => bytes,
            Payload::None | Payload::Long(..) => &[],
        };
        match (arguments.len(), bytes.len()) {
            (..=MAX_ARGUMENTS, ..=MAX_MEDIUM) => Ok(Self {
                header,
                arguments,
                bytes,
            }),
            (..=MAX_ARGUMENTS, len) => Err(Error::Invalid(format!(
                "a medium payload of {len} bytes is over {MAX_MEDIUM}; send a long one"
            ))),
            (count, _) => Err(Error::Invalid(format!(
                "an active message has {count} arguments, and may have {MAX_ARGUMENTS}"
            ))),
        }
    }

    /// Replaces what `to` holds.
    pub fn encode(&self, to: &mut Vec<u8>) {
        let (header, padding) = (self.header, self.bytes.len().wrapping_neg() % 8);
        let word = header.kind as u64
            | u64::from(header.handler) << 8
            | (self.arguments.len() as u64) << 16
            | header.window.map_or(0, |id| 1 << 24 | u64::from(id) << 32)
            | (padding as u64) << 25
            | u64::from(header.answers) << 48;
        to.clear();
        to.extend_from_slice(&word.to_ne_bytes());
        to.extend_from_slice(bytemuck::cast_slice(self.arguments));
        to.extend_from_slice(self.bytes);
        to.resize(to.len() + padding, 0);
    }

    /// The message in `words`, if it is well formed.
    pub fn decode(words: &'a [u64]) -> Option<Self> {
        use Kind::{Acknowledgement, Refusal, Reply, Request};
        let (&word, rest) = words.split_first()?;
        let header = Header {
            kind: *[Request, Reply, Acknowledgement, Refusal].get(usize::from(word as u8))?,
            handler: (word >> 8) as u8,
            window: (word >> 24 & 1 == 1).then_some((word >> 32) as u16),
            answers: (word >> 48) as u16,
        };
        let count = usize::from((word >> 16) as u8);
        let (arguments, rest) = rest.split_at_checked(count)?;
        let len = size_of_val(rest).checked_sub((word >> 25 & 7) as usize)?;
        let bytes = &bytemuck::cast_slice(rest)[..len];
        Self::new(header, arguments, Payload::Medium(bytes)).ok()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_message_survives_and_a_damaged_one_is_refused() {
        let header = Header {
            window: Some(u16::MAX),
            ..Header::new(Kind::Reply, 255)
        };
        let packet = Packet::new(header, &[1, u64::MAX], Payload::Medium(b"eleven byte")).unwrap();
        let (mut bytes, mut words) = (Vec::new(), vec![0u64; MAX_WORDS]);
        packet.encode(&mut bytes);
        bytemuck::cast_slice_mut(&mut words)[..bytes.len()].copy_from_slice(&bytes);
        assert_eq!(Packet::decode(&words[..bytes.len() / 8]), Some(packet));
        for len in [0, 2, 3, MAX_WORDS] {
            assert_eq!(Packet::decode(&words[..len]), None);
        }
        for word in [4, 17 << 16, 255 << 16] {
            words[0] = word;
            assert_eq!(Packet::decode(&words[..300]), None);
        }
    }
}
