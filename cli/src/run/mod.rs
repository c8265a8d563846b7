//! `taglane run`: starts the ranks of a job on this host and sees them all end.
//!
//! ```text
//! launcher ─┬─ supervisor ─┬─ rank 0
//!           └─ cat         └─ rank 1 ── whatever a wrapper starts
//! ```
//!
//! The launcher only passes on signals and the exit code. The [supervisor] is a second `taglane`
//! process, there so that somebody is left to end the job when the launcher gets SIGKILL. All stay
//! in the caller's process group and inherit its output, so terminals, job control and debuggers
//! work as they do for a single program. A signal to that group reaches the ranks by itself, and
//! [group_signals] tells the launcher not to pass it on again.

mod bind;
mod group_signals;
mod job;
mod os;
mod supervisor;

use std::process::ExitCode;

pub use bind::keep_to_cores;
pub use job::Job;

/// The arguments of `taglane run`.
#[derive(Debug, clap::Args)]
pub struct Args {
    #[command(flatten)]
    job: Job,

    /// Be the supervisor for the launcher with this process id
    #[arg(long, hide = true)]
    supervise_for: Option<u32>,
}

pub fn main(args: &Args) -> crate::Outcome {
    // One complaint from here is better than the same one from every rank.
    taglane::Settings::from_vars(std::env::vars_os())?;
    let code = match args.supervise_for {
        Some(launcher) => supervisor::supervise(&args.job, launcher)?,
        None => args.job.run()?,
    };
    Ok(ExitCode::from(code))
}
