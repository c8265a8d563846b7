//! The functions of `adapter/core.h`, which documents them.
#![allow(unsafe_code)]

use std::ffi::{CStr, c_char};
use std::io::Write;

use taglane::raw::{Context, Id, Identity, Members, MessageId, warn};
use taglane::{Error, Result};
use taglane_sys::environment::Environment;

use crate::host::Host;
use crate::operation::{Operation, Outcome, SendMode, collect, destination, source};
use crate::rank::{Rank, State, is_finalized};
use crate::tags;
use crate::wait::{Pattern, Wait};

/// # Safety
/// `entry` must be a string that is never freed or changed.
#[unsafe(no_mangle)]
unsafe extern "C" fn tl_add_to_environment(entry: *const c_char) {
    let environment = Environment::save();
    // SAFETY: by the contract.
    environment.add_defaults(&[unsafe { CStr::from_ptr(entry) }]);
    environment.keep();
}

#[unsafe(no_mangle)]
extern "C" fn tl_open(
    host: &Host,
    rank: u32,
    size: u32,
    networks: bool,
    threaded: bool,
) -> Option<Box<Rank>> {
    host.guard(|| {
        Rank::open(*host, rank, size, networks, threaded)
            .map_err(|error| warn(format_args!("rank {rank} cannot start: {error}")))
            .map(Box::new)
            .ok()
    })
}

#[unsafe(no_mangle)]
extern "C" fn tl_open_networks_if_needed(rank: &Rank) -> bool {
    let address = rank.with(|state| state.engine.open_networks_if_needed());
    // SAFETY: the callback only reads the given range.
    address.is_none_or(|address| unsafe { (rank.host.publish)(address.as_ptr(), address.len()) })
}

/// # Safety
/// `rank` must come from `tl_open`, and is freed.
#[unsafe(no_mangle)]
unsafe extern "C" fn tl_close(rank: *mut Rank) {
    // SAFETY: the rank is live. Buffers point into it, so it is not made a box again just yet.
    let host = unsafe {
        (*rank).with(|state| state.engine.close().unwrap_or_else(|e| state.report(e)));
        (*rank).host
    };
    // SAFETY: it came from a box, and nothing uses it after this.
    host.guard(|| drop(unsafe { Box::from_raw(rank) }));
}

/// # Safety
/// `rank` must come from `tl_open`, and no other thread may be using it.
#[unsafe(no_mangle)]
unsafe extern "C" fn tl_admit_threads(rank: *mut Rank) -> bool {
    // SAFETY: by the contract. Buffers point at its host, so no reference covers all of it.
    unsafe {
        let admitted = (*rank).host.guard(|| (*rank).state.admit_threads());
        (*rank).threaded = admitted.map_err(warn).is_ok();
        (*rank).threaded
    }
}

/// # Safety
/// `members` must be null or hold `size` identities.
#[unsafe(no_mangle)]
unsafe extern "C" fn tl_open_context(
    rank: &Rank,
    context: u16,
    own_rank: u32,
    members: *const Identity,
    size: u32,
) -> bool {
    rank.with(|state| {
        let (engine, context) = (&mut state.engine, Context::new(context));
        let opened = match members.is_null() {
            true => engine.open_context(context, own_rank, Members::First(size)),
            false => {
                // SAFETY: by the contract.
                let members = unsafe { std::slice::from_raw_parts(members, size as usize) };
                engine.open_context_with_guests(context, own_rank, members)
            }
        };
        opened.map_err(|error| state.report(error)).is_ok()
    })
}

#[unsafe(no_mangle)]
extern "C" fn tl_close_context(rank: &Rank, context: u16) {
    rank.with(|state| state.engine.close_context(Context::new(context)));
}

/// Runs `work` on an operation. The reference exists only under the lock, because another thread
/// may end the operation as soon as that is released.
///
/// # Safety
/// The operation must be live, and filled in as `adapter/core.h` says.
#[inline(always)]
pub unsafe fn with_operation<T>(
    rank: &Rank,
    operation: *mut Operation,
    work: impl FnOnce(&mut State, &mut Operation) -> T,
) -> T {
    // SAFETY: by the contract.
    rank.with(move |state| work(state, unsafe { &mut *operation }))
}

/// # Safety
/// As for [`with_operation`].
#[unsafe(no_mangle)]
unsafe extern "C" fn tl_send(rank: &Rank, operation: *mut Operation) -> bool {
    let work = |state: &mut State, op: &mut Operation| {
        let (context, to, buffer) = (op.context(), destination(op.peer), op.buffer(&rank.host));
        let tag = tags::fold(op.tag).map_err(Error::from);
        let is_blocking = op.mode == SendMode::Blocking;
        op.is_send = true;
        let made = tag.and_then(|tag| match op.persistent {
            true => state.engine.send_init(context, to, tag, buffer, op.mode()),
            false if is_blocking => {
                (state.engine).start_blocking_send((context, to, tag), buffer, op.mode())
            }
            false => state.engine.isend(context, to, tag, buffer, op.mode()),
        });
        let blocking = is_blocking && made.is_ok();
        let ended = op.adopt(state, made);
        if ended && blocking {
            state.engine.await_connection(context, to);
        }
        ended
    };
    // SAFETY: by the contract.
    unsafe { with_operation(rank, operation, work) }
}

/// # Safety
/// As for [`with_operation`].
#[unsafe(no_mangle)]
#[inline(never)]
unsafe extern "C" fn tl_receive(rank: &Rank, operation: *mut Operation) -> bool {
    let work = |state: &mut State, op: &mut Operation| {
        let (context, from, buffer) = (op.context(), source(op.peer), op.buffer(&rank.host));
        let tag = tags::select(op.tag).map_err(Error::from);
        op.is_send = false;
        let made = tag.and_then(|tag| match op.persistent {
            true => state.engine.recv_init(context, from, tag, buffer),
            false => state.engine.irecv(context, from, tag, buffer),
        });
        op.adopt(state, made)
    };
    // SAFETY: by the contract.
    unsafe { with_operation(rank, operation, work) }
}

/// # Safety
/// As for [`with_operation`].
#[unsafe(no_mangle)]
unsafe extern "C" fn tl_receive_message(
    rank: &Rank,
    operation: *mut Operation,
    message: Option<Id>,
) -> bool {
    let work = |state: &mut State, op: &mut Operation| {
        let (message, buffer) = (message.ok_or(Error::Stale), op.buffer(&rank.host));
        let made = message.and_then(|id| state.engine.receive_message(MessageId(id), buffer));
        op.adopt(state, made)
    };
    // SAFETY: by the contract.
    unsafe { with_operation(rank, operation, work) }
}

/// `struct tl_starts`.
#[repr(C)]
struct Starts {
    counts: [usize; 2],
    operations: [[*mut Operation; 64]; 2],
}

/// # Safety
/// `starts` must hold persistent operations, each as for [`with_operation`].
#[unsafe(no_mangle)]
unsafe extern "C" fn tl_start_all(
    rank: &Rank,
    starts: *const Starts,
    sent: &mut *mut Operation,
) -> *mut Operation {
    // SAFETY: by the contract. Each reference lasts only while the engine is held.
    let operation = |op: *mut Operation| unsafe { &mut *op };
    let kind = |is_send: bool| {
        let index = usize::from(is_send);
        // SAFETY: by the contract, so many entries are filled in.
        let all = unsafe {
            let first = (&raw const (*starts).operations[index]).cast::<*mut Operation>();
            std::slice::from_raw_parts(first, (*starts).counts[index])
        };
        all.iter().filter_map(|&op| Some((operation(op).id?, op)))
    };
    rank.with(|state| {
        let mut refused = Vec::new();
        let ended = |op, started| match started {
            Ok(()) => operation(op).link(sent),
            Err(error) => refused.push((op, error)),
        };
        state.engine.start_all(kind(true), kind(false), ended);
        let mut ended = collect(state);
        while let Some((op, error)) = refused.pop() {
            operation(op).fail(state, error);
            operation(op).link(&mut ended);
        }
        ended
    })
}

/// # Safety
/// As for [`with_operation`].
#[unsafe(no_mangle)]
unsafe extern "C" fn tl_cancel(rank: &Rank, operation: *mut Operation) -> *mut Operation {
    rank.with(|state| {
        // SAFETY: by the contract, and the id changes only under the lock.
        if let Some(id) = unsafe { (*operation).id } {
            // The one error is a stale handle, which means that it is too late.
            let _ = state.engine.cancel(id);
        }
        collect(state)
    })
}

#[unsafe(no_mangle)]
extern "C" fn tl_free(rank: &Rank, id: Option<Id>) {
    rank.with(|state| id.map(|id| state.engine.free(id)));
}

/// # Safety
/// `outcome` must be writable.
#[unsafe(no_mangle)]
unsafe extern "C" fn tl_probe(
    rank: &Rank,
    pattern: Pattern,
    mut message: Option<&mut u64>,
    outcome: *mut Outcome,
    ended: Option<&mut *mut Operation>,
) -> bool {
    let (context, from) = (Context::new(pattern.context), source(pattern.from));
    let mut look = move |state: &mut State| -> Result<_> {
        let tag = tags::select(pattern.tag)?;
        let Some(message) = &mut message else {
            return state.engine.peek(context, from, tag);
        };
        let claimed = state.engine.claim_message(context, from, tag)?;
        Ok(claimed.map(|(id, status)| {
            **message = id.0.bits();
            status
        }))
    };
    let blocks = ended.is_none();
    let mut answer = move |state: &mut State| {
        let found = match look(state) {
            Ok(None) => return false,
            // Another job may finalize while this one still looks for its messages.
            Err(error) if !blocks && is_finalized(&error) => return false,
            Ok(Some(status)) => Outcome::of(status, pattern.tag),
            Err(error) => Outcome::failed(state, error, pattern.tag),
        };
        // SAFETY: by the contract.
        unsafe { outcome.write(found) };
        true
    };
    rank.state.let_others_in();
    // Each call that a network's poll returns through is mispredicted, so this makes none.
    rank.with(
        #[inline(always)]
        move |state| {
            let Some(ended) = ended else {
                return answer(state);
            };
            if state.engine.has_unexpected() && answer(state) {
                return true;
            }
            // A message that the first poll brings is reported at once, as one that had waited is.
            let busy = state.engine.progress_once();
            let found = answer(state)
                || busy && {
                    state.engine.progress_on();
                    answer(state)
                };
            *ended = collect(state);
            found
        },
    )
}

#[unsafe(no_mangle)]
extern "C" fn tl_put_back(rank: &Rank, message: Option<Id>) {
    rank.with(|state| message.map(|id| state.engine.unclaim_message(MessageId(id))));
}

#[unsafe(no_mangle)]
extern "C" fn tl_progress(rank: &Rank, busy: &mut bool) -> *mut Operation {
    rank.state.let_others_in();
    rank.with(|state| {
        *busy = state.engine.progress();
        collect(state)
    })
}

#[unsafe(no_mangle)]
extern "C" fn tl_turn(rank: &Rank, wait: &mut Wait) -> *mut Operation {
    rank.host.guard(|| wait.turn(rank))
}

#[unsafe(no_mangle)]
extern "C" fn tl_wake(rank: &Rank) {
    rank.host.guard(|| rank.state.lock().wake_all());
}

#[unsafe(no_mangle)]
extern "C" fn tl_dump(rank: &Rank) {
    let report = rank.with(|state| state.engine.report());
    let _ = std::io::stderr().write_all(report.as_bytes());
}
