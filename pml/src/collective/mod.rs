//! The calls that every member of a communicator makes together, in the same order.
//!
//! Each runs inside [`Communicator::collective`] and waits only through its [`Rounds`]. That is
//! what makes it return on every member when one dies, fails, frees the communicator or is in
//! another call; `engine/coll.rs` says how. Each step takes `log2(size)` rounds.

use std::rc::Rc;

use taglane_tag::Context;
use taglane_transports::Peer;

use crate::engine::Engine;
use crate::engine::coll::{Call, CollectiveWait};
use crate::engine::diag::report::Awaited;
use crate::engine::matching::Members;
use crate::messages::select::LibraryTag;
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
                    outcome
                        .map_err(|error| engine.with_coll(|coll| coll.blame(context, peer, error))),
                );
            }
            engine.note_wait(Awaited::Member(context, self.call, peer));
            engine
                .with_coll(|coll| coll.check(&mut wait))
                .err()
                .map(Err)
        })?
    }

    /// Sends to the rank `distance` below and receives from the one as far above.
    ///
    /// The requests own their buffers, so that a failed round never has to wait for them.
    fn shift(self, distance: u32, out: &[u64], into: &mut [u64]) -> Result<()> {
        let (communicator, call) = (self.communicator, self.call as u64);
        let (context, rank, size) = (
            communicator.context(),
            communicator.rank(),
            communicator.size(),
        );
        let (to, from) = ((rank + size - distance) % size, (rank + distance) % size);
        let (to_peer, from_peer) = (communicator.job_rank(to), communicator.job_rank(from));
        let buffers = &communicator.local().round_buffers;
        let [mut sent, mut received] = buffers.take();
        sent.clear();
        sent.push(call);
        sent.extend_from_slice(out);
        received.resize(1 + into.len(), 0);
        let blame = |peer, error| {
            communicator
                .local()
                .with_coll(|coll| coll.blame(context, peer, error))
        };
        let send = communicator.isend(sent, to, LibraryTag);
        let send = send.map_err(|failure| blame(to_peer, failure.error))?;
        let exchanged = (|| {
            let receive = communicator.irecv(received, from, LibraryTag)?;
            self.wait(from_peer, |engine| receive.check(engine).map(|_| Ok(())))?;
            let received = match receive.finish() {
                Ok((received, _)) => received,
                Err(failure) if matches!(failure.error, Error::Truncated { .. }) => failure.buffer,
                Err(failure) => return Err(blame(from_peer, failure.error)),
            };
            if received[0] != call {
                return Err(self.other_call(from_peer, received[0]));
            }
            // A rank that is absent either has the message or will never take it.
            self.wait(to_peer, |engine| match send.check(engine) {
                Some(Ok(_)) => Some(Ok(())),
                _ if engine.with_coll(|coll| coll.is_absent(context, to_peer)) => Some(Ok(())),
                outcome => outcome.map(|outcome| outcome.map(drop)),
            })?;
            Ok(received)
        })();
        let sent = match send.is_active() {
            true => {
                send.cancel();
                Vec::new()
            }
            false => send.finish().map_or(Vec::new(), |(sent, _)| sent),
        };
        let received = exchanged?;
        into.copy_from_slice(&received[1..]);
        buffers.set([sent, received]);
        Ok(())
    }

    #[cold]
    fn other_call(self, rank: Peer, theirs: u64) -> Error {
        let own = self.communicator.job_rank(self.communicator.rank());
        let what = format!(
            "rank {rank} is in {} and rank {own} in {}, but all members must make their \
             collective calls in the same order",
            Call::name(theirs),
            Call::name(self.call as u64)
        );
        Error::Mismatch { rank, what }
    }

    /// Returns once every member has come this far.
    pub fn meet(self) -> Result<()> {
        Call::distances(self.communicator.size()).try_for_each(|d| self.shift(d, &[], &mut []))
    }

    /// Leaves in `bits` those that every member has set.
    fn intersect(self, bits: &mut [u64]) -> Result<()> {
        let mut theirs = vec![0; bits.len()];
        for distance in Call::distances(self.communicator.size()) {
            self.shift(distance, bits, &mut theirs)?;
            (bits.iter_mut().zip(&theirs)).for_each(|(mine, theirs)| *mine &= theirs);
        }
        Ok(())
    }

    /// Every member's words, in rank order. All give equally many.
    pub fn all_gather(self, mine: &[u64]) -> Result<Vec<u64>> {
        let mut all = mine.to_vec();
        all.resize(mine.len() * self.communicator.size() as usize, 0);
        for distance in Call::distances(self.communicator.size()) {
            let (known, rest) = all.split_at_mut(distance as usize * mine.len());
            let count = known.len().min(rest.len());
            self.shift(distance, &known[..count], &mut rest[..count])?;
        }
        all.rotate_right(self.communicator.rank() as usize * mine.len());
        Ok(all)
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
            local.with_coll(|coll| coll.end(context, opened.rank(), Some(&error)));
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
        local.with_coll(|coll| coll.end(self.context(), self.rank(), outcome.as_ref().err()));
        outcome.inspect_err(|_| crate::remote::spread_failure(local))
    }

    /// Returns once every member has called it.
    pub fn barrier(&self) -> Result<()> {
        self.collective(Call::Barrier, |rounds| rounds.meet())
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
        let colour = colour.map_or(u64::MAX, u64::from);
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
