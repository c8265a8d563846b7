//! From runs to their [`Outline`], and back in another process.

use std::mem::offset_of;

use super::{Runs, Shape};
use crate::Outline;

const STRIDED: u64 = 0;
const NESTED: u64 = 1;
const LISTED: u64 = 2;

// The other process reads a list as pairs of words.
const _: () = assert!(size_of::<(usize, usize)>() == 16 && offset_of!((usize, usize), 0) == 0);

impl Runs {
    /// Their outline from `base`. It holds for as long as they live.
    pub(super) fn outline_from(&self, base: usize) -> Outline {
        let (kind, [start, block, step], list) = match self.shape {
            Shape::Strided {
                start,
                block,
                stride,
            } => (STRIDED, [start, block, stride], &[][..]),
            Shape::Nested {
                start,
                block,
                ref dimensions,
            } => (NESTED, [start, block, 0], &dimensions[..]),
            Shape::Listed { ref ends, period } => {
                (LISTED, [0, self.len / self.count(), period], &ends[..])
            }
        };
        let (at, entries) = (list.as_ptr().expose_provenance(), list.len());
        let words = [base, kind as usize, start, block, step, at, entries];
        Outline::from_words(words.map(|word| word as u64))
    }

    /// Runs that begin with the owner's first `len` packed bytes, given a copy of the
    /// [list](Outline::list). `None` if the two describe no such runs, or memory is short.
    pub fn from_outline(outline: &Outline, list: &[[usize; 2]], len: usize) -> Option<Self> {
        let [start, block, step] =
            [outline.start, outline.block, outline.step].map(|word| word as usize);
        let runs = match outline.kind {
            STRIDED => Runs::strided(start, len.div_ceil(block.max(1)), block, step)?,
            NESTED => Runs::nested(start, block, list.iter().map(|&[n, stride]| (n, stride)))?,
            LISTED => {
                let (mut lap, mut ends) = (0, Vec::new());
                ends.try_reserve_exact(list.len()).ok()?;
                let listed = Runs::listed_in(
                    ends,
                    list.iter().map_while(|&[end, packed_end]| {
                        let run =
                            packed_end.checked_sub(std::mem::replace(&mut lap, packed_end))?;
                        Some((end.checked_sub(run)?, run))
                    }),
                )?;
                let is_whole = lap != 0 && listed.len() == lap;
                is_whole.then(|| listed.repeated(len.div_ceil(lap), step))??
            }
            _ => return None,
        };
        (runs.len() >= len).then_some(runs)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn offsets(runs: &Runs, len: usize) -> Vec<usize> {
        let mut all = Vec::new();
        runs.visit(0, len, |start, run| {
            all.extend(start..start + run);
            true
        });
        all
    }

    fn list_of(runs: &Runs) -> Vec<[usize; 2]> {
        let list = match &runs.shape {
            Shape::Strided { .. } => &[][..],
            Shape::Nested { dimensions, .. } => dimensions,
            Shape::Listed { ends, .. } => ends,
        };
        list.iter().map(|&pair| pair.into()).collect()
    }

    #[test]
    fn any_first_bytes_of_a_layout_are_found_from_its_outline() {
        let scattered = (0..100).map(|n| (n * 37 % 100 * 4, 1 + n % 2));
        for runs in [
            Runs::strided(2, 30, 3, 10),
            Runs::nested(1, 2, [(3, 4), (5, 20), (4, 200)].into_iter()),
            Runs::listed(scattered).and_then(|lap| lap.repeated(3, 1000)),
        ] {
            let runs = runs.unwrap();
            let outline = Outline::from_words(runs.outline_from(8).words());
            for len in 1..=runs.len() {
                let list = &list_of(&runs)[..outline.list(len).1];
                let found = Runs::from_outline(&outline, list, len).unwrap();
                assert_eq!(offsets(&found, len), offsets(&runs, len));
            }
        }
    }

    #[test]
    fn words_that_describe_no_runs_are_refused() {
        let runs = |kind, block, step, list: &[[usize; 2]]| {
            Runs::from_outline(
                &Outline::from_words([0, kind, 0, block, step, 0, 0]),
                list,
                100,
            )
        };
        assert!(runs(STRIDED, 1, 2, &[]).is_some());
        assert!(runs(3, 1, 2, &[]).is_none());
        assert!(runs(STRIDED, 0, 2, &[]).is_none());
        assert!(runs(STRIDED, 1, u64::MAX, &[]).is_none());
        assert!(runs(NESTED, 1, 0, &[[3, 2], [3, 9]]).is_none());
        assert!(runs(LISTED, 0, 9, &[]).is_none());
        assert!(runs(LISTED, 0, 9, &[[4, 2], [8, 1]]).is_none());
        assert!(runs(LISTED, 0, 9, &[[4, 2], [1, 6]]).is_none());
    }
}
