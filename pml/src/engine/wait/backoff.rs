//! The one back-off policy: spin, then yield, then sleep.

use std::time::{Duration, Instant};

use super::siblings::Siblings;
use super::turns::Turns;
use crate::engine::coll::Patience;
use crate::engine::peers::{NAP, Peers};
use crate::engine::proto::Parts;

/// Reading the clock costs several polls, so a spinning rank does it only this often.
const POLLS_PER_READING: u32 = 64;

/// How often a fast path looks at its one word before it leaves the wait to the general loop. That
/// is a few round trips between two cores, and meanwhile no other peer is served.
const DIRECT_POLLS: u32 = 512;

/// On a crowded core a collective call's fast path yields this often for one word instead. Each turn
/// is then far shorter than one of the general loop, and so all the ranks' turns come round sooner.
const DIRECT_YIELDS: u32 = 16;

/// A rank yields for this long before it sleeps. Waking costs tens of microseconds, which is
/// little beside a wait of this length.
const YIELD_TIME: Duration = Duration::from_millis(2);

/// The naps of a rank that has nothing under way grow to this part of its wait so far, and to this
/// length. A nap costs 20 to 60 µs on a virtual machine, so a thousand a second show in its load.
const RESTING_PART: u32 = 128;
const LONGEST_NAP: Duration = Duration::from_millis(10);

/// Futures are polled for this many times the `spin` setting before they sleep. That outlasts the
/// waking of a peer that slept, so two ranks find their way back to polling. It is shorter than a
/// thread's wait, since an executor is expected to be quiet between bursts.
const TASK_SPINS: u32 = 4;

/// A yield that takes this long has run another task. An empty one takes a fraction of it.
const SWITCHED: Duration = Duration::from_nanos(1500);

/// A yield that takes this long has given a whole time slice to a task that does not yield. A
/// sleeper would have been woken sooner.
const SLICE_LOST: Duration = Duration::from_micros(700);

/// For how many yields a crowded core is remembered, and for how many waits a lost slice is.
/// Forgetting sooner finds a free core sooner, and pays more often for finding it still taken.
const CROWD_MEMORY: u8 = 8;
const LOST_SLICE_MEMORY: u8 = 100;

/// A lone lost slice is remembered for only so many waits, since it mostly went to a rank that was
/// computing and has now joined the call. Each that follows is remembered four times as long.
const FIRST_SLICE_MEMORY: u8 = 6;

/// On a crowded core a nap grows to an eighth of its wait, up to this many times its length. The
/// wake-ups of many ranks that wait would otherwise take the core from the few that work.
const CROWDED_NAPS: u32 = 16;

/// The state of one waiting loop.
#[derive(Clone, Copy, Debug, Default)]
pub struct Idle {
    polls: u32,
    since: Option<Instant>,
    /// The time for spinning is over.
    yielding: bool,
    /// The last pause kept a crowded core all the same.
    kept_turn: bool,
    deadline: Option<Instant>,
    longest_sleep: Option<Duration>,
}

impl Idle {
    /// A wait whose sleeps end at `deadline`, if there is one.
    #[inline]
    pub fn until(deadline: Option<Instant>) -> Self {
        let idle = Self::default();
        Self { deadline, ..idle }
    }

    /// A wait that sleeps only briefly, because its caller has other things to poll.
    #[inline]
    pub fn napping() -> Self {
        let (longest_sleep, idle) = (Some(NAP), Self::default());
        Self {
            longest_sleep,
            ..idle
        }
    }

    /// Something happened, so more may soon.
    #[inline]
    pub fn reset(&mut self) {
        (self.polls, self.since, self.yielding) = (0, None, false);
    }

    /// Whether the wait has stopped spinning, so that each pause gives up the core.
    #[inline]
    pub fn is_yielding(&self) -> bool {
        self.yielding && !self.kept_turn
    }

    /// Whether the deadline has passed.
    #[inline]
    pub fn is_late(&self) -> bool {
        self.deadline
            .is_some_and(|deadline| Instant::now() >= deadline)
    }
}

/// What a waiting thread does before it polls again.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Pause {
    /// Nothing.
    Spin,
    /// It yields its core, and says how long that took.
    Yield,
    /// It sleeps on the engine's descriptors for at most this long.
    Sleep(Duration),
}

/// The one wait of all futures. A new future does not begin it again, since a loop that selects
/// makes one in each round.
#[derive(Clone, Copy, Debug, Default)]
enum TaskWait {
    Renewed,
    Since(Instant),
    #[default]
    Over,
}

/// What is remembered between waits.
#[derive(Debug, Default)]
pub struct BackOff {
    spin: Duration,
    /// While it is not zero, other tasks want this core, and spinning only delays the awaited one.
    crowded: u8,
    /// While it is not zero, waits sleep in place of yielding.
    slice_lost: u8,
    /// What that was last set to, less one for each quick yield since.
    slice_memory: u8,
    /// It follows from `crowded`, and is kept because every fast receive reads it.
    direct_polls: u32,
    /// Threads share the engine, so no fast path may keep it through a yield.
    is_shared: bool,
    turns: Turns,
    siblings: Siblings,
    tasks: TaskWait,
}

impl BackOff {
    pub fn new(spin: Duration) -> Self {
        let (direct_polls, empty) = (DIRECT_POLLS, Self::default());
        Self {
            spin,
            direct_polls,
            ..empty
        }
    }

    /// Notes that other threads may be waiting for the engine.
    pub fn admit_threads(&mut self) {
        self.is_shared = true;
    }

    /// How often a fast path may look at one word.
    #[inline(always)]
    pub fn direct_polls(&self) -> u32 {
        self.direct_polls
    }

    /// False while other tasks want this core.
    #[inline(always)]
    pub fn may_spin(&self) -> bool {
        self.crowded == 0
    }

    /// Counts a poll that found nothing. Says whether it is time to [`choose`](Self::choose).
    #[inline(always)]
    pub fn count_poll(&self, idle: &mut Idle) -> bool {
        taglane_sys::cache::spin_hint();
        idle.polls = idle.polls.wrapping_add(1);
        idle.yielding || self.crowded != 0 || idle.polls.is_multiple_of(POLLS_PER_READING)
    }

    /// The next step of a wait. The length of a sleep is all that the wait itself allows.
    pub fn choose(&mut self, idle: &mut Idle, parts: &mut Parts) -> Pause {
        let now = Instant::now();
        let waited = now - *idle.since.get_or_insert(now);
        idle.kept_turn = false;
        parts.handshakes.set_crowded(!self.may_spin());
        if waited < self.spin && self.may_spin() {
            return Pause::Spin;
        }
        let first = !std::mem::replace(&mut idle.yielding, true);
        self.slice_lost = self.slice_lost.saturating_sub(first.into());
        if waited < self.spin + YIELD_TIME && self.slice_lost == 0 {
            self.siblings.count(&parts.peers);
            idle.kept_turn = self.crowded != 0 && self.turns.keeps(parts, first, now);
            return if idle.kept_turn {
                Pause::Spin
            } else {
                Pause::Yield
            };
        }
        let left = (idle.deadline).map(|deadline| deadline.saturating_duration_since(now));
        let nap = idle.longest_sleep.map(|nap| match self.crowded {
            0 => nap,
            _ => (waited / 8).clamp(nap, CROWDED_NAPS * nap),
        });
        let limits = [left, nap].into_iter().flatten();
        Pause::Sleep(limits.fold(Duration::MAX, Duration::min))
    }

    /// A future has ended or found work, so more may happen soon.
    #[inline(always)]
    pub fn renew_tasks(&mut self) {
        self.tasks = TaskWait::Renewed;
    }

    /// Whether something happened so lately that futures may still poll instead of sleeping.
    #[inline]
    pub fn may_tasks_poll(&self) -> bool {
        !matches!(self.tasks, TaskWait::Over) && !self.spin.is_zero()
    }

    /// As [`choose`](Self::choose), for a future, which spins by having its task polled again.
    pub fn choose_for_task(&mut self) -> Pause {
        let waited = match self.tasks {
            TaskWait::Over => Duration::MAX,
            TaskWait::Since(since) => since.elapsed(),
            TaskWait::Renewed => {
                self.tasks = TaskWait::Since(Instant::now());
                self.slice_lost = self.slice_lost.saturating_sub(1);
                Duration::ZERO
            }
        };
        if waited < self.spin && self.may_spin() {
            Pause::Spin
        } else if waited < self.spin.saturating_mul(TASK_SPINS) && self.slice_lost == 0 {
            Pause::Yield
        } else {
            self.tasks = TaskWait::Over;
            Pause::Sleep(Duration::MAX)
        }
    }

    /// Shortens a sleep from which nothing may wake the rank, in proportion to the wait so far. A
    /// message is then late by at most an eighth of the time that it was waited for.
    pub fn unwoken_sleep(idle: &Idle, limit: Duration) -> Duration {
        limit.min(
            idle.since
                .map_or(Duration::ZERO, |since| since.elapsed() / 8),
        )
    }

    /// As [`unwoken_sleep`](Self::unwoken_sleep), for a rank that waits only for new messages.
    pub fn resting_sleep(idle: &Idle) -> Duration {
        let waited = idle.since.map_or(Duration::ZERO, |since| since.elapsed());
        Self::unwoken_sleep(idle, (waited / RESTING_PART).clamp(NAP, LONGEST_NAP))
    }

    /// Lets any other task have this core.
    pub fn yield_core(&mut self) {
        let start = Instant::now();
        std::thread::yield_now();
        self.note_yield(start.elapsed());
    }

    /// Yields for a fast path, if a wait would and this rank has nothing else to do. Says whether it did.
    #[inline(never)]
    fn yield_in_place(&mut self, peers: &Peers) -> bool {
        let yields =
            !(self.may_spin() || self.is_shared) && self.slice_lost == 0 && peers.is_quiet(None);
        if yields {
            self.siblings.count(peers);
            self.yield_core();
        }
        yields
    }

    fn is_slice_lost(&mut self, taken: Duration) -> bool {
        taken >= SLICE_LOST && taken - SLICE_LOST >= self.siblings.share()
    }

    /// Learns from the time that a yield took whether the core is shared.
    pub fn note_yield(&mut self, taken: Duration) {
        self.slice_memory = self.slice_memory.saturating_sub(1);
        match taken {
            _ if self.crowded > 0 && self.is_slice_lost(taken) => {
                let longer = self.slice_memory.saturating_mul(4);
                self.slice_memory = longer.clamp(FIRST_SLICE_MEMORY, LOST_SLICE_MEMORY);
                self.slice_lost = self.slice_memory;
            }
            _ if taken >= SWITCHED => self.crowded = CROWD_MEMORY,
            _ => self.crowded = self.crowded.saturating_sub(1),
        }
        self.direct_polls = if self.crowded == 0 { DIRECT_POLLS } else { 1 };
    }
}

impl Patience for BackOff {
    #[inline(always)]
    fn until<T>(&mut self, peers: &Peers, mut look: impl FnMut() -> Option<T>) -> Option<T> {
        let mut yields = 0..DIRECT_YIELDS;
        loop {
            let found = taglane_sys::cache::spin(self.direct_polls, &mut look);
            if found.is_some() || yields.next().is_none() || !self.yield_in_place(peers) {
                return found;
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn lost_slices_are_remembered_for_long_only_while_they_keep_coming() {
        let mut backoff = BackOff::new(Duration::ZERO);
        let mut lose_after = |quick_yields| {
            (0..quick_yields).for_each(|_| backoff.note_yield(SWITCHED));
            backoff.note_yield(SLICE_LOST);
            backoff.slice_lost
        };
        assert_eq!([1, 1, 1, 1, 200].map(&mut lose_after), [6, 16, 56, 100, 6]);
    }

    #[test]
    fn a_wait_sleeps_in_place_of_yielding_after_a_yield_has_cost_a_time_slice() {
        let (mut parts, mut backoff) = (Parts::alone(), BackOff::new(Duration::from_secs(1000)));
        let mut choose = |backoff: &mut BackOff| backoff.choose(&mut Idle::napping(), &mut parts);
        assert_eq!(choose(&mut backoff), Pause::Spin);
        backoff.note_yield(SWITCHED);
        assert_eq!(
            (choose(&mut backoff), backoff.direct_polls()),
            (Pause::Yield, 1)
        );
        backoff.note_yield(SLICE_LOST);
        assert_eq!(choose(&mut backoff), Pause::Sleep(NAP));
    }

    #[test]
    fn naps_grow_with_the_wait_and_shrink_when_something_happens() {
        let mut idle = Idle {
            since: Some(Instant::now() - LONGEST_NAP * RESTING_PART),
            ..Idle::default()
        };
        assert_eq!(BackOff::resting_sleep(&idle), LONGEST_NAP);
        assert_eq!(BackOff::unwoken_sleep(&idle, NAP), NAP);
        idle.reset();
        assert_eq!(BackOff::resting_sleep(&idle), Duration::ZERO);
    }

    #[test]
    fn futures_poll_only_for_a_while_after_something_has_happened() {
        let mut backoff = BackOff::new(Duration::from_micros(50));
        assert_eq!(backoff.choose_for_task(), Pause::Sleep(Duration::MAX));
        backoff.renew_tasks();
        assert_eq!(backoff.choose_for_task(), Pause::Spin);
        std::thread::sleep(Duration::from_millis(1));
        assert_eq!(backoff.choose_for_task(), Pause::Sleep(Duration::MAX));
        assert!(!backoff.may_tasks_poll());
    }
}
