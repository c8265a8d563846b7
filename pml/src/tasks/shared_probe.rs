//! Probes on a shared communicator.
#![allow(unsafe_code)]

use std::fmt;
use std::future::poll_fn;
use std::sync::Arc;

use bytemuck::Pod;

use super::polling::Wait;
use super::share::{Share, SharedWaiter};
use crate::engine::wait::Interest;
use crate::engine::{Engine, MessageId};
use crate::messages::whole::vector_for;
use crate::{
    OwnedData, RecvData, RecvTag, Result, SharedCommunicator, SharedRequest, Source, Status,
};

/// As a [`Message`](crate::Message), for any thread. If it is dropped, it goes back to its place in
/// its queue.
#[must_use = "a message that is dropped goes back to its queue"]
pub struct SharedMessage {
    share: Arc<Share>,
    id: MessageId,
    status: Status,
}

impl SharedMessage {
    /// Its source, tag and length.
    pub fn status(&self) -> Status {
        self.status
    }

    /// Starts to receive it, as [`SharedCommunicator::irecv`] does.
    pub fn irecv<B: RecvData + OwnedData + Send>(self, buffer: B) -> SharedRequest<B> {
        SharedRequest::start_receive(&self.share, buffer, |engine, buffer| {
            // SAFETY: the request owns the buffer, and gives nobody access while it is active.
            let buffer = unsafe { buffer.memory_mut().buffer() }?;
            engine
                .receive_message_requeueable(self.id, buffer)
                .map(Some)
        })
    }

    /// Receives it into a new vector of just its length. If that is not a whole number of
    /// elements, the message goes back to its queue.
    pub fn recv_vec<T: Pod + Send>(self) -> Result<Vec<T>> {
        self.share.may_block()?;
        let vector = vector_for(self.status)?;
        Ok(self.irecv(vector).finish()?.0)
    }

    /// As [`recv_vec`](Self::recv_vec), as a future. If it is dropped, the message goes back to its
    /// place in its queue.
    pub async fn recv_vec_async<T: Pod + Send>(self) -> Result<Vec<T>> {
        let vector = vector_for(self.status)?;
        Ok(self.irecv(vector).await?.0)
    }
}

impl Drop for SharedMessage {
    fn drop(&mut self) {
        let mut engine = self.share.engine();
        // Once it has been received, its handle is stale and this does nothing.
        if !engine.is_closing() {
            engine.unclaim_message(self.id);
        }
    }
}

impl fmt::Debug for SharedMessage {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("SharedMessage").field(&self.status).finish()
    }
}

impl SharedCommunicator {
    /// Waits for a message that a receive with this source and tag would take, and leaves it.
    /// Another thread may receive it first, which [`mprobe`](Self::mprobe) prevents.
    pub fn probe(&self, from: impl Source, tag: impl RecvTag) -> Result<Status> {
        self.probe_within(from, tag, None)
    }

    /// As [`probe`](Self::probe), but makes progress once instead of waiting.
    pub fn iprobe(&self, from: impl Source, tag: impl RecvTag) -> Result<Option<Status>> {
        let (context, from, tag) = (self.0.context, from.source(), tag.filter()?);
        self.0.test(|engine| engine.peek(context, from, tag))
    }

    /// As [`probe`](Self::probe), as a future.
    pub async fn probe_async(&self, from: impl Source, tag: impl RecvTag) -> Result<Status> {
        let (context, from, tag) = (self.0.context, from.source(), tag.filter()?);
        let peek = |engine: &mut Engine| engine.peek(context, from, tag).transpose();
        let mut wait = SharedWaiter::new(&self.0);
        poll_fn(|task| wait.poll(Interest::Probe(context, from, tag), task, peek)).await
    }

    /// As [`probe`](Self::probe), and takes the message so that no other receive can.
    pub fn mprobe(&self, from: impl Source, tag: impl RecvTag) -> Result<SharedMessage> {
        let (context, from, tag) = (self.0.context, from.source(), tag.filter()?);
        let claim = |engine: &mut Engine| engine.claim_message(context, from, tag).transpose();
        let claimed = (self.0).wait_while_open(Interest::Probe(context, from, tag), claim)?;
        Ok(self.message(claimed))
    }

    /// As [`mprobe`](Self::mprobe), but makes progress once instead of waiting.
    pub fn improbe(&self, from: impl Source, tag: impl RecvTag) -> Result<Option<SharedMessage>> {
        let (context, from, tag) = (self.0.context, from.source(), tag.filter()?);
        let claimed = (self.0).test(|engine| engine.claim_message(context, from, tag))?;
        Ok(claimed.map(|claimed| self.message(claimed)))
    }

    /// As [`mprobe`](Self::mprobe), as a future. It takes no message until it is ready.
    pub async fn mprobe_async(
        &self,
        from: impl Source,
        tag: impl RecvTag,
    ) -> Result<SharedMessage> {
        let (context, from, tag) = (self.0.context, from.source(), tag.filter()?);
        let claim = |engine: &mut Engine| engine.claim_message(context, from, tag).transpose();
        let mut wait = SharedWaiter::new(&self.0);
        let claimed = poll_fn(|task| wait.poll(Interest::Probe(context, from, tag), task, claim));
        Ok(self.message(claimed.await?))
    }

    fn message(&self, (id, status): (MessageId, Status)) -> SharedMessage {
        let share = Arc::clone(&self.0);
        SharedMessage { share, id, status }
    }
}
