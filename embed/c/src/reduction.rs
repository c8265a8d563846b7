//! The operations of reductions and scans.

use std::ffi::{c_int, c_void};

use taglane::raw::{Number, Operator, Reduction};

use crate::arguments::required;
use crate::error::{Result, invalid};
use crate::objects::without_calls;
use crate::options::read;

/// The built-in operations of a reduction. Integers wrap.
pub const TAGLANE_REDUCE_SUM: c_int = 1;
pub const TAGLANE_REDUCE_PRODUCT: c_int = 2;
/// The least or greatest of floats is NaN only if all are.
pub const TAGLANE_REDUCE_MIN: c_int = 3;
pub const TAGLANE_REDUCE_MAX: c_int = 4;
/// These three are bitwise, and take only integers.
pub const TAGLANE_REDUCE_AND: c_int = 5;
pub const TAGLANE_REDUCE_OR: c_int = 6;
pub const TAGLANE_REDUCE_XOR: c_int = 7;
/// A callback that may be given the members' elements in any order.
pub const TAGLANE_REDUCE_COMMUTATIVE: c_int = 8;
/// A callback whose `left` always stands for lower ranks than its `into`.
pub const TAGLANE_REDUCE_ORDERED: c_int = 9;

/// The types of a built-in operation's elements. Those of 32 and 64 bits have atomics too.
pub const TAGLANE_NUMBER_INT8: c_int = 1;
pub const TAGLANE_NUMBER_UINT8: c_int = 2;
pub const TAGLANE_NUMBER_INT16: c_int = 3;
pub const TAGLANE_NUMBER_UINT16: c_int = 4;
pub const TAGLANE_NUMBER_INT32: c_int = 5;
pub const TAGLANE_NUMBER_UINT32: c_int = 6;
pub const TAGLANE_NUMBER_INT64: c_int = 7;
pub const TAGLANE_NUMBER_UINT64: c_int = 8;
pub const TAGLANE_NUMBER_FLOAT: c_int = 9;
pub const TAGLANE_NUMBER_DOUBLE: c_int = 10;

/// An associative operation. The call that is given it makes a copy.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct taglane_reduction {
    pub struct_size: usize,
    /// A `TAGLANE_REDUCE_*`.
    pub operation: c_int,
    /// For a built-in operation, a `TAGLANE_NUMBER_*`.
    pub number: c_int,
    /// For a callback, the bytes in one element, which may need an alignment of up to 16.
    pub element_size: usize,
    /// Sets each of the `count` elements of `into` to the operation of the one in `left` and itself.
    /// It runs inside whichever call makes progress, on any thread if the worker has been shared, and
    /// cannot call into the library.
    pub callback: Option<
        unsafe extern "C" fn(
            left: *const c_void,
            into: *mut c_void,
            count: usize,
            context: *mut c_void,
        ),
    >,
    pub context: *mut c_void,
}

// SAFETY: the header lets any thread run the callback with its context.
unsafe impl Send for taglane_reduction {}
// SAFETY: nothing changes it.
unsafe impl Sync for taglane_reduction {}

impl taglane_reduction {
    /// # Safety
    /// Unless it is null, `given` must point to such a struct.
    #[inline(always)]
    pub(crate) unsafe fn read(given: *const Self) -> Result<Self> {
        // SAFETY: by the caller's contract.
        required(unsafe { read(given) }?, "reduction")
    }

    pub(crate) fn has_callback(&self) -> bool {
        self.operation >= TAGLANE_REDUCE_COMMUTATIVE
    }

    /// # Safety
    /// With a callback, `self` must stay where it is for as long as the engine has the result.
    #[inline(always)]
    pub(crate) unsafe fn describe(&self) -> Result<Reduction> {
        let (operation, number) = (self.operation, self.number);
        if let TAGLANE_REDUCE_COMMUTATIVE | TAGLANE_REDUCE_ORDERED = operation {
            required(self.callback, "callback")?;
            let (state, commutes) = (
                std::ptr::from_ref(self).cast(),
                operation == TAGLANE_REDUCE_COMMUTATIVE,
            );
            // SAFETY: by the caller's contract. The header lets any thread run the callback.
            return Ok(unsafe { Reduction::custom(call_back, state, self.element_size, commutes) });
        }
        let operator = match operation {
            TAGLANE_REDUCE_SUM => Operator::Sum,
            TAGLANE_REDUCE_PRODUCT => Operator::Product,
            TAGLANE_REDUCE_MIN => Operator::Min,
            TAGLANE_REDUCE_MAX => Operator::Max,
            TAGLANE_REDUCE_AND => Operator::And,
            TAGLANE_REDUCE_OR => Operator::Or,
            TAGLANE_REDUCE_XOR => Operator::Xor,
            _ => return Err(invalid!("operation {operation} is no TAGLANE_REDUCE_*")),
        };
        let number = match number {
            TAGLANE_NUMBER_INT8 => Number::I8,
            TAGLANE_NUMBER_UINT8 => Number::U8,
            TAGLANE_NUMBER_INT16 => Number::I16,
            TAGLANE_NUMBER_UINT16 => Number::U16,
            TAGLANE_NUMBER_INT32 => Number::I32,
            TAGLANE_NUMBER_UINT32 => Number::U32,
            TAGLANE_NUMBER_INT64 => Number::I64,
            TAGLANE_NUMBER_UINT64 => Number::U64,
            TAGLANE_NUMBER_FLOAT => Number::F32,
            TAGLANE_NUMBER_DOUBLE => Number::F64,
            _ => return Err(invalid!("type {number} is no TAGLANE_NUMBER_*")),
        };
        Reduction::built_in(operator, number)
            .ok_or_else(|| invalid!("a bitwise operation takes only integers"))
    }
}

unsafe fn call_back(state: *const (), left: *const u8, into: *mut u8, len: usize) -> bool {
    // SAFETY: the state is the struct that `describe` was given, and its caller vouched for the
    // callback. The engine combines whole elements, which have a size.
    unsafe {
        let reduction = &*state.cast::<taglane_reduction>();
        let count = len / reduction.element_size;
        reduction
            .callback
            .map(|callback| {
                without_calls(|| callback(left.cast(), into.cast(), count, reduction.context))
            })
            .is_some()
    }
}
