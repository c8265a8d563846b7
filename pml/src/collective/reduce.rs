//! The operations of [reductions and scans](crate::Communicator::allreduce).
//!
//! The built-in ones take any primitive integer of up to 64 bits, and all but the bitwise ones take
//! `f32` and `f64` too. A closure takes any [`Pod`] type:
//!
//! ```
//! use taglane::reduce::{Commutative, Sum};
//!
//! let worker = taglane::Worker::from_env()?;
//! let world = worker.world();
//! let mut norm = [2.5f64];
//! world.allreduce(&mut norm, Sum)?;
//!
//! // The least cost, and the rank that has it.
//! let mut best = [[17, world.rank()]];
//! world.allreduce(&mut best, Commutative(|a: [u32; 2], b| a.min(b)))?;
//! assert_eq!(best, [[17, 0]]);
//! # Ok::<(), taglane::Error>(())
//! ```
#![allow(unsafe_code)]

use std::panic::{AssertUnwindSafe, catch_unwind};

use bytemuck::Pod;

use crate::engine::coll::{self, Number, Operator};

pub(super) mod sealed {
    pub trait Reduction<T> {
        /// # Safety
        /// `self` must stay where it is for as long as the engine has the result.
        unsafe fn describe(&self) -> super::coll::Reduction;
    }
}

/// An associative operation on elements of type `T`: one of the types in this module.
pub trait Reduction<T>: sealed::Reduction<T> {}

impl<T, R: sealed::Reduction<T>> Reduction<T> for R {}

macro_rules! built_in {
    ($($(#[$doc:meta])* $name:ident $operator:ident [$($float:ty: $number:ident),*];)+) => {$(
        $(#[$doc])*
        #[derive(Clone, Copy, Debug)]
        pub struct $name;

        built_in!(@ $name $operator i8: I8, u8: U8, i16: I16, u16: U16, i32: I32, u32: U32,
            i64: I64, u64: U64 $(, $float: $number)*);
        #[cfg(target_pointer_width = "64")]
        built_in!(@ $name $operator isize: I64, usize: U64);
    )+};
    (@ $name:ident $operator:ident $($type:ty: $number:ident),+) => {$(
        impl sealed::Reduction<$type> for $name {
            #[inline(always)]
            unsafe fn describe(&self) -> coll::Reduction {
                coll::Reduction::built_in(Operator::$operator, Number::$number)
                    .expect("floats have no bitwise operations here")
            }
        }
    )+};
}

built_in! {
    /// The sum. Integers wrap.
    Sum Sum [f32: F32, f64: F64];
    /// The product. Integers wrap.
    Product Product [f32: F32, f64: F64];
    /// The least. It is NaN only if all are.
    Min Min [f32: F32, f64: F64];
    /// The greatest. It is NaN only if all are.
    Max Max [f32: F32, f64: F64];
    /// The bits that all have.
    And And [];
    /// The bits that any has.
    Or Or [];
    /// The bits that an odd number have.
    Xor Xor [];
}

/// A closure `Fn(T, T) -> T` that may be given the members' elements in any order.
///
/// It runs inside whichever call makes progress, so it must not call into the library. A panic in it
/// fails the collective call.
#[derive(Clone, Copy, Debug)]
pub struct Commutative<F>(pub F);

/// As [`Commutative`], for a closure whose first argument always stands for lower ranks than its
/// second.
#[derive(Clone, Copy, Debug)]
pub struct Ordered<F>(pub F);

impl<T: Pod, F: Fn(T, T) -> T + Sync> sealed::Reduction<T> for Commutative<F> {
    #[inline(always)]
    unsafe fn describe(&self) -> coll::Reduction {
        // SAFETY: by the caller's contract.
        unsafe { describe(&self.0, true) }
    }
}

impl<T: Pod, F: Fn(T, T) -> T + Sync> sealed::Reduction<T> for Ordered<F> {
    #[inline(always)]
    unsafe fn describe(&self) -> coll::Reduction {
        // SAFETY: by the caller's contract.
        unsafe { describe(&self.0, false) }
    }
}

/// # Safety
/// The closure must stay where it is for as long as the engine has the result.
#[inline(always)]
unsafe fn describe<T: Pod, F: Fn(T, T) -> T + Sync>(
    closure: &F,
    commutative: bool,
) -> coll::Reduction {
    unsafe fn combine<T: Pod, F: Fn(T, T) -> T>(
        closure: *const (),
        left: *const u8,
        into: *mut u8,
        len: usize,
    ) -> bool {
        // SAFETY: the state is the closure, the engine gives valid ranges, and any bits are a `T`.
        let body = || unsafe { coll::Reduction::each(left, into, len, &*closure.cast::<F>()) };
        // Dropping a panic's payload is the user's code too, and could panic in its turn.
        catch_unwind(AssertUnwindSafe(body))
            .map_err(std::mem::forget)
            .is_ok()
    }
    let state = std::ptr::from_ref(closure).cast();
    // SAFETY: by the caller's contract, and any thread may call a closure that is `Sync`.
    unsafe { coll::Reduction::custom(combine::<T, F>, state, size_of::<T>(), commutative) }
}
