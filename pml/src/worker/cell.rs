//! How the worker's own thread reaches its engine: with no lock until another thread may use it.
#![allow(unsafe_code)]

use std::cell::Cell;
use std::ops::{Deref, DerefMut};
use std::ptr::NonNull;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use super::common::Common;
use crate::Result;
use crate::engine::Engine;
use crate::engine::threads::Held;

// The states of a cell. Entering the engine adds one to each of the even ones.
const PRIVATE: u8 = 0;
const SHARED: u8 = 2;

const REENTERED: &str = "the library was called from inside itself, which a handler may not do";

pub(super) struct EngineCell {
    state: Cell<u8>,
    /// The lock, while this thread is in a shared engine. It borrows from `common`.
    held: Cell<Option<Held<'static, Engine>>>,
    common: Arc<Common>,
}

/// The engine, which this thread has to itself.
pub(crate) struct EngineRef<'a>(&'a EngineCell, NonNull<Engine>);

impl EngineCell {
    pub fn new(engine: Engine) -> Self {
        Self {
            state: Cell::new(PRIVATE),
            held: Cell::new(None),
            common: Arc::new(Common::new(engine)),
        }
    }

    /// Panics if this thread is in the engine already.
    #[inline(always)]
    pub fn enter(&self) -> EngineRef<'_> {
        match self.state.get() {
            PRIVATE => self.state.set(PRIVATE + 1),
            _ => self.lock(),
        }
        EngineRef(self, self.common.engine.as_ptr())
    }

    #[cold]
    #[inline(never)]
    fn lock(&self) {
        assert!(!self.is_entered(), "{REENTERED}");
        // SAFETY: the guard is dropped before `common` is.
        let common: &'static Common = unsafe { &*Arc::as_ptr(&self.common) };
        self.held.set(Some(common.engine.lock()));
        self.state.set(SHARED + 1);
    }

    #[cold]
    #[inline(never)]
    fn unlock(&self) {
        drop(self.held.take());
    }

    /// Runs `call` as if this thread were in the engine, but leaves the engine to other threads.
    pub fn without_entry<T>(&self, call: impl FnOnce() -> T) -> T {
        struct Restore<'a>(&'a EngineCell, u8);
        impl Drop for Restore<'_> {
            fn drop(&mut self) {
                self.0.state.set(self.1);
                self.0.common.is_in_handler.store(false, Relaxed);
            }
        }
        let _restore = Restore(self, self.state.replace(self.state.get() | 1));
        self.common.is_in_handler.store(true, Relaxed);
        call()
    }

    pub fn is_entered(&self) -> bool {
        !self.state.get().is_multiple_of(2)
    }

    /// What other threads have of this worker, if any can have it.
    #[inline(always)]
    pub fn shared(&self) -> Option<&Arc<Common>> {
        (self.state.get() == SHARED).then_some(&self.common)
    }

    /// Lets other threads use the engine from now on.
    pub fn share(&self) -> Result<&Arc<Common>> {
        assert!(!self.is_entered(), "{REENTERED}");
        self.common.engine.admit_threads()?;
        self.state.set(SHARED);
        Ok(&self.common)
    }

    /// Keeps the engine, and the buffers that other threads have left with it, for ever.
    pub fn leak(&self) {
        std::mem::forget(Arc::clone(&self.common));
    }
}

impl Deref for EngineRef<'_> {
    type Target = Engine;

    #[inline(always)]
    fn deref(&self) -> &Engine {
        // SAFETY: the cell's state shows that this thread has no other `EngineRef`. Other threads
        // have the engine only after `share`, and then the lock keeps them out.
        unsafe { self.1.as_ref() }
    }
}

impl DerefMut for EngineRef<'_> {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut Engine {
        // SAFETY: as in `deref`.
        unsafe { self.1.as_mut() }
    }
}

impl Drop for EngineRef<'_> {
    #[inline(always)]
    fn drop(&mut self) {
        let state = self.0.state.get() - 1;
        self.0.state.set(state);
        if state != PRIVATE {
            self.0.unlock();
        }
    }
}
