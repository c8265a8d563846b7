//! Adding ghosts to the cells that they stand for.
#![allow(unsafe_code)]

use std::any::{TypeId, type_name};
use std::ops::Add;
use std::rc::Rc;

use bytemuck::Pod;

use super::field::{Cells, Numbers};
use super::selection::{Selection, Strip};
use crate::{Error, Result};

/// A number that a sum can add.
trait Summand: Pod {
    fn plus(self, other: Self) -> Self;
}

macro_rules! summands {
    ($($type:ty: $numbers:ident $plus:path),+ $(,)?) => {
        $(impl Summand for $type {
            #[inline(always)]
            fn plus(self, other: Self) -> Self {
                $plus(self, other)
            }
        })+

        /// The additions of a type, and its kind, if it is a number.
        fn additions(id: TypeId) -> Option<(Sum, Numbers)> {
            $(if id == TypeId::of::<$type>() {
                let sum = Sum {
                    code: (Numbers::$numbers as u64) << 8 | size_of::<$type>() as u64,
                    add_packed: add_packed::<$type>,
                    add_own: add_own::<$type>,
                };
                return Some((sum, Numbers::$numbers));
            })+
            None
        }
    };
}

summands!(
    f32: Floats Add::add, f64: Floats Add::add,
    i8: Integers i8::wrapping_add, u8: Integers u8::wrapping_add,
    i16: Integers i16::wrapping_add, u16: Integers u16::wrapping_add,
    i32: Integers i32::wrapping_add, u32: Integers u32::wrapping_add,
    i64: Integers i64::wrapping_add, u64: Integers u64::wrapping_add,
    isize: Integers isize::wrapping_add, usize: Integers usize::wrapping_add,
);

/// The additions of one type of number.
#[derive(Clone, Copy)]
pub(super) struct Sum {
    /// Names the type to the neighbours. It is never zero.
    pub code: u64,
    pub add_packed: unsafe fn(&[u8], &Selection, &Cells),
    pub add_own: unsafe fn(&[Strip], &Cells),
}

impl Sum {
    /// Checks that fields, numbered from `first`, can hold numbers of type `N`.
    pub fn of<N: Pod>(fields: &[Rc<Cells>], first: usize) -> Result<Self> {
        let name = type_name::<N>();
        let Some((sum, numbers)) = additions(TypeId::of::<N>()) else {
            return Err(Error::Invalid(format!(
                "{name} is no number that a sum can add"
            )));
        };
        let fits = |field: &Rc<Cells>| {
            field.size.is_multiple_of(size_of::<N>())
                && (field.numbers == Numbers::Unknown
                    || field.numbers == numbers && field.size == size_of::<N>())
        };
        if let Some(place) = fields.iter().position(|field| !fits(field)) {
            let number = first + place;
            return Err(Error::Invalid(format!(
                "the cells of field {number} are not made of {name}"
            )));
        }
        Ok(sum)
    }
}

/// Adds the numbers in `bytes` at `from` to those at `to`. Neither need be aligned.
///
/// # Safety
/// Both ranges must be valid, and nothing else may be writing either or reading the second.
#[inline(always)]
unsafe fn add<N: Summand>(from: *const u8, to: *mut u8, bytes: usize) {
    for index in 0..bytes / size_of::<N>() {
        // SAFETY: by the caller's contract, and any bits are a number.
        unsafe {
            let (from, to) = (from.cast::<N>().add(index), to.cast::<N>().add(index));
            to.write_unaligned(to.read_unaligned().plus(from.read_unaligned()));
        }
    }
}

/// Adds packed cells to some of a field's, in order.
///
/// # Safety
/// The cells must be in the field, and nothing else may be using them.
unsafe fn add_packed<N: Summand>(packed: &[u8], cells: &Selection, field: &Cells) {
    let (from, to) = (
        packed[..cells.len() * field.size].as_ptr(),
        field.region.base,
    );
    // SAFETY: by the caller's contract, and `packed` holds the cells.
    let run = |size: usize, at: usize, cell: usize, len: usize| unsafe {
        add::<N>(from.add(at * size), to.add(cell * size), len * size);
    };
    // A cell of one number is the common case, and then no loop is left inside a list's.
    match field.size == size_of::<N>() {
        true => cells.for_each_run(|at, cell, len| run(size_of::<N>(), at, cell, len)),
        false => cells.for_each_run(|at, cell, len| run(field.size, at, cell, len)),
    }
}

/// Adds the cells that `copies` fill to those that they copy, in order.
///
/// # Safety
/// As for [`add_packed`], for both ends of the copies.
unsafe fn add_own<N: Summand>(copies: &[Strip], field: &Cells) {
    let base = field.region.base;
    for strip in copies.iter().map(|strip| strip.scaled(field.size)) {
        for (cell, ghost) in strip.runs() {
            // SAFETY: by the caller's contract.
            unsafe { add::<N>(base.add(ghost), base.add(cell), strip.len) };
        }
    }
}
