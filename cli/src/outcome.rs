//! How a subcommand ends.

use std::io::{self, Write};
use std::process::ExitCode;

/// What a subcommand returns. An error is printed, and the command exits with 1.
pub type Outcome = Result<ExitCode, Box<dyn std::error::Error>>;

/// Ends by printing `text`. A reader that leaves early, as `head` does, is no error.
pub fn print(text: &[u8]) -> Outcome {
    match io::stdout().write_all(text) {
        Err(error) if error.kind() != io::ErrorKind::BrokenPipe => Err(error.into()),
        _ => Ok(ExitCode::SUCCESS),
    }
}
