//! When the work that runs by the clock is due.

use std::time::Duration;

use taglane_sys::clock::coarse_now;

use crate::engine::peers::TICK;

/// How often idle rings are looked for. Two sweeps outlast any store that is still on its way, and
/// a longer time would leave idle rings in the polling loop for longer.
const SWEEP: Duration = Duration::from_millis(2);

/// A loop that only polls reads the clock once in so many rounds, which take some microseconds.
/// Reading it costs about as much as a round.
const ROUNDS_PER_READING: u64 = 1024;

/// After so many tests in vain between two sweeps, the caller is in a tight loop, and only one test in
/// `TESTS_PER_READING` reads the clock. When such a loop ends, a sweep can be late by that many tests.
const TIGHT_LOOP: u32 = 256;
const TESTS_PER_READING: u32 = 8;

#[derive(Debug, Default)]
pub struct Timers {
    next_sweep: Duration,
    next_tick: Duration,
    next_reading: u64,
    /// The tests in vain since the last sweep.
    tests: u32,
}

impl Timers {
    /// Whether the clock should be read in this round of polling.
    #[inline(always)]
    pub fn is_reading_due(&self, round: u64) -> bool {
        round >= self.next_reading
    }

    #[inline(always)]
    pub fn is_sweep_due(&self) -> bool {
        coarse_now() >= self.next_sweep
    }

    /// Counts a test that has found nothing else to do, and says whether a sweep is seen to be due.
    #[inline(always)]
    pub fn count_test(&mut self) -> bool {
        self.tests = self.tests.wrapping_add(1);
        (self.tests < TIGHT_LOOP || self.tests.is_multiple_of(TESTS_PER_READING))
            && self.is_sweep_due()
    }

    #[inline]
    pub fn is_tick_due(&self) -> bool {
        coarse_now() >= self.next_tick
    }

    /// Reads the clock. If a sweep is due, gives the time and whether a tick is due too.
    #[inline]
    pub fn take_due(&mut self, round: u64) -> Option<(Duration, bool)> {
        self.next_reading = round + ROUNDS_PER_READING;
        let now = Some(coarse_now()).filter(|&now| now >= self.next_sweep)?;
        let ticks = now >= self.next_tick;
        (self.next_sweep, self.tests) = (now + SWEEP, 0);
        self.next_tick = if ticks { now + TICK } else { self.next_tick };
        Some((now, ticks))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_tight_loop_of_tests_puts_off_a_sweep_and_not_for_long() {
        let mut timers = Timers::default();
        assert!((1..TIGHT_LOOP).all(|_| timers.count_test()));
        let seen = (0..4 * TESTS_PER_READING).filter(|_| timers.count_test());
        assert_eq!(seen.count(), 4);
        assert!(timers.take_due(0).is_some());
        timers.next_sweep = Duration::ZERO;
        assert!(timers.count_test() && timers.count_test());
    }
}
