//! Pieces as PMIx's values.
//!
//! The connection lasts until the process exits, because a server may miscount a rank that
//! disconnects. It answers `PMIx_Finalize` before it notes the call, and takes a socket that closes in
//! between for a death. Every later fence of that host then ends with a rank missing.

use std::ffi::{CStr, CString, c_int};
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};
use std::{env, io, thread};

use super::library::{Api, Found, Process, WILDCARD};
use super::{open_mpi, search};
use crate::bootstrap::interface::{Client, PMIX_LIBRARY_VARIABLE, Store};
use crate::bootstrap::programs_mpi::has_mpi_ended;

/// How many seconds a lookup may take. The value is on this host unless a rank has never stored it.
const PATIENCE: c_int = 120;

/// How many of the library's users we count as. Open MPI 5 counts itself out each time that it ends,
/// though it has not counted itself in if we were there. A program of sessions may end it many times.
const USERS: u32 = 10_000;

/// What the environment says of the launcher.
pub struct Launcher {
    /// The name of the job.
    pub namespace: String,
    /// It ends the job with the status of a rank that fails, unless its user has said otherwise.
    pub ends_failed_job: bool,
}

struct Pmix {
    api: Arc<Api>,
    own: Process,
    size: u32,
    launcher: Launcher,
    /// `MPI_Finalize` had closed this process's connection, so fences cannot be trusted. Rounds go
    /// through the launcher's name service instead, unless it turns out to have none.
    uses_names: AtomicBool,
}

/// Connects through the library at `path`, or else the best that is found.
pub fn connect(launcher: Launcher, path: Option<&Path>) -> io::Result<Client> {
    let namespace = launcher.namespace.clone();
    start(launcher, path).map_err(|cause| {
        io::Error::other(format!(
            "PMIX_NAMESPACE={namespace} says that a launcher with PMIx started this process, but \
             {cause}"
        ))
    })
}

fn start(launcher: Launcher, path: Option<&Path>) -> io::Result<Client> {
    // The library would go on as a job of one.
    let is_server = |name: &[u8]| name.starts_with(b"PMIX_SERVER_URI");
    if !env::vars_os().any(|(name, _)| is_server(name.as_encoded_bytes())) {
        return Err(io::Error::other("no PMIX_SERVER_URI names its server"));
    }
    let api = Arc::new(load(path)?);
    open_mpi::expect(&api);
    api.make_global()?;
    let follows_mpi = !api.is_initialized() && (has_mpi_ended() || open_mpi::has_name());
    let own = api.init(USERS)?;
    if own.namespace() != launcher.namespace.as_bytes() {
        return Err(io::Error::other("PMIx_Init did not join that job"));
    }
    open_mpi::introduce(own);
    let rank = own.rank;
    match api.get(&own.with_rank(WILDCARD), c"pmix.job.size", PATIENCE)? {
        Found::Number(size) if rank < size => {
            let store = Box::new(Pmix {
                api,
                own,
                size,
                launcher,
                uses_names: AtomicBool::new(follows_mpi),
            });
            Ok(Client { rank, size, store })
        }
        _ => Err(io::Error::other(format!(
            "it gave no size for the job that is above this rank, {rank}"
        ))),
    }
}

fn load(path: Option<&Path>) -> io::Result<Api> {
    let mut reasons = Vec::new();
    for path in path.map_or_else(search::candidates, |path| vec![path.into()]) {
        match Api::load(&path) {
            Ok(api) => return Ok(api),
            Err(why) => reasons.push(why.to_string()),
        }
    }
    let (reasons, file) = (reasons.join("; "), search::FILE);
    Err(io::Error::other(format!(
        "its library cannot be used: {reasons}; install PMIx, or set {PMIX_LIBRARY_VARIABLE} to \
         the path of {file}"
    )))
}

fn key(round: u64) -> io::Result<CString> {
    Ok(CString::new(format!("taglane.{round}"))?)
}

impl Pmix {
    /// A name service may serve several jobs.
    fn name(&self, round: u64, rank: u32) -> String {
        format!("taglane.{round}.{rank}.{}", self.launcher.namespace)
    }

    /// Takes part in a round through the name service, if the launcher has one. Rank 0 goes last, so
    /// its piece tells the others that all are there.
    fn put_by_name(&self, round: u64, piece: &[u8]) -> io::Result<bool> {
        let wait_for = |rank| self.wait_for_name(&self.name(round, rank));
        let publish = || self.api.publish(&self.name(round, self.own.rank), piece);
        let done = match self.own.rank {
            0 => ((1..self.size).try_for_each(wait_for)).and_then(|()| publish()),
            _ => publish().and_then(|()| wait_for(0)),
        };
        match done {
            Err(error) if error.kind() == io::ErrorKind::Unsupported => Ok(false),
            done => done.map(|()| true),
        }
    }

    /// Asks less often as time passes. A request that waits in the launcher would expire there.
    fn wait_for_name(&self, name: &str) -> io::Result<()> {
        let began = Instant::now();
        loop {
            match self.api.look_up(name) {
                Err(error) if error.kind() == io::ErrorKind::NotFound => {}
                found => return found.map(drop),
            }
            let pause = began.elapsed() / 4;
            thread::sleep(pause.clamp(Duration::from_millis(2), Duration::from_secs(2)));
        }
    }

    /// Waits until the other ranks of this host have stored a key. One that is still in
    /// `MPI_Finalize` would be counted out of our fence when it disconnects.
    fn wait_for_host(&self, key: &CStr) {
        let job = self.own.with_rank(WILDCARD);
        let Ok(Found::Text(ranks)) = self.api.get(&job, c"pmix.lpeers", PATIENCE) else {
            return;
        };
        let deadline = Instant::now() + Duration::from_secs(PATIENCE as u64);
        for rank in ranks.split(',').flat_map(str::parse) {
            // Some servers wait for a key, and others answer at once that it is missing.
            let is_missing = || self.api.get(&self.own.with_rank(rank), key, 1).is_err();
            while is_missing() && Instant::now() < deadline {
                thread::sleep(Duration::from_millis(10));
            }
        }
    }
}

impl Store for Pmix {
    fn put(&self, round: u64, piece: &[u8]) -> io::Result<()> {
        if self.uses_names.load(Relaxed) && self.put_by_name(round, piece)? {
            return Ok(());
        }
        let key = key(round)?;
        self.api.put(&key, piece)?;
        // Slurm has no name service. Its server notes a `PMIx_Finalize` before it reads on.
        if self.uses_names.swap(false, Relaxed) {
            self.wait_for_host(&key);
        }
        self.api.fence()
    }

    fn get(&self, round: u64, rank: u32) -> io::Result<Vec<u8>> {
        let found = match self.uses_names.load(Relaxed) {
            true => self.api.look_up(&self.name(round, rank))?,
            false => (self.api).get(&self.own.with_rank(rank), &key(round)?, PATIENCE)?,
        };
        match found {
            Found::Bytes(bytes) => Ok(bytes),
            _ => Err(io::Error::other(format!(
                "PMIx gave something else than the bytes that rank {rank} stored"
            ))),
        }
    }

    fn finalize(&self) {
        self.api.finalize(USERS);
    }

    fn abort(&self, status: i32) {
        if self.launcher.ends_failed_job {
            return self.finalize();
        }
        let message = format!("rank {} exited with status {status}", self.own.rank);
        (self.api).abort(status, &CString::new(message).unwrap_or_default());
    }
}
