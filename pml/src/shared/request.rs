//! A request that one thread starts, and the worker's thread carries out.

use std::fmt;
use std::pin::Pin;
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::task::{Context, Poll, Waker};
use std::time::Duration;

use taglane_tag::Tag;

use super::SharedCommunicator;
use super::desk::Job;
use crate::data::sealed::Memory;
use crate::future::contain;
use crate::{Error, Failure, Mode, OwnedData, Result, Status};

#[derive(Clone, Copy, Debug)]
pub(super) enum Action {
    Send(Mode, u32, Tag),
    Receive(Option<u32>, Option<Tag>),
    /// With `false` it looks once, and ends as cancelled if it finds nothing.
    Probe(Option<u32>, Option<Tag>, bool),
}

/// The worker's view of a request, whatever its buffer. The buffer lives as long as this does, and
/// is touched by nobody else before `complete`.
pub(super) trait Operation: Send + Sync {
    fn memory(&self) -> Memory;

    /// Gives the outcome. With `keeps_buffer` the buffer stays here for good.
    fn complete(&self, outcome: Result<Status>, keeps_buffer: bool);
}

struct Slot<B> {
    describe: fn(&mut B) -> Memory,
    state: Mutex<State<B>>,
    completed: Condvar,
}

struct State<B> {
    buffer: Option<B>,
    keeps_buffer: bool,
    outcome: Option<Result<Status>>,
    /// The outcome has been given to the caller.
    reported: bool,
    waker: Option<Waker>,
    /// A thread has waited on the condition, so completion must pay for a system call.
    blocked: bool,
}

impl<B> Slot<B> {
    fn lock(&self) -> MutexGuard<'_, State<B>> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl<B> State<B> {
    fn report(&mut self) -> Option<Result<Status>> {
        self.reported = self.outcome.is_some();
        self.outcome.clone()
    }

    fn give_back(&mut self, outcome: Result<Status>) -> Result<(B, Status), Failure<Option<B>>> {
        let free = self.outcome.is_some() && !self.keeps_buffer;
        match (outcome, self.buffer.take_if(|_| free)) {
            (Ok(status), Some(buffer)) => Ok((buffer, status)),
            (outcome, buffer) => {
                let error = outcome.err().unwrap_or(Error::Stale);
                Err(Failure { error, buffer })
            }
        }
    }
}

impl<B: Send> Operation for Slot<B> {
    fn memory(&self) -> Memory {
        let mut state = self.lock();
        (self.describe)(state.buffer.as_mut().expect("it has not completed"))
    }

    fn complete(&self, outcome: Result<Status>, keeps_buffer: bool) {
        let mut state = self.lock();
        if state.outcome.is_some() {
            return;
        }
        (state.outcome, state.keeps_buffer) = (Some(outcome), keeps_buffer);
        let (waker, blocked) = (state.waker.take(), state.blocked);
        drop(state);
        if blocked {
            self.completed.notify_all();
        }
        contain(|| waker.into_iter().for_each(Waker::wake));
    }
}

/// A send or receive on a [`SharedCommunicator`], which owns its buffer. It is a future that may
/// move between threads, and gives what [`finish`](Self::finish) gives.
///
/// Dropping it is as for a [`Request`](crate::Request): a send is still delivered, and a receive
/// that has not been reported loses no message.
#[must_use = "a receive that is dropped is withdrawn, and a send's error is lost"]
pub struct SharedRequest<B> {
    slot: Arc<Slot<B>>,
    communicator: SharedCommunicator,
    number: u64,
    /// The worker keeps receives and probes until it hears what became of them.
    is_kept: bool,
}

impl<B: OwnedData + Send> SharedRequest<B> {
    pub(super) fn start(
        communicator: &SharedCommunicator,
        buffer: B,
        describe: fn(&mut B) -> Memory,
        action: Result<Action>,
    ) -> Self {
        let share = &communicator.0;
        let request = Self {
            slot: Arc::new(Slot {
                describe,
                state: Mutex::new(State {
                    buffer: Some(buffer),
                    keeps_buffer: false,
                    outcome: None,
                    reported: false,
                    waker: None,
                    blocked: false,
                }),
                completed: Condvar::new(),
            }),
            communicator: communicator.clone(),
            number: share.mailbox.next_number(),
            is_kept: matches!(action, Ok(Action::Receive(..) | Action::Probe(..))),
        };
        match action {
            Ok(action) => share.mailbox.post(Job::Start {
                number: request.number,
                communicator: share.number,
                action,
                operation: Arc::clone(&request.slot) as _,
            }),
            Err(error) => request.slot.complete(Err(error), false),
        }
        request
    }
}

impl<B> SharedRequest<B> {
    /// The status, if the request has completed.
    pub fn test(&self) -> Result<Option<Status>> {
        self.slot.lock().report().transpose()
    }

    /// Waits until the request has completed. Waiting again gives the same answer.
    pub fn wait(&self) -> Result<Status> {
        self.wait_timeout(Duration::MAX)
    }

    /// As [`wait`](Self::wait), or [`Error::Timeout`] with the request still active.
    pub fn wait_timeout(&self, timeout: Duration) -> Result<Status> {
        let mut state = self.slot.lock();
        if state.outcome.is_none() {
            self.communicator.0.mailbox.may_block()?;
            state.blocked = true;
            let active = |state: &mut State<B>| state.outcome.is_none();
            let waited = (self.slot.completed).wait_timeout_while(state, timeout, active);
            state = waited.unwrap_or_else(PoisonError::into_inner).0;
        }
        state.report().unwrap_or(Err(Error::Timeout))
    }

    /// Waits for completion, and gives the buffer back. A failure lacks the buffer only if a
    /// transfer may still be using it: the worker closed midway, or this is the worker's thread.
    pub fn finish(self) -> Result<(B, Status), Failure<Option<B>>> {
        let outcome = self.wait();
        self.slot.lock().give_back(outcome)
    }

    /// As [`Handle::cancel`](crate::Handle::cancel).
    pub fn cancel(&self) {
        self.communicator.0.mailbox.post(Job::Cancel(self.number));
    }
}

impl<B> Future for SharedRequest<B> {
    type Output = Result<(B, Status), Failure<Option<B>>>;

    fn poll(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Self::Output> {
        // Declared before the lock, so that the old waker is dropped after it.
        let mut waker = Some(context.waker().clone());
        let mut state = self.slot.lock();
        match state.report() {
            Some(outcome) => Poll::Ready(state.give_back(outcome)),
            None => {
                std::mem::swap(&mut state.waker, &mut waker);
                Poll::Pending
            }
        }
    }
}

impl<B> Drop for SharedRequest<B> {
    fn drop(&mut self) {
        let mut state = self.slot.lock();
        let (reported, waker) = (state.reported, state.waker.take());
        drop(state);
        let mailbox = &self.communicator.0.mailbox;
        match (self.is_kept, reported) {
            (true, true) => mailbox.post_quietly(Job::Free(self.number)),
            (true, false) => mailbox.post(Job::Abandon(self.number)),
            (false, _) => {}
        }
        drop(waker);
    }
}

impl<B> fmt::Debug for SharedRequest<B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let active = self.slot.lock().outcome.is_none();
        f.debug_struct("SharedRequest")
            .field("active", &active)
            .finish()
    }
}
