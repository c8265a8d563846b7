//! `taglane check`: alone, under `taglane run` and under other launchers.

mod common;

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use common::{Finished, finish, start, taglane};
use serde_json::Value;
use taglane_transports::conformance::CHECKS;

const TAGLANE: &str = env!("CARGO_BIN_EXE_taglane");
const LIBRARIES: [&str; 4] = ["UTOFU", "UGNI", "UCX", "OFI"];

/// The command on a host that has only shared memory.
fn bare(args: &[&str]) -> Command {
    let mut command = taglane(args);
    command.envs(LIBRARIES.map(|name| (format!("TAGLANE_{name}_LIB"), "/missing/lib.so")));
    command
}

/// A model that Cargo built as a dependency of this test.
fn model(file: &str) -> PathBuf {
    std::env::current_exe().unwrap().with_file_name(file)
}

fn scratch(name: &str) -> String {
    let path = Path::new(env!("CARGO_TARGET_TMPDIR")).join(format!("check-{name}"));
    let _ = fs::remove_dir_all(&path);
    fs::create_dir_all(&path).unwrap();
    path.into_os_string().into_string().unwrap()
}

#[track_caller]
fn report(end: &Finished, code: i32) -> Value {
    assert_eq!(end.code, Some(code), "{}{}", end.stdout, end.stderr);
    let report: Value = serde_json::from_str(&end.stdout).expect("one JSON object");
    assert_eq!(report["passed"], code == 0);
    report
}

#[track_caller]
fn assert_all_ran(end: &Finished, name: &str, ranks: u32) {
    let transport = &report(end, 0)["transports"][0];
    assert_eq!(transport["name"], name);
    assert_eq!(transport["ranks"], ranks);
    assert_eq!(transport["checks"].as_array().unwrap().len(), CHECKS.len());
    for figure in ["latency_ns", "put_bytes_per_second", "get_bytes_per_second"] {
        assert!(transport["speed"][figure].as_u64().unwrap() > 0);
    }
}

#[track_caller]
fn assert_refused(command: &mut Command, complaint: &str) {
    let end = finish(command);
    assert_eq!(end.code, Some(1), "{end:?}");
    assert!(end.stderr.contains(complaint), "{end:?}");
}

#[test]
fn alone_it_checks_what_is_usable_and_says_why_the_rest_is_not() {
    let end = finish(&mut bare(&["check"]));
    assert_eq!((end.code, &*end.stderr), (Some(0), ""), "{}", end.stdout);
    let mut lines = end.stdout.lines();
    assert!(
        lines
            .next()
            .unwrap()
            .starts_with("shm, 2 ranks on 1 host: ")
    );
    for (check, line) in CHECKS.iter().zip(&mut lines) {
        assert_eq!(line.split_whitespace().next(), Some(check.name));
    }
    let speed = lines.next().unwrap();
    assert!(
        speed.starts_with("  latency ") && speed.ends_with(" MB/s"),
        "{speed}"
    );
    for (name, line) in LIBRARIES.iter().zip(&mut lines) {
        assert!(line.contains("not usable") && line.contains(name), "{line}");
    }
    assert!(lines.next().unwrap().ends_with(" 0 failed"));
}

#[test]
fn a_named_transport_must_be_usable() {
    for name in LIBRARIES {
        let lower = name.to_lowercase();
        assert_refused(&mut bare(&["check", &lower]), "/missing/lib.so");
        let setting = format!("TAGLANE_{name}_LIB");
        assert_refused(bare(&["check"]).env("TAGLANE_TRANSPORTS", lower), &setting);
    }
    let end = finish(&mut bare(&["check", "smh"]));
    assert!(end.code == Some(2) && end.stderr.contains("shm"), "{end:?}");
}

#[test]
fn it_passes_on_the_utofu_model() {
    let mut command = taglane(&["check", "--json", "utofu"]);
    command.env("TAGLANE_UTOFU_LIB", model("libtofucom.so"));
    assert_all_ran(&finish(&mut command), "utofu", 2);
}

#[test]
fn it_joins_taglane_run_on_the_ugni_model() {
    let mut command = taglane(&["run", "-n", "3", "--", TAGLANE, "check", "--json"]);
    command.env("TAGLANE_TRANSPORTS", "ugni");
    command.env("TAGLANE_UGNI_LIB", model("libugni.so"));
    assert_all_ran(&finish(&mut command), "ugni", 3);
}

#[test]
fn a_faulty_device_fails_it() {
    let mut command = taglane(&["check", "--json", "--timeout", "5", "utofu"]);
    command.env("TAGLANE_UTOFU_LIB", model("libtofucom.so"));
    let end = finish(command.env("UTOFU_MODEL_FAIL_AT", "200"));
    let transport = &report(&end, 1)["transports"][0];
    assert!(transport["speed"].is_null());
    let mut checks = transport["checks"].as_array().unwrap().iter();
    let failed = checks.find(|check| check["verdict"] == "failed").unwrap();
    let name = failed["name"].as_str().unwrap();
    assert!(end.stderr.contains(&format!("utofu failed {name}")));
}

#[test]
fn a_library_that_hangs_fails_only_its_own_transport() {
    // Loading a pipe that nobody writes never returns.
    let pipe = scratch("hang") + "/libtofucom.so";
    assert!(
        Command::new("mkfifo")
            .arg(&pipe)
            .status()
            .unwrap()
            .success()
    );
    let mut command = bare(&["check", "--json", "--timeout", "1", "utofu", "ugni"]);
    let end = finish(command.env("TAGLANE_UTOFU_LIB", pipe));
    let transports = &report(&end, 1)["transports"];
    assert!(end.stderr.contains("has been stuck"), "{end:?}");
    assert!(transports[0]["error"].is_string(), "{end:?}");
    assert_eq!(transports[1]["name"], "ugni");
}

#[test]
fn under_mpirun_the_ranks_meet_through_pmix() {
    let mut command = Command::new("mpirun");
    command.args(["--allow-run-as-root", "--oversubscribe", "-n", "3"]);
    command.args([TAGLANE, "check", "--json", "shm"]);
    command.env("OMPI_MCA_oob_tcp_if_include", "lo");
    assert_all_ran(&finish(&mut command), "shm", 3);
}

#[test]
fn each_launchers_variables_place_a_rank() {
    let dir = scratch("launchers");
    // All of them run in a Slurm batch script here, whose own variables must not count.
    for (rank_variable, size_variable) in [
        ("SLURM_PROCID", Some("SLURM_STEP_NUM_TASKS")),
        ("PMI_RANK", Some("PMI_SIZE")),
        ("TAGLANE_RANK", Some("TAGLANE_SIZE")),
        ("ALPS_APP_PE", None),
        ("PMIX_RANK", None),
    ] {
        let ranks = ["0", "1"].map(|rank| {
            let mut command = bare(&["check", "--json", "--dir", &dir, "ucx"]);
            command.envs([("SLURM_PROCID", "0"), ("SLURM_NTASKS", "9")]);
            match size_variable {
                Some(variable) => command.env(variable, "2"),
                None => command.args(["-n", "2"]),
            };
            start(command.env(rank_variable, rank))
        });
        let [first, second] = ranks.map(|rank| rank.finish());
        assert_eq!(report(&first, 1)["transports"][0]["usable"], false);
        assert_eq!((second.code, &*second.stdout), (Some(1), ""));
    }
    assert_eq!(fs::read_dir(dir).unwrap().count(), 0);
}

#[test]
fn a_job_that_cannot_meet_says_why() {
    let dir = scratch("refusals");
    let check = |vars: &[(&str, &str)]| {
        let mut command = bare(&["check", "--timeout", "1", "--dir", &dir]);
        command.envs(vars.iter().copied());
        command
    };
    let first = [("PMI_RANK", "0"), ("PMI_SIZE", "2")];
    assert_refused(bare(&["check"]).envs(first), "--dir");
    assert_refused(&mut check(&[]), "TAGLANE_RANK");
    assert_refused(&mut check(&[("ALPS_APP_PE", "0")]), "with -n");
    assert_refused(check(&first).args(["-n", "3"]), "the job has 2 ranks");
    assert_refused(check(&first).env("PMI_RANK", "x"), "not a number");
    assert_refused(check(&first).env("PMI_RANK", "2"), "not in a job of 2");
    assert_refused(check(&first).env("PMI_SIZE", "1"), "need from 2");
    assert_refused(&mut check(&first), "rank 1 wrote nothing");
    assert_refused(&mut check(&first), "remove it");
    let open_to_all = fs::Permissions::from_mode(0o777);
    fs::set_permissions(format!("{dir}/taglane-check"), open_to_all).unwrap();
    assert_refused(&mut check(&first), "not private");
}

#[test]
fn ranks_that_disagree_or_leave_are_named() {
    for (second, complaint) in [
        ("exec $0 check ucx", "but rank 1 checks ucx"),
        ("exit 0", "rank 1"),
    ] {
        let script = format!("[ $TAGLANE_RANK = 0 ] && exec $0 check shm; {second}");
        let run = ["run", "-n", "2", "--", "sh", "-c", &script, TAGLANE];
        assert_refused(&mut bare(&run), complaint);
    }
}
