//! A lane: a sending half and a receiving half, either of which may be absent.
#![allow(unsafe_code)]

use std::fmt;
use std::time::{Duration, Instant};

use bytemuck::Pod;

use super::receiver::Receiver;
use super::sender::Sender;
use super::slots::Watchdog;
use crate::engine::Engine;
use crate::remote::{Block, End};
use crate::{Communicator, Error, Result, Storage};

/// A channel of fixed slots that sends to one rank and receives from one, with no matching and
/// no copy. [`Communicator::lane`] opens one.
///
/// ```
/// # let worker = taglane::Worker::from_env()?;
/// # let world = worker.world();
/// # let (left, right) = (0, 0);
/// let mut lane = world.lane::<f32>(7, 1024).to(right).from(left).open()?;
/// for step in 0..100 {
///     lane.acquire()?.fill(step as f32);
///     lane.publish(1024)?;
///     assert_eq!(lane.receive()?[0], step as f32);
///     lane.release()?;
/// }
/// lane.close()?;
/// # Ok::<(), taglane::Error>(())
/// ```
///
/// A slot cannot be touched once it is published or released:
///
/// ```compile_fail,E0499
/// # fn f(lane: &mut taglane::Lane<u8>) -> taglane::Result<()> {
/// let slot = lane.acquire()?;
/// lane.publish(1)?;
/// slot[0] = 1;
/// # Ok(()) }
/// ```
///
/// Dropping a lane closes it without waiting. What it has published is still delivered.
pub struct Lane<T: Pod> {
    pub(super) sender: Option<Sender<T>>,
    pub(super) receiver: Option<Receiver<T>>,
    /// Both halves lead to the same lane of a mapped peer, so credits are piggybacked on watchdogs.
    /// On a network they are not, as a credit word's put could then be overtaken by the next.
    pub(super) piggybacks: bool,
    pub(super) communicator: Communicator,
}

/// The caller's memory that a closed [`Lane`] gives back.
#[derive(Debug)]
#[non_exhaustive]
pub struct LaneStorage<T> {
    /// What [`LaneBuilder::send_storage`](super::LaneBuilder::send_storage) was given.
    pub send: Option<Storage<T>>,
    /// What [`LaneBuilder::receive_storage`](super::LaneBuilder::receive_storage) was given.
    pub receive: Option<Storage<T>>,
}

#[cold]
fn no_half(verb: &str) -> Error {
    Error::Invalid(format!("the lane has no rank to {verb}"))
}

/// Turns the end of a wait of no length into `None`.
fn tried<T>(outcome: Result<T>) -> Result<Option<T>> {
    match outcome {
        Err(Error::Timeout) => Ok(None),
        outcome => outcome.map(Some),
    }
}

/// What is left of a timeout that began at `start`.
fn rest(timeout: Option<Duration>, start: Instant) -> Option<Duration> {
    timeout.map(|timeout| timeout.saturating_sub(start.elapsed()))
}

impl<T: Pod> Lane<T> {
    /// Waits until the other ends have opened, and checks that they agree on size and depth.
    pub fn connect(&mut self) -> Result<()> {
        self.meet_receiver(None)?;
        self.meet_sender(None)
    }

    /// As [`connect`](Self::connect), or [`Error::Timeout`].
    pub fn connect_timeout(&mut self, timeout: Duration) -> Result<()> {
        let start = Instant::now();
        self.meet_receiver(Some(timeout))?;
        self.meet_sender(rest(Some(timeout), start))
    }

    #[cold]
    pub(super) fn meet_receiver(&mut self, timeout: Option<Duration>) -> Result<()> {
        if let Some(sender) = self.sender.as_mut().filter(|half| half.remote.is_none()) {
            let remote = sender.end.remote_end(timeout)?;
            sender.meet(&remote)?;
            self.note_meeting();
        }
        Ok(())
    }

    #[cold]
    pub(super) fn meet_sender(&mut self, timeout: Option<Duration>) -> Result<()> {
        if let Some(receiver) = self.receiver.as_mut().filter(|half| half.remote.is_none()) {
            let remote = receiver.end.remote_end(timeout)?;
            receiver.meet(&remote)?;
            self.note_meeting();
        }
        Ok(())
    }

    fn note_meeting(&mut self) {
        if let (Some(sender), Some(receiver)) = (&self.sender, &self.receiver) {
            let (to, from) = (sender.end.peer, receiver.end.peer);
            self.piggybacks = sender.is_mapped && (to, sender.remote) == (from, receiver.remote);
        }
    }

    /// Waits for a free slot and lends it, with whatever it held before. Until it is published,
    /// every call gives the same slot.
    #[inline]
    pub fn acquire(&mut self) -> Result<&mut [T]> {
        // SAFETY: the slot is free, so nothing else touches it until `publish`, which takes `self`.
        self.free_slot(None).map(|slot| unsafe { &mut *slot })
    }

    /// As [`acquire`](Self::acquire), or [`Error::Timeout`].
    pub fn acquire_timeout(&mut self, timeout: Duration) -> Result<&mut [T]> {
        let slot = self.free_slot(Some(timeout))?;
        // SAFETY: as in `acquire`.
        Ok(unsafe { &mut *slot })
    }

    /// As [`acquire`](Self::acquire), if a slot is free after one round of progress.
    pub fn try_acquire(&mut self) -> Result<Option<&mut [T]>> {
        tried(self.acquire_timeout(Duration::ZERO))
    }

    #[inline(always)]
    fn free_slot(&mut self, timeout: Option<Duration>) -> Result<*mut [T]> {
        match &mut self.sender {
            Some(sender) if sender.has_room() => Ok(sender.lend()),
            _ => self.wait_for_slot(timeout),
        }
    }

    #[inline(never)]
    fn wait_for_slot(&mut self, mut timeout: Option<Duration>) -> Result<*mut [T]> {
        if self.sender.as_ref().is_some_and(|h| h.remote.is_none()) {
            let start = Instant::now();
            self.meet_receiver(timeout)?;
            timeout = rest(timeout, start);
        }
        let sender = self.sender.as_mut().ok_or_else(|| no_half("send to"))?;
        let local = self.communicator.local();
        if timeout.is_none() && sender.is_mapped && sender.is_short() {
            let (word, freed) = sender.credit();
            local.engine().spin_on(word, |credit| credit >= freed);
        }
        local.wait_for(timeout, |engine| sender.poll(engine))??;
        if self.piggybacks && self.receiver.as_ref().is_some_and(Receiver::is_empty) {
            sender.catch_up();
        }
        Ok(sender.lend())
    }

    /// Sends the first `len` elements of the acquired slot. It never waits. On a network, a put
    /// that the device has no room for goes out during a later call, as a send's would.
    #[inline]
    pub fn publish(&mut self, len: usize) -> Result<()> {
        let released = self.receiver.as_ref().map_or(0, |half| half.next.count);
        match &mut self.sender {
            Some(sender) => sender.publish(len, released),
            None => Err(no_half("send to")),
        }
    }

    /// Waits until every published message will arrive with no further call on this rank.
    pub fn flush(&mut self) -> Result<()> {
        self.drain(None)
    }

    /// As [`flush`](Self::flush), or [`Error::Timeout`] with the messages still on their way.
    pub fn flush_timeout(&mut self, timeout: Duration) -> Result<()> {
        self.drain(Some(timeout))
    }

    fn drain(&mut self, timeout: Option<Duration>) -> Result<()> {
        let Some(sender) = &self.sender else {
            return Ok(());
        };
        let check = |engine: &mut Engine| match sender.is_drained(engine) {
            true => Some(
                engine
                    .rma()
                    .channel_outcome(sender.end.channel)
                    .unwrap_or(Ok(())),
            ),
            false => engine.is_closing().then_some(Err(Error::Closed)),
        };
        self.communicator.local().wait_for(timeout, check)?
    }

    /// Waits for the oldest message that is not released, and lends it. After the last message of
    /// a sender that has closed, the error is [`Error::PeerClosed`].
    #[inline]
    pub fn receive(&mut self) -> Result<&[T]> {
        // SAFETY: the slot is published, so nothing writes it until `release`, which takes `self`.
        self.full_slot(None).map(|slot| unsafe { &*slot })
    }

    /// As [`receive`](Self::receive), or [`Error::Timeout`].
    pub fn receive_timeout(&mut self, timeout: Duration) -> Result<&[T]> {
        let slot = self.full_slot(Some(timeout))?;
        // SAFETY: as in `receive`.
        Ok(unsafe { &*slot })
    }

    /// As [`receive`](Self::receive), if a message is there after one round of progress.
    pub fn try_receive(&mut self) -> Result<Option<&[T]>> {
        tried(self.receive_timeout(Duration::ZERO))
    }

    #[inline(always)]
    fn full_slot(&mut self, timeout: Option<Duration>) -> Result<*const [T]> {
        let spins = |half: &&Receiver<T>| half.is_mapped && half.remote.is_some();
        let quick = self.receiver.as_ref().filter(spins);
        let watchdog = match quick.filter(|_| timeout.is_none()).and_then(Receiver::spin) {
            Some(watchdog) => watchdog,
            None => self.wait_for_message(timeout)?,
        };
        if let (true, Some(sender)) = (self.piggybacks, &mut self.sender) {
            sender.take_credit(watchdog.credit());
        }
        match &mut self.receiver {
            Some(receiver) => receiver.lend(watchdog),
            None => Err(no_half("receive from")),
        }
    }

    #[inline(never)]
    fn wait_for_message(&mut self, mut timeout: Option<Duration>) -> Result<Watchdog> {
        if self.receiver.as_ref().is_some_and(|h| h.remote.is_none()) {
            let start = Instant::now();
            self.meet_sender(timeout)?;
            timeout = rest(timeout, start);
        }
        let receiver = (self.receiver.as_ref()).ok_or_else(|| no_half("receive from"))?;
        let local = self.communicator.local();
        local.wait_for(timeout, |engine| receiver.watchdog(engine))?
    }

    pub(crate) fn channels(&self) -> impl Iterator<Item = taglane_request::Id> {
        let to = self.sender.iter().map(|half| half.end.channel);
        to.chain(self.receiver.iter().map(|half| half.end.channel))
    }

    /// Whether [`receive`](Self::receive) on a connected lane would return at once.
    pub(crate) fn has_news(&self, engine: &mut Engine) -> bool {
        (self.receiver.as_ref()).is_none_or(|receiver| receiver.watchdog(engine).is_some())
    }

    /// Whether [`flush`](Self::flush) would return at once.
    pub(crate) fn is_drained(&self, engine: &mut Engine) -> bool {
        (self.sender.as_ref()).is_none_or(|sender| sender.is_drained(engine))
    }

    /// Gives the received message's slot back to the sender.
    #[inline]
    pub fn release(&mut self) -> Result<()> {
        match &mut self.receiver {
            Some(receiver) => receiver.release(),
            None => Err(no_half("receive from")),
        }
    }

    /// [`receive`](Self::receive) and [`acquire`](Self::acquire) together, to compute one message
    /// from another.
    pub fn receive_and_acquire(&mut self) -> Result<(&[T], &mut [T])> {
        let (full, free) = (self.full_slot(None)?, self.free_slot(None)?);
        // SAFETY: as in those two. A slot that is published is not free, so they are different.
        Ok(unsafe { (&*full, &mut *free) })
    }

    /// Waits until its puts have landed, tells the other ends, and gives back the caller's memory.
    /// Receive storage comes back once the sender has acknowledged, in any call into the library.
    ///
    /// Each wait lasts at most `TAGLANE_LINGER`. After an error the worker keeps the memory for as
    /// long as a peer might write it.
    pub fn close(self) -> Result<LaneStorage<T>> {
        let (to, source) = self.sender.map(|half| (half.end, half.source)).unzip();
        let (from, slots) = self.receiver.map(|half| (half.end, half.slots)).unzip();
        End::close_all(self.communicator.local(), to.into_iter().chain(from))?;
        Ok(LaneStorage {
            send: source.flatten().map_or(Ok(None), Block::reclaim)?,
            receive: slots.map_or(Ok(None), Block::reclaim)?,
        })
    }
}

impl<T: Pod> fmt::Debug for Lane<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Lane")
            .field("to", &self.sender.as_ref().map(|half| half.end.peer))
            .field("from", &self.receiver.as_ref().map(|half| half.end.peer))
            .finish()
    }
}
