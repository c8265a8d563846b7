//! Choosing between cached and streaming stores, by timing both.
//!
//! Between cores that share no cache, streaming is several times faster; between those that do, it
//! is half as fast. Ranks can move, and a virtual machine hides where they are, so it is measured
//! again and again.

use std::time::Instant;

use crate::Stores;

/// A shorter copy is not timed, since the clock would be much of the figure.
const SHORTEST: usize = 8 << 10;

/// Streaming is taken up when it wins by the first factor, and kept while it wins by the second.
/// They differ because either way looks slower on lines that were last written the other way.
const TO_START: f32 = 1.3;
const TO_GO_ON: f32 = 3.0;

/// For the same reason, a choice stands for this many timings: a few laps of a ring.
const LEAST_AGE: u8 = 24;

/// The slower way is tried again once the faster one has had this many times its cost.
const PATIENCE: f32 = 32.0;

/// What each way has cost lately, for one reader.
#[derive(Clone, Copy, Debug, Default)]
pub struct Gauge {
    /// Running means of the time for a byte, cached and streaming. Zero until it is measured.
    costs: [f32; 2],
    faster: Stores,
    /// The timings since `faster` changed.
    age: u8,
    /// The costs of the faster way since the slower was tried.
    spent: f32,
}

impl Gauge {
    /// The faster way.
    #[inline]
    pub fn stores(&self) -> Stores {
        self.faster
    }

    /// Has `copy` move `len` bytes, mostly the faster way, and learns from it.
    #[inline]
    pub fn copy(&mut self, len: usize, copy: impl FnOnce(Stores)) {
        match len {
            ..SHORTEST => copy(Stores::Cached),
            _ => self.time(self.next(), len, copy),
        }
    }

    /// Has `copy` move `len` bytes the given way, and learns from it.
    pub fn time(&mut self, stores: Stores, len: usize, copy: impl FnOnce(Stores)) {
        let start = Instant::now();
        copy(stores);
        self.record(
            stores,
            start.elapsed().as_nanos().max(1) as f32 / len as f32,
        );
    }

    fn next(&self) -> Stores {
        let (faster, slower) = match self.stores() {
            Stores::Cached => (Stores::Cached, Stores::Streaming),
            Stores::Streaming => (Stores::Streaming, Stores::Cached),
        };
        match self.spent > PATIENCE * self.costs[slower as usize] {
            true => slower,
            false => faster,
        }
    }

    fn record(&mut self, stores: Stores, cost: f32) {
        let mean = &mut self.costs[stores as usize];
        *mean = match *mean {
            0.0 => cost,
            // A copy that was interrupted says little.
            before => before + (cost.min(3.0 * before) - before) / 4.0,
        };
        self.spent = match stores == self.faster {
            true => self.spent + *mean,
            false => 0.0,
        };
        self.age = self.age.saturating_add(1);
        let [cached, streaming] = self.costs;
        let faster = match self.faster {
            Stores::Cached if cached > TO_START * streaming => Stores::Streaming,
            Stores::Streaming if cached < TO_GO_ON * streaming => Stores::Cached,
            same => same,
        };
        if faster != self.faster && self.age >= LEAST_AGE {
            (self.faster, self.age) = (faster, 0);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Makes so many copies at the given costs, and counts those that streamed.
    fn streamed(gauge: &mut Gauge, copies: usize, costs: [f32; 2]) -> usize {
        let streams = |_: &usize| {
            let stores = gauge.next();
            gauge.record(stores, costs[stores as usize]);
            stores == Stores::Streaming
        };
        (0..copies).filter(streams).count()
    }

    #[test]
    fn it_follows_a_reader_that_moves_away_and_back() {
        let (near, far, mut gauge) = ([1.0, 2.0], [12.0, 2.0], Gauge::default());
        assert!(streamed(&mut gauge, 1000, near) < 20);
        streamed(&mut gauge, 50, far);
        assert!(streamed(&mut gauge, 1000, far) > 980);
        streamed(&mut gauge, 1000, near);
        assert!(streamed(&mut gauge, 1000, near) < 20);
    }

    #[test]
    fn one_interrupted_copy_changes_nothing() {
        let mut gauge = Gauge::default();
        streamed(&mut gauge, 100, [1.0, 2.0]);
        gauge.record(Stores::Cached, 1e6);
        assert_eq!(gauge.stores(), Stores::Cached);
    }
}
