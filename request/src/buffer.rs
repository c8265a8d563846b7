//! Where a request's bytes are: in one run, or behind a packer.
#![allow(unsafe_code)]

use std::ops::RangeInclusive;
use std::ptr::{self, NonNull};

use taglane_sys::copy::{copy, copy_backwards};

use crate::{Bytes, Outline, Space, Stores};

/// A message of such a length is read from its end. Read forwards, the CPU would prefetch past it,
/// and take from the sender the lines that it is about to fill.
const BACKWARDS: RangeInclusive<usize> = 2 << 10..=48 << 10;

/// Moves pieces of a message between scattered memory and a contiguous range.
///
/// Offsets count packed bytes. They usually rise with no gap, but may go back to zero.
pub trait Packer {
    /// Fills all of `to` from the packed bytes at `offset`.
    ///
    /// # Safety
    /// `base` must be the one given to [`Buffer::packed`], and the piece must lie in its length.
    unsafe fn pack(&self, base: *mut u8, offset: usize, to: Space<'_>);

    /// Stores all of `from` as the packed bytes at `offset`.
    ///
    /// # Safety
    /// As for [`pack`](Self::pack), and the memory must be writable.
    unsafe fn unpack(&self, base: *mut u8, offset: usize, from: Bytes<'_>);

    /// The size in bytes of the elements that it moves.
    fn element(&self) -> usize {
        1
    }

    /// Where its bytes are from `base`, if they lie in runs that another process could read.
    fn outline(&self, _base: *mut u8) -> Option<Outline> {
        None
    }

    /// Whether a send is to be packed into a copy, where that lets it arrive while its sender is away.
    fn is_worth_a_copy(&self) -> bool {
        false
    }
}

/// A request's memory. Making one is the unsafe step, so that the engine that uses it is safe code.
#[derive(Clone, Copy, Debug)]
pub struct Buffer {
    base: *mut u8,
    len: usize,
    shape: Shape,
}

#[derive(Clone, Copy, Debug)]
enum Shape {
    /// One run of elements of this many bytes.
    Run(usize),
    Packed(NonNull<dyn Packer>),
}

// SAFETY: whoever made the buffer vouched for it on every thread that drives its request.
unsafe impl Send for Buffer {}

impl Buffer {
    /// No bytes.
    pub const EMPTY: Self = Self {
        base: ptr::null_mut(),
        len: 0,
        shape: Shape::Run(1),
    };

    /// One run of memory.
    ///
    /// # Safety
    /// Whenever a request that has this buffer is active, the memory must be valid, readable and
    /// unchanged for a send, and writable and otherwise unused for a receive.
    #[inline]
    pub unsafe fn contiguous(base: *mut u8, len: usize) -> Self {
        // SAFETY: by the caller's contract.
        unsafe { Self::elements(base, len, 1) }
    }

    /// One run of `len` bytes, in elements of `size` bytes that a message must not split.
    ///
    /// # Safety
    /// As for [`contiguous`](Self::contiguous).
    #[inline]
    pub unsafe fn elements(base: *mut u8, len: usize, size: usize) -> Self {
        let shape = Shape::Run(size);
        Self { base, len, shape }
    }

    /// `len` packed bytes that `packer` finds from `base`.
    ///
    /// # Safety
    /// As for [`contiguous`](Self::contiguous), for the packer itself and for all that it touches.
    #[inline]
    pub unsafe fn packed(base: *mut u8, len: usize, packer: NonNull<dyn Packer>) -> Self {
        let shape = Shape::Packed(packer);
        Self { base, len, shape }
    }

    /// The length in packed bytes.
    #[inline]
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether the length is zero.
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// The size of its elements in bytes.
    #[inline(always)]
    pub fn element(&self) -> usize {
        match self.shape {
            Shape::Run(size) => size,
            // SAFETY: the packer is valid by the constructor's contract.
            Shape::Packed(packer) => unsafe { packer.as_ref() }.element(),
        }
    }

    /// Whether a message of `len` bytes fits, and ends where an element does.
    #[inline(always)]
    pub fn holds(&self, len: usize) -> bool {
        len == self.len || len == 0 || len < self.len && len.is_multiple_of(self.element())
    }

    /// The address that it was made from.
    pub fn address(&self) -> usize {
        self.base.addr()
    }

    /// The first byte, if the memory is one run.
    #[inline]
    pub fn as_ptr(&self) -> Option<*mut u8> {
        matches!(self.shape, Shape::Run(_)).then_some(self.base)
    }

    /// Whether it has gaps, and its receiver is to be able to fetch it all the same.
    #[inline]
    pub fn has_fetchable_gaps(&self) -> bool {
        self.packer().is_some_and(Packer::is_worth_a_copy)
    }

    /// What another process needs to read its runs, if it has gaps and a layout.
    pub fn outline(&self) -> Option<Outline> {
        self.packer()?.outline(self.base)
    }

    #[inline]
    fn packer(&self) -> Option<&dyn Packer> {
        match self.shape {
            Shape::Run(_) => None,
            // SAFETY: the packer is valid by the constructor's contract.
            Shape::Packed(packer) => Some(unsafe { packer.as_ref() }),
        }
    }

    /// All of a send buffer, if the memory is one run.
    #[inline(always)]
    pub fn as_bytes(&self) -> Option<Bytes<'_>> {
        // SAFETY: the memory is readable by the constructor's contract.
        self.as_ptr()
            .map(|base| unsafe { Bytes::new(base, self.len) })
    }

    /// Fills `to` from the bytes at `offset`. Panics if they run past the end.
    #[inline(always)]
    pub fn read(&self, offset: usize, to: Space<'_>) {
        assert!(offset <= self.len && to.len() <= self.len - offset);
        // SAFETY: the piece is in bounds, and the memory is valid by the constructor's contract.
        unsafe {
            match self.shape {
                Shape::Run(_) if to.stores == Stores::Streaming => {
                    (to.stores).copy_runs((self.base.add(offset), 0), (to.as_ptr(), 0), to.len(), 1)
                }
                Shape::Run(_) => copy(self.base.wrapping_add(offset), to.as_ptr(), to.len()),
                Shape::Packed(packer) => packer.as_ref().pack(self.base, offset, to),
            }
        }
    }

    /// Stores `from` at `offset` of a receive buffer, and drops what does not fit.
    #[inline(always)]
    pub fn write(&self, offset: usize, from: Bytes<'_>) {
        let from = from.first(self.len.saturating_sub(offset));
        // SAFETY: the piece is in bounds, and the memory is valid by the constructor's contract.
        unsafe {
            match self.shape {
                Shape::Run(_) if offset == 0 && BACKWARDS.contains(&from.len()) => {
                    copy_backwards(from.as_ptr(), self.base, from.len())
                }
                Shape::Run(_) => copy(from.as_ptr(), self.base.wrapping_add(offset), from.len()),
                Shape::Packed(_) if from.is_empty() => {}
                Shape::Packed(packer) => packer.as_ref().unpack(self.base, offset, from),
            }
        }
    }
}
