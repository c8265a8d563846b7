//! Runs the `taglane` command with a deadline.

#![allow(dead_code, reason = "each test binary uses a part")]

use std::io::{BufRead, BufReader, Read};
use std::process::{Child, Command, Stdio};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError};
use std::thread;
use std::time::{Duration, Instant};

/// Long enough for a loaded machine.
const DEADLINE: Duration = Duration::from_secs(90);

/// The command. Cargo has started this test without the shell's settings: see `test-env.sh`.
pub fn taglane(args: &[&str]) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_taglane"));
    // The script keeps the variables of tests and libraries, which the command would show.
    for (name, _) in std::env::vars_os() {
        if name.to_string_lossy().starts_with("TAGLANE_") {
            command.env_remove(name);
        }
    }
    command.args(args);
    command
}

/// A started command. Dropping it kills it.
pub struct Running {
    pub child: Child,
    stdout: Receiver<String>,
    stderr: Receiver<String>,
}

/// How a command ended.
#[derive(Debug)]
pub struct Finished {
    pub code: Option<i32>,
    pub stdout: String,
    pub stderr: String,
}

pub fn start(command: &mut Command) -> Running {
    command
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .stderr(Stdio::piped());
    let mut child = command.spawn().unwrap();
    let stdout = lines(child.stdout.take().unwrap());
    let stderr = lines(child.stderr.take().unwrap());
    Running {
        child,
        stdout,
        stderr,
    }
}

pub fn finish(command: &mut Command) -> Finished {
    start(command).finish()
}

impl Running {
    /// The next line of standard output.
    pub fn line(&self) -> String {
        self.stdout
            .recv_timeout(DEADLINE)
            .expect("a line of output")
    }

    /// Waits until the command has exited and no process holds its output open.
    pub fn finish(mut self) -> Finished {
        drop(self.child.stdin.take());
        let (stdout, stderr) = (rest(&self.stdout), rest(&self.stderr));
        eventually("the command exits", || {
            self.child.try_wait().unwrap().is_some()
        });
        let code = self.child.wait().unwrap().code();
        Finished {
            code,
            stdout,
            stderr,
        }
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

pub fn eventually(what: &str, mut holds: impl FnMut() -> bool) {
    let start = Instant::now();
    while !holds() {
        assert!(start.elapsed() < DEADLINE, "timed out before {what}");
        thread::sleep(Duration::from_millis(5));
    }
}

fn lines(pipe: impl Read + Send + 'static) -> Receiver<String> {
    let (sender, receiver) = mpsc::channel();
    let mut lines = BufReader::new(pipe).lines().map_while(Result::ok);
    thread::spawn(move || lines.try_for_each(|line| sender.send(line)));
    receiver
}

fn rest(lines: &Receiver<String>) -> String {
    let mut text = String::new();
    loop {
        match lines.recv_timeout(DEADLINE) {
            Ok(line) => text += &(line + "\n"),
            Err(RecvTimeoutError::Disconnected) => return text,
            Err(RecvTimeoutError::Timeout) => panic!("the command hangs after printing:\n{text}"),
        }
    }
}
