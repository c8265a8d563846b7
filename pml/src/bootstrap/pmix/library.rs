//! The calls of PMIx that a client needs, and their types as the PMIx standard lays them out.
#![allow(unsafe_code)]

use std::ffi::{CStr, c_char, c_int};
use std::mem::ManuallyDrop;
use std::path::{Path, PathBuf};
use std::{io, ptr, slice};

use libloading::os::unix::{Library, RTLD_GLOBAL, RTLD_LAZY, RTLD_LOCAL};
use taglane_sys::float::Untrapped;
use taglane_sys::process::without_signals;
use taglane_sys::symbol;

/// The rank under which facts about the whole job are stored.
pub(super) const WILDCARD: u32 = u32::MAX - 1;
/// The scope of a value that every rank may read.
const GLOBAL: u8 = 3;

// The failures that callers tell apart.
const NOT_FOUND: c_int = -46;
const NOT_SUPPORTED: c_int = -47;

// The types of values.
const BOOL: u16 = 1;
const STRING: u16 = 3;
const INT: u16 = 6;
const UINT32: u16 = 14;
const BYTE_OBJECT: u16 = 27;

/// `pmix_proc_t`.
#[derive(Clone, Copy, PartialEq)]
#[repr(C)]
pub(super) struct Process {
    namespace: [u8; 256],
    pub rank: u32,
}

#[derive(Clone, Copy)]
#[repr(C)]
struct ByteObject {
    start: *mut u8,
    len: usize,
}

#[repr(C)]
union Data {
    flag: bool,
    string: *mut c_char,
    int: c_int,
    uint32: u32,
    bytes: ByteObject,
    /// The longest of the members that are left out.
    _room: [usize; 3],
}

/// `pmix_value_t`.
#[repr(C)]
struct Value {
    kind: u16,
    data: Data,
}

/// `pmix_info_t`.
#[repr(C)]
struct Info {
    key: [u8; 512],
    flags: u32,
    value: Value,
}

/// `pmix_pdata_t`.
#[repr(C)]
struct Published {
    owner: Process,
    key: [u8; 512],
    value: Value,
}

const _: () = assert!(size_of::<Process>() == 260 && size_of::<Published>() == 808);
const _: () = assert!(size_of::<Value>() == 32 && size_of::<Info>() == 552);

/// A value that the launcher has given.
pub(super) enum Found {
    Number(u32),
    Text(String),
    Bytes(Vec<u8>),
    Other,
}

/// The functions of a library, which any thread may call. Dropping them leaves it loaded.
pub(super) struct Api {
    path: PathBuf,
    init: unsafe extern "C" fn(*mut Process, *const Info, usize) -> c_int,
    initialized: unsafe extern "C" fn() -> c_int,
    finalize: unsafe extern "C" fn(*const Info, usize) -> c_int,
    abort: unsafe extern "C" fn(c_int, *const c_char, *const Process, usize) -> c_int,
    put: unsafe extern "C" fn(u8, *const c_char, *mut Value) -> c_int,
    commit: unsafe extern "C" fn() -> c_int,
    fence: unsafe extern "C" fn(*const Process, usize, *const Info, usize) -> c_int,
    get: unsafe extern "C" fn(&Process, *const c_char, &Info, usize, *mut *mut Value) -> c_int,
    publish: unsafe extern "C" fn(&Info, usize) -> c_int,
    look_up: unsafe extern "C" fn(&mut Published, usize, *const Info, usize) -> c_int,
    error_string: unsafe extern "C" fn(c_int) -> *const c_char,
}

impl Process {
    /// No namespace, and `PMIX_RANK_INVALID`.
    pub const UNSET: Self = Self {
        namespace: [0; 256],
        rank: u32::MAX - 3,
    };

    pub fn namespace(&self) -> &[u8] {
        let mut parts = self.namespace.split(|&byte| byte == 0);
        parts.next().unwrap_or_default()
    }

    pub fn with_rank(self, rank: u32) -> Self {
        Self { rank, ..self }
    }
}

impl Value {
    /// A value that only points at the bytes.
    fn of_bytes(bytes: &[u8]) -> Self {
        let (start, len) = (bytes.as_ptr().cast_mut(), bytes.len());
        let bytes = ByteObject { start, len };
        Self {
            kind: BYTE_OBJECT,
            data: Data { bytes },
        }
    }

    /// Copies what the value holds, and frees it.
    ///
    /// # Safety
    ///
    /// The library has filled it in, so its type says which member is set, and what that points at
    /// is from `malloc`. It is not used again.
    unsafe fn take(&self) -> Found {
        // SAFETY: as the caller promises.
        unsafe {
            match (self.kind, &self.data) {
                (UINT32, data) => Found::Number(data.uint32),
                (STRING, data) if !data.string.is_null() => {
                    let copy = CStr::from_ptr(data.string).to_string_lossy().into_owned();
                    libc::free(data.string.cast());
                    Found::Text(copy)
                }
                (BYTE_OBJECT, data) if !data.bytes.start.is_null() => {
                    let ByteObject { start, len } = data.bytes;
                    let copy = slice::from_raw_parts(start, len).to_vec();
                    libc::free(start.cast());
                    Found::Bytes(copy)
                }
                (BYTE_OBJECT, data) if data.bytes.len == 0 => Found::Bytes(Vec::new()),
                _ => Found::Other,
            }
        }
    }
}

/// Our keys are shorter, since a namespace has at most 256 bytes.
fn key(name: &str) -> [u8; 512] {
    let mut key = [0; 512];
    key[..name.len()].copy_from_slice(name.as_bytes());
    key
}

impl Info {
    fn new(name: &str, kind: u16, data: Data) -> Self {
        Self {
            key: key(name),
            flags: 0,
            value: Value { kind, data },
        }
    }
}

impl Api {
    pub fn load(path: &Path) -> Result<Self, libloading::Error> {
        // SAFETY: the file is taken for a PMIx library, whose functions have these types. It stays
        // loaded for as long as the pointers exist.
        unsafe {
            let library = ManuallyDrop::new(Library::open(Some(path), RTLD_LAZY | RTLD_LOCAL)?);
            Ok(Self {
                init: *library.get(b"PMIx_Init\0")?,
                initialized: *library.get(b"PMIx_Initialized\0")?,
                finalize: *library.get(b"PMIx_Finalize\0")?,
                abort: *library.get(b"PMIx_Abort\0")?,
                put: *library.get(b"PMIx_Put\0")?,
                commit: *library.get(b"PMIx_Commit\0")?,
                fence: *library.get(b"PMIx_Fence\0")?,
                get: *library.get(b"PMIx_Get\0")?,
                publish: *library.get(b"PMIx_Publish\0")?,
                look_up: *library.get(b"PMIx_Lookup\0")?,
                error_string: *library.get(b"PMIx_Error_string\0")?,
                path: path.into(),
            })
        }
    }

    /// The plug-ins of the copy inside Open MPI 4 find its functions only among global names.
    pub fn make_global(&self) -> io::Result<()> {
        // SAFETY: the library is loaded already, so nothing is run.
        let again = unsafe { Library::open(Some(&self.path), RTLD_LAZY | RTLD_GLOBAL) };
        again.map(drop).map_err(io::Error::other)
    }

    fn check(&self, call: &str, status: c_int) -> io::Result<()> {
        if status == 0 {
            return Ok(());
        }
        // SAFETY: it takes any number, and gives a static string or null.
        let name = unsafe {
            (self.error_string)(status)
                .as_ref()
                .map(|s| CStr::from_ptr(s))
        };
        let name = name.unwrap_or(c"an unknown error").to_string_lossy();
        let message = format!("{call} failed with {name} ({status})");
        let kind = match status {
            NOT_FOUND => io::ErrorKind::NotFound,
            NOT_SUPPORTED => io::ErrorKind::Unsupported,
            _ => io::ErrorKind::Other,
        };
        Err(io::Error::new(kind, message))
    }

    /// Whether anything in this process is connected to the launcher.
    pub fn is_initialized(&self) -> bool {
        // SAFETY: it takes nothing, and may be called at any time.
        unsafe { (self.initialized)() != 0 }
    }

    /// Has libraries that are loaded from now on ask `answer` instead. We still ask the library.
    pub fn replace_is_initialized(&self, answer: extern "C" fn() -> c_int) -> io::Result<()> {
        let (old, new) = (self.initialized as *const (), answer as *const ());
        // SAFETY: both have one type, and the library stays loaded.
        unsafe { symbol::redirect(c"PMIx_Initialized", old, new) }
    }

    /// Connects to the launcher as so many users, and says who this process is.
    pub fn init(&self, users: u32) -> io::Result<Process> {
        let mut own = Process::UNSET;
        // SAFETY: it fills in the process, and takes no directives.
        let mut init = || unsafe { (self.init)(&mut own, ptr::null(), 0) };
        // The library starts a thread, which must not take the program's signals or traps.
        let _untrapped = Untrapped::new();
        without_signals(|| (0..users).try_for_each(|_| self.check("PMIx_Init", init())))?;
        Ok(own)
    }

    /// Gives the launcher a value that every rank may read.
    pub fn put(&self, key: &CStr, bytes: &[u8]) -> io::Result<()> {
        let mut value = Value::of_bytes(bytes);
        // SAFETY: the library copies the key and the bytes, and changes neither.
        unsafe {
            self.check("PMIx_Put", (self.put)(GLOBAL, key.as_ptr(), &mut value))?;
            self.check("PMIx_Commit", (self.commit)())
        }
    }

    /// Waits until every rank has called it, and this host's server has all their values.
    ///
    /// Without that collection a later lookup would need the other host's server, which need not
    /// answer for a rank that has exited, or for a key that is newer than its first answer.
    pub fn fence(&self) -> io::Result<()> {
        let collect = Info::new("pmix.collect", BOOL, Data { flag: true });
        // SAFETY: the directive is only read. No processes stand for all of this job's.
        let status = unsafe { (self.fence)(ptr::null(), 0, &collect, 1) };
        self.check("PMIx_Fence", status)
    }

    /// The value that a process has stored under a key, if it comes within `seconds`.
    pub fn get(&self, process: &Process, key: &CStr, seconds: c_int) -> io::Result<Found> {
        let timeout = Info::new("pmix.timeout", INT, Data { int: seconds });
        let mut found = ptr::null_mut();
        // SAFETY: on success it gives a value from `malloc`, which is ours to free with its bytes.
        unsafe {
            let status = (self.get)(process, key.as_ptr(), &timeout, 1, &mut found);
            self.check("PMIx_Get", status)?;
            let copy = found.as_ref().map_or(Found::Other, |value| value.take());
            libc::free(found.cast());
            Ok(copy)
        }
    }

    /// Gives bytes to the launcher's name service.
    pub fn publish(&self, name: &str, bytes: &[u8]) -> io::Result<()> {
        let Value { kind, data } = Value::of_bytes(bytes);
        // SAFETY: the library copies the name and the bytes, and changes neither.
        let status = unsafe { (self.publish)(&Info::new(name, kind, data), 1) };
        self.check("PMIx_Publish", status)
    }

    /// What the name service has now under a name.
    pub fn look_up(&self, name: &str) -> io::Result<Found> {
        let mut found = Published {
            owner: Process::UNSET,
            key: key(name),
            value: Value {
                kind: 0,
                data: Data { _room: [0; 3] },
            },
        };
        // SAFETY: it takes no directives, and on success has filled in the value.
        unsafe {
            self.check("PMIx_Lookup", (self.look_up)(&mut found, 1, ptr::null(), 0))?;
            Ok(found.value.take())
        }
    }

    /// Counts up to so many users out. The last of all disconnects.
    pub fn finalize(&self, users: u32) {
        for _ in (0..users).take_while(|_| self.is_initialized()) {
            // SAFETY: it takes no directives.
            unsafe { (self.finalize)(ptr::null(), 0) };
        }
    }

    /// Asks the launcher to end the whole job.
    pub fn abort(&self, status: c_int, message: &CStr) {
        // SAFETY: the message is only read. No processes stand for all of this job's.
        unsafe { (self.abort)(status, message.as_ptr(), ptr::null(), 0) };
    }
}
