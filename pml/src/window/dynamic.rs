//! Attaching memory to a window, detaching it, and finding what other members have attached.

use bytemuck::Pod;
use taglane_request::Id;
use taglane_tag::Tag;

use super::memory::Window;
use crate::engine::diag::report::Awaited;
use crate::engine::requests::Extent;
use crate::engine::rma::{Offer, Purpose};
use crate::remote::{Block, End};
use crate::{Error, Failure, Result, Storage};

/// Offsets are multiples of this many elements, and at least as many lie unused before each region.
/// So an access that runs a little past one region finds no other.
const GAP: usize = 4096;

#[cold]
fn unattached<T>(rank: u32, address: usize, len: usize) -> Error {
    let (offset, count) = (address / size_of::<T>(), len / size_of::<T>());
    Error::Invalid(format!(
        "{count} elements at {offset} are outside the regions that rank {rank} has attached"
    ))
}

impl<T: Pod> Window<T> {
    /// Adds memory to this rank's part of a [dynamic](crate::Communicator::dynamic_window) window,
    /// and gives the offset of its first element, which the others must be told. It waits for
    /// nobody, and no offset is ever used twice.
    ///
    /// ```
    /// # let worker = taglane::Worker::from_env()?;
    /// let window = worker.world().dynamic_window::<u32>()?;
    /// let offset = window.attach(vec![0; 3])?;
    /// window.put(&[7], taglane::Target::new(0, offset + 1))?;
    /// window.flush(0)?;
    /// assert_eq!(window.detach(offset)?.into_vec(), [0, 7, 0]);
    /// # Ok::<(), taglane::Error>(())
    /// ```
    pub fn attach(&self, storage: impl Into<Storage<T>>) -> Result<usize, Failure<Storage<T>>> {
        let (storage, local) = (storage.into(), self.communicator.local());
        let mut regions = self.regions.borrow_mut();
        let gap = GAP.saturating_mul(size_of::<T>());
        let start = regions.next_address.next_multiple_of(gap) + gap;
        let end = start + storage.len() * size_of::<T>();
        let refusal = if !self.own().is_dynamic {
            Error::Invalid("only a dynamic window takes attachments".into())
        } else if end >= Extent::LIMIT {
            Error::Exhausted("the window has used all its offsets".into())
        } else if local.engine().is_closing() {
            Error::Closed
        } else {
            let (block, context) = (Block::adopt(local, storage), self.communicator.context());
            local.with_rma(|rma| rma.attach_region(context, start, block.region));
            regions.own.insert(start, block);
            regions.next_address = end;
            return Ok(start / size_of::<T>());
        };
        Err(Failure::new(refusal, storage))
    }

    /// Takes back the memory that was attached at `offset`. It waits until each rank that has ever
    /// accessed it has made a call into the library, and has ended its accesses. Later ones fail.
    pub fn detach(&self, offset: usize) -> Result<Storage<T>> {
        let (local, start) = (
            self.communicator.local(),
            offset.saturating_mul(size_of::<T>()),
        );
        let Some(block) = self.regions.borrow_mut().own.remove(&start) else {
            let why = format!("this rank has attached no region at offset {offset}");
            return Err(Error::Invalid(why));
        };
        let mut channels =
            local.with_rma(|rma| rma.detach_region(self.communicator.context(), start));
        local.wait_for(None, |engine| {
            while let Some(&channel) = channels.last() {
                if engine.is_closing() {
                    return Some(Err(Error::Closed));
                } else if engine.rma().is_closing(channel) {
                    engine.note_wait(Awaited::Detachment(channel));
                    return engine.rma().check_closing(channel).err().map(Err);
                }
                channels.pop();
            }
            Some(Ok(()))
        })??;
        Ok(block.reclaim()?.expect("attached memory is the caller's"))
    }

    /// Where `len` bytes at an address of this rank's are.
    pub(super) fn locate_attached(&self, address: usize, len: usize) -> Result<*mut T> {
        let regions = self.regions.borrow();
        match regions.own.range(..=address).next_back() {
            Some((start, block)) if (address - start).saturating_add(len) <= block.region.len => {
                Ok(block.region.base.wrapping_add(address - start).cast())
            }
            _ => Err(unattached::<T>(self.communicator.rank(), address, len)),
        }
    }

    /// The channel to the region of a member that has `len` bytes at an address, and their offset
    /// in it. The first access to a region asks its owner.
    #[inline(never)]
    pub(super) fn find_region(&self, rank: u32, address: usize, len: usize) -> Result<(Id, usize)> {
        let (member, local) = (self.member(rank)?, self.communicator.local());
        let check = |end: &End| local.engine().rma().check_channel(end.channel);
        check(&member.end)?;
        if len == 0 && address < Extent::LIMIT {
            return Ok((member.end.channel, 0));
        }
        let regions = &mut *self.regions.borrow_mut();
        let known = regions.found.range((rank, 0)..=(rank, address)).next_back();
        let known =
            known.filter(|((_, start), (size, end))| address - start < *size && check(end).is_ok());
        let (start, size, channel) = match known {
            Some((&(_, start), (size, end))) => (start, *size, end.channel),
            None => {
                if regions.found.len() >= 2 * regions.kept {
                    regions.found.retain(|_, (_, end)| check(end).is_ok());
                    regions.kept = regions.found.len();
                }
                let Some((start, size, end)) = self.look_up(rank, address)? else {
                    return check(&member.end).and(Err(unattached::<T>(rank, address, len)));
                };
                let channel = end.channel;
                regions.found.insert((rank, start), (size, end));
                (start, size, channel)
            }
        };
        if (address - start).saturating_add(len) > size {
            return Err(unattached::<T>(rank, address, len));
        }
        member.needs_wide_flush.set(true);
        Ok((channel, address - start))
    }

    /// Asks a member for the address and the length of the region at an address, and a channel to it.
    fn look_up(&self, rank: u32, address: usize) -> Result<Option<(usize, usize, End)>> {
        let offer = Offer {
            purpose: Purpose::Lookup,
            parameters: &[address as u64, self.communicator.rank().into()],
            data: None,
            words: None,
        };
        let end = End::open(&self.communicator, rank, Tag::MAX, offer)?;
        let member = self.member(rank)?.end.channel;
        end.local.engine().rma().set_member(end.channel, member);
        match end.remote_end(None) {
            Ok(region) if region.parameters[0] <= address as u64 => {
                Ok(Some((region.parameters[0] as usize, region.data.len, end)))
            }
            Ok(_) => Err(end.reject("it showed a region that was not asked for")),
            Err(Error::Invalid(_)) => Ok(None),
            Err(error) => Err(error),
        }
    }

    /// Detaches every region, and gives the channels to other members' regions.
    pub(super) fn detach_all(&self) -> Result<Vec<End>> {
        let own = Vec::from_iter(self.regions.borrow().own.keys().copied());
        for start in own {
            self.detach(start / size_of::<T>())?;
        }
        let found = std::mem::take(&mut self.regions.borrow_mut().found);
        Ok(found.into_values().map(|(_, end)| end).collect())
    }
}
