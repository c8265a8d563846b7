//! The shm provider's files in `/dev/shm`.
//!
//! We name each endpoint's file, and its owner holds a lock on it, which the kernel drops when
//! the owner dies. That tells peers of the death, and tells anyone that the file is litter.
#![allow(unsafe_code)]

use std::ffi::CString;
use std::fs::{self, File, Permissions};
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::fs::{OpenOptionsExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::sync::{Mutex, MutexGuard, Once, PoisonError};

use super::endpoint::Endpoint;
use crate::{Error, Result};

pub(super) const DIRECTORY: &str = "/dev/shm";

/// With this scheme the provider takes the rest as the file's name, unchanged.
const SCHEME: &str = "fi_ns://";
const PREFIX: &str = "taglane-ofi-";

/// A mode bit that the owner sets as it closes in good order. Peers see it on the open file.
const LEFT: u32 = 0o100;

/// This process's segments.
struct Local {
    live: Vec<PathBuf>,
    /// Endpoints in one process use each other's memory without mapping it again, so none may
    /// close before the last. These are never driven again.
    retired: Vec<Endpoint>,
}

fn local() -> MutexGuard<'static, Local> {
    static LOCAL: Mutex<Local> = Mutex::new(Local {
        live: Vec::new(),
        retired: Vec::new(),
    });
    LOCAL.lock().unwrap_or_else(PoisonError::into_inner)
}

/// The name for a new endpoint of this process.
pub(super) fn name(cookie: u64) -> CString {
    let name = format!("{SCHEME}{PREFIX}{}-{cookie:016x}", std::process::id());
    CString::new(name).expect("the name is letters and digits")
}

/// The file behind an endpoint's name, if it is a name of ours.
pub(super) fn path(name: &[u8]) -> Option<PathBuf> {
    let name = str::from_utf8(name).ok()?.strip_suffix('\0')?;
    let path = Path::new(DIRECTORY).join(name.strip_prefix(SCHEME)?);
    let plain = !name[SCHEME.len()..].contains('/');
    owner(&path).filter(|_| plain).map(|_| path)
}

fn owner(path: &Path) -> Option<u32> {
    let name = path.file_name()?.to_str()?.strip_prefix(PREFIX)?;
    let (process, cookie) = name.split_once('-')?;
    let valid = cookie.len() == 16 && cookie.bytes().all(|byte| byte.is_ascii_hexdigit());
    process.parse().ok().filter(|_| valid)
}

pub(super) fn open(path: &Path) -> io::Result<File> {
    let flags = libc::O_NOFOLLOW | libc::O_NONBLOCK;
    File::options().read(true).custom_flags(flags).open(path)
}

fn lock(file: &File, operation: i32) -> bool {
    // SAFETY: the descriptor is open, and `flock` touches no memory.
    unsafe { libc::flock(file.as_raw_fd(), operation) == 0 }
}

/// How the owner of an open segment ended, if it has.
pub(super) fn poll(file: &File) -> Option<Error> {
    let unlocked = lock(file, libc::LOCK_SH | libc::LOCK_NB);
    let mode = file.metadata().map_or(0, |data| data.permissions().mode());
    match mode & LEFT {
        0 => unlocked.then(|| Error::Failed("its process ended".into())),
        _ => Some(Error::Left),
    }
}

/// Removes the segments of processes that were killed.
pub(super) fn sweep() {
    let entries = fs::read_dir(DIRECTORY).into_iter().flatten().flatten();
    for path in entries.map(|entry| entry.path()) {
        // A process that has only just made its file does not hold the lock yet.
        if owner(&path).is_some_and(|process| !Path::new(&format!("/proc/{process}")).exists())
            && open(&path).is_ok_and(|file| lock(&file, libc::LOCK_SH | libc::LOCK_NB))
        {
            let _ = fs::remove_file(path);
        }
    }
}

/// For a process that exits without closing. A forked child must spare its parent's files.
extern "C" fn remove_at_exit() {
    let entries = fs::read_dir(DIRECTORY).into_iter().flatten().flatten();
    for path in entries.map(|entry| entry.path()) {
        if owner(&path) == Some(std::process::id()) && local().live.contains(&path) {
            let _ = fs::remove_file(path);
        }
    }
}

/// The file of one of this process's endpoints.
pub(super) struct Segment {
    path: PathBuf,
    file: File,
}

impl Segment {
    /// Locks the file that the provider made for the endpoint called `name`.
    pub fn claim(name: &[u8]) -> Result<Self> {
        static AT_EXIT: Once = Once::new();

        let fail = |why| Error::Unavailable(format!("cannot lock the shm provider's file: {why}"));
        let path = path(name).ok_or_else(|| fail("it has another name".into()))?;
        let file = open(&path).map_err(|error| fail(error.to_string()))?;
        if !lock(&file, libc::LOCK_EX) {
            return Err(fail(io::Error::last_os_error().to_string()));
        }
        // SAFETY: the handler takes no arguments, and the C library drops it if we are unloaded.
        AT_EXIT.call_once(|| _ = unsafe { libc::atexit(remove_at_exit) });
        local().live.push(path.clone());
        Ok(Self { path, file })
    }

    /// Tells peers that we are leaving, and closes the endpoint as soon as that is safe.
    pub fn retire(self, endpoint: Endpoint) {
        local().retired.push(endpoint);
    }
}

impl Drop for Segment {
    fn drop(&mut self) {
        let _ = (self.file).set_permissions(Permissions::from_mode(0o600 | LEFT));
        let _ = fs::remove_file(&self.path);
        let mut local = local();
        local.live.retain(|path| *path != self.path);
        if local.live.is_empty() {
            local.retired.clear();
        }
        drop(local);
        sweep();
    }
}
