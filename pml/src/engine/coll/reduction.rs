//! How a reduction combines elements, and the operations that are built in.
#![allow(unsafe_code)]

use crate::error::{Error, Result};

/// Sets each element of the `len` bytes at `into` to the operation of the one at `left` and itself,
/// in that order, as MPI's user functions do. False means that it failed.
///
/// The two ranges do not overlap. It must not call into the engine, nor unwind.
pub type Combine = unsafe fn(state: *const (), left: *const u8, into: *mut u8, len: usize) -> bool;

/// An operation that is built in.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
pub enum Operator {
    Sum = 1,
    Product,
    Min,
    Max,
    And,
    Or,
    Xor,
}

/// The codes of a caller's own operations follow those.
const COMMUTATIVE: u32 = 8;
const ORDERED: u32 = 9;

const OPERATORS: [&str; 9] = [
    "sum",
    "product",
    "minimum",
    "maximum",
    "and",
    "or",
    "xor",
    "a commutative operation",
    "an ordered operation",
];

/// The type of a built-in operation's elements.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
pub enum Number {
    I8,
    U8,
    I16,
    U16,
    I32,
    U32,
    I64,
    U64,
    F32,
    F64,
}

const NUMBERS: [&str; 10] = [
    "i8", "u8", "i16", "u16", "i32", "u32", "i64", "u64", "f32", "f64",
];

/// An associative operation on elements of one size.
#[derive(Clone, Copy, Debug)]
pub struct Reduction {
    function: Combine,
    state: *const (),
    element: usize,
    /// The operator in its low byte, and above that the type, or else the size of an element.
    code: u32,
}

// SAFETY: whoever made it vouched for its state on every thread that drives the engine.
unsafe impl Send for Reduction {}

impl Reduction {
    /// A built-in operation, unless it is a bitwise one on floats. Integers wrap. The minimum or
    /// maximum of floats is NaN only if all are.
    #[inline(always)]
    pub fn built_in(operator: Operator, number: Number) -> Option<Self> {
        macro_rules! function {
            ($type:ty, $operation:expr) => {{
                unsafe fn function(
                    _: *const (),
                    left: *const u8,
                    into: *mut u8,
                    len: usize,
                ) -> bool {
                    // SAFETY: by the contract of `combine`, and any bits are a number.
                    unsafe { Reduction::each::<$type>(left, into, len, $operation) };
                    true
                }
                (function as Combine, size_of::<$type>())
            }};
        }
        macro_rules! integers {
            ($type:ty) => {
                match operator {
                    Operator::Sum => function!($type, <$type>::wrapping_add),
                    Operator::Product => function!($type, <$type>::wrapping_mul),
                    Operator::Min => function!($type, Ord::min),
                    Operator::Max => function!($type, Ord::max),
                    Operator::And => function!($type, |a, b| a & b),
                    Operator::Or => function!($type, |a, b| a | b),
                    Operator::Xor => function!($type, |a, b| a ^ b),
                }
            };
        }
        // The standard `min` and `max` may give either zero, and so different bits on two ranks.
        macro_rules! floats {
            ($type:ty) => {
                match operator {
                    Operator::Sum => function!($type, |a, b| a + b),
                    Operator::Product => function!($type, |a, b| a * b),
                    Operator::Min => {
                        function!($type, |a, b| if a.is_nan() || b < a { b } else { a })
                    }
                    Operator::Max => {
                        function!($type, |a, b| if a.is_nan() || b > a { b } else { a })
                    }
                    Operator::And | Operator::Or | Operator::Xor => return None,
                }
            };
        }
        let (function, element) = match number {
            Number::I8 => integers!(i8),
            Number::U8 => integers!(u8),
            Number::I16 => integers!(i16),
            Number::U16 => integers!(u16),
            Number::I32 => integers!(i32),
            Number::U32 => integers!(u32),
            Number::I64 => integers!(i64),
            Number::U64 => integers!(u64),
            Number::F32 => floats!(f32),
            Number::F64 => floats!(f64),
        };
        Some(Self {
            function,
            state: std::ptr::null(),
            element,
            code: operator as u32 | (number as u32) << 8,
        })
    }

    /// A caller's own operation, on elements of `element` bytes. Unless it is `commutative`, the
    /// members' elements are combined in rank order. What it is given is aligned as the call's
    /// buffers and elements are, up to 16 bytes.
    ///
    /// # Safety
    /// For as long as the engine has the call, `function` must be safe to call with `state` and
    /// two valid ranges of whole elements, on any thread that drives the engine.
    #[inline]
    pub unsafe fn custom(
        function: Combine,
        state: *const (),
        element: usize,
        commutative: bool,
    ) -> Self {
        let operator = if commutative { COMMUTATIVE } else { ORDERED };
        Self {
            function,
            state,
            element,
            code: operator | (element.min(0xff_ffff) as u32) << 8,
        }
    }

    /// The body of a [`Combine`] whose operation takes one pair of elements.
    ///
    /// # Safety
    /// Both ranges must be valid and hold values of `T`, which must have a size.
    #[inline(always)]
    pub unsafe fn each<T: Copy>(
        left: *const u8,
        into: *mut u8,
        len: usize,
        operation: impl Fn(T, T) -> T,
    ) {
        for index in 0..len / size_of::<T>() {
            // SAFETY: by the caller's contract.
            unsafe {
                let (left, into) = (left.cast::<T>().add(index), into.cast::<T>().add(index));
                into.write_unaligned(operation(left.read_unaligned(), into.read_unaligned()));
            }
        }
    }

    /// The size of its elements in bytes.
    pub fn element(&self) -> usize {
        self.element
    }

    pub(super) fn is_commutative(&self) -> bool {
        self.code & 0xff != ORDERED
    }

    /// A number, never zero, that members with the same operation share.
    #[inline(always)]
    pub(super) fn code(&self) -> u32 {
        self.code
    }

    pub(super) fn describe(code: u32) -> String {
        let (operator, detail) = (code & 0xff, code as usize >> 8);
        let name = OPERATORS.get((operator as usize).wrapping_sub(1));
        match (name, NUMBERS.get(detail)) {
            (Some(name), Some(number)) if operator < COMMUTATIVE => format!("{name} of {number}"),
            (Some(name), _) => format!("{name} on elements of {detail} bytes"),
            (None, _) => "an unknown operation".into(),
        }
    }

    /// # Safety
    /// The ranges must be valid and apart, and hold whole elements.
    #[inline(always)]
    pub(super) unsafe fn combine(&self, left: *const u8, into: *mut u8, len: usize) -> Result<()> {
        // SAFETY: by the caller's contract and the constructor's.
        match len == 0 || unsafe { (self.function)(self.state, left, into, len) } {
            true => Ok(()),
            false => Err(failed()),
        }
    }
}

#[cold]
fn failed() -> Error {
    Error::Invalid("the operation of a reduction panicked".into())
}
