//! Buffers in a rank's [heap](crate::Heap) that it lends to a peer for one message.
//!
//! The peer maps the buffer and copies with plain loads and stores, which no system call can stop.
//! So a loan for writing has a [permit](super::permit).
#![allow(unsafe_code)]

use std::ptr;
use std::sync::atomic::{Ordering, fence};

use super::segment::Header;
use crate::{Error, Failure, Result};

/// A copy is made in pieces that fit a core's own cache. For longer ones `memcpy` may use a loop
/// that fetches each line before it overwrites it, which takes twice as long between distant cores.
const PIECE: usize = 128 << 10;

/// Copies to or from a lent buffer.
///
/// # Safety
/// Both ranges must be valid.
pub unsafe fn copy(from: *const u8, to: *mut u8, len: usize) {
    for at in (0..len).step_by(PIECE) {
        // SAFETY: by the caller's contract.
        unsafe { ptr::copy(from.add(at), to.add(at), PIECE.min(len - at)) };
    }
}

/// After a read of a lent buffer: fails if the lender has closed, and so may have reused that.
pub fn check_read(lender: &Header) -> Result<()> {
    // The lender sets its flag before it changes the buffer, so the flag is read after the buffer.
    fence(Ordering::Acquire);
    match lender.departure().reason() {
        Some(reason) => Err(Failure::from_number(reason).map_or(Error::Left, Error::Quit)),
        None => Ok(()),
    }
}
