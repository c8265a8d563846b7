//! A peer that writes nonsense into a ring. It is a bare transport with no engine.
#![allow(unsafe_code)]

use fastrand::Rng;
use taglane::raw::{self, Addresses, Endpoint, Engine};
use taglane_transports::{Transport, driver};

use crate::support::*;

/// The layout of an inbox with a ring of 16 KiB, and the sequence number of its first slot.
const SLOTS_AT: usize = 768;
const SLOTS: usize = 64;
const FIRST_SEQUENCE: u64 = 0xff01;

/// Ranks 0 and 1 of three, and the inbox at rank 0 that rank 2 writes, with its transport.
fn engines() -> ([Engine; 2], &'static mut [u64], Box<dyn Transport>) {
    let mut settings = Settings::default();
    (settings.ring_size, settings.linger) = (Some(16 << 10), BRIEF);
    let open = |rank| {
        let mut endpoint = Endpoint::new(settings.clone(), rank, 3).unwrap();
        let transport = (driver("shm").unwrap().open)(endpoint.config()).unwrap();
        let bare = transport.address();
        let address = endpoint.address_with([("shm", bare.clone())].into_iter());
        let transport = match rank {
            2 => Some(transport),
            _ => {
                endpoint.add(transport);
                None
            }
        };
        (endpoint, address, bare, transport)
    };
    let [first, second, third] = [0, 1, 2].map(open);
    let addresses = Addresses::new(&[first.1, second.1, third.1]);
    let mut vandal = third.3.unwrap();
    vandal
        .reach(0, &first.2)
        .and(vandal.connect(0, &first.2))
        .unwrap();
    let (_, inbox) = vandal.inboxes(0).unwrap().unwrap();
    let base = inbox.mapped.unwrap().as_ptr().cast();
    // SAFETY: the mapping is the transport's own, which the caller keeps for longer than this.
    let words = unsafe { std::slice::from_raw_parts_mut(base, inbox.len / 8) };
    let start = |endpoint| Engine::new(endpoint, Box::new(addresses.clone()));
    let engines = [first.0, second.0].map(|endpoint| start(endpoint).unwrap());
    (engines, words, vandal)
}

fn job() -> ([Worker; 2], &'static mut [u64], Box<dyn Transport>) {
    let (engines, inbox, vandal) = engines();
    (engines.map(|e| raw::worker(e).unwrap()), inbox, vandal)
}

/// A word that is often a small number, a live handle or a tag that a receive waits for.
fn plausible(rng: &mut Rng) -> u64 {
    match rng.u8(..6) {
        0 => rng.u64(..),
        1 => rng.u64(..3),
        2 => rng.u64(..2 * LONG as u64),
        3 => rng.u64(..3) << 40 | 2 << 16,
        _ => rng.u64(1..3) << 32 | rng.u64(..4),
    }
}

fn scribble(seed: u64) {
    let ([victim, bystander], inbox, mut vandal) = job();
    let (world, mut rng) = (victim.world(), Rng::with_seed(seed));
    let doomed = world.irecv(vec![0u8], 2, 99).unwrap();
    let spared = world.irecv(vec![0u8; LONG], 1, 99).unwrap();
    let exposed = [
        world.irecv(vec![0u8; 10], 2, 0).unwrap(),
        world.irecv(vec![0u8; LONG], Any, 1).unwrap(),
        isend(world, 1, LONG, 2, 0),
        world
            .isend_in(Mode::Synchronous, vec![0u8; 20_000], 2, 0)
            .unwrap(),
    ];
    inbox[SLOTS_AT / 8..].fill_with(|| plausible(&mut rng));
    for slot in 0..SLOTS {
        // Wholly random headers are refused at once, so most seeds make them nearly right.
        let rest = match seed % 4 {
            _ if slot == SLOTS - 1 => u64::MAX,
            0 => rng.u64(..),
            _ => rng.u64(1..=12) << 56 | [8, 16, 16, 48, rng.u64(..5000)][rng.usize(..5)] << 32,
        };
        inbox[SLOTS_AT / 8 + 8 * slot] = rest & !0xffff | (FIRST_SEQUENCE + slot as u64);
    }
    if seed.is_multiple_of(5) {
        inbox[32..48].fill_with(|| 1 << 56 | rng.u64(..1 << 56));
    }
    vandal.notify(0);
    let error = doomed.wait().unwrap_err();
    assert!(
        matches!(error, Error::PeerGone { rank: 2, .. } | Error::Exhausted(_)),
        "{error}"
    );
    assert_eq!(victim.gone_ranks(), [2]);
    exposed[1].cancel();
    let _ = taglane::wait_all(&exposed);
    while let Ok(Some(message)) = world.improbe(2, Any) {
        let _ = message.recv(&mut [0u8; 100]);
    }
    let send = isend(bystander.world(), 7, LONG, 0, 99);
    while send.test().unwrap().is_none() | spared.test().unwrap().is_none() {}
    expect_in(spared, 7, LONG);
}

#[test]
fn a_corrupt_ring_fails_its_peer_and_no_other() {
    isolated(|| seeds(300).for_each(scribble));
}

const EAGER: u64 = 1;
const FIRST: u64 = 2;
const ANNOUNCE: u64 = 4;

/// Writes a packet whose payload fits its slot.
fn write(inbox: &mut [u64], slot: usize, kind: u64, tag: u64, payload: &[u64]) {
    let words = &mut inbox[SLOTS_AT / 8 + 8 * slot..];
    words[1] = tag;
    words[2..][..payload.len()].copy_from_slice(payload);
    words[0] = kind << 56 | (8 * payload.len() as u64) << 32 | (FIRST_SEQUENCE + slot as u64);
}

fn signed_by(source: u64, context: u64) -> u64 {
    source << 16 | context
}

#[test]
fn a_claimed_length_reserves_no_memory() {
    isolated(|| {
        let ([victim, _bystander], inbox, mut vandal) = job();
        write(inbox, 0, FIRST, signed_by(2, 0), &[1 << 30, 0]);
        vandal.notify(0);
        poll_until(&victim, || victim.counters().total().received_messages == 1);
        assert!(victim.counters().unexpected_bytes < 1 << 20);
        assert_eq!(victim.gone_ranks(), []);
    });
}

#[test]
fn a_peer_cannot_pose_as_another_rank() {
    let pose = |kind, source, posted: bool| {
        let ([victim, bystander], inbox, mut vandal) = job();
        let world = victim.world();
        let receive = || world.irecv(vec![0u8; 16], Any, 0).unwrap();
        // An honest message comes first, so that the forged one is in the middle of a run.
        let receives = posted.then(|| [receive(), receive()]);
        write(inbox, 0, EAGER, signed_by(2, 0), &[]);
        write(inbox, 1, kind, signed_by(source, 0), &[0, 1]);
        vandal.notify(0);
        poll_until(&victim, || victim.counters().total().received_messages == 2);
        assert_eq!(victim.gone_ranks(), [2]);
        assert!(assert_gone(world.send(&NOTHING, 2, 0), 2).contains("another rank"));
        let [honest, spared] = receives.unwrap_or_else(|| [receive(), receive()]);
        assert_eq!(honest.wait().unwrap().source(), 2);
        bystander.world().send(&pattern(1, 16), 0, 0).unwrap();
        assert_eq!(expect_in(spared, 1, 16).source(), 1);
    };
    isolated(|| {
        for kind in [EAGER, FIRST, ANNOUNCE] {
            for source in [0, 1, 3] {
                pose(kind, source, false);
                pose(kind, source, true);
            }
        }
    });
}

#[test]
fn a_forged_message_does_not_wait_for_its_communicator() {
    isolated(|| {
        let ([mut victim, _bystander], inbox, mut vandal) = engines();
        let context = raw::Context::new(1);
        write(inbox, 0, EAGER, signed_by(0, 1), &[]);
        vandal.notify(0);
        while victim.counters().unexpected == 0 {
            victim.progress();
        }
        (victim.open_context(context, 0, raw::Members::First(3))).unwrap();
        assert_eq!(victim.peek(context, None, None), Ok(None));
        assert_eq!(victim.gone_ranks(), [2]);
    });
}
