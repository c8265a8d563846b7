//! Starting receives, and probing.

use taglane_request::{Buffer, Flags, Id, Status};
use taglane_tag::{Context, PackedTag, Pattern, Rank, Tag};
use taglane_transports::{Peer, Protection};

use super::Engine;
use super::inbound::status_of;
use super::request::{ANY_PEER, Place, Role};
use super::store::Arrival;
use super::wire::Verdict;
use crate::{Error, Result};

/// The largest count of a counted receive, each unit of which takes an entry in the posted queue.
pub(crate) const MAX_COUNT: u32 = 1 << 24;

/// The handle of a message that a matched probe has taken.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct MessageId(pub Id);

/// A message that has left its queue and has no receive yet.
#[derive(Debug)]
pub(super) enum Claimed {
    Arrived(PackedTag, Arrival),
    /// The abandoned receive that holds it.
    Returned(Id),
    /// The empty message of the null rank.
    Null,
}

impl Claimed {
    pub fn len(&self, requests: &taglane_request::Table<super::request::Request>) -> usize {
        match self {
            Self::Arrived(_, arrival) => arrival.len,
            Self::Returned(holder) => requests[*holder].status.len(),
            Self::Null => 0,
        }
    }
}

impl Engine {
    /// The peer and pattern of a receive, or `None` for the null rank.
    #[inline(always)]
    fn select(
        &self,
        context: Context,
        from: Option<u32>,
        tag: Option<Tag>,
    ) -> Result<Option<(Peer, Pattern)>> {
        let members = self.members(context);
        let Some(from) = from else {
            return match members.size() {
                0 => Err(Error::Stale),
                _ => Ok(Some((ANY_PEER, Pattern::new(tag, None, context)))),
            };
        };
        match (members.get(from), Rank::new(from)) {
            (Some(peer), Ok(rank)) => Ok(Some((peer, Pattern::new(tag, Some(rank), context)))),
            _ => self.expect_null(context, from).map(|()| None),
        }
    }

    /// Starts a receive. `None` is the wildcard, and `from` may be the null rank.
    #[inline(always)]
    pub fn irecv(
        &mut self,
        context: Context,
        from: Option<u32>,
        tag: Option<Tag>,
        buffer: Buffer,
    ) -> Result<Id> {
        match from.and_then(|from| self.try_post(context, from, tag, buffer, None)) {
            Some(id) => Ok(id),
            None => self.post(context, from, tag, buffer),
        }
    }

    #[inline(never)]
    fn post(
        &mut self,
        context: Context,
        from: Option<u32>,
        tag: Option<Tag>,
        buffer: Buffer,
    ) -> Result<Id> {
        let Some((peer, pattern)) = self.select(context, from, tag)? else {
            return self.completed_request();
        };
        let id = self.create(Flags::ACTIVE, peer, Role::Receive(pattern), buffer)?;
        self.start_receive(id, peer, pattern);
        Ok(id)
    }

    /// Makes a persistent receive.
    pub fn recv_init(
        &mut self,
        context: Context,
        from: Option<u32>,
        tag: Option<Tag>,
        buffer: Buffer,
    ) -> Result<Id> {
        let Some((peer, pattern)) = self.select(context, from, tag)? else {
            return self.create(Flags::PERSISTENT, ANY_PEER, Role::Null, buffer);
        };
        let id = self.create(Flags::PERSISTENT, peer, Role::Receive(pattern), buffer)?;
        // A peer that is gone may have left messages, so only a start can tell.
        if peer != ANY_PEER && self.connect(peer).is_ok() {
            self.pin_for_life(id, Protection::ReadWrite);
        }
        Ok(id)
    }

    /// Makes a persistent receive that completes after `count` empty messages, with the status
    /// of the last. Those that it had counted are not given back if it is cancelled.
    pub fn counted_init(
        &mut self,
        context: Context,
        from: Option<u32>,
        tag: Option<Tag>,
        count: u32,
    ) -> Result<Id> {
        if !(1..=MAX_COUNT).contains(&count) {
            return Err(Error::Invalid(format!(
                "a count must be at least 1 and at most {MAX_COUNT}"
            )));
        }
        let id = self.recv_init(context, from, tag, Buffer::EMPTY)?;
        if count > 1 {
            let request = &mut self.requests[id];
            request.flags.insert(Flags::COUNTED);
            request.rare().count = (count, 0);
        }
        Ok(id)
    }

    /// A counted receive stands in the posted queue once for each message that it lacks.
    pub(super) fn start_counted(&mut self, id: Id, pattern: Pattern) {
        let request = &mut self.requests[id];
        let (peer, count) = (request.peer, request.rare().count.0);
        request.rare().count.1 = count;
        let others = self.posted.len();
        for _ in 0..count {
            self.start_receive(id, peer, pattern);
            if !self.is_active(id) {
                // It has run out of memory, if it had been posted at all.
                if self.posted.len() > others {
                    self.posted.drain_where(|_, &posted| posted == id);
                }
                break;
            }
        }
    }

    /// Counts one message, and says whether it was the last.
    #[cold]
    pub(super) fn count_message(&mut self, id: Id) -> bool {
        let request = &mut self.requests[id];
        let lacking = &mut request.rare().count.1;
        *lacking -= 1;
        *lacking == 0
    }

    #[inline(always)]
    pub(super) fn start_receive(&mut self, id: Id, peer: Peer, pattern: Pattern) {
        self.trace_start(id);
        if !(self.unexpected.is_empty() && self.returned.is_empty())
            && self.match_waiting(id, pattern)
        {
            return;
        }
        if peer == ANY_PEER {
            self.contexts[pattern.context().get() as usize].note_wildcard();
        } else if let Err(error) = self.connect(peer) {
            return self.fail(id, error);
        }
        if let Err(cause) = self.posted.reserve_one() {
            return self.fail(id, Error::no_memory(cause));
        }
        self.requests[id].place = Place::Posted(self.posted.push(pattern, id));
        self.peaks.note_posted(self.posted.len());
    }

    #[inline(never)]
    fn match_waiting(&mut self, id: Id, pattern: Pattern) -> bool {
        let claimed = self.claim(pattern);
        claimed.map(|claimed| self.deliver(id, claimed)).is_some()
    }

    /// Takes the oldest eligible message out of its queue.
    #[inline(always)]
    fn claim(&mut self, pattern: Pattern) -> Option<Claimed> {
        if !self.returned.is_empty()
            && let Some((order, _)) = self.oldest_if_returned(pattern)
        {
            return self.returned.remove(order).map(|(_, message)| message);
        }
        let (tag, arrival) = self.unexpected.take(pattern)?;
        Some(Claimed::Arrived(tag, arrival))
    }

    #[inline(always)]
    pub(super) fn deliver(&mut self, id: Id, claimed: Claimed) {
        let request = &mut self.requests[id];
        request.place = Place::Committed;
        let (tag, arrival) = match claimed {
            Claimed::Arrived(tag, arrival) => (tag, arrival),
            Claimed::Returned(holder) => return self.inherit(id, holder),
            Claimed::Null => return self.complete(id),
        };
        (request.status, request.order) = (status_of(tag, arrival.len), arrival.order);
        request.stamp = arrival.stamp;
        let bytes = arrival.kept.as_slice().into();
        if arrival.announced {
            self.accept_announced(id, arrival.peer, arrival.sender, bytes);
        } else {
            request.buffer.write(0, bytes);
            self.answer(arrival.peer, arrival.sender, Verdict::Delivered);
            self.complete_receive(id);
        }
        self.store.release(arrival.kept);
        if arrival.sender != 0 {
            self.settle();
        }
    }

    /// The status of the oldest eligible message that has arrived. It does not poll. With no
    /// such message, and nobody left who could send one, it is an error.
    pub fn peek(
        &mut self,
        context: Context,
        from: Option<u32>,
        tag: Option<Tag>,
    ) -> Result<Option<Status>> {
        let Some((peer, pattern)) = self.select(context, from, tag)? else {
            return Ok(Some(Status::EMPTY));
        };
        self.stall.forget_probe(pattern);
        if let Some((_, status)) = self.oldest_if_returned(pattern) {
            return Ok(Some(status));
        }
        if let Some((tag, arrival)) = self.unexpected.peek(pattern) {
            return Ok(Some(status_of(tag, arrival.len)));
        }
        match peer {
            _ if self.closing => return Err(Error::Closed),
            ANY_PEER => {
                self.contexts[context.get() as usize].note_wildcard();
                self.check_deserted(context)?
            }
            _ => self.connect(peer)?,
        }
        self.stall.note_probe(pattern, peer);
        Ok(None)
    }

    /// As [`peek`](Self::peek), and takes the message so that no other receive can.
    pub fn claim_message(
        &mut self,
        context: Context,
        from: Option<u32>,
        tag: Option<Tag>,
    ) -> Result<Option<(MessageId, Status)>> {
        let Some(status) = self.peek(context, from, tag)? else {
            return Ok(None);
        };
        let id = self
            .claimed
            .insert(Claimed::Null)
            .map_err(Error::no_memory)?;
        if let Some((_, pattern)) = self.select(context, from, tag)? {
            self.claimed[id] = self.claim(pattern).expect("the message was just seen");
        }
        Ok(Some((MessageId(id), status)))
    }

    /// Starts the receive of a claimed message, which cannot be cancelled.
    pub fn receive_message(&mut self, message: MessageId, buffer: Buffer) -> Result<Id> {
        if self.closing {
            return Err(Error::Closed);
        }
        self.claimed.get(message.0).ok_or(Error::Stale)?;
        let id = self.create(Flags::ACTIVE, ANY_PEER, Role::Other, buffer)?;
        let claimed = self.claimed.remove(message.0).ok_or(Error::Stale)?;
        self.trace_start(id);
        self.deliver(id, claimed);
        Ok(id)
    }

    /// Drops the waiting messages whose tags are chosen.
    pub(super) fn discard_messages(
        &mut self,
        chosen: impl Fn(PackedTag) -> bool,
        verdict: Verdict,
    ) {
        for (_, arrival) in self.unexpected.drain_where(|tag, _| chosen(tag)) {
            self.discard(arrival, verdict);
        }
        for (_, message) in self.returned.drain_where(chosen) {
            match message {
                Claimed::Arrived(_, arrival) => self.discard(arrival, verdict),
                Claimed::Returned(holder) => self.release_holder(holder),
                Claimed::Null => {}
            }
        }
        self.settle();
    }
}
