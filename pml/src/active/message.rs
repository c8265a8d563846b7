//! What a handler is given, which is all of the library that it may use.
#![allow(unsafe_code)]

use std::fmt;
use std::ops::Range;

use super::outbox::Outbox;
use super::wire::{Header, Kind, Packet, Payload};
use crate::engine::rma::order;
use crate::{Error, Result};

/// A reply that leaves when its handler has returned.
#[derive(Default)]
pub(super) struct Reply {
    /// It is empty if there is none.
    pub encoded: Vec<u8>,
    /// A copy of a long payload, and its offset.
    pub long: Option<(Vec<u8>, usize)>,
}

/// A request or reply, as its handler sees it.
pub struct ActiveMessage<'a> {
    pub(super) source: u32,
    pub(super) packet: Packet<'a>,
    pub(super) landed: Option<Range<usize>>,
    pub(super) outbox: &'a Outbox,
    pub(super) reply: &'a mut Reply,
}

impl<'a> ActiveMessage<'a> {
    /// The rank that sent it.
    pub fn source(&self) -> u32 {
        self.source
    }

    /// Its arguments.
    pub fn arguments(&self) -> &'a [u64] {
        self.packet.arguments
    }

    /// A medium payload, aligned to 8 bytes. It is empty for the other kinds.
    pub fn payload(&self) -> &'a [u8] {
        self.packet.bytes
    }

    /// The bytes of this rank's window in which a long payload has landed.
    pub fn landed(&self) -> Option<Range<usize>> {
        self.landed.clone()
    }

    /// Copies the bytes of this rank's window at `offset` into `to`.
    pub fn read_window(&self, offset: usize, to: &mut [u8]) -> Result<()> {
        let (window, len) = (self.outbox.window()?, to.len());
        let size = window.len();
        if offset > size || len > size - offset {
            return Err(Error::Invalid(format!(
                "{len} bytes at byte {offset} are outside a window of {size}"
            )));
        }
        // SAFETY: the range is inside the window, and whatever a peer leaves there is bytes.
        unsafe { order::load(window.as_ptr().add(offset), to.as_mut_ptr(), len) };
        Ok(())
    }

    /// Has a handler run on the source, once this one has returned. A request takes one reply at
    /// most, and a reply takes none. It never waits.
    pub fn reply(&mut self, handler: u8, arguments: &[u64], payload: Payload<'_>) -> Result<()> {
        if self.packet.header.kind != Kind::Request {
            return Err(Error::Invalid("a reply cannot be replied to".into()));
        }
        if !self.reply.encoded.is_empty() {
            return Err(Error::Invalid("the request has a reply already".into()));
        }
        let header = Header::new(Kind::Reply, handler);
        let packet = (self.outbox).prepare(self.source, header, arguments, payload)?;
        if let Payload::Long(bytes, offset) = payload {
            let mut copy = Vec::new();
            (copy.try_reserve_exact(bytes.len())).map_err(Error::no_memory)?;
            copy.extend_from_slice(bytes);
            self.reply.long = Some((copy, offset));
        }
        packet.encode(&mut self.reply.encoded);
        Ok(())
    }
}

impl fmt::Debug for ActiveMessage<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ActiveMessage")
            .field("source", &self.source)
            .field("handler", &self.packet.header.handler)
            .field("arguments", &self.packet.arguments)
            .finish()
    }
}
