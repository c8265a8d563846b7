//! Checks of a device's atomics.

use std::ptr::NonNull;

use super::buffer::{Buffer, Pattern};
use super::rank::{Post, Rank};
use super::transfers::{rails, unless_denied};
use super::verdict::{Step, ensure, skip_if};
use crate::{Atomic, AtomicOp, Atomics, Error, Op, Peer, Protection, Remote, Width};

/// How many additions each rank makes to a contended counter.
const ADDITIONS: usize = 100;

/// How many where each is a loop of compare-and-swap, and so takes several round trips.
const SWAPS: usize = 5;

/// What a 32-bit integer shares its word with.
const NEIGHBOUR: u64 = 0x5a5a_5a5a;

/// One atomic, on a word of its own.
#[derive(Clone, Copy)]
struct Case {
    atomic: Atomic,
    before: u64,
}

impl Case {
    /// Every operation on values that show a carry, a sign and a comparison that only just fails.
    /// Their words start at `first`.
    fn all(offered: Atomics, remote: Remote, first: usize) -> Vec<Self> {
        let mut cases = Vec::new();
        for width in Width::ALL {
            let (ones, sign) = (width.mask(), width.mask() ^ width.mask() >> 1);
            let values = [
                (ones, 3, ones),
                (6, sign | 3, sign | 6),
                (sign - 1, 12, 0),
                (5, 9, 5),
            ];
            for op in AtomicOp::ALL
                .into_iter()
                .filter(|&op| offered.has(width, op))
            {
                for (before, operand, compare) in values {
                    // The 32-bit integers take the two halves of their words in turn.
                    let offset = first + 8 * cases.len() + cases.len() % 2 * (8 - width.bytes());
                    let atomic = Atomic {
                        remote,
                        offset,
                        width,
                        op,
                        operand,
                        compare,
                    };
                    cases.push(Self { atomic, before });
                }
            }
        }
        cases
    }

    /// The whole word when the integer has this value.
    fn word(&self, value: u64) -> u64 {
        match (self.atomic.width, self.atomic.offset % 8) {
            (Width::Bits64, _) => value,
            (Width::Bits32, 0) => NEIGHBOUR << 32 | value,
            (Width::Bits32, _) => value << 32 | NEIGHBOUR,
        }
    }

    fn at(&self) -> usize {
        self.atomic.offset & !7
    }
}

/// Room for the words of every case.
const CASES_BYTES: usize = 8 * 4 * 2 * AtomicOp::ALL.len();

fn post(atomic: Atomic, results: Buffer, index: usize) -> Post {
    Post::Atomic(atomic, NonNull::from(results.word(8 * index)).cast())
}

/// Connects to a rank, which may be this one, unless the device has no atomics.
fn connect(rank: &mut Rank, peer: Peer) -> Step<Atomics> {
    let offered = rank.transport().capabilities().atomics;
    skip_if(offered == Atomics::NONE, "the device has no atomics")?;
    rank.reach(peer)?;
    rank.connect(peer).map(|()| offered)
}

/// Runs every case on the next rank's memory, and on this rank's own.
fn run_cases(rank: &mut Rank, memory: Buffer) -> Step {
    let offered = connect(rank, rank.me)?;
    for (target, first) in [(rank.next, 0), (rank.me, CASES_BYTES)] {
        let cases = Case::all(offered, rank.share_with(memory, target)?, first);
        let results = rank.pages(CASES_BYTES)?;
        results.fill_all(Pattern::Guard);
        (cases.iter()).for_each(|case| memory.store(case.at(), case.word(case.before)));
        rank.barrier()?;
        for (index, case) in cases.iter().enumerate() {
            let op = rank.op_to(target);
            rank.post_as(op, post(case.atomic, results, index))?;
        }
        rank.drain()?;
        rank.barrier()?;
        for (index, case @ Case { atomic, before }) in cases.iter().enumerate() {
            let found = (results.load(8 * index), memory.load(case.at()));
            let wanted = (*before, case.word(atomic.result(*before)));
            ensure!(
                found == wanted,
                "{atomic:x?} gave and left {found:x?}, not {wanted:x?}"
            );
        }
    }
    Ok(())
}

/// Every atomic gives the old value and leaves the right one, and a bad one is refused.
pub fn allocated(rank: &mut Rank) -> Step {
    let offered = rank.start()?.atomics;
    let (memory, results) = (rank.allocate(2 * CASES_BYTES)?, rank.pages(8)?);
    let remote = rank.share(memory)?;
    for case in Case::all(Atomics::matching(|_, _| true), remote, 0) {
        let Atomic { width, op, .. } = case.atomic;
        let misplaced = [2, remote.len, usize::MAX - 7].map(|offset| Atomic {
            offset,
            ..case.atomic
        });
        let missing = Some(case.atomic).filter(|_| !offered.has(width, op));
        for atomic in misplaced.into_iter().chain(missing) {
            let op = rank.op(None);
            let answer = rank.try_post(op, post(atomic, results, 0));
            ensure!(
                matches!(answer, Err(Error::Invalid(_))),
                "{atomic:?} got {answer:?}"
            );
        }
    }
    run_cases(rank, memory)
}

pub fn registered(rank: &mut Rank) -> Step {
    unless_denied(rank, |rank, _| {
        let pages = rank.pages(8 + 2 * CASES_BYTES)?;
        let memory = rank.register(pages, 8, 2 * CASES_BYTES, Protection::ReadWrite)?;
        run_cases(rank, memory)
    })
}

/// All ranks, the owner among them, raise one counter of each width. No two see the same value,
/// whichever rails they name.
pub fn contended(rank: &mut Rank) -> Step {
    let rails = rails(&rank.start()?);
    let (offered, counters) = (connect(rank, 0)?, rank.allocate(16)?);
    let (remote, results) = (rank.share_with(counters, 0)?, rank.pages(8 * ADDITIONS)?);
    for (width, offset) in Width::ALL.into_iter().zip([0, 8]) {
        let add = Atomic {
            remote,
            offset,
            width,
            op: AtomicOp::Add,
            operand: 1,
            compare: 0,
        };
        let count = if offered.has(width, add.op) {
            for (index, &rail) in (0..ADDITIONS).zip(rails.iter().cycle()) {
                let op = Op {
                    rail,
                    ..rank.op_to(0)
                };
                rank.post_as(op, post(add, results, index))?;
            }
            rank.drain()?;
            ADDITIONS
        } else if offered.has(width, AtomicOp::CompareSwap) {
            count_by_swapping(rank, add, results)?;
            SWAPS
        } else {
            continue;
        };
        let own = (0..count).flat_map(|index| results.load(8 * index).to_le_bytes());
        let all = rank.gather(&own.collect::<Vec<_>>())?.concat();
        let mut seen: Vec<_> = all
            .as_chunks()
            .0
            .iter()
            .copied()
            .map(u64::from_le_bytes)
            .collect();
        seen.sort_unstable();
        let wrong = (0..).zip(seen).find(|(wanted, found)| wanted != found);
        ensure!(
            wrong.is_none(),
            "a counter of {width:?} skipped or repeated: {wrong:?}"
        );
    }
    Ok(())
}

fn count_by_swapping(rank: &mut Rank, mut swap: Atomic, results: Buffer) -> Step {
    let mut index = 0;
    swap.op = AtomicOp::CompareSwap;
    rank.repeat("a counter's turn", |rank| {
        swap.operand = swap.compare + 1;
        let op = rank.op_to(0);
        rank.post_as(op, post(swap, results, index))?;
        rank.drain()?;
        let found = results.load(8 * index);
        let has_won = found == swap.compare;
        (swap.compare, index) = (found + u64::from(has_won), index + usize::from(has_won));
        Ok(index == SWAPS)
    })
}
