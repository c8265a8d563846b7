//! Rank 1 fails, rank 0 fails for want of it, and the others compute for ever.
//!
//! `failing returns|aborts [silent]`. With `silent`, rank 0 exits without a word.

use std::process::{self, ExitCode};
use std::time::Duration;
use std::{env, thread};

use taglane::Worker;

fn main() -> taglane::Result<ExitCode> {
    let worker = Worker::from_env()?;
    let world = worker.world();
    world.barrier()?;
    match (world.rank(), env::args().nth(1).as_deref()) {
        (0, _) => {
            let received = world.recv(&mut [0u8], 1, 0);
            if received.is_err() && env::args().any(|word| word == "silent") {
                process::exit(9);
            }
            received.map(|_| ExitCode::SUCCESS)
        }
        (1, Some("aborts")) => process::abort(),
        (1, _) => {
            println!("rank 1 gives up");
            drop(worker);
            // Rank 0 reaches its own exit first.
            thread::sleep(Duration::from_millis(150));
            Ok(ExitCode::from(7))
        }
        _ => loop {
            thread::park();
        },
    }
}
