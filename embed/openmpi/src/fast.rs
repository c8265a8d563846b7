//! The functions of `adapter/core.h` that take the engine's fast paths.
#![allow(unsafe_code)]

use std::ffi::c_void;

use taglane::raw::{Buffer, Context, Id, MessageId};

use crate::operation::{Operation, Outcome, collect, source};
use crate::rank::{Rank, State};
use crate::tags::{self, ANY_TAG};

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
    rank.with_lock(
        #[inline(always)]
        // SAFETY: by the contract.
        move |state, _| unsafe { try_send(state, context, to, tag, base, len) },
    )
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
/// `base` must have `len` writable bytes.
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
        let received = rank.with_if_alone(
            #[inline(always)]
            move |state| {
                let status = state
                    .engine
                    .try_receive(context, from as u32, tag, &buffer)?;
                if !outcome.is_null() {
                    outcome.write(Outcome::received(status, wanted));
                }
                Some(())
            },
        );
        received.is_some()
    }
}

/// # Safety
/// The operation must be live, contiguous, a receive and not persistent.
#[unsafe(no_mangle)]
unsafe extern "C" fn tl_try_post(rank: &Rank, op: *mut Operation) -> bool {
    rank.with(
        #[inline(always)]
        move |state| {
            // SAFETY: by the contract. The reference lasts only while the engine is held.
            let op = unsafe { &mut *op };
            let (cookie, Ok(tag)) = (Some(op.cookie()), tags::select(op.tag)) else {
                return false;
            };
            op.id = (state.engine).try_post(op.context(), op.peer as u32, tag, op.run(), cookie);
            op.id.is_some()
        },
    )
}

/// # Safety
/// The operation must be live.
#[unsafe(no_mangle)]
unsafe extern "C" fn tl_try_await(rank: &Rank, op: *mut Operation) -> *mut Operation {
    let ended = rank.with_if_alone(
        #[inline(always)]
        move |state| {
            // SAFETY: by the contract, and the id changes only while the engine is held.
            state.engine.try_await(unsafe { (*op).id }?);
            Some(collect(state))
        },
    );
    ended.unwrap_or(std::ptr::null_mut())
}

/// # Safety
/// As for [`tl_try_post`].
#[unsafe(no_mangle)]
unsafe extern "C" fn tl_try_take(rank: &Rank, op: &mut Operation) -> bool {
    let status = rank.with(
        #[inline(always)]
        |state| {
            let tag = tags::select(op.tag).ok()?;
            (state.engine).try_take(op.context(), op.peer as u32, tag, &op.run())
        },
    );
    status
        .map(|status| op.outcome = Outcome::received(status, op.tag))
        .is_some()
}

/// # Safety
/// `base` must have `len` writable bytes, and `outcome` must be writable.
#[unsafe(no_mangle)]
unsafe extern "C" fn tl_try_take_message(
    rank: &Rank,
    message: Option<Id>,
    base: *mut u8,
    len: usize,
    outcome: *mut Outcome,
) -> bool {
    // SAFETY: by the contract. The buffer is not kept.
    unsafe {
        let buffer = Buffer::contiguous(base, len);
        let status = rank.with(
            #[inline(always)]
            move |state| (state.engine).try_take_message(MessageId(message?), &buffer),
        );
        (status.map(|status| outcome.write(Outcome::received(status, ANY_TAG)))).is_some()
    }
}

#[unsafe(no_mangle)]
extern "C" fn tl_try_probe_in_vain(rank: &Rank, context: u16, from: i32, tag: i32) -> bool {
    let (context, from) = (Context::new(context), source(from));
    let Ok(tag) = tags::select(tag) else {
        return false;
    };
    let in_vain = rank.with_if_alone(
        #[inline(always)]
        move |state| (state.engine.try_probe_in_vain(context, from, tag)).then_some(()),
    );
    in_vain.is_some()
}

/// # Safety
/// `outcome` must be writable.
#[unsafe(no_mangle)]
unsafe extern "C" fn tl_try_claim(
    rank: &Rank,
    context: u16,
    from: i32,
    wanted: i32,
    outcome: *mut Outcome,
) -> Option<Id> {
    let (context, from, tag) = (
        Context::new(context),
        source(from),
        tags::select(wanted).ok()?,
    );
    rank.with_if_alone(
        #[inline(always)]
        move |state| {
            let (message, status) = state.engine.try_claim(context, from, tag)?;
            // SAFETY: by the contract.
            unsafe { outcome.write(Outcome::received(status, wanted)) };
            Some(message.0)
        },
    )
}

#[unsafe(no_mangle)]
extern "C" fn tl_with_pool(rank: &Rank, work: extern "C" fn(*mut c_void), argument: *mut c_void) {
    let _guard = rank.pool.lock();
    work(argument);
}
