//! A rank for `tests/hosts`: all ranks send to all, and receive from any source.
//!
//! With no argument it makes a few rounds. With `busy` it says `ready` and goes on until a peer
//! fails. With `idle` it says `ready` and waits for a message that the opposite rank never sends.
//! A second argument names a file: it then makes no rounds, and begins once that file exists.

use std::path::Path;
use std::process::ExitCode;
use std::time::Duration;
use std::{env, thread};

use taglane::{Any, Communicator, Result, Worker, wait_all};

/// In words: eager, in pieces, and by rendezvous on every transport.
const LENGTHS: [usize; 3] = [1, 5_000, 100_000];

fn main() -> Result<ExitCode> {
    let worker = Worker::from_env()?;
    let rank = worker.world().rank();
    if let Err(error) = talk(worker.world()) {
        println!("rank {rank} stopped: {error}");
        return Ok(ExitCode::FAILURE);
    }
    worker.close()?;
    println!("rank {rank} heard everybody");
    Ok(ExitCode::SUCCESS)
}

fn talk(world: &Communicator) -> Result<()> {
    let (mode, gate) = (env::args().nth(1), env::args().nth(2));
    if gate.is_none() {
        (0..3).try_for_each(|tag| round(world, tag))?;
    }
    let Some(mode) = mode else {
        return Ok(());
    };
    let opposite = (world.rank() + world.size() / 2) % world.size();
    let (out, mut back) = (vec![0u32; LENGTHS[2]], vec![0u32; LENGTHS[2]]);
    println!("rank {} ready", world.rank());
    while gate.as_ref().is_some_and(|gate| !Path::new(gate).exists()) {
        thread::sleep(Duration::from_millis(10));
    }
    loop {
        if mode == "busy" {
            world.isend(out.clone(), opposite, 3)?.detach();
        }
        world.recv(&mut back, opposite, 3)?;
    }
}

fn round(world: &Communicator, tag: i32) -> Result<()> {
    let (rank, size) = (world.rank(), world.size());
    let mut sends = Vec::new();
    for peer in (0..size).filter(|&peer| peer != rank) {
        for len in LENGTHS {
            sends.push(world.isend(vec![rank; len], peer, tag)?);
        }
    }
    let mut heard = vec![Vec::new(); size as usize];
    for _ in 0..sends.len() {
        let message = world.mprobe(Any, tag)?;
        let source = message.status().source();
        let words = message.recv_vec::<u32>()?;
        assert!(words.iter().all(|&word| word == source));
        heard[source as usize].push(words.len());
    }
    heard.remove(rank as usize);
    assert!(heard.iter().all(|lengths| *lengths == LENGTHS), "{heard:?}");
    wait_all(&sends)
}
