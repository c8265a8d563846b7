//! Where the PMIx library may be.

use std::path::{Path, PathBuf};
use std::{env, fs};

use crate::bootstrap::programs_mpi::is_interpreter;

/// The name that the loader knows, in releases 2 to 6.
pub(super) const FILE: &str = "libpmix.so.2";

/// Open MPI 4 has its own PMIx inside this component, unless it was built with another.
const EMBEDDED: &str = "mca_pmix_pmix3x.so";

/// How many wrappers may stand between a launcher and its rank.
const GENERATIONS: usize = 16;

/// The libraries to try, best first.
///
/// A process can have only one client, so a copy that it has loaded comes first. The launcher's
/// copy suits its server and its MPI, and is often in no place that the loader searches.
pub(super) fn candidates() -> Vec<PathBuf> {
    let of_launcher = || {
        let ancestors = std::iter::successors(parent("self"), |process| parent(process));
        (ancestors.take(GENERATIONS)).find_map(|process| loaded_by(&process))
    };
    let found = match loaded_by("self") {
        None => [beside_open_mpi_5(), of_launcher()],
        loaded => [loaded, None],
    };
    found.into_iter().flatten().chain([FILE.into()]).collect()
}

/// The copy of the Open MPI 5 that a script would load. That MPI will have to use ours, and the
/// launcher's may be too old for it.
fn beside_open_mpi_5() -> Option<PathBuf> {
    let path = env::var_os("PATH").filter(|_| is_interpreter())?;
    let bin = env::split_paths(&path).find(|folder| folder.join("ompi_info").exists())?;
    let library = bin.join("../lib").join(FILE);
    // Earlier releases have this daemon.
    (library.exists() && !bin.join("orted").exists()).then_some(library)
}

fn loaded_by(process: &str) -> Option<PathBuf> {
    let maps = fs::read(format!("/proc/{process}/maps")).ok()?;
    mapped_library(&String::from_utf8_lossy(&maps))
}

fn parent(process: &str) -> Option<String> {
    let status = fs::read_to_string(format!("/proc/{process}/status")).ok()?;
    let parent = status.lines().find_map(|line| line.strip_prefix("PPid:"))?;
    Some(parent.trim().to_owned())
}

fn mapped_library(maps: &str) -> Option<PathBuf> {
    maps.lines().find_map(|line| {
        let path = Path::new(&line[line.find('/')?..]);
        let name = path.file_name()?.to_str()?;
        (name.starts_with(FILE) || name == EMBEDDED).then(|| path.to_owned())
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_library_is_found_among_a_processs_mappings() {
        let others = "5000-6000 rw-p 00000000 00:00 0      [heap]\n\
                      7000-8000 r--p 00000000 fe:00 41     /lib/pmix/libpmix_extra.so\n";
        assert_eq!(mapped_library(others), None);
        for path in ["/my mpi/libpmix.so.2.6.2", "/lib/mca_pmix_pmix3x.so"] {
            let maps = format!("{others}9000-a000 r--p 00000000 fe:00 42     {path}\n");
            assert_eq!(mapped_library(&maps), Some(path.into()));
        }
    }
}
