//! `taglane mpirun`: Open MPI's `mpirun`, with the component found and selected.

use std::env;
use std::ffi::OsString;
use std::fs::File;
use std::io::{BufRead, BufReader};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Command;

const COMPONENT: &str = "mca_pml_taglane.so";
/// In a component's file, this is followed by the release that it was built for.
const MARK: &[u8] = b"taglane's components for Open MPI ";
const SEARCH_PATH: &str = "mca_base_component_path";
/// Open MPI 5 may start libfabric before the transport can set these to 0. Each send over TCP would
/// then wait for a call by its receiver.
const STAGING: [&str; 2] = ["FI_TCP_STAGING_SBUF_SIZE", "FI_NET_STAGING_SBUF_SIZE"];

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
    let version = open_mpi_version()?;
    let mut search_path = find_components(&env::current_exe()?, &version)?.into_os_string();
    search_path.push(format!(":{}", open_mpi_search_path()?));

    let names = env::vars_os().map(|(name, _)| name);
    let is_ours = |name: &OsString| name.as_encoded_bytes().starts_with(b"TAGLANE_");
    let mut passed: Vec<_> = names.filter(is_ours).collect();

    let mut mpirun = Command::new("mpirun");
    if version.starts_with('4') {
        mpirun.args(["--mca", SEARCH_PATH]).arg(search_path);
    } else {
        // 5.0 would give PMIx the same path, which then complains of every file in it. It does not
        // if the path comes from the environment, and PMIx has one of its own. That must not be
        // empty, which crashes mpirun when it starts daemons.
        let of_pmix = format!("PMIX_MCA_{SEARCH_PATH}");
        mpirun.env(&of_pmix, env::var_os(&of_pmix).unwrap_or(":".into()));
        mpirun.env(format!("OMPI_MCA_{SEARCH_PATH}"), search_path);
        for name in STAGING {
            mpirun.env(name, env::var_os(name).unwrap_or("0".into()));
            passed.push(name.into());
        }
    }
    mpirun.args(["--mca", "pml", "taglane"]);
    // Ranks on other hosts inherit only the variables that are named for their own program.
    for program in args.arguments.split_inclusive(|argument| argument == ":") {
        for name in &passed {
            mpirun.arg("-x").arg(name);
        }
        mpirun.args(program);
    }
    let cause = mpirun.exec();
    Err(format!("cannot run mpirun: {cause}").into())
}

/// The folder of the components that belong to this executable, and were built for `version`.
fn find_components(executable: &Path, version: &str) -> Result<PathBuf, String> {
    let installed = executable.ancestors().nth(2).unwrap_or(Path::new("/"));
    let installed = installed.join("lib/taglane");
    // Cargo leaves the executable in target/PROFILE or target/TRIPLE/PROFILE.
    let built = executable.ancestors().skip(2).take(2);
    let built = built.flat_map(|target| ["openmpi", "openmpi5"].map(|name| target.join(name)));
    let folders = [installed.join(format!("openmpi-{version}")), installed];
    let folders: Vec<_> = folders.into_iter().chain(built).collect();
    let mut others = String::new();
    for folder in &folders {
        match built_for(&folder.join(COMPONENT)) {
            Some(theirs) if theirs == version => return Ok(folder.clone()),
            Some(theirs) => others += &format!(" (that in {} is for {theirs})", folder.display()),
            None => {}
        }
    }
    Err(format!(
        "Open MPI {version} is first on the PATH, and neither {} nor {} has {COMPONENT} for it\
         {others}; build it with `make openmpi MPICC=PATH` in taglane's source, and install it with \
         `make install-openmpi PREFIX=DIR`",
        folders[1].display(),
        folders[2].display(),
    ))
}

/// The release of Open MPI that a component says it was built for.
fn built_for(component: &Path) -> Option<String> {
    let lines = BufReader::new(File::open(component).ok()?).split(0);
    let mut texts = lines.map_while(Result::ok);
    texts.find_map(|text| {
        let start = text.windows(MARK.len()).position(|it| it == MARK)? + MARK.len();
        String::from_utf8(text[start..].into()).ok()
    })
}

/// The release of the Open MPI on the PATH, if there can be components for it.
fn open_mpi_version() -> Result<String, String> {
    let version = ompi_info(&["--version"], "Open MPI v")?;
    let mut numbers = version.split(|c: char| !c.is_ascii_digit());
    let mut next = || numbers.next().and_then(|number| number.parse::<u32>().ok());
    match (next(), next(), next()) {
        (Some(4), Some(1), Some(release @ 2..)) => Ok(format!("4.1.{release}")),
        (Some(5), Some(0), Some(release)) => Ok(format!("5.0.{release}")),
        _ => Err(format!(
            "Open MPI {version} is first on the PATH, and the component supports only 4.1, from \
             4.1.2, and 5.0"
        )),
    }
}

/// Where Open MPI looks for components now. Setting the path replaces this, so it must be kept.
fn open_mpi_search_path() -> Result<String, String> {
    let query = ["--parsable", "--level", "9", "--param", "mca", "base"];
    ompi_info(&query, &format!("mca:mca:base:param:{SEARCH_PATH}:value:"))
}

/// The rest of the line of `ompi_info`'s output that begins with `label`.
fn ompi_info(arguments: &[&str], label: &str) -> Result<String, String> {
    let output = Command::new("ompi_info").args(arguments).output();
    let output = output
        .map_err(|cause| format!("cannot run ompi_info: {cause}; is Open MPI on the PATH?"))?;
    let text = String::from_utf8_lossy(&output.stdout);
    let value = text.lines().find_map(|line| line.strip_prefix(label));
    let value = value.ok_or_else(|| format!("ompi_info printed no line that begins {label:?}"))?;
    Ok(value.trim_matches('"').to_owned())
}
