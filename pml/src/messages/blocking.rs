//! Blocking sends and receives, which borrow their buffers.
#![allow(unsafe_code)]

use taglane_request::{Buffer, Id};
use taglane_tag::Tag;

use crate::worker::Local;
use crate::{
    Communicator, Error, Mode, RecvData, RecvTag, Result, SendData, SendTag, Source, Status,
};

/// A request whose buffer is borrowed. It is withdrawn or completed, and freed, before the borrow
/// ends, also when a panic unwinds. It never leaves the function that made it.
pub(crate) struct Borrowed<'a>(pub &'a Local, pub Id);

impl Borrowed<'_> {
    #[inline]
    pub fn wait(self) -> Result<Status> {
        let id = self.1;
        self.0.engine().try_await(id);
        self.0.wait_for(None, |engine| {
            (!engine.is_active(id)).then(|| engine.outcome(id))
        })?
    }
}

impl Drop for Borrowed<'_> {
    #[inline]
    fn drop(&mut self) {
        let Self(local, id) = *self;
        if local.engine().is_active(id) {
            // Neither can fail: the request is live, and the wait has no deadline.
            let _ = local.engine().cancel(id);
            let _ = local.wait_for(None, |engine| (!engine.is_active(id)).then_some(()));
        }
        local.engine().free(id);
    }
}

impl Communicator {
    /// Sends `data` to rank `to`, and returns when it may be reused. A long message waits for its
    /// receive, and a short one may wait until the receiver has room for it.
    #[inline]
    pub fn send(&self, data: &(impl SendData + ?Sized), to: u32, tag: impl SendTag) -> Result<()> {
        self.send_in(Mode::Standard, data, to, tag)
    }

    /// As [`send`](Self::send), in a chosen mode.
    #[inline]
    pub fn send_in(
        &self,
        mode: Mode,
        data: &(impl SendData + ?Sized),
        to: u32,
        tag: impl SendTag,
    ) -> Result<()> {
        // SAFETY: `data` is borrowed until its request, if any, has ended.
        let (buffer, tag) = (unsafe { data.memory().buffer() }?, tag.tag()?);
        let (context, is_standard) = (self.context(), mode != Mode::Synchronous);
        if is_standard && self.local().engine().try_send(context, to, tag, &buffer) {
            return Ok(());
        }
        self.send_by_request(mode, buffer, to, tag)
    }

    #[inline(never)]
    fn send_by_request(&self, mode: Mode, buffer: Buffer, to: u32, tag: Tag) -> Result<()> {
        let id =
            (self.local().engine()).start_blocking_send((self.context(), to, tag), buffer, mode)?;
        Borrowed(self.local(), id).wait().map(drop)
    }

    /// Receives a message into the start of `buffer`. One that is too long is
    /// [`Error::Truncated`](crate::Error::Truncated).
    #[inline]
    pub fn recv(
        &self,
        buffer: &mut (impl RecvData + ?Sized),
        from: impl Source,
        tag: impl RecvTag,
    ) -> Result<Status> {
        // SAFETY: `buffer` is borrowed until its request, if any, has ended.
        let (buffer, tag) = (unsafe { buffer.memory_mut().buffer() }?, tag.filter()?);
        let (context, from) = (self.context(), from.source());
        if let Some(from) = from
            && let Some(status) = (self.local().engine()).try_receive(context, from, tag, &buffer)
        {
            return Ok(status);
        }
        self.recv_from_queue(buffer, from, tag)
    }

    #[inline(never)]
    fn recv_from_queue(
        &self,
        buffer: Buffer,
        from: Option<u32>,
        tag: Option<Tag>,
    ) -> Result<Status> {
        let mut engine = self.local().engine();
        if let Some(status) =
            from.and_then(|from| engine.try_take(self.context(), from, tag, &buffer))
        {
            return Ok(status);
        }
        let id = engine.irecv(self.context(), from, tag, buffer)?;
        drop(engine);
        Borrowed(self.local(), id).wait()
    }

    /// Sends and receives at once, so that ranks in a ring cannot wait for each other. If an
    /// argument is wrong, neither is done. If the send fails, the receive is withdrawn unless it
    /// has matched, so the buffer may hold a message. If both fail, the receive's error comes first.
    pub fn sendrecv(
        &self,
        data: &(impl SendData + ?Sized),
        to: u32,
        send_tag: impl SendTag,
        buffer: &mut (impl RecvData + ?Sized),
        from: impl Source,
        recv_tag: impl RecvTag,
    ) -> Result<Status> {
        let (local, context) = (&**self.local(), self.context());
        let (send_tag, recv_tag) = (send_tag.tag()?, recv_tag.filter()?);
        // SAFETY: both are borrowed until their requests have ended.
        let (data, buffer) = unsafe { (data.memory().buffer()?, buffer.memory_mut().buffer()?) };
        if self.members().get(to).is_none() {
            local.engine().expect_null(context, to)?;
        }
        let receive = (local.engine()).irecv(context, from.source(), recv_tag, buffer)?;
        let receive = Borrowed(local, receive);
        // If every rank of a ring is short of resources, no send will find its receive.
        if let Err(error @ Error::Exhausted(_)) = local.engine().outcome(receive.1) {
            return Err(error);
        }
        let has_left = local.engine().try_send(context, to, send_tag, &data);
        let sent = if has_left {
            Ok(())
        } else {
            self.send_by_request(Mode::Standard, data, to, send_tag)
        };
        if sent.is_err() {
            local.engine().cancel(receive.1)?;
        }
        let status = receive.wait()?;
        sent.map(|()| status)
    }
}
