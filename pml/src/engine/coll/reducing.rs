//! The schedules of barriers, reductions and scans.
//!
//! The order in which elements are combined depends only on the length, the operation and the
//! hosts. Where several members work out the same value, they do it in the same order.

use std::ops::Range;

use super::call::distances;
use super::cells::Set;
use super::hosts::{Hosts, Leaders, Team};
use super::reduction::Reduction;
use super::schedule::{Round, Schedule, Span, pieces};
use super::trees::{self, LONG_MESSAGE, PIECE};

/// Up to this length a host reduces in a tree, which has the fewest rounds. Past it each member
/// reduces a slice, so that all work at once.
pub const TREE_LIMIT: usize = 4 << 10;

/// A shorter slice would cost more in flags to read than it saves in work.
const SHORTEST_SLICE: usize = 512;

/// One member's part in a reduction.
#[derive(Clone, Copy)]
pub struct Reducer<'a> {
    hosts: &'a Hosts,
    rank: u32,
    element: usize,
    is_commutative: bool,
    /// Slices cost many messages where there is no wide board.
    may_slice: bool,
}

/// The round in which the owners of a piece's slices have posted them, reduced.
#[derive(Clone, Copy)]
struct Slices<'a> {
    round: Round<'a>,
    /// Where they belong, and the length of each but the last.
    result: Span,
    step: usize,
}

/// The part of `len` bytes that a member reduces.
fn slice(len: usize, step: usize, owner: u32) -> Range<usize> {
    len.min(owner as usize * step)..len.min((owner as usize + 1) * step)
}

impl Slices<'_> {
    fn collect(self, schedule: &mut Schedule) {
        let (own, len) = (self.round.team.own, self.result.len);
        let owners = len.div_ceil(self.step) as u32;
        let others = (Set::run(own % owners, owners).iter(owners)).filter(|&it| it != own);
        for owner in others {
            let part = self.result.part(slice(len, self.step, owner));
            schedule.read(self.round, owner, 0, part);
        }
        schedule.release(self.round, Set::run(0, owners));
    }
}

pub fn barrier(schedule: &mut Schedule, hosts: &Hosts, rank: u32) {
    let local = hosts.local(rank);
    if hosts.count() == 1 {
        return trees::reduce(schedule, local, None, [Span::EMPTY; 2]);
    }
    trees::reduce(schedule, local, Some(0), [Span::EMPTY; 2]);
    if let Some(team @ Team { size, own, .. }) = hosts.leaders(rank, Leaders::First) {
        for distance in distances(size) {
            schedule.send(team, (own + size - distance) % size, Span::EMPTY);
            schedule.receive(team, (own + distance) % size, Span::EMPTY);
        }
    }
    trees::broadcast(schedule, local, 0, Span::EMPTY);
}

impl<'a> Reducer<'a> {
    /// If the order of the members matters, the hosts must be consecutive.
    pub fn new(hosts: &'a Hosts, rank: u32, reduction: &Reduction, may_slice: bool) -> Self {
        Self {
            hosts,
            rank,
            element: reduction.element(),
            is_commutative: reduction.is_commutative(),
            may_slice,
        }
    }

    pub fn allreduce(self, schedule: &mut Schedule, [input, output]: [Span; 2]) {
        if self.hosts.count() == 1 {
            return self.reduce_host(schedule, None, [input, output]);
        }
        self.reduce_host(schedule, Some(0), [input, output]);
        if let Some(leaders) = self.hosts.leaders(self.rank, Leaders::First) {
            self.allreduce_leaders(schedule, leaders, output);
        }
        trees::broadcast(schedule, self.hosts.local(self.rank), 0, output);
    }

    /// Only the root's `output` is touched.
    pub fn reduce(self, schedule: &mut Schedule, root: u32, [input, output]: [Span; 2]) {
        let (hosts, (root_host, root_seat)) = (self.hosts, self.hosts.locate(root));
        let choice = Leaders::Root(root_host, root_seat);
        let leaders = hosts.leaders(self.rank, choice);
        let partial = match leaders {
            Some(_) if self.rank != root => schedule.scratch(input.len),
            _ => output,
        };
        let leader = choice.seat(hosts, hosts.locate(self.rank).0);
        self.reduce_host(schedule, Some(leader), [input, partial]);
        match leaders {
            // In a tree the root would take in the whole length several times.
            Some(team) if input.len >= LONG_MESSAGE && team.size > 2 => {
                self.allreduce_leaders(schedule, team, partial)
            }
            Some(team) => trees::reduce(schedule, team, Some(root_host), [partial; 2]),
            None => {}
        }
    }

    pub fn scan(self, schedule: &mut Schedule, is_exclusive: bool, [input, output]: [Span; 2]) {
        let (hosts, local, len) = (self.hosts, self.hosts.local(self.rank), input.len);
        let total = if is_exclusive {
            schedule.scratch(len)
        } else {
            output
        };
        schedule.copy(input, total);
        for piece in pieces(len, self.piece()) {
            let before = is_exclusive.then(|| output.part(piece.clone()));
            scan_team(schedule, local, total.part(piece), before);
        }
        if hosts.count() == 1 {
            return;
        }
        let before = schedule.scratch(len);
        if let Some(leaders) = hosts.leaders(self.rank, Leaders::Last) {
            let of_hosts = schedule.scratch(len);
            schedule.copy(total, of_hosts);
            scan_team(schedule, leaders, of_hosts, Some(before));
        }
        if hosts.locate(self.rank).0 > 0 {
            trees::broadcast(schedule, local, local.size - 1, before);
            match is_exclusive && local.own == 0 {
                true => schedule.copy(before, output),
                false => schedule.combine(before, output),
            }
        }
    }

    /// The longest piece of whole elements that a host works on at once.
    fn piece(self) -> usize {
        (PIECE - PIECE % self.element).max(self.element)
    }

    /// Reduces within this member's host, for one seat or for all.
    fn reduce_host(self, schedule: &mut Schedule, target: Option<u32>, spans: [Span; 2]) {
        let (team, mut posted) = (self.hosts.local(self.rank), None);
        for piece in pieces(spans[0].len, self.piece()) {
            let spans = spans.map(|span| span.part(piece.clone()));
            if piece.len() <= TREE_LIMIT || team.size == 1 || !self.may_slice {
                posted
                    .take()
                    .inspect(|it: &Slices<'_>| it.collect(schedule));
                trees::reduce(schedule, team, target, spans);
            } else {
                posted = self.reduce_in_slices(schedule, (team, target), spans, posted);
            }
        }
        posted.inspect(|it| it.collect(schedule));
    }

    /// The first few members each reduce one slice, straight from the others' posts. A member that
    /// wants the result is given the slices to collect. It collects those of the `last` piece only
    /// after it has posted this one, and so waits for the others once in a piece and not twice.
    fn reduce_in_slices(
        self,
        schedule: &mut Schedule,
        (team, target): (Team<'a>, Option<u32>),
        [mine, result]: [Span; 2],
        last: Option<Slices<'a>>,
    ) -> Option<Slices<'a>> {
        let (Team { size, own, .. }, len) = (team, mine.len);
        let step = (len.div_ceil(size as usize).max(SHORTEST_SLICE))
            .next_multiple_of(64)
            .next_multiple_of(self.element);
        let slice = |owner: u32| slice(len, step, owner);
        let (owners, everyone) = (len.div_ceil(step) as u32, Set::run(0, size));
        let is_target = target.is_none_or(|target| target == own);

        let round = schedule.round(team, len);
        schedule.post_parts(round, Set::run(0, owners), mine, slice(own), slice);
        last.inspect(|it| it.collect(schedule));
        let (offset, mine) = (slice(own).start, mine.part(slice(own)));
        let sum = match is_target {
            true => result.part(slice(own)),
            false => schedule.scratch(mine.len),
        };
        if own < owners {
            // An operation that commutes can end the order with this member, and so work in place.
            let order = if self.is_commutative {
                Set::run((own + 1) % size, size)
            } else {
                everyone
            };
            trees::fold(schedule, round, order, offset, [mine, sum]);
        }

        let round = schedule.round(team, step.min(len));
        if own < owners {
            schedule.post(round, target.map_or(everyone, Set::one), sum);
        }
        is_target.then_some(Slices {
            round,
            result,
            step,
        })
    }

    /// Recursive doubling. With long data each round halves what a member keeps, and the halves
    /// are exchanged again on the way back. Partners are always neighbouring runs of members.
    fn allreduce_leaders(self, schedule: &mut Schedule, team: Team<'_>, data: Span) {
        let (own, rounds) = (team.own, team.size.ilog2() as usize);
        // The first few pairs each act as one member, which leaves a power of two.
        let pairs = team.size - (1 << rounds);
        let is_paired = own < 2 * pairs;
        if is_paired && own % 2 == 0 {
            schedule.send(team, own + 1, data);
            return schedule.receive(team, own + 1, data);
        } else if is_paired {
            schedule.receive_and_combine(team, own - 1, data);
        }
        let number = if is_paired { own / 2 } else { own - pairs };
        let partner = |round: usize| match number ^ 1 << round {
            other if other < pairs => 2 * other + 1,
            other => other + pairs,
        };
        let halves = data.len >= LONG_MESSAGE;
        let (mut history, mut kept) = ([[data; 2]; u32::BITS as usize], data);
        for (round, past) in history[..rounds].iter_mut().enumerate() {
            let (is_left, mut given) = (number >> round & 1 == 0, kept);
            if halves {
                let middle = kept.len / self.element / 2 * self.element;
                let (low, high) = (kept.part(0..middle), kept.part(middle..kept.len));
                (kept, given) = if is_left { (low, high) } else { (high, low) };
                *past = [kept, given];
            }
            schedule.send(team, partner(round), given);
            if is_left && !(halves && self.is_commutative) {
                let right = schedule.temporary(kept.len);
                schedule.receive(team, partner(round), right);
                schedule.combine(kept, right);
                schedule.copy(right, kept);
            } else {
                schedule.receive_and_combine(team, partner(round), kept);
            }
        }
        for (round, &[kept, given]) in history[..rounds]
            .iter()
            .enumerate()
            .rev()
            .filter(|_| halves)
        {
            schedule.send(team, partner(round), kept);
            schedule.receive(team, partner(round), given);
        }
        if is_paired {
            schedule.send(team, own - 1, data);
        }
    }
}

/// Turns each member's `total` into the reduction of those up to its own. All but the first also
/// get the reduction of those `before` its own, if that is wanted.
fn scan_team(schedule: &mut Schedule, team: Team<'_>, total: Span, before: Option<Span>) {
    for distance in distances(team.size) {
        let round = schedule.round(team, total.len);
        if team.own + distance < team.size {
            schedule.post(round, Set::one(team.own + distance), total);
        }
        let Some(writer) = team.own.checked_sub(distance) else {
            continue;
        };
        match before {
            None => schedule.read_and_combine(round, writer, 0, total),
            Some(before) if distance == 1 => {
                schedule.read(round, writer, 0, before);
                schedule.combine(before, total);
            }
            Some(before) => {
                let left = schedule.temporary(total.len);
                schedule.read(round, writer, 0, left);
                schedule.combine(left, before);
                schedule.combine(left, total);
            }
        }
        schedule.release(round, Set::one(writer));
    }
}
