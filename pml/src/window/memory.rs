//! A window, and this rank's own elements in it.
#![allow(unsafe_code)]

use std::cell::{Cell, RefCell};
use std::fmt;

use bytemuck::Pod;

use super::state::{AtomicRoute, Bounce, Epochs, Member, Regions, Registration};
use crate::engine::rma::order;
use crate::remote::Block;
use crate::{Communicator, Error, Persistent, RecvTag, Result, Source};

/// One in so many reads of a rank's own elements makes progress, so that a loop of them sees a put
/// that only this rank can land. Fewer would slow a scan, and more would delay a flag.
const READS_PER_POLL: u32 = 16;

/// The same where every put lands by itself, and progress only serves the rank's other traffic.
const MAPPED_READS_PER_POLL: u32 = 4096;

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
/// A [`flush`](Self::flush) orders this rank's accesses, and nothing overtakes a read or a get.
///
/// Puts and gets take elements of the window's own type:
///
/// ```compile_fail,E0277
/// # fn f(window: &taglane::Window<f64>) -> taglane::Result<()> {
/// window.put(&[1f32, 2.0], taglane::Target::new(0, 0))
/// # }
/// ```
///
/// Dropping it waits for nobody. Once the other members have learnt of that, their accesses to
/// this rank, their requests for its notifications and their fences are [`Error::PeerClosed`].
pub struct Window<T: Pod> {
    /// It is dropped first, so that the engine shows no region after its block has gone.
    pub(super) _registration: Registration,
    /// By rank.
    pub(super) members: Vec<Member>,
    pub(super) regions: RefCell<Regions<T>>,
    pub(super) block: Block<T>,
    /// This rank's lock, unless that follows its elements in their block.
    pub(super) _lock: Option<Block<u8>>,
    pub(super) route: AtomicRoute,
    pub(super) epochs: Epochs,
    pub(super) bounce: RefCell<Bounce>,
    /// Every member's puts land here without this rank's help.
    pub(super) is_mapped: bool,
    pub(super) reads_until_poll: Cell<u32>,
    /// Its own, so that notifications meet no other message.
    pub(super) communicator: Communicator,
}

impl<T: Pod> Window<T> {
    pub(crate) fn communicator(&self) -> &Communicator {
        &self.communicator
    }

    /// How many elements this rank has. Attached ones are not counted.
    pub fn len(&self) -> usize {
        self.block.region.len / size_of::<T>()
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
        self.block.region.base.cast()
    }

    /// A member's first element, if its elements are mapped in this process. Those of a window that
    /// was allocated are, on every rank that shares memory with this one. The pointer is as
    /// [`as_ptr`](Self::as_ptr)'s, and stays valid even if that member dies.
    pub fn ptr_of(&self, rank: u32) -> Result<Option<*mut T>> {
        let member = self.member(rank)?;
        let start = member.mapped.filter(|_| !member.is_dynamic);
        Ok(start.map(|start| start.cast()))
    }

    #[inline(always)]
    pub(super) fn own(&self) -> &Member {
        &self.members[self.communicator.rank() as usize]
    }

    #[inline(always)]
    pub(super) fn member(&self, rank: u32) -> Result<&Member> {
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
            false => self.locate_elsewhere(offset, count),
        }
    }

    #[cold]
    fn locate_elsewhere(&self, offset: usize, count: usize) -> Result<*mut T> {
        let bytes = |elements: usize| elements.saturating_mul(size_of::<T>());
        match self.own().is_dynamic {
            true => self.locate_attached(bytes(offset), bytes(count)),
            false => Err(outside(offset, count, self.len())),
        }
    }

    /// Keeps a loop that watches this rank's own elements from holding up what it waits for.
    #[inline(always)]
    pub(super) fn count_read(&self) {
        let local = self.communicator.local();
        match self.reads_until_poll.get().checked_sub(1) {
            Some(left) => self.reads_until_poll.set(left),
            None => self.poll(),
        }
        if !self.is_mapped {
            local.engine().progress_if_due();
        }
    }

    #[cold]
    fn poll(&self) {
        (self.reads_until_poll).set(if self.is_mapped {
            MAPPED_READS_PER_POLL
        } else {
            READS_PER_POLL
        });
        self.communicator.local().poll(|_| ());
    }

    /// Copies this rank's elements at `offset` into `to`. A loop of reads sees a peer's put with no
    /// other call, and whatever that peer had flushed before the put.
    #[inline]
    pub fn read(&self, offset: usize, to: &mut [T]) -> Result<()> {
        self.count_read();
        let from = self.locate(offset, to.len())?;
        // SAFETY: the range is inside the window, and whatever bits a peer leaves are a `T`.
        unsafe { order::load(from.cast(), to.as_mut_ptr().cast(), size_of_val(to)) };
        Ok(())
    }

    /// Copies `from` over this rank's elements at `offset`.
    #[inline]
    pub fn write(&self, offset: usize, from: &[T]) -> Result<()> {
        let to = self.locate(offset, from.len())?;
        // SAFETY: the range is inside the window, to which no reference exists.
        unsafe { order::store(from.as_ptr().cast(), to.cast(), size_of_val(from)) };
        Ok(())
    }

    /// Makes a persistent request that completes after `count` notifications from `from` with
    /// `tag`, either of which may be [`Any`](crate::Any). Its status is that of the last, and has
    /// the [`len`](crate::Status::len) and [`offset`](crate::Status::offset) of its access.
    pub fn notification(
        &self,
        from: impl Source,
        tag: impl RecvTag,
        count: u32,
    ) -> Result<Persistent<()>> {
        let (communicator, tag) = (&self.communicator, tag.filter()?);
        Ok(Persistent::new(communicator, (), |()| {
            let mut engine = communicator.local().engine();
            engine.notification_init(
                (communicator.context(), from.source(), tag),
                count,
                (self.as_ptr().addr(), size_of::<T>()),
            )
        })?)
    }
}

#[cold]
pub(super) fn outside(offset: usize, count: usize, len: usize) -> Error {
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
