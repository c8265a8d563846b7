//! A field of a halo plan, and when its cells may be borrowed.
#![allow(unsafe_code)]

use std::any::{Any, TypeId};
use std::cell::{Cell, Ref, RefCell, RefMut};
use std::fmt;
use std::ops::Range;
use std::rc::Rc;

use bytemuck::Pod;

use super::shape::Shape;
use super::subdomain::no_rows;
use crate::engine::rma::MemoryRegion;
use crate::remote::Block;
use crate::{Error, Result, Storage};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum State {
    Idle,
    /// Neighbours may write its halo, and devices may read its interior.
    Exchanging,
    /// The plan adds to its interior, so no cell is lent.
    Summing,
    /// Its plan ended during an exchange, which goes on until the engine has let go of it.
    Abandoned,
}

/// What a field's cells are, as far as ranks that were built apart can compare that.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Numbers {
    /// Bytes, as from C, or anything that is no plain number.
    Unknown = 0,
    Floats = 1,
    Integers = 2,
}

impl Numbers {
    fn of<T: Pod>() -> Self {
        let floats = [TypeId::of::<f32>(), TypeId::of::<f64>()];
        let integers = [
            TypeId::of::<i32>(),
            TypeId::of::<u32>(),
            TypeId::of::<i64>(),
            TypeId::of::<u64>(),
        ];
        match TypeId::of::<T>() {
            id if floats.contains(&id) => Self::Floats,
            id if integers.contains(&id) => Self::Integers,
            _ => Self::Unknown,
        }
    }
}

/// What a field shares with its plan, which does not know the type of its cells.
pub(super) struct Cells<B: ?Sized = dyn Any> {
    pub region: MemoryRegion,
    /// The bytes of one cell.
    pub size: usize,
    pub numbers: Numbers,
    pub state: Cell<State>,
    /// Borrowed for as long as any cell is. A forgotten guard keeps exchanges from starting.
    loans: RefCell<()>,
    block: B,
}

/// The cells of one field of a [`HaloPlan`](crate::HaloPlan), laid out as its
/// [shape](crate::HaloShape) says.
///
/// Cells are lent as by a `RefCell`. While the field is being exchanged only its interior can be
/// borrowed, and only for reading; anything else is [`Error::Active`].
pub struct Field<T: Pod> {
    cells: Rc<Cells<Block<T>>>,
    shape: Rc<Shape>,
    number: usize,
}

fn borrowed<E>(_: E) -> Error {
    Error::Invalid("the field is borrowed".into())
}

impl Cells {
    pub fn check_unborrowed(&self) -> Result<()> {
        self.loans.try_borrow_mut().map(drop).map_err(borrowed)
    }
}

impl<T: Pod> Field<T> {
    pub(super) fn new(
        block: Block<T>,
        size: usize,
        shape: Rc<Shape>,
        number: usize,
    ) -> (Self, Rc<Cells>) {
        let cells = Rc::new(Cells {
            region: block.region,
            size,
            numbers: Numbers::of::<T>(),
            state: Cell::new(State::Idle),
            loans: RefCell::default(),
            block,
        });
        let field = Self {
            cells: Rc::clone(&cells),
            shape,
            number,
        };
        (field, cells)
    }

    /// Its place among the fields of its plan, from zero.
    pub fn number(&self) -> usize {
        self.number
    }

    /// Its first cell, for a caller that keeps to the rules by itself. It is valid for as long as
    /// the field.
    pub fn as_ptr(&self) -> *mut T {
        self.cells.region.base.cast()
    }

    fn all(&self) -> Result<*mut [T]> {
        match self.cells.state.get() {
            State::Exchanging | State::Summing => Err(Error::Active),
            State::Abandoned if self.cells.block.is_shared() => Err(Error::Active),
            _ => Ok(self.cells.block.elements(0, self.shape.cells())),
        }
    }

    /// All cells, with the halo.
    pub fn cells(&self) -> Result<Ref<'_, [T]>> {
        let (all, loan) = (self.all()?, self.cells.loans.try_borrow());
        // SAFETY: no exchange is under way, none starts during the loan, and no `&mut` is out.
        Ok(Ref::map(loan.map_err(borrowed)?, |_| unsafe { &*all }))
    }

    /// All cells, with the halo, for writing.
    pub fn cells_mut(&self) -> Result<RefMut<'_, [T]>> {
        let all = self.all()?;
        let loan = self.cells.loans.try_borrow_mut().map_err(borrowed)?;
        // SAFETY: no exchange is under way, none starts during the loan, and it is the only one.
        Ok(RefMut::map(loan, |_| unsafe { &mut *all }))
    }

    /// A range of cells that has no halo, padding or ghost in it. They can be read during an
    /// exchange, though not during a sum.
    pub fn interior(&self, cells: Range<usize>) -> Result<Ref<'_, [T]>> {
        match cells {
            _ if cells.start == cells.end => self.lend_interior(0..0),
            _ if cells.start < cells.end && self.shape.is_interior(&cells) => {
                self.lend_interior(cells)
            }
            _ => Err(Error::Invalid(format!(
                "cells {cells:?} are not in the interior"
            ))),
        }
    }

    /// The [`interior`](Self::interior) of row `j` of a [`Grid`](crate::Grid), which counts as in
    /// its `index`.
    pub fn interior_row(&self, j: usize) -> Result<Ref<'_, [T]>> {
        match &*self.shape {
            Shape::Subdomain(subdomain) => self.lend_interior(subdomain.grid_row(j)?),
            Shape::Mesh(_) => Err(no_rows()),
        }
    }

    fn lend_interior(&self, cells: Range<usize>) -> Result<Ref<'_, [T]>> {
        if self.cells.state.get() == State::Summing {
            return Err(Error::Active);
        }
        let cells = (self.cells.block).elements(cells.start * size_of::<T>(), cells.len());
        let loan = self.cells.loans.try_borrow().map_err(borrowed)?;
        // SAFETY: an exchange only reads the interior, no sum starts during the loan, and no
        // `&mut` is out.
        Ok(Ref::map(loan, |_| unsafe { &*cells }))
    }

    /// Gives back the caller's memory, after the plan has been closed or dropped. It waits, for at
    /// most `TAGLANE_LINGER`, until the neighbours have acknowledged that.
    pub fn into_storage(self) -> Result<Option<Storage<T>>> {
        let cells = Rc::try_unwrap(self.cells);
        let cells = cells.map_err(|_| Error::Invalid("the field's plan is still open".into()))?;
        cells.block.reclaim()
    }
}

impl<T: Pod> fmt::Debug for Field<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Field")
            .field("number", &self.number)
            .field("state", &self.cells.state.get())
            .finish()
    }
}
