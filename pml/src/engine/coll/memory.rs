//! The memory that a schedule's spans lie in.
#![allow(unsafe_code)]

use std::mem::MaybeUninit;

use taglane_request::{Buffer, Bytes, Space};

use super::schedule::{Span, Storage};
use crate::error::{Error, Result};

#[repr(align(64))]
#[derive(Debug)]
struct Line(#[expect(dead_code, reason = "it only takes up room")] [u8; 64]);

/// Bytes that are written before they are read.
#[derive(Debug, Default)]
struct Lines(Vec<MaybeUninit<Line>>);

impl Lines {
    /// Room for `len` bytes. What it held is lost.
    fn reserve(&mut self, len: usize) -> Result<(*mut u8, usize)> {
        if self.bytes() < len {
            self.0 = Vec::new();
            let lines = len.div_ceil(size_of::<Line>());
            self.0.try_reserve_exact(lines).map_err(Error::no_memory)?;
        }
        Ok((self.0.as_mut_ptr().cast(), len))
    }

    fn bytes(&self) -> usize {
        self.0.capacity() * size_of::<Line>()
    }
}

#[derive(Debug, Default)]
pub struct Memory {
    /// By [`Storage`]: copies of buffers that a schedule cannot use in place, and then the scratch.
    owned: [Lines; 3],
    /// The start and length of the call's input and output, or of those copies.
    buffers: [Option<(*mut u8, usize)>; 2],
    /// The same for the storage of the present schedule.
    bases: [Option<(*mut u8, usize)>; 3],
}

// SAFETY: it points only to its own memory, and to buffers, which are `Send`.
unsafe impl Send for Memory {}

impl Memory {
    /// Takes the buffers of a call that has become active. One with gaps is copied, and so is an
    /// input that would be `overwritten` too soon.
    #[inline]
    pub fn begin(&mut self, [input, output]: [&Buffer; 2], overwritten: bool) -> Result<()> {
        for (index, buffer) in [input, output].into_iter().enumerate() {
            self.buffers[index] = Some(match buffer.as_ptr() {
                Some(base) if index == 1 || !overwritten => (base, buffer.len()),
                _ => self.copy_in(index, buffer)?,
            });
        }
        Ok(())
    }

    /// An output is read too, since a call may leave parts of it as they are.
    #[cold]
    fn copy_in(&mut self, index: usize, buffer: &Buffer) -> Result<(*mut u8, usize)> {
        let (base, len) = self.owned[index].reserve(buffer.len())?;
        if len != 0 {
            // SAFETY: the room was just reserved.
            buffer.read(0, unsafe { Space::new(base, len) });
        }
        Ok((base, len))
    }

    /// Stores the copy of an output with gaps.
    #[inline]
    pub fn end(&mut self, output: &Buffer) {
        if let (None, Some((base, len))) = (output.as_ptr(), self.buffers[1]) {
            // SAFETY: it is this value's own copy.
            output.write(0, unsafe { Bytes::new(base, len) });
        }
    }

    /// Readies the storage of a schedule. One that moves the library's own `words` has those for an
    /// output, and they must stay in place until it has ended.
    #[inline]
    pub fn prepare(&mut self, scratch: usize, words: Option<&mut Vec<u64>>) -> Result<()> {
        let [input, output] = match words {
            Some(words) => [None, Some((words.as_mut_ptr().cast(), 8 * words.len()))],
            None => self.buffers,
        };
        self.bases = [input, output, Some(self.owned[2].reserve(scratch)?)];
        Ok(())
    }

    /// The start of a span, which is valid while the call is active. Panics if it is out of bounds.
    #[inline(always)]
    pub fn at(&self, span: Span) -> *mut u8 {
        const _: () = assert!(Storage::Input as usize == 0 && Storage::Output as usize == 1);
        let (base, len) = self.bases[span.storage as usize].unwrap_or((std::ptr::null_mut(), 0));
        assert!(span.start + span.len <= len);
        base.wrapping_add(span.start)
    }

    pub fn footprint(&self) -> usize {
        self.owned.iter().map(Lines::bytes).sum()
    }
}
