//! The functions of `adapter/core.h` that make and use the layouts of datatypes.
#![allow(unsafe_code)]

use std::slice::from_raw_parts;

use taglane::raw::{Bytes, Runs, Space};

use crate::operation::Operation;
use crate::rank::Rank;

/// # Safety
/// Each list must have as many entries as its count says.
#[unsafe(no_mangle)]
unsafe extern "C" fn tl_layout_new(
    runs: *const [usize; 2],
    run_count: usize,
    repeats: *const [usize; 2],
    repeat_count: usize,
    size: usize,
) -> Option<Box<Runs>> {
    // SAFETY: by the contract.
    let (runs, repeats) = unsafe {
        (
            from_raw_parts(runs, run_count),
            from_raw_parts(repeats, repeat_count),
        )
    };
    let (&[count, stride], inner) = repeats.split_last()?;
    let listed = Runs::listed(runs.iter().map(|&[start, len]| (start, len)))?;
    let element = (inner.iter()).try_fold(listed, |all, &[n, stride]| all.repeated(n, stride))?;
    (element.len() == size).then(|| element.repeated(count, stride).map(Box::new))?
}

#[unsafe(no_mangle)]
extern "C" fn tl_layout_free(_layout: Box<Runs>) {}

/// # Safety
/// The operation must be filled in, and `to` must have room for its bytes.
#[unsafe(no_mangle)]
unsafe extern "C" fn tl_pack(rank: &Rank, operation: &Operation, to: *mut u8) {
    let buffer = operation.buffer(&rank.host);
    // SAFETY: by the contract.
    (rank.host).guard(|| buffer.read(0, unsafe { Space::new(to, buffer.len()) }));
}

/// # Safety
/// The operation must be filled in, and `from` must have its bytes.
#[unsafe(no_mangle)]
unsafe extern "C" fn tl_unpack(rank: &Rank, operation: &Operation, from: *const u8) {
    let buffer = operation.buffer(&rank.host);
    // SAFETY: by the contract.
    (rank.host).guard(|| buffer.write(0, unsafe { Bytes::new(from, buffer.len()) }));
}
