//! How a subcommand ends.

use std::process::ExitCode;

/// What a subcommand returns. An error is printed, and the command exits with 1.
pub type Outcome = Result<ExitCode, Box<dyn std::error::Error>>;
