//! Requests that are set up once and started many times.
#![allow(unsafe_code)]

use std::ops::{Deref, DerefMut};

use taglane_request::Id;

use super::handle::{Handle, Seen, has_handle};
use super::owned::Owned;
use crate::{
    Communicator, Error, Failure, Mode, OwnedData, RecvData, RecvTag, Result, SendData, SendTag,
    Source,
};

/// A send or receive that is set up once and started many times. It owns its buffer for life, and
/// dereferences to its [`Handle`]. Dropping it is as for a [`Request`](crate::Request), except that a message
/// counts as received once the buffer has been lent.
///
/// A borrow of the buffer cannot last over a start:
///
/// ```compile_fail,E0499
/// # fn f(world: &taglane::Communicator) -> taglane::Result<()> {
/// let mut send = world.send_init(vec![0u8; 64], 1, 0)?;
/// let data = send.buffer_mut()?;
/// send.start()?;
/// data[0] = 1;
/// # Ok(()) }
/// ```
#[must_use = "a persistent request does nothing until it is started"]
pub struct Persistent<B: 'static>(Owned<B>);

has_handle!([B] Persistent<B>, 0.handle);

#[cold]
fn never_started() -> Error {
    Error::Invalid("this persistent receive was waited for, but has never been started".into())
}

impl<B> Persistent<B> {
    /// Takes a persistent request that `init` makes on `buffer`.
    pub(crate) fn new(
        communicator: &Communicator,
        buffer: B,
        init: impl FnOnce(&mut B) -> Result<Id>,
    ) -> Result<Self, Failure<B>> {
        let owned = Owned::new(communicator, buffer, |buffer| init(buffer).map(Some))?;
        owned.handle.seen.set(Seen::UNSTARTED);
        Ok(Self(owned))
    }

    /// Starts it. If it is active already, that is [`Error::Active`].
    #[inline]
    pub fn start(&mut self) -> Result<()> {
        let Some(id) = self.id else {
            return Err(Error::Stale);
        };
        self.communicator.local().engine().start(id)?;
        self.seen.set(Seen::empty());
        Ok(())
    }

    /// The buffer, or [`Error::Active`]. A receive that was waited for without ever having been
    /// started has no message to show, which is [`Error::Invalid`].
    #[inline]
    pub fn buffer<T>(&self) -> Result<&[T]>
    where
        B: Deref<Target = [T]>,
    {
        let held = self.0.idle_buffer()?;
        if (self.see(Seen::BUFFER)).contains(Seen::UNSTARTED_RECEIVE | Seen::OUTCOME) {
            return Err(never_started());
        }
        // SAFETY: it is initialised and idle, and no start can happen while `self` is borrowed.
        Ok(unsafe { held.0.assume_init_ref() })
    }

    /// The buffer, or [`Error::Active`].
    #[inline]
    pub fn buffer_mut<T>(&mut self) -> Result<&mut [T]>
    where
        B: DerefMut<Target = [T]>,
    {
        self.0.idle_buffer()?;
        self.see(Seen::BUFFER);
        let Some(held) = &mut self.0.buffer else {
            return Err(Error::Active);
        };
        // SAFETY: as in `buffer`. Only a slice is lent, so the memory cannot be moved or freed.
        Ok(unsafe { held.0.assume_init_mut() })
    }

    /// As [`Request::detach`](crate::Request::detach), for the C library.
    #[doc(hidden)]
    pub fn detach(mut self) {
        self.0.release(true);
    }

    /// Waits until it is not active, frees it and gives the buffer back.
    pub fn into_buffer(self) -> B {
        // Whoever wants the outcome has waited already.
        let _ = self.wait();
        self.0.take()
    }
}

/// The buffers of a collective call that has two.
impl<I, O> Persistent<(I, O)> {
    /// What the next start sends, or [`Error::Active`].
    pub fn input_mut<T>(&mut self) -> Result<&mut [T]>
    where
        I: DerefMut<Target = [T]>,
    {
        self.0.idle_buffer()?;
        let held = self.0.buffer.as_mut().ok_or(Error::Active)?;
        // SAFETY: as in `buffer_mut`.
        Ok(&mut unsafe { held.0.assume_init_mut() }.0)
    }

    /// What the last run received, or [`Error::Active`].
    pub fn output<T>(&self) -> Result<&[T]>
    where
        O: Deref<Target = [T]>,
    {
        // SAFETY: as in `buffer`.
        Ok(&unsafe { self.0.idle_buffer()?.0.assume_init_ref() }.1)
    }
}

/// Starts requests of one worker, the sends in order and the receives in order. If one is active,
/// that is [`Error::Active`] and none is started. Short sends in a row to one rank travel together.
#[inline]
pub fn start_all<B>(requests: &mut [Persistent<B>]) -> Result<()> {
    super::wait::worker_of(requests)?;
    // SAFETY: they are of one worker, and are borrowed uniquely, so none has lent its buffer.
    unsafe { start_handles(requests.iter().map(|request| &**request)) }
}

/// As [`start_all`], for persistent requests of any types.
///
/// # Safety
/// They must be of one worker, and none may have lent its buffer.
#[inline(always)]
pub unsafe fn start_handles<'a>(handles: impl Iterator<Item = &'a Handle> + Clone) -> Result<()> {
    let Some(first) = handles.clone().next() else {
        return Ok(());
    };
    let (mut engine, mut outcome) = (first.communicator.local().engine(), Ok(()));
    if handles.clone().any(|handle| handle.is_active_in(&engine)) {
        return Err(Error::Active);
    }
    let all = handles.clone().filter_map(|handle| Some((handle.id?, ())));
    engine.start_all(all.clone(), all, |(), started| {
        _ = started.map_err(|error| outcome = Err(error))
    });
    outcome.inspect(|()| handles.for_each(|handle| handle.seen.set(Seen::empty())))
}

impl Communicator {
    /// Makes a persistent send. Its tag, route and registration are worked out now.
    pub fn send_init<B: SendData + OwnedData>(
        &self,
        data: B,
        to: u32,
        tag: impl SendTag,
    ) -> Result<Persistent<B>, Failure<B>> {
        self.send_init_in(Mode::Standard, data, to, tag)
    }

    /// As [`send_init`](Self::send_init), in a chosen mode.
    pub fn send_init_in<B: SendData + OwnedData>(
        &self,
        mode: Mode,
        data: B,
        to: u32,
        tag: impl SendTag,
    ) -> Result<Persistent<B>, Failure<B>> {
        Persistent::new(self, data, |data| {
            // SAFETY: the request owns the data, and lends it only while it is not active.
            let (buffer, tag) = (unsafe { data.memory().buffer() }?, tag.tag()?);
            self.local()
                .engine()
                .send_init(self.context(), to, tag, buffer, mode)
        })
    }

    /// Makes a persistent receive.
    pub fn recv_init<B: RecvData + OwnedData>(
        &self,
        buffer: B,
        from: impl Source,
        tag: impl RecvTag,
    ) -> Result<Persistent<B>, Failure<B>> {
        Persistent::new(self, buffer, |buffer| {
            // SAFETY: the request owns the buffer, and lends it only while it is not active.
            let (buffer, tag) = (unsafe { buffer.memory_mut().buffer() }?, tag.filter()?);
            let mut engine = self.local().engine();
            let made = engine.recv_init(self.context(), from.source(), tag, buffer);
            made.inspect(|&id| engine.allow_requeue(id))
        })
        .inspect(|receive| receive.seen.set(Seen::UNSTARTED_RECEIVE))
    }
}
