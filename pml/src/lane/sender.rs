//! The half of a lane that fills slots and publishes them.
#![allow(unsafe_code)]

use std::ptr;

use bytemuck::Pod;
use taglane_request::Buffer;
use taglane_tag::Tag;
use taglane_transports::Rail;

use super::slots::{CREDIT_MASK, Cursor, Parameters, Watchdog, stamp};
use crate::engine::Engine;
use crate::engine::diag::report::Awaited;
use crate::engine::peers::channel::word::Word;
use crate::engine::rma::{Access, AccessNumber, Offer, Purpose, RemoteEnd, Signal};
use crate::remote::{Block, End, peer_of};
use crate::{Communicator, Error, Result, Storage};

#[derive(Clone, Copy, Default)]
struct Put {
    number: AccessNumber,
    /// Where in the slot its stamp is, and the word that the user had left there.
    covered: Option<(usize, u64)>,
}

pub(super) struct Sender<T: Pod> {
    pub end: End,
    /// Its own, and once it is open the receiver's spacing.
    parameters: Parameters,
    next: Cursor,
    /// Messages up to this count have a free slot. It is zero until the lane is open.
    limit: u64,
    /// No credit that has yet to arrive on a watchdog is lower than this.
    ridden: u64,
    /// The first slot to fill and the distance to the next. Null until the lane is open.
    slots: *mut u8,
    stride: usize,
    /// The receiver's words, if `slots` are the receiver's own.
    watchdogs: *mut u8,
    acquired: bool,
    /// It is the user's. A halo plan counts the traffic of its lanes itself.
    is_counted: bool,
    pub is_mapped: bool,
    /// The identity of the receiver's lane, once it is open.
    pub remote: Option<u64>,
    credits: Block<u64>,
    /// The slots that puts read, unless the receiver's are filled in place.
    pub source: Option<Block<T>>,
    /// The last put from each slot.
    puts: Vec<Put>,
    /// Whether a slot is laid out to travel with its watchdog in one put.
    trails: bool,
    line: usize,
    rail: Option<Rail>,
}

impl<T: Pod> Sender<T> {
    pub fn open(
        communicator: &Communicator,
        (to, tag, number): (u32, Tag, u8),
        parameters: Parameters,
        storage: Option<Storage<T>>,
    ) -> Result<Self> {
        let (local, peer) = (communicator.local(), peer_of(communicator, to)?);
        let device = local.engine().connect(peer)?;
        let wants_stamps = device.prefers_verified && storage.is_none();
        let parameters = parameters.stamped(wants_stamps, device.line_size);
        let credits = Block::allocate(local, [peer], 8 * parameters.depth)?;
        let offer = Offer {
            purpose: Purpose::Sending(number),
            parameters: &parameters.encode(),
            data: None,
            words: Some(credits.region),
        };
        let end = End::open(communicator, to, tag, offer)?;
        Ok(Self {
            end,
            parameters,
            next: Cursor::START,
            limit: 0,
            ridden: 0,
            slots: ptr::null_mut(),
            stride: 0,
            watchdogs: ptr::null_mut(),
            acquired: false,
            is_counted: number == 0,
            is_mapped: device.mapped,
            remote: None,
            credits,
            source: storage.map(|storage| Block::adopt(local, storage)),
            puts: Vec::new(),
            trails: false,
            line: device.line_size,
            rail: None,
        })
    }

    /// Takes in the receiver's offer.
    pub fn meet(&mut self, remote: &RemoteEnd) -> Result<()> {
        let (local, peer) = (&self.end.local, self.end.peer);
        let theirs = Parameters::of(remote);
        self.parameters.agree(&theirs, peer)?;
        self.parameters.agree_on_stamps(&theirs);
        let stride = self.parameters.library_stride(self.line);
        let fits_stamps = self.parameters.stamp_line == 0 || theirs.stride == stride;
        if !(theirs.fits(remote) && fits_stamps) {
            let why = "its lane's slots are outside its memory";
            return Err(self.end.reject(why));
        }
        // The caller's memory is never lent in place: it may be taken back while it is borrowed.
        let in_place = (remote.data.mapped().zip(remote.words.mapped()))
            .filter(|_| !remote.foreign && self.source.is_none());
        if let Some((slots, watchdogs)) = in_place {
            (self.slots, self.stride, self.watchdogs) = (slots, theirs.stride, watchdogs);
        } else {
            self.stride = self.parameters.capacity;
            let source = match self.source.take() {
                Some(source) => source,
                None => {
                    self.stride = stride;
                    self.trails = !remote.foreign && self.stride == theirs.stride;
                    Block::allocate(local, [peer], self.stride * self.parameters.depth)?
                }
            };
            self.slots = self.source.insert(source).region.base;
            self.puts = vec![Put::default(); self.parameters.depth];
        }
        self.rail = self.parameters.rail_to(&theirs);
        (self.parameters.stride, self.parameters.word_stride) = (theirs.stride, theirs.word_stride);
        (self.limit, self.remote) = (self.parameters.depth as u64, Some(theirs.identity));
        Ok(())
    }

    /// Whether the next slot is known to be free, without a look at the credits or the engine.
    #[inline(always)]
    pub fn has_room(&self) -> bool {
        self.acquired || self.next.count < self.limit && !self.watchdogs.is_null()
    }

    /// Whether the next slot needs a credit that has not been taken in.
    #[inline(always)]
    pub fn is_short(&self) -> bool {
        self.next.count >= self.limit
    }

    /// The word that tells when the next slot is free, and the value that it then has.
    #[inline(always)]
    pub fn credit(&self) -> (Word<'_>, u64) {
        // SAFETY: there is a word for each slot, which only the receiver's signals write.
        let word = unsafe { Word::at(self.credits.region.base, 8 * self.next.slot) };
        let freed = (self.next.count + 1).wrapping_sub(self.parameters.depth as u64);
        (word, freed)
    }

    /// Whether the next slot of an open lane is free, or why it never will be.
    #[inline]
    pub fn poll(&mut self, engine: &mut Engine) -> Option<Result<()>> {
        if let Err(error) = engine.rma().check_channel(self.end.channel) {
            return Some(Err(error));
        }
        if self.is_short() {
            let (word, freed) = self.credit();
            match word.read() {
                credit if credit < freed => {
                    let (count, depth) = (self.next.count, self.parameters.depth);
                    engine.note_wait(Awaited::Slot(self.end.channel, count, depth));
                    return None;
                }
                credit if credit == freed => self.limit = self.next.count + 1,
                _ => {
                    let why = "it released a slot that was not published";
                    return Some(Err(
                        engine.with_rma(|rma| rma.reject_remote_end(self.end.channel, why))
                    ));
                }
            }
        }
        if let Some(put) = self.puts.get_mut(self.next.slot) {
            if !engine.rma().has_retired(self.end.peer, put.number) {
                return None;
            }
            if let Some((at, word)) = put.covered.take() {
                // SAFETY: the word is in the library's slot, which no put is reading any more.
                unsafe { Word::at(self.slots, self.next.slot * self.stride + at) }.publish(word);
            }
        }
        Some(Ok(()))
    }

    /// Takes in a credit that rode on a watchdog. Only its low bits did, and it may be of any age,
    /// so it is taken for the least count that it can be. An impossible one is ignored.
    #[inline(always)]
    pub fn take_credit(&mut self, credit: u64) {
        let released = self.ridden + (credit.wrapping_sub(self.ridden) & CREDIT_MASK);
        if released <= self.next.count {
            self.ridden = released;
            self.limit = self.limit.max(released + self.parameters.depth as u64);
        }
    }

    /// Notes that no watchdog was waiting after the credit words were read, so that every later
    /// one carries at least what they said.
    pub fn catch_up(&mut self) {
        self.ridden = self.limit - self.parameters.depth as u64;
    }

    /// Lends the next slot, which must be free.
    #[inline(always)]
    pub fn lend(&mut self) -> *mut [T] {
        self.acquired = true;
        let start = self.slots.wrapping_add(self.next.slot * self.stride);
        ptr::slice_from_raw_parts_mut(start.cast(), self.parameters.capacity / size_of::<T>())
    }

    /// Publishes `len` elements, and with them how many messages the other half has released.
    #[inline(always)]
    pub fn publish(&mut self, len: usize, released: u64) -> Result<()> {
        if !self.acquired || len > self.parameters.capacity / size_of::<T>() {
            return Err(self.why_not_published(len));
        }
        let watchdog = Watchdog::new(self.next.lap, released, len * size_of::<T>());
        let at = self.parameters.watchdog_at(self.next.slot);
        let (slot, peer) = (self.next.slot, self.end.peer);
        if !self.watchdogs.is_null() {
            // SAFETY: `meet` checked the word against the mapping, which lasts as long as the
            // channel. The store publishes the slot to `Receiver::watchdog`.
            unsafe { Word::at(self.watchdogs, at) }.publish(watchdog.0);
        }
        self.acquired = false;
        self.next.advance(self.parameters.depth);
        let mut engine = self.end.local.engine();
        if self.is_counted {
            engine.traffic(peer).count_slot(watchdog.len());
        }
        if self.watchdogs.is_null() {
            drop(engine);
            return self.put(slot, Signal::new(at, watchdog.0), watchdog.len());
        }
        engine.notify_if_idle(peer);
        engine.rma().check_channel(self.end.channel)
    }

    #[inline(never)]
    fn put(&mut self, slot: usize, mut signal: Signal, mut len: usize) -> Result<()> {
        let start = self.slots.wrapping_add(slot * self.stride);
        let trails = self.trails && self.parameters.can_trail(len, self.line);
        if let Some(at) = self.parameters.stamp_at(len) {
            // SAFETY: the library's slot has room for this aligned word, and no put is reading it.
            let word = unsafe { Word::at(start, at) };
            self.puts[slot].covered = Some((at, word.read()));
            word.publish(stamp(self.next.count - 1));
            (len, signal.verified) = (at + 8, true);
        }
        if trails {
            (len, signal.trailing) = (self.stride - 8, true);
            // SAFETY: the library's slot ends with this word, and no put is reading it.
            unsafe { Word::at(start, len) }.publish(signal.value);
        }
        // SAFETY: the slot is in the source region, and is not lent again until the put has retired.
        let buffer = unsafe { Buffer::contiguous(start, len) };
        let region = self.source.as_ref().map(|source| source.region);
        let put = Access {
            signal: Some(signal),
            rail: self.rail,
            ..Access::put(buffer, region, slot * self.parameters.stride)
        };
        let number = self.end.access(&put)?;
        self.puts[slot].number = number.unwrap_or_default();
        Ok(())
    }

    /// Whether every published message is on its way with no more help from this rank.
    pub fn is_drained(&self, engine: &mut Engine) -> bool {
        (self.puts.iter()).all(|put| engine.rma().has_retired(self.end.peer, put.number))
    }

    #[cold]
    fn why_not_published(&self, len: usize) -> Error {
        let capacity = self.parameters.capacity / size_of::<T>();
        Error::Invalid(match self.acquired {
            true => format!("{len} elements do not fit a slot of {capacity}"),
            false => "no slot has been acquired".into(),
        })
    }
}
