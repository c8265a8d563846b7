//! Requests and probes as futures.

use std::future::poll_fn;
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use super::waiter::Waiter;
use crate::engine::wait::Interest;
use crate::messages::whole::vector_for;
use crate::{
    Communicator, Failure, Handle, Message, Persistent, RecvTag, Request, Result, Scoped, Source,
    Status,
};

/// Awaiting a [`Request`]. It gives what [`Request::finish`] gives, and dropping it is dropping
/// the request: a receive loses no message.
#[must_use = "a receive that is dropped is withdrawn, and a send's error is lost"]
pub struct RequestFuture<B: 'static> {
    request: Option<Request<B>>,
    waiter: Waiter,
}

// The engine points at what the buffer owns, never into the future.
impl<B> Unpin for RequestFuture<B> {}

impl<B> IntoFuture for Request<B> {
    type Output = Result<(B, Status), Failure<B>>;
    type IntoFuture = RequestFuture<B>;

    fn into_future(self) -> RequestFuture<B> {
        RequestFuture {
            waiter: Waiter::new(&self.communicator),
            request: Some(self),
        }
    }
}

impl<B> Future for RequestFuture<B> {
    type Output = Result<(B, Status), Failure<B>>;

    fn poll(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Self::Output> {
        const SPENT: &str = "the future was polled after it completed";
        let this = self.get_mut();
        let request = this.request.as_ref().expect(SPENT);
        ready!(poll_handle(request, &mut this.waiter, context));
        Poll::Ready(this.request.take().expect(SPENT).finish())
    }
}

impl<B> std::fmt::Debug for RequestFuture<B> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_tuple("RequestFuture").field(&self.request).finish()
    }
}

/// Awaiting a reference to any request. It gives what [`Handle::wait`] gives, and dropping it
/// leaves the request as it is.
#[derive(Debug)]
#[must_use = "a future does nothing until it is awaited"]
pub struct HandleFuture<'a> {
    handle: &'a Handle,
    waiter: Waiter,
}

macro_rules! await_by_reference {
    ($([$($generics:tt)*] $type:ty),*) => {$(
        impl<'a, $($generics)*> IntoFuture for &'a $type {
            type Output = Result<Status>;
            type IntoFuture = HandleFuture<'a>;

            fn into_future(self) -> HandleFuture<'a> {
                let handle: &Handle = self;
                let waiter = Waiter::new(&handle.communicator);
                HandleFuture { handle, waiter }
            }
        }
    )*};
}

await_by_reference!([] Handle, [B] Request<B>, [B] Persistent<B>, [] Scoped<'_>);

impl Future for HandleFuture<'_> {
    type Output = Result<Status>;

    fn poll(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Self::Output> {
        let this = self.get_mut();
        poll_handle(this.handle, &mut this.waiter, context).map(|()| this.handle.wait())
    }
}

fn poll_handle(handle: &Handle, waiter: &mut Waiter, context: &Context<'_>) -> Poll<()> {
    let interest = handle.id.map_or(Interest::Anything, Interest::Request);
    waiter.poll_for(interest, context, |engine| {
        (!handle.is_active_in(engine)).then_some(())
    })
}

impl Communicator {
    /// As [`probe`](Self::probe), as a future.
    pub async fn probe_async(&self, from: impl Source, tag: impl RecvTag) -> Result<Status> {
        let (context, from, tag) = (self.context(), from.source(), tag.filter()?);
        let mut waiter = Waiter::new(self);
        poll_fn(|task| {
            waiter.poll_for(Interest::Probe(context, from, tag), task, |engine| {
                engine.peek(context, from, tag).transpose()
            })
        })
        .await
    }

    /// As [`mprobe`](Self::mprobe), as a future. It takes no message until it is ready.
    pub async fn mprobe_async(&self, from: impl Source, tag: impl RecvTag) -> Result<Message> {
        let (context, from, tag) = (self.context(), from.source(), tag.filter()?);
        let mut waiter = Waiter::new(self);
        let claimed = poll_fn(|task| {
            waiter.poll_for(Interest::Probe(context, from, tag), task, |engine| {
                engine.claim_message(context, from, tag).transpose()
            })
        });
        Ok(self.message(claimed.await?))
    }
}

impl Message {
    /// As [`recv_vec`](Self::recv_vec), as a future. If it is dropped, the message goes back to its
    /// place in its queue.
    pub async fn recv_vec_async<T: bytemuck::Pod>(self) -> Result<Vec<T>> {
        let vector = vector_for(self.status())?;
        Ok(self.irecv(vector)?.await?.0)
    }
}
