//! The script through which Cargo starts tests and programs.

use std::process::Command;

const SCRIPT: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../scripts/test-env.sh");

const SETTINGS: [&str; 4] = ["FI_PROVIDER", "UCX_TLS", "OMPI_MCA_pml", "TAGLANE_STATS"];
const KEPT: [&str; 3] = ["TAGLANE_TEST_SEEDS", "TAGLANE_UCX_LIB", "TAGLANE_OFI_LIB"];

/// Which of the variables above reach `env` when it is started under this path.
fn inherited_by(program: &str) -> Vec<&'static str> {
    let path = format!("{}/environment/{program}", env!("CARGO_TARGET_TMPDIR"));
    std::fs::create_dir_all(path.rsplit_once('/').unwrap().0).unwrap();
    let _ = std::os::unix::fs::symlink("/usr/bin/env", &path);
    let all = SETTINGS.into_iter().chain(KEPT);
    let mut command = Command::new(SCRIPT);
    command.args(["--only-tests", &path]);
    let output = command.envs(all.clone().map(|name| (name, "x"))).output();
    let text = String::from_utf8_lossy(&output.unwrap().stdout).into_owned();
    all.filter(|name| text.lines().any(|line| line == format!("{name}=x")))
        .collect()
}

#[test]
fn a_test_inherits_no_settings_and_a_program_inherits_all() {
    assert_eq!(inherited_by("deps/env"), KEPT);
    assert_eq!(
        inherited_by("examples/env"),
        [&SETTINGS[..], &KEPT].concat()
    );
}
