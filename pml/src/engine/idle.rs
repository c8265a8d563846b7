//! Waiting: spin, then yield, then sleep.

use std::os::fd::RawFd;
use std::time::{Duration, Instant};

use taglane_sys::event::Poller;
use taglane_transports::Readiness;

use super::Engine;
use super::link::link_of;
use super::progress::TICK;
use super::turns::Turns;

/// Reading the clock costs several polls, so a spinning rank does it only this often.
const POLLS_PER_READING: u32 = 64;

/// After this many empty polls, about 10 us, a receiver stops waiting for a rendezvous sender.
const POLLS_BEFORE_STEALING: u32 = 2048;

/// A rank yields for this long before it sleeps. Waking costs tens of microseconds, which is
/// little beside a wait of this length.
const YIELD_TIME: Duration = Duration::from_millis(2);

/// A yield that takes this long has run another task.
const SWITCHED: Duration = Duration::from_nanos(1500);

/// A yield that takes this long has given a whole time slice to a task that does not yield. A
/// sleeper would have been woken sooner.
const SLICE_LOST: Duration = Duration::from_micros(700);

/// For how many yields a crowded core is remembered, and for how many waits a lost slice is.
const CROWD_MEMORY: u8 = 8;
const HOG_MEMORY: u8 = 100;

/// The longest sleep when something might arrive with no wake-up.
const NAP: Duration = Duration::from_millis(1);

/// The state of one waiting loop.
#[derive(Clone, Copy, Debug, Default)]
pub struct Idle {
    polls: u32,
    since: Option<Instant>,
    yielding: bool,
    lingering: bool,
    deadline: Option<Instant>,
    longest_sleep: Option<Duration>,
}

impl Idle {
    /// A wait whose sleeps end at `deadline`, if there is one.
    #[inline]
    pub fn until(deadline: Option<Instant>) -> Self {
        Self {
            deadline,
            ..Self::default()
        }
    }

    /// A wait that sleeps only briefly, because its caller has other things to poll.
    #[inline]
    pub fn napping() -> Self {
        Self {
            longest_sleep: Some(NAP),
            ..Self::default()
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
        self.yielding && !self.lingering
    }

    /// Whether the deadline has passed.
    #[inline]
    pub fn is_late(&self) -> bool {
        self.deadline
            .is_some_and(|deadline| Instant::now() >= deadline)
    }
}

/// What the engine remembers between waits.
#[derive(Debug, Default)]
pub(super) struct Sleep {
    /// Peers have been asked to ring, and none has since.
    pub armed: bool,
    /// Whether every peer on this host is sure to have seen that request.
    fenced: bool,
    pub idle_polls: u32,
    crowded: u8,
    hogged: u8,
    pub turns: Turns,
    poller: Poller,
}

impl Sleep {
    /// False while other tasks want this core, when spinning only delays the awaited one.
    #[inline(always)]
    pub fn may_spin(&self) -> bool {
        self.crowded == 0
    }
}

impl Engine {
    /// Counts a poll that found nothing. Says whether that led to work of its own.
    #[inline]
    pub(super) fn note_idle_poll(&mut self) -> bool {
        self.sleep.idle_polls = self.sleep.idle_polls.saturating_add(1);
        self.sleep.idle_polls >= POLLS_BEFORE_STEALING && !self.stealable.is_empty() && self.steal()
    }

    /// Lets time pass after [`advance`](Self::advance) found nothing, for longer the longer that
    /// goes on. The caller must advance and then check its condition between two calls: the
    /// first call that would sleep only asks for a wake-up, and the next one sleeps.
    #[inline]
    pub fn pause(&mut self, idle: &mut Idle) {
        idle.polls = idle.polls.wrapping_add(1);
        if self.note_idle_poll() {
            idle.reset();
        } else if idle.yielding
            || !self.sleep.may_spin()
            || idle.polls.is_multiple_of(POLLS_PER_READING)
        {
            self.back_off(idle);
        }
    }

    #[inline(never)]
    fn back_off(&mut self, idle: &mut Idle) {
        let now = Instant::now();
        idle.lingering = false;
        let waited = now - *idle.since.get_or_insert(now);
        if waited < self.settings.spin && self.sleep.may_spin() {
            return;
        }
        let first = !std::mem::replace(&mut idle.yielding, true);
        if first {
            self.sleep.hogged = self.sleep.hogged.saturating_sub(1);
        }
        if !self.stealable.is_empty() && self.steal() {
            return idle.reset();
        }
        if waited < self.settings.spin + YIELD_TIME && self.sleep.hogged == 0 {
            idle.lingering = !self.sleep.may_spin() && self.keeps_turn(first, now);
            if idle.lingering {
                return;
            }
            std::thread::yield_now();
            match now.elapsed() {
                taken if taken >= SLICE_LOST && self.sleep.crowded > 0 => {
                    self.sleep.hogged = HOG_MEMORY
                }
                taken if taken >= SWITCHED => self.sleep.crowded = CROWD_MEMORY,
                _ => self.sleep.crowded = self.sleep.crowded.saturating_sub(1),
            }
            return;
        }
        match self.run_chores() {
            Some(true) => return idle.reset(),
            // The tick polled the devices, so the caller must look again before any sleep.
            Some(false) => return,
            None => {}
        }
        let was_armed = self.sleep.armed;
        let longest = self.arm();
        // Arming clears the readiness of a put that a device landed since the last poll.
        let landed = |&peer: &u32| {
            let link = self.links[peer as usize].as_ref();
            link.is_some_and(|link| !link.gone && link.reader.peek().is_some())
        };
        if was_armed && !longest.is_zero() && !self.active.iter().any(landed) {
            // A device that cannot wake us is polled in proportion to the time already waited.
            let longest = if longest < TICK {
                longest.min(waited / 8)
            } else {
                longest
            };
            let left = idle
                .deadline
                .map(|deadline| deadline.saturating_duration_since(now));
            let limits = [left, idle.longest_sleep].into_iter().flatten();
            self.block(limits.fold(longest, Duration::min));
        }
    }

    /// Asks peers and devices to make a [descriptor](Self::descriptors) readable when they have
    /// something, and gives the longest safe sleep. Whatever came before this is seen only by
    /// polling: so arm, then advance and check, and sleep only if nothing happened.
    pub fn arm(&mut self) -> Duration {
        let newly = !std::mem::replace(&mut self.sleep.armed, true);
        let mut longest = TICK;
        for device in &mut self.devices[1..] {
            longest = longest.min(match device.transport.arm() {
                Readiness::Busy => Duration::ZERO,
                Readiness::Armed => TICK,
                Readiness::Unarmed => NAP,
            });
            // Its next poll must not be skipped, or it would say `Busy` again.
            self.polls |= 31;
        }
        if !self.alarms.arm_interrupt() && !self.closing {
            longest = Duration::ZERO;
        }
        if newly {
            self.set_polling(false);
            let mut used = self.devices[1..].iter_mut().filter(|device| device.used);
            self.sleep.fenced = used.all(|device| device.transport.fence_peers());
        }
        // A full device queue may drain with no event.
        let stalled = |&peer: &u32| {
            !self.links[peer as usize]
                .as_ref()
                .is_some_and(|l| l.staged.stalled.is_empty())
        };
        match self.sleep.fenced && !self.backlogged.iter().any(stalled) {
            true => longest,
            false => longest.min(NAP),
        }
    }

    /// Sets the flag of every polled ring that is mapped.
    fn set_polling(&mut self, polling: bool) {
        for &peer in &self.active {
            let link = link_of(&mut self.links, peer);
            if link.writer.is_mapped() {
                link.reader.polling().set(polling);
                if polling {
                    link.quiet.1 = link.quiet.1.min(1);
                }
            }
        }
    }

    /// Takes back the request for wake-ups.
    #[inline]
    pub(super) fn wake_up(&mut self) {
        if std::mem::take(&mut self.sleep.armed) {
            self.disturb();
            self.set_polling(true);
            for device in &mut self.devices[1..] {
                device.transport.disarm();
            }
        }
    }

    /// The descriptors to sleep on after [`arm`](Self::arm). They last as long as the engine.
    pub fn descriptors(&self) -> impl Iterator<Item = RawFd> {
        self.devices
            .iter()
            .flat_map(|device| [device.transport.descriptor(), device.transport.listener()])
            .flatten()
            .chain(self.alarms.interrupt_descriptor())
    }

    fn block(&mut self, time: Duration) {
        let mut poller = std::mem::take(&mut self.sleep.poller);
        poller.sleep(self.descriptors(), time);
        self.sleep.poller = poller;
    }
}
