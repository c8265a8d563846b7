//! The caller's own memory, lent to a lane, halo plan or window, and how it comes back.
#![allow(unsafe_code)]

use std::fmt;
use std::ptr::{self, NonNull};
use std::rc::Rc;

use bytemuck::Pod;
use taglane_request::Id;
use taglane_transports::Peer;

use crate::data::sealed::{self, Memory};
use crate::engine::Engine;
use crate::engine::diag::report::Awaited;
use crate::engine::rma::MemoryRegion;
use crate::worker::{Shared, Watcher};
use crate::{Error, Result};

/// Memory of the caller's own for a [`Lane`](crate::Lane), [`Field`](crate::Field) or
/// [`Window`](crate::Window): a `Vec`, a boxed slice, or a raw range. It is registered once, and
/// can also be the buffer of any request.
pub struct Storage<T> {
    elements: NonNull<[T]>,
    /// Whether `elements` is a box.
    owned: bool,
}

impl<T: Pod> Storage<T> {
    /// Memory that stays the caller's to free.
    ///
    /// # Safety
    /// `start` must be aligned, not null, and valid for reads and writes of `len` elements. It
    /// must stay so until the library gives this value back, or else until the worker and all
    /// that was made from it are dropped. Until then the caller may touch it only when and as the
    /// library's safe methods could.
    pub unsafe fn from_raw_parts(start: *mut T, len: usize) -> Self {
        crate::foreign::Foreign::expect();
        // SAFETY: it is not null, by the caller's contract.
        let start = unsafe { NonNull::new_unchecked(start) };
        Self {
            elements: NonNull::slice_from_raw_parts(start, len),
            owned: false,
        }
    }

    /// Its elements: in the memory that it was made from, or a copy if that was raw.
    pub fn into_vec(mut self) -> Vec<T> {
        // SAFETY: an owned pointer came from a box, which is not dropped twice. A raw one is valid
        // by its contract. Whoever holds the value has the only access to it.
        unsafe {
            match std::mem::take(&mut self.owned) {
                true => Box::from_raw(self.elements.as_ptr()).into_vec(),
                false => self.elements.as_ref().to_vec(),
            }
        }
    }

    pub(crate) fn len(&self) -> usize {
        self.elements.len()
    }

    fn describe(&self) -> Memory {
        Memory::plain(self.elements.as_ptr().cast::<T>(), self.len())
    }
}

impl<T: Pod> From<Box<[T]>> for Storage<T> {
    fn from(elements: Box<[T]>) -> Self {
        Self {
            elements: NonNull::from(Box::leak(elements)),
            owned: true,
        }
    }
}

impl<T: Pod> From<Vec<T>> for Storage<T> {
    fn from(elements: Vec<T>) -> Self {
        elements.into_boxed_slice().into()
    }
}

impl<T> Drop for Storage<T> {
    fn drop(&mut self) {
        if self.owned {
            // SAFETY: the pointer came from a box.
            drop(unsafe { Box::from_raw(self.elements.as_ptr()) });
        }
    }
}

impl<T> fmt::Debug for Storage<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let len = self.elements.len();
        f.debug_struct("Storage").field("len", &len).finish()
    }
}

impl<T: Pod> sealed::SendData for Storage<T> {
    fn memory(&self) -> Memory {
        self.describe()
    }
}

impl<T: Pod> sealed::RecvData for Storage<T> {
    fn memory_mut(&mut self) -> Memory {
        self.describe()
    }
}

impl<T: 'static> sealed::OwnedData for Storage<T> {}

/// The bytes of `len` elements, if a slot, field or window can hold them.
pub(crate) fn bytes_of<T>(len: usize) -> Result<usize> {
    if size_of::<T>() == 0 || align_of::<T>() > 64 {
        let why = "elements must have a size, and an alignment of at most 64";
        return Err(Error::Invalid(why.into()));
    }
    let bytes = len.checked_mul(size_of::<T>());
    let bytes = bytes.filter(|&bytes| bytes <= isize::MAX as usize);
    bytes.ok_or_else(|| Error::Invalid(format!("{len} elements are more than any memory holds")))
}

/// A region, and the storage behind it if that is the caller's. When it is dropped the engine
/// keeps both until no peer can touch them.
pub(crate) struct Block<T: Pod> {
    shared: Rc<Shared>,
    pub region: MemoryRegion,
    storage: Option<Storage<T>>,
}

impl<T: Pod> Block<T> {
    /// Allocates `bytes` that `peers` can reach.
    pub fn allocate(
        shared: &Rc<Shared>,
        peers: impl IntoIterator<Item = Peer>,
        bytes: usize,
    ) -> Result<Self> {
        let region = shared
            .engine()
            .with_rma(|rma| rma.allocate_region(peers, bytes))?;
        Ok(Self {
            shared: Rc::clone(shared),
            region,
            storage: None,
        })
    }

    pub fn adopt(shared: &Rc<Shared>, storage: Storage<T>) -> Self {
        let Memory { base, extent, .. } = storage.describe();
        Self {
            shared: Rc::clone(shared),
            // SAFETY: the storage is kept here, and after that by the worker until the region ends.
            region: unsafe { shared.engine().rma().adopt_region(base, extent) },
            storage: Some(storage),
        }
    }

    /// The `len` elements at byte `offset`. Panics if they are not inside the region.
    #[inline(always)]
    pub fn elements(&self, offset: usize, len: usize) -> *mut [T] {
        assert!(offset <= self.region.len && len <= (self.region.len - offset) / size_of::<T>());
        ptr::slice_from_raw_parts_mut(self.region.base.wrapping_add(offset).cast(), len)
    }

    /// Whether a peer or a device may still touch it.
    pub fn is_shared(&self) -> bool {
        self.shared.engine().rma().is_region_shared(self.region)
    }

    /// Waits, for at most the `linger` setting, until nothing else can touch the caller's storage.
    pub fn reclaim(mut self) -> Result<Option<Storage<T>>> {
        if self.storage.is_some() {
            let region = self.region;
            linger(&self.shared, |engine| {
                (!engine.rma().is_region_shared(region)).then_some(Ok(()))
            })?;
        }
        Ok(self.storage.take())
    }
}

impl<T: Pod> Drop for Block<T> {
    fn drop(&mut self) {
        let mut engine = self.shared.engine();
        if let Some(storage) = self.storage.take() {
            let orphan = Watcher::Orphan(Box::new(storage));
            let cookie = self.shared.watchers.borrow_mut().insert(orphan);
            engine.rma().notify_region_end(self.region, cookie as u64);
        }
        engine.with_rma(|rma| rma.drop_region(self.region));
        self.shared.finish_call(engine);
    }
}

/// Waits for a step of closing, for at most the `linger` setting.
fn linger(shared: &Shared, mut check: impl FnMut(&mut Engine) -> Option<Result<()>>) -> Result<()> {
    let patience = shared.engine().settings().linger;
    shared.wait_for(Some(patience), |engine| {
        check(engine).or_else(|| engine.is_closing().then_some(Err(Error::Closed)))
    })?
}

/// Waits until the peers will learn of a failure with no further call on this rank, which may never
/// make one. A peer that makes no calls itself can prevent that, so the wait is short.
#[cold]
pub(crate) fn spread_failure(shared: &Shared) {
    let patience = Some(std::time::Duration::from_millis(500));
    let told = |engine: &mut Engine| (engine.is_closing() || engine.has_told_peers()).then_some(());
    let _ = shared.wait_for(patience, told);
}

/// One end of a channel. Dropping it closes it, and the engine finishes that during later calls.
pub(crate) struct End {
    pub shared: Rc<Shared>,
    pub channel: Id,
    pub peer: Peer,
}

impl End {
    pub fn open(
        communicator: &crate::Communicator,
        rank: u32,
        tag: taglane_tag::Tag,
        offer: crate::engine::rma::Offer<'_>,
    ) -> Result<Self> {
        let shared = Rc::clone(communicator.shared());
        let context = communicator.context();
        let channel = shared
            .engine()
            .with_rma(|rma| rma.open_channel(context, rank, tag, offer))?;
        let peer = communicator.job_rank(rank);
        Ok(Self {
            shared,
            channel,
            peer,
        })
    }

    /// Waits for the other end's offer.
    pub fn remote_end(
        &self,
        timeout: Option<std::time::Duration>,
    ) -> Result<crate::engine::rma::RemoteEnd> {
        (self.shared).wait_for(timeout, |engine| {
            engine.note_wait(Awaited::RemoteEnd(self.channel));
            engine.rma().remote_end(self.channel)
        })?
    }

    /// Closes several at once, and waits until their puts have landed and their peers are told.
    pub fn close_all(shared: &Shared, ends: impl IntoIterator<Item = Self>) -> Result<()> {
        let ends: Vec<Self> = ends.into_iter().collect();
        (ends.iter()).try_for_each(|end| {
            shared
                .engine()
                .with_rma(|rma| rma.flush_channel(end.channel, None))
                .map(drop)
        })?;
        (ends.iter())
            .try_for_each(|end| linger(shared, |engine| engine.rma().delivery(end.channel)))?;
        let closed: Vec<_> = ends
            .into_iter()
            .map(|end| (end.channel, end.peer))
            .collect();
        let parted =
            |(channel, peer)| linger(shared, |engine| engine.rma().close_outcome(channel, peer));
        closed.into_iter().try_for_each(parted)
    }
}

impl Drop for End {
    fn drop(&mut self) {
        let mut engine = self.shared.engine();
        engine.close_channel(self.channel);
        self.shared.finish_call(engine);
    }
}

/// The job rank of a member, or an error.
pub(crate) fn peer_of(communicator: &crate::Communicator, rank: u32) -> Result<Peer> {
    let size = communicator.size();
    (communicator.members().get(rank)).ok_or(Error::NoSuchRank { rank, size })
}
