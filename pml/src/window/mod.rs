//! Windows: memory that every member of a communicator can put to and get from.
#![allow(unsafe_code)]

mod transfer;

use std::cell::RefCell;
use std::fmt;
use std::ptr;
use std::time::Duration;

use bytemuck::Pod;
use taglane_tag::Tag;

pub use transfer::Target;

use crate::engine::{Offer, Partner, Purpose};
use crate::storage::{Block, End, bytes_of};
use crate::{Communicator, Error, Persistent, RecvTag, Request, Result, Source, Storage};

/// Elements on each member of a communicator, which all can put to and get from.
///
/// ```
/// # let worker = taglane::Worker::from_env()?;
/// # let world = worker.world();
/// # let (left, right) = (0, 0);
/// use taglane::Target;
///
/// let window = world.allocate_window::<f64>(100)?;
/// let mut arrival = window.notification(left, 5, 1)?;
/// arrival.start()?;
/// window.put(&[1.5, 2.5], Target::new(right, 10).notify(5))?;
/// arrival.wait()?;
/// let mut seen = [0.0; 2];
/// window.read(10, &mut seen)?;
/// assert_eq!(seen, [1.5, 2.5]);
/// window.close()?;
/// # Ok::<(), taglane::Error>(())
/// ```
///
/// A peer may write it at any time, so its elements are copied in and out and never lent.
/// Accesses that overlap, with no flush or notification between them, give a mix of their bytes.
///
/// Dropping it waits for nobody: the other members' later accesses to this rank fail.
pub struct Window<T: Pod> {
    /// By rank.
    members: Vec<Member>,
    block: Block<T>,
    bounce: RefCell<transfer::Bounce>,
    /// Its own, so that notifications meet no other message.
    communicator: Communicator,
}

struct Member {
    end: End,
    /// Its window's length in bytes.
    bytes: usize,
    is_mapped: bool,
}

impl Communicator {
    /// Makes a window of `len` zeroed elements on this rank. Every member must call this or
    /// [`register_window`](Self::register_window), each with a length of its own.
    pub fn allocate_window<T: Pod>(&self, len: usize) -> Result<Window<T>> {
        let allocate = |bytes| Block::allocate(self.shared(), self.members().iter(), bytes);
        Window::open(self, bytes_of::<T>(len).and_then(allocate))
    }

    /// As [`allocate_window`](Self::allocate_window), on the caller's memory. Between ranks of one
    /// host that costs a system call for each access.
    pub fn register_window<T: Pod>(&self, storage: impl Into<Storage<T>>) -> Result<Window<T>> {
        let block = bytes_of::<T>(0).map(|_| Block::adopt(self.shared(), storage.into()));
        Window::open(self, block)
    }
}

impl<T: Pod> Window<T> {
    fn open(parent: &Communicator, block: Result<Block<T>>) -> Result<Self> {
        let communicator = parent.duplicate()?;
        let opened = block.and_then(|block| {
            let offer = Offer {
                purpose: Purpose::Window,
                terms: &[],
                data: Some(block.area),
                words: None,
            };
            let open = |rank| End::open(&communicator, rank, Tag::MAX, offer);
            let ends = (0..communicator.size()).map(open);
            Ok((ends.collect::<Result<Vec<_>>>()?, block))
        });
        // A member that has failed must not leave the others waiting for its offers.
        let mut all_opened = [u64::from(opened.is_ok())];
        let agreed = communicator.intersect(&mut all_opened);
        let (ends, block) = opened?;
        agreed?;
        if all_opened == [0] {
            let why = "another member could not make its part of the window";
            return Err(Error::Exhausted(why.into()));
        }
        let meet = |end: End| {
            let Partner { data, .. } = end.partner(None)?;
            let (bytes, is_mapped) = (data.len, data.mapped().is_some());
            Ok(Member {
                end,
                bytes,
                is_mapped,
            })
        };
        let members = ends.into_iter().map(meet).collect::<Result<Vec<_>>>();
        // Nobody leaves while an offer of its own is still queued.
        let met = communicator.barrier();
        Ok(Self {
            members: members.and_then(|members| met.map(|()| members))?,
            block,
            bounce: RefCell::default(),
            communicator,
        })
    }

    /// How many elements this rank has.
    pub fn len(&self) -> usize {
        self.block.area.len / size_of::<T>()
    }

    /// Whether this rank has none.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// How many elements a member has.
    pub fn len_of(&self, rank: u32) -> Result<usize> {
        Ok(self.member(rank)?.bytes / size_of::<T>())
    }

    /// This rank's first element, for a caller that knows when no peer is writing. It is valid for
    /// as long as the window.
    pub fn as_ptr(&self) -> *mut T {
        self.block.area.base.cast()
    }

    #[inline(always)]
    fn member(&self, rank: u32) -> Result<&Member> {
        match self.members.get(rank as usize) {
            Some(member) => Ok(member),
            None => Err(Error::NoSuchRank {
                rank,
                size: self.members.len() as u32,
            }),
        }
    }

    #[inline(always)]
    fn locate(&self, offset: usize, count: usize) -> Result<*mut T> {
        let len = self.len();
        match offset <= len && count <= len - offset {
            true => Ok(self.as_ptr().wrapping_add(offset)),
            false => Err(outside(offset, count, len)),
        }
    }

    /// Copies this rank's elements at `offset` into `to`.
    #[inline]
    pub fn read(&self, offset: usize, to: &mut [T]) -> Result<()> {
        let from = self.locate(offset, to.len())?;
        // SAFETY: the range is inside the window, and whatever bits a peer leaves are a `T`.
        unsafe { ptr::copy(from, to.as_mut_ptr(), to.len()) };
        Ok(())
    }

    /// Copies `from` over this rank's elements at `offset`.
    #[inline]
    pub fn write(&self, offset: usize, from: &[T]) -> Result<()> {
        let to = self.locate(offset, from.len())?;
        // SAFETY: the range is inside the window, to which no reference exists.
        unsafe { ptr::copy(from.as_ptr(), to, from.len()) };
        Ok(())
    }

    /// Makes a persistent request that completes after `count` notifications from `from` with
    /// `tag`, either of which may be [`Any`](crate::Any). Its status is that of the last.
    pub fn notification(
        &self,
        from: impl Source,
        tag: impl RecvTag,
        count: u32,
    ) -> Result<Persistent<()>> {
        let (communicator, tag) = (&self.communicator, tag.filter()?);
        Ok(Persistent::new(communicator, (), |()| {
            let mut engine = communicator.shared().engine();
            engine.counted_init(communicator.context(), from.source(), tag, count)
        })?)
    }

    /// Starts a [`flush`](Self::flush), whose request is the remote completion of earlier puts.
    pub fn iflush(&self, rank: u32) -> Result<Request<()>> {
        self.flush_request(self.member(rank)?, None)
    }

    /// Waits until every earlier put to `rank` is visible there, every get from it has ended, and
    /// their notifications are on their way.
    pub fn flush(&self, rank: u32) -> Result<()> {
        self.flush_members(std::slice::from_ref(self.member(rank)?), None)
    }

    /// [`flush`](Self::flush) for every member. It gives the first error once all have ended.
    pub fn flush_all(&self) -> Result<()> {
        self.flush_members(&self.members, None)
    }

    /// As [`flush_all`](Self::flush_all), or [`Error::Timeout`].
    pub fn flush_all_timeout(&self, timeout: Duration) -> Result<()> {
        self.flush_members(&self.members, Some(timeout))
    }

    fn flush_members(&self, members: &[Member], timeout: Option<Duration>) -> Result<()> {
        let (mut done, mut first_error) = (0, None);
        let shared = self.communicator.shared();
        for member in members {
            shared.engine().flush_bond(member.end.bond, None)?;
        }
        shared.wait_for(timeout, |engine| {
            for Member { end, .. } in &members[done..] {
                engine.note_accesses(end.peer);
                if let Err(error) = engine.bond_outcome(end.bond)? {
                    first_error.get_or_insert(error);
                }
                done += 1;
            }
            Some(())
        })?;
        first_error.map_or(Ok(()), Err)
    }

    /// Flushes, and waits until every member has. Afterwards all see all earlier puts.
    pub fn fence(&self) -> Result<()> {
        let flushed = self.flush_all();
        flushed.and(self.communicator.barrier())
    }

    /// [`fence`](Self::fence), then frees the window and gives back the caller's memory. Every
    /// member must call it. After an error the worker keeps the memory for as long as a peer might
    /// write it.
    pub fn close(self) -> Result<Option<Storage<T>>> {
        let fenced = self.fence();
        let ends = self.members.into_iter().map(|member| member.end);
        fenced.and(End::close_all(self.communicator.shared(), ends))?;
        self.block.reclaim()
    }
}

#[cold]
fn outside(offset: usize, count: usize, len: usize) -> Error {
    Error::Invalid(format!(
        "{count} elements at {offset} are outside a window of {len}"
    ))
}

impl<T: Pod> fmt::Debug for Window<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Window")
            .field("len", &self.len())
            .field("communicator", &self.communicator)
            .finish()
    }
}
