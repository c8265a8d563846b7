#![allow(unsafe_code)]

use std::ptr::NonNull;
use std::time::{Duration, Instant};

use taglane_request::{Buffer, Bytes, Flags, Id, Runs};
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
    receive_from(parts, None, None, bytes)
}

fn receive_from(parts: &mut Parts, from: Option<u32>, tag: Option<i32>, bytes: &mut [u8]) -> Id {
    let tag = tag.map(|tag| Tag::new(tag).unwrap());
    let selected = parts.matcher.contexts().select(WORLD, from, tag).unwrap();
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
    let upper = |_: &mut _, _, _, _: Bytes| unreachable!();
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
    send_across(&mut ranks[from].parts, data, Mode::Standard);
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

/// Starts a send with tag 1 to the other rank of a pair.
fn send_across(parts: &mut Parts, data: Buffer, mode: Mode) -> Id {
    let to = (WORLD, 1 - parts.peers.rank(), Tag::new(1).unwrap());
    let id = send::create(parts, Flags::ACTIVE, to, data, mode).unwrap();
    send::start(parts, id, false);
    id
}

#[test]
fn a_wait_takes_from_the_ring_only_what_no_older_receive_accepts() {
    for (older_tag, room, is_taken) in [(Some(2), 8, true), (None, 8, false), (Some(2), 4, false)] {
        let (mut data, mut older, mut into) = ([7; 8], [0; 8], [0; 8]);
        let mut ranks = pair();
        while ranks[1].poll() {}
        receive_from(&mut ranks[1].parts, Some(0), older_tag, &mut older);
        let id = receive_from(&mut ranks[1].parts, Some(0), Some(1), &mut into[..room]);
        assert_eq!(direct::try_complete(&mut ranks[1].parts, id, 1), None);
        send_across(&mut ranks[0].parts, buffer(&mut data), Mode::Standard);
        let parts = &mut ranks[1].parts;
        assert_eq!(direct::try_complete(parts, id, 1).is_some(), is_taken);
        assert_eq!(parts.requests.is_active(id), !is_taken);
        assert_eq!(parts.matcher.posted().len(), 2 - usize::from(is_taken));
        assert_eq!(ranks[1].poll(), !is_taken);
        drop(ranks);
        assert_eq!([older[0], into[0]] == [7, 0], older_tag.is_none());
        assert_eq!(into == data, is_taken);
    }
}

#[test]
fn a_synchronous_send_takes_its_fin_from_the_ring_and_no_sooner() {
    let (mut data, mut into) = ([7; 8], [0; 8]);
    let mut ranks = pair();
    let id = send_across(&mut ranks[0].parts, buffer(&mut data), Mode::Synchronous);
    ranks[1].poll();
    assert_eq!(direct::try_complete(&mut ranks[0].parts, id, 1), None);
    receive_any(&mut ranks[1].parts, &mut into);
    let parts = &mut ranks[0].parts;
    assert_eq!(direct::try_complete(parts, id, 1), Some(()));
    assert!(parts.requests.outcome(id).is_ok() && parts.handshakes.len() == 0);
}

#[test]
fn a_sender_writes_no_more_of_a_message_whose_fin_has_come() {
    const LEN: usize = 1 << 20;
    let (mut data, mut into) = (vec![7; LEN], vec![0; LEN]);
    let mut ranks = pair();
    offer(&mut ranks, 0, buffer(&mut data));
    let id = receive_any(&mut ranks[1].parts, &mut into);
    ranks[1].dispatch();
    // The sender reads the CTS, and is then away while the receiver pulls all of the message.
    inbound::read_ring(
        &mut ranks[0].parts,
        1,
        |_: &mut _, _, _, _: Bytes| unreachable!(),
    );
    let deadline = Instant::now() + Duration::from_secs(60);
    while ranks[1].parts.requests.is_active(id) {
        ranks[1].poll();
        assert!(Instant::now() < deadline);
    }
    let before = ranks[0].parts.peers.link(1).writer().position();
    assert!(ranks[0].parts.peers.link(1).backlog().stream().is_some());
    ranks[0].dispatch();
    assert_eq!(ranks[0].parts.peers.link(1).writer().position(), before);
    assert!(ranks[0].poll() && ranks[0].parts.handshakes.len() == 0);
}

#[test]
fn a_message_to_itself_is_copied_to_its_posted_receive_unless_it_would_overtake() {
    const LEN: usize = 20_000;
    for (has_earlier, room) in [(false, LEN), (false, LEN / 2), (true, LEN)] {
        let (mut data, mut into) = (vec![7; LEN], vec![0; LEN]);
        let mut core = Core::new(Parts::alone());
        let start = |parts: &mut Parts, data| {
            let to = (WORLD, 0, Tag::new(1).unwrap());
            let id = send::create(parts, Flags::ACTIVE, to, data, Mode::Standard).unwrap();
            send::start(parts, id, false);
            id
        };
        let id = receive_any(&mut core.parts, &mut into[..room]);
        has_earlier.then(|| start(&mut core.parts, Buffer::EMPTY));
        let sent = start(&mut core.parts, buffer(&mut data));
        let are_active = [sent, id].map(|id| core.parts.requests.is_active(id));
        assert_eq!(are_active, [has_earlier; 2]);
        while core.poll() {}
        match core.parts.requests.outcome(id) {
            Ok(status) => assert_eq!(status.len(), if has_earlier { 0 } else { room }),
            Err(error) => assert!(room < LEN && matches!(error, Error::Truncated { .. })),
        }
        drop(core);
        let filled = into.iter().filter(|&&byte| byte == 7).count();
        assert_eq!(filled, if has_earlier { 0 } else { room });
    }
}
