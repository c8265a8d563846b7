//! Which CPU each rank is pinned to.

use std::collections::HashMap;
use std::{fs, io};

use super::os;

/// The CPUs that this process may use, in the order that ranks take them.
pub(super) fn cpus() -> io::Result<Vec<usize>> {
    Ok(spread(os::allowed_cpus()?, |cpu| {
        let path = format!("/sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list");
        fs::read_to_string(path).unwrap_or_else(|_| cpu.to_string())
    }))
}

/// Keeps the jobs that this process starts on the first `count` CPUs that ranks would take.
pub fn keep_to_cores(count: usize) -> io::Result<()> {
    let mut cpus = cpus()?;
    cpus.truncate(count);
    os::allow_only(&cpus)
}

/// Puts one hardware thread of every core before the second of any.
fn spread(cpus: Vec<usize>, core_of: impl Fn(usize) -> String) -> Vec<usize> {
    let mut seen = HashMap::new();
    let mut turns = Vec::new();
    for cpu in cpus {
        let turn = seen.entry(core_of(cpu)).or_insert(0_u32);
        turns.push((*turn, cpu));
        *turn += 1;
    }
    turns.sort_unstable();
    turns.into_iter().map(|(_, cpu)| cpu).collect()
}

#[test]
fn every_core_is_used_before_any_is_shared() {
    let core_of = |cpu: usize| (cpu / 2).to_string();
    assert_eq!(spread(vec![0, 1, 3, 4, 5], core_of), [0, 3, 4, 1, 5]);
}
