//! A job's description, and the launcher that starts its supervisor.

use std::ffi::OsString;
use std::io;
use std::process::Command;
use std::time::Duration;

use taglane::raw::warn;
use taglane_tag::Rank;

use super::group_signals::GroupSignals;
use super::os::{self, Signals};

/// A job to start. Other subcommands launch their ranks by filling one in.
#[derive(Clone, Debug, clap::Args)]
pub struct Job {
    /// How many ranks to start
    #[arg(short = 'n', long, value_name = "N")]
    #[arg(value_parser = clap::value_parser!(u32).range(1..=i64::from(Rank::MAX.get()) + 1))]
    pub ranks: u32,

    /// Pin each rank to one of the allowed CPUs, using every core before any is shared
    #[arg(long)]
    pub bind: bool,

    /// Leave the other ranks running when one fails
    #[arg(long)]
    pub keep_going: bool,

    /// The program and its arguments. Each rank gets TAGLANE_RANK and TAGLANE_SIZE, and rank 0
    /// gets standard input
    #[arg(required = true, trailing_var_arg = true)]
    #[arg(value_hint = clap::ValueHint::CommandWithArguments)]
    pub program: Vec<OsString>,
}

impl Job {
    /// Runs the job to its end. Returns 0, or the exit code of the rank that failed first.
    pub fn run(&self) -> io::Result<u8> {
        launch(self.command()?)
    }

    /// The command that runs the job, as a child of this process. The ranks inherit the
    /// environment and output that it is given, and do not outlive this process.
    pub fn command(&self) -> io::Result<Command> {
        let mut command = Command::new(std::env::current_exe()?);
        command
            .args(["run", "-n", &self.ranks.to_string()])
            .args(["--supervise-for", &std::process::id().to_string()])
            .args(self.bind.then_some("--bind"))
            .args(self.keep_going.then_some("--keep-going"))
            .arg("--")
            .args(&self.program);
        Ok(command)
    }
}

/// Runs a [`Job::command`], passing signals on to it, and returns its exit code.
fn launch(mut command: Command) -> io::Result<u8> {
    /// In a caller with other threads, one of them may swallow SIGCHLD.
    const RECHECK: Duration = Duration::from_millis(250);
    /// `timeout` signals its child and then the whole group. Within this time the two count as one.
    const MERGE: Duration = Duration::from_millis(20);

    // The supervisor inherits the blocked signals, so none is lost while it starts.
    let signals = Signals::block();
    os::adopt_orphans()?;
    // A shell that was replaced by this program may have left it children.
    let inherited: Vec<u32> = os::children().collect();
    let mut group_signals = GroupSignals::start();
    let mut supervisor = command
        .spawn()
        .map_err(|error| io::Error::new(error.kind(), format!("cannot start the job: {error}")))?;
    loop {
        if let Some(status) = supervisor.try_wait()? {
            if status.code().is_none() {
                warn(format_args!("the supervisor {}", os::describe(status)));
                drop(group_signals);
                os::kill_children(&inherited);
            }
            return Ok(os::exit_code(status));
        }
        if let Some(mut relay) = signals.next_to_forward(RECHECK) {
            std::thread::sleep(MERGE);
            signals.take(relay.signal);
            relay.group_has_it |= group_signals.take(relay.signal);
            relay.send(supervisor.id());
        }
    }
}
