//! The order in which a rank's accesses to a window's memory take effect.
//!
//! Copies into a window are unordered. A flush is a full fence, and every copy out of a window is
//! followed by an acquire fence. So whoever sees a word that was stored after a flush also sees
//! what was stored before it. The atomics come from `crate::atomic`, so that a model checker
//! can supply its own.
#![allow(unsafe_code)]

use crate::atomic::{AtomicU64, Ordering, fence};

/// The word at `shared`, if an access of `len` bytes covers exactly that.
#[inline(always)]
fn whole_word(shared: *mut u8, len: usize) -> Option<*mut u64> {
    Some(shared.cast::<u64>()).filter(|word| len == 8 && word.is_aligned())
}

/// Copies into a window. One aligned word is stored whole.
///
/// # Safety
/// Both ranges must be valid for `len` bytes, and no reference to `shared` may exist.
#[inline(always)]
pub unsafe fn store(from: *const u8, shared: *mut u8, len: usize) {
    // SAFETY: by the caller's contract.
    unsafe {
        match whole_word(shared, len) {
            Some(word) => AtomicU64::from_ptr(word)
                .store(from.cast::<u64>().read_unaligned(), Ordering::Relaxed),
            None => std::ptr::copy(from, shared, len),
        }
    }
}

/// Copies out of a window, before any later access. One aligned word is loaded whole.
///
/// # Safety
/// As for [`store`].
#[inline(always)]
pub unsafe fn load(shared: *mut u8, to: *mut u8, len: usize) {
    // SAFETY: by the caller's contract.
    unsafe {
        match whole_word(shared, len) {
            Some(word) => (to.cast::<u64>())
                .write_unaligned(AtomicU64::from_ptr(word).load(Ordering::Relaxed)),
            None => std::ptr::copy(shared, to, len),
        }
    }
    after_load();
}

/// Keeps later accesses behind a copy out of a window, and makes a loop of them look each time.
#[inline(always)]
pub fn after_load() {
    fence(Ordering::Acquire);
}

/// Makes every earlier copy take effect before any later one. Without it a store may wait in the
/// CPU's buffer while a later load runs, and two ranks can each miss the other's put.
#[inline(always)]
pub fn flush() {
    fence(Ordering::SeqCst);
}
