//! The patterns within one team that the operations are made of.

use std::ops::Range;

use super::board::Width;
use super::cells::Set;
use super::hosts::Team;
use super::schedule::{Round, Schedule, Span, WINDOW, pieces};

/// How many members of a host one member reads, or posts for, in a level of a tree. Twelve covers
/// 144 ranks in two levels. A wider tree has fewer levels, each of which takes longer.
pub const HOST_RADIX: u32 = 12;

/// The same for messages, where each child costs its parent a whole send or receive.
const MESSAGE_RADIX: u32 = 4;

/// Past this length the bytes of a message cost more than its latency, so algorithms that move
/// fewer bytes win over those with fewer rounds.
pub const LONG_MESSAGE: usize = 32 << 10;

/// The longest piece that a host works on at once.
pub const PIECE: usize = Width::Wide.capacity();

/// Gives every member the `data` of `root`.
pub fn broadcast(schedule: &mut Schedule, team: Team<'_>, root: u32, data: Span) {
    let (size, most) = (team.size, if team.is_local() { PIECE } else { usize::MAX });
    let own = (team.own + size - root) % size;
    for piece in pieces(data.len, most).filter(|_| size > 1) {
        let piece = data.part(piece);
        let round = schedule.round(team, piece.len);
        let radix = match round.width() {
            Some(Width::Narrow) => HOST_RADIX,
            // A member that passed long data on would only copy it twice more.
            Some(Width::Wide) => size,
            None if piece.len < LONG_MESSAGE => MESSAGE_RADIX,
            None => 2,
        };
        if own > 0 {
            let parent = (root + (own - 1) / radix) % size;
            schedule.read(round, parent, 0, piece);
            schedule.release(round, Set::one(parent));
        }
        let first = own.saturating_mul(radix).saturating_add(1).min(size);
        let children = Set::run((root + first) % size, radix.min(size - first));
        schedule.post(round, children, piece);
    }
}

/// Reduces what `writers` have posted at `offset`, in their order. `mine` stands for this member's
/// own post, and may be `result`.
pub fn fold(
    schedule: &mut Schedule,
    round: Round<'_>,
    writers: Set,
    offset: usize,
    [mine, result]: [Span; 2],
) {
    let (own, backwards) = (round.team.own, writers.iter(round.team.size).rev());
    let is_needed_later = mine == result && backwards.clone().skip(1).any(|writer| writer == own);
    let sum = match is_needed_later {
        true => schedule.scratch(result.len),
        false => result,
    };
    for (index, writer) in backwards.enumerate() {
        match (index, writer == own) {
            (0, true) => schedule.copy(mine, sum),
            (0, false) => schedule.read(round, writer, offset, sum),
            (_, true) => schedule.combine(mine, sum),
            (_, false) => schedule.read_and_combine(round, writer, offset, sum),
        }
    }
    schedule.release(round, writers);
    schedule.copy(sum, result);
}

/// Reduces every member's `mine`, in their order, into the `result` of one of them or of all.
pub fn reduce(
    schedule: &mut Schedule,
    team: Team<'_>,
    target: Option<u32>,
    [mine, result]: [Span; 2],
) {
    let (Team { size, own, .. }, mut partial, mut stride) = (team, mine, 1);
    let radix = if team.is_local() {
        HOST_RADIX
    } else {
        MESSAGE_RADIX
    };
    if target.is_none() && size > radix {
        reduce(schedule, team, Some(0), [mine, result]);
        return broadcast(schedule, team, 0, result);
    }
    let siblings = |first: u32, stride: u32| Set {
        first,
        stride,
        count: (size - first).div_ceil(stride).min(radix),
    };
    while size.div_ceil(stride) > radix {
        let (round, parent) = (schedule.round(team, mine.len), own - own % (stride * radix));
        if own == parent {
            let sum = schedule.scratch(mine.len);
            fold(schedule, round, siblings(own, stride), 0, [partial, sum]);
            partial = sum;
        } else if own % stride == 0 {
            schedule.post(round, Set::one(parent), partial);
        }
        stride *= radix;
    }
    // Whoever wants the result does the last level itself, which saves a round.
    let round = schedule.round(team, mine.len);
    if own % stride == 0 {
        schedule.post(round, target.map_or(Set::run(0, size), Set::one), partial);
    }
    if target.is_none_or(|target| target == own) {
        fold(schedule, round, siblings(0, stride), 0, [partial, result]);
    }
}

/// Gives `leader` every member's `mine`, each in its own `part` of `all`.
pub fn collect(
    schedule: &mut Schedule,
    team: Team<'_>,
    leader: u32,
    [mine, all]: [Span; 2],
    part: impl Fn(u32) -> Range<usize>,
) {
    let longest = (0..team.size).map(|member| part(member).len()).max();
    let round = schedule.round(team, longest.unwrap_or(0));
    if team.own != leader {
        return schedule.post(round, Set::one(leader), mine);
    }
    schedule.copy(mine, all.part(part(leader)));
    for member in (0..team.size).filter(|&member| member != leader) {
        schedule.read(round, member, 0, all.part(part(member)));
    }
    schedule.release(round, Set::run(0, team.size));
}

/// Gives each member, as `mine`, its equal block of the `all` of `leader`.
pub fn deal(schedule: &mut Schedule, team: Team<'_>, leader: u32, [all, mine]: [Span; 2]) {
    let (block, size) = (mine.len, team.size as usize);
    for members in pieces(size, (PIECE / block.max(1)).max(1)) {
        let round = schedule.round(team, members.len() * block);
        let offset = |member: u32| (member as usize - members.start) * block;
        if team.own == leader {
            let readers = Set::run(members.start as u32, members.len() as u32);
            let blocks = all.part(members.start * block..members.end * block);
            schedule.post_parts(round, readers, blocks, 0..0, |it| {
                offset(it)..offset(it) + block
            });
        } else if members.contains(&(team.own as usize)) {
            schedule.read(round, leader, offset(team.own), mine);
            schedule.release(round, Set::one(leader));
        }
    }
    if team.own == leader {
        schedule.copy(all.block(leader, block), mine);
    }
}

/// Sends other members what `sent` gives for them, and receives what `received` gives, by messages.
/// Both ends of a pair come to it in the same window, so neither waits for the other's next.
pub fn exchange(
    schedule: &mut Schedule,
    team: Team<'_>,
    sent: impl Fn(u32) -> Option<Span>,
    received: impl Fn(u32) -> Option<Span>,
) {
    let Team { size, own, .. } = team;
    for first in (1..size).step_by(WINDOW as usize) {
        let distances = first..size.min(first + WINDOW);
        for from in distances
            .clone()
            .map(|distance| (own + size - distance) % size)
        {
            received(from).inspect(|&span| schedule.start_receive(team, from, span));
        }
        for to in distances.map(|distance| (own + distance) % size) {
            sent(to).inspect(|&span| schedule.send(team, to, span));
        }
        schedule.await_all();
    }
}
