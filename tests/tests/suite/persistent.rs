//! Requests that are set up once and started many times.

use taglane::{start_all, wait_all};

use crate::support::*;

fn each_start_carries_new_bytes(worker: &Worker) {
    let (world, rank, peer) = pair(worker);
    for mode in [Mode::Standard, Mode::Synchronous, Mode::Buffered] {
        for len in ONE_OF_EACH {
            let from = Some(peer).filter(|_| mode != Mode::Buffered);
            let mut both = [
                world.recv_init(vec![0u8; len], from, 1).unwrap(),
                world.send_init_in(mode, vec![0u8; len], peer, 1).unwrap(),
            ];
            wait_all(&both).unwrap();
            for step in [0, 2, 4] {
                let data = pattern(step + u64::from(rank), len);
                both[1].buffer_mut().unwrap().copy_from_slice(&data);
                start_all(&mut both).unwrap();
                wait_all(&both).unwrap();
                assert_pattern(both[0].buffer().unwrap(), step + u64::from(peer));
            }
        }
    }
}

fn an_active_request_cannot_start_and_a_cancelled_one_can(worker: &Worker) {
    let (world, _, peer) = pair(worker);
    let mut both = [
        world.recv_init(vec![0u8; LONG], peer, 1).unwrap(),
        world.send_init(pattern(1, LONG), peer, 1).unwrap(),
    ];
    for index in [0, 1] {
        both[index].start().unwrap();
        assert_eq!(both[index].start(), Err(Error::Active));
        assert_eq!(both[index].buffer_mut().err(), Some(Error::Active));
        assert_eq!(start_all(&mut both), Err(Error::Active));
        assert!(!both[1 - index].is_active());
        both[index].cancel();
        assert!(both[index].wait().unwrap().is_cancelled());
        world.barrier().unwrap();
    }
    start_all(&mut both).unwrap();
    wait_all(&both).unwrap();
    assert!(both.iter().all(|each| !each.wait().unwrap().is_cancelled()));
    let [receive, _] = both;
    assert_pattern(&receive.into_buffer(), 1);
}

fn a_request_starts_again_after_an_error_and_is_dropped_active(worker: &Worker) {
    let (world, _, peer) = pair(worker);
    let mut receive = world.recv_init(vec![0u8; LONG], peer, 1).unwrap();
    let sends = [LONG + 1, 8, LONG].map(|len| isend(world, 1, len, peer, 1));
    receive.start().unwrap();
    assert!(matches!(receive.wait(), Err(Error::Truncated { .. })));
    receive.start().unwrap();
    assert_eq!(receive.wait().unwrap().len(), 8);
    let mut send = world.send_init(pattern(2, LONG), peer, 1).unwrap();
    send.start().and(receive.start()).unwrap();
    world.barrier().unwrap();
    drop((send, receive));
    expect(world, 1, LONG, peer, 1);
    expect(world, 2, LONG, peer, 1);
    wait_all(&sends).unwrap();
}

on_every_transport!(every_protocol(2) =>
    each_start_carries_new_bytes,
    an_active_request_cannot_start_and_a_cancelled_one_can,
    a_request_starts_again_after_an_error_and_is_dropped_active,
);
