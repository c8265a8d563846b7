//! A rank's share of its node's registrations, which are one pool for all ranks there.

/// What the callers' buffers on one node may take together. It is half of the node's 4,000 or so,
/// and the rest is for MPI and for each rank's own memory.
const POOL: usize = 2048;

/// The bounds of one share. With fewer, an exchange with all neighbours would be copied; more
/// would rarely be used.
const SHARE: (usize, usize) = (16, 512);

/// The largest count in one of Slurm's lists, such as `64(x3),2`.
fn most_tasks(list: &str) -> Option<usize> {
    let count = |item: &str| item.split('(').next()?.parse().ok();
    list.split(',').filter_map(count).max()
}

/// How many of the caller's buffers a rank of a job of `ranks` may have registered.
pub(super) fn share(ranks: u32) -> usize {
    let stated = std::env::var("SLURM_STEP_TASKS_PER_NODE").ok();
    // ALPS does not say, but it starts at most one rank for each CPU.
    let cpus = || {
        let text = std::fs::read_to_string("/proc/cpuinfo").unwrap_or_default();
        text.lines()
            .filter(|line| line.starts_with("processor"))
            .count()
    };
    let here = stated.as_deref().and_then(most_tasks).unwrap_or_else(cpus);
    (POOL / here.min(ranks as usize).max(1)).clamp(SHARE.0, SHARE.1)
}
