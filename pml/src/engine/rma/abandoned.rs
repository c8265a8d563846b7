//! Locks that nobody can get any more, because a living rank will never return its ticket.
//!
//! Waiters find the claim of a rank that has gone by themselves. One that lives, but has lost the
//! lock's member, has failed in its wait or has panicked, may have no way to reach the lock. So it
//! tells every member.

use taglane_request::{Bytes, Id};
use taglane_transports::Peer;

use super::packets::{ABANDONED, LONGEST_CAUSE, shortened};
use super::state::Rma;
use crate::engine::peers::channel::wire::{Violation, take_words};
use crate::error::{Departure, Error, Result};

// The kinds of error in the packet. Those from `GONE` on are by a rank's departure.
const OWN: u64 = 0;
const CLOSED: u64 = 1;
const GONE: u64 = 2;

impl Rma<'_> {
    /// An error if the lock at the far end of a channel is known to have been abandoned.
    #[inline(always)]
    pub(super) fn check_lock(&self, id: Id) -> Result<()> {
        let abandoned = self.state.channels[id].atomics.abandoned.as_deref();
        abandoned.map_or(Ok(()), |error| Err(error.clone()))
    }

    /// Fails every wait for the lock at the far end of a channel, on every member, since this rank
    /// may have a ticket that it cannot return.
    #[cold]
    pub fn abandon_lock(&mut self, id: Id, error: &Error) {
        let (own, channel) = (self.parts.peers.rank(), &mut self.state.channels[id]);
        // Whoever abandoned it first has told the others, and so has a member that closed its window.
        let is_known = channel.atomics.abandoned.is_some() || channel.closing.received;
        if is_known || self.parts.requests.is_closed() {
            return;
        }
        let (kind, rank, cause) = match error {
            Error::PeerGone {
                rank,
                cause,
                departure,
            } => (
                GONE + *departure as u64,
                *rank,
                format!("{cause} (as rank {own} found when it used a lock)"),
            ),
            &Error::PeerClosed { rank } => (CLOSED, rank, String::new()),
            error => (OWN, own, error.to_string()),
        };
        let cause = shortened(&cause);
        channel.atomics.abandoned = Some(Box::new(decode(kind, rank, cause.into())));
        let window = self.state.windows.get(&channel.wanted.context());
        let members = window.map_or(Vec::new(), |window| window.members.clone());
        let Some(owner) = members.iter().position(|&member| member == id) else {
            return;
        };
        for member in members {
            let channel = &self.state.channels[member];
            if let Some(end) = (channel.remote).filter(|_| channel.peer != own) {
                let words = [end.id, owner as u64, kind, rank.into()];
                self.queue_advisory(channel.peer, ABANDONED, &words, cause.as_bytes());
            }
        }
    }

    /// The packet may come after its window has been closed here.
    pub(super) fn handle_abandoned(
        &mut self,
        peer: Peer,
        mut payload: Bytes<'_>,
    ) -> Result<(), Violation> {
        let [channel, owner, kind, rank] = take_words(&mut payload)?;
        let mut text = Vec::new();
        payload.first(LONGEST_CAUSE).append_to(&mut text);
        let error = decode(kind, rank as u32, String::from_utf8_lossy(&text).into());
        if let Ok(id) = self.channel_named(peer, channel)
            && let Some(window) =
                (self.state.windows).get(&self.state.channels[id].wanted.context())
            && window.members.contains(&id)
            && let Some(&lock) = window.members.get(owner as usize)
            && let Some(lock) = self.state.channels.get_mut(lock)
        {
            lock.atomics.abandoned.get_or_insert(Box::new(error));
        }
        Ok(())
    }
}

fn decode(kind: u64, rank: u32, cause: String) -> Error {
    match kind {
        OWN => Error::Abandoned { rank, cause },
        CLOSED => Error::PeerClosed { rank },
        GONE.. => Error::PeerGone {
            rank,
            cause,
            departure: Departure::from_number(kind - GONE),
        },
    }
}
