//! Checks of what is promised about order: signals, completions and flushes.

use super::buffer::{LINE, Pattern, signal};
use super::rank::{Post, Rank};
use super::transfers::rails;
use super::verdict::{Step, during, ensure, skip_if};
use crate::{Op, Outcome, Signal, Token};

/// A value with no zero byte, so that a word which appears in parts shows.
fn value(index: usize) -> u64 {
    0x0101_0101_0101_0101 | (index as u64).wrapping_mul(0x9e37_79b9_7f4a_7c15)
}

#[derive(Clone, Copy, PartialEq)]
pub enum Form {
    Separate,
    Trailing,
    Alone,
}

/// Sends rounds of signals on every rail into the same slots, and looks at each slot's bytes the
/// moment that its word changes.
pub fn never_torn(rank: &mut Rank, form: Form) -> Step {
    const LENS: [usize; 11] = [1, 8, 24, 56, 57, 120, 248, 1000, 4088, 20_000, 70_001];
    let limits = rank.start()?;
    let rails = rails(&limits);
    let padding = match form {
        Form::Trailing => limits.line_size - 8,
        _ => 0,
    };
    let mut total = 0;
    let lens = LENS.iter().cycle().take(rails.len().max(3 * LENS.len()));
    // Each slot is the offset and length of its bytes. They end 8 bytes before a line does.
    let slots: Vec<_> = lens
        .map(|&len| {
            let len = if form == Form::Alone {
                0
            } else {
                (len + padding).min(limits.max_transfer)
            };
            total += (len + 8).next_multiple_of(LINE);
            (total - 8 - len, len)
        })
        .collect();
    let (source, bytes) = (rank.allocate(total)?, rank.allocate(total)?);
    let words = if form == Form::Trailing {
        bytes
    } else {
        rank.allocate(total)?
    };
    let (remote_bytes, remote_words) = match (rank.share(bytes)?, form) {
        (remote, Form::Trailing) => (remote, remote),
        (remote, _) => (remote, rank.share(words)?),
    };
    for round in 0..6 {
        let serial = |index: usize| round * slots.len() + index;
        let mut unseen: Vec<_> = (0..slots.len()).collect();
        let mut look = || {
            for at in (0..unseen.len()).rev() {
                let index = unseen[at];
                let (offset, len) = slots[index];
                let old = if round == 0 {
                    0
                } else {
                    value(serial(index) - slots.len())
                };
                let word = words.load(offset + len);
                if word != old {
                    ensure!(
                        word == value(serial(index)),
                        "a signal word was torn: {word:#x}"
                    );
                    bytes.expect(
                        offset,
                        len - padding,
                        Pattern::Data(serial(index)),
                        "bytes behind their signal",
                    )?;
                    unseen.swap_remove(at);
                }
            }
            Ok(unseen.is_empty())
        };
        for (index, &(offset, len)) in slots.iter().enumerate() {
            let word = signal(remote_words, offset + len, value(serial(index)));
            source.fill(offset, len, Pattern::Data(serial(index)));
            if form == Form::Trailing {
                source.store(word.offset, word.value);
            }
            let transfer = (len > 0).then(|| source.with(offset, remote_bytes, offset, len));
            let post = Post::Signal(
                transfer,
                Signal {
                    trailing: form == Form::Trailing,
                    ..word
                },
            );
            let op = rank.op(rails[(index + round) % rails.len()]);
            rank.wait("room in the queue", |rank| {
                look()?;
                Ok(during("put_signal", rank.try_post(op, post))? != Outcome::Retry)
            })?;
        }
        rank.wait("signals", |_| look())?;
        rank.drain()?;
        rank.barrier()?;
    }
    Ok(())
}

/// Once a `put_signal` is complete, its word lands although its sender makes no more calls.
pub fn unattended(rank: &mut Rank) -> Step {
    skip_if(rank.size == 1, "it takes two ranks")?;
    let largest = rank.start()?.max_transfer.min(1 << 18);
    let (source, target) = (rank.allocate(largest)?, rank.allocate(LINE + largest)?);
    let remote = rank.share(target)?;
    for (round, len) in (1..).zip([0, 8, 4000, largest]) {
        if rank.me == 0 {
            source.fill(0, len, Pattern::Data(len));
            let transfer = (len > 0).then(|| source.with(0, remote, LINE, len));
            rank.post(Post::Signal(transfer, signal(remote, 0, round)))?;
            rank.drain()?;
            rank.barrier_unattended()?;
            continue;
        }
        if rank.me == 1 {
            rank.await_word("the word of a completed put_signal", target, 0, round)?;
            target.expect(LINE, len, Pattern::Data(len), "bytes behind their signal")?;
        }
        rank.barrier()?;
    }
    Ok(())
}

/// A source is overwritten the moment that its operation completes.
pub fn source_reuse(rank: &mut Rank) -> Step {
    let limits = rank.start()?;
    let lens = [
        1,
        limits.inline_size,
        limits.inline_size + 1,
        700,
        4096,
        70_000,
    ];
    let lens = lens.map(|len| len.clamp(1, limits.max_transfer.min(70_000)));
    let stride = 70_000_usize.next_multiple_of(LINE) + LINE;
    let (source, target) = (
        rank.allocate(stride)?,
        rank.allocate(2 * lens.len() * stride)?,
    );
    let remote = rank.share(target)?;
    let cases = || lens.iter().flat_map(|&len| [len, len]).enumerate();
    for (index, len) in cases() {
        source.fill(0, len, Pattern::Data(index));
        let transfer = source.with(0, remote, index * stride + LINE, len);
        rank.post(match index % 2 {
            0 => Post::Put(transfer),
            _ => Post::Signal(Some(transfer), signal(remote, index * stride, 1)),
        })?;
        rank.drain()?;
        source.fill(0, len, Pattern::Guard);
    }
    rank.flush_all()?;
    cases().try_for_each(|(index, len)| {
        target.expect(
            index * stride + LINE,
            len,
            Pattern::Data(index),
            "a source read after completion",
        )
    })
}

/// Posts far more than any queue holds. What was accepted lands and completes once, whatever its
/// token, and what got `Retry` does neither.
pub fn flood(rank: &mut Rank) -> Step {
    const POSTS: usize = 6000;
    const TOKENS: [Token; 4] = [0, 1, Token::MAX, 1 << 63];
    let rails = rails(&rank.start()?);
    let (local, shared) = (rank.allocate(POSTS * LINE)?, rank.allocate(POSTS * LINE)?);
    let len = |index: usize| 1 + index % 200;
    for index in 0..POSTS {
        let source = if index % 3 == 2 { shared } else { local };
        source.fill(index * LINE, len(index), Pattern::Data(index));
    }
    let remote = rank.share(shared)?;
    let mut accepted = vec![0; POSTS];
    for (index, accepted) in accepted.iter_mut().enumerate() {
        let transfer = local.with(index * LINE, remote, index * LINE, len(index));
        let post = match index % 3 {
            0 => Post::Put(transfer),
            1 => Post::Signal(
                Some(transfer),
                signal(remote, (index + 1) * LINE - 8, value(index)),
            ),
            _ => Post::Get(transfer),
        };
        let mut op = rank.op(rails[index % rails.len()]);
        op.token = TOKENS.get(index % 7).copied().unwrap_or(op.token);
        *accepted = u8::from(during("a post", rank.try_post(op, post))? != Outcome::Retry);
        if *accepted == 0 && index % 5 != 0 {
            rank.post_as(op, post)?;
            *accepted = 1;
        }
    }
    rank.flush_all()?;
    let arrived = rank.gather(&accepted)?.swap_remove(rank.previous as usize);
    for index in 0..POSTS {
        let (target, done) = if index % 3 == 2 {
            (local, &accepted)
        } else {
            (shared, &arrived)
        };
        let (pattern, word, what) = match done[index] {
            0 => (Pattern::Zero, 0, "the target of a refused post"),
            _ => (
                Pattern::Data(index),
                value(index),
                "the target of an accepted post",
            ),
        };
        target.expect(index * LINE, len(index), pattern, what)?;
        let found = shared.load((index + 1) * LINE - 8);
        ensure!(
            index % 3 != 1 || found == word,
            "{what} has the signal {found:#x}"
        );
    }
    Ok(())
}

/// A signal sent after a flush finds every earlier put there, although puts kept coming.
pub fn flush(rank: &mut Rank) -> Step {
    const PUTS: usize = 48;
    const LEN: usize = 4096;
    let rails = rails(&rank.start()?);
    let (source, target) = (rank.allocate(PUTS * LEN)?, rank.allocate(PUTS * LEN)?);
    let (steady, words) = (rank.allocate(LINE)?, rank.allocate((PUTS + 2) * LINE)?);
    let (remote, remote_words) = (rank.share(target)?, rank.share(words)?);
    for round in 1..=4 {
        source.fill_all(Pattern::Data(round));
        for index in 0..PUTS {
            let op = rank.op(rails[index % rails.len()]);
            let transfer = source.with(index * LEN, remote, index * LEN, LEN);
            let word = signal(remote_words, (index + 2) * LINE, round as u64);
            let post = if index % 2 == 0 {
                Post::Put(transfer)
            } else {
                Post::Signal(Some(transfer), word)
            };
            rank.post_as(op, post)?;
        }
        let flush = rank.op(None);
        rank.post_as(flush, Post::Flush)?;
        let later = Op { token: 0, ..flush };
        rank.wait("a flush among later puts", |rank| {
            if rank
                .books
                .pending
                .get(&later.token)
                .is_none_or(|&count| count < 16)
            {
                let put = Post::Put(steady.with(0, remote_words, LINE, 64));
                let _or_retry = during("put", rank.try_post(later, put))?;
            }
            Ok(!rank.books.pending.contains_key(&flush.token))
        })?;
        rank.post(Post::Signal(None, signal(remote_words, 0, round as u64)))?;
        rank.await_word("the signal after a flush", words, 0, round as u64)?;
        let signalled = (1..PUTS)
            .step_by(2)
            .all(|index| words.load((index + 2) * LINE) == round as u64);
        ensure!(
            signalled,
            "a flush completed before an earlier signal had landed"
        );
        target.expect_all(Pattern::Data(round), "puts before a flush")?;
        rank.drain()?;
        rank.barrier()?;
    }
    rank.flush_all()
}
