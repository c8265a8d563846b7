//! Giving a message back, when its receive or its matched probe is abandoned.
//!
//! The abandoned receive goes on into its own buffer as the message's holder. The next eligible
//! receive is its heir, and gets a copy once the holder is complete. Among the messages that still
//! wait, it has the place in which it arrived, whatever the order in which receives are abandoned.

use taglane_request::{Flags, Id, NULL_RANK};
use taglane_tag::{Context, PackedTag, Pattern, Rank, Tag};

use super::Engine;
use super::receive::{Claimed, MessageId};
use super::request::{Place, Role};
use crate::Error;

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

    fn offer_again(&mut self, tag: PackedTag, holder: Id) {
        self.disturb();
        match self.posted.take(tag) {
            Some(heir) => self.inherit(heir, holder),
            None => {
                self.returned.push(tag, holder);
                self.returned_unsorted = true;
            }
        }
    }

    /// The holder of the oldest eligible message, unless that message is in the unexpected queue.
    #[inline(never)]
    pub(super) fn oldest_if_returned(&mut self, pattern: Pattern) -> Option<Id> {
        if std::mem::take(&mut self.returned_unsorted) {
            let mut all = self.returned.drain_where(|_, _| true);
            all.sort_by_key(|&(_, holder)| self.requests[holder].order);
            for (tag, holder) in all {
                self.returned.push(tag, holder);
            }
        }
        let (_, &holder) = self.returned.peek(pattern)?;
        let rival = self.unexpected.peek(pattern);
        let order = self.requests[holder].order;
        rival
            .is_none_or(|(_, arrival)| order < arrival.order)
            .then_some(holder)
    }

    /// Puts a claimed message back in its place in its queue.
    pub fn unclaim_message(&mut self, message: MessageId, context: Context) {
        match self.claimed.remove(message.0) {
            Some(Claimed::Arrived(tag, arrival)) if !self.closing => match self.posted.take(tag) {
                Some(id) => self.deliver(id, Claimed::Arrived(tag, arrival)),
                None => {
                    self.disturb();
                    let later = self
                        .unexpected
                        .drain_where(|_, other| other.order > arrival.order);
                    for (tag, arrival) in [(tag, arrival)].into_iter().chain(later) {
                        self.unexpected.push(tag, arrival);
                    }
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
