//! A rank's place in a job that some other launcher started, from that launcher's variables.

use taglane::Settings;
use taglane::bootstrap::{self, Bootstrap, Task};

pub const MAX_RANKS: u32 = taglane_tag::Rank::MAX.get() + 1;

/// The job of the launcher that started this process, if any did.
pub fn join(settings: &Settings) -> Result<Option<Box<dyn Bootstrap>>, String> {
    bootstrap::from_env(Some(settings)).map_err(|error| {
        format!("{error}. The checks can also meet in a directory that all ranks share, with --dir")
    })
}

/// This rank and the size of its job. `given` is the value of `-n`.
pub fn place(given: Option<u32>) -> Result<(u32, u32), String> {
    let Task {
        variable,
        rank,
        size,
    } = Task::from_env()?.ok_or(
        "--dir is for the ranks of a job, and no launcher has given this process a rank; \
         set TAGLANE_RANK and TAGLANE_SIZE if yours is not recognised",
    )?;
    let size = size.or(given).ok_or_else(|| {
        format!("{variable} gives the rank but not the size of the job; give that with -n")
    })?;
    agree(size, given)?;
    if rank >= size {
        return Err(format!("{variable}={rank} is not in a job of {size} ranks"));
    }
    Ok((rank, size))
}

/// Checks a launcher's size against `-n`, and against what the checks can use.
pub fn agree(size: u32, given: Option<u32>) -> Result<(), String> {
    match given {
        _ if !(2..=MAX_RANKS).contains(&size) => Err(format!(
            "the checks need from 2 to {MAX_RANKS} ranks, and this job has {size}"
        )),
        Some(given) if given != size => Err(format!("-n is {given}, but the job has {size} ranks")),
        _ => Ok(()),
    }
}

/// Refuses to be one of several ranks that each check their own host: that would look like a
/// check of the network between them.
pub fn ensure_alone() -> Result<(), String> {
    match Task::from_env()? {
        Some(Task { variable, size, .. }) if size != Some(1) => Err(format!(
            "{variable} makes this process one rank of a job; give the ranks a directory that \
             they share with --dir, or unset it to check this host alone"
        )),
        _ => Ok(()),
    }
}
