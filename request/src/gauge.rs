//! Choosing between cached and streaming stores, by timing both.
//!
//! Between cores that share no cache, streaming is several times faster; between those that do, it
//! is half as fast. Ranks can move, and a virtual machine hides where they are, so it is measured
//! again and again.

use std::time::Instant;

use crate::Stores;

/// A shorter copy is not timed, since the clock would be much of the figure.
const SHORTEST: usize = 8 << 10;

/// Streaming must win by this factor. Its reader then waits for memory, and so does the next cached
/// copy, which looks up to three times slower than it would be if they all were cached.
const MARGIN: u64 = 4;

/// The slower way is tried again once the faster one has had this many times its cost.
const PATIENCE: u64 = 32;

/// What each way has cost lately, for one reader.
#[derive(Clone, Copy, Debug, Default)]
pub struct Gauge {
    /// Nanoseconds for a MiB, cached and streaming. Zero until it is measured.
    costs: [u64; 2],
    /// The costs of the faster way since the slower was tried.
    spent: u64,
}

impl Gauge {
    /// The faster way.
    #[inline]
    pub fn stores(&self) -> Stores {
        let [cached, streaming] = self.costs;
        match streaming != 0 && MARGIN * streaming < cached {
            true => Stores::Streaming,
            false => Stores::Cached,
        }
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
            (start.elapsed().as_nanos() as u64).saturating_mul(1 << 20) / len as u64,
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

    fn record(&mut self, stores: Stores, cost: u64) {
        let cost = cost.clamp(1, u32::MAX.into());
        self.spent = match stores == self.stores() {
            true => self.spent + cost,
            false => 0,
        };
        // A copy may be interrupted, but never hurried: so a cost falls at once and rises by steps.
        let known = &mut self.costs[stores as usize];
        *known = match *known {
            0 => cost,
            before => cost.min(before + before / 2 + 1),
        };
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Makes so many copies at the given costs, and counts those that streamed.
    fn streamed(gauge: &mut Gauge, copies: usize, costs: [u64; 2]) -> usize {
        let streams = |_: &usize| {
            let stores = gauge.next();
            gauge.record(stores, costs[stores as usize]);
            stores == Stores::Streaming
        };
        (0..copies).filter(streams).count()
    }

    #[test]
    fn it_follows_a_reader_that_moves_away_and_back() {
        let (near, far, mut gauge) = ([100, 200], [1500, 200], Gauge::default());
        assert!(streamed(&mut gauge, 1000, near) < 20);
        assert!(streamed(&mut gauge, 1000, far) > 980);
        streamed(&mut gauge, 300, near);
        assert!(streamed(&mut gauge, 1000, near) < 20);
    }

    #[test]
    fn one_interrupted_copy_changes_nothing() {
        let mut gauge = Gauge::default();
        streamed(&mut gauge, 10, [100, 200]);
        gauge.record(Stores::Cached, 1_000_000);
        assert_eq!(gauge.stores(), Stores::Cached);
    }
}
