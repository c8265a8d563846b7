use super::channel::wire::{Header, Kind};
use super::*;
use crate::error::Error;
use crate::settings::Settings;

/// Rank 0 of two, which can reach only itself, and has.
fn peers() -> Peers {
    let endpoint = Endpoint::new(Settings::default(), 0, 2).unwrap();
    let addresses = Addresses::new(&[endpoint.address(), endpoint.address()]);
    let mut peers = Peers::new(endpoint, Box::new(addresses)).unwrap();
    peers.connect(0).unwrap();
    peers
}

#[test]
fn a_full_ring_takes_packets_again_after_a_credit() {
    let mut peers = peers();
    assert!(matches!(peers.connect(1), Err(Error::Unreachable { .. })));
    let write = |peers: &mut Peers| peers.write_words(0, Header::of(Kind::Fin), 0, &[], &[]);
    while write(&mut peers) {}
    while let Some(header) = peers.link(0).reader().peek() {
        peers.link(0).reader().take(header).unwrap();
    }
    assert!(!write(&mut peers));
    peers.return_credit(0, true);
    assert!(write(&mut peers) && peers.link(0).writer().is_throttled());
}

#[test]
fn a_fault_closes_its_link_at_once_and_is_queued_once() {
    let mut peers = peers();
    let broken = peers.break_link(0, taglane_transports::Error::Left);
    assert_eq!(
        (peers.faults().failure(0), peers.faults().gone(0)),
        (Some(&broken), None)
    );
    assert!(peers.next_fault().is_none() && !peers.link(0).is_closed());
    peers.fail(0, Error::Busy);
    peers.fail(0, Error::Timeout);
    assert!(peers.link(0).is_closed() && peers.connect(0) == Err(Error::Busy));
    assert_eq!(
        [peers.next_fault(), peers.next_fault()],
        [Some((0, Error::Busy)), None]
    );
}
