//! Keeping a crowded core for a moment, when the awaited rank is about to run on another.
//!
//! Ranks that share a core take turns by yielding, and one that yields just before its message
//! comes leaves it waiting for a whole round. So each rank has a hint word: its core, and whether it
//! has been sent something since it last found nothing. Only crowded ranks touch these words.

use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use crate::engine::proto::Parts;

const HAS_MESSAGE: u64 = 1;

/// About what a round of four turns takes, so that keeping the core for longer could gain nothing.
const LONGEST_STAY: Duration = Duration::from_micros(10);

/// Staying in vain delays the others, as when many have messages. Each miss is charged this
/// many hits, and past the tolerance staying is given up for so many waits.
const MISS: u32 = 4;
const TOLERANCE: u32 = 32;
const REST: u32 = 1024;

#[derive(Debug, Default)]
pub(super) struct Turns {
    /// When this turn began to stay.
    since: Option<Instant>,
    misses: u32,
    resting: u32,
}

impl Turns {
    fn begin_wait(&mut self) {
        self.resting = self.resting.saturating_sub(1);
        if self.since.take().is_some() {
            self.misses = self.misses.saturating_sub(1);
        }
    }

    fn stays(&mut self, is_due: bool, now: Instant) -> bool {
        if self.since.is_none() && is_due && self.resting == 0 {
            self.since = Some(now);
        }
        if self
            .since
            .take_if(|since| now - *since >= LONGEST_STAY)
            .is_some()
        {
            self.misses += MISS;
        }
        if self.misses > TOLERANCE {
            (self.misses, self.resting) = (0, REST);
        }
        self.since.is_some()
    }

    /// Whether a wait on a crowded core should poll again instead of yielding.
    pub fn keeps(&mut self, parts: &mut Parts, first: bool, now: Instant) -> bool {
        let peers = &mut parts.peers;
        if first {
            self.begin_wait();
            peers.hint_receivers(HAS_MESSAGE);
        }
        let is_due = self.since.is_some() || {
            let idle_here = u64::from(taglane_sys::process::processor()) << 1;
            if let Some(own) = peers
                .hint(peers.rank())
                .filter(|own| own.load(Relaxed) != idle_here)
            {
                own.store(idle_here, Relaxed);
            }
            // On its first turn a rank would mostly see the flag that its own last send set.
            let oldest = parts.matcher.posted().iter().next().filter(|_| !first);
            let awaited = oldest.map(|(_, &id)| parts.requests[id].peer());
            let awaited = awaited.filter(|&peer| peers.find(peer).is_some());
            let hint = awaited.and_then(|peer| Some(peers.hint(peer)?.load(Relaxed)));
            hint.is_some_and(|hint| hint & HAS_MESSAGE != 0 && hint != idle_here | HAS_MESSAGE)
        };
        self.stays(is_due, now)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// One wait whose peer is due. Says whether it stayed.
    fn wait(turns: &mut Turns, is_answered: bool) -> bool {
        let now = Instant::now();
        turns.begin_wait();
        let stayed = turns.stays(true, now);
        if stayed && !is_answered {
            assert!(!turns.stays(true, now + LONGEST_STAY));
        }
        stayed
    }

    #[test]
    fn staying_goes_on_while_it_pays_and_is_rare_when_it_does_not() {
        let mut turns = Turns::default();
        assert!((0..10_000).all(|n| wait(&mut turns, n % 10 != 0)));
        let stayed = (0..10_000).filter(|_| wait(&mut turns, false)).count();
        assert!((20..200).contains(&stayed), "{stayed}");
    }
}
