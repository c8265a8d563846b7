//! Long or counted blocks for single members, which cross between hosts through their leaders.
//!
//! A leader does not know its members' blocks, so the call is a series of schedules, each worked out
//! from what the last has left.
//!
//! | Stage | What travels |
//! |---|---|
//! | Counts, lists | Each member tells its leader of its blocks that leave or enter the host |
//! | Summaries | Leaders compare what one host sends with what the other counts |
//! | Batches | The blocks, for the host one further on, then for that two further on, and so on |
//! | Last | The blocks that stay within the host |
//!
//! Both leaders of a pair cut one list into the same batches, so the data needs no headers. A leader
//! holds one batch each way. Every member takes its blocks in its leader's order, so no send needs
//! to be buffered.

use std::collections::VecDeque;
use std::ops::Range;

use super::call::Signature;
use super::hosts::{Hosts, Leaders};
use super::moving::{self, SHORT_BLOCK};
use super::operation::{Collective, Operation, mix};
use super::schedule::{Schedule, Span, Storage, WINDOW, pieces};
use super::trees;
use crate::engine::matching::Members;
use crate::error::{Error, Result};

/// The most bytes in a batch. A longer one would not stay in its leader's cache.
const BATCH: usize = 512 << 10;

/// The most pieces in a batch, which bounds a leader's schedule.
const BATCH_PIECES: usize = 1024;

// The two ways across a host's edge. A block's end on this host has the same index.
const OUT: usize = 0;
const IN: usize = 1;

/// The words of a summary: how many blocks, their bytes, and a digest of their ends and lengths.
const SUMMARY: usize = 3;

/// For each distance a leader has the summary of each way, and then the one that it is sent.
const THEIRS: usize = 2;

/// One member's part in a call whose blocks are relayed.
#[derive(Clone, Copy)]
pub struct Part<'a> {
    pub call: &'a Collective,
    pub signature: Signature,
    pub hosts: &'a Hosts,
    pub members: &'a Members,
    pub rank: u32,
}

/// A block between hosts, or a piece of one. They travel in this order.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
struct Block {
    /// How many hosts further on its receiver is.
    distance: u32,
    /// The ranks of its sender and its receiver.
    ends: [u32; 2],
    /// Where the piece starts in the block.
    start: usize,
    len: usize,
}

impl Block {
    fn encode(&self) -> [u64; 2] {
        let [from, to] = self.ends.map(u64::from);
        [from << 32 | to, self.len as u64]
    }
}

/// Whether a call's blocks are relayed. Where all members share a host, or none do, there is no
/// leader between them.
pub fn applies(call: &Collective, hosts: &Hosts) -> bool {
    (2..hosts.size()).contains(&hosts.count())
        && match call.operation {
            Operation::Gather(_) => call.input.len() > SHORT_BLOCK,
            Operation::Scatter(_) => call.output.len() > SHORT_BLOCK,
            Operation::Alltoall => !moving::fits_leaders(hosts, call.input.len()),
            Operation::Gatherv(..) | Operation::Scatterv(..) | Operation::Alltoallv(..) => true,
            _ => false,
        }
}

impl Part<'_> {
    /// The way in which the root's blocks go, if there is a root.
    fn root(self) -> Option<(u32, usize)> {
        match self.call.operation {
            Operation::Gather(root) | Operation::Gatherv(_, root) => Some((root, IN)),
            Operation::Scatter(root) | Operation::Scatterv(_, root) => Some((root, OUT)),
            _ => None,
        }
    }

    /// The members with which this one has a block in that way.
    fn partners(self, way: usize) -> Range<u32> {
        match self.root() {
            Some((root, of_root)) if of_root != way => root..root + 1,
            Some((root, _)) if root != self.rank => 0..0,
            _ => 0..self.hosts.size(),
        }
    }

    /// This member's block for one of those, or from it.
    fn span(self, way: usize, partner: u32) -> Span {
        let len = [&self.call.input, &self.call.output][way].len();
        let all = Span::new([Storage::Input, Storage::Output][way], len);
        match (&self.call.operation, way) {
            (Operation::Gather(_) | Operation::Gatherv(..), OUT)
            | (Operation::Scatter(_) | Operation::Scatterv(..), IN) => all,
            (Operation::Scatterv(blocks, _) | Operation::Alltoallv(blocks, _), OUT)
            | (Operation::Gatherv(blocks, _) | Operation::Alltoallv(_, blocks), IN) => {
                all.part(blocks[partner as usize].clone())
            }
            _ => all.block(partner, len / self.hosts.size() as usize),
        }
    }

    /// Where a piece lies, if its end on this host is this member.
    fn own_span(self, way: usize, piece: &Block) -> Option<Span> {
        let block = (piece.ends[way] == self.rank).then(|| self.span(way, piece.ends[1 - way]))?;
        Some(block.part(piece.start..piece.start + piece.len))
    }

    fn host(self, rank: u32) -> u32 {
        self.hosts.locate(rank).0
    }

    /// The host at the far end of this one's blocks of a way and a distance.
    fn far_host(self, way: usize, distance: u32) -> u32 {
        let count = self.hosts.count();
        (self.host(self.rank) + [distance, count - distance][way]) % count
    }

    fn leaders(self) -> Leaders {
        self.root().map_or(Leaders::First, |(root, _)| {
            let (host, seat) = self.hosts.locate(root);
            Leaders::Root(host, seat)
        })
    }

    fn leader(self, host: u32) -> u32 {
        let seat = self.leaders().seat(self.hosts, host);
        self.hosts.rank_at(self.hosts.start(host) + seat)
    }

    /// The members of this host that tell its leader of their blocks. A root knows them all.
    fn followers(self) -> impl Iterator<Item = u32> + Clone {
        let (local, leader) = (
            self.hosts.local(self.rank),
            self.leader(self.host(self.rank)),
        );
        let has_root = self.root().is_some_and(|(root, _)| root == leader);
        let seats = 0..if has_root { 0 } else { local.size };
        (seats.map(move |seat| local.rank(seat))).filter(move |&rank| rank != leader)
    }

    /// The block between two members, if it has to cross between hosts.
    fn crossing(self, ends: [u32; 2], len: usize) -> Option<Block> {
        let (count, [from, to]) = (self.hosts.count(), ends.map(|rank| self.host(rank)));
        (len != 0 && from != to).then_some(Block {
            distance: (to + count - from) % count,
            ends,
            start: 0,
            len,
        })
    }

    /// Whether two hosts compare summaries even if they have no blocks. Among many hosts an
    /// alltoallv's do not, so that only those with data connect.
    fn always_compares(self, way: usize, far_host: u32) -> bool {
        match self.root() {
            Some((root, of_root)) if of_root == way => root == self.rank,
            Some((root, _)) => self.host(root) == far_host,
            None => self.hosts.count() <= WINDOW,
        }
    }

    fn job_rank(self, rank: u32) -> u32 {
        self.members.get(rank).unwrap_or(rank)
    }

    #[cold]
    fn malformed(self, follower: u32) -> Error {
        let (rank, call) = (self.job_rank(follower), self.signature);
        let what = format!("in {call}, its list of blocks is malformed");
        Error::Mismatch { rank, what }
    }

    #[cold]
    fn disagreement(self, far_host: u32, counted: &[u64], sent: &[u64]) -> Error {
        let [rank, own] = [self.leader(far_host), self.rank].map(|rank| self.job_rank(rank));
        let [theirs, ours] =
            [sent, counted].map(|it| format!("{} bytes in {} blocks", it[1], it[0]));
        let ours = match ours == theirs {
            true => "as many, with other ranks or lengths",
            false => &ours,
        };
        let what = format!(
            "in {}, the host of rank {rank} sends {theirs} where the host of rank {own} counts {ours}",
            self.signature
        );
        Error::Mismatch { rank, what }
    }
}

/// What the present schedule moves.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
enum Stage {
    Counts,
    Lists,
    Summaries,
    Batches,
    /// Or else no call is being relayed.
    #[default]
    Last,
}

#[derive(Debug, Default)]
pub struct Relay {
    stage: Stage,
    /// By way, what has yet to cross: this member's blocks, and on a leader its followers' too.
    blocks: [VecDeque<Block>; 2],
}

impl Relay {
    /// Forgets a call that has failed.
    #[inline(always)]
    pub fn reset(&mut self) {
        self.stage = Stage::Last;
    }

    /// Whether another schedule follows the present one.
    #[inline(always)]
    pub fn has_more(&self) -> bool {
        self.stage != Stage::Last
    }

    /// Whether the present schedule's output is its words, in place of the call's.
    #[inline(always)]
    pub fn moves_words(&self) -> bool {
        matches!(self.stage, Stage::Counts | Stage::Lists | Stage::Summaries)
    }

    pub fn footprint(&self) -> usize {
        self.blocks.iter().map(VecDeque::capacity).sum::<usize>() * size_of::<Block>()
    }

    /// Works out a call's first schedule, or its next. `words` holds what the last one left.
    pub fn build(
        &mut self,
        schedule: &mut Schedule,
        words: &mut Vec<u64>,
        part: Part<'_>,
    ) -> Result<()> {
        let leader = part.leader(part.host(part.rank));
        self.stage = match (self.stage, leader == part.rank) {
            (Stage::Last, false) => {
                self.list_own(part)?;
                self.send_list(schedule, words, part, leader)?;
                Stage::Lists
            }
            (_, false) => self.follow(schedule, part, leader),
            (Stage::Last, true) => {
                self.list_own(part)?;
                let lengths = Vec::from_iter(part.followers().map(|_| 1));
                receive_words(schedule, words, part, 0, &lengths)?;
                Stage::Counts
            }
            (Stage::Counts, true) => {
                let most = 2 * u64::from(part.hosts.size());
                if let Some((rank, _)) = part.followers().zip(&*words).find(|it| *it.1 > most) {
                    return Err(part.malformed(rank));
                }
                let lengths = Vec::from_iter(words.iter().map(|&count| 2 * count as usize));
                receive_words(schedule, words, part, lengths.len(), &lengths)?;
                Stage::Lists
            }
            (Stage::Lists, true) => {
                self.add_lists(words, part)?;
                self.trade_summaries(schedule, words, part)?;
                Stage::Summaries
            }
            (Stage::Summaries, true) => {
                compare_summaries(words, part)?;
                self.lead(schedule, part)
            }
            (Stage::Batches, true) => self.lead(schedule, part),
        };
        if self.stage == Stage::Last {
            exchange_on_host(schedule, part);
        }
        Ok(())
    }

    fn add(&mut self, way: usize, block: Option<Block>) -> Result<()> {
        self.blocks[way].try_reserve(1).map_err(Error::no_memory)?;
        self.blocks[way].extend(block);
        Ok(())
    }

    fn sort(&mut self) {
        (self.blocks.iter_mut()).for_each(|blocks| blocks.make_contiguous().sort_unstable());
    }

    fn list_own(&mut self, part: Part<'_>) -> Result<()> {
        for way in [OUT, IN] {
            self.blocks[way].clear();
            for partner in part.partners(way) {
                let ends = [[part.rank, partner], [partner, part.rank]][way];
                self.add(way, part.crossing(ends, part.span(way, partner).len))?;
            }
        }
        self.sort();
        Ok(())
    }

    fn send_list(
        &self,
        schedule: &mut Schedule,
        words: &mut Vec<u64>,
        part: Part<'_>,
        leader: u32,
    ) -> Result<()> {
        let count = self.blocks[OUT].len() + self.blocks[IN].len();
        let all = keep_and_extend(words, 0, 1 + 2 * count)?;
        let list = self.blocks.iter().flatten().flat_map(Block::encode);
        words[0] = count as u64;
        (words[1..].iter_mut().zip(list)).for_each(|(word, value)| *word = value);
        if part.root().is_none_or(|(root, _)| root != leader) {
            let messages = [0..8, 8..all.len].into_iter().filter(|it| !it.is_empty());
            let team = part.hosts.everyone(part.rank);
            messages.for_each(|range| schedule.send(team, leader, all.part(range)));
        }
        Ok(())
    }

    /// Takes in the followers' lists, which follow their counts.
    fn add_lists(&mut self, words: &[u64], part: Part<'_>) -> Result<()> {
        let (counts, lists) = words.split_at(part.followers().count());
        let mut entries = lists.chunks_exact(2);
        for (follower, &count) in part.followers().zip(counts) {
            for entry in entries.by_ref().take(count as usize) {
                let ends = [(entry[0] >> 32) as u32, entry[0] as u32];
                let are_members = ends.iter().all(|&rank| rank < part.hosts.size());
                let way = ends.iter().position(|&rank| rank == follower);
                let way = way.filter(|_| are_members);
                let way = way.ok_or_else(|| part.malformed(follower))?;
                self.add(way, part.crossing(ends, entry[1] as usize))?;
            }
        }
        self.sort();
        Ok(())
    }

    fn trade_summaries(
        &self,
        schedule: &mut Schedule,
        words: &mut Vec<u64>,
        part: Part<'_>,
    ) -> Result<()> {
        let (hosts, count) = (part.hosts, part.hosts.count());
        let all = keep_and_extend(words, 0, summary(count, 0).start)?;
        for way in [OUT, IN] {
            for block in &self.blocks[way] {
                let words = &mut words[summary(block.distance, way)];
                words[0] += 1;
                words[1] = words[1].wrapping_add(block.len as u64);
                words[2] = block.encode().into_iter().fold(words[2], mix);
            }
        }
        let (words, own) = (&*words, part.host(part.rank));
        let message = |way: usize, far_host: u32| {
            let distance = [far_host + count - own, own + count - far_host][way] % count;
            let has_blocks = words[summary(distance, way)][0] != 0;
            let Range { start, end } = summary(distance, [OUT, THEIRS][way]);
            (has_blocks || part.always_compares(way, far_host))
                .then(|| all.part(8 * start..8 * end))
        };
        let team = hosts.leaders(part.rank, part.leaders());
        let team = team.expect("only a leader has summaries");
        trees::exchange(
            schedule,
            team,
            |to| message(OUT, to),
            |from| message(IN, from),
        );
        Ok(())
    }

    /// The least distance that has blocks left.
    fn next_distance(&self) -> Option<u32> {
        let fronts = self.blocks.iter().filter_map(VecDeque::front);
        fronts.map(|block| block.distance).min()
    }

    /// A follower's blocks of one distance. Its leader takes the sends before it has anything to give.
    fn follow(&mut self, schedule: &mut Schedule, part: Part<'_>, leader: u32) -> Stage {
        let (Some(distance), team) = (self.next_distance(), part.hosts.everyone(part.rank)) else {
            return Stage::Last;
        };
        for way in [OUT, IN] {
            let count = self.blocks[way].partition_point(|block| block.distance == distance);
            for block in self.blocks[way].drain(..count) {
                let whole = part.span(way, block.ends[1 - way]);
                for piece in pieces(whole.len, BATCH).map(|piece| whole.part(piece)) {
                    match way {
                        OUT => schedule.send(team, leader, piece),
                        _ => schedule.start_receive(team, leader, piece),
                    }
                }
            }
        }
        Stage::Batches
    }

    /// A leader's next batch each way.
    fn lead(&mut self, schedule: &mut Schedule, part: Part<'_>) -> Stage {
        let (Some(distance), team) = (self.next_distance(), part.hosts.everyone(part.rank)) else {
            return Stage::Last;
        };
        for way in [OUT, IN] {
            let batch = self.take_batch(way, distance);
            if batch.is_empty() {
                continue;
            }
            // A leader's own blocks need no copy if they lie end to end.
            let spans = batch.iter().map(|piece| part.own_span(way, piece));
            let in_place = spans.reduce(|run, next| run?.join(next?)).flatten();
            let len = batch.iter().map(|piece| piece.len).sum();
            let held = in_place.unwrap_or_else(|| schedule.scratch(len));
            let (far_leader, mut end) = (part.leader(part.far_host(way, distance)), 0);
            if way == IN {
                schedule.receive(team, far_leader, held);
            }
            for piece in &batch {
                end += piece.len;
                let place = held.part(end - piece.len..end);
                match (way, part.own_span(way, piece)) {
                    (OUT, Some(own)) => schedule.copy(own, place),
                    (OUT, None) => schedule.start_receive(team, piece.ends[OUT], place),
                    (_, Some(own)) => schedule.copy(place, own),
                    (_, None) => schedule.send(team, piece.ends[IN], place),
                }
            }
            if way == OUT {
                schedule.await_receives();
                schedule.send(team, far_leader, held);
            }
        }
        Stage::Batches
    }

    /// Blocks are cut only where their followers cut them.
    fn take_batch(&mut self, way: usize, distance: u32) -> Vec<Block> {
        let (mut batch, mut room) = (Vec::new(), BATCH);
        while let Some(rest) = self.blocks[way].front_mut()
            && let len = rest.len.min(BATCH)
            && rest.distance == distance
            && len <= room
            && batch.len() < BATCH_PIECES
        {
            batch.push(Block { len, ..*rest });
            (rest.start, rest.len, room) = (rest.start + len, rest.len - len, room - len);
            if rest.len == 0 {
                self.blocks[way].pop_front();
            }
        }
        batch
    }
}

/// Keeps the first few words, and adds so many zeros. Gives the span of them all.
fn keep_and_extend(words: &mut Vec<u64>, kept: usize, added: usize) -> Result<Span> {
    words.truncate(kept);
    words.try_reserve(added).map_err(Error::no_memory)?;
    words.resize(kept + added, 0);
    Ok(Span::new(Storage::Output, 8 * words.len()))
}

/// Receives so many words from each follower, after those that are `kept`.
fn receive_words(
    schedule: &mut Schedule,
    words: &mut Vec<u64>,
    part: Part<'_>,
    kept: usize,
    lengths: &[usize],
) -> Result<()> {
    let (all, mut end) = (keep_and_extend(words, kept, lengths.iter().sum())?, kept);
    for (follower, &len) in part.followers().zip(lengths).filter(|it| *it.1 != 0) {
        end += len;
        let span = all.part(8 * (end - len)..8 * end);
        schedule.start_receive(part.hosts.everyone(part.rank), follower, span);
    }
    Ok(())
}

/// Where one of a distance's summaries lies among a leader's words.
fn summary(distance: u32, which: usize) -> Range<usize> {
    let start = (distance as usize * (THEIRS + 1) + which) * SUMMARY;
    start..start + SUMMARY
}

fn compare_summaries(words: &[u64], part: Part<'_>) -> Result<()> {
    for distance in 1..part.hosts.count() {
        let [counted, sent] = [IN, THEIRS].map(|which| &words[summary(distance, which)]);
        if counted != sent {
            return Err(part.disagreement(part.far_host(IN, distance), counted, sent));
        }
    }
    Ok(())
}

/// As in an alltoallv on one host, an empty block travels only to or from a root, or among few.
fn exchange_on_host(schedule: &mut Schedule, part: Part<'_>) {
    let local = part.hosts.local(part.rank);
    let block = |way: usize, seat: u32| {
        let partner = Some(local.rank(seat)).filter(|rank| part.partners(way).contains(rank));
        let travels = |span: &Span| span.len != 0 || part.root().is_some() || local.size <= WINDOW;
        partner.map(|rank| part.span(way, rank)).filter(travels)
    };
    trees::exchange(schedule, local, |to| block(OUT, to), |from| block(IN, from));
    if let (Some(from), Some(to)) = (block(OUT, local.own), block(IN, local.own)) {
        schedule.copy(from, to);
    }
}
