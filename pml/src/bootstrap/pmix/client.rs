//! Pieces as PMIx's values.
//!
//! The library counts its users, so MPI can start and end beside us. The exception is Open MPI 5,
//! whose start fails if the library is already in use. Where that may yet happen, the library is ended
//! as soon as a worker has opened. It is also unloaded, since older releases cannot start twice.

use std::ffi::{CStr, CString, c_int};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};
use std::{env, io, thread};

use super::library::{Api, Found, Process, WILDCARD};
use super::search;
use crate::bootstrap::interface::{Client, PMIX_LIBRARY_VARIABLE, Store};
use crate::bootstrap::programs_mpi::{has_mpi_ended, may_use_open_mpi_5};

/// How many seconds a lookup may take. The value is on this host unless a rank has never stored it.
const PATIENCE: c_int = 120;

/// One of these comes before each piece. They say whether its rank knows of one that will disconnect.
const NO_LEAVERS: u8 = b'T';
const LEAVERS: u8 = b'L';

/// What the environment says of the launcher.
pub struct Launcher {
    /// The name of the job.
    pub namespace: String,
    /// It ends the job with the status of a rank that fails, unless its user has said otherwise.
    pub ends_failed_job: bool,
}

struct Pmix {
    own: Process,
    launcher: Launcher,
    path: PathBuf,
    usage: Mutex<Usage>,
}

#[derive(Default)]
struct Usage {
    /// The library, while we count as one of its users.
    api: Option<Arc<Api>>,
    /// We do until the process exits.
    is_lasting: bool,
    /// How many uses have begun and not ended.
    uses: usize,
    has_leavers: bool,
    /// `MPI_Finalize` had closed this process's connection, and no fence has been passed since.
    follows_mpi: bool,
}

impl Usage {
    fn connect(&mut self, api: Api) -> io::Result<(Arc<Api>, Process)> {
        let is_first = !api.is_initialized();
        self.follows_mpi = is_first && has_mpi_ended();
        self.is_lasting = !is_first || self.follows_mpi || !may_use_open_mpi_5();
        self.has_leavers |= !self.is_lasting;
        let own = api.init()?;
        Ok((Arc::clone(self.api.insert(Arc::new(api))), own))
    }

    fn disconnect(&mut self) -> Option<Arc<Api>> {
        self.api.take().inspect(|api| api.finalize())
    }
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
    let ((api, path), mut usage) = (load(path)?, Usage::default());
    let (api, own) = usage.connect(api)?;
    if own.namespace() != launcher.namespace.as_bytes() {
        return Err(io::Error::other("PMIx_Init did not join that job"));
    }
    let rank = own.rank;
    match api.get(&own.with_rank(WILDCARD), c"pmix.job.size", PATIENCE)? {
        Found::Number(size) if rank < size => {
            let store = Box::new(Pmix {
                own,
                launcher,
                path,
                usage: Mutex::new(usage),
            });
            Ok(Client { rank, size, store })
        }
        _ => Err(io::Error::other(format!(
            "it gave no size for the job that is above this rank, {rank}"
        ))),
    }
}

fn load(path: Option<&Path>) -> io::Result<(Api, PathBuf)> {
    let mut reasons = Vec::new();
    for path in path.map_or_else(search::candidates, |path| vec![path.into()]) {
        match Api::load(&path) {
            Ok(api) => return Ok((api, path)),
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
    /// Nobody holds it while waiting for another rank.
    fn usage(&self) -> MutexGuard<'_, Usage> {
        self.usage.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn api(&self) -> io::Result<Arc<Api>> {
        (self.usage().api.clone()).ok_or_else(|| io::Error::other("this process is exiting"))
    }

    /// Waits until the other ranks of this host have stored a key. One that is still in
    /// `MPI_Finalize` would be counted out of our fence when it disconnects.
    fn wait_for_host(&self, api: &Api, key: &CStr) {
        let job = self.own.with_rank(WILDCARD);
        let Ok(Found::Text(ranks)) = api.get(&job, c"pmix.lpeers", PATIENCE) else {
            return;
        };
        let deadline = Instant::now() + Duration::from_secs(PATIENCE as u64);
        for rank in ranks.split(',').flat_map(str::parse) {
            // Some servers wait for a key, and others answer at once that it is missing.
            let is_missing = || api.get(&self.own.with_rank(rank), key, 1).is_err();
            while is_missing() && Instant::now() < deadline {
                thread::sleep(Duration::from_millis(10));
            }
        }
    }
}

impl Store for Pmix {
    fn begin_use(&self) -> io::Result<bool> {
        let mut usage = self.usage();
        if usage.api.is_none() {
            // MPI may have loaded another copy since.
            let path = search::loaded().unwrap_or_else(|| self.path.clone());
            usage.connect(load(Some(&path))?.0)?;
        }
        usage.uses += 1;
        Ok(usage.is_lasting)
    }

    fn end_use(&self) {
        let mut usage = self.usage();
        usage.uses -= 1;
        if usage.uses == 0
            && !usage.is_lasting
            && let Some(api) = usage.disconnect().and_then(Arc::into_inner)
        {
            api.unload();
        }
    }

    fn has_leavers(&self) -> bool {
        self.usage().has_leavers
    }

    fn put(&self, round: u64, piece: &[u8]) -> io::Result<()> {
        let mark = if self.has_leavers() {
            LEAVERS
        } else {
            NO_LEAVERS
        };
        let (api, key) = (self.api()?, key(round)?);
        api.put(&key, &[&[mark], piece].concat())?;
        if std::mem::take(&mut self.usage().follows_mpi) {
            self.wait_for_host(&api, &key);
        }
        api.fence()
    }

    fn get(&self, round: u64, rank: u32) -> io::Result<Vec<u8>> {
        match self
            .api()?
            .get(&self.own.with_rank(rank), &key(round)?, PATIENCE)?
        {
            Found::Bytes(mut bytes) if matches!(bytes.first(), Some(&(LEAVERS | NO_LEAVERS))) => {
                self.usage().has_leavers |= bytes.remove(0) == LEAVERS;
                Ok(bytes)
            }
            _ => Err(io::Error::other(format!(
                "PMIx_Get gave something else than the bytes that rank {rank} stored"
            ))),
        }
    }

    fn finalize(&self) {
        self.usage().disconnect();
    }

    fn abort(&self, status: i32) {
        if self.launcher.ends_failed_job {
            return self.finalize();
        }
        if let Ok(api) = self.begin_use().and_then(|_| self.api()) {
            let message = format!("rank {} exited with status {status}", self.own.rank);
            api.abort(status, &CString::new(message).unwrap_or_default());
        }
    }
}
