//! The functions of `adapter/core.h` that take the engine's fast paths.
//!
//! All but the first are only for a process without `MPI_THREAD_MULTIPLE`, and take no lock.
#![allow(unsafe_code)]

use taglane::raw::{Buffer, Context};

use crate::operation::{Operation, Outcome};
use crate::rank::{Rank, State};
use crate::tags;

/// # Safety
/// `base` must have `len` readable bytes.
#[inline(always)]
unsafe fn try_send(
    state: &mut State,
    context: u16,
    to: i32,
    tag: i32,
    base: *mut u8,
    len: usize,
) -> bool {
    // SAFETY: by the contract; the buffer is not kept.
    let buffer = unsafe { Buffer::contiguous(base, len) };
    match tags::fold(tag) {
        Ok(tag) => state
            .engine
            .try_send(Context::new(context), to as u32, tag, &buffer),
        Err(_) => false,
    }
}

/// # Safety
/// `base` must have `len` readable bytes.
#[unsafe(no_mangle)]
unsafe extern "C" fn tl_try_send_locked(
    rank: &Rank,
    context: u16,
    to: i32,
    tag: i32,
    base: *mut u8,
    len: usize,
) -> bool {
    // SAFETY: by the contract.
    rank.with(|state| unsafe { try_send(state, context, to, tag, base, len) })
}

/// # Safety
/// As for [`tl_try_send_locked`] and [`Rank::alone`].
#[unsafe(no_mangle)]
unsafe extern "C" fn tl_try_send(
    rank: &Rank,
    context: u16,
    to: i32,
    tag: i32,
    base: *mut u8,
    len: usize,
) -> bool {
    // SAFETY: by the contract.
    unsafe { rank.alone(|state| try_send(state, context, to, tag, base, len)) }
}

/// # Safety
/// As for [`Rank::alone`], and `base` must have `len` writable bytes.
#[unsafe(no_mangle)]
unsafe extern "C" fn tl_try_receive(
    rank: &Rank,
    context: u16,
    from: i32,
    wanted: i32,
    base: *mut u8,
    len: usize,
    outcome: *mut Outcome,
) -> bool {
    let Ok(tag) = tags::select(wanted) else {
        return false;
    };
    // SAFETY: by the contract. The buffer is not kept, and `outcome` is null or a local.
    unsafe {
        let (context, buffer) = (Context::new(context), Buffer::contiguous(base, len));
        let status =
            rank.alone(|state| state.engine.try_receive(context, from as u32, tag, &buffer));
        if let Some(status) = status.filter(|_| !outcome.is_null()) {
            outcome.write(Outcome::received(status, wanted));
        }
        status.is_some()
    }
}

/// # Safety
/// As for [`Rank::alone`], and the operation must be a contiguous receive that is not persistent.
#[unsafe(no_mangle)]
unsafe extern "C" fn tl_try_post(rank: &Rank, op: &mut Operation) -> bool {
    let work = |state: &mut State| {
        let (tag, cookie) = (tags::select(op.tag).ok()?, Some(op.cookie()));
        (state.engine).try_post(op.context(), op.peer as u32, tag, op.run(), cookie)
    };
    // SAFETY: by the contract.
    op.id = unsafe { rank.alone(work) };
    op.id.is_some()
}

/// # Safety
/// As for [`tl_try_post`].
#[unsafe(no_mangle)]
unsafe extern "C" fn tl_try_take(rank: &Rank, op: &mut Operation) -> bool {
    let work = |state: &mut State| {
        let tag = tags::select(op.tag).ok()?;
        (state.engine).try_take(op.context(), op.peer as u32, tag, &op.run())
    };
    // SAFETY: by the contract.
    let status = unsafe { rank.alone(work) };
    status
        .map(|status| op.outcome = Outcome::received(status, op.tag))
        .is_some()
}
