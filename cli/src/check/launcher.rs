//! A rank's place in a job that some other launcher started, from that launcher's variables.

use std::env;

pub const MAX_RANKS: u32 = taglane_tag::Rank::MAX.get() + 1;

/// The variables for the rank and, where there is one, the size. Launchers run inside each other's
/// jobs and inherit their variables, so the batch systems come last.
const VARIABLES: [(&str, Option<&str>); 9] = [
    ("TAGLANE_RANK", Some("TAGLANE_SIZE")),
    ("OMPI_COMM_WORLD_RANK", Some("OMPI_COMM_WORLD_SIZE")),
    ("MV2_COMM_WORLD_RANK", Some("MV2_COMM_WORLD_SIZE")),
    // MPICH, Intel MPI, and Slurm with PMI-2.
    ("PMI_RANK", Some("PMI_SIZE")),
    // Cray's aprun, and the mpiexec of HPE's later machines.
    ("ALPS_APP_PE", None),
    ("PALS_RANKID", None),
    ("FLUX_TASK_RANK", Some("FLUX_JOB_SIZE")),
    // A batch script has SLURM_PROCID and SLURM_NTASKS too, but only srun's ranks have a step.
    ("SLURM_PROCID", Some("SLURM_STEP_NUM_TASKS")),
    // Fujitsu's mpiexec.
    ("PMIX_RANK", None),
];

struct Found {
    variable: &'static str,
    rank: u32,
    size: Option<u32>,
}

fn number(variable: &str) -> Result<Option<u32>, String> {
    let Some(text) = env::var_os(variable).filter(|text| !text.is_empty()) else {
        return Ok(None);
    };
    let number = text.to_string_lossy().trim().parse();
    (number.map(Some)).map_err(|_| format!("{variable}={text:?} is not a number"))
}

fn find() -> Result<Option<Found>, String> {
    for (variable, size_variable) in VARIABLES {
        let Some(rank) = number(variable)? else {
            continue;
        };
        let size = size_variable.map_or(Ok(None), number)?;
        if size.is_some() || variable != "SLURM_PROCID" {
            return Ok(Some(Found {
                variable,
                rank,
                size,
            }));
        }
    }
    Ok(None)
}

/// This rank and the size of its job. `given` is the value of `-n`.
pub fn place(given: Option<u32>) -> Result<(u32, u32), String> {
    let Found {
        variable,
        rank,
        size,
    } = find()?.ok_or(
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
    match find()? {
        Some(Found { variable, size, .. }) if size != Some(1) => Err(format!(
            "{variable} makes this process one rank of a job; give the ranks a directory that \
             they share with --dir, or unset it to check this host alone"
        )),
        _ => Ok(()),
    }
}
