//! A rank's open set of handlers: making requests, waiting for their effects, and closing.

use std::cell::{Cell, RefCell};
use std::fmt;
use std::rc::Rc;
use std::time::{Duration, Instant};

use super::dispatcher::{Dispatcher, Handlers};
use super::outbox::{CREDITS, Outbox};
use super::wire::{Header, Kind, Payload};
use crate::engine::Engine;
use crate::engine::coll::CollectiveWait;
use crate::engine::diag::report::Awaited;
use crate::remote::peer_of;
use crate::worker::{Service, ServiceSlot};
use crate::{Error, Failure, Result};

/// Handlers that the members of a communicator can run on each other, and the state that they
/// share. [`Communicator::active_messages`](crate::Communicator::active_messages) opens them.
///
/// ```
/// # let worker = taglane::Worker::from_env()?;
/// # let world = worker.world();
/// use taglane::Payload;
///
/// const ADD: u8 = 0;
/// const TOTAL: u8 = 1;
/// let counter = world
///     .active_messages((0, None))
///     .handler(ADD, |(sum, _), message| {
///         *sum += message.arguments()[0];
///         message.reply(TOTAL, &[*sum], Payload::None).unwrap();
///     })
///     .handler(TOTAL, |(_, seen), message| *seen = Some(message.arguments()[0]))
///     .open()?;
///
/// counter.request(0, ADD, &[5], Payload::None)?;
/// counter.wait_until(|(_, seen)| seen.is_some())?;
/// assert_eq!(counter.close()?, (5, Some(5)));
/// # Ok::<(), taglane::Error>(())
/// ```
///
/// Handlers run on the worker's thread, one at a time, during any of its calls that waits, tests or
/// makes progress. The requests of one rank are handled in order, and so are its replies.
///
/// What goes wrong meanwhile, such as a request for a handler that its target lacks, is the error
/// of the next request, wait or flush. That call has then done nothing.
///
/// Dropping it waits for nobody. Ranks that wait for its answers get [`Error::PeerClosed`].
pub struct ActiveMessages<S> {
    inner: Rc<Inner<S>>,
    /// The ranks that were gone when a wait last failed. Their deaths end no further wait.
    known_gone: RefCell<Vec<u32>>,
    /// During `close`, room for the first message that has failed, which ends no wait then.
    deferred: Option<RefCell<Option<Error>>>,
    _slot: ServiceSlot,
}

/// What the worker serves.
struct Inner<S> {
    /// It is borrowed while handlers run, and while the user has the state.
    dispatcher: RefCell<Dispatcher<S>>,
    outbox: Outbox,
    /// A completion has come since the dispatcher last began to look.
    is_due: Cell<bool>,
    /// How often the dispatcher has found something.
    turns: Cell<u64>,
}

impl<S> Service for Inner<S> {
    fn serve(&self) {
        self.is_due.set(true);
        // Whoever has it borrowed looks at `is_due` afterwards.
        if let Ok(mut dispatcher) = self.dispatcher.try_borrow_mut() {
            while self.is_due.take() {
                let moved = dispatcher.run(&self.outbox);
                self.turns.set(self.turns.get() + u64::from(moved));
            }
        }
    }
}

impl<S: 'static> ActiveMessages<S> {
    pub(super) fn open(outbox: Outbox, handlers: Handlers<S>) -> Result<Self> {
        let slot = ServiceSlot::new(outbox.communicator.local());
        let mut dispatcher = Dispatcher::new(&outbox, handlers, slot.cookie())?;
        dispatcher.listen(&outbox);
        outbox.take_failure()?;
        let inner = Rc::new(Inner {
            dispatcher: RefCell::new(dispatcher),
            outbox,
            is_due: Cell::new(false),
            turns: Cell::new(0),
        });
        slot.fill(Rc::<Inner<S>>::downgrade(&inner));
        Ok(Self {
            inner,
            known_gone: RefCell::default(),
            deferred: None,
            _slot: slot,
        })
    }

    /// Has `handler` run on rank `to`, with up to 16 arguments. It waits while 64 requests to that
    /// rank have had no answer, and until a long payload has left.
    ///
    /// As after a buffered send, the request may need a later call on this rank to leave.
    pub fn request(&self, to: u32, handler: u8, arguments: &[u64], payload: Payload) -> Result<()> {
        let (outbox, header) = (&self.inner.outbox, Header::new(Kind::Request, handler));
        peer_of(&outbox.communicator, to)?;
        let packet = outbox.prepare(to, header, arguments, payload)?;
        let has_credit = || Ok(outbox.unanswered(to) < CREDITS);
        self.wait(None, || Some(to), has_credit)?;
        if let Payload::Long(bytes, offset) = payload {
            let target = outbox.target(to, Kind::Request, offset);
            outbox.window()?.put(bytes, target)?;
        }
        outbox.count_request(to);
        let sent = outbox.send(to, packet);
        sent.inspect_err(|error| {
            outbox.count_answers(to, 1);
            // The payload's notification would be taken for that of the next long request.
            if let Payload::Long(..) = payload {
                outbox.give_up(to, error);
            }
        })
    }

    /// Lends the state. No handler of this set runs meanwhile, and its other methods are
    /// [`Error::Invalid`].
    pub fn with_state<T>(&self, call: impl FnOnce(&mut S) -> T) -> Result<T> {
        let dispatcher = self.inner.dispatcher.try_borrow_mut();
        let outcome = dispatcher.map(|mut dispatcher| call(&mut dispatcher.handlers.state));
        if self.inner.is_due.get() {
            self.inner.serve();
        }
        outcome.map_err(state_is_lent)
    }

    /// Runs handlers until `condition` holds of the state. A member's going ends one such wait with
    /// an error, since it may have been the rank that was awaited.
    pub fn wait_until(&self, condition: impl FnMut(&mut S) -> bool) -> Result<()> {
        self.await_state(condition, None)
    }

    /// As [`wait_until`](Self::wait_until), or [`Error::Timeout`].
    pub fn wait_until_timeout(
        &self,
        condition: impl FnMut(&mut S) -> bool,
        timeout: Duration,
    ) -> Result<()> {
        self.await_state(condition, Some(timeout))
    }

    fn await_state(
        &self,
        mut condition: impl FnMut(&mut S) -> bool,
        timeout: Option<Duration>,
    ) -> Result<()> {
        let awaited = || self.inner.outbox.first_awaited();
        self.wait(timeout, awaited, || self.with_state(&mut condition))
    }

    /// Waits until every request of this rank has been handled, and every reply to those.
    pub fn flush(&self) -> Result<()> {
        self.await_answers(None)
    }

    /// As [`flush`](Self::flush), or [`Error::Timeout`].
    pub fn flush_timeout(&self, timeout: Duration) -> Result<()> {
        self.await_answers(Some(timeout))
    }

    fn await_answers(&self, timeout: Option<Duration>) -> Result<()> {
        let awaited = || self.inner.outbox.first_awaited();
        self.wait(timeout, awaited, || Ok(awaited().is_none()))
    }

    /// Runs handlers until every member has called this and no message is left, and gives the state
    /// back, on errors too. A message that has failed does not cut it short, and is its error.
    pub fn close(mut self) -> Result<S, Failure<S>> {
        self.deferred = Some(RefCell::default());
        let outbox = &self.inner.outbox;
        // A handler can only reply, so once all have flushed nothing is under way.
        let closed = self.flush().and_then(|()| outbox.communicator.barrier());
        // The members that left the barrier first may have left the job.
        let last = outbox.take_failure().err();
        let last = last.filter(|error| !matches!(error, Error::PeerGone { .. }));
        let deferred = self.deferred.and_then(RefCell::into_inner);
        let inner = Rc::into_inner(self.inner).expect("no handler of the set is running");
        let state = inner.dispatcher.into_inner().handlers.state;
        match closed.err().or(deferred).or(last) {
            None => Ok(state),
            Some(error) => Err(Failure::new(error, state)),
        }
    }

    /// Runs handlers until `is_done`. `awaited` names the rank whose answers are wanted next, if any.
    fn wait(
        &self,
        timeout: Option<Duration>,
        awaited: impl Fn() -> Option<u32>,
        mut is_done: impl FnMut() -> Result<bool>,
    ) -> Result<()> {
        let Inner { outbox, turns, .. } = &*self.inner;
        let communicator = &outbox.communicator;
        (self
            .inner
            .dispatcher
            .try_borrow_mut()
            .map_err(state_is_lent)?)
        .listen(outbox);
        self.inner.serve();
        let deadline = timeout.and_then(|time| Instant::now().checked_add(time));
        let (mut watched, mut is_late) = (None, false);
        loop {
            let seen = turns.get();
            match (outbox.take_failure(), &self.deferred) {
                (Err(error @ (Error::Invalid(_) | Error::Mismatch { .. })), Some(first)) => {
                    first.borrow_mut().get_or_insert(error);
                }
                (kept, _) => kept?,
            }
            if is_done()? {
                return Ok(());
            } else if is_late {
                return Err(Error::Timeout);
            }
            let rank = awaited();
            watched.take_if(|(earlier, _)| *earlier != rank);
            let (_, watch) = watched.get_or_insert_with(|| (rank, self.watch(rank)));
            let rest = deadline.map(|deadline| deadline.saturating_duration_since(Instant::now()));
            let waited = communicator.local().wait_for(rest, |engine| match () {
                () if turns.get() != seen => Some(Ok(())),
                // A rank that is gone may have sent the awaited message first, so all that has
                // arrived is handled before its departure can fail the wait.
                () if engine.has_completion() => None,
                () => self.check_can_end(engine, rank, watch).err().map(Err),
            });
            is_late = waited.is_err() || rest == Some(Duration::ZERO);
            if let Ok(Err(error)) = waited {
                return Err(self.give_up(rank, error));
            }
        }
    }

    fn watch(&self, awaited: Option<u32>) -> CollectiveWait {
        let communicator = &self.inner.outbox.communicator;
        let (context, rank) = (communicator.context(), communicator.rank());
        let peer = awaited.map(|awaited| communicator.job_rank(awaited));
        // Once a member is gone the others count as absent from collective calls, and would answer
        // a query so, although their handlers still run.
        let gone = self.known_gone.borrow().clone();
        let is_gone = |member| gone.binary_search(&member).is_ok();
        let is_whole = gone.is_empty() || !communicator.members().iter().any(is_gone);
        CollectiveWait::new(context, rank, peer.filter(|_| is_whole), gone)
    }

    /// An error once a wait can no longer end. It also tells the stall report of the wait.
    fn check_can_end(
        &self,
        engine: &mut Engine,
        awaited: Option<u32>,
        watch: &mut CollectiveWait,
    ) -> Result<()> {
        let (outbox, turns) = (&self.inner.outbox, self.inner.turns.get());
        match awaited.map(|rank| (outbox.communicator.job_rank(rank), outbox.unanswered(rank))) {
            Some((peer, count)) => {
                engine.note_wait(Awaited::Answers(peer, count));
                engine.connect(peer)?;
            }
            None => {
                engine.note_wait(Awaited::Handler(turns));
                // No member may leave before all are in `close`, even in good order.
                let (known, members) = (self.known_gone.borrow(), outbox.communicator.members());
                for peer in engine.gone_ranks() {
                    if !known.contains(&peer) && members.iter().any(|member| member == peer) {
                        engine.connect(peer)?;
                    }
                }
            }
        }
        engine.with_coll(|coll| coll.check(watch))
    }

    /// Forgets what a failed wait has shown to be lost, so that later waits need not fail for it.
    #[cold]
    fn give_up(&self, awaited: Option<u32>, error: Error) -> Error {
        let (outbox, communicator) = (&self.inner.outbox, &self.inner.outbox.communicator);
        if let Error::PeerGone { rank, .. } | Error::PeerClosed { rank } = error
            && let Some(awaited) = awaited.filter(|&awaited| communicator.job_rank(awaited) == rank)
        {
            outbox.count_answers(awaited, CREDITS);
        }
        (self.known_gone).replace(communicator.local().engine().gone_ranks());
        error
    }
}

fn state_is_lent<E>(_: E) -> Error {
    Error::Invalid("active messages cannot be used while their state is lent".into())
}

impl<S> fmt::Debug for ActiveMessages<S> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let communicator = &self.inner.outbox.communicator;
        f.debug_tuple("ActiveMessages").field(communicator).finish()
    }
}
