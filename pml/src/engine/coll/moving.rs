//! The schedules that move data and leave it as it is.
//!
//! Data for everyone crosses to each host once, and short blocks travel together through the hosts'
//! leaders. Long or counted blocks for one member come here only if all members share a host, or none
//! do, and pass through no third member. Otherwise they are [relayed](super::relay).

use std::collections::VecDeque;
use std::ops::Range;

use super::call::distances;
use super::cells::Set;
use super::hosts::{Hosts, Leaders, Team};
use super::schedule::{Schedule, Span, WINDOW, pieces};
use super::trees::{self, HOST_RADIX, PIECE};

/// A block of up to this length costs less to copy on the way than to send by itself.
pub const SHORT_BLOCK: usize = 1 << 10;

/// The same in an alltoall, where a leader copies a block for each pair.
const SHORT_PAIR_BLOCK: usize = 256;

/// How many rounds of an alltoall a member posts before it reads the first. With half of a wide
/// board's cells, its writers and its readers may each be that late without holding it up.
const POSTS_AHEAD: usize = 2;

/// The most that a leader gathers for an alltoall. It needs three times as much memory.
const MOST_GATHERED: usize = 64 << 20;

/// Whether the leaders can take an alltoall all at once, given the length of each input.
pub fn fits_leaders(hosts: &Hosts, len: usize) -> bool {
    let fits = |host| hosts.seats(host) as usize * len <= MOST_GATHERED;
    len / hosts.size() as usize <= SHORT_PAIR_BLOCK && (0..hosts.count()).all(fits)
}

/// One member's part in such a call.
#[derive(Clone, Copy)]
pub struct Mover<'a> {
    pub hosts: &'a Hosts,
    pub rank: u32,
}

/// A leader's place in the binomial tree of hosts under a root. Hosts count from the root's.
struct Branch<'a> {
    hosts: &'a Hosts,
    root_host: u32,
    own: u32,
    /// The bytes for each member.
    block: usize,
}

impl Branch<'_> {
    /// The first host after the subtree of another.
    fn end(&self, host: u32) -> u32 {
        match host {
            0 => self.hosts.count(),
            _ => self.hosts.count().min(host + (1 << host.trailing_zeros())),
        }
    }

    /// Where the blocks of a subtree lie among those of this leader's own.
    fn blocks(&self, host: u32) -> Range<usize> {
        let start = |host| self.hosts.start(self.root_host + host) as usize * self.block;
        start(host) - start(self.own)..start(self.end(host)) - start(self.own)
    }

    /// The host's number in the team of leaders.
    fn member(&self, host: u32) -> u32 {
        (self.root_host + host) % self.hosts.count()
    }

    fn parent(&self) -> Option<u32> {
        (self.own > 0).then(|| self.member(self.own & (self.own - 1)))
    }

    /// Each child and its blocks, the largest subtree first.
    fn children(&self) -> impl Iterator<Item = (u32, Range<usize>)> {
        let count = distances(self.end(self.own) - self.own).count();
        let hosts = (0..count).rev().map(|level| self.own + (1 << level));
        hosts.map(|host| (self.member(host), self.blocks(host)))
    }

    /// On the root: the rank of each block.
    fn ranks(&self) -> impl Iterator<Item = u32> {
        let (first, size) = (self.hosts.start(self.root_host), self.hosts.size());
        Set::run(first, size)
            .iter(size)
            .map(|position| self.hosts.rank_at(position))
    }
}

impl<'a> Mover<'a> {
    fn local(self) -> Team<'a> {
        self.hosts.local(self.rank)
    }

    /// The seat that leads this member's host under a root, and the leaders if this is one.
    fn under(self, root: u32, block: usize) -> (u32, Option<(Team<'a>, Branch<'a>)>) {
        let (hosts, (root_host, root_seat)) = (self.hosts, self.hosts.locate(root));
        let choice = Leaders::Root(root_host, root_seat);
        let branch = |team: Team<'a>| Branch {
            hosts,
            root_host,
            own: (team.own + team.size - root_host) % team.size,
            block,
        };
        let leaders = hosts.leaders(self.rank, choice);
        (
            choice.seat(hosts, hosts.locate(self.rank).0),
            leaders.map(|team| (team, branch(team))),
        )
    }

    pub fn broadcast(self, schedule: &mut Schedule, root: u32, data: Span) {
        let (leader, leaders) = self.under(root, 0);
        if let Some((team, branch)) = leaders {
            trees::broadcast(schedule, team, branch.root_host, data);
        }
        trees::broadcast(schedule, self.local(), leader, data);
    }

    pub fn gather(self, schedule: &mut Schedule, root: u32, [mine, all]: [Span; 2]) {
        let block = mine.len;
        if block > SHORT_BLOCK {
            return self.gather_directly(schedule, root, mine, |rank| all.block(rank, block));
        }
        let (leader, leaders) = self.under(root, block);
        let held = schedule.scratch(
            leaders
                .as_ref()
                .map_or(0, |(_, it)| it.blocks(it.own).len()),
        );
        let part = |seat: u32| seat as usize * block..(seat as usize + 1) * block;
        trees::collect(schedule, self.local(), leader, [mine, held], part);
        let Some((team, branch)) = leaders else {
            return;
        };
        for (child, blocks) in branch.children() {
            schedule.start_receive(team, child, held.part(blocks));
        }
        schedule.await_receives();
        match branch.parent() {
            Some(parent) => schedule.send(team, parent, held),
            None => (0..).zip(branch.ranks()).for_each(|(index, rank)| {
                schedule.copy(held.block(index, block), all.block(rank, block))
            }),
        }
    }

    pub fn scatter(self, schedule: &mut Schedule, root: u32, [all, mine]: [Span; 2]) {
        let block = mine.len;
        if block > SHORT_BLOCK {
            return self.scatter_directly(schedule, root, |rank| all.block(rank, block), mine);
        }
        let (leader, leaders) = self.under(root, block);
        let held = schedule.scratch(
            leaders
                .as_ref()
                .map_or(0, |(_, it)| it.blocks(it.own).len()),
        );
        if let Some((team, branch)) = leaders {
            match branch.parent() {
                Some(parent) => schedule.receive(team, parent, held),
                None => (0..).zip(branch.ranks()).for_each(|(index, rank)| {
                    schedule.copy(all.block(rank, block), held.block(index, block))
                }),
            }
            for (child, blocks) in branch.children() {
                schedule.send(team, child, held.part(blocks));
            }
        }
        trees::deal(schedule, self.local(), leader, [held, mine]);
    }

    /// Only the root asks for each rank's `block`.
    pub fn gather_directly(
        self,
        schedule: &mut Schedule,
        root: u32,
        mine: Span,
        block: impl Fn(u32) -> Span,
    ) {
        let team = self.hosts.everyone(self.rank);
        if self.rank != root {
            return schedule.send(team, root, mine);
        }
        schedule.copy(mine, block(root));
        trees::exchange(schedule, team, |_| None, |rank| Some(block(rank)));
    }

    pub fn scatter_directly(
        self,
        schedule: &mut Schedule,
        root: u32,
        block: impl Fn(u32) -> Span,
        mine: Span,
    ) {
        let team = self.hosts.everyone(self.rank);
        if self.rank != root {
            return schedule.receive(team, root, mine);
        }
        trees::exchange(schedule, team, |rank| Some(block(rank)), |_| None);
        schedule.copy(block(root), mine);
    }

    /// Every member gives each rank's `block` of `all` the same length, but perhaps not the same place.
    pub fn allgather(
        self,
        schedule: &mut Schedule,
        [mine, all]: [Span; 2],
        block: impl Fn(u32) -> Range<usize>,
    ) {
        let (hosts, local, size) = (self.hosts, self.local(), self.hosts.size());
        let longest = (0..size).map(|rank| block(rank).len()).max().unwrap_or(0);
        if hosts.count() == 1 && (size <= HOST_RADIX || longest > SHORT_BLOCK) {
            return self.allgather_on_host(schedule, mine, longest, |rank| all.part(block(rank)));
        }
        // A leader holds the blocks by position, beginning with those of its own host.
        let host = hosts.locate(self.rank).0;
        let first = hosts.start(host);
        let mut offsets = vec![0];
        for position in Set::run(first, size).iter(size) {
            offsets.push(offsets[offsets.len() - 1] + block(hosts.rank_at(position)).len());
        }
        let part = |index: u32| offsets[index as usize]..offsets[index as usize + 1];
        let (total, leaders) = (
            offsets[size as usize],
            hosts.leaders(self.rank, Leaders::First),
        );
        let held = schedule.scratch(if leaders.is_some() { total } else { 0 });
        trees::collect(schedule, local, 0, [mine, held], part);

        // It gives them to its host in rank order with no gaps, which is mostly where they belong.
        let packed_blocks = || {
            (0..size).scan(0, |end, rank| {
                let start = std::mem::replace(end, *end + block(rank).len());
                Some((rank, start..*end))
            })
        };
        let packed = match packed_blocks().all(|(rank, range)| range == block(rank)) {
            true => all.part(0..total),
            false => schedule.scratch(total),
        };
        if let Some(team @ Team { size: count, .. }) = leaders {
            let offset = |later: u32| offsets[(hosts.start(host + later) - first) as usize];
            for distance in distances(count) {
                let moved = distance.min(count - distance);
                schedule.send(
                    team,
                    (host + count - distance) % count,
                    held.part(0..offset(moved)),
                );
                let blocks = held.part(offset(distance)..offset(distance + moved));
                schedule.receive(team, (host + distance) % count, blocks);
            }
            schedule.await_all();
            for (rank, range) in packed_blocks() {
                let index = (hosts.position_of(rank) + size - first) % size;
                schedule.copy(held.part(part(index)), packed.part(range));
            }
        }
        trees::broadcast(schedule, local, 0, packed);
        for (rank, range) in packed_blocks() {
            schedule.copy(packed.part(range), all.part(block(rank)));
        }
    }

    /// Each member posts its block, piece by piece, and reads all the others'.
    fn allgather_on_host(
        self,
        schedule: &mut Schedule,
        mine: Span,
        longest: usize,
        block: impl Fn(u32) -> Span,
    ) {
        let team @ Team { size, own, .. } = self.local();
        for piece in pieces(longest, PIECE) {
            let of = |span: Span| span.part(piece.start.min(span.len)..piece.end.min(span.len));
            let round = schedule.round(team, piece.len());
            // An empty block is posted once all the same, so that every member waits for every other.
            let posts = |&member: &u32| piece.start == 0 || piece.start < block(member).len;
            if posts(&own) {
                schedule.post(round, Set::run(0, size), of(mine));
            }
            for writer in Set::run(own + 1, size - 1).iter(size).filter(posts) {
                schedule.read(round, writer, 0, of(block(writer)));
            }
            schedule.release(round, Set::run(0, size));
        }
        schedule.copy(mine, block(own));
    }

    pub fn alltoall(self, schedule: &mut Schedule, [input, output]: [Span; 2]) {
        let (hosts, rank, size) = (self.hosts, self.rank, self.hosts.size());
        let block = input.len / size as usize;
        let is_on_boards = hosts.count() == 1
            && (input.len <= PIECE || schedule.asks_for_wide_board(self.local()));
        if is_on_boards {
            self.alltoall_on_host(schedule, [input, output]);
        } else if (2..size).contains(&hosts.count()) && fits_leaders(hosts, input.len) {
            return self.alltoall_by_leaders(schedule, [input, output]);
        } else {
            let blocks = |span: Span| move |rank| Some(span.block(rank, block));
            trees::exchange(
                schedule,
                hosts.everyone(rank),
                blocks(input),
                blocks(output),
            );
        }
        schedule.copy(input.block(rank, block), output.block(rank, block));
    }

    /// The members form groups whose blocks fill one post, or a piece of one block does. In each round
    /// a member posts for the group that is some way further on, and reads the one as far back.
    ///
    /// The same few cells thus carry all the data and stay in the caches, which a ring for each pair
    /// would overflow.
    fn alltoall_on_host(self, schedule: &mut Schedule, [input, output]: [Span; 2]) {
        let team @ Team { size, own, .. } = self.local();
        let block = input.len / size as usize;
        let width = (PIECE / block.max(1)).clamp(1, size as usize) as u32;
        let (groups, seat) = (size.div_ceil(width), own % width);
        let group = |distance: u32| {
            let first = (own / width + distance) % groups * width;
            Set::run(first, width.min(size - first))
        };
        let read = |schedule: &mut Schedule, (round, distance, piece): (_, u32, Range<usize>)| {
            let writers = group(groups - distance);
            // Each begins with another writer, so that they do not all wait for the same.
            for index in Set::run((seat + 1) % writers.count, writers.count).iter(writers.count) {
                let writer = writers.first + index;
                if writer != own {
                    let into = output.block(writer, block).part(piece.clone());
                    schedule.read(round, writer, seat as usize * block, into);
                }
            }
            schedule.release(round, writers);
        };
        let mut unread = VecDeque::new();
        for distance in u32::from(width == 1)..groups {
            let readers = group(distance);
            let start = |reader: u32| (reader - readers.first) as usize * block;
            for piece in pieces(block, PIECE) {
                let part = |reader: u32| start(reader)..start(reader) + piece.len();
                let first = readers.first as usize * block + piece.start;
                let posted = input.part(first..first + readers.count as usize * piece.len());
                let kept = if distance == 0 { part(own) } else { 0..0 };
                let round = schedule.round(team, width as usize * piece.len());
                schedule.post_parts(round, readers, posted, kept, part);
                unread.push_back((round, distance, piece));
                if unread.len() > POSTS_AHEAD
                    && let Some(oldest) = unread.pop_front()
                {
                    read(schedule, oldest);
                }
            }
        }
        unread.into_iter().for_each(|it| read(schedule, it));
    }

    /// A member's *row* is its blocks, by position. Each pair of leaders trades one message.
    fn alltoall_by_leaders(self, schedule: &mut Schedule, [input, output]: [Span; 2]) {
        let (hosts, local, len) = (self.hosts, self.local(), input.len);
        let (size, seats) = (hosts.size(), local.size);
        let block = len / size as usize;
        let [sent, received] = match hosts.is_consecutive() {
            true => [input, output],
            false => [schedule.scratch(len); 2],
        };
        for position in 0..size {
            schedule.copy(
                input.block(hosts.rank_at(position), block),
                sent.block(position, block),
            );
        }
        let leaders = hosts.leaders(self.rank, Leaders::First);
        let held = if leaders.is_some() {
            seats as usize * len
        } else {
            0
        };
        let rows = schedule.scratch(held);
        let row = |seat: u32| seat as usize * len..(seat as usize + 1) * len;
        trees::collect(schedule, local, 0, [sent, rows], row);
        if let Some(team) = leaders {
            // Each message is by sender and then by receiver.
            let (outgoing, incoming) = (schedule.scratch(held), schedule.scratch(held));
            let columns =
                |host| hosts.start(host) as usize * block..hosts.start(host + 1) as usize * block;
            let message = |all: Span, host| {
                let Range { start, end } = columns(host);
                all.part(start * seats as usize..end * seats as usize)
            };
            for host in 0..team.size {
                let from = rows.part(columns(host));
                let to = message(outgoing, host).part(0..from.len);
                schedule.copy_rows(from, to, seats, [len, from.len]);
            }
            schedule.copy(message(outgoing, team.own), message(incoming, team.own));
            trees::exchange(
                schedule,
                team,
                |to| Some(message(outgoing, to)),
                |from| Some(message(incoming, from)),
            );
            for seat in 0..seats {
                let (from, to) = (
                    incoming.block(seat, block),
                    rows.part(row(seat)).block(0, block),
                );
                schedule.copy_rows(from, to, size, [seats as usize * block, block]);
            }
        }
        trees::deal(schedule, local, 0, [rows, received]);
        for position in 0..size {
            schedule.copy(
                received.block(position, block),
                output.block(hosts.rank_at(position), block),
            );
        }
    }

    pub fn shift(self, schedule: &mut Schedule, distance: u32, [input, output]: [Span; 2]) {
        let team @ Team { size, own, .. } = self.hosts.everyone(self.rank);
        let distance = distance % size;
        schedule.start_receive(team, (own + size - distance) % size, output);
        schedule.send(team, (own + distance) % size, input);
    }

    /// Among many members an empty block is not sent, so that only those with data connect. Among
    /// few it is, so that a count of zero is checked like any other.
    pub fn alltoallv(
        self,
        schedule: &mut Schedule,
        sent: impl Fn(u32) -> Span,
        received: impl Fn(u32) -> Span,
    ) {
        let team = self.hosts.everyone(self.rank);
        let travels = |span: &Span| span.len != 0 || team.size <= WINDOW;
        schedule.copy(sent(self.rank), received(self.rank));
        trees::exchange(
            schedule,
            team,
            |to| Some(sent(to)).filter(travels),
            |from| Some(received(from)).filter(travels),
        );
    }
}
