//! What an atomic does to one element, and how the CPU does it.
//!
//! An element's bits are in the low end of a `u64`. The atomics come from `crate::atomic`, so that
//! a model checker can supply its own.
#![allow(unsafe_code)]

use crate::atomic::Ordering::SeqCst;
use crate::atomic::{AtomicU32, AtomicU64};

/// The type of the elements that an atomic acts on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
pub enum Number {
    I32,
    U32,
    F32,
    I64,
    U64,
    F64,
}

impl Number {
    const ALL: [Self; 6] = [
        Self::I32,
        Self::U32,
        Self::F32,
        Self::I64,
        Self::U64,
        Self::F64,
    ];

    /// The size of one in bytes.
    #[inline(always)]
    pub fn size(self) -> usize {
        match self {
            Self::I32 | Self::U32 | Self::F32 => 4,
            Self::I64 | Self::U64 | Self::F64 => 8,
        }
    }

    #[inline(always)]
    pub(crate) fn is_float(self) -> bool {
        matches!(self, Self::F32 | Self::F64)
    }

    /// The element in `bytes`, which has this size.
    #[inline(always)]
    pub(crate) fn read(self, bytes: &[u8]) -> u64 {
        match self.size() {
            4 => bytemuck::pod_read_unaligned::<u32>(bytes).into(),
            _ => bytemuck::pod_read_unaligned(bytes),
        }
    }

    #[inline(always)]
    pub(crate) fn write(self, value: u64, bytes: &mut [u8]) {
        match self.size() {
            4 => bytes.copy_from_slice(&(value as u32).to_ne_bytes()),
            _ => bytes.copy_from_slice(&value.to_ne_bytes()),
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Operator {
    Read,
    Swap,
    CompareSwap,
    Add,
    And,
    Or,
    Xor,
    Min,
    Max,
}

impl Operator {
    const ALL: [Self; 9] = [
        Self::Read,
        Self::Swap,
        Self::CompareSwap,
        Self::Add,
        Self::And,
        Self::Or,
        Self::Xor,
        Self::Min,
        Self::Max,
    ];
}

/// An operator on a type.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Update {
    pub number: Number,
    pub operator: Operator,
    /// The bits that [`Operator::CompareSwap`] replaces.
    pub expected: u64,
}

impl Update {
    /// The number and the operator, in 16 bits.
    pub fn code(self) -> u64 {
        (self.number as u64) << 8 | self.operator as u64
    }

    pub fn decode(code: u64, expected: u64) -> Option<Self> {
        Some(Self {
            number: *Number::ALL.get(usize::from((code >> 8) as u8))?,
            operator: *Operator::ALL.get(usize::from(code as u8))?,
            expected,
        })
    }

    /// What becomes of an element that holds `old`.
    #[inline(always)]
    pub fn result(self, old: u64, operand: u64) -> u64 {
        macro_rules! arithmetic {
            ($from:expr, $add:expr, $into:expr) => {{
                let (old, operand) = ($from(old), $from(operand));
                $into(match self.operator {
                    Operator::Add => $add(old, operand),
                    Operator::Min => old.min(operand),
                    _ => old.max(operand),
                })
            }};
        }
        match (self.operator, self.number) {
            (Operator::Read, _) => old,
            (Operator::CompareSwap, _) if old != self.expected => old,
            (Operator::Swap | Operator::CompareSwap, _) => operand,
            (Operator::And, _) => old & operand,
            (Operator::Or, _) => old | operand,
            (Operator::Xor, _) => old ^ operand,
            (_, Number::I32) => {
                arithmetic!(|x| x as i32, i32::wrapping_add, |x| u64::from(x as u32))
            }
            (_, Number::U32) => arithmetic!(|x| x as u32, u32::wrapping_add, u64::from),
            (_, Number::I64) => arithmetic!(|x| x as i64, i64::wrapping_add, |x| x as u64),
            (_, Number::U64) => arithmetic!(u64::from, u64::wrapping_add, u64::from),
            (_, Number::F32) => arithmetic!(
                |x| f32::from_bits(x as u32),
                std::ops::Add::add,
                |x: f32| u64::from(x.to_bits())
            ),
            (_, Number::F64) => arithmetic!(f64::from_bits, std::ops::Add::add, f64::to_bits),
        }
    }

    /// Updates the element at `element` with the CPU's atomics, and gives what it held.
    ///
    /// # Safety
    /// The element must be valid and aligned, and no reference to it may exist.
    #[inline(always)]
    pub unsafe fn apply(self, element: *mut u8, operand: u64) -> u64 {
        macro_rules! apply {
            ($atomic:ty, $bits:ty) => {{
                // SAFETY: by the caller's contract.
                let cell = unsafe { <$atomic>::from_ptr(element.cast()) };
                let (value, expected) = (operand as $bits, self.expected as $bits);
                let next = |old: $bits| {
                    Some(self.result(old.into(), operand) as $bits).filter(|&new| new != old)
                };
                let (Ok(old) | Err(old)) = match self.operator {
                    Operator::Read => Ok(cell.load(SeqCst)),
                    Operator::Swap => Ok(cell.swap(value, SeqCst)),
                    Operator::Add if !self.number.is_float() => Ok(cell.fetch_add(value, SeqCst)),
                    Operator::CompareSwap => cell.compare_exchange(expected, value, SeqCst, SeqCst),
                    _ => cell.fetch_update(SeqCst, SeqCst, next),
                };
                old.into()
            }};
        }
        match self.number.size() {
            4 => apply!(AtomicU32, u32),
            _ => apply!(AtomicU64, u64),
        }
    }

    /// Updates the elements from `first` on, each with its operand in `values`, and leaves there
    /// what they held.
    ///
    /// # Safety
    /// As for [`apply`](Self::apply), for each element.
    #[inline(always)]
    pub unsafe fn apply_all(self, first: *mut u8, values: &mut [u8]) {
        let size = self.number.size();
        for (index, value) in values.chunks_exact_mut(size).enumerate() {
            // SAFETY: by the caller's contract.
            let old = unsafe { self.apply(first.add(index * size), self.number.read(value)) };
            self.number.write(old, value);
        }
    }
}
