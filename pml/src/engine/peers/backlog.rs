//! What waits to be written to one peer.

use std::collections::VecDeque;

use taglane_request::Id;
use taglane_tag::{Queue, Ticket};
use taglane_transports::{Failure, Peer, Token};

use super::channel::wire::FinStatus;
use crate::error::{Error, Result};

/// A packet with no message bytes. It may overtake messages.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Control {
    /// For this local handshake, which may have ended by the time there is room.
    Cts(Id),
    PutDone(u64),
    Fin(u64, FinStatus),
    Cancel(Id),
    Waits(Peer, u64),
    Goodbye(Option<Failure>),
    /// How many contexts this rank has opened with a guest, and whether it offers to disconnect.
    Contexts(u64, bool),
}

/// Each queue is oldest first.
#[derive(Debug, Default)]
pub struct Backlog {
    controls: VecDeque<Control>,
    /// Sends whose first packet or last eager piece is not written yet.
    sends: Queue<Id>,
    /// How much of the first of `sends` is written, once its first packet is.
    written: Option<usize>,
    /// Handshakes that have had their CTS, and whose data is to be written to the ring.
    streams: VecDeque<Id>,
    /// Operations that the device had no room for.
    stalled: VecDeque<Token>,
}

impl Backlog {
    pub fn is_empty(&self) -> bool {
        self.sends.len() | self.streams.len() | self.controls.len() | self.stalled.len() == 0
    }

    /// Whether anything waits that the peer needs before this rank may leave.
    pub fn owes(&self) -> bool {
        use Control::{Contexts, Goodbye, Waits};
        self.sends.len() | self.streams.len() != 0
            || (self.controls.iter()).any(|it| !matches!(it, Goodbye(_) | Waits(..) | Contexts(..)))
    }

    pub fn control(&self) -> Option<Control> {
        self.controls.front().copied()
    }

    pub(super) fn push_control(&mut self, control: Control) {
        self.controls.push_back(control);
    }

    pub fn pop_control(&mut self) {
        self.controls.pop_front();
    }

    #[inline]
    pub fn sends(&self) -> usize {
        self.sends.len()
    }

    /// The oldest send, and how much of it is written if it has begun.
    pub fn send(&self) -> Option<(Id, Option<usize>)> {
        Some((*self.sends.front()?, self.written))
    }

    pub(super) fn push_send(&mut self, id: Id) -> Result<Ticket> {
        self.sends.push(id).map_err(Error::no_memory)
    }

    pub fn set_written(&mut self, bytes: usize) {
        self.written = Some(bytes);
    }

    pub fn pop_send(&mut self) -> Option<Id> {
        self.written = None;
        self.sends.pop()
    }

    /// Withdraws a send that has not begun.
    pub fn remove_send(&mut self, ticket: Ticket) {
        self.sends.remove(ticket);
    }

    pub fn stream(&self) -> Option<Id> {
        self.streams.front().copied()
    }

    pub(super) fn push_stream(&mut self, handshake: Id) {
        self.streams.push_back(handshake);
    }

    pub fn pop_stream(&mut self) {
        self.streams.pop_front();
    }

    pub fn is_stalled(&self) -> bool {
        !self.stalled.is_empty()
    }

    pub(super) fn stalled(&mut self) -> &mut VecDeque<Token> {
        &mut self.stalled
    }

    /// Drops the packets for a peer that is gone. Its sends are left for their owner to fail.
    pub(super) fn drop_packets(&mut self) {
        self.controls.clear();
        self.streams.clear();
    }
}
