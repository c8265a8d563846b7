//! Which launcher started this process.
//!
//! Launchers run inside each other's jobs, and a process inherits the variables of all of them.
//! Their sockets are not passed on, so one that is open belongs to the innermost.

use std::path::{Path, PathBuf};
use std::{env, fs, io};

use taglane_sys::descriptor::is_inheritable_socket;

use super::interface::{Bootstrap, Client, PMIX_LIBRARY_VARIABLE};
use super::launched::Launched;
use super::session::{Job, Session};
use super::task::{ensure_alone, ensure_none_has_several, number};
use super::{pmi, pmix};
use crate::{Error, Result, Settings};

/// The job that a launcher has started, or `None` if this process is on its own. It is an error if
/// it is a task of a job that cannot be joined. Without `settings`, the environment's are used.
pub fn from_env(settings: Option<&Settings>) -> Result<Option<Box<dyn Bootstrap>>> {
    let find = || -> io::Result<Option<Box<dyn Bootstrap>>> {
        if let Some(launched) = Launched::from_env()? {
            return Ok(Some(Box::new(launched)));
        }
        let session = Session::get_or_connect(|| connect(settings))?;
        Ok(session
            .map(|session| Job { session })
            .filter(|job| job.size() > 1)
            .map(|job| Box::new(job) as _))
    };
    find().map_err(|cause| Error::Bootstrap(cause.to_string()))
}

/// A job that is known to have one task needs no connection. It may be a shell, which the failure
/// of a program that was started in it must not end.
fn connect(settings: Option<&Settings>) -> io::Result<Option<Client>> {
    let number = |variable| number(variable).map_err(io::Error::other);
    let descriptor = number("PMI_FD")?.map(|fd| fd.try_into().unwrap_or(-1));
    let namespace = env::var("PMIX_NAMESPACE").unwrap_or_default();
    match descriptor {
        Some(fd) if namespace.is_empty() || is_inheritable_socket(fd) => {
            match (number("PMI_RANK")?, number("PMI_SIZE")?) {
                (Some(0), Some(1)) if is_inheritable_socket(fd) => Ok(None),
                (Some(0), Some(1)) => ensure_none_has_several().map(|()| None),
                (Some(rank), Some(size)) if rank < size => pmi::connect(fd, rank, size).map(Some),
                _ => Err(io::Error::other(
                    "PMI_FD is set, but PMI_RANK and PMI_SIZE do not give a rank below a size",
                )),
            }
        }
        _ if namespace.is_empty() => ensure_alone().map(|()| None),
        _ => {
            let is_slurm = namespace.starts_with("slurm.pmix.");
            let size = number(match is_slurm {
                true => "SLURM_STEP_NUM_TASKS",
                false => "OMPI_COMM_WORLD_SIZE",
            })?
            .filter(|&size| size != 1 || is_slurm || !is_below_another_mpirun());
            if is_from_outside_the_step(&namespace, is_slurm) {
                ensure_none_has_several()?;
            }
            if size == Some(1) {
                return Ok(None);
            }
            let launcher = pmix::Launcher {
                namespace,
                ends_failed_job: !is_slurm && size.is_some(),
            };
            pmix::connect(launcher, pmix_library(settings).as_deref()).map(Some)
        }
    }
}

/// Whether Open MPI's variables are those of an outer launcher, as under `prterun`, which sets none.
/// `mpirun` gives each rank a folder inside that of its PMIx server.
fn is_below_another_mpirun() -> bool {
    let folders = ["OMPI_FILE_LOCATION", "PMIX_SERVER_TMPDIR"].map(env::var_os);
    matches!(folders, [Some(own), Some(server)] if !Path::new(&own).starts_with(&server))
}

/// Whether a PMIx namespace is that of a launcher under which `srun` itself was run.
fn is_from_outside_the_step(namespace: &str, is_slurm: bool) -> bool {
    if is_slurm {
        // The parts of a heterogeneous job have numbers of their own, and one namespace.
        let ids = ["SLURM_JOB_ID", "SLURM_STEP_ID", "SLURM_HET_SIZE"].map(env::var);
        return matches!(ids, [Ok(job), Ok(step), Err(_)] if namespace != format!("slurm.pmix.{job}.{step}"));
    }
    // If the step's tasks are the daemons of an `mpirun`, they were started without it.
    let entry = format!("PMIX_NAMESPACE={namespace}");
    let task = env::var("SLURM_TASK_PID").ok();
    (task.and_then(|task| fs::read(format!("/proc/{task}/environ")).ok())).is_some_and(|all| {
        all.split(|&byte| byte == 0)
            .any(|it| it == entry.as_bytes())
    })
}

fn pmix_library(settings: Option<&Settings>) -> Option<PathBuf> {
    if let Some(settings) = settings {
        return settings.pmix_library.clone();
    }
    // Another setting may be wrong.
    let variable = (PMIX_LIBRARY_VARIABLE, env::var_os(PMIX_LIBRARY_VARIABLE)?);
    Settings::from_vars([variable]).ok()?.0.pmix_library
}
