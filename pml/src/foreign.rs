//! Memory that a program in another language owns, as the buffer of a call or a request.
#![allow(unsafe_code)]

use std::ptr::NonNull;

use crate::Layout;
use crate::data::sealed::{self, Memory};

/// Bytes that need not be initialised, and that nothing here frees.
#[derive(Debug)]
pub struct Foreign {
    base: *mut u8,
    extent: usize,
    layout: Option<Layout<u8>>,
}

impl Foreign {
    /// The `extent` bytes at `base`, or those of them that `layout` chooses.
    ///
    /// # Safety
    /// While a call or an active request has this value, the chosen bytes must be valid: unchanged
    /// for a send, and writable and otherwise unused for a receive. A receive that is dropped
    /// unreported, and not detached, stays active until its worker closes.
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
