//! Puts, gets and flushes of any length: split at the device's limit, and retried when refused.
#![allow(unsafe_code)]

use taglane_request::Id;
use taglane_transports::{Op, Outcome, Peer, Rail, Result, Signal, Token, Transfer, Transport};

use super::Engine;
use super::link::link_of;

/// What is left to post of an operation, in this order.
///
/// Its regions must stay live, and its local bytes be left alone, until its owner is told.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Work {
    peer: Peer,
    rail: Option<Rail>,
    is_get: bool,
    transfer: Option<Transfer>,
    /// Plain puts have gone ahead, and must be flushed before the signal.
    unflushed: bool,
    signal: Option<Signal>,
    flush: bool,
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
        }
    }

    pub fn get(peer: Peer, transfer: Transfer) -> Self {
        Self {
            is_get: true,
            ..Self::put(peer, Some(transfer), None)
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

    fn is_posted(&self) -> bool {
        self.transfer.is_none() && self.signal.is_none() && !self.flush
    }

    /// Posts the next step, and gives what is left after it.
    fn post(
        mut self,
        transport: &mut dyn Transport,
        limit: usize,
        token: Token,
    ) -> Result<(Outcome, Self)> {
        let (peer, rail) = (self.peer, self.rail);
        let op = Op { peer, token, rail };
        let outcome = match (self.transfer.take(), self.signal) {
            (None, Some(_)) if self.unflushed => {
                self.unflushed = false;
                transport.flush(peer, token)?
            }
            (transfer, Some(signal))
                if !self.unflushed && transfer.is_none_or(|t| t.len <= limit) =>
            {
                self.signal = None;
                let trailing = signal.trailing && transfer.is_some();
                // SAFETY: by the contract of `Work`.
                unsafe { transport.put_signal(op, transfer, Signal { trailing, ..signal }) }?
            }
            (Some(whole), _) => {
                let len = whole.len.min(limit);
                self.unflushed = true;
                self.transfer = (len < whole.len).then_some(Transfer {
                    local_offset: whole.local_offset + len,
                    remote_offset: whole.remote_offset + len,
                    len: whole.len - len,
                    ..whole
                });
                let piece = Transfer { len, ..whole };
                // SAFETY: by the contract of `Work`.
                unsafe {
                    match self.is_get {
                        true => transport.get(op, piece)?,
                        false => transport.put(op, piece)?,
                    }
                }
            }
            (None, _) => {
                self.flush = false;
                transport.flush(peer, token)?
            }
        };
        Ok((outcome, self))
    }
}

/// Who is told when an operation ends.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Owner {
    /// A write to a peer's inbox, and its position in the ring if it is a batch.
    Ring(Peer, Option<u32>),
    /// A flush, after which the peer is rung.
    Doorbell(Peer),
    /// A flush that matters only in that shutdown waits for it.
    Farewell,
    Handshake(Id),
    /// An access through a bond, by its number among those to the peer.
    Access(Peer, u64),
}

#[derive(Debug)]
pub(super) struct Operation {
    work: Work,
    owner: Owner,
    /// How many of its steps the device holds.
    pending: u32,
    /// It is in its link's queue of stalled operations, or is about to be.
    stalled: bool,
    result: Result<()>,
}

impl Operation {
    pub fn peer(&self) -> Peer {
        self.work.peer
    }
}

impl Engine {
    /// Starts an operation on a connected peer. Its owner is told by the next `settle` or later.
    /// Operations on one peer are posted in order, so a flush covers all before it.
    pub(crate) fn submit(&mut self, work: Work, owner: Owner) {
        self.disturb();
        let index = self.operations.insert(Operation {
            work,
            owner,
            pending: 0,
            stalled: true,
            result: Ok(()),
        });
        if !(self.link(work.peer).staged.stalled.is_empty() && self.post_operation(index)) {
            self.link(work.peer).staged.stalled.push_back(index);
            self.note_backlog(work.peer);
        }
    }

    /// Posts as many steps as the device takes. Says whether the operation needs no more.
    fn post_operation(&mut self, index: usize) -> bool {
        let operation = &mut self.operations[index];
        let device = &mut self.devices[link_of(&mut self.links, operation.work.peer).device];
        let limit = device.capabilities.max_transfer;
        while operation.result.is_ok() && !operation.work.is_posted() {
            let work = operation.work;
            // A signal on its own must wait for the flush of the pieces before it.
            if work.transfer.is_none()
                && work.signal.is_some()
                && !work.unflushed
                && operation.pending > 0
            {
                return false;
            }
            match work.post(&mut *device.transport, limit, index as Token) {
                Ok((Outcome::Retry, _)) => return false,
                Ok((outcome, left)) => {
                    operation.work = left;
                    operation.pending += u32::from(outcome == Outcome::Pending);
                }
                Err(error) => operation.result = Err(error),
            }
        }
        operation.stalled = false;
        self.end_if_done(index);
        true
    }

    /// Says whether any stalled operation went out.
    pub(super) fn resume_operations(&mut self, peer: Peer) -> bool {
        let mut resumed = false;
        while let Some(&index) = self.link(peer).staged.stalled.front()
            && self.post_operation(index)
        {
            self.link(peer).staged.stalled.pop_front();
            resumed = true;
        }
        resumed
    }

    /// Ends the operations that still wait to be posted to a peer that is gone.
    pub(super) fn drop_operations(&mut self, peer: Peer) {
        while let Some(index) = self.link(peer).staged.stalled.pop_front() {
            let operation = &mut self.operations[index];
            (operation.stalled, operation.result) = (false, Err(taglane_transports::Error::Left));
            self.end_if_done(index);
        }
    }

    pub(super) fn handle_completion(&mut self, token: Token, result: Result<()>) {
        let operation = &mut self.operations[token as usize];
        operation.pending -= 1;
        if operation.result.is_ok() {
            operation.result = result;
        }
        self.end_if_done(token as usize);
    }

    fn end_if_done(&mut self, index: usize) {
        let operation = &self.operations[index];
        if !operation.stalled && operation.pending == 0 {
            let operation = self.operations.remove(index);
            self.ended.push((operation.owner, operation.result));
        }
    }

    pub(super) fn tell_owner(&mut self, owner: Owner, result: Result<()>) {
        match owner {
            Owner::Ring(peer, batch) => self.handle_ring_put(peer, batch, result),
            Owner::Doorbell(peer) if result.is_ok() && !self.link(peer).gone => self.ring(peer),
            Owner::Doorbell(_) | Owner::Farewell => {}
            Owner::Access(peer, number) => self.handle_access(peer, number, result),
            Owner::Handshake(id) => self.handle_transfer(id, result),
        }
    }
}
