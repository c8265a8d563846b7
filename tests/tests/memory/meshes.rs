//! Plans from lists of ids, and their sums.

use fastrand::Rng;
use taglane::{Communicator, Error, Field, HaloPlan, Worker};
use taglane_tests::{
    Net, fabric, meet_polling, on_every_transport, on_transports, wait_to_be_killed,
};

use crate::subdomains::{check_exchanges, random_fields};
use crate::{MOMENT, assert_error, job, ring};

/// One rank's cells, by their numbers in the whole mesh.
#[derive(Clone, Debug, Default)]
struct Part {
    owned: Vec<usize>,
    ghosts: Vec<usize>,
}

/// Some parts own nothing and some need nothing. Ghosts repeat, and may be of a rank's own cells.
fn draw(size: usize, rng: &mut Rng) -> Vec<Part> {
    let cells = [0, 5, 300, 3000][rng.usize(..12).div_ceil(4)];
    let mut owners = Vec::from_iter((0..size).filter(|_| rng.u8(..4) != 0));
    owners.push(rng.usize(..size));
    let (mut parts, is_tidy) = (vec![Part::default(); size], rng.bool());
    for cell in 0..cells {
        let place = if is_tidy {
            cell * owners.len() / cells
        } else {
            rng.usize(..owners.len())
        };
        parts[owners[place]].owned.push(cell);
    }
    for part in parts.iter_mut().filter(|_| cells != 0) {
        let count = [0, 3, cells / 2, cells][rng.usize(..4)];
        part.ghosts = (0..count).map(|_| rng.usize(..cells)).collect();
        match is_tidy {
            true => part.ghosts.sort(),
            false => rng.shuffle(&mut part.owned),
        }
    }
    parts
}

/// Numbers of such different sizes that the order of a sum shows in its bits.
fn addend(rank: usize, place: usize) -> f64 {
    let mut rng = Rng::with_seed((rank << 32 | place) as u64);
    (rng.f64() - 0.5) * 10f64.powi(rng.i32(-8..8))
}

/// A rank's cells after a sum, added in the order that is promised.
fn serial_sum(parts: &[Part], rank: usize) -> Vec<f64> {
    let own = &parts[rank];
    let places = std::collections::HashMap::<_, _>::from_iter(own.owned.iter().zip(0..));
    let mut cells =
        Vec::from_iter((0..own.owned.len() + own.ghosts.len()).map(|n| addend(rank, n)));
    for from in [rank]
        .into_iter()
        .chain((0..parts.len()).filter(|&other| other != rank))
    {
        for (cell, ghost) in parts[from].ghosts.iter().zip(parts[from].owned.len()..) {
            if let Some(&place) = places.get(cell) {
                let sum: &mut f64 = &mut cells[place];
                *sum += addend(from, ghost);
            }
        }
    }
    cells
}

pub fn check_random(group: &Communicator, rng: &mut Rng) {
    let (rank, parts) = (group.rank() as usize, draw(group.size() as usize, rng));
    let (own, spacing) = (&parts[rank], [1, 97, u64::MAX / 3001][rng.usize(..3)]);
    let ids = |cells: &[usize]| Vec::from_iter(cells.iter().map(|&cell| !(cell as u64 * spacing)));
    let mesh = group.mesh(&ids(&own.owned), &ids(&own.ghosts)).unwrap();
    let mut builder = group.halo_plan(2, &mesh).unwrap();
    let fields = random_fields(&mut builder, mesh.cells(), rng);
    let expected = |stamp: usize, exchanged: bool| {
        let value = |cell: &usize| 16 * cell + stamp + 1;
        let ghosts = own
            .ghosts
            .iter()
            .map(|cell| value(cell) * usize::from(exchanged));
        Vec::from_iter(own.owned.iter().map(value).chain(ghosts))
    };
    let plan = check_exchanges(builder, &fields, rng, &mesh, expected);
    plan.close().unwrap();

    let mut builder = group.halo_plan(3, &mesh).unwrap();
    let scalars = builder.allocate::<f64>().unwrap();
    let pairs = builder.register(vec![[0f64; 2]; mesh.cells()]).unwrap();
    let (mut plan, sums) = (builder.build().unwrap(), serial_sum(&parts, rank));
    for _ in 0..2 {
        for place in 0..mesh.cells() {
            let value = addend(rank, place);
            scalars.cells_mut().unwrap()[place] = value;
            pairs.cells_mut().unwrap()[place] = [-value, 2.0 * value];
        }
        plan.start_sum::<f64>(..).unwrap();
        plan.finish().unwrap();
        assert!(*scalars.cells().unwrap() == sums, "{mesh:?}");
        let expected = sums.iter().map(|sum| [-sum, 2.0 * sum]);
        assert!(pairs.cells().unwrap().iter().copied().eq(expected));
        plan.exchange(1..).unwrap();
    }
    plan.close().unwrap();
}

/// Each rank owns one cell, and has a ghost of rank 0's.
pub fn star(worker: &Worker, tag: i32, cells: [f64; 2]) -> (HaloPlan, Field<f64>) {
    let world = worker.world();
    let mesh = world.mesh(&[world.rank().into()], &[0]).unwrap();
    let mut builder = world.halo_plan(tag, &mesh).unwrap();
    let field = builder.register(cells.to_vec()).unwrap();
    (builder.build().unwrap(), field)
}

/// Rank 2's ghost is there long before rank 1's, and adding it first would give 1.
fn a_sum_keeps_its_order_when_ranks_are_late(worker: &Worker) {
    let rank = worker.world().rank() as usize;
    let (mut plan, field) = star(worker, 0, [[1e30, 0.0], [0.0, 1.0], [0.0, -1e30]][rank]);
    if rank != 1 {
        plan.start_sum::<f64>(..).unwrap();
    }
    meet_polling(worker);
    if rank == 0 {
        assert_eq!(plan.finish_timeout(MOMENT), Err(Error::Timeout));
        assert_eq!(field.interior(0..1).unwrap_err(), Error::Active);
    }
    meet_polling(worker);
    if rank == 1 {
        plan.start_sum::<f64>(..).unwrap();
    }
    plan.close().unwrap();
    assert_eq!(field.cells().unwrap()[0], 0.0);
}

on_every_transport!(job(3).with_seeds(2) => a_sum_keeps_its_order_when_ranks_are_late);

on_transports!([shm sim] job(3).with_seeds(1) => every_member_hears_of_a_wrong_id = |worker| {
    let (world, rank) = (worker.world(), u64::from(worker.world().rank()));
    let orphan: &[u64] = if rank == 2 { &[0, 77 << 20] } else { &[] };
    assert_error(world.mesh(&[rank], orphan), "rank 2 needs cell 80740352 of a mesh, which no");
    assert_error(world.mesh(&[rank % 2], &[]), "ranks 0 and 2 both own cell 0");
    assert_error(world.mesh(&[rank, 10 + rank, 11][..2 + usize::from(rank == 1)], &[]), "twice");
    let mesh = world.mesh(&[rank], &[]).unwrap();
    let reversed = world.split(Some(0), -(rank as i32)).unwrap().unwrap();
    assert_error(reversed.halo_plan(0, &mesh), "other ranks");
});

on_transports!([shm] job(2) => misused_sums_are_refused = |worker| {
    let (world, (rank, _, peer)) = (worker.world(), ring(worker));
    let (mut plan, field) = star(worker, 0, [1.0, 2.0]);
    assert_error(plan.start_sum::<f32>(..), "field 0 are not made of f32");
    assert_error(plan.start_sum::<u64>(..), "not made of u64");
    assert_error(field.interior(0..2), "not in the interior");
    let loan = field.interior(0..1).unwrap();
    assert_error(plan.start_sum::<f64>(..), "borrowed");
    drop(loan);
    meet_polling(worker);
    match rank {
        0 => plan.start_sum::<f64>(..).unwrap(),
        _ => plan.start(..).unwrap(),
    }
    meet_polling(worker);
    assert_error(plan.finish(), "only one rank is summing");

    let ghosts = [u64::from(peer); 2];
    let meshes = [1, 2].map(|count| world.mesh(&[rank.into()], &ghosts[..count]).unwrap());
    let built = world.halo_plan(1, &meshes[rank as usize]).unwrap().build();
    assert_error(built, "the number of a mesh's cells that this rank sends");
    meet_polling(worker);
});

on_transports!([shm sim] job(5).with_seeds(1) => the_example_finds_its_solution = |worker| {
    let [first, second] = [(); 2].map(|()| crate::cg::solve(worker.world()).unwrap());
    assert!(first.1 < 1e-8 && first == second, "{first:?} {second:?}");
});

// Every rank has ids at every home, and ghosts of only the next rank's cells.
on_transports!([sim] job(8).with_seeds(1) => making_a_mesh_connects_few_pairs = |worker| {
    let (rank, _, next) = ring(worker);
    let ids = |rank: u32| Vec::from_iter((0..200).map(|block| block << 12 | u64::from(rank)));
    let mesh = worker.world().mesh(&ids(rank), &ids(next)).unwrap();
    assert_eq!(mesh.cells(), 400);
    meet_polling(worker);
    // Those 1, 2 and 4 ranks away are five.
    assert_eq!(fabric().unwrap().counts().connections, 8 * 5);
    meet_polling(worker);
});

/// Rank 1 dies before its neighbours' next exchange, or before their next mesh.
fn lose_a_neighbour(worker: &Worker, makes_another: bool, die: impl FnOnce()) {
    let (world, (rank, left, right)) = (worker.world(), ring(worker));
    let make = || world.mesh(&[rank.into()], &[left.into(), right.into()]);
    let mut builder = world.halo_plan(0, &make().unwrap()).unwrap();
    let field = builder.allocate::<f64>().unwrap();
    let mut plan = builder.build().unwrap();
    field.cells_mut().unwrap()[0] = rank.into();
    plan.exchange(..).unwrap();
    assert_eq!(*field.cells().unwrap(), [rank, left, right].map(f64::from));
    if rank == 1 {
        for other in [0, 2] {
            world.recv(&mut [0u8; 0], other, 0).unwrap();
        }
        return die();
    }
    // It may die before this completes.
    let _ = world.send(&[0u8; 0], 1, 0);
    let outcome = match makes_another {
        true => make().map(drop),
        false => plan.exchange(..),
    };
    // The other survivor may have ended its plan first.
    let error = outcome.unwrap_err();
    assert!(
        matches!(error, Error::PeerGone { .. } | Error::PeerClosed { .. }),
        "{error}"
    );
    taglane_tests::poll_until(worker, || worker.gone_ranks().contains(&1));
    assert_error(world.barrier(), "is gone");
}

#[test]
fn a_death_ends_the_exchange_and_the_making_of_a_mesh() {
    for (net, makes_another) in [("shm", false), ("shm", true), ("ucx_tcp", false)] {
        let body = |worker: Worker| {
            lose_a_neighbour(&worker, makes_another, || wait_to_be_killed());
        };
        if let Some(mut ranks) = job(3).spawn(Net::named(net), body) {
            ranks.expect(1, "ready");
            ranks.kill(1);
            ranks.finish(&[1]);
        }
    }
}
