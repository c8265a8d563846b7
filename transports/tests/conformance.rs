//! The conformance suite on the transports that need no device.

use taglane_transports::conformance::{Report, Verdict, run_on_threads};
use taglane_transports::{LOOPBACK, driver};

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
        &["greetings", "largest-transfer"],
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
    ];
    expect(&report, &skipped);
}
