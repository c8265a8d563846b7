//! The protocol engine: pointers and lengths in, completions out.
//!
//! The Rust API, the C API and the Open MPI component are fronts on [`Engine`]. It joins its
//! parts, and has the loops that span them: sleeping and closing. Each part owns its state, and
//! imports only those listed before it:
//!
//! | Part | Owns |
//! |---|---|
//! | [`requests`] | The table of requests, and the completion queue |
//! | [`matching`] | Contexts, the posted and unexpected queues, and the budget |
//! | [`peers`] | Devices, links, rings, backlogs, operations in flight, and faults |
//! | [`proto`] | The eager and rendezvous protocols, and their handshakes |
//! | [`rma`] | Memory regions, RMA channels and their accesses |
//! | [`coll`] | Collective calls: their schedules, their shared memory, and their failures |
//! | [`progress`] | One round of polling, the timers, and shutdown |
//! | [`wait`] | The back-off policy, and who is asleep |
//! | [`diag`] | The stall report. Its counters and trace are leaves that any part may call |
//!
//! [`threads`] wraps the whole engine in a lock, and so comes after all of them.
//!
//! A front owns its waiting loops:
//!
//! ```text
//! let mut idle = Idle::default();
//! loop {
//!     let busy = engine.advance();
//!     if !engine.is_active(id) { break }
//!     if busy { idle.reset() } else { engine.pause(&mut idle) }
//! }
//! ```

pub(crate) mod coll;
pub(crate) mod diag;
pub(crate) mod lock;
pub(crate) mod matching;
pub(crate) mod peers;
pub(crate) mod pool;
mod progress;
mod proto;
pub(crate) mod requests;
pub(crate) mod rma;
pub(crate) mod threads;
pub(crate) mod wait;

use std::ops::Range;
use std::sync::Arc;
use std::time::{Duration, Instant};

use taglane_request::{Buffer, Flags, Id, Status};
use taglane_sys::cache::prefetch;
use taglane_sys::event::Poller;
use taglane_tag::{Context, Pattern, Rank, Tag};
use taglane_transports::{Capabilities, Failure, Heap, Identity, Peer};

use self::coll::{Call, Coll, Collective, Cutoffs, Reduction};
use self::diag::counters::{Counters, Traffic};
use self::diag::report::{Awaited, Reporter};
use self::diag::stall::Stall;
use self::matching::{Contexts, Members};
use self::peers::channel::word::Word;
use self::peers::{Directory, Endpoint, NAP, Registry, TICK};
use self::progress::{Core, Timers};
pub(crate) use self::proto::whole::Candidate;
use self::proto::{Parts, direct, flow, persistent, receive, send, whole, withdraw};
use self::requests::{Completion, Extent, Mode, Role, State};
use self::rma::{Access, AccessNumber, Form, Rma, Update};
use self::wait::{Alarm, Alarms, BackOff, Idle, Interest, Pause, Sleeper};
use crate::error::{Error, Result, print, warn};
use crate::settings::Settings;

/// The largest count of a counted receive, each unit of which takes an entry in the posted queue.
pub(crate) const MAX_COUNT: u32 = 1 << 24;

/// A loop that only ever takes a fast path makes full progress once in so many calls. More often
/// would serve the other peers sooner, and slow every such loop down.
const FAST_CALLS_PER_POLL: u64 = 256;

/// One test makes at most this many rounds of polling on the same rings, which empties the largest.
/// More would only let a peer that never stops sending hold the caller for longer.
const ROUNDS_PER_TEST: usize = 80;

/// Connecting over TCP takes a few milliseconds when both ranks are in the library. A longer wait
/// would only hold a sender up behind a peer that computes.
const CONNECT_GRACE: Duration = Duration::from_millis(20);

/// The handle of a message that a matched probe has taken.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct MessageId(pub Id);

/// One rank's requests, queues and transports. It may move between threads, and shares nothing.
pub struct Engine {
    core: Core,
    timers: Timers,
    backoff: BackOff,
    alarms: Alarms,
    poller: Poller,
    stall: Stall,
    /// A blocking call has slept since the last tick.
    has_slept: bool,
    /// How many polls have found something.
    activity: u64,
    /// Why the rank is going to close, unless that is in good order.
    failure: Option<Failure>,
    /// The process that made the engine.
    process: u32,
}

impl Engine {
    /// Starts the engine of an endpoint whose address the other ranks can look up.
    pub fn new(endpoint: Endpoint, directory: Box<dyn Directory>) -> Result<Self> {
        Ok(Self {
            backoff: BackOff::new(endpoint.settings().spin),
            failure: None,
            core: Core::new(Parts::new(endpoint, directory)?),
            timers: Timers::default(),
            alarms: Alarms::default(),
            poller: Poller::default(),
            stall: Stall::default(),
            has_slept: false,
            activity: 0,
            process: std::process::id(),
        })
    }

    /// This rank's number in the job.
    pub fn rank(&self) -> u32 {
        self.core.parts.peers.rank()
    }

    /// How many ranks the job has.
    pub fn size(&self) -> u32 {
        self.core.parts.peers.size()
    }

    /// The settings in force.
    pub fn settings(&self) -> &Settings {
        self.core.parts.peers.endpoint().settings()
    }

    /// The memory that the other ranks of this host can map, if it shares any with them.
    pub fn heap(&self) -> Option<Arc<Heap>> {
        self.core.parts.peers.endpoint().heap()
    }

    /// For a front that has published its address with no networks, and has made no other call
    /// yet. If some rank is out of reach, this opens them and gives the address to publish instead.
    pub fn open_networks_if_needed(&mut self) -> Option<Vec<u8>> {
        self.core.parts.peers.open_networks_if_needed()
    }

    #[inline(always)]
    fn contexts(&self) -> &Contexts {
        self.core.parts.matcher.contexts()
    }

    /// Whether this is a forked child's copy, in which what is dropped must tell no peer.
    fn is_forked(&self) -> bool {
        self.process != std::process::id()
    }

    /// Runs a protocol, and then does what its parts have asked for before the call returns.
    #[inline(always)]
    fn run<T>(&mut self, protocol: impl FnOnce(&mut Parts) -> T) -> T {
        let result = protocol(&mut self.core.parts);
        self.finish();
        result
    }

    #[inline(always)]
    fn finish(&mut self) {
        let parts = &self.core.parts;
        if parts.peers.is_dispatch_requested() || self.alarms.is_any_set() {
            self.finish_now();
        }
    }

    /// As [`finish`](Self::finish), after a call that has completed no request.
    #[inline(always)]
    fn dispatch_if_requested(&mut self) {
        if self.core.parts.peers.is_dispatch_requested() {
            self.finish_now();
        }
    }

    #[inline(never)]
    fn finish_now(&mut self) {
        let parts = &self.core.parts;
        let busy = parts.peers.is_dispatch_requested() && self.core.dispatch();
        self.core.unpin_freed();
        let parts = &mut self.core.parts;
        if parts.peers.take_wake_request() || busy || parts.requests.has_completion() {
            self.wake_sleepers();
        }
    }
}

// Guests: processes of other jobs. Wherever the engine takes or gives a rank of the job, one past
// its size is a guest's number.
impl Engine {
    /// Readies a rank whose endpoint has a job's number for guests. It must be the first call.
    pub fn expect_guests(&mut self, registry: Box<dyn Registry>) {
        self.core.parts.peers.expect_guests(registry);
    }

    /// As [`open_context`](Self::open_context), for members of any jobs. Each of two processes must
    /// have returned from this before the other uses the context. Once both have closed the last
    /// context that has the other, they disconnect, and free what they kept for each other.
    pub fn open_context_with_guests(
        &mut self,
        context: Context,
        rank: u32,
        members: &[Identity],
    ) -> Result<()> {
        if (members.iter()).any(|&member| self.core.parts.peers.is_admitted(member)) {
            self.await_departures(members)?;
        }
        let parts = &mut self.core.parts;
        let mut admit = |member| {
            let peer = parts.peers.admit(member)?;
            parts.matcher.budget_mut().admit(peer);
            Ok(peer)
        };
        let peers: Result<Vec<_>> = members.iter().map(|&member| admit(member)).collect();
        self.open_context(context, rank, Members::new(&peers?))
    }

    /// Waits until none of these processes is on its way out. They are in the same call.
    fn await_departures(&mut self, members: &[Identity]) -> Result<()> {
        let mut idle = Idle::until(Instant::now().checked_add(self.settings().peer_timeout));
        // This links the guests that have called, so that they hear of the new context.
        self.core.parts.peers.poll_every_device_next();
        self.progress();
        loop {
            self.core.review_guests();
            self.finish_now();
            let peers = &self.core.parts.peers;
            let Some(Identity { job, rank }) = members.iter().find(|&&it| peers.is_leaving(it))
            else {
                return Ok(());
            };
            if idle.is_late() {
                return Err(Error::Bootstrap(format!(
                    "rank {rank} of job {job} has not ended its last connection to this rank \
                     within TAGLANE_PEER_TIMEOUT"
                )));
            }
            if !self.advance() {
                self.pause(&mut idle);
            }
        }
    }

    /// Who a number stands for, if that is a guest.
    pub fn identity(&self, peer: u32) -> Option<Identity> {
        self.core.parts.peers.identity(peer)
    }
}

// Messages. `to` and `from` count in the context and may be the null rank. `None` is a wildcard.
// A `try_` call is a fast path: if it declines, it has done nothing, and the general call will do
// the work or say why not.
impl Engine {
    /// Lets `context` be used to talk to `members`. This rank signs its messages with `rank`,
    /// which in an intercommunicator counts in another group. Messages may arrive before this.
    pub fn open_context(&mut self, context: Context, rank: u32, members: Members) -> Result<()> {
        self.run(|parts| receive::open_context(parts, context, rank, members))
    }

    /// Frees a context, and drops its unreceived messages, also those still on their way. Sends
    /// carry on, and receives that are still posted are cancelled. If a collective call is under way
    /// in it, all that happens when the last has ended.
    pub fn close_context(&mut self, context: Context) {
        if !self.is_forked() {
            self.with_coll(|coll| coll.close_context(context));
        }
    }

    /// Accepts a rank that stands for no peer only if it is the null rank of an open context.
    pub(crate) fn expect_null(&self, context: Context, rank: u32) -> Result<()> {
        self.contexts().expect_null(context, rank)
    }

    /// Sends a short message at once, with no request.
    #[inline(always)]
    pub fn try_send(&mut self, context: Context, to: u32, tag: Tag, buffer: &Buffer) -> bool {
        let parts = &mut self.core.parts;
        let Some((peer, envelope)) = parts.matcher.contexts().address(context, to, tag) else {
            return false;
        };
        let Some(link) = parts.peers.find_mut(peer) else {
            return false;
        };
        match link.write_direct(envelope, buffer) {
            Some(needs_doorbell) => !needs_doorbell || self.notify_peer(peer),
            None => false,
        }
    }

    /// Uses a peer's doorbell. The answer is always true, so that a fast path can end with it.
    #[cold]
    #[inline(never)]
    fn notify_peer(&mut self, peer: Peer) -> bool {
        self.run(|parts| parts.peers.notify(peer));
        true
    }

    /// Starts a send, and gives its request unless it has completed with none.
    #[inline(always)]
    pub(crate) fn send(
        &mut self,
        context: Context,
        to: u32,
        tag: Tag,
        buffer: &Buffer,
        mode: Mode,
    ) -> Result<Option<Id>> {
        if mode != Mode::Synchronous && self.try_send(context, to, tag, buffer) {
            return Ok(None);
        }
        self.isend(context, to, tag, *buffer, mode).map(Some)
    }

    /// Starts a send. What the ring cannot take is left where the receiver can fetch it.
    pub fn isend(
        &mut self,
        context: Context,
        to: u32,
        tag: Tag,
        buffer: Buffer,
        mode: Mode,
    ) -> Result<Id> {
        self.start_send(Flags::ACTIVE, (context, to, tag), buffer, mode)
    }

    /// Starts a send for a caller that waits for it at once, so that it can wait for room.
    pub fn start_blocking_send(
        &mut self,
        to: (Context, u32, Tag),
        buffer: Buffer,
        mode: Mode,
    ) -> Result<Id> {
        self.start_send(Flags::ACTIVE | Flags::BLOCKING, to, buffer, mode)
    }

    fn start_send(
        &mut self,
        flags: Flags,
        to: (Context, u32, Tag),
        buffer: Buffer,
        mode: Mode,
    ) -> Result<Id> {
        let parts = &mut self.core.parts;
        let made = send::create(parts, flags, to, buffer, mode);
        let made = made.inspect(|&id| send::start(parts, id, false));
        self.finish_start();
        made
    }

    /// As [`finish`](Self::finish), after starting requests. A send whose put has ended at once needs
    /// no wait, so a rank that only computes and sends would never serve its peers unless it polled here.
    #[inline(always)]
    fn finish_start(&mut self) {
        if self.core.parts.peers.is_dispatch_requested() && self.timers.is_sweep_due() {
            self.progress_once();
        }
        self.finish();
    }

    /// Makes a persistent send, working out its tag, route and registration.
    pub fn send_init(
        &mut self,
        context: Context,
        to: u32,
        tag: Tag,
        buffer: Buffer,
        mode: Mode,
    ) -> Result<Id> {
        self.run(|parts| {
            let made = send::create(parts, Flags::PERSISTENT, (context, to, tag), buffer, mode);
            made.inspect(|&id| persistent::register(parts, id))
        })
    }

    /// Has a short standard send to a peer that is still connecting complete at once, from a
    /// copy, as MPI programs expect. Such a message leaves only during a later call, so this suits
    /// a front whose programs must close their rank.
    pub fn complete_early_sends_locally(&mut self) {
        self.core.parts.peers.allow_early_copies();
    }

    /// Gives a peer that is still connecting a moment to answer, after a blocking send that was
    /// copied. A peer that is in the library then gets the message although this rank goes on
    /// to compute. It waits once for each peer.
    pub fn await_connection(&mut self, context: Context, to: u32) {
        if let Some(peer) = self.contexts().members(context).get(to)
            && let Some(link) = self.core.parts.peers.find_mut(peer)
            && link.staging().is_some_and(|staging| staging.begin_await())
        {
            let mut idle = Idle::until(Some(Instant::now() + CONNECT_GRACE));
            while self.core.parts.peers.link(peer).is_connecting() && !idle.is_late() {
                if !self.advance() {
                    self.pause(&mut idle);
                }
            }
        }
    }

    /// Receives a short message straight from its sender's ring, with no request, waiting a few
    /// microseconds for it.
    #[inline(always)]
    pub fn try_receive(
        &mut self,
        context: Context,
        from: u32,
        tag: Option<Tag>,
        buffer: &Buffer,
    ) -> Option<Status> {
        self.count_fast_call();
        let polls = self.backoff.direct_polls();
        let status =
            direct::try_receive(&mut self.core.parts, (context, from, tag), *buffer, polls);
        self.dispatch_if_requested();
        status
    }

    /// Receives a whole unexpected message, with no request.
    #[inline(always)]
    pub fn try_take(
        &mut self,
        context: Context,
        from: u32,
        tag: Option<Tag>,
        buffer: &Buffer,
    ) -> Option<Status> {
        let status = receive::try_take(&mut self.core.parts, (context, from, tag), buffer);
        self.dispatch_if_requested();
        status
    }

    /// Posts a receive. With a cookie it is as after [`set_cookie`](Self::set_cookie), except that a
    /// completion that carries its status has freed it too.
    #[inline(always)]
    pub fn try_post(
        &mut self,
        context: Context,
        from: u32,
        tag: Option<Tag>,
        buffer: Buffer,
        cookie: Option<u64>,
    ) -> Option<Id> {
        receive::try_post(&mut self.core.parts, (context, from, tag), buffer, cookie)
    }

    /// Starts a receive.
    #[inline(always)]
    pub fn irecv(
        &mut self,
        context: Context,
        from: Option<u32>,
        tag: Option<Tag>,
        buffer: Buffer,
    ) -> Result<Id> {
        self.irecv_as(Flags::ACTIVE, context, from, tag, buffer)
    }

    /// As [`irecv`](Self::irecv), for an owner that may [abandon](Self::abandon_request) it.
    #[inline(always)]
    pub(crate) fn irecv_requeueable(
        &mut self,
        context: Context,
        from: Option<u32>,
        tag: Option<Tag>,
        buffer: Buffer,
    ) -> Result<Id> {
        self.irecv_as(
            Flags::ACTIVE | Flags::REQUEUEABLE,
            context,
            from,
            tag,
            buffer,
        )
    }

    #[inline(always)]
    fn irecv_as(
        &mut self,
        flags: Flags,
        context: Context,
        from: Option<u32>,
        tag: Option<Tag>,
        buffer: Buffer,
    ) -> Result<Id> {
        if let Some(from) = from
            && let Some(id) = self.try_post(context, from, tag, buffer, None)
        {
            if flags.contains(Flags::REQUEUEABLE) {
                self.allow_requeue(id);
            }
            return Ok(id);
        }
        self.start_receive(flags, context, from, tag, buffer)
    }

    /// Lets the owner of a receive that has matched nothing yet abandon it.
    #[inline(always)]
    pub(crate) fn allow_requeue(&mut self, id: Id) {
        self.core.parts.requests.allow_requeue(id);
    }

    #[inline(never)]
    fn start_receive(
        &mut self,
        flags: Flags,
        context: Context,
        from: Option<u32>,
        tag: Option<Tag>,
        buffer: Buffer,
    ) -> Result<Id> {
        let selected = self.contexts().select(context, from, tag)?;
        let id = receive::create(&mut self.core.parts, flags, selected, buffer)?;
        if let Some((peer, pattern)) = selected {
            self.run(|parts| receive::start(parts, id, peer, pattern));
        }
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
        let selected = self.contexts().select(context, from, tag)?;
        let made = receive::create(&mut self.core.parts, Flags::PERSISTENT, selected, buffer);
        made.inspect(|&id| self.run(|parts| persistent::register(parts, id)))
    }

    /// Makes a persistent receive that completes after `count` empty messages, with the status
    /// of the last. Those that it had counted are not requeued if it is cancelled.
    pub fn counted_init(
        &mut self,
        context: Context,
        from: Option<u32>,
        tag: Option<Tag>,
        count: u32,
    ) -> Result<Id> {
        if !(1..=MAX_COUNT).contains(&count) {
            let why = format!("a count must be at least 1 and at most {MAX_COUNT}");
            return Err(Error::Invalid(why));
        }
        let id = self.recv_init(context, from, tag, Buffer::EMPTY)?;
        if count > 1 {
            self.core.parts.requests.set_count(id, count);
        }
        Ok(id)
    }

    /// As [`counted_init`](Self::counted_init), for the notifications of a window whose elements
    /// have `element` bytes.
    pub(crate) fn notification_init(
        &mut self,
        (context, from, tag): (Context, Option<u32>, Option<Tag>),
        count: u32,
        elements: (usize, usize),
    ) -> Result<Id> {
        let id = self.counted_init(context, from, tag, count)?;
        let requests = &mut self.core.parts.requests;
        let kept = requests.keep_extent(id, Extent::new(0, 0), elements);
        kept.map(|()| id).inspect_err(|_| requests.destroy(id))
    }

    /// The status of the oldest eligible message that has arrived. It does not poll. With no
    /// such message, and nobody left who could send one, it is an error.
    #[inline]
    pub fn peek(
        &mut self,
        context: Context,
        from: Option<u32>,
        tag: Option<Tag>,
    ) -> Result<Option<Status>> {
        let Some((peer, pattern)) = self.contexts().select(context, from, tag)? else {
            return Ok(Some(Status::EMPTY));
        };
        let found = receive::peek(&mut self.core.parts, peer, pattern);
        match found {
            Ok(None) => self.stall.note_probe(pattern, peer),
            _ => self.stall.forget_probe(pattern),
        }
        found.inspect_err(|_| self.finish())
    }

    /// The fast path of a probe that is repeated. True if a poll has nothing to do, and the probe
    /// would again find nothing. Once in each tick it declines, so that all is checked afresh.
    #[inline(always)]
    pub fn try_probe_in_vain(
        &mut self,
        context: Context,
        from: Option<u32>,
        tag: Option<Tag>,
    ) -> bool {
        let (parts, Ok(from)) = (&self.core.parts, from.map(Rank::new).transpose()) else {
            return false;
        };
        let pattern = Pattern::new(tag, from, context);
        self.stall.has_fresh_probe(pattern)
            && parts.matcher.has_few_and_none(pattern)
            && parts.peers.faults().is_empty()
            && self.try_poll_in_vain()
    }

    /// Whether any message waits for a receive.
    #[inline(always)]
    pub fn has_unexpected(&self) -> bool {
        self.core.parts.matcher.waiting() != 0
    }

    /// As [`peek`](Self::peek), and takes the message so that no other receive can.
    #[inline]
    pub fn claim_message(
        &mut self,
        context: Context,
        from: Option<u32>,
        tag: Option<Tag>,
    ) -> Result<Option<(MessageId, Status)>> {
        let Some(status) = self.peek(context, from, tag)? else {
            return Ok(None);
        };
        let matcher = &mut self.core.parts.matcher;
        let pattern = (matcher.contexts().select(context, from, tag)?).map(|(_, pattern)| pattern);
        Ok(Some((MessageId(matcher.claim(pattern)?), status)))
    }

    /// The fast path of a poll and then [`claim_message`](Self::claim_message), for a message that is
    /// next in its ring while nothing else is to be done.
    #[inline(always)]
    pub fn try_claim(
        &mut self,
        context: Context,
        from: Option<u32>,
        tag: Option<Tag>,
    ) -> Option<(MessageId, Status)> {
        self.count_fast_call();
        let pattern = Pattern::new(tag, from.map(Rank::new).transpose().ok()?, context);
        let (id, status) = direct::try_claim(&mut self.core.parts, pattern)?;
        self.finish();
        self.stall.forget_probe(pattern);
        Some((MessageId(id), status))
    }

    /// Starts the receive of a claimed message, which cannot be cancelled.
    pub fn receive_message(&mut self, message: MessageId, buffer: Buffer) -> Result<Id> {
        self.run(|parts| receive::start_claimed(parts, Flags::ACTIVE, message.0, buffer))
    }

    /// The same, for an owner that may [abandon](Self::abandon_request) the receive.
    pub(crate) fn receive_message_requeueable(
        &mut self,
        message: MessageId,
        buffer: Buffer,
    ) -> Result<Id> {
        let flags = Flags::ACTIVE | Flags::REQUEUEABLE;
        self.run(|parts| receive::start_claimed(parts, flags, message.0, buffer))
    }

    /// As [`peek`](Self::peek), for a message that a receive from its sender would end with at once,
    /// or whose length is not `wanted`. It has others fetched. The null rank never has one.
    #[inline]
    pub(crate) fn find_whole(
        &mut self,
        (context, from, tag): (Context, Option<u32>, Option<Tag>),
        wanted: impl Fn(usize) -> bool,
    ) -> Result<Option<Candidate>> {
        let Some((_, pattern)) = self.contexts().select(context, from, tag)? else {
            return Ok(None);
        };
        let found = whole::find(&mut self.core.parts, pattern, wanted);
        self.dispatch_if_requested();
        match found {
            Ok(None) => _ = self.peek(context, from, tag)?,
            _ => self.stall.forget_probe(pattern),
        }
        found
    }

    /// Receives the message that was just found, if it lies in a vector of its own.
    #[inline]
    pub(crate) fn take_fetched(&mut self, found: Candidate) -> Option<Vec<u8>> {
        whole::take_fetched(&mut self.core.parts, found).inspect(|_| self.finish())
    }

    /// Has waits for any source in an open context outlast its other members.
    pub(crate) fn keep_open(&mut self, context: Context) {
        self.core.parts.matcher.contexts_mut().keep_open(context);
    }

    /// Receives a claimed message whose bytes are all here, with no request.
    #[inline]
    pub fn try_take_message(&mut self, message: MessageId, buffer: &Buffer) -> Option<Status> {
        self.run(|parts| receive::try_take_claimed(parts, message.0, buffer))
    }

    /// Puts a claimed message back in its place in its queue.
    pub fn unclaim_message(&mut self, message: MessageId) {
        self.run(|parts| withdraw::unclaim(parts, message.0));
    }
}

// Requests.
impl Engine {
    /// Starts a persistent request that is not active. If its peer is gone, it completes with
    /// that error.
    #[inline]
    pub fn start(&mut self, id: Id) -> Result<()> {
        let started = persistent::start(&mut self.core.parts, id, false);
        self.finish_start();
        started
    }

    /// Starts persistent requests, none of them active: first the sends, in order, and then the
    /// receives. One that is refused, or a send that leaves at once, may queue no completion. What
    /// came with its handle is then given to `ended`. Each list may hold the other kind too.
    #[inline(always)]
    pub fn start_all<T: Copy>(
        &mut self,
        sends: impl Iterator<Item = (Id, T)> + Clone,
        receives: impl Iterator<Item = (Id, T)>,
        ended: impl FnMut(T, Result<()>),
    ) {
        persistent::start_all(&mut self.core.parts, sends, receives, ended);
        self.finish_start();
        self.flush_sends();
    }

    /// Sends what is waiting to share a put, without waiting for the next poll.
    #[inline]
    pub fn flush_sends(&mut self) {
        self.core.dispatch();
        self.finish();
    }

    /// Whether a request has started and not completed. A stale one has not.
    #[inline]
    pub fn is_active(&self, id: Id) -> bool {
        self.core.parts.requests.is_active(id)
    }

    /// As [`is_active`](Self::is_active), for a caller that polls until it is not.
    #[inline]
    pub(crate) fn is_awaited(&self, id: Id) -> bool {
        let request = self.core.parts.requests.get(id);
        let active = request.filter(|request| request.is(Flags::ACTIVE));
        (active.and_then(|request| request.last_access())).inspect(|&line| prefetch(line));
        active.is_some()
    }

    /// The fast path of a wait for one request. If a single packet in a mapped ring is all that the
    /// request lacks, this waits a few microseconds for it. The caller then checks as after a poll.
    #[inline(always)]
    pub fn try_await(&mut self, id: Id) {
        self.count_fast_call();
        if direct::try_complete(&mut self.core.parts, id, self.backoff.direct_polls()).is_some() {
            self.activity += 1;
            self.core.unpin_freed();
            self.wake_sleepers();
        }
    }

    /// Whether a request is a receive that names its source and tag, or wildcards.
    pub fn is_receive(&self, id: Id) -> bool {
        let request = self.core.parts.requests.get(id);
        request.is_some_and(|request| matches!(request.role(), Role::Receive(_)))
    }

    /// How a request's last run ended.
    #[inline]
    pub fn outcome(&self, id: Id) -> Result<Status> {
        self.core.parts.requests.outcome(id)
    }

    /// Has every later completion of a request queue `cookie`. Says whether the request is
    /// active; if it is not, nothing is queued for the run that has ended.
    #[inline]
    pub fn set_cookie(&mut self, id: Id, cookie: u64) -> bool {
        self.core.parts.requests.set_cookie(id, cookie)
    }

    /// Takes the newest entry of the completion queue.
    #[inline(always)]
    pub fn next_completion(&mut self) -> Option<Completion> {
        self.core.parts.requests.next_completion()
    }

    /// Whether the completion queue has an entry.
    #[inline]
    pub fn has_completion(&self) -> bool {
        self.core.parts.requests.has_completion()
    }

    /// Asks for a request to be withdrawn. It still has to complete: either cancelled, with
    /// nothing moved, or as if this had not been called.
    pub fn cancel(&mut self, id: Id) -> Result<()> {
        self.run(|parts| withdraw::cancel(parts, id))
    }

    /// Gives up a request's handle. If the request is active the answer is true: it carries on,
    /// and its buffer is in use until it completes, which [`set_cookie`](Self::set_cookie) can tell.
    #[inline]
    pub fn free(&mut self, id: Id) -> bool {
        let active = self.core.parts.requests.free(id);
        self.core.unpin_freed();
        active
    }

    /// Frees a request. With a context, a receive ends as if it had never been posted. If the answer
    /// is true, its buffer is in use until `cookie` is queued as a completion.
    pub fn abandon_request(
        &mut self,
        id: Id,
        requeue_in: impl Into<Option<Context>>,
        cookie: impl FnOnce() -> u64,
    ) -> bool {
        let mut in_use = false;
        let cookie = || {
            in_use = true;
            cookie()
        };
        self.run(|parts| withdraw::abandon(parts, id, requeue_in.into(), cookie));
        self.core.unpin_freed();
        in_use
    }

    /// Queues a completion for something that is no request.
    pub(crate) fn queue_completion(&mut self, cookie: u64) {
        self.core.parts.requests.push_completion(cookie);
        self.wake_sleepers();
    }

    /// Frees an active request that has been cancelled, so that its buffer can be used at once, if
    /// that can be done with no help from its peer. Says whether it was.
    pub(crate) fn release_buffer(&mut self, id: Id) -> bool {
        self.run(|parts| withdraw::release_buffer(parts, id))
    }
}

// Remote memory access and collective calls.
impl Engine {
    /// For the calls that only look, or only change this rank's own tables.
    #[inline(always)]
    pub(crate) fn rma(&mut self) -> Rma<'_> {
        self.core.rma()
    }

    /// For the calls that may start an operation, queue a packet or complete a request.
    #[inline(always)]
    pub(crate) fn with_rma<T>(&mut self, call: impl FnOnce(&mut Rma<'_>) -> T) -> T {
        let result = call(&mut self.core.rma());
        self.finish();
        result
    }

    #[inline(always)]
    pub(crate) fn with_coll<T>(&mut self, call: impl FnOnce(&mut Coll<'_>) -> T) -> T {
        let result = call(&mut self.core.coll());
        self.finish();
        result
    }

    /// Starts an access of a window. One in mapped memory never waits, so this is where a loop of
    /// them learns that its target has died or dropped the window.
    #[inline(always)]
    pub(crate) fn access_window(
        &mut self,
        id: Id,
        access: &Access,
        form: Form<'_>,
    ) -> Result<Option<AccessNumber>> {
        self.progress_if_due();
        let started = self.core.rma().start(id, access, form);
        self.finish();
        let number = started?;
        let traffic = self.traffic(self.core.rma.identify(id).0);
        traffic.count_access(access.is_get, access.buffer.len());
        Ok(number)
    }

    /// The fast path of that, for an atomic on one mapped element. Gives what the element held.
    #[inline(always)]
    pub(crate) fn try_fetch_and_op(
        &mut self,
        (id, offset): (Id, usize),
        update: Update,
        operand: u64,
    ) -> Option<u64> {
        self.progress_if_due();
        (self.core.rma()).try_fetch_and_op(id, offset, update, operand)
    }

    pub(crate) fn close_channel(&mut self, id: Id) {
        if !self.is_forked() {
            self.with_rma(|rma| rma.close_channel(id));
        }
    }

    pub(crate) fn close_window(&mut self, context: Context) {
        if !self.is_forked() {
            self.with_rma(|rma| rma.close_window(context));
        }
    }

    /// Connects to a peer, and gives the capabilities of its device.
    pub(crate) fn connect(&mut self, peer: Peer) -> Result<Capabilities> {
        self.run(|parts| parts.peers.connect(peer))?;
        Ok(*self.core.parts.peers.device(peer).capabilities())
    }

    /// The traffic with a connected peer, for a front to add to.
    #[inline(always)]
    pub(crate) fn traffic(&mut self, peer: Peer) -> &mut Traffic {
        self.core.parts.peers.link(peer).traffic()
    }

    /// Wakes a peer that may not be polling, after a store to its mapped memory.
    #[inline(always)]
    pub(crate) fn notify_if_idle(&mut self, peer: Peer) {
        if self.core.parts.peers.link(peer).writer().needs_doorbell() {
            self.notify_peer(peer);
        }
    }

    /// Watches one mapped word for a few microseconds, unless something else needs this core.
    #[inline(always)]
    pub(crate) fn spin_on(&mut self, word: Word<'_>, wanted: impl Fn(u64) -> bool) -> Option<u64> {
        self.count_fast_call();
        let look = || Some(word.read()).filter(|&value| wanted(value));
        look().or_else(|| match self.core.parts.peers.backlogged() {
            [] => taglane_sys::cache::spin(self.backoff.direct_polls().saturating_sub(1), look),
            _ => None,
        })
    }

    /// Whether every peer will learn what this rank has closed or given up, with no further call.
    pub(crate) fn has_told_peers(&self) -> bool {
        self.core.has_told_peers()
    }
}

// Collective calls. The members of a context start the same ones in the same order.
impl Engine {
    /// Makes the request of a collective call, and starts it unless it is persistent.
    pub fn collective(
        &mut self,
        context: Context,
        call: Collective,
        form: coll::Form,
    ) -> Result<Id> {
        self.with_coll(|coll| coll.create(context, call, form))
    }

    /// Carries out a barrier with no request, waiting a few microseconds for the other members. If
    /// it declines, the next collective call on the context must be this one.
    #[inline(always)]
    pub fn try_barrier(&mut self, context: Context) -> Option<Result<()>> {
        self.try_meet(context, Call::Barrier)
    }

    /// The same for a barrier that is a step of another call.
    #[inline(always)]
    pub(crate) fn try_meet(&mut self, context: Context, call: Call) -> Option<Result<()>> {
        self.try_round(|coll, patience| coll.try_barrier(context, call, patience))
    }

    /// The same for an allreduce of an input into an output.
    #[inline(always)]
    pub fn try_allreduce(
        &mut self,
        context: Context,
        buffers: [&Buffer; 2],
        reduction: &Reduction,
    ) -> Option<Result<()>> {
        self.try_round(|coll, patience| coll.try_allreduce(context, buffers, reduction, patience))
    }

    /// The same for any other call, which it declines unless that takes one round on one host.
    #[inline]
    pub fn try_collective(
        &mut self,
        context: Context,
        call: &mut Collective,
    ) -> Option<Result<()>> {
        self.try_round(|coll, patience| coll.try_call(context, call, patience))
    }

    #[inline(always)]
    fn try_round<T>(&mut self, call: impl FnOnce(&mut Coll<'_>, &mut BackOff) -> T) -> T {
        self.count_fast_call();
        let result = call(&mut self.core.coll(), &mut self.backoff);
        self.finish();
        result
    }

    /// Up to which lengths a context's collective calls gain. It may look up each member's address.
    pub fn cutoffs(&mut self, context: Context) -> Result<Cutoffs> {
        let members = self.contexts().members(context).clone();
        let (own, size) = (self.contexts().rank(context).unwrap_or(0), members.size());
        // Each begins with its neighbour, so that not all ask for the same member's address.
        for peer in (1..size).filter_map(|distance| members.get((own + distance) % size)) {
            if !self.core.parts.peers.has_same_host(peer)? {
                return Ok(Cutoffs::LEAST);
            }
        }
        Ok(Cutoffs::ON_ONE_HOST)
    }

    /// The freed contexts that are still open for their last collective calls.
    pub(crate) fn closing_contexts(&self) -> impl Iterator<Item = Context> {
        self.core.collectives.closing()
    }

    /// A number that the ranks which share memory with this one have too, or zero.
    pub(crate) fn host(&self) -> u64 {
        self.core.parts.peers.endpoint().host()
    }
}

// Progress.
impl Engine {
    /// Does all that can be done now, for a caller that may not come back soon. Says whether
    /// anything happened.
    #[inline]
    pub fn progress(&mut self) -> bool {
        let busy = !self.try_poll_in_vain() && self.progress_once();
        if busy {
            self.progress_on();
        }
        busy
    }

    /// The fast path of a poll, which says whether there is nothing to do or to collect.
    #[inline(always)]
    fn try_poll_in_vain(&mut self) -> bool {
        let is_vain = self.core.is_idle() && !self.has_completion() && !self.timers.count_test();
        if is_vain {
            self.core.parts.peers.begin_round();
        }
        is_vain
    }

    /// The rest of [`progress`](Self::progress), after a [first poll](Self::progress_once) that
    /// found something.
    #[inline(never)]
    pub fn progress_on(&mut self) {
        loop {
            let switches = self.core.parts.peers.switches();
            let goes_on = (0..ROUNDS_PER_TEST).all(|_| self.progress_once());
            let parts = &self.core.parts;
            if !(goes_on && (parts.peers.switches() != switches || parts.handshakes.may_pull())) {
                return;
            }
        }
    }

    /// Runs the timers and polls once, for a caller that must soon get on with something else. If
    /// a sender has stopped, that pulls one piece of its message.
    #[inline]
    pub fn progress_once(&mut self) -> bool {
        let ticked = self.timers.is_sweep_due() && self.run_timers() == Some(true);
        let mut busy = ticked | self.advance();
        while !busy && self.core.parts.handshakes.may_pull() {
            busy = self.advance();
        }
        busy
    }

    /// Makes progress if a tick is due, for a call that needs none but may be made for ever.
    #[inline]
    pub(crate) fn progress_if_due(&mut self) {
        if self.timers.is_tick_due() {
            self.progress_once();
        }
    }

    #[inline(always)]
    fn count_fast_call(&mut self) {
        if (self.core.parts.peers.begin_round()).is_multiple_of(FAST_CALLS_PER_POLL) {
            self.progress_once();
        }
    }

    /// Polls once, for a loop that calls [`pause`](Self::pause) when nothing happened.
    #[inline]
    pub fn advance(&mut self) -> bool {
        let round = self.core.parts.peers.begin_round();
        let ticked = self.timers.is_reading_due(round) && self.run_timers() == Some(true);
        let busy = self.core.poll() | ticked;
        if busy {
            self.activity += 1;
            self.core.unpin_freed();
            self.wake_sleepers();
        }
        busy
    }

    /// A number that changes with every poll that finds something, whoever made it.
    #[inline(always)]
    pub fn activity(&self) -> u64 {
        self.activity
    }

    /// Says whether a tick found something, if one was due.
    #[inline(never)]
    fn run_timers(&mut self) -> Option<bool> {
        let (now, ticks) = self.timers.take_due(self.core.parts.peers.round())?;
        self.core.parts.peers.sweep();
        self.core.parts.peers.poll_every_device_next();
        ticks.then(|| {
            self.core.parts.requests.flush_trace();
            self.stall.tick(&self.core, now);
            // Only a wait learns this, and the rank may have gone on to tests.
            self.core.parts.handshakes.set_crowded(false);
            let probes = self
                .stall
                .probes()
                .map(|(pattern, peer)| (pattern.context(), peer))
                .chain(
                    self.core
                        .collectives
                        .waits()
                        .map(|(context, _, peer)| (context, peer)),
                );
            let has_slept = std::mem::take(&mut self.has_slept);
            flow::tick(&mut self.core.parts, now, probes, has_slept);
            let busy = self.core.tick();
            self.core.unpin_freed();
            if busy {
                self.wake_sleepers();
            }
            busy
        })
    }
}

// Waiting.
impl Engine {
    /// Lets time pass after [`advance`](Self::advance) found nothing, for longer the longer that
    /// goes on. The caller must advance and then check its condition between two calls: the
    /// first call that would sleep only asks for a wake-up, and the next one sleeps.
    #[inline]
    pub fn pause(&mut self, idle: &mut Idle) {
        if self.backoff.count_poll(idle) {
            self.back_off(idle);
        }
    }

    #[inline(never)]
    fn back_off(&mut self, idle: &mut Idle) {
        match self.backoff.choose(idle, &mut self.core.parts) {
            Pause::Spin => {}
            Pause::Yield => self.backoff.yield_core(),
            Pause::Sleep(allowed) => {
                if let Some(time) = self.prepare_sleep(idle, allowed) {
                    self.poller.sleep(self.core.parts.peers.descriptors(), time);
                }
            }
        }
    }

    /// Gives the time to sleep on the descriptors, or `None` if the caller must poll once more.
    fn prepare_sleep(&mut self, idle: &mut Idle, allowed: Duration) -> Option<Duration> {
        self.has_slept = true;
        // A tick polls the devices, so the caller must look again before any sleep.
        if let Some(busy) = self.run_timers() {
            busy.then(|| idle.reset());
            return None;
        }
        let (was_armed, longest) = (self.core.parts.peers.is_armed(), self.arm());
        // Arming clears the readiness of a put that a device landed since the last poll.
        if !was_armed || longest.is_zero() || self.core.parts.peers.has_arrival(None) {
            return None;
        }
        Some(allowed.min(match longest {
            NAP if self.core.is_at_rest() => BackOff::resting_sleep(idle),
            NAP => BackOff::unwoken_sleep(idle, NAP),
            _ => longest,
        }))
    }

    /// Asks peers and devices to make a descriptor readable when they have something, and gives
    /// the longest safe sleep. Whatever came before this is seen only by polling: so arm, then
    /// advance and check, and sleep only if nothing happened.
    fn arm(&mut self) -> Duration {
        let longest = self.core.parts.peers.arm().unwrap_or(TICK);
        match self.core.parts.handshakes.may_pull() {
            true => Duration::ZERO,
            false if self.core.rma.awaits_lock() => longest.min(NAP),
            false => longest,
        }
    }

    /// Whether a sleeper with this interest must be woken.
    pub fn satisfies(&mut self, interest: Interest) -> bool {
        match interest {
            _ if self.is_closing() => true,
            Interest::Anything => !self.alarms.is_set(Sleeper::Threads),
            Interest::Completions => self.has_completion(),
            Interest::Request(id) => !self.is_active(id),
            Interest::Probe(context, from, tag) => self.peek(context, from, tag) != Ok(None),
            Interest::Whole(context, from, tag) => match self.peek(context, from, tag) {
                Ok(Some(_)) => match self.contexts().select(context, from, tag) {
                    Ok(Some((_, pattern))) => whole::next(&mut self.core.parts, pattern).is_some(),
                    _ => true,
                },
                found => found.is_err(),
            },
            Interest::Departure(seen) => self.departure(seen).is_some(),
        }
    }

    /// Whether this rank has sent itself something that the next poll will handle. No descriptor
    /// announces that.
    fn expects_from_itself(&self) -> bool {
        receive::expects_from_itself(&self.core.parts)
    }

    #[inline(always)]
    pub(crate) fn backoff(&mut self) -> &mut BackOff {
        &mut self.backoff
    }

    pub(crate) fn alarms(&mut self) -> &mut Alarms {
        &mut self.alarms
    }

    /// A sleeper's alarm, which is made on first use and lasts as long as the engine.
    pub(crate) fn alarm(&mut self, sleeper: Sleeper) -> Result<&Arc<Alarm>> {
        self.alarms.of(sleeper, self.core.parts.peers.descriptors())
    }

    /// Makes progress, and has the sleeper's alarm become readable at whatever happens next. If
    /// something happened just now, it is readable at once.
    pub(crate) fn set_alarm(&mut self, sleeper: Sleeper) -> Result<()> {
        self.alarm(sleeper)?;
        self.alarms.clear(sleeper);
        let longest = if self.progress_once() {
            Duration::ZERO
        } else {
            self.arm()
        };
        let is_quiet = !longest.is_zero() && !self.advance() && self.core.parts.peers.is_armed();
        // Any other sleeper has been woken for the requests that were made before now.
        self.core.parts.peers.take_wake_request();
        (self.alarms).set(sleeper, if is_quiet { longest } else { Duration::ZERO });
        Ok(())
    }

    /// Wakes those who set an alarm, because this call has done what no descriptor tells them.
    #[inline(always)]
    pub(crate) fn wake_sleepers(&mut self) {
        if self.alarms.is_any_set() {
            self.alarms.sound_all();
        }
    }
}

// Diagnosis.
impl Engine {
    /// Adds a wait that is no request to the stall report. Call it whenever it finds nothing.
    #[inline(always)]
    pub(crate) fn note_wait(&mut self, awaited: Awaited) {
        self.stall.note_wait(&self.core, awaited);
    }

    /// What this rank waits for and what nearly matches it, both queues, unfinished sends and gone
    /// peers, as lines for people. Ranks are those of the whole job. It does not poll.
    pub fn report(&self) -> String {
        self.stall.report(&self.core)
    }

    /// The counters now.
    pub fn counters(&self) -> Counters {
        Reporter(&self.core).counters()
    }

    /// The job ranks that are known to be gone, in order.
    pub fn gone_ranks(&self) -> Vec<u32> {
        self.core.parts.peers.faults().ranks()
    }

    /// Connects to a peer so that its departure will be known, unless it is already.
    pub(crate) fn watch(&mut self, peer: Peer) -> Result<()> {
        match self.run(|parts| parts.peers.connect(peer)) {
            Err(_) if self.core.parts.peers.faults().gone(peer).is_some() => Ok(()),
            Err(error @ Error::PeerGone { .. }) => {
                self.run(|parts| parts.peers.fail(peer, error));
                Ok(())
            }
            outcome => outcome,
        }
    }

    /// The job rank that was found to be gone after `earlier` others, and why.
    pub(crate) fn departure(&self, earlier: usize) -> Option<(Peer, &Error)> {
        self.core.parts.peers.faults().departure(earlier)
    }
}

// Shutdown.
impl Engine {
    /// Fails posted receives, refuses further messages, and waits until this rank's own sends
    /// are delivered, or until none of them has ended for the `linger` setting. Sends that are left
    /// stay active, so their buffers must outlive the engine. Calling it again does nothing.
    pub fn close(&mut self) -> Result<()> {
        if self.is_closing() || self.is_forked() {
            return Ok(());
        }
        if self.settings().stall_report.is_some() {
            Reporter(&self.core).print_unreceived();
        }
        let linger = match self.failure {
            Some(_) => self.settings().linger.min(TICK),
            None => self.settings().linger,
        };
        self.finish_collectives(linger);
        self.core.begin_close();
        let (mut idle, mut outstanding) = (Idle::default(), usize::MAX);
        loop {
            let busy = self.advance();
            if self.core.say_goodbyes(self.failure) || idle.is_late() {
                break;
            }
            // Only progress on what this rank owes renews the wait; a flood from a peer does not.
            if self.core.outstanding() < outstanding {
                outstanding = self.core.outstanding();
                idle = Idle::until(Instant::now().checked_add(linger));
            } else if busy {
                idle.reset();
            } else {
                self.pause(&mut idle);
            }
        }
        self.core.count_losses();
        self.core.unpin_freed();
        self.core.parts.requests.flush_trace();
        self.wake_sleepers();
        if self.settings().stats {
            print(&self.counters().report(self.rank()));
        }
        self.core.parts.requests.check_delivered()
    }

    /// Waits for the collective calls that have started, until none has moved for `linger`.
    fn finish_collectives(&mut self, linger: Duration) {
        let (mut idle, mut moves) = (Idle::default(), None);
        while self.core.collectives.is_running() && !idle.is_late() {
            if moves.replace(self.core.collectives.moves()) != Some(self.core.collectives.moves()) {
                idle = Idle::until(Instant::now().checked_add(linger));
            }
            match self.advance() {
                true => idle.reset(),
                false => self.pause(&mut idle),
            }
        }
    }

    /// Whether [`close`](Self::close) has been called.
    pub(crate) fn is_closing(&self) -> bool {
        self.core.parts.requests.is_closed()
    }

    /// Has [`close`](Self::close) tell the peers that this rank has failed, and give up almost at
    /// once on one that takes nothing. Such a rank must not keep its job waiting.
    pub(crate) fn set_failure(&mut self, failure: Failure) {
        self.failure = Some(failure);
        self.core.parts.peers.set_failure(failure);
    }

    /// Whether closing could touch memory that starts in a range: that of a lane, halo plan or
    /// window, or the buffer of a transfer. It never touches that of a receive that is only posted.
    pub(crate) fn uses_memory_in(&self, range: &Range<usize>) -> bool {
        let active = (self.core.parts.requests.iter()).filter(|request| request.is(Flags::ACTIVE));
        let moving = active.filter(|request| !matches!(request.state(), State::Posted(_)));
        let mut starts = (moving.map(|request| request.buffer().address()))
            .chain(self.core.rma.addresses())
            .chain(self.core.collectives.addresses());
        !self.is_forked() && starts.any(|start| range.contains(&start))
    }

    /// Whether any transport has yet to end.
    pub(crate) fn has_transports(&self) -> bool {
        self.core.parts.peers.device_count() != 0
    }

    /// Ends the transports, unless one may still write to registered memory, and then says why.
    /// Afterwards the engine may only be asked for outcomes.
    pub(crate) fn try_end_transports(&mut self) -> Option<String> {
        self.core.parts.requests.close();
        // A transport that closes says goodbye, through queues that it shares with the parent.
        if self.is_forked() {
            self.core.parts.peers.leak_devices();
        }
        self.core.parts.peers.close_devices()
    }

    /// As that, and waits for as long as it takes. The owner may free every buffer afterwards.
    pub(crate) fn end_transports(&mut self) {
        if let Some(why) = self.try_end_transports() {
            let rank = self.rank();
            warn(format_args!(
                "rank {rank} waits for the last write to its memory to end ({why})"
            ));
            while self.try_end_transports().is_some() {
                std::thread::sleep(Duration::from_millis(10));
            }
        }
    }
}

impl Drop for Engine {
    fn drop(&mut self) {
        self.end_transports();
    }
}

impl AsMut<Engine> for Engine {
    #[inline(always)]
    fn as_mut(&mut self) -> &mut Self {
        self
    }
}
