//! The nonblocking collective calls, for any thread.
#![allow(unsafe_code)]

use std::ops::{Deref, DerefMut};
use std::sync::Arc;

use bytemuck::Pod;

use super::forms;
use super::operations::{blocks, lend, lend_mut};
use super::reduce::Reduction;
use crate::engine::coll::{self, Collective, Form, Operation};
use crate::worker::{Cookie, Kept};
use crate::{OwnedData, SharedCommunicator, SharedRequest};

macro_rules! reductions {
    ($($name:ident $variant:ident($($root:ident)?);)+) => {$(
        #[doc = concat!("As [`Communicator::", stringify!($name), "`](crate::Communicator::", stringify!($name), ").")]
        pub fn $name<T: Pod, B, R>(&self, data: B, operation: R $(, $root: u32)?) -> SharedRequest<B>
        where
            B: OwnedData + DerefMut<Target = [T]> + Send,
            R: Reduction<T> + Send + Sync + 'static,
        {
            self.start_reduction(data, operation, |reduction| Operation::$variant(reduction $(, $root)?))
        }
    )+};
}

macro_rules! moves {
    ($($name:ident <$T:ident> ($($argument:ident: $type:ty),*) $operation:expr;)+) => {$(
        #[doc = concat!("As [`Communicator::", stringify!($name), "`](crate::Communicator::", stringify!($name), ").")]
        pub fn $name<$T: Pod, I, O>(&self, input: I, output: O $(, $argument: $type)*) -> SharedRequest<(I, O)>
        where
            I: OwnedData + Deref<Target = [$T]> + Send,
            O: OwnedData + DerefMut<Target = [$T]> + Send,
        {
            self.start_collective((input, output), |(input, output)| {
                // SAFETY: the request owns both, and gives nobody access while it is active.
                let (input, output) = unsafe { (lend(input), lend_mut(output)) };
                Collective::new($operation, input, output)
            })
        }
    )+};
}

/// The collective calls. Each counts when it is called, not when it is awaited, and every member must
/// make the same ones in the same order. So threads that share a communicator must agree on that order
/// among themselves. A call whose request is dropped goes on.
impl SharedCommunicator {
    fn start_collective<B: Send + 'static>(
        &self,
        buffers: B,
        describe: impl FnOnce(&mut B) -> Collective,
    ) -> SharedRequest<B> {
        SharedRequest::start(&self.0, buffers, |engine, buffers| {
            let started = engine.collective(self.0.context, describe(buffers), Form::Nonblocking);
            started.map(Some)
        })
    }

    fn start_reduction<T: Pod, B, R>(
        &self,
        data: B,
        operation: R,
        make: impl FnOnce(coll::Reduction) -> Operation,
    ) -> SharedRequest<B>
    where
        B: OwnedData + DerefMut<Target = [T]> + Send,
        R: Reduction<T> + Send + Sync + 'static,
    {
        let (common, operation) = (&self.0.common, Arc::new(operation));
        self.start_collective(data, |data| {
            let number = common.next_number();
            common.keep(number, Kept::Buffer(Box::new(Arc::clone(&operation)), None));
            // SAFETY: the request owns the data, and gives nobody access while it is active. The
            // worker keeps the operation until the engine queues its cookie.
            let (data, reduction) = unsafe { (lend_mut(data), R::describe(&operation)) };
            Collective::new(make(reduction), data, data).releasing(Cookie::Thread.with(number))
        })
    }

    /// As [`Communicator::ibarrier`](crate::Communicator::ibarrier).
    pub fn ibarrier(&self) -> SharedRequest<()> {
        self.start_collective((), |()| forms::barrier())
    }

    /// As [`Communicator::ibroadcast`](crate::Communicator::ibroadcast).
    pub fn ibroadcast<T: Pod, B>(&self, data: B, root: u32) -> SharedRequest<B>
    where
        B: OwnedData + DerefMut<Target = [T]> + Send,
    {
        self.start_collective(data, |data| {
            // SAFETY: the request owns the data, and gives nobody access while it is active.
            let data = unsafe { lend_mut(data) };
            Collective::new(Operation::Broadcast(root), data, data)
        })
    }

    reductions! {
        iallreduce Allreduce();
        ireduce Reduce(root);
        iscan Scan();
        iexclusive_scan ExclusiveScan();
    }

    moves! {
        igather <T> (root: u32) Operation::Gather(root);
        igatherv <T> (counts: &[usize], root: u32) Operation::Gatherv(blocks::<T>(counts), root);
        iscatter <T> (root: u32) Operation::Scatter(root);
        iscatterv <T> (counts: &[usize], root: u32) Operation::Scatterv(blocks::<T>(counts), root);
        iallgather <T> () Operation::Allgather;
        iallgatherv <T> (counts: &[usize]) Operation::Allgatherv(blocks::<T>(counts));
        ialltoall <T> () Operation::Alltoall;
        ialltoallv <T> (sent: &[usize], received: &[usize])
            Operation::Alltoallv(blocks::<T>(sent), blocks::<T>(received));
    }
}
