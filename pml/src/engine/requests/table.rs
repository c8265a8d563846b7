//! The life of a request: created, started, completed, perhaps restarted or requeued, and freed.

use std::collections::VecDeque;
use std::num::NonZeroUsize;
use std::ops::Index;

use taglane_request::{Buffer, Bytes, Flags, Id, Status, Table};
use taglane_tag::{Context, PackedTag, Rank, Tag, Ticket};
use taglane_transports::Peer;

use super::extent::Extent;
use super::request::{ANY_PEER, Completion, Match, Pinned, Rare, Request, Role, State, status_of};
use super::stand_ins::StandIns;
use crate::engine::diag::trace::Trace;
use crate::engine::pool::Pool;
use crate::error::{Error, Result};

/// So many rare parts are kept. More would serve only bursts, and hold on to their memory.
const MOST_SPARE: usize = 256;

#[derive(Default)]
pub struct Requests {
    table: Table<Request>,
    /// Of the requests whose owners asked to be told, oldest first.
    completions: Vec<Completion>,
    /// The plans of the persistent collective calls that have just started, for `coll` to take.
    started: VecDeque<u32>,
    /// The registrations of freed requests, which `progress` gives back to their devices.
    unpinned: Vec<(Peer, Pinned)>,
    /// How many deliveries have failed with nobody told, and the peer of the last.
    undelivered: (usize, Peer),
    copies: Pool,
    pub stand_ins: StandIns,
    /// The rare parts of requests that had copies, kept so that the next ones allocate nothing.
    #[expect(clippy::vec_box, reason = "the boxes are what is reused")]
    spare: Vec<Box<Rare>>,
    trace: Option<Box<Trace>>,
    /// The rank has begun to shut down, and starts nothing more.
    closed: bool,
}

impl Index<Id> for Requests {
    type Output = Request;

    #[inline(always)]
    fn index(&self, id: Id) -> &Request {
        &self.table[id]
    }
}

// Making, starting and freeing.
impl Requests {
    pub fn new(trace: Option<Box<Trace>>) -> Self {
        let empty = Self::default();
        Self { trace, ..empty }
    }

    pub fn close(&mut self) {
        self.closed = true;
    }

    #[inline(always)]
    pub fn is_closed(&self) -> bool {
        self.closed
    }

    #[inline(always)]
    pub fn check_open(&self) -> Result<()> {
        match self.closed {
            true => Err(Error::Closed),
            false => Ok(()),
        }
    }

    #[inline(always)]
    pub fn trace(&mut self) -> Option<&mut Trace> {
        self.trace.as_deref_mut()
    }

    pub fn flush_trace(&mut self) {
        self.trace.as_deref_mut().map(Trace::flush);
    }

    /// The request, unless its handle is stale.
    #[inline(always)]
    pub fn get(&self, id: Id) -> Option<&Request> {
        self.table.get(id)
    }

    pub fn iter(&self) -> impl Iterator<Item = &Request> {
        self.table.iter().map(|(_, request)| request)
    }

    #[inline(always)]
    pub fn create(&mut self, flags: Flags, peer: Peer, role: Role, buffer: Buffer) -> Result<Id> {
        self.check_open()?;
        let make = || Request::new(flags, peer, role, buffer);
        self.table.insert_with(make).map_err(Error::no_memory)
    }

    /// Adds a request that this rank owes a peer, and so may make while it closes.
    pub fn create_owed(&mut self, request: Request) -> Result<Id> {
        self.table.insert(request).map_err(Error::no_memory)
    }

    /// A request that moves nothing: complete already, or with `PERSISTENT` at each start.
    pub fn create_null(&mut self, flags: Flags) -> Result<Id> {
        self.create(flags, ANY_PEER, Role::Other, Buffer::EMPTY)
    }

    /// The fast path of a new receive, which `post` puts in the posted queue. It does nothing if
    /// the table would have to grow. With a cookie it is as after [`set_cookie`](Self::set_cookie), except
    /// that a completion that carries its status has freed it too.
    #[inline(always)]
    pub fn create_posted(
        &mut self,
        (peer, role, buffer): (Peer, Role, Buffer),
        cookie: Option<u64>,
        post: impl FnOnce(Id) -> Ticket,
    ) -> Option<Id> {
        let flags = match cookie {
            Some(_) => Flags::ACTIVE | Flags::NOTIFY | Flags::ONE_SHOT,
            None => Flags::ACTIVE,
        };
        let vacancy = self.table.vacancy()?;
        let id = vacancy.id();
        vacancy.fill(Request {
            state: State::Posted(post(id)),
            cookie: cookie.unwrap_or(0),
            ..Request::new(flags, peer, role, buffer)
        });
        Some(id)
    }

    /// Makes a persistent request active again.
    #[inline(always)]
    pub fn restart(&mut self, id: Id) -> Result<&Request> {
        let Some(request) = self.table.get_mut(id) else {
            return Err(Error::Stale);
        };
        if request.is(Flags::ACTIVE) {
            return Err(Error::Active);
        } else if self.closed {
            return Err(Error::Closed);
        } else if !request.is(Flags::PERSISTENT) {
            return Err(Error::Invalid(
                "only a persistent request can be started".into(),
            ));
        }
        request.flags.remove(Flags::CANCELLED | Flags::CANCELLING);
        request.flags.insert(Flags::ACTIVE);
        request.status = Status::EMPTY;
        if let Some(rare) = &mut request.rare {
            (rare.error, rare.count.1) = (None, rare.count.0);
            rare.tickets.clear();
            if rare.unreported.take() {
                self.undelivered = (self.undelivered.0 + 1, request.peer);
            }
            if let Some(whole) = rare.whole.take() {
                self.end_requeued(whole);
            }
        }
        Ok(&self.table[id])
    }

    /// The fast path of [`restart`](Self::restart), for a ready receive that `post` agrees to put
    /// in the posted queue. Says whether it was started.
    #[inline(always)]
    pub fn restart_posted(
        &mut self,
        id: Id,
        post: impl FnOnce(&Request) -> Option<Ticket>,
    ) -> bool {
        if let Some(request) = self.table.get_mut(id).filter(|request| request.is_ready())
            && let Some(ticket) = post(request)
        {
            request.flags.insert(Flags::ACTIVE);
            (request.status, request.state) = (Status::EMPTY, State::Posted(ticket));
            return true;
        }
        false
    }

    pub fn note_started_collective(&mut self, plan: u32) {
        self.started.push_back(plan);
    }

    pub fn next_started_collective(&mut self) -> Option<u32> {
        self.started.pop_front()
    }

    /// Begins the bar of a request that has started, if there is a trace.
    #[inline(always)]
    pub fn trace_start(&mut self, id: Id) {
        if let Some(trace) = &mut self.trace {
            record_start(trace, id, &mut self.table[id]);
        }
    }

    #[inline(always)]
    pub fn set_state(&mut self, id: Id, state: State) {
        self.table[id].state = state;
    }

    /// Keeps a registration for as long as a persistent request lives.
    pub fn keep_pinned(&mut self, id: Id, pinned: Pinned) {
        self.table[id].rare().pinned = Some(pinned);
    }

    /// Has a persistent receive complete only after `count` messages.
    pub fn set_count(&mut self, id: Id, count: u32) {
        self.table[id].flags.insert(Flags::COUNTED);
        self.table[id].rare().count = (count, 0);
    }

    /// Gives a request a buffer of its own for a notification. A receive also gets the address of
    /// its window's elements, and their size.
    pub fn keep_extent(
        &mut self,
        id: Id,
        extent: Extent,
        (window, element): (usize, usize),
    ) -> Result<()> {
        let mut copy = self.copies.take(Extent::BYTES)?;
        copy.extend_from_slice(&extent.0);
        self.use_copy(id, copy);
        self.table[id].rare().element = NonZeroUsize::new(element);
        self.table[id].rare().window = window;
        Ok(())
    }

    /// How many messages a counted receive takes.
    pub fn count(&self, id: Id) -> u32 {
        self.table[id].rare.as_ref().map_or(1, |rare| rare.count.0)
    }

    /// Notes that a counted receive has just been posted once more, if it has.
    pub fn keep_ticket(&mut self, id: Id) {
        if let State::Posted(ticket) =
            std::mem::replace(&mut self.table[id].state, State::Committed)
        {
            self.table[id].rare().tickets.push(ticket);
        }
    }

    /// Takes the places that a counted receive still has in the posted queue.
    pub fn take_tickets(&mut self, id: Id) -> impl Iterator<Item = Ticket> {
        let rare = self.table[id].rare();
        rare.tickets.drain(..).rev().take(rare.count.1 as usize)
    }

    /// Has a send use a copy of its bytes from now on, and a receive drop what is still to come.
    pub fn stop_using_buffer(&mut self, id: Id) -> Result<()> {
        let request = &self.table[id];
        let len = usize::from(request.is_send()) * request.buffer.len();
        let mut copy = self.copies.take(len)?;
        copy.resize(len, 0);
        if len != 0 {
            request.buffer.read(0, copy.as_mut_slice().into());
        }
        self.use_copy(id, copy);
        Ok(())
    }

    /// Makes `copy` a request's buffer.
    #[allow(unsafe_code)]
    fn use_copy(&mut self, id: Id, mut copy: Vec<u8>) {
        let request = &mut self.table[id];
        // SAFETY: the request owns the vector below, and at most reads it until it is destroyed.
        request.buffer = unsafe { Buffer::contiguous(copy.as_mut_ptr(), copy.len()) };
        request.rare = request.rare.take().or_else(|| self.spare.pop());
        request.rare().copy = copy;
    }

    /// Notes that the owner wants a request withdrawn. False if it is not active, or was asked.
    pub fn begin_cancel(&mut self, id: Id) -> Result<bool> {
        let request = self.table.get_mut(id).ok_or(Error::Stale)?;
        let is_new = request.flags & (Flags::ACTIVE | Flags::CANCELLING) == Flags::ACTIVE;
        if is_new {
            request.flags |= Flags::CANCELLING;
        }
        Ok(is_new)
    }

    /// Gives up a request's handle. If the request is active the answer is true: it carries on,
    /// and its buffer is in use until it completes.
    #[inline]
    pub fn free(&mut self, id: Id) -> bool {
        let Some(request) = self.table.get_mut(id) else {
            return false;
        };
        let active = request.is(Flags::ACTIVE);
        match active {
            true => request.flags.insert(Flags::DETACHED),
            false => self.destroy(id),
        }
        active
    }

    #[inline(always)]
    pub fn destroy(&mut self, id: Id) {
        if let Some(request) = self.table.remove(id)
            && let Some(rare) = request.rare
        {
            self.destroy_rare(request.peer, rare);
        }
    }

    #[cold]
    fn destroy_rare(&mut self, peer: Peer, mut place: Box<Rare>) {
        let rare = std::mem::take(&mut *place);
        if rare.copy.capacity() != 0 && self.spare.len() < MOST_SPARE {
            self.spare.push(place);
        }
        if rare.unreported.get() {
            self.note_undelivered(peer);
        }
        self.unpinned
            .extend(rare.pinned.map(|pinned| (peer, pinned)));
        self.copies.recycle(rare.copy);
        if rare.charged != 0 {
            self.stand_ins.release(rare.charged);
        }
        if let Some(whole) = rare.whole {
            self.end_requeued(whole);
        }
    }

    #[inline(always)]
    pub fn has_unpinned(&self) -> bool {
        !self.unpinned.is_empty()
    }

    pub fn next_unpinned(&mut self) -> Option<(Peer, Pinned)> {
        self.unpinned.pop()
    }
}

// Completing.
impl Requests {
    /// Whether a request has started and not completed. A stale one has not.
    #[inline]
    pub fn is_active(&self, id: Id) -> bool {
        self.get(id)
            .is_some_and(|request| request.is(Flags::ACTIVE))
    }

    /// How a request's last run ended.
    #[inline]
    pub fn outcome(&self, id: Id) -> Result<Status> {
        let Some(request) = self.get(id) else {
            return Err(Error::Stale);
        };
        if request.is(Flags::ACTIVE) {
            return Err(Error::Active);
        }
        if request.rare.is_some() || !request.buffer.holds(request.status.len()) {
            return (request.error()).map_or_else(|| Ok(request.reported_status()), Err);
        }
        Ok(request.status)
    }

    /// Has every later completion of a request queue `cookie`. Says whether the request is
    /// active; if it is not, nothing is queued for the run that has ended.
    #[inline]
    pub fn set_cookie(&mut self, id: Id, cookie: u64) -> bool {
        self.table.get_mut(id).is_some_and(|request| {
            request.cookie = cookie;
            request.flags.insert(Flags::NOTIFY);
            request.is(Flags::ACTIVE)
        })
    }

    /// Queues a completion for something that is no request.
    pub fn push_completion(&mut self, cookie: u64) {
        self.completions.push(Completion::bare(cookie));
    }

    /// Takes the newest entry of the completion queue.
    #[inline(always)]
    pub fn next_completion(&mut self) -> Option<Completion> {
        self.completions.pop()
    }

    #[inline(always)]
    pub fn has_completion(&self) -> bool {
        !self.completions.is_empty()
    }

    /// Records the message that a receive has matched, after which it cannot be withdrawn.
    #[inline(always)]
    pub fn note_match(&mut self, id: Id, message: Match) -> &Request {
        let request = &mut self.table[id];
        (request.status, request.state) = (status_of(message.tag, message.len), State::Committed);
        (request.order, request.serial) = (message.order, message.serial);
        request
    }

    /// The fast path of an arrival: copies a whole message to the receive that has just matched
    /// it, and completes that. It makes no call, and does nothing if one would be needed.
    #[inline(always)]
    pub fn receive_whole(&mut self, id: Id, tag: PackedTag, order: u64, bytes: Bytes<'_>) -> bool {
        const PLAIN: Flags = Flags::ACTIVE
            .union(Flags::PERSISTENT)
            .union(Flags::NOTIFY)
            .union(Flags::ONE_SHOT)
            .union(Flags::REQUEUEABLE);
        let Some(mut request) = self.table.entry(id) else {
            return false;
        };
        let (flags, buffer, queue) = (request.flags, request.buffer, &mut self.completions);
        if !PLAIN.contains(flags)
            || bytes.len() > buffer.len()
            || buffer.as_ptr().is_none()
            || flags.contains(Flags::NOTIFY) && queue.len() == queue.capacity()
        {
            return false;
        }
        buffer.write(0, bytes);
        if flags.contains(Flags::NOTIFY) {
            let has_status = flags.intersects(Flags::ONE_SHOT | Flags::PERSISTENT);
            queue.push(match has_status {
                true => Completion::received(request.cookie, tag, bytes.len()),
                false => Completion::bare(request.cookie),
            });
        }
        if flags.contains(Flags::ONE_SHOT) {
            // Only `create_posted` sets that flag, and it makes no rare part that needs dropping.
            std::mem::forget(request.remove());
        } else {
            request.flags = flags.difference(Flags::ACTIVE);
            (request.status, request.order) = (status_of(tag, bytes.len()), order);
            request.state = State::Committed;
        }
        true
    }

    #[inline(always)]
    pub fn complete(&mut self, id: Id) {
        let flags = &mut self.table[id].flags;
        flags.remove(Flags::ACTIVE);
        if flags.intersects(Flags::DETACHED | Flags::NOTIFY | Flags::TRACED) {
            self.report_completion(id);
        }
    }

    /// Completes a receive whose message is in its buffer, unless it is counted and lacks more.
    #[inline(always)]
    pub fn complete_receive(&mut self, id: Id) {
        let request = &mut self.table[id];
        if request.is(Flags::COUNTED) {
            request.rare().count.1 -= 1;
            if request.rare().count.1 != 0 {
                return;
            }
        }
        self.complete(id);
    }

    #[cold]
    pub fn complete_cancelled(&mut self, id: Id) {
        self.table[id].flags.insert(Flags::CANCELLED);
        self.table[id].status = Status::CANCELLED;
        self.complete(id);
    }

    /// Completes a request with an error, unless it is complete: a counted receive stands in the
    /// posted queue many times, and so may be named more than once.
    #[cold]
    pub fn fail(&mut self, id: Id, error: Error) {
        if let Some(request) = self.table.get_mut(id).filter(|r| r.is(Flags::ACTIVE)) {
            let is_lost = request.is_owed();
            request.rare().error = Some(error);
            request.rare().unreported.set(is_lost);
            self.complete(id);
        }
    }

    /// Completes a request, with the error if there is one.
    pub fn end(&mut self, id: Id, error: Option<Error>) {
        match error {
            Some(error) => self.fail(id, error),
            None => self.complete(id),
        }
    }

    fn report_completion(&mut self, id: Id) {
        let request = &mut self.table[id];
        if let (true, Some(trace)) = (request.is(Flags::TRACED), &mut self.trace) {
            record_end(trace, id, request);
        }
        if request.is(Flags::REQUEUED) {
            return self.copy_to_successor(id);
        }
        if request.is(Flags::NOTIFY) {
            self.completions.push(Completion::bare(request.cookie));
        }
        if request.is(Flags::DETACHED) {
            self.destroy(id);
        }
    }

    /// Counts a message, slot or put that will never reach `peer`, and whose starter was not told.
    #[cold]
    pub fn note_undelivered(&mut self, peer: Peer) {
        self.undelivered = (self.undelivered.0 + 1, peer);
    }

    /// An error that counts those, and the sends that are still active or have failed unreported.
    pub fn check_delivered(&self) -> Result<()> {
        let is_unreported = |r: &Request| r.rare.as_ref().is_some_and(|r| r.unreported.get());
        let lost = self.iter().filter(|r| r.is_owed() || is_unreported(r));
        match lost.fold(self.undelivered, |(count, _), r| (count + 1, r.peer)) {
            (0, _) => Ok(()),
            (count, rank) => Err(Error::Undelivered { count, rank }),
        }
    }
}

// Requeueing. A receive that is dropped after it has matched goes on into its own buffer, which
// its front keeps alive. The next eligible receive is its successor, and gets a copy at the end.
impl Requests {
    /// Notes that a receive which has matched nothing yet may be dropped and requeued.
    #[inline(always)]
    pub fn allow_requeue(&mut self, id: Id) {
        self.table[id].flags.insert(Flags::REQUEUEABLE);
    }

    /// The request whose buffer takes the message that a receive has just matched. That is a
    /// stand-in if the receive is too short and may yet be dropped, and memory allows. If the
    /// message `is_at_sender`, the stand-in may be [deferred](Request::is_deferred).
    #[inline(always)]
    pub fn destination(&mut self, id: Id, peer: Peer, is_at_sender: bool) -> Id {
        let request = &self.table[id];
        match request.status.len() > request.buffer.len() && request.may_requeue() {
            true => self.stand_in_for_truncated(id, peer, is_at_sender),
            false => id,
        }
    }

    #[cold]
    fn stand_in_for_truncated(&mut self, id: Id, peer: Peer, is_at_sender: bool) -> Id {
        let len = self.table[id].status.len();
        let empty = Match::new(PackedTag::default(), 0, 0, self[id].serial);
        let Ok(whole) = self.create_requeued(peer, empty) else {
            return id;
        };
        self.table[whole].status = status_of(PackedTag::default(), len);
        if is_at_sender && !self.stand_ins.has_room(len) {
            self.table[whole].rare().is_deferred = true;
        } else if !self.make_whole(whole) {
            self.destroy(whole);
            return id;
        }
        self.await_requeued(id, whole);
        whole
    }

    /// Gives a stand-in a buffer of `len` bytes, if that can be had.
    fn resize_stand_in(&mut self, id: Id, len: usize) -> bool {
        let copy = self.copies.take_zeroed(len);
        copy.map(|copy| self.use_copy(id, copy)).is_ok()
    }

    /// Gives a stand-in a buffer for all of its message, if memory allows.
    fn make_whole(&mut self, id: Id) -> bool {
        let len = self[id].status.len();
        let is_whole = self.stand_ins.fits_memory(len) && self.resize_stand_in(id, len);
        if is_whole {
            self.table[id].rare().charged = len;
            self.stand_ins.charge(len);
        }
        is_whole
    }

    /// Gives a deferred stand-in its buffer, unless it must go on waiting. It needs no room if its
    /// message is no longer wanted, or has gone to a receive that holds it or cannot be dropped.
    pub fn give_buffer(&mut self, id: Id) -> bool {
        let successor = self.table[id].rare().successor;
        let (len, successor) = (self[id].status.len(), successor.map(|it| &self[it]));
        let taken = successor.map_or(0, |it| it.buffer.len().min(len));
        let is_settled = self.closed
            || !self[id].is(Flags::REQUEUED)
            || successor.is_some_and(|it| taken == len || !it.may_requeue());
        if !is_settled && !self.stand_ins.has_room(len) {
            return false;
        }
        self.table[id].rare().is_deferred = false;
        if is_settled || !self.make_whole(id) {
            // Without that memory either, the receive is told that it has none of the bytes.
            self.resize_stand_in(id, taken);
        }
        true
    }

    /// Lets the allowance of stand-ins grow, if a message has waited for too long.
    pub fn tick_stand_ins(&mut self) {
        if let Some(first) = self.stand_ins.deferred.front() {
            self.stand_ins.tick(self.table[first.id].status.len());
        }
    }

    /// The message that a receive in `context` has matched, if it has one that can be requeued.
    pub fn matched(&self, id: Id, context: Context) -> Option<Match> {
        let request = self
            .get(id)
            .filter(|r| !r.is_send() && !r.is(Flags::COUNTED))?;
        let (status, order, serial) = (request.status, request.order, request.serial);
        let tag = Tag::new(status.tag()).or(Tag::runtime(status.tag())).ok()?;
        // The null rank is no valid `Rank`.
        let tag = PackedTag::new(tag, Rank::new(status.source()).ok()?, context);
        Some(Match::new(tag, status.len(), order, serial))
    }

    /// Frees a receive that has matched, and gives the request whose buffer holds its message.
    /// If that is this one, `cookie` is queued when its buffer is free.
    pub fn requeue(&mut self, id: Id, cookie: impl FnOnce() -> u64) -> Id {
        // One that is itself waiting for a copy holds nothing, so no chain of copies can grow.
        if let (State::Awaiting(earlier), true) = (self[id].state, self.is_active(id)) {
            self.table[earlier].rare().successor = None;
            self.complete_cancelled(id);
            self.free(id);
            return earlier;
        }
        if let Some(whole) = (self.table[id].rare.as_mut()).and_then(|rare| rare.whole.take()) {
            self.free(id);
            return whole;
        }
        self.table[id]
            .flags
            .insert(Flags::REQUEUED | Flags::DETACHED);
        self.set_cookie(id, cookie());
        id
    }

    /// Makes a requeued receive with a buffer of its own, for a message that no receive wants yet.
    pub fn create_requeued(&mut self, peer: Peer, message: Match) -> Result<Id> {
        let copy = self.copies.take_zeroed(message.len)?;
        let flags = Flags::ACTIVE | Flags::REQUEUED | Flags::DETACHED;
        let id = self.create(flags, peer, Role::Other, Buffer::EMPTY)?;
        self.use_copy(id, copy);
        self.note_match(id, message);
        Ok(id)
    }

    /// Has a receive that has matched the message of a requeued one get it from there.
    #[cold]
    pub fn await_requeued(&mut self, id: Id, requeued: Id) {
        self.table[id].serial = self[requeued].serial;
        if self[id].is(Flags::COUNTED) {
            // A notification comes whole, so only a message of no interest can be under way.
            let from = self[requeued].buffer;
            if let Some(bytes) = from.as_bytes().filter(|_| !self.is_active(requeued)) {
                self[id].buffer.write(0, bytes);
            }
            self.end_requeued(requeued);
            return self.complete_receive(id);
        }
        self.table[id].state = State::Awaiting(requeued);
        self.table[requeued].rare().successor = Some(id);
        if !self.is_active(requeued) {
            self.copy_to_successor(requeued);
        }
    }

    #[cold]
    fn copy_to_successor(&mut self, requeued: Id) {
        let request = &mut self.table[requeued];
        let Some(successor) = request.rare().successor.take() else {
            return;
        };
        let (from, status, failure) = (request.buffer, request.status, request.rare().error.take());
        let (to, len) = (self[successor].buffer, status.len().min(from.len()));
        let status = self[successor].status;
        let mut piece = [0; 4096];
        let copied = len.min(to.len());
        for at in (0..copied).step_by(piece.len()) {
            let piece = &mut piece[..(copied - at).min(4096)];
            from.read(at, (&mut *piece).into());
            to.write(at, (&*piece).into());
        }
        match failure.is_none() && len > to.len() && self[successor].may_requeue() {
            true => self.table[successor].rare().whole = Some(requeued),
            false => self.end_requeued(requeued),
        }
        let capacity = from.len().min(to.len());
        let truncated = (status.len() > capacity).then_some(Error::Truncated { status, capacity });
        self.end(successor, failure.or(truncated));
    }

    /// Whether a receive from [`create_requeued`](Self::create_requeued) has all of its message.
    pub fn holds_copy(&self, id: Id) -> bool {
        !self.is_active(id) && (self[id].rare.as_ref()).is_some_and(|rare| rare.error.is_none())
    }

    /// Ends such a receive, and gives its buffer away.
    pub fn take_copy(&mut self, id: Id) -> Vec<u8> {
        let request = &mut self.table[id];
        request.buffer = Buffer::EMPTY;
        let copy = std::mem::take(&mut request.rare().copy);
        self.end_requeued(id);
        copy
    }

    /// Lets a requeued receive end as any freed request does, since its message is not wanted.
    pub fn end_requeued(&mut self, id: Id) {
        self.table[id].flags.remove(Flags::REQUEUED);
        if !self.is_active(id) {
            self.report_completion(id);
        }
    }
}

#[cold]
fn record_start(trace: &mut Trace, id: Id, request: &mut Request) {
    // A counted receive starts once for each of its messages.
    if !request.is(Flags::TRACED) {
        request.flags.insert(Flags::TRACED);
        request.serial = Default::default();
        let peer = Some(request.peer).filter(|&peer| peer != ANY_PEER);
        let selection = match request.role {
            Role::Send(envelope, _) => Some(taglane_tag::Pattern::exact(envelope.tag)),
            Role::Receive(pattern) => Some(pattern),
            Role::Collective(_) | Role::Other => None,
        };
        let selection = selection.map(|pattern| (peer, pattern));
        trace.begin_request(id, request.is_send(), selection);
    }
}

#[cold]
fn record_end(trace: &mut Trace, id: Id, request: &mut Request) {
    request.flags.remove(Flags::TRACED);
    let outcome = match request.rare.as_ref().and_then(|rare| rare.error.as_ref()) {
        Some(_) => "failed",
        None if request.status.is_cancelled() => "cancelled",
        None if request.is(Flags::REQUEUED) => "given back",
        None => {
            trace.received(&mut request.serial, request.status);
            "done"
        }
    };
    trace.end_request(id, request.is_send(), outcome);
}
