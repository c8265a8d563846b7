//! A group of ranks with a context of its own.

use std::fmt;
use std::rc::Rc;

use taglane_tag::Context;

use crate::engine::matching::Members;
use crate::worker::Shared;
use crate::{NULL_RANK, Result};

/// A group of ranks whose messages match only each other's receives.
///
/// Ranks in its calls and statuses are its own. A clone is the same communicator. It is freed when
/// its last clone and request are dropped; messages that were not received by then are dropped too.
#[derive(Clone)]
pub struct Communicator(Rc<Group>);

struct Group {
    shared: Rc<Shared>,
    context: Context,
    rank: u32,
    members: Members,
}

impl Communicator {
    pub(crate) fn open(
        shared: Rc<Shared>,
        context: Context,
        rank: u32,
        members: Members,
    ) -> Result<Self> {
        shared
            .engine()
            .open_context(context, rank, members.clone())?;
        shared.free_contexts.borrow_mut().set(context, false);
        Ok(Self(Rc::new(Group {
            shared,
            context,
            rank,
            members,
        })))
    }

    #[inline(always)]
    pub(crate) fn shared(&self) -> &Rc<Shared> {
        &self.0.shared
    }

    #[inline(always)]
    pub(crate) fn context(&self) -> Context {
        self.0.context
    }

    pub(crate) fn members(&self) -> &Members {
        &self.0.members
    }

    /// This rank's number in the communicator.
    #[inline]
    pub fn rank(&self) -> u32 {
        self.0.rank
    }

    /// How many ranks it has.
    #[inline]
    pub fn size(&self) -> u32 {
        self.0.members.size()
    }

    /// The number in the whole job of one of its ranks, as errors give it. It is [`NULL_RANK`] for
    /// a rank that the communicator does not have.
    pub fn job_rank(&self, rank: u32) -> u32 {
        self.0.members.get(rank).unwrap_or(NULL_RANK)
    }
}

impl Drop for Group {
    fn drop(&mut self) {
        let mut engine = self.shared.engine();
        engine.close_context(self.context);
        self.shared
            .free_contexts
            .borrow_mut()
            .set(self.context, true);
        self.shared.finish_call(engine);
    }
}

impl fmt::Debug for Communicator {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Communicator")
            .field("context", &self.context().get())
            .field("rank", &self.rank())
            .field("size", &self.size())
            .finish()
    }
}
