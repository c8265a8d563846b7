//! The conformance suite on the transports that need no device.

#[path = "support/threads.rs"]
mod threads;

use taglane_transports::conformance::Verdict;
use taglane_transports::sim::Fabric;
use taglane_transports::{LOOPBACK, driver};
use threads::{Report, Threads, run_on_threads};

/// Nothing failed, and exactly these checks were skipped.
fn expect(report: &Report, skipped: &[&str]) {
    println!("{report}");
    assert!(report.passed(), "{report}");
    let verdicts = report.verdicts.iter();
    let found = verdicts.filter(|(_, verdict)| matches!(verdict, Verdict::Skipped(_)));
    assert_eq!(found.map(|entry| entry.0).collect::<Vec<_>>(), skipped);
}

#[test]
fn loopback() {
    let skipped = [
        "greetings",
        "largest-transfer",
        "signal-unattended",
        "signal-started",
        "atomics",
        "atomics-registered",
        "atomics-contended",
        "silent-peer",
        "peer-left",
        "late-connect",
    ];
    expect(&run_on_threads(LOOPBACK, 1, &[]), &skipped);
}

#[test]
fn shm_between_threads() {
    expect(
        &run_on_threads(driver("shm").unwrap(), 3, &[]),
        &[
            "greetings",
            "largest-transfer",
            "atomics",
            "atomics-registered",
            "atomics-contended",
        ],
    );
}

#[test]
fn shm_between_threads_without_cma() {
    let report = run_on_threads(driver("shm").unwrap(), 2, &[("TAGLANE_SHM_CMA", "off")]);
    let skipped = [
        "greetings",
        "largest-transfer",
        "registered-put",
        "registered-get",
        "read-only",
        "overlap",
        "address-reuse",
        "atomics",
        "atomics-registered",
        "atomics-contended",
    ];
    expect(&report, &skipped);
}

#[test]
fn sim_over_seeds() {
    let seeds = std::env::var("SIM_SEEDS").map_or(8, |count| count.parse().unwrap());
    let mut passed = std::collections::BTreeSet::new();
    for seed in 0..seeds {
        let size = 2 + seed as u32 % 2;
        let mut threads = Threads::new(size);
        // It only waits, and the fabric has no clock.
        threads
            .checks
            .retain(|check| seed == 0 || check.name != "silent-peer");
        let mut fabrics = Vec::new();
        let report = threads.run(|check| {
            let fabric = Fabric::new(seed, size);
            if check.name == "signal-started" {
                fabric.tune(|settings| settings.capabilities.unattended_limit = usize::MAX);
            }
            fabrics.push((check.name, fabric.clone()));
            move |config| fabric.open(config)
        });
        assert!(report.passed(), "{:?}\n{report}", fabrics[0].1);
        for (name, fabric) in fabrics {
            let counts = fabric.counts();
            let left = (
                counts.violations,
                counts.allocated,
                counts.registered,
                counts.in_flight,
            );
            assert_eq!(left, (0, 0, 0, 0), "{name} on {fabric:?}");
        }
        let verdicts = report.verdicts.into_iter();
        passed.extend(
            verdicts
                .filter(|entry| entry.1 == Verdict::Passed)
                .map(|entry| entry.0),
        );
    }
    let names = Threads::new(2).checks.into_iter().map(|check| check.name);
    let never: Vec<_> = names.filter(|name| !passed.contains(name)).collect();
    assert_eq!(never, ["inboxes", "late-connect"]);
}
