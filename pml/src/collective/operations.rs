//! The collective calls that move the user's data, each in its three forms.
#![allow(unsafe_code)]

use std::any::Any;
use std::ops::{Deref, DerefMut, Range};
use std::rc::Rc;

use bytemuck::Pod;
use taglane_request::Buffer;

use super::forms;
use super::reduce::Reduction;
use crate::engine::coll::{self, Call, Collective, Operation};
use crate::{Communicator, Failure, OwnedData, Persistent, Request, Result};

/// # Safety
/// The elements must stay valid and unchanged while a call that has the result is active.
#[inline(always)]
pub(super) unsafe fn lend<T: Pod>(data: &[T]) -> Buffer {
    // SAFETY: by the caller's contract, and the engine never writes a call's input.
    unsafe {
        Buffer::elements(
            data.as_ptr().cast_mut().cast(),
            size_of_val(data),
            size_of::<T>(),
        )
    }
}

/// # Safety
/// The elements must stay valid and otherwise unused while a call that has the result is active.
#[inline(always)]
pub(super) unsafe fn lend_mut<T: Pod>(data: &mut [T]) -> Buffer {
    // SAFETY: by the caller's contract, and any bits are a `T`.
    unsafe { Buffer::elements(data.as_mut_ptr().cast(), size_of_val(data), size_of::<T>()) }
}

/// The bytes of blocks that lie end to end. A sum that overflows is past the end of any buffer.
pub(super) fn blocks<T>(counts: &[usize]) -> Vec<Range<usize>> {
    let mut end = 0usize;
    let block = |&count: &usize| {
        let start = end;
        end = start.saturating_add(count.saturating_mul(size_of::<T>()));
        start..end
    };
    counts.iter().map(block).collect()
}

/// Describes an operation, and gives what must be kept for as long as the engine has that.
fn keep<T, R: Reduction<T> + 'static>(operation: R) -> (coll::Reduction, Option<Box<dyn Any>>) {
    if size_of::<R>() == 0 && !std::mem::needs_drop::<R>() {
        // SAFETY: a leaked box never moves. With no size it has no memory to leak.
        return (unsafe { R::describe(Box::leak(Box::new(operation))) }, None);
    }
    let kept = Rc::new(operation);
    // SAFETY: the caller keeps it, and it does not move with its owner.
    (unsafe { R::describe(&kept) }, Some(Box::new(kept)))
}

/// Makes the nonblocking and the persistent form of a call on one buffer.
macro_rules! owning_one {
    ($blocking:ident $started:ident $made:ident $(<$R:ident>)? ($($name:ident: $type:ty),*) $body:expr) => {
        owning_one!(@ $started start_collective Request "Starts " "." $blocking $(<$R>)? ($($name: $type),*) $body);
        owning_one!(@ $made init_collective Persistent "Makes a persistent " "." $blocking $(<$R>)? ($($name: $type),*) $body);
    };
    (@ $method:ident $form:ident $request:ident $verb:literal $end:literal $blocking:ident $(<$R:ident>)? ($($name:ident: $type:ty),*) $body:expr) => {
        #[doc = concat!($verb, "[`", stringify!($blocking), "`](Self::", stringify!($blocking), ")", $end)]
        pub fn $method<T: Pod, B: OwnedData + DerefMut<Target = [T]> $(, $R: Reduction<T> + 'static)?>(
            &self,
            data: B,
            $($name: $type),*
        ) -> Result<$request<B>, Failure<B>> {
            let (operation, kept) = $body;
            self.$form(data, kept, |data| {
                // SAFETY: the request owns the data, and gives nobody access while it is active.
                let data = unsafe { lend_mut(data) };
                Collective::new(operation, data, data)
            })
        }
    };
}

/// Makes the three forms of a reduction.
macro_rules! reductions {
    ($($(#[$doc:meta])* $blocking:ident $started:ident $made:ident $variant:ident($($root:ident)?);)+) => {$(
        $(#[$doc])*
        #[inline]
        pub fn $blocking<T: Pod, R: Reduction<T>>(&self, data: &mut [T], operation: R $(, $root: u32)?) -> Result<()> {
            // SAFETY: both outlast the call.
            let (data, reduction) = unsafe { (lend_mut(data), operation.describe()) };
            match Operation::$variant(reduction $(, $root)?) {
                Operation::Allreduce(_) => self.run_allreduce(data, data, reduction),
                operation => self.run_collective(Collective::new(operation, data, data)),
            }
        }

        owning_one!($blocking $started $made <R> (operation: R $(, $root: u32)?) {
            let (reduction, kept) = keep(operation);
            (Operation::$variant(reduction $(, $root)?), kept)
        });
    )+};
}

/// Makes the three forms of a call with an input and an output.
macro_rules! moves {
    ($($(#[$doc:meta])* $blocking:ident $started:ident $made:ident <$T:ident> ($($name:ident: $type:ty),*) $operation:expr;)+) => {$(
        $(#[$doc])*
        pub fn $blocking<$T: Pod>(&self, input: &[$T], output: &mut [$T] $(, $name: $type)*) -> Result<()> {
            // SAFETY: both outlast the call.
            let (input, output) = unsafe { (lend(input), lend_mut(output)) };
            self.run_collective(Collective::new($operation, input, output))
        }

        moves!(@ $started start_collective Request "Starts " $blocking <$T> ($($name: $type),*) $operation);
        moves!(@ $made init_collective Persistent "Makes a persistent " $blocking <$T> ($($name: $type),*) $operation);
    )+};
    (@ $method:ident $form:ident $request:ident $verb:literal $blocking:ident <$T:ident> ($($name:ident: $type:ty),*) $operation:expr) => {
        #[doc = concat!($verb, "[`", stringify!($blocking), "`](Self::", stringify!($blocking), ").")]
        /// The request owns the pair of its buffers.
        #[allow(clippy::type_complexity)]
        pub fn $method<$T: Pod, I, O>(&self, input: I, output: O $(, $name: $type)*) -> Result<$request<(I, O)>, Failure<(I, O)>>
        where
            I: OwnedData + Deref<Target = [$T]>,
            O: OwnedData + DerefMut<Target = [$T]>,
        {
            self.$form((input, output), None, |(input, output)| {
                // SAFETY: the request owns both, and gives nobody access while it is active.
                let (input, output) = unsafe { (lend(input), lend_mut(output)) };
                Collective::new($operation, input, output)
            })
        }
    };
}

/// The collective calls. Every member makes the same ones in the same order, in any of their forms,
/// and a persistent one counts each time that it is started. None can be cancelled.
impl Communicator {
    /// Returns once every member has called it.
    #[inline]
    pub fn barrier(&self) -> Result<()> {
        self.run_barrier(Call::Barrier)
    }

    /// Starts a [`barrier`](Self::barrier).
    pub fn ibarrier(&self) -> Result<Request<()>> {
        Ok(self.start_collective((), None, |()| forms::barrier())?)
    }

    /// Makes a persistent [`barrier`](Self::barrier).
    pub fn barrier_init(&self) -> Result<Persistent<()>> {
        Ok(self.init_collective((), None, |()| forms::barrier())?)
    }

    /// Gives every member the `data` of `root`. All give the same length.
    pub fn broadcast<T: Pod>(&self, data: &mut [T], root: u32) -> Result<()> {
        // SAFETY: it outlasts the call.
        let data = unsafe { lend_mut(data) };
        self.run_collective(Collective::new(Operation::Broadcast(root), data, data))
    }

    owning_one!(broadcast ibroadcast broadcast_init (root: u32) (Operation::Broadcast(root), None));

    reductions! {
        /// Replaces each element of `data` with an [operation](crate::reduce) over all members'
        /// elements at that index. Every member gets the same bits, and so does every run with the
        /// same ranks on the same hosts.
        allreduce iallreduce allreduce_init Allreduce();
        /// As [`allreduce`](Self::allreduce), but only the `data` of `root` changes.
        reduce ireduce reduce_init Reduce(root);
        /// As [`allreduce`](Self::allreduce), but each member gets the reduction over the ranks up
        /// to its own.
        scan iscan scan_init Scan();
        /// As [`scan`](Self::scan), over the ranks below its own. Rank 0's `data` stays as it is.
        exclusive_scan iexclusive_scan exclusive_scan_init ExclusiveScan();
    }

    moves! {
        /// Fills the `output` of `root` with every member's `input`, in rank order. All inputs have
        /// one length. The other members' outputs are ignored, and may be empty.
        gather igather gather_init <T> (root: u32) Operation::Gather(root);
        /// As [`gather`](Self::gather), for inputs of any lengths. The root's `counts` has each
        /// member's, in elements, and the others' are ignored.
        gatherv igatherv gatherv_init <T> (counts: &[usize], root: u32)
            Operation::Gatherv(blocks::<T>(counts), root);
        /// Cuts the `input` of `root` into equal blocks, and gives each member its own as `output`.
        /// The other members' inputs are ignored, and may be empty.
        scatter iscatter scatter_init <T> (root: u32) Operation::Scatter(root);
        /// As [`scatter`](Self::scatter), for blocks of any lengths. The root's `counts` has each
        /// member's, in elements, and the others' are ignored.
        scatterv iscatterv scatterv_init <T> (counts: &[usize], root: u32)
            Operation::Scatterv(blocks::<T>(counts), root);
        /// As [`gather`](Self::gather), into every member's `output`.
        allgather iallgather allgather_init <T> () Operation::Allgather;
        /// As [`gatherv`](Self::gatherv), into every member's `output`. All give the same `counts`.
        allgatherv iallgatherv allgatherv_init <T> (counts: &[usize])
            Operation::Allgatherv(blocks::<T>(counts));
        /// Cuts both buffers into one equal block for each member. Block `j` of member `i`'s `input`
        /// becomes block `i` of member `j`'s `output`.
        alltoall ialltoall alltoall_init <T> () Operation::Alltoall;
        /// As [`alltoall`](Self::alltoall), for blocks of any lengths that lie end to end. `sent`
        /// has how many elements go to each member, and `received` how many come from each.
        alltoallv ialltoallv alltoallv_init <T> (sent: &[usize], received: &[usize])
            Operation::Alltoallv(blocks::<T>(sent), blocks::<T>(received));
    }
}
