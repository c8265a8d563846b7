//! Checks of the lengths at which a library or a device may change its way of working, and of
//! transfers that are shorter than a line.

use super::buffer::{LINE, Pattern, signal};
use super::rank::{Post, Rank};
use super::verdict::{Step, ensure};

/// Longer than one command of any device that has a limit below 1 GiB.
const LONG: usize = (17 << 20) + 13;

/// Sends lengths from a byte to a megabyte, each a fifth more than the last, and looks at the bytes
/// the moment that their word changes. Libraries change protocol at lengths that they do not state.
pub fn signalled(rank: &mut Rank) -> Step {
    let longest = rank.start()?.max_transfer.min(1 << 20);
    let next = |&len: &usize| (len < longest).then(|| longest.min(len + len / 5 + 1));
    let mut total = 0;
    let place = |len: usize| {
        let at = total;
        total += LINE + len.next_multiple_of(LINE);
        (at, len)
    };
    let slots: Vec<_> = std::iter::successors(Some(1), next).map(place).collect();
    let (source, target) = (rank.allocate(longest)?, rank.allocate(total)?);
    let remote = rank.share(target)?;
    for (at, len) in slots {
        source.fill_samples(0, len, Pattern::Data(len));
        let transfer = source.with(0, remote, at + LINE, len);
        rank.post(Post::Signal(Some(transfer), signal(remote, at, 1)))?;
        rank.await_word(&format!("the signal of {len} bytes"), target, at, 1)?;
        target.expect_samples(
            at + LINE,
            len,
            Pattern::Data(len),
            "bytes behind their signal",
        )?;
        rank.drain()?;
    }
    Ok(())
}

/// Puts and gets a range that the transport has to cut into several commands.
pub fn long_transfer(rank: &mut Rank) -> Step {
    let len = rank.start()?.max_transfer.min(LONG);
    let (local, shared) = (rank.allocate(len)?, rank.allocate(LINE + len)?);
    let data = |owner: u32| Pattern::Data(owner as usize);
    let remote = rank.share(shared)?;
    local.fill_samples(0, len, data(rank.me));
    let transfer = local.with(0, remote, LINE, len);
    rank.post(Post::Signal(Some(transfer), signal(remote, 0, 1)))?;
    rank.await_word("the signal of a long put", shared, 0, 1)?;
    shared.expect_samples(LINE, len, data(rank.previous), "bytes behind their signal")?;
    rank.flush_all()?;
    local.fill_samples(0, len, Pattern::Guard);
    rank.post(Post::Get(transfer))?;
    rank.drain()?;
    local.expect_samples(0, len, data(rank.me), "a long get")
}

/// A program's buffer may share its first and last lines with variables that the program goes on
/// writing. Neither those writes nor the device's may be lost.
pub fn shared_lines(rank: &mut Rank) -> Step {
    const LEN: usize = 24;
    const GOT: usize = 8;
    const PUT: usize = LINE + 8;
    const SOURCE: usize = 2 * LINE;
    const COUNTERS: [usize; 4] = [GOT - 8, GOT + LEN, PUT - 8, PUT + LEN];
    rank.start()?;
    let lines = rank.allocate(3 * LINE)?;
    lines.fill(SOURCE, LEN, Pattern::Data(0));
    let remote = rank.share(lines)?;
    let mut count = 0;
    for _ in 0..32 {
        lines.fill(GOT, LEN, Pattern::Guard);
        rank.post(Post::Get(lines.with(GOT, remote, SOURCE, LEN)))?;
        rank.post(Post::Put(lines.with(SOURCE, remote, PUT, LEN)))?;
        rank.wait("a get and a put", |rank| {
            for _ in 0..64 {
                let is_kept = COUNTERS.iter().all(|&at| lines.load(at) == count);
                ensure!(
                    is_kept,
                    "a transfer undid a store to other bytes of its line"
                );
                count += 1;
                COUNTERS.iter().for_each(|&at| lines.store(at, count));
            }
            Ok(rank.books.pending.is_empty())
        })?;
        lines.expect(GOT, LEN, Pattern::Data(0), "a get into a line in use")?;
    }
    rank.flush_all()?;
    lines.expect(PUT, LEN, Pattern::Data(0), "a put into a line in use")
}
