//! The threads that sleep on a shared engine, and what each waits for.
//!
//! One of them, the leader, sleeps on the engine's descriptors and so hears from peers. The others
//! sleep on a condition variable each, so that a completion wakes only the thread that wants it.

use std::sync::{Arc, Condvar, Mutex, PoisonError};
use std::time::Duration;

use taglane_request::Id;
use taglane_sys::event::Flag;
use taglane_tag::{Context, Tag};

/// What a sleeping thread must be woken for when another thread brings it about.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Interest {
    /// Any poll that finds something.
    Anything,
    /// An entry in the completion queue.
    Completions,
    /// The end of a request.
    Request(Id),
    /// An answer to a probe with this source and tag.
    Probe(Context, Option<u32>, Option<Tag>),
    /// The same, and the message is not just on its way into this rank's memory.
    Whole(Context, Option<u32>, Option<Tag>),
    /// More peers than this being gone.
    Departure(usize),
}

/// Ends one sleep of a follower, also if that has yet to begin.
#[derive(Debug, Default)]
pub struct Wakeup(Mutex<bool>, Condvar);

impl Wakeup {
    pub fn sleep(&self, time: Duration) {
        let is_woken = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        drop(self.1.wait_timeout_while(is_woken, time, |woken| !*woken));
    }

    fn wake(&self) {
        *self.0.lock().unwrap_or_else(PoisonError::into_inner) = true;
        self.1.notify_one();
    }
}

#[derive(Debug, Default)]
pub struct Sleepers {
    /// Ends the leader's sleep. Without it no thread may sleep.
    pub flag: Option<Flag>,
    pub leader: Option<Interest>,
    /// The leader relies on wake-ups from peers, and does not just nap.
    pub is_leader_armed: bool,
    /// The flag is raised, and the leader will clear it.
    raised: bool,
    /// Oldest first. One that has been woken is no longer here.
    pub followers: Vec<(Interest, Arc<Wakeup>)>,
    /// The probes of futures, each with the cookie to queue when it is answered.
    pub probes: Vec<(Interest, u64)>,
    /// Counts the wake-ups of all, for a thread that has checked its condition outside the lock.
    pub wakes: u64,
}

impl Sleepers {
    #[inline(always)]
    pub fn is_empty(&self) -> bool {
        self.leader.is_none() && self.followers.is_empty() && self.probes.is_empty()
    }

    pub fn wake_leader(&mut self) {
        if self.leader.is_some() && !std::mem::replace(&mut self.raised, true) {
            self.flag.as_ref().inspect(|flag| flag.raise());
        }
    }

    pub fn wake_where(&mut self, mut is_due: impl FnMut(Interest) -> bool) {
        if self.leader.is_some_and(&mut is_due) {
            self.wake_leader();
        }
        let due = self.followers.extract_if(.., |entry| is_due(entry.0));
        due.for_each(|(_, follower)| follower.wake());
    }

    /// Ends the sleep of a follower, or with `None` of the leader. The thread may never come back
    /// to wait, so if that leaves no leader, the oldest follower is woken to become one.
    pub fn leave(&mut self, follower: Option<&Arc<Wakeup>>) {
        match follower {
            Some(own) => self.followers.retain(|entry| !Arc::ptr_eq(&entry.1, own)),
            None => self.leader = None,
        }
        if self.leader.is_none() {
            let raised = std::mem::take(&mut self.raised);
            self.flag.iter().filter(|_| raised).for_each(Flag::clear);
            let oldest = self.followers.drain(..self.followers.len().min(1));
            oldest.for_each(|(_, follower)| follower.wake());
        }
    }
}
