//! `taglane completions` and `taglane manual`, which are made from the definitions of the commands.

use std::fs;
use std::io::{self, Write};
use std::path::PathBuf;
use std::process::ExitCode;

use clap::Command;
use clap_complete::Shell;
use clap_mangen::Man;
use clap_mangen::roff::{Roff, bold, roman};
use taglane::Settings;

/// The arguments of `taglane completions`.
#[derive(Debug, clap::Args)]
pub struct Completions {
    /// The shell that will read the script
    #[arg(ignore_case = true)]
    shell: Shell,
}

/// The arguments of `taglane manual`.
#[derive(Debug, clap::Args)]
pub struct Manual {
    /// Write this page and one for each command to a directory, instead of printing it
    #[arg(long, value_name = "DIR", value_hint = clap::ValueHint::DirPath)]
    dir: Option<PathBuf>,
}

pub fn completions(args: &Completions, mut command: Command) -> crate::Outcome {
    // The generator would panic on a closed pipe, so it writes to memory.
    let mut script = Vec::new();
    clap_complete::generate(args.shell, &mut command, "taglane", &mut script);
    crate::outcome::print(&script)
}

pub fn manual(args: &Manual, command: Command) -> crate::Outcome {
    let mut command = command.disable_help_subcommand(true);
    command.build();
    let mut main_page = page(&command)?;
    main_page.write_all(environment().to_roff().as_bytes())?;
    let Some(dir) = &args.dir else {
        return crate::outcome::print(&main_page);
    };
    let write = |name: &str, text: &[u8]| {
        let path = dir.join(format!("{name}.1"));
        let written = fs::create_dir_all(dir).and_then(|()| fs::write(&path, text));
        written.map_err(|cause| format!("cannot write {}: {cause}", path.display()))
    };
    write("taglane", &main_page)?;
    for command in command.get_subcommands().filter(|it| !it.is_hide_set()) {
        write(&format!("taglane-{}", command.get_name()), &page(command)?)?;
    }
    Ok(ExitCode::SUCCESS)
}

fn page(command: &Command) -> io::Result<Vec<u8>> {
    let mut text = Vec::new();
    let source = concat!("taglane ", env!("CARGO_PKG_VERSION"));
    Man::new(command.clone()).source(source).render(&mut text)?;
    Ok(text)
}

/// The section that lists every setting.
fn environment() -> Roff {
    let mut section = Roff::new();
    section.control("SH", ["ENVIRONMENT"]);
    for setting in Settings::default().list() {
        let default = setting.value.as_deref().unwrap_or("unset");
        let (help, accepts) = (setting.help.trim_end_matches('.'), setting.accepts);
        let text = format!("{help}. It takes {accepts}. Default: {default}.");
        section.control("TP", []).text([bold(setting.name)]);
        section.text([roman(text)]);
    }
    section
}
