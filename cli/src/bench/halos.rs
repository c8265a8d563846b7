//! The cases on plans of three axes and of meshes, each beside the same exchange by hand.

use std::ops::Range;

use taglane::{Axis, Order, Subdomain, start_all, wait_all, wait_any};

use super::case::{Case, pair};
use super::stage::{Result, Stage, check, pages};

const FACES: &str = "exchange of 6 faces";
const GHOSTS: &str = "exchange of ghosts";

#[rustfmt::skip]
pub const CASES: &[Case] = &[
    pair("halo-3d", FACES, None, cube_plan),
    pair("halo-3d-sendrecv", FACES, None, cube_sendrecv),
    pair("halo-mesh", GHOSTS, None, mesh_plan),
    pair("halo-mesh-sendrecv", GHOSTS, None, mesh_sendrecv),
];

const EXCHANGES: usize = 100;

/// Times `exchange`, which is given a new stamp for this rank's cells, and that of the other's.
fn measure(stage: &Stage<'_>, mut exchange: impl FnMut(u64, u64) -> Result<()>) -> Result<f64> {
    let mut serial = 0;
    stage.measure(|| {
        for _ in 0..EXCHANGES {
            serial += 2;
            exchange(
                serial + u64::from(stage.rank),
                serial + u64::from(stage.peer),
            )?;
        }
        Ok(EXCHANGES)
    })
}

// A flow solver's cube, whose cells hold five variables as wide as an f64. The two ranks alternate
// like the squares of a chessboard, so that all six faces cross between them, as in a large job.
const VARIABLES: usize = 5;
const INTERIOR: usize = 64;
const HALO: usize = 1;

type Cell = [u64; VARIABLES];

/// The words of each row of the six faces that start at these two places along each axis.
fn faces(places: [usize; 2]) -> Vec<Vec<Range<usize>>> {
    let side = INTERIOR + 2 * HALO;
    let face = |(axis, place): (usize, usize)| {
        let mut spans = [(); 3].map(|()| HALO..HALO + INTERIOR);
        spans[axis] = place..place + HALO;
        let [planes, rows, cells] = spans;
        let rows = planes.flat_map(|plane| rows.clone().map(move |row| plane * side + row));
        let word = |row, cell| (row * side + cell) * VARIABLES;
        (rows.map(|row| word(row, cells.start)..word(row, cells.end))).collect()
    };
    let sides = (0..3).flat_map(|axis| places.map(|place| (axis, place)));
    sides.map(face).collect()
}

/// The edges of a cube's interior, and the halos that they fill on the other rank.
struct Cube {
    edges: Vec<Vec<Range<usize>>>,
    halos: Vec<Vec<Range<usize>>>,
    /// One word in every 64 bytes of each row of each edge, and of each halo.
    stamped: [Vec<Vec<usize>>; 2],
}

impl Cube {
    fn new() -> Self {
        let (edges, halos) = (faces([HALO, INTERIOR]), faces([INTERIOR + HALO, 0]));
        let stamped = [&edges, &halos].map(|faces| {
            let words = |row: &Range<usize>| row.clone().step_by(8);
            (faces
                .iter()
                .map(|rows| rows.iter().flat_map(words).collect()))
            .collect()
        });
        Self {
            edges,
            halos,
            stamped,
        }
    }

    /// Each word is stamped with its own place too, so that a face or row in the wrong place is found.
    fn stamp(&self, words: &mut [u64], value: u64) {
        let places = self.stamped[0].iter().flatten();
        places.for_each(|&word| words[word] = (value << 32) + word as u64);
    }

    fn check(&self, words: &[u64], value: u64) -> Result<()> {
        let mut wrong = 0;
        for (edge, halo) in self.stamped[0].iter().zip(&self.stamped[1]) {
            // Each word of a halo lies equally far from the one that fills it.
            let base = (value << 32) + edge[0] as u64 - halo[0] as u64;
            let difference = |&word: &usize| words[word] ^ (base + word as u64);
            wrong = halo
                .iter()
                .map(difference)
                .fold(wrong, |all, one| all | one);
        }
        check(&[wrong], 0)
    }
}

fn cube_plan(stage: &mut Stage<'_>) -> Result<f64> {
    let axes = [Axis::split(INTERIOR, HALO, [stage.peer; 2]); 3];
    let mut builder = (stage.world).halo_plan(1, &Subdomain::new(Order::RowMajor, &axes))?;
    let (field, cube) = (builder.allocate::<Cell>()?, Cube::new());
    let mut plan = builder.build()?;
    let time = measure(stage, |ours, theirs| {
        cube.stamp(field.cells_mut()?.as_flattened_mut(), ours);
        plan.exchange(..)?;
        cube.check(field.cells()?.as_flattened(), theirs)
    })?;
    plan.close()?;
    Ok(time)
}

/// Copies a row. One across a halo has a length that the compiler knows, as in a user's loop.
#[inline(always)]
fn copy_row(to: &mut [u64], from: &[u64]) {
    match to.len() == HALO * VARIABLES {
        true => to[..HALO * VARIABLES].copy_from_slice(&from[..HALO * VARIABLES]),
        false => to.copy_from_slice(from),
    }
}

/// Posts all six receives, sends each face as soon as it is packed, and unpacks each as it arrives.
fn cube_sendrecv(stage: &mut Stage<'_>) -> Result<f64> {
    let (field, cube) = (
        pages(size_of::<Cell>() * (INTERIOR + 2 * HALO).pow(3)),
        Cube::new(),
    );
    let buffer = || pages(size_of::<Cell>() * INTERIOR * INTERIOR * HALO);
    let (mut receives, mut sends) = (Vec::new(), Vec::new());
    for tag in 1..=6 {
        receives.push(stage.world.recv_init(buffer(), stage.peer, tag)?);
        sends.push(stage.world.send_init(buffer(), stage.peer, tag)?);
    }
    measure(stage, |ours, theirs| {
        cube.stamp(field, ours);
        start_all(&mut receives)?;
        for (send, rows) in sends.iter_mut().zip(&cube.edges) {
            let packed = send.buffer_mut()?.chunks_exact_mut(rows[0].len());
            (packed.zip(rows)).for_each(|(to, row)| copy_row(to, &field[row.clone()]));
            send.start()?;
        }
        while let Some(face) = wait_any(&receives)? {
            receives[face].wait()?;
            let rows = &cube.halos[face];
            let packed = receives[face].buffer()?.chunks_exact(rows[0].len());
            (packed.zip(rows)).for_each(|(from, row)| copy_row(&mut field[row.clone()], from));
        }
        wait_all(&sends)?;
        cube.check(field, theirs)
    })
}

// A part of a mesh with as many of the same cells as the cube, and as many ghosts. The cells that
// the other rank needs are scattered among the rest.

/// The cells that either rank sends, in order. An odd factor permutes a power of two.
fn boundary() -> Vec<usize> {
    let scramble = |n: usize| (n ^ n >> 5).wrapping_mul(0x9e37_79b9) % INTERIOR.pow(3);
    let mut cells = Vec::from_iter((0..6 * INTERIOR * INTERIOR * HALO).map(scramble));
    cells.sort_unstable();
    cells
}

/// Each cell is stamped with its own number too, so that a ghost in the wrong place is found.
fn stamp_boundary(cells: &mut [Cell], boundary: &[usize], value: u64) {
    (boundary.iter()).for_each(|&cell| cells[cell][0] = value << 32 | cell as u64);
}

fn check_ghosts(ghosts: &[Cell], boundary: &[usize], value: u64) -> Result<()> {
    let differences = (ghosts.iter().zip(boundary)).map(|(ghost, &cell)| ghost[0] ^ cell as u64);
    let wrong = differences.fold(0, |wrong, word| wrong | word ^ value << 32);
    check(&[wrong], 0)
}

fn mesh_plan(stage: &mut Stage<'_>) -> Result<f64> {
    let (boundary, id) = (boundary(), |rank, cell| {
        (rank as usize * INTERIOR.pow(3) + cell) as u64
    });
    let owned = Vec::from_iter((0..INTERIOR.pow(3)).map(|cell| id(stage.rank, cell)));
    let ghosts = Vec::from_iter(boundary.iter().map(|&cell| id(stage.peer, cell)));
    let mut builder = (stage.world).halo_plan(1, &stage.world.mesh(&owned, &ghosts)?)?;
    let field = builder.allocate::<Cell>()?;
    let mut plan = builder.build()?;
    let time = measure(stage, |ours, theirs| {
        stamp_boundary(&mut field.cells_mut()?, &boundary, ours);
        plan.exchange(..)?;
        check_ghosts(&field.cells()?[INTERIOR.pow(3)..], &boundary, theirs)
    })?;
    plan.close()?;
    Ok(time)
}

/// Gathers the boundary into a persistent send, and receives straight into the ghosts.
fn mesh_sendrecv(stage: &mut Stage<'_>) -> Result<f64> {
    let boundary = boundary();
    let cells = |count| pages(size_of::<Cell>() * count).as_chunks_mut().0;
    let (owned, ghosts): (&mut [Cell], _) =
        cells(INTERIOR.pow(3) + boundary.len()).split_at_mut(INTERIOR.pow(3));
    let mut receive = stage.world.recv_init(ghosts, stage.peer, 1)?;
    let mut send = stage
        .world
        .send_init(cells(boundary.len()), stage.peer, 1)?;
    measure(stage, |ours, theirs| {
        stamp_boundary(owned, &boundary, ours);
        receive.start()?;
        (send.buffer_mut()?.iter_mut().zip(&boundary)).for_each(|(to, &cell)| *to = owned[cell]);
        send.start()?;
        receive.wait()?;
        send.wait()?;
        check_ghosts(receive.buffer()?, &boundary, theirs)
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_face_in_the_wrong_place_is_found() {
        let cube = Cube::new();
        let mut words = vec![0; VARIABLES * (INTERIOR + 2 * HALO).pow(3)];
        cube.stamp(&mut words, 7);
        for (order, is_right) in [([0, 1, 2, 3, 4, 5], true), ([1, 0, 2, 3, 4, 5], false)] {
            for (edge, halo) in order.into_iter().zip(&cube.halos) {
                for (from, to) in cube.edges[edge].iter().zip(halo) {
                    words.copy_within(from.clone(), to.start);
                }
            }
            assert_eq!(cube.check(&words, 7).is_ok(), is_right);
        }
    }
}
