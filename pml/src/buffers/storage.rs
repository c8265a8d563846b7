//! The caller's own memory, lent to a lane, halo plan or window.
#![allow(unsafe_code)]

use std::fmt;
use std::ptr::NonNull;

use bytemuck::Pod;

use super::data::sealed::{self, Memory};

/// Memory of the caller's own for a [`Lane`](crate::Lane), [`Field`](crate::Field) or
/// [`Window`](crate::Window): a `Vec`, a boxed slice, or a raw range. It is registered once, and
/// can also be the buffer of any request.
pub struct Storage<T> {
    elements: NonNull<[T]>,
    /// Whether `elements` is a box.
    owned: bool,
}

impl<T: Pod> Storage<T> {
    /// Memory that stays the caller's to free.
    ///
    /// # Safety
    /// `start` must be aligned, not null, and valid for reads and writes of `len` elements. It
    /// must stay so until the library gives this value back, or else until the worker and all
    /// that was made from it are dropped. Until then the caller may touch it only when and as the
    /// library's safe methods could.
    pub unsafe fn from_raw_parts(start: *mut T, len: usize) -> Self {
        crate::buffers::foreign::Foreign::expect();
        // SAFETY: it is not null, by the caller's contract.
        let start = unsafe { NonNull::new_unchecked(start) };
        Self {
            elements: NonNull::slice_from_raw_parts(start, len),
            owned: false,
        }
    }

    /// Its elements: in the memory that it was made from, or a copy if that was raw.
    pub fn into_vec(mut self) -> Vec<T> {
        // SAFETY: an owned pointer came from a box, which is not dropped twice. A raw one is valid
        // by its contract. Whoever holds the value has the only access to it.
        unsafe {
            match std::mem::take(&mut self.owned) {
                true => Box::from_raw(self.elements.as_ptr()).into_vec(),
                false => self.elements.as_ref().to_vec(),
            }
        }
    }

    pub(crate) fn len(&self) -> usize {
        self.elements.len()
    }

    pub(crate) fn describe(&self) -> Memory {
        Memory::plain(self.elements.as_ptr().cast::<T>(), self.len())
    }
}

impl<T: Pod> From<Box<[T]>> for Storage<T> {
    fn from(elements: Box<[T]>) -> Self {
        Self {
            elements: NonNull::from(Box::leak(elements)),
            owned: true,
        }
    }
}

impl<T: Pod> From<Vec<T>> for Storage<T> {
    fn from(elements: Vec<T>) -> Self {
        elements.into_boxed_slice().into()
    }
}

impl<T> Drop for Storage<T> {
    fn drop(&mut self) {
        if self.owned {
            // SAFETY: the pointer came from a box.
            drop(unsafe { Box::from_raw(self.elements.as_ptr()) });
        }
    }
}

impl<T> fmt::Debug for Storage<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let len = self.elements.len();
        f.debug_struct("Storage").field("len", &len).finish()
    }
}

impl<T: Pod> sealed::SendData for Storage<T> {
    fn memory(&self) -> Memory {
        self.describe()
    }
}

impl<T: Pod> sealed::RecvData for Storage<T> {
    fn memory_mut(&mut self) -> Memory {
        self.describe()
    }
}

impl<T: 'static> sealed::OwnedData for Storage<T> {}
