//! The calls that every member of a communicator makes together, in the same order.
//!
//! Those in `operations` are one schedule of the engine each. The library's own are made of several,
//! with other work between them. Each of those runs inside [`Communicator::collective`] and waits
//! only through its [`Rounds`]. That is what makes it return on every member when one dies, fails,
//! frees the communicator or is in another call; `engine/coll/` says how.
#![allow(unsafe_code)]

mod forms;
mod operations;
pub mod reduce;
mod shared;

use std::rc::Rc;

use bytemuck::Pod;
use taglane_tag::Context;
use taglane_transports::Peer;

use self::operations::{lend, lend_mut};
use self::reduce::sealed::Reduction;
use crate::engine::Engine;
use crate::engine::coll::{Call, Collective, CollectiveWait, Operation};
use crate::engine::diag::report::Awaited;
use crate::engine::matching::Members;
use crate::{Communicator, Error, Result};

fn lowest(free: &[u64]) -> Option<Context> {
    let word = free.iter().position(|&word| word != 0)?;
    let bit = free[word].trailing_zeros() as usize;
    Some(Context::new((word * 64 + bit) as u16))
}

/// One collective call that is under way.
#[derive(Clone, Copy)]
pub(crate) struct Rounds<'a> {
    communicator: &'a Communicator,
    call: Call,
}

impl Rounds<'_> {
    /// Waits for something that `peer` does in this call, unless that becomes hopeless.
    #[inline]
    pub fn wait<T>(
        self,
        peer: Peer,
        mut check: impl FnMut(&mut Engine) -> Option<Result<T>>,
    ) -> Result<T> {
        let (context, rank) = (self.communicator.context(), self.communicator.rank());
        let mut wait = CollectiveWait::new(context, rank, Some(peer), Vec::new());
        self.communicator.local().wait_for(None, |engine| {
            if let Some(outcome) = check(engine) {
                return Some(
                    outcome.map_err(|error| engine.with_coll(|coll| coll.blame(context, error))),
                );
            }
            engine.note_wait(Awaited::Member(context, self.call, peer));
            engine
                .with_coll(|coll| coll.check(&mut wait))
                .err()
                .map(Err)
        })?
    }

    /// Returns once every member has come this far.
    #[inline]
    pub fn meet(self) -> Result<()> {
        self.communicator.run_barrier(self.call)
    }

    /// Leaves in `bits` those that every member has set.
    fn intersect(self, bits: &mut [u64]) -> Result<()> {
        // SAFETY: the bits outlast the call, and the operation has no state.
        let (bits, and) = unsafe { (lend_mut(bits), Reduction::<u64>::describe(&reduce::And)) };
        let call = Collective::new(Operation::Allreduce(and), bits, bits);
        self.communicator.run_collective(call.within(self.call))
    }

    /// Every member's words, in rank order. All give equally many.
    pub fn all_gather(self, mine: &[u64]) -> Result<Vec<u64>> {
        let mut all = vec![0; mine.len() * self.communicator.size() as usize];
        // SAFETY: both outlast the call.
        let call = unsafe { Collective::new(Operation::Allgather, lend(mine), lend_mut(&mut all)) };
        self.communicator.run_collective(call.within(self.call))?;
        Ok(all)
    }

    /// The least of every member's word.
    pub fn least(self, mine: u64) -> Result<u64> {
        let mut word = [mine];
        // SAFETY: the word outlasts the call, and the operation has no state.
        let (all, min) = unsafe {
            (
                lend_mut(&mut word),
                Reduction::<u64>::describe(&reduce::Min),
            )
        };
        let call = Collective::new(Operation::Allreduce(min), all, all);
        self.communicator.run_collective(call.within(self.call))?;
        Ok(word[0])
    }

    /// Sends `items` to the member that is `distance` ranks further on, and appends to `received`
    /// those of the member that is as far back.
    pub fn shift<T: Pod>(self, distance: u32, items: &[T], received: &mut Vec<T>) -> Result<()> {
        let run = |input, output| {
            let call = Collective::new(Operation::Shift(distance), input, output);
            self.communicator.run_collective(call.within(self.call))
        };
        let (sent, mut count, start) = ([items.len()], [0], received.len());
        // SAFETY: both outlast the call.
        unsafe { run(lend(&sent), lend_mut(&mut count)) }?;
        received.try_reserve(count[0]).map_err(Error::no_memory)?;
        received.resize(start + count[0], T::zeroed());
        // SAFETY: as above.
        unsafe { run(lend(items), lend_mut(&mut received[start..])) }
    }

    /// Opens this rank's `group`, if it has one, on the lowest context that is free on every member.
    /// The inner error is that none is, which all members find alike and which fails no later call.
    ///
    /// A death may fail the call on some members only. So none succeeds until it has heard that
    /// all have opened, and one that opens and then fails never uses that context again: it cannot
    /// know whether the others count it in their epochs, or have sent in it.
    fn open(self, group: Option<(u32, Members)>) -> Result<Result<Option<Communicator>>> {
        let local = self.communicator.local();
        let mut free = local.free_contexts();
        self.intersect(&mut free)?;
        let Some(context) = lowest(&free) else {
            return Ok(Err(Error::NoContext));
        };
        let open = |(rank, members)| Communicator::open(Rc::clone(local), context, rank, members);
        let opened = group.map(open).transpose()?;
        let Err(error) = self.meet() else {
            return Ok(Ok(opened));
        };
        if let Some(opened) = opened {
            // The members on which this call succeeds must not wait for this rank in their next.
            local.with_coll(|coll| coll.end(context, Some(&error)));
            drop(opened);
            local.set_context_free(context, false);
        }
        Err(error)
    }
}

impl Communicator {
    /// Runs this rank's part of a collective call. If `body` fails, for whatever reason, then so
    /// does every wait of another member for this rank, and every later call on the communicator.
    #[inline]
    pub(crate) fn collective<T>(
        &self,
        call: Call,
        body: impl FnOnce(Rounds<'_>) -> Result<T>,
    ) -> Result<T> {
        let (local, communicator) = (self.local(), self);
        let begun = local.with_coll(|coll| coll.begin(self.context()));
        let outcome = begun.and_then(|()| body(Rounds { communicator, call }));
        local.with_coll(|coll| coll.end(self.context(), outcome.as_ref().err()));
        outcome.inspect_err(|_| crate::remote::spread_failure(local))
    }

    /// A communicator of the same ranks, whose messages never mix with this one's. Every member
    /// must call it.
    pub fn duplicate(&self) -> Result<Self> {
        self.duplicate_in(Call::Duplicate)
    }

    /// [`duplicate`](Self::duplicate), as the first step of another call.
    pub(crate) fn duplicate_in(&self, call: Call) -> Result<Self> {
        let group = (self.rank(), self.members().clone());
        let opened = self.collective(call, |rounds| rounds.open(Some(group)))??;
        opened.ok_or(Error::NoContext)
    }

    /// A communicator of the members that give the same colour, ranked by `key` and then by their
    /// rank here. Every member must call it; one that gives no colour gets none.
    pub fn split(&self, colour: Option<u32>, key: i32) -> Result<Option<Self>> {
        self.split_by(colour.map_or(u64::MAX, u64::from), key)
    }

    /// A communicator of the members that share memory with this one, in the order that they have
    /// here. Every member must call it. With no shared-memory transport, each is alone in its own.
    pub fn split_by_host(&self) -> Result<Self> {
        let host = self.local().engine().host();
        let colour = match host {
            0 => 2 * u64::from(self.rank()),
            _ => (host << 1 | 1).min(u64::MAX - 2),
        };
        self.split_by(colour, 0)?.ok_or(Error::NoContext)
    }

    /// The largest colour stands for none.
    fn split_by(&self, colour: u64, key: i32) -> Result<Option<Self>> {
        self.collective(Call::Split, |rounds| {
            let all = rounds.all_gather(&[colour, key as u64])?;
            if colour == u64::MAX {
                return rounds.open(None);
            }
            let mut ranks: Vec<u32> = (0..self.size())
                .filter(|&rank| all[2 * rank as usize] == colour)
                .collect();
            ranks.sort_by_key(|&rank| all[2 * rank as usize + 1] as i64);
            let before = ranks.iter().take_while(|&&rank| rank != self.rank());
            let peers: Vec<u32> = ranks.iter().map(|&rank| self.job_rank(rank)).collect();
            rounds.open(Some((before.count() as u32, Members::new(&peers))))
        })?
    }
}
