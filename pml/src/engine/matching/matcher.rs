//! The queues: posted receives, and unexpected, requeued and claimed messages.

use std::collections::{HashMap, VecDeque};

use taglane_request::{Bytes, Id, Table};
use taglane_tag::{Envelope, PackedTag, Pattern, Posted, Requeued, Ticket, Unexpected};
use taglane_transports::Peer;

use super::budget::{Budget, Payload};
use super::contexts::Contexts;
use crate::engine::diag::trace::Serial;
use crate::engine::requests::Match;
use crate::error::{Error, Result};

/// A message that no receive has.
#[derive(Debug)]
pub struct Message {
    pub peer: Peer,
    pub len: usize,
    /// The sender's handshake, or zero if it waits for no FIN.
    pub send_handshake: u64,
    pub body: Body,
    /// Its number among all arrivals.
    pub order: u64,
    pub serial: Serial,
}

/// Where the bytes of a [`Message`] are.
#[derive(Debug)]
pub enum Body {
    /// They came eagerly, and this is a copy.
    Eager(Payload),
    /// They are still at the sender. This is the key from its RTS, which may be empty, and whether
    /// the sender stays in the library.
    Rts(Payload, bool),
    /// They are, or will be, in the buffer of this receive, which was dropped after it matched.
    Requeued(Id),
    /// They are, or will be, in the buffer of this receive, which the engine made to fetch them.
    Fetched(Id),
}

impl Message {
    #[inline(always)]
    pub fn new(peer: Peer, arrival: Match, send_handshake: u64, body: Body) -> Self {
        Self {
            peer,
            len: arrival.len,
            send_handshake,
            body,
            order: arrival.order,
            serial: arrival.serial,
        }
    }

    #[inline(always)]
    pub fn as_match(&self, tag: PackedTag) -> Match {
        Match::new(tag, self.len, self.order, self.serial)
    }
}

#[derive(Default)]
pub struct Matcher {
    contexts: Contexts,
    posted: Posted<Id>,
    unexpected: Unexpected<Message>,
    /// Messages whose receive or matched probe was dropped. They keep their place in the order of
    /// arrival, so a search looks here and in `unexpected`, and takes the older.
    requeued: Requeued<Message>,
    /// What matched probes have taken. The null rank's message is `None`.
    claimed: Table<Option<(PackedTag, Message)>>,
    /// From a sender and its handshake to its message's arrival number and unexpected ticket. It
    /// is filled only when a cancel comes, and an entry outlives its message.
    cancellable: HashMap<(Peer, u64), (u64, Ticket)>,
    /// The arrivals up to this number are in `cancellable`.
    indexed: u64,
    /// How many messages have been matched or queued.
    arrivals: u64,
    budget: Budget,
    /// The unexpected messages whose senders wait only for the budget, oldest first, by arrival
    /// number and ticket. An entry outlives its message.
    held: VecDeque<(u64, Ticket)>,
    /// The most receives that have ever waited at once, and the most messages.
    peaks: (usize, usize),
}

impl Matcher {
    pub fn new(budget: usize, ranks: u32) -> Self {
        let (budget, empty) = (Budget::new(budget, ranks), Self::default());
        Self { budget, ..empty }
    }

    #[inline(always)]
    pub fn contexts(&self) -> &Contexts {
        &self.contexts
    }

    pub fn contexts_mut(&mut self) -> &mut Contexts {
        &mut self.contexts
    }

    #[inline(always)]
    pub fn budget(&self) -> &Budget {
        &self.budget
    }

    #[inline(always)]
    pub fn budget_mut(&mut self) -> &mut Budget {
        &mut self.budget
    }

    /// The most receives that have ever waited at once, and the most messages.
    pub fn peaks(&self) -> (usize, usize) {
        self.peaks
    }

    // Receives.

    #[inline(always)]
    pub fn posted(&self) -> &Posted<Id> {
        &self.posted
    }

    /// Puts a receive that no waiting message matches behind the others.
    #[inline(always)]
    pub fn post(&mut self, pattern: Pattern, id: Id) -> Result<Ticket> {
        self.posted.reserve_one().map_err(Error::no_memory)?;
        Ok(self.post_reserved(pattern, id))
    }

    /// Whether a receive from `peer` can be posted with no search and no allocation.
    #[inline(always)]
    pub fn can_post_at_once(&self, peer: Peer, pattern: Pattern) -> bool {
        self.surely_lacks(peer, pattern) && self.posted.has_vacancy()
    }

    /// As [`post`](Self::post), when the queue is known to have room.
    #[inline(always)]
    pub fn post_reserved(&mut self, pattern: Pattern, id: Id) -> Ticket {
        let ticket = self.posted.push(pattern, id);
        if self.posted.len() > self.peaks.0 {
            self.peaks.0 = self.posted.len();
        }
        ticket
    }

    pub fn unpost(&mut self, ticket: Ticket) {
        self.posted.remove(ticket);
    }

    pub fn unpost_where(&mut self, mut chosen: impl FnMut(Pattern, Id) -> bool) -> Vec<Id> {
        self.posted.drain_where(|pattern, &id| chosen(pattern, id))
    }

    /// Takes the oldest receive that accepts an arriving message, and numbers that message.
    #[inline(always)]
    pub fn match_arrival(&mut self, peer: Peer, envelope: Envelope) -> Option<(Id, u64)> {
        if !self.contexts.is_current(peer, envelope) {
            return None;
        }
        Some((self.posted.take(envelope.tag)?, self.next_order()))
    }

    /// The fast path of [`match_arrival`](Self::match_arrival), for a message that is known to be
    /// current. It offers it only to the oldest receive of all, which `deliver` may refuse.
    #[inline(always)]
    pub fn match_oldest(&mut self, tag: PackedTag, deliver: impl FnOnce(Id, u64) -> bool) -> bool {
        let matched = (self.posted).take_head_if(tag, |&id| deliver(id, self.arrivals + 1));
        if matched {
            self.arrivals += 1;
        }
        matched
    }

    /// Counts a message that a fast path has given to the receive with this ticket.
    #[inline(always)]
    pub fn note_match(&mut self, ticket: Ticket) {
        self.arrivals += 1;
        self.posted.remove(ticket);
    }

    // Messages.

    /// How many messages have been matched or queued.
    #[inline(always)]
    pub fn arrivals(&self) -> u64 {
        self.arrivals
    }

    #[inline(always)]
    pub fn next_order(&mut self) -> u64 {
        self.arrivals += 1;
        self.arrivals
    }

    /// How many messages wait for a receive.
    #[inline(always)]
    pub fn waiting(&self) -> usize {
        self.unexpected.len() + self.requeued.len()
    }

    /// Whether it is plain that none of those is from `peer`.
    #[inline(always)]
    pub fn has_none_from(&self, peer: Peer) -> bool {
        self.waiting() == 0 || self.requeued.is_empty() && self.budget.share(peer) == 0
    }

    /// Whether it is plain that a receive from `peer` would take none of those.
    #[inline(always)]
    pub fn surely_lacks(&self, peer: Peer, pattern: Pattern) -> bool {
        self.has_none_from(peer) || self.has_few_and_none(pattern)
    }

    /// Whether a short look shows that `pattern` accepts none of those.
    #[inline(always)]
    pub fn has_few_and_none(&self, pattern: Pattern) -> bool {
        self.requeued.is_empty() && self.unexpected.surely_lacks(pattern)
    }

    pub fn messages(&self) -> impl Iterator<Item = (PackedTag, &Message)> {
        self.requeued.iter().chain(self.unexpected.iter())
    }

    /// Whether there is memory for the next [`push`](Self::push).
    #[inline(always)]
    pub fn reserve(&mut self) -> bool {
        self.unexpected.reserve_one().is_ok()
    }

    /// Queues the latest arrival, which no receive accepts.
    #[inline(always)]
    pub fn push(&mut self, tag: PackedTag, message: Message) -> Ticket {
        let ticket = self.unexpected.push(tag, message);
        self.peaks.1 = self.peaks.1.max(self.unexpected.len());
        ticket
    }

    /// Notes that the latest arrival, which has this ticket, is held back at its sender.
    pub fn hold(&mut self, ticket: Ticket) {
        if self.held.len() > 2 * self.unexpected.len() {
            let unexpected = &mut self.unexpected;
            (self.held)
                .retain(|&(order, at)| unexpected.get_mut(at).is_some_and(|m| m.order == order));
        }
        self.held.push_back((self.arrivals, ticket));
    }

    /// Whether any message is held back.
    pub fn has_held(&mut self) -> bool {
        while let Some(&(order, ticket)) = self.held.front() {
            if (self.unexpected.get_mut(ticket)).is_some_and(|message| message.order == order) {
                return true;
            }
            self.held.pop_front();
        }
        false
    }

    /// The ticket of the oldest such message, which then no longer counts as one.
    pub fn next_held(&mut self) -> Option<Ticket> {
        self.has_held()
            .then(|| self.held.pop_front())?
            .map(|(_, ticket)| ticket)
    }

    /// The unexpected message that has a ticket.
    pub fn unexpected_mut(&mut self, ticket: Ticket) -> &mut Message {
        self.unexpected
            .get_mut(ticket)
            .expect("the message is queued")
    }

    /// The arrival number of the oldest eligible message, if that is a requeued one.
    #[inline(never)]
    fn oldest_if_requeued(&mut self, pattern: Pattern) -> Option<u64> {
        let (order, ..) = self.requeued.oldest(pattern)?;
        let rival = self.unexpected.peek(pattern);
        (rival.is_none_or(|(_, message)| order < message.order)).then_some(order)
    }

    /// The oldest eligible message.
    #[inline(always)]
    pub fn peek(&mut self, pattern: Pattern) -> Option<(PackedTag, &Message)> {
        match !self.requeued.is_empty() && self.oldest_if_requeued(pattern).is_some() {
            true => (self.requeued.oldest(pattern)).map(|(_, tag, message)| (tag, message)),
            false => self.unexpected.peek(pattern),
        }
    }

    /// Takes the oldest eligible message out of its queue.
    #[inline(always)]
    pub fn take(&mut self, pattern: Pattern) -> Option<(PackedTag, Message)> {
        if !self.requeued.is_empty()
            && let Some(order) = self.oldest_if_requeued(pattern)
        {
            return self.requeued.remove(order);
        }
        self.unexpected.take(pattern)
    }

    /// The fast path of [`take`](Self::take), which leaves the message unless it is `wanted`.
    #[inline(always)]
    pub fn take_if(
        &mut self,
        pattern: Pattern,
        wanted: impl Fn(&Message) -> bool,
    ) -> Option<(PackedTag, Message)> {
        (self.requeued.is_empty()).then(|| self.unexpected.take_if(pattern, wanted))?
    }

    /// Takes out the waiting messages whose tags and senders are chosen.
    pub fn take_where(
        &mut self,
        chosen: impl Fn(PackedTag, &Message) -> bool,
    ) -> Vec<(PackedTag, Message)> {
        let mut taken = self.requeued.drain_where(&chosen);
        taken.extend(self.unexpected.drain_where(chosen));
        taken
    }

    /// Puts a message back. If a posted receive accepts it, that is given instead, with it.
    pub fn requeue(&mut self, tag: PackedTag, message: Message) -> Option<(Id, Message)> {
        if let Some(id) = self.posted.take(tag) {
            return Some((id, message));
        }
        if message.send_handshake != 0 {
            let place = (message.order, Ticket::default());
            self.cancellable
                .insert((message.peer, message.send_handshake), place);
        }
        self.requeued.insert(message.order, tag, message);
        None
    }

    /// Takes out the waiting message whose sender has this handshake.
    pub fn take_cancelled(&mut self, peer: Peer, send_handshake: u64) -> Option<Message> {
        if self.cancellable.len() > 2 * self.waiting() {
            let requeued = &self.requeued;
            (self.cancellable).retain(|_, (order, _)| requeued.get(*order).is_some());
            self.indexed = 0;
        }
        let newer = self.unexpected.newest_first();
        let newer = newer.take_while(|(_, message)| message.order > self.indexed);
        for (ticket, message) in newer.filter(|(_, message)| message.send_handshake != 0) {
            (self.cancellable).insert(
                (message.peer, message.send_handshake),
                (message.order, ticket),
            );
        }
        self.indexed = self.arrivals;
        let (order, ticket) = self.cancellable.remove(&(peer, send_handshake))?;
        let is_it = |message: &mut Message| {
            (message.order, message.send_handshake) == (order, send_handshake)
        };
        if (self.unexpected.get_mut(ticket)).is_some_and(is_it) {
            return self.unexpected.remove(ticket);
        }
        // One that matched and was then requeued has the same number, but no handshake.
        self.requeued
            .get(order)
            .filter(|message| message.send_handshake == send_handshake)?;
        self.requeued.remove(order).map(|(_, message)| message)
    }

    // Matched probes.

    /// Sets the oldest message that `pattern` accepts aside, and gives its handle.
    pub fn claim(&mut self, pattern: Option<Pattern>) -> Result<Id> {
        let id = self.claimed.insert(None).map_err(Error::no_memory)?;
        self.claimed[id] = pattern.and_then(|pattern| self.take(pattern));
        Ok(id)
    }

    /// Sets a copy of an arriving message aside, which no receive accepts and no older one rivals.
    /// Without memory it does nothing.
    #[inline(always)]
    pub fn claim_arrival(&mut self, peer: Peer, tag: PackedTag, bytes: Bytes<'_>) -> Option<Id> {
        let vacancy = self.claimed.vacancy()?;
        let (id, body) = (
            vacancy.id(),
            Body::Eager(self.budget.copy(peer, bytes).ok()?),
        );
        self.arrivals += 1;
        let arrival = Match::new(tag, bytes.len(), self.arrivals, Serial::default());
        vacancy.fill(Some((tag, Message::new(peer, arrival, 0, body))));
        Some(id)
    }

    pub fn is_claimed(&self, id: Id) -> bool {
        self.claimed.get(id).is_some()
    }

    /// The message of a claim, unless that is the null rank's or the handle is stale.
    #[inline]
    pub fn claimed(&self, id: Id) -> Option<&Message> {
        Some(&self.claimed.get(id)?.as_ref()?.1)
    }

    pub fn claims(&self) -> Vec<Id> {
        self.claimed.iter().map(|(id, _)| id).collect()
    }

    /// Ends a claim, and gives its message unless that was the null rank's or the handle is stale.
    pub fn take_claimed(&mut self, id: Id) -> Option<(PackedTag, Message)> {
        self.claimed.remove(id)?
    }
}
