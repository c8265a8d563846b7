//! `taglane trace`, on timelines that real workers wrote.

mod common;

use std::fs;
use std::path::{Path, PathBuf};

use common::{finish, taglane};
use serde_json::Value;
use taglane::bootstrap::Threads;
use taglane::{Settings, Worker};

fn directory(name: &str) -> PathBuf {
    let path = Path::new(env!("CARGO_TARGET_TMPDIR")).join(name);
    let _ = fs::remove_dir_all(&path);
    path
}

fn trace_a_barrier(directory: &Path, ranks: u32) {
    std::thread::scope(|scope| {
        for mut member in Threads::group(ranks) {
            scope.spawn(move || {
                let mut settings = Settings::default();
                settings.trace = Some(directory.into());
                let worker = Worker::new(&mut member, settings).unwrap();
                worker.world().barrier().unwrap();
            });
        }
    });
}

#[test]
fn it_merges_the_last_job_and_passes_over_a_torn_line() {
    let directory = directory("merged-trace");
    trace_a_barrier(&directory, 3);
    trace_a_barrier(&directory, 2);
    let torn = directory.join("rank-1.json");
    let whole = fs::read_to_string(&torn).unwrap();
    fs::write(&torn, whole.replace("\n]\n", ",\n{\"ph\":\"X\",\"na")).unwrap();

    let finished = finish(&mut taglane(&["trace", directory.to_str().unwrap()]));
    let merged = fs::read_to_string(finished.stdout.trim()).unwrap();
    let events: Vec<Value> = serde_json::from_str(&merged).unwrap();
    let count = |field: &str| events.iter().filter(|e| e[field] == true).count();
    assert_eq!((count("flow_out"), count("flow_in")), (2, 2));
    assert!(merged.contains("rank 1") && !merged.contains("rank 2"));
}

#[test]
fn a_directory_with_no_timeline_is_named() {
    let directory = directory("no-trace");
    let finished = finish(&mut taglane(&["trace", directory.to_str().unwrap()]));
    assert!(finished.stderr.contains("no-trace/rank-0.json"));
}
