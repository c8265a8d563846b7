//! What is recorded of regions, channels and accesses. Its fields are private to `rma`.

use std::cell::Cell;
use std::collections::{BTreeMap, HashMap, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use slab::Slab;
use taglane_request::{Buffer, Id, Runs, Table};
use taglane_sys::Gauge;
use taglane_tag::{Context, Envelope};
use taglane_transports::{Peer, Region, Remote};

use super::ticket::LockMode;
use super::types::{
    Access, AccessNumber, MemoryRegion, Name, Purpose, RemoteEnd, RemoteMemory, Rows, Signal,
};
use super::update::Update;
use crate::engine::peers::{AtomicPost, Imported};
use crate::engine::pool::Pool;
use crate::engine::proto::Parts;
use crate::engine::requests::{Extent, Pinned};
use crate::error::{Error, Result};

/// The RMA protocols, over their own state and the parts below them.
pub struct Rma<'a> {
    pub(super) state: &'a mut RmaState,
    pub(super) parts: &'a mut Parts,
}

#[derive(Default)]
pub struct RmaState {
    pub(super) regions: Slab<Registrations>,
    pub(super) channels: Table<Channel>,
    /// By peer, up to the last that has needed any.
    pub(super) queues: Vec<Option<Box<Queues>>>,
    /// The windows that peers have closed, which `progress` has yet to tell `coll` of.
    pub(super) closed_windows: Vec<(Peer, Name)>,
    pub(super) windows: HashMap<Context, WindowState>,
    /// By the bits of their requests.
    pub(super) groups: HashMap<u64, Group>,
    /// How many locks this rank waits for.
    pub(super) acquisitions: usize,
    /// How many of the accesses that have retired were on locks. A rank that repeats them is stalled.
    pub(super) lock_accesses: u64,
    /// How many had retired in the queues of guests that have left.
    retired_of_guests: u64,
    /// The copies that accesses make, and room for the words of one packet.
    pub(super) copies: Pool,
    pub(super) scratch: Vec<u64>,
}

pub(super) struct WindowState {
    /// The channels, by rank.
    pub members: Vec<Id>,
    /// The device that does its atomics, unless CPUs do.
    pub device: Option<usize>,
    /// By address.
    pub attached: BTreeMap<usize, Attachment>,
}

pub(super) struct Attachment {
    pub region: MemoryRegion,
    /// Those that show it.
    pub channels: Vec<Id>,
}

/// A request for many accesses.
pub(super) struct Group {
    /// How many have not ended, and one more until it is sealed.
    pub left: usize,
    pub error: Option<Error>,
}

/// A wait for a lock.
pub(super) struct Acquisition {
    pub channel: Id,
    pub request: Id,
    pub mode: LockMode,
    /// The claim word that it read last, its ticket, and the tickets returned.
    pub words: Vec<u64>,
    /// The last access that writes them.
    pub last: AccessNumber,
    /// The tickets returned when they were last seen to change, and the time.
    pub moved: (u64, Duration),
    pub next_look: Duration,
    /// How far it has come in its search for members that have gone, and when that is due.
    pub audit: (usize, Duration),
    /// The channel to the member whose claim word it has asked for.
    pub suspect: Option<Id>,
}

/// What is kept for one memory region.
pub(super) struct Registrations {
    /// By device. An allocation comes first, and the rest are registrations.
    pub by_device: Vec<(usize, Region)>,
    /// The address of its first byte.
    pub address: usize,
    /// Its whole length, of which a channel may show less.
    pub len: usize,
    /// Its owner, the channels that show it, and the accesses that read it.
    pub users: usize,
    /// Queued as a completion when the region ends.
    pub cookie: Option<u64>,
}

pub(super) struct Channel {
    pub peer: Peer,
    /// The name that the remote end's offer will have.
    pub wanted: Name,
    pub data: Option<MemoryRegion>,
    pub words: Option<MemoryRegion>,
    pub remote: Option<RemoteEnd>,
    pub imports: [Option<Imported>; 2],
    pub trigger: Trigger,
    pub flow: Flow,
    pub closing: Closing,
    pub atomics: ChannelAtomics,
}

/// How a window's atomics reach a channel's remote end.
#[derive(Default)]
pub(super) struct ChannelAtomics {
    /// As [`WindowState::device`].
    pub device: Option<usize>,
    pub imports: Option<SecondImports>,
    /// Where the lock is in its words.
    pub lock: Option<usize>,
    /// Why nobody can get that lock any more, if a living rank is the cause.
    pub abandoned: Option<Box<Error>>,
}

/// A remote end's data and words, on a device that is not its link's.
pub(super) struct SecondImports {
    pub device: usize,
    pub one_region: bool,
    pub regions: [Option<Imported>; 2],
}

/// One of the two regions that an end shows.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum WhichRegion {
    Data,
    Words,
}

impl WhichRegion {
    #[inline(always)]
    pub fn of(self, end: &RemoteEnd) -> &RemoteMemory {
        match self {
            Self::Data => &end.data,
            Self::Words => &end.words,
        }
    }
}

impl Channel {
    /// The device that does its atomics, and a region of its remote end on that device.
    pub fn device_target(&self, which: WhichRegion) -> Option<(usize, Remote)> {
        let remote = match &self.atomics.imports {
            None => which.of(self.remote.as_ref()?).remote?,
            Some(second) if second.one_region => second.regions[0].as_ref()?.remote(),
            Some(second) => second.regions[which as usize].as_ref()?.remote(),
        };
        Some((self.atomics.device?, remote))
    }
}

/// How a channel's accesses have fared.
#[derive(Default)]
pub(super) struct Flow {
    /// How many have not retired.
    pub pending: usize,
    /// The device has been given a put that no flush has followed.
    pub unflushed: bool,
    /// The device has denied one, so it is not asked again.
    pub denied: bool,
    /// The first error of any of them.
    pub failure: Option<Error>,
    /// How many puts have failed with no request to tell of it.
    pub lost_puts: usize,
    /// A flush has failed, so the puts before it may not have landed.
    pub unconfirmed: bool,
    /// The front has been given an error, so the user knows that the channel is broken.
    pub reported: Cell<bool>,
    /// For a channel to an attached region, that of its member, whose flushes cover its puts. Its
    /// losses are counted there, so that each counts once.
    pub member: Option<Id>,
}

#[derive(Clone, Copy, Default)]
pub(super) struct Closing {
    /// Its front has closed it.
    pub requested: bool,
    /// It has sent or queued its `CLOSE` or `WITHDRAW`.
    pub sent: bool,
    /// It has had the remote end's.
    pub received: bool,
}

/// A channel's triggered puts.
#[derive(Default)]
pub(super) struct Trigger {
    /// The local signal that sets them off, and the one that follows them.
    pub signals: Option<(Signal, Signal)>,
    /// It keeps its room, so that a warm loop allocates nothing.
    pub puts: Vec<Rows>,
    pub gauge: Gauge,
    /// How they went when they were last set off.
    pub outcome: Option<Result<AccessNumber>>,
}

/// What is under way with one peer. Each queue is oldest first.
#[derive(Default)]
pub(super) struct Queues {
    /// The packets that pair channels and refuse them, for which the ring has had no room.
    pub pairing: VecDeque<Unsent>,
    /// Packets that follow every queued message, and for which shutdown does not wait.
    pub advisories: VecDeque<Unsent>,
    /// Channels that wait for the peer's offer, and offers that wait for a channel.
    pub unpaired: VecDeque<Id>,
    pub unexpected: VecDeque<RemoteOffer>,
    /// The accesses that have not retired, and how many have.
    pub accesses: VecDeque<Started>,
    pub retired: u64,
    /// The emulated accesses that have yet to be written to the ring.
    pub emulating: VecDeque<u64>,
    /// How many have been written and had no answer.
    pub unanswered: usize,
    pub owed: Owed,
    /// The channels whose triggered puts wait.
    pub triggered: Vec<Id>,
    pub turns: AtomicTurns,
    pub acquisitions: Vec<Acquisition>,
}

/// What is owed for a peer's emulated accesses.
#[derive(Default)]
pub(super) struct Owed {
    pub answers: VecDeque<Answer>,
    /// The bytes that its atomics have fetched, and the runs that it has asked for, until they are
    /// written with their answers.
    pub fetched: VecDeque<u8>,
    pub asked: VecDeque<u64>,
}

/// The atomics that take turns at a device, and the elements of the oldest that it has.
#[derive(Default)]
pub(super) struct AtomicTurns {
    pub updates: VecDeque<u64>,
    pub elements: Vec<Element>,
}

/// One element of an atomic that a device does.
pub(super) struct Element {
    pub post: AtomicPost,
    /// Where it is in its access's buffer.
    pub at: usize,
    pub operand: u64,
    pub update: Update,
    /// The device lacks the operation, so it is made by compare-and-swap.
    pub is_loop: bool,
}

/// The progress of an access that is done in several pieces.
pub(super) struct Pieces {
    pub shape: Shape,
    /// How many of its bytes a device has been given, and how many have come back through the ring.
    pub begun: usize,
    pub answered: usize,
    pub in_flight: usize,
    /// The first error of a device.
    pub failure: Option<taglane_transports::Error>,
    /// Its short operands, or its buffer without the gaps, if either had to be copied.
    pub copy: Vec<u8>,
}

#[derive(Clone)]
pub(super) enum Shape {
    Runs(Arc<Runs>),
    Update(Update, WhichRegion),
}

impl Pieces {
    pub fn new(shape: Shape) -> Self {
        Self {
            shape,
            begun: 0,
            answered: 0,
            in_flight: 0,
            failure: None,
            copy: Vec::new(),
        }
    }
}

/// The argument and payload of a packet.
pub(super) struct Unsent(pub u64, pub Vec<u8>);

/// A peer's offer. Its pairs are for the data and then the words.
pub(super) struct RemoteOffer {
    pub name: Name,
    pub id: u64,
    /// The peer has closed it, and has been told that nothing will touch its memory.
    pub withdrawn: bool,
    pub foreign: bool,
    pub one_region: bool,
    pub lens: [usize; 2],
    pub keys: [Vec<u8>; 2],
    /// Its keys on the device that does its window's atomics, if another links the two ranks.
    pub second_keys: [Vec<u8>; 2],
    pub skew: usize,
    pub parameters: [u64; 12],
}

/// So many bytes, if any, and then the end of a peer's access.
pub(super) struct Answer {
    pub channel: Id,
    pub access: u64,
    pub source: Source,
    pub len: u64,
}

/// Where the bytes of an answer come from.
#[derive(Clone, Copy)]
pub(super) enum Source {
    /// The channel's data, from this offset on.
    Range(u64),
    /// [`Queues::asked`].
    Runs,
    /// [`Queues::fetched`].
    Fetched,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Stage {
    /// These three wait until they are the oldest: to flush, to begin, and to say `CLOSE`.
    Flush,
    Ordered,
    Close,
    Device,
    /// So many of its bytes have gone through the ring.
    Emulated(usize),
    Done,
    /// This send has its notification.
    Notifying(Id),
}

/// An access that has not retired.
pub(super) struct Started {
    pub channel: Id,
    pub access: Access,
    pub stage: Stage,
    /// Completed when the access is done, and its notification sent.
    pub request: Option<Id>,
    pub notification: Option<(Envelope, Extent)>,
    pub pinned: Option<Pinned>,
    pub error: Option<Error>,
    /// A request that somebody holds has been told how it ended.
    pub reported: bool,
    /// It is a flush that alone can show whether earlier puts have landed.
    pub covers_puts: bool,
    pub pieces: Option<Pieces>,
}

impl Started {
    pub fn target(&self) -> (Id, Access) {
        (self.channel, self.access)
    }

    pub fn is_on_lock(&self) -> bool {
        (self.pieces.as_ref())
            .is_some_and(|p| matches!(p.shape, Shape::Update(_, WhichRegion::Words)))
    }

    /// Whether it stands for data of the user's that has not arrived, and the user does not know.
    pub fn is_undelivered(&self, channels: &Table<Channel>) -> bool {
        let access = &self.access;
        let is_put = !access.is_get && (!access.buffer.is_empty() || access.signal.is_some());
        let landed =
            self.error.is_none() && matches!(self.stage, Stage::Done | Stage::Notifying(_));
        let is_users = match channels[self.channel].wanted.purpose() {
            Purpose::Window => is_put && !self.is_on_lock() || self.covers_puts,
            // A lane's put lands by itself once it has completed, so it needs no flush. A put to an
            // attached region is covered by the flush of the member that owns the region.
            Purpose::Receiving(0) | Purpose::Attached => is_put,
            _ => false,
        };
        is_users && !landed && !self.reported
    }
}

impl Queues {
    /// The access that has so many before it, unless it has retired.
    pub fn started(&mut self, number: u64) -> Option<&mut Started> {
        let place = number.checked_sub(self.retired)?;
        self.accesses.get_mut(usize::try_from(place).ok()?)
    }
}

impl Rma<'_> {
    /// Memory as long as a buffer, with its bytes if it `is_read`.
    pub(super) fn copy_of(&mut self, buffer: &Buffer, is_read: bool) -> Result<Vec<u8>> {
        let mut copy = self.state.copies.take(buffer.len())?;
        copy.resize(buffer.len(), 0);
        if is_read && !buffer.is_empty() {
            buffer.read(0, copy.as_mut_slice().into());
        }
        Ok(copy)
    }
}

impl RmaState {
    #[inline(always)]
    pub fn over<'a>(&'a mut self, parts: &'a mut Parts) -> Rma<'a> {
        Rma { state: self, parts }
    }

    #[inline]
    pub(super) fn find(&self, peer: Peer) -> Option<&Queues> {
        self.queues.get(peer as usize)?.as_deref()
    }

    #[inline]
    pub(super) fn of(&mut self, peer: Peer) -> &mut Queues {
        if self.queues.len() <= peer as usize {
            self.queues.resize_with(peer as usize + 1, || None);
        }
        self.queues[peer as usize].get_or_insert_default()
    }

    pub(super) fn all_queues(&self) -> impl Iterator<Item = (Peer, &Queues)> {
        (0..)
            .zip(&self.queues)
            .filter_map(|(peer, queues)| Some((peer, queues.as_deref()?)))
    }

    /// Whether this rank has something to finish with a peer before it may leave.
    #[inline]
    pub fn owes(&self, peer: Peer) -> bool {
        (self.find(peer))
            .is_some_and(|q| q.pairing.len() | q.accesses.len() | q.owed.answers.len() != 0)
    }

    /// Whether that is so, or a packet that tells the peer of a failure waits.
    pub fn has_output(&self, peer: Peer) -> bool {
        self.owes(peer) || self.find(peer).is_some_and(|q| !q.advisories.is_empty())
    }

    /// Whether a peer must stay in the backlog for this part.
    #[inline]
    pub fn has_work(&self, peer: Peer) -> bool {
        (self.find(peer))
            .is_some_and(|q| q.triggered.len() | q.acquisitions.len() != 0 || self.has_output(peer))
    }

    /// Whether this rank waits for a lock, of whose release nothing will tell it.
    pub fn awaits_lock(&self) -> bool {
        self.acquisitions != 0
    }

    /// Whether no lane, halo plan or window is open.
    pub fn is_unused(&self) -> bool {
        self.regions.is_empty() && self.channels.iter().next().is_none()
    }

    /// Drops what is kept of a guest that is gone, unless a channel to it is open. Says whether it did.
    pub fn forget_guest(&mut self, peer: Peer) -> bool {
        let is_unused = !self.has_work(peer) && self.channels.iter().all(|(_, it)| it.peer != peer);
        let queues = self.queues.get_mut(peer as usize).filter(|_| is_unused);
        self.retired_of_guests += queues.and_then(Option::take).map_or(0, |it| it.retired);
        is_unused
    }

    pub fn next_closed_window(&mut self) -> Option<(Peer, Name)> {
        self.closed_windows.pop()
    }

    /// A channel's peer, and the name of its remote end.
    #[inline]
    pub fn identify(&self, channel: Id) -> (Peer, Name) {
        (self.channels[channel].peer, self.channels[channel].wanted)
    }

    /// The names of a peer's offers that no channel has taken.
    pub fn unexpected_offers(&self, peer: Peer) -> impl Iterator<Item = Name> {
        (self.find(peer).into_iter()).flat_map(|q| q.unexpected.iter().map(|offer| offer.name))
    }

    /// The oldest unfinished access to a peer, its channel, how many there are, and whether it is an
    /// atomic.
    pub fn oldest_access(&self, peer: Peer) -> Option<(&Access, Id, usize, bool)> {
        let accesses = &self.find(peer)?.accesses;
        let oldest = accesses.front()?;
        let shape = oldest.pieces.as_ref().map(|pieces| &pieces.shape);
        let is_atomic = matches!(shape, Some(Shape::Update(..)));
        Some((&oldest.access, oldest.channel, accesses.len(), is_atomic))
    }

    /// How many accesses have ended.
    pub fn retired(&self) -> u64 {
        let all: u64 = self.all_queues().map(|(_, queues)| queues.retired).sum();
        all + self.retired_of_guests - self.lock_accesses
    }

    /// Where each region starts, and the buffer of each unfinished access.
    pub fn addresses(&self) -> impl Iterator<Item = usize> {
        let accesses = self.all_queues().flat_map(|(_, queues)| &queues.accesses);
        let regions = self.regions.iter().map(|(_, region)| region.address);
        regions.chain(accesses.map(|started| started.access.buffer.address()))
    }
}
