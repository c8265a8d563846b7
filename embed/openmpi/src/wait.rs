//! One turn of a blocking call. Between turns the adapter checks its condition and lets the rest
//! of Open MPI progress.
#![allow(unsafe_code)]

use std::mem::MaybeUninit;
use std::ptr;

use taglane::raw::{Context, Idle, Interest, ThreadWait};

use crate::operation::{Operation, collect, source};
use crate::rank::{Rank, State};
use crate::tags;

/// A turn ends after this many empty polls, about a microsecond. `opal_progress` costs about ten.
const POLLS_PER_TURN: u32 = 256;

/// `struct tl_pattern`: the message that a probe looks for.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Pattern {
    pub from: i32,
    pub tag: i32,
    pub context: u16,
}

/// `struct tl_wait`. The adapter clears `started`, and sets `alert` and `brief` before each turn.
#[repr(C)]
pub struct Wait {
    started: bool,
    /// Another component needs polling, so the turn must be short and must not sleep.
    alert: bool,
    /// The wait is for another component's request, so the turn must be short.
    brief: bool,
    /// The other components are due: the last turn found nothing, or many have been taken.
    quiet: bool,
    /// The call is a probe, and has set `pattern`.
    probing: bool,
    /// The next turn may sleep, so the adapter must ask for a wake-up.
    about_to_sleep: bool,
    turns: u8,
    pattern: MaybeUninit<Pattern>,
    memory: MaybeUninit<Memory>,
}

const _: () = assert!(size_of::<Wait>() <= 192 && align_of::<Wait>() <= 8);

struct Memory {
    /// Open MPI's other components move only when they are polled, so it only ever naps.
    wait: ThreadWait,
    /// The engine's activity when this waiter last looked.
    activity: u64,
}

impl Wait {
    /// Polls until something happens or some time has passed. Gives the operations that ended.
    #[inline(always)]
    pub fn turn(&mut self, rank: &Rank) -> *mut Operation {
        if !std::mem::replace(&mut self.started, true) {
            (self.about_to_sleep, self.turns) = (false, 0);
            let (wait, activity) = (ThreadWait::new(Idle::napping()), 0);
            self.memory.write(Memory { wait, activity });
        }
        // SAFETY: it was written when `started` was set.
        let memory = unsafe { self.memory.assume_init_mut() };
        let (busy, ended) = match rank.threaded || self.alert {
            true => self.locked_turn(rank),
            false => {
                let polls = if self.brief { 1 } else { POLLS_PER_TURN };
                rank.with(|state| (memory.spin(state, polls), collect(state)))
            }
        };
        self.turns = self.turns.wrapping_add(1);
        self.quiet = !busy && ended.is_null() || self.turns == 0;
        ended
    }

    /// A short turn that pauses without the engine, which other threads may then use.
    #[inline(never)]
    fn locked_turn(&mut self, rank: &Rank) -> (bool, *mut Operation) {
        // SAFETY: `turn` has written the memory, and the adapter sets the pattern with `probing`.
        let (memory, probe) = unsafe {
            let probe = self.probing.then(|| self.pattern.assume_init());
            (self.memory.assume_init_mut(), probe)
        };
        let interest = probe.and_then(|Pattern { from, tag, context }| {
            let tag = tags::select(tag).ok()?;
            Some(Interest::Probe(Context::new(context), source(from), tag))
        });
        let look = |state: &mut State| {
            let (ended, now) = (collect(state), state.engine.activity());
            let busy = std::mem::replace(&mut memory.activity, now) != now;
            // Another thread may have polled the message in since the adapter last looked.
            let is_answered = interest.is_some_and(|probe| state.engine.satisfies(probe));
            self.quiet = !busy;
            (is_answered || !ended.is_null()).then_some(ended)
        };
        (memory.wait.may_sleep, memory.wait.is_brief) = (!self.alert, self.alert || self.brief);
        let interest = interest.unwrap_or(Interest::Completions);
        let ended = rank.state.turn(&mut memory.wait, interest, look);
        self.about_to_sleep = memory.wait.is_about_to_sleep();
        // The adapter asks for its wake-up in the others' turn, so one must come before any sleep.
        self.quiet |= self.about_to_sleep;
        (!self.quiet, ended.unwrap_or(ptr::null_mut()))
    }
}

impl Memory {
    #[inline(always)]
    fn spin(&mut self, State { engine, .. }: &mut State, polls: u32) -> bool {
        let idle = &mut self.wait.idle;
        if std::mem::replace(&mut self.activity, engine.activity()) != engine.activity() {
            idle.reset();
        }
        for _ in 0..polls {
            // A start or a cancel may have ended other requests, and a pause may too.
            if engine.advance() || engine.has_completion() {
                idle.reset();
                return true;
            }
            engine.pause(idle);
            if idle.is_yielding() {
                break;
            }
        }
        false
    }
}
