//! A process's place in a job that some launcher has started, from that launcher's variables.

use std::{env, io};

/// The variables for the rank and, where there is one, the size. Launchers run inside each other's
/// jobs and inherit their variables, so the batch systems come last.
const VARIABLES: [(&str, Option<&str>); 10] = [
    ("TAGLANE_RANK", Some("TAGLANE_SIZE")),
    ("OMPI_COMM_WORLD_RANK", Some("OMPI_COMM_WORLD_SIZE")),
    ("MV2_COMM_WORLD_RANK", Some("MV2_COMM_WORLD_SIZE")),
    // MPICH, Intel MPI, and Slurm with PMI-2.
    ("PMI_RANK", Some("PMI_SIZE")),
    // Hydra with `-pmi-port`.
    ("PMI_ID", None),
    // Cray's aprun, and the mpiexec of HPE's later machines.
    ("ALPS_APP_PE", None),
    ("PALS_RANKID", None),
    ("FLUX_TASK_RANK", Some("FLUX_JOB_SIZE")),
    // A batch script has SLURM_PROCID and SLURM_NTASKS too, but only srun's ranks have a step.
    ("SLURM_PROCID", Some("SLURM_STEP_NUM_TASKS")),
    // Fujitsu's mpiexec.
    ("PMIX_RANK", None),
];

/// A process's place in a job, as a launcher's variables give it.
#[derive(Clone, Copy, Debug)]
pub struct Task {
    /// The variable that gave the rank.
    pub variable: &'static str,
    /// The rank.
    pub rank: u32,
    /// The size of the job, which some launchers do not give.
    pub size: Option<u32>,
}

pub(super) fn number(variable: &str) -> Result<Option<u32>, String> {
    let Some(text) = env::var_os(variable).filter(|text| !text.is_empty()) else {
        return Ok(None);
    };
    let number = text.to_string_lossy().trim().parse();
    (number.map(Some)).map_err(|_| format!("{variable}={text:?} is not a number"))
}

fn find(variables: &[(&'static str, Option<&str>)]) -> Result<Option<Task>, String> {
    for &(variable, size_variable) in variables {
        let Some(rank) = number(variable)? else {
            continue;
        };
        let size = size_variable.map_or(Ok(None), number)?;
        if size.is_some() || rank > 0 || variable != "SLURM_PROCID" {
            return Ok(Some(Task {
                variable,
                rank,
                size,
            }));
        }
    }
    Ok(None)
}

impl Task {
    /// This process's place, if any launcher has given it one.
    pub fn from_env() -> Result<Option<Self>, String> {
        find(&VARIABLES)
    }
}

/// Refuses to let each task of a job that cannot be joined form a job of its own.
pub(super) fn ensure_alone() -> io::Result<()> {
    // A rank's separate child keeps the variables of `taglane run`, which come first.
    match find(&VARIABLES[1..]).map_err(io::Error::other)? {
        Some(task) if task.size != Some(1) => refuse(Some(task)),
        _ => ensure_none_has_several(),
    }
}

/// The same where the variables of a job of one task may be those of an outer launcher.
pub(super) fn ensure_none_has_several() -> io::Result<()> {
    VARIABLES[1..].iter().try_for_each(|&launcher| {
        let task = find(&[launcher]).map_err(io::Error::other)?;
        refuse(task.filter(|task| task.size.map_or(task.rank > 0, |size| size > 1)))
    })
}

fn refuse(task: Option<Task>) -> io::Result<()> {
    match task {
        None => Ok(()),
        Some(Task { variable, rank, .. }) => Err(io::Error::other(format!(
            "{variable}={rank} says that a launcher started this process as a task of a job, but \
             it offers neither PMIx nor PMI-1, so each task would form a job of its own. Give srun \
             `--mpi=pmix` or `--mpi=pmi2`, or start the job with `taglane run -n N`, or join it \
             through MPI: with `bootstrap::Mpi` in Rust, and with an `all_gather` in the worker's \
             options in C. For separate jobs of one rank, start each task as `taglane run -n 1 -- \
             PROGRAM`"
        ))),
    }
}
