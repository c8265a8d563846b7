//! The half of a lane that watches slots, lends them and releases them.
#![allow(unsafe_code)]

use std::ptr;

use bytemuck::Pod;
use taglane_tag::Tag;
use taglane_transports::Rail;

use super::slots::{Cursor, Parameters, Watchdog, stamp};
use crate::engine::Engine;
use crate::engine::diag::report::Awaited;
use crate::engine::peers::channel::word::Word;
use crate::engine::rma::{Access, Offer, Purpose, RemoteEnd, Signal};
use crate::remote::{Block, End, peer_of};
use crate::{Communicator, Error, Result, Storage};

pub(super) struct Receiver<T: Pod> {
    pub end: End,
    parameters: Parameters,
    pub next: Cursor,
    /// The length of the message that is lent.
    held: Option<usize>,
    /// The first watchdog's region, which is `slots` or `words`.
    watchdogs: *mut u8,
    /// The sender's credit words, if they are mapped.
    credits: *mut u8,
    /// A halo plan describes the waits of its lanes itself.
    is_users: bool,
    pub is_mapped: bool,
    /// The identity of the sender's lane, once it is open.
    pub remote: Option<u64>,
    pub slots: Block<T>,
    _words: Option<Block<u64>>,
    rail: Option<Rail>,
}

impl<T: Pod> Receiver<T> {
    pub fn open(
        communicator: &Communicator,
        (from, tag, number): (u32, Tag, u8),
        parameters: Parameters,
        storage: Option<Storage<T>>,
    ) -> Result<Self> {
        let (local, peer) = (communicator.local(), peer_of(communicator, from)?);
        let device = local.engine().connect(peer)?;
        let parameters = parameters
            .stamped(
                device.prefers_verified && storage.is_none(),
                device.line_size,
            )
            .spaced(storage.is_none().then_some(device.line_size));
        let bytes = parameters.word_stride * parameters.depth;
        let (slots, words) = match storage {
            None => (Block::allocate(local, [peer], bytes)?, None),
            Some(storage) => {
                let words = Block::allocate(local, [peer], bytes)?;
                (Block::adopt(local, storage), Some(words))
            }
        };
        let watchdogs = words.as_ref().map_or(slots.region, |words| words.region);
        let offer = Offer {
            purpose: Purpose::Receiving(number),
            parameters: &parameters.encode(),
            data: Some(slots.region),
            words: Some(watchdogs),
        };
        Ok(Self {
            end: End::open(communicator, from, tag, offer)?,
            parameters,
            next: Cursor::START,
            held: None,
            watchdogs: watchdogs.base,
            credits: ptr::null_mut(),
            is_users: number == 0,
            is_mapped: device.mapped,
            remote: None,
            slots,
            _words: words,
            rail: None,
        })
    }

    /// Takes in the sender's offer.
    pub fn meet(&mut self, remote: &RemoteEnd) -> Result<()> {
        let theirs = Parameters::of(remote);
        self.parameters.agree(&theirs, self.end.peer)?;
        if remote.words.len < 8 * self.parameters.depth {
            let why = "its lane has too few credit words";
            return Err(self.end.reject(why));
        }
        self.parameters.agree_on_stamps(&theirs);
        self.credits = remote.words.mapped().unwrap_or(ptr::null_mut());
        self.rail = self.parameters.rail_to(&theirs);
        self.remote = Some(theirs.identity);
        Ok(())
    }

    #[inline(always)]
    fn word(&self) -> Word<'_> {
        // SAFETY: every slot has a watchdog there, which only the sender's signals write.
        unsafe { Word::at(self.watchdogs, self.parameters.watchdog_at(self.next.slot)) }
    }

    /// Whether every message that has been published is released.
    pub fn is_empty(&self) -> bool {
        Watchdog(self.word().read()).lap() != self.next.lap
    }

    /// Watches the next slot's watchdog alone, for a moment.
    #[inline(always)]
    pub fn spin(&self) -> Option<Watchdog> {
        let lap = self.next.lap;
        let arrived = |word| Watchdog(word).lap() == lap;
        let mut engine = self.end.local.engine();
        engine.spin_on(self.word(), arrived).map(Watchdog)
    }

    /// The next slot's watchdog once it is published, or why it never will be. Reading it makes
    /// the slot visible.
    #[inline]
    pub fn watchdog(&self, engine: &mut Engine) -> Option<Result<Watchdog>> {
        // The word comes first, so that what was published before the end is still delivered.
        let watchdog = Watchdog(self.word().read());
        match self.next.lap.wrapping_sub(watchdog.lap()) {
            0 if self.is_whole(watchdog) => Some(Ok(watchdog)),
            // If the stamp never comes, its put has failed, and the sender breaks the link.
            0 | 1 => {
                if self.is_users {
                    let (count, depth) = (self.next.count, self.parameters.depth);
                    engine.note_wait(Awaited::Slot(self.end.channel, count, depth));
                }
                engine.rma().check_channel(self.end.channel).err().map(Err)
            }
            _ => {
                let why = "it published a slot out of turn";
                Some(Err(engine.with_rma(|rma| {
                    rma.reject_remote_end(self.end.channel, why)
                })))
            }
        }
    }

    /// Whether the bytes that a watchdog of this lap announces have landed.
    #[inline]
    fn is_whole(&self, watchdog: Watchdog) -> bool {
        self.parameters.stamp_at(watchdog.len()).is_none_or(|at| {
            let at = self.next.slot * self.parameters.stride + at;
            // SAFETY: the word is aligned, and lies in a library slot that is not lent.
            unsafe { Word::at(self.slots.region.base, at) }.read() == stamp(self.next.count)
        })
    }

    /// Lends the next slot, whose watchdog this is.
    #[inline(always)]
    pub fn lend(&mut self, watchdog: Watchdog) -> Result<*const [T]> {
        let len = watchdog.len();
        if len > self.parameters.capacity || !len.is_multiple_of(size_of::<T>()) {
            return Err(self.refuse(len));
        }
        self.held = Some(len);
        let offset = self.next.slot * self.parameters.stride;
        Ok(self.slots.elements(offset, len / size_of::<T>()))
    }

    #[cold]
    fn refuse(&mut self, len: usize) -> Error {
        if len > self.parameters.capacity {
            let why = "it published more than a slot holds";
            return self.end.reject(why);
        }
        self.held = Some(len);
        let (rank, size) = (self.end.peer, size_of::<T>());
        let what = format!("it published {len} bytes, and elements here have {size}");
        Error::Mismatch { rank, what }
    }

    #[inline(always)]
    pub fn release(&mut self) -> Result<()> {
        if self.held.take().is_none() {
            return Err(nothing_held());
        }
        let credit = Signal::new(8 * self.next.slot, self.next.count + 1);
        self.next.advance(self.parameters.depth);
        if self.credits.is_null() {
            self.put_credit(credit);
        } else {
            // SAFETY: `meet` checked the words against the mapping, which lasts as long as the
            // channel. The store orders this rank's reads of the slot before `Sender::poll`.
            unsafe { Word::at(self.credits, credit.offset) }.publish(credit.value);
            self.end.local.engine().notify_if_idle(self.end.peer);
        }
        Ok(())
    }

    #[inline(never)]
    fn put_credit(&self, credit: Signal) {
        let signal = Access {
            rail: self.rail,
            ..Access::signal(credit)
        };
        // A sender that has closed or gone needs no credit, and the next receive tells of it.
        let _ = self.end.access(&signal);
    }
}

#[cold]
fn nothing_held() -> Error {
    Error::Invalid("no message has been received".into())
}
