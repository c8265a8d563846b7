//! Meeting a plan's neighbours, finding those across its edges and corners, and checking that
//! they agree.
//!
//! Ranks describe themselves in the parameters of their channels' offers:
//!
//! ```text
//! control, subdomain   | summary | length and halo of 7 axes | 4 pairs of neighbours |
//! control, mesh        | summary | cells sent | cells received | their start, if they are one run |
//! field                | cell size | kind of numbers | padding of 7 axes |
//! ```

use std::rc::Rc;
use std::time::Duration;

use taglane_request::Id;
use taglane_tag::Tag;

use super::face::WORDS_BYTES;
use super::field::{Cells, Numbers};
use super::shape::Shape;
use super::subdomain::{LEN_BITS, MAX_AXES, Subdomain};
use crate::direction::{Direction, SPLIT_AXES};
use crate::engine::coll::CollectiveWait;
use crate::engine::diag::report::Awaited;
use crate::engine::rma::{Offer, Purpose, RemoteEnd};
use crate::remote::{Block, End, peer_of};
use crate::{Communicator, Error, NULL_RANK, Result};

/// What neighbours must have in common, with the first bit and the width of each in the summary.
const SUMMARY: [(&str, u32, u32); 6] = [
    ("the number of axes", 0, 4),
    ("the mask of split axes", 4, 8),
    ("the memory order", 12, 1),
    ("the reach into edges and corners", 13, 3),
    ("the method", 16, 4),
    ("the number of fields", 32, 32),
];

const NO_RUN: u64 = u64::MAX;

/// A neighbour on another rank, while the plan is being built.
pub(super) struct Contact {
    pub direction: Direction,
    pub rank: u32,
    pub control: End,
    pub words: Block<u64>,
    /// Its part, without the padding, once it has answered. A mesh has none.
    pub theirs: Option<Subdomain>,
}

/// What a builder tells its neighbours.
pub(super) struct Meeting<'a> {
    pub communicator: &'a Communicator,
    pub tag: Tag,
    pub shape: &'a Shape,
    pub fields: &'a [Rc<Cells>],
    pub timeout: Option<Duration>,
    pub gone_before: &'a [u32],
}

fn join(low: usize, high: usize) -> u64 {
    low as u64 | (high as u64) << 32
}

fn halves(word: u64) -> [u32; 2] {
    [word as u32, (word >> 32) as u32]
}

fn compare(rank: u32, name: impl FnOnce() -> String, there: u64, here: u64) -> Result<()> {
    if there == here {
        return Ok(());
    }
    let what = format!("{} is {there} there and {here} here", name());
    Err(Error::Mismatch { rank, what })
}

/// A neighbour's description of itself, unless that is no valid one.
fn checked(theirs: Subdomain, rank: u32) -> Result<Subdomain> {
    let what = theirs.check().err().map(|error| error.to_string());
    what.map_or(Ok(theirs), |what| Err(Error::Mismatch { rank, what }))
}

/// A neighbour's part with the padding that one of its fields' channels, which is paired, tells.
pub(super) fn padded_as(theirs: &Subdomain, field: &End) -> Result<Subdomain> {
    let (told, mut axes) = (field.remote_end(None)?.parameters, theirs.axes.clone());
    for (axis, &word) in axes.iter_mut().zip(&told[2..]) {
        axis.padding = halves(word).map(|cells| cells as usize);
    }
    checked(Subdomain::new(theirs.order, &axes), field.peer)
}

/// Where a mesh's neighbour, whose control channel is paired, has its ghosts of this rank's cells.
pub(super) fn their_run(control: &End) -> Result<Option<usize>> {
    let start = control.remote_end(None)?.parameters[3];
    Ok((start != NO_RUN).then_some(start as usize))
}

impl Meeting<'_> {
    /// Meets every neighbour, starting from those in `ungreeted`. It also gives the directions in
    /// which this rank is its own neighbour.
    pub fn meet_all(
        &self,
        ungreeted: &mut Vec<(Direction, u32)>,
    ) -> Result<(Vec<Contact>, Vec<Direction>)> {
        let (mut contacts, mut own_sides) = (Vec::new(), Vec::new());
        self.greet(ungreeted, &mut contacts, &mut own_sides)?;
        if let Some(own) = self.shape.subdomain() {
            for count in 2..=own.reach {
                for direction in own.directions(count) {
                    let rank = across(direction, own, &contacts, &own_sides)?;
                    ungreeted.extend((rank != NULL_RANK).then_some((direction, rank)));
                }
                (ungreeted.iter()).try_for_each(|&(direction, _)| own.check_edge(direction))?;
                self.greet(ungreeted, &mut contacts, &mut own_sides)?;
            }
        }
        Ok((contacts, own_sides))
    }

    fn parameters(&self, rank: u32) -> [u64; 1 + MAX_AXES + SPLIT_AXES] {
        let mut words = [0; 1 + MAX_AXES + SPLIT_AXES];
        let mut summary = [0, 0, 0, 0, 0, self.fields.len()];
        match self.shape {
            Shape::Mesh(mesh) => {
                let [edge, halo] = mesh.selections(rank);
                let start = halo.run_start().map_or(NO_RUN, |start| start as u64);
                words[1..4].copy_from_slice(&[edge.len() as u64, halo.len() as u64, start]);
            }
            Shape::Subdomain(own) => {
                let mut split = 0;
                for (number, axis) in own.axes.iter().enumerate() {
                    words[1 + number] = axis.len as u64 | (axis.halo as u64) << LEN_BITS;
                    split |= usize::from(axis.neighbours.is_some()) << number;
                }
                for (axis, word) in words[1 + MAX_AXES..].iter_mut().enumerate() {
                    let [before, after] = [0, 1].map(|side| own.neighbour((axis, side)) as usize);
                    *word = join(before, after);
                }
                let (order, method) = (own.order as usize, own.method as usize);
                summary[..5].copy_from_slice(&[own.axes.len(), split, order, own.reach, method]);
            }
        }
        for (value, (_, shift, _)) in summary.into_iter().zip(SUMMARY) {
            words[0] |= (value as u64) << shift;
        }
        words
    }

    /// Checks a neighbour's offer against this rank's, and gives its subdomain if it has one.
    fn agree(&self, contact: &Contact, remote: &RemoteEnd) -> Result<Option<Subdomain>> {
        let (ours, told) = (self.parameters(contact.rank), remote.parameters);
        let rank = contact.control.peer;
        if remote.words.len == 0 {
            // Only a builder that has failed shows no words.
            return Err(Error::PeerClosed { rank });
        }
        for (name, shift, bits) in SUMMARY {
            let [there, here] = [told[0], ours[0]].map(|word| word >> shift & ((1 << bits) - 1));
            compare(rank, || name.into(), there, here)?;
        }
        let Some(own) = self.shape.subdomain() else {
            let name = |way| format!("the number of a mesh's cells that this rank {way}");
            compare(rank, || name("sends"), told[2], ours[1])?;
            return compare(rank, || name("receives"), told[1], ours[2]).map(|()| None);
        };
        let (mut axes, mut pairs) = (own.axes.clone(), told[1 + MAX_AXES..].iter());
        for (number, (axis, step)) in
            (axes.iter_mut().zip(own.steps(contact.direction))).enumerate()
        {
            let name = |what: &str| match (own.is_grid, number) {
                (true, 0) => "the number of levels".into(),
                (true, _) => format!("{what} in {}", ["i", "j"][number - 1]),
                (false, _) => format!("{what} on axis {number}"),
            };
            let word = told[1 + number];
            let (len, halo) = (word & ((1 << LEN_BITS) - 1), word >> LEN_BITS);
            compare(rank, || name("the halo's width"), halo, axis.halo as u64)?;
            if step == 0 {
                let name = || name("the length of the shared edge");
                compare(rank, name, len, axis.len as u64)?;
            }
            (axis.len, axis.padding) = (len as usize, [0; 2]);
            axis.neighbours = (axis.neighbours).and_then(|_| pairs.next().copied().map(halves));
        }
        checked(Subdomain::new(own.order, &axes), rank).map(Some)
    }

    pub fn open_control(
        &self,
        direction: Direction,
        rank: u32,
        words: Option<&Block<u64>>,
    ) -> Result<End> {
        let offer = Offer {
            purpose: Purpose::Neighbour(direction.0),
            parameters: &self.parameters(rank),
            data: None,
            words: words.map(|words| words.region),
        };
        End::open(self.communicator, rank, self.tag, offer)
    }

    /// Opens a channel to each of `ungreeted`, which keeps those that an error leaves without one,
    /// and waits for their answers.
    fn greet(
        &self,
        ungreeted: &mut Vec<(Direction, u32)>,
        contacts: &mut Vec<Contact>,
        own_sides: &mut Vec<Direction>,
    ) -> Result<()> {
        let (communicator, known) = (self.communicator, contacts.len());
        let own = ungreeted.extract_if(.., |&mut (_, rank)| rank == communicator.rank());
        own_sides.extend(own.map(|(direction, _)| direction));
        if !(own_sides.iter()).all(|side| own_sides.contains(&side.opposite())) {
            let why = "a rank that is its own neighbour must be so on both sides";
            return Err(Error::Invalid(why.into()));
        }
        ungreeted.reverse();
        while let Some(&(direction, rank)) = ungreeted.last() {
            let peer = peer_of(communicator, rank)?;
            let words = Block::allocate(communicator.local(), [peer], WORDS_BYTES)?;
            contacts.push(Contact {
                direction,
                rank,
                control: self.open_control(direction, rank, Some(&words))?,
                words,
                theirs: None,
            });
            ungreeted.pop();
        }
        let controls = Vec::from_iter(contacts.iter().map(|contact| contact.control.channel));
        let paired = self.await_remote_ends(&controls, &controls);
        // A disagreement explains more than the closing that it causes.
        for contact in &mut contacts[known..] {
            let (local, control) = (communicator.local(), contact.control.channel);
            let remote = local.engine().rma().remote_end(control);
            if let Some(Ok(remote)) = remote {
                contact.theirs = self.agree(contact, &remote)?;
            }
        }
        paired
    }

    /// Opens a channel to a rank for each field. A mesh's needs no registration on a network, where
    /// it is always packed.
    pub fn show_fields(&self, rank: u32) -> Result<Vec<End>> {
        let (own, peer) = (self.shape.subdomain(), peer_of(self.communicator, rank)?);
        let is_written = own.is_some() || self.communicator.local().engine().connect(peer)?.mapped;
        let axes = own.into_iter().flat_map(|own| &own.axes);
        let padding = Vec::from_iter(axes.map(|axis| join(axis.padding[0], axis.padding[1])));
        let show = |field: &Rc<Cells>| {
            let offer = Offer {
                purpose: Purpose::Field,
                parameters: &[&[field.size as u64, field.numbers as u64], &padding[..]].concat(),
                data: is_written.then_some(field.region),
                words: None,
            };
            End::open(self.communicator, rank, self.tag, offer)
        };
        self.fields.iter().map(show).collect()
    }

    /// Waits for the other ends of `channels`. A neighbour that gives up closes one of `controls`,
    /// and then this rank does too, so that nobody is left waiting. A neighbour may also never come
    /// because another member has died.
    pub fn await_remote_ends(&self, channels: &[Id], controls: &[Id]) -> Result<()> {
        let (context, rank) = (self.communicator.context(), self.communicator.rank());
        let mut wait = CollectiveWait::new(context, rank, None, self.gone_before.to_vec());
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
    pub fn compare_fields(&self, ends: &[End]) -> Result<()> {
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
}

/// The rank across an edge or corner: the neighbour of any rank that is one step short of it.
fn across(
    direction: Direction,
    own: &Subdomain,
    contacts: &[Contact],
    own_sides: &[Direction],
) -> Result<u32> {
    let via = |(axis, side): (usize, usize)| {
        let mut steps = direction.steps();
        steps[axis] = 0;
        let short = Direction::of(&steps)?;
        let there = match contacts.iter().find(|contact| contact.direction == short) {
            Some(contact) => contact.theirs.as_ref(),
            None => own_sides.contains(&short).then_some(own),
        };
        Some(there?.neighbour((axis, side))).filter(|&rank| rank != NULL_RANK)
    };
    let mut ranks = direction.sides().filter_map(via);
    let one = ranks.next().unwrap_or(NULL_RANK);
    match ranks.find(|&other| other != one) {
        None => Ok(one),
        Some(other) => Err(Error::Invalid(format!(
            "the neighbours place both rank {one} and rank {other} across one corner"
        ))),
    }
}
