//! Puts, gets and flushes of any length: split at the device's limit, and retried when refused.
#![allow(unsafe_code)]

use std::ptr::NonNull;

use slab::Slab;
use taglane_request::Id;
use taglane_transports::{
    Atomic, Op, Outcome, Peer, Rail, Result, Signal, Token, Transfer, Transport,
};

use super::device::Device;

/// An atomic, the device that does it, and the place for what it fetches.
#[derive(Clone, Copy, Debug)]
pub struct AtomicPost {
    pub device: usize,
    pub atomic: Atomic,
    pub old: u64,
}

impl AtomicPost {
    pub fn new(device: usize, atomic: Atomic) -> Self {
        let old = 0;
        Self {
            device,
            atomic,
            old,
        }
    }
}

/// One that its owner keeps, since a device needs a place that does not move.
#[derive(Clone, Copy, Debug)]
struct LentAtomic(NonNull<AtomicPost>);

// SAFETY: its owner is another part of the same engine, and so moves between threads with it.
unsafe impl Send for LentAtomic {}

/// What is left to post of an operation, in this order.
///
/// Its regions must stay live, and its local bytes be left alone, until its owner is told.
#[derive(Clone, Copy, Debug)]
pub struct Work {
    peer: Peer,
    rail: Option<Rail>,
    is_get: bool,
    transfer: Option<Transfer>,
    /// Plain puts have gone ahead, and must be flushed before the signal.
    unflushed: bool,
    signal: Option<Signal>,
    flush: bool,
    atomic: Option<LentAtomic>,
}

impl Work {
    pub fn put(peer: Peer, transfer: Option<Transfer>, signal: Option<Signal>) -> Self {
        Self {
            peer,
            rail: None,
            is_get: false,
            transfer,
            unflushed: false,
            signal,
            flush: false,
            atomic: None,
        }
    }

    pub fn get(peer: Peer, transfer: Transfer) -> Self {
        Self {
            is_get: true,
            ..Self::put(peer, Some(transfer), None)
        }
    }

    /// # Safety
    /// `post` must stay valid and otherwise unused until the operation's owner is told.
    pub unsafe fn atomic(peer: Peer, post: NonNull<AtomicPost>) -> Self {
        Self {
            atomic: Some(LentAtomic(post)),
            ..Self::put(peer, None, None)
        }
    }

    /// Ends when every put submitted earlier is visible at the peer.
    pub fn flush(peer: Peer) -> Self {
        Self::put(peer, None, None).flushed()
    }

    /// Ends at remote completion instead of local.
    pub fn flushed(self) -> Self {
        Self {
            flush: true,
            ..self
        }
    }

    pub fn on(self, rail: Option<Rail>) -> Self {
        Self { rail, ..self }
    }

    pub fn peer(&self) -> Peer {
        self.peer
    }

    fn is_posted(&self) -> bool {
        self.transfer.is_none() && self.signal.is_none() && !self.flush && self.atomic.is_none()
    }

    /// Posts the next step, and moves past it unless the device refuses it.
    #[inline(always)]
    fn post(
        &mut self,
        transport: &mut dyn Transport,
        limit: usize,
        token: Token,
    ) -> Result<Outcome> {
        let (peer, rail) = (self.peer, self.rail);
        let op = Op { peer, token, rail };
        let outcome;
        match (self.atomic, &self.transfer, &self.signal) {
            (Some(LentAtomic(post)), ..) => {
                // SAFETY: by the contracts of `Work` and of `Work::atomic`.
                outcome = unsafe {
                    let old = NonNull::new_unchecked(&raw mut (*post.as_ptr()).old);
                    transport.atomic(op, (*post.as_ptr()).atomic, old)
                }?;
                self.atomic.take_if(|_| outcome != Outcome::Retry);
            }
            (_, None, Some(_)) if self.unflushed => {
                outcome = transport.flush(peer, token)?;
                self.unflushed = outcome == Outcome::Retry;
            }
            (_, transfer, &Some(signal))
                if !self.unflushed && transfer.is_none_or(|t| t.len <= limit) =>
            {
                let trailing = signal.trailing && transfer.is_some();
                // SAFETY: by the contract of `Work`.
                outcome =
                    unsafe { transport.put_signal(op, *transfer, Signal { trailing, ..signal }) }?;
                if outcome != Outcome::Retry {
                    (self.transfer, self.signal) = (None, None);
                }
            }
            (_, &Some(whole), _) => {
                let len = whole.len.min(limit);
                let piece = Transfer { len, ..whole };
                // SAFETY: by the contract of `Work`.
                outcome = unsafe {
                    match self.is_get {
                        true => transport.get(op, piece),
                        false => transport.put(op, piece),
                    }
                }?;
                if outcome != Outcome::Retry {
                    self.unflushed = true;
                    self.transfer = (len < whole.len).then_some(Transfer {
                        local_offset: whole.local_offset + len,
                        remote_offset: whole.remote_offset + len,
                        len: whole.len - len,
                        ..whole
                    });
                }
            }
            (_, None, _) => {
                outcome = transport.flush(peer, token)?;
                self.flush = outcome == Outcome::Retry;
            }
        }
        Ok(outcome)
    }
}

/// Who is told when an operation ends.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Owner {
    /// The put of the batch at this position in the peer's ring.
    Batch(u32),
    /// A credit or an abort word. Nothing waits for it, but its failure breaks the link.
    Word,
    /// A flush, after which the peer gets a doorbell.
    Doorbell,
    /// The flush that shows a closing rank that all its sends have arrived.
    Goodbye,
    Handshake(Id),
    /// An RMA access, by its number among those to the peer.
    Access(u64),
    /// An element of the atomic that has its turn, by its slot.
    Element(usize),
}

#[derive(Debug)]
struct Operation {
    work: Work,
    owner: Owner,
    /// How many of its steps the device holds.
    pending: u32,
    /// It has steps left to post.
    stalled: bool,
    result: Result<()>,
}

impl Operation {
    /// Posts as many steps as the device takes. An atomic names its own device, and any other
    /// operation uses the `linked` one.
    #[inline(always)]
    fn post(&mut self, token: Token, devices: &mut [Device], linked: usize) {
        let work = &mut self.work;
        // SAFETY: by the contract of `Work::atomic`.
        let named = (work.atomic).map(|post| unsafe { (*post.0.as_ptr()).device });
        let device = &mut devices[named.unwrap_or(linked)];
        let limit = device.capabilities().max_transfer;
        while self.result.is_ok() && !work.is_posted() {
            // A signal on its own must wait for the flush of the pieces before it.
            let only_signal = work.transfer.is_none() && work.signal.is_some() && !work.unflushed;
            if only_signal && self.pending > 0 {
                return;
            }
            match work.post(device.transport(), limit, token) {
                Ok(Outcome::Retry) => return,
                Ok(outcome) => self.pending += u32::from(outcome == Outcome::Pending),
                Err(error) => self.result = Err(error),
            }
        }
        self.stalled = false;
    }

    fn is_done(&self) -> bool {
        !self.stalled && self.pending == 0
    }
}

/// The operations in flight. Each is named by its token.
#[derive(Debug, Default)]
pub(super) struct Operations {
    table: Slab<Operation>,
    /// Those that have ended, whose owners have not been told.
    ended: Vec<(Peer, Owner, Result<()>)>,
}

impl Operations {
    /// Adds an operation, and with `devices` posts what it can. Gives its token if it has steps left
    /// to post. One that ends at once never enters the table.
    #[inline(always)]
    pub fn start(
        &mut self,
        work: Work,
        owner: Owner,
        devices: Option<(&mut [Device], usize)>,
    ) -> Option<Token> {
        let mut operation = Operation {
            work,
            owner,
            pending: 0,
            stalled: true,
            result: Ok(()),
        };
        let token = self.table.vacant_key() as Token;
        if let Some((devices, linked)) = devices {
            operation.post(token, devices, linked);
        }
        let stalled = operation.stalled.then_some(token);
        match operation.is_done() {
            true => (self.ended).push((operation.work.peer, owner, operation.result)),
            false => _ = self.table.insert(operation),
        }
        stalled
    }

    /// Posts more steps of a stalled operation. Says whether it needs no more.
    pub fn resume(&mut self, token: Token, devices: &mut [Device], linked: usize) -> bool {
        let operation = &mut self.table[token as usize];
        operation.post(token, devices, linked);
        let is_posted = !operation.stalled;
        self.end_if_done(token);
        is_posted
    }

    /// Posts nothing more of a stalled operation, whose peer is gone.
    pub fn abandon(&mut self, token: Token) {
        let operation = &mut self.table[token as usize];
        (operation.stalled, operation.result) = (false, Err(taglane_transports::Error::Left));
        self.end_if_done(token);
    }

    /// The device has completed one step.
    pub fn handle_completion(&mut self, token: Token, result: Result<()>) {
        let operation = &mut self.table[token as usize];
        operation.pending -= 1;
        if operation.result.is_ok() {
            operation.result = result;
        }
        self.end_if_done(token);
    }

    fn end_if_done(&mut self, token: Token) {
        if self.table[token as usize].is_done() {
            let operation = self.table.remove(token as usize);
            (self.ended).push((operation.work.peer, operation.owner, operation.result));
        }
    }

    #[inline(always)]
    pub fn has_ended(&self) -> bool {
        !self.ended.is_empty()
    }

    pub fn next_ended(&mut self) -> Option<(Peer, Owner, Result<()>)> {
        self.ended.pop()
    }
}
