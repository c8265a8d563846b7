//! What a rank keeps mapped of its peers' heaps, so that a buffer's next message costs no call.
//!
//! A file never shrinks, and an offset always means the same memory, so no entry can become wrong.

use std::fs::File;
use std::ops::Range;
use std::sync::Arc;
use std::time::{Duration, Instant};

use taglane_sys::memory::{Mapping, check_room_for_mapping};

use super::os;
use super::views::View;
use crate::{Error, Peer, Result};

/// A heap is mapped in aligned multiples of this, so that one mapping serves many buffers.
const GRAIN: u64 = 32 << 20;

/// What is kept of all peers together: four grains for each rank of a large host. The page tables
/// of so many bytes take at most 32 MiB.
const MOST_MAPPINGS: usize = 512;
const MOST_BYTES: u64 = MOST_MAPPINGS as u64 * GRAIN;

/// After the system has refused a mapping, none is tried for this long. Finding out that there is
/// no room costs far more than a message through the ring.
const PAUSE: Duration = Duration::from_secs(1);

struct Kept {
    peer: Peer,
    /// Its range of the peer's file.
    range: Range<u64>,
    mapping: Arc<Mapping>,
}

impl Kept {
    fn view(&self, buffer: &Range<u64>) -> View {
        let offset = buffer.start - self.range.start;
        View::at(Arc::clone(&self.mapping), offset as usize)
    }
}

fn holds(outer: &Range<u64>, inner: &Range<u64>) -> bool {
    outer.start <= inner.start && inner.end <= outer.end
}

#[derive(Default)]
pub struct PeerHeaps {
    /// The most recently used is last.
    kept: Vec<Kept>,
    refused: Option<(Instant, Error)>,
}

impl PeerHeaps {
    /// A buffer that is mapped already, or `None` if it is worth calling [`map`](Self::map).
    pub fn find(&mut self, peer: Peer, buffer: &Range<u64>) -> Result<Option<View>> {
        let fits = |kept: &Kept| kept.peer == peer && holds(&kept.range, buffer);
        if let Some(index) = self.kept.iter().rposition(fits) {
            self.kept[index..].rotate_left(1);
            return Ok(self.kept.last().map(|kept| kept.view(buffer)));
        }
        self.refused.take_if(|(at, _)| at.elapsed() >= PAUSE);
        (self.refused.as_ref()).map_or(Ok(None), |(_, error)| Err(error.clone()))
    }

    /// Maps a buffer, which a key has named, and what lies around it.
    #[cold]
    pub fn map(&mut self, peer: Peer, buffer: &Range<u64>, file: &File) -> Result<View> {
        let metadata = file.metadata();
        let size =
            (metadata.map_err(|e| os::failure("examine its memory", &e, Error::Failed))?).len();
        if buffer.end > size {
            return Err(Error::Invalid(format!(
                "the key names bytes {buffer:?} of a file of {size} bytes"
            )));
        }
        let range = buffer.start / GRAIN * GRAIN..buffer.end.next_multiple_of(GRAIN).min(size);
        let len = range.end - range.start;
        self.make_way(peer, &range);
        let mapping = check_room_for_mapping()
            .and_then(|()| Mapping::shared(file, range.start, len as usize, false))
            .map_err(os::exhausted("map", len))
            .inspect_err(|error| self.refused = Some((Instant::now(), error.clone())))?;
        let kept = Kept {
            peer,
            range,
            mapping: Arc::new(mapping),
        };
        let view = kept.view(buffer);
        self.kept.push(kept);
        Ok(view)
    }

    /// Drops the mappings of a guest that has left.
    pub fn forget(&mut self, peer: Peer) {
        self.kept.retain(|kept| kept.peer != peer);
    }

    /// Drops what a new range covers, and then the least recently used until that fits.
    fn make_way(&mut self, peer: Peer, new: &Range<u64>) {
        (self.kept).retain(|kept| kept.peer != peer || !holds(new, &kept.range));
        let mut bytes = new.end - new.start;
        let staying = (self.kept.iter().rev().take(MOST_MAPPINGS - 1)).take_while(|kept| {
            bytes += kept.range.end - kept.range.start;
            bytes <= MOST_BYTES
        });
        let leaving = self.kept.len() - staying.count();
        self.kept.drain(..leaving);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_mappings_of_any_number_of_peers_stay_within_their_bounds() {
        let (file, mut heaps) = (
            taglane_sys::file::in_memory().unwrap(),
            PeerHeaps::default(),
        );
        file.set_len(4 * MOST_BYTES).unwrap();
        for len in [1, 5 * GRAIN] {
            for step in 0..1500 {
                let (peer, buffer) = (step as Peer % 127, step * GRAIN..step * GRAIN + len);
                heaps.map(peer, &buffer, &file).unwrap();
                assert!(heaps.find(peer, &buffer).unwrap().is_some());
                assert!(heaps.find(0, &(0..1)).unwrap().is_some(), "it is in use");
                let lens = heaps.kept.iter().map(|it| it.range.end - it.range.start);
                assert!(lens.len() <= MOST_MAPPINGS && lens.sum::<u64>() <= MOST_BYTES);
            }
        }
        assert!(heaps.find(1, &(GRAIN..GRAIN + 1)).unwrap().is_none());
        let outside = heaps.map(1, &(0..4 * MOST_BYTES + 1), &file);
        assert!(matches!(outside, Err(Error::Invalid(_))));
    }
}
