//! Registering a plan's fields, and meeting its neighbours.

use std::fmt;
use std::ops::Range;
use std::rc::Rc;
use std::time::Duration;

use bytemuck::Pod;
use taglane_request::{Gauge, Id};
use taglane_tag::Tag;

use super::face::{Face, HEADER_BYTES, WORDS_BYTES, Way, packed_len};
use super::field::{Cells, Field, Numbers};
use super::grid::{DIRECTIONS, Grid};
use super::{HaloMethod, HaloPlan};
use crate::engine::coll::CollectiveWait;
use crate::engine::diag::report::Awaited;
use crate::engine::rma::{Offer, Purpose, RemoteEnd};
use crate::remote::{Block, End, bytes_of, peer_of, spread_failure};
use crate::{Communicator, Error, NULL_RANK, Result, SendTag, Storage};

/// A [`HaloPlan`] that is still taking fields, from [`Communicator::halo_plan`].
#[must_use = "a plan does nothing until it is built"]
pub struct HaloBuilder {
    communicator: Communicator,
    tag: Tag,
    grid: Grid,
    fields: Vec<Rc<Cells>>,
    timeout: Option<Duration>,
    /// The neighbours of the eight directions that are known, and have had no offer.
    ungreeted: [u32; 8],
    /// One of its calls has failed, so the neighbours must not wait for it once it is dropped.
    has_failed: bool,
    /// The ranks that were gone before the plan was begun, and so are no part of it.
    gone_before: Vec<u32>,
}

/// A neighbour on another rank, while the plan is being built.
struct Contact {
    direction: usize,
    rank: u32,
    control: End,
    words: Block<u64>,
}

impl Communicator {
    /// Begins a halo plan. Its tag names it to the neighbours, and never meets those of messages
    /// or lanes.
    pub fn halo_plan(&self, tag: impl SendTag, grid: Grid) -> Result<HaloBuilder> {
        grid.check()?;
        for rank in grid.neighbours.into_iter().filter(|&r| r != NULL_RANK) {
            peer_of(self, rank)?;
        }
        let mut ungreeted = [NULL_RANK; 8];
        ungreeted[..4].copy_from_slice(&grid.neighbours);
        Ok(HaloBuilder {
            communicator: self.clone(),
            tag: tag.tag()?,
            grid,
            fields: Vec::new(),
            timeout: None,
            ungreeted,
            has_failed: false,
            gone_before: self.local().engine().gone_ranks(),
        })
    }
}

impl HaloBuilder {
    /// Adds a zeroed field in the library's memory, which neighbours on this host write directly.
    pub fn allocate<T: Pod>(&mut self) -> Result<Field<T>> {
        let block = bytes_of::<T>(self.grid.cells()).and_then(|bytes| self.allocate_block(bytes));
        self.add(block, size_of::<T>())
    }

    fn allocate_block<T: Pod>(&self, bytes: usize) -> Result<Block<T>> {
        let members = self.communicator.members();
        let peers = (self.grid.neighbours.into_iter()).filter_map(|rank| members.get(rank));
        Block::allocate(self.communicator.local(), peers, bytes)
    }

    /// Adds a field in the caller's memory, which has [`Grid::cells`] elements.
    pub fn register<T: Pod>(&mut self, storage: impl Into<Storage<T>>) -> Result<Field<T>> {
        let (storage, cells) = (storage.into(), self.grid.cells());
        let block = bytes_of::<T>(cells).and_then(|_| match storage.len() {
            len if len == cells => Ok(Block::adopt(self.communicator.local(), storage)),
            len => Err(Error::Invalid(format!(
                "a field has {len} cells, and its grid {cells}"
            ))),
        });
        self.add(block, size_of::<T>())
    }

    /// Adds a field whose cells have `size` bytes, for the C library. It is allocated unless
    /// `storage`, which is told the field's bytes, gives memory.
    #[doc(hidden)]
    pub fn add_untyped(
        &mut self,
        size: usize,
        storage: impl FnOnce(usize) -> Option<Storage<u8>>,
    ) -> Result<Field<u8>> {
        let bytes = bytes_of::<u8>(self.grid.cells().saturating_mul(size));
        let block = bytes.and_then(|bytes| match storage(bytes) {
            _ if size == 0 => Err(Error::Invalid("a field's cells have no size".into())),
            Some(storage) if storage.len() != bytes => {
                Err(Error::Invalid("a field does not fit its grid".into()))
            }
            Some(storage) => Ok(Block::adopt(self.communicator.local(), storage)),
            None => self.allocate_block(bytes),
        });
        self.add(block, size)
    }

    fn add<T: Pod>(&mut self, block: Result<Block<T>>, size: usize) -> Result<Field<T>> {
        let block = block.inspect_err(|_| self.has_failed = true)?;
        if self.fields.len() == super::MAX_FIELDS {
            return Err(Error::Exhausted("a plan has a million fields".into()));
        }
        let (field, cells) = Field::new(block, size, self.grid, self.fields.len());
        self.fields.push(cells);
        Ok(field)
    }

    /// Meets the neighbours, checks that they agree, and times both methods on each face. It waits
    /// for those ranks, so all must build their plans in the same order. Cells keep their values.
    pub fn build(mut self) -> Result<HaloPlan> {
        let built = self.try_build();
        self.has_failed = built.is_err();
        built
    }

    fn try_build(&mut self) -> Result<HaloPlan> {
        (self.fields.iter()).try_for_each(|field| field.check_unborrowed())?;
        let (mut contacts, mut ranks) = (Vec::new(), [NULL_RANK; 8]);
        ranks[..4].copy_from_slice(&self.grid.neighbours);
        let mut grids = self.greet(&ranks, 0..4, &mut contacts)?;
        if self.grid.corners {
            for (direction, rank) in ranks.iter_mut().enumerate().skip(4) {
                *rank = self.diagonal(direction, &contacts, &grids)?;
            }
            self.ungreeted[4..].copy_from_slice(&ranks[4..]);
            grids = self.greet(&ranks, 4..8, &mut contacts)?;
        }
        let mut plan = self.connect(contacts, &grids)?;
        let own = (0..8).filter(|&direction| ranks[direction] == self.communicator.rank());
        let copies = own.map(|own| (self.grid.edge(own), self.grid.halo(own ^ 1)));
        plan.copies = copies.collect();
        plan.choose_methods(self.grid.method, self.timeout)?;
        Ok(plan)
    }

    /// As [`build`](Self::build), or [`Error::Timeout`] if a neighbour is silent for that long.
    /// The tag cannot be used again with that neighbour.
    pub fn build_timeout(mut self, timeout: Duration) -> Result<HaloPlan> {
        self.timeout = Some(timeout);
        self.build()
    }

    /// What neighbours must have in common, and then what they need not.
    fn parameters(&self) -> [u64; 11] {
        let Grid { interior, halo, .. } = self.grid;
        let [west, east, south, north] = self.grid.neighbours.map(u64::from);
        [
            self.grid.levels as u64,
            halo[0] as u64,
            halo[1] as u64,
            u64::from(self.grid.corners) | (self.grid.method as u64) << 1,
            self.fields.len() as u64,
            interior[0] as u64,
            interior[1] as u64,
            west,
            east,
            south,
            north,
        ]
    }

    /// A neighbour's grid, if it fits this one.
    fn their_grid(&self, contact: &Contact, remote: &RemoteEnd) -> Result<Grid> {
        const COMMON: [&str; 7] = [
            "the number of levels",
            "the halo's width in i",
            "the halo's width in j",
            "the choice of corners and method",
            "the number of fields",
            "the length of the shared edge in i",
            "the length of the shared edge in j",
        ];
        let (ours, theirs, rank) = (self.parameters(), remote.parameters, contact.control.peer);
        if remote.words.len == 0 {
            // Only a builder that has failed shows no words.
            return Err(Error::PeerClosed { rank });
        }
        let is_common = |index: usize| index < 5 || DIRECTIONS[contact.direction][index - 5] == 0;
        if let Some(index) = (0..7).find(|&index| is_common(index) && ours[index] != theirs[index])
        {
            let (name, there, here) = (COMMON[index], theirs[index], ours[index]);
            let what = format!("{name} is {there} there and {here} here");
            return Err(Error::Mismatch { rank, what });
        }
        let grid = Grid {
            interior: [5, 6].map(|index| theirs[index] as usize),
            neighbours: [7, 8, 9, 10].map(|index| theirs[index] as u32),
            ..self.grid
        };
        let what = grid.check().err().map(|error| error.to_string());
        what.map_or(Ok(grid), |what| Err(Error::Mismatch { rank, what }))
    }

    fn open_control(&self, direction: usize, rank: u32, words: Option<&Block<u64>>) -> Result<End> {
        let offer = Offer {
            purpose: Purpose::Neighbour(direction as u8),
            parameters: &self.parameters(),
            data: None,
            words: words.map(|words| words.region),
        };
        End::open(&self.communicator, rank, self.tag, offer)
    }

    /// Opens the channels of some directions, and gives the grids of all contacts.
    fn greet(
        &mut self,
        ranks: &[u32; 8],
        directions: Range<usize>,
        contacts: &mut Vec<Contact>,
    ) -> Result<Vec<Grid>> {
        let (communicator, own) = (&self.communicator.clone(), self.communicator.rank());
        for direction in directions {
            let rank = ranks[direction];
            if (rank == own) != (ranks[direction ^ 1] == own) {
                let why = "a rank that is its own neighbour must be so on both sides";
                return Err(Error::Invalid(why.into()));
            }
            if rank == own || rank == NULL_RANK {
                continue;
            }
            let peer = peer_of(communicator, rank)?;
            let words = Block::allocate(communicator.local(), [peer], WORDS_BYTES)?;
            let control = self.open_control(direction, rank, Some(&words))?;
            self.ungreeted[direction] = NULL_RANK;
            contacts.push(Contact {
                direction,
                rank,
                control,
                words,
            });
        }
        let controls: Vec<Id> = contacts.iter().map(|c| c.control.channel).collect();
        let paired = self.await_remote_ends(&controls, &controls);
        // A disagreement explains more than the closing that it causes.
        let mut grids = Vec::new();
        for contact in contacts.iter() {
            let remote = communicator
                .local()
                .engine()
                .rma()
                .remote_end(contact.control.channel);
            if let Some(Ok(remote)) = remote {
                grids.push(self.their_grid(contact, &remote)?);
            }
        }
        paired.map(|()| grids)
    }

    /// Waits for the other ends of `channels`. A neighbour that gives up closes one of `controls`,
    /// and then this rank does too, so that nobody is left waiting. A neighbour may also never come
    /// because another member has died.
    fn await_remote_ends(&self, channels: &[Id], controls: &[Id]) -> Result<()> {
        let (context, rank) = (self.communicator.context(), self.communicator.rank());
        let mut wait = CollectiveWait::new(context, rank, None, self.gone_before.clone());
        let mut paired = 0;
        (self.communicator.local()).wait_for(self.timeout, |engine| {
            let is_paired =
                |&&channel: &&Id| matches!(engine.rma().remote_end(channel), Some(Ok(_)));
            paired += channels[paired..].iter().take_while(is_paired).count();
            let Some(&next) = channels.get(paired) else {
                return Some(Ok(()));
            };
            engine.note_wait(Awaited::RemoteEnd(next));
            let open =
                (controls.iter()).try_for_each(|&channel| engine.rma().check_channel(channel));
            open.and_then(|()| engine.with_coll(|coll| coll.check(&mut wait)))
                .err()
                .map(Err)
        })?
    }

    /// Checks that each neighbour's fields have cells of the same kinds, which `ends` have told.
    fn compare_fields(&self, ends: &[End]) -> Result<()> {
        for (end, (number, field)) in ends.iter().zip(self.fields.iter().enumerate().cycle()) {
            let told = end.local.engine().rma().remote_end(end.channel);
            let Some(Ok(RemoteEnd {
                parameters: [there, numbers, ..],
                ..
            })) = told
            else {
                continue;
            };
            let here = field.size;
            let what = if there != here as u64 {
                format!(
                    "the cell sizes differ: field {number} has {there} bytes there and {here} here"
                )
            } else if numbers | field.numbers as u64
                == Numbers::Floats as u64 | Numbers::Integers as u64
            {
                format!(
                    "the cell types differ: field {number} has floats on one rank and integers on the other"
                )
            } else {
                continue;
            };
            return Err(Error::Mismatch {
                rank: end.peer,
                what,
            });
        }
        Ok(())
    }

    /// The rank across a corner: the neighbour of either neighbour beside it.
    fn diagonal(&self, direction: usize, contacts: &[Contact], grids: &[Grid]) -> Result<u32> {
        let [i, j] = DIRECTIONS[direction];
        let (along_i, along_j) = (usize::from(i > 0), 2 + usize::from(j > 0));
        let via = |first: usize, second: usize| match self.grid.neighbours[first] {
            NULL_RANK => NULL_RANK,
            _ => {
                let place = contacts.iter().position(|c| c.direction == first);
                place.map_or(&self.grid, |place| &grids[place]).neighbours[second]
            }
        };
        match (via(along_i, along_j), via(along_j, along_i)) {
            (rank, NULL_RANK) | (NULL_RANK, rank) => Ok(rank),
            (one, other) if one == other => Ok(one),
            (one, other) => Err(Error::Invalid(format!(
                "the neighbours place both rank {one} and rank {other} across one corner"
            ))),
        }
    }

    /// Shows every field to each neighbouring rank, and opens the lanes of each face.
    fn connect(&self, contacts: Vec<Contact>, grids: &[Grid]) -> Result<HaloPlan> {
        let communicator = &self.communicator;
        let mut plan = HaloPlan::new(communicator, self.fields.clone());
        let controls: Vec<Id> = contacts.iter().map(|c| c.control.channel).collect();
        let mut awaited = Vec::new();
        for (contact, theirs) in contacts.into_iter().zip(grids) {
            let (direction, rank, peer) = (contact.direction, contact.rank, contact.control.peer);
            if plan.ends.iter().all(|end| end.peer != peer) {
                for field in &self.fields {
                    let offer = Offer {
                        purpose: Purpose::Field,
                        parameters: &[field.size as u64, field.numbers as u64],
                        data: Some(field.region),
                        words: None,
                    };
                    (plan.ends).push(End::open(communicator, rank, self.tag, offer)?);
                }
            }
            let (edge, halo) = (self.grid.edge(direction), self.grid.halo(direction));
            let len = HEADER_BYTES + packed_len(&self.fields, edge);
            let lane = |way: usize| communicator.numbered_lane(Ok(self.tag), 1 + way as u8, len);
            let out = lane(direction).to(rank).open()?;
            let into = lane(direction ^ 1).from(rank).open()?;
            awaited.extend(out.channels().chain(into.channels()));
            let [out, into] = [out, into].map(|lane| Way {
                direct: self.grid.method == HaloMethod::Direct,
                pending: false,
                lane: Some(lane),
            });
            let ends = plan.ends.iter().filter(|end| end.peer == peer);
            plan.faces.push(Face {
                gauge: Gauge::default(),
                direction,
                control: contact.control,
                words: contact.words,
                edge,
                halo,
                their_halo: theirs.halo(direction ^ 1),
                channels: ends.map(|end| end.channel).collect(),
                out,
                into,
            });
        }
        awaited.extend(plan.ends.iter().map(|end| end.channel));
        let paired = self.await_remote_ends(&awaited, &controls);
        self.compare_fields(&plan.ends).and(paired)?;
        for face in &mut plan.faces {
            face.out.lane()?.connect()?;
            face.into.lane()?.connect()?;
        }
        Ok(plan)
    }
}

impl Drop for HaloBuilder {
    fn drop(&mut self) {
        if !self.has_failed {
            return;
        }
        // An end that closes at once fails the neighbour's build, as the ends that were open do.
        for (direction, rank) in self.ungreeted.into_iter().enumerate() {
            if rank != NULL_RANK && rank != self.communicator.rank() {
                drop(self.open_control(direction, rank, None));
            }
        }
        spread_failure(self.communicator.local());
    }
}

impl fmt::Debug for HaloBuilder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("HaloBuilder")
            .field("grid", &self.grid)
            .field("fields", &self.fields.len())
            .finish()
    }
}
