//! Byte ranges that another process or a device may be changing.
//!
//! No Rust reference is ever made to them. A reader copies what it needs, then checks the copy.
#![allow(unsafe_code)]

use std::marker::PhantomData;

use taglane_sys::Stores;
use taglane_sys::copy::copy;

/// A range that may be read.
#[derive(Clone, Copy, Debug)]
pub struct Bytes<'a> {
    start: *const u8,
    len: usize,
    borrow: PhantomData<&'a [u8]>,
}

impl<'a> From<&'a [u8]> for Bytes<'a> {
    #[inline]
    fn from(bytes: &'a [u8]) -> Self {
        // SAFETY: a slice is readable for as long as it is borrowed.
        unsafe { Self::new(bytes.as_ptr(), bytes.len()) }
    }
}

impl<'a> Bytes<'a> {
    /// # Safety
    /// The range must be readable for as long as the value is used.
    #[inline]
    pub unsafe fn new(start: *const u8, len: usize) -> Self {
        let borrow = PhantomData;
        Self { start, len, borrow }
    }

    /// The first byte.
    #[inline]
    pub fn as_ptr(self) -> *const u8 {
        self.start
    }

    /// The length.
    #[inline]
    pub fn len(self) -> usize {
        self.len
    }

    /// Whether the length is zero.
    #[inline]
    pub fn is_empty(self) -> bool {
        self.len == 0
    }

    /// At most the first `len` bytes.
    #[inline]
    pub fn first(self, len: usize) -> Self {
        let len = len.min(self.len);
        Self { len, ..self }
    }

    /// Splits off the first `len` bytes, if there are that many.
    #[inline]
    pub fn take(&mut self, len: usize) -> Option<Self> {
        let head = self.first(len);
        self.len = self.len.checked_sub(len)?;
        self.start = self.start.wrapping_add(len);
        Some(head)
    }

    /// Splits off one word in native byte order, if there is one.
    #[inline]
    pub fn take_word(&mut self) -> Option<u64> {
        let word = self.take(8)?;
        // SAFETY: `word` is 8 readable bytes.
        Some(unsafe { word.start.cast::<u64>().read_unaligned() })
    }

    /// Copies the range to the end of `vector`.
    #[inline]
    pub fn append_to(self, vector: &mut Vec<u8>) {
        vector.reserve(self.len);
        // SAFETY: room was just reserved, and the copy initialises exactly the added length.
        unsafe {
            copy(self.start, vector.as_mut_ptr().add(vector.len()), self.len);
            vector.set_len(vector.len() + self.len);
        }
    }
}

/// A range that may be written.
#[derive(Debug)]
pub struct Space<'a> {
    start: *mut u8,
    len: usize,
    pub(crate) stores: Stores,
    borrow: PhantomData<&'a mut [u8]>,
}

impl<'a> From<&'a mut [u8]> for Space<'a> {
    #[inline]
    fn from(bytes: &'a mut [u8]) -> Self {
        // SAFETY: a mutable slice is writable for as long as it is borrowed.
        unsafe { Self::new(bytes.as_mut_ptr(), bytes.len()) }
    }
}

impl Space<'_> {
    /// # Safety
    /// The range must be writable for as long as the value is used, and must not overlap any
    /// range that is copied into it.
    #[inline]
    pub unsafe fn new(start: *mut u8, len: usize) -> Self {
        Self {
            start,
            len,
            stores: Stores::Cached,
            borrow: PhantomData,
        }
    }

    /// Says how [`Buffer::read`](crate::Buffer::read) should fill it from long runs.
    #[inline]
    pub fn with(self, stores: Stores) -> Self {
        Self { stores, ..self }
    }

    /// The first byte not yet written.
    #[inline]
    pub fn as_ptr(&self) -> *mut u8 {
        self.start
    }

    /// How many bytes are left to write.
    #[inline]
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether all of it is written.
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// Writes `bytes` at the front and moves past them. Panics if they do not fit.
    #[inline(always)]
    pub fn put(&mut self, bytes: Bytes<'_>) {
        assert!(bytes.len <= self.len);
        // SAFETY: both ranges are valid and apart by their contracts, and the length fits.
        unsafe { copy(bytes.start, self.start, bytes.len) };
        self.start = self.start.wrapping_add(bytes.len);
        self.len -= bytes.len;
    }

    /// Writes one word in native byte order and moves past it.
    #[inline]
    pub fn put_word(&mut self, word: u64) {
        self.put(word.to_ne_bytes()[..].into());
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_short_length_is_copied_exactly() {
        let source: Vec<u8> = (1..=200).collect();
        for len in 0..=130 {
            let mut target = [0u8; 140];
            Space::from(&mut target[3..]).put(source[..len].into());
            assert_eq!(target[3..3 + len], source[..len]);
            assert!(
                target[..3]
                    .iter()
                    .chain(&target[3 + len..])
                    .all(|&b| b == 0)
            );
        }
    }

    #[test]
    fn taking_too_much_takes_nothing() {
        let mut bytes = Bytes::from(&[7u8; 12][..]);
        assert_eq!(bytes.take_word(), Some(0x0707_0707_0707_0707));
        assert_eq!(bytes.take_word(), None);
        assert_eq!(bytes.len(), 4);
    }
}
