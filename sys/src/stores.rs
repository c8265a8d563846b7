//! Two ways to copy into memory that another core will read.
#![allow(unsafe_code)]

use std::ptr;

/// How a copy writes its target. A [`Gauge`](crate::Gauge) tells which is faster.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Stores {
    /// Into this core's cache, which suits a reader that shares its last level.
    #[default]
    Cached,
    /// Straight to memory, so that no line has to be fetched from a distant reader first. Only
    /// x86-64 has these; elsewhere they are as `Cached`.
    Streaming,
}

impl Stores {
    /// Copies `count` runs of `len` bytes. Each side is its first run and the distance between
    /// runs. A release store after this publishes the bytes, as after any copy.
    ///
    /// # Safety
    /// As for [`ptr::copy_nonoverlapping`], for each pair of runs.
    #[inline]
    pub unsafe fn copy_runs(
        self,
        (from, from_pitch): (*const u8, usize),
        (to, to_pitch): (*mut u8, usize),
        len: usize,
        count: usize,
    ) {
        // SAFETY: by the contract.
        let runs = (0..count).map(|n| unsafe { (from.add(n * from_pitch), to.add(n * to_pitch)) });
        #[cfg(target_arch = "x86_64")]
        if self == Self::Streaming {
            // SAFETY: by the contract.
            return unsafe { stream(runs, len) };
        }
        for (from, to) in runs {
            // SAFETY: by the contract.
            unsafe { ptr::copy_nonoverlapping(from, to, len) };
        }
    }
}

/// Streams the whole lines of each run, and copies its ends.
///
/// # Safety
/// As for [`Stores::copy_runs`].
#[cfg(target_arch = "x86_64")]
#[inline(never)]
unsafe fn stream(runs: impl Iterator<Item = (*const u8, *mut u8)>, len: usize) {
    use std::arch::x86_64::{_mm_loadu_si128, _mm_sfence, _mm_stream_si128};

    // SAFETY: the three parts of a run make up its `len` bytes, and the streamed one is aligned.
    // Nothing touches a streamed line before the fence, which orders it like a plain store.
    unsafe {
        for (from, to) in runs {
            let start = (to.addr().wrapping_neg() % 64).min(len);
            let end = start + (len - start) / 64 * 64;
            crate::copy::copy(from, to, start);
            for line in (start..end).step_by(64) {
                for at in [line, line + 16, line + 32, line + 48] {
                    _mm_stream_si128(to.add(at).cast(), _mm_loadu_si128(from.add(at).cast()));
                }
            }
            crate::copy::copy(from.add(end), to.add(end), len - end);
        }
        _mm_sfence();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn streamed_runs_of_any_length_and_alignment_equal_cached_ones() {
        let source: Vec<u8> = (0..1000).map(|n| (n % 251 + 1) as u8).collect();
        for (skew, len) in (0..70).flat_map(|skew| (0..300).map(move |len| (skew, len))) {
            let [cached, streamed] = [Stores::Cached, Stores::Streaming].map(|stores| {
                let mut target = vec![0u8; 1100];
                let (from, to) = (source[1..].as_ptr(), target[skew..].as_mut_ptr());
                // SAFETY: three runs of under 300 bytes fit both vectors.
                unsafe { stores.copy_runs((from, 310), (to, 333), len, 3) };
                target
            });
            assert_eq!(cached, streamed);
            assert_eq!(cached.iter().filter(|&&byte| byte != 0).count(), 3 * len);
        }
    }
}
