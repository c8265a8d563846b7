//! The functions of `adapter/core.h` that make collective calls.
#![allow(unsafe_code)]

use std::ptr;
use std::slice::from_raw_parts;

use taglane::raw::{
    Buffer, Collective, Context, Cutoffs, Form, Number, Operation as What, Operator, Reduction,
};
use taglane::{Error, Result, Status};

use crate::exports::with_operation;
use crate::operation::{Operation, Outcome};
use crate::rank::{Rank, State};

/// `enum tl_kind`.
#[derive(Clone, Copy, PartialEq)]
#[repr(u8)]
#[expect(dead_code, reason = "only the adapter makes these")]
enum Kind {
    Barrier,
    Broadcast,
    Reduce,
    Allreduce,
    Scan,
    ExclusiveScan,
    Gather,
    Scatter,
    Allgather,
    Allgatherv,
    Alltoall,
}

/// In the order of `enum tl_operator`.
const OPERATORS: [Operator; 7] = {
    use Operator::{And, Max, Min, Or, Product, Sum, Xor};
    [Sum, Product, Min, Max, And, Or, Xor]
};

/// In the order of `enum tl_number`.
const NUMBERS: [Number; 10] = {
    use Number::{F32, F64, I8, I16, I32, I64, U8, U16, U32, U64};
    [I8, U8, I16, U16, I32, U32, I64, U64, F32, F64]
};

/// `struct tl_combiner`.
#[repr(C)]
struct Combiner {
    combine: unsafe extern "C" fn(*const Self, left: *const u8, into: *mut u8, len: usize),
    element: usize,
}

/// # Safety
/// `state` must be a live [`Combiner`], and the ranges must hold its elements.
unsafe fn combine(state: *const (), left: *const u8, into: *mut u8, len: usize) -> bool {
    let combiner = state.cast::<Combiner>();
    // SAFETY: by the contract.
    unsafe { ((*combiner).combine)(combiner, left, into, len) };
    true
}

/// `struct tl_call`. Its buffers and its combiner must be valid until the call has ended.
#[repr(C)]
struct Call {
    kind: Kind,
    operator: u8,
    number: u8,
    blocking: bool,
    root: u32,
    input: *mut u8,
    output: *mut u8,
    input_len: usize,
    output_len: usize,
    combiner: *const Combiner,
    blocks: *const [usize; 2],
    block_count: usize,
}

const _: () = assert!(size_of::<Call>() == 64, "see `struct tl_call`");

impl Call {
    #[inline(always)]
    fn buffers(&self) -> [Buffer; 2] {
        // SAFETY: only the adapter makes calls, and it keeps the contract of this type.
        [(self.input, self.input_len), (self.output, self.output_len)]
            .map(|(base, len)| unsafe { Buffer::contiguous(base, len) })
    }

    #[inline(always)]
    fn reduction(&self) -> Option<Reduction> {
        if self.combiner.is_null() {
            let operator = *OPERATORS.get(usize::from(self.operator))?;
            return Reduction::built_in(operator, *NUMBERS.get(usize::from(self.number))?);
        }
        // SAFETY: as in `buffers`. Every operation that MPI defines commutes.
        Some(unsafe {
            Reduction::custom(
                combine,
                self.combiner.cast(),
                (*self.combiner).element,
                true,
            )
        })
    }

    #[inline(always)]
    fn collective(&self) -> Result<Collective> {
        let unknown = || Error::Invalid("the operation is not defined on that type".into());
        let reduction = || self.reduction().ok_or_else(unknown);
        let what = match self.kind {
            Kind::Barrier => What::Barrier,
            Kind::Broadcast => What::Broadcast(self.root),
            Kind::Reduce => What::Reduce(reduction()?, self.root),
            Kind::Allreduce => What::Allreduce(reduction()?),
            Kind::Scan => What::Scan(reduction()?),
            Kind::ExclusiveScan => What::ExclusiveScan(reduction()?),
            Kind::Gather => What::Gather(self.root),
            Kind::Scatter => What::Scatter(self.root),
            Kind::Allgather => What::Allgather,
            Kind::Allgatherv => {
                // SAFETY: the adapter lists the blocks of this kind of call.
                let blocks = unsafe { from_raw_parts(self.blocks, self.block_count) };
                What::Allgatherv(Vec::from_iter(blocks.iter().map(|&[at, len]| at..at + len)))
            }
            Kind::Alltoall => What::Alltoall,
        };
        let [input, output] = self.buffers();
        Ok(Collective::new(what, input, output))
    }
}

/// # Safety
/// `outcome` must be writable.
#[unsafe(no_mangle)]
unsafe extern "C" fn tl_try_collective(
    rank: &Rank,
    context: u16,
    call: &Call,
    outcome: *mut Outcome,
) -> bool {
    let context = Context::new(context);
    let work = |state: &mut State| {
        let ended = match call.kind {
            Kind::Barrier => state.engine.try_barrier(context),
            Kind::Allreduce => {
                (state.engine).try_allreduce(context, call.buffers().each_ref(), &call.reduction()?)
            }
            _ => (state.engine).try_collective(context, &mut call.collective().ok()?),
        };
        Some(match ended? {
            Ok(()) => Outcome::of(Status::EMPTY, 0),
            Err(error) => Outcome::failed(state, error, 0),
        })
    };
    // SAFETY: by the contract.
    (rank
        .with_if_alone(work)
        .map(|ended| unsafe { ptr::write(outcome, ended) }))
    .is_some()
}

/// # Safety
/// As for [`with_operation`].
#[unsafe(no_mangle)]
unsafe extern "C" fn tl_collective(rank: &Rank, operation: *mut Operation, call: &Call) -> bool {
    let form = match call.blocking {
        true => Form::Blocking,
        false => Form::Nonblocking,
    };
    let work = |state: &mut State, op: &mut Operation| {
        let made =
            (call.collective()).and_then(|it| state.engine.collective(op.context(), it, form));
        op.adopt(state, made)
    };
    // SAFETY: by the contract.
    unsafe { with_operation(rank, operation, work) }
}

#[unsafe(no_mangle)]
extern "C" fn tl_least_cutoffs() -> Cutoffs {
    Cutoffs::LEAST
}

#[unsafe(no_mangle)]
extern "C" fn tl_cutoffs(rank: &Rank, context: u16, cutoffs: &mut Cutoffs) -> bool {
    rank.with(|state| {
        let found = state.engine.cutoffs(Context::new(context));
        (found.map(|found| *cutoffs = found))
            .map_err(|error| state.report(error))
            .is_ok()
    })
}
