//! The memory limits of control groups, in which batch systems and containers run their jobs.

use std::path::Path;

/// Where one version of the hierarchy is, and what it calls the limit, the use, and the cached
/// files. Those count as used, but the kernel drops them before it kills a process.
struct Names {
    root: &'static str,
    limit: &'static str,
    used: &'static str,
    cached: [&'static str; 2],
}

const FIRST: Names = Names {
    root: "/sys/fs/cgroup/memory",
    limit: "memory.limit_in_bytes",
    used: "memory.usage_in_bytes",
    cached: ["total_active_file", "total_inactive_file"],
};

const SECOND: Names = Names {
    root: "/sys/fs/cgroup",
    limit: "memory.max",
    used: "memory.current",
    cached: ["active_file", "inactive_file"],
};

type Read<'a> = &'a dyn Fn(&str) -> Option<String>;

/// The least that is left in a group of `/proc/self/cgroup`, or in one above it.
pub(crate) fn room(groups: &str, read: Read<'_>) -> usize {
    let own = groups.lines().filter_map(|line| {
        let (controllers, path) = line.split_once(':')?.1.split_once(':')?;
        let has_memory = controllers.split(',').any(|name| name == "memory");
        let names = (controllers.is_empty().then_some(&SECOND)).or(has_memory.then_some(&FIRST))?;
        (Path::new(path)
            .ancestors()
            .filter_map(|group| room_in(names, group, read)))
        .min()
    });
    own.min().unwrap_or(usize::MAX)
}

fn room_in(names: &Names, group: &Path, read: Read<'_>) -> Option<usize> {
    let file = |name| {
        read(&format!(
            "{}{}/{name}",
            names.root,
            group.to_str()?.trim_end_matches('/')
        ))
    };
    let number = |name| file(name)?.trim().parse::<usize>().ok();
    let (limit, used, counts) = (
        number(names.limit)?,
        number(names.used)?,
        file("memory.stat")?,
    );
    let cached = counts.lines().filter_map(|line| {
        let (name, count) = line.split_once(' ')?;
        count
            .parse::<usize>()
            .ok()
            .filter(|_| names.cached.contains(&name))
    });
    Some(limit.saturating_sub(used.saturating_sub(cached.sum())))
}

#[test]
fn the_tightest_group_counts_and_its_cached_files_are_free() {
    let read = |path: &str| {
        let text = match path.strip_prefix("/sys/fs/cgroup/")? {
            "job/step/memory.max" => "max\n",
            "job/memory.max" | "memory/memory.limit_in_bytes" => "1000\n",
            "job/memory.current" | "memory/memory.usage_in_bytes" => "900\n",
            "job/memory.stat" => "anon 600\nactive_file 100\ninactive_file 200\n",
            "memory/memory.stat" => "active_file 1\ntotal_active_file 50\n",
            _ => return None,
        };
        Some(text.to_owned())
    };
    assert_eq!(room("0::/job/step\n", &read), 400);
    assert_eq!(room("5:cpu:/job\n4:memory:/box\n", &read), 150);
    assert_eq!(room("0::/\n", &read), usize::MAX);
}
