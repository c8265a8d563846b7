//! One rank's part in the checks. Every rank learns the same results, and rank 0 prints them.

use std::collections::BTreeSet;
use std::sync::mpsc::{self, RecvTimeoutError, Sender};
use std::time::Duration;
use std::{fs, io, thread};

use taglane::Settings;
use taglane::bootstrap::Bootstrap;
use taglane::raw::warn;
use taglane_transports::conformance::{CHECKS, Job, Verdict};
use taglane_transports::{Config, Driver};

use super::report::Report;

/// What to check, and how.
pub struct Plan {
    pub drivers: Vec<&'static Driver>,
    pub settings: Settings,
    pub patience: Duration,
}

struct Rank<'a> {
    plan: &'a Plan,
    bootstrap: &'a mut dyn Bootstrap,
    /// Why the ranks can no longer meet.
    broken: Option<String>,
    heartbeat: Sender<()>,
}

pub fn take_part(
    plan: &Plan,
    bootstrap: &mut dyn Bootstrap,
    report: &mut Report,
) -> io::Result<()> {
    if bootstrap.rank() != 0 {
        report.silence();
    }
    let mut rank = Rank {
        plan,
        heartbeat: watchdog(bootstrap.rank(), plan.patience * 10)?,
        bootstrap,
        broken: None,
    };
    let hosts = rank.introduce().map_err(io::Error::other)?;
    for driver in &plan.drivers {
        rank.check(driver, &hosts, report);
        if let Some(why) = &rank.broken {
            report.broken(driver.name, why);
            break;
        }
    }
    report.finish();
    // A launcher ends the job when any rank fails, so none leaves before the report is out.
    rank.gather(&[]).map(drop).map_err(io::Error::other)
}

/// Ends the process if no heartbeat comes in time, since a call into a library cannot be interrupted.
#[allow(unsafe_code)]
fn watchdog(rank: u32, limit: Duration) -> io::Result<Sender<()>> {
    let (heartbeat, heartbeats) = mpsc::channel();
    thread::Builder::new().spawn(move || {
        let end = std::iter::repeat_with(|| heartbeats.recv_timeout(limit)).find_map(Result::err);
        if end == Some(RecvTimeoutError::Timeout) {
            warn(format_args!("rank {rank} has been stuck for {limit:?}"));
            // SAFETY: it has no precondition. `exit` would run the stuck library's handlers, which
            // may wait for the same lock.
            unsafe { libc::_exit(1) };
        }
    })?;
    Ok(heartbeat)
}

impl Rank<'_> {
    fn gather(&mut self, mine: &[u8]) -> Result<Vec<Vec<u8>>, String> {
        if let Some(why) = &self.broken {
            return Err(why.clone());
        }
        let _ = self.heartbeat.send(());
        let all = self.bootstrap.all_gather(mine);
        let _ = self.heartbeat.send(());
        all.map_err(|error| self.broken.insert(error.to_string()).clone())
    }

    fn gather_text(&mut self, mine: &str) -> Result<Vec<String>, String> {
        let text = |bytes: &Vec<u8>| String::from_utf8_lossy(bytes).into_owned();
        Ok(self.gather(mine.as_bytes())?.iter().map(text).collect())
    }

    /// Makes sure that all ranks will meet equally often, and gives the names of their hosts.
    fn introduce(&mut self) -> Result<BTreeSet<String>, String> {
        let names: Vec<_> = self.plan.drivers.iter().map(|driver| driver.name).collect();
        let (version, size) = (env!("CARGO_PKG_VERSION"), self.bootstrap.size());
        let mine = format!("{} on {size} ranks with taglane {version}", names.join(","));
        let all = self.gather_text(&mine)?;
        if let Some(rank) = all.iter().position(|theirs| *theirs != all[0]) {
            let (first, theirs) = (&all[0], &all[rank]);
            return Err(format!(
                "rank 0 checks {first}, but rank {rank} checks {theirs}"
            ));
        }
        let host = fs::read_to_string("/proc/sys/kernel/hostname").unwrap_or_default();
        Ok(self.gather_text(host.trim())?.into_iter().collect())
    }

    fn config(&self) -> Config {
        (self.plan.settings).transport_config(self.bootstrap.rank(), self.bootstrap.size())
    }

    /// Gives this rank's value if every rank has one, and otherwise the lowest rank's error.
    fn agree<T>(&mut self, mine: Result<T, String>) -> Result<T, String> {
        let all = self.gather_text(mine.as_ref().err().map_or("", String::as_str))?;
        match all.iter().position(|why| !why.is_empty()) {
            Some(0) if all.iter().all(|why| *why == all[0]) => Err(all[0].clone()),
            Some(rank) => Err(format!("on rank {rank}, {}", all[rank])),
            None => mine,
        }
    }

    /// The libraries and devices in use, if the transport joins every pair of ranks.
    fn survey(&mut self, driver: &Driver) -> Result<BTreeSet<String>, String> {
        let config = self.config();
        let mut transport = self.agree((driver.open)(&config).map_err(|e| e.to_string()))?;
        let addresses = self.gather(&transport.address())?;
        let mut peers = (0..).zip(&addresses).filter(|peer| peer.0 != config.rank);
        let reached = peers.try_for_each(|(peer, address)| {
            let reached = transport.reach(peer, address);
            reached.map_err(|why| format!("rank {peer} is out of reach: {why}"))
        });
        self.agree(reached)?;
        let descriptions = self.gather_text(&transport.describe())?;
        Ok(descriptions.into_iter().collect())
    }

    fn check(&mut self, driver: &Driver, hosts: &BTreeSet<String>, report: &mut Report) {
        match self.survey(driver) {
            Ok(devices) => report.usable(driver.name, self.bootstrap.size(), hosts, &devices),
            Err(_) if self.broken.is_some() => return,
            Err(why) => return report.unusable(driver.name, &why),
        }
        let mut is_sound = true;
        for check in CHECKS {
            let verdict = self.as_job(driver, |job| check.run(job));
            is_sound &= !matches!(verdict, Verdict::Failed(_));
            report.verdict(check.name, &verdict);
            if self.broken.is_some() {
                return;
            }
        }
        match is_sound.then(|| self.as_job(driver, |job| job.measure())) {
            Some(Ok(speed)) => report.speed(driver.name, &speed),
            Some(Err(why)) if self.broken.is_none() => {
                report.broken(driver.name, &format!("timing it {why}"));
            }
            _ => {}
        }
    }

    fn as_job<T>(&mut self, driver: &Driver, work: impl FnOnce(&mut Job) -> T) -> T {
        let (config, patience, mut open) = (self.config(), self.plan.patience, driver.open);
        let mut gather = |mine: &[u8]| self.gather(mine);
        let mut job = Job::new(config, &mut open, &mut gather);
        job.patience = patience;
        work(&mut job)
    }
}
