//! The shared memory of a rank follows its busy peers, not the size of its job.

use std::collections::HashMap;
use std::os::unix::fs::MetadataExt;

use taglane::wait_all;

use crate::support::*;

/// The bytes that back the shared files of all ranks, which are threads of this process.
fn shared_bytes() -> u64 {
    let descriptors = std::fs::read_dir("/proc/self/fd").unwrap().flatten();
    let is_ours = |path: &std::path::PathBuf| {
        std::fs::read_link(path).is_ok_and(|link| link.to_string_lossy().contains("memfd:taglane"))
    };
    let files = descriptors
        .map(|entry| entry.path())
        .filter(is_ours)
        .flat_map(std::fs::metadata);
    let files: HashMap<_, _> = files
        .map(|file| (file.ino(), 512 * file.blocks()))
        .collect();
    files.values().sum()
}

fn page() -> u64 {
    taglane_sys::memory::page_size() as u64
}

fn all_to_all(worker: &Worker, stamp: u64, len: usize) {
    let world = worker.world();
    let others = || (0..world.size()).filter(|&peer| peer != world.rank());
    let sends: Vec<_> = others().map(|to| isend(world, stamp, len, to, 1)).collect();
    others().for_each(|from| _ = expect(world, stamp, len, from, 1));
    wait_all(&sends).unwrap();
    meet_polling(worker);
}

fn memory_is_a_page_for_a_quiet_pair_and_one_budget_for_a_rank(worker: &Worker) {
    let ranks = u64::from(worker.world().size());
    (0..2).for_each(|stamp| all_to_all(worker, stamp, 1024));
    let quiet = ranks * ranks * page();
    assert!(shared_bytes() <= quiet, "{}", shared_bytes());
    meet_polling(worker);
    (0..6).for_each(|stamp| all_to_all(worker, stamp, 100_000));
    while worker.progress() {}
    meet();
    assert!(
        shared_bytes() <= quiet + ranks * (5 << 20),
        "{}",
        shared_bytes()
    );
    meet();
}

on_transports!([shm] Job::new(20) => memory_is_a_page_for_a_quiet_pair_and_one_budget_for_a_rank);

fn a_busy_pair_gets_a_ring_and_gives_it_back(worker: &Worker) {
    let (world, rank, peer) = pair(worker);
    for round in 0..2 {
        for stamp in (0..3000).map(|number| 3000 * round + number) {
            match rank {
                0 => world.send(&pattern(stamp, 4000), peer, 1).unwrap(),
                _ => _ = expect(world, stamp, 4000, peer, 1),
            }
        }
        meet();
        assert!(shared_bytes() >= 256 << 10);
        meet();
        poll_until(worker, || shared_bytes() <= 4 * page());
        meet_polling(worker);
    }
}

/// Each send is written at once, and completes only when the receiver has come near.
fn a_sender_that_waits_for_each_send_cannot_run_ahead(worker: &Worker) {
    let (world, rank, peer) = pair(worker);
    let mut sent = [0u64];
    if rank == 0 {
        let stuck = loop {
            let send = isend(world, sent[0], 1000, peer, 1);
            sent[0] += 1;
            if send.wait_timeout(10 * BRIEF).is_err() {
                break send;
            }
        };
        assert!(shared_bytes() < 4 << 20);
        meet();
        stuck.wait().unwrap();
        return world.send(&sent, peer, 2).unwrap();
    }
    meet();
    world.recv(&mut sent, peer, 2).unwrap();
    (0..sent[0]).for_each(|stamp| _ = expect(world, stamp, 1000, peer, 1));
}

fn a_burst_outlives_its_sender(worker: Worker) {
    let (world, rank, peer) = pair(&worker);
    if rank == 0 {
        (0..5000).for_each(|stamp| isend(world, stamp, 100, peer, 1).detach());
        return worker.close().unwrap();
    }
    std::thread::sleep(100 * BRIEF);
    (0..5000).for_each(|stamp| _ = expect(world, stamp, 100, peer, 1));
}

on_transports!([shm] Job::new(2) =>
    a_busy_pair_gets_a_ring_and_gives_it_back,
    a_sender_that_waits_for_each_send_cannot_run_ahead,
);

#[test]
fn a_burst_in_a_chain_of_rings_outlives_its_sender() {
    if let Some(job) = Job::new(2).spawn(Net::named("shm"), a_burst_outlives_its_sender) {
        job.finish(&[]);
    }
}
