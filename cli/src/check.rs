//! `taglane check`: runs the conformance checks on the transports of a real machine.
//!
//! Under a launcher, this process is one of the [ranks]. Alone, it starts a job of such ranks for
//! each transport, so that a library that crashes spoils only its own result.

mod directory;
mod launcher;
mod ranks;
mod report;

use std::io::{self, BufRead, BufReader};
use std::path::PathBuf;
use std::process::{ExitCode, Stdio};
use std::time::Duration;

use clap::builder::PossibleValuesParser;
use taglane::Settings;
use taglane::raw::warn;
use taglane_transports::{DRIVERS, Driver};

use crate::run::Job;
use directory::Directory;
use ranks::Plan;
use report::{Report, Style};

/// The arguments of `taglane check`.
#[derive(Debug, clap::Args)]
pub struct Args {
    /// Print one JSON object
    #[arg(long)]
    json: bool,

    /// Under a launcher with neither PMIx nor PMI-1: a shared directory, where the ranks find each other
    #[arg(long)]
    dir: Option<PathBuf>,

    /// How many ranks to start (2), or how many there are under a launcher that does not say
    #[arg(short = 'n', long, value_name = "N")]
    #[arg(value_parser = clap::value_parser!(u32).range(2..=i64::from(launcher::MAX_RANKS)))]
    ranks: Option<u32>,

    /// How long a check waits for the transport. Ranks wait five times as long for each other
    #[arg(long, value_name = "SECONDS", default_value_t = 20)]
    #[arg(value_parser = clap::value_parser!(u32).range(1..))]
    timeout: u32,

    /// Report to the `taglane check` that started this job
    #[arg(long, hide = true)]
    relay: bool,

    /// The transports, each of which must be usable. Without any: those in TAGLANE_TRANSPORTS, or
    /// else all that are usable
    #[arg(value_name = "TRANSPORT")]
    #[arg(value_parser = PossibleValuesParser::new(DRIVERS.iter().map(|driver| driver.name)))]
    transports: Vec<String>,
}

pub fn main(args: &Args) -> crate::Outcome {
    let settings = match args.relay {
        // The parent has given the warnings.
        true => Settings::from_vars(std::env::vars_os())?.0,
        // Once connected, a rank that fails ends the job, whose other ranks would wait for it.
        false => Settings::from_env().inspect_err(|_| drop(taglane::bootstrap::from_env(None)))?,
    };
    let names = Some(&args.transports).filter(|names| !names.is_empty());
    let names = names.or(settings.transports.as_ref());
    let wanted = |driver: &&Driver| names.is_none_or(|all| all.iter().any(|n| n == driver.name));
    let style = match (args.relay, args.json) {
        (true, _) => Style::Relay,
        (_, true) => Style::Json,
        _ => Style::Text,
    };
    let mut report = Report::new(style, names.is_some())?;
    let plan = Plan {
        drivers: DRIVERS.iter().filter(wanted).collect(),
        patience: Duration::from_secs(args.timeout.into()),
        settings,
    };

    if let Some(dir) = &args.dir {
        let (rank, size) = launcher::place(args.ranks)?;
        let mut directory = Directory::join(dir, rank, size, plan.patience * 5)?;
        ranks::take_part(&plan, &mut directory, &mut report)?;
        directory.leave()?;
    } else if let Some(mut job) = launcher::join(&plan.settings)? {
        launcher::agree(job.size(), args.ranks)?;
        ranks::take_part(&plan, &mut *job, &mut report)?;
    } else {
        launcher::ensure_alone()?;
        for driver in &plan.drivers {
            start_job(args, driver, &mut report)?;
        }
        report.finish();
    }
    Ok(ExitCode::from(u8::from(!report.passed() && !args.relay)))
}

/// Checks one transport between new ranks on this host.
fn start_job(args: &Args, driver: &Driver, report: &mut Report) -> io::Result<()> {
    let timeout = args.timeout.to_string();
    let words = ["check", "--relay", "--timeout", &timeout, driver.name];
    let mut program = vec![std::env::current_exe()?.into()];
    program.extend(words.map(Into::into));
    let job = Job {
        ranks: args.ranks.unwrap_or(2),
        bind: false,
        keep_going: false,
        program,
    };
    let mut job = job.command()?.stdout(Stdio::piped()).spawn()?;
    let lines = BufReader::new(job.stdout.take().expect("it is piped")).lines();
    for line in lines.map_while(Result::ok) {
        match serde_json::from_str(&line) {
            Ok(event) => report.record(event),
            Err(_) => warn(format_args!("{}: {line}", driver.name)),
        }
    }
    let status = job.wait()?;
    if !status.success() {
        report.broken(driver.name, &format!("its ranks ended early ({status})"));
    }
    Ok(())
}
