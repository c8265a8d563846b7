//! One turn of a blocking call. Between turns the adapter checks its condition and lets the rest
//! of Open MPI progress.
#![allow(unsafe_code)]

use std::mem::MaybeUninit;
use std::ptr;
use std::sync::atomic::{AtomicU8, Ordering::Relaxed};
use std::time::{Duration, Instant};

use taglane::raw::Idle;
use taglane_sys::event::Poller;

use crate::operation::{Operation, collect};
use crate::rank::{Rank, State};
use crate::sleepers::Pattern;

/// A turn ends after this many empty polls, about a microsecond. `opal_progress` costs about ten.
const POLLS_PER_TURN: u32 = 256;

/// With threads, a turn polls this often before it lets go of the lock.
const POLLS_PER_LOCK: u32 = 16;

/// As in the engine's own waits: a thread yields for this long before it sleeps.
const YIELD_TIME: Duration = Duration::from_millis(2);

/// As in the engine, a yield that takes this long has lost a time slice to a task that does not
/// yield, and so many waits after it sleep instead.
const SLICE_LOST: Duration = Duration::from_micros(700);
const HOG_MEMORY: u8 = 100;

/// How many of those waits are left. It is a hint, so threads may race on it.
static HOGGED: AtomicU8 = AtomicU8::new(0);

/// Open MPI's other components move only when they are polled, so no sleep is longer than this.
const NAP: Duration = Duration::from_millis(1);

/// `struct tl_wait`. The adapter clears `started`, and sets `alert` before each turn.
#[repr(C)]
pub struct Wait {
    started: bool,
    /// Another component needs polling, so the turn must be short and must not sleep.
    alert: bool,
    /// The other components are due: the last turn found nothing, or many have been taken.
    quiet: bool,
    /// The call is a probe, and has set `pattern`.
    probing: bool,
    /// The next turn may sleep, so the adapter must ask for a wake-up.
    drowsy: bool,
    turns: u8,
    pattern: MaybeUninit<Pattern>,
    memory: MaybeUninit<Memory>,
}

const _: () = assert!(size_of::<Wait>() <= 192 && align_of::<Wait>() <= 8);

struct Memory {
    idle: Idle,
    /// `State::activity` when this waiter last looked.
    activity: u64,
    /// Empty turns in a row, and when the first ended, for the waits that `Idle` does not time.
    turns: u32,
    since: Option<Instant>,
    /// For `Sleepers::join`. It is set from the first turn that wanted to sleep.
    wakes: Option<u64>,
}

impl Wait {
    /// Polls until something happens or some time has passed. Gives the operations that ended.
    #[inline(always)]
    pub fn turn(&mut self, rank: &Rank) -> *mut Operation {
        if !std::mem::replace(&mut self.started, true) {
            (self.drowsy, self.turns) = (false, 0);
            self.memory.write(Memory {
                idle: Idle::napping(),
                activity: 0,
                turns: 0,
                since: None,
                wakes: None,
            });
        }
        // SAFETY: it was written when `started` was set.
        let memory = unsafe { self.memory.assume_init_mut() };
        let (busy, ended) = match rank.threaded || self.alert {
            true => {
                // SAFETY: the adapter sets the pattern with `probing`.
                let probe = self.probing.then(|| unsafe { self.pattern.assume_init() });
                let turn = memory.share(rank, self.alert, probe);
                self.drowsy = memory.wakes.is_some();
                turn
            }
            false => rank.with(|state| (memory.spin(state), collect(state))),
        };
        self.turns = self.turns.wrapping_add(1);
        self.quiet = !busy && ended.is_null() || self.turns == 0;
        ended
    }
}

impl Memory {
    #[inline(always)]
    fn spin(&mut self, state: &mut State) -> bool {
        if std::mem::replace(&mut self.activity, state.activity) != state.activity {
            self.idle.reset();
        }
        for _ in 0..POLLS_PER_TURN {
            // A start or a cancel may have ended other requests, and a pause may too.
            if state.engine.advance() || state.engine.has_completion() {
                self.idle.reset();
                return true;
            }
            state.engine.pause(&mut self.idle);
            if self.idle.is_yielding() {
                break;
            }
        }
        false
    }

    /// A turn that yields and sleeps without the engine, which other threads may then use.
    #[inline(never)]
    fn share(
        &mut self,
        rank: &Rank,
        alert: bool,
        probe: Option<Pattern>,
    ) -> (bool, *mut Operation) {
        rank.stand_back();
        let (busy, ended, spin) = rank.with(|state| {
            let engine = &mut state.engine;
            let busy = (0..POLLS_PER_LOCK).any(|_| engine.advance()) || engine.progress();
            state.activity += u64::from(busy);
            (busy, collect(state), state.engine.settings().spin)
        });
        if busy || !ended.is_null() {
            (self.turns, self.since, self.wakes) = (0, None, None);
            return (true, ended);
        }
        self.turns = self.turns.saturating_add(1);
        let now = Instant::now();
        let waited = now - *self.since.get_or_insert(now);
        let hogged = HOGGED.load(Relaxed);
        if self.turns == 1 && hogged > 0 {
            HOGGED.store(hogged - 1, Relaxed);
        }
        if !alert && (waited >= spin + YIELD_TIME || waited >= spin && hogged > 0) {
            return self.sleep(rank, NAP.min(waited / 8), probe);
        }
        // The awaited thread may need this core, so some turns yield even while spinning.
        if waited >= spin || hogged == 0 && self.turns.is_multiple_of(16) {
            std::thread::yield_now();
            if now.elapsed() >= SLICE_LOST {
                HOGGED.store(HOG_MEMORY, Relaxed);
            }
        }
        (false, ptr::null_mut())
    }

    /// Only with threads. A turn that may not sleep yet returns, so that the adapter can ask for a
    /// wake-up and then check its condition.
    #[cold]
    fn sleep(
        &mut self,
        rank: &Rank,
        mut time: Duration,
        probe: Option<Pattern>,
    ) -> (bool, *mut Operation) {
        let mut descriptors = Vec::new();
        let (busy, ended) = rank.with(|state| {
            // While other threads drive the engine, asking peers for wake-ups would only slow them.
            if std::mem::replace(&mut self.activity, state.activity) == state.activity {
                time = time.min(state.engine.arm());
                let (busy, ended) = (state.engine.progress(), collect(state));
                if busy || !ended.is_null() {
                    return (true, ended);
                }
                descriptors.extend(state.engine.descriptors());
            }
            match (state.sleepers.as_mut()).and_then(|all| all.join(&mut self.wakes, probe)) {
                Some(flag) => descriptors.push(flag),
                None => descriptors.clear(),
            }
            (false, ptr::null_mut())
        });
        if busy {
            (self.turns, self.since, self.wakes) = (0, None, None);
        } else if descriptors.is_empty() {
            std::thread::yield_now();
        } else {
            Poller::default().sleep(descriptors, time);
            rank.with(|state| state.sleepers.as_mut().map(|all| all.leave(probe)));
        }
        (busy, ended)
    }
}
