//! `taglane mpirun`: Open MPI's `mpirun`, with the component found and selected.

use std::env;
use std::ffi::OsString;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Command;

const COMPONENT: &str = "mca_pml_taglane.so";
const SEARCH_PATH: &str = "mca_base_component_path";

/// The arguments of `taglane mpirun`.
#[derive(Debug, clap::Args)]
pub struct Args {
    /// What you would give to mpirun, such as: -n 4 ./app
    #[arg(required = true, trailing_var_arg = true, allow_hyphen_values = true)]
    arguments: Vec<OsString>,
}

pub fn main(args: &Args) -> crate::Outcome {
    // One complaint from here is better than the same one from every rank.
    taglane::Settings::from_vars(env::vars_os())?;
    let mut search_path = find_component(&env::current_exe()?)?.into_os_string();
    search_path.push(format!(":{}", open_mpi_search_path()?));

    let mut mpirun = Command::new("mpirun");
    mpirun.args(["--mca", SEARCH_PATH]).arg(search_path);
    mpirun.args(["--mca", "pml", "taglane"]);
    // Ranks on other hosts inherit only the variables that are named for their own program.
    for program in args.arguments.split_inclusive(|argument| argument == ":") {
        for (name, _) in env::vars_os() {
            if name.as_encoded_bytes().starts_with(b"TAGLANE_") {
                mpirun.arg("-x").arg(name);
            }
        }
        mpirun.args(program);
    }
    let cause = mpirun.exec();
    Err(format!("cannot run mpirun: {cause}").into())
}

/// The folder of the component that belongs to this executable.
fn find_component(executable: &Path) -> Result<PathBuf, String> {
    let installed = executable.ancestors().nth(2);
    let installed = installed.map(|prefix| prefix.join("lib/taglane"));
    // Cargo leaves the executable in target/PROFILE or target/TRIPLE/PROFILE.
    let built = executable.ancestors().skip(2).take(2);
    let folders: Vec<_> = installed
        .into_iter()
        .chain(built.map(|target| target.join("openmpi")))
        .collect();
    let found = folders.iter().find(|dir| dir.join(COMPONENT).is_file());
    found.cloned().ok_or_else(|| {
        let folders = folders.iter().take(2).map(|dir| dir.display().to_string());
        format!(
            "the Open MPI component {COMPONENT} is not in {}; build it with `make openmpi` in \
             taglane's source, and install it with `make install-openmpi PREFIX=DIR`",
            folders.collect::<Vec<_>>().join(" or ")
        )
    })
}

/// Where Open MPI looks for components now. Setting the path replaces this, so it must be kept.
fn open_mpi_search_path() -> Result<String, String> {
    let version = ompi_info(&["--version"], "Open MPI v")?;
    let mut numbers = version.split(|c: char| !c.is_ascii_digit());
    let mut next = || numbers.next().and_then(|number| number.parse::<u32>().ok());
    if !matches!((next(), next(), next()), (Some(4), Some(1), Some(2..))) {
        return Err(format!(
            "Open MPI {version} is first on the PATH, and the component supports only 4.1, from \
             4.1.2"
        ));
    }
    let query = ["--parsable", "--level", "9", "--param", "mca", "base"];
    ompi_info(&query, &format!("mca:mca:base:param:{SEARCH_PATH}:value:"))
}

/// The rest of the line of `ompi_info`'s output that begins with `label`.
fn ompi_info(arguments: &[&str], label: &str) -> Result<String, String> {
    let output = Command::new("ompi_info").args(arguments).output();
    let output = output
        .map_err(|cause| format!("cannot run ompi_info: {cause}; is Open MPI 4.1 on the PATH?"))?;
    let text = String::from_utf8_lossy(&output.stdout);
    let value = text.lines().find_map(|line| line.strip_prefix(label));
    let value = value.ok_or_else(|| format!("ompi_info printed no line that begins {label:?}"))?;
    Ok(value.trim_matches('"').to_owned())
}
