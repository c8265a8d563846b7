//! Duplicating, splitting and freeing communicators.

use std::sync::atomic::{AtomicU32, Ordering::SeqCst};

use crate::support::*;

fn a_split_has_its_own_ranks(worker: &Worker) {
    let world = worker.world();
    let rank = world.rank();
    let colour = (rank != 4).then_some(rank % 2);
    let half = world.split(colour, -(rank as i32)).unwrap();
    assert_eq!(half.is_some(), rank != 4);
    let Some(half) = half else { return };
    assert_eq!((half.size(), half.rank()), (2, 1 - rank / 2));
    let (twin, peer) = (half.duplicate().unwrap(), 1 - half.rank());
    assert_eq!(twin.job_rank(peer), rank ^ 2);
    half.send(&pattern(1, 8), peer, 0).unwrap();
    twin.send(&pattern(2, 8), peer, 0).unwrap();
    assert_eq!(expect(&twin, 2, 8, Any, Any).source(), peer);
    assert!(!matches!(world.iprobe(Any, Any), Ok(Some(_))));
    assert_eq!(expect(&half, 1, 8, peer, Any).source(), peer);
}

fn a_barrier_waits_for_everyone(worker: &Worker) {
    static ENTERED: AtomicU32 = AtomicU32::new(0);
    let world = worker.world();
    for round in 0..world.size() {
        if world.rank() == round {
            std::thread::sleep(BRIEF);
        }
        let ticket = ENTERED.fetch_add(1, SeqCst);
        world.barrier().unwrap();
        assert!(ENTERED.load(SeqCst) >= (ticket + 1).next_multiple_of(world.size()));
    }
}

on_every_transport!(Job::new(5) => a_split_has_its_own_ranks, a_barrier_waits_for_everyone);

fn a_reused_context_never_matches_an_old_message(worker: &Worker) {
    let (world, rank, peer) = pair(worker);
    for len in ONE_OF_EACH {
        // The old message comes before its communicator is freed, and then after.
        for late in [false, true] {
            let mut old = Some(world.duplicate().unwrap());
            let context = format!("{:?}", old.as_ref().unwrap());
            old.take_if(|_| rank == 1 && late);
            world.barrier().unwrap();
            if let Some(old) = old.as_ref().filter(|_| rank == 0) {
                drop(isend(old, 1, len, peer, 1));
            }
            world.barrier().unwrap();
            drop(old);
            let new = world.duplicate().unwrap();
            assert_eq!(format!("{new:?}"), context);
            let send = isend(&new, 2, len, peer, 1);
            expect(&new, 2, len, Any, Any);
            send.wait().unwrap();
        }
    }
    assert_eq!(worker.counters().unexpected, 0);
}

on_every_transport!(every_protocol(2) => a_reused_context_never_matches_an_old_message);

fn contexts_run_out_on_every_rank_and_freeing_makes_room(worker: &Worker) {
    let (world, rank, peer) = pair(worker);
    let alone = world.split(Some(rank), 0).unwrap().unwrap();
    let mut hoard = Vec::new();
    if rank == 0 {
        hoard.extend(std::iter::from_fn(|| alone.duplicate().ok()));
        assert_eq!(hoard.len(), 65_534);
    }
    assert_eq!(world.duplicate().err(), Some(Error::NoContext));
    assert_eq!(world.split(Some(0), 0).err(), Some(Error::NoContext));
    hoard.pop();
    let last = world.duplicate().unwrap();
    assert!(format!("{last:?}").contains("65535"));
    last.send(&pattern(1, 8), peer, 0).unwrap();
    expect(&last, 1, 8, Any, Any);
}

on_transports!([shm sim] Job::new(2).with_seeds(1) =>
    contexts_run_out_on_every_rank_and_freeing_makes_room);
