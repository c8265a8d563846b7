//! How a front describes its memory, its channels and its accesses.

use std::sync::Arc;

use taglane_request::{Buffer, Id, Runs};
use taglane_tag::{Context, Tag};
use taglane_transports::{Rail, Remote};

use super::update::Update;
use crate::engine::requests::Extent;

/// The tags, in a window's context, of the empty messages that open and close an access epoch.
/// They lie far below those that active messages use there.
pub const POST_TAG: i32 = -8_000_000;
pub const COMPLETE_TAG: i32 = POST_TAG - 1;

/// The widest line that any device writes. Words this far apart never share one.
pub const WIDEST_LINE: usize = 256;

/// The name of a memory region, and where it is. It is good until its owner drops it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct MemoryRegion {
    pub(super) index: usize,
    pub base: *mut u8,
    pub len: usize,
    /// Whether the memory is the caller's, and not a transport's.
    pub foreign: bool,
}

// SAFETY: it only names memory; every use of its pointer is an unsafe act of its own.
#[allow(unsafe_code)]
unsafe impl Send for MemoryRegion {}

/// What a channel is for. Its two ends give the same purpose, or opposite ones where there are two.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Purpose {
    /// The ends of a lane. The number is zero for the user's, and else a halo plan's direction.
    Sending(u8),
    Receiving(u8),
    /// A halo plan's neighbour in a direction. Opposite ones differ in the last bit.
    Neighbour(u8),
    Field,
    Window,
    /// A rank that asks for the region at an address of a window, and the owner that shows it.
    Lookup,
    Attached,
}

impl Purpose {
    pub(super) fn opposite(self) -> Self {
        match self {
            Self::Sending(number) => Self::Receiving(number),
            Self::Receiving(number) => Self::Sending(number),
            Self::Neighbour(direction) => Self::Neighbour(direction ^ 1),
            Self::Lookup => Self::Attached,
            Self::Attached => Self::Lookup,
            same => same,
        }
    }
}

/// What a channel is called on the wire: its context, epoch and tag, and then its purpose.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Name(pub(super) [u64; 2]);

impl Name {
    pub(super) fn new(context: Context, epoch: u16, tag: Tag, purpose: Purpose) -> Self {
        let scope = u64::from(context.get()) << 48 | u64::from(epoch) << 32;
        let (kind, number) = match purpose {
            Purpose::Sending(number) => (1, number),
            Purpose::Receiving(number) => (2, number),
            Purpose::Neighbour(direction) => (3, direction),
            Purpose::Field => (4, 0),
            Purpose::Window => (5, 0),
            Purpose::Lookup => (16, 0),
            Purpose::Attached => (17, 0),
        };
        Self([
            scope | u64::from(tag.get() as u32),
            kind << 8 | u64::from(number),
        ])
    }

    /// The name of another purpose in the same place.
    pub(super) fn with(self, purpose: Purpose) -> Self {
        let named = Self::new(self.context(), self.epoch(), Tag::MAX, purpose);
        Self([self.0[0], named.0[1]])
    }

    pub fn context(self) -> Context {
        Context::new((self.0[0] >> 48) as u16)
    }

    pub fn epoch(self) -> u16 {
        (self.0[0] >> 32) as u16
    }

    pub fn tag(self) -> i32 {
        self.0[0] as i32
    }

    pub fn purpose(self) -> Purpose {
        match (self.0[1] >> 8, self.0[1] as u8) {
            (1, number) => Purpose::Sending(number),
            (2, number) => Purpose::Receiving(number),
            (3, direction) => Purpose::Neighbour(direction),
            (4, _) => Purpose::Field,
            (16, _) => Purpose::Lookup,
            (17, _) => Purpose::Attached,
            _ => Purpose::Window,
        }
    }
}

/// One end of a channel, as its front describes it.
#[derive(Clone, Copy, Debug)]
pub struct Offer<'a> {
    pub purpose: Purpose,
    /// Up to twelve words about this end. The remote end sees them followed by zeros.
    pub parameters: &'a [u64],
    /// What the remote end's puts and gets reach.
    pub data: Option<MemoryRegion>,
    /// What its signals reach. It must be allocated for this peer, and may begin with `data`.
    pub words: Option<MemoryRegion>,
}

/// The other end of a channel. All of it came from the peer, and is unchecked.
#[derive(Clone, Copy, Debug)]
pub struct RemoteEnd {
    pub parameters: [u64; 12],
    /// Whether its data is its caller's memory.
    pub foreign: bool,
    pub data: RemoteMemory,
    pub words: RemoteMemory,
    pub(super) id: u64,
    /// How far its data begins past a multiple of eight bytes.
    pub(super) skew: usize,
}

/// One of a remote end's regions.
#[derive(Clone, Copy, Debug)]
pub struct RemoteMemory {
    pub len: usize,
    /// At least `len` bytes, good until the channel is closed. With `None` accesses are emulated.
    pub(super) remote: Option<Remote>,
}

impl RemoteMemory {
    /// Where it is in this process, if it is mapped.
    #[inline]
    pub fn mapped(&self) -> Option<*mut u8> {
        Some(self.remote?.mapped?.as_ptr())
    }
}

/// A value to store in the remote end's words once an access's bytes are there.
#[derive(Clone, Copy, Debug)]
pub struct Signal {
    pub offset: usize,
    pub value: u64,
    /// As [`taglane_transports::Signal::trailing`].
    pub trailing: bool,
    /// As [`taglane_transports::Signal::verified`].
    pub verified: bool,
}

impl Signal {
    #[inline]
    pub fn new(offset: usize, value: u64) -> Self {
        Self {
            offset,
            value,
            trailing: false,
            verified: false,
        }
    }
}

/// A put or get.
#[derive(Clone, Copy, Debug)]
pub struct Access {
    pub is_get: bool,
    /// The local bytes, which are in use until the access is done. There may be none.
    pub buffer: Buffer,
    /// The region that holds them. Otherwise they are registered for this access alone.
    pub region: Option<MemoryRegion>,
    /// Where they go or come from in the remote end's data.
    pub offset: usize,
    pub signal: Option<Signal>,
    pub rail: Option<Rail>,
    /// It is done only when its bytes are visible at the peer.
    pub remote: bool,
    /// It is sent after that.
    pub notification: Option<Notification>,
}

/// What an access of a window does at the remote end.
#[derive(Clone, Copy, Debug)]
pub enum Form<'a> {
    /// It copies one range.
    Plain,
    /// It copies these runs, which count from its offset.
    Runs(&'a Arc<Runs>),
    /// It updates each element of one range.
    Atomic(Update),
}

/// A message that tells a rank of an access.
#[derive(Clone, Copy, Debug)]
pub struct Notification {
    pub context: Context,
    pub rank: u32,
    pub tag: Tag,
    pub extent: Extent,
}

impl Access {
    /// It moves nothing.
    pub(super) const EMPTY: Self = Self::put(Buffer::EMPTY, None, 0);

    #[inline]
    pub const fn put(buffer: Buffer, region: Option<MemoryRegion>, offset: usize) -> Self {
        Self {
            is_get: false,
            buffer,
            region,
            offset,
            signal: None,
            rail: None,
            remote: false,
            notification: None,
        }
    }

    #[inline]
    pub fn signal(signal: Signal) -> Self {
        let signal = Some(signal);
        Self {
            signal,
            ..Self::EMPTY
        }
    }
}

/// The number of an access among those to its peer, counting from one. The default has retired.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct AccessNumber(pub(super) u64);

/// Equally spaced runs of a region, and their places in the data of a channel's remote end.
#[derive(Clone, Copy, Debug)]
pub struct Rows {
    pub channel: Id,
    /// A region that `channel` shows, and so holds.
    pub region: MemoryRegion,
    pub count: usize,
    pub len: usize,
    /// The offset of the first run and the distance between runs, here and there.
    pub from: (usize, usize),
    pub to: (usize, usize),
    pub rail: Option<Rail>,
}
