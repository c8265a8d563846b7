//! Seeded cases of halo plans and active messages on 1 to 9 ranks, each against a serial model.

use std::hash::{DefaultHasher, Hash, Hasher};

use fastrand::Rng;
use taglane::{Communicator, Worker};
use taglane_tests::{fabric, net, on_every_transport, on_transports, seeds};

use crate::{active, job, meshes, subdomains};

/// Each transport, simulated device and `TAGLANE_TEST_SEEDS` range draws cases of its own.
fn seed(group: &Communicator) -> u64 {
    let (mut hasher, device) = (DefaultHasher::new(), fabric().map(|it| it.settings()));
    (net().name, format!("{device:?}"), seeds(1), group.size()).hash(&mut hasher);
    hasher.finish()
}

/// Every member draws the same case, and so knows what all the others do.
fn check_group(group: &Communicator) {
    let mut rng = Rng::with_seed(seed(group));
    subdomains::check_random(group, &mut rng);
    meshes::check_random(group, &mut rng);
    active::check_random(group, &mut rng);
}

/// Nine ranks divide in two in each of five ways, which gives every size. Their order is reversed,
/// so that no rank in a group is the same as in the job.
fn one_to_nine_ranks(worker: &Worker) {
    let (world, rank) = (worker.world(), worker.world().rank());
    for larger in 5..=9 {
        let group = world.split(Some((rank < larger).into()), -(rank as i32));
        check_group(&group.unwrap().unwrap());
    }
    world.barrier().unwrap();
}

on_every_transport!(job(9).with_seeds(3) =>
    one_to_nine_ranks
);

// Small groups are cheap, so here they take many cases, and the rarer shapes with them.
on_transports!([shm sim] job(2) => many_cases = |worker| {
    let (world, mut rng) = (worker.world(), Rng::with_seed(seed(worker.world())));
    for _ in 0..if fabric().is_some() { 4 } else { 60 } {
        subdomains::check_random(world, &mut rng);
        meshes::check_random(world, &mut rng);
    }
    world.barrier().unwrap();
});
