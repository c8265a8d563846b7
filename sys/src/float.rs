//! Keeps a program's floating-point traps from firing inside a vendor's library.
//!
//! Numerical codes trap division by zero and invalid operations. UCX does both on purpose when it
//! compares protocols, as it starts, as it connects, and at the first use of each operation.
#![allow(unsafe_code)]

use std::ffi::c_int;
use std::mem::MaybeUninit;

/// Room for C's `fenv_t`, which has 32 bytes on x86-64 and fewer elsewhere.
type Environment = MaybeUninit<[u64; 8]>;

#[link(name = "m")]
unsafe extern "C" {
    fn feholdexcept(saved: *mut Environment) -> c_int;
    fn fesetenv(saved: *const Environment) -> c_int;
}

/// While it lives, this thread has no floating-point traps. Dropping it restores the program's
/// traps and exception flags. A thread that is started meanwhile has no traps either.
pub struct Untrapped(Option<Environment>);

impl Untrapped {
    /// Masks the traps.
    #[cold]
    #[expect(clippy::new_without_default, reason = "making one has an effect")]
    pub fn new() -> Self {
        let mut saved = Environment::uninit();
        // SAFETY: the room is enough, and no traps is the environment that Rust assumes.
        Self((unsafe { feholdexcept(&mut saved) } == 0).then_some(saved))
    }

    /// For calls on the path of a message: it reads one register unless the program has traps.
    #[inline(always)]
    pub fn if_needed() -> Self {
        if has_traps() { Self::new() } else { Self(None) }
    }
}

impl Drop for Untrapped {
    #[inline(always)]
    fn drop(&mut self) {
        if let Some(saved) = &self.0 {
            // SAFETY: `feholdexcept` filled it.
            unsafe { fesetenv(saved) };
        }
    }
}

#[cfg(target_arch = "x86_64")]
#[inline(always)]
fn has_traps() -> bool {
    const MASKS: u32 = 0x1f80;
    let mut control = 0u32;
    // SAFETY: it stores the SSE control register in `control`.
    unsafe { std::arch::asm!("stmxcsr [{}]", in(reg) &mut control, options(nostack)) };
    control & MASKS != MASKS
}

#[cfg(target_arch = "aarch64")]
#[inline(always)]
fn has_traps() -> bool {
    const ENABLES: u64 = 0x9f00;
    let control: u64;
    // SAFETY: it only reads the floating-point control register.
    unsafe { std::arch::asm!("mrs {}, fpcr", out(reg) control, options(nomem, nostack)) };
    control & ENABLES != 0
}

#[cfg(not(any(target_arch = "x86_64", target_arch = "aarch64")))]
fn has_traps() -> bool {
    true
}
