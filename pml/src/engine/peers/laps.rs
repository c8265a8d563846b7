//! Whether a pair goes round its ring often enough to be worth a larger one.

use std::time::Duration;

/// A pair is busy if it has gone round its ring this often between two ticks. Fewer would give a
/// large ring to each partner of an occasional all-to-all.
const BUSY_LAPS: u8 = 8;

/// A ring of this size or more takes room in the caches from the program's own data. So it grows only
/// while its laps are also fast, when copying is a good part of what the rank does.
const SIZABLE: usize = 128 << 10;

/// Laps are fast at half a gigabyte a second, where copying takes a few percent of a core.
const NANOSECONDS_PER_BYTE: u64 = 2;

/// A packet costs a cache miss, which takes about as long as copying this much.
const PACKET_BYTES: u64 = 1 << 10;

/// The laps since the last tick or switch.
#[derive(Debug, Default)]
pub(super) struct Laps {
    count: u8,
    /// The time and the writer's position at the first, in a sizable ring.
    first: (Duration, u32),
}

impl Laps {
    /// Counts a lap of a ring with `data` bytes. Says whether the pair is busy.
    pub fn count(&mut self, data: usize, position: u32, now: impl FnOnce() -> Duration) -> bool {
        self.count = self.count.saturating_add(1);
        match self.count {
            _ if data < SIZABLE => {}
            1 => self.first = (now(), position),
            BUSY_LAPS => {
                // A lap ends when the window is full, which is three quarters of the ring.
                let packets = u64::from(position.wrapping_sub(self.first.1));
                let bytes =
                    u64::from(BUSY_LAPS - 1) * (data as u64 / 4 * 3) + packets * PACKET_BYTES;
                if now() > self.first.0 + Duration::from_nanos(bytes * NANOSECONDS_PER_BYTE) {
                    self.count = 0;
                }
            }
            _ => {}
        }
        self.count >= BUSY_LAPS
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The first of 20 laps after which a pair is busy, if each has so many packets and microseconds.
    fn busy_after(data: usize, packets: u32, micros: u32) -> Option<u32> {
        let (mut laps, time) = (Laps::default(), Duration::from_micros(micros.into()));
        (1..=20).find(|&lap| laps.count(data, lap * packets, || time * lap))
    }

    #[test]
    fn a_sizable_ring_grows_only_for_many_bytes_or_packets_a_second() {
        assert_eq!(busy_after(SIZABLE / 2, 16, 5000), Some(8));
        assert_eq!(busy_after(SIZABLE, 16, 1000), None);
        assert_eq!(busy_after(SIZABLE, 16, 100), Some(8));
        assert_eq!(busy_after(SIZABLE, 1000, 1000), Some(8));
    }
}
