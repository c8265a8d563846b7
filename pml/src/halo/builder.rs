//! Registering a plan's fields, and making its faces.

use std::fmt;
use std::rc::Rc;
use std::time::Duration;

use bytemuck::Pod;
use taglane_request::Gauge;
use taglane_tag::Tag;

use super::face::{Face, HEADER_BYTES, Way, mapped_data, packed_len};
use super::field::{Cells, Field};
use super::meeting::{Contact, Meeting, padded_as, their_run};
use super::plan::HaloPlan;
use super::selection::{Selection, Strip};
use super::shape::{HaloShape, Shape};
use super::subdomain::{HaloMethod, Subdomain};
use crate::direction::Direction;
use crate::remote::{Block, End, bytes_of, peer_of, spread_failure};
use crate::{Communicator, Error, Result, SendTag, Storage};

/// A face whose rows are shorter than this is packed without being timed. Puts of less than a cache
/// line fight the neighbour for its interior, and on a network a trial of them would take long.
const SHORTEST_TIMED_ROW: usize = 64;

/// A [`HaloPlan`] that is still taking fields, from [`Communicator::halo_plan`].
#[must_use = "a plan does nothing until it is built"]
pub struct HaloBuilder {
    communicator: Communicator,
    tag: Tag,
    shape: Rc<Shape>,
    fields: Vec<Rc<Cells>>,
    timeout: Option<Duration>,
    /// The neighbours that are known, and have had no offer.
    ungreeted: Vec<(Direction, u32)>,
    /// One of its calls has failed, so the neighbours must not wait for it once it is dropped.
    has_failed: bool,
    /// The ranks that were gone before the plan was begun, and so are no part of it.
    gone_before: Vec<u32>,
}

impl Communicator {
    /// Begins a halo plan. Its tag names it to the neighbours, and never meets those of messages
    /// or lanes.
    pub fn halo_plan(&self, tag: impl SendTag, shape: impl HaloShape) -> Result<HaloBuilder> {
        let shape = shape.describe(self)?.0;
        let ungreeted = shape.neighbours(self.rank());
        for &(_, rank) in &ungreeted {
            peer_of(self, rank)?;
        }
        Ok(HaloBuilder {
            communicator: self.clone(),
            tag: tag.tag()?,
            shape: Rc::new(shape),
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
        let block = bytes_of::<T>(self.shape.cells()).and_then(|bytes| self.allocate_block(bytes));
        self.add(block, size_of::<T>())
    }

    fn allocate_block<T: Pod>(&self, bytes: usize) -> Result<Block<T>> {
        let members = self.communicator.members();
        let peers = (self.ungreeted.iter()).filter_map(|&(_, rank)| members.get(rank));
        Block::allocate(self.communicator.local(), peers, bytes)
    }

    /// Adds a field in the caller's memory, which has as many cells as the plan's shape.
    pub fn register<T: Pod>(&mut self, storage: impl Into<Storage<T>>) -> Result<Field<T>> {
        let (storage, cells) = (storage.into(), self.shape.cells());
        let block = bytes_of::<T>(cells).and_then(|_| match storage.len() {
            len if len == cells => Ok(Block::adopt(self.communicator.local(), storage)),
            len => Err(Error::Invalid(format!(
                "a field has {len} cells, and its shape {cells}"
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
        let bytes = bytes_of::<u8>(self.shape.cells().saturating_mul(size));
        let block = bytes.and_then(|bytes| match storage(bytes) {
            _ if size == 0 => Err(Error::Invalid("a field's cells have no size".into())),
            Some(storage) if storage.len() != bytes => {
                Err(Error::Invalid("a field does not fit its shape".into()))
            }
            Some(storage) => Ok(Block::adopt(self.communicator.local(), storage)),
            None => self.allocate_block(bytes),
        });
        self.add(block, size)
    }

    fn add<T: Pod>(&mut self, block: Result<Block<T>>, size: usize) -> Result<Field<T>> {
        let block = block.inspect_err(|_| self.has_failed = true)?;
        if self.fields.len() == super::plan::MAX_FIELDS {
            return Err(Error::Exhausted("a plan has a million fields".into()));
        }
        let (field, cells) = Field::new(block, size, Rc::clone(&self.shape), self.fields.len());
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

    /// As [`build`](Self::build), or [`Error::Timeout`] if a neighbour is silent for that long.
    /// The tag cannot be used again with that neighbour.
    pub fn build_timeout(mut self, timeout: Duration) -> Result<HaloPlan> {
        self.timeout = Some(timeout);
        self.build()
    }

    fn meeting(&self) -> Meeting<'_> {
        Meeting {
            communicator: &self.communicator,
            tag: self.tag,
            shape: &self.shape,
            fields: &self.fields,
            timeout: self.timeout,
            gone_before: &self.gone_before,
        }
    }

    fn try_build(&mut self) -> Result<HaloPlan> {
        (self.fields.iter()).try_for_each(|field| field.check_unborrowed())?;
        let mut ungreeted = std::mem::take(&mut self.ungreeted);
        let met = self.meeting().meet_all(&mut ungreeted);
        self.ungreeted = ungreeted;
        let (contacts, own_sides) = met?;
        let mut plan = self.connect(contacts)?;
        match &*self.shape {
            Shape::Mesh(mesh) => plan.copies = mesh.own_copies().to_vec(),
            Shape::Subdomain(own) => {
                let copy = |to: Direction| own.edge(to).strips_to(&own.halo(to.opposite()));
                plan.copies = own_sides.into_iter().flat_map(copy).collect();
                if own.method == HaloMethod::Measured {
                    let mut all = (1..=own.reach).flat_map(|count| own.directions(count));
                    all.try_for_each(|direction| plan.measure(direction, self.timeout))?;
                }
            }
        }
        plan.agree_on_methods(self.timeout)?;
        Ok(plan)
    }

    /// Shows every field to each neighbouring rank, and opens the lanes of each face.
    fn connect(&self, contacts: Vec<Contact>) -> Result<HaloPlan> {
        let (meeting, is_mesh) = (self.meeting(), self.shape.subdomain().is_none());
        let mut plan = HaloPlan::new(&self.communicator, self.fields.clone(), is_mesh);
        let controls = Vec::from_iter(contacts.iter().map(|contact| contact.control.channel));
        let (mut awaited, mut subdomains) = (Vec::new(), Vec::new());
        // By job rank, where its channels start among the plan's.
        let mut shown = std::collections::HashMap::new();
        for mut contact in contacts {
            let first = *shown.entry(contact.control.peer).or_insert(plan.ends.len());
            if first == plan.ends.len() {
                plan.ends.extend(meeting.show_fields(contact.rank)?);
            }
            subdomains.push((contact.theirs.take(), first));
            let mut face = self.open_face(contact, &plan.ends[first..][..self.fields.len()])?;
            awaited.extend(face.out.lane()?.channels());
            awaited.extend(face.into.lane()?.channels());
            plan.faces.push(face);
        }
        awaited.extend(plan.ends.iter().map(|end| end.channel));
        let paired = meeting.await_remote_ends(&awaited, &controls);
        meeting.compare_fields(&plan.ends).and(paired)?;
        for (face, (theirs, first)) in plan.faces.iter_mut().zip(subdomains) {
            face.out.lane()?.connect()?;
            face.into.lane()?.connect()?;
            if let (Some(own), Some(theirs)) = (self.shape.subdomain(), theirs)
                && let Some(end) = plan.ends.get(first)
            {
                self.aim(face, own, &padded_as(&theirs, end)?);
            } else if is_mesh {
                self.aim_gather(face)?;
            }
        }
        Ok(plan)
    }

    /// `ends` show the fields to its rank.
    fn open_face(&self, contact: Contact, ends: &[End]) -> Result<Face> {
        let (direction, rank, own) = (contact.direction, contact.rank, self.shape.subdomain());
        let [edge, halo] = match &*self.shape {
            Shape::Mesh(mesh) => mesh.selections(rank),
            Shape::Subdomain(own) => {
                [own.edge(direction), own.halo(direction)].map(|p| Selection::of_patch(&p))
            }
        };
        // A sum sends the halo, and so each lane may carry either.
        let len = HEADER_BYTES + packed_len(&self.fields, edge.len().max(halo.len()));
        let lane = |way: Direction| (self.communicator).numbered_lane(Ok(self.tag), 1 + way.0, len);
        let rail = own.and_then(|own| own.rail(direction));
        let out = match rail {
            Some(rail) => lane(direction).send_rail(rail),
            None => lane(direction),
        };
        let out = out.to(rank).open()?;
        let into = lane(direction.opposite()).from(rank).open()?;
        let [out, into] = [out, into].map(|lane| Way {
            direct: own.is_some_and(|own| own.method == HaloMethod::Direct),
            is_timed: false,
            pending: false,
            lane: Some(lane),
        });
        let device = self
            .communicator
            .local()
            .engine()
            .connect(contact.control.peer)?;
        Ok(Face {
            is_mapped: device.mapped,
            direction,
            control: contact.control,
            words: contact.words,
            edge,
            halo,
            puts: Vec::new(),
            their_ghosts: None,
            invites_gather: false,
            channels: ends.iter().map(|end| end.channel).collect(),
            rail,
            out,
            into,
            gauge: Gauge::default(),
        })
    }

    /// Finds out whether a mesh's face can go in place, in each direction.
    fn aim_gather(&self, face: &mut Face) -> Result<()> {
        let run = their_run(&face.control)?;
        let mut engine = self.communicator.local().engine();
        let is_mapped = |&channel: &_| mapped_data(&mut engine, channel).is_some();
        let are_mapped = face.channels.iter().all(is_mapped);
        face.their_ghosts = run.filter(|_| are_mapped);
        face.invites_gather = face.halo.run_start().is_some()
            && self.fields.iter().all(|field| !field.region.foreign)
            && face.is_mapped;
        Ok(())
    }

    /// Works out a face's direct puts, and which of its ways are worth timing. The neighbour has
    /// the same two layouts, and so finds the same.
    fn aim(&self, face: &mut Face, own: &Subdomain, theirs: &Subdomain) {
        let (there, back) = (face.direction, face.direction.opposite());
        let size = self
            .fields
            .iter()
            .map(|field| field.size)
            .min()
            .unwrap_or(0);
        let is_timed = |puts: &[Strip]| {
            (puts.first()).is_some_and(|strip| strip.len * size >= SHORTEST_TIMED_ROW)
        };
        face.puts = own.edge(there).strips_to(&theirs.halo(back));
        face.out.is_timed = is_timed(&face.puts);
        face.into.is_timed = is_timed(&theirs.edge(back).strips_to(&own.halo(there)));
    }
}

impl Drop for HaloBuilder {
    fn drop(&mut self) {
        if !self.has_failed {
            return;
        }
        // An end that closes at once fails the neighbour's build, as the ends that were open do.
        for &(direction, rank) in &self.ungreeted {
            if rank != self.communicator.rank() {
                drop(self.meeting().open_control(direction, rank, None));
            }
        }
        spread_failure(self.communicator.local());
    }
}

impl fmt::Debug for HaloBuilder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("HaloBuilder")
            .field("shape", &self.shape)
            .field("fields", &self.fields.len())
            .finish()
    }
}
