//! The kinds of packet that RMA channels exchange, and the checks that all of them share.

use super::types::MemoryRegion;
use crate::engine::peers::channel::wire::Violation;

/// A rank leaves at most this many accesses unanswered, which bounds its peer's memory.
pub(super) const MOST_UNANSWERED: usize = 1024;

/// Access; then bytes.
pub(super) const DATA: u64 = 5;
/// Channel, access, offset, the update with its flags, the bits that it expects; then operands.
pub(super) const UPDATE: u64 = 32;
/// Channel, access, how many runs, the runs; then their bytes.
pub(super) const WRITE_RUNS: u64 = 33;
/// Channel, access, how many runs, the runs.
pub(super) const READ_RUNS: u64 = 34;
/// Channel, the member whose lock it is, the kind of error and its rank; then any text.
pub(super) const ABANDONED: u64 = 35;

/// The most bytes of an error's text that travel with it. Every ring has room for them.
pub const LONGEST_CAUSE: usize = 400;

/// As much of an error's text as travels.
pub fn shortened(cause: &str) -> &str {
    let whole = (0..=LONGEST_CAUSE).rfind(|&len| cause.is_char_boundary(len));
    &cause[..whole.unwrap_or(0)]
}

/// The start of a range that a peer names, if it lies in the region.
pub(super) fn locate(
    region: Option<MemoryRegion>,
    offset: u64,
    len: u64,
) -> Result<*mut u8, Violation> {
    let end = offset.checked_add(len);
    let region = region.filter(|region| end.is_some_and(|end| end <= region.len as u64));
    let start = region.map(|region| region.base.wrapping_add(offset as usize));
    start.ok_or(Violation("it reached outside the memory that it was shown"))
}
