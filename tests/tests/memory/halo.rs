use std::time::Duration;

use taglane::{Error, Field, Grid, HaloMethod, HaloPlan, NULL_RANK, Worker};
use taglane_tests::{meet_polling, on_every_transport, on_transports, poll_until};

use crate::{MOMENT, assert_error, job, ring};

const LEVELS: usize = 3;
const UNTOUCHED: f64 = -1.0;
const METHODS: [HaloMethod; 3] = [HaloMethod::Direct, HaloMethod::Packed, HaloMethod::Measured];

/// A global field divided among ranks, whose extents all differ.
#[derive(Clone, Copy, Debug)]
struct Domain {
    ranks: [usize; 2],
    periodic: [bool; 2],
    halo: [usize; 2],
    corners: bool,
    /// This rank's coordinates.
    at: [usize; 2],
}

impl Domain {
    /// The global coordinate of the first cell of the rank at `place`.
    fn origin(axis: usize, place: usize) -> usize {
        (0..place).map(|before| 2 + axis + before).sum()
    }

    fn interior(&self) -> [usize; 2] {
        [0, 1].map(|axis| 2 + axis + self.at[axis])
    }

    fn neighbour(&self, axis: usize, step: isize) -> u32 {
        let (mut at, count) = (self.at, self.ranks[axis] as isize);
        let place = at[axis] as isize + step;
        at[axis] = place.rem_euclid(count) as usize;
        match self.periodic[axis] || (0..count).contains(&place) {
            true => (at[1] * self.ranks[0] + at[0]) as u32,
            false => NULL_RANK,
        }
    }

    fn grid(&self) -> Grid {
        Grid::new(LEVELS, self.interior(), self.halo)
            .west_east(self.neighbour(0, -1), self.neighbour(0, 1))
            .south_north(self.neighbour(1, -1), self.neighbour(1, 1))
            .corners(self.corners)
    }

    /// This rank's cells of the global field `stamp`, before or after an exchange.
    fn reference(&self, stamp: usize, exchanged: bool) -> Vec<f64> {
        let spans = [0, 1].map(|axis| {
            let (own, halo) = (self.interior()[axis] as isize, self.halo[axis] as isize);
            let origin = Self::origin(axis, self.at[axis]) as isize;
            let whole = Self::origin(axis, self.ranks[axis]) as isize;
            let cell = |local: isize| {
                let exists = self.periodic[axis] || (0..whole).contains(&(origin + local));
                let global = exists.then_some((origin + local).rem_euclid(whole) as usize);
                (global, usize::from(!(0..own).contains(&local)))
            };
            (-halo..own + halo).map(cell).collect::<Vec<_>>()
        });
        let reach = usize::from(exchanged) * (1 + usize::from(self.corners));
        let mut cells = Vec::new();
        for &(j, beyond_j) in &spans[1] {
            for &(i, beyond_i) in &spans[0] {
                let column = i.zip(j).filter(|_| beyond_i + beyond_j <= reach);
                let value = |k, (i, j)| (((stamp * 32 + j) * 32 + i) * LEVELS + k) as f64;
                cells.extend((0..LEVELS).map(|k| column.map_or(UNTOUCHED, |c| value(k, c))));
            }
        }
        cells
    }
}

enum AnyField {
    Single(Field<f32>),
    Double(Field<f64>),
}

impl AnyField {
    fn set(&self, values: &[f64]) {
        match self {
            Self::Double(field) => field.cells_mut().unwrap().copy_from_slice(values),
            Self::Single(field) => {
                let mut cells = field.cells_mut().unwrap();
                cells
                    .iter_mut()
                    .zip(values)
                    .for_each(|(cell, &value)| *cell = value as f32);
            }
        }
    }

    fn get(&self) -> Vec<f64> {
        match self {
            Self::Double(field) => field.cells().unwrap().to_vec(),
            Self::Single(field) => field.cells().unwrap().iter().map(|&c| c.into()).collect(),
        }
    }
}

fn check_domain(worker: &Worker, domain: Domain, method: HaloMethod) {
    let grid = domain.grid().method(method);
    let mut builder = worker.world().halo_plan(1, grid).unwrap();
    let fields = [
        AnyField::Double(builder.allocate().unwrap()),
        AnyField::Single(builder.allocate().unwrap()),
        AnyField::Double(builder.register(vec![0.0; grid.cells()]).unwrap()),
    ];
    fields[0].set(&domain.reference(0, false));
    let mut plan = builder.build().unwrap();
    assert_eq!(
        fields[0].get(),
        domain.reference(0, false),
        "building changed a cell"
    );
    for (step, range) in [0..3, 1..2, 2..2, 1..3].into_iter().enumerate() {
        for (number, field) in fields.iter().enumerate() {
            field.set(&domain.reference(3 * step + number, false));
        }
        plan.exchange(range.clone()).unwrap();
        for (number, field) in fields.iter().enumerate() {
            let expected = domain.reference(3 * step + number, range.contains(&number));
            assert_eq!(
                field.get(),
                expected,
                "{domain:?} {method:?} {step} {number}"
            );
        }
    }
    plan.close().unwrap();
    let [.., AnyField::Double(own)] = fields else {
        unreachable!()
    };
    let back = own.into_storage().unwrap().unwrap().into_vec();
    assert_eq!(back, domain.reference(11, true));
}

fn check_every_cell(worker: &Worker, ranks: [usize; 2], methods: &[HaloMethod]) {
    let rank = worker.world().rank() as usize;
    let shapes = [
        ([true, true], [2, 2], true),
        ([false, false], [1, 2], true),
        ([true, false], [2, 1], false),
        ([false, true], [0, 3], true),
    ];
    for (n, (periodic, halo, corners)) in shapes.into_iter().enumerate() {
        let at = [rank % ranks[0], rank / ranks[0]];
        let domain = Domain {
            ranks,
            periodic,
            halo,
            corners,
            at,
        };
        // Timing takes many exchanges, and ends in one of the other two.
        let wanted = |&&method: &&HaloMethod| n == 0 || method != HaloMethod::Measured;
        for &method in methods.iter().filter(wanted) {
            check_domain(worker, domain, method);
        }
    }
}

fn grid_2x1(worker: &Worker) {
    check_every_cell(worker, [2, 1], &METHODS);
}

fn grid_3x3(worker: &Worker) {
    check_every_cell(worker, [3, 3], &METHODS[..2]);
}

fn grid_4x3(worker: &Worker) {
    check_every_cell(worker, [4, 3], &METHODS);
}

on_transports!([loopback] job(1) => grid_1x1 = |w| check_every_cell(w, [1, 1], &METHODS));
on_every_transport!(job(2) => grid_2x1);
on_every_transport!(job(9).with_seeds(2) => grid_3x3);
on_transports!([shm sim] job(12).with_seeds(1) => grid_4x3);

/// Two fields of one cell and its halo, in a ring along i.
pub fn small_plan(worker: &Worker, method: HaloMethod) -> (HaloPlan, [Field<u32>; 2]) {
    let (_, left, right) = ring(worker);
    let grid = Grid::new(1, [1, 1], [1, 0])
        .west_east(left, right)
        .method(method);
    let mut builder = worker.world().halo_plan(0, grid).unwrap();
    let fields = [(); 2].map(|()| builder.allocate().unwrap());
    let plan = builder.build().unwrap();
    assert_eq!(
        (plan.method([1, 0]), plan.method([0, 1])),
        (Some(method), None)
    );
    (plan, fields)
}

fn nothing_lands_before_its_owner_starts(worker: &Worker) {
    let (world, (rank, _, peer)) = (worker.world(), ring(worker));
    for method in &METHODS[..2] {
        let (mut plan, [field, spare]) = small_plan(worker, *method);
        field.cells_mut().unwrap()[1] = 10 + rank;
        if rank == 0 {
            plan.start(..1).unwrap();
            assert_eq!(plan.finish_timeout(MOMENT), Err(Error::Timeout));
            assert_eq!(
                (plan.test(), plan.start(..)),
                (Ok(false), Err(Error::Active))
            );
            assert_eq!(field.cells().unwrap_err(), Error::Active);
            assert_eq!(field.cells_mut().unwrap_err(), Error::Active);
            assert_eq!(*field.interior_row(0).unwrap(), [10]);
            spare.cells_mut().unwrap().fill(1);
            meet_polling(worker);
            // The neighbour finishes while this rank is in another call.
            world.recv(&mut [0u8; 0], 1, 0).unwrap();
            poll_until(worker, || plan.test().unwrap());
        } else {
            meet_polling(worker);
            assert_eq!(*field.cells().unwrap(), [0, 11, 0]);
            plan.exchange(..1).unwrap();
            world.send(&[0u8; 0], 0, 0).unwrap();
        }
        assert_eq!(*field.cells().unwrap(), [10 + peer, 10 + rank, 10 + peer]);
        plan.close().unwrap();
    }
}

fn other_fields_are_an_error_and_do_not_land(worker: &Worker) {
    let rank = worker.world().rank() as usize;
    for method in &METHODS[..2] {
        let (mut plan, fields) = small_plan(worker, *method);
        fields
            .iter()
            .for_each(|field| field.cells_mut().unwrap()[1] = 5);
        meet_polling(worker);
        let error = plan.exchange(rank..=rank).unwrap_err();
        assert!(matches!(
            error,
            Error::Mismatch { .. } | Error::PeerClosed { .. }
        ));
        assert_eq!(plan.start(..), Err(error));
        poll_until(worker, || fields[rank].cells().is_ok());
        assert!(
            fields
                .iter()
                .all(|field| *field.cells().unwrap() == [0, 5, 0])
        );
    }
    meet_polling(worker);
}

on_every_transport!(job(2) =>
    nothing_lands_before_its_owner_starts,
    other_fields_are_an_error_and_do_not_land,
);

// Rank 3 agrees with both its neighbours, and must still hear of the failure.
on_transports!([shm sim] job(5) => a_disagreement_fails_every_rank = |worker| {
    let (rank, left, right) = ring(worker);
    let grid = Grid::new(2, [4, 4 + usize::from(rank == 0)], [1, 1]).west_east(left, right);
    let outcome = worker.world().halo_plan(0, grid).unwrap().build();
    match rank {
        0 => assert_error(outcome, "the shared edge in j is 4 there and 5 here"),
        _ => assert_error(outcome, "rank "),
    }
    meet_polling(worker);
});

on_transports!([shm] job(2) => misuse_is_refused = |worker| {
    let (world, (rank, _, peer)) = (worker.world(), ring(worker));
    let grid = Grid::new(1, [2, 2], [1, 1]);
    let begin = |grid| world.halo_plan(rank as i32, grid);
    assert_error(begin(Grid::new(1, [2, 2], [3, 1])), "wider");
    assert_error(begin(Grid::new(0, [2, 2], [1, 1])), "no cells");
    assert_error(begin(Grid::new(9, [usize::MAX, 2], [1, 1])), "any memory");
    assert_error(begin(grid.west_east(0, 2)), "rank 2 is not in");
    assert_error(begin(grid.west_east(rank, NULL_RANK)).unwrap().build(), "both sides");
    let unanswered = begin(grid.west_east(peer, peer)).unwrap();
    assert_error(unanswered.build_timeout(MOMENT), "deadline");
    let mut builder = begin(grid).unwrap();
    assert_error(builder.register(vec![0f32; 15]), "15 cells");
    let field = builder.allocate::<f32>().unwrap();
    let mut plan = builder.build().unwrap();
    assert_error(plan.start(..2), "not among");
    assert_error(field.interior_row(0), "not in the interior");
    std::mem::forget(field.cells().unwrap());
    assert_error(plan.start(..), "borrowed");
    assert_error(field.cells_mut(), "borrowed");
    assert_error(field.into_storage(), "still open");
    meet_polling(worker);
});

/// The fabric delays slots and their release, so in some round a rank has none.
fn a_wait_for_slots_times_out_and_leaves_the_plan_whole(worker: &Worker) {
    let (world, rank) = (worker.world(), worker.world().rank());
    let grid = Grid::new(2, [4, 4], [1, 1]).west_east(1 - rank, 1 - rank);
    let mut builder = world.halo_plan(3, grid).unwrap();
    let field = builder.allocate::<u64>().unwrap();
    // Rows this short are always packed.
    let mut plan = builder.build().unwrap();
    let (mut round, mut timeouts) = (0, [0u64]);
    while timeouts == [0] {
        for _ in 0..50 {
            while let Err(error) = plan.wait_for_slots(Some(Duration::ZERO)) {
                assert_eq!(error, Error::Timeout);
                timeouts[0] += 1;
            }
            round += 2;
            field.cells_mut().unwrap().fill(round + u64::from(rank));
            plan.exchange(..).unwrap();
            let halo = field.cells().unwrap()[grid.index(0, 2, 1)];
            assert_eq!(halo, round + u64::from(1 - rank));
        }
        world
            .allreduce(&mut timeouts, taglane::reduce::Sum)
            .unwrap();
    }
}

on_transports!([sim] job(2).with_fabric(|fabric| fabric.max_delay = 200).with_seeds(2) =>
    a_wait_for_slots_times_out_and_leaves_the_plan_whole);
