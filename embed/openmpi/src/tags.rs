//! Open MPI's 32-bit tags in the engine's 24 bits.
//!
//! Users' tags are kept. Open MPI's own are negative, and each of its ranges gets a part of the
//! negative half to itself. By magnitude:
//!
//! ```text
//! Open MPI                                                   engine
//! 2 .. 2^16           fixed tags, the first rolling ones     the same
//! 2^16 .. NEIGHBOR    rolling, for nonblocking collectives   2^16 + (0 .. 2^22), wrapping
//! NEIGHBOR + 0..2048  neighbour collectives, UCC             the next 2048
//! beyond              HCOLL's rolling tags                   the rest, wrapping
//! ```
//!
//! Two rolling tags meet only if one collective is still open four million collectives later on
//! the same communicator.

use taglane::RangeError;
use taglane::raw::Tag;

/// `MPI_ANY_TAG`.
pub const ANY_TAG: i32 = -1;

const KEPT: u32 = 1 << 16;
const ROLLING_ROOM: u32 = 1 << 22;
/// `-MCA_COLL_BASE_TAG_NEIGHBOR_BASE`. The adapter checks it against the header.
const NEIGHBOR: u32 = (1 << 30) - 1;
const NEIGHBOR_ROOM: u32 = 2048;
const REST: u32 = KEPT + ROLLING_ROOM + NEIGHBOR_ROOM;

/// The engine's tag for one of Open MPI's.
#[inline(always)]
pub fn fold(tag: i32) -> Result<Tag, RangeError> {
    if tag >= 0 {
        return Tag::new(tag);
    }
    let magnitude = tag.unsigned_abs();
    let folded = match magnitude.checked_sub(NEIGHBOR) {
        None if magnitude < KEPT => magnitude,
        None => KEPT + (magnitude - KEPT) % ROLLING_ROOM,
        Some(past) if past < NEIGHBOR_ROOM => KEPT + ROLLING_ROOM + past,
        Some(past) => REST + past % ((1 << 23) - REST),
    };
    Tag::runtime(-(folded as i32))
}

/// As [`fold`], for a receive. `None` is the wildcard.
#[inline(always)]
pub fn select(tag: i32) -> Result<Option<Tag>, RangeError> {
    match tag {
        ANY_TAG => Ok(None),
        _ => fold(tag).map(Some),
    }
}

#[cfg(test)]
mod tests {
    use std::collections::HashSet;

    use super::*;

    const NEIGHBOR_BASE: i32 = -(NEIGHBOR as i32);

    fn folded(tags: impl Iterator<Item = i32>) -> HashSet<i32> {
        tags.map(|tag| fold(tag).unwrap().get()).collect()
    }

    #[test]
    fn users_tags_are_kept_or_refused() {
        assert_eq!(fold(8_388_607).unwrap().get(), 8_388_607);
        assert_eq!(fold(8_388_608), Err(RangeError::Tag(8_388_608)));
        assert_eq!(select(ANY_TAG), Ok(None));
    }

    #[test]
    fn the_ranges_stay_negative_and_apart() {
        let fixed = folded((-26..=-2).chain(-31_080..=-31_078));
        let neighbor = folded(NEIGHBOR_BASE - 1025..=NEIGHBOR_BASE);
        assert_eq!((fixed.len(), neighbor.len()), (28, 1026));
        let rolling = folded((NEIGHBOR_BASE + 1..-31_080).step_by(4099));
        let hcoll = folded((i32::MIN..NEIGHBOR_BASE - 1025).step_by(4099));
        let ranges = [fixed, neighbor, rolling, hcoll];
        for (index, range) in ranges.iter().enumerate() {
            assert!(range.iter().all(|&tag| tag < ANY_TAG));
            assert!(ranges[..index].iter().all(|other| other.is_disjoint(range)));
        }
    }

    #[test]
    fn nearby_rolling_tags_differ_across_every_wrap() {
        for middle in [1 << 16, (1 << 16) + (1 << 22), 1 << 23, 1 << 24] {
            assert_eq!(folded(-middle - 5000..-middle + 5000).len(), 10_000);
        }
    }
}
