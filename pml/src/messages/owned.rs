//! How a nonblocking or persistent request owns its buffer.
//!
//! Safety never rests on a destructor: forgetting a request leaks its buffer, which the engine may
//! then use for ever. Dropping an active one moves the buffer to the worker until it completes.
#![allow(unsafe_code)]

use std::mem::{ManuallyDrop, MaybeUninit};

use taglane_request::Id;

use super::handle::Handle;
use crate::{Communicator, Error, Failure, Result};

/// A buffer that the engine may be using. It is in a `MaybeUninit`, though always initialised, so
/// that moving a `Box` or `&mut` does not claim its memory for the mover alone.
pub(crate) struct InFlight<B>(pub(super) MaybeUninit<B>);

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
pub(super) struct Owned<B: 'static> {
    pub handle: Handle,
    pub buffer: Option<InFlight<B>>,
}

impl<B: 'static> Owned<B> {
    /// Gives `start` the buffer to describe, and keeps it for the request that results.
    #[inline(always)]
    pub fn new(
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
    pub fn idle_buffer(&self) -> Result<&InFlight<B>> {
        match &self.buffer {
            Some(buffer) if !self.handle.is_active() => Ok(buffer),
            _ => Err(Error::Active),
        }
    }

    /// Frees a request that is not active, and does not requeue its message.
    #[inline]
    pub fn take(mut self) -> B {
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
    pub fn release(&mut self, lose: bool) {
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
