//! Running a part of a test in a process of its own, by running the test again.
//!
//! A child is told the path to its part: which of the test's parts it is, which part within that,
//! and so on. It skips the parts before its own, and exits after it.

use std::cell::RefCell;
use std::io::Read;
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};
use std::{env, thread};

const PATH: &str = "TAGLANE_TEST_PART";
/// What a child prints last, so that one that ran no test does not pass.
const FINISHED: &str = "the part has finished";
/// Long enough for a loaded machine. Only a failing test waits this long.
pub(crate) const DEADLINE: Duration = Duration::from_secs(120);

/// A deadline, stretched or cut by `TAGLANE_TEST_PATIENCE`.
pub(crate) fn scaled(deadline: Duration) -> Duration {
    let factor = env::var("TAGLANE_TEST_PATIENCE").map_or(Ok(1.0), |text| text.parse());
    deadline.mul_f64(factor.expect("TAGLANE_TEST_PATIENCE is a number"))
}

thread_local! {
    /// The path to the next part.
    static NEXT: RefCell<Vec<u32>> = RefCell::new(vec![0]);
}

/// In a child that was started for this part, runs `body` and exits. In one started for a later
/// part, does nothing. Otherwise gives the maker of commands that run this part behind a wrapper.
pub(crate) fn part(body: impl FnOnce()) -> Option<impl Fn(&[String]) -> Command> {
    let here = NEXT.with_borrow_mut(|next| {
        let here = next.clone();
        *next.last_mut().unwrap() += 1;
        here
    });
    let wanted = env::var(PATH).unwrap_or_default();
    let wanted: Vec<u32> = wanted.split(' ').flat_map(str::parse).collect();
    if wanted.starts_with(&here) {
        NEXT.set([&here[..], &[0]].concat());
        body();
        println!("{FINISHED}");
        std::process::exit(0);
    }
    let path: Vec<_> = here.iter().map(u32::to_string).collect();
    let test = thread::current()
        .name()
        .expect("a test's thread")
        .to_owned();
    (wanted.len() < here.len()).then_some(move |wrapper: &[String]| {
        // No child outlives the thread that started it.
        let mut command = Command::new("setpriv");
        command.args(["--pdeathsig", "KILL"]).args(wrapper);
        command.args(env::var_os("TAGLANE_TEST_EMULATOR"));
        command.arg(env::current_exe().unwrap());
        command.args(["--exact", &test, "--nocapture", "--include-ignored"]);
        command.arg("--test-threads=2").env(PATH, path.join(" "));
        command.envs([("UCX_NET_DEVICES", "lo"), ("FI_TCP_IFACE", "lo")]);
        command.stdin(Stdio::null());
        command
    })
}

/// Runs `body` in a process of its own, with the default deadline.
pub fn isolated(body: impl FnOnce()) {
    Isolated::default().run(body);
}

/// How to run a part of a test in a process of its own. What the test does before that part, other
/// parts aside, is done again in the child.
#[derive(Clone, Debug)]
pub struct Isolated {
    /// Variables to set.
    pub env: Vec<(String, String)>,
    /// The words of a command that runs the rest of its arguments, such as `unshare`.
    pub wrapper: Vec<String>,
    /// When the child is killed.
    pub deadline: Duration,
}

impl Default for Isolated {
    fn default() -> Self {
        Self {
            env: Vec::new(),
            wrapper: Vec::new(),
            deadline: DEADLINE,
        }
    }
}

impl Isolated {
    /// A child that has an empty `/dev/shm` of 64 MiB to itself, as in a container.
    pub fn with_own_dev_shm() -> Self {
        let mount = r#"mount -t tmpfs -o size=64m tmpfs /dev/shm && exec "$@""#;
        let words = [
            "unshare",
            "--map-root-user",
            "--mount",
            "sh",
            "-c",
            mount,
            "sh",
        ];
        Self {
            wrapper: words.map(Into::into).into(),
            ..Self::default()
        }
    }

    /// Runs `body` in a child, panics unless it finishes, and gives all that it printed. It gives
    /// `None` in a child that is on its way to a later part.
    pub fn run(&self, body: impl FnOnce()) -> Option<String> {
        let mut command = part(body)?(&self.wrapper);
        let (mut reader, writer) = std::io::pipe().unwrap();
        command.envs(self.env.iter().cloned());
        command.stdout(writer.try_clone().unwrap()).stderr(writer);
        let mut child = command.spawn().expect("setpriv, from util-linux");
        drop(command);
        let output = thread::spawn(move || {
            let mut bytes = Vec::new();
            let _ = reader.read_to_end(&mut bytes);
            String::from_utf8_lossy(&bytes).into_owned()
        });
        let (start, deadline) = (Instant::now(), scaled(self.deadline));
        while !output.is_finished() && start.elapsed() < deadline {
            thread::sleep(Duration::from_millis(2).max(start.elapsed() / 50));
        }
        let late = !output.is_finished();
        if late {
            child.kill().unwrap();
        }
        let (status, output) = (child.wait().unwrap(), output.join().unwrap());
        assert!(!late, "still running after {deadline:?}:\n{output}");
        let finished = status.success() && output.contains(FINISHED);
        assert!(finished, "{status}:\n{output}");
        print!("{output}");
        Some(output)
    }
}
