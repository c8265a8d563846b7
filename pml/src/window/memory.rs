//! A window's own memory, its opening and closing, and its flushes.
#![allow(unsafe_code)]

use std::cell::{Cell, RefCell};
use std::fmt;
use std::time::Duration;

use bytemuck::Pod;
use taglane_tag::Tag;
use taglane_transports::Peer;

use crate::collective::Rounds;
use crate::engine::coll::Call;
use crate::engine::rma::{AccessNumber, Notification, Offer, Purpose, RemoteEnd, Rma, order};
use crate::remote::{Block, End, bytes_of};
use crate::{Communicator, Error, Persistent, RecvTag, Request, Result, Source, Storage};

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
    /// By rank.
    members: Vec<Member>,
    block: Block<T>,
    pub(super) bounce: RefCell<Bounce>,
    /// Every member's puts land here without this rank's help.
    is_mapped: bool,
    reads_until_poll: Cell<u32>,
    /// Its own, so that notifications meet no other message.
    pub(super) communicator: Communicator,
}

pub(super) struct Member {
    pub end: End,
    /// Its window's length in bytes.
    bytes: usize,
    pub is_mapped: bool,
}

/// Slots for the copies of short puts, used in turn. They are allocated on first use.
#[derive(Default)]
pub(super) struct Bounce {
    pub block: Option<Block<u8>>,
    /// The last put from each slot.
    pub puts: Vec<(Peer, AccessNumber)>,
    pub next: usize,
}

impl Communicator {
    /// Makes a window of `len` zeroed elements on this rank. Every member must call this or
    /// [`register_window`](Self::register_window), each with a length of its own.
    pub fn allocate_window<T: Pod>(&self, len: usize) -> Result<Window<T>> {
        let allocate = |bytes| Block::allocate(self.local(), self.members().iter(), bytes);
        Window::open(self, bytes_of::<T>(len).and_then(allocate))
    }

    /// As [`allocate_window`](Self::allocate_window), on the caller's memory. Between ranks of one
    /// host that costs a system call for each access.
    pub fn register_window<T: Pod>(&self, storage: impl Into<Storage<T>>) -> Result<Window<T>> {
        let block = bytes_of::<T>(0).map(|_| Block::adopt(self.local(), storage.into()));
        Window::open(self, block)
    }
}

impl<T: Pod> Window<T> {
    fn open(parent: &Communicator, block: Result<Block<T>>) -> Result<Self> {
        let communicator = parent.duplicate_in(Call::OpenWindow)?;
        communicator
            .local()
            .with_coll(|coll| coll.name_window(communicator.context()));
        // They outlive a failed call, so that the others hear its cause before they see them close.
        let mut members = Vec::new();
        let block = communicator.collective(Call::OpenWindow, |rounds| {
            let block = block?;
            let offer = Offer {
                purpose: Purpose::Window,
                parameters: &[],
                data: Some(block.region),
                words: None,
            };
            for rank in 0..communicator.size() {
                let end = End::open(&communicator, rank, Tag::MAX, offer)?;
                members.push(Member {
                    end,
                    bytes: 0,
                    is_mapped: false,
                });
            }
            // After this no member can fail by itself, so all that are alive send their offers.
            Self::agree_on_elements(&communicator, rounds)?;
            for member in &mut members {
                let End { channel, peer, .. } = member.end;
                let RemoteEnd { data, .. } =
                    rounds.wait(peer, |engine| engine.rma().remote_end(channel))?;
                (member.bytes, member.is_mapped) = (data.len, data.mapped().is_some());
            }
            // Nobody leaves while an offer of its own is still queued.
            rounds.meet().map(|()| block)
        })?;
        Ok(Self {
            is_mapped: !block.region.foreign && members.iter().all(|member| member.is_mapped),
            members,
            block,
            bounce: RefCell::default(),
            reads_until_poll: Cell::new(0),
            communicator,
        })
    }

    /// Checks that the members' elements have one size. Bytes, as in C, go with any.
    fn agree_on_elements(communicator: &Communicator, rounds: Rounds<'_>) -> Result<()> {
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

    /// How many elements this rank has.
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
            false => Err(outside(offset, count, len)),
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
        let from = self.locate(offset, to.len())?;
        self.count_read();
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
                size_of::<T>(),
            )
        })?)
    }

    /// Starts a [`flush`](Self::flush), whose request is the remote completion of earlier puts.
    pub fn iflush(&self, rank: u32) -> Result<Request<()>> {
        self.flush_request(self.member(rank)?, None)
    }

    pub(super) fn flush_request(
        &self,
        Member { end, .. }: &Member,
        notification: Option<Notification>,
    ) -> Result<Request<()>> {
        let start = |rma: &mut Rma<'_>| {
            let number = rma.flush_channel(end.channel, notification)?;
            order::flush();
            if number.is_none() {
                return rma.channel_outcome(end.channel).transpose().and(Ok(None));
            }
            let request = rma.create_request(end.peer)?;
            rma.attach(end.channel, number, request);
            Ok(Some(request))
        };
        let request = Request::new(&self.communicator, (), |()| end.local.with_rma(start));
        Ok(request?)
    }

    /// Waits until every earlier put to `rank` is visible there, every get from it has ended, and
    /// their notifications are on their way. Those, and every earlier [`write`](Self::write), take
    /// effect before any later access of this rank.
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
        let local = self.communicator.local();
        for member in members {
            local.with_rma(|rma| rma.flush_channel(member.end.channel, None))?;
        }
        local.wait_for(timeout, |engine| {
            for Member { end, .. } in &members[done..] {
                if let Err(error) = engine.rma().channel_outcome(end.channel)? {
                    first_error.get_or_insert(error);
                }
                done += 1;
            }
            Some(())
        })?;
        order::flush();
        first_error.map_or(Ok(()), Err)
    }

    /// Flushes, and waits until every member has. Afterwards all see all earlier puts.
    pub fn fence(&self) -> Result<()> {
        self.fence_in(Call::Fence)
    }

    fn fence_in(&self, call: Call) -> Result<()> {
        self.communicator.collective(call, |rounds| {
            let local = self.communicator.local();
            for Member { end, .. } in &self.members {
                local.with_rma(|rma| rma.flush_channel(end.channel, None))?;
            }
            for Member { end, .. } in &self.members {
                let outcome = local.engine().rma().channel_outcome(end.channel);
                outcome.unwrap_or_else(|| {
                    rounds.wait(end.peer, |e| e.rma().channel_outcome(end.channel))
                })?;
            }
            order::flush();
            rounds.meet()
        })
    }

    /// [`fence`](Self::fence), then frees the window and gives back the caller's memory. Every
    /// member must call it. After an error the worker keeps the memory for as long as a peer might
    /// write it.
    pub fn close(self) -> Result<Option<Storage<T>>> {
        self.fence_in(Call::CloseWindow)?;
        let ends = self.members.into_iter().map(|member| member.end);
        End::close_all(self.communicator.local(), ends)?;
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
