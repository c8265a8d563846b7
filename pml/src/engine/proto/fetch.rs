//! Fetching a message from its sender into the engine's own memory, before any receive has it.

use taglane_request::Id;
use taglane_tag::PackedTag;

use super::parts::Parts;
use super::rendezvous;
use crate::engine::matching::{Body, Message};
use crate::engine::requests::Requests;
use crate::error::Result;

/// The receive that fetches a message, and the message as it was before.
#[must_use]
pub(super) struct Fetch(Id, Message);

impl Fetch {
    /// Gives a message that is still at its sender a buffer. It keeps its place in its queue.
    pub fn prepare(requests: &mut Requests, message: &mut Message) -> Result<Self> {
        let (peer, arrival) = (message.peer, message.as_match(PackedTag::default()));
        let id = requests.create_requeued(peer, arrival)?;
        let fetched = Message::new(peer, arrival, 0, Body::Fetched(id));
        Ok(Self(id, std::mem::replace(message, fetched)))
    }

    /// Answers the message's RTS.
    pub fn start(self, parts: &mut Parts) {
        let Self(id, message) = self;
        let (peer, handshake) = (message.peer, message.send_handshake);
        if let Body::Rts(key, attended) = message.body {
            parts.matcher.budget_mut().charge_fetched(peer, message.len);
            rendezvous::accept_rts(parts, id, peer, handshake, key.bytes(), attended);
            parts.release(peer, key);
        }
    }
}
