//! Wildcards and matched probes: rank 0 takes reports of unknown length from whoever is ready.
//!
//! `cargo build --example farm && cargo run -- run -n 4 -- target/debug/examples/farm`

use taglane::{Any, Worker};

const REPORT: i32 = 1;

fn main() -> taglane::Result<()> {
    let worker = Worker::from_env()?;
    let world = worker.world();
    if world.rank() == 0 {
        for _ in 1..world.size() {
            let message = world.mprobe(Any, REPORT)?;
            let source = message.status().source();
            let primes: Vec<u64> = message.recv_vec()?;
            println!("rank {source} found {} primes", primes.len());
        }
    } else {
        let first = u64::from(world.rank()) * 100_000;
        let is_prime = |n: &u64| (2..=n.isqrt()).all(|d| !n.is_multiple_of(d));
        let primes: Vec<u64> = (first..first + 100_000).filter(is_prime).collect();
        world.send(&primes, 0, REPORT)?;
    }
    worker.close()
}
