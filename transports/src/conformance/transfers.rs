//! Checks of regions, puts and gets.
#![allow(unsafe_code)]

use super::buffer::{Buffer, LINE, Pattern, signal};
use super::rank::{Post, Rank};
use super::verdict::{Step, Stop, ensure, skip_if};
use crate::{Capabilities, Protection, Rail};

pub fn allocation(rank: &mut Rank) -> Step {
    let mapped = rank.start()?.mapped;
    // Lengths come twice, so that memory which is used again shows whether it was cleared.
    for len in [1, 1, 255, 4096, 4096, 4097, 300_001, 300_001] {
        let buffer = rank.allocate(len)?;
        ensure!(
            buffer.0.base.addr().is_multiple_of(256),
            "{:?} is not aligned",
            buffer.0
        );
        buffer.expect_all(Pattern::Zero, "a new allocation")?;
        buffer.fill_all(Pattern::Data(rank.me as usize));
        let remote = rank.share(buffer)?;
        let mapping = Buffer::mapping(remote);
        ensure!(
            mapping.is_some() || !mapped,
            "an allocation was not imported as mapped"
        );
        if let Some(mapping) = mapping {
            mapping.expect_all(Pattern::Data(rank.next as usize), "a mapping")?;
        }
        rank.barrier()?;
        rank.release(buffer);
        if let Some(mapping) = mapping {
            // The mapping outlives the region, and must not lead into the next one.
            rank.barrier()?;
            let fresh = rank.allocate(len)?;
            rank.barrier()?;
            mapping.fill_all(Pattern::Guard);
            rank.barrier()?;
            fresh.expect_all(Pattern::Zero, "an allocation, after a store to a freed one")?;
            rank.release(fresh);
        }
        rank.forget(remote);
    }
    Ok(())
}

/// Every pair of rails, the transport's own choice, and numbers that must wrap round.
pub fn rails(limits: &Capabilities) -> Vec<Option<Rail>> {
    let pairs =
        (0..limits.rails).flat_map(|local| (0..limits.rails).map(move |remote| (local, remote)));
    let pairs = pairs.chain([(limits.rails, u8::MAX)]);
    [None]
        .into_iter()
        .chain(pairs.map(|(local, remote)| Some(Rail { local, remote })))
        .collect()
}

/// One transfer of a batch. It has the lines from `start` to `end` to itself, at both ends.
struct Case {
    start: usize,
    end: usize,
    source: usize,
    target: usize,
    len: usize,
}

/// Lays out transfers given as length, source misalignment and target misalignment.
fn lay_out(shapes: impl IntoIterator<Item = (usize, usize, usize)>) -> Vec<Case> {
    let mut end = 0;
    let place = |(len, source, target): (usize, usize, usize)| {
        let start = end;
        end += (len + 3 * LINE).next_multiple_of(LINE);
        Case {
            start,
            end,
            source: start + LINE + source,
            target: start + LINE + target,
            len,
        }
    };
    shapes.into_iter().map(place).collect()
}

fn all_shapes(limits: &Capabilities) -> Vec<Case> {
    let edges = (7..=16)
        .map(|power| 1 << power)
        .chain([limits.inline_size, limits.eager_limit]);
    let around = edges.flat_map(|edge| [edge.saturating_sub(1), edge, edge + 1, edge + 4]);
    let lens = (1..=72).chain(around).chain([(1 << 20) + 13]);
    let lens = lens
        .map(|len| len.clamp(1, limits.max_transfer.min(2 << 20)))
        .enumerate();
    let varied = lens.flat_map(|(index, len)| {
        [
            (len, 0, 0),
            (len, index * 7 % LINE, (index * 13 + 1) % LINE),
        ]
    });
    let misaligned = (0..64).flat_map(|both| [1, 8, 61, 260].map(|len| (len, both / 8, both % 8)));
    lay_out(varied.chain(misaligned))
}

#[derive(Clone, Copy, PartialEq)]
pub enum Verb {
    Put,
    Get,
}

#[derive(Clone, Copy, PartialEq)]
enum Kind {
    Allocated,
    Registered,
}

fn make(rank: &mut Rank, kind: Kind, len: usize) -> Step<Buffer> {
    if kind == Kind::Allocated {
        return rank.allocate(len);
    }
    // It starts within a page, as users' buffers do.
    let pages = rank.pages(len + LINE)?;
    rank.register(pages, LINE, len, Protection::ReadWrite)
}

/// Runs a batch between a local and a remote buffer, and checks every byte of the target.
fn batch(rank: &mut Rank, verb: Verb, local: Kind, remote: Kind, cases: &[Case]) -> Step {
    let total = cases.last().map_or(1, |case| case.end);
    let (local, shared) = (make(rank, local, total)?, make(rank, remote, total)?);
    let (source, target, writer) = match verb {
        Verb::Put => (local, shared, rank.previous),
        Verb::Get => (shared, local, rank.next),
    };
    let data = |owner: u32, index: usize| Pattern::Data(owner as usize * cases.len() + index);
    target.fill_all(Pattern::Guard);
    for (index, case) in cases.iter().enumerate() {
        source.fill(case.source, case.len, data(rank.me, index));
    }
    let remote = rank.share(shared)?;
    let rails = rails(&rank.transport().capabilities());
    for (case, &rail) in cases.iter().zip(rails.iter().cycle()) {
        let op = rank.op(rail);
        rank.post_as(
            op,
            match verb {
                Verb::Put => Post::Put(local.with(case.source, remote, case.target, case.len)),
                Verb::Get => Post::Get(local.with(case.target, remote, case.source, case.len)),
            },
        )?;
    }
    match verb {
        Verb::Put => rank.flush_all()?,
        Verb::Get => rank.drain()?,
    }
    for (index, case) in cases.iter().enumerate() {
        let after = case.target + case.len;
        target.expect(
            case.target,
            case.len,
            data(writer, index),
            "transferred bytes",
        )?;
        let what = format!("the guard round {} bytes at {}", case.len, case.target);
        target.expect(case.start, case.target - case.start, Pattern::Guard, &what)?;
        target.expect(after, case.end - after, Pattern::Guard, &what)?;
    }
    rank.forget(remote);
    rank.barrier()?;
    rank.release(local);
    rank.release(shared);
    Ok(())
}

pub fn allocated(rank: &mut Rank, verb: Verb) -> Step {
    let cases = all_shapes(&rank.start()?);
    batch(rank, verb, Kind::Allocated, Kind::Allocated, &cases)
}

pub fn largest(rank: &mut Rank) -> Step {
    let len = rank.start()?.max_transfer;
    skip_if(len > 32 << 20, &format!("{len} bytes are too many to try"))?;
    let cases = lay_out([(len, 1, 3)]);
    batch(rank, Verb::Put, Kind::Allocated, Kind::Allocated, &cases)?;
    batch(rank, Verb::Get, Kind::Allocated, Kind::Allocated, &cases)
}

/// Runs a check of registered memory, which the system may deny so long as the peer stays good.
/// The body must never wait for another rank's operations except at a meeting.
pub fn unless_denied(rank: &mut Rank, body: impl FnOnce(&mut Rank, Capabilities) -> Step) -> Step {
    let limits = rank.start()?;
    let word = rank.allocate(LINE)?;
    let remote = rank.share(word)?;
    let why = match body(rank, limits) {
        Err(Stop::Denied(why)) => why,
        other => return other,
    };
    rank.books.expects_loss = true;
    rank.drain()?;
    rank.books.expects_loss = false;
    ensure!(
        rank.books.gone.is_empty(),
        "a denial cost a peer: {:?}",
        rank.books.gone
    );
    rank.post(Post::Signal(None, signal(remote, 0, 1)))?;
    rank.drain()?;
    Err(Stop::Skipped(why))
}

pub fn registered(rank: &mut Rank, verb: Verb) -> Step {
    unless_denied(rank, |rank, limits| {
        let cases = all_shapes(&limits);
        batch(rank, verb, Kind::Registered, Kind::Allocated, &cases[..200])?;
        batch(rank, verb, Kind::Allocated, Kind::Registered, &cases[..200])?;
        batch(rank, verb, Kind::Registered, Kind::Registered, &cases)
    })
}

const LEN: usize = 4000;

pub fn read_only(rank: &mut Rank) -> Step {
    unless_denied(rank, |rank, _| {
        let pages = rank.pages(LEN + 3)?;
        pages.fill(3, LEN, Pattern::Data(rank.me as usize));
        // SAFETY: these are the check's own pages, and it does not write to them again.
        let result = unsafe { taglane_sys::memory::make_read_only(pages.0.base, pages.0.len) };
        ensure!(result.is_ok(), "mprotect failed: {result:?}");
        let source = rank.register(pages, 3, LEN, Protection::Read)?;
        let (pushed, pulled) = (rank.allocate(LEN)?, rank.allocate(LEN)?);
        let (to, from) = (rank.share(pushed)?, rank.share(source)?);
        rank.post(Post::Put(source.with(0, to, 0, LEN)))?;
        rank.post(Post::Get(pulled.with(0, from, 0, LEN)))?;
        rank.flush_all()?;
        pushed.expect_all(
            Pattern::Data(rank.previous as usize),
            "a put from read-only pages",
        )?;
        pulled.expect_all(
            Pattern::Data(rank.next as usize),
            "a get from read-only pages",
        )
    })
}

/// Ending a registration must not harm one that overlaps it, or one of the very same range.
pub fn overlap(rank: &mut Rank) -> Step {
    unless_denied(rank, |rank, _| {
        let pages = rank.pages(3 * LEN)?;
        let wide = rank.register(pages, 0, 3 * LEN, Protection::Read)?;
        let same = rank.register(pages, LEN, LEN, Protection::ReadWrite)?;
        let kept = rank.register(pages, LEN, LEN, Protection::ReadWrite)?;
        let local = rank.allocate(LEN)?;
        local.fill_all(Pattern::Data(rank.me as usize));
        let (whole, part) = (rank.share(wide)?, rank.share(kept)?);
        rank.release(same);
        rank.barrier()?;
        rank.post(Post::Put(local.with(0, part, 0, LEN)))?;
        rank.flush_all()?;
        kept.expect_all(
            Pattern::Data(rank.previous as usize),
            "a put after the release of an equal region",
        )?;
        rank.forget(part);
        rank.release(kept);
        local.fill_all(Pattern::Guard);
        rank.barrier()?;
        rank.post(Post::Get(local.with(0, whole, LEN, LEN)))?;
        rank.drain()?;
        local.expect_all(
            Pattern::Data(rank.me as usize),
            "a get through an overlapping region",
        )
    })
}

/// New pages at an old address carry the new bytes, both ways.
pub fn address_reuse(rank: &mut Rank) -> Step {
    unless_denied(rank, |rank, _| {
        let pages = rank.pages(4 * 4096)?;
        let local = rank.allocate(2 * 4096)?;
        for round in 0..4 {
            // SAFETY: this replaces only the check's own pages, which are not registered now.
            let result = unsafe { taglane_sys::memory::renew_pages(pages.0.base, pages.0.len) };
            ensure!(result.is_ok(), "mmap failed: {result:?}");
            let data = |owner: u32| Pattern::Data(owner as usize * 4 + round);
            pages.fill(0, LEN, data(rank.me));
            let buffer = rank.register(pages, 0, pages.0.len, Protection::ReadWrite)?;
            let remote = rank.share(buffer)?;
            rank.post(Post::Get(local.with(0, remote, 0, LEN)))?;
            rank.post(Post::Put(buffer.with(0, remote, 8192, LEN)))?;
            rank.flush_all()?;
            local.expect(0, LEN, data(rank.next), "a get from a reused address")?;
            buffer.expect(
                8192,
                LEN,
                data(rank.previous),
                "a put between reused addresses",
            )?;
            rank.forget(remote);
            rank.release(buffer);
        }
        Ok(())
    })
}

/// Operations that are pending when their remote handle is forgotten still end well.
pub fn early_forget(rank: &mut Rank) -> Step {
    rank.start()?;
    let (local, shared) = (rank.allocate(3 * 4096)?, rank.allocate(3 * 4096)?);
    local.fill(0, LEN, Pattern::Data(1));
    shared.fill(4096, LEN, Pattern::Data(2));
    let remote = rank.share(shared)?;
    rank.post(Post::Get(local.with(4096, remote, 4096, LEN)))?;
    rank.post(Post::Signal(
        Some(local.with(0, remote, 0, LEN)),
        signal(remote, 8192, 1),
    ))?;
    rank.forget(remote);
    // This may take the forgotten handle's place.
    rank.share(local)?;
    rank.drain()?;
    rank.await_word("a signal posted before forget", shared, 8192, 1)?;
    shared.expect(0, LEN, Pattern::Data(1), "a put posted before forget")?;
    local.expect(4096, LEN, Pattern::Data(2), "a get posted before forget")
}
