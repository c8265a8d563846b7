//! Checks that bad input is refused, and that the transport works afterwards.

use super::buffer::{LINE, Pattern, signal};
use super::rank::{Post, Rank};
use super::verdict::{Step, ensure};
use crate::Error;

/// Bytes that are not `good`, nor the name of anything else: a small change to a real address or
/// key could lead a device to a stranger's.
fn junk(good: &[u8]) -> Vec<Vec<u8>> {
    let mut random = fastrand::Rng::with_seed(1);
    let len = good.len();
    let cut = [0, 1, len / 2, len.saturating_sub(1)]
        .into_iter()
        .filter(|&cut| cut < len);
    let mut all: Vec<_> = cut.map(|cut| good[..cut].to_vec()).collect();
    for len in [3, len, len + 1, 5000] {
        all.extend([vec![0; len], vec![0xff; len]]);
        all.extend((0..8).map(|_| (0..len).map(|_| random.u8(..)).collect()));
    }
    all.retain(|bytes| bytes != good);
    all
}

fn still_works(rank: &mut Rank) -> Step {
    let word = rank.allocate(LINE)?;
    let remote = rank.share(word)?;
    rank.post(Post::Signal(None, signal(remote, 0, 1)))?;
    rank.await_word("a signal after bad input", word, 0, 1)
}

pub fn addresses(rank: &mut Rank) -> Step {
    rank.open()?;
    let (next, previous) = (rank.next, rank.previous);
    for bytes in junk(&rank.addresses[next as usize]) {
        let answer = rank.transport().reach(next, &bytes);
        let refused = matches!(answer, Err(Error::Invalid(_) | Error::Unreachable(_)));
        ensure!(
            refused,
            "a junk address of {} bytes gave {answer:?}",
            bytes.len()
        );
    }
    for peer in [next, previous] {
        rank.reach(peer)?;
        rank.connect(peer)?;
    }
    still_works(rank)
}

pub fn keys(rank: &mut Rank) -> Step {
    rank.start()?;
    let buffer = rank.allocate(LINE)?;
    let key = rank.export(buffer)?;
    let next = rank.next;
    for bytes in junk(&rank.gather(&key)?[next as usize]) {
        let answer = rank.transport().import(next, &bytes);
        let refused = matches!(answer, Err(Error::Invalid(_)));
        ensure!(
            refused,
            "a junk key of {} bytes gave {answer:?}",
            bytes.len()
        );
    }
    still_works(rank)
}

pub fn ranges(rank: &mut Rank) -> Step {
    // Not a whole page, so that the device's own protection does not do the transport's work.
    const LEN: usize = 1000;
    rank.start()?;
    let (local, shared) = (rank.allocate(LEN)?, rank.allocate(LEN)?);
    local.fill_all(Pattern::Data(1));
    shared.fill_all(Pattern::Guard);
    let remote = rank.share(shared)?;
    let mut posts = Vec::new();
    for (offset, len) in [
        (0, LEN + 1),
        (LEN, 1),
        (LEN - 7, 8),
        (usize::MAX, 1),
        (usize::MAX - 3, 8),
    ] {
        for transfer in [
            local.with(offset, remote, 0, len),
            local.with(0, remote, offset, len),
        ] {
            let signalled = Post::Signal(Some(transfer), signal(remote, 512, 1));
            posts.extend([Post::Put(transfer), Post::Get(transfer), signalled]);
        }
    }
    for offset in [4, 513, LEN, usize::MAX - 7] {
        for transfer in [None, Some(local.with(0, remote, 256, 8))] {
            posts.push(Post::Signal(transfer, signal(remote, offset, 1)));
        }
    }
    for post in posts {
        let op = rank.op(None);
        let answer = rank.insist(op, post)?;
        ensure!(
            matches!(answer, Err(Error::Invalid(_))),
            "{post:?} gave {answer:?}"
        );
    }
    rank.flush_all()?;
    local.expect_all(Pattern::Data(1), "the target of a refused get")?;
    shared.expect_all(Pattern::Guard, "the target of a refused put")?;
    still_works(rank)
}
