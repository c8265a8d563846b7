//! The conformance suite with a process for each rank.

use taglane_transports::Config;
use taglane_transports::conformance::{AllGather, Job, Verdict};

use crate::support::{Child, alone, fork, open_with};
use crate::threads::Report;

const SIZE: u32 = 3;

fn run(rank: u32, cma: &str, all_gather: &mut AllGather) -> Report {
    let mut config = Config::new(rank, SIZE);
    config.options.insert("TAGLANE_SHM_CMA".into(), cma.into());
    let report = Report::of(&mut Job::new(config, &mut open_with, all_gather));
    assert!(report.passed(), "{report}");
    report
}

fn run_job(cma: &str) -> Report {
    let start = |rank| {
        fork(|line| {
            let _passed = run(rank, cma, &mut |bytes| {
                line.send(bytes);
                Ok((0..SIZE).map(|_| line.receive()).collect())
            });
        })
    };
    let children: Vec<_> = (1..SIZE).map(start).collect();
    let report = run(0, cma, &mut |bytes| {
        let theirs = children.iter().map(|child| child.line.receive());
        let all: Vec<_> = [bytes.to_vec()].into_iter().chain(theirs).collect();
        for child in &children {
            all.iter().for_each(|bytes| child.line.send(bytes));
        }
        Ok(all)
    });
    children.into_iter().for_each(Child::succeed);
    report
}

#[test]
fn with_cma() {
    alone(|| {
        assert_eq!(
            run_job("on").verdict("registered-put"),
            Some(&Verdict::Passed)
        )
    });
}

#[test]
fn without_cma() {
    alone(|| {
        let verdict = run_job("off")
            .verdict("registered-get")
            .unwrap()
            .to_string();
        assert_eq!(verdict, "skipped: get was denied: TAGLANE_SHM_CMA is off");
    });
}
