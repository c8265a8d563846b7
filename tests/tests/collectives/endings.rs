//! Members that leave or die.

use std::sync::atomic::{AtomicU32, Ordering::SeqCst};
use std::time::Duration;

use taglane::reduce::Sum;
use taglane::{Communicator, Error, Result, Worker};
use taglane_tests::{
    Job, Net, announce, between_processes, fabric, idle, meet_polling, on_every_transport,
    on_transports, poll_until,
};

use crate::{assert_error, warm_copy};

/// Rank 0 made the board. It posts, frees the communicator and closes before the others begin.
fn a_member_may_leave_once_it_has_done_its_part(worker: &Worker) {
    let (group, rank) = (warm_copy(worker.world()), worker.world().rank());
    group.broadcast(&mut [0u8; 1000], 0).unwrap();
    group.gatherv(&[0u8], &mut [0; 3], &[1; 3], 0).unwrap();
    if rank != 0 {
        poll_until(worker, || worker.gone_ranks().contains(&0));
    }
    for len in [1, 1000] {
        let mut data = vec![rank as u8 + 7; len];
        group.broadcast(&mut data, 0).unwrap();
        assert_eq!(data, vec![7; len]);
    }
    let mut sum = [rank + 1];
    group.reduce(&mut sum, Sum, 1).unwrap();
    assert_eq!(sum, [[1, 6, 3][rank as usize]]);
    if rank == 1 {
        assert_error(group.broadcast(&mut sum, 0), "rank 0 is gone");
    }
}

/// The others' calls need what rank 1 does after it has begun to close.
fn closing_finishes_the_calls_that_were_started(worker: &Worker) {
    let request = worker.world().iallreduce(vec![1u32; 50_000], Sum).unwrap();
    if worker.world().rank() != 1 {
        assert_eq!(request.finish().unwrap().0, vec![3; 50_000]);
    }
}

on_every_transport!(Job::new(3).with_seeds(2) => a_member_may_leave_once_it_has_done_its_part);
on_transports!([shm sim ucx_tcp] Job::new(3).with_seeds(2) => closing_finishes_the_calls_that_were_started);

fn a_freed_communicator_fails_those_who_need_its_member(worker: &Worker) {
    let group = warm_copy(worker.world());
    match group.rank() {
        1 => drop(group),
        _ => assert_error(
            group.ibroadcast(vec![0u8], 1).unwrap().wait(),
            "rank 1 has closed",
        ),
    }
    meet_polling(worker);
}

on_transports!([shm sim] Job::new(3).with_seeds(1) => a_freed_communicator_fails_those_who_need_its_member);

#[test]
fn closing_reports_a_call_that_the_others_never_made() {
    let job = Job::new(2).with(|settings| settings.linger = Duration::from_millis(50));
    let rank = |worker: Worker| {
        let world = worker.world().clone();
        if world.rank() == 1 {
            return assert_error(world.recv(&mut [0u8], 0, 0), "rank 0 is gone");
        }
        let barrier = world.ibarrier().unwrap();
        assert!(matches!(
            worker.close(),
            Err(Error::Undelivered { rank: 1, .. })
        ));
        assert_eq!(barrier.wait(), Err(Error::Closed));
        assert_eq!(world.barrier(), Err(Error::Closed));
    };
    if let Some(ranks) = job.spawn(Net::named("shm"), rank) {
        ranks.finish(&[]);
    }
}

/// Rank 0 has never been connected to rank 3, and waits for rank 2, which makes no call. Those
/// that see the death are in no collective call.
fn the_death_of_a_stranger_ends_a_call(worker: &Worker) {
    static RETURNS: AtomicU32 = AtomicU32::new(0);
    let (world, before) = (worker.world(), RETURNS.load(SeqCst));
    world.broadcast(&mut [0u8], 1).unwrap();
    meet_polling(worker);
    let has_returned = || RETURNS.load(SeqCst) != before;
    match world.rank() {
        0 => {
            let request = world.ibroadcast(vec![0u8], 1).unwrap();
            fabric().unwrap().kill(3);
            assert_error(request.wait(), "rank 3 is gone");
            RETURNS.fetch_add(1, SeqCst);
        }
        2 | 3 => {
            while !has_returned() {
                std::thread::sleep(Duration::from_millis(1));
            }
        }
        _ => poll_until(worker, has_returned),
    }
    meet_polling(worker);
}

on_transports!([sim] Job::new(6).with_seeds(1) => the_death_of_a_stranger_ends_a_call);

// Rank 1 leads the second host. Ranks 2 and 3 lead none, and so use no network.
on_transports!([sim] Job::new(4).with_hosts(2).with_seeds(2) => a_lost_leader_ends_a_relay = |worker| {
    let (world, counts) = (worker.world(), [2000; 4]);
    let exchange = || world.alltoallv(&[1u8; 8000], &mut [0; 8000], &counts, &counts);
    exchange().unwrap();
    meet_polling(worker);
    if world.rank() == 1 {
        fabric().unwrap().kill(1);
    }
    assert_error(exchange(), "is gone");
    meet_polling(worker);
});

const LONG: usize = 300_000;

const CALLS: [fn(&Communicator) -> Result<()>; 6] = [
    |group| group.allreduce(&mut [1u64], Sum),
    |group| group.iallreduce(vec![1u8; LONG], Sum)?.wait().map(drop),
    |group| group.alltoall(&vec![1u8; 4 * LONG], &mut vec![0; 4 * LONG]),
    |group| group.gather(&vec![1u8; LONG], &mut vec![0; 4 * LONG], 1),
    |group| group.broadcast(&mut [1u8], 1),
    |group| group.scan(&mut vec![1u8; LONG], Sum),
];

/// Rank 3 is killed. Each survivor announces that it has returned, and then makes no call.
fn survive(net: Net, survivors: &[u32], body: impl Fn(&Worker) -> Result<()>) {
    let rank = |worker: Worker| {
        assert_error(body(&worker), "rank 3 is gone");
        announce("returned");
        idle()
    };
    if let Some(mut ranks) = Job::new(4).spawn(net, rank) {
        (0..4).for_each(|rank| ranks.expect(rank, "ready"));
        ranks.kill(3);
        (survivors.iter()).for_each(|&rank| ranks.expect(rank, "returned"));
    }
}

fn a_death_ends_a_loop_of_calls(net: Net) {
    survive(net, &[0, 1, 2], |worker| {
        let round = || CALLS.iter().try_for_each(|call| call(worker.world()));
        round()?;
        worker.world().barrier()?;
        announce("ready");
        loop {
            round()?;
        }
    });
}

/// Rank 1 never makes the calls, in which the others' long sends and receives wait for it.
fn a_death_ends_calls_that_a_survivor_never_makes(net: Net) {
    survive(net, &[0, 2], |worker| {
        let groups = CALLS.map(|call| {
            let group = worker.world().duplicate().unwrap();
            call(&group).map(|()| group).unwrap()
        });
        worker.world().barrier()?;
        announce("ready");
        if worker.world().rank() % 2 == 1 {
            idle();
        }
        let data = || vec![1u8; LONG];
        let pairs = [
            groups[0].ialltoall(data().repeat(4), data().repeat(4))?,
            groups[1].igather(data(), Vec::new(), 1)?,
        ];
        let singles = [
            groups[2].iallreduce(data(), Sum)?,
            groups[4].ibroadcast(vec![0], 1)?,
        ];
        let outcome = CALLS[2](&groups[3]);
        (pairs.iter().map(|it| it.wait()))
            .chain(singles.iter().map(|it| it.wait()))
            .for_each(|outcome| assert_error(outcome, "rank 3 is gone"));
        outcome
    });
}

between_processes!(a_death_ends_a_loop_of_calls a_death_ends_calls_that_a_survivor_never_makes);
