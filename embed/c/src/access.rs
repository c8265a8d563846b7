//! Atomics, layouts at both ends, and groups of accesses to a window.

use std::ffi::{c_int, c_void};

use taglane::raw::{AccessKind, AtomicNumber as Number, Foreign, UntypedAccess};
use taglane::{AccessGroup, Atomic, AtomicRoute, Target};

use crate::arguments::{check_array, rank_of, required};
use crate::error::{Result, invalid};
use crate::handles::{taglane_request, taglane_window};
use crate::objects::{Operation, call};
use crate::options::{check_start, is_immediate, layout_of, read, size_given, taglane_layout};
use crate::reduction::{
    TAGLANE_NUMBER_DOUBLE, TAGLANE_NUMBER_FLOAT, TAGLANE_NUMBER_INT32, TAGLANE_NUMBER_INT64,
    TAGLANE_NUMBER_UINT32, TAGLANE_NUMBER_UINT64,
};
use crate::shared::windows as shared;
use crate::table::is_shared;

/// The number stays as it is.
pub const TAGLANE_ATOMIC_READ: c_int = 1;
/// It becomes the operand.
pub const TAGLANE_ATOMIC_SWAP: c_int = 2;
/// It becomes the operand if it has the same bits as `*expected`.
pub const TAGLANE_ATOMIC_COMPARE_SWAP: c_int = 3;
/// It is combined with the operand. Integers wrap round, and floats have no bitwise operations.
pub const TAGLANE_ATOMIC_ADD: c_int = 4;
pub const TAGLANE_ATOMIC_MIN: c_int = 5;
pub const TAGLANE_ATOMIC_MAX: c_int = 6;
pub const TAGLANE_ATOMIC_AND: c_int = 7;
pub const TAGLANE_ATOMIC_OR: c_int = 8;
pub const TAGLANE_ATOMIC_XOR: c_int = 9;

/// A window's atomics are done by the origin's CPU, since every member's bytes are mapped.
pub const TAGLANE_ROUTE_MAPPED: c_int = 0;
/// They are done by the network's device.
pub const TAGLANE_ROUTE_DEVICE: c_int = 1;
/// Those on bytes that are not mapped are done by the target, during its calls into the library.
pub const TAGLANE_ROUTE_MESSAGES: c_int = 2;

/// The access writes `data` at the target.
pub const TAGLANE_ACCESS_PUT: c_int = 0;
/// It fills `data` from the target.
pub const TAGLANE_ACCESS_GET: c_int = 1;
/// It updates each number atomically, with its operand in `data`.
pub const TAGLANE_ACCESS_ACCUMULATE: c_int = 2;
/// It does that, and replaces each operand with the value that its number had.
pub const TAGLANE_ACCESS_GET_ACCUMULATE: c_int = 3;

/// One access of `taglane_window_access`.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct taglane_access {
    pub struct_size: usize,
    /// A `TAGLANE_ACCESS_*`.
    pub kind: c_int,
    /// The member, and the offset in its bytes.
    pub rank: c_int,
    pub offset: usize,
    /// The local bytes: `len` in one run, or those of `layout` unless that is NULL.
    pub data: *mut c_void,
    pub len: usize,
    pub layout: *const taglane_layout,
    /// Unless it is NULL, where the bytes of a put or get lie from `offset` on.
    pub target_layout: *const taglane_layout,
    /// Unless it is zero, the member is notified with `tag` once the access has taken effect.
    pub notifies: c_int,
    pub tag: c_int,
    /// For an accumulate: a `TAGLANE_NUMBER_*`, a `TAGLANE_ATOMIC_*`, and the one number that a
    /// compare-and-swap expects.
    pub number: c_int,
    pub op: c_int,
    pub expected: *const c_void,
    /// `TAGLANE_MODE_STANDARD` or `TAGLANE_MODE_IMMEDIATE`.
    pub mode: c_int,
}

/// # Safety
/// Unless it is null, `pointer` must point to such a number.
#[inline(always)]
unsafe fn bits_at(pointer: *const c_void, number: Number, name: &str) -> Result<u64> {
    required((!pointer.is_null()).then_some(()), name)?;
    // SAFETY: by the caller's contract.
    Ok(unsafe {
        match number.size() {
            4 => pointer.cast::<u32>().read_unaligned().into(),
            _ => pointer.cast::<u64>().read_unaligned(),
        }
    })
}

/// # Safety
/// As for [`bits_at`].
#[inline(always)]
unsafe fn atomic_of(
    number: c_int,
    op: c_int,
    expected: *const c_void,
) -> Result<(Number, Atomic<u64>)> {
    let number = match number {
        TAGLANE_NUMBER_INT32 => Number::I32,
        TAGLANE_NUMBER_UINT32 => Number::U32,
        TAGLANE_NUMBER_INT64 => Number::I64,
        TAGLANE_NUMBER_UINT64 => Number::U64,
        TAGLANE_NUMBER_FLOAT => Number::F32,
        TAGLANE_NUMBER_DOUBLE => Number::F64,
        _ => return Err(invalid!("there is no type of number {number}")),
    };
    let op = match op {
        TAGLANE_ATOMIC_READ => Atomic::Read,
        TAGLANE_ATOMIC_SWAP => Atomic::Swap,
        TAGLANE_ATOMIC_COMPARE_SWAP => {
            // SAFETY: by the caller's contract.
            Atomic::CompareSwap(unsafe { bits_at(expected, number, "expected") }?)
        }
        TAGLANE_ATOMIC_ADD => Atomic::Add,
        TAGLANE_ATOMIC_MIN => Atomic::Min,
        TAGLANE_ATOMIC_MAX => Atomic::Max,
        TAGLANE_ATOMIC_AND => Atomic::And,
        TAGLANE_ATOMIC_OR => Atomic::Or,
        TAGLANE_ATOMIC_XOR => Atomic::Xor,
        _ => return Err(invalid!("there is no atomic operation {op}")),
    };
    Ok((number, op))
}

/// # Safety
/// The pointers in `access` must be as the header says, and its data valid until it has ended.
unsafe fn check(access: &taglane_access) -> Result<UntypedAccess> {
    let mut target = Target::new(rank_of(access.rank)?, access.offset);
    if access.notifies != 0 {
        target = target.notify(access.tag);
    }
    if is_immediate(access.mode)? {
        target = target.immediate();
    }
    // SAFETY: by the caller's contract.
    let (here, layout) = unsafe { (layout_of(access.layout)?, layout_of(access.target_layout)?) };
    let (len, extent) = match &here {
        Some(here) => (here.byte_len(), isize::MAX as usize),
        None => (access.len, access.len),
    };
    // SAFETY: by the caller's contract.
    unsafe { check_start(access.data.cast(), len, "data", access.layout) }?;
    // SAFETY: by the caller's contract.
    let data = unsafe { Foreign::new(access.data.cast(), extent, here) };
    let kind = match access.kind {
        TAGLANE_ACCESS_PUT => AccessKind::Put,
        TAGLANE_ACCESS_GET => AccessKind::Get,
        TAGLANE_ACCESS_ACCUMULATE | TAGLANE_ACCESS_GET_ACCUMULATE if layout.is_some() => {
            return Err(invalid!("an accumulate takes no `target_layout`"));
        }
        kind @ (TAGLANE_ACCESS_ACCUMULATE | TAGLANE_ACCESS_GET_ACCUMULATE) => {
            // SAFETY: by the caller's contract.
            let (number, op) = unsafe { atomic_of(access.number, access.op, access.expected) }?;
            AccessKind::Atomic((number, op, kind == TAGLANE_ACCESS_GET_ACCUMULATE))
        }
        kind => return Err(invalid!("there is no kind of access {kind}")),
    };
    Ok(UntypedAccess {
        kind,
        data,
        target,
        layout,
    })
}

fn add(group: &mut AccessGroup<'_, u8, Foreign>, access: UntypedAccess) -> Result {
    let UntypedAccess { data, target, .. } = access;
    match (access.kind, access.layout) {
        (AccessKind::Put, None) => group.put(data, target)?,
        (AccessKind::Put, Some(layout)) => group.put(data, layout.at(target))?,
        (AccessKind::Get, None) => group.get(data, target)?,
        (AccessKind::Get, Some(layout)) => group.get(data, layout.at(target))?,
        (AccessKind::Atomic(op), _) => group.accumulate_untyped(op, data, target)?,
    }
    Ok(())
}

/// Starts `count` accesses to any members, in order. The request `local` completes when all their
/// data may be reused and that of gets is there; if it is NULL, the call waits for that. Unless it
/// is NULL, `remote` completes when all have taken effect at their targets. If one is refused, those
/// before it are completed and the rest are not made. On a shared window, any thread but the
/// worker's own may call it.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn taglane_window_access(
    window: taglane_window,
    accesses: *const taglane_access,
    count: usize,
    mut local: Option<&mut taglane_request>,
    mut remote: Option<&mut taglane_request>,
) -> c_int {
    call(|objects| {
        for request in [&mut local, &mut remote].into_iter().flatten() {
            request.id = 0;
        }
        check_array(accesses, count, "accesses")?;
        // SAFETY: the caller keeps to the header. The structs lie as far apart as they say.
        let mut checked = (0..count).map(|index| unsafe {
            let access = read(accesses.byte_add(index * size_given(accesses)?))?;
            check(&required(access, "accesses")?)
        });
        if is_shared(window.id) {
            let mut list = Vec::new();
            let listed = checked.try_for_each(|access| access.map(|access| list.push(access)));
            return shared::group(window.id, (list, listed), local, remote);
        }
        let (window, requests) = (objects.windows.entry(window.id)?, &mut objects.requests);
        // With room for both handles, nothing fails while the caller's data is in use.
        requests.reserve(2)?;
        let mut group = window.value.group()?;
        let added = checked.try_for_each(|access| add(&mut group, access?));
        let (reusable, visible) = group.into_requests();
        if added.is_err() {
            // The call's own error is the one to report.
            let _ = (reusable.wait(), visible.wait());
            return added;
        }
        let owner = window.owner;
        match local {
            Some(out) => requests.add(&mut out.id, owner, || Ok(Operation::Accesses(reusable)))?,
            None => _ = reusable.wait()?,
        }
        match remote {
            Some(out) => requests.add(&mut out.id, owner, || Ok(Operation::Flush(visible))),
            None => Ok(()),
        }
    })
}

/// Updates the number at `offset` of a member atomically, and leaves the value that it had in
/// `result`. If that is NULL the call need not wait, and the update has taken effect after a flush.
/// `operand` may be NULL for a read, and `expected` for all but a compare-and-swap. A rank's atomics
/// on one member take effect in the order of its calls.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn taglane_fetch_and_op(
    window: taglane_window,
    number: c_int,
    op: c_int,
    operand: *const c_void,
    expected: *const c_void,
    result: *mut c_void,
    rank: c_int,
    offset: usize,
) -> c_int {
    call(|objects| {
        let target = Target::new(rank_of(rank)?, offset);
        // SAFETY: the caller keeps to the header.
        unsafe {
            let (number, op) = atomic_of(number, op, expected)?;
            let operand = match op {
                Atomic::Read => 0,
                _ => bits_at(operand, number, "operand")?,
            };
            let op = (number, op, !result.is_null());
            let old = match is_shared(window.id) {
                true => shared::window(window.id)?
                    .0
                    .fetch_and_op_untyped(op, operand, target),
                false => objects
                    .windows
                    .get(window.id)?
                    .fetch_and_op_untyped(op, operand, target),
            }?;
            match number.size() {
                _ if result.is_null() => {}
                4 => result.cast::<u32>().write_unaligned(old as u32),
                _ => result.cast::<u64>().write_unaligned(old),
            }
        }
        Ok(())
    })
}

/// Gives the `TAGLANE_ROUTE_*` of a window's atomics.
#[unsafe(no_mangle)]
pub extern "C" fn taglane_window_atomic_route(
    window: taglane_window,
    route: Option<&mut c_int>,
) -> c_int {
    call(|objects| {
        *required(route, "route")? = match objects.windows.get(window.id)?.atomic_route() {
            AtomicRoute::Mapped => TAGLANE_ROUTE_MAPPED,
            AtomicRoute::Device => TAGLANE_ROUTE_DEVICE,
            _ => TAGLANE_ROUTE_MESSAGES,
        };
        Ok(())
    })
}
