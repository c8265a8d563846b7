//! The cases on a window's atomics and locks. Rank 1 is the target, and takes no part in them.

use taglane::{Atomic, LockMode, Target};

use super::case::{Case, pair};
use super::stage::{Result, Stage, check};

pub const CASES: &[Case] = &[
    pair("fetch-add-8", "atomic", Some(8), fetch_add),
    pair("lock-put-unlock", "epoch", Some(8), lock_put_unlock),
];

const REPEATS: u64 = 40000;

fn fetch_add(stage: &mut Stage<'_>) -> Result<f64> {
    let (window, mut serial) = (stage.world.allocate_window::<u64>(1)?, 0);
    let time = stage.measure(|| {
        for expected in (serial..serial + REPEATS).take_while(|_| stage.rank == 0) {
            let old = window.fetch_and_op(Atomic::Add, 1, Target::new(1, 0))?;
            check(&[old], expected)?;
        }
        serial += REPEATS;
        check_target(stage, &window, serial)
    })?;
    window.close()?;
    Ok(time)
}

fn lock_put_unlock(stage: &mut Stage<'_>) -> Result<f64> {
    let (window, mut serial) = (stage.world.allocate_window::<u64>(1)?, 0);
    let time = stage.measure(|| {
        for stamp in (serial + 1..=serial + REPEATS).take_while(|_| stage.rank == 0) {
            let lock = window.lock(1, LockMode::Exclusive)?;
            window.put(&[stamp], Target::new(1, 0))?;
            lock.unlock()?;
        }
        serial += REPEATS;
        check_target(stage, &window, serial)
    })?;
    window.close()?;
    Ok(time)
}

/// Ends a round, whose last value the target must then find in its own memory.
fn check_target(stage: &Stage<'_>, window: &taglane::Window<u64>, last: u64) -> Result<usize> {
    stage.world.barrier()?;
    if stage.rank == 1 {
        let mut word = [0];
        window.read(0, &mut word)?;
        check(&word, last)?;
    }
    // The next round must not begin until it has looked.
    stage.world.barrier()?;
    Ok(REPEATS as usize)
}
