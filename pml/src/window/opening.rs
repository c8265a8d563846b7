//! Opening a window: pairing with every member, and agreeing on the route of its atomics.
#![allow(unsafe_code)]

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::rc::Rc;

use bytemuck::Pod;
use taglane_tag::Tag;

use super::atomics::is_float;
use super::memory::Window;
use super::state::{AtomicRoute, Member, Regions, Registration};
use crate::collective::Rounds;
use crate::engine::coll::Call;
use crate::engine::rma::{MemoryRegion, Offer, Purpose, WIDEST_LINE, lock_bytes};
use crate::remote::{Block, End, bytes_of};
use crate::{Communicator, Error, Result, Storage};

// What a member can do, as it tells the others.
const MAPS_ALL: u64 = 1;
const HAS_DEVICE: u64 = 2;

/// Where a rank's elements come from.
enum Part<T> {
    Allocated(usize),
    Registered(Storage<T>),
    Dynamic,
}

/// A rank's elements, the region that ends with its lock, and that region's block if it is another.
type Memory<T> = (Block<T>, MemoryRegion, Option<Block<u8>>);

impl Communicator {
    /// Makes a window of `len` zeroed elements on this rank. Every member must call this,
    /// [`register_window`](Self::register_window) or [`dynamic_window`](Self::dynamic_window), each
    /// with a length of its own.
    pub fn allocate_window<T: Pod>(&self, len: usize) -> Result<Window<T>> {
        open(self, Part::Allocated(len))
    }

    /// As [`allocate_window`](Self::allocate_window), on the caller's memory. Between ranks of one
    /// host that costs a system call for each access.
    pub fn register_window<T: Pod>(&self, storage: impl Into<Storage<T>>) -> Result<Window<T>> {
        open(self, Part::Registered(storage.into()))
    }

    /// As [`allocate_window`](Self::allocate_window), with no elements on this rank but those that
    /// it [attaches](Window::attach).
    pub fn dynamic_window<T: Pod>(&self) -> Result<Window<T>> {
        open(self, Part::Dynamic)
    }
}

fn make_memory<T: Pod>(communicator: &Communicator, part: Part<T>) -> Result<Memory<T>> {
    let (local, lock) = (communicator.local(), lock_bytes(communicator.size()));
    let members = communicator.members().iter();
    let bytes = match part {
        Part::Allocated(len) => bytes_of::<T>(len)?,
        Part::Dynamic => bytes_of::<T>(0)?,
        Part::Registered(storage) => {
            bytes_of::<T>(0)?;
            let lock = Block::allocate(local, members, lock)?;
            return Ok((Block::adopt(local, storage), lock.region, Some(lock)));
        }
    };
    // One allocation serves both, since each costs every member a mapping or a key.
    let mut block = Block::allocate(local, members, bytes.next_multiple_of(WIDEST_LINE) + lock)?;
    let words = block.region;
    block.region.len = bytes;
    Ok((block, words, None))
}

fn open<T: Pod>(parent: &Communicator, part: Part<T>) -> Result<Window<T>> {
    let is_dynamic = matches!(part, Part::Dynamic);
    let memory = make_memory(parent, part);
    let communicator = parent.duplicate_in(Call::OpenWindow)?;
    let (local, context) = (communicator.local(), communicator.context());
    local.with_coll(|coll| coll.name_window(context));
    // A device would need a loop of round trips for each float, and a trial for each attachment.
    let prefers_device = memory.is_ok() && !is_dynamic && !is_float::<T>();
    local.with_rma(|rma| rma.open_window(context, prefers_device));
    let registration = Registration(Rc::clone(local), context);
    // They outlive a failed call, so that the others hear its cause before they see them close.
    let mut members = Vec::new();
    let (block, lock, route) = communicator.collective(Call::OpenWindow, |rounds| {
        let (block, words, lock) = memory?;
        let offer = Offer {
            purpose: Purpose::Window,
            parameters: &[is_dynamic.into()],
            data: Some(block.region),
            words: Some(words),
        };
        for rank in 0..communicator.size() {
            members.push(Member {
                end: End::open(&communicator, rank, Tag::MAX, offer)?,
                bytes: 0,
                mapped: None,
                is_dynamic: false,
                needs_wide_flush: Cell::new(false),
                lock: Cell::new(None),
                is_started: Cell::new(false),
            });
        }
        // After this no member can fail by itself, so all that are alive send their offers.
        agree_on_elements::<T>(&communicator, rounds)?;
        let route = pair(&communicator, rounds, &mut members)?;
        Ok((block, lock, route))
    })?;
    let regions = Regions {
        own: BTreeMap::new(),
        next_address: 0,
        found: BTreeMap::new(),
        kept: 0,
    };
    Ok(Window {
        _registration: registration,
        is_mapped: !block.region.foreign && members.iter().all(|member| member.is_mapped()),
        members,
        regions: RefCell::new(regions),
        block,
        _lock: lock,
        route,
        epochs: Default::default(),
        bounce: RefCell::default(),
        reads_until_poll: Cell::new(0),
        communicator,
    })
}

impl Member {
    fn is_mapped(&self) -> bool {
        self.mapped.is_some() && !self.is_dynamic
    }
}

/// Waits for every member's offer, and gives the route that all of them can take.
fn pair(
    communicator: &Communicator,
    rounds: Rounds<'_>,
    members: &mut [Member],
) -> Result<AtomicRoute> {
    let (local, context) = (communicator.local(), communicator.context());
    let mut has_device = true;
    for member in &mut *members {
        let End { channel, peer, .. } = member.end;
        let end = rounds.wait(peer, |engine| engine.rma().remote_end(channel))?;
        (member.bytes, member.mapped) = (end.data.len, end.data.mapped());
        member.is_dynamic = end.parameters[0] != 0;
        has_device &= local.with_rma(|rma| rma.add_member(channel))?;
    }
    has_device = has_device && try_device(&members[communicator.rank() as usize].end)?;
    let maps_all = (members.iter()).all(|m| m.is_mapped() || m.bytes == 0 && !m.is_dynamic);
    let own = (u64::from(maps_all) * MAPS_ALL) | (u64::from(has_device) * HAS_DEVICE);
    // This also keeps anybody from leaving while an offer of its own is still queued.
    let all = (rounds.all_gather(&[own])?.into_iter()).fold(own, |all, theirs| all & theirs);
    if all & HAS_DEVICE != 0 {
        return Ok(AtomicRoute::Device);
    }
    local.with_rma(|rma| rma.forgo_device(context));
    Ok(match all & MAPS_ALL {
        0 => AtomicRoute::Messages,
        _ => AtomicRoute::Mapped,
    })
}

/// Whether the window's device does atomics on this rank's own memory.
fn try_device(own: &End) -> Result<bool> {
    // It is leaked if a panic unwinds, since the device may still write it then.
    let scratch = Box::into_raw(Box::new([0u64; 2]));
    // SAFETY: it is freed only when the accesses have retired.
    let last = (own.local).with_rma(|rma| unsafe { rma.try_device(own.channel, scratch.cast()) });
    let works = own.local.wait_for(None, |engine| {
        let mut rma = engine.rma();
        (rma.has_retired(own.peer, last.unwrap_or_default())).then(|| rma.end_trial(own.channel))
    })?;
    // SAFETY: it came from a box, and nothing uses it any more.
    drop(unsafe { Box::from_raw(scratch) });
    Ok(works)
}

/// Checks that the members' elements have one size. Bytes, as in C, go with any.
fn agree_on_elements<T>(communicator: &Communicator, rounds: Rounds<'_>) -> Result<()> {
    let sizes = rounds.all_gather(&[size_of::<T>() as u64])?;
    let mut typed = (communicator.members().iter().zip(sizes)).filter(|&(_, size)| size != 1);
    let first = typed.next().unwrap_or_default();
    let Some(other) = typed.find(|&(_, size)| size != first.1) else {
        return Ok(());
    };
    let what = format!(
        "the window's elements have {} bytes on rank {} and {} on rank {}",
        first.1, first.0, other.1, other.0
    );
    let rank = if size_of::<T>() as u64 == first.1 {
        other.0
    } else {
        first.0
    };
    Err(Error::Mismatch { rank, what })
}
