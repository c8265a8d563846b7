//! The boundary exchange of the QWS lattice code: a lane for each of eight directions, on a
//! periodic 4-D grid of any number of ranks.
//!
//! `cargo build --example qws && cargo run -- run -n 4 -- target/debug/examples/qws`

use taglane::Worker;

/// The x, y, z and t faces of a 32x6x4x3 local lattice in single precision, in bytes.
const FACES: [usize; 4] = [3456, 9216, 13824, 18432];
const RAILS: u8 = 6;
const STEPS: u32 = 200;

/// Deals the prime factors of `size` out to the four axes.
fn extents(mut size: u32) -> [u32; 4] {
    let mut extents = [1; 4];
    while let Some(factor) = (2..=size).find(|&factor| size.is_multiple_of(factor)) {
        extents.sort_unstable();
        extents[0] *= factor;
        size /= factor;
    }
    extents
}

fn main() -> taglane::Result<()> {
    let worker = Worker::from_env()?;
    let world = worker.world();
    let (rank, extents) = (world.rank(), extents(world.size()));
    // Even directions lead forward along their axis, and odd ones back.
    let neighbour = |direction: u8| {
        let axis = usize::from(direction / 2);
        let (stride, extent) = (extents[..axis].iter().product::<u32>(), extents[axis]);
        let here = rank / stride % extent;
        let there = (here + [1, extent - 1][usize::from(direction % 2)]) % extent;
        rank - here * stride + there * stride
    };
    let value = |step: u32, rank: u32, direction: u8| {
        ((step * world.size() + rank) * 8 + u32::from(direction)) as f32
    };

    let mut lanes = Vec::new();
    for direction in 0..8u8 {
        let len = FACES[usize::from(direction / 2)] / size_of::<f32>();
        let lane = (world.lane::<f32>(i32::from(direction), len))
            .to(neighbour(direction))
            .from(neighbour(direction ^ 1))
            .send_rail(direction % RAILS)
            .receive_rail(direction % RAILS);
        lanes.push((direction, lane.open()?));
    }
    for step in 0..STEPS {
        for (direction, lane) in &mut lanes {
            let face = lane.acquire()?;
            face.fill(value(step, rank, *direction));
            let len = face.len();
            lane.publish(len)?;
        }
        // A solver would update its inner sites here.
        for (direction, lane) in &mut lanes {
            let expected = value(step, neighbour(*direction ^ 1), *direction);
            assert!(lane.receive()?.iter().all(|&site| site == expected));
            lane.release()?;
        }
    }
    for (_, lane) in lanes {
        lane.close()?;
    }
    world.barrier()?;
    if rank == 0 {
        println!("qws: {STEPS} exchanges in 8 directions on {extents:?} ranks, every site checked");
    }
    worker.close()
}
