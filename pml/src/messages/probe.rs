//! Looking at a message before receiving it.
#![allow(unsafe_code)]

use std::time::Duration;

use crate::engine::MessageId;
use crate::messages::Borrowed;
use crate::messages::whole::vector_for;
use crate::{Communicator, Failure, OwnedData, RecvData, RecvTag, Request, Result, Source, Status};

/// A message that a matched probe has taken, so that no other receive can. If it is dropped, it
/// goes back to its place in its queue.
#[derive(Debug)]
#[must_use = "a message that is dropped goes back to its queue"]
pub struct Message {
    communicator: Communicator,
    id: MessageId,
    status: Status,
}

impl Message {
    /// Its source, tag and length.
    pub fn status(&self) -> Status {
        self.status
    }

    /// Receives it, as [`Communicator::recv`] does.
    pub fn recv(self, buffer: &mut (impl RecvData + ?Sized)) -> Result<Status> {
        let local = self.communicator.local();
        // SAFETY: `buffer` is borrowed until its request has ended.
        let buffer = unsafe { buffer.memory_mut().buffer() }?;
        let id = local.engine().receive_message(self.id, buffer)?;
        Borrowed(local, id).wait()
    }

    /// Starts to receive it, as [`Communicator::irecv`] does.
    pub fn irecv<B: RecvData + OwnedData>(self, buffer: B) -> Result<Request<B>, Failure<B>> {
        Request::new(&self.communicator, buffer, |buffer| {
            // SAFETY: the request owns the buffer, and gives nobody access while it is active.
            let buffer = unsafe { buffer.memory_mut().buffer() }?;
            self.communicator
                .local()
                .engine()
                .receive_message_requeueable(self.id, buffer)
                .map(Some)
        })
    }

    /// Receives it into a new vector of just its length. If that is not a whole number of
    /// elements, the message goes back to its queue.
    pub fn recv_vec<T: bytemuck::Pod>(self) -> Result<Vec<T>> {
        let mut vector = vector_for(self.status)?;
        self.recv(&mut vector).map(|_| vector)
    }
}

impl Drop for Message {
    fn drop(&mut self) {
        let (communicator, id) = (self.communicator.clone(), self.id);
        self.communicator.local().tear_down(move |local| {
            let mut engine = local.engine();
            // Once it has been received, its handle is stale and this does nothing.
            engine.unclaim_message(id);
            local.finish_call(engine);
            drop(communicator);
        });
    }
}

impl Communicator {
    /// Waits for a message that a receive with this source and tag would take, and leaves it.
    pub fn probe(&self, from: impl Source, tag: impl RecvTag) -> Result<Status> {
        self.probe_for(from, tag, None)
    }

    /// As [`probe`](Self::probe), or [`Error::Timeout`](crate::Error::Timeout).
    pub fn probe_timeout(
        &self,
        from: impl Source,
        tag: impl RecvTag,
        timeout: Duration,
    ) -> Result<Status> {
        self.probe_for(from, tag, Some(timeout))
    }

    fn probe_for(
        &self,
        from: impl Source,
        tag: impl RecvTag,
        timeout: Option<Duration>,
    ) -> Result<Status> {
        let (context, from, tag) = (self.context(), from.source(), tag.filter()?);
        self.local().wait_for(timeout, |engine| {
            engine.peek(context, from, tag).transpose()
        })?
    }

    /// As [`probe`](Self::probe), but makes progress once instead of waiting.
    pub fn iprobe(&self, from: impl Source, tag: impl RecvTag) -> Result<Option<Status>> {
        let (context, from, tag) = (self.context(), from.source(), tag.filter()?);
        self.local().poll(|engine| engine.peek(context, from, tag))
    }

    /// As [`probe`](Self::probe), and takes the message.
    pub fn mprobe(&self, from: impl Source, tag: impl RecvTag) -> Result<Message> {
        let (context, from, tag) = (self.context(), from.source(), tag.filter()?);
        let claimed = self.local().wait_for(None, |engine| {
            engine.claim_message(context, from, tag).transpose()
        });
        claimed?.map(|claimed| self.message(claimed))
    }

    /// As [`mprobe`](Self::mprobe), but makes progress once instead of waiting.
    pub fn improbe(&self, from: impl Source, tag: impl RecvTag) -> Result<Option<Message>> {
        let (context, from, tag) = (self.context(), from.source(), tag.filter()?);
        let claimed = self
            .local()
            .poll(|engine| engine.claim_message(context, from, tag))?;
        Ok(claimed.map(|claimed| self.message(claimed)))
    }

    pub(crate) fn message(&self, (id, status): (MessageId, Status)) -> Message {
        let communicator = self.clone();
        Message {
            communicator,
            id,
            status,
        }
    }
}
