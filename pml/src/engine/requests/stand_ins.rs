//! The bound on stand-ins, which keep whole the messages of receives that are too short for them.
//!
//! Past the allowance a long message stays at its sender until earlier stand-ins are freed. The
//! program may free none before that send has ended, so the allowance grows if nothing happens.

use std::collections::VecDeque;

use taglane_request::Id;
use taglane_transports::Peer;

/// The bytes that stand-ins may hold, unless there is only one.
const ALLOWANCE: usize = 64 << 20;

/// The allowance grows by half after this many ticks in which no stand-in was freed, times its
/// growth so far.
const PATIENCE: usize = 10;

/// A stand-in that has no buffer yet, and the RTS that it will answer.
#[derive(Debug)]
pub struct Deferred {
    pub id: Id,
    pub peer: Peer,
    pub send_handshake: u64,
    pub key: Vec<u8>,
    pub attended: bool,
}

#[derive(Debug, Default)]
pub struct StandIns {
    held: usize,
    /// What the allowance has grown by.
    extra: usize,
    idle_ticks: usize,
    /// Oldest first.
    pub deferred: VecDeque<Deferred>,
}

impl StandIns {
    pub(super) fn has_room(&self, len: usize) -> bool {
        self.held == 0 || self.held.saturating_add(len) <= ALLOWANCE + self.extra
    }

    /// Memory is overcommitted, so running out would call the out-of-memory killer. Looking at what
    /// is free reads a file, which costs little beside moving so much.
    pub(super) fn fits_memory(&self, len: usize) -> bool {
        let total = self.held.saturating_add(len);
        total <= ALLOWANCE || taglane_sys::memory::available().is_none_or(|free| total < free / 2)
    }

    pub(super) fn charge(&mut self, len: usize) {
        self.held += len;
    }

    pub(super) fn release(&mut self, len: usize) {
        (self.held, self.idle_ticks) = (self.held - len, 0);
        if self.held < ALLOWANCE / 2 {
            self.extra = 0;
        }
    }

    /// Counts a tick at which a message of `len` bytes is the first to wait.
    pub(super) fn tick(&mut self, len: usize) {
        self.idle_ticks += 1;
        if self.idle_ticks >= PATIENCE * (1 + self.extra / ALLOWANCE) {
            let allowance = self.held.saturating_add(len.max(self.held / 2));
            (self.extra, self.idle_ticks) = (allowance.saturating_sub(ALLOWANCE), 0);
        }
    }
}
