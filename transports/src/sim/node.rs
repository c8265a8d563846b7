//! One rank's state on the fabric, and what travels between ranks.
#![allow(unsafe_code)]

use std::ops::Range;

use taglane_sys::event::Flag;

use crate::atomic::Old;
use crate::common::regions::{Imports, Key, Location, Regions};
use crate::{Atomic, Error, Event, Pages, Peer, Protection, Result, Token};

/// The bytes and signal of a put, or the bytes of a get.
#[derive(Default)]
pub struct Movement {
    pub local: Location,
    pub remote: Location,
    /// The part of the transfer that has not landed.
    pub left: Range<usize>,
    pub signal: Option<(Location, u64)>,
    /// A copy of the source, if the put completed before landing.
    pub copy: Option<Vec<u8>>,
}

pub enum Content {
    Put(Movement),
    Get(Movement),
    Atomic(Location, Atomic, Old),
    Flush,
    Greeting(Vec<u8>),
    Doorbell,
    /// The origin has ended.
    Gone(Error),
}

pub struct Packet {
    pub origin: Peer,
    pub target: Peer,
    /// Its place among everything posted on the fabric.
    pub serial: u64,
    /// Present while the origin is owed a completion.
    pub token: Option<Token>,
    /// How many more calls of `progress` it sits out.
    pub delay: u8,
    pub content: Content,
}

/// What a rank keeps about one peer.
#[derive(Clone, Copy, Default)]
pub struct Link {
    flags: u8,
    /// Operations to it that are on their way.
    pub queued: u16,
}

impl Link {
    pub const REACHED: u8 = 1;
    pub const CONNECTED: u8 = 2;
    pub const GREETED: u8 = 4;
    /// A doorbell to it is on its way, and later ones merge with that.
    pub const NOTIFYING: u8 = 8;
    /// The news of its end is on its way, or has been reported.
    pub const ENDING: u8 = 16;
    pub const REPORTED: u8 = 32;

    pub fn has(self, flag: u8) -> bool {
        self.flags & flag != 0
    }

    /// Sets a flag, and says whether it was clear.
    pub fn set(&mut self, flag: u8) -> bool {
        let was_clear = !self.has(flag);
        self.flags |= flag;
        was_clear
    }

    pub fn clear(&mut self, flag: u8) {
        self.flags &= !flag;
    }
}

/// A rank that has been opened, killed or sent something.
#[derive(Default)]
pub struct Node {
    /// Whether its transport exists. It still may after a kill.
    pub is_open: bool,
    pub end: Option<Error>,
    /// By rank, while it is open.
    pub links: Vec<Link>,
    pub regions: Regions<Option<Pages>>,
    pub imports: Imports<Key>,
    pub registered: usize,
    pub allocated_bytes: usize,
    pub connections: usize,
    /// What it posted, waiting for its own `progress`.
    pub outgoing: Vec<Packet>,
    /// What peers sent, waiting for its `progress`.
    pub incoming: Vec<Packet>,
    pub events: Vec<Event>,
    /// Whether anything has changed for it since its last `progress`, if only room in a queue.
    pub has_news: bool,
    pub is_armed: bool,
    /// Made when first needed, so that a rank that never sleeps costs no descriptor.
    pub alarm: Option<Flag>,
}

impl Node {
    pub fn has_work(&self) -> bool {
        self.has_news || !self.outgoing.is_empty() || !self.incoming.is_empty()
    }

    pub fn receive(&mut self, packet: Packet) {
        self.incoming.push(packet);
        self.wake();
    }

    pub fn wake(&mut self) {
        self.has_news = true;
        if let (true, Some(alarm)) = (self.is_armed, &mut self.alarm) {
            alarm.raise();
        }
    }

    /// The bytes of a live region. Nothing may write them while the slice is in use.
    pub fn source(&self, place: Location, len: usize) -> Result<&[u8]> {
        let start = self.regions.resolve(place, len, Protection::Read)?;
        // SAFETY: the range is inside a live region, and whoever posts promises that a source
        // does not change until completion.
        Ok(unsafe { std::slice::from_raw_parts(start, len) })
    }
}
