//! The timeline: its arrows, and what is left of it after a crash.

use std::collections::HashMap;
use std::fs;
use std::path::{Path, PathBuf};

use serde_json::Value;
use taglane::bootstrap::Alone;
use taglane::{Any, Mode, Settings, Worker};
use taglane_tests::{Job, Net, announce, poll_until};

use crate::support::LONG;

fn directory(name: &str) -> PathBuf {
    Path::new(env!("CARGO_TARGET_TMPDIR")).join(format!("trace-{name}"))
}

fn events(directory: &Path, rank: u32) -> Vec<Value> {
    let text = fs::read_to_string(directory.join(format!("rank-{rank}.json"))).unwrap();
    serde_json::from_str(&text).unwrap()
}

const LENGTHS: [usize; 5] = [0, 8, 10_000, LONG, 100];

/// Every protocol, expected and not, taken out of order, given back and claimed.
fn traffic(worker: &Worker) {
    let world = worker.world();
    let (right, left) = ((world.rank() + 1) % 3, (world.rank() + 2) % 3);
    let room = || vec![0u8; LONG];
    let early = world.irecv(room(), Any, 1).unwrap();
    let send = |(tag, len)| {
        let mode = [Mode::Standard, Mode::Synchronous][usize::from(tag == 4)];
        world.isend_in(mode, vec![0u8; len], right, tag).unwrap()
    };
    let sends: Vec<_> = (0..).zip(LENGTHS).map(send).collect();
    world.mprobe(left, 4).unwrap().recv(&mut room()).unwrap();
    drop(world.irecv(room(), left, 2).unwrap());
    for tag in [3, 2, 0] {
        world.recv(&mut room(), left, tag).unwrap();
    }
    early.finish().unwrap();
    taglane::wait_all(&sends).unwrap();
    for _ in 0..300 {
        (world.sendrecv("ab", right, 9, &mut [0u8; 2], left, 9)).unwrap();
    }
}

fn assert_arrows(net: &str) {
    let directory = directory(net);
    let job = Job::new(3).with(|settings| settings.trace = Some(directory.clone()));
    job.with_seeds(1).run(Net::named(net), traffic);
    let all: Vec<Value> = (0..3).flat_map(|rank| events(&directory, rank)).collect();
    let ends = |flow: &'static str| all.iter().filter(move |event| event[flow] == true);
    let sends: HashMap<_, _> = ends("flow_out").map(|e| (&e["bind_id"], e)).collect();
    let mut receives: Vec<_> = ends("flow_in").collect();
    receives.sort_by_key(|event| event["bind_id"].as_str());
    receives.dedup_by_key(|event| &event["bind_id"]);
    let counts = [sends.len(), receives.len(), ends("flow_in").count()];
    assert_eq!(counts, [3 * (LENGTHS.len() + 300); 3]);
    for receive in receives {
        let send = sends[&receive["bind_id"]];
        assert_eq!(send["args"], receive["args"]);
        assert_eq!(send["pid"], send["args"]["from"].as_u64().unwrap() + 1);
        assert_eq!(receive["pid"], send["args"]["to"].as_u64().unwrap() + 1);
        assert!(send["ts"].as_f64() < receive["ts"].as_f64());
    }
    let bars = |phase: &str| all.iter().filter(|event| event["ph"] == phase).count();
    assert_eq!(bars("b"), bars("e"));
}

#[test]
fn arrows_join_sends_to_receives_on_shared_memory() {
    assert_arrows("shm");
}

#[test]
fn arrows_join_sends_to_receives_on_a_network() {
    assert_arrows("sim");
}

#[test]
fn a_killed_rank_leaves_whole_json_with_its_last_wait() {
    let directory = directory("killed");
    let job = Job::new(2).with(|settings| settings.trace = Some(directory.clone()));
    let mut ranks = (job.spawn(Net::named("shm"), |worker| {
        let receive = worker
            .world()
            .irecv(vec![0u8], 1 - worker.world().rank(), 77);
        let receive = receive.unwrap();
        if worker.world().rank() == 0 {
            let file = directory.join("rank-0.json");
            poll_until(&worker, || {
                fs::read_to_string(&file).unwrap().contains("receiving")
            });
            announce("written");
        }
        receive.finish().unwrap_err();
    }))
    .unwrap();
    ranks.expect(0, "written");
    ranks.kill(0);
    ranks.finish(&[0]);
    assert_eq!(events(&directory, 0).last().unwrap()["args"]["tag"], 77);
    let last = events(&directory, 1).pop().unwrap();
    assert_eq!(last["args"]["outcome"], "failed");
}

#[test]
fn a_directory_that_cannot_be_written_is_an_error_naming_the_setting() {
    let file = directory("file");
    fs::write(&file, "").unwrap();
    let mut settings = Settings::default();
    settings.trace = Some(file.join("below"));
    let error = Worker::new(&mut Alone, settings).unwrap_err().to_string();
    assert!(error.contains("TAGLANE_TRACE") && error.contains("trace-file/below"));
}
