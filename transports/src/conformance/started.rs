//! The check that what a rank has started goes on while it computes.

use std::time::Instant;

use super::buffer::{Buffer, LINE, Pattern, signal};
use super::rank::{Post, Rank};
use super::verdict::{Step, Stop, skip_if};
use crate::{Remote, Signal};

/// How many short signals are posted in a row. A transport may send the first few at once and hold
/// back the rest.
const BURST: usize = 8;

/// How often a burst is tried. A queue that happens to be full may rightly hold up one attempt,
/// but a transport that waits for its sender holds up all of them.
const ATTEMPTS: u32 = 20;

/// The longest put that is tried. A longer one may not fit in a socket.
const LONGEST: usize = 128 << 10;

/// So many puts of one length, each after a line that holds its word.
#[derive(Clone, Copy)]
struct Burst {
    count: usize,
    len: usize,
    round: u64,
}

impl Burst {
    fn words(self) -> impl Iterator<Item = usize> {
        (0..self.count).map(move |index| index * (LINE + self.len.next_multiple_of(LINE)))
    }

    fn pattern(self) -> Pattern {
        Pattern::Data(self.round as usize)
    }

    fn post(self, rank: &mut Rank, source: Buffer, remote: Remote) -> Step {
        source.fill_samples(0, self.len, self.pattern());
        self.words().try_for_each(|at| {
            let transfer = (self.len > 0).then(|| source.with(0, remote, at + LINE, self.len));
            let word = Signal {
                verified: true,
                ..signal(remote, at, self.round)
            };
            rank.post(Post::Signal(transfer, word))
        })
    }

    fn has_landed(self, target: Buffer) -> bool {
        self.words().all(|at| target.load(at) == self.round)
    }

    /// Sends it from rank 0 to rank 1, and says whether it landed before rank 0 called again.
    fn attempt(self, rank: &mut Rank, [source, target]: [Buffer; 2], remote: Remote) -> Step<bool> {
        let (began, limit) = (Instant::now(), rank.patience / (4 * ATTEMPTS));
        let answers = match rank.me {
            0 => {
                self.post(rank, source, remote)?;
                rank.gather_unattended()?
            }
            1 => {
                rank.wait("signals", |_| {
                    Ok(self.has_landed(target) || began.elapsed() > limit)
                })?;
                let answers = rank.gather(&[self.has_landed(target).into()])?;
                rank.wait("signals whose sender makes calls", |_| {
                    Ok(self.has_landed(target))
                })?;
                for at in self.words() {
                    let what = "bytes behind their signal";
                    target.expect_samples(at + LINE, self.len, self.pattern(), what)?;
                }
                answers
            }
            _ => rank.gather(&[])?,
        };
        rank.flush_all()?;
        Ok(answers[1] == [1])
    }
}

/// A `put_signal` that has been accepted lands although its sender makes no more calls.
pub fn signals_need_no_later_call(rank: &mut Rank) -> Step {
    skip_if(rank.size == 1, "it takes two ranks")?;
    let limits = rank.start()?;
    let longest = limits
        .unattended_limit
        .min(limits.max_transfer)
        .min(LONGEST);
    skip_if(
        longest == 0,
        "as it is set up, a signal may wait for its sender's next call",
    )?;
    let (source, target) = (rank.allocate(LONGEST)?, rank.allocate(LINE + LONGEST)?);
    let remote = rank.share(target)?;
    // Making the connection may take calls at both ends.
    rank.post(Post::Signal(None, signal(remote, 0, u64::MAX)))?;
    rank.flush_all()?;
    let mut rounds = 1..;
    'bursts: for (count, len) in [
        (BURST, 0),
        (BURST, 8),
        (BURST, longest.min(1000)),
        (1, longest),
    ] {
        for round in rounds.by_ref().take(ATTEMPTS as usize) {
            if (Burst { count, len, round }).attempt(rank, [source, target], remote)? {
                continue 'bursts;
            }
        }
        return Err(Stop::Failed(format!(
            "{count} signalled puts of {len} bytes waited for their sender's next call"
        )));
    }
    Ok(())
}
