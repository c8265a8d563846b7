//! Whether the kernel's copy of a long message is faster than the ring's two.
//!
//! That can be so when the receiver is sending too, and so makes two copies itself. It depends on the
//! processor and the kernel, so a receiver times both ways now and then.

use std::collections::HashMap;
use std::ops::Range;
use std::time::Duration;

use taglane_transports::Peer;

/// Which of a period's messages are timed. The first two take the page faults, and the kernel's
/// first two reads of a page cost twice what later ones do.
const RING_TRIALS: Range<u16> = 2..4;
const PULL_TRIALS: Range<u16> = 4..7;

/// The slower way has cost up to 2.5 times the faster, so the trials add about a hundredth at worst.
const PERIOD: u16 = 400;

/// A pull is chosen while it costs less than this many copies out of the ring. The copy into the
/// ring makes two, but a pull also takes the sender's buffer from its cache, which no timing shows.
const BREAK_EVEN: f32 = 1.8;

/// Messages that cost about the same for each byte.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct Class {
    peer: Peer,
    magnitude: u32,
}

impl Class {
    pub fn new(peer: Peer, len: usize) -> Self {
        let magnitude = len.ilog2() / 2;
        Self { peer, magnitude }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Way {
    Ring,
    Pull,
}

/// The copies of one message that is timed.
#[derive(Clone, Copy, Debug)]
pub(super) struct Trial {
    class: Class,
    pub way: Way,
    bytes: usize,
    time: Duration,
}

impl Trial {
    pub fn count(&mut self, bytes: usize, time: Duration) {
        (self.bytes, self.time) = (self.bytes + bytes, self.time + time);
    }
}

#[derive(Default)]
struct Record {
    /// Where in the period the next message is.
    turn: u16,
    /// The time for a byte in the last two trials of each way, or zero. The lower counts, since a
    /// trial may be interrupted, and the first finds the caches as the other way left them.
    costs: [[f32; 2]; 2],
}

impl Record {
    fn faster(&self) -> Way {
        let [ring, pull] = self.costs.map(|[older, newer]| older.min(newer));
        match pull > 0.0 && pull < BREAK_EVEN * ring {
            true => Way::Pull,
            false => Way::Ring,
        }
    }
}

/// What each way has cost lately.
#[derive(Default)]
pub(super) struct Pulls(HashMap<Class, Record>);

impl Pulls {
    /// The way for the next message, and its trial if it is to be timed. The ring's two copies run
    /// side by side unless this rank `is_sending` too.
    pub fn choose(&mut self, class: Class, is_sending: bool) -> (Way, Option<Trial>) {
        // The record is made in any case, so that a warm loop never allocates.
        let record = self.0.entry(class).or_default();
        if !is_sending {
            return (Way::Ring, None);
        }
        let turn = record.turn;
        record.turn = (turn + 1) % PERIOD;
        let way = match turn {
            _ if RING_TRIALS.contains(&turn) => Way::Ring,
            _ if PULL_TRIALS.contains(&turn) => Way::Pull,
            _ => return (record.faster(), None),
        };
        let trial = Trial {
            class,
            way,
            bytes: 0,
            time: Duration::ZERO,
        };
        (way, Some(trial))
    }

    /// Learns from a trial, unless its whole message went the other way.
    pub fn learn(&mut self, trial: Trial) {
        if let Some(record) = self.0.get_mut(&trial.class).filter(|_| trial.bytes != 0) {
            let costs = &mut record.costs[trial.way as usize];
            *costs = [costs[1], trial.time.as_nanos() as f32 / trial.bytes as f32];
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Moves a period's messages at so many microseconds each way, and counts those pulled.
    fn pulled(pulls: &mut Pulls, class: Class, mut costs: impl FnMut() -> [u64; 2]) -> usize {
        let is_pulled = |_: &u16| {
            let (way, trial) = pulls.choose(class, true);
            if let Some(mut trial) = trial {
                trial.count(1 << 20, Duration::from_micros(costs()[way as usize]));
                pulls.learn(trial);
            }
            way == Way::Pull
        };
        (0..PERIOD).filter(is_pulled).count()
    }

    #[test]
    fn each_class_follows_its_own_costs() {
        let [first, second] = [1, 2].map(|peer| Class::new(peer, 1 << 20));
        let mut pulls = Pulls::default();
        assert_eq!(pulled(&mut pulls, first, || [30, 90]), 3);
        assert!(pulled(&mut pulls, second, || [60, 80]) > 390);
        assert_eq!(pulled(&mut pulls, first, || [30, 90]), 3);
        assert!(pulled(&mut pulls, first, || [60, 80]) > 390);
        assert!(pulled(&mut pulls, second, || [30, 90]) < 6);
        assert_eq!(pulls.choose(first, false).0, Way::Ring);
    }

    #[test]
    fn one_interrupted_trial_changes_nothing() {
        let mut costs = [[9000, 90]].into_iter();
        let (class, costs) = (Class::new(1, 1), || costs.next().unwrap_or([30, 90]));
        assert_eq!(pulled(&mut Pulls::default(), class, costs), 3);
    }
}
