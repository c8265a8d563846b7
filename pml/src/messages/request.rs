//! Nonblocking and persistent requests, which own their buffers.
//!
//! Safety never rests on a destructor: forgetting a request leaks its buffer, which the engine may
//! then use for ever. Dropping an active one moves the buffer to the worker until it completes.
#![allow(unsafe_code)]

use std::fmt;
use std::mem::{ManuallyDrop, MaybeUninit};
use std::ops::{Deref, DerefMut};

use taglane_request::Id;

use crate::messages::handle::{Seen, has_handle};
use crate::{
    Communicator, Error, Handle, Mode, OwnedData, RecvData, RecvTag, Result, SendData, SendTag,
    Source, Status,
};

/// A buffer that the engine may be using. It is in a `MaybeUninit`, though always initialised, so
/// that moving a `Box` or `&mut` does not claim its memory for the mover alone.
pub(crate) struct InFlight<B>(MaybeUninit<B>);

impl<B> InFlight<B> {
    /// Gives `start` the buffer to describe. If it panics, the engine may have the buffer already,
    /// so that is leaked.
    #[inline(always)]
    pub fn start<T>(buffer: B, start: impl FnOnce(&mut B) -> T) -> (Self, T) {
        let mut slot = MaybeUninit::new(buffer);
        // SAFETY: it was just initialised.
        let started = start(unsafe { slot.assume_init_mut() });
        (Self(slot), started)
    }

    pub fn into_inner(self) -> B {
        // SAFETY: it is initialised, and is not dropped again.
        unsafe { ManuallyDrop::new(self).0.assume_init_read() }
    }
}

impl<B> Drop for InFlight<B> {
    fn drop(&mut self) {
        // SAFETY: it is initialised.
        unsafe { self.0.assume_init_drop() }
    }
}

/// A handle and the buffer that it owns, which is there until it is taken or dropped.
struct Owned<B: 'static> {
    handle: Handle,
    buffer: Option<InFlight<B>>,
}

impl<B: 'static> Owned<B> {
    /// Gives `start` the buffer to describe, and keeps it for the request that results.
    #[inline(always)]
    fn new(
        communicator: &Communicator,
        buffer: B,
        start: impl FnOnce(&mut B) -> Result<Option<Id>>,
    ) -> Result<Self, Failure<B>> {
        match InFlight::start(buffer, start) {
            (held, Ok(id)) => Ok(Self {
                handle: Handle::new(communicator, id),
                buffer: Some(held),
            }),
            (held, Err(error)) => Err(Failure::new(error, held.into_inner())),
        }
    }

    #[inline]
    fn idle_buffer(&self) -> Result<&InFlight<B>> {
        match &self.buffer {
            Some(buffer) if !self.handle.is_active() => Ok(buffer),
            _ => Err(Error::Active),
        }
    }

    /// Frees a request that is not active, and does not requeue its message.
    #[inline]
    fn take(mut self) -> B {
        if let Some(id) = self.handle.id.take() {
            let active = self.handle.communicator.local().engine().free(id);
            debug_assert!(!active);
        }
        self.buffer
            .take()
            .expect("the buffer is taken only here")
            .into_inner()
    }

    /// Frees the request. `lose` lets a receive keep its message, or go on waiting for one.
    fn release(&mut self, lose: bool) {
        let Some(id) = self.handle.id.take() else {
            return;
        };
        let communicator = &self.handle.communicator;
        let (local, buffer) = (communicator.local(), &mut self.buffer);
        if local.is_in_engine() {
            let mut later = Self {
                handle: Handle::new(communicator, Some(id)),
                buffer: buffer.take(),
            };
            return local.defer(move |_| later.release(lose));
        }
        let mut engine = local.engine();
        let requeue_in = (!lose).then(|| communicator.context());
        engine.abandon_request(id, requeue_in, || local.adopt(Box::new(buffer.take())));
        local.finish_call(engine);
    }
}

impl<B: 'static> Drop for Owned<B> {
    #[inline]
    fn drop(&mut self) {
        if self.handle.id.is_some() {
            self.release(!self.handle.seen.get().is_empty());
        }
    }
}

/// An error, with the buffer that the call or request owned. `?` turns it into its [`Error`].
#[non_exhaustive]
pub struct Failure<B> {
    /// What went wrong.
    pub error: Error,
    /// The buffer, free for any use.
    pub buffer: B,
}

impl<B> Failure<B> {
    #[inline(always)]
    pub(crate) fn new(error: Error, buffer: B) -> Self {
        Self { error, buffer }
    }
}

impl<B> From<Failure<B>> for Error {
    fn from(failure: Failure<B>) -> Self {
        failure.error
    }
}

impl<B> fmt::Debug for Failure<B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Debug::fmt(&self.error, f)
    }
}

impl<B> fmt::Display for Failure<B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(&self.error, f)
    }
}

impl<B> std::error::Error for Failure<B> {}

/// A send or receive under way, which owns its buffer. It dereferences to its [`Handle`].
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
            Err(error) => Err(Failure { error, buffer }),
        }
    }

    /// Lets the request run on with no handle. A receive still takes a message, and drops it.
    pub fn detach(mut self) {
        self.0.release(true);
    }
}

/// A send or receive that is set up once and started many times. It owns its buffer for life, and
/// dereferences to its [`Handle`]. Dropping it is as for a [`Request`], except that a message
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

    /// As [`Request::detach`], for the C library.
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
