//! Raw bindings to libfabric, loaded at run time.
//!
//! The types come from the 1.17 headers, by `regenerate.sh`. libfabric exports only a few
//! functions, which are in [`Library`]. The rest are inline functions that call through an
//! object's tables, and [`call!`] does the same.
#![allow(unsafe_code)]

use std::ffi::{CStr, OsStr, c_char, c_int, c_void};

use libloading::os::unix::{self, RTLD_LOCAL, RTLD_NOW};

#[allow(missing_docs, nonstandard_style, clippy::all)]
#[allow(clippy::undocumented_unsafe_blocks)]
mod bindings;

pub use bindings::*;

/// The name that the loader searches for. It is the same for 1.x and 2.x.
pub const SONAME: &str = "libfabric.so.1";

/// The newest interface to ask for. Its structures are those of these bindings, and with it the
/// `efa` provider uses its device's RDMA.
pub const NEWEST_VERSION: u32 = version(1, 18);

/// The first release with the structure layouts of these bindings.
pub const OLDEST_VERSION: u32 = version(1, 9);

/// No address. The header writes it as a cast, which bindgen cannot read.
pub const FI_ADDR_UNSPEC: fi_addr_t = u64::MAX;

/// The longest message that an endpoint takes. This option and the next three came with 1.22, and
/// earlier releases refuse them.
pub const FI_OPT_MAX_MSG_SIZE: c_int = 12;
/// The longest read or write.
pub const FI_OPT_MAX_RMA_SIZE: c_int = 14;
/// The longest message that may have [`FI_INJECT`].
pub const FI_OPT_INJECT_MSG_SIZE: c_int = 16;
/// The longest write that may have it.
pub const FI_OPT_INJECT_RMA_SIZE: c_int = 18;

/// Whether an `efa` endpoint's reads are packets that the target's process answers. It is a `bool`,
/// which came with 1.18.
pub const FI_OPT_EFA_EMULATED_READ: c_int = -(0xefa << 16) + 1;

/// Packs a release number, as `FI_VERSION` does.
pub const fn version(major: u32, minor: u32) -> u32 {
    major << 16 | minor
}

/// Writes a packed release number as `major.minor`.
pub fn version_text(version: u32) -> String {
    format!("{}.{}", version >> 16, version & 0xffff)
}

/// Calls a function in one of an object's tables, as the headers' inline functions do:
/// `fi_writemsg(ep, msg, flags)` is `call!(ep => rma.writemsg(ep, msg, flags))`.
/// An empty entry gives `-FI_ENOSYS`. Only those that `regenerate.sh` lists can be called.
///
/// It must be used in an `unsafe` block, with an open object that has that table.
#[macro_export]
macro_rules! call {
    ($object:expr => $table:ident . $function:ident ($($argument:expr),* $(,)?)) => {
        match (*(*$object).$table).$function {
            Some(function) => function($($argument),*) as isize,
            None => -($crate::FI_ENOSYS as isize),
        }
    };
}

type GetInfo = unsafe extern "C" fn(
    version: u32,
    node: *const c_char,
    service: *const c_char,
    flags: u64,
    hints: *const fi_info,
    info: *mut *mut fi_info,
) -> c_int;

type OpenFabric =
    unsafe extern "C" fn(*mut fi_fabric_attr, *mut *mut fid_fabric, *mut c_void) -> c_int;

/// The exported functions of a loaded libfabric.
#[derive(Clone, Copy, Debug)]
pub struct Library {
    /// What `fi_version` returned.
    pub version: u32,
    /// Lists the providers that fit some hints.
    pub fi_getinfo: GetInfo,
    /// Copies one entry, or makes an empty one from a null pointer.
    pub fi_dupinfo: unsafe extern "C" fn(*const fi_info) -> *mut fi_info,
    /// Frees a list of entries.
    pub fi_freeinfo: unsafe extern "C" fn(*mut fi_info),
    /// Opens a fabric.
    pub fi_fabric: OpenFabric,
    /// Describes a positive error number.
    pub fi_strerror: unsafe extern "C" fn(c_int) -> *const c_char,
}

impl Library {
    /// Loads the library for the life of the process: its providers leave threads and exit
    /// handlers behind, so it is never unloaded. The error says why it cannot be used.
    ///
    /// # Safety
    /// Loading runs the file's constructors, and a file that exports libfabric's names must be
    /// libfabric.
    pub unsafe fn load(path: &OsStr) -> Result<Self, String> {
        // SAFETY: the caller accepts the file's constructors.
        let library = unsafe { unix::Library::open(Some(path), RTLD_NOW | RTLD_LOCAL) };
        let library = library.map_err(|error| error.to_string())?;
        // SAFETY: `fi_version` has had this type in every release.
        let fi_version = unsafe { library.get::<extern "C" fn() -> u32>(b"fi_version\0") };
        let version = fi_version.map_err(|_| "it is not libfabric: it has no fi_version")?();
        if version < OLDEST_VERSION {
            let (found, oldest) = (version_text(version), version_text(OLDEST_VERSION));
            return Err(format!("it is version {found}, and {oldest} is needed"));
        }
        let handle = library.into_raw();
        // SAFETY: the handle stays open, and each field has the type that the 1.17 headers give
        // to that version of its symbol.
        unsafe {
            Ok(Self {
                version,
                fi_getinfo: symbol(handle, c"fi_getinfo", c"FABRIC_1.3")?,
                fi_dupinfo: symbol(handle, c"fi_dupinfo", c"FABRIC_1.3")?,
                fi_freeinfo: symbol(handle, c"fi_freeinfo", c"FABRIC_1.3")?,
                fi_fabric: symbol(handle, c"fi_fabric", c"FABRIC_1.1")?,
                fi_strerror: symbol(handle, c"fi_strerror", c"FABRIC_1.0")?,
            })
        }
    }

    /// Whether something in this process has loaded the library already.
    pub fn is_loaded(path: &OsStr) -> bool {
        // SAFETY: with `RTLD_NOLOAD` nothing is loaded, so no constructor runs.
        unsafe { unix::Library::open(Some(path), RTLD_NOW | libc::RTLD_NOLOAD) }.is_ok()
    }

    /// Describes an error number of either sign.
    pub fn describe(&self, code: isize) -> String {
        // SAFETY: `fi_strerror` takes any number, and returns a terminated string for each.
        let text = unsafe { CStr::from_ptr((self.fi_strerror)(code.unsigned_abs() as c_int)) };
        text.to_string_lossy().into_owned()
    }
}

/// Finds one version of a function. Plain `dlsym` would give the newest, which in later releases
/// expects longer structures than ours.
///
/// # Safety
/// `handle` must be an open library, and `F` the function's pointer type.
unsafe fn symbol<F>(handle: *mut c_void, name: &CStr, version: &CStr) -> Result<F, String> {
    // SAFETY: the handle is open and both strings are terminated.
    #[cfg(target_env = "gnu")]
    let address = unsafe { libc::dlvsym(handle, name.as_ptr(), version.as_ptr()) };
    // SAFETY: as above. Other C libraries have no versions; libfabric only appends fields.
    #[cfg(not(target_env = "gnu"))]
    let address = unsafe { libc::dlsym(handle, name.as_ptr()) };
    if address.is_null() {
        let (name, version) = (name.to_string_lossy(), version.to_string_lossy());
        return Err(format!("it has no {name}@{version}"));
    }
    // SAFETY: the caller says that `F` is a pointer to this function.
    Ok(unsafe { std::mem::transmute_copy(&address) })
}

/// Closes an object.
///
/// # Safety
/// It must be open, and is not used again if this succeeds.
pub unsafe fn fi_close(object: *mut fid) -> isize {
    // SAFETY: every open object has this table.
    unsafe { call!(object => ops.close(object)) }
}

/// Binds `other` to `object`, as `fi_ep_bind` and `fi_mr_bind` do.
///
/// # Safety
/// Both must be open.
pub unsafe fn fi_bind(object: *mut fid, other: *mut fid, flags: u64) -> isize {
    // SAFETY: every open object has this table.
    unsafe { call!(object => ops.bind(object, other, flags)) }
}

/// Gives an object a command, such as [`FI_ENABLE`].
///
/// # Safety
/// It must be open, and `argument` must be what the command expects.
pub unsafe fn fi_control(object: *mut fid, command: u32, argument: *mut c_void) -> isize {
    // SAFETY: every open object has this table, and the caller vouches for the argument.
    unsafe { call!(object => ops.control(object, command as c_int, argument)) }
}
