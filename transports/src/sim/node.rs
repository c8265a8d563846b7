//! One rank's state on the fabric, and what travels between ranks.
#![allow(unsafe_code)]

use std::io::{self, PipeReader, PipeWriter, Read, Write};
use std::ops::Range;

use slab::Slab;

use crate::{Error, Event, Pages, Peer, Protection, Region, Result, Token};

/// A slab whose ids are never used twice: the low half is the slot, the high half a serial.
pub struct Table<T> {
    slots: Slab<(u64, T)>,
    serial: u32,
}

impl<T> Default for Table<T> {
    fn default() -> Self {
        Self {
            slots: Slab::new(),
            serial: 0,
        }
    }
}

impl<T> Table<T> {
    pub fn insert(&mut self, value: T) -> u64 {
        self.serial = self.serial.wrapping_add(1);
        let id = u64::from(self.serial) << 32 | self.slots.vacant_key() as u64;
        self.slots.insert((id, value));
        id
    }

    pub fn get(&self, id: u64) -> Option<&T> {
        self.slots
            .get(id as u32 as usize)
            .filter(|slot| slot.0 == id)
            .map(|slot| &slot.1)
    }

    pub fn remove(&mut self, id: u64) -> Option<T> {
        self.get(id)?;
        Some(self.slots.remove(id as u32 as usize).1)
    }

    pub fn len(&self) -> usize {
        self.slots.len()
    }
}

/// A live region.
pub struct Memory {
    pub region: Region,
    pub access: Protection,
    /// What backs an allocation.
    pub pages: Option<Pages>,
}

/// What a key says of a peer's region, which may have been released since.
#[derive(Clone, Copy)]
pub struct Import {
    pub owner: Peer,
    pub region: u64,
    pub allocated: bool,
    pub writable: bool,
}

/// A place in a region.
#[derive(Clone, Copy, Default)]
pub struct Place {
    pub region: u64,
    pub offset: usize,
}

/// The bytes and signal of a put, or the bytes of a get.
#[derive(Default)]
pub struct Movement {
    pub local: Place,
    pub remote: Place,
    /// The part of the transfer that has not landed.
    pub left: Range<usize>,
    pub signal: Option<(Place, u64)>,
    /// A copy of the source, if the put completed before landing.
    pub copy: Option<Vec<u8>>,
}

pub enum Cargo {
    Put(Movement),
    Get(Movement),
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
    pub cargo: Cargo,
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
    pub const RINGING: u8 = 8;
    /// The notice of its end is on its way, or has been reported.
    pub const MOURNED: u8 = 16;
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

/// A pipe that holds one byte at most.
pub struct Alarm {
    pub reader: PipeReader,
    writer: PipeWriter,
    is_ringing: bool,
}

impl Alarm {
    pub fn new() -> io::Result<Self> {
        io::pipe().map(|(reader, writer)| Self {
            reader,
            writer,
            is_ringing: false,
        })
    }

    pub fn set(&mut self, ringing: bool) {
        let changed = match (self.is_ringing, ringing) {
            (false, true) => self.writer.write_all(&[1]).is_ok(),
            (true, false) => self.reader.read_exact(&mut [0]).is_ok(),
            _ => false,
        };
        self.is_ringing ^= changed;
    }
}

/// A rank that has been opened, killed or sent something.
#[derive(Default)]
pub struct Node {
    pub rank: Peer,
    /// Whether its transport exists. It still may after a kill.
    pub is_open: bool,
    pub end: Option<Error>,
    /// By rank, while it is open.
    pub links: Vec<Link>,
    pub regions: Table<Memory>,
    pub imports: Table<Import>,
    pub registered: usize,
    pub allocated_bytes: usize,
    pub connections: usize,
    /// What it posted, waiting for its own `progress`.
    pub outgoing: Vec<Packet>,
    /// What peers sent, waiting for its `progress`.
    pub incoming: Vec<Packet>,
    pub events: Vec<Event>,
    /// Whether anything has changed for it since its last `progress`, if only room in a queue.
    pub is_stirred: bool,
    pub is_armed: bool,
    /// Made when first needed, so that a rank that never sleeps costs no descriptor.
    pub alarm: Option<Alarm>,
}

impl Node {
    pub fn has_work(&self) -> bool {
        self.is_stirred || !self.outgoing.is_empty() || !self.incoming.is_empty()
    }

    pub fn stir(&mut self) {
        self.is_stirred = true;
        if let (true, Some(alarm)) = (self.is_armed, &mut self.alarm) {
            alarm.set(true);
        }
    }

    /// The address of `len` bytes of a live region that allows `access`.
    pub fn resolve(&self, place: Place, len: usize, access: Protection) -> Result<*mut u8> {
        let refuse = |why| {
            Err(Error::Invalid(format!(
                "a region of rank {} {why}",
                self.rank
            )))
        };
        let Some(memory) = self.regions.get(place.region) else {
            return refuse("was released while an operation needed it");
        };
        if place
            .offset
            .checked_add(len)
            .is_none_or(|end| end > memory.region.len)
        {
            return refuse("is shorter than an operation on it");
        }
        if access == Protection::ReadWrite && memory.access == Protection::Read {
            return refuse("is read-only");
        }
        Ok(memory.region.base.wrapping_add(place.offset))
    }

    /// The bytes of a live region. Nothing may write them while the slice is in use.
    pub fn source(&self, place: Place, len: usize) -> Result<&[u8]> {
        let start = self.resolve(place, len, Protection::Read)?;
        // SAFETY: the range is inside a live region, and whoever posts promises that a source
        // does not change until completion.
        Ok(unsafe { std::slice::from_raw_parts(start, len) })
    }
}
