//! What can be told of an MPI library that the program itself uses, and that has the same launcher.
#![allow(unsafe_code)]

use std::ffi::{c_int, c_void};
use std::ptr::NonNull;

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

/// Whether the program has loaded any MPI, whether or not it has started it.
pub(super) fn is_mpi_loaded() -> bool {
    scopes().any(|library| exports(&library, "MPI_Init"))
}

/// Whether the program is an interpreter, whose script may yet load an MPI.
pub(super) fn is_interpreter() -> bool {
    let has = |name| exports(&Library::this(), name);
    ["Py_Initialize", "jl_init", "Rf_eval"].into_iter().any(has)
}

/// A variable of Open MPI 5 or later, if the program has loaded that.
pub(super) fn open_mpi_5_variable(name: &str) -> Option<NonNull<c_void>> {
    let library = scopes().find(|library| exports(library, "ompi_mpi_instance_null"))?;
    // SAFETY: the symbol is taken only for an address.
    NonNull::new(*unsafe { library.get::<*mut c_void>(name.as_bytes()) }.ok()?)
}
