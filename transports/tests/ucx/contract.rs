//! The conformance suite, on each route.

use taglane_transports::conformance::Verdict;
use taglane_transports::driver;

use crate::harness::*;
use crate::threads::run_on_threads;

/// Nothing fails, and only these checks and those for mapped transports are skipped. `rdma` sees to
/// those of atomics.
fn conform(environment: Env, skipped: &[&str]) {
    isolated(&[environment], || {
        let options = config(0, 1).options;
        let options: Vec<_> = options
            .iter()
            .map(|(name, value)| (&**name, &**value))
            .collect();
        let report = run_on_threads(driver("ucx").unwrap(), 3, &options);
        assert!(report.passed(), "{report}");
        for (name, verdict) in &report.verdicts {
            let excused = ["inboxes", "late-connect", "largest-transfer"].contains(name)
                || name.starts_with("atomics")
                || skipped.contains(name);
            assert!(excused || *verdict == Verdict::Passed, "{report}");
        }
        println!("{report}");
    });
}

#[test]
fn messages_on_tcp() {
    conform(TCP, &[]);
}

#[test]
fn puts_on_tcp() {
    conform(TCP_PUT, &[]);
}

#[test]
fn puts_as_on_an_rdma_device() {
    conform(AS_RDMA, &[]);
}

#[test]
fn mapped_memory_on_sm() {
    conform(SM, &[]);
}

#[test]
fn messages_on_sm() {
    conform(SM_MESSAGE, &[]);
}

#[test]
fn puts_on_sm() {
    conform(SM_PUT, &["wake-up"]);
}
