//! Watching a thread sleep, by the kernel's count and not by a clock.

use std::fs;

/// A thread of this process whose sleeps can be counted.
#[derive(Clone, Copy, Debug)]
pub struct Sleeper(pub u32);

impl Sleeper {
    /// The calling thread.
    pub fn current() -> Self {
        let path = fs::read_link("/proc/thread-self").unwrap();
        Self(path.file_name().unwrap().to_str().unwrap().parse().unwrap())
    }

    /// How often it has blocked. Yielding, and losing the core to another task, do not count.
    pub fn sleeps(self) -> u64 {
        let status = fs::read_to_string(format!("/proc/self/task/{}/status", self.0)).unwrap();
        let mut lines = status.lines();
        let count = lines.find_map(|line| line.strip_prefix("voluntary_ctxt_switches:"));
        count.unwrap().trim().parse().unwrap()
    }
}
