//! A window for any thread.
//!
//! The [`Window`] itself stays with the worker, and keeps the channels and the memory. Other threads
//! start their accesses in the engine, under its lock.
#![allow(unsafe_code)]

use std::fmt;
use std::marker::PhantomData;
use std::rc::Rc;
use std::sync::Arc;

use bytemuck::Pod;
use taglane_request::{Buffer, Id};
use taglane_transports::Peer;

use super::atomics::{Atomic, AtomicElement};
use super::completion::request_of_flush;
use super::memory::{Window, outside};
use super::target::{ElementsOf, Target, TargetOf};
use super::transfer::{Prepared, describe};
use crate::engine::Engine;
use crate::engine::rma::{Form, order};
use crate::tasks::share::Share;
use crate::worker::Load;
use crate::{
    Error, Failure, OwnedData, RecvData, RecvTag, Result, SendData, SharedRequest, Source, Worker,
};

/// What other threads know of a member.
pub(super) struct Member {
    pub channel: Id,
    pub peer: Peer,
    bytes: usize,
    is_dynamic: bool,
}

/// Starts an access. Unless it has ended, gives its request and what that counts for if dropped.
pub(super) fn start(prepared: &Prepared<'_>, engine: &mut Engine) -> Result<Option<(Id, Load)>> {
    let load = Load::of_access(prepared.peer, prepared.access.buffer.len());
    Ok(prepared.start_request(engine)?.map(|id| (id, load)))
}

/// A [`Window`] that any thread may use. [`Window::share`] gives one.
///
/// On a [`ProgressThread`](crate::ProgressThread), other ranks' accesses to this one are served while
/// the program computes, also where they need their target, as over TCP.
///
/// ```
/// use taglane::{ProgressThread, Target, Worker};
///
/// let progress = ProgressThread::spawn(Worker::from_env)?;
/// let window = progress.run(|worker| worker.world().allocate_window::<u64>(8)?.share())?;
/// window.iput(vec![7], Target::new(0, 3)).finish()?;
/// assert_eq!(window.iget(vec![0], Target::new(0, 3)).finish()?.0, [7]);
/// progress.run(|worker| window.into_window(worker)?.close().map(drop))?;
/// # Ok::<(), taglane::Error>(())
/// ```
///
/// Its accesses never wait to start, and need no epoch. Those that are dropped unfinished are bounded
/// as [sends](crate::SharedCommunicator::isend) are, and at most 1,024 to a rank fit. Fences, locks, epochs and attached regions
/// belong to the rank as a whole, and are reached through [`with`](Self::with).
pub struct SharedWindow<T> {
    pub(super) share: Arc<Share>,
    pub(super) members: Arc<[Member]>,
    /// The address of this rank's first element.
    base: usize,
    elements: PhantomData<fn(T) -> T>,
}

impl<T> Clone for SharedWindow<T> {
    fn clone(&self) -> Self {
        Self {
            share: Arc::clone(&self.share),
            members: Arc::clone(&self.members),
            ..*self
        }
    }
}

impl<T: Pod> Window<T> {
    /// Hands the window to the worker, and gives a handle to it for any thread. The window is dropped
    /// with the last handle and request. This is local, so other members need not do the same.
    pub fn share(self) -> Result<SharedWindow<T>> {
        Rc::new(self).share_held()
    }

    /// As [`share`](Self::share), for the C library, which goes on using the window itself.
    #[doc(hidden)]
    pub fn share_held(self: Rc<Self>) -> Result<SharedWindow<T>> {
        let members = self.members.iter().map(|member| Member {
            channel: member.end.channel,
            peer: member.end.peer,
            bytes: member.bytes,
            is_dynamic: member.is_dynamic,
        });
        let (members, base) = (members.collect(), self.as_ptr().expose_provenance());
        let communicator = self.communicator.clone();
        Ok(SharedWindow {
            share: Arc::new(Share::new(&communicator, Box::new(self))?),
            members,
            base,
            elements: PhantomData,
        })
    }
}

impl<T: Pod> SharedWindow<T> {
    /// Lends the window itself, on the thread of its `worker`: as a rule inside
    /// [`ProgressThread::run`](crate::ProgressThread::run). Other threads' accesses go on meanwhile.
    pub fn with<R>(
        &self,
        worker: &Worker,
        call: impl FnOnce(&Window<T>) -> Result<R>,
    ) -> Result<R> {
        call(&*self.share.kept::<Rc<Window<T>>>(worker.world())?)
    }

    /// Takes the window back on the thread of its `worker`, to [close](Window::close) it. While
    /// another handle or a request of it is left, that is [`Error::Active`].
    pub fn into_window(self, worker: &Worker) -> Result<Window<T>, Failure<Self>> {
        let window = match self.share.kept::<Rc<Window<T>>>(worker.world()) {
            // The worker has one reference, and this is the other. A third would be that of `with`.
            Ok(window) if Rc::strong_count(&window) == 2 && Arc::strong_count(&self.share) == 1 => {
                window
            }
            Ok(_) => return Err(Failure::new(Error::Active, self)),
            Err(error) => return Err(Failure::new(error, self)),
        };
        drop(self);
        let local = worker.world().local();
        local.finish_call(local.engine());
        Ok(Rc::into_inner(window).expect("the worker has let go of the window"))
    }

    pub(super) fn member(&self, rank: u32) -> Result<&Member> {
        let size = self.members.len() as u32;
        (self.members.get(rank as usize)).ok_or(Error::NoSuchRank { rank, size })
    }

    /// How many elements a member has. Attached ones are not counted.
    pub fn len_of(&self, rank: u32) -> Result<usize> {
        Ok(self.member(rank)?.bytes / size_of::<T>())
    }

    /// Gives `copy` the place of some of this rank's elements, which the lock keeps from being freed.
    fn with_elements(&self, offset: usize, count: usize, copy: impl FnOnce(*mut u8)) -> Result<()> {
        let len = self.len_of(self.share.rank)?;
        if offset > len || count > len - offset {
            return Err(outside(offset, count, len));
        }
        let engine = self.share.after(Engine::progress_once);
        self.share.check_open(&engine)?;
        copy(std::ptr::with_exposed_provenance_mut(
            self.base + offset * size_of::<T>(),
        ));
        Ok(())
    }

    /// As [`Window::read`].
    pub fn read(&self, offset: usize, to: &mut [T]) -> Result<()> {
        self.with_elements(offset, to.len(), |from| {
            // SAFETY: the range is inside the window, and whatever bits a peer leaves are a `T`.
            unsafe { order::load(from, to.as_mut_ptr().cast(), size_of_val(to)) }
        })
    }

    /// As [`Window::write`].
    pub fn write(&self, offset: usize, from: &[T]) -> Result<()> {
        self.with_elements(offset, from.len(), |to| {
            // SAFETY: the range is inside the window, to which no reference exists.
            unsafe { order::store(from.as_ptr().cast(), to, size_of_val(from)) }
        })
    }

    /// Checks a put.
    pub(super) fn prepare<'a, D: ElementsOf<T>>(
        &self,
        engine: &mut Engine,
        buffer: Buffer,
        place: &'a impl TargetOf<T>,
    ) -> Result<Prepared<'a>> {
        let (target, runs) = place.parts();
        let member = self.member(target.rank)?;
        let access = describe::<T, D>(buffer, (target, runs), self.share.context)?;
        if member.is_dynamic {
            let why = "attached elements are reached only through `SharedWindow::with`";
            return Err(Error::Invalid(why.into()));
        } else if target.immediate && engine.rma().is_congested(member.peer, true) {
            return Err(Error::Busy);
        }
        Ok(Prepared {
            target,
            channel: member.channel,
            peer: member.peer,
            is_instant: false,
            access,
            form: runs.map_or(Form::Plain, Form::Runs),
        })
    }

    /// As [`Window::iput`]. Any error, also in an argument, is the request's outcome.
    pub fn iput<B>(&self, data: B, to: impl TargetOf<T>) -> SharedRequest<B>
    where
        B: SendData + OwnedData + ElementsOf<T> + Send,
    {
        SharedRequest::start_bounded(&self.share, data, |engine, data| {
            // SAFETY: the request owns the data, and gives nobody access while it is active.
            let mut put = self.prepare::<B>(engine, unsafe { data.memory().buffer() }?, &to)?;
            put.access.remote = true;
            start(&put, engine)
        })
    }

    /// As [`Window::iget`].
    pub fn iget<B>(&self, buffer: B, from: impl TargetOf<T>) -> SharedRequest<B>
    where
        B: RecvData + OwnedData + ElementsOf<T> + Send,
    {
        SharedRequest::start_bounded(&self.share, buffer, |engine, buffer| {
            // SAFETY: the request owns the buffer, and gives nobody access while it is active.
            let buffer = unsafe { buffer.memory_mut().buffer() }?;
            start(
                &self.prepare::<B>(engine, buffer, &from)?.into_get(),
                engine,
            )
        })
    }

    /// As [`Window::iflush`]. It covers the accesses of all threads, also those that were dropped.
    pub fn iflush(&self, rank: u32) -> SharedRequest<()> {
        SharedRequest::start_bounded(&self.share, (), |engine, ()| {
            let &Member { channel, peer, .. } = self.member(rank)?;
            let id = engine.with_rma(|rma| {
                let number = rma.flush_channel(channel, None)?;
                request_of_flush(rma, (channel, peer), number)
            })?;
            Ok(id.map(|id| (id, Load::of_access(peer, 0))))
        })
    }

    /// Starts a wait for `count` [notifications](Window::notification) from `from` with `tag`. If it
    /// is dropped with a count over one, those that it has counted are spent.
    pub fn notified(&self, from: impl Source, tag: impl RecvTag, count: u32) -> SharedRequest<()> {
        SharedRequest::start_receive(&self.share, (), |engine, ()| {
            let selection = (self.share.context, from.source(), tag.filter()?);
            let id = engine.notification_init(selection, count, (self.base, size_of::<T>()))?;
            engine.start(id).inspect_err(|_| _ = engine.free(id))?;
            Ok(Some(id))
        })
    }
}

impl<T: AtomicElement> SharedWindow<T> {
    /// As [`Window::iaccumulate`].
    pub fn iaccumulate<B>(&self, op: Atomic<T>, operands: B, at: Target) -> SharedRequest<B>
    where
        B: SendData + OwnedData + ElementsOf<T> + Send,
    {
        SharedRequest::start_bounded(&self.share, operands, |engine, operands| {
            // SAFETY: the request owns the operands, and gives nobody access while it is active.
            let mut atomic =
                self.prepare::<B>(engine, unsafe { operands.memory().buffer() }?, &at)?;
            atomic.form = Form::Atomic(op.update()?);
            start(&atomic, engine)
        })
    }

    /// As [`Window::iget_accumulate`].
    pub fn iget_accumulate<B>(&self, op: Atomic<T>, values: B, at: Target) -> SharedRequest<B>
    where
        B: RecvData + OwnedData + ElementsOf<T> + Send,
    {
        SharedRequest::start_bounded(&self.share, values, |engine, values| {
            // SAFETY: the request owns the values, and gives nobody access while it is active.
            let buffer = unsafe { values.memory_mut().buffer() }?;
            let mut atomic = self.prepare::<B>(engine, buffer, &at)?.into_get();
            atomic.form = Form::Atomic(op.update()?);
            start(&atomic, engine)
        })
    }

    /// As [`Window::fetch_and_op`], as a future. Once that has been polled, the update happens even
    /// if it is dropped.
    pub async fn fetch_and_op(&self, op: Atomic<T>, operand: T, at: Target) -> Result<T>
    where
        T: Send,
    {
        Ok(self.iget_accumulate(op, vec![operand], at).await?.0[0])
    }
}

impl<T> fmt::Debug for SharedWindow<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("SharedWindow")
            .field("rank", &self.share.rank)
            .field("size", &self.members.len())
            .finish()
    }
}
