//! What can be told of an MPI library that the program itself uses, and that has the same launcher.
#![allow(unsafe_code)]

use std::env;
use std::ffi::c_int;

use libloading::os::unix::{Library, RTLD_LAZY};

/// The program, and the MPI libraries that it has loaded. An interpreter loads MPI
/// without making its names global.
fn scopes() -> impl Iterator<Item = Library> {
    const FILES: [&str; 3] = ["libmpi.so.40", "libmpi.so.12", "libmpich.so.12"];
    // SAFETY: with this flag nothing is loaded, and so nothing is run.
    let find = |file| unsafe { Library::open(Some(file), RTLD_LAZY | libc::RTLD_NOLOAD) }.ok();
    FILES.into_iter().filter_map(find).chain([Library::this()])
}

fn exports(library: &Library, name: &str) -> bool {
    // SAFETY: the address is not used.
    unsafe { library.get::<*const ()>(name.as_bytes()) }.is_ok()
}

/// The flag that `MPI_Initialized` or `MPI_Finalized` gives, if the library has that.
fn flag(library: &Library, function: &str) -> bool {
    let mut flag = 0;
    // SAFETY: the standard gives both this type, and allows them at any time on any thread.
    unsafe {
        let query = library.get::<unsafe extern "C" fn(&mut c_int) -> c_int>(function.as_bytes());
        query.is_ok_and(|query| query(&mut flag) == 0 && flag != 0)
    }
}

/// Whether MPICH or one of its descendants has been started.
pub(super) fn has_mpich_started() -> bool {
    scopes().any(|library| exports(&library, "MPIR_Dup_fn") && flag(&library, "MPI_Initialized"))
}

/// Whether any MPI has been started and ended.
pub(super) fn has_mpi_ended() -> bool {
    scopes().any(|library| flag(&library, "MPI_Finalized"))
}

/// Whether Open MPI 5 or later is in this process, or is what an interpreter would load.
pub(super) fn may_use_open_mpi_5() -> bool {
    const INTERPRETERS: [&str; 3] = ["Py_Initialize", "jl_init", "Rf_eval"];

    let has = |name| scopes().any(|library| exports(&library, name));
    has("ompi_mpi_instance_null")
        || !has("MPI_Init") && INTERPRETERS.into_iter().any(has) && is_open_mpi_5_at_hand()
}

/// Whether its launcher has started this process, or the first Open MPI on the path lacks the daemon
/// of earlier releases. Those must not be taken for it: they fail after a client has disconnected.
fn is_open_mpi_5_at_hand() -> bool {
    let path = env::var_os("PATH").unwrap_or_default();
    let first = env::split_paths(&path).find(|folder| folder.join("ompi_info").exists());
    env::var_os("PRTE_LAUNCHED").is_some() || first.is_some_and(|it| !it.join("orted").exists())
}
