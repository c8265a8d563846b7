//! The `taglane` command.

mod bench;
mod check;
mod info;
mod manual;
mod mpirun;
mod outcome;
mod run;
mod trace;

use std::process::ExitCode;

use clap::{CommandFactory, Parser};
use taglane::raw::warn;

use outcome::Outcome;

/// Tagged point-to-point messaging over shared memory and RDMA.
#[derive(Debug, Parser)]
#[command(name = "taglane", version)]
enum Command {
    /// Start the ranks of a job on this host
    Run(run::Args),
    /// Time checked exchanges between ranks, in a job of its own or the one that launched it
    Bench(bench::Args),
    /// Show each transport, the limits, and every setting with its value
    Info(info::Args),
    /// Run the conformance checks on the transports of this host, or of the job that started it
    Check(check::Args),
    /// Run an MPI program over taglane, with Open MPI's mpirun
    Mpirun(mpirun::Args),
    /// Merge the timelines that TAGLANE_TRACE wrote into one file for Perfetto
    Trace(trace::Args),
    /// Print the script with which a shell completes these commands
    Completions(manual::Completions),
    /// Print the manual page, which `man -l -` shows
    Manual(manual::Manual),
}

fn main() -> ExitCode {
    let outcome = match Command::parse() {
        Command::Run(args) => run::main(&args),
        Command::Bench(args) => bench::main(&args),
        Command::Info(args) => info::main(&args),
        Command::Check(args) => check::main(&args),
        Command::Mpirun(args) => mpirun::main(&args),
        Command::Trace(args) => trace::main(&args),
        Command::Completions(args) => manual::completions(&args, Command::command()),
        Command::Manual(args) => manual::manual(&args, Command::command()),
    };
    outcome.unwrap_or_else(|error| {
        warn(error);
        ExitCode::FAILURE
    })
}
