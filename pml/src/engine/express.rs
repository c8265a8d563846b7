//! The short ways to start and send small messages in mapped memory.
//!
//! Each does exactly what the general path would, for the common case only, and otherwise does
//! nothing and says so. They are kept free of calls, so that their state stays in registers.

use taglane_request::{Buffer, Flags, Id, Status};
use taglane_tag::{Context, PackedTag, Pattern, Rank, Tag};
use taglane_transports::Peer;

use super::Engine;
use super::inbound::status_of;
use super::request::{Place, Request, Role};
use super::store::Arrival;
use super::wire::{Envelope, Header, Kind};

/// How often [`Engine::try_receive`] looks at its one ring before it leaves the wait to the
/// general loop: a few microseconds, which is several round trips between two cores.
const DIRECT_POLLS: u32 = 4096;

/// Past this length a message gains nothing by sharing its signal with others.
const GROUP_LIMIT: usize = 512;

impl Engine {
    /// Sends a short message at once, with no request. False means that nothing was done, for
    /// any reason, and [`isend`](Self::isend) will do it or say why not.
    #[inline(always)]
    pub fn try_send(&mut self, context: Context, to: u32, tag: Tag, buffer: &Buffer) -> bool {
        let address = self.address_to(context, to, tag);
        address.is_some_and(|(peer, envelope)| self.send_direct(peer, envelope, buffer))
    }

    #[inline(always)]
    pub(super) fn send_direct(&mut self, peer: Peer, envelope: Envelope, buffer: &Buffer) -> bool {
        let Some(link) = self
            .links
            .get_mut(peer as usize)
            .and_then(Option::as_deref_mut)
        else {
            return false;
        };
        let len = buffer.len();
        if len >= link.direct_below || link.writer.throttled {
            return false;
        }
        let (header, tag) = (
            Header::new(Kind::Eager, envelope.epoch, len),
            envelope.tag.bits(),
        );
        let needs_doorbell = buffer
            .as_bytes()
            .and_then(|bytes| link.writer.write_inline(header, tag, bytes));
        let Some(needs_doorbell) = needs_doorbell else {
            return self.send_direct_slowly(peer, header, tag, *buffer);
        };
        link.traffic.count_eager(len);
        !needs_doorbell || self.ring_after_send(peer)
    }

    #[inline(never)]
    fn send_direct_slowly(&mut self, peer: Peer, header: Header, tag: u64, buffer: Buffer) -> bool {
        let link = self.link(peer);
        if !link.writer.write(header, tag, |to| buffer.read(0, to)) {
            return false;
        }
        link.traffic.count_eager(buffer.len());
        !link.writer.needs_doorbell() || self.ring_after_send(peer)
    }

    #[cold]
    #[inline(never)]
    fn ring_after_send(&mut self, peer: Peer) -> bool {
        self.ring(peer);
        true
    }

    /// As [`try_send`](Self::try_send), for a send that is started together with others. With
    /// `more`, the next one goes to the same rank, and they may share one signal: a receiver
    /// then fetches all their lines at once. [`flush_sends`](Self::flush_sends) must follow.
    #[inline(always)]
    pub fn try_send_grouped(
        &mut self,
        context: Context,
        to: u32,
        tag: Tag,
        buffer: &Buffer,
        more: bool,
    ) -> bool {
        let address = self.address_to(context, to, tag);
        address.is_some_and(|(peer, envelope)| self.send_grouped(peer, envelope, buffer, more))
    }

    #[inline(always)]
    pub(super) fn send_grouped(
        &mut self,
        peer: Peer,
        envelope: Envelope,
        buffer: &Buffer,
        more: bool,
    ) -> bool {
        let Some(link) = self
            .links
            .get_mut(peer as usize)
            .and_then(Option::as_deref_mut)
        else {
            return false;
        };
        let len = buffer.len();
        let joins =
            self.grouped == Some(peer) || more && self.grouped.is_none() && len < link.direct_below;
        let header = Header::new(Kind::Eager, envelope.epoch, len);
        if !(joins
            && len <= GROUP_LIMIT.min(link.whole_limit)
            && !link.writer.throttled
            && buffer.as_bytes().is_some_and(|bytes| {
                link.writer
                    .stage(header, envelope.tag.bits(), |mut to| to.put(bytes))
            }))
        {
            return self.send_apart(peer, envelope, *buffer);
        }
        link.traffic.count_eager(len);
        // Nothing may be written behind an open batch.
        link.direct_below = 0;
        self.grouped = Some(peer);
        if !more {
            self.publish_group();
        }
        true
    }

    #[inline(never)]
    fn send_apart(&mut self, peer: Peer, envelope: Envelope, buffer: Buffer) -> bool {
        self.publish_group();
        self.send_direct(peer, envelope, &buffer)
    }

    /// Publishes the sends that wait to share a signal, if any do.
    #[inline(always)]
    pub(super) fn publish_group(&mut self) {
        if let Some(peer) = self.grouped {
            self.grouped = None;
            let link = self.link(peer);
            link.writer.publish_batch();
            link.update_direct();
            if link.writer.needs_doorbell() {
                self.ring(peer);
            }
        }
    }

    /// The peer and pattern of a receive from one rank, if no message that has been read could
    /// match it and its ring is all that could hold one.
    #[inline(always)]
    fn select_direct(
        &self,
        context: Context,
        from: u32,
        tag: Option<Tag>,
    ) -> Option<(Peer, Pattern)> {
        if self.unexpected.len() | self.returned.len() != 0 {
            return None;
        }
        let peer = self.contexts.get(context.get() as usize)?.peer(from)?;
        let pattern = Pattern::new(tag, Some(Rank::new(from).ok()?), context);
        let link = self.links.get(peer as usize)?.as_ref()?;
        link.express.then_some((peer, pattern))
    }

    /// Posts a receive from one rank. `None` means that nothing was done, for any reason, and
    /// [`irecv`](Self::irecv) will do it or say why not.
    ///
    /// With a cookie it is as after [`notify`](Self::notify), except that a notice that carries
    /// its status has freed it too.
    #[inline(always)]
    pub fn try_post(
        &mut self,
        context: Context,
        from: u32,
        tag: Option<Tag>,
        buffer: Buffer,
        cookie: Option<u64>,
    ) -> Option<Id> {
        let (peer, pattern) = self.select_direct(context, from, tag)?;
        let flags = match cookie {
            Some(_) => Flags::ACTIVE | Flags::NOTIFY | Flags::ONE_SHOT,
            None => Flags::ACTIVE,
        };
        let vacancy = self
            .requests
            .vacancy()
            .filter(|_| self.posted.has_vacancy())?;
        let id = vacancy.id();
        vacancy.fill(Request {
            place: Place::Posted(self.posted.push(pattern, id)),
            cookie: cookie.unwrap_or(0),
            ..Request::new(flags, peer, Role::Receive(pattern), buffer)
        });
        self.peaks.note_posted(self.posted.len());
        Some(id)
    }

    /// Receives from one rank a whole message that has been kept, with no request. `None` means
    /// that nothing was done, for any reason, and [`irecv`](Self::irecv) will do it or say why not.
    #[inline(always)]
    pub fn try_claim(
        &mut self,
        context: Context,
        from: u32,
        tag: Option<Tag>,
        buffer: &Buffer,
    ) -> Option<Status> {
        self.contexts.get(context.get() as usize)?.peer(from)?;
        if self.closing || self.trace.is_some() || !self.returned.is_empty() {
            return None;
        }
        let pattern = Pattern::new(tag, Some(Rank::new(from).ok()?), context);
        // With no handshake, all its bytes are here and nobody waits for an answer.
        let plain = |arrival: &Arrival| arrival.sender == 0 && buffer.holds(arrival.len);
        let (tag, arrival) = self.unexpected.take_if(pattern, plain)?;
        buffer.write(0, arrival.kept.as_slice().into());
        self.store.release(arrival.kept);
        Some(status_of(tag, arrival.len))
    }

    /// Starts a persistent receive. False means that nothing was done, for any reason, and
    /// [`start`](Self::start) will do it or say why not.
    #[inline(always)]
    pub fn try_restart(&mut self, id: Id) -> bool {
        let Some(request) = self.requests.get_mut(id) else {
            return false;
        };
        let link = self.links.get(request.peer as usize);
        if let (Role::Receive(pattern), Some(Some(link))) = (request.role, link)
            && request.flags.difference(Flags::NOTIFY) == Flags::PERSISTENT
            && request.rare.is_none()
            && link.express
            && self.unexpected.len() | self.returned.len() == 0
            && self.posted.has_vacancy()
        {
            request.flags.insert(Flags::ACTIVE);
            request.status = Status::EMPTY;
            request.place = Place::Posted(self.posted.push(pattern, id));
            self.peaks.note_posted(self.posted.len());
            return true;
        }
        false
    }

    /// Receives a short message straight from one peer's ring, with no request, waiting a few
    /// microseconds for it. `None` means that nothing was done, for any reason, and
    /// [`irecv`](Self::irecv) will do it or say why not.
    #[inline(always)]
    pub fn try_receive(
        &mut self,
        context: Context,
        from: u32,
        tag: Option<Tag>,
        buffer: &Buffer,
    ) -> Option<Status> {
        // A full poll now and then serves the peers that are not watched here.
        self.polls += 1;
        if self.polls.is_multiple_of(256) {
            self.progress();
        }
        // No other receive comes first, and nothing is waiting for this rank's help.
        if self.posted.len() | self.backlogged.len() | self.handshakes.len() != 0 {
            return None;
        }
        let (peer, pattern) = self.select_direct(context, from, tag)?;
        let epoch = self.contexts.get(context.get() as usize)?.epoch(peer);
        let (link, buffer) = (self.links.get_mut(peer as usize)?.as_deref_mut()?, *buffer);
        if !link.writer.is_mapped() || link.incoming.is_some() || buffer.as_ptr().is_none() {
            return None;
        }
        // All that can be worked out before the message comes has been, since it delays no reply.
        let expected = Header::new(Kind::Eager, epoch, 0);
        let polls = if self.sleep.may_spin() {
            DIRECT_POLLS
        } else {
            1
        };
        let raw = link.reader.await_and_take(polls, |header, tag| {
            header.is_like(expected)
                && buffer.holds(header.len())
                && pattern.matches(PackedTag::from_bits(tag))
        })?;
        buffer.write(0, raw.payload);
        link.traffic.count_received(raw.payload.len());
        if link.reader.owes_credit() {
            self.return_credit(peer);
        }
        Some(status_of(
            PackedTag::from_bits(raw.argument),
            raw.payload.len(),
        ))
    }
}
