//! The cases on collective calls.

use taglane::reduce::Sum;

use super::case::{Case, pair};
use super::stage::{Result, Stage, check, pages, stamp};

#[rustfmt::skip]
pub const CASES: &[Case] = &[
    pair("coll-barrier", "call", None, barrier),
    pair("coll-allreduce-8", "call", Some(8), |stage| allreduce(stage, 8, 40000)),
    pair("coll-allreduce-64k", "call", Some(65536), |stage| allreduce(stage, 65536, 400)),
];

/// A barrier has no payload. So before the last of each round, a rank stamps a word of its peer's
/// window, which the peer must see after that barrier.
fn barrier(stage: &mut Stage<'_>) -> Result<f64> {
    const CALLS: usize = 40000;
    let (world, mut serial) = (stage.world, 0);
    let window = world.allocate_window::<u64>(1)?;
    let time = stage.measure(|| {
        (1..CALLS).try_for_each(|_| world.barrier())?;
        serial += 1;
        window.put(&[serial], taglane::Target::new(stage.peer, 0))?;
        window.flush(stage.peer)?;
        world.barrier()?;
        let mut word = [0];
        window.read(0, &mut word)?;
        check(&word, serial).map(|()| CALLS)
    })?;
    window.close()?;
    Ok(time)
}

fn allreduce(stage: &mut Stage<'_>, bytes: usize, calls: usize) -> Result<f64> {
    let (world, words, mut serial) = (stage.world, pages(bytes), 0);
    stage.measure(|| {
        for _ in 0..calls {
            serial += 1;
            stamp(words, serial << stage.rank);
            world.allreduce(words, Sum)?;
            check(words, 3 * serial)?;
        }
        Ok(calls)
    })
}
