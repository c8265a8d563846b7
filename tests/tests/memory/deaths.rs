//! A rank is killed while its peer depends on it in every way at once.

use taglane::{HaloMethod, Target, Worker};
use taglane_tests::{Net, fabric, on_transports, poll_until, wait_to_be_killed};

use crate::halo::small_plan;
use crate::{assert_error, job, ring};

fn lose_rank_one(worker: &Worker, die: impl FnOnce()) {
    let (world, (rank, _, peer)) = (worker.world(), ring(worker));
    let mut plans = [HaloMethod::Direct, HaloMethod::Packed].map(|m| small_plan(worker, m));
    let window = world.register_window(vec![0u8; 8]).unwrap();
    let mut lane = world.lane::<u8>(0, 1).to(peer).from(peer).open().unwrap();
    for value in 0..2 {
        lane.acquire().unwrap()[0] = value;
        lane.publish(1).unwrap();
    }
    lane.flush().unwrap();
    // A put's flush covers the lane's too, so the messages have landed when rank 1 dies.
    window.put(&[1u8; 8], Target::new(peer, 0)).unwrap();
    window.fence().unwrap();
    if rank == 1 {
        world.recv(&mut [0u8; 0], 0, 0).unwrap();
        return die();
    }
    let mut arrival = window.notification(1, 0, 2).unwrap();
    arrival.start().unwrap();
    let mut unopened = world.lane::<u8>(9, 1).from(1).open().unwrap();
    plans
        .iter_mut()
        .for_each(|(plan, _)| plan.start(..).unwrap());
    // It may die before this completes.
    let _ = world.send(&[0u8; 0], 1, 0);

    let gone = "rank 1 is gone";
    assert_error(lane.acquire(), gone);
    for value in 0..2 {
        assert_eq!(lane.receive().unwrap(), [value]);
        lane.release().unwrap();
    }
    assert_error(lane.receive(), gone);
    assert_error(unopened.receive(), gone);
    assert_error(arrival.wait(), gone);
    assert_error(window.put(&[1u8], Target::new(1, 0)), gone);
    assert_error(window.get(&mut [1u8], Target::new(1, 0)), gone);
    window.put(&[2u8], Target::new(0, 0)).unwrap();
    for (plan, [field, _]) in &mut plans {
        assert_error(plan.finish(), gone);
        poll_until(worker, || field.cells().is_ok());
    }
    assert_error(window.close(), gone);
    assert_error(lane.close(), gone);
}

fn kill_a_process(net: &str) {
    let body = |worker: Worker| {
        lose_rank_one(&worker, || wait_to_be_killed());
    };
    if let Some(mut ranks) = job(2).spawn(Net::named(net), body) {
        ranks.expect(1, "ready");
        ranks.kill(1);
        ranks.finish(&[1]);
    }
}

macro_rules! killed_on {
    ($($net:ident)+) => {$(
        #[test]
        fn $net() {
            kill_a_process(stringify!($net));
        }
    )+};
}

killed_on!(shm shm_no_cma ucx_tcp ofi_tcp ofi_shm);

on_transports!([sim] job(2) => cut_off = |worker| {
    lose_rank_one(worker, || fabric().unwrap().kill(1));
});
