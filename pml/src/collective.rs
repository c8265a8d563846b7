//! The calls that every member of a communicator makes together, in the same order.
//!
//! Each step takes `log2(size)` rounds. A rank that meets a failure goes through the remaining rounds
//! all the same and passes the failure on, so that nobody is left waiting for it.

use std::rc::Rc;

use taglane_tag::Context;

use crate::engine::Members;
use crate::select::LibraryTag;
use crate::{Communicator, Error, Gather, Result, Scatter};

/// One bit for each context, set while it is free on this rank.
pub(crate) struct FreeContexts(Vec<u64>);

impl Default for FreeContexts {
    fn default() -> Self {
        Self(vec![u64::MAX; (1 << 16) / 64])
    }
}

impl FreeContexts {
    pub fn set(&mut self, context: Context, free: bool) {
        let (word, bit) = (context.get() as usize / 64, context.get() % 64);
        self.0[word] = self.0[word] & !(1 << bit) | u64::from(free) << bit;
    }
}

fn lowest(free: &[u64]) -> Option<Context> {
    let word = free.iter().position(|&word| word != 0)?;
    let bit = free[word].trailing_zeros() as usize;
    Some(Context::new((word * 64 + bit) as u16))
}

/// The rounds of one collective call, and the first failure that they met.
struct Rounds<'a> {
    communicator: &'a Communicator,
    tag: LibraryTag,
    failure: Option<Error>,
}

impl Rounds<'_> {
    fn distances(&self) -> impl Iterator<Item = u32> + use<> {
        let size = self.communicator.size();
        (0..u32::BITS)
            .map(|round| 1 << round)
            .take_while(move |&distance| distance < size)
    }

    /// Sends to the rank `distance` below and receives from the one as far above.
    fn shift(&mut self, distance: u32, out: &[u64], into: &mut [u64]) {
        let (rank, size) = (self.communicator.rank(), self.communicator.size());
        let (to, from) = ((rank + size - distance) % size, (rank + distance) % size);
        let blamed = [match self.failure {
            None => 0,
            Some(Error::PeerGone { rank, .. } | Error::Unreachable { rank, .. }) => {
                u64::from(rank) + 1
            }
            Some(_) => u64::from(self.communicator.job_rank(rank)) + 1,
        }];
        let mut heard = [0];
        let (out, mut into) = (
            Gather::new([&blamed, out]),
            Scatter::new([&mut heard, into]),
        );
        let (communicator, tag) = (self.communicator, self.tag);
        // Each half runs to its end although the other fails, so that the members stay in step.
        let sent = communicator.scope(|scope| {
            scope.irecv(&mut into, from, tag)?;
            Ok(communicator.send(&out, to, tag))
        });
        let outcome = sent.and_then(|sent| sent);
        let passed_on = heard[0].checked_sub(1).map(|rank| Error::PeerGone {
            rank: rank as u32,
            cause: "another member of the communicator has lost it".into(),
        });
        self.failure = self.failure.take().or(passed_on).or(outcome.err());
    }

    fn intersect(&mut self, bits: &mut [u64]) {
        let mut theirs = vec![0; bits.len()];
        for distance in self.distances() {
            self.shift(distance, bits, &mut theirs);
            bits.iter_mut()
                .zip(&theirs)
                .for_each(|(mine, theirs)| *mine &= theirs);
        }
    }

    /// Every member's words, in rank order. All give equally many.
    fn all_gather(&mut self, mine: &[u64]) -> Vec<u64> {
        let mut all = mine.to_vec();
        all.resize(mine.len() * self.communicator.size() as usize, 0);
        for distance in self.distances() {
            let (known, rest) = all.split_at_mut(distance as usize * mine.len());
            let count = known.len().min(rest.len());
            self.shift(distance, &known[..count], &mut rest[..count]);
        }
        all.rotate_right(self.communicator.rank() as usize * mine.len());
        all
    }

    /// Opens this rank's `group`, if it has one, on the lowest context that is free on every member.
    ///
    /// A death may fail the call on some members only. So none succeeds until it has heard that
    /// all have opened, and one that opens and then fails never uses that context again: it cannot
    /// know whether the others count it in their epochs, or have sent in it.
    fn open(mut self, group: Option<(u32, Members)>) -> Result<Option<Communicator>> {
        let shared = self.communicator.shared();
        let mut free = shared.free_contexts.borrow().0.clone();
        self.intersect(&mut free);
        let mut opened = None;
        if self.failure.is_none()
            && let Some((context, (rank, members))) = lowest(&free).zip(group)
        {
            match Communicator::open(Rc::clone(shared), context, rank, members) {
                Ok(communicator) => opened = Some(communicator),
                Err(error) => self.failure = Some(error),
            }
        }
        self.intersect(&mut []);
        let Err(error) = self.end() else {
            return lowest(&free).map(|_| opened).ok_or(Error::NoContext);
        };
        if let Some(context) = opened.map(|dropped| dropped.context()) {
            shared.free_contexts.borrow_mut().set(context, false);
        }
        Err(error)
    }

    fn end(self) -> Result<()> {
        self.failure.map_or(Ok(()), Err)
    }
}

impl Communicator {
    fn rounds(&self, tag: LibraryTag) -> Rounds<'_> {
        Rounds {
            communicator: self,
            tag,
            failure: None,
        }
    }

    /// Leaves in `bits` those that every member has set.
    pub(crate) fn intersect(&self, bits: &mut [u64]) -> Result<()> {
        let mut rounds = self.rounds(LibraryTag::Agree);
        rounds.intersect(bits);
        rounds.end()
    }

    /// Returns once every member has called it.
    pub fn barrier(&self) -> Result<()> {
        self.intersect(&mut [])
    }

    /// A communicator of the same ranks, whose messages never mix with this one's. Every member
    /// must call it.
    pub fn duplicate(&self) -> Result<Self> {
        let group = (self.rank(), self.members().clone());
        let opened = self.rounds(LibraryTag::Agree).open(Some(group))?;
        opened.ok_or(Error::NoContext)
    }

    /// A communicator of the members that give the same colour, ranked by `key` and then by their
    /// rank here. Every member must call it; one that gives no colour gets none.
    pub fn split(&self, colour: Option<u32>, key: i32) -> Result<Option<Self>> {
        let colour = colour.map_or(u64::MAX, u64::from);
        let mut rounds = self.rounds(LibraryTag::Gather);
        let all = rounds.all_gather(&[colour, key as u64]);
        if colour == u64::MAX {
            return rounds.open(None);
        }
        let mut ranks: Vec<u32> = (0..self.size())
            .filter(|&rank| all[2 * rank as usize] == colour)
            .collect();
        ranks.sort_by_key(|&rank| all[2 * rank as usize + 1] as i64);
        let rank = ranks
            .iter()
            .take_while(|&&rank| rank != self.rank())
            .count() as u32;
        let peers: Vec<u32> = ranks.iter().map(|&rank| self.job_rank(rank)).collect();
        rounds.open(Some((rank, Members::new(&peers))))
    }
}
