//! The `taglane` command.

mod bench;
mod check;
mod info;
mod mpirun;
mod run;
mod trace;

use std::io::Write;
use std::process::ExitCode;

use clap::Parser;

/// What a subcommand returns. An error is printed, and the command exits with 1.
type Outcome = Result<ExitCode, Box<dyn std::error::Error>>;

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
}

fn main() -> ExitCode {
    let outcome = match Command::parse() {
        Command::Run(args) => run::main(&args),
        Command::Bench(args) => bench::main(&args),
        Command::Info(args) => info::main(&args),
        Command::Check(args) => check::main(&args),
        Command::Mpirun(args) => mpirun::main(&args),
        Command::Trace(args) => trace::main(&args),
    };
    outcome.unwrap_or_else(|error| {
        complain(error);
        ExitCode::FAILURE
    })
}

/// Prints a line on standard error in one write, so that the ranks' output cannot split it.
/// Unlike `eprintln!`, it does not panic when nobody is reading.
fn complain(message: impl std::fmt::Display) {
    let _ = std::io::stderr().write_all(format!("taglane: {message}\n").as_bytes());
}
