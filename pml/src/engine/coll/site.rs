//! Where a communicator's members are, and the boards that this rank shares with those on its host.
//!
//! Both are found out when a call first needs them, by short schedules that run before its own. The
//! members decide that from the calls alone, so they all do it at the same point.

use std::sync::{Arc, Weak};

use taglane_tag::Context;
use taglane_transports::Peer;

use super::board::{Board, Boards, Width};
use super::hosts::Hosts;
use super::moving::Mover;
use super::schedule::{Schedule, Span, Storage};
use crate::engine::proto::Parts;

/// The words of a board's offer: the length of its key, and room for that.
const OFFER_WORDS: usize = 16;

/// One of those schedules.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Setup {
    /// All members learn the name of each one's host.
    Hosts,
    /// The first member of a host offers the others a board.
    Offer(Width),
    /// They tell it whether they have mapped that.
    Votes(Width),
    /// It tells them whether all have.
    Verdict(Width),
}

#[derive(Debug, Default)]
enum Slot {
    #[default]
    Untried,
    Offered(Board),
    Ready(Board),
    /// The host has one member, or one of its members had no room.
    Refused,
}

/// What the sites of a rank share.
#[derive(Debug, Default)]
pub struct Sites {
    pub boards: Boards,
    /// The placements in use, so that communicators with the same one keep one copy.
    placements: Vec<Weak<Hosts>>,
    versions: u64,
}

impl Sites {
    fn next_version(&mut self) -> u64 {
        self.versions += 1;
        self.versions
    }

    fn share(&mut self, hosts: Hosts) -> Arc<Hosts> {
        self.placements.retain(|known| known.strong_count() > 0);
        let mut known = self.placements.iter().filter_map(Weak::upgrade);
        known.find(|known| **known == hosts).unwrap_or_else(|| {
            let hosts = Arc::new(hosts);
            self.placements.push(Arc::downgrade(&hosts));
            hosts
        })
    }
}

#[derive(Debug)]
pub struct Site {
    context: Context,
    rank: u32,
    apart: Hosts,
    hosts: Option<Arc<Hosts>>,
    slots: [Slot; 2],
    /// It changes with all the above, and no other site of this rank has had it.
    version: u64,
}

impl Site {
    pub fn new(sites: &mut Sites, context: Context, rank: u32, size: u32) -> Self {
        Self {
            context,
            rank,
            apart: Hosts::apart(size),
            hosts: None,
            slots: Default::default(),
            version: sites.next_version(),
        }
    }

    pub fn context(&self) -> Context {
        self.context
    }

    pub fn rank(&self) -> u32 {
        self.rank
    }

    pub fn version(&self) -> u64 {
        self.version
    }

    pub fn knows_hosts(&self) -> bool {
        self.hosts.is_some()
    }

    /// The hosts to work by. Those whose ranks interleave are no use where the order matters.
    pub fn hosts(&self, is_ordered: bool) -> &Hosts {
        let usable = |hosts: &&Hosts| !is_ordered || hosts.is_consecutive();
        self.hosts.as_deref().filter(usable).unwrap_or(&self.apart)
    }

    #[inline(always)]
    pub fn board(&mut self, width: Width) -> Option<&mut Board> {
        match &mut self.slots[width as usize] {
            Slot::Ready(board) => Some(board),
            _ => None,
        }
    }

    /// The narrow board, if all members sit on it.
    #[inline(always)]
    pub fn common_board(&mut self) -> Option<&mut Board> {
        let size = self.apart.size() as usize;
        self.board(Width::Narrow)
            .filter(|board| board.peers().len() == size)
    }

    /// Whether the fast path has posted for a call that has not begun.
    pub fn has_posted_ahead(&mut self) -> bool {
        let has_posted = |board: &mut Board| board.cells.has_posted(board.beat + 1);
        ([Width::Narrow, Width::Wide].into_iter()).any(|it| self.board(it).is_some_and(has_posted))
    }

    pub fn has_boards(&self) -> [bool; 2] {
        self.slots
            .each_ref()
            .map(|slot| matches!(slot, Slot::Ready(_)))
    }

    /// Whether the host has a narrow board, and has never tried for a wide one.
    pub fn may_widen(&self) -> bool {
        matches!(self.slots, [Slot::Ready(_), Slot::Untried])
    }

    fn neighbours(&self, parts: &Parts) -> Vec<Peer> {
        let (team, members) = (
            self.hosts(false).local(self.rank),
            parts.matcher.contexts().members(self.context),
        );
        (0..team.size)
            .filter_map(|seat| members.get(team.rank(seat)))
            .collect()
    }

    /// Works out a step of the set-up. `words` becomes the output of its schedule, and until then
    /// holds what the step before it left.
    pub fn begin(
        &mut self,
        setup: Setup,
        schedule: &mut Schedule,
        words: &mut Vec<u64>,
        (sites, parts): (&mut Sites, &mut Parts),
    ) {
        let (size, local) = (
            self.apart.size() as usize,
            self.hosts(false).local(self.rank),
        );
        let (seats, own) = (local.size as usize, local.own);
        match setup {
            Setup::Hosts => *words = vec![parts.peers.endpoint().host(); size],
            Setup::Offer(width) => {
                *words = vec![0; OFFER_WORDS];
                let members = self.neighbours(parts);
                let made = (own == 0).then(|| sites.boards.make(&mut parts.peers, width, members));
                if let Some((board, key)) = made.flatten() {
                    let room: &mut [u8] = bytemuck::cast_slice_mut(&mut words[1..]);
                    if let Some(room) = room.get_mut(..key.len()) {
                        room.copy_from_slice(&key);
                        words[0] = key.len() as u64;
                    }
                    self.slots[width as usize] = Slot::Offered(board);
                }
            }
            Setup::Votes(width) => {
                let key = bytemuck::cast_slice::<_, u8>(&words[1..]).get(..words[0] as usize);
                let members = (self.neighbours(parts), own);
                let key = key.filter(|_| own != 0);
                if let Some(board) =
                    key.and_then(|key| sites.boards.map(&mut parts.peers, width, members, key))
                {
                    self.slots[width as usize] = Slot::Offered(board);
                }
                *words = vec![matches!(self.slots[width as usize], Slot::Offered(_)).into(); seats];
            }
            Setup::Verdict(_) => *words = vec![words.iter().all(|&vote| vote == 1).into()],
        }
        let (all, local) = (
            Span::new(Storage::Output, 8 * words.len()),
            self.hosts(false).local(self.rank),
        );
        match setup {
            Setup::Hosts => {
                let (hosts, rank) = (&self.apart, self.rank);
                let block = |rank: u32| 8 * rank as usize..8 * (rank as usize + 1);
                Mover { hosts, rank }.allgather(schedule, [all.block(rank, 8), all], block);
            }
            Setup::Votes(_) if own == 0 => (1..local.size)
                .for_each(|seat| schedule.start_receive(local, seat, all.block(seat, 8))),
            Setup::Votes(_) => schedule.send(local, 0, all.block(own, 8)),
            _ if own == 0 => (1..local.size).for_each(|seat| schedule.send(local, seat, all)),
            _ => schedule.receive(local, 0, all),
        }
    }

    /// Takes in what a step has left in `words`, and gives the step that follows it.
    pub fn end(
        &mut self,
        setup: Setup,
        words: &[u64],
        (sites, parts): (&mut Sites, &mut Parts),
    ) -> Option<Setup> {
        self.version = sites.next_version();
        match setup {
            Setup::Hosts => {
                let hosts = self.hosts.insert(sites.share(Hosts::new(words)));
                (hosts.local(self.rank).size > 1).then_some(Setup::Offer(Width::Narrow))
            }
            Setup::Offer(width) => Some(Setup::Votes(width)),
            Setup::Votes(width) => Some(Setup::Verdict(width)),
            Setup::Verdict(width) => {
                let slot = &mut self.slots[width as usize];
                match std::mem::replace(slot, Slot::Refused) {
                    Slot::Offered(board) if words[0] == 1 => *slot = Slot::Ready(board),
                    Slot::Offered(board) => sites.boards.destroy(&mut parts.peers, board),
                    _ => {}
                }
                None
            }
        }
    }

    /// Gives up the boards of a communicator that is freed.
    pub fn close(self, sites: &mut Sites, parts: &mut Parts) {
        for slot in self.slots {
            match slot {
                Slot::Ready(board) => sites.boards.leave(&mut parts.peers, board),
                Slot::Offered(board) => sites.boards.destroy(&mut parts.peers, board),
                Slot::Untried | Slot::Refused => {}
            }
        }
        sites.boards.sweep(&mut parts.peers);
    }
}
