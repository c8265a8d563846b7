//! Buffers in a rank's [heap](crate::Heap) that it lends to a peer for one message.
//!
//! The peer maps the buffer and copies with plain loads and stores, which no system call can stop.
//! So a loan for writing has a *permit*, a word in the lender's header:
//!
//! ```text
//!    lend            the peer begins a copy                 it has written the last byte
//! 0 ------> 2 * ticket --------------------> 2 * ticket + 1 ----------------------------> 0
//!   <------            <--------------------
//!    recall              it has more to write
//! ```
//!
//! A ticket is used once. After a recall the peer can never write, however long it was stopped.
#![allow(unsafe_code)]

use std::num::NonZeroU64;
use std::ptr;
use std::sync::atomic::{AtomicU64, Ordering, fence};

use super::segment::{Header, PERMITS};
use crate::{Error, Failure, Recall, Result};

/// A copy is made in pieces that fit a core's own cache. For longer ones `memcpy` may use a loop
/// that fetches each line before it overwrites it, which takes twice as long between distant cores.
const PIECE: usize = 128 << 10;

/// The name of a permit, which also selects its word.
#[derive(Clone, Copy)]
pub struct Ticket(pub NonZeroU64);

impl Ticket {
    /// Opens a permit in this rank's header, if a word is free. `last` counts the tickets.
    pub fn issue(header: &Header, last: &mut u64) -> Option<Self> {
        let next = (*last + 1..).take(PERMITS).filter_map(NonZeroU64::new);
        // This acquires the copy that freed the word, whose ticket's recall will now see another.
        let is_free = |ticket: &Self| ticket.word(header).load(Ordering::Acquire) == 0;
        let ticket = next.map(Self).find(is_free)?;
        *last = ticket.0.get();
        // The ring that carries the key publishes this.
        ticket.word(header).store(ticket.open(), Ordering::Relaxed);
        Some(ticket)
    }

    fn word(self, lender: &Header) -> &AtomicU64 {
        &lender.permits()[self.0.get() as usize % PERMITS]
    }

    fn open(self) -> u64 {
        2 * self.0.get()
    }

    fn writing(self) -> u64 {
        self.open() + 1
    }

    /// Changes the word if it is `from`, and gives what it was. The end of a copy releases its
    /// bytes to the recall that follows.
    fn change(self, lender: &Header, from: u64, to: u64) -> u64 {
        (self.word(lender))
            .compare_exchange(from, to, Ordering::AcqRel, Ordering::Acquire)
            .unwrap_or_else(|other| other)
    }

    /// Closes the permit, unless the peer is copying.
    pub fn recall(self, header: &Header) -> Recall {
        match self.change(header, self.open(), 0) {
            was if was == self.open() => Recall::Withdrawn,
            was if was == self.writing() => Recall::Busy,
            _ => Recall::Over,
        }
    }

    /// Closes the permit of a peer that has ended in the middle of a copy.
    pub fn void(self, header: &Header) {
        self.change(header, self.writing(), 0);
    }

    /// Runs `write` on a lent buffer, unless that has been recalled.
    pub fn while_open(self, lender: &Header, is_last: bool, write: impl FnOnce()) -> Result<()> {
        if self.change(lender, self.open(), self.writing()) != self.open() {
            return Err(Error::Denied("it has taken its buffer back".into()));
        }
        write();
        let next = if is_last { 0 } else { self.open() };
        self.change(lender, self.writing(), next);
        Ok(())
    }
}

/// Copies to or from a lent buffer.
///
/// # Safety
/// Both ranges must be valid.
pub unsafe fn copy(from: *const u8, to: *mut u8, len: usize) {
    for at in (0..len).step_by(PIECE) {
        // SAFETY: by the caller's contract.
        unsafe { ptr::copy(from.add(at), to.add(at), PIECE.min(len - at)) };
    }
}

/// After a read of a lent buffer: fails if the lender has closed, and so may have reused that.
pub fn check_read(lender: &Header) -> Result<()> {
    // The lender sets its flag before it changes the buffer, so the flag is read after the buffer.
    fence(Ordering::Acquire);
    match lender.departure().reason() {
        Some(reason) => Err(Failure::from_number(reason).map_or(Error::Left, Error::Quit)),
        None => Ok(()),
    }
}
