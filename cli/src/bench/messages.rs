//! The cases on tagged messages. But for the last, they are those of `bench/yardstick.c`.

use taglane::{Persistent, start_all, wait_all};

use super::case::{Case, pair};
use super::stage::{Result, Stage, check, pages, stamp};

const WINDOW: usize = 64;
const FACES: usize = 4;
const DEPTH: usize = 16384;

const fn pingpong_case<const BYTES: usize, const REPEATS: usize>(name: &'static str) -> Case {
    pair(name, "one-way trip", Some(BYTES), |stage| {
        pingpong(stage, BYTES, REPEATS)
    })
}

const fn stream_case<const BYTES: usize, const REPEATS: usize>(name: &'static str) -> Case {
    pair(name, "message, 64 in flight", Some(BYTES), |stage| {
        stream(stage, BYTES, REPEATS)
    })
}

const fn persistent_case<const BYTES: usize, const REPEATS: usize>(name: &'static str) -> Case {
    pair(
        name,
        "step of 4 faces each way",
        Some(2 * FACES * BYTES),
        |stage| persistent(stage, BYTES, REPEATS),
    )
}

#[rustfmt::skip]
pub const CASES: &[Case] = &[
    pingpong_case::<8, 20000>("pingpong-8"),
    pingpong_case::<256, 10000>("pingpong-256"),
    pingpong_case::<4096, 3000>("pingpong-4k"),
    pingpong_case::<65536, 400>("pingpong-64k"),
    pingpong_case::<{ 1 << 20 }, 30>("pingpong-1m"),
    pingpong_case::<{ 16 << 20 }, 2>("pingpong-16m"),
    stream_case::<8, 1000>("stream-8"),
    stream_case::<4096, 100>("stream-4k"),
    persistent_case::<64, 5000>("persistent-64"),
    persistent_case::<16384, 400>("persistent-16k"),
    persistent_case::<262144, 30>("persistent-256k"),
    pair("posted-16k", "match among 16,384 receives", None, |s| deep_queue(s, false, Some(s.peer))),
    pair("unexpected-16k", "match among 16,384 messages", None, |s| deep_queue(s, true, Some(s.peer))),
    pair("anysource-16k", "match among 16,384 wildcards", None, |s| deep_queue(s, false, None)),
    Case { name: "ring-8ranks", unit: "hop, 8 ranks on 2 cores", moves: None, ranks: 8, run: ring },
];

fn pingpong(stage: &Stage<'_>, bytes: usize, repeats: usize) -> Result<f64> {
    let Stage { world, rank, peer } = *stage;
    let (out, into, mut serial) = (pages(bytes), pages(bytes), 0);
    stage.measure(|| {
        for sender in (0..2 * repeats as u32).map(|trip| trip % 2) {
            serial += 1;
            if rank == sender {
                stamp(out, serial);
                world.send(out, peer, 1)?;
            } else {
                world.recv(into, peer, 1)?;
                check(into, serial)?;
            }
        }
        Ok(2 * repeats)
    })
}

fn acknowledge(stage: &Stage<'_>) -> taglane::Result<()> {
    match stage.rank {
        0 => stage.world.recv(&mut [0u8; 0], stage.peer, 0).map(drop),
        _ => stage.world.send(&[0u8; 0], stage.peer, 0),
    }
}

fn stream(stage: &Stage<'_>, bytes: usize, repeats: usize) -> Result<f64> {
    let Stage { world, rank, peer } = *stage;
    let (window, mut serial) = (pages(WINDOW * bytes), 0);
    stage.measure(|| {
        for _ in 0..repeats {
            world.scope(|scope| {
                for (message, serial) in window.chunks_exact_mut(bytes / 8).zip(serial..) {
                    if rank == 0 {
                        stamp(message, serial);
                        scope.isend(message, peer, 1)?;
                    } else {
                        scope.irecv(message, peer, 1)?;
                    }
                }
                Ok(())
            })?;
            if rank == 1 {
                let mut messages = window.chunks_exact(bytes / 8).zip(serial..);
                messages.try_for_each(|(message, serial)| check(message, serial))?;
            }
            acknowledge(stage)?;
            serial += WINDOW as u64;
        }
        Ok(repeats * WINDOW)
    })
}

/// The steps of a halo loop. As in the yardstick, making and freeing the requests is timed too.
fn persistent(stage: &Stage<'_>, bytes: usize, repeats: usize) -> Result<f64> {
    let Stage { world, peer, .. } = *stage;
    let faces = || pages(FACES * bytes).chunks_exact_mut(bytes / 8);
    let (mut buffers, mut serial) = (faces().chain(faces()).collect::<Vec<_>>(), 0);
    let mut requests = Vec::with_capacity(2 * FACES);
    stage.measure(|| {
        for (index, face) in buffers.drain(..).enumerate() {
            let tag = (index % FACES) as i32 + 1;
            requests.push(match index {
                ..FACES => world.recv_init(face, peer, tag)?,
                _ => world.send_init(face, peer, tag)?,
            });
        }
        for _ in 0..repeats {
            for (send, serial) in requests[FACES..].iter_mut().zip(serial..) {
                stamp(send.buffer_mut()?, serial);
            }
            start_all(&mut requests)?;
            wait_all(&requests)?;
            for (receive, serial) in requests[..FACES].iter().zip(serial..) {
                check(receive.buffer()?, serial)?;
            }
            serial += FACES as u64;
        }
        buffers.extend(requests.drain(..).map(Persistent::into_buffer));
        Ok(repeats)
    })
}

/// A queue of distinct tags, matched from its far end.
fn deep_queue(stage: &Stage<'_>, sends_first: bool, source: Option<u32>) -> Result<f64> {
    let Stage { world, rank, peer } = *stage;
    let (words, mut serial) = (pages(DEPTH * 8), 0);
    let goes_first = (rank == 0) == sends_first;
    stage.measure(|| {
        if !goes_first {
            world.barrier()?;
        }
        world.scope(|scope| {
            let mut slots = words.chunks_exact_mut(1).zip(0..DEPTH as i32);
            while let Some((word, slot)) = if goes_first {
                slots.next()
            } else {
                slots.next_back()
            } {
                if rank == 0 {
                    word[0] = serial + slot as u64;
                    scope.isend(word, peer, slot + 1)?;
                } else {
                    scope.irecv(word, source, slot + 1)?;
                }
            }
            if goes_first { world.barrier() } else { Ok(()) }
        })?;
        if rank == 1 {
            let mut slots = words.chunks_exact(1).zip(serial..);
            slots.try_for_each(|(word, serial)| check(word, serial))?;
        }
        acknowledge(stage)?;
        serial += DEPTH as u64;
        Ok(DEPTH)
    })
}

/// A token that goes round more ranks than there are cores, as in `bench/ring.c`.
fn ring(stage: &mut Stage<'_>) -> Result<f64> {
    const LAPS: usize = 500;
    let (world, rank, size) = (stage.world, stage.rank, stage.world.size());
    let (left, right) = ((rank + size - 1) % size, (rank + 1) % size);
    let (mut token, mut hops) = ([0u64], u64::from(rank));
    stage.measure(|| {
        for _ in 0..LAPS {
            if rank != 0 {
                world.recv(&mut token, left, 1)?;
                check(&token, hops)?;
            }
            world.send(&[hops + 1], right, 1)?;
            hops += u64::from(size);
            if rank == 0 {
                world.recv(&mut token, left, 1)?;
                check(&token, hops)?;
            }
        }
        Ok(LAPS * size as usize)
    })
}
