//! The threads that sleep under `MPI_THREAD_MULTIPLE`, and how another thread wakes them.
//!
//! The engine's descriptors tell a sleeper only of what peers do. This adds one for what other
//! threads do. All of it is used under the rank's lock.

use std::io;
use std::os::fd::{AsRawFd, RawFd};

use taglane::raw::{Context, Engine};
use taglane_sys::event::Flag;

use crate::tags;

/// `struct tl_pattern`: the message that a blocking probe waits for.
#[derive(Clone, Copy, PartialEq)]
#[repr(C)]
pub struct Pattern {
    from: i32,
    tag: i32,
    context: u16,
}

impl Pattern {
    /// Whether the probe would end now, with a message or an error.
    fn is_answered(&self, engine: &mut Engine) -> bool {
        // Only the wildcard is negative, since a probe of `MPI_PROC_NULL` never waits.
        let (context, from) = (Context::new(self.context), u32::try_from(self.from).ok());
        let tag = tags::select(self.tag);
        !tag.is_ok_and(|tag| matches!(engine.peek(context, from, tag), Ok(None)))
    }
}

pub struct Sleepers {
    flag: Flag,
    /// The flag is raised. The last sleeper to leave clears it, so that none can miss it.
    signalled: bool,
    /// One entry for each sleeping thread: its pattern, if it is in a probe.
    asleep: Vec<Option<Pattern>>,
    /// Counts the calls of `wake`, for a thread that has checked its condition but is not yet
    /// among the sleepers.
    wakes: u64,
}

impl Sleepers {
    pub fn new() -> io::Result<Self> {
        Ok(Self {
            flag: Flag::new()?,
            signalled: false,
            asleep: Vec::new(),
            wakes: 0,
        })
    }

    /// Adds the calling thread, and gives the descriptor that wakes it. It refuses if there has
    /// been a wake-up since the call that set `seen`, and so always the first time. The thread
    /// must then check its condition before it asks again.
    pub fn join(&mut self, seen: &mut Option<u64>, probe: Option<Pattern>) -> Option<RawFd> {
        if seen.replace(self.wakes) != Some(self.wakes) || self.signalled {
            return None;
        }
        self.asleep.push(probe);
        Some(self.flag.as_raw_fd())
    }

    pub fn leave(&mut self, probe: Option<Pattern>) {
        if let Some(index) = self.asleep.iter().position(|entry| *entry == probe) {
            self.asleep.swap_remove(index);
        }
        if self.asleep.is_empty() && std::mem::take(&mut self.signalled) {
            self.flag.clear();
        }
    }

    pub fn wake(&mut self) {
        self.wakes += 1;
        if !self.asleep.is_empty() && !std::mem::replace(&mut self.signalled, true) {
            self.flag.raise();
        }
    }

    /// Wakes the sleepers if a call has left work in the engine that no descriptor announces: a
    /// message to this rank, an ended request, or the answer to a probe.
    #[inline]
    pub fn wake_if_needed(&mut self, engine: &mut Engine) {
        if !self.asleep.is_empty()
            && (engine.expects_from_itself()
                || engine.has_completion()
                || self.asleep.iter().flatten().any(|p| p.is_answered(engine)))
        {
            self.wake();
        }
    }
}
