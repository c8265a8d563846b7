//! Which of a host's NICs is nearest to this thread's CPUs.

use std::fs;
use std::ops::RangeInclusive;

use crate::Peer;

/// Reads the kernel's lists of CPUs, such as `0-7,64`.
fn parse(list: &str) -> Vec<RangeInclusive<u32>> {
    let range = |text: &str| {
        let (first, last) = text.split_once('-').unwrap_or((text, text));
        Some(first.parse().ok()?..=last.parse().ok()?)
    };
    list.trim().split(',').filter_map(range).collect()
}

/// The position of the list that has most of the `allowed` CPUs. Ranks take equal ones in turn.
fn best(allowed: &str, lists: &[String], rank: Peer) -> Option<usize> {
    let allowed = parse(allowed);
    let shared = |list: &String| {
        let cpus = parse(list).into_iter().flatten();
        cpus.filter(|cpu| allowed.iter().any(|range| range.contains(cpu)))
            .count()
    };
    let counts: Vec<_> = lists.iter().map(shared).collect();
    let most = counts.iter().max()?;
    let equals: Vec<_> = (0..counts.len())
        .filter(|&index| counts[index] == *most)
        .collect();
    Some(equals[rank as usize % equals.len()])
}

/// The position of the nearest among some PCI addresses, unless there are none.
pub(super) fn choose(devices: &[&str], rank: Peer) -> Option<usize> {
    let read = |path: &str| fs::read_to_string(path).unwrap_or_default();
    let status = read("/proc/thread-self/status");
    let allowed = status
        .lines()
        .find_map(|line| line.strip_prefix("Cpus_allowed_list:"));
    let near = |device| read(&format!("/sys/bus/pci/devices/{device}/local_cpulist"));
    let lists: Vec<_> = devices.iter().map(near).collect();
    best(allowed.unwrap_or_default(), &lists, rank)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_bound_rank_takes_its_own_nics_and_an_unbound_one_takes_any() {
        let lists = ["0-15,64-79\n", "16-31\n", "16-31\n", ""].map(String::from);
        let chosen = |allowed| [0, 1, 2].map(|rank| best(allowed, &lists, rank).unwrap());
        assert_eq!(chosen("\t70"), [0, 0, 0]);
        assert_eq!(chosen("15-17"), [1, 2, 1]);
        assert_eq!(chosen("0-31"), [0, 1, 2]);
        assert_eq!(chosen("junk"), [0, 1, 2]);
        assert_eq!(best("0", &[], 0), None);
    }
}
