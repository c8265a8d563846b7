//! Checks of how ranks find and wake each other.
#![allow(unsafe_code)]

use std::os::fd::RawFd;
use std::sync::atomic::Ordering;
use std::thread;
use std::time::{Duration, Instant};

use super::buffer::{Buffer, LINE, Pattern, signal};
use super::rank::{Post, Rank};
use super::verdict::{Step, Stop, during, ensure, skip_if};
use crate::{Peer, Readiness, Remote};

pub fn capabilities(rank: &mut Rank) -> Step {
    let limits = rank.open_and_reach()?;
    ensure!(
        limits.max_transfer >= 4096,
        "max_transfer is under 4 KiB: {limits:?}"
    );
    ensure!(
        limits.inline_size <= limits.max_transfer,
        "inline_size is too large: {limits:?}"
    );
    ensure!(
        [64, 128, 256].contains(&limits.line_size),
        "line_size is not allowed: {limits:?}"
    );
    ensure!(limits.rails >= 1, "there is no rail: {limits:?}");
    let (name, text) = (rank.transport().name(), rank.transport().describe());
    ensure!(
        !name.is_empty() && text.lines().count() == 1,
        "{name:?} is described as {text:?}"
    );
    let fixed = (
        limits,
        rank.transport().descriptor(),
        rank.transport().activity(),
    );
    for peer in rank.peers() {
        rank.reach(peer)?;
        rank.connect(peer)?;
        rank.reach(peer)?;
        let inboxes = during("inboxes", rank.transport().inboxes(peer))?;
        ensure!(
            inboxes.is_some() == limits.mapped,
            "inboxes disagrees with {limits:?}"
        );
    }
    rank.flush_all()?;
    rank.transport().check_peers();
    let transport = rank.transport();
    let now = (
        transport.capabilities(),
        transport.descriptor(),
        transport.activity(),
    );
    ensure!(now == fixed, "{fixed:?} changed to {now:?}");
    Ok(())
}

/// Everybody greets rank 0, which has connected to nobody. It answers through the key in the note.
pub fn greetings(rank: &mut Rank) -> Step {
    skip_if(
        rank.open_and_reach()?.mapped,
        "a mapped transport has no greetings",
    )?;
    let buffer = rank.allocate(LINE)?;
    let note = [vec![rank.me as u8; 32], rank.export(buffer)?].concat();
    let notes = rank.gather(&note)?;
    let greet = |rank: &mut Rank, peer| {
        rank.connect(peer)?;
        let mut copy = note.clone();
        during("greet", rank.transport().greet(peer, &copy))?;
        std::hint::black_box(&mut copy).fill(0);
        Ok(())
    };
    let hear = |rank: &mut Rank, peer: Peer| {
        rank.wait("a greeting", |rank| {
            Ok(rank.books.greetings.contains_key(&peer))
        })?;
        let heard = &rank.books.greetings[&peer];
        ensure!(
            *heard == notes[peer as usize],
            "the greeting of rank {peer} became {heard:?}"
        );
        Ok(())
    };
    if rank.me != 0 {
        greet(rank, 0)?;
        hear(rank, 0)?;
        return rank.await_word("an answer through the key", buffer, 0, 7);
    }
    (1..rank.size).try_for_each(|peer| hear(rank, peer))?;
    for peer in 1..rank.size {
        greet(rank, peer)?;
        let remote = rank.import(peer, &notes[peer as usize][32..])?;
        let op = rank.op_to(peer);
        rank.post_as(op, Post::Signal(None, signal(remote, 0, 7)))?;
    }
    Ok(())
}

/// Connects, and gives the local inbox and the mapping of the remote one.
pub fn open_inboxes(rank: &mut Rank, peer: Peer) -> Step<(Buffer, Buffer, Remote)> {
    rank.connect(peer)?;
    let inboxes = during("inboxes", rank.transport().inboxes(peer))?;
    let Some((local, remote, Some(mapping))) = inboxes.map(|(l, r)| (l, r, Buffer::mapping(r)))
    else {
        return Err(Stop::Failed(
            "a mapped transport gave no mapped inbox".into(),
        ));
    };
    let len = rank.config.inbox_bytes;
    ensure!(
        local.len == len && remote.len == len,
        "inboxes are not {len} bytes: {inboxes:?}"
    );
    Ok((Buffer(local), mapping, remote))
}

/// Everybody writes to rank 0 before it has made any call, and then it answers by puts.
pub fn inboxes(rank: &mut Rank) -> Step {
    skip_if(!rank.open()?.mapped, "only a mapped transport has inboxes")?;
    let mut mine = None;
    if rank.me != 0 || rank.size == 1 {
        rank.reach(0)?;
        let (local, remote, _) = open_inboxes(rank, 0)?;
        local.expect_all(Pattern::Zero, "a new local inbox")?;
        remote.expect_all(Pattern::Zero, "a new remote inbox")?;
        remote.fill_all(Pattern::Data(rank.me as usize));
        mine = Some(local);
    }
    rank.barrier_unattended()?;
    if rank.me == 0 {
        let source = rank.allocate(LINE)?;
        source.fill_all(Pattern::Data(99));
        for peer in rank.peers() {
            rank.reach(peer)?;
            let (local, _, remote) = open_inboxes(rank, peer)?;
            local.expect_all(
                Pattern::Data(peer as usize),
                "an inbox written before connect",
            )?;
            let op = rank.op_to(peer);
            let transfer = source.with(0, remote, 8, 40);
            rank.post_as(op, Post::Signal(Some(transfer), signal(remote, 0, 7)))?;
        }
    }
    let Some(local) = mine else { return Ok(()) };
    rank.await_word("a signal in the inbox", local, 0, 7)?;
    local.expect(8, 40, Pattern::Data(99), "a put to an inbox")
}

/// Waits for a doorbell as a polling loop does: it calls `progress` only when there is activity.
fn hear_doorbell(rank: &mut Rank, peer: Peer) -> Step {
    let activity = rank.transport().activity();
    rank.repeat("a doorbell", |rank| {
        // SAFETY: the word lasts as long as the transport, which is open.
        if activity.is_none_or(|word| unsafe { word.as_ref() }.load(Ordering::Acquire) != 0) {
            rank.progress()?;
        }
        Ok(rank.books.doorbells.remove(&peer))
    })
}

pub fn doorbells(rank: &mut Rank) -> Step {
    rank.open_and_reach()?;
    if rank.me != 0 || rank.size == 1 {
        rank.connect(0)?;
        rank.transport().notify(0);
    }
    if rank.me == 0 {
        rank.peers()
            .into_iter()
            .try_for_each(|peer| hear_doorbell(rank, peer))?;
    }
    rank.barrier()?;
    let (next, previous) = (rank.next, rank.previous);
    rank.connect(next)?;
    rank.connect(previous)?;
    let buffer = rank.allocate(LINE)?;
    let mapping = Buffer::mapping(rank.share(buffer)?);
    // Doorbells may merge, but the last of a burst must not be lost in an earlier one.
    for (round, burst) in (1..).zip([1, 1, 2, 3000, 1, 1]) {
        rank.books.doorbells.clear();
        rank.barrier_unattended()?;
        (1..burst).for_each(|_| rank.transport().notify(next));
        mapping.inspect(|mapping| mapping.store(0, round));
        rank.transport().notify(next);
        hear_doorbell(rank, previous)?;
        while mapping.is_some() && buffer.load(0) != round {
            hear_doorbell(rank, previous)?;
        }
        rank.barrier()?;
    }
    Ok(())
}

fn is_readable(descriptor: RawFd, within: Duration) -> bool {
    let began = Instant::now();
    loop {
        let left = within.saturating_sub(began.elapsed());
        let ready = taglane_sys::event::Poller::default().sleep([descriptor], left);
        if ready || left.is_zero() {
            return ready;
        }
    }
}

/// Sleeps until something holds, with no timer to cover for a lost wake-up.
fn sleep_until(rank: &mut Rank, what: &str, mut holds: impl FnMut(&mut Rank) -> bool) -> Step {
    rank.repeat(what, |rank| {
        rank.progress()?;
        if holds(rank) {
            return Ok(true);
        }
        let readiness = rank.transport().arm();
        // What landed just before `arm` is the caller's to find.
        let found = holds(rank);
        if let (Readiness::Armed, false) = (readiness, found) {
            let woken = rank
                .transport()
                .descriptor()
                .is_some_and(|fd| is_readable(fd, rank.patience));
            ensure!(woken, "armed, but not woken by {what}");
        }
        rank.transport().disarm();
        Ok(found)
    })
}

/// Doorbells and then signals go round a ring of sleepers.
pub fn wake_up(rank: &mut Rank) -> Step {
    const ROUNDS: u64 = 60;
    rank.start()?;
    let buffer = rank.allocate(LINE)?;
    let remote = rank.share(buffer)?;
    let (next, previous) = (rank.next, rank.previous);
    for round in 1..=2 * ROUNDS {
        let pass = |rank: &mut Rank| {
            // Mostly this races with the next rank's `arm`. Now and then that is sound asleep.
            if round % 20 == 0 {
                thread::sleep(Duration::from_millis(5));
            }
            if round > ROUNDS {
                return rank.post(Post::Signal(None, signal(remote, 0, round)));
            }
            rank.transport().notify(next);
            Ok(())
        };
        // A spurious doorbell lets two real ones merge, so each round of those starts afresh.
        if round <= ROUNDS {
            rank.barrier()?;
        }
        if rank.me == 0 {
            pass(rank)?;
        }
        if round <= ROUNDS {
            sleep_until(rank, "a doorbell", |rank| {
                rank.books.doorbells.remove(&previous)
            })?;
        } else {
            sleep_until(rank, "a signal", |_| buffer.load(0) == round)?;
        }
        if rank.me != 0 {
            pass(rank)?;
        }
        sleep_until(rank, "a completion", |rank| rank.books.pending.is_empty())?;
    }
    rank.flush_all()?;
    let mut readiness = Readiness::Busy;
    rank.wait("an idle transport to let its caller sleep", |rank| {
        let transport = rank.transport();
        readiness = transport.arm();
        let stale = transport
            .descriptor()
            .is_some_and(|fd| is_readable(fd, Duration::ZERO));
        transport.disarm();
        Ok(readiness == Readiness::Unarmed || readiness == Readiness::Armed && !stale)
    })?;
    rank.barrier()?;
    skip_if(
        readiness == Readiness::Unarmed,
        "the device cannot wake a sleeper",
    )
}
