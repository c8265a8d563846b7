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
