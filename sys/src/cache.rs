//! The processor's cache lines, and hints about them. The hints never fault.
#![allow(unsafe_code)]

/// How far apart to keep words that different cores write. Many x86-64 CPUs fetch their 64-byte
/// lines in pairs, and the A64FX has lines of 256 bytes. More would only spread out the memory.
pub const PADDING: usize = if cfg!(target_arch = "aarch64") {
    256
} else {
    128
};

/// The length of this CPU's lines, from 64 to [`PADDING`].
pub fn line_size() -> usize {
    #[cfg(all(target_arch = "aarch64", not(miri)))]
    {
        let description: usize;
        // SAFETY: Linux lets every process read this register.
        unsafe {
            std::arch::asm!("mrs {}, ctr_el0", out(reg) description, options(nomem, nostack, preserves_flags));
        }
        // The field is the logarithm of the shortest data line, in words of four bytes.
        (4 << (description >> 16 & 0xf)).clamp(64, PADDING)
    }
    #[cfg(not(all(target_arch = "aarch64", not(miri))))]
    if cfg!(target_arch = "x86_64") {
        64
    } else {
        PADDING
    }
}

/// Goes between two polls of a line that another core will write.
///
/// On aarch64 it is an `isb`, which keeps the core from filling its queues with loads of that line.
/// On x86-64 it is nothing, because a `pause` lasts about as long as a whole short message.
#[inline(always)]
pub fn spin_hint() {
    if cfg!(target_arch = "aarch64") {
        std::hint::spin_loop();
    }
}

/// Looks up to `polls` times for something that another core will write.
///
/// On x86-64 a fence keeps each look behind the last. So short a loop would otherwise fill the
/// pipeline with loads of the line, all of which are thrown away when it changes.
#[inline(always)]
pub fn spin<T>(polls: u32, mut look: impl FnMut() -> Option<T>) -> Option<T> {
    (0..polls).find_map(|_| {
        look().or_else(|| {
            spin_hint();
            // SAFETY: every x86-64 processor has the instruction.
            #[cfg(all(target_arch = "x86_64", not(miri)))]
            unsafe {
                std::arch::x86_64::_mm_lfence();
            }
            None
        })
    })
}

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
