//! Which members of a communicator share a host, and the teams that a schedule works among.
//!
//! Hosts are numbered in the order of their lowest ranks, and a member's *seat* is its number on its
//! host. Its *position* is its number when all are listed host by host.

use std::collections::HashMap;

#[derive(Debug, PartialEq, Eq)]
pub struct Hosts {
    size: u32,
    /// The first position of each host. It is empty if each member has a host to itself.
    starts: Vec<u32>,
    /// The rank at each position, and the reverse. They are empty if ranks and positions are alike.
    ranks: Vec<u32>,
    positions: Vec<u32>,
}

impl Hosts {
    /// As if each of `size` members had a host to itself.
    pub fn apart(size: u32) -> Self {
        Self {
            size,
            starts: Vec::new(),
            ranks: Vec::new(),
            positions: Vec::new(),
        }
    }

    /// From the name of each member's host. One that gives zero shares with no other.
    pub fn new(names: &[u64]) -> Self {
        let (size, mut lowest) = (names.len() as u32, HashMap::new());
        let leader = |(rank, &name)| match name {
            0 => rank,
            _ => *lowest.entry(name).or_insert(rank),
        };
        let leaders = Vec::from_iter((0..size).zip(names).map(leader));
        let mut ranks = Vec::from_iter(0..size);
        ranks.sort_by_key(|&rank| leaders[rank as usize]);
        let leads = |&position: &u32| {
            let rank = ranks[position as usize];
            leaders[rank as usize] == rank
        };
        let (starts, mut hosts) = (Vec::from_iter((0..size).filter(leads)), Self::apart(size));
        if starts.len() < names.len() {
            hosts.starts = starts;
        }
        if !ranks.is_sorted() {
            hosts.positions = vec![0; names.len()];
            (0..size).for_each(|at| hosts.positions[ranks[at as usize] as usize] = at);
            hosts.ranks = ranks;
        }
        hosts
    }

    /// How many members there are.
    pub fn size(&self) -> u32 {
        self.size
    }

    /// How many hosts there are.
    pub fn count(&self) -> u32 {
        match self.starts.len() {
            0 => self.size,
            count => count as u32,
        }
    }

    /// Whether each host has a run of consecutive ranks.
    pub fn is_consecutive(&self) -> bool {
        self.ranks.is_empty()
    }

    /// The first position of a host. Past the last host it goes round again, still counting up.
    pub fn start(&self, host: u32) -> u32 {
        let (laps, host) = (host / self.count(), host % self.count());
        laps * self.size + self.starts.get(host as usize).copied().unwrap_or(host)
    }

    /// How many members a host has.
    pub fn seats(&self, host: u32) -> u32 {
        self.start(host + 1) - self.start(host)
    }

    pub fn rank_at(&self, position: u32) -> u32 {
        self.ranks
            .get(position as usize)
            .copied()
            .unwrap_or(position)
    }

    pub fn position_of(&self, rank: u32) -> u32 {
        self.positions.get(rank as usize).copied().unwrap_or(rank)
    }

    /// The host and the seat of a member.
    pub fn locate(&self, rank: u32) -> (u32, u32) {
        let position = self.position_of(rank);
        match self.starts.partition_point(|&start| start <= position) as u32 {
            0 => (position, 0),
            after => (after - 1, position - self.start(after - 1)),
        }
    }

    /// The members of `rank`'s host, by seat.
    pub fn local(&self, rank: u32) -> Team<'_> {
        let (host, own) = self.locate(rank);
        Team {
            hosts: self,
            choice: Choice::Host(self.start(host)),
            size: self.seats(host),
            own,
        }
    }

    /// One leader for each host, if `rank` is one of them.
    pub fn leaders(&self, rank: u32, leaders: Leaders) -> Option<Team<'_>> {
        let team = Team {
            hosts: self,
            choice: Choice::Leaders(leaders),
            size: self.count(),
            own: self.locate(rank).0,
        };
        Some(team).filter(|team| team.rank(team.own) == rank)
    }

    /// All members, by rank.
    pub fn everyone(&self, rank: u32) -> Team<'_> {
        Team {
            hosts: self,
            choice: Choice::Everyone,
            size: self.size,
            own: rank,
        }
    }
}

/// Which seat leads each host.
#[derive(Clone, Copy, Debug)]
pub enum Leaders {
    First,
    Last,
    /// The first, except that a root leads its own host: that host, and the root's seat.
    Root(u32, u32),
}

impl Leaders {
    pub fn seat(self, hosts: &Hosts, host: u32) -> u32 {
        match self {
            Self::Last => hosts.seats(host) - 1,
            Self::Root(of_root, seat) if of_root == host => seat,
            Self::First | Self::Root(..) => 0,
        }
    }
}

#[derive(Clone, Copy, Debug)]
enum Choice {
    /// The host that starts at this position.
    Host(u32),
    Leaders(Leaders),
    Everyone,
}

/// Some members, numbered from zero, that carry out a part of a schedule together.
#[derive(Clone, Copy, Debug)]
pub struct Team<'a> {
    hosts: &'a Hosts,
    choice: Choice,
    pub size: u32,
    /// This rank's number in it.
    pub own: u32,
}

impl Team<'_> {
    /// Whether it is a host, so that its numbers are seats on that host's boards.
    pub fn is_local(self) -> bool {
        matches!(self.choice, Choice::Host(_))
    }

    /// The rank of one of its members.
    pub fn rank(self, member: u32) -> u32 {
        let hosts = self.hosts;
        match self.choice {
            Choice::Host(start) => hosts.rank_at(start + member),
            Choice::Leaders(it) => hosts.rank_at(hosts.start(member) + it.seat(hosts, member)),
            Choice::Everyone => member,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn members_are_listed_host_by_host() {
        let hosts = Hosts::new(&[7, 0, 9, 7, 0, 9, 7]);
        let ranks = Vec::from_iter((0..7).map(|position| hosts.rank_at(position)));
        assert_eq!((ranks, hosts.count()), (vec![0, 3, 6, 1, 2, 5, 4], 4));
        assert_eq!(
            [5, 4, 6].map(|rank| hosts.locate(rank)),
            [(2, 1), (3, 0), (0, 2)]
        );
        assert_eq!([3, 4, 5].map(|host| hosts.start(host)), [6, 7, 10]);
        assert!(hosts.leaders(3, Leaders::First).is_none());
        assert_eq!(
            hosts
                .leaders(3, Leaders::Root(0, 1))
                .map(|team| team.rank(2)),
            Some(2)
        );
    }

    #[test]
    fn the_usual_placements_keep_no_list_of_ranks() {
        assert_eq!(Hosts::new(&[0, 5, 0]), Hosts::apart(3));
        assert!(Hosts::new(&[4, 4, 2, 2]).is_consecutive());
    }
}
