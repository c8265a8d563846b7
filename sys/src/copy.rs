//! Copies that beat `memcpy` on the lengths and sources that messages have.
#![allow(unsafe_code)]

use std::ptr;

/// Copies like `memcpy`, but up to 64 bytes with two overlapping moves and no call.
///
/// # Safety
/// As for [`ptr::copy_nonoverlapping`], except that any pointers will do for no bytes.
#[inline(always)]
pub unsafe fn copy(from: *const u8, to: *mut u8, len: usize) {
    /// Needs `N <= len <= 2 * N`.
    #[inline(always)]
    unsafe fn ends<const N: usize>(from: *const u8, to: *mut u8, len: usize) {
        // SAFETY: both moves lie inside the first `len` bytes.
        unsafe {
            ptr::copy_nonoverlapping(from, to, N);
            ptr::copy_nonoverlapping(from.add(len - N), to.add(len - N), N);
        }
    }
    // SAFETY: each arm touches only the first `len` bytes of the two ranges.
    unsafe {
        match len {
            8..=16 => ends::<8>(from, to, len),
            65.. => ptr::copy_nonoverlapping(from, to, len),
            33..=64 => ends::<32>(from, to, len),
            17..=32 => ends::<16>(from, to, len),
            4..=7 => ends::<4>(from, to, len),
            2..=3 => ends::<2>(from, to, len),
            1 => ptr::copy_nonoverlapping(from, to, 1),
            0 => {}
        }
    }
}

/// Copies from the end to the start where the CPU has wide moves, and otherwise like `memcpy`.
///
/// # Safety
/// As for [`ptr::copy_nonoverlapping`].
#[inline(never)]
pub unsafe fn copy_backwards(from: *const u8, to: *mut u8, len: usize) {
    // SAFETY: by the contract, and the feature is tested before it is used.
    unsafe {
        #[cfg(target_arch = "x86_64")]
        if is_x86_feature_detected!("avx") {
            return copy_backwards_by_avx(from, to, len);
        }
        ptr::copy_nonoverlapping(from, to, len);
    }
}

/// # Safety
/// As for [`copy_backwards`].
#[cfg(target_arch = "x86_64")]
#[target_feature(enable = "avx")]
unsafe fn copy_backwards_by_avx(from: *const u8, to: *mut u8, len: usize) {
    use std::arch::x86_64::{_mm256_loadu_si256, _mm256_storeu_si256};

    let whole = len - len % 128;
    // SAFETY: the ragged end and the blocks before it make up the two ranges.
    unsafe {
        copy(from.add(whole), to.add(whole), len - whole);
        for block in (0..whole / 128).rev() {
            for at in [0, 32, 64, 96].map(|at| 128 * block + at) {
                _mm256_storeu_si256(to.add(at).cast(), _mm256_loadu_si256(from.add(at).cast()));
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_backward_copy_is_exact() {
        let source: Vec<u8> = (0..600).map(|n| (n % 255 + 1) as u8).collect();
        for len in 0..600 {
            let mut target = [0u8; 610];
            // SAFETY: both hold `len` bytes.
            unsafe { copy_backwards(source.as_ptr(), target[3..].as_mut_ptr(), len) };
            assert_eq!(target[3..3 + len], source[..len]);
            assert_eq!(target.iter().filter(|&&byte| byte != 0).count(), len);
        }
    }
}
