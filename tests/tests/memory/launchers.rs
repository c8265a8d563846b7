//! A process that another launcher has started. `tests/launchers` has the real ones.

use taglane::{Error, Worker};
use taglane_tests::Isolated;

pub fn under(variables: &[(&str, &str)], body: impl FnOnce()) {
    let env = variables
        .iter()
        .map(|&(name, value)| (name.into(), value.into()))
        .collect();
    Isolated {
        env,
        ..Isolated::default()
    }
    .run(body);
}

pub fn assert_refused(words: &str) {
    let error = Worker::from_env().unwrap_err();
    let is_expected = matches!(&error, Error::Bootstrap(why) if why.contains(words));
    assert!(is_expected, "{words:?} is not in: {error}");
}

#[test]
fn a_task_of_a_launcher_with_neither_pmix_nor_pmi_is_refused() {
    for variables in [
        &[("OMPI_COMM_WORLD_RANK", "0"), ("OMPI_COMM_WORLD_SIZE", "2")][..],
        &[("PMI_RANK", "1"), ("PMI_SIZE", "4")],
        &[("SLURM_PROCID", "0"), ("SLURM_STEP_NUM_TASKS", "2")],
        &[("PMIX_RANK", "3")],
        &[("ALPS_APP_PE", "0")],
        &[("PMI_ID", "0")],
    ] {
        under(variables, || assert_refused("neither PMIx nor PMI-1"));
    }
}

#[test]
fn tasks_that_inherit_the_variables_of_a_shell_of_one_task_are_refused() {
    let step = [
        ("SLURM_PROCID", "0"),
        ("SLURM_STEP_NUM_TASKS", "4"),
        ("SLURM_JOB_ID", "7"),
        ("SLURM_STEP_ID", "1"),
        ("SLURM_TASK_PID", "self"),
    ];
    let (rank, size) = (("OMPI_COMM_WORLD_RANK", "0"), ("OMPI_COMM_WORLD_SIZE", "1"));
    for shell in [
        &[("PMI_FD", "999"), ("PMI_RANK", "0"), ("PMI_SIZE", "1")][..],
        &[("PMI_RANK", "0"), ("PMI_SIZE", "1")],
        &[("PMIX_NAMESPACE", "slurm.pmix.7.0"), ("PMIX_RANK", "0")],
        &[("PMIX_NAMESPACE", "job"), rank, size],
    ] {
        under(&[shell, &step].concat(), || {
            assert_refused("SLURM_PROCID=0")
        });
    }
}

#[test]
fn a_launcher_that_cannot_be_reached_is_named() {
    let (rank, size) = (("PMI_RANK", "1"), ("PMI_SIZE", "2"));
    let (job, server) = (("PMIX_NAMESPACE", "job"), ("PMIX_SERVER_URI4", "unused"));
    let library = |path| ("TAGLANE_PMIX_LIB", path);
    for (variables, words) in [
        (
            &[("PMI_FD", "999"), rank, size][..],
            "not open at PMI_FD=999",
        ),
        (&[("PMI_FD", "1"), rank, size], "not open at PMI_FD=1"),
        (&[("PMI_FD", "six"), rank, size], "is not a number"),
        (
            &[("PMI_FD", "999"), rank],
            "do not give a rank below a size",
        ),
        (&[job], "no PMIX_SERVER_URI"),
        // The descriptor is left over from an outer launcher.
        (&[job, ("PMI_FD", "999"), rank, size], "no PMIX_SERVER_URI"),
        (&[job, server, library(" /none.so ")], "used: /none.so: "),
        (&[job, server, library("libm.so.6")], "PMIx_Init"),
    ] {
        under(variables, || assert_refused(words));
    }
}

#[test]
fn a_single_task_a_batch_script_and_a_ranks_child_run_alone() {
    for variables in [
        &[("OMPI_COMM_WORLD_RANK", "0"), ("OMPI_COMM_WORLD_SIZE", "1")][..],
        &[("SLURM_PROCID", "0"), ("SLURM_NTASKS", "8")],
        &[("PMI_FD", "999"), ("PMI_RANK", "0"), ("PMI_SIZE", "1")],
        &[
            ("PMIX_NAMESPACE", "slurm.pmix.7.0"),
            ("SLURM_STEP_NUM_TASKS", "1"),
        ],
        &[("TAGLANE_RANK", "1"), ("TAGLANE_SIZE", "2")],
        // The tasks of this step are mpirun's daemons.
        &[
            ("PMIX_NAMESPACE", "job"),
            ("OMPI_COMM_WORLD_SIZE", "1"),
            ("SLURM_PROCID", "1"),
            ("SLURM_STEP_NUM_TASKS", "2"),
            ("SLURM_TASK_PID", "1"),
        ],
    ] {
        under(variables, || {
            assert_eq!(Worker::from_env().unwrap().world().size(), 1)
        });
    }
}
