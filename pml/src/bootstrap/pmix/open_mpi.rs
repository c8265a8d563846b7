//! Letting Open MPI 5 start in a process that is already connected to PMIx.
//!
//! It asks `PMIx_Initialized`, and skips `PMIx_Init` if that says yes. It then lacks its own name,
//! which that call would have stored. So the name is stored for it: at once if it is loaded, and
//! otherwise when it asks.
#![allow(unsafe_code)]

use std::ffi::c_int;
use std::ptr::NonNull;
use std::sync::{Arc, OnceLock};

use super::library::{Api, Process};
use crate::bootstrap::programs_mpi::{is_interpreter, is_mpi_loaded, open_mpi_5_variable};
use crate::error::warn;

/// Where `myprocid` is in `opal_process_info_t`.
const NAME_OFFSET: usize = 8;

static LIBRARY: OnceLock<Arc<Api>> = OnceLock::new();
static OWN: OnceLock<Process> = OnceLock::new();

/// Has an MPI library that is loaded later put its question to us.
pub(super) fn expect(api: &Arc<Api>) {
    if is_mpi_loaded() || LIBRARY.set(Arc::clone(api)).is_err() {
        return;
    }
    // Most programs load no MPI, so a system that forbids this is no reason to fail.
    match api.replace_is_initialized(answer) {
        Err(why) if is_interpreter() => warn(format_args!(
            "PMIx_Initialized cannot be replaced ({why}), so Open MPI 5 would fail to start if it \
             were loaded now; load MPI before the first worker opens"
        )),
        _ => {}
    }
}

/// Makes this process's name known to Open MPI 5, now or when that starts.
pub(super) fn introduce(own: Process) {
    store(*OWN.get_or_init(|| own));
}

extern "C" fn answer() -> c_int {
    if let Some(&own) = OWN.get() {
        store(own);
    }
    LIBRARY.get().is_some_and(|api| api.is_initialized()).into()
}

/// Whether Open MPI 5 has a name. Until we give it one, that shows that it has been started.
pub(super) fn has_name() -> bool {
    // SAFETY: as `name` says.
    name().is_some_and(|name| unsafe { name.read() } != Process::UNSET)
}

fn store(own: Process) {
    let Some(name) = name() else { return };
    // SAFETY: as `name` says.
    match unsafe { name.read() } {
        // SAFETY: another layout would not have these 260 bytes here.
        Process::UNSET => unsafe { name.write(own) },
        known if known.rank == own.rank && known.namespace() == own.namespace() => {}
        _ => warn("this release of Open MPI is unknown, and may fail to start after a worker"),
    }
}

/// Where Open MPI 5 keeps its name. That can be read: the variable is longer in every release, and
/// Open MPI writes it only while it starts, which it may not do while a worker opens.
fn name() -> Option<NonNull<Process>> {
    let info = open_mpi_5_variable("opal_process_info")?;
    // SAFETY: the offset is inside the variable.
    Some(unsafe { info.byte_add(NAME_OFFSET) }.cast())
}
