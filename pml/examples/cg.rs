//! Conjugate gradients on an unstructured mesh of triangles, checked against a known solution.
//!
//! It solves `-laplace(u) + 10 u = f` by linear finite elements, and never assembles the matrix.
//! Each rank has some of the triangles and some of the nodes. Applying the operator fetches the
//! other ranks' nodes that its triangles touch, and afterwards sums their shares back.
//!
//! `cargo build --example cg && cargo run -- run -n 5 -- target/debug/examples/cg`

use std::collections::HashMap;
use std::process::ExitCode;

use taglane::reduce::Sum;
use taglane::{Communicator, Field, HaloPlan, Result, Worker};

/// The mesh has this many nodes along each side of the unit square.
const SIDE: u64 = 32;
const NODES: u64 = SIDE * SIDE;

/// A number from 0 to 1 that looks random, and that every rank finds alike.
fn noise(seed: u64, salt: u64) -> f64 {
    let mixed = (seed + 1 + (salt << 32)).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    let mixed = (mixed ^ mixed >> 29).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    (mixed >> 11) as f64 / (1u64 << 53) as f64
}

fn position(node: u64) -> [f64; 2] {
    let jitter = |at: u64, salt| (at as f64 + 0.4 * noise(node, salt)) / SIDE as f64;
    [jitter(node % SIDE, 0), jitter(node / SIDE, 1)]
}

/// Stands for a mesh file: squares cut along either diagonal, so that nodes differ in degree.
fn triangles() -> impl Iterator<Item = [u64; 3]> {
    let corners = (0..NODES - SIDE).filter(|node| node % SIDE != SIDE - 1);
    corners.flat_map(|a| match (a + 1, a + SIDE + 1, a + SIDE) {
        (b, c, d) if noise(a, 2) < 0.5 => [[a, b, c], [c, d, a]],
        (b, c, d) => [[d, a, b], [b, c, d]],
    })
}

/// Stands for a partitioner: a node belongs to the rank whose random centre is nearest.
fn owner(node: u64, ranks: u32) -> Option<u32> {
    let [x, y] = position(node);
    let distance = |&rank: &u32| (x - noise(rank.into(), 3)).hypot(y - noise(rank.into(), 4));
    (0..ranks).min_by(|a, b| distance(a).total_cmp(&distance(b)))
}

fn solution(node: u64) -> f64 {
    let [x, y] = position(node);
    (5.0 * x).sin() * (3.0 * y).cos() + x * y
}

/// A triangle's stiffness matrix, plus ten times its mass matrix.
fn element(nodes: [u64; 3]) -> [[f64; 3]; 3] {
    let at = nodes.map(position);
    let edges = [0, 1, 2].map(|n| [0, 1].map(|axis| at[(n + 1) % 3][axis] - at[(n + 2) % 3][axis]));
    let area = 0.5 * (edges[0][0] * edges[1][1] - edges[0][1] * edges[1][0]).abs();
    let entry = |row: usize, column: usize| {
        let stiffness = edges[row][0] * edges[column][0] + edges[row][1] * edges[column][1];
        stiffness / (4.0 * area) + 10.0 * area / if row == column { 6.0 } else { 12.0 }
    };
    [0, 1, 2].map(|row| [0, 1, 2].map(|column| entry(row, column)))
}

/// One rank's triangles, each with the places of its nodes in the fields.
struct Operator {
    elements: Vec<([usize; 3], [[f64; 3]; 3])>,
    plan: HaloPlan,
    input: Field<f64>,
    output: Field<f64>,
}

impl Operator {
    /// Multiplies the values of the owned nodes.
    fn apply(&mut self, values: &[f64]) -> Result<Vec<f64>> {
        self.input.cells_mut()?[..values.len()].copy_from_slice(values);
        self.plan.exchange(0..1)?;
        let (input, mut output) = (self.input.cells()?, self.output.cells_mut()?);
        output.fill(0.0);
        for (places, matrix) in &self.elements {
            for (&place, row) in places.iter().zip(matrix) {
                output[place] += (0..3).map(|n| row[n] * input[places[n]]).sum::<f64>();
            }
        }
        drop((input, output));
        self.plan.start_sum::<f64>(1..2)?;
        self.plan.finish()?;
        Ok(self.output.interior(0..values.len())?.to_vec())
    }
}

/// Gives the number of steps, and the norm of the error.
pub fn solve(world: &Communicator) -> Result<(u64, f64)> {
    let is_mine = |node: &u64| owner(*node, world.size()) == Some(world.rank());
    let owned = Vec::from_iter((0..NODES).filter(is_mine));
    let mine = Vec::from_iter(triangles().filter(|nodes| is_mine(&nodes[0])));
    let mut ghosts = Vec::from_iter(mine.iter().flatten().copied().filter(|node| !is_mine(node)));
    ghosts.sort_unstable();
    ghosts.dedup();

    let mut builder = world.halo_plan(1, &world.mesh(&owned, &ghosts)?)?;
    let places: HashMap<u64, usize> = owned.iter().chain(&ghosts).copied().zip(0..).collect();
    let local = |&nodes: &[u64; 3]| (nodes.map(|node| places[&node]), element(nodes));
    let mut operator = Operator {
        elements: mine.iter().map(local).collect(),
        input: builder.allocate()?,
        output: builder.allocate()?,
        plan: builder.build()?,
    };

    // The right-hand side is worked out from the whole mesh, so it owes nothing to the plan.
    let mut whole = vec![0.0; NODES as usize];
    for nodes in triangles() {
        for (node, row) in nodes.into_iter().zip(element(nodes)) {
            whole[node as usize] += (0..3).map(|n| row[n] * solution(nodes[n])).sum::<f64>();
        }
    }

    let dot = |a: &[f64], b: &[f64]| {
        let mut sum = [a.iter().zip(b).map(|(a, b)| a * b).sum::<f64>()];
        world.allreduce(&mut sum, Sum).map(|()| sum[0])
    };
    let mut residual = Vec::from_iter(owned.iter().map(|&node| whole[node as usize]));
    let (mut x, mut direction) = (vec![0.0; owned.len()], residual.clone());
    let (mut square, mut steps) = (dot(&residual, &residual)?, 0);
    while square > 1e-24 && steps < NODES {
        let image = operator.apply(&direction)?;
        let length = square / dot(&direction, &image)?;
        for n in 0..owned.len() {
            x[n] += length * direction[n];
            residual[n] -= length * image[n];
        }
        let before = std::mem::replace(&mut square, dot(&residual, &residual)?);
        (direction.iter_mut().zip(&residual)).for_each(|(d, r)| *d = r + square / before * *d);
        steps += 1;
    }
    operator.plan.close()?;

    let errors = Vec::from_iter(owned.iter().zip(x).map(|(&node, x)| x - solution(node)));
    Ok((steps, dot(&errors, &errors)?.sqrt()))
}

fn main() -> Result<ExitCode> {
    let worker = Worker::from_env()?;
    let world = worker.world();
    let (steps, error) = solve(world)?;
    let is_right = error < 1e-8;
    if world.rank() == 0 {
        let (ranks, verdict) = (world.size(), if is_right { "matches" } else { "misses" });
        println!(
            "cg: on {ranks} ranks, step {steps} {verdict} the solution with an error of {error:e}"
        );
    }
    worker.close()?;
    Ok(ExitCode::from(u8::from(!is_right)))
}
