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

#[derive(Debug, Default)]
pub struct Timers {
    next_sweep: Duration,
    next_tick: Duration,
    next_reading: u64,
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
        self.next_sweep = now + SWEEP;
        self.next_tick = if ticks { now + TICK } else { self.next_tick };
        Some((now, ticks))
    }
}
