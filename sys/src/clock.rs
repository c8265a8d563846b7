//! Clocks that all processes of a host share. Neither makes a system call.

use std::time::Duration;

use rustix::time::{ClockId, Timespec, clock_gettime};

/// The time since boot.
#[inline]
pub fn now() -> Duration {
    read(ClockId::Monotonic)
}

/// [`now`] as of the kernel's last timer interrupt, which costs a few nanoseconds to read.
#[inline]
pub fn coarse_now() -> Duration {
    read(ClockId::MonotonicCoarse)
}

#[inline(always)]
pub(crate) fn read(clock: ClockId) -> Duration {
    let time = clock_gettime(clock);
    Duration::new(time.tv_sec as u64, time.tv_nsec as u32)
}

pub(crate) fn timespec(time: Duration) -> Timespec {
    Timespec {
        tv_sec: time.as_secs().try_into().unwrap_or(i64::MAX),
        tv_nsec: time.subsec_nanos().into(),
    }
}
