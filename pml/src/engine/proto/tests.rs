#![allow(unsafe_code)]

use taglane_request::{Buffer, Flags, Id};
use taglane_tag::{Context, Tag};

use super::*;
use crate::engine::matching::Members;
use crate::engine::peers::{Addresses, Endpoint};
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
