//! One rank's part of an unstructured mesh, and finding out who sends it what.
//!
//! No rank knows the whole mesh, so each id has a home rank, where its owner and the ranks that
//! need it meet:
//!
//! ```text
//! every rank -> home    the id and place of each owned cell and each ghost
//! home -> both ranks    for each ghost: the other rank, the ghost's place and the cell's
//! ```
//!
//! Both ranks then sort by the ghost's place, and so agree on the order of what is sent.
//!
//! Records travel in steps of 1, 2, 4 and so on ranks. That copies each several times, but a rank
//! connects only to a few others, however many homes its ids have.

use std::collections::{BTreeMap, HashMap};
use std::fmt;
use std::rc::Rc;

use super::selection::{Selection, Strip};
use crate::collective::Rounds;
use crate::engine::coll::Call;
use crate::engine::matching::Members;
use crate::{Communicator, Error, Result};

/// Ids that differ only in this many low bits share a home. More would let a rank with consecutive
/// ids talk to fewer homes, and spread the ids of a small mesh less evenly.
const HOME_BITS: u32 = 12;

/// A kind and up to two ranks, and then an id or two places.
type Record = [u64; 2];

/// A record on its way, after a word that has its source and how many ranks it has yet to go.
type Routed = [u64; 3];

// The kinds of record. When there are several faults, the first of these is reported.
const TOO_LARGE: u64 = 0;
const TWO_OWNERS: u64 = 1;
const NO_OWNER: u64 = 2;
const OWNED: u64 = 3;
const GHOST: u64 = 4;

/// One rank's part of an unstructured mesh, from [`Communicator::mesh`]. Its fields hold the owned
/// cells and then the ghosts, each in the order of their ids as they were given.
///
/// ```
/// # let worker = taglane::Worker::from_env()?;
/// # let world = worker.world();
/// let mesh = world.mesh(&[10, 20, 30], &[30, 10])?;
/// let mut builder = world.halo_plan(1, &mesh)?;
/// let mass = builder.register(vec![1.0, 2.0, 3.0, 0.0, 0.0])?;
/// let mut plan = builder.build()?;
///
/// plan.exchange(..)?;
/// assert_eq!(*mass.cells()?, [1.0, 2.0, 3.0, 3.0, 1.0]);
/// plan.start_sum::<f64>(..)?;
/// plan.finish()?;
/// assert_eq!(*mass.interior(0..3)?, [2.0, 2.0, 6.0]);
/// # Ok::<(), taglane::Error>(())
/// ```
#[derive(Clone)]
pub struct Mesh(Rc<Lists>);

struct Lists {
    owned: usize,
    cells: usize,
    /// By rank, the cells that it needs and the ghosts that it fills.
    neighbours: BTreeMap<u32, [Selection; 2]>,
    /// From cells to the ghosts that this rank has of them itself.
    own_copies: Vec<Strip>,
    /// The ranks that it was made among, and this one.
    members: Members,
    rank: u32,
}

fn record(kind: u64, ranks: [u32; 2], value: u64) -> Record {
    [
        kind << 56 | u64::from(ranks[0]) << 28 | u64::from(ranks[1]),
        value,
    ]
}

fn parts_of([head, value]: Record) -> (u64, [u32; 2], u64) {
    let ranks = [head >> 28, head].map(|rank| rank as u32 & ((1 << 28) - 1));
    (head >> 56, ranks, value)
}

fn home(id: u64, size: u32) -> u32 {
    // Fibonacci hashing spreads both consecutive and widely spaced blocks of ids evenly.
    let hash = (id >> HOME_BITS).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    ((u128::from(hash) * u128::from(size)) >> 64) as u32
}

fn address(communicator: &Communicator, to: u32, [head, value]: Record) -> Routed {
    let (rank, size) = (communicator.rank(), communicator.size());
    let distance = (to + size - rank) % size;
    [u64::from(rank) << 32 | u64::from(distance), head, value]
}

fn source(&[way, ..]: &Routed) -> u32 {
    (way >> 32) as u32
}

/// Takes each record to its rank, and gives those that have come here.
fn route(rounds: Rounds<'_>, size: u32, mut records: Vec<Routed>) -> Result<Vec<Routed>> {
    for step in (0..size.next_power_of_two().ilog2()).map(|bit| 1 << bit) {
        let moves = |[way, ..]: &mut Routed| *way as u32 & step != 0;
        let leaving = Vec::from_iter(records.extract_if(.., moves));
        rounds.shift(step, &leaving, &mut records)?;
    }
    Ok(records)
}

/// What a home tells the ranks, given the `[place and kind, id]` that each has told it.
fn match_ghosts(communicator: &Communicator, told: &[Routed]) -> Result<Vec<Routed>, Record> {
    let of_kind = |kind| told.iter().filter(move |[_, head, _]| head >> 56 == kind);
    let mut owners = HashMap::with_capacity(of_kind(OWNED).count());
    for routed @ &[_, place, id] in of_kind(OWNED) {
        let rank = source(routed);
        if let Some((other, _)) = owners.insert(id, (rank, place as u32)) {
            return Err(record(TWO_OWNERS, [other.min(rank), other.max(rank)], id));
        }
    }
    let mut answers = Vec::new();
    for routed @ &[_, ghost, id] in of_kind(GHOST) {
        let rank = source(routed);
        let &(owner, cell) = owners.get(&id).ok_or(record(NO_OWNER, [rank, 0], id))?;
        let places = ghost << 32 | u64::from(cell);
        answers.push(address(
            communicator,
            owner,
            record(OWNED, [rank, 0], places),
        ));
        if owner != rank {
            answers.push(address(
                communicator,
                rank,
                record(GHOST, [owner, 0], places),
            ));
        }
    }
    Ok(answers)
}

/// The first fault that any member has found.
fn first_fault(rounds: Rounds<'_>, own: Option<Record>) -> Result<Option<Record>> {
    let [head, value] = own.unwrap_or([u64::MAX; 2]);
    let first = rounds.least(head)?;
    if first == u64::MAX {
        return Ok(None);
    }
    let value = rounds.least(if head == first { value } else { u64::MAX })?;
    Ok(Some([first, value]))
}

impl Communicator {
    /// Finds out which ranks own this rank's `ghosts`, and which need its `owned` cells. Every
    /// member must call it, and either list may be empty.
    ///
    /// Ids may be any numbers. Each must be owned once, and may be a ghost any number of times on
    /// any rank. Otherwise every member gets the same error, which names the id.
    pub fn mesh(&self, owned: &[u64], ghosts: &[u64]) -> Result<Mesh> {
        let (size, cells) = (self.size(), owned.len() + ghosts.len());
        let too_large = record(TOO_LARGE, [self.rank(), 0], cells as u64);
        let fits = u32::try_from(cells).map_err(|_| too_large);
        let ask = |(place, &id): (u32, &u64)| {
            let is_owned = (place as usize) < owned.len();
            let kind = if is_owned { OWNED } else { GHOST };
            address(self, home(id, size), [kind << 56 | u64::from(place), id])
        };
        let asked = (0..fits.unwrap_or(0))
            .zip(owned.iter().chain(ghosts))
            .map(ask);
        // The inner error is a fault in the ids, which all find alike and which fails no later call.
        let answered = self.collective(Call::Mesh, |rounds| {
            let told = route(rounds, size, asked.collect())?;
            let answers = fits.and_then(|_| match_ghosts(self, &told));
            drop(told);
            match first_fault(rounds, answers.as_ref().err().copied())? {
                Some(fault) => Ok(Err(fault)),
                None => route(rounds, size, answers.unwrap_or_default()).map(Ok),
            }
        })?;
        let mut answers = answered.map_err(|fault| self.mesh_fault(fault, self.rank()))?;
        answers.sort_unstable_by_key(|&[_, head, value]| [head, value]);
        self.assemble(owned.len(), cells, &answers)
    }

    /// Makes the lists from the homes' answers, which are sorted.
    fn assemble(&self, owned: usize, cells: usize, answers: &[Routed]) -> Result<Mesh> {
        let mut lists = BTreeMap::<u32, [Vec<u32>; 2]>::new();
        let mut own_copies = Vec::<Strip>::new();
        for answer @ &[_, head, value] in answers {
            let (kind, [rank, _], _) = parts_of([head, value]);
            let (ghost, cell) = ((value >> 32) as usize, value as u32 as usize);
            // The plan trusts these places, and they have come from a peer.
            let (is_ghost, is_cell) = ((owned..cells).contains(&ghost), cell < owned);
            let is_other = rank != self.rank() && rank < self.size();
            match kind {
                OWNED if is_other && is_cell => lists.entry(rank).or_default()[0].push(cell as u32),
                GHOST if is_other && is_ghost => {
                    lists.entry(rank).or_default()[1].push(ghost as u32);
                }
                OWNED if rank == self.rank() && is_cell && is_ghost => {
                    match own_copies.last_mut() {
                        Some(last)
                            if (last.from.0 + last.len, last.to.0 + last.len) == (cell, ghost) =>
                        {
                            last.len += 1;
                        }
                        _ => own_copies.push(Strip::run(cell, ghost, 1)),
                    }
                }
                _ => return Err(self.mesh_fault([head, value], source(answer))),
            }
        }
        let selections = |(rank, lists): (_, [_; 2])| (rank, lists.map(Selection::of_list));
        Ok(Mesh(Rc::new(Lists {
            owned,
            cells,
            neighbours: lists.into_iter().map(selections).collect(),
            own_copies,
            members: self.members().clone(),
            rank: self.rank(),
        })))
    }

    #[cold]
    fn mesh_fault(&self, fault: Record, home: u32) -> Error {
        let (kind, [rank, other], value) = parts_of(fault);
        let [rank, other, home] = [rank, other, home].map(|rank| self.job_rank(rank));
        let what = match kind {
            TOO_LARGE => format!("rank {rank} has {value} cells of a mesh, which is 2^32 or more"),
            TWO_OWNERS if rank == other => format!("rank {rank} owns cell {value} of a mesh twice"),
            TWO_OWNERS => format!("ranks {rank} and {other} both own cell {value} of a mesh"),
            NO_OWNER => format!("rank {rank} needs cell {value} of a mesh, which no rank owns"),
            _ => {
                let what = "it named a cell that is not in this rank's part of a mesh".into();
                return Error::Mismatch { rank: home, what };
            }
        };
        Error::Invalid(what)
    }
}

impl Mesh {
    /// How many cells a field has, with its ghosts.
    pub fn cells(&self) -> usize {
        self.0.cells
    }

    pub(super) fn owned(&self) -> usize {
        self.0.owned
    }

    pub(super) fn check(&self, communicator: &Communicator) -> Result<()> {
        let same_ranks = self.0.members.iter().eq(communicator.members().iter());
        match same_ranks && self.0.rank == communicator.rank() {
            true => Ok(()),
            false => Err(Error::Invalid(
                "the mesh was made on a communicator of other ranks".into(),
            )),
        }
    }

    /// The other ranks that it sends to or receives from, in order.
    pub(super) fn neighbours(&self) -> impl Iterator<Item = u32> {
        self.0.neighbours.keys().copied()
    }

    /// The cells that a neighbour needs, and the ghosts that it fills.
    pub(super) fn selections(&self, rank: u32) -> [Selection; 2] {
        self.0.neighbours[&rank].clone()
    }

    pub(super) fn own_copies(&self) -> &[Strip] {
        &self.0.own_copies
    }
}

impl fmt::Debug for Mesh {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Mesh")
            .field("owned", &self.0.owned)
            .field("cells", &self.0.cells)
            .field("neighbours", &self.0.neighbours.keys())
            .finish()
    }
}
