//! The exchange of `embed/fortran/examples/scale_rm.f90`, step for step, to compare the two fronts.
//!
//! ```text
//! taglane run -n 9 -- target/debug/examples/scale_rm [TIMED-EXCHANGES]
//! ```

use std::time::Instant;

use taglane::reduce::Sum;
use taglane::{Axis, Cartesian, Communicator, Order, Result, Subdomain, Worker};

/// KMAX, IMAX and JMAX of three of the weather model's test cases.
const SHAPES: [[usize; 3]; 3] = [[36, 45, 45], [128, 32, 32], [40, 20, 20]];
const HALO: usize = 2;
const FIELDS: usize = 5;
const STEPS: usize = 2;

/// Gives the wrong cells of all ranks, and this rank's median microseconds for an exchange.
fn run(world: &Communicator, [kmax, imax, jmax]: [usize; 3], timed: usize) -> Result<(u64, f64)> {
    let (rank, ranks) = (
        world.rank(),
        Cartesian::new(world.size(), [0; 2], [true; 2])?,
    );
    let [ka, ia] = [kmax, imax].map(|len| len + 2 * HALO);
    let axes = [
        Axis::whole(ka),
        Axis::split(imax, HALO, ranks.neighbours(rank, 0)),
        Axis::split(jmax, HALO, ranks.neighbours(rank, 1)),
    ];
    let part = Subdomain::new(Order::ColumnMajor, &axes).reach(2);
    let mut builder = world.halo_plan(1, &part)?;
    let fields = (0..FIELDS).map(|_| builder.register(vec![0f64; part.cells()]));
    let fields = fields.collect::<Result<Vec<_>>>()?;
    let mut plan = builder.build()?;

    // The value at the foot of a column, from its place in the whole periodic domain.
    let (place, shape) = (
        ranks.coordinates(rank).expect("it has every rank"),
        ranks.shape(),
    );
    let foot = |column: usize, stamp: usize| {
        let [x, y] = [(0, column % ia, imax), (1, column / ia, jmax)].map(|(axis, at, len)| {
            let whole = shape[axis] as usize * len;
            (place[axis] as usize * len + at + whole - HALO) % whole
        });
        ((stamp * 4096 + y) * 4096 + x) * 256
    };
    let is_interior = |column: usize| {
        (HALO..HALO + imax).contains(&(column % ia)) && (HALO..HALO + jmax).contains(&(column / ia))
    };

    let (mut wrong, mut times) = ([0u64], Vec::new());
    for step in 0..STEPS {
        for (field, stamp) in fields.iter().zip(step * FIELDS..) {
            let mut cells = field.cells_mut()?;
            for (column, cells) in cells.chunks_mut(ka).enumerate() {
                if is_interior(column) {
                    let values = foot(column, stamp)..;
                    (cells.iter_mut().zip(values)).for_each(|(cell, value)| *cell = value as f64);
                }
            }
        }
        plan.exchange(..)?;
        for (field, stamp) in fields.iter().zip(step * FIELDS..) {
            for (column, cells) in field.cells()?.chunks(ka).enumerate() {
                let pairs = cells.iter().zip(foot(column, stamp)..);
                wrong[0] += pairs.filter(|&(&cell, value)| cell != value as f64).count() as u64;
            }
        }
    }
    for _ in 0..timed {
        world.barrier()?;
        let start = Instant::now();
        plan.exchange(..)?;
        times.push(start.elapsed().as_secs_f64() * 1e6);
    }
    plan.close()?;
    world.allreduce(&mut wrong, Sum)?;
    times.sort_by(f64::total_cmp);
    Ok((wrong[0], times[timed / 2]))
}

fn main() -> std::result::Result<(), Box<dyn std::error::Error>> {
    let timed = std::env::args()
        .nth(1)
        .map_or(Ok(10), |text| text.parse())?;
    let worker = Worker::from_env()?;
    for shape @ [kmax, imax, jmax] in SHAPES {
        let (wrong, time) = run(worker.world(), shape, usize::max(timed, 1))?;
        if wrong != 0 {
            return Err(format!("{wrong} cells are wrong").into());
        } else if worker.world().rank() == 0 {
            println!("{kmax} x {imax} x {jmax}: every cell is right; {time:.1} us for an exchange");
        }
    }
    Ok(worker.close()?)
}
