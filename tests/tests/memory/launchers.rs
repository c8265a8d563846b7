//! A process that another launcher has started.

use taglane::{Error, Worker};
use taglane_tests::Isolated;

fn under(variables: &[(&str, &str)], body: fn()) {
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

#[test]
fn one_of_several_tasks_is_refused() {
    for variables in [
        &[("OMPI_COMM_WORLD_RANK", "0"), ("OMPI_COMM_WORLD_SIZE", "2")][..],
        &[("PMI_RANK", "1"), ("PMI_SIZE", "4")],
        &[("SLURM_PROCID", "0"), ("SLURM_STEP_NUM_TASKS", "2")],
        &[("PMIX_RANK", "3")],
    ] {
        under(variables, || {
            let error = Worker::from_env().unwrap_err();
            assert!(matches!(&error, Error::Bootstrap(why) if why.contains("taglane run -n N")));
        });
    }
}

#[test]
fn a_single_task_a_batch_script_and_a_ranks_child_run_alone() {
    for variables in [
        &[("OMPI_COMM_WORLD_RANK", "0"), ("OMPI_COMM_WORLD_SIZE", "1")][..],
        &[("SLURM_PROCID", "0"), ("SLURM_NTASKS", "8")],
        &[("TAGLANE_RANK", "1"), ("TAGLANE_SIZE", "2")],
    ] {
        under(variables, || {
            assert_eq!(Worker::from_env().unwrap().world().size(), 1)
        });
    }
}
