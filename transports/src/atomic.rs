//! Atomic operations on a peer's memory, and the sets of them that devices have.
#![allow(unsafe_code)]

use std::ptr::NonNull;

use crate::memory::check_range;
use crate::{Error, Remote, Result};

/// The size of the integer that an atomic acts on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Width {
    /// Four bytes. Operands and results are in the low half of a `u64`, and the high half is zero.
    Bits32,
    /// Eight bytes.
    Bits64,
}

impl Width {
    /// Both widths.
    pub const ALL: [Self; 2] = [Self::Bits32, Self::Bits64];

    /// Its size in bytes.
    pub const fn bytes(self) -> usize {
        match self {
            Self::Bits32 => 4,
            Self::Bits64 => 8,
        }
    }

    /// The largest unsigned value that it holds.
    pub const fn mask(self) -> u64 {
        u64::MAX >> (64 - 8 * self.bytes())
    }
}

/// What an atomic stores. Each gives the value that was there before.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum AtomicOp {
    /// The value unchanged. The operand is ignored.
    Read,
    /// The operand.
    Swap,
    /// The operand if the value equals [`Atomic::compare`], and otherwise the value unchanged.
    CompareSwap,
    /// The sum, which wraps round.
    Add,
    /// The bitwise and.
    And,
    /// The bitwise or.
    Or,
    /// The bitwise exclusive or.
    Xor,
    /// The smaller, as signed integers.
    SignedMin,
    /// The larger, as signed integers.
    SignedMax,
    /// The smaller, as unsigned integers.
    UnsignedMin,
    /// The larger, as unsigned integers.
    UnsignedMax,
}

impl AtomicOp {
    /// Every operation.
    pub const ALL: [Self; 11] = [
        Self::Read,
        Self::Swap,
        Self::CompareSwap,
        Self::Add,
        Self::And,
        Self::Or,
        Self::Xor,
        Self::SignedMin,
        Self::SignedMax,
        Self::UnsignedMin,
        Self::UnsignedMax,
    ];
}

/// A set of operations, each at a width.
///
/// Devices differ: UCX and uTofu have no minimum or maximum, Aries has only signed ones, Gemini has
/// only 64 bits, and each libfabric provider has its own list. A loop of
/// [`AtomicOp::CompareSwap`] makes any operation that is missing at its width.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Atomics(u32);

impl Atomics {
    /// The empty set.
    pub const NONE: Self = Self(0);

    /// The set of those for which `has` holds.
    pub fn matching(mut has: impl FnMut(Width, AtomicOp) -> bool) -> Self {
        let all = Width::ALL
            .into_iter()
            .flat_map(|width| AtomicOp::ALL.map(|op| (width, op)));
        let present = all.filter(|&(width, op)| has(width, op));
        Self(present.fold(0, |set, (width, op)| set | Self::bit(width, op)))
    }

    /// Whether it holds this operation at this width.
    pub const fn has(self, width: Width, op: AtomicOp) -> bool {
        self.0 & Self::bit(width, op) != 0
    }

    /// Whether it can make every operation, since it has compare-and-swap at both widths.
    pub const fn is_universal(self) -> bool {
        self.has(Width::Bits32, AtomicOp::CompareSwap)
            && self.has(Width::Bits64, AtomicOp::CompareSwap)
    }

    const fn bit(width: Width, op: AtomicOp) -> u32 {
        1 << (16 * width as u32 + op as u32)
    }
}

/// One atomic operation on an integer in a peer's region.
#[derive(Clone, Copy, Debug)]
pub struct Atomic {
    /// The peer's region, which was allocated or registered for any use.
    pub remote: Remote,
    /// Where the integer is in `remote`. This and its address are multiples of its size.
    pub offset: usize,
    /// The integer's size.
    pub width: Width,
    /// What is done to it.
    pub op: AtomicOp,
    /// The other argument of the operation.
    pub operand: u64,
    /// The value that [`AtomicOp::CompareSwap`] expects. The others ignore it.
    pub compare: u64,
}

impl Atomic {
    /// What it leaves in place of `old`.
    pub fn result(&self, old: u64) -> u64 {
        let (operand, mask) = (self.operand, self.width.mask());
        // Flipping the sign bit puts signed integers in the order of unsigned ones.
        let sign = mask ^ mask >> 1;
        match self.op {
            AtomicOp::Swap => operand,
            AtomicOp::CompareSwap if old == self.compare => operand,
            AtomicOp::Read | AtomicOp::CompareSwap => old,
            AtomicOp::Add => old.wrapping_add(operand) & mask,
            AtomicOp::And => old & operand,
            AtomicOp::Or => old | operand,
            AtomicOp::Xor => old ^ operand,
            AtomicOp::SignedMin => (old ^ sign).min(operand ^ sign) ^ sign,
            AtomicOp::SignedMax => (old ^ sign).max(operand ^ sign) ^ sign,
            AtomicOp::UnsignedMin => old.min(operand),
            AtomicOp::UnsignedMax => old.max(operand),
        }
    }

    /// The same for a device that has no atomic read, where that is an addition of zero.
    pub(crate) fn without_read(mut self) -> Self {
        if self.op == AtomicOp::Read {
            (self.op, self.operand) = (AtomicOp::Add, 0);
        }
        self
    }

    /// Checks that it is one of `offered`, that its integer is aligned and lies inside its region,
    /// and that its arguments fit its width.
    pub fn check(&self, offered: Atomics) -> Result<()> {
        let (op, offset, bytes) = (self.op, self.offset, self.width.bytes());
        let fault = if !offered.has(self.width, op) {
            format!("the device has no atomic {op:?} of {bytes} bytes")
        } else if !offset.is_multiple_of(bytes) {
            format!("atomic offset {offset} is not a multiple of {bytes}")
        } else if (self.operand | self.compare) > self.width.mask() {
            format!("an argument of an atomic does not fit in {bytes} bytes")
        } else {
            return check_range("atomic", offset, bytes, self.remote.len);
        };
        Err(Error::Invalid(fault))
    }
}

/// Where the caller wants an atomic's old value.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Old(pub NonNull<u64>);

// SAFETY: the caller lends the word to its transport, on whichever thread that is.
unsafe impl Send for Old {}

impl Old {
    /// Delivers what a device has given, of which only the low `width` is sure to mean anything.
    ///
    /// # Safety
    /// The atomic must not have been reported complete.
    pub unsafe fn write(self, width: Width, value: u64) {
        // SAFETY: the caller of `Transport::atomic` keeps the word valid until then.
        unsafe { self.0.write(value & width.mask()) };
    }
}
