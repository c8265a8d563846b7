//! What is left when a lane or window ends: no memory, and no loss that goes untold.

use std::sync::Barrier;
use std::sync::atomic::{AtomicU32, Ordering::SeqCst};
use std::time::Duration;

use taglane::{Error, Target, Worker};
use taglane_tests::{
    Net, announce, fabric, isolated, meet_polling, on_transports, poll_until, sim_engine,
};
use taglane_transports::sim::Fabric;

use crate::{assert_error, job};

fn allocated() -> usize {
    fabric().unwrap().counts().allocated
}

fn an_unpaired_lane_gives_its_memory_back(worker: &Worker) {
    let world = worker.world();
    world.barrier().unwrap();
    meet_polling(worker);
    let before = allocated();
    meet_polling(worker);
    for round in 0..20 {
        let group = world.duplicate().unwrap();
        if world.rank() == 0 {
            let on = if round % 2 == 0 { &group } else { world };
            drop(on.lane::<u8>(1, 4096).to(1).from(1).open().unwrap());
        }
    }
    poll_until(worker, || allocated() == before);
    meet_polling(worker);
}

on_transports!([sim] job(2) => an_unpaired_lane_gives_its_memory_back);

fn a_lane_that_was_dropped_unpaired_keeps_its_turn(worker: &Worker) {
    let world = worker.world();
    // The other end opens once the drop has been heard of, and then at the same time as it.
    for is_late in [true, false] {
        let lane = || world.lane::<u8>(1, 1);
        if world.rank() == 0 {
            drop(lane().to(1).open().unwrap());
        }
        if is_late {
            world.barrier().unwrap();
        }
        if world.rank() == 0 {
            let mut second = lane().to(1).open().unwrap();
            second.acquire().unwrap()[0] = 7;
            second.publish(1).unwrap();
        } else {
            let [mut first, mut second] = [(); 2].map(|()| lane().from(0).open().unwrap());
            assert_error(first.receive(), "rank 0 has closed");
            assert_eq!(second.receive().unwrap(), [7]);
        }
        meet_polling(worker);
    }
}

fn a_lane_fails_once_its_peer_has_freed_the_communicator(worker: &Worker) {
    let group = worker.world().duplicate().unwrap();
    match group.rank() {
        0 => assert_error(
            group.lane::<u8>(1, 1).from(1).open().unwrap().receive(),
            "has closed",
        ),
        _ => drop(group),
    }
    meet_polling(worker);
}

taglane_tests::on_every_transport!(job(2) =>
    a_lane_that_was_dropped_unpaired_keeps_its_turn,
    a_lane_fails_once_its_peer_has_freed_the_communicator,
);

/// Rank 1 makes no call, so a put that only it can land stays under way. It may also be killed.
fn close_tells_of_a_put_that_did_not_land(net: &str, is_slot: bool, is_killed: bool) {
    const LEN: usize = 16 << 20;
    let linger = if is_killed { 10_000 } else { 300 };
    let job = job(2).with(|settings| settings.linger = Duration::from_millis(linger));
    let rank = |worker: Worker| {
        let (world, peer) = (worker.world(), 1 - worker.world().rank());
        let window = world.register_window(vec![0u8; LEN]).unwrap();
        let lane = world.lane::<u8>(0, LEN).depth(1).to(peer).from(peer);
        let mut lane = lane.receive_storage(vec![0; LEN]).open().unwrap();
        lane.connect().unwrap();
        if world.rank() == 1 {
            world.send("", 0, 0).unwrap();
            loop {
                std::thread::park();
            }
        }
        world.recv(&mut [0u8], 1, 0).unwrap();
        if is_slot {
            lane.acquire().unwrap();
            lane.publish(LEN).unwrap();
        } else {
            window
                .iput(vec![1; LEN], Target::new(1, 0))
                .unwrap()
                .detach();
        }
        drop((lane, window));
        announce("closing");
        let closed = worker.close();
        assert!(
            matches!(closed, Err(Error::Undelivered { rank: 1, .. })),
            "{closed:?}"
        );
        announce("told");
    };
    if let Some(mut ranks) = job.spawn(Net::named(net), rank) {
        ranks.expect(0, "closing");
        if is_killed {
            ranks.kill(1);
        }
        ranks.expect(0, "told");
    }
}

macro_rules! undelivered_on {
    ($($net:ident)+) => {$(
        #[test]
        fn $net() {
            for (is_slot, is_killed) in [(false, false), (true, false), (false, true), (true, true)] {
                super::close_tells_of_a_put_that_did_not_land(stringify!($net), is_slot, is_killed);
            }
        }
    )+};
}

mod close_tells_of_a_put_that_did_not_land {
    undelivered_on!(shm_no_cma ucx_tcp ofi_tcp);
}

/// Rank 1 is cut off before a put to its attached region can land. It counts once, and not at all
/// after a flush has told of it.
#[test]
fn close_counts_a_lost_put_to_a_region_once() {
    let rank =
        |fabric: &Fabric, (barrier, arrivals): &(Barrier, AtomicU32), rank, is_told: bool| {
            let engine = sim_engine(fabric, Default::default(), rank, 2);
            let worker = taglane::raw::worker(engine).unwrap();
            let window = worker.world().dynamic_window::<u8>().unwrap();
            let there = Target::new(1, window.attach(vec![0; 2000]).unwrap());
            worker.world().barrier().unwrap();
            window.get(&mut [0u8], there).unwrap();
            window.fence().unwrap();
            arrivals.fetch_add(1, SeqCst);
            poll_until(&worker, || arrivals.load(SeqCst) == 2);
            barrier.wait();
            if rank == 1 {
                barrier.wait();
                return;
            }
            let (local, remote) = window.iput_split(vec![1u8; 2000], there).unwrap();
            local.detach();
            remote.detach();
            fabric.kill(1);
            poll_until(&worker, || worker.gone_ranks() == [1]);
            if is_told {
                assert_error(window.flush(1), "rank 1 is gone");
            }
            drop(window);
            let closed = worker.close();
            barrier.wait();
            match closed {
                Err(Error::Undelivered { count, .. }) => assert_eq!((count, is_told), (1, false)),
                closed => assert_eq!((closed, is_told), (Ok(()), true)),
            }
        };
    isolated(|| {
        for is_told in [false, true] {
            let (fabric, meeting) = (&Fabric::new(1, 2), &(Barrier::new(2), AtomicU32::new(0)));
            fabric.tune(|settings| settings.calm());
            std::thread::scope(|scope| {
                scope.spawn(|| rank(fabric, meeting, 1, is_told));
                scope.spawn(|| rank(fabric, meeting, 0, is_told));
            });
        }
    });
}
