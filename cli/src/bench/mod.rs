//! `taglane bench`: times checked exchanges through the public API.
//!
//! Outside a job it starts ranks of its own, which print one row a case, and shows those rows.
//! Inside a job each case runs on the first ranks, while the others stay connected and idle.

mod case;
mod collectives;
mod executor;
mod halos;
mod memory;
mod messages;
mod stage;
mod table;
mod tasks;
#[cfg(feature = "tokio")]
mod unix;
mod windows;

use std::io::{BufRead, BufReader};
use std::process::{ExitCode, Stdio};

use taglane::{Communicator, Worker};

use crate::run::Job;
use case::Case;
use stage::{Result, Stage};
use table::Table;

/// The arguments of `taglane bench`.
#[derive(Debug, clap::Args)]
pub struct Args {
    /// Print one JSON object, from case name to nanoseconds
    #[arg(long)]
    json: bool,

    /// Print bare rows, for the process that started the ranks
    #[arg(long, hide = true)]
    rows: bool,

    /// Run only the cases whose names start with one of these
    #[arg(value_name = "CASE-PREFIX")]
    prefixes: Vec<String>,
}

fn cases() -> impl Iterator<Item = &'static Case> {
    [
        messages::CASES,
        memory::CASES,
        halos::CASES,
        windows::CASES,
        collectives::CASES,
        tasks::CASES,
        #[cfg(feature = "tokio")]
        unix::CASES,
    ]
    .into_iter()
    .flatten()
}

fn select(prefixes: &[String]) -> Result<Vec<&'static Case>> {
    let names = || cases().map(|case| case.name);
    if let Some(prefix) = prefixes
        .iter()
        .find(|p| !names().any(|name| name.starts_with(*p)))
    {
        let all = names().collect::<Vec<_>>().join(", ");
        return Err(format!("no case starts with \"{prefix}\"; the cases are {all}").into());
    }
    let chosen = |case: &&Case| prefixes.iter().any(|prefix| case.name.starts_with(prefix));
    Ok(cases()
        .filter(|case| prefixes.is_empty() || chosen(case))
        .collect())
}

pub fn main(args: &Args) -> crate::Outcome {
    let cases = select(&args.prefixes)?;
    match taglane::bootstrap::from_env(None)? {
        Some(mut job) => {
            let worker = Worker::new(&mut *job, taglane::Settings::from_env()?)?;
            take_part(args, cases, worker.world())?;
            worker.close()?;
            Ok(ExitCode::SUCCESS)
        }
        None => launch(args, &cases),
    }
}

/// Starts one job for each number of ranks that the cases need.
fn launch(args: &Args, cases: &[&'static Case]) -> crate::Outcome {
    taglane::Settings::from_vars(std::env::vars_os())?;
    crate::run::keep_to_cores(2)?;
    let mut table = Table::new(args.json, cases.len());
    for group in cases.chunk_by(|a, b| a.ranks == b.ranks) {
        let mut program = vec![
            std::env::current_exe()?.into(),
            "bench".into(),
            "--rows".into(),
        ];
        program.extend(group.iter().map(|case| case.name.into()));
        let job = Job {
            ranks: group[0].ranks,
            bind: true,
            keep_going: false,
            program,
        };
        let mut child = job.command()?.stdout(Stdio::piped()).spawn()?;
        let output = BufReader::new(child.stdout.take().ok_or("the job has no output")?);
        // A vendor library may print there too.
        let mut figures = output
            .lines()
            .map_while(std::io::Result::ok)
            .filter_map(|line| line.strip_prefix(table::ROW_MARKER)?.parse::<f64>().ok());
        for case in group {
            table.begin(case)?;
            match figures.next() {
                Some(nanoseconds) => table.row(case, nanoseconds)?,
                None => break,
            }
        }
        figures.for_each(drop);
        if !child.wait()?.success() {
            return Ok(ExitCode::FAILURE);
        }
    }
    table.finish()?;
    Ok(ExitCode::SUCCESS)
}

fn take_part(args: &Args, mut cases: Vec<&'static Case>, world: &Communicator) -> Result<()> {
    let (rank, size) = (world.rank(), world.size());
    match args.rows {
        // The names are whole ones, and one may be a prefix of another.
        true => cases.retain(|case| args.prefixes.iter().any(|name| name == case.name)),
        false if args.prefixes.is_empty() && size > 1 => cases.retain(|case| case.ranks <= size),
        false => {}
    }
    if let Some(case) = cases.iter().find(|case| case.ranks > size) {
        let (name, ranks) = (case.name, case.ranks);
        return Err(format!("{name} needs {ranks} ranks, and this job has {size}").into());
    }
    let mut table = (rank == 0 && !args.rows).then(|| Table::new(args.json, cases.len()));
    for case in cases {
        if let Some(table) = &mut table {
            table.begin(case)?;
        }
        let team = world.split((rank < case.ranks).then_some(0), 0)?;
        let idle_ranks = case.ranks..size;
        let Some(team) = team else {
            (0..case.ranks).try_for_each(|active| world.send(&[0u8; 0], active, 0))?;
            world.recv(&mut [0u8; 0], 0, 0)?;
            continue;
        };
        for idle in idle_ranks.clone() {
            world.recv(&mut [0u8; 0], idle, 0)?;
        }
        let nanoseconds = (case.run)(&mut Stage::new(&team))?;
        if rank == 0 {
            idle_ranks
                .into_iter()
                .try_for_each(|idle| world.send(&[0u8; 0], idle, 0))?;
            match &mut table {
                Some(table) => table.row(case, nanoseconds)?,
                None => table::bare_row(nanoseconds)?,
            }
        }
    }
    table.map_or(Ok(()), Table::finish)?;
    Ok(())
}
