//! Descriptors that are kept for speed. They belong to the host program, so each kind may take only
//! an eighth of them.

use std::ops::Deref;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use taglane_sys::process::descriptor_limit;

/// How many descriptors of one kind this process keeps.
pub struct Ration(AtomicUsize);

/// A descriptor that counts against a ration until it is dropped.
pub struct Rationed<T>(T, &'static Ration);

impl Ration {
    pub const fn new() -> Self {
        Self(AtomicUsize::new(0))
    }

    /// Keeps a descriptor, unless the ration is used up.
    pub fn keep<T>(&'static self, descriptor: T) -> Option<Rationed<T>> {
        let limit = (descriptor_limit() / 8) as usize;
        let admit = |kept| (kept < limit).then_some(kept + 1);
        (self.0.fetch_update(Relaxed, Relaxed, admit).ok()).map(|_| Rationed(descriptor, self))
    }
}

impl<T> Deref for Rationed<T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.0
    }
}

impl<T> Drop for Rationed<T> {
    fn drop(&mut self) {
        self.1.0.fetch_sub(1, Relaxed);
    }
}
