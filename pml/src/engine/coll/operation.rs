//! A collective call as a front describes it, and the checks on that.

use std::ops::Range;

use taglane_request::Buffer;

use super::call::{Call, Signature};
use super::reduction::Reduction;
use crate::error::{Error, Result};

/// What a collective call does with its two buffers. A number is the root. A list has, for each
/// member, the range in bytes of its block; with a root, only the root's list counts.
#[derive(Clone, Debug)]
pub enum Operation {
    /// Returns once every member has begun it.
    Barrier,
    /// The root's input goes to every other member's output.
    Broadcast(u32),
    /// The reduction of all inputs goes to the root's output.
    Reduce(Reduction, u32),
    /// It goes to every output.
    Allreduce(Reduction),
    /// Each output gets the reduction of the inputs up to its own.
    Scan(Reduction),
    /// The same without its own. Rank 0's output is left as it is.
    ExclusiveScan(Reduction),
    /// The inputs, of one length, go to the root's output in rank order.
    Gather(u32),
    /// They have any lengths.
    Gatherv(Vec<Range<usize>>, u32),
    /// Each output gets its equal block of the root's input.
    Scatter(u32),
    /// The blocks have any lengths.
    Scatterv(Vec<Range<usize>>, u32),
    /// As a gather, to every output.
    Allgather,
    /// As a gatherv, to every output.
    Allgatherv(Vec<Range<usize>>),
    /// Block `j` of member `i`'s input becomes block `i` of member `j`'s output.
    Alltoall,
    /// The same with the listed blocks of the input, and then those of the output.
    Alltoallv(Vec<Range<usize>>, Vec<Range<usize>>),
    /// Each input goes to the output of the member that is so many ranks further on, going round.
    /// It is an alltoallv that needs no lists.
    Shift(u32),
}

/// One member's part in a collective call.
///
/// Either buffer may have gaps, and what the members do depends only on the packed lengths. To work
/// in place, give a reduction or an alltoall the same buffer twice, and a gather or scatter the
/// member's own block of the other buffer. They must not overlap in any other way.
#[derive(Debug)]
pub struct Collective {
    pub(super) operation: Operation,
    pub(super) input: Buffer,
    pub(super) output: Buffer,
    /// What the user knows it as.
    pub(super) call: Call,
    pub(super) cookie: Option<u64>,
}

impl Collective {
    /// A buffer that this member has no use for is ignored.
    #[inline]
    pub fn new(operation: Operation, input: Buffer, output: Buffer) -> Self {
        let call = match operation {
            Operation::Barrier => Call::Barrier,
            Operation::Broadcast(_) => Call::Broadcast,
            Operation::Reduce(..) => Call::Reduce,
            Operation::Allreduce(_) => Call::Allreduce,
            Operation::Scan(_) => Call::Scan,
            Operation::ExclusiveScan(_) => Call::ExclusiveScan,
            Operation::Gather(_) => Call::Gather,
            Operation::Gatherv(..) => Call::Gatherv,
            Operation::Scatter(_) => Call::Scatter,
            Operation::Scatterv(..) => Call::Scatterv,
            Operation::Allgather => Call::Allgather,
            Operation::Allgatherv(_) => Call::Allgatherv,
            Operation::Alltoall => Call::Alltoall,
            Operation::Alltoallv(..) | Operation::Shift(_) => Call::Alltoallv,
        };
        Self {
            operation,
            input,
            output,
            call,
            cookie: None,
        }
    }

    /// Makes it a step of one of the library's own calls. It must synchronise the members if that does.
    pub(crate) fn within(self, call: Call) -> Self {
        debug_assert!(self.call.synchronises() || !call.synchronises());
        Self { call, ..self }
    }

    /// Has `cookie` queued as a completion once the engine has no more use for the call's
    /// reduction, also if the call is refused.
    pub fn releasing(self, cookie: u64) -> Self {
        let cookie = Some(cookie);
        Self { cookie, ..self }
    }

    pub(super) fn reduction(&self) -> Option<&Reduction> {
        use Operation::{Allreduce, ExclusiveScan, Reduce, Scan};
        match &self.operation {
            Reduce(it, _) | Allreduce(it) | Scan(it) | ExclusiveScan(it) => Some(it),
            _ => None,
        }
    }

    fn root(&self) -> Option<u32> {
        use Operation::{Broadcast, Gather, Gatherv, Reduce, Scatter, Scatterv};
        match self.operation {
            Broadcast(root) | Reduce(_, root) | Gather(root) | Scatter(root) => Some(root),
            Gatherv(_, root) | Scatterv(_, root) => Some(root),
            _ => None,
        }
    }

    /// Whether its schedule depends on more than its signature.
    pub(super) fn has_lists(&self) -> bool {
        use Call::{Allgatherv, Alltoallv, Gatherv, Scatterv};
        matches!(
            self.call,
            Gatherv | Scatterv | Allgatherv | Alltoallv | Call::Mesh
        )
    }

    /// Whether its two buffers are one run of memory.
    pub(super) fn is_in_place(&self) -> bool {
        self.input.as_ptr().is_some()
            && (self.input.as_ptr(), self.input.len()) == (self.output.as_ptr(), self.output.len())
    }

    /// Checks it for member `rank` of `size`, and forgets the buffer that it has no use for.
    pub(super) fn check(&mut self, rank: u32, size: u32) -> Result<Signature> {
        let root = self.root();
        if let Some(rank) = root.filter(|&root| root >= size) {
            return Err(Error::NoSuchRank { rank, size });
        }
        match (&self.operation, root == Some(rank)) {
            (Operation::Barrier, _) => (self.input, self.output) = (Buffer::EMPTY, Buffer::EMPTY),
            (Operation::Broadcast(_), true)
            | (Operation::Reduce(..) | Operation::Gather(_) | Operation::Gatherv(..), false) => {
                self.output = Buffer::EMPTY
            }
            (Operation::Broadcast(_) | Operation::Scatter(_) | Operation::Scatterv(..), false) => {
                self.input = Buffer::EMPTY
            }
            _ => {}
        }
        let name = Call::name(self.call as u64);
        let len = (self.agreed_length(
            rank as usize,
            size as usize,
            root.is_none_or(|it| it == rank),
        ))
        .map_err(|why| Error::Invalid(format!("{name} {why}")))?;
        Ok(Signature::new(
            self.call,
            root.unwrap_or(0),
            self.reduction(),
            len,
        ))
    }

    /// The second word of its signature, or what is wrong. `has_both` is false on all but the root.
    fn agreed_length(&self, rank: usize, size: usize, has_both: bool) -> Result<u64, String> {
        let (input, output) = (self.input.len(), self.output.len());
        let expect = |which: &str, len: usize, count: usize, block: usize| {
            if has_both && block.checked_mul(count) != Some(len) {
                let needed = count as u128 * block as u128;
                return Err(format!("needs an {which} of {needed} bytes, not {len}"));
            }
            Ok(block as u64)
        };
        let listed = |which: &str, blocks: &[Range<usize>], len: usize, own: Option<usize>| {
            let is_outside = |block: &&Range<usize>| block.start > block.end || block.end > len;
            if !has_both {
                Ok(0)
            } else if blocks.len() != size {
                let count = blocks.len();
                Err(format!(
                    "needs a count for each of {size} ranks, not {count} counts"
                ))
            } else if let Some(Range { end, .. }) = blocks.iter().find(is_outside) {
                Err(format!(
                    "has counts that reach byte {end} of an {which} of {len} bytes"
                ))
            } else if let Some(own) = own.filter(|&own| own != blocks[rank].len()) {
                let counted = blocks[rank].len();
                Err(format!(
                    "counts {counted} bytes for this rank's own block of {own}"
                ))
            } else {
                Ok(0)
            }
        };
        if let Some(element) = self.reduction().map(Reduction::element) {
            return match element != 0 && input.is_multiple_of(element) {
                true => expect("output", output, 1, input),
                false => Err(format!(
                    "cannot cut {input} bytes into elements of {element}"
                )),
            };
        }
        match &self.operation {
            Operation::Gather(_) | Operation::Allgather => expect("output", output, size, input),
            Operation::Scatter(_) => expect("input", input, size, output),
            Operation::Gatherv(blocks, _) => listed("output", blocks, output, Some(input)),
            Operation::Scatterv(blocks, _) => listed("input", blocks, input, Some(output)),
            Operation::Allgatherv(blocks) => {
                listed("output", blocks, output, Some(input))?;
                let total = (blocks.iter()).try_fold(0usize, |sum, it| sum.checked_add(it.len()));
                match total.is_some_and(|total| total <= output) {
                    true => Ok(digest(blocks)),
                    false => Err("has blocks that overlap in its output".into()),
                }
            }
            Operation::Alltoall if !input.is_multiple_of(size * self.input.element().max(1)) => {
                Err(format!(
                    "cannot cut {input} bytes into {size} equal blocks of whole elements"
                ))
            }
            Operation::Alltoall => expect("output", output, size, input / size),
            Operation::Alltoallv(sent, received) => {
                listed("input", sent, input, None)?;
                listed("output", received, output, Some(sent[rank].len()))
            }
            Operation::Shift(_) => Ok(0),
            _ => Ok(input.max(output) as u64),
        }
    }
}

/// A word that lists of different lengths hardly ever share.
fn digest(blocks: &[Range<usize>]) -> u64 {
    blocks.iter().map(|block| block.len() as u64).fold(1, mix)
}

/// Adds a word to a digest.
pub(super) fn mix(digest: u64, word: u64) -> u64 {
    (digest.rotate_left(23) ^ word).wrapping_mul(0x9e37_79b9_7f4a_7c15)
}
