//! Puts and gets, and the ways in which any access starts and completes.
#![allow(unsafe_code)]

use std::sync::Arc;

use bytemuck::Pod;
use taglane_request::{Buffer, Id, Runs, Space};
use taglane_tag::{Context, Tag};
use taglane_transports::Peer;

use super::memory::Window;
use super::target::{ElementsOf, Target, TargetOf};
use crate::engine::Engine;
use crate::engine::requests::Extent;
use crate::engine::rma::{Access, AccessNumber, Form, Notification, order};
use crate::messages::Borrowed;
use crate::remote::Block;
use crate::{Error, Failure, OwnedData, RecvData, Request, Result, SendData};

/// A put this short is copied so that it can return at once. Copying it costs less than the
/// registration that it saves.
const BOUNCE_BYTES: usize = 1024;
const BOUNCE_SLOTS: usize = 64;

/// An access that has been checked, and for which there is room.
#[derive(Clone, Copy)]
pub(super) struct Prepared<'a> {
    pub target: Target,
    pub channel: Id,
    pub peer: Peer,
    /// It is over when it has been started. Only a notification may be left in a queue.
    pub is_instant: bool,
    pub access: Access,
    pub form: Form<'a>,
}

impl Prepared<'_> {
    #[inline(always)]
    pub fn start(&self, engine: &mut Engine) -> Result<Option<AccessNumber>> {
        engine.access_window(self.channel, &self.access, self.form)
    }

    /// Starts it, and gives a request unless it has ended.
    #[inline(always)]
    pub fn start_request(&self, engine: &mut Engine) -> Result<Option<Id>> {
        let request = engine.rma().create_request(self.peer)?;
        let started = self.start(engine);
        let number = *started.as_ref().unwrap_or(&None);
        engine.with_rma(|rma| rma.attach(self.channel, number, request));
        if number.is_none() {
            engine.free(request);
        }
        // The request of a put promises what a flush does.
        if self.access.remote {
            order::flush();
        }
        Ok(started?.map(|_| request))
    }

    #[inline(always)]
    pub fn into_get(mut self) -> Self {
        self.access.is_get = true;
        self
    }

    /// Whether it is a put that had better be copied than registered.
    #[inline(always)]
    pub fn is_bounced(&self) -> bool {
        !self.is_instant && self.access.buffer.len() <= BOUNCE_BYTES
    }
}

#[cold]
fn outside_epoch(rank: u32) -> Error {
    Error::Invalid(format!(
        "an access to rank {rank} of the window is outside any epoch: from a `lock` or `start` \
         until the next `fence`, each target needs one of the two"
    ))
}

#[cold]
fn unequal_layouts(len: usize, runs: &Runs) -> Error {
    let theirs = runs.len();
    Error::Invalid(format!(
        "the buffer has {len} bytes and the target's layout {theirs}"
    ))
}

/// Checks that a buffer suits its place in a window of `T`, and describes the put of it.
#[inline(always)]
pub(super) fn describe<T, D: ElementsOf<T> + ?Sized>(
    buffer: Buffer,
    (target, runs): (Target, Option<&Arc<Runs>>),
    context: Context,
) -> Result<Access> {
    let len = buffer.len();
    if !D::IS_TYPED && !len.is_multiple_of(size_of::<T>()) {
        let size = size_of::<T>();
        return Err(Error::Invalid(format!(
            "{len} bytes are no whole number of the window's {size}-byte elements"
        )));
    } else if let Some(runs) = runs.filter(|runs| runs.len() != len) {
        return Err(unequal_layouts(len, runs));
    }
    let offset = target.offset.saturating_mul(size_of::<T>());
    let notification = match target.tag {
        Some(tag) => Some(Notification {
            context,
            rank: target.rank,
            tag: Tag::new(tag).or_else(|error| match target.is_runtime {
                true => Tag::runtime(tag),
                false => Err(error),
            })?,
            extent: Extent::new(offset, len),
        }),
        None => None,
    };
    Ok(Access {
        notification,
        ..Access::put(buffer, None, offset)
    })
}

impl<T: Pod> Window<T> {
    /// Checks a put, and waits until there is room for it.
    #[inline(always)]
    pub(super) fn prepare<'a, D: ElementsOf<T> + ?Sized>(
        &self,
        buffer: Buffer,
        _: &D,
        place: &'a impl TargetOf<T>,
    ) -> Result<Prepared<'a>> {
        let ((target, runs), len) = (place.parts(), buffer.len());
        let member = self.member(target.rank)?;
        let access = describe::<T, D>(buffer, (target, runs), self.communicator.context())?;
        if !self.epochs.admit(member) && !target.is_runtime {
            return Err(outside_epoch(target.rank));
        }
        let offset = access.offset;
        let (local, peer) = (self.communicator.local(), member.end.peer);
        // Credits bound the long payloads of active messages, and a reply may not wait.
        if local.engine().rma().is_congested(peer, target.immediate) && !target.is_runtime {
            self.make_room(target, |engine| {
                !engine.rma().is_congested(peer, target.immediate)
            })?;
        }
        let (channel, offset) = match member.is_dynamic {
            true => self.find_region(target.rank, offset, runs.map_or(len, |r| r.extent()))?,
            false => (member.end.channel, offset),
        };
        Ok(Prepared {
            target,
            channel,
            peer,
            is_instant: member.mapped.is_some() && !member.is_dynamic,
            access: Access { offset, ..access },
            form: runs.map_or(Form::Plain, Form::Runs),
        })
    }

    #[cold]
    fn make_room(
        &self,
        target: Target,
        mut has_room: impl FnMut(&mut Engine) -> bool,
    ) -> Result<()> {
        let local = self.communicator.local();
        match target.immediate {
            // One round of progress lets a loop of immediate calls get through by itself.
            true => local.poll(has_room).then_some(()).ok_or(Error::Busy),
            false => local.wait_for(None, |engine| has_room(engine).then_some(())),
        }
    }

    /// Starts an access, and gives a request unless it has ended.
    #[inline(never)]
    pub(super) fn start_request(&self, prepared: Prepared<'_>) -> Result<Option<Id>> {
        prepared.start_request(&mut self.communicator.local().engine())
    }

    /// Does an access on borrowed memory, and returns when that is free again.
    #[inline(always)]
    pub(super) fn run(&self, prepared: Prepared<'_>) -> Result<()> {
        let local = self.communicator.local();
        if prepared.is_instant {
            return prepared.start(&mut local.engine()).map(drop);
        }
        match self.start_request(prepared)? {
            Some(id) => Borrowed(local, id).wait().map(drop),
            None => Ok(()),
        }
    }

    /// Puts `data`, and returns when it may be reused. It is visible at the target after a
    /// [`flush`](Self::flush), or when its notification arrives. Until then both may need further
    /// calls into the library on this rank.
    #[inline]
    pub fn put(
        &self,
        data: &(impl SendData + ElementsOf<T> + ?Sized),
        to: impl TargetOf<T>,
    ) -> Result<()> {
        // SAFETY: `data` is borrowed until it has been copied, or its access has ended.
        let put = self.prepare(unsafe { data.memory().buffer() }?, data, &to)?;
        match put.is_bounced() {
            true => self.put_copy(put),
            false => self.run(put),
        }
    }

    /// Whether [`put_copy`](Self::put_copy) would not have to wait.
    pub(super) fn has_free_slot(&self) -> bool {
        let bounce = self.bounce.borrow();
        let (reader, put) = bounce.puts.get(bounce.next).copied().unwrap_or_default();
        (self.communicator.local().engine().rma()).has_retired(reader, put)
    }

    #[inline(never)]
    pub(super) fn put_copy(&self, mut put: Prepared<'_>) -> Result<()> {
        let local = self.communicator.local();
        let mut bounce = self.bounce.borrow_mut();
        let region = match &bounce.block {
            Some(block) => block.region,
            None => {
                let block = Block::allocate(local, [put.peer], BOUNCE_SLOTS * BOUNCE_BYTES)?;
                bounce.puts = vec![(put.peer, AccessNumber::default()); BOUNCE_SLOTS];
                bounce.block.insert(block).region
            }
        };
        let (slot, len) = (bounce.next, put.access.buffer.len());
        let (reader, last) = bounce.puts[slot];
        if !local.engine().rma().has_retired(reader, last) {
            self.make_room(put.target, |engine| engine.rma().has_retired(reader, last))?;
        }
        // SAFETY: the slot is inside the region and holds `len` bytes. Its last put has retired, and
        // it is not written again until this one has.
        put.access.buffer = unsafe {
            let start = region.base.add(slot * BOUNCE_BYTES);
            put.access.buffer.read(0, Space::new(start, len));
            Buffer::contiguous(start, len)
        };
        put.access.region = Some(region);
        let number = put.start(&mut local.engine())?;
        bounce.puts[slot] = (put.peer, number.unwrap_or_default());
        bounce.next = (slot + 1) % BOUNCE_SLOTS;
        Ok(())
    }

    /// Starts a put whose request keeps `data` until it is visible at the target. For one request
    /// that covers many, see [`group`](Self::group).
    pub fn iput<B: SendData + OwnedData + ElementsOf<T>>(
        &self,
        data: B,
        to: impl TargetOf<T>,
    ) -> Result<Request<B>, Failure<B>> {
        Request::new(&self.communicator, data, |data| {
            // SAFETY: the request owns the data, and gives nobody access while it is active.
            let mut put = self.prepare(unsafe { data.memory().buffer() }?, data, &to)?;
            put.access.remote = true;
            self.start_request(put)
        })
    }

    /// Starts a put with two requests. The first gives `data` back as soon as it may be reused,
    /// and the second completes when it is visible at the target.
    pub fn iput_split<B: SendData + OwnedData + ElementsOf<T>>(
        &self,
        data: B,
        to: impl TargetOf<T>,
    ) -> Result<(Request<B>, Request<()>), Failure<B>> {
        let mut remote = Err(Error::Stale);
        let local = Request::new(&self.communicator, data, |data| {
            // SAFETY: the request owns the data, and gives nobody access while it is active.
            let mut put = self.prepare(unsafe { data.memory().buffer() }?, data, &to)?;
            let (member, notification) = (
                self.member(put.target.rank)?,
                put.access.notification.take(),
            );
            let request = self.start_request(put)?;
            remote = self.flush_request(member, notification);
            Ok(request)
        })?;
        match remote {
            Ok(remote) => Ok((local, remote)),
            Err(error) => {
                let buffer = local.finish()?.0;
                Err(Failure::new(error, buffer))
            }
        }
    }

    /// Fills `buffer` from the target's elements.
    #[inline]
    pub fn get(
        &self,
        buffer: &mut (impl RecvData + ElementsOf<T> + ?Sized),
        from: impl TargetOf<T>,
    ) -> Result<()> {
        // SAFETY: `buffer` is borrowed until its access has ended.
        let get = self.prepare(unsafe { buffer.memory_mut().buffer() }?, buffer, &from)?;
        if get.target.rank == self.communicator.rank() {
            self.count_read();
        }
        self.run(get.into_get())
    }

    /// Starts a get, whose request keeps `buffer` until it is full.
    pub fn iget<B: RecvData + OwnedData + ElementsOf<T>>(
        &self,
        buffer: B,
        from: impl TargetOf<T>,
    ) -> Result<Request<B>, Failure<B>> {
        Request::new(&self.communicator, buffer, |buffer| {
            // SAFETY: the request owns the buffer, and gives nobody access while it is active.
            let get = self.prepare(unsafe { buffer.memory_mut().buffer() }?, buffer, &from)?;
            self.start_request(get.into_get())
        })
    }
}
