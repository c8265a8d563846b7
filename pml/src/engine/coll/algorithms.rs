//! Which schedule carries out a call.

use std::ops::Range;

use super::moving::Mover;
use super::operation::{Collective, Operation};
use super::reducing::{self, Reducer};
use super::schedule::{Schedule, Span, Storage};
use super::site::Site;

/// A broadcast or reduction is carried out in segments of this length, each with its own schedule.
/// That bounds its memory, and lets hosts pass one segment on while the next arrives. Shorter ones
/// would add their rounds' latency more often.
pub const SEGMENT: usize = 512 << 10;

/// Works out this member's steps for the segment that starts at byte `start`. Gives the start of the
/// next, if there is one.
pub fn build(
    schedule: &mut Schedule,
    call: &Collective,
    site: &Site,
    start: usize,
) -> Option<usize> {
    let is_scan = matches!(
        call.operation,
        Operation::Scan(_) | Operation::ExclusiveScan(_)
    );
    let is_ordered = is_scan || call.reduction().is_some_and(|it| !it.is_commutative());
    let (hosts, rank) = (site.hosts(is_ordered), site.rank());
    let (input, output) = (
        Span::new(Storage::Input, call.input.len()),
        Span::new(Storage::Output, call.output.len()),
    );

    let (len, element) = (
        input.len.max(output.len),
        call.reduction().map_or(1, |it| it.element()),
    );
    let end = len.min(start + (SEGMENT - SEGMENT % element).max(element));
    let segment = |storage| Span::new(storage, len).part(start..end);
    let operands = [
        if call.is_in_place() {
            Storage::Output
        } else {
            Storage::Input
        },
        Storage::Output,
    ]
    .map(segment);

    let (mover, reducer) = (Mover { hosts, rank }, |reduction| {
        // The library's own calls never ask for a wide board.
        Reducer::new(hosts, rank, reduction, call.call.moves_data())
    });
    let listed =
        |span: Span, blocks: &[Range<usize>], rank: u32| span.part(blocks[rank as usize].clone());
    match &call.operation {
        Operation::Barrier => reducing::barrier(schedule, hosts, rank),
        &Operation::Broadcast(root) => {
            let storage = if rank == root {
                Storage::Input
            } else {
                Storage::Output
            };
            mover.broadcast(schedule, root, segment(storage))
        }
        Operation::Reduce(it, root) => reducer(it).reduce(schedule, *root, operands),
        Operation::Allreduce(it) => reducer(it).allreduce(schedule, operands),
        Operation::Scan(it) => reducer(it).scan(schedule, false, operands),
        Operation::ExclusiveScan(it) => reducer(it).scan(schedule, true, operands),
        &Operation::Gather(root) => mover.gather(schedule, root, [input, output]),
        &Operation::Scatter(root) => mover.scatter(schedule, root, [input, output]),
        Operation::Gatherv(blocks, root) => {
            mover.gather_directly(schedule, *root, input, |rank| listed(output, blocks, rank))
        }
        Operation::Scatterv(blocks, root) => {
            mover.scatter_directly(schedule, *root, |rank| listed(input, blocks, rank), output)
        }
        Operation::Allgather => {
            let block = |rank: u32| rank as usize * input.len..(rank as usize + 1) * input.len;
            mover.allgather(schedule, [input, output], block)
        }
        Operation::Allgatherv(blocks) => mover.allgather(schedule, [input, output], |rank| {
            blocks[rank as usize].clone()
        }),
        &Operation::Shift(distance) => mover.shift(schedule, distance, [input, output]),
        Operation::Alltoall => mover.alltoall(schedule, [input, output]),
        Operation::Alltoallv(sent, received) => mover.alltoallv(
            schedule,
            |rank| listed(input, sent, rank),
            |rank| listed(output, received, rank),
        ),
    }
    let has_segments =
        call.reduction().is_some() || matches!(call.operation, Operation::Broadcast(_));
    (has_segments && end < len).then_some(end)
}
