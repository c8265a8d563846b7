//! How a subcommand ends, and how it reports what went wrong.

use std::io::Write;
use std::process::ExitCode;

/// What a subcommand returns. An error is printed, and the command exits with 1.
pub type Outcome = Result<ExitCode, Box<dyn std::error::Error>>;

/// Prints a line on standard error in one write, so that the ranks' output cannot split it.
/// Unlike `eprintln!`, it does not panic when nobody is reading.
pub fn complain(message: impl std::fmt::Display) {
    let _ = std::io::stderr().write_all(format!("taglane: {message}\n").as_bytes());
}
