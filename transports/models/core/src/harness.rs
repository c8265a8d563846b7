//! For tests that use a model. A model reads its settings once per process, so a test that needs
//! settings of its own runs in a child.

use std::path::PathBuf;
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

/// Set in a child to the name of the case that it is to run.
const CASE: &str = "MODEL_TEST_CASE";
/// Long enough for a loaded machine. Only a failing test waits this long.
const PATIENCE: Duration = Duration::from_secs(60);

/// The path of a model that Cargo built as a dependency of the running test.
///
/// # Panics
/// If it is not there.
pub fn library(file: &str) -> PathBuf {
    let test = std::env::current_exe().expect("the test's own path");
    let path = test.with_file_name(file);
    assert!(path.exists(), "Cargo did not build {}", path.display());
    path
}

/// Calls `done` until it returns true.
///
/// # Panics
/// After a minute.
pub fn wait_until(what: &str, mut done: impl FnMut() -> bool) {
    let deadline = Instant::now() + PATIENCE;
    while !done() {
        assert!(Instant::now() < deadline, "timed out waiting for {what}");
        std::thread::sleep(Duration::from_micros(10));
    }
}

/// A command that runs the calling test again, as the case that [`case`] then names.
pub fn again(case: &str) -> Command {
    let thread = std::thread::current();
    // The kernel cannot start a test that was built for another processor.
    let emulator = std::env::var_os("TAGLANE_TEST_EMULATOR");
    let mut command = Command::new(emulator.unwrap_or("env".into()));
    command.arg(std::env::current_exe().expect("the test's own path"));
    command.args([
        "--exact",
        thread.name().expect("a test's thread"),
        "--nocapture",
    ]);
    command.env(CASE, case);
    command
}

/// In a child, the case that it was started for.
pub fn case() -> Option<String> {
    std::env::var(CASE).ok()
}

/// Runs `body` in a child with these settings, each named without `prefix`. The parent gets the
/// model's report without its process id. A child gets nothing, and skips other settings' bodies.
///
/// # Panics
/// If the child fails, or never started the model.
pub fn isolated(prefix: &str, settings: &[(&str, &str)], body: impl FnOnce()) -> Option<String> {
    let name = format!("{prefix}{settings:?}");
    if let Some(case) = case() {
        if case == name {
            body();
        }
        return None;
    }
    let mut command = again(&name);
    command.envs(settings.iter().map(|(k, v)| (format!("{prefix}{k}"), v)));
    command.env(format!("{prefix}REPORT"), "/dev/stdout");
    let output = command.stdin(Stdio::null()).output().expect("a child");
    let [stdout, stderr] = [&output.stdout, &output.stderr].map(|b| String::from_utf8_lossy(b));
    assert!(output.status.success(), "{name}:\n{stdout}{stderr}");
    let report = stdout.lines().rfind(|line| line.starts_with("pid="));
    let counts = report.and_then(|line| line.split_once(' '));
    Some(counts.expect("the model's report").1.to_owned())
}
