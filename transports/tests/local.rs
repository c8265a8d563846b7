//! What `self` and `shm` promise beyond the conformance suite.
#![allow(unsafe_code)]

#[path = "support/allocations.rs"]
mod allocations;

use std::sync::atomic::Ordering;

use taglane_transports::{
    Config, Error, Op, Outcome, Protection, Readiness, Transfer, Transport, driver,
};

fn connected_to_itself(name: &str) -> Box<dyn Transport> {
    let mut transport = (driver(name).unwrap().open)(&Config::new(0, 1)).unwrap();
    let address = transport.address();
    transport
        .reach(0, &address)
        .and(transport.connect(0, &address))
        .unwrap();
    transport
}

#[test]
fn a_warm_rendezvous_and_a_warm_sleep_allocate_nothing() {
    for name in ["self", "shm"] {
        let mut transport = connected_to_itself(name);
        let (mut key, mut events) = (Vec::new(), Vec::new());
        let mut round = |byte: u8| {
            let (mut source, mut target) = ([byte; 100], [0; 100]);
            // SAFETY: both arrays outlive their registrations, and each handle is ended once.
            unsafe {
                let offered = transport
                    .register(source.as_mut_ptr(), 100, Protection::Read)
                    .unwrap();
                let local = transport
                    .register(target.as_mut_ptr(), 100, Protection::ReadWrite)
                    .unwrap();
                key.clear();
                transport.export(offered, &mut key).unwrap();
                let remote = transport.import(0, &key).unwrap();
                let transfer = Transfer {
                    local,
                    local_offset: 0,
                    remote,
                    remote_offset: 0,
                    len: 100,
                };
                assert_eq!(
                    transport.get(
                        Op {
                            peer: 0,
                            token: 0,
                            rail: None
                        },
                        transfer
                    ),
                    Ok(Outcome::Done)
                );
                transport.forget(remote);
                transport.release(local);
                transport.release(offered);
            }
            assert_eq!(target, source);
            assert_eq!(transport.arm(), Readiness::Armed);
            transport.notify(0);
            transport.check_peers();
            events.clear();
            transport.progress(&mut events);
        };
        round(1);
        let before = allocations::count();
        (2..50).for_each(&mut round);
        assert_eq!(allocations::count(), before, "{name}");
    }
}

#[test]
fn the_activity_word_is_set_only_while_there_is_work() {
    for name in ["self", "shm"] {
        let mut transport = connected_to_itself(name);
        let word = transport.activity().unwrap();
        // SAFETY: the word lasts as long as the transport.
        let is_active = || unsafe { word.as_ref() }.load(Ordering::Relaxed) != 0;
        assert!(!is_active());
        transport.notify(0);
        assert!(is_active());
        assert_eq!(transport.arm(), Readiness::Busy);
        transport.progress(&mut Vec::new());
        assert!(!is_active());
    }
}

#[test]
fn loopback_imports_only_live_regions_of_its_own() {
    let mut transport = connected_to_itself("self");
    let (region, mut key) = (transport.allocate(8).unwrap(), Vec::new());
    transport.export(region, &mut key).unwrap();
    for bit in 0..8 * key.len() {
        let mut changed = key.clone();
        changed[bit / 8] ^= 1 << (bit % 8);
        assert!(matches!(
            transport.import(0, &changed),
            Err(Error::Invalid(_))
        ));
    }
    let mut other = connected_to_itself("self");
    other.allocate(8).unwrap();
    assert!(matches!(other.import(0, &key), Err(Error::Invalid(_))));
    // SAFETY: the region is live and was never imported.
    unsafe { transport.release(region) };
    transport.allocate(8).unwrap();
    assert!(matches!(transport.import(0, &key), Err(Error::Invalid(_))));
}
