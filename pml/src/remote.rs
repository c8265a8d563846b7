//! What lanes, halo plans and windows are made of: memory that peers can reach, and the local ends
//! of RMA channels.
#![allow(unsafe_code)]

use std::ptr;
use std::rc::Rc;
use std::time::Duration;

use bytemuck::Pod;
use taglane_request::Id;
use taglane_tag::Tag;
use taglane_transports::Peer;

use crate::buffers::data::sealed::Memory;
use crate::engine::Engine;
use crate::engine::diag::report::Awaited;
use crate::engine::rma::{Access, AccessNumber, MemoryRegion, Offer, RemoteEnd};
use crate::worker::Local;
use crate::{Communicator, Error, Result, Storage};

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
    local: Rc<Local>,
    pub region: MemoryRegion,
    storage: Option<Storage<T>>,
}

impl<T: Pod> Block<T> {
    /// Allocates `bytes` that `peers` can reach.
    pub fn allocate(
        local: &Rc<Local>,
        peers: impl IntoIterator<Item = Peer>,
        bytes: usize,
    ) -> Result<Self> {
        let region = local.with_rma(|rma| rma.allocate_region(peers, bytes))?;
        Ok(Self {
            local: Rc::clone(local),
            region,
            storage: None,
        })
    }

    pub fn adopt(local: &Rc<Local>, storage: Storage<T>) -> Self {
        let Memory { base, extent, .. } = storage.describe();
        Self {
            local: Rc::clone(local),
            // SAFETY: the storage is kept here, and after that by the worker until the region ends.
            region: unsafe { local.engine().rma().adopt_region(base, extent) },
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
        self.local.engine().rma().is_region_shared(self.region)
    }

    /// Waits, for at most the `linger` setting, until nothing else can touch the caller's storage.
    pub fn reclaim(mut self) -> Result<Option<Storage<T>>> {
        if self.storage.is_some() {
            let region = self.region;
            linger(&self.local, |engine| {
                (!engine.rma().is_region_shared(region)).then_some(Ok(()))
            })?;
        }
        Ok(self.storage.take())
    }
}

impl<T: Pod> Drop for Block<T> {
    fn drop(&mut self) {
        let (region, storage) = (self.region, self.storage.take());
        self.local.tear_down(move |local| {
            let mut engine = local.engine();
            if let Some(storage) = storage {
                let cookie = local.adopt(Box::new(storage));
                engine.rma().notify_region_end(region, cookie);
            }
            engine.with_rma(|rma| rma.drop_region(region));
            local.finish_call(engine);
        });
    }
}

/// Waits for a step of closing, for at most the `linger` setting.
fn linger(local: &Local, mut check: impl FnMut(&mut Engine) -> Option<Result<()>>) -> Result<()> {
    let patience = local.engine().settings().linger;
    local.wait_for(Some(patience), |engine| {
        check(engine).or_else(|| engine.is_closing().then_some(Err(Error::Closed)))
    })?
}

/// Waits until the peers will learn of a failure with no further call on this rank, which may never
/// make one. A peer that makes no calls itself can prevent that, so the wait is short.
#[cold]
pub(crate) fn spread_failure(local: &Local) {
    let patience = Some(Duration::from_millis(500));
    let told = |engine: &mut Engine| (engine.is_closing() || engine.has_told_peers()).then_some(());
    let _ = local.wait_for(patience, told);
}

/// One end of a channel. Dropping it closes it, and the engine finishes that during later calls.
pub(crate) struct End {
    pub local: Rc<Local>,
    pub channel: Id,
    pub peer: Peer,
}

impl End {
    pub fn open(
        communicator: &Communicator,
        rank: u32,
        tag: Tag,
        offer: Offer<'_>,
    ) -> Result<Self> {
        let local = Rc::clone(communicator.local());
        let context = communicator.context();
        let channel = local.with_rma(|rma| rma.open_channel(context, rank, tag, offer))?;
        let peer = communicator.job_rank(rank);
        Ok(Self {
            local,
            channel,
            peer,
        })
    }

    /// Waits for the other end's offer.
    pub fn remote_end(&self, timeout: Option<Duration>) -> Result<RemoteEnd> {
        (self.local).wait_for(timeout, |engine| {
            engine.note_wait(Awaited::RemoteEnd(self.channel));
            engine.rma().remote_end(self.channel)
        })?
    }

    /// Starts a put or a signal. Gives `None` if it is done already.
    #[inline(always)]
    pub fn access(&self, access: &Access) -> Result<Option<AccessNumber>> {
        self.local.with_rma(|rma| rma.access(self.channel, access))
    }

    /// Gives up on the peer, which has broken the protocol of a front.
    #[cold]
    pub fn reject(&self, why: &str) -> Error {
        (self.local).with_rma(|rma| rma.reject_remote_end(self.channel, why))
    }

    /// Closes several at once, and waits until their puts have landed and their peers are told.
    pub fn close_all(local: &Local, ends: impl IntoIterator<Item = Self>) -> Result<()> {
        let ends: Vec<Self> = ends.into_iter().collect();
        for End { channel, .. } in &ends {
            local.with_rma(|rma| rma.flush_channel(*channel, None))?;
        }
        for End { channel, .. } in &ends {
            linger(local, |engine| engine.rma().delivery(*channel))?;
        }
        let closed = Vec::from_iter(ends.into_iter().map(|end| (end.channel, end.peer)));
        let parted =
            |(channel, peer)| linger(local, |engine| engine.rma().close_outcome(channel, peer));
        closed.into_iter().try_for_each(parted)
    }
}

impl Drop for End {
    fn drop(&mut self) {
        let channel = self.channel;
        self.local.tear_down(move |local| {
            let mut engine = local.engine();
            engine.close_channel(channel);
            local.finish_call(engine);
        });
    }
}

/// The job rank of a member, or an error.
pub(crate) fn peer_of(communicator: &Communicator, rank: u32) -> Result<Peer> {
    let size = communicator.size();
    (communicator.members().get(rank)).ok_or(Error::NoSuchRank { rank, size })
}
