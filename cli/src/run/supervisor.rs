//! The parent of the ranks. It adopts their orphans too, and returns only when it has no child.

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::os::unix::process::{ExitStatusExt, parent_id};
use std::process::{Command, ExitStatus, Stdio};
use std::time::{Duration, Instant};

use rustix::process::Signal;
use taglane::bootstrap::Hub;
use taglane::raw::warn;

use super::os::{self, Signals};
use super::{Job, bind};

/// How long the others get to end by themselves, once a rank has failed or all have exited: enough
/// to print an error of their own, or for a `tee` to write its last lines.
const CRASH_GRACE: Duration = Duration::from_millis(250);
/// How long a process gets between SIGTERM and SIGKILL.
const GRACE: Duration = Duration::from_secs(2);
/// How often to look for newly adopted orphans while the job ends. No signal announces them.
const SWEEP: Duration = Duration::from_millis(20);

struct Supervisor<'a> {
    job: &'a Job,
    hub: Hub,
    /// The ranks still running, by process id.
    ranks: BTreeMap<u32, u32>,
    /// The children that have been sent SIGTERM or SIGKILL to end the job.
    told: BTreeSet<u32>,
    /// When the remaining children get SIGTERM, once the job is ending.
    terminate_at: Option<Instant>,
    code: u8,
}

/// Runs `job` for the launcher, which is this process's parent, and returns its exit code.
pub(super) fn supervise(job: &Job, launcher: u32) -> io::Result<u8> {
    let signals = Signals::block();
    os::adopt_orphans()?;
    os::watch_parent()?;
    let cpus = if job.bind { bind::cpus()? } else { Vec::new() };
    let mut supervisor = Supervisor {
        job,
        hub: Hub::new(job.ranks),
        ranks: BTreeMap::new(),
        told: BTreeSet::new(),
        terminate_at: None,
        code: 0,
    };
    supervisor.start(&cpus, &signals);
    while supervisor.reap() {
        let abandoned = parent_id() != launcher;
        let ending = abandoned || supervisor.terminate_at.is_some();
        if ending {
            supervisor.sweep(abandoned);
        }
        let patience = if ending { SWEEP } else { Duration::MAX };
        if let Some(relay) = signals.next_relay(patience) {
            for &pid in supervisor.ranks.keys() {
                if !(relay.group_has_it && os::is_in_group(pid)) {
                    os::kill(pid, relay.signal);
                }
            }
        }
    }
    Ok(supervisor.code)
}

impl Supervisor<'_> {
    fn start(&mut self, cpus: &[usize], signals: &Signals) {
        let program = &self.job.program[0];
        let mut cpus = cpus.iter().copied().cycle();
        // What the process group has got so far, which a rank that starts later would miss.
        let mut missed = Vec::new();
        for rank in 0..self.job.ranks {
            missed.extend(signals.take_pending());
            let mut command = Command::new(program);
            command.args(&self.job.program[1..]);
            if rank != 0 {
                command.stdin(Stdio::null());
            }
            os::prepare_rank(&mut command, cpus.next());
            match self.hub.spawn(command) {
                Ok(child) => {
                    missed
                        .iter()
                        .for_each(|&signal| os::kill(child.id(), signal));
                    self.ranks.insert(child.id(), rank)
                }
                Err(error) => {
                    warn(format_args!(
                        "cannot start {program:?} as rank {rank}: {error}"
                    ));
                    // The codes that a shell gives.
                    let missing = error.kind() == io::ErrorKind::NotFound;
                    self.code = if missing { 127 } else { 126 };
                    self.terminate_at = Some(Instant::now());
                    return;
                }
            };
        }
    }

    /// Collects the children that have exited. Returns whether any is left.
    fn reap(&mut self) -> bool {
        loop {
            match os::reap() {
                Ok(Some((pid, status))) => self.handle_exit(pid, status),
                Ok(None) => return true,
                Err(_) => return false,
            }
        }
    }

    fn handle_exit(&mut self, pid: u32, status: ExitStatus) {
        let told = self.told.remove(&pid);
        let Some(rank) = self.ranks.remove(&pid) else {
            return;
        };
        self.hub.exited(rank);
        let failed = !status.success() && !told;
        if failed {
            warn(format_args!("rank {rank} {}", os::describe(status)));
            // A crashed rank can take longer to exit than a peer takes to notice and give up, so
            // a death by signal is taken for the cause even if it is seen second.
            if self.code == 0 || (self.code < 128 && status.signal().is_some()) {
                self.code = os::exit_code(status);
            }
        }
        if self.ranks.is_empty() || (failed && !self.job.keep_going) {
            self.terminate_at
                .get_or_insert(Instant::now() + CRASH_GRACE);
        }
    }

    /// Signals the children whose time is up. Only children are ever signalled, since their ids
    /// cannot be reused before they are reaped; deeper descendants become children in turn.
    fn sweep(&mut self, abandoned: bool) {
        let now = Instant::now();
        let overdue = self
            .terminate_at
            .and_then(|at| now.checked_duration_since(at));
        let kill = abandoned || overdue.is_some_and(|overdue| overdue >= GRACE);
        if !kill && overdue.is_none() {
            return;
        }
        let untold = self.ranks.keys().filter(|pid| !self.told.contains(pid));
        match untold.count() {
            0 => {}
            1 => warn("ending the rank that is still running"),
            count => warn(format_args!(
                "ending the {count} ranks that are still running"
            )),
        }
        for pid in os::children().chain(self.ranks.keys().copied()) {
            if self.told.insert(pid) || kill {
                os::kill(pid, if kill { Signal::KILL } else { Signal::TERM });
            }
        }
    }
}
