//! Checks of peers that fall silent, close or are gone.

use std::thread;
use std::time::{Duration, Instant};

use super::buffer::{LINE, Pattern, signal};
use super::contact::open_inboxes;
use super::rank::{Post, Rank};
use super::verdict::{Step, Stop, during, ensure, skip_if};
use crate::{Error, Peer, Protection};

/// Short enough for a check to outlast it.
const PEER_TIMEOUT: Duration = Duration::from_secs(1);
const LEN: usize = 4096;

/// Rank 1 makes no call for longer than the peer timeout. Nobody blocks on it or gives it up.
pub fn silent_peer(rank: &mut Rank) -> Step {
    skip_if(rank.size == 1, "it takes two ranks")?;
    rank.config.peer_timeout = PEER_TIMEOUT;
    rank.start()?;
    let (source, target) = (rank.allocate(LEN)?, rank.allocate(LEN + LINE)?);
    source.fill_all(Pattern::Data(1));
    let remote = rank.share(target)?;
    rank.flush_all()?;
    let post = Post::Signal(Some(source.with(0, remote, 0, LEN)), signal(remote, LEN, 1));
    let (op, mut accepted) = (rank.op(None), false);
    if rank.me != 1 {
        accepted = during("put_signal", rank.try_post(op, post))? != crate::Outcome::Retry;
        rank.transport().notify(op.peer);
        rank.linger(PEER_TIMEOUT * 3 / 2)?;
    }
    rank.barrier_unattended()?;
    if !accepted {
        rank.post_as(op, post)?;
    }
    rank.await_word("a signal after the silence", target, LEN, 1)?;
    target.expect(0, LEN, Pattern::Data(1), "bytes behind their signal")
}

/// Everybody closes with operations in flight both ways. No device touches memory afterwards.
pub fn teardown(rank: &mut Rank) -> Step {
    const SLOTS: usize = 64;
    rank.config.peer_timeout = PEER_TIMEOUT;
    rank.start()?;
    let pages = rank.pages(3 * SLOTS * LEN)?;
    let buffer = match rank.register(pages, 0, pages.0.len, Protection::ReadWrite) {
        Err(Stop::Denied(_)) => rank.allocate(pages.0.len)?,
        registered => registered?,
    };
    let remote = match rank.share(buffer) {
        Err(Stop::Denied(why)) => return Err(Stop::Skipped(why)),
        imported => imported?,
    };
    rank.books.expects_loss = true;
    rank.flush_all()?;
    // Later ranks go on for longer, and so aim at ranks that are closing or have closed.
    for slot in (0..SLOTS).cycle().take(SLOTS << (2 * rank.me.min(2))) {
        let put = Post::Put(buffer.with(slot * LEN, remote, (SLOTS + slot) * LEN, LEN));
        let get = Post::Get(buffer.with((2 * SLOTS + slot) * LEN, remote, slot * LEN, LEN));
        for post in [put, get] {
            let op = rank.op(None);
            let _any_answer = rank.try_post(op, post);
        }
        if slot % 16 == 0 {
            rank.progress()?;
        }
    }
    rank.close()?;
    pages.fill_all(Pattern::Guard);
    rank.barrier()?;
    thread::sleep(Duration::from_millis(10));
    pages.expect_all(Pattern::Guard, "memory after its transport was dropped")
}

/// Waits for a peer's end as an idle caller does, with no operation to trip over it.
fn await_gone(rank: &mut Rank, peer: Peer) -> Step {
    let mut checked: Option<Instant> = None;
    rank.wait("PeerGone", |rank| {
        if checked.is_none_or(|at| at.elapsed() >= Duration::from_millis(100)) {
            checked = Some(Instant::now());
            rank.transport().check_peers();
        }
        Ok(rank.books.gone.contains_key(&peer))
    })?;
    let gone = &rank.books.gone;
    let fitting = matches!(gone[&peer], Error::Left | Error::Failed(_));
    ensure!(
        fitting && gone.len() == 1,
        "rank {peer} closed, and the reports were {gone:?}"
    );
    Ok(())
}

/// Rank 0 writes and closes. Its bytes stay, its neighbours hear of it once, operations aimed at
/// it end, and the others carry on.
pub fn peer_left(rank: &mut Rank) -> Step {
    skip_if(rank.size == 1, "it takes two ranks")?;
    rank.config.peer_timeout = PEER_TIMEOUT;
    rank.start()?;
    let (source, target) = (rank.allocate(2 * LEN)?, rank.allocate(2 * LEN)?);
    source.fill_all(Pattern::Data(1));
    let remote = rank.share(target)?;
    let send = |value| {
        Post::Signal(
            Some(source.with(0, remote, 0, LEN)),
            signal(remote, LEN, value),
        )
    };
    rank.post(send(1))?;
    rank.books.expects_loss = true;
    rank.flush_all()?;
    let next = rank.next;
    if rank.me == 0 {
        rank.transport().notify(next);
        rank.close()?;
    } else if next == 0 || rank.previous == 0 {
        await_gone(rank, 0)?;
    }
    if rank.me != 0 {
        ensure!(target.load(LEN) == 1, "a flushed signal is missing");
        target.expect(0, LEN, Pattern::Data(1), "what a peer wrote before it left")?;
    }
    rank.barrier()?;
    if rank.me == 0 {
        return Ok(());
    }
    if next == 0 {
        let transfer = source.with(LEN, remote, 0, LEN);
        for post in [
            send(2),
            Post::Put(transfer),
            Post::Get(transfer),
            Post::Flush,
        ] {
            let op = rank.op_to(0);
            let _any_answer = rank.insist(op, post)?;
            rank.drain()?;
        }
        rank.transport().notify(0);
        rank.forget(remote);
    } else {
        rank.post(send(2))?;
    }
    if rank.previous != 0 {
        rank.await_word("a signal between the remaining ranks", target, LEN, 2)?;
    }
    rank.linger(Duration::from_millis(20))
}

/// Rank 1 connects to rank 0 only after that has written to its inbox, notified and closed.
pub fn late_connect(rank: &mut Rank) -> Step {
    skip_if(rank.size == 1, "it takes two ranks")?;
    skip_if(
        !rank.open_and_reach()?.mapped,
        "only a mapped transport has inboxes",
    )?;
    rank.books.expects_loss = true;
    rank.barrier()?;
    if rank.me == 0 {
        open_inboxes(rank, 1)?.1.fill_all(Pattern::Data(1));
        rank.transport().notify(1);
        rank.close()?;
    }
    rank.barrier_unattended()?;
    if rank.me == 1 {
        let (local, nowhere, _) = open_inboxes(rank, 0)?;
        nowhere.fill_all(Pattern::Guard);
        await_gone(rank, 0)?;
        ensure!(
            rank.books.doorbells.contains(&0),
            "a peer's last doorbell was lost"
        );
        local.expect_all(Pattern::Data(1), "the inbox of a peer that has left")?;
    }
    Ok(())
}
