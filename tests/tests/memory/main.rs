//! Lanes, halo plans and windows, on every transport.

mod active;
#[expect(dead_code, reason = "its `main` is not run here")]
#[path = "../../../pml/examples/cg.rs"]
mod cg;
mod collectives;
mod counters;
mod deaths;
mod endings;
mod halo;
mod lanes;
mod launchers;
mod meshes;
mod mistakes;
mod model;
mod pmi;
mod polling;
mod stranded;
mod subdomains;
mod warm;
mod window_epochs;
mod window_model;
mod windows;

use std::time::Duration;

use taglane::Worker;

/// Long enough for whatever is on its way to arrive.
const MOMENT: Duration = Duration::from_millis(20);

/// This rank, and those before and after it in a ring.
fn ring(worker: &Worker) -> (u32, u32, u32) {
    let (rank, size) = (worker.world().rank(), worker.world().size());
    (rank, (rank + size - 1) % size, (rank + 1) % size)
}

/// A job whose traffic need not include any message.
fn job(ranks: u32) -> taglane_tests::Job {
    taglane_tests::Job::new(ranks).silent()
}

#[track_caller]
fn assert_error<T>(outcome: taglane::Result<T>, words: &str) {
    let error = outcome.map(drop).unwrap_err().to_string();
    assert!(error.contains(words), "{error:?} lacks {words:?}");
}
