//! Puts, gets and flushes of any length: split at the device's limit, and retried when refused.
#![allow(unsafe_code)]

use slab::Slab;
use taglane_request::Id;
use taglane_transports::{Op, Outcome, Peer, Rail, Result, Signal, Token, Transfer, Transport};

use super::device::Device;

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

    pub fn peer(&self) -> Peer {
        self.peer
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

/// The operations in flight. Each is named by its token.
#[derive(Debug, Default)]
pub(super) struct Operations {
    table: Slab<Operation>,
    /// Those that have ended, whose owners have not been told.
    ended: Vec<(Peer, Owner, Result<()>)>,
}

impl Operations {
    /// Adds an operation, none of whose steps is posted yet.
    pub fn add(&mut self, work: Work, owner: Owner) -> Token {
        let (pending, stalled, result) = (0, true, Ok(()));
        self.table.insert(Operation {
            work,
            owner,
            pending,
            stalled,
            result,
        }) as Token
    }

    /// Posts as many steps as the device takes. Says whether the operation needs no more.
    pub fn post(&mut self, token: Token, device: &mut Device) -> bool {
        let operation = &mut self.table[token as usize];
        let limit = device.capabilities().max_transfer;
        while operation.result.is_ok() && !operation.work.is_posted() {
            let work = operation.work;
            // A signal on its own must wait for the flush of the pieces before it.
            let only_signal = work.transfer.is_none() && work.signal.is_some() && !work.unflushed;
            if only_signal && operation.pending > 0 {
                return false;
            }
            match work.post(device.transport(), limit, token) {
                Ok((Outcome::Retry, _)) => return false,
                Ok((outcome, left)) => {
                    operation.work = left;
                    operation.pending += u32::from(outcome == Outcome::Pending);
                }
                Err(error) => operation.result = Err(error),
            }
        }
        operation.stalled = false;
        self.end_if_done(token);
        true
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
        let operation = &self.table[token as usize];
        if !operation.stalled && operation.pending == 0 {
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
