//! Nonblocking sends and receives, which own their buffers.
#![allow(unsafe_code)]

use taglane_request::Id;

use super::handle::has_handle;
use super::owned::Owned;
use crate::{
    Communicator, Failure, Mode, OwnedData, RecvData, RecvTag, Result, SendData, SendTag, Source,
    Status,
};

/// A send or receive under way, which owns its buffer. It dereferences to its [`Handle`](crate::Handle).
///
/// A send that is dropped is still delivered. A receive that is dropped before a test or wait has
/// reported it loses nothing: it is withdrawn, or its message goes to the next eligible receive.
///
/// The buffer cannot be touched while it is in flight:
///
/// ```compile_fail,E0382
/// # fn f(world: &taglane::Communicator) -> taglane::Result<()> {
/// let mut data = vec![0u8; 64];
/// let request = world.isend(data, 1, 0)?;
/// data[0] = 1;
/// # Ok(()) }
/// ```
///
/// Nor can it be borrowed, since the request could be forgotten. A [`Scope`](crate::Scope) borrows.
///
/// ```compile_fail,E0597
/// # fn f(world: &taglane::Communicator) -> taglane::Result<()> {
/// let mut data = [0u8; 64];
/// std::mem::forget(world.irecv(&mut data[..], 1, 0)?);
/// # Ok(()) }
/// ```
#[must_use = "a receive that is dropped is withdrawn, and a send's error is lost"]
pub struct Request<B: 'static>(Owned<B>);

has_handle!([B] Request<B>, 0.handle);

impl<B> Request<B> {
    /// Takes a request that `start` makes on `buffer`.
    #[inline(always)]
    pub(crate) fn new(
        communicator: &Communicator,
        buffer: B,
        start: impl FnOnce(&mut B) -> Result<Option<Id>>,
    ) -> Result<Self, Failure<B>> {
        Owned::new(communicator, buffer, start).map(Self)
    }

    /// Waits for completion, and gives the buffer back, on errors too.
    #[inline]
    pub fn finish(self) -> Result<(B, Status), Failure<B>> {
        let outcome = self.wait();
        let buffer = self.0.take();
        match outcome {
            Ok(status) => Ok((buffer, status)),
            Err(error) => Err(Failure::new(error, buffer)),
        }
    }

    /// Lets the request run on with no handle. A receive still takes a message, and drops it.
    pub fn detach(mut self) {
        self.0.release(true);
    }
}

impl Communicator {
    /// Starts a send of a buffer that the request owns until it completes.
    #[inline]
    pub fn isend<B: SendData + OwnedData>(
        &self,
        data: B,
        to: u32,
        tag: impl SendTag,
    ) -> Result<Request<B>, Failure<B>> {
        self.isend_in(Mode::Standard, data, to, tag)
    }

    /// As [`isend`](Self::isend), in a chosen mode.
    #[inline]
    pub fn isend_in<B: SendData + OwnedData>(
        &self,
        mode: Mode,
        data: B,
        to: u32,
        tag: impl SendTag,
    ) -> Result<Request<B>, Failure<B>> {
        Request::new(self, data, |data| {
            // SAFETY: the request owns the data, and gives nobody access while it is active.
            let (buffer, tag) = (unsafe { data.memory().buffer() }?, tag.tag()?);
            let mut engine = self.local().engine();
            engine.send(self.context(), to, tag, &buffer, mode)
        })
    }

    /// Starts a receive into a buffer that the request owns until it completes.
    #[inline]
    pub fn irecv<B: RecvData + OwnedData>(
        &self,
        buffer: B,
        from: impl Source,
        tag: impl RecvTag,
    ) -> Result<Request<B>, Failure<B>> {
        Request::new(self, buffer, |buffer| {
            // SAFETY: the request owns the buffer, and gives nobody access while it is active.
            let (buffer, tag) = (unsafe { buffer.memory_mut().buffer() }?, tag.filter()?);
            self.local()
                .engine()
                .irecv_requeueable(self.context(), from.source(), tag, buffer)
                .map(Some)
        })
    }
}
