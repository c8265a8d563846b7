//! Giving a message back, when its receive or its matched probe is abandoned.
//!
//! The abandoned receive goes on into its own buffer as the message's holder. The next eligible
//! receive is its heir, and gets a copy once the holder is complete. Among the messages that still
//! wait, it has the place in which it arrived, whatever the order in which receives are abandoned.

use std::collections::HashMap;

use taglane_request::{Flags, Id, NULL_RANK, Status};
use taglane_tag::{Context, PackedTag, Pattern, Rank, Tag, Ticket};
use taglane_transports::Peer;

use super::Engine;
use super::receive::{Claimed, MessageId};
use super::request::{Place, Role};
use super::store::Arrival;
use crate::Error;

/// Where the unmatched messages are whose senders may cancel them. It is brought up to date only
/// when a cancel comes, so a job without cancels pays nothing.
#[derive(Debug, Default)]
pub(super) struct Withdrawable {
    /// From a sender and its handshake to an arrival number and a place in the unexpected queue.
    /// An entry stays when its message leaves, so the number is checked.
    places: HashMap<(Peer, u64), (u64, Ticket)>,
    /// All arrivals up to this number have been entered.
    newest: u64,
}

impl Engine {
    /// Frees a request as [`free`](Self::free) does, but a receive as if it had never been
    /// posted: it is withdrawn, or its message goes to the next eligible receive. If the answer is
    /// true, its buffer is in use until `cookie` is queued.
    pub fn abandon_request(
        &mut self,
        id: Id,
        context: Context,
        cookie: impl FnOnce() -> u64,
    ) -> bool {
        let Some(request) = self.requests.get(id) else {
            return false;
        };
        let receives = !matches!(request.role, Role::Send(..));
        if receives {
            // The handle is live, and a cancel has no other error.
            let _ = self.cancel(id);
        }
        let request = &mut self.requests[id];
        let status = request.status;
        let holds = receives
            && !self.closing
            && status.source() != NULL_RANK
            && !request.flags.contains(Flags::COUNTED);
        let tag = Tag::new(status.tag()).or(Tag::runtime(status.tag()));
        if let (true, Ok(tag), Ok(source)) = (holds, tag, Rank::new(status.source())) {
            let tag = PackedTag::new(tag, source, context);
            if let Place::Inheriting(holder) = request.place
                && request.flags.contains(Flags::ACTIVE)
            {
                // It has nothing yet, so it steps aside and no chain of holders can grow.
                self.requests[holder].rare().heir = None;
                self.offer_again(tag, holder);
                self.complete_cancelled(id);
                return self.free(id);
            }
            request.flags.insert(Flags::RETURNED | Flags::DETACHED);
            self.notify(id, cookie());
            self.offer_again(tag, id);
            return true;
        }
        self.free(id) && self.notify(id, cookie())
    }

    /// Lets a cancelled request that is not persistent end by itself, with no further use of its
    /// buffer, if that needs nothing from its peer. A send goes on from a copy, and a receive drops
    /// the rest of its message. A send that only its peer could release costs the connection.
    pub(crate) fn release_buffer(&mut self, id: Id) -> bool {
        let Some(request) = self.requests.get(id).filter(|_| self.is_active(id)) else {
            return true;
        };
        let (peer, sends) = (request.peer, matches!(request.role, Role::Send(..)));
        let released = match request.place {
            Place::Handshake(handshake) => self.unshare_buffer(handshake),
            _ => true,
        };
        if released && !sends {
            self.requests[id].buffer = taglane_request::Buffer::EMPTY;
        } else if !(released && self.replace_with_copy(id).is_ok()) {
            if sends {
                let cause = "this rank gave it up after a panic, to get a buffer back".into();
                self.abort_link(peer, Error::PeerGone { rank: peer, cause });
            }
            return !self.is_active(id);
        }
        self.free(id)
    }

    fn offer_again(&mut self, tag: PackedTag, holder: Id) {
        self.disturb();
        match self.posted.take(tag) {
            Some(heir) => self.inherit(heir, holder),
            None => {
                let order = self.requests[holder].order;
                self.returned.insert(order, tag, Claimed::Returned(holder));
            }
        }
    }

    /// The arrival number of the oldest eligible message, if that message was put back.
    #[inline(never)]
    pub(super) fn oldest_if_returned(&mut self, pattern: Pattern) -> Option<(u64, Status)> {
        let (order, tag, message) = self.returned.oldest(pattern)?;
        let rival = self.unexpected.peek(pattern);
        let status = super::inbound::status_of(tag, message.len(&self.requests));
        (rival.is_none_or(|(_, arrival)| order < arrival.order)).then_some((order, status))
    }

    /// Takes out the unmatched message whose sender has this handshake.
    pub(super) fn take_withdrawn(&mut self, peer: Peer, sender: u64) -> Option<Arrival> {
        let Withdrawable { places, newest } = &mut self.withdrawable;
        if places.len() > 2 * (self.unexpected.len() + self.returned.len()) {
            places.retain(|_, &mut (order, _)| self.returned.get(order).is_some());
            *newest = 0;
        }
        let unseen = self.unexpected.newest_first();
        let unseen = unseen.take_while(|(_, arrival)| arrival.order > *newest);
        for (ticket, arrival) in unseen.filter(|(_, arrival)| arrival.sender != 0) {
            places.insert((arrival.peer, arrival.sender), (arrival.order, ticket));
        }
        *newest = self.arrivals;
        let (order, ticket) = places.remove(&(peer, sender))?;
        if (self.unexpected.get_mut(ticket)).is_some_and(|arrival| arrival.order == order) {
            return self.unexpected.remove(ticket);
        }
        let is_unmatched = matches!(self.returned.get(order), Some(Claimed::Arrived(..)));
        match is_unmatched.then(|| self.returned.remove(order))?? {
            (_, Claimed::Arrived(_, arrival)) => Some(arrival),
            _ => None,
        }
    }

    /// Puts a claimed message back in its place in its queue.
    pub fn unclaim_message(&mut self, message: MessageId, context: Context) {
        match self.claimed.remove(message.0) {
            Some(Claimed::Arrived(tag, arrival)) if !self.closing => match self.posted.take(tag) {
                Some(id) => self.deliver(id, Claimed::Arrived(tag, arrival)),
                None => {
                    self.disturb();
                    let order = arrival.order;
                    if arrival.sender != 0 {
                        let (name, place) =
                            ((arrival.peer, arrival.sender), (order, Ticket::default()));
                        self.withdrawable.places.insert(name, place);
                    }
                    self.returned
                        .insert(order, tag, Claimed::Arrived(tag, arrival));
                }
            },
            Some(Claimed::Arrived(_, arrival)) => {
                self.discard(arrival, super::wire::Verdict::Refused)
            }
            Some(Claimed::Returned(holder)) => {
                let cookie = self.requests[holder].cookie;
                self.requests[holder].flags.remove(Flags::RETURNED);
                if !self.abandon_request(holder, context, || cookie) {
                    self.notices.push(super::Notice::bare(cookie));
                }
            }
            Some(Claimed::Null) | None => {}
        }
    }

    #[cold]
    pub(super) fn inherit(&mut self, heir: Id, holder: Id) {
        let (status, order) = (self.requests[holder].status, self.requests[holder].order);
        self.requests[heir].stamp = self.requests[holder].stamp;
        let request = &mut self.requests[heir];
        (request.status, request.order) = (status, order);
        if request.flags.contains(Flags::COUNTED) {
            self.release_holder(holder);
            return self.complete_receive(heir);
        }
        request.place = Place::Inheriting(holder);
        self.requests[holder].rare().heir = Some(heir);
        if !self.is_active(holder) {
            self.bequeath(holder);
        }
    }

    /// Passes the message of a complete holder to its heir, if it has one yet.
    #[cold]
    pub(super) fn bequeath(&mut self, holder: Id) {
        let request = &mut self.requests[holder];
        let Some(heir) = request.rare().heir.take() else {
            return;
        };
        let (from, status, failure) = (request.buffer, request.status, request.rare().error.take());
        let to = self.requests[heir].buffer;
        let mut piece = [0; 4096];
        let len = status.len().min(from.len());
        for at in (0..len).step_by(piece.len()) {
            let piece = &mut piece[..(len - at).min(4096)];
            from.read(at, (&mut *piece).into());
            to.write(at, (&*piece).into());
        }
        self.release_holder(holder);
        let capacity = from.len().min(to.len());
        let truncated = (status.len() > capacity).then_some(Error::Truncated { status, capacity });
        match failure.or(truncated) {
            Some(error) => self.fail(heir, error),
            None => self.complete_receive(heir),
        }
    }

    /// Lets a holder end as any freed request does.
    pub(super) fn release_holder(&mut self, holder: Id) {
        self.requests[holder].flags.remove(Flags::RETURNED);
        if !self.is_active(holder) {
            self.announce_completion(holder);
        }
    }
}
