//! The three forms of a collective call, for any description of one. The C library uses them too.

use std::any::Any;

use taglane_request::{Buffer, Id};

use crate::engine::coll::{Call, Collective, Form, Operation, Reduction};
use crate::messages::Borrowed;
use crate::{Communicator, Failure, Persistent, Request, Result};

pub(super) fn barrier() -> Collective {
    Collective::new(Operation::Barrier, Buffer::EMPTY, Buffer::EMPTY)
}

impl Communicator {
    /// Makes a call, and returns when it has ended.
    #[doc(hidden)]
    #[inline(never)]
    pub fn run_collective(&self, mut call: Collective) -> Result<()> {
        let tried = (self.local().engine()).try_collective(self.context(), &mut call);
        if let Some(ended) = tried {
            return ended;
        }
        let id = self
            .local()
            .engine()
            .collective(self.context(), call, Form::Blocking)?;
        Borrowed(self.local(), id).wait().map(drop)
    }

    /// The same for a barrier, which may be a step of another call. It has a fast path.
    #[inline]
    pub(super) fn run_barrier(&self, call: Call) -> Result<()> {
        let tried = self.local().engine().try_meet(self.context(), call);
        tried.unwrap_or_else(|| self.run_collective(barrier().within(call)))
    }

    /// The same for an allreduce.
    #[doc(hidden)]
    #[inline(always)]
    pub fn run_allreduce(&self, input: Buffer, output: Buffer, reduction: Reduction) -> Result<()> {
        let tried =
            (self.local().engine()).try_allreduce(self.context(), [&input, &output], &reduction);
        tried.unwrap_or_else(|| {
            self.run_collective(Collective::new(
                Operation::Allreduce(reduction),
                input,
                output,
            ))
        })
    }

    /// Starts the call that `describe` gives, for a request that owns `buffers`. What is `kept`
    /// lives for as long as the engine may use the call's reduction.
    #[doc(hidden)]
    pub fn start_collective<B>(
        &self,
        buffers: B,
        kept: Option<Box<dyn Any>>,
        describe: impl FnOnce(&mut B) -> Collective,
    ) -> Result<Request<B>, Failure<B>> {
        Request::new(self, buffers, |buffers| {
            self.create(describe(buffers), kept, Form::Nonblocking)
                .map(Some)
        })
    }

    /// As that, for a persistent request.
    #[doc(hidden)]
    pub fn init_collective<B>(
        &self,
        buffers: B,
        kept: Option<Box<dyn Any>>,
        describe: impl FnOnce(&mut B) -> Collective,
    ) -> Result<Persistent<B>, Failure<B>> {
        Persistent::new(self, buffers, |buffers| {
            self.create(describe(buffers), kept, Form::Persistent)
        })
    }

    fn create(&self, mut call: Collective, kept: Option<Box<dyn Any>>, form: Form) -> Result<Id> {
        if let Some(kept) = kept {
            call = call.releasing(self.local().adopt(kept));
        }
        self.local().engine().collective(self.context(), call, form)
    }
}
