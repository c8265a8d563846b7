//! A persistent loop: every rank passes a face to its right neighbour, a thousand times.
//!
//! `cargo build --example ring && cargo run -- run -n 4 -- target/debug/examples/ring`

use taglane::{Worker, start_all, wait_all};

const FACE: usize = 4096;
const STEPS: u32 = 1000;

fn main() -> taglane::Result<()> {
    let worker = Worker::from_env()?;
    let world = worker.world();
    let (rank, size) = (world.rank(), world.size());
    let (left, right) = ((rank + size - 1) % size, (rank + 1) % size);

    let mut faces = [
        world.recv_init(vec![0u32; FACE], left, 7)?,
        world.send_init(vec![0u32; FACE], right, 7)?,
    ];
    for step in 0..STEPS {
        faces[1].buffer_mut()?.fill(step * size + rank);
        start_all(&mut faces)?;
        wait_all(&faces)?;
        assert!(
            faces[0]
                .buffer()?
                .iter()
                .all(|&cell| cell == step * size + left)
        );
    }
    println!("rank {rank} of {size}: {STEPS} faces from rank {left}");
    worker.close()
}
