//! What a library supplies: connections, registration, sends, transfers and their completions.
#![allow(unsafe_code)]

use std::os::fd::RawFd;
use std::ptr::NonNull;
use std::time::{Duration, Instant};

use taglane_sys::clock::coarse_now;
use taglane_sys::reserve;

use super::message::HEADER;
use crate::atomic::Old;
use crate::common::regions::{Key, Local};
use crate::{Atomic, Capabilities, Closed, Error, Outcome, Peer, Protection, Readiness, Result};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Direction {
    Put,
    Get,
}

/// How a peer's region is reached.
#[derive(Clone)]
pub enum Route<K> {
    /// By messages, which the peer checks and carries out.
    Message,
    /// By loads and stores. The key keeps the mapping.
    Mapped(NonNull<u8>, K),
    /// By the provider's puts and gets.
    Direct(K),
}

/// How a signal is kept behind bytes that do not travel in its message.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Order {
    /// A message lands after earlier puts, so it is sent at once.
    SendAfterWrite,
    /// A put completes when it is delivered, and the message waits for that and so for a call.
    Delivery,
    /// The target gets the bytes, and stores the signal when that has completed.
    #[default]
    Pull,
}

/// How to use the connection to one peer.
#[derive(Clone, Copy, Debug, Default)]
pub struct Plan {
    /// The longest body of one message. Longer writes are cut into pieces.
    pub piece: usize,
    /// A signalled put of up to this length travels in messages, even where the route is direct.
    pub copy_limit: usize,
    pub order: Order,
    /// The provider cannot tell when a put has landed, so every write travels in messages or is
    /// pulled.
    pub avoids_puts: bool,
}

impl Plan {
    /// The usual limit where longer puts are pulled. Copying this much at the target takes about
    /// 10 µs, most of it while the rest is on the wire. A pull saves that, and costs a round trip.
    pub const COPY_LIMIT: usize = 128 << 10;
}

/// A range of one of this rank's regions.
pub struct Bytes<'a, R> {
    pub start: *mut u8,
    pub len: usize,
    pub registration: &'a R,
}

/// How much is known of a peer's end. A better report replaces the error of a worse one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Certainty {
    /// An operation failed. What the peer sent before may still arrive.
    Symptom,
    /// The provider knows why. What the peer sent before may still arrive.
    Cause,
    /// No more of its messages are wanted: it has sent its last, or a bad one.
    Final,
}

/// A peer that is gone, and has not been reported.
pub struct Ending {
    pub error: Error,
    pub certainty: Certainty,
    /// When it was found to be gone, or was last heard from since.
    pub since: Instant,
}

/// What a provider reports besides messages.
pub enum Completion {
    /// A send, transfer, atomic or flush of this operation has ended.
    Finished(u64, Result<()>),
    Lost(Peer, Error, Certainty),
    /// Only a message can show whether this peer is still there.
    Probe(Peer),
    /// Descriptors have been short for long, so peers that have not been heard may never be.
    Shortage,
}

impl Completion {
    /// Whether it is news of this peer.
    pub fn concerns(&self, peer: Peer) -> bool {
        matches!(*self, Self::Lost(other, ..) | Self::Probe(other) if other == peer)
    }
}

/// Keeps descriptors free for connections.
#[derive(Default)]
pub struct Shortage {
    /// Since when connections have waited for want of them.
    since: Option<Instant>,
    /// When room was last made, by the coarse clock.
    room_made: Duration,
}

impl Shortage {
    /// The descriptors that one connection may need at once: two sockets in each direction, or
    /// the files in which a library reads about its interfaces.
    pub const ROOM: usize = 4;

    /// How long connections may wait before their peers are given up. A longer time rides out a
    /// longer burst of open files, and keeps the error from the program for longer.
    const PATIENCE: Duration = Duration::from_secs(1);

    /// Notes whether descriptors are short now, and reports each time that it has lasted too long.
    pub fn observe(&mut self, is_short: bool) -> Option<Completion> {
        self.since = is_short.then(|| self.since.unwrap_or_else(Instant::now));
        let overdue = self.since.take_if(|since| since.elapsed() > Self::PATIENCE);
        overdue.map(|_| Completion::Shortage)
    }

    /// Makes room, at most once in a tick of the coarse clock. Over shared memory, a library opens
    /// a caller's file in whichever poll meets the call. If it cannot, UCX ignores the caller, and
    /// libfabric 1.17 crashes.
    pub fn prepare_poll(&mut self) {
        if std::mem::replace(&mut self.room_made, coarse_now()) != self.room_made {
            reserve::make_room(Self::ROOM);
        }
    }

    pub fn error() -> Error {
        Error::Exhausted("too many open files: no descriptor is left for a connection".into())
    }
}

/// One rank's end of a library. Each post answers as in [`Outcome`], and one that is pending ends
/// with a [`Completion::Finished`] unless its peer is [disconnected](Self::disconnect) first.
pub trait Provider {
    /// What it keeps for a region of this rank.
    type Registration;
    /// What it keeps for a region of a peer.
    type Key: Clone;

    const NAME: &'static str;
    /// How long after news of a death the peer's last messages may still come.
    const SILENCE: Duration;
    /// How many empty polls in a row show that nothing has arrived.
    const IDLE_POLLS: usize;

    fn describe(&self) -> String;

    fn capabilities(&self) -> Capabilities;

    fn address(&self) -> Vec<u8>;

    /// Checks an address that has passed its checksum, and that there is a path to it.
    fn reach(&mut self, address: &[u8]) -> Result<()>;

    /// Connects to an address that `reach` accepted. With `heard`, the peer has connected first.
    fn connect(&mut self, peer: Peer, cookie: u64, address: &[u8], heard: bool) -> Result<Plan>;

    /// Makes zeroed memory that is aligned to 256 bytes.
    fn allocate(&mut self, len: usize) -> Result<(*mut u8, Self::Registration)>;

    /// # Safety
    /// The memory must stay valid for `access` while the result lives.
    unsafe fn register(
        &mut self,
        base: *mut u8,
        len: usize,
        access: Protection,
    ) -> Result<Self::Registration>;

    /// Ends a region, and every send that still reads from it, if need be with its connection.
    fn release(&mut self, _region: u64, _registration: Self::Registration) {}

    /// Readies a region for peers. Until then a short one need not be registered, because the
    /// provider can copy its bytes through memory that is.
    fn expose(&mut self, local: &mut Local<Self::Registration>);

    /// Appends its part of the key of a region that has been exposed.
    fn export(&self, local: &Local<Self::Registration>, key: &mut Vec<u8>);

    /// Reads its part of a connected peer's key.
    fn import(&mut self, peer: Peer, key: &Key, bytes: &[u8]) -> Result<Route<Self::Key>>;

    /// Posts a message. It copies the header, and the body too unless `region` names its home.
    ///
    /// # Safety
    /// A body in a region must stay as it is until the send has ended or the region is released.
    unsafe fn send(
        &mut self,
        to: (Peer, u64),
        header: &[u8; HEADER],
        body: &[u8],
        region: Option<u64>,
    ) -> Result<Outcome>;

    /// Fails if the provider can no longer complete any transfer, although messages still work.
    fn check_transfers(&self) -> Result<()> {
        Ok(())
    }

    /// Posts a put or a get, at an offset that lies inside the peer's region.
    ///
    /// # Safety
    /// The local range must stay registered and untouched until the transfer has ended.
    unsafe fn transfer(
        &mut self,
        to: (Peer, u64),
        direction: Direction,
        local: Bytes<'_, Self::Registration>,
        remote: (&Self::Key, usize),
    ) -> Result<Outcome>;

    /// Posts one of its atomics, which lies inside the region of `key`.
    ///
    /// # Safety
    /// `old` must stay valid until the atomic has ended, or its peer is disconnected.
    unsafe fn atomic(
        &mut self,
        to: (Peer, u64),
        atomic: Atomic,
        key: &Self::Key,
        old: Old,
    ) -> Result<Outcome>;

    /// Makes earlier puts visible, where their completion does not say that they are.
    fn flush(&mut self, _to: (Peer, u64)) -> Result<Outcome> {
        Ok(Outcome::Done)
    }

    /// Polls once, passes on each message's header and body, and says whether anything happened.
    fn poll(&mut self, handle: &mut dyn FnMut(&[u8], &[u8]), found: &mut Vec<Completion>) -> bool;

    /// Looks for peers that have died. The next poll reports them.
    fn check_peers(&mut self);

    fn descriptor(&self) -> Option<RawFd>;

    /// Prepares to sleep, just after a poll that found nothing.
    fn arm(&mut self) -> Readiness;

    /// How long a closing rank waits for a peer's goodbye: if all that it wrote is known to have
    /// arrived, and if not. With zero it asks for none.
    fn patience(&self) -> [Duration; 2];

    /// Works towards having no put or get to a live peer, and says whether that is so.
    fn finish_transfers(&mut self, _peer: Peer) -> bool {
        true
    }

    /// Works towards touching no more memory for a peer, and says whether that is certain.
    fn disconnect(&mut self, peer: Peer, ending: &Ending, heard: bool) -> bool;

    /// Forgets a guest that is disconnected or was never connected, so that its number can be used
    /// again. False while a completion or a report may still name it.
    fn dismiss(&mut self, peer: Peer) -> bool;

    /// Whether local memory can still be written, after the goodbyes.
    fn close(&mut self) -> Closed {
        Closed::Released
    }

    /// Ends its operations. Only its registrations and itself are dropped afterwards.
    fn stop(&mut self);
}
