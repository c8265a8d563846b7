//! Three ways to use taglane under tokio. Each passes a number to the right neighbour.
//!
//! `cargo build --example async && cargo run -- run -n 4 -- target/debug/examples/async`

use std::error::Error;
use std::time::Duration;

use taglane::{ProgressThread, Worker};
use tokio::io::{Interest, unix::AsyncFd};
use tokio::runtime::Builder;
use tokio::time::{interval, timeout};

type Outcome = Result<(), Box<dyn Error + Send + Sync>>;

fn neighbours(rank: u32, size: u32) -> (u32, u32) {
    ((rank + size - 1) % size, (rank + 1) % size)
}

/// Requests are futures.
async fn futures(worker: &Worker) -> Outcome {
    let world = worker.world();
    let (left, right) = neighbours(world.rank(), world.size());
    let send = world.isend(vec![world.rank()], right, 1)?;
    let mut ticks = interval(Duration::from_millis(10));
    let number = loop {
        // A receive that loses the race is dropped, and has taken nothing.
        tokio::select! {
            received = world.recv_vec_async::<u32>(left, 1, 4) => break received?.0[0],
            _ = ticks.tick() => {}
        }
    };
    timeout(Duration::from_secs(30), send).await??;
    println!("rank {}: {number} by a future", world.rank());
    Ok(())
}

/// The runtime's own reactor sleeps on the worker's descriptor, with no thread of the library's.
#[allow(unsafe_code)]
async fn descriptor(worker: &Worker) -> Outcome {
    let world = worker.world();
    let (left, right) = neighbours(world.rank(), world.size());
    let descriptor = worker.descriptor()?;
    // SAFETY: a borrowed descriptor stays open for as long as it is held.
    let descriptor = unsafe { AsyncFd::register_with_interest(descriptor, Interest::READABLE) };
    let descriptor = descriptor.map_err(std::io::Error::from)?;
    let receive = world.irecv(vec![0u32], left, 2)?;
    world.send(&[world.rank()], right, 2)?;
    loop {
        worker.prepare_sleep()?;
        if !receive.is_active() {
            break;
        }
        descriptor.readable().await?.clear_ready();
    }
    let (number, _) = receive.finish()?;
    println!("rank {}: {} by the descriptor", world.rank(), number[0]);
    Ok(())
}

/// The requests of a shared communicator can be spawned on any thread.
async fn tasks(progress: &ProgressThread) -> Outcome {
    let world = progress.world();
    let (left, right) = neighbours(world.rank(), world.size());
    let receive = tokio::spawn(world.irecv(vec![0u32], left, 3));
    world.isend(vec![world.rank()], right, 3).await?;
    let (number, _) = receive.await??;
    println!("rank {}: {} by a spawned task", world.rank(), number[0]);
    Ok(())
}

fn main() -> Outcome {
    let progress = ProgressThread::spawn(Worker::from_env)?;
    // A worker stays on its thread, so the first two run there.
    progress.run(|worker| {
        let run = || -> Outcome {
            let runtime = Builder::new_current_thread().enable_all().build()?;
            runtime.block_on(futures(worker))?;
            runtime.block_on(descriptor(worker))
        };
        Ok(run())
    })??;
    let runtime = Builder::new_multi_thread().worker_threads(2).build()?;
    runtime.block_on(tasks(&progress))?;
    Ok(progress.close()?)
}
