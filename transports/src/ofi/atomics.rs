//! A provider's fetching atomics. Each has its arguments in its slot's frame.
//!
//! ```text
//! 0           8         16
//! | old value | operand | value to compare |
//! ```
#![allow(unsafe_code)]

use std::ffi::c_void;

use ofi_sys::{self as sys, call, fi_addr_t};
use taglane_sys::float::Untrapped;

use super::endpoint::{Buffer, Endpoint};
use super::memory::RemoteKey;
use crate::{Atomic, AtomicOp, Atomics, Outcome, Result, Width};

fn encode(width: Width, op: AtomicOp) -> (sys::fi_datatype, sys::fi_op) {
    let is_signed = matches!(op, AtomicOp::SignedMin | AtomicOp::SignedMax);
    let datatype = match (width, is_signed) {
        (Width::Bits32, true) => sys::FI_INT32,
        (Width::Bits32, false) => sys::FI_UINT32,
        (Width::Bits64, true) => sys::FI_INT64,
        (Width::Bits64, false) => sys::FI_UINT64,
    };
    let op = match op {
        AtomicOp::Read => sys::FI_ATOMIC_READ,
        AtomicOp::Swap => sys::FI_ATOMIC_WRITE,
        AtomicOp::CompareSwap => sys::FI_CSWAP,
        AtomicOp::Add => sys::FI_SUM,
        AtomicOp::And => sys::FI_BAND,
        AtomicOp::Or => sys::FI_BOR,
        AtomicOp::Xor => sys::FI_BXOR,
        AtomicOp::SignedMin | AtomicOp::UnsignedMin => sys::FI_MIN,
        AtomicOp::SignedMax | AtomicOp::UnsignedMax => sys::FI_MAX,
    };
    (datatype, op)
}

/// Asks an open endpoint which it has.
pub(super) fn offered(endpoint: &Endpoint) -> Atomics {
    if !endpoint.profile.has_atomics {
        return Atomics::NONE;
    }
    Atomics::matching(|width, op| {
        let (ep, (datatype, op), mut count) = (endpoint.handle(), encode(width, op), 0);
        // SAFETY: the endpoint is open with atomics, and `count` is a valid place for the result.
        let code = unsafe {
            match op {
                sys::FI_CSWAP => call!(ep => atomic.compwritevalid(ep, datatype, op, &mut count)),
                _ => call!(ep => atomic.readwritevalid(ep, datatype, op, &mut count)),
            }
        };
        code == 0 && count > 0
    })
}

/// Posts one, which leaves its old value as the frame's first word.
///
/// # Safety
/// As for [`Endpoint::post_send`]. The frame must be free, and the atomic one that is offered.
pub(super) unsafe fn post(
    endpoint: &mut Endpoint,
    (to, [start, key]): (fi_addr_t, RemoteKey),
    atomic: Atomic,
    frame: Buffer,
    context: *mut c_void,
) -> Result<Outcome> {
    let (ep, (datatype, op)) = (endpoint.handle(), encode(atomic.width, atomic.op));
    let [mut old, operand, compare] = [0, 8, 16].map(|at| sys::fi_ioc {
        addr: frame.base.wrapping_add(at).cast(),
        count: 1,
    });
    let addr = start.wrapping_add(atomic.offset as u64);
    let mut descriptor = frame.descriptor;
    let desc = &raw mut descriptor;
    let message = sys::fi_msg_atomic {
        msg_iov: &operand,
        desc,
        iov_count: 1,
        addr: to,
        rma_iov: &sys::fi_rma_ioc {
            addr,
            count: 1,
            key,
        },
        rma_iov_count: 1,
        datatype,
        op,
        context,
        data: 0,
    };
    // At a lower level, a NIC may keep the new value in its cache, where the target cannot see it.
    let flags = (sys::FI_COMPLETION | sys::FI_DELIVERY_COMPLETE).into();
    let _untrapped = Untrapped::if_needed();
    // SAFETY: the frame is free, aligned and longer than this. The provider copies the
    // descriptions, and the caller lends what they describe.
    let code = unsafe {
        (frame.base.cast::<[u64; 3]>()).write([0, atomic.operand, atomic.compare]);
        match op {
            sys::FI_CSWAP => {
                call!(ep => atomic.compwritemsg(ep, &message, &compare, desc, 1, &mut old, desc, 1, flags))
            }
            _ => call!(ep => atomic.readwritemsg(ep, &message, &mut old, desc, 1, flags)),
        }
    };
    endpoint.posted("an atomic", code)
}
