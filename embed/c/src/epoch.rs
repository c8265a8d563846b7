//! A window's locks and other epochs. C has no guards, so each is forgotten and ended by a call.

use std::ffi::c_int;
use std::mem::forget;

use taglane::LockMode;

use crate::arguments::{const_array, duration_of, rank_of, source_of};
use crate::error::{Result, invalid};
use crate::handles::taglane_window;
use crate::objects::call;

/// The lock keeps out only the ranks that ask for it exclusively.
pub const TAGLANE_LOCK_SHARED: c_int = 1;
/// The lock keeps out every other rank.
pub const TAGLANE_LOCK_EXCLUSIVE: c_int = 2;

/// # Safety
/// As for [`const_array`].
unsafe fn group_of(ranks: *const c_int, count: usize) -> Result<Vec<u32>> {
    // SAFETY: by the caller's contract.
    let ranks = unsafe { const_array(ranks, count, "ranks") }?;
    ranks.iter().map(|&rank| rank_of(rank)).collect()
}

/// Waits for a member's lock, or with `TAGLANE_ANY` for a shared lock on every member. Ranks get it
/// in the order in which they ask. From now until the next fence, each of this rank's accesses needs
/// a lock on its target or `taglane_window_start`.
#[unsafe(no_mangle)]
pub extern "C" fn taglane_window_lock(window: taglane_window, rank: c_int, mode: c_int) -> c_int {
    call(|objects| {
        let window = objects.windows.get(window.id)?;
        forget(match (source_of(rank)?, mode) {
            (Some(rank), TAGLANE_LOCK_SHARED) => window.lock(rank, LockMode::Shared),
            (Some(rank), TAGLANE_LOCK_EXCLUSIVE) => window.lock(rank, LockMode::Exclusive),
            (None, TAGLANE_LOCK_SHARED) => window.lock_all(),
            (None, TAGLANE_LOCK_EXCLUSIVE) => {
                return Err(invalid!("a lock on all members is shared"));
            }
            _ => return Err(invalid!("a lock has no mode {mode}")),
        }?);
        Ok(())
    })
}

/// Flushes a member and releases its lock. `rank` is as it was for the lock.
#[unsafe(no_mangle)]
pub extern "C" fn taglane_window_unlock(window: taglane_window, rank: c_int) -> c_int {
    call(|objects| Ok(objects.windows.get(window.id)?.end_lock(source_of(rank)?)?))
}

/// Lets `count` members start their accesses to this rank. It waits for nobody.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn taglane_window_post(
    window: taglane_window,
    ranks: *const c_int,
    count: usize,
) -> c_int {
    call(|objects| {
        // SAFETY: the caller keeps to the header.
        let origins = unsafe { group_of(ranks, count) }?;
        Ok(objects.windows.get(window.id)?.post(&origins).map(forget)?)
    })
}

/// Waits until `count` members have posted for this rank, which may then access them.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn taglane_window_start(
    window: taglane_window,
    ranks: *const c_int,
    count: usize,
) -> c_int {
    call(|objects| {
        // SAFETY: the caller keeps to the header.
        let targets = unsafe { group_of(ranks, count) }?;
        Ok(objects
            .windows
            .get(window.id)?
            .start(&targets)
            .map(forget)?)
    })
}

/// Flushes the members that were started, and tells them that this rank has finished.
#[unsafe(no_mangle)]
pub extern "C" fn taglane_window_complete(window: taglane_window) -> c_int {
    call(|objects| Ok(objects.windows.get(window.id)?.end_access()?))
}

/// Waits until every member that was posted for has completed. Afterwards this rank sees all that
/// they did.
#[unsafe(no_mangle)]
pub extern "C" fn taglane_window_wait(window: taglane_window, timeout_ns: i64) -> c_int {
    call(|objects| Ok((objects.windows.get(window.id)?).end_exposure(duration_of(timeout_ns)?)?))
}
