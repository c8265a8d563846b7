//! Plans of one to four split axes.

use std::fmt::Debug;

use fastrand::Rng;
use taglane::{
    Axis, Cartesian, Communicator, Error, Field, Grid, HaloMethod, NULL_RANK, Order, Subdomain,
};
use taglane_tests::{meet_polling, on_transports};

use crate::{assert_error, job, ring};

/// One axis of the whole array, as one rank sees it.
#[derive(Debug)]
struct Line {
    /// The length of each part. An axis that is not split has one.
    lens: Vec<usize>,
    own: usize,
    halo: usize,
    periodic: bool,
    padding: [usize; 2],
}

impl Line {
    /// The nearest part that has cells, in a direction. An empty part has no neighbours.
    fn beside(&self, step: i64) -> Option<i64> {
        let parts = self.lens.len() as i64;
        let places = (1..=parts).map(|distance| self.own as i64 + step * distance);
        let mut places = places.filter(|place| self.periodic || (0..parts).contains(place));
        let found = places.find(|place| self.lens[place.rem_euclid(parts) as usize] != 0);
        found.filter(|_| self.lens[self.own] != 0)
    }

    /// For each cell, its coordinate in the whole array and whether it is halo, if it is in there.
    fn cells(&self) -> Vec<Option<(usize, bool)>> {
        let (len, halo) = (self.lens[self.own] as i64, self.halo as i64);
        let origin = self.lens[..self.own].iter().sum::<usize>() as i64;
        let whole = self.lens.iter().sum::<usize>() as i64;
        let cell = |at: i64| {
            let exists = len != 0 && (self.periodic || (0..whole).contains(&(origin + at)));
            let is_halo = !(0..len).contains(&at);
            exists.then(|| ((origin + at).rem_euclid(whole) as usize, is_halo))
        };
        let [before, after] = self.padding.map(|cells| vec![None; cells]);
        [before, (-halo..len + halo).map(cell).collect(), after].concat()
    }
}

/// For each cell in memory order: its number in the whole array, and on how many axes it is halo.
fn serial_model(lines: &[Line], order: Order) -> Vec<Option<(usize, usize)>> {
    let mut slowest_first = Vec::from_iter(lines);
    if order == Order::ColumnMajor {
        slowest_first.reverse();
    }
    (slowest_first.into_iter()).fold(vec![Some((0, 0))], |outer, line| {
        let (inner, whole) = (line.cells(), line.lens.iter().sum::<usize>());
        let join = |outer: Option<(usize, usize)>, inner: Option<(usize, bool)>| {
            let ((number, beyond), (at, is_halo)) = (outer?, inner?);
            Some((number * whole + at, beyond + usize::from(is_halo)))
        };
        let rows = outer
            .iter()
            .map(|&o| inner.iter().map(move |&i| join(o, i)));
        rows.flatten().collect()
    })
}

/// A random array, and this rank's part of it.
fn draw(group: &Communicator, rng: &mut Rng) -> (Vec<Line>, Vec<Axis>) {
    let (split, whole) = (rng.usize(1..=4), rng.usize(0..=1));
    let mut kinds = Vec::from_iter((0..split + whole).map(|axis| axis < split));
    rng.shuffle(&mut kinds);
    let shape = [0, 1, 2, 3].map(|axis| u32::from(axis >= split));
    let ranks = Cartesian::new(group.size(), shape, [true; 4]).unwrap();
    let here = ranks.coordinates(group.rank()).unwrap();
    // Ranks pad differently, and choose their own rails.
    let mut own = Rng::with_seed(rng.u64(..) ^ u64::from(group.rank()));
    let (mut lines, mut axes, mut numbers) = (Vec::new(), Vec::new(), 0..);
    for is_split in kinds {
        let number = is_split.then(|| numbers.next().unwrap());
        let halo = number.map_or(0, |_| {
            [0, 1, 1, 1, 1 + usize::from(split < 4)][rng.usize(..5)]
        });
        let mut len = |_| match rng.u8(..8) {
            0 if is_split => 0,
            extra => halo.max(1) + usize::from(extra) % (6 - split),
        };
        let line = Line {
            lens: Vec::from_iter((0..number.map_or(1, |n| ranks.shape()[n])).map(&mut len)),
            own: number.map_or(0, |n| here[n] as usize),
            halo,
            periodic: rng.u8(..3) != 0,
            padding: [(); 2].map(|()| own.usize(..4).saturating_sub(1 + split / 3)),
        };
        let len = line.lens[line.own];
        let axis = number.map_or(Axis::whole(len), |n| {
            let rank_at = |place| {
                let mut there = here.map(i64::from);
                there[n] = place;
                ranks.rank_at(there)
            };
            let neighbours = [-1, 1].map(|step| line.beside(step).map_or(NULL_RANK, rank_at));
            match own.bool() {
                true => Axis::split(len, halo, neighbours).rails(own.u8(..8), own.u8(..8)),
                false => Axis::split(len, halo, neighbours),
            }
        });
        axes.push(axis.padding(line.padding[0], line.padding[1]));
        lines.push(line);
    }
    (lines, axes)
}

/// A field whose cells are made from numbers.
pub trait Numbered {
    fn set(&self, numbers: &[usize]);
    fn holds(&self, numbers: &[usize]) -> bool;
}

macro_rules! numbered {
    ($($cell:ty = $make:expr),+) => {$(
        impl Numbered for Field<$cell> {
            fn set(&self, numbers: &[usize]) {
                let cells = Vec::from_iter(numbers.iter().copied().map($make));
                self.cells_mut().unwrap().copy_from_slice(&cells);
            }

            fn holds(&self, numbers: &[usize]) -> bool {
                (self.cells().unwrap().iter().copied()).eq(numbers.iter().copied().map($make))
            }
        }
    )+};
}

numbered!(
    u32 = |n| n as u32,
    [u8; 3] = |n: usize| [n as u8, (n >> 8) as u8, (n >> 16) as u8],
    [f64; 24] = |n| std::array::from_fn(|part| (24 * n + part) as f64)
);

/// Words, odd bytes and spinors, some in the library's memory and some in the caller's.
pub fn random_fields(
    builder: &mut taglane::HaloBuilder,
    cells: usize,
    rng: &mut Rng,
) -> Vec<Box<dyn Numbered>> {
    let field = |kind| -> Box<dyn Numbered> {
        match kind {
            0 => Box::new(builder.allocate::<u32>().unwrap()),
            1 => Box::new(builder.register(vec![0u32; cells]).unwrap()),
            2 => Box::new(builder.allocate::<[u8; 3]>().unwrap()),
            3 => Box::new(builder.allocate::<[f64; 24]>().unwrap()),
            _ => Box::new(builder.register(vec![[0f64; 24]; cells]).unwrap()),
        }
    };
    let count = rng.usize(1..=3);
    (0..count).map(|_| rng.u8(..5)).map(field).collect()
}

/// Builds a plan and exchanges random ranges of its fields. `expected` gives this rank's cells for
/// a stamp, before or after an exchange.
pub fn check_exchanges(
    builder: taglane::HaloBuilder,
    fields: &[Box<dyn Numbered>],
    rng: &mut Rng,
    case: &dyn Debug,
    expected: impl Fn(usize, bool) -> Vec<usize>,
) -> taglane::HaloPlan {
    fields.iter().for_each(|f| f.set(&expected(0, false)));
    let mut plan = builder.build().unwrap();
    let is_kept = fields.iter().all(|field| field.holds(&expected(0, false)));
    assert!(is_kept, "building changed a cell of {case:?}");
    for step in 1..=3 {
        let first = if step == 1 {
            0
        } else {
            rng.usize(..fields.len())
        };
        let range = first..if step == 1 {
            fields.len()
        } else {
            rng.usize(first..=fields.len())
        };
        for (number, field) in fields.iter().enumerate() {
            field.set(&expected(3 * step + number, false));
        }
        plan.exchange(range.clone()).unwrap();
        for (number, field) in fields.iter().enumerate() {
            let cells = expected(3 * step + number, range.contains(&number));
            assert!(field.holds(&cells), "field {number}, step {step}: {case:?}");
        }
    }
    plan
}

pub fn check_random(group: &Communicator, rng: &mut Rng) {
    let (lines, axes) = draw(group, rng);
    let order = [Order::RowMajor, Order::ColumnMajor][rng.usize(..2)];
    let method = [HaloMethod::Direct, HaloMethod::Packed, HaloMethod::Measured][rng.usize(..5) / 2];
    let (reach, model) = (rng.usize(1..=4), serial_model(&lines, order));
    let part = Subdomain::new(order, &axes).reach(reach).method(method);
    assert_eq!(part.cells(), model.len());
    let mut builder = group.halo_plan(1, &part).unwrap();
    let fields = random_fields(&mut builder, part.cells(), rng);
    let expected = |stamp: usize, exchanged: bool| {
        let filled = |&(_, beyond): &(usize, usize)| beyond <= reach * usize::from(exchanged);
        let value = |(number, _)| 16 * number + stamp + 1;
        Vec::from_iter(
            model
                .iter()
                .map(|cell| cell.filter(filled).map_or(0, value)),
        )
    };
    let plan = check_exchanges(builder, &fields, rng, &part, expected);
    plan.close().unwrap();
}

on_transports!([loopback] job(1) => just_the_interior_is_lent = |worker| {
    let mut rng = Rng::with_seed(1);
    for order in [Order::RowMajor, Order::ColumnMajor].repeat(20) {
        let (lines, axes) = draw(worker.world(), &mut rng);
        let (part, model) = (Subdomain::new(order, &axes), serial_model(&lines, order));
        let mut builder = worker.world().halo_plan(1, &part).unwrap();
        let field = builder.allocate::<u8>().unwrap();
        let mut plan = builder.build().unwrap();
        plan.start(..).unwrap();
        for start in 0..=model.len() {
            let run = model[start..].iter().take_while(|cell| matches!(cell, Some((_, 0)))).count();
            assert_eq!(field.interior(start..start + run).unwrap().len(), run);
            for end in [start + run + 1, rng.usize(start + run + 1..=model.len() + 1)] {
                assert_error(field.interior(start..end), "not in the interior");
            }
        }
        assert_error(field.interior_row(1), "only the field of a `Grid`");
    }
});

on_transports!([shm sim] job(2).with_seeds(1) => a_grid_meets_its_subdomain = |worker| {
    let (world, (rank, _, peer)) = (worker.world(), ring(worker));
    let axes = [Axis::whole(8), Axis::split(1, 1, [peer; 2]), Axis::split(1, 0, [NULL_RANK; 2])];
    let mut builder = match rank {
        0 => world.halo_plan(1, Grid::new(8, [1, 1], [1, 0]).west_east(peer, peer)),
        _ => world.halo_plan(1, &Subdomain::new(Order::ColumnMajor, &axes)),
    }
    .unwrap();
    let field = builder.register(vec![u64::from(rank); 24]).unwrap();
    let mut plan = builder.build().unwrap();
    plan.exchange(..).unwrap();
    let expected = [peer, rank, peer].map(|owner| [u64::from(owner); 8]).concat();
    assert_eq!(*field.cells().unwrap(), expected);
    assert_error(plan.start_sum::<u64>(..), "only the plan of a mesh");
    plan.close().unwrap();
});

on_transports!([shm] job(2) => wrong_subdomains_are_refused = |worker| {
    let (world, (rank, _, peer)) = (worker.world(), ring(worker));
    let (line, open) = (Axis::split(4, 1, [peer; 2]), Axis::split(4, 1, [NULL_RANK; 2]));
    let part = |axes: &[Axis]| Subdomain::new(Order::RowMajor, axes);
    let mut eight = [Axis::whole(1); 8];
    eight[0] = line;
    for (wrong, words) in [
        (part(&[]), "0 are split"),
        (part(&[open; 5]), "5 are split"),
        (part(&eight), "8 axes"),
        (part(&[line]).reach(0), "reach of 0"),
        (part(&[Axis::split(1, 2, [NULL_RANK, peer])]), "2 is wider than an interior of 1"),
        (part(&[Axis::split(4, 1, [2, peer])]), "rank 2 is not in"),
        (part(&[line.padding(usize::MAX, 1), Axis::whole(0)]), "any memory"),
        (part(&[line.padding(1 << 24, 0)]), "2^24"),
    ] {
        assert_error(world.halo_plan(0, &wrong), words);
    }
    let agreed = part(&[line, open]);
    let others = [
        (part(&[line, open, Axis::whole(1)]), "the number of axes"),
        (part(&[line, Axis::whole(4)]), "split axes"),
        (Subdomain::new(Order::ColumnMajor, &[line, open]), "the memory order"),
        (agreed.clone().reach(2), "the reach"),
        (agreed.clone().method(HaloMethod::Packed), "the method"),
        (part(&[Axis::split(4, 2, [peer; 2]), open]), "the halo's width on axis 0"),
        (part(&[line, Axis::split(5, 1, [NULL_RANK; 2])]), "the shared edge on axis 1"),
    ];
    for (tag, (other, words)) in (0..).zip(&others) {
        let built = world.halo_plan(tag, [&agreed, other][rank as usize]).unwrap().build();
        assert!(matches!(built, Err(Error::Mismatch { .. })), "{built:?}");
        assert_error(built, words);
    }
    meet_polling(worker);
});
