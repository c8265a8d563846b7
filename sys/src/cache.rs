//! Hints that start a cache line on its way before it is needed. They never fault.
#![allow(unsafe_code)]

/// Fetches a line that is about to be read.
#[inline(always)]
pub fn prefetch(line: *const u8) {
    // SAFETY: a prefetch accesses no memory, whatever its address.
    #[cfg(target_arch = "x86_64")]
    unsafe {
        std::arch::asm!("prefetcht0 [{}]", in(reg) line, options(nostack, readonly, preserves_flags));
    }
    // SAFETY: as above.
    #[cfg(target_arch = "aarch64")]
    unsafe {
        std::arch::asm!("prfm pldl1keep, [{}]", in(reg) line, options(nostack, readonly, preserves_flags));
    }
    let _ = line;
}

/// Fetches a line that is about to be written.
#[inline(always)]
pub fn prefetch_to_write(line: *const u8) {
    // SAFETY: a prefetch accesses no memory, whatever its address.
    #[cfg(target_arch = "x86_64")]
    unsafe {
        std::arch::asm!("prefetchw [{}]", in(reg) line, options(nostack, readonly, preserves_flags));
    }
    // SAFETY: as above.
    #[cfg(target_arch = "aarch64")]
    unsafe {
        std::arch::asm!("prfm pstl1keep, [{}]", in(reg) line, options(nostack, readonly, preserves_flags));
    }
    let _ = line;
}
