//! Heat diffusion in a slab, on a halo plan, checked bit for bit against a serial run.
//!
//! The slab is periodic in i, held at zero beyond its ends in j, and insulated in k. Any number of
//! ranks divide it, unevenly if need be.
//!
//! `cargo build --example heat && cargo run -- run -n 6 -- target/debug/examples/heat`

use std::ops::Range;
use std::process::ExitCode;

use taglane::{Any, Grid, NULL_RANK, Worker};

const LEVELS: usize = 8;
const STEPS: usize = 50;

fn initial(i: usize, j: usize, k: usize) -> f64 {
    ((7 * i + 13 * j + 29 * k) % 31) as f64
}

/// A cell after one step. `old` gives the cell at 0, 1 or 2 in i and j, with this one at 1.
fn diffuse(k: usize, old: impl Fn(usize, usize, usize) -> f64) -> f64 {
    let sides = old(0, 1, k) + old(2, 1, k) + old(1, 0, k) + old(1, 2, k);
    let corners = old(0, 0, k) + old(0, 2, k) + old(2, 0, k) + old(2, 2, k);
    let vertical = old(1, 1, k.saturating_sub(1)) + old(1, 1, (k + 1).min(LEVELS - 1));
    0.4 * old(1, 1, k) + 0.08 * (sides + vertical) + 0.03 * corners
}

fn cells(i: Range<usize>, j: Range<usize>) -> impl Iterator<Item = (usize, usize, usize)> {
    let columns = j.flat_map(move |j| i.clone().map(move |i| (i, j)));
    columns.flat_map(|(i, j)| (0..LEVELS).map(move |k| (i, j, k)))
}

/// The whole slab at the end, computed with no halo and no library.
fn serial([ni, nj]: [usize; 2]) -> impl Fn(usize, usize, usize) -> f64 {
    let index = move |i, j, k| (j * ni + i) * LEVELS + k;
    let all = || cells(0..ni, 0..nj);
    let mut slab: Vec<f64> = all().map(|(i, j, k)| initial(i, j, k)).collect();
    for _ in 0..STEPS {
        let old = |i: usize, j: usize, k| match (1..=nj).contains(&j) {
            true => slab[index((i + ni - 1) % ni, j - 1, k)],
            false => 0.0,
        };
        let new = |(i, j, k)| diffuse(k, |di, dj, k| old(i + di, j + dj, k));
        slab = all().map(new).collect();
    }
    move |i, j, k| slab[index(i, j, k)]
}

fn main() -> taglane::Result<ExitCode> {
    let worker = Worker::from_env()?;
    let world = worker.world();
    let (rank, size) = (world.rank() as usize, world.size() as usize);
    let py = (1..=size.isqrt()).rfind(|&py| size.is_multiple_of(py));
    let (px, py) = py.map_or((size, 1), |py| (size / py, py));
    let (x, y) = (rank % px, rank / px);
    let whole = [px.max(37), py.max(29)];
    let (i0, j0) = (whole[0] * x / px, whole[1] * y / py);
    let (ni, nj) = (whole[0] * (x + 1) / px - i0, whole[1] * (y + 1) / py - j0);

    let at = |x: usize, y: usize| match y < py {
        true => (y * px + x % px) as u32,
        false => NULL_RANK,
    };
    let grid = Grid::new(LEVELS, [ni, nj], [1, 1])
        .west_east(at(x + px - 1, y), at(x + 1, y))
        .south_north(at(x, y.wrapping_sub(1)), at(x, y + 1))
        .corners(true);
    let mut builder = world.halo_plan(1, grid)?;
    let (mut now, mut next) = (builder.allocate::<f64>()?, builder.allocate::<f64>()?);
    let mut plan = builder.build()?;

    let interior = || cells(1..ni + 1, 1..nj + 1);
    for (i, j, k) in interior() {
        now.cells_mut()?[grid.index(i, j, k)] = initial(i0 + i - 1, j0 + j - 1, k);
    }
    for _ in 0..STEPS {
        plan.start(now.number()..=now.number())?;
        // The cells that need no halo are computed while it travels.
        let mut new = next.cells_mut()?;
        for j in 2..nj {
            let row = |j| now.interior_row(j);
            let rows = [row(j - 1)?, row(j)?, row(j + 1)?];
            for (i, j, k) in cells(2..ni, j..j + 1) {
                let old = |di, dj: usize, k| rows[dj][(i + di - 2) * LEVELS + k];
                new[grid.index(i, j, k)] = diffuse(k, old);
            }
        }
        plan.finish()?;
        let all = now.cells()?;
        for (i, j, k) in interior().filter(|&(i, j, _)| i == 1 || i == ni || j == 1 || j == nj) {
            let old = |di, dj, k| all[grid.index(i + di - 1, j + dj - 1, k)];
            new[grid.index(i, j, k)] = diffuse(k, old);
        }
        drop((all, new));
        std::mem::swap(&mut now, &mut next);
    }
    plan.close()?;

    let (expected, found) = (serial(whole), now.cells()?);
    let differs = |&(i, j, k): &_| {
        found[grid.index(i, j, k)].to_bits() != expected(i0 + i - 1, j0 + j - 1, k).to_bits()
    };
    let mut wrong = interior().filter(differs).count();
    if rank == 0 {
        for _ in 1..size {
            let mut theirs = [0usize];
            world.recv(&mut theirs, Any, 0)?;
            wrong += theirs[0];
        }
        match wrong {
            0 => {
                println!("heat: {STEPS} steps on {px}x{py} ranks match the serial run bit for bit")
            }
            _ => println!("heat: {wrong} cells on {px}x{py} ranks differ from the serial run"),
        }
    } else {
        world.send(&[wrong], 0, 0)?;
    }
    worker.close()?;
    Ok(ExitCode::from(u8::from(wrong != 0)))
}
