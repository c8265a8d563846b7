//! MPI beside taglane: values go round a ring through taglane, and MPI sums them at every step.
//!
//! `cargo build --features mpi --example with_mpi && mpirun -n 4 target/debug/examples/with_mpi`

use mpi::collective::SystemOperation;
use mpi::traits::CommunicatorCollectives;
use taglane::bootstrap::Mpi;
use taglane::{Settings, Worker, start_all, wait_all};

fn main() -> taglane::Result<()> {
    let universe = mpi::initialize().expect("MPI starts once");
    let mpi_world = universe.world();
    let worker = Worker::new(&mut Mpi::new(&mpi_world)?, Settings::from_env()?)?;
    let world = worker.world();
    let (rank, size) = (world.rank(), world.size());

    let mut ring = [
        world.recv_init(vec![0u32], (rank + size - 1) % size, 0)?,
        world.send_init(vec![0u32], (rank + 1) % size, 0)?,
    ];
    let (mut value, mut sum) = (rank + 1, 0u32);
    for _ in 0..size {
        ring[1].buffer_mut()?[0] = value;
        start_all(&mut ring)?;
        // MPI makes no progress for taglane, so the exchange ends before the reduction begins.
        wait_all(&ring)?;
        value = ring[0].buffer()?[0];
        mpi_world.all_reduce_into(&value, &mut sum, SystemOperation::sum());
        assert_eq!(sum, size * (size + 1) / 2);
    }
    println!("rank {rank} of {size}: got {value} back, and the sum is {sum}");
    worker.close()
}
