//! Letting the job's own ranks read this process under Yama.
//!
//! At scope 1 only a process's ancestors may copy its memory, unless it names one other process,
//! whose descendants then may too. A rank names the nearest ancestor that it shares with every peer
//! that it has connected to, which is the launcher or its daemon.

use std::sync::{Mutex, OnceLock, PoisonError};

use taglane_sys::process::admit_readers;

use super::process::Process;

/// Yama's setting when it was first asked for. Without Yama it is zero, which restricts nothing.
pub fn scope() -> u8 {
    static SCOPE: OnceLock<u8> = OnceLock::new();
    *SCOPE.get_or_init(|| {
        let text = std::fs::read_to_string("/proc/sys/kernel/yama/ptrace_scope");
        text.map_or(0, |text| text.trim().parse().unwrap_or(u8::MAX))
    })
}

/// Lets a peer's process read this one, if Yama forbids it and the two share an ancestor.
pub fn admit(pid: u32) {
    static OWN: OnceLock<Vec<u32>> = OnceLock::new();
    /// How many generations up the present grant is.
    static GRANTED: Mutex<usize> = Mutex::new(0);

    let own = OWN.get_or_init(|| match scope() {
        1 => own_lineage(),
        _ => Vec::new(),
    });
    if !own.is_empty() {
        let mut granted = GRANTED.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(shared) = nearest_shared(own, pid).filter(|&shared| shared > *granted) {
            *granted = shared;
            admit_readers(own[shared]);
        }
    }
}

fn lineage(pid: u32) -> impl Iterator<Item = u32> {
    std::iter::successors(Some(pid), |&pid| Process::parent_of(pid))
}

/// This process and its ancestors. Naming the system's first process would admit everyone, so that
/// is left out unless it is this user's own, as a launcher in a container is.
fn own_lineage() -> Vec<u32> {
    let is_ours = |pid| Process { pid, started: 0 }.may_be_ours();
    lineage(std::process::id())
        .filter(|&pid| pid != 1 || is_ours(pid))
        .collect()
}

fn nearest_shared(own: &[u32], pid: u32) -> Option<usize> {
    lineage(pid).find_map(|ancestor| own.iter().position(|&known| known == ancestor))
}

#[cfg(test)]
mod tests {
    use std::os::unix::process::parent_id;

    use super::*;

    #[test]
    fn the_grant_goes_no_higher_than_the_peer_needs() {
        let own = own_lineage();
        assert_eq!(own[..2], [std::process::id(), parent_id()]);
        assert_eq!(nearest_shared(&own, own[0]), Some(0));
        assert_eq!(nearest_shared(&own, own[1]), Some(1));
        // To its parent, this process is a peer that has another parent between the two.
        assert_eq!(nearest_shared(&own[1..], own[0]), Some(0));
        assert_eq!(nearest_shared(&own[..1], own[1]), None);
    }
}
