//! Memory that a program in another language owns, as the buffer of a call or a request.
#![allow(unsafe_code)]

use std::ptr::NonNull;
use std::sync::atomic::{AtomicBool, Ordering};

use crate::Layout;
use crate::buffers::data::sealed::{self, Memory};

/// Whether this process lends the library memory that the library does not own.
static EXPECTED: AtomicBool = AtomicBool::new(false);

pub(crate) fn is_expected() -> bool {
    // A worker is dropped by the thread that lent it the memory, so no ordering is needed.
    EXPECTED.load(Ordering::Relaxed)
}

/// Bytes that need not be initialised, and that nothing here frees.
#[derive(Debug)]
pub struct Foreign {
    base: *mut u8,
    extent: usize,
    layout: Option<Layout<u8>>,
}

// SAFETY: the contract of `new` is about the bytes, whichever thread has this value.
unsafe impl Send for Foreign {}

impl Foreign {
    /// Says that this process lends memory which it frees by itself. A worker that ends while a
    /// peer may still write to its memory then waits for that write, instead of leaking.
    pub fn expect() {
        EXPECTED.store(true, Ordering::Relaxed);
    }

    /// The `extent` bytes at `base`, or those of them that `layout` chooses.
    ///
    /// # Safety
    /// While a call or an active request has this value, the chosen bytes must be valid: unchanged
    /// for a send, and writable and otherwise unused for a receive. A receive that is dropped
    /// unreported, and not detached, stays active until its worker closes. The worker's thread must
    /// have called [`expect`](Self::expect).
    #[inline]
    pub unsafe fn new(base: *mut u8, extent: usize, layout: Option<Layout<u8>>) -> Self {
        Self {
            base,
            extent,
            layout,
        }
    }
}

impl sealed::SendData for Foreign {
    #[inline]
    fn memory(&self) -> Memory {
        Memory {
            base: self.base,
            extent: self.extent,
            element: 1,
            runs: (self.layout.as_ref()).map(|layout| NonNull::from(&*layout.runs)),
        }
    }
}

impl sealed::RecvData for Foreign {
    #[inline]
    fn memory_mut(&mut self) -> Memory {
        sealed::SendData::memory(self)
    }
}

impl sealed::OwnedData for Foreign {}
