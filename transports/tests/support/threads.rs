//! Runs the conformance checks with a thread for each rank. Several test programs include it.
#![allow(dead_code)]

use std::fmt;
use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, Sender};
use std::thread;
use std::time::Duration;

use taglane_transports::conformance::{CHECKS, Check, Job, Verdict};
use taglane_transports::{Config, Driver, Result, Transport};

/// The verdicts of a run. It displays as one line a check.
#[derive(Clone, Debug)]
#[must_use]
pub struct Report {
    /// Each check's name and verdict, in order.
    pub verdicts: Vec<(&'static str, Verdict)>,
}

impl Report {
    /// Runs one rank's part of every check.
    pub fn of(job: &mut Job) -> Self {
        let verdicts = CHECKS
            .iter()
            .map(|check| (check.name, check.run(job)))
            .collect();
        Self { verdicts }
    }

    /// Whether some check passed and none failed.
    pub fn passed(&self) -> bool {
        let verdicts = || self.verdicts.iter().map(|(_, verdict)| verdict);
        verdicts().any(|verdict| *verdict == Verdict::Passed)
            && !verdicts().any(|verdict| matches!(verdict, Verdict::Failed(_)))
    }

    /// The verdict of the check with this name, if it ran.
    pub fn verdict(&self, name: &str) -> Option<&Verdict> {
        self.verdicts
            .iter()
            .find(|entry| entry.0 == name)
            .map(|entry| &entry.1)
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.verdicts
            .iter()
            .try_for_each(|(name, verdict)| writeln!(f, "{name:<20} {verdict}"))
    }
}

/// Runs every check on `ranks` threads, with driver options given by variable name.
pub fn run_on_threads(driver: &Driver, ranks: u32, options: &[(&str, &str)]) -> Report {
    let mut threads = Threads::new(ranks);
    threads.config.options = options
        .iter()
        .map(|&(name, value)| (name.into(), value.into()))
        .collect();
    let open = driver.open;
    threads.run(|_check| open)
}

/// A run on threads, for when [`run_on_threads`] does not offer enough choice.
#[derive(Debug)]
pub struct Threads {
    /// What every rank is opened with, apart from its number.
    pub config: Config,
    /// As [`Job::patience`]. A check that has not ended after five times this is abandoned.
    pub patience: Duration,
    /// The checks to run: at first, all of them.
    pub checks: Vec<&'static Check>,
}

impl Threads {
    /// The defaults for this many ranks.
    pub fn new(ranks: u32) -> Self {
        Self {
            config: Config::new(0, ranks),
            patience: Duration::from_secs(60),
            checks: CHECKS.iter().collect(),
        }
    }

    /// Runs the checks. `opener` is called once for each, and gives what opens its ranks.
    pub fn run<F>(&self, mut opener: impl FnMut(&Check) -> F) -> Report
    where
        F: Fn(&Config) -> Result<Box<dyn Transport>> + Send + Sync + 'static,
    {
        let run =
            |&check: &&'static Check| (check.name, self.run_one(check, Arc::new(opener(check))));
        Report {
            verdicts: self.checks.iter().map(run).collect(),
        }
    }

    fn run_one<F>(&self, check: &'static Check, open: Arc<F>) -> Verdict
    where
        F: Fn(&Config) -> Result<Box<dyn Transport>> + Send + Sync + 'static,
    {
        let (report, verdicts) = mpsc::channel();
        for (rank, mesh) in (0..).zip(Mesh::new(self.config.size as usize)) {
            let mut config = self.config.clone();
            config.rank = rank;
            let (open, report, patience) = (Arc::clone(&open), report.clone(), self.patience);
            // The threads are not scoped, so that one stuck inside a transport can be left behind.
            let spawned = thread::Builder::new()
                .name(format!("{} {rank}", check.name))
                .spawn(move || {
                    let mut open = |config: &Config| open(config);
                    let mut all_gather = |bytes: &[u8]| mesh.all_gather(bytes);
                    let mut job = Job::new(config, &mut open, &mut all_gather);
                    job.patience = patience;
                    let _ = report.send(check.run(&mut job));
                });
            if let Err(error) = spawned {
                return Verdict::Failed(format!("cannot start a thread: {error}"));
            }
        }
        drop(report);
        let mut verdict = Verdict::Skipped("there are no ranks".into());
        for _ in 0..self.config.size {
            match verdicts.recv_timeout(self.patience * 5) {
                Ok(_) if matches!(verdict, Verdict::Failed(_)) => {}
                Ok(next) => verdict = next,
                Err(_) => {
                    return Verdict::Failed("a rank is stuck in a call of the transport".into());
                }
            }
        }
        verdict
    }
}

/// One rank's channels to and from every rank.
#[derive(Default)]
struct Mesh {
    to: Vec<Sender<Vec<u8>>>,
    from: Vec<Receiver<Vec<u8>>>,
}

impl Mesh {
    fn new(ranks: usize) -> Vec<Self> {
        let mut meshes: Vec<_> = (0..ranks).map(|_| Self::default()).collect();
        for source in 0..ranks {
            for target in 0..ranks {
                let (sender, receiver) = mpsc::channel();
                meshes[source].to.push(sender);
                meshes[target].from.push(receiver);
            }
        }
        meshes
    }

    fn all_gather(&self, bytes: &[u8]) -> std::result::Result<Vec<Vec<u8>>, String> {
        // A rank that has ended shows below, when its bytes are missing.
        self.to.iter().for_each(|to| _ = to.send(bytes.to_vec()));
        self.from
            .iter()
            .map(|from| from.recv().map_err(|_| "a rank has ended".into()))
            .collect()
    }
}
