//! Times a transport between the last rank and the first, which are the likeliest to be on
//! different hosts. The last rank leads, and the first answers.

use std::time::{Duration, Instant};

use super::buffer::{Buffer, LINE, signal};
use super::rank::{Post, Rank};
use super::verdict::{Step, Stop, ensure, skip_if};
use crate::common::wire::{push_words, words};
use crate::{Op, Remote, Signal};

/// How long each figure is measured for. Longer would give steadier figures and a slower command.
const TIME: Duration = Duration::from_millis(100);

/// The length of a transfer and how many are in flight, which together fill any fabric's pipe.
const BLOCK: usize = 1 << 20;
const WINDOW: usize = 4;

/// How long a wait keeps its core. Less would add a system call to a fabric's round trip, and more
/// would add to the latency of two ranks that share a core.
const SPIN: Duration = Duration::from_micros(10);

/// The word that tells the first rank that nothing more is coming.
const END: u64 = u64::MAX;

/// How fast a transport is by itself, with no matching above it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Speed {
    /// Half of the median round trip of 8 bytes and their signal.
    pub latency: Duration,
    /// Bytes a second, in long puts.
    pub put_bandwidth: u64,
    /// Bytes a second, in long gets.
    pub get_bandwidth: u64,
}

/// One of the two ranks. Its target has a word, a line for short puts, and then a block.
struct End {
    source: Buffer,
    target: Buffer,
    remote: Remote,
    op: Op,
}

/// Drives the transport until something holds. Unlike the checks' waits, it never sleeps.
fn spin(rank: &mut Rank, what: &str, holds: impl Fn(&Rank) -> bool) -> Step {
    let (began, mut polls) = (Instant::now(), 0_u32);
    while !holds(rank) {
        rank.progress()?;
        polls = polls.wrapping_add(1);
        if polls.is_multiple_of(16) && began.elapsed() > SPIN {
            ensure!(
                began.elapsed() < rank.patience,
                "waited {:?} for {what}",
                rank.patience
            );
            std::thread::yield_now();
        }
    }
    Ok(())
}

impl End {
    fn send(&self, rank: &mut Rank, value: u64) -> Step {
        let word = Signal {
            verified: true,
            ..signal(self.remote, 0, value)
        };
        let transfer = self.source.with(0, self.remote, LINE, 8);
        rank.post_as(self.op, Post::Signal(Some(transfer), word))
    }

    fn answer(&self, rank: &mut Rank) -> Step {
        let mut seen = 0;
        while seen != END {
            spin(rank, "a signal", |_| self.target.load(0) != seen)?;
            seen = self.target.load(0);
            self.send(rank, seen)?;
        }
        Ok(())
    }

    fn round_trip(&self, rank: &mut Rank, value: u64) -> Step<Duration> {
        let began = Instant::now();
        self.send(rank, value)?;
        spin(rank, "an answer", |_| self.target.load(0) == value)?;
        Ok(began.elapsed())
    }

    fn latency(&self, rank: &mut Rank) -> Step<Duration> {
        // The first one makes the connection.
        self.round_trip(rank, 1)?;
        let (began, mut times) = (Instant::now(), Vec::new());
        while times.is_empty() || began.elapsed() < TIME {
            times.push(self.round_trip(rank, times.len() as u64 + 2)?);
        }
        times.sort_unstable();
        Ok(times[times.len() / 2] / 2)
    }

    fn bandwidth(&self, rank: &mut Rank, post: Post, len: usize) -> Step<u64> {
        let mut window = || {
            (0..WINDOW).try_for_each(|_| rank.post_as(self.op, post))?;
            rank.post_as(self.op, Post::Flush)?;
            spin(rank, "transfers", |rank| rank.books.pending.is_empty())
        };
        // The first one takes the page faults.
        window()?;
        let (began, mut bytes) = (Instant::now(), 0);
        while bytes == 0 || began.elapsed() < TIME {
            window()?;
            bytes += WINDOW * len;
        }
        Ok((bytes as f64 / began.elapsed().as_secs_f64()) as u64)
    }

    fn lead(&self, rank: &mut Rank, len: usize) -> Step<[u64; 3]> {
        let block = self.source.with(0, self.remote, 2 * LINE, len);
        let figures = [
            self.latency(rank)?.as_nanos() as u64,
            self.bandwidth(rank, Post::Put(block), len)?,
            self.bandwidth(rank, Post::Get(block), len)?,
        ];
        self.round_trip(rank, END).map(|_| figures)
    }
}

pub fn measure(rank: &mut Rank) -> Step<Speed> {
    skip_if(rank.size == 1, "it takes two ranks")?;
    let len = rank.start()?.max_transfer.min(BLOCK);
    let peer = if rank.me == 0 {
        rank.previous
    } else {
        rank.next
    };
    let (source, target) = (rank.allocate(len)?, rank.allocate(2 * LINE + len)?);
    let end = End {
        source,
        target,
        remote: rank.share_with(target, peer)?,
        op: rank.op_to(peer),
    };
    let mut mine = Vec::new();
    if rank.me == 0 {
        end.answer(rank)?;
    } else if rank.next == 0 {
        push_words(&end.lead(rank, len)?, &mut mine);
    }
    let figures = rank.gather(&mine)?.last().and_then(|bytes| words(bytes));
    let [latency, put_bandwidth, get_bandwidth] =
        figures.ok_or_else(|| Stop::Failed("the last rank gave no figures".into()))?;
    Ok(Speed {
        latency: Duration::from_nanos(latency),
        put_bandwidth,
        get_bandwidth,
    })
}
