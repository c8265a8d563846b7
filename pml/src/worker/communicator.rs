//! A group of ranks with a context of its own.

use std::fmt;
use std::rc::Rc;

use taglane_tag::Context;

use super::local::Local;
use crate::engine::matching::Members;
use crate::{NULL_RANK, Result};

/// A group of ranks whose messages match only each other's receives.
///
/// Ranks in its calls and statuses are its own. A clone is the same communicator. It is freed when
/// its last clone and request are dropped; messages that were not received by then are dropped too.
#[derive(Clone)]
pub struct Communicator(Rc<Group>);

struct Group {
    local: Rc<Local>,
    context: Context,
    rank: u32,
    members: Members,
}

impl Communicator {
    pub(crate) fn open(
        local: Rc<Local>,
        context: Context,
        rank: u32,
        members: Members,
    ) -> Result<Self> {
        local
            .engine()
            .open_context(context, rank, members.clone())?;
        local.set_context_free(context, false);
        Ok(Self(Rc::new(Group {
            local,
            context,
            rank,
            members,
        })))
    }

    #[inline(always)]
    pub(crate) fn local(&self) -> &Rc<Local> {
        &self.0.local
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
        let context = self.context;
        self.local.tear_down(move |local| {
            let mut engine = local.engine();
            engine.close_context(context);
            local.set_context_free(context, true);
            local.finish_call(engine);
        });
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
