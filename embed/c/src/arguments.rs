//! Checking C's ranks, tags, timeouts and pointers.

use std::ffi::{c_int, c_void};
use std::time::Duration;

use taglane::raw::{EitherTag, TagFilter};
use taglane::{NULL_RANK, RuntimeTag, Storage};

use crate::error::{Result, invalid};

/// The rank that is nobody: a send to it or a receive from it completes at once. Like the other
/// special values it is far from zero, so that a stray -1 is an error.
pub const TAGLANE_NULL_RANK: c_int = -2147483647 - 1;
/// Any source, or any tag.
pub const TAGLANE_ANY: c_int = -2147483647;
/// The tag of a put or get that notifies nobody.
pub const TAGLANE_NO_TAG: c_int = -2147483646;
/// The largest tag. The smallest is zero.
pub const TAGLANE_MAX_TAG: c_int = 8388607;
/// A runtime's own tags are this minus 1 to 8,387,584, and `TAGLANE_ANY` never matches one. They
/// serve messages, lanes and halo plans. Reports and errors show them as -1 and so on.
pub const TAGLANE_RUNTIME_TAGS: c_int = -1073741824;
/// The timeout that never passes. Others are in nanoseconds.
pub const TAGLANE_FOREVER: i64 = -1;
/// The timeout that makes a wait a test: it polls, and never sleeps.
pub const TAGLANE_NOW: i64 = 0;

const _: () = assert!(TAGLANE_NULL_RANK as u32 == NULL_RANK && TAGLANE_MAX_TAG == taglane::MAX_TAG);

#[inline(always)]
pub(crate) fn rank_of(rank: c_int) -> Result<u32> {
    match rank {
        0.. | TAGLANE_NULL_RANK => Ok(rank as u32),
        TAGLANE_ANY => Err(invalid!("this call needs one rank, not TAGLANE_ANY")),
        _ => Err(invalid!("rank {rank} is negative")),
    }
}

/// Refuses a rank that is neither in a communicator of `size` ranks nor the null rank.
pub(crate) fn check_member(rank: u32, size: u32) -> Result {
    match rank < size || rank == NULL_RANK {
        true => Ok(()),
        false => Err(invalid!(
            "rank {rank} is not in a communicator of {size} ranks"
        )),
    }
}

#[inline(always)]
pub(crate) fn source_of(rank: c_int) -> Result<Option<u32>> {
    (rank != TAGLANE_ANY).then(|| rank_of(rank)).transpose()
}

#[inline(always)]
pub(crate) fn tag_of(tag: c_int) -> EitherTag {
    // Any other negative number stays a program's tag, and is refused as that.
    const LOWEST: c_int = TAGLANE_RUNTIME_TAGS - TAGLANE_MAX_TAG;
    match tag {
        LOWEST..TAGLANE_RUNTIME_TAGS => EitherTag::Runtime(RuntimeTag(tag - TAGLANE_RUNTIME_TAGS)),
        _ => EitherTag::User(tag),
    }
}

#[inline(always)]
pub(crate) fn filter_of(tag: c_int) -> TagFilter {
    TagFilter((tag != TAGLANE_ANY).then(|| tag_of(tag)))
}

#[inline(always)]
pub(crate) fn duration_of(timeout_ns: i64) -> Result<Option<Duration>> {
    match timeout_ns {
        TAGLANE_FOREVER => Ok(None),
        TAGLANE_NOW.. => Ok(Some(Duration::from_nanos(timeout_ns as u64))),
        _ => Err(invalid!(
            "a timeout of {timeout_ns} ns is negative, and not TAGLANE_FOREVER"
        )),
    }
}

/// A pointer argument that may not be null.
#[inline(always)]
pub(crate) fn required<P>(pointer: Option<P>, name: &str) -> Result<P> {
    pointer.ok_or_else(|| invalid!("`{name}` is a null pointer"))
}

/// An array, which may be null only if it is empty.
///
/// # Safety
/// Unless it is null, `start` must point to `count` elements that nothing else uses during `'a`.
#[inline(always)]
pub(crate) unsafe fn array<'a, T>(start: *mut T, count: usize, name: &str) -> Result<&'a mut [T]> {
    if count == 0 {
        return Ok(&mut []);
    }
    check_array(start, count, name)?;
    // SAFETY: by the caller's contract.
    Ok(unsafe { std::slice::from_raw_parts_mut(start, count) })
}

/// As [`array`], for one that is only read.
///
/// # Safety
/// Unless it is null, `start` must point to `count` elements that do not change during `'a`.
#[inline(always)]
pub(crate) unsafe fn const_array<'a, T>(
    start: *const T,
    count: usize,
    name: &str,
) -> Result<&'a [T]> {
    if count == 0 {
        return Ok(&[]);
    }
    check_array(start, count, name)?;
    // SAFETY: by the caller's contract.
    Ok(unsafe { std::slice::from_raw_parts(start, count) })
}

#[inline(always)]
pub(crate) fn check_array<T>(start: *const T, count: usize, name: &str) -> Result {
    if start.is_null() && count != 0 {
        return Err(invalid!(
            "`{name}` is a null pointer with a length of {count}"
        ));
    }
    if count > isize::MAX as usize / size_of::<T>() {
        return Err(invalid!(
            "a length of {count} for `{name}` is more than any memory holds"
        ));
    }
    Ok(())
}

/// The caller's own memory for a lane, field or window, unless the pointer is null.
///
/// # Safety
/// As for [`Storage::from_raw_parts`], but for null.
pub(crate) unsafe fn storage_of(memory: *mut c_void, len: usize) -> Option<Storage<u8>> {
    // SAFETY: by the caller's contract.
    (!memory.is_null()).then(|| unsafe { Storage::from_raw_parts(memory.cast(), len) })
}
