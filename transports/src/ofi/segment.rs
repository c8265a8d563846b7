//! The shm provider's files in `/dev/shm`.
//!
//! We name each endpoint's file, and its owner holds a lock on it, which the kernel drops when
//! the owner dies. That tells peers of the death, and tells anyone that the file is left over.
//!
//! The provider's first message to a peer asks it to map our file, and 1.17 crashes there if the
//! file has gone. So until a peer has answered, an empty file `OURS+THEIRS` pins ours, and
//! whichever of the two ends last removes it.
#![allow(unsafe_code)]

use std::ffi::CString;
use std::fs::{self, File, Permissions};
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::sync::{Mutex, MutexGuard, Once, PoisonError};

use taglane_sys::file::{is_unlocked, lock, open_untrusted as open};
use taglane_sys::fork::Withheld;

use super::endpoint::Endpoint;
use crate::{Error, Result};

pub(super) const DIRECTORY: &str = "/dev/shm";

/// With this scheme the provider takes the rest as the file's name, unchanged.
const SCHEME: &str = "fi_ns://";
const PREFIX: &str = "taglane-ofi-";

/// Mode bits that say that the owner closed in good order, or ended without closing. Peers see
/// them on the open file, even after it is removed.
const LEFT: u32 = 0o100;
const DIED: u32 = 0o010;

/// This process's segments.
struct Local {
    live: Vec<PathBuf>,
    /// Endpoints in one process use each other's memory without mapping it again, so none may
    /// close before the last. These are never driven again.
    retired: Vec<(PathBuf, Endpoint)>,
}

static LOCAL: Mutex<Local> = Mutex::new(Local {
    live: Vec::new(),
    retired: Vec::new(),
});

fn local() -> MutexGuard<'static, Local> {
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

/// Another name for an endpoint of this process, which makes the provider map its file as it would
/// another process's. Its short cut for a known name leaves 2.6 with a null base, and it crashes.
pub(super) fn alias(name: &[u8]) -> Option<Vec<u8>> {
    let is_local = owner(&path(name)?) == Some(std::process::id());
    is_local.then(|| [SCHEME.as_bytes(), b"/", &name[SCHEME.len()..]].concat())
}

fn owner(path: &Path) -> Option<u32> {
    let name = path.file_name()?.to_str()?.strip_prefix(PREFIX)?;
    let (process, cookie) = name.split_once('-')?;
    let valid = cookie.len() == 16 && cookie.bytes().all(|byte| byte.is_ascii_hexdigit());
    process.parse().ok().filter(|_| valid)
}

fn end_bits(file: &File) -> u32 {
    file.metadata().map_or(0, |data| data.permissions().mode()) & (LEFT | DIED)
}

fn set_end(file: &File, how: u32) {
    let _ = file.set_permissions(Permissions::from_mode(0o600 | how));
}

/// How the owner of an open segment ended, if it has.
pub(super) fn poll(file: &File) -> Option<Error> {
    let unlocked = is_unlocked(file);
    match end_bits(file) {
        LEFT => Some(Error::Left),
        0 if !unlocked => None,
        _ => {
            set_end(file, DIED);
            sweep();
            Some(Error::Failed("its process ended".into()))
        }
    }
}

fn has_ended(path: &Path) -> bool {
    // A process that has only just made its file does not hold the lock yet.
    let absent = owner(path).is_some_and(|id| !Path::new(&format!("/proc/{id}")).exists());
    match open(path) {
        Ok(file) => end_bits(&file) != 0 || (absent && is_unlocked(&file)),
        Err(error) => error.kind() == io::ErrorKind::NotFound,
    }
}

fn files() -> impl Iterator<Item = String> {
    let entries = fs::read_dir(DIRECTORY).into_iter().flatten().flatten();
    let names = entries.filter_map(|entry| entry.file_name().into_string().ok());
    names.filter(|name| name.starts_with(PREFIX))
}

/// Removes the segments whose owners have ended, unless a live peer may still map them.
pub(super) fn sweep() {
    let path = |name: &str| Path::new(DIRECTORY).join(name);
    let mut stale: Vec<_> = files().map(|name| path(&name)).collect();
    stale.retain(|path| owner(path).is_some() && has_ended(path));
    // The directory is listed again, since an owner may have made a pin between the first listing
    // and its end.
    for pin in files() {
        match pin.split_once('+') {
            Some((_, peer)) if has_ended(&path(peer)) => _ = fs::remove_file(path(&pin)),
            Some((pinned, _)) => stale.retain(|file| *file != path(pinned)),
            None => {}
        }
    }
    for file in stale {
        let _ = fs::remove_file(file);
    }
}

/// For a process that exits without closing. A forked child must spare its parent's files.
extern "C" fn sweep_at_exit() {
    if let Ok(local) = LOCAL.try_lock() {
        let ours = local.live.iter();
        let ours = ours.filter(|path| owner(path) == Some(std::process::id()));
        ours.flat_map(|path| open(path))
            .for_each(|file| set_end(&file, DIED));
    }
    sweep();
}

/// The file of one of this process's endpoints.
pub(super) struct Segment {
    path: PathBuf,
    /// A child that shared the lock would hide this process's death.
    _withheld: Withheld,
    file: File,
}

impl Segment {
    /// Locks the file that the provider made for the endpoint called `name`.
    pub fn claim(name: &[u8]) -> Result<Self> {
        static AT_EXIT: Once = Once::new();

        let fail = |why| Error::Unavailable(format!("cannot lock the shm provider's file: {why}"));
        let path = path(name).ok_or_else(|| fail("it has another name".into()))?;
        let file = open(&path).map_err(|error| fail(error.to_string()))?;
        lock(&file).map_err(|error| fail(error.to_string()))?;
        // SAFETY: the handler takes no arguments, and the C library drops it if we are unloaded.
        AT_EXIT.call_once(|| _ = unsafe { libc::atexit(sweep_at_exit) });
        local().live.push(path.clone());
        Ok(Self {
            path,
            _withheld: Withheld::one(file.as_raw_fd()),
            file,
        })
    }

    /// Keeps our file for as long as the peer with the file `theirs` lives, or until the path
    /// that this gives is removed.
    pub fn pin(&self, theirs: &Path) -> Result<PathBuf> {
        let mut pin = self.path.clone().into_os_string();
        pin.push("+");
        pin.push(theirs.file_name().unwrap_or_default());
        match File::create_new(&pin) {
            Err(error) if error.kind() != io::ErrorKind::AlreadyExists => Err(Error::Exhausted(
                format!("cannot make a file in {DIRECTORY}: {error}"),
            )),
            _ => Ok(pin.into()),
        }
    }

    /// Tells peers that we are leaving, and closes the endpoint as soon as that is safe.
    pub fn retire(self, endpoint: Endpoint) {
        set_end(&self.file, LEFT);
        sweep();
        let mut local = local();
        local.live.retain(|path| *path != self.path);
        local.retired.push((self.path, endpoint));
        if local.live.is_empty() {
            // Closing an endpoint removes its file, pinned or not.
            local.retired.retain(|(path, _)| path.exists());
        }
    }
}
