//! `taglane trace`: the timelines of all ranks in one file.

use std::fs::File;
use std::io::{self, BufRead, BufReader, BufWriter, Write};
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use serde_json::Value;
use taglane::raw::warn;

/// The arguments of `taglane trace`.
#[derive(Debug, clap::Args)]
pub struct Args {
    /// The directory that TAGLANE_TRACE named
    #[arg(value_hint = clap::ValueHint::DirPath)]
    directory: PathBuf,

    /// The file to write [default: DIRECTORY/trace.json]
    #[arg(short, long)]
    output: Option<PathBuf>,
}

pub fn main(args: &Args) -> crate::Outcome {
    let file_of = |rank: u64| args.directory.join(format!("rank-{rank}.json"));
    // Rank 0 says how many there are, so that files left by a larger job are not mixed in.
    let first = file_of(0);
    let head = events(&first).and_then(|mut events| events.next().transpose());
    let ranks = (head.map_err(|cause| about(&first, cause))?)
        .and_then(|(_, event)| event["args"]["ranks"].as_u64())
        .ok_or_else(|| about(&first, "it is not a timeline of taglane's"))?;

    let path = (args.output.clone()).unwrap_or_else(|| args.directory.join("trace.json"));
    if let Ok(real) = path.canonicalize()
        && (0..ranks).any(|rank| file_of(rank).canonicalize().is_ok_and(|file| file == real))
    {
        return Err(about(&path, "the output is one of the inputs").into());
    }
    let unwritable = |cause: io::Error| about(&path, cause);
    let mut output = BufWriter::new(File::create(&path).map_err(unwritable)?);
    let mut separator = "[\n";
    for file in (0..ranks).map(file_of) {
        let events = match events(&file) {
            Ok(events) => events,
            // A rank that died early is no reason to hide the others.
            Err(cause) => {
                warn(format_args!("left out {}", about(&file, cause)));
                continue;
            }
        };
        for event in events {
            let (line, _) = event.map_err(|cause| about(&file, cause))?;
            write!(output, "{separator}{line}").map_err(unwritable)?;
            separator = ",\n";
        }
    }
    (writeln!(output, "\n]").and_then(|()| output.flush())).map_err(unwritable)?;
    writeln!(io::stdout(), "{}", path.display())?;
    Ok(ExitCode::SUCCESS)
}

fn about(path: &Path, cause: impl std::fmt::Display) -> String {
    format!("{}: {cause}", path.display())
}

/// Each line that is a whole event, so not the brackets, nor one that a crash cut short.
fn events(path: &Path) -> io::Result<impl Iterator<Item = io::Result<(String, Value)>> + use<>> {
    let event = |line: String| {
        let line = line.trim_end_matches(',');
        let event = serde_json::from_str(line).ok().filter(Value::is_object)?;
        Some((line.to_owned(), event))
    };
    let lines = BufReader::new(File::open(path)?).lines();
    Ok(lines.filter_map(move |line| line.map(event).transpose()))
}
