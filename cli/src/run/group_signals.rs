//! Telling a signal that was sent to the launcher from one that was sent to its process group.
//!
//! The kernel does not say which it was. So the launcher keeps a process in its group that does
//! nothing and blocks the signals, where one that the whole group got shows as pending. It runs
//! another program, so that a signal to every process named `taglane` passes it by.

use std::fs;
use std::process::{Child, Command, Stdio};

use rustix::process::Signal;

pub(super) struct GroupSignals {
    /// With none, no signal counts as sent to the group.
    process: Option<Child>,
    /// A bit for each signal that the group has got, and that has not been asked about.
    seen: u64,
}

/// It inherits the blocked signals, and ends when its input closes, however the launcher ends.
fn spawn() -> Option<Child> {
    let mut command = Command::new("cat");
    command.stdin(Stdio::piped()).stdout(Stdio::null());
    command.stderr(Stdio::null()).spawn().ok()
}

fn end(mut process: Child) {
    let _ = process.kill();
    let _ = process.wait();
}

fn pending(process: &Child) -> Option<u64> {
    let status = fs::read_to_string(format!("/proc/{}/status", process.id())).ok()?;
    let mask = status
        .lines()
        .find_map(|line| line.strip_prefix("ShdPnd:"))?;
    u64::from_str_radix(mask.trim(), 16).ok()
}

impl GroupSignals {
    /// The calling thread must have blocked the signals.
    pub fn start() -> Self {
        let process = spawn();
        Self { process, seen: 0 }
    }

    /// Whether the group has got `signal` since this was last asked.
    pub fn take(&mut self, signal: Signal) -> bool {
        // A pending signal cannot be cleared from outside. The next process starts before the last
        // is read, so that none is missed in between.
        if let Some(last) = std::mem::replace(&mut self.process, spawn()) {
            self.seen |= pending(&last).unwrap_or(0);
            end(last);
        }
        let bit = 1 << (signal.as_raw() - 1);
        let seen = self.seen & bit != 0;
        self.seen &= !bit;
        seen
    }
}

impl Drop for GroupSignals {
    fn drop(&mut self) {
        self.process.take().into_iter().for_each(end);
    }
}
