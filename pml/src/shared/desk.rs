//! The queue of other threads' jobs, and the worker's side, which carries them out.
//!
//! Completing an operation runs a waker, which may call into the library. So nothing here is
//! borrowed at that point.
#![allow(unsafe_code)]

use std::cell::RefCell;
use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering, fence};
use std::thread::ThreadId;

use crossbeam_queue::SegQueue;
use taglane_request::Id;
use taglane_tag::Tag;

use super::request::{Action, Operation};
use crate::engine::wait::Interrupt;
use crate::worker::{Cookie, Shared};
use crate::{Communicator, Error, Result, Status};

/// Requests and communicators are named by numbers that are never used twice.
pub(super) enum Job {
    Start {
        number: u64,
        communicator: u64,
        action: Action,
        operation: Arc<dyn Operation>,
    },
    Cancel(u64),
    /// The outcome of a receive was reported, so its message is spent.
    Free(u64),
    /// A receive or probe was dropped unreported. Its buffer is still in its operation.
    Abandon(u64),
    Unshare(u64),
}

/// What all threads of one worker have in common.
pub(super) struct Mailbox {
    jobs: SegQueue<Job>,
    pub interrupt: Arc<Interrupt>,
    numbers: AtomicU64,
    closed: AtomicBool,
    owner: ThreadId,
}

impl Mailbox {
    pub fn next_number(&self) -> u64 {
        self.numbers.fetch_add(1, Ordering::Relaxed)
    }

    pub fn post(&self, job: Job) {
        self.post_quietly(job);
        self.interrupt.raise();
    }

    /// Posts a job that can wait until the worker is awake anyway.
    pub fn post_quietly(&self, job: Job) {
        self.jobs.push(job);
        // Pairs with the fence in `close`: it sees this job, or this sees that it has closed.
        fence(Ordering::SeqCst);
        if self.closed.load(Ordering::Relaxed) {
            self.refuse_jobs();
        }
    }

    fn close(&self) {
        self.closed.store(true, Ordering::Relaxed);
        fence(Ordering::SeqCst);
        self.refuse_jobs();
    }

    fn refuse_jobs(&self) {
        while let Some(job) = self.jobs.pop() {
            if let Job::Start { operation, .. } = job {
                operation.complete(Err(Error::Closed), false);
            }
        }
    }

    pub fn may_block(&self) -> Result<()> {
        match std::thread::current().id() == self.owner && !self.closed.load(Ordering::Relaxed) {
            true => Err(Error::Invalid(
                "the worker's own thread cannot wait on a shared communicator".into(),
            )),
            false => Ok(()),
        }
    }
}

/// A request in the engine. A receive stays after it completes, in case it is dropped unreported
/// and its message must go back.
struct Started {
    id: Id,
    receives: bool,
    communicator: Communicator,
    operation: Arc<dyn Operation>,
}

struct Probe {
    number: u64,
    from: Option<u32>,
    tag: Option<Tag>,
    waits: bool,
    communicator: Communicator,
    operation: Arc<dyn Operation>,
}

/// The worker's side. Its communicators keep the worker's state alive until [`Desk::close`].
pub(crate) struct Desk {
    mailbox: Arc<Mailbox>,
    communicators: RefCell<HashMap<u64, Communicator>>,
    started: RefCell<HashMap<u64, Started>>,
    probes: RefCell<Vec<Probe>>,
    /// A forked copy of the queue must not be carried out a second time.
    process: u32,
}

impl Shared {
    /// Carries out other threads' jobs, if there can be any. Says whether there was anything to do.
    #[inline(always)]
    pub fn serve_threads(&self) -> bool {
        self.desk.get().is_some_and(|desk| desk.serve(self))
    }
}

impl Desk {
    pub(super) fn of(shared: &Shared) -> Result<&Self> {
        if let Some(desk) = shared.desk.get() {
            return Ok(desk);
        }
        let interrupt = shared.engine().open_interrupt()?;
        Ok(shared.desk.get_or_init(|| Self {
            mailbox: Arc::new(Mailbox {
                jobs: SegQueue::new(),
                interrupt,
                numbers: AtomicU64::new(0),
                closed: AtomicBool::new(false),
                owner: std::thread::current().id(),
            }),
            communicators: RefCell::default(),
            started: RefCell::default(),
            probes: RefCell::default(),
            process: std::process::id(),
        }))
    }

    pub(super) fn share(&self, communicator: &Communicator) -> Result<(Arc<Mailbox>, u64)> {
        if self.mailbox.closed.load(Ordering::Relaxed) {
            return Err(Error::Closed);
        }
        let number = self.mailbox.next_number();
        (self.communicators.borrow_mut()).insert(number, communicator.clone());
        Ok((Arc::clone(&self.mailbox), number))
    }

    pub(super) fn is_unused(&self) -> bool {
        self.communicators.borrow().is_empty()
    }

    #[inline(never)]
    fn serve(&self, shared: &Shared) -> bool {
        let raised = self.mailbox.interrupt.take();
        // Later jobs raise the interrupt again and wait their turn, so a flood cannot keep the
        // engine from being polled.
        let count = self.mailbox.jobs.len();
        for job in std::iter::from_fn(|| self.mailbox.jobs.pop()).take(count) {
            self.carry_out(shared, job);
        }
        let busy = raised | (count != 0) | self.answer_probes(shared);
        let mut engine = shared.engine();
        if busy {
            engine.flush_sends();
            engine.wake_sleepers();
        }
        let completed = engine.has_completion();
        shared.finish_call(engine);
        busy || completed
    }

    fn carry_out(&self, shared: &Shared, job: Job) {
        match job {
            Job::Start {
                number,
                communicator,
                action,
                operation,
            } => {
                let communicator = self.communicators.borrow().get(&communicator).cloned();
                let started = communicator.ok_or(Error::Closed).and_then(|communicator| {
                    self.start(number, communicator, action, Arc::clone(&operation))
                });
                if let Err(error) = started {
                    operation.complete(Err(error), false);
                }
            }
            Job::Cancel(number) => {
                if let Some(started) = self.started.borrow().get(&number) {
                    // The handle is live, and a cancel has no other error.
                    let _ = shared.engine().cancel(started.id);
                }
            }
            Job::Free(number) => {
                let started = self.started.borrow_mut().remove(&number);
                if let Some(started) = started {
                    shared.engine().free(started.id);
                }
            }
            Job::Abandon(number) => {
                let started = self.started.borrow_mut().remove(&number);
                if let Some(started) = started {
                    let adopt = || shared.adopt(Box::new(Arc::clone(&started.operation)));
                    let context = started.communicator.context();
                    shared.engine().abandon_request(started.id, context, adopt);
                } else {
                    drop(self.take_probe(|probe| (probe.number == number).then_some(())));
                }
            }
            Job::Unshare(number) => {
                let communicator = self.communicators.borrow_mut().remove(&number);
                drop(communicator);
            }
        }
    }

    fn start(
        &self,
        number: u64,
        communicator: Communicator,
        action: Action,
        operation: Arc<dyn Operation>,
    ) -> Result<()> {
        // SAFETY: the operation owns the memory and lends it to nobody until it is completed. It
        // is kept, in `started` or as an orphan, for as long as its request is active.
        let buffer = unsafe { operation.memory().buffer() }?;
        let shared = &**communicator.shared();
        let id = match action {
            Action::Send(mode, to, tag) => communicator.start_send(mode, &buffer, to, tag)?,
            Action::Receive(from, tag) => {
                let context = communicator.context();
                Some(shared.engine().irecv(context, from, tag, buffer)?)
            }
            Action::Probe(from, tag, waits) => {
                self.probes.borrow_mut().push(Probe {
                    number,
                    from,
                    tag,
                    waits,
                    communicator,
                    operation,
                });
                return Ok(());
            }
        };
        let Some(id) = id else {
            operation.complete(Ok(Status::EMPTY), false);
            return Ok(());
        };
        let started = Started {
            id,
            receives: matches!(action, Action::Receive(..)),
            communicator: communicator.clone(),
            operation,
        };
        self.started.borrow_mut().insert(number, started);
        let active = shared.engine().notify(id, Cookie::thread(number));
        if !active {
            self.handle_completion(shared, number);
        }
        Ok(())
    }

    /// Passes on the outcome of a request, unless it has been abandoned meanwhile.
    pub fn handle_completion(&self, shared: &Shared, number: u64) {
        let mut all = self.started.borrow_mut();
        let Some(started) = all.get(&number) else {
            return;
        };
        let (id, operation) = (started.id, Arc::clone(&started.operation));
        let outcome = shared.engine().outcome(id);
        let ended = (!started.receives).then(|| {
            shared.engine().free(id);
            all.remove(&number)
        });
        drop(all);
        operation.complete(outcome, false);
        drop(ended);
    }

    fn take_probe<T>(&self, mut choose: impl FnMut(&Probe) -> Option<T>) -> Option<(Probe, T)> {
        let mut probes = self.probes.borrow_mut();
        let mut numbered = probes.iter().enumerate();
        let (index, found) = numbered.find_map(|(index, probe)| Some((index, choose(probe)?)))?;
        Some((probes.remove(index), found))
    }

    pub fn answer_probes(&self, shared: &Shared) -> bool {
        let look = |probe: &Probe| {
            let context = probe.communicator.context();
            let found = shared.engine().peek(context, probe.from, probe.tag);
            let given_up = (!probe.waits).then_some(Ok(Status::CANCELLED));
            found.transpose().or(given_up)
        };
        let mut answered = false;
        while let Some((probe, outcome)) = self.take_probe(look) {
            probe.operation.complete(outcome, false);
            answered = true;
        }
        answered
    }

    /// Starts what was asked for before now, closes the engine, and fails all that is left.
    pub fn close(&self, shared: &Shared) -> Result<()> {
        if self.process != std::process::id() {
            return Ok(());
        }
        self.serve(shared);
        self.mailbox.close();
        let closed = shared.close_engine();
        for (_, started) in self.started.take() {
            let outcome = shared.engine().outcome(started.id);
            let active = shared.engine().free(started.id);
            if active {
                let cookie = shared.adopt(Box::new(Arc::clone(&started.operation)));
                shared.engine().notify(started.id, cookie);
            }
            let outcome = if active { Err(Error::Closed) } else { outcome };
            started.operation.complete(outcome, active);
        }
        for probe in self.probes.take() {
            probe.operation.complete(Err(Error::Closed), false);
        }
        drop(self.communicators.take());
        closed
    }
}
