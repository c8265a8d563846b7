//! Random traffic, cancels and deaths against the model.

use std::panic::catch_unwind;

use crate::support::*;

#[test]
fn every_message_is_delivered_once_and_in_order_or_its_failure_is_reported() {
    let all = seeds(300);
    for first in all.clone().step_by(1000) {
        isolated(|| {
            for seed in first..all.end.min(first + 1000) {
                let passed = catch_unwind(|| simulate(seed)).is_ok();
                assert!(passed, "TAGLANE_TEST_SEEDS={seed}..{} shows it", seed + 1);
            }
        });
    }
}

fn freeze(on_shm: bool) {
    isolated(|| {
        for seed in seeds(60) {
            let passed = catch_unwind(|| simulate_frozen(seed, on_shm)).is_ok();
            assert!(passed, "TAGLANE_TEST_SEEDS={seed}..{} shows it", seed + 1);
        }
    });
}

#[test]
fn what_a_frozen_rank_has_started_arrives_on_shared_memory() {
    freeze(true);
}

#[test]
fn what_a_frozen_rank_has_started_arrives_on_a_fabric() {
    freeze(false);
}
