//! Ending a worker whose transport cannot yet say that the last write to its memory has landed.
#![allow(unsafe_code)]

use std::time::Duration;

use taglane::{Settings, Storage, raw};
use taglane_tests::{isolated, sim_engine};
use taglane_transports::sim::Fabric;

use crate::system::heap_use;

const LEN: usize = 32 << 20;

/// Ends a worker that has shown `storage` to a peer, and says how many closes were not needed.
fn end_worker(storage: Storage<u8>, unfinished_closes: usize) -> usize {
    let fabric = Fabric::new(1, 2);
    fabric.tune(|fabric| fabric.unfinished_closes = unfinished_closes);
    let mut settings = Settings::default();
    settings.linger = Duration::from_millis(1);
    let [worker, _peer] = [0, 1].map(|rank| sim_engine(&fabric, settings.clone(), rank, 2));
    let worker = raw::worker(worker).unwrap();
    let lane = worker.world().lane::<u8>(1, LEN / 2).from(1);
    drop(lane.receive_storage(storage).open().unwrap());
    drop(worker);
    let mut left = 0;
    fabric.tune(|fabric| left = std::mem::take(&mut fabric.unfinished_closes));
    left
}

#[test]
fn owned_memory_is_leaked_only_while_it_is_in_use() {
    isolated(|| {
        for closes in [0, 3] {
            let heap = heap_use(|| _ = end_worker(vec![0; LEN].into(), closes));
            assert_eq!(heap.bytes >= LEN as isize, closes > 0, "{heap:?}");
        }
    });
}

#[test]
fn lent_memory_is_waited_for() {
    isolated(|| {
        let mut memory = vec![0u8; LEN];
        // SAFETY: the vector outlives the worker, and nothing else touches it.
        let storage = unsafe { Storage::from_raw_parts(memory.as_mut_ptr(), LEN) };
        assert_eq!(end_worker(storage, 5), 0);
    });
}
