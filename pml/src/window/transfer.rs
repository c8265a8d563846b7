//! Puts and gets, and the ways in which they complete.
#![allow(unsafe_code)]

use bytemuck::Pod;
use taglane_request::{Buffer, Id, Space};
use taglane_tag::Tag;

use super::memory::{Member, Window};
use crate::engine::Engine;
use crate::engine::requests::Extent;
use crate::engine::rma::{Access, AccessNumber, Notification, order};
use crate::messages::Borrowed;
use crate::remote::Block;
use crate::{Error, Failure, OwnedData, RecvData, Request, Result, SendData};

/// A put this short is copied so that it can return at once. Copying it costs less than the
/// registration that it saves.
const BOUNCE_BYTES: usize = 1024;
const BOUNCE_SLOTS: usize = 64;

/// Memory whose elements are of type `T`, which a [`Window<T>`] can put or get.
///
/// A [`Gather`](crate::Gather) or [`Scatter`](crate::Scatter) has no element type. It goes with any
/// window, and must hold a whole number of its elements.
#[diagnostic::on_unimplemented(
    message = "`{Self}` does not hold the window's elements, which are `{T}`",
    note = "to move the same bytes as another type, use `bytemuck::cast_slice`"
)]
pub trait ElementsOf<T> {
    #[doc(hidden)]
    const IS_TYPED: bool = true;
}

impl<T> ElementsOf<T> for [T] {}
impl<T, const N: usize> ElementsOf<T> for [T; N] {}
impl<T> ElementsOf<T> for Vec<T> {}
impl<T> ElementsOf<T> for Box<[T]> {}
impl<T> ElementsOf<T> for std::rc::Rc<[T]> {}
impl<T> ElementsOf<T> for std::sync::Arc<[T]> {}
impl<T> ElementsOf<T> for crate::Storage<T> {}
impl<T, D: ElementsOf<T>> ElementsOf<T> for crate::View<D> {}
impl ElementsOf<u8> for str {}
impl ElementsOf<u8> for String {}
impl ElementsOf<u8> for crate::buffers::foreign::Foreign {}

impl<T, D: ElementsOf<T> + ?Sized> ElementsOf<T> for &D {
    const IS_TYPED: bool = D::IS_TYPED;
}

impl<T, D: ElementsOf<T> + ?Sized> ElementsOf<T> for &mut D {
    const IS_TYPED: bool = D::IS_TYPED;
}

impl<T> ElementsOf<T> for crate::Gather<'_> {
    const IS_TYPED: bool = false;
}

impl<T> ElementsOf<T> for crate::Scatter<'_> {
    const IS_TYPED: bool = false;
}

/// Where a put or get goes in a [`Window`], and how.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[must_use]
pub struct Target {
    rank: u32,
    offset: usize,
    tag: Option<i32>,
    immediate: bool,
}

impl Target {
    /// The elements of `rank` from `offset` on.
    #[inline]
    pub fn new(rank: u32, offset: usize) -> Self {
        Self {
            rank,
            offset,
            tag: None,
            immediate: false,
        }
    }

    /// Sends the target a [notification](Window::notification) once a put is visible there, or a
    /// get has read its elements. Those from one rank arrive in the order of their accesses.
    #[inline]
    pub fn notify(self, tag: i32) -> Self {
        let tag = Some(tag);
        Self { tag, ..self }
    }

    /// Fails with [`Error::Busy`], having done nothing, where it would have to wait for resources.
    #[inline]
    pub fn immediate(self) -> Self {
        Self {
            immediate: true,
            ..self
        }
    }
}

impl<T: Pod> Window<T> {
    /// Checks an access, and waits until there is room for it.
    #[inline(always)]
    fn prepare<D: ElementsOf<T> + ?Sized>(
        &self,
        buffer: Buffer,
        _: &D,
        target: Target,
    ) -> Result<(&Member, Access)> {
        let member = self.member(target.rank)?;
        if !D::IS_TYPED && !buffer.len().is_multiple_of(size_of::<T>()) {
            let (len, size) = (buffer.len(), size_of::<T>());
            return Err(Error::Invalid(format!(
                "{len} bytes are no whole number of the window's {size}-byte elements"
            )));
        }
        let offset = target.offset.saturating_mul(size_of::<T>());
        let notification = match target.tag {
            Some(tag) => Some(Notification {
                context: self.communicator.context(),
                rank: target.rank,
                tag: Tag::new(tag)?,
                extent: Extent::new(offset, buffer.len()),
            }),
            None => None,
        };
        let (local, peer) = (self.communicator.local(), member.end.peer);
        if local.engine().rma().is_congested(peer, target.immediate) {
            self.make_room(target, |engine| {
                !engine.rma().is_congested(peer, target.immediate)
            })?;
        }
        let access = Access::put(buffer, None, offset);
        Ok((
            member,
            Access {
                notification,
                ..access
            },
        ))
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
    fn start(&self, member: &Member, access: &Access) -> Result<Option<Id>> {
        let mut engine = self.communicator.local().engine();
        let request = engine.rma().create_request(member.end.peer)?;
        let started = engine.access_window(member.end.channel, access);
        engine.with_rma(|rma| {
            rma.attach(
                member.end.channel,
                *started.as_ref().unwrap_or(&None),
                request,
            )
        });
        if !matches!(started, Ok(Some(_))) {
            engine.free(request);
        }
        // The request of a put promises what a flush does.
        if access.remote {
            order::flush();
        }
        Ok(started?.map(|_| request))
    }

    /// Does an access on borrowed memory, and returns when that is free again.
    #[inline(always)]
    fn run(&self, member: &Member, access: &Access) -> Result<()> {
        let local = self.communicator.local();
        if member.is_mapped {
            // The copy is over when this returns. Only a notification may be left in a queue.
            return local
                .engine()
                .access_window(member.end.channel, access)
                .map(drop);
        }
        match self.start(member, access)? {
            Some(id) => Borrowed(local, id).wait().map(drop),
            None => Ok(()),
        }
    }

    /// Puts `data`, and returns when it may be reused. It is visible at the target after a
    /// [`flush`](Self::flush), or when its notification arrives. Until then both may need further
    /// calls into the library on this rank.
    #[inline]
    pub fn put(&self, data: &(impl SendData + ElementsOf<T> + ?Sized), to: Target) -> Result<()> {
        // SAFETY: `data` is borrowed until it has been copied, or its access has ended.
        let (member, access) = self.prepare(unsafe { data.memory().buffer() }?, data, to)?;
        match member.is_mapped || access.buffer.len() > BOUNCE_BYTES {
            true => self.run(member, &access),
            false => self.put_copy(member, &access, to),
        }
    }

    #[inline(never)]
    fn put_copy(&self, member: &Member, access: &Access, to: Target) -> Result<()> {
        let (local, peer) = (self.communicator.local(), member.end.peer);
        let mut bounce = self.bounce.borrow_mut();
        let region = match &bounce.block {
            Some(block) => block.region,
            None => {
                let block = Block::allocate(local, [peer], BOUNCE_SLOTS * BOUNCE_BYTES)?;
                bounce.puts = vec![(peer, AccessNumber::default()); BOUNCE_SLOTS];
                bounce.block.insert(block).region
            }
        };
        let (slot, len) = (bounce.next, access.buffer.len());
        let (reader, put) = bounce.puts[slot];
        if !local.engine().rma().has_retired(reader, put) {
            self.make_room(to, |engine| engine.rma().has_retired(reader, put))?;
        }
        // SAFETY: the slot is inside the region and holds `len` bytes. Its last put has retired, and
        // it is not written again until this one has.
        let buffer = unsafe {
            let start = region.base.add(slot * BOUNCE_BYTES);
            access.buffer.read(0, Space::new(start, len));
            Buffer::contiguous(start, len)
        };
        let copy = Access {
            buffer,
            region: Some(region),
            ..*access
        };
        let number = local.engine().access_window(member.end.channel, &copy)?;
        bounce.puts[slot] = (peer, number.unwrap_or_default());
        bounce.next = (slot + 1) % BOUNCE_SLOTS;
        Ok(())
    }

    /// Starts a put whose request keeps `data` until it is visible at the target. To complete a
    /// group by one flush, [detach](Request::detach) their requests.
    pub fn iput<B: SendData + OwnedData + ElementsOf<T>>(
        &self,
        data: B,
        to: Target,
    ) -> Result<Request<B>, Failure<B>> {
        Request::new(&self.communicator, data, |data| {
            // SAFETY: the request owns the data, and gives nobody access while it is active.
            let (member, access) = self.prepare(unsafe { data.memory().buffer() }?, data, to)?;
            let remote = true;
            self.start(member, &Access { remote, ..access })
        })
    }

    /// Starts a put with two requests. The first gives `data` back as soon as it may be reused,
    /// and the second completes when it is visible at the target.
    pub fn iput_split<B: SendData + OwnedData + ElementsOf<T>>(
        &self,
        data: B,
        to: Target,
    ) -> Result<(Request<B>, Request<()>), Failure<B>> {
        let mut remote = Err(Error::Stale);
        let local = Request::new(&self.communicator, data, |data| {
            // SAFETY: the request owns the data, and gives nobody access while it is active.
            let (member, mut access) =
                self.prepare(unsafe { data.memory().buffer() }?, data, to)?;
            let notification = access.notification.take();
            let request = self.start(member, &access)?;
            remote = self.flush_request(member, notification);
            Ok(request)
        })?;
        match remote {
            Ok(remote) => Ok((local, remote)),
            Err(error) => {
                let buffer = local.finish()?.0;
                Err(Failure { error, buffer })
            }
        }
    }

    /// Fills `buffer` from the target's elements.
    #[inline]
    pub fn get(
        &self,
        buffer: &mut (impl RecvData + ElementsOf<T> + ?Sized),
        from: Target,
    ) -> Result<()> {
        // SAFETY: `buffer` is borrowed until its access has ended.
        let (member, access) =
            self.prepare(unsafe { buffer.memory_mut().buffer() }?, buffer, from)?;
        if from.rank == self.communicator.rank() {
            self.count_read();
        }
        let is_get = true;
        self.run(member, &Access { is_get, ..access })
    }

    /// Starts a get, whose request keeps `buffer` until it is full.
    pub fn iget<B: RecvData + OwnedData + ElementsOf<T>>(
        &self,
        buffer: B,
        from: Target,
    ) -> Result<Request<B>, Failure<B>> {
        Request::new(&self.communicator, buffer, |buffer| {
            // SAFETY: the request owns the buffer, and gives nobody access while it is active.
            let (member, access) =
                self.prepare(unsafe { buffer.memory_mut().buffer() }?, buffer, from)?;
            let is_get = true;
            self.start(member, &Access { is_get, ..access })
        })
    }
}
