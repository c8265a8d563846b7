//! How a case is timed, and how its payloads are stamped and checked.
//!
//! The sender stamps one word in every cache line and the receiver checks them all, so that no
//! case is timed on data that never left a cache or never arrived.

use std::time::Instant;

use taglane::Communicator;

pub type Result<T> = std::result::Result<T, Box<dyn std::error::Error>>;

/// A figure is the median of this many rounds, or of as many as fit in a second.
const ROUNDS: usize = 9;
const WORDS_PER_LINE: usize = 8;
const PAGE: usize = 4096;

/// The ranks that run a case.
pub struct Stage<'a> {
    pub world: &'a Communicator,
    pub rank: u32,
    /// The other rank of a pair.
    pub peer: u32,
}

impl<'a> Stage<'a> {
    pub fn new(world: &'a Communicator) -> Self {
        let rank = world.rank();
        Self {
            world,
            rank,
            peer: rank ^ 1,
        }
    }

    /// Runs `round` once to warm up, then times it. It gives how many operations it did, and the
    /// result is the nanoseconds for one.
    pub fn measure(&self, mut round: impl FnMut() -> Result<usize>) -> Result<f64> {
        round()?;
        let (mut times, mut spent) = (Vec::with_capacity(ROUNDS), [0.0]);
        while times.len() < ROUNDS && spent[0] < 1.0 {
            self.world.barrier()?;
            let start = Instant::now();
            let operations = round()?;
            let elapsed = start.elapsed().as_secs_f64();
            times.push(elapsed * 1e9 / operations as f64);
            spent[0] += elapsed;
            match self.rank {
                0 => {
                    (1..self.world.size()).try_for_each(|rank| self.world.send(&spent, rank, 0))?
                }
                _ => _ = self.world.recv(&mut spent, 0, 0)?,
            }
        }
        times.sort_by(f64::total_cmp);
        Ok(times[times.len() / 2])
    }
}

/// Words that start on a page and have been touched. They last until the process ends, so that a
/// persistent request can own a part of them.
pub fn pages(bytes: usize) -> &'static mut [u64] {
    let words = vec![u64::MAX; (bytes + PAGE) / 8].leak();
    let start = words.as_ptr().align_offset(PAGE);
    &mut words[start..start + bytes / 8]
}

#[inline]
pub fn stamp(words: &mut [u64], value: u64) {
    let (lines, rest) = words.as_chunks_mut::<WORDS_PER_LINE>();
    lines.iter_mut().for_each(|line| line[0] = value);
    if let Some(word) = rest.first_mut() {
        *word = value;
    }
}

#[inline]
pub fn check(words: &[u64], value: u64) -> Result<()> {
    let (lines, rest) = words.as_chunks::<WORDS_PER_LINE>();
    let last = rest.first().map_or(0, |word| word ^ value);
    match lines
        .iter()
        .fold(last, |wrong, line| wrong | line[0] ^ value)
    {
        0 => Ok(()),
        _ => Err(wrong_payload(words.len() * 8)),
    }
}

#[cold]
fn wrong_payload(bytes: usize) -> Box<dyn std::error::Error> {
    format!("wrong payload in a {bytes}-byte message").into()
}

#[test]
fn one_wrong_line_is_found() {
    let words = pages(4096);
    stamp(words, 7);
    assert!(check(words, 7).is_ok());
    assert!(check(&words[..1], 6).is_err());
    words[504] = 6;
    assert!(check(words, 7).is_err());
}
