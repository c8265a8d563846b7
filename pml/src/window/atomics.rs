//! Atomics on a window's elements.
#![allow(unsafe_code)]

use std::any::TypeId;

use bytemuck::Pod;
use taglane_request::Buffer;

use super::memory::Window;
use super::state::AtomicRoute;
use super::target::{ElementsOf, Target};
use super::transfer::Prepared;
use crate::buffers::foreign::Foreign;
use crate::engine::rma::{COPIED_OPERANDS, Form, Number, Operator, Update};
use crate::{Error, Failure, OwnedData, RecvData, Request, Result, SendData};

mod sealed {
    pub trait AtomicElement {
        const NUMBER: super::Number;
    }
}

/// The elements that have atomics: `i32`, `u32`, `i64`, `u64`, `f32` and `f64`.
pub trait AtomicElement: Pod + sealed::AtomicElement {}

macro_rules! atomic_elements {
    ($($type:ty => $number:ident),+) => {$(
        impl AtomicElement for $type {}

        impl sealed::AtomicElement for $type {
            const NUMBER: Number = Number::$number;
        }
    )+};
}

atomic_elements!(i32 => I32, u32 => U32, f32 => F32, i64 => I64, u64 => U64, f64 => F64);

pub(super) fn is_float<T: 'static>() -> bool {
    [TypeId::of::<f32>(), TypeId::of::<f64>()].contains(&TypeId::of::<T>())
}

/// What an atomic makes of an element and an operand.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Atomic<T> {
    /// The element stays as it is, and the operand is ignored.
    Read,
    /// The operand.
    Swap,
    /// The operand if the element has the same bits as this value, and otherwise the element.
    CompareSwap(T),
    /// Their sum. Integers wrap round.
    Add,
    /// The smaller. A float that is not a number loses to one that is.
    Min,
    /// The larger, likewise.
    Max,
    /// The bitwise and, of integers.
    And,
    /// The bitwise or, of integers.
    Or,
    /// The bitwise exclusive or, of integers.
    Xor,
}

impl<T> Atomic<T> {
    #[inline(always)]
    pub(super) fn on(self, number: Number, bits: impl FnOnce(T) -> u64) -> Result<Update> {
        let (operator, expected) = match self {
            Self::And | Self::Or | Self::Xor if number.is_float() => {
                return Err(Error::Invalid("floats have no bitwise atomics".into()));
            }
            Self::CompareSwap(expected) => (Operator::CompareSwap, bits(expected)),
            Self::Read => (Operator::Read, 0),
            Self::Swap => (Operator::Swap, 0),
            Self::Add => (Operator::Add, 0),
            Self::Min => (Operator::Min, 0),
            Self::Max => (Operator::Max, 0),
            Self::And => (Operator::And, 0),
            Self::Or => (Operator::Or, 0),
            Self::Xor => (Operator::Xor, 0),
        };
        Ok(Update {
            number,
            operator,
            expected,
        })
    }
}

impl<T: AtomicElement> Atomic<T> {
    #[inline(always)]
    pub(super) fn update(self) -> Result<Update> {
        self.on(T::NUMBER, |value| {
            T::NUMBER.read(bytemuck::bytes_of(&value))
        })
    }
}

impl<T: Pod> Window<T> {
    /// What carries out this window's atomics, and so whether they need calls by their target.
    pub fn atomic_route(&self) -> AtomicRoute {
        self.route
    }

    /// The fast path of an atomic on one mapped element. With `None` nothing was done.
    #[inline(always)]
    fn try_fetch_and_op(&self, update: Update, operand: u64, at: Target) -> Option<u64> {
        let member = self.members.get(at.rank as usize)?;
        if at.tag.is_some() || member.mapped.is_none() || !self.epochs.admit(member) {
            return None;
        }
        self.count_read();
        let element = (member.end.channel, at.offset.checked_mul(size_of::<T>())?);
        (self.communicator.local().engine()).try_fetch_and_op(element, update, operand)
    }

    #[inline(always)]
    pub(super) fn prepare_atomic<'a, D: ElementsOf<T> + ?Sized>(
        &self,
        update: Update,
        (buffer, data): (Buffer, &D),
        target: &'a Target,
    ) -> Result<Prepared<'a>> {
        // Other ranks' atomics may be waiting for this one, whose own never wait on mapped memory.
        self.count_read();
        let mut prepared = self.prepare(buffer, data, target)?;
        prepared.is_instant &= self.route != AtomicRoute::Device;
        prepared.form = Form::Atomic(update);
        Ok(prepared)
    }

    /// Does an atomic on borrowed memory, and returns when that is free again.
    #[inline(always)]
    fn run_atomic(&self, mut atomic: Prepared<'_>) -> Result<()> {
        atomic.is_instant |= !atomic.access.is_get && atomic.access.buffer.len() <= COPIED_OPERANDS;
        self.run(atomic)
    }
}

impl<T: AtomicElement> Window<T> {
    /// Updates one element atomically, and gives the value that it had.
    ///
    /// ```
    /// # let worker = taglane::Worker::from_env()?;
    /// use taglane::{Atomic, Target};
    ///
    /// let window = worker.world().allocate_window::<u64>(1)?;
    /// let counter = Target::new(0, 0);
    /// assert_eq!(window.fetch_and_op(Atomic::Add, 5, counter)?, 0);
    /// assert_eq!(window.fetch_and_op(Atomic::CompareSwap(5), 9, counter)?, 5);
    /// assert_eq!(window.fetch_and_op(Atomic::Read, 0, counter)?, 9);
    /// # Ok::<(), taglane::Error>(())
    /// ```
    ///
    /// A rank's atomics on one member take effect in the order of its calls. They are atomic with
    /// each other, and not with puts, gets, reads or writes.
    #[inline(always)]
    pub fn fetch_and_op(&self, op: Atomic<T>, operand: T, at: Target) -> Result<T> {
        let (update, mut value) = (op.update()?, [operand]);
        let bytes = bytemuck::cast_slice_mut(&mut value);
        let Some(old) = self.try_fetch_and_op(update, T::NUMBER.read(bytes), at) else {
            return self.fetch_by_access(op, operand, at);
        };
        T::NUMBER.write(old, bytes);
        Ok(value[0])
    }

    #[inline(never)]
    fn fetch_by_access(&self, op: Atomic<T>, operand: T, at: Target) -> Result<T> {
        let mut value = [operand];
        self.get_accumulate(op, &mut value, at)?;
        Ok(value[0])
    }

    /// Updates elements from `at` on, each atomically and with its own operand. It returns when
    /// `operands` may be reused, and has taken effect after a [`flush`](Self::flush).
    #[inline]
    pub fn accumulate(
        &self,
        op: Atomic<T>,
        operands: &(impl SendData + ElementsOf<T> + ?Sized),
        at: Target,
    ) -> Result<()> {
        // SAFETY: `operands` is borrowed until it has been copied, or its access has ended.
        let buffer = unsafe { operands.memory().buffer() }?;
        self.run_atomic(self.prepare_atomic(op.update()?, (buffer, operands), &at)?)
    }

    /// As [`accumulate`](Self::accumulate), and replaces each operand in `values` with the value
    /// that its element had.
    #[inline]
    pub fn get_accumulate(
        &self,
        op: Atomic<T>,
        values: &mut (impl RecvData + ElementsOf<T> + ?Sized),
        at: Target,
    ) -> Result<()> {
        // SAFETY: `values` is borrowed until its access has ended.
        let buffer = unsafe { values.memory_mut().buffer() }?;
        let atomic = self.prepare_atomic(op.update()?, (buffer, values), &at)?;
        self.run(atomic.into_get())
    }

    /// Starts an [`accumulate`](Self::accumulate), whose request completes when it has taken effect.
    pub fn iaccumulate<B: SendData + OwnedData + ElementsOf<T>>(
        &self,
        op: Atomic<T>,
        operands: B,
        at: Target,
    ) -> Result<Request<B>, Failure<B>> {
        Request::new(&self.communicator, operands, |operands| {
            // SAFETY: the request owns the operands, and gives nobody access while it is active.
            let buffer = unsafe { operands.memory().buffer() }?;
            self.start_request(self.prepare_atomic(op.update()?, (buffer, operands), &at)?)
        })
    }

    /// Starts a [`get_accumulate`](Self::get_accumulate).
    pub fn iget_accumulate<B: RecvData + OwnedData + ElementsOf<T>>(
        &self,
        op: Atomic<T>,
        values: B,
        at: Target,
    ) -> Result<Request<B>, Failure<B>> {
        Request::new(&self.communicator, values, |values| {
            // SAFETY: the request owns the values, and gives nobody access while it is active.
            let buffer = unsafe { values.memory_mut().buffer() }?;
            let atomic = self.prepare_atomic(op.update()?, (buffer, values), &at)?;
            self.start_request(atomic.into_get())
        })
    }
}

/// An atomic on a window of bytes, for the C library: its type, its operation with the bits that it
/// expects, and whether it fetches.
#[doc(hidden)]
pub type UntypedAtomic = (Number, Atomic<u64>, bool);

impl Window<u8> {
    pub(super) fn prepare_untyped<'a>(
        &self,
        (number, op, fetches): UntypedAtomic,
        values: &Foreign,
        at: &'a Target,
    ) -> Result<Prepared<'a>> {
        use crate::buffers::data::sealed::SendData;
        // SAFETY: by the contract of `Foreign`, whose owner says whether it may be written.
        let buffer = unsafe { values.memory().buffer() }?;
        let mut atomic = self.prepare_atomic(op.on(number, |bits| bits)?, (buffer, values), at)?;
        atomic.access.is_get = fetches;
        Ok(atomic)
    }

    /// `fetch_and_op`, or an `accumulate` of one number, for the C library.
    #[doc(hidden)]
    #[inline]
    pub fn fetch_and_op_untyped(&self, op: UntypedAtomic, operand: u64, at: Target) -> Result<u64> {
        let (number, atomic, fetches) = op;
        let update = atomic.on(number, |bits| bits)?;
        if let Some(old) = fetches
            .then(|| self.try_fetch_and_op(update, operand, at))
            .flatten()
        {
            return Ok(old);
        }
        let value = &mut [0; 8][..number.size()];
        number.write(operand, value);
        // SAFETY: the value is borrowed until it has been copied, or its access has ended.
        let values = unsafe { Foreign::new(value.as_mut_ptr(), value.len(), None) };
        self.run_atomic(self.prepare_untyped(op, &values, &at)?)?;
        Ok(number.read(value))
    }
}
