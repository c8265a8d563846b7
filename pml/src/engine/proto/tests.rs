#![allow(unsafe_code)]

use std::ptr::NonNull;
use std::time::{Duration, Instant};

use taglane_request::{Buffer, Flags, Id, Runs};
use taglane_tag::{Context, Tag};

use super::*;
use crate::engine::matching::Members;
use crate::engine::peers::{Addresses, Endpoint};
use crate::engine::progress::Core;
use crate::engine::requests::Mode;
use crate::error::Error;
use crate::settings::Settings;

const WORLD: Context = Context::new(0);

impl Parts {
    /// The parts of a rank that is alone in its job, with its world open.
    pub fn alone() -> Self {
        let endpoint = Endpoint::new(Settings::default(), 0, 1).unwrap();
        let mut parts = Self::new(endpoint, Box::new(Addresses::new(&[vec![]]))).unwrap();
        receive::open_context(&mut parts, WORLD, 0, Members::First(1)).unwrap();
        parts
    }
}

fn buffer(bytes: &mut [u8]) -> Buffer {
    // SAFETY: each test drops its parts before its vectors.
    unsafe { Buffer::contiguous(bytes.as_mut_ptr(), bytes.len()) }
}

fn receive_any(parts: &mut Parts, bytes: &mut [u8]) -> Id {
    let selected = parts.matcher.contexts().select(WORLD, None, None).unwrap();
    let id = receive::create(parts, Flags::ACTIVE, selected, buffer(bytes)).unwrap();
    selected.inspect(|&(peer, pattern)| receive::start(parts, id, peer, pattern));
    id
}

#[test]
fn an_unexpected_rts_of_a_sender_that_has_died_fails_its_receive() {
    let (mut short, mut long, mut into) = (vec![7; 8], vec![0; 1 << 20], vec![0; 1 << 20]);
    let mut parts = Parts::alone();
    let sends = [&mut short, &mut long].map(|bytes| {
        let to = (WORLD, 0, Tag::new(1).unwrap());
        let id = send::create(&mut parts, Flags::ACTIVE, to, buffer(bytes), Mode::Standard);
        id.inspect(|&id| send::start(&mut parts, id, false))
            .unwrap()
    });
    let upper = |_: &mut _, _, _, _: taglane_request::Bytes| unreachable!();
    while inbound::read_ring(&mut parts, 0, upper) {}
    assert_eq!((parts.matcher.waiting(), parts.handshakes.len()), (2, 1));

    parts.peers.fail(0, Error::Busy);
    withdraw::fail_peer(&mut parts, 0, &Error::Busy);
    let receives = [(); 2].map(|()| receive_any(&mut parts, &mut into));
    let len = |id| parts.requests.outcome(id).map(|status| status.len());
    assert_eq!(sends.map(len), [Ok(0), Err(Error::Busy)]);
    assert_eq!(receives.map(len), [Ok(8), Err(Error::Busy)]);
}

/// Two ranks that share memory and have exchanged a message.
fn pair() -> [Core; 2] {
    let settings = Settings {
        transports: Some(vec!["shm".into()]),
        ..Settings::default()
    };
    let endpoints = [0, 1].map(|rank| Endpoint::open(settings.clone(), rank, 2).unwrap());
    let addresses = Addresses::new(&endpoints.each_ref().map(Endpoint::address));
    let mut ranks = endpoints.map(|endpoint| {
        let mut parts = Parts::new(endpoint, Box::new(addresses.clone())).unwrap();
        let rank = parts.peers.rank();
        receive::open_context(&mut parts, WORLD, rank, Members::First(2)).unwrap();
        Core::new(parts)
    });
    for from in [0, 1] {
        offer(&mut ranks, from, Buffer::EMPTY);
        receive_any(&mut ranks[1 - from].parts, &mut []);
    }
    ranks
}

/// Starts a send, and polls until it waits at the other rank.
fn offer(ranks: &mut [Core; 2], from: usize, data: Buffer) {
    let to = (WORLD, 1 - from as u32, Tag::new(1).unwrap());
    let parts = &mut ranks[from].parts;
    let id = send::create(parts, Flags::ACTIVE, to, data, Mode::Standard).unwrap();
    send::start(parts, id, false);
    let deadline = Instant::now() + Duration::from_secs(60);
    while ranks[1 - from].parts.matcher.waiting() == 0 {
        ranks.iter_mut().for_each(|rank| _ = rank.poll());
        assert!(Instant::now() < deadline);
    }
}

#[test]
fn a_crowded_receiver_reads_long_runs_at_once_and_asks_for_short_ones() {
    const LEN: usize = 1 << 20;
    let strided = |run| Runs::strided(0, LEN / run, run, 2 * run).unwrap();
    let listed = |run| Runs::listed((0..LEN / run).map(|n| (2 * n * run, run))).unwrap();
    for (runs, is_crowded, is_read) in [
        (strided(4096), true, true),
        (listed(4096), true, true),
        (strided(64), true, false),
        (listed(64), true, false),
        (strided(4096), false, false),
    ] {
        let (mut field, mut into) = (vec![7u8; 2 * LEN], vec![0; LEN]);
        let mut ranks = pair();
        // SAFETY: the field covers the runs, and both outlive the ranks.
        let face = unsafe { Buffer::packed(field.as_mut_ptr(), LEN, NonNull::from(&runs)) };
        offer(&mut ranks, 0, face);
        let parts = &mut ranks[1].parts;
        parts.handshakes.set_crowded(is_crowded);
        let id = receive_any(parts, &mut into);
        assert_eq!(parts.requests.is_active(id), !is_read);
        drop(ranks);
        assert_eq!(into == field[..LEN], is_read);
    }
}
